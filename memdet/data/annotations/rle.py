"""COCO's run-length encoding, on runs alone.

Runs alternate between background and object, down the columns. pycocotools turns them only into bitmaps of the whole
image, and trusts the string that it is given.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from memdet.data.annotations.records import Indices

# A number is a little-endian series of characters, each with five bits of value and one that says "more".
FIRST_CHARACTER, MORE, BITS = 48, 0x20, 5
MAX_CHARACTERS = 7


def compress(runs: Any, height: int, width: int) -> str:
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return rle["counts"].decode("ascii")


def decompress(texts: Sequence[bytes]) -> tuple[Indices, Indices]:
    """Return the runs of all `texts`, none of them empty, and where each one's start. Damage gives a negative run."""
    codes = np.frombuffer(b"".join(texts), np.uint8) - np.uint8(FIRST_CHARACTER)
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts))) - 1
    goes_on = codes >= MORE
    damaged = np.concatenate([np.flatnonzero(codes >= 2 * MORE), ends[goes_on[ends]]])
    goes_on[ends] = False

    # Most numbers have one character, so start from each one's last, which holds the sign, and add the rest.
    numbers = ((codes[~goes_on] << (8 - BITS)).view(np.int8) >> (8 - BITS)).astype(np.int64)
    earlier = np.flatnonzero(goes_on)
    owners = earlier - np.arange(len(earlier))
    from_last = np.searchsorted(owners, owners, "right") - np.arange(len(owners))
    for distance in range(1, min(from_last.max(initial=0) + 1, MAX_CHARACTERS)):
        digits = from_last == distance
        numbers[owners[digits]] = numbers[owners[digits]] << BITS | codes[earlier[digits]] & (MORE - 1)

    starts = np.concatenate([[0], ends + 1 - np.searchsorted(earlier, ends)])
    _undo_differences(numbers, starts)
    numbers[damaged - np.searchsorted(earlier, damaged)] = -1
    numbers[owners[from_last >= MAX_CHARACTERS]] = -1
    return numbers, starts


def _undo_differences(numbers: Indices, starts: Indices) -> None:
    """From its fourth on, a text's numbers are differences from the run two before."""
    heads = starts[:-1, None] + np.arange(3)
    heads = heads[heads < starts[1:, None]]
    for parity in range(min(len(numbers), 2)):
        chain, restarts = numbers[parity::2], heads[heads % 2 == parity] // 2
        chain[restarts[1:]] -= np.add.reduceat(chain, restarts)[:-1]  # so that one running sum starts afresh there
        np.cumsum(chain, out=chain)


def measure(texts: Sequence[bytes]) -> tuple[Indices, Indices]:
    """Return how many pixels each text spans (-1 if it is damaged), and how many of them are the object's."""
    runs, starts = decompress(texts)
    firsts = starts[:-1]
    totals, is_whole = np.add.reduceat(runs, firsts), np.minimum.reduceat(runs, firsts) >= 0
    runs[::2] = 0
    odd = np.add.reduceat(runs, firsts)
    return np.where(is_whole, totals, -1), np.where(firsts % 2, totals - odd, odd)
