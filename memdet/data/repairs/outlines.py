"""Polygons that do not lie where their boxes are, as after a script resized the images and forgot one of the two."""

import numpy as np
from numpy.typing import NDArray

from memdet.data.limits import MAX_PIXELS
from memdet.data.repairs.object_table import Floats, ObjectTable

Flags = NDArray[np.bool_]

SLACK_PIXELS, SLACK_SHARE = 2, 0.03  # an edge may be off by both together, the share being of the box's side
LEAST_SHARE_IN_BOX = 0.5  # of the bounds of an outline that belongs to the box


def align_outlines(objects: ObjectTable) -> None:
    """Scale outlines into their boxes where a change of the image's size explains the gap, and drop other strays.

    An outline that lies within a larger box is left alone: the box may take in hidden parts of the object.
    """
    boxes = np.sort(objects.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    with np.errstate(invalid="ignore"):
        are_comparable = _have_area(boxes) & _have_area(objects.mask_boxes)
    indices = np.flatnonzero(objects.has_mask & are_comparable)
    boxes, bounds = boxes[indices], objects.mask_boxes[indices]  # (N, 4)
    limits = objects.sizes[objects.owners[indices]][:, [1, 0, 1, 0]]
    slack = SLACK_PIXELS + SLACK_SHARE * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    room = boxes + slack * (-1, -1, 1, 1)

    # Tools clip a box to the image and leave its polygon whole, so only the visible part must be in the box.
    visible = bounds.clip(0, limits)
    agrees = (np.abs(visible - boxes.clip(0, limits)) <= slack).all(1)
    if agrees.all():
        return
    in_room = visible.clip(np.tile(room[:, :2], 2), np.tile(room[:, 2:], 2))
    sticks_out = ~agrees & (in_room != visible).any(1)
    is_stray = ~agrees & (_areas(in_room) <= LEAST_SHARE_IN_BOX * _areas(visible))

    with np.errstate(all="ignore"):
        scales = np.tile(boxes[:, 2:] / bounds[:, 2:], 2)
        is_scaled = ~agrees & (scales > 0).all(1) & (np.abs(bounds * scales - boxes) <= slack).all(1)

    # One object may look scaled by chance. Where most objects of a label file are off, none of them is a chance.
    files = _file_numbers(objects)[objects.owners[indices]]
    in_bad_file = (_share_in_file(is_scaled | is_stray, files) > 0.5) & (_share_in_file(sticks_out, files) > 0)
    is_scaled &= is_stray | in_bad_file
    is_dropped = ~is_scaled & (is_stray | (sticks_out & in_bad_file))

    # Whichever of the two leaves the image more often is the one that was not resized.
    boxes_leave = _share_in_file(is_scaled & (boxes > limits + slack).any(1), files)
    outlines_leave = _share_in_file(is_scaled & (bounds > limits + slack).any(1), files)
    box_is_stale = is_scaled & (boxes_leave > outlines_leave)

    for at in np.flatnonzero(is_scaled | is_dropped):
        index = indices[at]
        finding = f"the polygon spans {_corners(bounds[at])}, but the box is {_corners(boxes[at])}."
        objects.stated_areas[index] = 0
        if is_dropped[at]:
            objects.has_mask[index] = False
            objects.report("bad-mask", index, finding)
        elif box_is_stale[at]:
            objects.boxes[index] = bounds[at]
            objects.report("rescaled-shape", index, f"{finding} The box is taken from the polygon.")
        else:
            _move_into(objects, index, boxes[at])
            objects.report("rescaled-shape", index, f"{finding} The polygon is scaled into the box.")


def _move_into(objects: ObjectTable, index: int, box: Floats) -> None:
    shapes, bounds = objects.shapes, objects.mask_boxes[index]
    start, end = shapes.polygon_starts[shapes.object_starts[index : index + 2]]
    points = shapes.coordinates[start:end].reshape(-1, 2)
    scales = (box[2:] - box[:2]) / (bounds[2:] - bounds[:2])
    points[:] = box[:2] + (points - bounds[:2]) * scales
    objects.mask_boxes[index] = box
    objects.mask_areas[index] *= scales.prod()
    objects.outlines[index] *= scales.max()


def _file_numbers(objects: ObjectTable) -> NDArray[np.int64]:
    """Return the number of each image's label file."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(image.label_file, len(numbers)) for image in objects.collector.images])


def _share_in_file(flags: Flags, files: NDArray[np.int64]) -> Floats:
    """Return, for each object, the share of its label file's objects that are flagged."""
    return np.bincount(files, weights=flags)[files] / np.bincount(files)[files]


def _have_area(boxes: Floats) -> Flags:
    return np.logical_and((np.abs(boxes) < MAX_PIXELS).all(1), (boxes[:, 2:] > boxes[:, :2]).all(1))


def _areas(boxes: Floats) -> Floats:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _corners(box: Floats) -> str:
    return ", ".join(f"{value:.6g}" for value in box)
