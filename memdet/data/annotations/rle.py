"""COCO's run-length encoding (RLE) of masks, handled as runs and never as a bitmap.

The runs go down the image's columns, and alternate between background and object, beginning with background.
pycocotools can only turn them into a bitmap of the whole image, and it trusts the text that it is given.

In the compressed text, a number is a series of characters with the lowest digits first. Each character holds five bits
of the number, and one bit that says whether another character follows. The highest of the last five bits is the sign.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

Integers = NDArray[np.int64]

FIRST_CHARACTER = 48
VALUE_BITS = 5
MORE_BIT = 1 << VALUE_BITS
MAX_CHARACTERS = 7  # of one number


def compress(runs: Any, height: int, width: int) -> str:
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return rle["counts"].decode("ascii")


def decompress(texts: Sequence[bytes]) -> tuple[Integers, Integers]:
    """Return the runs of all texts in one array, and where each text's runs start, (texts + 1,).

    No text may be empty. A damaged text gets a negative run.
    """
    codes = np.frombuffer(b"".join(texts), np.uint8) - np.uint8(FIRST_CHARACTER)  # (characters,)
    text_ends = np.cumsum([len(text) for text in texts], dtype=np.int64) - 1  # each text's last character
    continues = codes >= MORE_BIT
    out_of_range = np.flatnonzero(codes >= 2 * MORE_BIT)
    cut_short = text_ends[continues[text_ends]]
    continues[text_ends] = False
    lower_digits = np.flatnonzero(continues)  # the characters that are not their number's last

    def number_at(characters: Any) -> Any:
        return characters - np.searchsorted(lower_digits, characters)

    numbers, too_long = _numbers(codes, continues, lower_digits)
    starts = np.concatenate([[0], number_at(text_ends) + 1])
    _undo_differences(numbers, starts)
    for damaged in (number_at(out_of_range), number_at(cut_short), too_long):
        numbers[damaged] = -1
    return numbers, starts


def measure(texts: Sequence[bytes]) -> tuple[Integers, Integers]:
    """Return how many pixels each text spans, or -1 if it is damaged, and how many of them are the object's."""
    runs, starts = decompress(texts)
    firsts = starts[:-1]
    totals = np.add.reduceat(runs, firsts)
    is_whole = np.minimum.reduceat(runs, firsts) >= 0

    # The object's runs are a text's second, fourth and so on. They lie at odd places if the text starts at an even one.
    runs[::2] = 0
    at_odd_places = np.add.reduceat(runs, firsts)
    areas = np.where(firsts % 2 == 0, at_odd_places, totals - at_odd_places)
    return np.where(is_whole, totals, -1), areas


def _numbers(codes: NDArray[np.uint8], continues: NDArray[np.bool_], lower_digits: Any) -> tuple[Integers, Integers]:
    """Return the numbers that the characters spell, and the indices of those that have too many characters."""
    # Most numbers have one character. So start from each number's last, and shift its sign into place.
    unused_bits = 8 - VALUE_BITS
    numbers = ((codes[~continues] << unused_bits).view(np.int8) >> unused_bits).astype(np.int64)

    owners = lower_digits - np.arange(len(lower_digits))  # the number that each lower digit belongs to
    distances = np.searchsorted(owners, owners, "right") - np.arange(len(owners))  # from that number's last character
    for distance in range(1, min(distances.max(initial=0) + 1, MAX_CHARACTERS)):
        is_next = distances == distance
        digits = codes[lower_digits[is_next]] & (MORE_BIT - 1)
        numbers[owners[is_next]] = numbers[owners[is_next]] << VALUE_BITS | digits
    return numbers, owners[distances >= MAX_CHARACTERS]


def _undo_differences(numbers: Integers, starts: Integers) -> None:
    """From its fourth on, a text's numbers are differences from the run two before. Make them runs, in place."""
    first_three = starts[:-1, None] + np.arange(3)  # (texts, 3)
    absolute = first_three[first_three < starts[1:, None]]  # the places of the numbers that are no differences
    for parity in range(min(len(numbers), 2)):
        chain = numbers[parity::2]  # a view
        restarts = absolute[absolute % 2 == parity] // 2
        # One running sum serves all texts, if each restart first takes away what has been summed before it.
        chain[restarts[1:]] -= np.add.reduceat(chain, restarts)[:-1]
        np.cumsum(chain, out=chain)
