"""The constants that turn a card's peak rates into a kernel's time.

Those in fitted.json come from `benchmarks/fit_times.py`, which fits them to published measurements. The ones here
are those of which the measurements say nothing.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from memdet.memory.operations import Kind
from memdet.timing.cards import Generation

FITTED_PATH = Path(__file__).with_name("fitted.json")

# The least time from one kernel's start to the next one's, however little it does.
KERNEL_SECONDS = 2.5e-6
# What Python, autograd and the driver take to launch an operator on a desktop CPU. On the simulated card a step takes
# 13 to 26 µs for each launch, without the driver (docs/benchmarks.md).
HOST_SECONDS_PER_OPERATOR = 18e-6
HOST_SECONDS_PER_FURTHER_LAUNCH = 3e-6  # of an operator that has several kernels
HOST_SECONDS_PER_LISTED_TENSOR = 1e-6  # of a `_foreach` operator
HOST_SECONDS_PER_REPLAYED_KERNEL = 0.5e-6  # of a CUDA graph
HOST_SECONDS_PER_WAIT = 15e-6  # for a value to arrive once the card has it
# What the host does with values that it has read. This is SciPy's matching of queries to objects, for a table's entry.
HOST_SECONDS_PER_VALUE_READ = 6e-9
# What pinned memory gets of the 15.75 GB/s of PCIe 3.0 x16, or 4.0 x8 (forums.developer.nvidia.com/t/148400).
PCIE_BYTES_PER_SECOND = 11 * 10**9
CACHE_SPEEDUP = 3.0  # of the L2 cache over the card's memory
FP32_SHARE = 0.7  # how much of a half-precision kernel's share of its peak an fp32 one reaches of its own
# The tiles into which a matrix product can be cut, with their speed against the largest.
TILE_SPEEDS = {(128, 128): 1.0, (128, 64): 0.95, (64, 128): 0.95, (64, 64): 0.85, (64, 32): 0.65, (32, 32): 0.5}
# Cycles of one multiprocessor for a unit of work. A scattered read is served by the L1 cache in about half a cycle,
# an atomic sum goes to the L2 cache, and the overlap of two boxes is some 30 instructions on 128 lanes.
ASSUMED_CYCLES: dict[Kind, float] = {"gather": 0.5, "scatter": 1.5, "pairs": 0.25}


@dataclass(frozen=True)
class Constants:
    """What kernels reach on one generation of cards."""

    memory_share: float  # of the memory's peak bandwidth
    arithmetic_shares: dict[Kind, float]  # of the peak rate at the boost clock, which cards often exceed
    cycles: dict[Kind, float]  # of one multiprocessor, for a unit of work or for an entry of a product's result


@cache
def constants_for(generation: Generation) -> Constants:
    fitted = json.loads(FITTED_PATH.read_text(encoding="utf-8"))
    return assemble(fitted["all cards"], fitted[generation])


def assemble(shared: dict[str, float], own: dict[str, float]) -> Constants:
    """Make a generation's constants of the fitted numbers that all cards share, and of its own."""
    cycles: dict = dict(ASSUMED_CYCLES)
    for name, value in shared.items():
        if name.startswith("cycles: "):
            cycles[name.removeprefix("cycles: ")] = value
    arithmetic_shares: dict = {name: value for name, value in own.items() if name != "memory"}
    return Constants(own["memory"], arithmetic_shares, cycles)
