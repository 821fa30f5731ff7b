"""Holes in masks. A polygon cannot have any, so people draw one polygon inside another, or draw background over it."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from memdet.data.annotations.masks import crop_to_rle, polygons_to_crop, segmentation_to_crop
from memdet.data.annotations.records import Flags, Floats, Texts, starts_of
from memdet.data.repairs.object_table import ObjectTable
from memdet.structures import MaskCrop
from memdet.structures.affine import box_corners

CutMasks = dict[int, MaskCrop]  # the masks that have a hole so far, by object

BACKGROUND_MARKS = ("_background_", "__background__")
LEAST_SHARE_INSIDE = 0.9  # of a hole, which may be drawn a little over its object's edge
LARGEST_HOLE = 0.97  # as a share of the shape around it; anything larger is that shape, drawn twice
MOST_PARTS = 2_000  # of an object whose polygons are compared in pairs


@dataclass(frozen=True)
class _Cut:
    eraser: int  # a shape that is labelled as background
    target: int  # the object that it covers a part of
    is_inside: bool  # whether it lies wholly within that object


def cut_holes(objects: ObjectTable) -> set[str]:
    """Replace each mask that has a hole by an RLE, and return the labels that turned out to mean background."""
    masks = _cut_inner_polygons(objects)
    background_labels = set()
    for name, class_id in objects.collector.classes.items():
        may_be_background = name in BACKGROUND_MARKS or name.casefold() == "background"
        if may_be_background and _erase_with(name, class_id, objects, masks):
            background_labels.add(name)

    for index, mask in masks.items():
        box_came_from_mask = np.allclose(objects.boxes[index], objects.mask_boxes[index])
        lost_an_edge = (np.abs(objects.boxes[index] - mask.box) > 1).any()
        if box_came_from_mask and lost_an_edge:
            objects.boxes[index] = mask.box
        objects.mask_areas[index] = mask.pixels.sum()
        objects.stated_areas[index] = 0
        objects.report("hole", index, "a shape that is drawn within it is cut out.")
    if masks:
        _store_as_rles(objects, masks)
    return background_labels


def _cut_inner_polygons(objects: ObjectTable) -> CutMasks:
    """Return the masks of the objects that have one of their polygons inside another."""
    polygon_counts = np.diff(objects.shapes.object_starts)
    has_parts = objects.has_mask & (polygon_counts > 1) & (polygon_counts <= MOST_PARTS)
    stated_areas = np.where(objects.states_box_area(), 0, objects.stated_areas)
    # Where the stated area is the sum of the parts', none is a hole. That spares nearly all of COCO's own objects.
    parts_add_up = np.isclose(stated_areas, objects.mask_areas, rtol=0.02)
    masks = {}
    for index in np.flatnonzero(has_parts & ~parts_add_up).tolist():
        if mask := _mask_with_holes(objects, index, stated_areas[index]):
            masks[index] = mask
    return masks


def _mask_with_holes(objects: ObjectTable, index: int, stated_area: float) -> MaskCrop | None:
    """Return None if the object has no hole."""
    first, last = objects.shapes.object_starts[index : index + 2]
    may_lie_in = _centres_within(objects.polygon_boxes[first:last])
    if not may_lie_in.any():
        return None
    height, width = objects.image_size(index)
    polygons = [np.reshape(polygon, (-1, 2)) for polygon in objects.shapes.segmentation(index, height, width)]
    filled = polygons_to_crop(polygons, height, width)
    if filled is None:
        return None
    parts = [polygons_to_crop([polygon], height, width) for polygon in polygons]
    mask = _paint_in_turns(parts, may_lie_in, filled)
    if mask is None:
        return None
    # COCO's own files mean the union of all polygons, and their `area` shows it.
    is_meant_as_filled = abs(stated_area - filled.pixels.sum()) <= abs(stated_area - mask.pixels.sum())
    if stated_area > 0 and is_meant_as_filled:
        return None
    return mask


def _centres_within(bounds: Floats) -> Flags:
    """Return whether each polygon's centre lies within the bounds of each other one, (inner, outer)."""
    centres = (bounds[:, None, :2] + bounds[:, None, 2:]) / 2  # (inner, 1, 2)
    is_within = np.logical_and.reduce((centres >= bounds[:, :2]) & (centres <= bounds[:, 2:]), axis=2)
    np.fill_diagonal(is_within, False)
    return is_within


def _paint_in_turns(parts: list[MaskCrop | None], may_lie_in: Flags, filled: MaskCrop) -> MaskCrop | None:
    """Paint from the largest part down. A part within a painted one is a hole, and one within a hole is painted."""
    visible = {number: part for number, part in enumerate(parts) if part}
    canvas = MaskCrop(filled.left, filled.top, np.zeros_like(filled.pixels))
    is_hole: dict[int, bool] = {}
    for number in sorted(visible, key=lambda number: -visible[number].pixels.sum()):
        part = visible[number]
        around = [other for other in is_hole if may_lie_in[number, other] and _lies_in(part, visible[other])]
        is_hole[number] = bool(around) and not is_hole[around[-1]]
        window, covered = _overlap(canvas, part)
        window[covered] = not is_hole[number]
    if not any(is_hole.values()):
        return None
    return canvas.trimmed()


def _erase_with(name: str, class_id: int, objects: ObjectTable, masks: CutMasks) -> bool:
    """Cut the shapes of this class out of the objects under them. Return False if it is an ordinary class."""
    is_eraser = objects.class_ids == class_id
    cuts = _find_cuts(objects, is_eraser, masks)
    # Without underscores the name may be an ordinary class's. Then its shapes lie beside the others, not within them.
    erasers_inside = {cut.eraser for cut in cuts if cut.is_inside}
    if name not in BACKGROUND_MARKS and len(erasers_inside) <= is_eraser.sum() / 2:
        return False

    for cut in cuts:
        mask = _current_mask(objects, cut.target, masks)
        hole = _current_mask(objects, cut.eraser, masks)
        if mask and hole:
            remains = MaskCrop(mask.left, mask.top, mask.pixels.copy())
            window, covered = _overlap(remains, hole)
            window[covered] = False
            masks[cut.target] = remains.trimmed() or mask
    # A box that cuts nothing stays, as a region to ignore.
    objects.is_kept[is_eraser & objects.has_mask] = False
    objects.is_kept[[cut.eraser for cut in cuts]] = False
    return bool(is_eraser.any())


def _find_cuts(objects: ObjectTable, is_eraser: Flags, masks: CutMasks) -> list[_Cut]:
    targets_by_image = defaultdict(list)
    shares_image_with_eraser = np.isin(objects.owners, objects.owners[is_eraser])
    for index in np.flatnonzero(shares_image_with_eraser & objects.has_mask & ~is_eraser).tolist():
        targets_by_image[objects.owners[index]].append(index)

    cuts = []
    for eraser in np.flatnonzero(is_eraser).tolist():
        hole = _current_mask(objects, eraser, masks)
        if hole is None:
            continue
        targets = np.array(targets_by_image[objects.owners[eraser]], np.int64)
        for target in targets[_touch(objects.boxes[targets], objects.boxes[eraser])].tolist():
            mask = _current_mask(objects, target, masks)
            if mask is None:
                continue
            shared = _shared_pixels(mask, hole)
            is_inside = _lies_in(hole, mask)
            # Later shapes are painted over earlier ones. But a backdrop around a whole object is not meant to erase it.
            is_painted_over = eraser > target and shared < LEAST_SHARE_INSIDE * mask.pixels.sum()
            if shared and (is_inside or is_painted_over):
                cuts.append(_Cut(eraser, target, is_inside))
    return cuts


def _touch(boxes: Floats, box: Floats) -> Flags:
    return np.logical_and((boxes[:, :2] < box[2:]).all(axis=1), (boxes[:, 2:] > box[:2]).all(axis=1))


def _current_mask(objects: ObjectTable, index: int, masks: CutMasks) -> MaskCrop | None:
    """Return an object's mask as it is cut so far, or its filled box if it has no mask."""
    if index in masks:
        return masks[index]
    height, width = objects.image_size(index)
    if objects.has_mask[index]:
        return segmentation_to_crop(objects.shapes.segmentation(index, height, width), height, width)
    return polygons_to_crop([box_corners(objects.boxes[index])], height, width)


def _lies_in(inner: MaskCrop, outer: MaskCrop) -> bool:
    area = inner.pixels.sum()
    is_smaller = area <= LARGEST_HOLE * outer.pixels.sum()
    return bool(is_smaller and _shared_pixels(outer, inner) >= LEAST_SHARE_INSIDE * area)


def _shared_pixels(first: MaskCrop, second: MaskCrop) -> int:
    return int(np.logical_and(*_overlap(first, second)).sum())


def _overlap(first: MaskCrop, second: MaskCrop) -> tuple[Flags, Flags]:
    """Return views of both masks' pixels in the rectangle that they share."""
    boxes = np.array([first.box, second.box])
    left, top = boxes[:, :2].max(axis=0)
    right, bottom = boxes[:, 2:].min(axis=0)
    width = max(right - left, 0)
    height = max(bottom - top, 0)

    def window(mask: MaskCrop) -> Flags:
        return mask.pixels[top - mask.top :, left - mask.left :][:height, :width]

    return window(first), window(second)


def _store_as_rles(objects: ObjectTable, masks: CutMasks) -> None:
    """Put the RLEs of these masks in the place of their objects' polygons."""
    shapes = objects.shapes
    rles = [shapes.rles[index] for index in range(len(objects.boxes))]
    for index, mask in masks.items():
        rles[index] = crop_to_rle(mask, *objects.image_size(index))["counts"]

    polygon_counts = np.diff(shapes.object_starts)  # (N,)
    polygon_lengths = np.diff(shapes.polygon_starts)  # (polygons,)
    keeps_polygons = ~np.isin(np.arange(len(rles)), list(masks))  # (N,)
    polygon_stays = np.repeat(keeps_polygons, polygon_counts)  # (polygons,)
    objects.shapes = replace(
        shapes,
        coordinates=shapes.coordinates[np.repeat(polygon_stays, polygon_lengths)],
        polygon_starts=starts_of(polygon_lengths[polygon_stays]),
        object_starts=starts_of(polygon_counts * keeps_polygons),
        rles=Texts.of(rles),
    )
