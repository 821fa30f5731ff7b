"""Choosing training windows in one huge image, and cutting them out.

A tile is a record of its own, so it goes through any augmentation as a whole image does.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from memdet.data.annotations.oriented import corners_of, cut_at_edges
from memdet.data.annotations.records import Indices, Record
from memdet.data.images.reading import open_record_image
from memdet.data.loading.tiles import (
    LARGE,
    MOST_EMPTY_SHARE,
    TAUGHT_COARSELY,
    VISIBLE_COARSELY,
    Tiling,
    Window,
    grid_of,
    lengths_of,
)

LEAST_VISIBLE_SHARE = 0.2  # of a cut object's box; with less it is ignored


class Tile(NamedTuple):
    level: int
    cell: int  # in the image's grid, row by row


class TiledImage:
    """A record's image, decoded once, from which tiles are cut. No tile keeps more than `detail` pixels on a side.

    Sizes and points in this class are (2,) arrays of x and y.
    """

    def __init__(self, record: Record, tiling: Tiling, detail: int, oriented: bool = False) -> None:
        self._record = record
        self._detail = detail
        self._size = np.array([record["width"], record["height"]])
        self._sides = tiling.sides(record["height"], record["width"])
        self._image, span = open_record_image(record, detail / min(tiling.size, self._size.max()))
        self._factors = span / self._size  # the decoded image's pixels for each of the labels' pixels
        self._boxes = np.array([entry["bbox"] for entry in record["annotations"]], np.float64).reshape(-1, 4)
        self._crowd = np.array([bool(entry.get("iscrowd")) for entry in record["annotations"]], np.bool_)
        self._corners = corners_of(record) if oriented else None

    @property
    def cell_count(self) -> int:
        return int(grid_of(self._size, self._sides[0]).prod())

    def window(self, tile: Tile, rng: Generator, epoch_rng: Generator) -> Window:
        """Draw a tile's place. `epoch_rng` starts alike for all of an image's tiles in an epoch."""
        extent = np.minimum(self._sides[tile.level], self._size)
        if tile.level == 0:
            corner = self._corner_in_grid(tile.cell, extent, rng, epoch_rng)
        else:
            corner = self._corner_near_large_object(tile.level, extent, rng)
        corner = corner.clip(0, self._size - extent).round().astype(np.int64)
        return tuple(np.concatenate([corner, corner + extent]).tolist())

    def cut(self, window: Window, level: int = 0) -> Record:
        """Return a window as a record that holds its image. Boxes are not clipped, so it shows how much is cut off."""
        x0, y0, x1, y1 = window
        size = np.array([x1 - x0, y1 - y0])
        scale = np.minimum(self._factors, self._detail / size.max())
        kept_size = np.maximum((size * scale).round(), 1).astype(np.int64)
        source = np.minimum(np.tile(self._factors, 2) * window, np.tile(self._image.size, 2))
        image = self._image.resize(tuple(kept_size.tolist()), Image.Resampling.BILINEAR, tuple(source), reducing_gap=2)
        annotations = list(self._annotations_in(window, level))
        return self._record | {"width": x1 - x0, "height": y1 - y0, "annotations": annotations, "tile": image}

    def _corner_in_grid(self, cell: int, extent: Indices, rng: Generator, epoch_rng: Generator) -> NDArray[np.float64]:
        """Return the top left of a cell's tile. The whole grid shifts as one from epoch to epoch."""
        grid = grid_of(self._size, self._sides[0])
        row, column = divmod(cell, grid[0])
        corner = (np.array([column, row]) + epoch_rng.random(2)) * self._size / grid - extent / 2
        corner = corner.clip(0, self._size - extent)

        boxes = self._boxes[~self._crowd]
        window = np.concatenate([corner, corner + extent])
        if not len(boxes) or _visible_shares(boxes, window).max() >= LEAST_VISIBLE_SHARE:
            return corner
        # This tile is empty. In a sparse image, so many of those move onto an object that the rest keep to their share.
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        occupied_cells = np.unique((centres * grid // self._size).astype(np.int64), axis=0)
        empty_share = 1 - len(occupied_cells) / grid.prod()
        if rng.random() * empty_share > MOST_EMPTY_SHARE:
            return _corner_around(rng.choice(boxes), extent, rng)
        return corner

    def _corner_near_large_object(self, level: int, extent: Indices, rng: Generator) -> NDArray[np.float64]:
        """Return the top left of a coarse window. If the image has no large object, it lies anywhere."""
        boxes = self._boxes[~self._crowd]
        large = boxes[lengths_of(boxes) > LARGE * self._sides[level - 1]]
        if len(large):
            return _corner_around(rng.choice(large), extent, rng)
        return rng.random(2) * self._size - extent / 2

    def _annotations_in(self, window: Window, level: int) -> Iterator[Record]:
        """Yield what a window shows, in its own pixels. What is not to be taught is marked as a crowd."""
        x0, y0, x1, y1 = window
        origin = x0, y0
        finer_side = self._sides[level - 1] if level else 0
        lengths = lengths_of(self._boxes)
        shares = _visible_shares(self._boxes, window)
        if self._corners is not None:  # a window may hold a corner of the hull, and little or none of the object
            near = shares > 0
            _, shares[near] = cut_at_edges(self._corners[near] - origin, (y1 - y0, x1 - x0))
        is_visible = (shares > 0) & (lengths >= VISIBLE_COARSELY * finer_side)
        is_taught = ~self._crowd & (shares >= LEAST_VISIBLE_SHARE) & (lengths >= TAUGHT_COARSELY * finer_side)

        for index in np.flatnonzero(is_visible).tolist():
            entry = dict(self._record["annotations"][index])
            entry["bbox"] = (self._boxes[index] - (x0, y0, x0, y0)).tolist()
            entry["iscrowd"] = int(not is_taught[index])
            entry["corners"] = None if self._corners is None else self._corners[index] - origin
            if entry.get("segmentation"):
                entry["segmentation"] = _shifted_segmentation(entry["segmentation"], origin)
            yield entry


def _shifted_segmentation(segmentation: Any, origin: tuple[int, int]) -> Any:
    if isinstance(segmentation, dict):  # run lengths stay those of the whole image, and are cut when they are decoded
        return segmentation | {"origin": origin}
    return [(np.reshape(polygon, (-1, 2)) - origin).ravel().tolist() for polygon in segmentation]


def _visible_shares(boxes: NDArray[np.float64], window: Any) -> NDArray[np.float64]:
    """Return the share of each box's area that lies in the window, (N,)."""
    visible_sides = np.minimum(boxes[:, 2:], window[2:]) - np.maximum(boxes[:, :2], window[:2])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return visible_sides.clip(0).prod(1) / np.maximum(areas, 1e-12)


def _corner_around(box: NDArray[np.float64], extent: Indices, rng: Generator) -> NDArray[np.float64]:
    """Return the top left of a random window that holds the box, or lies within it."""
    return box[:2] + rng.random(2) * (box[2:] - extent - box[:2])
