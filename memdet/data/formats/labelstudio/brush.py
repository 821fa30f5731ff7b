"""Label Studio's brush masks, which are RGBA pixels in the bit stream of the JavaScript library @thi.ng/rle-pack.

The stream starts with a header: the number of values (32 bits), the bits of one value (5 bits), and four sizes for a
packet's length (4 bits each). Each packet then has a bit that says whether one value repeats, the choice of a size
(2 bits), its length, and its one value or all its values. Sizes and lengths are stored as one less than they are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.problems import LabelError

CHANNELS = 4  # the last, alpha, says where the brush has painted


def decode_brush(encoded: list[Any], height: int, width: int) -> NDArray[np.bool_]:
    """Return the painted pixels, (height, width), from the stream's bytes."""
    try:
        values, ends = _runs(_Bits(bytes(encoded)), height, width)
    except (TypeError, ValueError):
        raise LabelError("the brush mask's `rle` is damaged.") from None
    is_painted = np.array(values) > max(values, default=0) / 2  # the brush smooths its edges
    alphas_in_run = np.diff(np.array(ends) // CHANNELS)
    return np.repeat(is_painted, alphas_in_run).reshape(height, width)


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._digits = format(int.from_bytes(data, "big"), f"0{8 * len(data)}b")
        self._position = 0

    def take(self, count: int) -> int:
        """Read a number of `count` bits. Past the end of the stream, this raises ValueError."""
        start = self._position
        self._position += count
        return int(self._digits[start : self._position], 2)


def _runs(bits: _Bits, height: int, width: int) -> tuple[list[int], list[int]]:
    """Return each run's value, and the positions at which the runs start and end."""
    total = bits.take(32)
    value_bits = bits.take(5) + 1
    length_bits = [bits.take(4) + 1 for _ in range(4)]
    if total != CHANNELS * width * height:
        raise LabelError(f"the brush mask has {total // CHANNELS:,} pixels, in {width}x{height}.")

    values = []
    ends = [0]
    while ends[-1] < total:
        repeats_one_value = bits.take(1)
        length = bits.take(length_bits[bits.take(2)]) + 1
        run_lengths = [length] if repeats_one_value else [1] * length
        for run_length in run_lengths:
            values.append(bits.take(value_bits))
            ends.append(min(ends[-1] + run_length, total))
    return values, ends
