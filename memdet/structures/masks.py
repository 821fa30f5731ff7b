"""The forms in which `Instances` holds masks. None of them is a stack of full-size bitmaps.

| Type | Holds | Made by |
|---|---|---|
| `CropMasks` | a bitmap around each object | the training loader |
| `BoxMasks` | a small square that spans each box | a mask head like Mask R-CNN's |
| `ImageMasks` | a coarse map that spans the image | a mask head like RF-DETR's |
| `EncodedMasks` | COCO's run lengths or polygons | prediction and labels, in the original image's pixels |
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.structures.affine import Affine
from memdet.structures.arrays import Array, Size, concatenate, to_numpy
from memdet.structures.crops import MaskCrop

MASK_THRESHOLD = 0.5  # the least probability at which a pixel of BoxMasks belongs to its object
STRIP_PIXELS = 2**20  # ImageMasks are enlarged so many pixels at a time


class Masks(ABC):
    """One mask for each object of an image."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select(self, index: Any) -> Masks:
        """Return the masks that a slice, a boolean array or an array of indices picks."""

    @classmethod
    @abstractmethod
    def cat(cls, parts: Sequence[Any]) -> Masks: ...

    def map_arrays(self, function: Callable[[Array], Array]) -> Masks:
        """Apply a function to the arrays that can be tensors. Masks that always stay on the host have none."""
        return self

    def transform(self, affine: Affine, size: Size | None = None) -> Masks:
        """Move the masks as their image is moved. `size` is that of the new image."""
        raise ValueError(f"{type(self).__name__} cannot follow {affine}. Turn them into CropMasks first.")

    def clip(self, size: Size) -> Masks:
        """Drop what lies outside an image of this size. Masks that have no pixels yet lose it when they are pasted."""
        return self


class _TupleMasks(tuple[Any, ...], Masks):
    """Masks that are a tuple with one item for each object, which is None where the object has no mask."""

    def select(self, index: Any) -> Masks:
        if not isinstance(index, slice | list):
            index = to_numpy(index)
        rows = np.arange(len(self))[index]
        return type(self)(self[row] for row in rows.tolist())

    @classmethod
    def cat(cls, parts: Sequence[Any]) -> Masks:
        return cls(chain.from_iterable(parts))


class CropMasks(_TupleMasks):
    """A tuple with each object's `MaskCrop`, or None for an object that has no mask."""

    def transform(self, affine: Affine, size: Size | None = None) -> CropMasks:
        return CropMasks(crop and crop.transform(affine, size) for crop in self)

    def clip(self, size: Size) -> CropMasks:
        return CropMasks(crop and crop.clipped(*size).trimmed() for crop in self)


class EncodedMasks(_TupleMasks):
    """A tuple with each object's COCO segmentation. A detection's is compressed RLE, and a label's may be polygons."""


@dataclass(frozen=True)
class BoxMasks(Masks):
    """For each object, a small square of probabilities that is stretched over its box."""

    probabilities: Array  # (N, side, side)

    def __len__(self) -> int:
        return len(self.probabilities)

    def select(self, index: Any) -> BoxMasks:
        return BoxMasks(self.probabilities[index])

    @classmethod
    def cat(cls, parts: Sequence[BoxMasks]) -> BoxMasks:
        return cls(concatenate([part.probabilities for part in parts]))

    def map_arrays(self, function: Callable[[Array], Array]) -> BoxMasks:
        return BoxMasks(function(self.probabilities))

    def transform(self, affine: Affine, size: Size | None = None) -> Masks:
        if affine.only_scales_and_shifts:
            return self  # they follow their boxes
        return super().transform(affine, size)

    def paste(self, index: int, box: NDArray[np.floating]) -> MaskCrop:
        """Stretch one mask over its box, and return the pixels that the box touches."""
        probabilities = to_numpy(self.probabilities[index])
        x0, y0, x1, y1 = box.astype(np.float32)
        top, row_weights = _bilinear_weights(y0, y1, probabilities.shape[0])
        left, column_weights = _bilinear_weights(x0, x1, probabilities.shape[1])
        # Bilinear sampling is separable, so no grid of coordinates the size of the box is needed.
        # The result is laid out column by column, because run lengths are counted down the columns.
        by_column = column_weights @ (row_weights @ probabilities).T  # (width, height)
        return MaskCrop(left, top, (by_column >= MASK_THRESHOLD).T)


@dataclass(frozen=True)
class ImageMasks(Masks):
    """For each object, a map at any resolution that is stretched over the whole image.

    A pixel belongs to the object where the stretched map exceeds `threshold`: 0 suits logits, and 0.5 probabilities.
    """

    values: Array  # (N, height, width)
    threshold: float = 0.0
    # (N, 4) the x0, y0, x1, y1 that each map spans. A model leaves it out, and prediction fills it in.
    frames: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.values)

    def spanning(self, size: Size) -> ImageMasks:
        """Say how large the image is that the maps span, which `transform` and `paste` need to know."""
        height, width = size
        return replace(self, frames=np.tile([0.0, 0.0, width, height], (len(self), 1)))

    def select(self, index: Any) -> ImageMasks:
        values = self.values[index]
        if self.frames is None:
            return replace(self, values=values)
        if not isinstance(index, slice | list):
            index = to_numpy(index)
        return replace(self, values=values, frames=self.frames[index])

    @classmethod
    def cat(cls, parts: Sequence[ImageMasks]) -> ImageMasks:
        joined = replace(parts[0], values=concatenate([part.values for part in parts]))
        if joined.frames is None:
            return joined
        return replace(joined, frames=np.concatenate([part._known_frames() for part in parts]))

    def map_arrays(self, function: Callable[[Array], Array]) -> ImageMasks:
        return replace(self, values=function(self.values))

    def transform(self, affine: Affine, size: Size | None = None) -> Masks:
        if affine.only_scales_and_shifts:
            return replace(self, frames=affine.move_boxes(self._known_frames()))
        return super().transform(affine, size)

    def paste(self, index: int, box: NDArray[np.floating]) -> MaskCrop | None:
        """Stretch one map as `F.interpolate(mode="bilinear")` would, but only around the cells that are on.

        The box plays no part: such a mask may reach beyond it.
        """
        values = to_numpy(self.values[index]).astype(np.float32)
        cells = MaskCrop(0, 0, values > self.threshold).trimmed()
        if cells is None:
            return None
        x0, y0, x1, y1 = np.round(self._known_frames()[index]).astype(int).tolist()
        first_column, first_row, end_column, end_row = cells.box
        left, columns = _sampling_positions(x1 - x0, values.shape[1], first_column, end_column)
        top, rows = _sampling_positions(y1 - y0, values.shape[0], first_row, end_row)

        tall = np.ascontiguousarray(_interpolate_rows(values, rows).T)  # (cells across, height)
        by_column = np.empty((len(columns), len(rows)), np.bool_)
        step = max(STRIP_PIXELS // len(rows), 1)
        for start in range(0, len(columns), step):
            strip = slice(start, start + step)
            by_column[strip] = _interpolate_rows(tall, columns[strip]) > self.threshold
        return MaskCrop(x0 + left, y0 + top, by_column.T).trimmed()

    def _known_frames(self) -> NDArray[np.float64]:
        if self.frames is None:
            raise ValueError("These ImageMasks do not know their image's size. Call spanning((height, width)) first.")
        return self.frames


def _bilinear_weights(start: float, end: float, cells: int) -> tuple[int, NDArray[np.float32]]:
    """Return the first pixel between `start` and `end`, and each pixel's weights for the cells, (pixels, cells)."""
    first = int(np.floor(start))
    centres = np.arange(first, np.ceil(end), dtype=np.float64) + 0.5
    positions = (centres - start) / (end - start) * cells - 0.5
    distances = np.abs(positions[:, None] - np.arange(cells))
    return first, (1 - distances).clip(min=0).astype(np.float32)


def _sampling_positions(pixels: int, cells: int, first_cell: int, end_cell: int) -> tuple[int, NDArray[np.float64]]:
    """Along one side, return the first pixel that some cells can reach, and the pixels' places among the cells."""
    pixels_per_cell = pixels / cells
    first = max(math.floor((first_cell - 1) * pixels_per_cell), 0)
    end = min(math.ceil((end_cell + 1) * pixels_per_cell), pixels)
    positions = (np.arange(first, end) + 0.5) / pixels_per_cell - 0.5
    return first, positions.clip(0, cells - 1)


def _interpolate_rows(values: NDArray[np.float32], positions: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the rows of `values` at fractional positions, each a blend of its two neighbours."""
    before = positions.astype(np.int64)
    after = np.minimum(before + 1, len(values) - 1)
    share = (positions - before).astype(np.float32)[:, None]
    return values[before] * (1 - share) + values[after] * share
