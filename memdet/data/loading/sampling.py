"""Which images a step holds, and all of its random draws, as pure functions of the seed and the step."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from memdet.data.annotations.records import Indices, starts_of

# Each purpose has a stream of its own, so that a further draw for one changes no other.
_ORDER, _STEP, _IMAGE, _MODEL, _SPARE, _WINDOW, _GRID, _MOSAIC = range(8)
OBJECT_COST = 1 / 200  # of a full-sized image: a rough figure, which decides only how even the ranks are
SPARES_TRIED = 50
# An image is decoded once for a visit of so many tiles, and so many visits take turns. Changing either changes runs.
VISIT_TILES = 32
LANES = 8


def _generator(seed: int, *key: int) -> Generator:
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=key))


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> Indices:
    return _generator(seed, _ORDER, epoch).permutation(size)


def step_images(seed: int, step: int, total_batch_size: int, size: int) -> list[int]:
    """Return a step's images: the next ones in an endless series of shuffles of all `size`."""
    images = []
    for position in range(total_batch_size):
        epoch, place = divmod(step * total_batch_size + position, size)
        images.append(int(_epoch_order(seed, epoch, size)[place]))
    return images


def tile_order(seed: int, epoch: int, counts: Indices) -> Indices:
    """Shuffle an epoch's tiles, of which each image has `counts`. Return their image, number in it and visit, (N, 3).

    Each image's tiles are dealt into visits. The visits are shuffled, laid end to end and cut into lanes, and each
    lane gives one tile in turn. So a step mixes several images, and only one visit of each lane has to be in RAM.
    """
    rng = _generator(seed, _ORDER, epoch)
    images = np.repeat(np.arange(len(counts)), counts)  # (N,)
    total = len(images)
    first_tiles = starts_of(counts)[images]
    numbers = np.lexsort((rng.random(total), images)) - first_tiles  # shuffled within each image

    visit_counts = (counts + VISIT_TILES - 1) // VISIT_TILES
    visit_in_image = (np.arange(total) - first_tiles) % visit_counts[images]
    visits = rng.permutation(visit_counts.sum())[starts_of(visit_counts)[images] + visit_in_image]

    end_to_end = np.argsort(visits, kind="stable")
    lane_length = (total + LANES - 1) // LANES
    in_turn = np.argsort(np.arange(total) % lane_length, kind="stable")
    return np.stack([images, numbers, visits], 1)[end_to_end[in_turn]]


def window_rngs(seed: int, step: int, position: int, epoch: int, image: int) -> dict[str, Generator]:
    """Return the generators that `TiledImage.window` takes."""
    return {"rng": _generator(seed, _WINDOW, step, position), "epoch_rng": _generator(seed, _GRID, epoch, image)}


def spare_images(seed: int, step: int, position: int, size: int) -> list[int]:
    """Return some images to try in turn, in the place of one that cannot be read."""
    return _generator(seed, _SPARE, step, position).choice(size, min(SPARES_TRIED, size), replace=False).tolist()


def augmentation_rngs(seed: int, step: int, position: int) -> dict[str, Generator]:
    """Return the generators that an augmentation takes: the image's own, and one that its whole step shares."""
    return {"rng": _generator(seed, _IMAGE, step, position), "step_rng": _generator(seed, _STEP, step)}


def mosaic_rng(seed: int, step: int, position: int) -> Generator:
    return _generator(seed, _MOSAIC, step, position)


def sample_seed(seed: int, step: int, position: int) -> int:
    """Return the seed of the model's own draws for a sample."""
    return int(_generator(seed, _MODEL, step, position).integers(2**62))


def deal(costs: Sequence[float], world_size: int) -> list[list[int]]:
    """Share out positions among the ranks: the costliest first, each to the rank that has least."""
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0.0] * world_size
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        rank = loads.index(min(loads))
        shares[rank].append(position)
        loads[rank] += costs[position]
    return [sorted(share) for share in shares]
