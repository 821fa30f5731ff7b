"""Huge images as windows of a size that a model can see: which size, and which windows for training.

A tile is a record of its own, so it goes through any augmentation as a whole image does.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from memdet.data.annotations.records import Indices, Record, Records
from memdet.data.images.reading import open_record_image

Window = tuple[int, int, int, int]  # x0, y0, x1, y1

# `auto`. The objects' sides are in the model's pixels.
ORDINARY_SIDE, LEAST_SHRINKING = 1024, 1.5  # a smaller image, or one that shrinks by less, stays whole
TOO_SMALL, WANTED = 16, 24  # one patch, and with room for the augmentation to shrink it
SMALL_PERCENTILE, RARE_CLASS_SHARE = 25, 0.02
SIZE_STEP = 32

# Coarser levels. An object's length is its box's longer side, here as a share of the next finer window.
ZOOM = 4
LARGE, TAUGHT_COARSELY, VISIBLE_COARSELY = 1 / 2, 1 / 4, 1 / 32
MOST_COARSE_SHARE = 1 / 4  # of an image's tiles, for each level

MOST_EMPTY_SHARE = 0.5  # of the tiles of an image that has objects, and of an epoch's from images that have none
LEAST_VISIBLE_SHARE = 0.2  # of a cut object's box; with less it is ignored


@dataclass(frozen=True)
class Tiling:
    size: int
    longest_object: float = math.inf  # in pixels
    limit_empty: bool = True  # in training, whether images without objects give fewer tiles where they abound

    def sides(self, height: int, width: int) -> list[int]:
        """Return the windows' side at each level: the tile's, and coarser ones while an object may be large for it."""
        sides = [self.size]
        while sides[-1] < max(height, width) and self.longest_object > LARGE * sides[-1]:
            sides.append(min(ZOOM * sides[-1], max(height, width)))
        return sides

    def shares(self, height: int, width: int) -> tuple[float, float]:
        """Return an image's height and width, as shares of its tiles' longer side."""
        side = min(self.size, max(height, width))
        return height / side, width / side


class Tile(NamedTuple):
    level: int
    cell: int  # in the image's grid, row by row


def choose_tile_size(records: Records, input_size: tuple[int, int]) -> tuple[int | None, str]:
    """Return the size that `auto` stands for with a model's largest input, or None for whole images, and the reason."""
    records = records.with_objects(records.trainable)
    sizes, classes, (short, long) = records.sizes[records.owners], records.class_ids, sorted(input_size)
    scales = np.minimum(short / sizes.min(1), long / sizes.max(1))
    if not len(sizes) or np.median(sizes.max(1)) < ORDINARY_SIDE or np.median(scales) > 1 / LEAST_SHRINKING:
        return None, "they are not much larger than the model's input"
    sides = np.sqrt((records.boxes[:, 2:] - records.boxes[:, :2]).prod(1))
    common = np.flatnonzero(np.bincount(classes) >= RARE_CLASS_SHARE * len(classes))

    def small(values: NDArray[np.float64]) -> float:  # every class counts alike in AP
        return min([np.percentile(values, SMALL_PERCENTILE), *(np.median(values[classes == at]) for at in common)])

    own, shrunk = small(sides), small(sides * scales)
    size = max(short, int(short * own / WANTED) // SIZE_STEP * SIZE_STEP)
    reason = f"in a whole image the smaller objects would be {shrunk:.0f} pixels across"
    if shrunk >= TOO_SMALL or size >= np.median(sizes.max(1)):
        return None, f"the smaller objects are still {shrunk:.0f} pixels across at the model's input"
    return size, f"{reason}, and in a tile they are {own * short / size:.0f}"


def longest_object(records: Records) -> int:
    return math.ceil(_lengths(records.boxes[records.trainable]).max(initial=0))


def tile_counts(records: Records, tiling: Tiling) -> Indices:
    """Return how many tiles an epoch takes from each image at each level, (images, levels).

    The finest cover its area once. A coarser level has one for each large object, within limits. Where images
    without objects would fill most of the epoch, each gives only some of its tiles.
    """
    sizes, lengths = records.sizes, _lengths(records.boxes) * records.trainable
    counts = [cell_counts(records, tiling)]
    for finer in tiling.sides(*sizes.max(0).tolist())[:-1]:
        large = np.bincount(records.owners[lengths > LARGE * finer], minlength=len(records))
        wanted = np.minimum(large, (MOST_COARSE_SHARE * counts[0]).astype(np.int64))
        counts.append(np.maximum(wanted, _grid(sizes, ZOOM * finer).prod(1)) * (sizes.max(1) > finer))
    by_level = np.stack(counts, 1)
    return _with_fewer_empty(by_level, records) if tiling.limit_empty else by_level


def cell_counts(records: Records, tiling: Tiling) -> Indices:
    """Return how many of the finest tiles cover each image, (images,)."""
    return _grid(records.sizes, tiling.size).prod(1)


def densest_tile(records: Records, tiling: Tiling) -> int:
    """Return a close upper bound on the objects that one tile teaches."""
    return _most_in_a_tile(records.with_objects(records.trainable), tiling, TAUGHT_COARSELY)


def most_ignored(records: Records, tiling: Tiling) -> int:
    """Return an upper bound on the regions that one tile ignores: crowds, and objects that are cut off or too small."""
    return _most_in_a_tile(records, tiling, VISIBLE_COARSELY)


def _with_fewer_empty(counts: Indices, records: Records) -> Indices:
    """Every image keeps a tile, as it would count once without tiles."""
    is_empty = records.with_objects(records.trainable).object_counts == 0
    allowed = counts[~is_empty].sum() * MOST_EMPTY_SHARE / (1 - MOST_EMPTY_SHARE)
    if counts[is_empty].sum() <= allowed:
        return counts
    fewer = (counts * allowed / counts[is_empty].sum()).astype(np.int64)
    fewer[:, 0] = fewer[:, 0].clip(min=1)
    return np.where(is_empty[:, None], fewer, counts)


def _most_in_a_tile(records: Records, tiling: Tiling, least_share: float) -> int:
    """At a coarser level, an object counts from a length of `least_share` of the next finer window."""
    counts, most = records.object_counts, 0
    for index in np.argsort(-counts).tolist():
        if counts[index] <= most:
            break
        image, objects = records.rows(index)
        boxes, sides = records.columns.boxes[objects], tiling.sides(*records.columns.sizes[image].tolist())
        for finer, side in zip([0, *sides], sides, strict=False):
            most = max(most, _most_in_a_window(boxes[_lengths(boxes) >= least_share * finer], side))
    return most


class TiledImage:
    """A record's image, decoded once, from which tiles are cut. None keeps more than `detail` pixels on a side."""

    def __init__(self, record: Record, tiling: Tiling, detail: int) -> None:
        self._record, self._detail = record, detail
        self._size = np.array([record["width"], record["height"]])
        self._sides = tiling.sides(record["height"], record["width"])
        self._image, span = open_record_image(record, detail / min(tiling.size, self._size.max()))
        self._factors = span / self._size
        self._boxes = np.array([entry["bbox"] for entry in record["annotations"]], np.float64).reshape(-1, 4)
        self._crowd = np.array([bool(entry.get("iscrowd")) for entry in record["annotations"]], np.bool_)

    @property
    def cell_count(self) -> int:
        return int(_grid(self._size, self._sides[0]).prod())

    def window(self, tile: Tile, rng: Generator, epoch_rng: Generator) -> Window:
        """`epoch_rng` starts alike for all tiles of an image in an epoch, so that its grid shifts as one."""
        side, boxes = self._sides[tile.level], self._boxes[~self._crowd]
        extent = np.minimum(side, self._size)
        if tile.level:
            large = boxes[_lengths(boxes) > LARGE * self._sides[tile.level - 1]]
            corner = _around(rng.choice(large), extent, rng) if len(large) else rng.random(2) * self._size - extent / 2
        else:
            grid = _grid(self._size, side)
            cell = np.array(divmod(tile.cell, grid[0])[::-1])
            corner = (cell + epoch_rng.random(2)) * self._size / grid - extent / 2
            corner = corner.clip(0, self._size - extent)
            if len(boxes) and _visible_shares(boxes, np.r_[corner, corner + extent]).max() < LEAST_VISIBLE_SHARE:
                cells = ((boxes[:, :2] + boxes[:, 2:]) / 2 * grid // self._size).astype(np.int64)
                empty_share = 1 - len(np.unique(cells, axis=0)) / grid.prod()
                if rng.random() * empty_share > MOST_EMPTY_SHARE:
                    corner = _around(rng.choice(boxes), extent, rng)
        corner = corner.clip(0, self._size - extent).round().astype(np.int64)
        return tuple(np.r_[corner, corner + extent].tolist())

    def cut(self, window: Window, level: int = 0) -> Record:
        """Return a window as a record that holds its image. Boxes are not clipped, so it shows how much is cut off."""
        x0, y0, x1, y1 = window
        size = np.array([x1 - x0, y1 - y0])
        kept = np.maximum((size * np.minimum(self._factors, self._detail / size.max())).round(), 1).astype(np.int64)
        box = np.minimum(np.tile(self._factors, 2) * window, self._image.size * 2)
        image = self._image.resize(tuple(kept.tolist()), Image.Resampling.BILINEAR, tuple(box), reducing_gap=2)
        own = {"width": x1 - x0, "height": y1 - y0, "annotations": list(self._objects_in(window, level))}
        return self._record | own | {"tile": image}

    def _objects_in(self, window: Window, level: int) -> Iterator[Record]:
        shares, lengths = _visible_shares(self._boxes, window), _lengths(self._boxes)
        finer, origin = self._sides[level - 1] if level else 0, window[:2]
        taught = ~self._crowd & (shares >= LEAST_VISIBLE_SHARE) & (lengths >= TAUGHT_COARSELY * finer)
        for index in np.flatnonzero((shares > 0) & (lengths >= VISIBLE_COARSELY * finer)).tolist():
            entry = self._record["annotations"][index]
            moved = entry | {"bbox": (self._boxes[index] - origin * 2).tolist(), "iscrowd": int(not taught[index])}
            if isinstance(mask := entry.get("segmentation"), dict):
                moved["segmentation"] = mask | {"origin": origin}
            elif mask:
                moved["segmentation"] = [(np.reshape(points, (-1, 2)) - origin).ravel().tolist() for points in mask]
            yield moved


def _lengths(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return (boxes[:, 2:] - boxes[:, :2]).max(1)


def _grid(sizes: Indices, side: int) -> Indices:
    return np.maximum(np.floor(sizes / side + 0.5), 1).astype(np.int64)


def _visible_shares(boxes: NDArray[np.float64], window: Any) -> NDArray[np.float64]:
    inside = np.minimum(boxes[:, 2:], window[2:]) - np.maximum(boxes[:, :2], window[:2])
    return inside.clip(0).prod(1) / np.maximum((boxes[:, 2:] - boxes[:, :2]).prod(1), 1e-12)


def _around(box: NDArray[np.float64], extent: Indices, rng: Generator) -> NDArray[np.float64]:
    """Return the corner of a random window that holds the box, or lies within it."""
    return box[:2] + rng.random(2) * (box[2:] - extent - box[:2])


def _most_in_a_window(boxes: NDArray[np.float64], side: int) -> int:
    """Each box adds one to the cells in which the corner of a window that meets it can lie."""
    if not len(boxes):
        return 0
    cell = max(side / 16, boxes.max() / 1024)
    (x0, y0), (x1, y1) = ((at.clip(0) // cell).astype(np.int64).T for at in (boxes[:, :2] - side, boxes[:, 2:] + cell))
    changes = np.zeros((y1.max() + 1, x1.max() + 1), np.int64)
    for rows, columns, change in ((y0, x0, 1), (y0, x1, -1), (y1, x0, -1), (y1, x1, 1)):
        np.add.at(changes, (rows, columns), change)
    return int(changes.cumsum(0).cumsum(1).max())
