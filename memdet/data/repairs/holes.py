"""Holes in masks. Polygons cannot have any, so people draw one inside another, or draw the background over them."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from memdet.data.annotations.masks import crop_box, crop_to_rle, polygons_to_crop, segmentation_to_crop, trimmed
from memdet.data.annotations.records import Texts, starts_of
from memdet.data.repairs.object_table import ObjectTable
from memdet.structures import MaskCrop

BACKGROUND_MARKS = ("_background_", "__background__")
LEAST_SHARE_INSIDE = 0.9  # of a hole, which may be drawn a little over its object's edge
LARGEST_HOLE = 0.97  # as a share of the shape around it; anything larger is that shape, drawn twice
MOST_PARTS = 2_000  # of an object whose polygons are compared in pairs


def cut_holes(objects: ObjectTable) -> None:
    """Replace the masks that have holes by RLEs, and take out the background shapes that marked them."""
    masks = _without_inner_polygons(objects)
    _erase_background(objects, masks)
    for index, mask in masks.items():
        if np.allclose(objects.boxes[index], objects.mask_boxes[index]) and _lost_an_edge(mask, objects, index):
            objects.boxes[index] = crop_box(mask)
        objects.mask_areas[index], objects.stated_areas[index] = mask.pixels.sum(), 0
        objects.report("hole", index, "a shape that is drawn within it is cut out.")
    if masks:
        _store_as_rles(objects, masks)


def _without_inner_polygons(objects: ObjectTable) -> dict[int, MaskCrop]:
    """Return the masks of the objects that have one polygon inside another, by object."""
    shapes, masks = objects.shapes, {}
    counts = np.diff(shapes.object_starts)
    has_parts = objects.has_mask & (counts > 1) & (counts <= MOST_PARTS)
    stated_areas = np.where(objects.states_box_area(), 0, objects.stated_areas)
    # Where the stated area is the sum of the parts', none is a hole. That spares nearly all of COCO's own objects.
    parts_add_up = np.isclose(stated_areas, objects.mask_areas, rtol=0.02)
    for index in np.flatnonzero(has_parts & ~parts_add_up).tolist():
        bounds = objects.polygon_boxes[slice(*shapes.object_starts[index : index + 2])]  # (polygons, 4)
        centres = (bounds[:, None, :2] + bounds[:, None, 2:]) / 2
        is_within = np.logical_and.reduce((centres >= bounds[:, :2]) & (centres <= bounds[:, 2:]), 2)  # (inner, outer)
        np.fill_diagonal(is_within, False)
        if not is_within.any():
            continue
        height, width = _size(objects, index)
        polygons = [np.reshape(polygon, (-1, 2)) for polygon in shapes.segmentation(index, height, width)]
        filled = polygons_to_crop(polygons, height, width)
        if filled is None:
            continue
        parts = [polygons_to_crop([polygon], height, width) for polygon in polygons]
        mask = _paint_in_turns(parts, is_within, filled)
        if mask and not _is_filled_area(stated_areas[index], filled, mask):
            masks[index] = mask
    return masks


def _paint_in_turns(parts: list[MaskCrop | None], is_within: np.ndarray, filled: MaskCrop) -> MaskCrop | None:
    """From the largest part down, one within a painted part is a hole, and one within a hole is painted again."""
    drawn = {at: part for at, part in enumerate(parts) if part}
    canvas = MaskCrop(filled.left, filled.top, np.zeros_like(filled.pixels))
    is_hole: dict[int, bool] = {}
    for at in sorted(drawn, key=lambda at: -drawn[at].pixels.sum()):
        around = [other for other in is_hole if is_within[at, other] and _lies_in(drawn[at], drawn[other])]
        is_hole[at] = bool(around) and not is_hole[around[-1]]
        window, covered = _overlap(canvas, drawn[at])
        window[covered] = not is_hole[at]
    return trimmed(canvas.left, canvas.top, canvas.pixels) if any(is_hole.values()) else None


def _is_filled_area(stated: float, filled: MaskCrop, cut: MaskCrop) -> bool:
    """COCO's own files join all polygons, and their `area` shows it."""
    return bool(stated > 0 and abs(stated - filled.pixels.sum()) <= abs(stated - cut.pixels.sum()))


def _erase_background(objects: ObjectTable, masks: dict[int, MaskCrop]) -> None:
    """Cut each background shape out of the objects under it, adding those to `masks`."""
    for name, class_id in list(objects.collector.classes.items()):
        if name not in BACKGROUND_MARKS and name.casefold() != "background":
            continue
        is_eraser = objects.class_ids == class_id
        cuts = _cuts_by(objects, is_eraser, masks)
        # Without underscores it may be an ordinary class. Then its shapes lie beside the others, not within them.
        holes = {eraser for eraser, _, is_inside in cuts if is_inside}
        if name not in BACKGROUND_MARKS and len(holes) <= is_eraser.sum() / 2:
            continue
        for eraser, index, _ in cuts:
            mask, hole = _mask(objects, index, masks), _mask(objects, eraser, masks)
            if mask and hole:
                remains = MaskCrop(mask.left, mask.top, mask.pixels.copy())
                window, covered = _overlap(remains, hole)
                window[covered] = False
                masks[index] = trimmed(remains.left, remains.top, remains.pixels) or mask
        # A box that cuts nothing stays, as a region to ignore.
        objects.is_kept[is_eraser & objects.has_mask] = False
        objects.is_kept[[eraser for eraser, _, _ in cuts]] = False
        if is_eraser.any():
            objects.classless.add(name)


def _cuts_by(objects: ObjectTable, is_eraser: np.ndarray, masks: dict[int, MaskCrop]) -> list[tuple[int, int, bool]]:
    """Return each background shape, an object that it cuts, and whether it lies within that object."""
    targets = defaultdict(list)
    in_play = np.isin(objects.owners, objects.owners[is_eraser])
    for index in np.flatnonzero(in_play & objects.has_mask & ~is_eraser).tolist():
        targets[objects.owners[index]].append(index)
    cuts = []
    for eraser in np.flatnonzero(is_eraser).tolist():
        if not (hole := _mask(objects, eraser, masks)):
            continue
        others, area = np.array(targets[objects.owners[eraser]], np.int64), objects.boxes[eraser]
        touching = (objects.boxes[others, :2] < area[2:]).all(1) & (objects.boxes[others, 2:] > area[:2]).all(1)
        for index in others[touching].tolist():
            mask = _mask(objects, index, masks)
            if not mask or not (shared := _shared_pixels(mask, hole)):
                continue
            # Later shapes are painted over earlier ones. A backdrop around a whole object is not meant to erase it.
            is_over = eraser > index and shared < LEAST_SHARE_INSIDE * mask.pixels.sum()
            if (is_inside := _lies_in(hole, mask)) or is_over:
                cuts.append((eraser, index, is_inside))
    return cuts


def _mask(objects: ObjectTable, index: int, masks: dict[int, MaskCrop]) -> MaskCrop | None:
    """Return an object's mask as cut so far, or its box if it has no mask."""
    if index in masks:
        return masks[index]
    height, width = _size(objects, index)
    if objects.has_mask[index]:
        return segmentation_to_crop(objects.shapes.segmentation(index, height, width), height, width)
    corners = objects.boxes[index][[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    return polygons_to_crop([corners], height, width)


def _size(objects: ObjectTable, index: int) -> list[int]:
    return objects.sizes[objects.owners[index]].tolist()


def _lost_an_edge(mask: MaskCrop, objects: ObjectTable, index: int) -> bool:
    return bool((np.abs(objects.boxes[index] - crop_box(mask)) > 1).any())


def _lies_in(inner: MaskCrop, outer: MaskCrop) -> bool:
    area = inner.pixels.sum()
    is_smaller = area <= LARGEST_HOLE * outer.pixels.sum()
    return bool(is_smaller and _shared_pixels(outer, inner) >= LEAST_SHARE_INSIDE * area)


def _shared_pixels(first: MaskCrop, second: MaskCrop) -> int:
    return int(np.logical_and(*_overlap(first, second)).sum())


def _overlap(first: MaskCrop, second: MaskCrop) -> tuple[np.ndarray, np.ndarray]:
    """Return views of both masks' pixels in the rectangle that they share."""
    boxes = np.array([crop_box(first), crop_box(second)])
    left, top = boxes[:, :2].max(0)
    width, height = (boxes[:, 2:].min(0) - (left, top)).clip(0)

    def window(mask: MaskCrop) -> np.ndarray:
        return mask.pixels[top - mask.top :, left - mask.left :][:height, :width]

    return window(first), window(second)


def _store_as_rles(objects: ObjectTable, masks: dict[int, MaskCrop]) -> None:
    shapes = objects.shapes
    texts = [shapes.rles[index] for index in range(len(objects.boxes))]
    for index, mask in masks.items():
        texts[index] = crop_to_rle(mask, *_size(objects, index))["counts"]
    polygon_counts, lengths = np.diff(shapes.object_starts), np.diff(shapes.polygon_starts)
    keeps_polygons = ~np.isin(np.arange(len(texts)), list(masks))
    stays = np.repeat(keeps_polygons, polygon_counts)  # (polygons,)
    objects.shapes = replace(
        shapes,
        coordinates=shapes.coordinates[np.repeat(stays, lengths)],
        polygon_starts=starts_of(lengths[stays]),
        object_starts=starts_of(polygon_counts * keeps_polygons),
        rles=Texts.of(texts),
    )
