"""Planning the presets as they come, with no data: what the tier tables hold."""

from collections.abc import Mapping
from typing import Any, cast

from memdet.config.selection import Selection
from memdet.config.tiers import Tuned
from memdet.execution import DeviceProfile, MemorySettings, OptimizerState
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.memory.cards import Card
from memdet.planner.costs import Costs
from memdet.planner.fastest import placements_by_speed
from memdet.planner.host import Host
from memdet.planner.search import SearchSpace, choose
from memdet.planner.timer import Timer
from memdet.units import GIB


def preset_job(name: str, objects: int | None = None, overrides: Mapping[str, Any] | None = None) -> PresetJob:
    return PresetJob(resolve(Selection(name, overrides=overrides or {}), "plan"), objects)


def preset_costs(
    name: str, target: DeviceProfile, objects: int | None = None, overrides: Mapping[str, Any] | None = None
) -> Costs:
    return Costs(preset_job(name, objects, overrides), target)


def tune(costs: Costs, budget_bytes: int, card: Card | None = None) -> Tuned | None:
    """Return the settings that are fastest on the card, or None if none fit. The host is taken to have enough RAM.

    A tier's settings are those without CUDA graphs, which a run adds where there is room for them.
    """
    space = SearchSpace.of(costs.job, costs.model)
    placements = space.placements
    if card:
        placements = placements_by_speed(Timer(costs, card), space, budget_bytes)
    memory = choose(costs.footprint, space, budget_bytes, placements)
    if memory is None:
        return None
    footprint = costs.footprint(memory)
    host = Host(costs.job, costs.model, memory)
    return Tuned(
        micro_batch_size=memory.micro_batch_size,
        checkpointing=space.checkpointing(memory),
        optimizer_state=memory.optimizer_state,
        offload_gradients=memory.offload_gradients,
        reserved_gib=round(footprint.peak_reserved_bytes / GIB, 2),
        host_gib=round(host.steady_ram_bytes / GIB, 1),
        transfer_seconds=host.transfer_seconds,
        gflop_per_image=round(footprint.flops / memory.micro_batch_size / 1e9),
        million_parameters=round(sum(parameter.numel() for parameter in costs.model.parameters()) / 1e6),
    )


def settings_of(tuned: Tuned, costs: Costs) -> MemorySettings:
    """Turn a tier's row back into the settings of this model."""
    if tuned.checkpointing == "none":
        recomputed = 0
    elif tuned.checkpointing == "full":
        recomputed = len(costs.model.recomputable())
    else:
        recomputed = int(tuned.checkpointing)
    state = cast(OptimizerState, tuned.optimizer_state)
    return MemorySettings(tuned.micro_batch_size, recomputed, state, tuned.offload_gradients)
