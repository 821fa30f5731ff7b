"""Moving labels between the pixels of a photo as they are stored, and the photo as its EXIF tag turns it upright.

memdet always trains and predicts on the upright photo, but some tools draw their labels on the stored pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.data.annotations.oriented import in_standard_order
from memdet.data.annotations.records import Records, Texts
from memdet.data.images.decoding import TURNS
from memdet.structures import MaskCrop

UPRIGHT = 1  # the EXIF orientation of a photo that needs no turn


@dataclass(frozen=True)
class Turn:
    """A turn of an image of `width` by `height` pixels: first x and y may swap, and then each may be mirrored."""

    width: int
    height: int
    swaps_axes: bool
    mirrors_x: bool
    mirrors_y: bool

    @classmethod
    def to_upright(cls, orientation: int, stored_width: int, stored_height: int) -> "Turn":
        return cls(stored_width, stored_height, *TURNS[orientation])

    @classmethod
    def to_stored(cls, orientation: int, upright_width: int, upright_height: int) -> "Turn":
        swaps_axes, mirrors_x, mirrors_y = TURNS[orientation]
        if swaps_axes:
            mirrors_x, mirrors_y = mirrors_y, mirrors_x
        return cls(upright_width, upright_height, swaps_axes, mirrors_x, mirrors_y)

    @property
    def new_size(self) -> tuple[int, int]:
        """The width and height after the turn."""
        if self.swaps_axes:
            return self.height, self.width
        return self.width, self.height

    def points(self, coordinates: Any) -> NDArray[Any]:
        """Move any number of x and y pairs, and return them as (points, 2)."""
        points = np.reshape(coordinates, (-1, 2))
        if self.swaps_axes:
            points = points[:, ::-1]
        return np.where((self.mirrors_x, self.mirrors_y), self.new_size - points, points)

    def boxes(self, boxes: Any) -> NDArray[Any]:
        opposite_corners = self.points(boxes).reshape(-1, 2, 2)
        return np.sort(opposite_corners, axis=1).reshape(-1, 4)

    def corners(self, corners: Any) -> NDArray[np.float64]:
        return in_standard_order(self.points(corners).reshape(-1, 4, 2))

    def rle(self, rle: dict[str, Any]) -> dict[str, Any]:
        new_width, new_height = self.new_size
        crop = segmentation_to_crop(rle, self.height, self.width)
        if crop is None:
            return {**rle, "size": [new_height, new_width]}
        return crop_to_rle(self._crop(crop), new_height, new_width)

    def _crop(self, crop: MaskCrop) -> MaskCrop:
        left, top = self.points(crop.box).min(axis=0).tolist()
        pixels = crop.pixels
        if self.swaps_axes:
            pixels = pixels.T
        if self.mirrors_x:
            pixels = pixels[:, ::-1]
        if self.mirrors_y:
            pixels = pixels[::-1]
        return MaskCrop(left, top, pixels)


def turn_upright(records: Records, orientations: Sequence[int]) -> Records:
    """Return the records with each one's labels moved in the way that its EXIF orientation moves its pixels."""
    if all(orientation == UPRIGHT for orientation in orientations):
        return records
    columns = records.columns
    shapes = columns.shapes
    sizes = columns.sizes.copy()
    boxes = columns.boxes.copy()
    corners = None if columns.corners is None else columns.corners.copy()
    coordinates = shapes.coordinates.copy()
    source_ids = dict(columns.source_ids)
    turned_rles: dict[int, str] = {}  # by object

    for index, orientation in enumerate(orientations):
        if orientation == UPRIGHT:
            continue
        image, objects = records.rows(index)
        height, width = columns.sizes[image].tolist()
        turn = Turn.to_upright(orientation, width, height)
        sizes[image] = turn.new_size[::-1]
        boxes[objects] = turn.boxes(columns.boxes[objects])
        if corners is not None and columns.corners is not None:
            corners[objects] = turn.corners(columns.corners[objects])
        if image in source_ids:
            source_ids[image] = source_ids[image]._replace(orientation=orientation)
        for row in objects[columns.has_mask[objects]].tolist():
            outline = shapes.coordinates_of(row)
            coordinates[outline] = turn.points(shapes.coordinates[outline]).ravel()
            if shapes.rles[row]:
                turned_rles[row] = turn.rle(shapes.segmentation(row, height, width))["counts"]

    shapes = replace(shapes, coordinates=coordinates)
    if turned_rles:
        rles = [turned_rles.get(row, shapes.rles[row]) for row in range(len(boxes))]
        shapes = replace(shapes, rles=Texts.of(rles))
    return records.with_columns(sizes=sizes, boxes=boxes, corners=corners, shapes=shapes, source_ids=source_ids)


def as_stored(box: Sequence[float], mask: Any, orientation: int, width: int, height: int) -> tuple[list[float], Any]:
    """Move a box, and an RLE or None, from an upright image of this size to its stored pixels."""
    if orientation == UPRIGHT:
        return list(box), mask
    turn = Turn.to_stored(orientation, width, height)
    if mask:
        mask = turn.rle(mask)
    return turn.boxes(box)[0].tolist(), mask
