"""Timing pieces of work in turn, with their FLOPs, and the machine's limit beside them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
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
    ours: Work
    peer: Work


def seconds_of(run: Callable[[], object], target: DeviceProfile) -> float:
    synchronize = torch.get_device_module(target.device).synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - started


def flops_of(run: Callable[[], object]) -> int:
    """FLOPs are those of matrix products, convolutions and attention, recomputation and padding included."""
    with FlopCounterMode(display=False) as counter:
        counter.flop_registry.update(FLOP_FORMULAS)  # `custom_mapping` would wrap these a second time
        run()
    return counter.get_total_flops()


def matmul_rate(target: DeviceProfile) -> float:
    """Return the best FLOP/s of a large matrix product."""
    side = 8192 if target.device == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=DTYPES[target.precision], device=target.device)
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, target) for _ in range(10))


def compare(comparisons: Sequence[Comparison], target: DeviceProfile, repeats: int, limit: float) -> None:
    """Warm each work up, run them all in turn `repeats` times, and print the times and the ratios within a turn."""
    works: list[Work] = []
    for each in comparisons:
        works += [work for work in (each.ours, each.peer) if work not in works]
    flops = {work: flops_of(work.run) for work in works}
    if target.device == "cuda" or target.compiled:  # the counted runs neither chose kernels nor compiled them
        for work in works:
            work.run()
    turns = []
    for _ in range(repeats):
        turns.append({work: seconds_of(work.run, target) for work in works})

    for work in works:
        times = [turn[work] for turn in turns]
        line = f"  {work.name}: {_with_spread(times)} s"
        if flops[work]:
            share = flops[work] / statistics.median(times) / limit
            line += f", {flops[work] / TERA:.2f} TFLOP, {share:.0%} of the matmul rate"
        print(line)
    for each in comparisons:
        ratios = [turn[each.peer] / turn[each.ours] for turn in turns]
        print(f"{each.name}: ratio {_with_spread(ratios)}", flush=True)


def _with_spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
