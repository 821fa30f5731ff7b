"""Predicting on a huge image: overlapping windows, and their detections merged into one box and mask for each object.

Two windows' detections are of the same object if they agree within the region that both windows see. That holds for
copies and for the pieces of a cut object alike, so the windows need not overlap by an object's length.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memdet.config.settings import LEAST_TILE_SIZE
from memdet.data.annotations.masks import crop_to_rle
from memdet.data.loading.tiles import Tiling, Window
from memdet.errors import InputError
from memdet.inference.prediction import in_model_input, paste_mask
from memdet.runs.description import RunDescription
from memdet.structures import Affine, EncodedMasks, Instances, MaskCrop, Size

Boxes = NDArray[np.float64]  # (..., 4) x0, y0, x1, y1 in the image's pixels

LEAST_OVERLAP, EDGE = 1 / 8, 1 / 64  # of a window's side; a box that comes so near to a seam may be cut
FOUND_COARSELY = 0.4  # of the next finer window; between the lengths that training teaches there and aims at
SAME_OBJECT = 0.5  # IoU
TRUSTED_SHARE = 0.3  # of an object's best score; a weaker detection of it does not shape its box


class Place(NamedTuple):
    window: Window
    finer_side: int = 0  # of the windows one level below; 0 for a tile


def tiling_for(run: RunDescription | None, size: int | None) -> Tiling | None:
    """Return the run's tiling, or that with tiles of this size; None for whole images."""
    own = run.setting("train").get("tile_size") if run else None
    if size is not None and (not isinstance(size, Integral) or (size and size < LEAST_TILE_SIZE)):
        raise InputError(
            f"The tile size is {size!r}, but takes {LEAST_TILE_SIZE} pixels or more, or 0 for whole images."
        )
    if not (size := own if size is None else int(size)):
        return None
    if not run or not run.longest_object or not (shown := own or run.image_side):
        return Tiling(size)
    # Larger tiles than in training may be for images of a higher resolution.
    return Tiling(size, run.longest_object * max(size / shown, 1))


def places_in(height: int, width: int, tiling: Tiling) -> list[Place]:
    """Cover an image at each level with the fewest windows, evenly spaced, that overlap enough."""

    def spans(length: int, side: int) -> list[tuple[int, int]]:
        if length <= side:
            return [(0, length)]
        count = 1 + math.ceil((length - side) / (side * (1 - LEAST_OVERLAP)))
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]

    sides = tiling.sides(height, width)
    return [
        Place((x0, y0, x1, y1), finer)
        for finer, side in zip([0, *sides], sides, strict=False)
        for y0, y1 in spans(height, side)
        for x0, x1 in spans(width, side)
    ]


@dataclass(frozen=True)
class TileResult:
    """What one window sees, without the detections that another window sees better."""

    place: Place
    instances: Instances  # in the whole image's pixels, with float64 boxes
    cut: NDArray[np.bool_]  # (N,) whether a detection touches a seam, so that it may be a piece of an object

    @classmethod
    def of(cls, found: Instances, input_size: Size, place: Place, size: Size) -> "TileResult":
        window = np.array(place.window)
        extent = np.tile(window[2:] - window[:2], 2)
        window_size = extent[1], extent[0]
        found = in_model_input(found, input_size)
        found = replace(found, boxes=found.boxes.astype(np.float64))
        found = found.transform(Affine.resizing(input_size, window_size), window_size)
        found = found.transform(Affine(shift=place.window[:2]))
        sides = found.boxes[:, 2:] - found.boxes[:, :2]
        seams, gaps = window != (0, 0, *size[::-1]), np.abs(found.boxes - window)
        cut = seams & (gaps < EDGE * extent)
        # The neighbour sees all of a piece that lies within the overlap, and more of its object.
        outdone = cut & (gaps + np.tile(sides, 2) < (LEAST_OVERLAP - 2 * EDGE) * extent)
        keep = found.has_area() & (found.scores >= 0) & ~outdone.any(1)  # NaN fails
        keep &= sides.max(1) >= FOUND_COARSELY * place.finer_side
        return cls(place, found[keep], cut.any(1)[keep])


def merge(sightings: Sequence[TileResult], size: Size, threshold: float = 0.0) -> Instances:
    """Return the objects that score at least `threshold`. What one window tells apart stays apart."""
    counts = [len(each.instances) for each in sightings]
    owners, firsts = np.repeat(np.arange(len(sightings)), counts), np.cumsum([0, *counts])
    # The masks stay with their windows, whose maps may differ in shape.
    everything = Instances.cat([replace(each.instances, masks=None) for each in sightings])
    boxes, scores = everything.boxes, everything.scores
    windows = np.array([each.place.window for each in sightings])
    finer_sides = np.array([each.place.finer_side for each in sightings])

    def mask_of(index: int, box: Boxes) -> MaskCrop | None:
        return paste_mask(sightings[owners[index]].instances, index - firsts[owners[index]], box)

    has_masks, bests, merged, masks = sightings[0].instances.masks is not None, [], [], []
    for group in _groups(scores.astype(np.float64), owners, _matches(sightings, windows, firsts), threshold):
        box, pieces = boxes[group[0]], group[:1]
        if len(group) > 1:
            members = np.array(group)[scores[group] >= TRUSTED_SHARE * scores[group[0]]]
            box, pieces = _joined(members, boxes, scores, windows[owners[members]], finer_sides[owners[members]])
        bests.append(group[0])
        merged.append(box)
        if has_masks:
            crops = [mask_of(index, box if len(pieces) == 1 else boxes[index]) for index in pieces]
            masks.append(crop_to_rle(_union([crop for crop in crops if crop]), *size))
    found = replace(everything[bests], boxes=np.array(merged, np.float32).reshape(-1, 4))
    return replace(found, masks=EncodedMasks(masks)) if has_masks else found


def _matches(sightings: Sequence[TileResult], windows: Boxes, firsts: Any) -> dict[int, list[tuple[float, int]]]:
    """Return, for each detection, how well those of other windows agree with it, and their indices."""
    matches = defaultdict(list)
    for at, ours in enumerate(sightings):
        shared = _clipped(windows[:at], windows[at])
        for other in np.flatnonzero(_area(shared) > 0).tolist():
            for row, column, agreement in _agreements(ours, sightings[other], shared[other]):
                matches[firsts[at] + row].append((agreement, firsts[other] + column))
                matches[firsts[other] + column].append((agreement, firsts[at] + row))
    return matches


def _agreements(ours: TileResult, theirs: TileResult, shared: Boxes) -> Iterator[tuple[int, int, float]]:
    """`ours` is of the same level as `theirs`, or of a coarser one."""
    first, second = _clipped(ours.instances.boxes, shared), _clipped(theirs.instances.boxes, shared)
    rows, columns = np.flatnonzero(_area(first) > 0), np.flatnonzero(_area(second) > 0)
    first, second = first[rows, None], second[columns]
    common, areas = _area(_clipped(first, second)), (_area(first), _area(second))
    # The box of a piece of a slanted or bent object is only a part of what the other's box covers there.
    are_pieces = theirs.cut[columns] & (ours.cut[rows, None] | (ours.place.finer_side > theirs.place.finer_side))
    iou = common / (areas[0] + areas[1] - common)
    agree = np.where(are_pieces, common / np.minimum(*areas), iou) >= SAME_OBJECT
    row, column = np.nonzero(agree & (ours.instances.classes[rows, None] == theirs.instances.classes[columns]))
    return zip(rows[row].tolist(), columns[column].tolist(), iou[row, column].tolist(), strict=True)


def _groups(
    scores: NDArray[np.float64], owners: Any, matches: dict[int, list[tuple[float, int]]], threshold: float
) -> Iterator[list[int]]:
    """Yield each object's detections, from its best one outwards, with at most one of each window."""
    taken = np.zeros(len(scores), np.bool_)
    for best in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= threshold)].tolist():
        if taken[best]:
            continue
        group, seen, taken[best] = [best], {owners[best]}, True
        for member in group:  # it grows
            if scores[member] < TRUSTED_SHARE * scores[best]:
                continue
            for _, other in sorted(matches.get(member, ()), key=lambda match: -match[0] * scores[match[1]]):
                if not taken[other] and owners[other] not in seen:
                    taken[other] = True
                    seen.add(owners[other])
                    group.append(other)
        yield group


def _joined(members: Any, boxes: Boxes, scores: Any, windows: Boxes, levels: Any) -> tuple[Boxes, list[int]]:
    """Return an object's box, and the detections whose masks make up its own.

    The finest windows that hold all of it are averaged. If there is none, its pieces are put together.
    """
    hull = np.r_[boxes[members, :2].min(0), boxes[members, 2:].max(0)]
    saw_all = (_clipped(hull, windows) == hull).all(1)
    if not saw_all.any():
        return hull, members.tolist()
    whole = members[saw_all & (levels == levels[saw_all].min())]
    return np.average(boxes[whole], 0, scores[whole].astype(np.float64) + 1e-12), [whole[scores[whole].argmax()]]


def _union(crops: Sequence[MaskCrop]) -> MaskCrop | None:
    if not crops:
        return None
    if len(crops) == 1:
        return crops[0]
    corners = np.array([crop.box for crop in crops])
    (left, top), (right, bottom) = corners[:, :2].min(0).tolist(), corners[:, 2:].max(0).tolist()
    pixels = np.zeros((bottom - top, right - left), np.bool_)
    for crop, (x0, y0, x1, y1) in zip(crops, corners - (left, top) * 2, strict=True):
        pixels[y0:y1, x0:x1] |= crop.pixels
    return MaskCrop(left, top, pixels)


def _clipped(boxes: Boxes, others: Boxes) -> Boxes:
    low, high = np.maximum(boxes[..., :2], others[..., :2]), np.minimum(boxes[..., 2:], others[..., 2:])
    return np.concatenate([low, high], -1)


def _area(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
