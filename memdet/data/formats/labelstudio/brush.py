"""Label Studio's brush masks, which are RGBA pixels in the bit stream of the JavaScript library @thi.ng/rle-pack.

The stream starts with a header: the number of values (32 bits), the bits of one value (5 bits), and four sizes for a
packet's length (4 bits each). Each packet then has a bit that says whether one value repeats, the choice of a size
(2 bits), its length, and its one value or all its values. Sizes and lengths are stored as one less than they are.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.problems import LabelError
from memdet.structures import MaskCrop

CHANNELS = 4  # the last, alpha, says where the brush has painted
VALUE_BITS = 8
LENGTH_BITS = (3, 4, 8, 16)  # the sizes that Label Studio itself uses


def decode_brush(encoded: list[Any], height: int, width: int) -> NDArray[np.bool_]:
    """Return the painted pixels, (height, width), from the stream's bytes."""
    try:
        values, ends = _runs(_Bits(bytes(encoded)), height, width)
    except (TypeError, ValueError):
        raise LabelError("the brush mask's `rle` is damaged.") from None
    is_painted = np.array(values) > max(values, default=0) / 2  # the brush smooths its edges
    alphas_in_run = np.diff(np.array(ends) // CHANNELS)
    return np.repeat(is_painted, alphas_in_run).reshape(height, width)


def encode_brush(crop: MaskCrop, height: int, width: int) -> list[int]:
    """Return the stream's bytes for a mask that lies inside an image of this size."""
    rows, columns = np.nonzero(np.diff(crop.pixels, axis=1, prepend=False, append=False))
    changes = (rows + crop.top) * width + columns + crop.left  # counted along the image's rows
    run_lengths = CHANNELS * np.diff(changes, prepend=0, append=height * width)

    fields = [f"{CHANNELS * height * width:032b}", f"{VALUE_BITS - 1:05b}"]
    fields += [f"{bits - 1:04b}" for bits in LENGTH_BITS]
    longest_packet = 1 << LENGTH_BITS[-1]
    for number, remaining in enumerate(run_lengths.tolist()):
        value = 255 * (number % 2)
        while remaining:
            length = min(remaining, longest_packet)
            size = next(size for size, bits in enumerate(LENGTH_BITS) if length <= 1 << bits)
            fields.append(f"1{size:02b}{length - 1:0{LENGTH_BITS[size]}b}{value:0{VALUE_BITS}b}")
            remaining -= length
    digits = "".join(fields)
    byte_count = len(digits) // 8 + 1
    return list(int(digits.ljust(8 * byte_count, "0"), 2).to_bytes(byte_count, "big"))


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
