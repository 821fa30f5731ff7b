"""Showing huge images as tiles: how large the tiles are, how many an epoch takes, and how many objects one can hold.

Tiles are level 0. If a dataset has objects that are large for a tile, there are coarser levels too, whose windows are
each four times as wide, and are shrunk to the same input size. An object's *length* is the longer side of its box.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import Indices, Records

Window = tuple[int, int, int, int]  # x0, y0, x1, y1

# For `auto`. An image stays whole if its longer side is under ORDINARY_SIDE, or if it shrinks by under LEAST_SHRINKING.
ORDINARY_SIDE = 1024
LEAST_SHRINKING = 1.5
# The sides of a dataset's smaller objects, in the model's pixels.
TOO_SMALL = 16  # one patch
WANTED = 24  # with room for the augmentation to shrink them
SMALL_PERCENTILE = 25
RARE_CLASS_SHARE = 0.02  # a class with less than this share of the objects has no say
SIZE_STEP = 32

ZOOM = 4  # from one level to the next
# An object's length, as a share of the next finer level's window.
LARGE = 1 / 2  # from here on it calls for the coarser level
TAUGHT_COARSELY = 1 / 4  # from here on it is taught there
VISIBLE_COARSELY = 1 / 32  # from here on it can be seen there, so it is an ignored region, and not background
MOST_COARSE_SHARE = 1 / 4  # of an image's tiles, for each coarser level

MOST_EMPTY_SHARE = 0.5  # of the tiles of an image that has objects, and of an epoch's from images that have none


@dataclass(frozen=True)
class Tiling:
    size: int  # a tile's side, in the image's own pixels
    longest_object: float = math.inf  # in pixels
    limit_empty: bool = True  # in training, whether images without objects give fewer tiles where they abound

    def sides(self, height: int, width: int) -> list[int]:
        """Return the windows' side at each level: the tile's, and coarser ones while an object may be large for it."""
        longer_side = max(height, width)
        sides = [self.size]
        while sides[-1] < longer_side and self.longest_object > LARGE * sides[-1]:
            sides.append(min(ZOOM * sides[-1], longer_side))
        return sides

    def shares(self, height: int, width: int) -> tuple[float, float]:
        """Return an image's height and width, as shares of its tiles' longer side."""
        side = min(self.size, max(height, width))
        return height / side, width / side


def choose_tile_size(records: Records, input_size: tuple[int, int]) -> tuple[int | None, str]:
    """Return the size that `auto` stands for with a model's largest input, or None for whole images, and the reason."""
    records = records.with_objects(records.trainable)
    short_input, long_input = sorted(input_size)
    image_sizes = records.sizes[records.owners]  # (objects, 2), so that an image counts as often as it has objects
    scales = np.minimum(short_input / image_sizes.min(1), long_input / image_sizes.max(1))
    usual_side = np.median(image_sizes.max(1)) if len(image_sizes) else 0
    if usual_side < ORDINARY_SIDE or np.median(scales) > 1 / LEAST_SHRINKING:
        return None, "they are not much larger than the model's input"

    object_sides = np.sqrt((records.boxes[:, 2:] - records.boxes[:, :2]).prod(1))
    small_in_image = _small_side(object_sides, records.class_ids)
    small_in_input = _small_side(object_sides * scales, records.class_ids)
    wanted_size = int(short_input * small_in_image / WANTED)
    size = max(short_input, wanted_size // SIZE_STEP * SIZE_STEP)
    if small_in_input >= TOO_SMALL or size >= usual_side:
        return None, f"the smaller objects are still {small_in_input:.0f} pixels across at the model's input"
    small_in_tile = small_in_image * short_input / size
    return size, (
        f"in a whole image the smaller objects would be {small_in_input:.0f} pixels across, "
        f"and in a tile they are {small_in_tile:.0f}"
    )


def longest_object(records: Records) -> int:
    return math.ceil(lengths_of(records.boxes[records.trainable]).max(initial=0))


def tile_counts(records: Records, tiling: Tiling) -> Indices:
    """Return how many tiles an epoch takes from each image at each level, (images, levels).

    The finest cover its area once. A coarser level has one for each large object, within limits. Where images
    without objects would fill most of the epoch, each gives only some of its tiles.
    """
    sizes = records.sizes
    lengths = lengths_of(records.boxes) * records.trainable
    finest = cell_counts(records, tiling)
    counts = [finest]
    sides = tiling.sides(*sizes.max(0).tolist())
    for finer_side in sides[:-1]:
        large_objects = np.bincount(records.owners[lengths > LARGE * finer_side], minlength=len(records))
        wanted = np.minimum(large_objects, (MOST_COARSE_SHARE * finest).astype(np.int64))
        to_cover_once = grid_of(sizes, ZOOM * finer_side).prod(1)
        has_level = sizes.max(1) > finer_side
        counts.append(np.maximum(wanted, to_cover_once) * has_level)
    by_level = np.stack(counts, 1)
    if tiling.limit_empty:
        return _with_fewer_empty(by_level, records)
    return by_level


def cell_counts(records: Records, tiling: Tiling) -> Indices:
    """Return how many of the finest tiles cover each image, (images,)."""
    return grid_of(records.sizes, tiling.size).prod(1)


def densest_tile(records: Records, tiling: Tiling) -> int:
    """Return a close upper bound on the objects that one tile teaches."""
    return _most_in_a_tile(records.with_objects(records.trainable), tiling, TAUGHT_COARSELY)


def most_ignored(records: Records, tiling: Tiling) -> int:
    """Return an upper bound on the regions that one tile ignores: crowds, and objects that are cut off or too small."""
    return _most_in_a_tile(records, tiling, VISIBLE_COARSELY)


def lengths_of(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return (boxes[:, 2:] - boxes[:, :2]).max(1)


def grid_of(sizes: Indices, side: int) -> Indices:
    """Return the nearest whole number of windows along each side, and at least one."""
    return np.maximum(np.floor(sizes / side + 0.5), 1).astype(np.int64)


def _small_side(sides: NDArray[np.float64], classes: Indices) -> float:
    """Return the side of the smaller objects. As every class counts alike in AP, the smallest class can decide it."""
    common_classes = np.flatnonzero(np.bincount(classes) >= RARE_CLASS_SHARE * len(classes))
    class_medians = [np.median(sides[classes == class_id]) for class_id in common_classes]
    return min([np.percentile(sides, SMALL_PERCENTILE), *class_medians])


def _with_fewer_empty(counts: Indices, records: Records) -> Indices:
    """Cut the tiles of the images without objects down to their allowed share of the epoch."""
    is_empty = records.with_objects(records.trainable).object_counts == 0
    allowed = counts[~is_empty].sum() * MOST_EMPTY_SHARE / (1 - MOST_EMPTY_SHARE)
    if counts[is_empty].sum() <= allowed:
        return counts
    fewer = (counts * allowed / counts[is_empty].sum()).astype(np.int64)
    fewer[:, 0] = fewer[:, 0].clip(min=1)  # every image keeps a tile, as it would count once without tiles
    return np.where(is_empty[:, None], fewer, counts)


def _most_in_a_tile(records: Records, tiling: Tiling, least_share: float) -> int:
    """At a coarser level, an object counts from a length of `least_share` of the next finer window."""
    counts = records.object_counts
    most = 0
    for index in np.argsort(-counts).tolist():
        if counts[index] <= most:
            break  # no tile of this image, or of a later one, can hold more
        image, objects = records.rows(index)
        boxes = records.columns.boxes[objects]
        finer_side = 0
        for side in tiling.sides(*records.columns.sizes[image].tolist()):
            counted = boxes[lengths_of(boxes) >= least_share * finer_side]
            most = max(most, _most_in_a_window(counted, side))
            finer_side = side
    return most


def _most_in_a_window(boxes: NDArray[np.float64], side: int) -> int:
    """Return a close upper bound on the boxes that one square window can meet."""
    if not len(boxes):
        return 0
    # A window meets a box if its top left corner lies in a certain rectangle. On a coarse grid, each box adds one to
    # the cells of that rectangle. Only the rectangle's corners are marked, and two running sums fill it.
    cell = max(side / 16, boxes.max() / 1024)
    x0, y0 = ((boxes[:, :2] - side).clip(0) // cell).astype(np.int64).T
    x1, y1 = ((boxes[:, 2:] + cell).clip(0) // cell).astype(np.int64).T
    changes = np.zeros((y1.max() + 1, x1.max() + 1), np.int64)
    for rows, columns, change in ((y0, x0, 1), (y0, x1, -1), (y1, x0, -1), (y1, x1, 1)):
        np.add.at(changes, (rows, columns), change)
    return int(changes.cumsum(0).cumsum(1).max())
