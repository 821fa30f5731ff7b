"""Timing pieces of work in turn, with their FLOPs, operators and reads, and the machine's limit beside them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from counting import Counts, counts_of, simulated
from torch.utils.flop_counter import FlopCounterMode

from memdet.execution import DTYPES, DeviceProfile
from memdet.memory.trace.shapes import FLOP_FORMULAS

TERA = 1e12


@dataclass(frozen=True)
class Work:
    name: str
    run: Callable[[], object]


@dataclass(frozen=True)
class Comparison:
    name: str
    goal: float | None  # for the peer's time over ours
    ours: Work
    peer: Work


def seconds_of(run: Callable[[], object], target: DeviceProfile) -> float:
    synchronize = torch.get_device_module(target.device).synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - started


def flops_and_counts(run: Callable[[], object]) -> tuple[int, Counts]:
    """FLOPs are those of matrix products, convolutions and attention, recomputation and padding included."""
    with FlopCounterMode(display=False) as counter:
        counter.flop_registry.update(FLOP_FORMULAS)  # `custom_mapping` would wrap these a second time
        counts = counts_of(run)
    return counter.get_total_flops(), counts


def matmul_rate(target: DeviceProfile) -> float:
    """Return the best FLOP/s of a large matrix product."""
    side = 8192 if target.device == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=DTYPES[target.precision], device=target.device)
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, target) for _ in range(10))


def compare(comparisons: Sequence[Comparison], target: DeviceProfile, repeats: int, limit: float) -> None:
    """Warm each work up, run them all in turn `repeats` times, and print the times and the ratios within a turn."""
    works = _works_of(comparisons)
    counted = {work: flops_and_counts(work.run) for work in works}
    if target.device == "cuda" or target.compiled:  # the counted runs neither chose kernels nor compiled them
        for work in works:
            work.run()
    turns = [{work: seconds_of(work.run, target) for work in works} for _ in range(repeats)]
    for work in works:
        times = [turn[work] for turn in turns]
        flops, counts = counted[work]
        share = flops / statistics.median(times) / limit
        arithmetic = f", {flops / TERA:.2f} TFLOP, {share:.0%} of the matmul rate" if flops else ""
        print(f"  {work.name}: {_with_spread(times)} s{arithmetic}, {counts}")
    for each in comparisons:
        ratios = [turn[each.peer] / turn[each.ours] for turn in turns]
        print(f"{each.name}: ratio {_with_spread(ratios)}" + (f", target {each.goal}" if each.goal else ""), flush=True)


def count_only(comparisons: Sequence[Comparison], target: DeviceProfile) -> None:
    """Print the operators and reads that each work would take on `target`, and the operators' ratios."""
    counts = {}
    for work in _works_of(comparisons):
        with simulated(target):
            work.run()  # an optimizer's first step also makes its state
            counts[work] = counts_of(work.run)
        print(f"  {work.name}: {counts[work]}", flush=True)
    for each in comparisons:
        print(
            f"{each.name}: {counts[each.peer].operators / max(counts[each.ours].operators, 1):.2f} times the operators"
        )


def _works_of(comparisons: Sequence[Comparison]) -> list[Work]:
    return list(dict.fromkeys(work for each in comparisons for work in (each.ours, each.peer)))


def _with_spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
