"""Any number of masks, which may overlap, as one array that a transform can move as it moves the image.

Each value stands for one set of objects: those of its parent value, and the object that was painted over them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.masks import crop_box, trimmed
from memdet.structures import MaskCrop

FIRST_VALUE = 256  # libraries pad a mask with the image's grey, or with 255; all lower values mean no object


class MaskMap:
    def __init__(self, masks: Sequence[MaskCrop | None], height: int, width: int) -> None:
        self.values = np.zeros((height, width), np.int32)
        parents = [np.zeros(FIRST_VALUE, np.int32)]
        self._starts = [FIRST_VALUE]  # the values that an object brought lie between its start and the next
        for mask in masks:
            start = self._starts[-1]
            if mask is not None:
                x0, y0, x1, y1 = crop_box(mask)
                window = self.values[y0:y1, x0:x1]
                covered, which = np.unique(window[mask.pixels], return_inverse=True)
                window[mask.pixels] = start + which
                parents.append(covered)
                start += len(covered)
            self._starts.append(start)
        self._parents = np.concatenate(parents)

    def masks_in(self, moved: NDArray[np.number]) -> list[MaskCrop | None]:
        """Return each object's mask from a moved copy of `values`, by taking the objects off from the top."""
        from scipy.ndimage import find_objects

        count = len(self._parents)
        values = np.where((moved >= FIRST_VALUE) & (moved < count), moved, 0).astype(np.int32)
        lows, highs = np.full((count, 2), max(values.shape)), np.zeros((count, 2), int)
        for value, place in enumerate(find_objects(values), start=1):
            if place:
                lows[value], highs[value] = [side.start for side in place], [side.stop for side in place]
        masks = []
        for start, end in zip(self._starts[-2::-1], self._starts[:0:-1], strict=True):
            (y0, x0), (y1, x1) = lows[start:end].min(0, initial=max(values.shape)), highs[start:end].max(0, initial=0)
            window = values[y0:y1, x0:x1]
            pixels = window >= start
            window[pixels] = self._parents[window[pixels]]
            np.minimum.at(lows, self._parents[start:end], lows[start:end])
            np.maximum.at(highs, self._parents[start:end], highs[start:end])
            masks.append(trimmed(int(x0), int(y0), pixels))
        return masks[::-1]
