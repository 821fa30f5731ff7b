"""Measuring the masks, and dropping those that cannot be used. An object whose mask is dropped keeps its box."""

import numpy as np

from memdet.data.annotations import rle
from memdet.data.annotations.records import Floats, Indices
from memdet.data.limits import MAX_OUTLINE_PIXELS, MAX_OUTLINE_SIDES
from memdet.data.repairs.object_table import ObjectTable

FARTHEST_POINT_SIDES = 4  # in long sides of the image; the time and memory to fill a polygon grow with its outline
MASKS_AT_ONCE = 512  # so few stay in the processor's cache


def measure_polygons(objects: ObjectTable) -> None:
    """Fill in the bounds, the area and the length of the outline of each object that has polygons."""
    starts = objects.shapes.polygon_starts
    count = len(starts) - 1
    bounds = np.empty((count, 4))
    areas = np.empty(count)
    lengths = np.empty(count)
    for first in range(0, count, MASKS_AT_ONCE):
        part = slice(first, first + MASKS_AT_ONCE)
        part_starts = starts[first : first + MASKS_AT_ONCE + 1]
        points = objects.shapes.coordinates[part_starts[0] : part_starts[-1]].reshape(-1, 2)
        bounds[part], areas[part], lengths[part] = _measure(points, (part_starts - part_starts[0]) // 2)

    masked = objects.has_mask
    first_polygons = objects.shapes.object_starts[:-1][masked]
    objects.polygon_boxes = bounds
    objects.mask_boxes[masked, :2] = np.minimum.reduceat(bounds[:, :2], first_polygons)
    objects.mask_boxes[masked, 2:] = np.maximum.reduceat(bounds[:, 2:], first_polygons)
    objects.mask_areas[masked] = np.add.reduceat(areas, first_polygons)
    objects.outline_lengths[masked] = np.add.reduceat(lengths, first_polygons)


def check_masks(objects: ObjectTable) -> None:
    for index, fault in objects.collector.mask_faults:
        objects.report("bad-mask", index, fault)
    _check_polygons(objects)
    for first in range(0, len(objects.collector.rles), MASKS_AT_ONCE):
        _check_rles(objects, slice(first, first + MASKS_AT_ONCE))


def _measure(points: Floats, starts: Indices) -> tuple[Floats, Floats, Floats]:
    """Return the bounds (P, 4), areas (P,) and outlines' lengths (P,) of the polygons that begin at `starts`."""
    firsts = starts[:-1]
    lasts = starts[1:] - 1
    x = points[:, 0].copy()  # contiguous arrays are faster
    y = points[:, 1].copy()
    next_x = np.roll(x, -1)
    next_y = np.roll(y, -1)
    next_x[lasts] = x[firsts]  # each polygon closes on its own first point
    next_y[lasts] = y[firsts]
    with np.errstate(all="ignore"):  # polygons with wild values are dropped afterwards
        lows = [np.minimum.reduceat(axis, firsts) for axis in (x, y)]
        highs = [np.maximum.reduceat(axis, firsts) for axis in (x, y)]
        areas = np.abs(np.add.reduceat(x * next_y - next_x * y, firsts)) / 2  # the shoelace formula
        pixels_on_edge = np.maximum(np.abs(next_x - x), np.abs(next_y - y))
        return np.stack(lows + highs, axis=1), areas, np.add.reduceat(pixels_on_edge, firsts)


def _check_polygons(objects: ObjectTable) -> None:
    sides = objects.long_sides()
    bounds = objects.mask_boxes
    is_near = (np.abs(bounds) <= FARTHEST_POINT_SIDES * sides[:, None]).all(axis=1)  # False without a polygon
    objects.report_each("bad-mask", objects.has_mask & ~is_near, "a polygon has a point far outside the image.")

    is_flat = is_near & (bounds[:, 2:] <= bounds[:, :2]).any(axis=1)
    objects.report_each("bad-mask", is_flat, "the polygon has no area.")

    limits = np.minimum(MAX_OUTLINE_SIDES * sides, MAX_OUTLINE_PIXELS)
    is_too_long = is_near & (objects.outline_lengths > limits)
    for index in np.flatnonzero(is_too_long).tolist():
        finding = f"the polygon's outline is {objects.outline_lengths[index]:,.0f} pixels long"
        objects.report("over-limit", index, f"{finding}, and the limit in this image is {limits[index]:,}.")
    objects.has_mask &= is_near & ~is_flat & ~is_too_long


def _check_rles(objects: ObjectTable, part: slice) -> None:
    rows = objects.collector.rle_rows()[part]
    indices = rows["object"]
    image_sizes = objects.sizes[objects.owners[indices]]  # (RLEs, 2)
    pixel_counts, areas = rle.measure(objects.collector.rles[part])
    fits_image = (image_sizes == rows["size"]).all(axis=1)
    is_usable = fits_image & (pixel_counts == image_sizes.prod(axis=1)) & (areas > 0)
    for position in np.flatnonzero(~is_usable):
        if fits_image[position]:
            message = "the RLE is empty or damaged."
        else:
            rle_height, rle_width = rows["size"][position]
            height, width = image_sizes[position]
            message = f"the RLE is {rle_width}x{rle_height}, but the image is {width}x{height}."
        objects.report("bad-mask", indices[position], message)
    objects.has_mask[indices] = is_usable
    objects.mask_areas[indices] = areas
