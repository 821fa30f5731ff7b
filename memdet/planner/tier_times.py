"""Summing up a preset's step for the tier tables, from which `memdet presets` tells the time on any card."""

from dataclasses import replace

import numpy as np

from memdet.engine.graphs import why_no_graphs
from memdet.execution import MemorySettings, System
from memdet.memory.cards import Card
from memdet.planner.costs import Costs
from memdet.planner.tiers import preset_costs
from memdet.planner.timer import VALIDATION_BATCH, Timer
from memdet.timing.scaling import Timing, summarise, variant_name
from memdet.units import GIB

FAST_CARD = Card("RTX 4090", 24 * GIB, (8, 9))  # which shows whether CUDA graphs are of use on any card


def timings_of(costs: Costs, tiers: list[tuple[MemorySettings, int]]) -> list[Timing]:
    """Return a `Timing` for each tier's settings and budget. `costs` are for Windows, and the last tier is the largest.

    What Linux's attention kernels and leaving out the masks change is traced in the largest tier alone.
    """
    own_times = [_milliseconds(costs, memory, budget_bytes) for memory, budget_bytes in tiers]
    timings: list[Timing] = [{} for _ in tiers]
    for system, masks in _variants(costs):
        overrides = {} if masks == _has_masks(costs) else {"model.masks": masks}
        variant = costs
        if overrides or system != costs.target.system:
            variant = preset_costs(costs.job.name, replace(costs.target, system=system), overrides=overrides)
        change = _milliseconds(variant, *tiers[-1]) - own_times[-1]
        for timing, own in zip(timings, own_times, strict=True):
            step, validation = np.maximum(own + change, 0).round(1).tolist()
            timing[variant_name("step", system == "linux", masks)] = step
            timing[variant_name("validation", system == "linux", masks)] = validation
    return timings


def _has_masks(costs: Costs) -> bool:
    return bool(costs.job.config.model.get("masks"))


def _variants(costs: Costs) -> list[tuple[System, bool]]:
    variants: list[tuple[System, bool]] = [("linux", _has_masks(costs)), ("windows", _has_masks(costs))]
    if _has_masks(costs) and "vitdet" in costs.job.name:  # whose mask head follows the data
        variants += [("linux", False), ("windows", False)]
    return variants


def _milliseconds(costs: Costs, memory: MemorySettings, budget_bytes: int) -> np.ndarray:
    """Return the `Summary` of a step and that of validating an image, (2, 5)."""
    timer = Timer(costs, FAST_CARD)
    memory = replace(memory, recomputed=min(memory.recomputed, len(costs.model.recomputable())))
    step = timer.step(memory)
    if step.limited_by != "the card" and not why_no_graphs(costs.model, memory, compiled=False):
        graphed_bytes = 2 * costs.footprint(memory, mixed=False).peak_reserved_bytes  # at most
        memory = replace(memory, cuda_graphs=graphed_bytes <= budget_bytes)
    validation = np.array(summarise([timer.validation_stretch(memory)])) / VALIDATION_BATCH
    return 1000 * np.array([summarise(timer.step_stretches(memory)), validation])
