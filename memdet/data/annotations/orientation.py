"""Turning labels that were drawn on an image's stored pixels, so that training sees the image as prediction will."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.masks import crop_box, crop_to_rle, segmentation_to_crop
from memdet.data.annotations.records import Records, Texts
from memdet.data.images.decoding import TURNS
from memdet.structures import MaskCrop


def turn_upright(records: Records, orientations: Sequence[int]) -> Records:
    """Return `records` with each one's labels moved as this EXIF orientation moves its pixels."""
    turned = [index for index, orientation in enumerate(orientations) if orientation != 1]
    if not turned:
        return records
    columns, shapes = records.columns, records.columns.shapes
    sizes, boxes, coordinates = columns.sizes.copy(), columns.boxes.copy(), shapes.coordinates.copy()
    rles, source_ids = {}, dict(columns.source_ids)
    for index in turned:
        (image, objects), turn = records.rows(index), TURNS[orientations[index]]
        height, width = columns.sizes[image].tolist()
        sizes[image] = (width, height) if turn[0] else (height, width)
        boxes[objects] = _moved_boxes(columns.boxes[objects], turn, width, height)
        if image in source_ids:
            source_ids[image] = source_ids[image]._replace(orientation=orientations[index])
        for row in objects[columns.has_mask[objects]].tolist():
            outline = slice(*shapes.polygon_starts[shapes.object_starts[row : row + 2]])
            coordinates[outline] = _moved(shapes.coordinates[outline], turn, width, height).ravel()
            if shapes.rles[row]:
                rles[row] = _moved_rle(shapes.segmentation(row, height, width), turn)["counts"]
    texts = Texts.of([rles.get(row, shapes.rles[row]) for row in range(len(boxes))]) if rles else shapes.rles
    shapes = replace(shapes, coordinates=coordinates, rles=texts)
    return records.with_columns(sizes=sizes, boxes=boxes, shapes=shapes, source_ids=source_ids)


def as_stored(box: Sequence[float], mask: Any, orientation: int, width: int, height: int) -> tuple[list[float], Any]:
    """Return a box and an RLE, or None, of an upright image of this size, as they lie on its stored pixels."""
    if orientation == 1:
        return list(box), mask
    swap, mirror_x, mirror_y = TURNS[orientation]
    back = (swap, mirror_y, mirror_x) if swap else (swap, mirror_x, mirror_y)
    return _moved_boxes(box, back, width, height)[0].tolist(), mask and _moved_rle(mask, back)


def _moved(values: Any, turn: tuple[bool, bool, bool], width: int, height: int) -> NDArray[Any]:
    """Return the (points, 2) places in the upright image of points in a stored one of this size."""
    order = slice(None, None, -1 if turn[0] else 1)
    points = np.reshape(values, (-1, 2))[:, order]
    return np.where(turn[1:], (width, height)[order] - points, points)


def _moved_boxes(boxes: Any, turn: tuple[bool, bool, bool], width: int, height: int) -> NDArray[Any]:
    return np.sort(_moved(boxes, turn, width, height).reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def _moved_rle(rle: Any, turn: tuple[bool, bool, bool]) -> Any:
    height, width = rle["size"]
    size = [width, height] if turn[0] else [height, width]
    crop = segmentation_to_crop(rle, height, width)
    return crop_to_rle(_moved_crop(crop, turn, width, height), *size) if crop else {**rle, "size": size}


def _moved_crop(crop: MaskCrop, turn: tuple[bool, bool, bool], width: int, height: int) -> MaskCrop:
    swap, mirror_x, mirror_y = turn
    left, top = _moved(crop_box(crop), turn, width, height).min(0).tolist()
    pixels = crop.pixels.T if swap else crop.pixels
    return MaskCrop(left, top, pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])
