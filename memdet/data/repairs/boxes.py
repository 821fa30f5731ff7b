"""Giving every object a box that lies inside its image, and every oriented box its corners in the standard order."""

import numpy as np
from numpy.typing import ArrayLike

from memdet.data.annotations.masks import segmentation_to_crop
from memdet.data.annotations.oriented import areas_of, in_standard_order
from memdet.data.annotations.records import Floats
from memdet.data.limits import MAX_PIXELS
from memdet.data.repairs.masks import FARTHEST_POINT_SIDES
from memdet.data.repairs.object_table import ObjectTable, box_areas, box_text, with_sorted_corners
from memdet.structures.affine import hull

ROUNDING = 1e-5  # of the image's side: what YOLO's six decimals can overshoot by
LEAST_ORIENTED_AREA = 1e-6  # in square pixels; four points on a line give about this by rounding


def settle_unknown_sizes(objects: ObjectTable) -> None:
    """Give an image that has no stated size, and cannot be read, the smallest size that holds its labels."""
    is_unknown = (objects.sizes == 0).any(axis=1)  # (images,)
    inside = is_unknown[objects.owners]  # (N,)
    extents = np.fmax(objects.boxes[inside], objects.mask_boxes[inside])
    bottom_and_right = np.nan_to_num(extents[:, [3, 2]]).clip(0, MAX_PIXELS)
    objects.sizes[is_unknown] = 1
    np.maximum.at(objects.sizes, objects.owners[inside], np.ceil(bottom_and_right).astype(np.int64))


def take_corners(objects: ObjectTable) -> None:
    """Store the corners of the oriented boxes, and make each one's upright box their hull.

    Corners are not clipped to the image, since a clipped rectangle would no longer be one.
    """
    rows = objects.collector.corner_rows()
    if not len(rows):
        return
    indices = rows["object"].astype(np.int64)
    reach = FARTHEST_POINT_SIDES * objects.long_sides()[indices]
    is_far = (np.abs(rows["corners"]) > reach[:, None, None]).any(axis=(1, 2))
    for index in indices[is_far].tolist():
        objects.report("bad-label", index, "a corner of the oriented box lies far outside the image.")
    indices = indices[~is_far]
    corners = in_standard_order(_untangled(rows["corners"][~is_far]))  # (oriented boxes, 4, 2)

    boxes = hull(corners)
    is_a_line = areas_of(corners) < LEAST_ORIENTED_AREA
    boxes[is_a_line, 2:] = boxes[is_a_line, :2]  # so that it is reported and left out, as any empty box is
    objects.boxes[indices] = boxes
    objects.corners = np.full((len(objects.boxes), 4, 2), np.nan)
    objects.corners[indices[~is_a_line]] = corners[~is_a_line]


def repair_boxes(objects: ObjectTable) -> None:
    """Take missing boxes from the masks, sort the corners that are reversed, and clip each box to its image."""
    _fill_from_masks(objects)
    stated = objects.boxes
    limits = objects.image_limits()
    ordered = with_sorted_corners(stated)
    objects.boxes = ordered.clip(0, limits)

    def report(kind: str, which: ArrayLike) -> None:
        for index in np.flatnonzero(which).tolist():
            width, height = limits[index, :2]
            objects.report(kind, index, f"the corners are {box_text(stated[index])} in an image of {width}x{height}.")

    is_empty = (objects.boxes[:, 2:] <= objects.boxes[:, :2]).any(axis=1)
    was_clipped = (np.abs(ordered - objects.boxes) > ROUNDING * limits).any(axis=1)
    report("reversed-box", (stated[:, 2:] < stated[:, :2]).any(axis=1))
    report("clipped-box", was_clipped & ~is_empty)
    report("empty-box", is_empty)


def object_areas(objects: ObjectTable) -> Floats:
    """Return the area of each object's mask, or else that of its oriented box, or else that of its upright box.

    A stated area is kept, since COCO's scores by size depend on it, unless it is only that of the upright box.
    """
    areas = box_areas(objects.boxes)
    has_finer_shape = objects.has_mask & (objects.mask_areas > 0)
    areas[has_finer_shape] = objects.mask_areas[has_finer_shape]
    if objects.corners is not None:
        is_oriented = ~np.isnan(objects.corners[:, 0, 0]) & ~has_finer_shape
        areas[is_oriented] = areas_of(objects.corners[is_oriented])
        has_finer_shape |= is_oriented

    is_stated = np.isfinite(objects.stated_areas) & (objects.stated_areas > 0)
    is_misstated = has_finer_shape & objects.states_box_area()
    return np.where(is_stated & ~is_misstated, objects.stated_areas, areas)


def _untangled(corners: Floats) -> Floats:
    """Sort each box's corners by their direction from its centre. Some scripts list them row by row."""
    offsets = corners - corners.mean(axis=1, keepdims=True)  # (N, 4, 2)
    order = np.argsort(np.arctan2(offsets[..., 1], offsets[..., 0]), axis=1)  # (N, 4)
    return np.take_along_axis(corners, order[..., None], axis=1)


def _fill_from_masks(objects: ObjectTable) -> None:
    is_absent = np.isnan(objects.boxes).any(axis=1)
    is_flat = (objects.boxes[:, 2:] == objects.boxes[:, :2]).any(axis=1)
    for index in np.flatnonzero((is_absent | is_flat) & objects.has_mask).tolist():
        if objects.shapes.rles[index]:  # the bounds of polygons are known already
            height, width = objects.image_size(index)
            crop = segmentation_to_crop(objects.shapes.segmentation(index, height, width), height, width)
            objects.mask_boxes[index] = crop.box if crop else 0
        objects.boxes[index] = objects.mask_boxes[index]
        objects.report("box-from-mask", index, "the object has a mask but no box.")
    has_nothing = is_absent & ~objects.has_mask
    objects.report_each("bad-label", has_nothing, "the object has no box and no usable mask.")
    objects.boxes[has_nothing] = 0
