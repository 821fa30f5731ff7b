"""Merging the detections of overlapping windows into one box and one mask for each object.

Two windows' detections are of the same object if they agree within the region that both windows see. That holds for
two copies of an object and for the pieces of a cut one alike, so the windows need not overlap by an object's length.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.data.annotations.oriented import overlaps, rectangles_around, smallest_rectangles, visible_parts
from memdet.inference.prediction import Rle, paste_mask, to_window
from memdet.inference.tiles import LEAST_OVERLAP, Place
from memdet.structures import EncodedMasks, ImageMasks, Instances, MaskCrop, Size
from memdet.structures.affine import hull

Boxes = NDArray[np.float64]  # (..., 4) x0, y0, x1, y1 in the image's pixels
Indices = NDArray[np.int64]

EDGE = 1 / 64  # of a window's side; a box that comes so near to a seam may be cut
FOUND_COARSELY = 0.4  # of the next finer window; between the lengths that training teaches there and aims at
SAME_OBJECT = 0.5  # IoU
TRUSTED_SHARE = 0.3  # of an object's best score; a weaker detection of it does not shape its box


@dataclass(frozen=True)
class TileResult:
    """What one window sees, without the detections that another window sees better."""

    place: Place
    instances: Instances  # in the whole image's pixels
    cut: NDArray[np.bool_]  # (N,) whether a detection touches a seam, so that it may be a piece of an object

    @classmethod
    def of(cls, found: Instances, input_size: Size, place: Place, size: Size, threshold: float = 0.0) -> "TileResult":
        """Take what the model found in one window of an image of this `size`, to merge it at this `threshold`."""
        found = to_window(found, input_size, place.window)
        # The following have a column for each edge: left, top, right and bottom.
        window = np.array(place.window)
        window_extent = np.tile(window[2:] - window[:2], 2)
        box_extents = np.tile(found.boxes[:, 2:] - found.boxes[:, :2], 2)  # (N, 4)
        gaps = np.abs(found.boxes - window)  # (N, 4)
        is_seam = window != (0, 0, size[1], size[0])  # the image's own edges cut nothing
        is_cut = is_seam & (gaps < EDGE * window_extent)

        # The neighbour sees all of a piece that lies within the overlap, and more of its object.
        is_within_overlap = gaps + box_extents < (LEAST_OVERLAP - 2 * EDGE) * window_extent
        is_neighbours = (is_cut & is_within_overlap).any(1)
        is_finer_levels = box_extents.max(1) < FOUND_COARSELY * place.finer_side
        keep = ~is_neighbours & ~is_finer_levels
        kept = found[keep]
        if isinstance(kept.masks, ImageMasks):  # a window's maps take megabytes, and an image may have thousands
            kept = replace(kept, masks=_encoded_masks(kept, size, least_score=TRUSTED_SHARE * threshold))
        return cls(place, kept, is_cut.any(1)[keep])


class _Match(NamedTuple):
    other: int  # a detection of another window
    iou: float


class _Merged(NamedTuple):
    """One object."""

    box: Boxes
    corners: NDArray[np.float64] | None
    pieces: list[int]  # the detections whose masks make up its own


def merge(tiles: Sequence[TileResult], size: Size, threshold: float = 0.0) -> Instances:
    """Return the objects that score at least `threshold`, best first. What one window tells apart stays apart."""
    detections = _Detections(tiles)
    groups = list(detections.groups(threshold))
    objects = [detections.joined(group) for group in groups]

    found = detections.instances[[group[0] for group in groups]]  # an object has its best detection's class and score
    found = replace(found, boxes=np.array([each.box for each in objects]).reshape(-1, 4))
    if found.corners is not None:
        corners = np.array([each.corners for each in objects]).reshape(-1, 4, 2)
        found = replace(found, boxes=hull(corners), corners=corners).clip(size)
    if tiles[0].instances.masks is not None:
        crops = (detections.mask_of(each, size) for each in objects)
        found = replace(found, masks=EncodedMasks(crop_to_rle(crop, *size) for crop in crops))
    return found.in_float32()


class _Detections:
    """The detections of all windows, numbered in one sequence."""

    def __init__(self, tiles: Sequence[TileResult]) -> None:
        self._tiles = tiles
        # The masks stay with their windows, until an object's are asked for.
        self.instances = Instances.cat([replace(tile.instances, masks=None) for tile in tiles])
        counts = [len(tile.instances) for tile in tiles]
        self._firsts = np.cumsum([0, *counts])  # each window's first number
        self._owners = np.repeat(np.arange(len(tiles)), counts)  # each detection's window
        self._windows = np.array([tile.place.window for tile in tiles])
        self._finer_sides = np.array([tile.place.finer_side for tile in tiles])

    def groups(self, threshold: float) -> Iterator[list[int]]:
        """Yield each object's detections, from its best one outwards, with at most one of each window."""
        matches = self._matches()
        scores = self.instances.scores.astype(np.float64)
        best_first = np.argsort(-scores, kind="stable")
        taken = np.zeros(len(scores), np.bool_)
        for best in best_first[scores[best_first] >= threshold].tolist():
            if taken[best]:
                continue
            taken[best] = True
            group = [best]
            windows_seen = {self._owners[best]}
            for member in group:  # it grows meanwhile
                if scores[member] < TRUSTED_SHARE * scores[best]:
                    continue
                for other, _ in sorted(matches[member], key=lambda match: -match.iou * scores[match.other]):
                    if not taken[other] and self._owners[other] not in windows_seen:
                        taken[other] = True
                        windows_seen.add(self._owners[other])
                        group.append(other)
            yield group

    def joined(self, group: list[int]) -> _Merged:
        """Average the finest windows that hold all of an object. If there is none, put its pieces together."""
        boxes, scores, corners = self.instances.boxes, self.instances.scores, self.instances.corners
        best = group[0]
        if len(group) == 1:
            return _Merged(boxes[best], None if corners is None else corners[best], group)

        members = np.array(group)[scores[group] >= TRUSTED_SHARE * scores[best]]
        windows = self._windows[self._owners[members]]
        outline = hull(boxes[members].reshape(-1, 2))
        saw_all = (_intersection(outline, windows) == outline).all(1)
        if not saw_all.any():
            around_pieces = None if corners is None else _rectangle_around(corners[members], windows)
            return _Merged(outline, around_pieces, members.tolist())

        levels = self._finer_sides[self._owners[members]]
        wholes = members[saw_all & (levels == levels[saw_all].min())]
        weights = scores[wholes].astype(np.float64) + 1e-12
        average = None if corners is None else _average_rectangle(corners[wholes], weights)
        return _Merged(np.average(boxes[wholes], 0, weights), average, [wholes[weights.argmax()]])

    def mask_of(self, merged: _Merged, size: Size) -> MaskCrop | None:
        crops = []
        for piece in merged.pieces:
            owner = self._owners[piece]
            box = merged.box if len(merged.pieces) == 1 else self.instances.boxes[piece]
            found, index = self._tiles[owner].instances, piece - self._firsts[owner]
            if isinstance(found.masks, EncodedMasks):
                crop = segmentation_to_crop(found.masks[index], *size)
            else:
                crop = paste_mask(found, index, box)
            if crop is not None:
                crops.append(crop)
        return _union(crops)

    def _matches(self) -> dict[int, list[_Match]]:
        """Return, for each detection, those of other windows that agree with it."""
        matches = defaultdict(list)
        for later, tile in enumerate(self._tiles):
            shared_regions = _intersection(self._windows[:later], self._windows[later])
            for earlier in np.flatnonzero(_area(shared_regions) > 0).tolist():
                for row, column, iou in _agreements(tile, self._tiles[earlier], shared_regions[earlier]):
                    ours = self._firsts[later] + row
                    theirs = self._firsts[earlier] + column
                    matches[ours].append(_Match(theirs, iou))
                    matches[theirs].append(_Match(ours, iou))
        return matches


def _encoded_masks(found: Instances, size: Size, least_score: float) -> EncodedMasks:
    """Return masks as run lengths in an image of this size. A detection below `least_score` gets None."""
    masks: list[Rle | None] = [None] * len(found)
    for index in np.flatnonzero(found.scores >= least_score).tolist():
        masks[index] = crop_to_rle(paste_mask(found, index, found.boxes[index]), *size)
    return EncodedMasks(masks)


def _agreements(ours: TileResult, theirs: TileResult, region: Boxes) -> Iterator[tuple[int, int, float]]:
    """Yield the indices and the IoU of two windows' detections that agree within the region that both see.

    `ours` is of the same level as `theirs`, or of a coarser one.
    """
    rows, columns, iou, share_of_smaller = _overlaps_within(ours.instances, theirs.instances, region)
    # The box of a piece of a slanted or bent object is only a part of what the other's box covers there.
    is_coarser = ours.place.finer_side > theirs.place.finer_side
    are_pieces = theirs.cut[columns] & (ours.cut[rows] | is_coarser)
    agree = np.where(are_pieces, share_of_smaller, iou) >= SAME_OBJECT
    agree &= ours.instances.classes[rows] == theirs.instances.classes[columns]
    return zip(rows[agree].tolist(), columns[agree].tolist(), iou[agree].tolist(), strict=True)


def _overlaps_within(
    first: Instances, second: Instances, region: Boxes
) -> tuple[Indices, Indices, NDArray[np.float64], NDArray[np.float64]]:
    """Cut two sets of detections to a region, and find the pairs that then overlap.

    Return their indices in each set, their IoU, and their shared area over the smaller one's. Each is (pairs,).
    """
    first_boxes, second_boxes = _intersection(first.boxes, region), _intersection(second.boxes, region)
    first_inside = np.flatnonzero(_area(first_boxes) > 0)
    second_inside = np.flatnonzero(_area(second_boxes) > 0)
    if first.corners is None:
        table = _area(_intersection(first_boxes[first_inside, None], second_boxes[second_inside]))
        rows, columns = np.nonzero(table)
        shared = table[rows, columns]
        first_areas, second_areas = _area(first_boxes[first_inside[rows]]), _area(second_boxes[second_inside[columns]])
        iou = shared / (first_areas + second_areas - shared)
        share_of_smaller = shared / np.minimum(first_areas, second_areas)
    else:
        first_parts = visible_parts(first.corners[first_inside], region)
        pairs = overlaps(first_parts, visible_parts(second.corners[second_inside], region))
        rows, columns, iou = pairs.rows, pairs.columns, pairs.iou
        share_of_smaller = np.maximum(pairs.share_of_row, pairs.share_of_column)
    return first_inside[rows], second_inside[columns], iou, share_of_smaller


def _average_rectangle(corners: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Average (N, 4, 2) rectangles, each corner with the nearest ones of the others, so that no angle wraps round."""
    rotations = np.stack([np.roll(corners, start, axis=1) for start in range(4)], 1)  # (N, 4, 4, 2)
    distances = np.square(rotations - corners[0]).sum((2, 3))  # (N, 4)
    aligned = rotations[np.arange(len(corners)), distances.argmin(1)]
    return smallest_rectangles(np.average(aligned, 0, weights)[None])[0]


def _rectangle_around(corners: NDArray[np.float64], windows: Boxes) -> NDArray[np.float64]:
    """Return the smallest rectangle round an object's pieces, each of which one window has seen.

    A small piece tells little of the object's angle, so it counts only where no larger piece's window has looked.
    """
    pieces = visible_parts(corners, windows)
    outline = seen = shapely.Polygon()
    for index in np.argsort(-shapely.area(pieces), kind="stable"):
        if pieces[index].area > 0:
            outline = outline.union(pieces[index].difference(seen))
            seen = seen.union(shapely.box(*windows[index]))
    if outline.is_empty:  # only their hulls reach into the windows
        return corners[0]
    return rectangles_around(np.array([outline]))[0]


def _union(crops: Sequence[MaskCrop]) -> MaskCrop | None:
    if len(crops) <= 1:
        return next(iter(crops), None)
    left, top, right, bottom = hull(np.reshape([crop.box for crop in crops], (-1, 2))).tolist()
    pixels = np.zeros((bottom - top, right - left), np.bool_)
    for crop in crops:
        x0, y0, x1, y1 = crop.box
        pixels[y0 - top : y1 - top, x0 - left : x1 - left] |= crop.pixels
    return MaskCrop(left, top, pixels)


def _intersection(boxes: Boxes, others: Boxes) -> Boxes:
    top_left = np.maximum(boxes[..., :2], others[..., :2])
    bottom_right = np.minimum(boxes[..., 2:], others[..., 2:])
    return np.concatenate([top_left, bottom_right], -1)


def _area(boxes: Boxes) -> NDArray[np.float64]:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
