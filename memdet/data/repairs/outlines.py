"""Polygons that do not lie where their boxes are, as after a script resized the images and forgot one of the two."""

import numpy as np

from memdet.data.annotations.records import Flags, Floats, Indices
from memdet.data.limits import MAX_PIXELS
from memdet.data.repairs.object_table import ObjectTable, box_areas, box_text, with_sorted_corners

# An edge may be off by this many pixels plus this share of the box's side.
SLACK_PIXELS = 2
SLACK_SHARE = 0.03
LEAST_SHARE_IN_BOX = 0.5  # of the bounds of an outline that belongs to the box


def align_outlines(objects: ObjectTable) -> None:
    """Scale outlines into their boxes where a change of the image's size explains the gap, and drop other strays.

    An outline that lies within a larger box is left alone, since the box may take in hidden parts of the object.
    """
    all_boxes = with_sorted_corners(objects.boxes)
    indices = np.flatnonzero(objects.has_mask & _have_area(all_boxes) & _have_area(objects.mask_boxes))
    boxes = all_boxes[indices]  # (M, 4), for the M objects that have both a box and an outline
    bounds = objects.mask_boxes[indices]  # (M, 4)
    limits = objects.image_limits()[indices]  # (M, 4)
    slack = SLACK_PIXELS + SLACK_SHARE * np.tile(boxes[:, 2:] - boxes[:, :2], 2)  # (M, 4)

    # Tools clip a box to the image and leave its polygon whole, so only the visible part must be in the box.
    visible = bounds.clip(0, limits)
    agrees = (np.abs(visible - boxes.clip(0, limits)) <= slack).all(axis=1)
    if agrees.all():
        return
    widened = boxes + slack * (-1, -1, 1, 1)
    in_box = visible.clip(np.tile(widened[:, :2], 2), np.tile(widened[:, 2:], 2))
    sticks_out = ~agrees & (in_box != visible).any(axis=1)
    is_stray = ~agrees & (box_areas(in_box) <= LEAST_SHARE_IN_BOX * box_areas(visible))
    looks_scaled = ~agrees & _differ_by_a_scale(bounds, boxes, slack)

    # One object may look scaled by chance. But where most objects of a label file are off, it is no chance.
    files = _label_file_numbers(objects)[objects.owners[indices]]  # (M,)
    most_are_off = _share_in_file(looks_scaled | is_stray, files) > 0.5
    in_bad_file = most_are_off & (_share_in_file(sticks_out, files) > 0)
    is_scaled = looks_scaled & (is_stray | in_bad_file)
    is_dropped = ~is_scaled & (is_stray | (sticks_out & in_bad_file))

    # Whichever of the two leaves the image more often is the one that was not resized.
    boxes_leave = _share_in_file(is_scaled & (boxes > limits + slack).any(axis=1), files)
    outlines_leave = _share_in_file(is_scaled & (bounds > limits + slack).any(axis=1), files)
    box_is_stale = is_scaled & (boxes_leave > outlines_leave)

    for position in np.flatnonzero(is_scaled | is_dropped):
        index = indices[position]
        finding = f"the polygon spans {box_text(bounds[position])}, but the box is {box_text(boxes[position])}."
        objects.stated_areas[index] = 0
        if is_dropped[position]:
            objects.has_mask[index] = False
            objects.report("bad-mask", index, finding)
        elif box_is_stale[position]:
            objects.boxes[index] = bounds[position]
            objects.report("rescaled-shape", index, f"{finding} The box is taken from the polygon.")
        else:
            _scale_into(objects, index, boxes[position])
            objects.report("rescaled-shape", index, f"{finding} The polygon is scaled into the box.")


def _differ_by_a_scale(bounds: Floats, boxes: Floats, slack: Floats) -> Flags:
    """Whether the scale that takes the far corner of the bounds to the box's does the same for the near corner."""
    with np.errstate(all="ignore"):
        scales = np.tile(boxes[:, 2:] / bounds[:, 2:], 2)
        fits = (np.abs(bounds * scales - boxes) <= slack).all(axis=1)
        return np.logical_and((scales > 0).all(axis=1), fits)


def _scale_into(objects: ObjectTable, index: int, box: Floats) -> None:
    bounds = objects.mask_boxes[index]
    points = objects.shapes.coordinates[objects.shapes.coordinates_of(index)].reshape(-1, 2)  # a view
    scales = (box[2:] - box[:2]) / (bounds[2:] - bounds[:2])
    points[:] = box[:2] + (points - bounds[:2]) * scales
    objects.mask_boxes[index] = box
    objects.mask_areas[index] *= scales.prod()
    objects.outline_lengths[index] *= scales.max()


def _label_file_numbers(objects: ObjectTable) -> Indices:
    """Number the label files, and return that number for each image."""
    numbers: dict[str, int] = {}
    for image in objects.collector.images:
        numbers.setdefault(image.label_file, len(numbers))
    return np.array([numbers[image.label_file] for image in objects.collector.images])


def _share_in_file(flags: Flags, files: Indices) -> Floats:
    """Return, for each object, the share of its label file's objects that are flagged."""
    return np.bincount(files, weights=flags)[files] / np.bincount(files)[files]


def _have_area(boxes: Floats) -> Flags:
    with np.errstate(invalid="ignore"):  # a missing box is NaN
        is_sane = (np.abs(boxes) < MAX_PIXELS).all(axis=1)
        return np.logical_and(is_sane, (boxes[:, 2:] > boxes[:, :2]).all(axis=1))
