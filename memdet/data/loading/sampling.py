"""Which images a step holds, and all of its random draws, as pure functions of the seed and the step."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from memdet.data.annotations.records import Indices, starts_of

_ORDER, _STEP, _IMAGE, _MODEL, _SPARE, _WINDOW, _GRID, _MOSAIC = range(8)  # independent streams
OBJECT_COST = 1 / 200  # of a full-sized image: a rough figure, which decides only how even the ranks are
SPARES_TRIED = 50
# An image is decoded once for a visit of so many tiles, and so many visits take turns. Changing either changes runs.
VISIT_TILES, LANES = 32, 8


def _generator(seed: int, *key: int) -> Generator:
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=key))


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> Indices:
    return _generator(seed, _ORDER, epoch).permutation(size)


def step_images(seed: int, step: int, total_batch_size: int, size: int) -> list[int]:
    """Return a step's images: the next ones in an endless series of shuffles of all `size`."""
    places = (divmod(step * total_batch_size + position, size) for position in range(total_batch_size))
    return [int(_epoch_order(seed, epoch, size)[place]) for epoch, place in places]


def tile_order(seed: int, epoch: int, counts: Indices) -> Indices:
    """Shuffle an epoch's tiles, of which each image has `counts`. Return their image, number in it and visit, (N, 3).

    The visits are shuffled, laid end to end and cut into lanes, and each lane gives one tile in turn.
    """
    rng, visit_counts = _generator(seed, _ORDER, epoch), -(-counts // VISIT_TILES)
    images = np.repeat(np.arange(len(counts)), counts)
    firsts = starts_of(counts)[images]
    places, numbers = np.arange(len(images)) - firsts, np.lexsort((rng.random(len(images)), images)) - firsts
    visits = rng.permutation(visit_counts.sum())[starts_of(visit_counts)[images] + places % visit_counts[images]]
    turns = np.argsort(np.arange(len(images)) % -(-len(images) // LANES), kind="stable")
    return np.stack([images, numbers, visits], 1)[np.argsort(visits, kind="stable")[turns]]


def window_rngs(seed: int, step: int, position: int, epoch: int, image: int) -> dict[str, Generator]:
    return {"rng": _generator(seed, _WINDOW, step, position), "epoch_rng": _generator(seed, _GRID, epoch, image)}


def spare_images(seed: int, step: int, position: int, size: int) -> list[int]:
    """Return some images to try in turn, in the place of one that cannot be read."""
    return _generator(seed, _SPARE, step, position).choice(size, min(SPARES_TRIED, size), replace=False).tolist()


def augmentation_rngs(seed: int, step: int, position: int) -> dict[str, Generator]:
    return {"rng": _generator(seed, _IMAGE, step, position), "step_rng": _generator(seed, _STEP, step)}


def mosaic_rng(seed: int, step: int, position: int) -> Generator:
    return _generator(seed, _MOSAIC, step, position)


def sample_seed(seed: int, step: int, position: int) -> int:
    return int(_generator(seed, _MODEL, step, position).integers(2**62))


def deal(costs: Sequence[float], world_size: int) -> list[list[int]]:
    """Share out positions among the ranks: the costliest first, each to the rank that has least."""
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0.0] * world_size
    for position in sorted(range(len(costs)), key=lambda at: -costs[at]):
        rank = loads.index(min(loads))
        shares[rank].append(position)
        loads[rank] += costs[position]
    return [sorted(share) for share in shares]
