"""Covering a huge image with overlapping windows, for prediction. `merging.py` joins what is found in them."""

import math
from itertools import product
from numbers import Integral
from typing import NamedTuple

import numpy as np

from memdet.config.settings import LEAST_TILE_SIZE
from memdet.data.loading.tiles import Tiling, Window
from memdet.errors import InputError
from memdet.runs.description import RunDescription

LEAST_OVERLAP = 1 / 8  # of a window's side


class Place(NamedTuple):
    window: Window
    finer_side: int = 0  # of the windows one level below; 0 for a tile


def tiling_for(run: RunDescription | None, size: int | None) -> Tiling | None:
    """Return the tiling to predict with, or None for whole images.

    `size` is the tile size that the user asks for: None stands for the run's own, and 0 for whole images.
    """
    trained_size = run.setting("train").get("tile_size") if run else None
    if size is None:
        size = trained_size
    elif not isinstance(size, Integral) or (size != 0 and size < LEAST_TILE_SIZE):
        raise InputError(
            f"The tile size is {size!r}, but takes {LEAST_TILE_SIZE} pixels or more, or 0 for whole images."
        )
    if not size:
        return None
    size = int(size)
    if run is None or not run.longest_object:
        return Tiling(size)
    side_in_training = trained_size or run.image_side
    if not side_in_training:
        return Tiling(size)
    # Larger tiles than in training may be for images of a higher resolution, whose objects are then longer too.
    return Tiling(size, run.longest_object * max(size / side_in_training, 1))


def places_in(height: int, width: int, tiling: Tiling) -> list[Place]:
    """Cover an image at each level, the finest first."""
    places = []
    finer_side = 0
    for side in tiling.sides(height, width):
        for (y0, y1), (x0, x1) in product(_spans(height, side), _spans(width, side)):
            places.append(Place((x0, y0, x1, y1), finer_side))
        finer_side = side
    return places


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    """Cover one side of an image with the fewest windows, evenly spaced, that overlap enough."""
    if length <= side:
        return [(0, length)]
    longest_stride = side * (1 - LEAST_OVERLAP)
    count = 1 + math.ceil((length - side) / longest_stride)
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    return [(start, start + side) for start in starts]
