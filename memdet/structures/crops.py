"""One object's mask, stored only where the object is, so that its cost does not grow with the image."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.structures.affine import Affine
from memdet.structures.arrays import Size


@dataclass(frozen=True)
class MaskCrop:
    """The part of an object's mask that is not empty, and where its top left pixel lies in the image."""

    left: int
    top: int
    pixels: NDArray[np.bool_]  # (height, width)

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The crop's x0, y0, x1 and y1 in the image."""
        height, width = self.pixels.shape
        return self.left, self.top, self.left + width, self.top + height

    def trimmed(self) -> MaskCrop | None:
        """Return the crop without its empty margins, or None if all of it is empty."""
        rows = np.flatnonzero(self.pixels.any(1))
        columns = np.flatnonzero(self.pixels.any(0))
        if not len(rows):
            return None
        inner = self.pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return MaskCrop(self.left + int(columns[0]), self.top + int(rows[0]), inner)

    def clipped(self, height: int, width: int) -> MaskCrop:
        """Return the part that lies inside an image of this size. It may have no pixels."""
        left, top = max(self.left, 0), max(self.top, 0)
        rows = slice(top - self.top, max(height - self.top, 0))
        columns = slice(left - self.left, max(width - self.left, 0))
        return MaskCrop(left, top, self.pixels[rows, columns])

    def transform(self, affine: Affine, size: Size | None = None) -> MaskCrop | None:
        """Move the mask as its image is moved, and return None if nothing is left of it.

        Given the `size` of the new image, only what lies inside that image is kept.
        """
        moved: MaskCrop | None
        if affine.keeps_pixels_whole:
            moved = self._rearranged(affine)
        elif affine.only_scales_and_shifts:
            moved = self._resampled(affine, size)
        else:
            moved = self._warped(affine)
        if moved is None or size is None:
            return moved
        return moved.clipped(*size).trimmed()

    def _rearranged(self, affine: Affine) -> MaskCrop:
        left, top, _, _ = affine.move_boxes(np.array(self.box)).astype(int).tolist()
        (a, b), (c, d) = affine.matrix
        pixels = self.pixels if a else self.pixels.T
        column_step, row_step = int(a + b), int(c + d)  # 1, or -1 where that axis is reversed
        return MaskCrop(left, top, np.ascontiguousarray(pixels[::row_step, ::column_step]))

    def _resampled(self, affine: Affine, size: Size | None) -> MaskCrop | None:
        """Resize the mask as Pillow resizes the image, and cut it at one half: smoother than the nearest pixel."""
        x0, y0, x1, y1 = affine.move_boxes(np.array(self.box)).tolist()
        left, top, right, bottom = math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
        if size is not None:  # an enlarged mask may be far larger than the image that shows a part of it
            left, top = max(left, 0), max(top, 0)
            right, bottom = min(right, size[1]), min(bottom, size[0])
        if right <= left or bottom <= top:
            return None

        scale = np.diagonal(affine.matrix)
        margin = math.ceil(2 / min(*scale, 1))  # for the rounding outwards, and for the filter's reach
        padded = Image.fromarray(np.pad(self.pixels, margin).astype(np.uint8) * 255)
        origin_in_padded = np.subtract(affine.origin, (self.left, self.top)) + margin
        source = (np.array([[left, top], [right, bottom]]) - affine.shift) / scale + origin_in_padded
        resized = padded.resize((right - left, bottom - top), Image.Resampling.BILINEAR, tuple(source.ravel().tolist()))
        return MaskCrop(left, top, np.asarray(resized) > 127).trimmed()

    def _warped(self, affine: Affine) -> MaskCrop | None:
        left, top, right, bottom = np.floor(affine.move_boxes(np.array(self.box))).astype(int).tolist()
        padded = Image.fromarray(np.pad(self.pixels, 1).astype(np.uint8) * 255)
        grey = warp(padded, affine, (left, top, right + 1, bottom + 1), 0, (self.left - 1, self.top - 1))
        return MaskCrop(left, top, grey > 127).trimmed()


def warp(
    image: Image.Image,
    affine: Affine,
    window: tuple[int, int, int, int],
    fill: int | tuple[int, ...],
    position: tuple[int, int] = (0, 0),
) -> NDArray[np.uint8]:
    """Move an image whose top left lies at `position`, and return the `window`, x0, y0, x1, y1, of the result."""
    x0, y0, x1, y1 = window
    inverse = affine.inverse()  # Pillow asks where each new pixel comes from
    offset = inverse(np.array([x0, y0])) - position
    coefficients = np.column_stack([inverse.matrix, offset]).ravel().tolist()
    size = x1 - x0, y1 - y0
    moved = image.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR, fillcolor=fill)
    return np.asarray(moved)
