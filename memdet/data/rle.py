"""COCO's run-length encoding, on runs alone.

Runs alternate between background and object, down the columns. pycocotools turns them only into bitmaps of the whole
image, and trusts the string that it is given.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from memdet.data.records import Indices, starts_of

# A number is a little-endian series of characters, each with five bits of value and one that says "more".
FIRST_CHARACTER, MORE, SIGN, BITS = 48, 0x20, 0x10, 5
MAX_CHARACTERS = 7


def compress(runs: Any, height: int, width: int) -> str:
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return rle["counts"].decode("ascii")


def decompress(texts: Sequence[bytes]) -> tuple[Indices, Indices]:
    """Return the runs of all `texts`, none of them empty, and where each one's start. Damage gives a negative run."""
    codes = np.frombuffer(b"".join(texts), np.uint8).astype(np.int64) - FIRST_CHARACTER
    text_ends = starts_of([len(text) for text in texts])[1:] - 1
    damaged = (codes < 0) | (codes >= 2 * MORE)
    is_last = (codes & MORE) == 0
    damaged[text_ends] |= ~is_last[text_ends]
    is_last[text_ends] = True

    lasts = np.flatnonzero(is_last)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    lengths = lasts - firsts + 1
    digits = np.minimum(np.arange(len(codes)) - np.repeat(firsts, lengths), MAX_CHARACTERS)
    numbers = np.add.reduceat((codes & (MORE - 1)) << (BITS * digits), firsts)
    numbers -= ((codes[lasts] & SIGN) > 0).astype(np.int64) << (BITS * np.minimum(lengths, MAX_CHARACTERS))

    starts = np.concatenate([[0], np.searchsorted(lasts, text_ends) + 1])
    runs = _undo_differences(numbers, starts)
    runs[np.logical_or.reduceat(damaged, firsts) | (lengths > MAX_CHARACTERS)] = -1
    return runs, starts


def _undo_differences(numbers: Indices, starts: Indices) -> Indices:
    """From its fourth on, a text's numbers are differences from the run two before."""
    sums = np.zeros(len(numbers) + 2, np.int64)
    sums[2::2], sums[3::2] = np.cumsum(numbers[::2]), np.cumsum(numbers[1::2])
    first = np.repeat(starts[:-1], np.diff(starts))
    position = np.arange(len(numbers)) - first
    chain_start = first + np.where(position == 0, 0, 2 - position % 2)
    return sums[2:] - sums[chain_start]


def measure(texts: Sequence[bytes]) -> tuple[Indices, Indices]:
    """Return how many pixels each text spans (-1 if it is damaged), and how many of them are the object's."""
    runs, starts = decompress(texts)
    is_object = (np.arange(len(runs)) - np.repeat(starts[:-1], np.diff(starts))) % 2
    totals = np.add.reduceat(runs, starts[:-1])
    totals[np.minimum.reduceat(runs, starts[:-1]) < 0] = -1
    return totals, np.add.reduceat(runs * is_object, starts[:-1])
