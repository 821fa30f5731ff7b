"""Conversions between COCO segmentations and MaskCrops. None makes a bitmap of the whole image."""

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
    if isinstance(segmentation, dict) and "origin" in segmentation:  # of a tile, in the image that the RLE spans
        (x0, y0), whole = segmentation["origin"], _rle_to_crop(segmentation["counts"], *segmentation["size"])
        part = whole and clipped(MaskCrop(whole.left - x0, whole.top - y0, whole.pixels), height, width)
        return part and trimmed(part.left, part.top, part.pixels)
    if isinstance(segmentation, dict):
        return _rle_to_crop(segmentation["counts"], height, width)
    return polygons_to_crop([np.reshape(polygon, (-1, 2)) for polygon in segmentation], height, width)


def polygons_to_crop(polygons: Sequence[NDArray[np.float64]], height: int, width: int) -> MaskCrop | None:
    """Fill polygons, each (points, 2), by pycocotools' rule, within their own window of the image."""
    polygons = [polygon for polygon in polygons if len(polygon) >= 3]
    if not polygons:
        return None
    points = np.concatenate(polygons)
    (x0, y0), (x1, y1) = points.min(0).tolist(), points.max(0).tolist()
    left, top = max(math.floor(x0), 0), max(math.floor(y0), 0)
    right, bottom = min(math.ceil(x1), width), min(math.ceil(y1), height)
    if right <= left or bottom <= top:
        return None
    shifted = [(polygon - (left, top)).ravel().tolist() for polygon in polygons]
    parts = coco_mask.frPyObjects(shifted, bottom - top, right - left)
    merged = parts[0] if len(parts) == 1 else coco_mask.merge(parts)
    crop = _rle_to_crop(merged["counts"], bottom - top, right - left)
    return crop and MaskCrop(left + crop.left, top + crop.top, crop.pixels)


def _rle_to_crop(counts: Any, height: int, width: int) -> MaskCrop | None:
    if len(counts) == 0:
        return None
    if isinstance(counts, str):
        counts = counts.encode()
    runs = rle.decompress([counts])[0] if isinstance(counts, bytes) else np.asarray(counts, np.int64)
    if runs.min() < 0 or runs.sum() != height * width:
        return None
    edges = np.cumsum(runs)[: len(runs) // 2 * 2].reshape(-1, 2)  # where each run of the object starts and ends
    edges = edges[edges[:, 1] > edges[:, 0]]
    if not len(edges):
        return None
    columns, rows = np.divmod(edges - (0, 1), height)
    wraps = (columns[:, 0] != columns[:, 1]).any()
    top, bottom = (0, height) if wraps else (int(rows.min()), int(rows.max()) + 1)
    left, right = int(columns[0, 0]), int(columns[-1, 1]) + 1
    window_edges = (columns - left) * (bottom - top) + rows - top + (0, 1)
    window_runs = np.diff(np.concatenate([[0], window_edges.ravel(), [(right - left) * (bottom - top)]]))
    pixels = np.repeat(np.arange(len(window_runs)) % 2 == 1, window_runs)
    return MaskCrop(left, top, pixels.reshape(right - left, bottom - top).T)


def trimmed(left: int, top: int, pixels: NDArray[np.bool_]) -> MaskCrop | None:
    """Return the part of `pixels` that is not empty, or None."""
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    if not len(rows):
        return None
    inner = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return MaskCrop(left + int(columns[0]), top + int(rows[0]), inner)


def clipped(crop: MaskCrop, height: int, width: int) -> MaskCrop:
    """Return the part of `crop` that lies inside an image of this size."""
    left, top = max(crop.left, 0), max(crop.top, 0)
    rows = slice(top - crop.top, max(height - crop.top, 0))
    return MaskCrop(left, top, crop.pixels[rows, left - crop.left : max(width - crop.left, 0)])


def crop_box(crop: MaskCrop) -> tuple[int, int, int, int]:
    return crop.left, crop.top, crop.left + crop.pixels.shape[1], crop.top + crop.pixels.shape[0]


def crop_to_rle(crop: MaskCrop | None, height: int, width: int) -> dict[str, Any]:
    """Return COCO's compressed RLE, with `counts` as text, of a mask in an image of this size. None is empty."""
    edges = np.zeros(0, np.int64)
    if crop is not None:
        crop = clipped(crop, height, width)
        padded = np.pad(crop.pixels.T, ((0, 0), (1, 1)))
        columns, rows = np.nonzero(padded[:, 1:] != padded[:, :-1])
        # A run that ends at the foot of one column and goes on at the head of the next is one run.
        edges, times = np.unique((columns + crop.left) * height + rows + crop.top, return_counts=True)
        edges = edges[(times == 1) & (edges < height * width)]
    runs = np.diff(np.concatenate([[0], edges, [height * width]]))
    return {"size": [height, width], "counts": rle.compress(runs.tolist(), height, width)}
