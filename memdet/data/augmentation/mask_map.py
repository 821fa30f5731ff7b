"""Any number of masks, which may overlap, as one array that a transform can move as it moves the image.

A bitmap for each object would take objects times pixels of memory. Instead the objects are painted onto one map, in
order. Where an object covers a value, a new value takes its place, and remembers the covered one as its parent. So each
value stands for a set of objects, and taking the objects off again, from the top, gives back every whole mask.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from memdet.structures import MaskCrop

FIRST_VALUE = 256  # libraries pad a mask with the image's grey, or with 255; all lower values mean no object


class MaskMap:
    def __init__(self, masks: Sequence[MaskCrop | None], height: int, width: int) -> None:
        self.values = np.zeros((height, width), np.int32)
        self._ranges: list[slice] = []  # the values that each object brought
        parents = [np.zeros(FIRST_VALUE, np.int32)]
        next_value = FIRST_VALUE
        for mask in masks:
            first_value = next_value
            if mask is not None:
                x0, y0, x1, y1 = mask.box
                window = self.values[y0:y1, x0:x1]
                covered, which = np.unique(window[mask.pixels], return_inverse=True)
                window[mask.pixels] = first_value + which
                parents.append(covered)
                next_value += len(covered)
            self._ranges.append(slice(first_value, next_value))
        self._parents = np.concatenate(parents)  # by value

    def masks_in(self, moved: NDArray[np.number]) -> list[MaskCrop | None]:
        """Return each object's mask from a moved copy of `values`."""
        is_known = (moved >= FIRST_VALUE) & (moved < len(self._parents))
        values = np.where(is_known, moved, 0).astype(np.int32)
        lows, highs = self._extents(values)
        masks = []
        for own in reversed(self._ranges):
            y0, x0 = lows[own].min(0, initial=max(values.shape))
            y1, x1 = highs[own].max(0, initial=0)
            window = values[y0:y1, x0:x1]
            pixels = window >= own.start  # the later objects are off already
            masks.append(MaskCrop(int(x0), int(y0), pixels).trimmed())

            # Take the object off: its pixels, and their extents, go back to the values that it covered.
            window[pixels] = self._parents[window[pixels]]
            np.minimum.at(lows, self._parents[own], lows[own])
            np.maximum.at(highs, self._parents[own], highs[own])
        return masks[::-1]

    def _extents(self, values: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the row and column at which each value starts, and at which it ends, each (values, 2)."""
        from scipy.ndimage import find_objects

        lows = np.full((len(self._parents), 2), max(values.shape))
        highs = np.zeros((len(self._parents), 2), np.int64)
        for value, place in enumerate(find_objects(values), start=1):
            if place is not None:
                rows, columns = place
                lows[value] = rows.start, columns.start
                highs[value] = rows.stop, columns.stop
        return lows, highs
