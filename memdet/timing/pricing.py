"""The time of each kernel on a card.

A kernel takes as long as the slower of its arithmetic and its traffic to memory. A matrix product is cut into tiles,
which run in waves over the multiprocessors, and a part-filled tile or last wave costs as much as a full one (NVIDIA,
"Matrix Multiplication Background", chapter 3).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from memdet.memory.operations import Kind, Operation, Product
from memdet.timing.cards import Rates
from memdet.timing.constants import (
    CACHE_SPEEDUP,
    FP32_SHARE,
    KERNEL_SECONDS,
    PCIE_BYTES_PER_SECOND,
    TILE_SPEEDS,
    Constants,
)
from memdet.units import round_up

Seconds = NDArray[np.float64]  # (N,), one for each operation

KINDS: tuple[Kind, ...] = get_args(Kind)
TRANSFERS = ("transfer", "side upload", "side download")
DEPTH_STEP = 16  # that a tensor core takes at once
LEAST_SPLIT_DEPTH = 256  # where cuBLAS cuts a deep product with few tiles into shallower ones
ATTENTION_TILE = 64  # of queries, and of keys
FP64_SLOWDOWN = 64  # on consumer cards


@dataclass(frozen=True)
class Demands:
    """What N operations would take at a card's peak rates. `seconds` applies the constants to it."""

    kinds: NDArray[np.intp]  # (N,), as places in KINDS
    arithmetic: Seconds  # of the products, in whole tiles and waves
    units: Seconds  # if a unit of work, or an entry of a product's result, took one cycle
    memory: Seconds  # the traffic that overlaps those two
    extra_memory: Seconds  # the traffic that does not
    bus: Seconds
    launches: Seconds

    @classmethod
    def of(cls, operations: Sequence[Operation], rates: Rates) -> "Demands":
        rows = [_demand(operation, rates) for operation in operations]
        arithmetic, units, memory, extra_memory, bus = np.array(rows).reshape(-1, 5).T
        return cls(
            kinds=np.array([KINDS.index(operation.kind) for operation in operations], np.intp),
            arithmetic=arithmetic,
            units=units,
            memory=memory,
            extra_memory=extra_memory,
            bus=bus,
            launches=KERNEL_SECONDS * np.array([operation.launches for operation in operations]),
        )

    def computing_seconds(self, constants: Constants) -> Seconds:
        shares = np.array([constants.arithmetic_shares.get(kind, 1.0) for kind in KINDS])[self.kinds]
        cycles = np.array([constants.cycles.get(kind, 0.0) for kind in KINDS])[self.kinds]
        return self.arithmetic / shares + cycles * self.units

    def seconds(self, constants: Constants, share: float = 1.0) -> Seconds:
        """Return each operation's time. `share` scales the work, as for a pass with fewer images."""
        overlapping = np.maximum(self.computing_seconds(constants), self.memory / constants.memory_share)
        work = overlapping + self.extra_memory / constants.memory_share + self.bus
        return self.launches + share * work


@lru_cache(maxsize=2**14)  # the blocks of a model repeat the same few operations
def _demand(operation: Operation, rates: Rates) -> tuple[float, float, float, float, float]:
    """Return one row of `Demands`: the seconds of arithmetic, units, memory, extra memory and bus."""
    if operation.kind in TRANSFERS:
        return 0, 0, 0, 0, operation.moved_bytes / PCIE_BYTES_PER_SECOND
    flops = 0.0
    units = float(operation.units)
    for product in operation.products:
        if "attention" in operation.kind:
            padded_flops, entries = _in_attention_tiles(product, rates.chip.processors)
        else:
            padded_flops, entries = _in_best_tiles(product, rates.chip.processors)
        flops += padded_flops
        units += entries
    bytes_per_second = _bandwidth(operation.moved_bytes, rates)
    return (
        flops / _peak_flops(operation, rates),
        units / rates.cycles_per_second,
        operation.moved_bytes / bytes_per_second,
        operation.extra_bytes / bytes_per_second,
        0,
    )


def _in_best_tiles(product: Product, processors: int) -> tuple[float, float]:
    """Return the FLOPs and the result's entries that the fastest tiling comes to, with its idle parts counted."""
    if not product.flops:
        return 0, 0
    tilings = []
    for (tile_rows, tile_columns), speed in TILE_SPEEDS.items():
        tiles = product.count * ceil(product.rows / tile_rows) * ceil(product.columns / tile_columns)
        splits = max(min(4 * processors // tiles, product.depth // LEAST_SPLIT_DEPTH), 1)
        for pieces in {1, splits}:
            entries = round_up(tiles * pieces, processors) * tile_rows * tile_columns
            depth = round_up(ceil(product.depth / pieces), DEPTH_STEP)
            tilings.append((2 * entries * depth / speed, entries))
    return min(tilings)


def _in_attention_tiles(product: Product, processors: int) -> tuple[float, float]:
    """Return the FLOPs and the scores of fused attention, in which a tile of queries goes over all keys."""
    tiles = product.count * ceil(product.rows / ATTENTION_TILE)
    scores = round_up(tiles, processors) * ATTENTION_TILE * round_up(product.columns, ATTENTION_TILE)
    return 2 * scores * product.depth, scores


def _peak_flops(operation: Operation, rates: Rates) -> float:
    if operation.element_bytes <= 2:
        return rates.half_flops
    if operation.element_bytes == 8:
        return rates.fp32_flops / FP64_SLOWDOWN
    if operation.kind == "convolution" and rates.capability >= (8, 0):
        return rates.half_flops / 2  # in TF32, which PyTorch allows for convolutions alone
    return FP32_SHARE * rates.fp32_flops


def _bandwidth(moved_bytes: int, rates: Rates) -> float:
    """The smaller a kernel's tensors are beside the L2 cache, the more of them the last kernel has left there."""
    cached_share = max(1 - moved_bytes / rates.cache_bytes, 0)
    return rates.bytes_per_second / (1 - cached_share + cached_share / CACHE_SPEEDUP)
