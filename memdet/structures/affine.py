"""Maps of the image plane: resizing, shifting, flipping and rotating."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memdet.structures.arrays import Array, Size

Point = tuple[float, float]  # x and y


@dataclass(frozen=True)
class Affine:
    """Moves a point to `matrix @ (point - origin) + shift`.

    Points are x and y in pixels, measured from the image's top left corner, so that the first pixel spans 0 to 1.
    """

    matrix: tuple[Point, Point] = ((1, 0), (0, 1))
    origin: Point = (0, 0)
    shift: Point = (0, 0)

    @classmethod
    def scaling(cls, x: float, y: float, *, origin: Point = (0, 0), shift: Point = (0, 0)) -> Affine:
        return cls(((x, 0), (0, y)), origin, shift)

    @classmethod
    def resizing(cls, old: Size, new: Size) -> Affine:
        return cls.scaling(new[1] / old[1], new[0] / old[0])

    @classmethod
    def flipping(cls, size: Size, *, horizontal: bool, vertical: bool) -> Affine:
        height, width = size
        shift = width * horizontal, height * vertical
        return cls.scaling(-1 if horizontal else 1, -1 if vertical else 1, shift=shift)

    @classmethod
    def quarter_turn(cls, size: Size) -> Affine:
        """Turn an image of this size anticlockwise, so that its height and width change places."""
        return cls(((0, 1), (-1, 0)), shift=(0, size[1]))

    @classmethod
    def rotation(cls, size: Size, degrees: float) -> Affine:
        """Rotate an image of this size anticlockwise about its centre."""
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        centre = size[1] / 2, size[0] / 2
        return cls(((cos, sin), (-sin, cos)), centre, centre)

    def __call__(self, points: NDArray[np.floating]) -> NDArray[np.float64]:
        """Move (..., 2) points."""
        relative = np.asarray(points, np.float64) - self.origin
        return relative @ np.array(self.matrix, np.float64).T + self.shift

    def move_boxes(self, boxes: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return the upright boxes, (N, 4), that enclose these boxes after the move."""
        return hull(self(box_corners(boxes)))

    def inverse(self) -> Affine:
        (a, b), (c, d) = np.linalg.inv(self.matrix).tolist()
        return Affine(((a, b), (c, d)), origin=self.shift, shift=self.origin)

    @property
    def only_scales_and_shifts(self) -> bool:
        """Whether it neither flips nor rotates."""
        (a, b), (c, d) = self.matrix
        return a > 0 and d > 0 and b == c == 0

    @property
    def keeps_pixels_whole(self) -> bool:
        """Whether each pixel lands on exactly one pixel, as under flips, quarter turns and shifts by whole pixels."""
        is_permutation = np.abs(self.matrix).tolist() in ([[1, 0], [0, 1]], [[0, 1], [1, 0]])
        return is_permutation and not (self(np.zeros(2)) % 1).any()


def box_corners(boxes: Array) -> Array:
    """Return the corners, (..., 4, 2), of upright boxes, (..., 4), clockwise from the top left."""
    return boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].reshape(*boxes.shape[:-1], 4, 2)


def hull(points: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the upright box, (..., 4), that encloses each set of points, (..., P, 2)."""
    return np.concatenate([points.min(-2), points.max(-2)], -1)
