"""Conversions between COCO's segmentations, which are polygons or RLE, and MaskCrops.

None of them makes a bitmap of the whole image, so a small object in a large photo costs little.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from memdet.data.annotations import rle
from memdet.structures import MaskCrop


def segmentation_to_crop(segmentation: Any, height: int, width: int) -> MaskCrop | None:
    """Return the mask of COCO polygons or RLE in an image of this size, or None if it is empty or damaged."""
    if not segmentation:
        return None
    if not isinstance(segmentation, dict):
        return polygons_to_crop([np.reshape(polygon, (-1, 2)) for polygon in segmentation], height, width)
    if "origin" in segmentation:
        return _tile_rle_to_crop(segmentation, height, width)
    return _rle_to_crop(segmentation["counts"], height, width)


def polygons_to_crop(polygons: Sequence[NDArray[np.floating]], height: int, width: int) -> MaskCrop | None:
    """Fill polygons, each (points, 2), by pycocotools' rule. Only their own window of the image is filled."""
    polygons = [polygon for polygon in polygons if len(polygon) >= 3]
    if not polygons:
        return None
    points = np.concatenate(polygons)
    x0, y0 = points.min(axis=0).tolist()
    x1, y1 = points.max(axis=0).tolist()
    left = max(math.floor(x0), 0)
    top = max(math.floor(y0), 0)
    window_width = min(math.ceil(x1), width) - left
    window_height = min(math.ceil(y1), height) - top
    if window_width <= 0 or window_height <= 0:
        return None

    in_window = [(polygon - (left, top)).ravel().tolist() for polygon in polygons]
    parts = coco_mask.frPyObjects(in_window, window_height, window_width)
    union = parts[0] if len(parts) == 1 else coco_mask.merge(parts)
    crop = _rle_to_crop(union["counts"], window_height, window_width)
    if crop is None:
        return None
    return MaskCrop(left + crop.left, top + crop.top, crop.pixels)


def crop_to_rle(crop: MaskCrop | None, height: int, width: int) -> dict[str, Any]:
    """Return a mask in an image of this size as COCO's compressed RLE, with `counts` as text. None is an empty mask."""
    edges = np.zeros(0, np.int64)  # where the runs change, counted down the image's columns
    if crop is not None:
        crop = crop.clipped(height, width)
        by_column = np.pad(crop.pixels.T, ((0, 0), (1, 1)))  # (crop's width, crop's height + 2)
        columns, rows = np.nonzero(by_column[:, 1:] != by_column[:, :-1])
        positions = (columns + crop.left) * height + rows + crop.top
        # A run that ends at the foot of one column and goes on at the head of the next is one run.
        edges, times = np.unique(positions, return_counts=True)
        edges = edges[(times == 1) & (edges < height * width)]
    runs = np.diff(np.concatenate([[0], edges, [height * width]]))
    return {"size": [height, width], "counts": rle.compress(runs.tolist(), height, width)}


def _tile_rle_to_crop(segmentation: dict[str, Any], tile_height: int, tile_width: int) -> MaskCrop | None:
    """A tile's record keeps the RLE of the whole image, with the tile's top left corner as its `origin`."""
    whole = _rle_to_crop(segmentation["counts"], *segmentation["size"])
    if whole is None:
        return None
    tile_left, tile_top = segmentation["origin"]
    in_tile = MaskCrop(whole.left - tile_left, whole.top - tile_top, whole.pixels)
    return in_tile.clipped(tile_height, tile_width).trimmed()


def _rle_to_crop(counts: Any, height: int, width: int) -> MaskCrop | None:
    if len(counts) == 0:
        return None
    runs = _runs_of(counts)
    if runs.min() < 0 or runs.sum() != height * width:
        return None
    pair_count = len(runs) // 2
    spans = np.cumsum(runs)[: 2 * pair_count].reshape(-1, 2)  # (object's runs, 2): each one's start and end
    spans = spans[spans[:, 1] > spans[:, 0]]
    if not len(spans):
        return None

    columns, rows = np.divmod(spans - (0, 1), height)  # of each run's first and last pixel
    left = int(columns[0, 0])
    right = int(columns[-1, 1]) + 1
    if (columns[:, 0] != columns[:, 1]).any():  # a run goes on in the next column, so it touches both edges
        top, bottom = 0, height
    else:
        top, bottom = int(rows.min()), int(rows.max()) + 1

    crop_height = bottom - top
    crop_width = right - left
    spans_in_crop = (columns - left) * crop_height + rows - top + (0, 1)
    runs_in_crop = np.diff(np.concatenate([[0], spans_in_crop.ravel(), [crop_width * crop_height]]))
    is_object = np.arange(len(runs_in_crop)) % 2 == 1
    by_column = np.repeat(is_object, runs_in_crop).reshape(crop_width, crop_height)
    return MaskCrop(left, top, by_column.T)


def _runs_of(counts: Any) -> NDArray[np.int64]:
    """COCO gives the runs as a list of numbers, or compressed as text."""
    if isinstance(counts, str):
        counts = counts.encode()
    if isinstance(counts, bytes):
        return rle.decompress([counts])[0]
    return np.asarray(counts, np.int64)
