"""Planning the presets as they come, with no data: what the tier tables hold."""

from collections.abc import Mapping
from typing import Any, cast

from memdet.config.selection import Selection, resolve
from memdet.config.tiers import Tuned
from memdet.execution import DeviceProfile, MemorySettings, OptimizerState
from memdet.jobs.preset import PresetJob
from memdet.planner.costs import Costs
from memdet.planner.host import Host
from memdet.planner.search import SearchSpace, choose
from memdet.units import GIB


def preset_job(name: str, objects: int | None = None, overrides: Mapping[str, Any] | None = None) -> PresetJob:
    return PresetJob(resolve(Selection(name, overrides=overrides or {})), None, objects)


def preset_costs(
    name: str, target: DeviceProfile, objects: int | None = None, overrides: Mapping[str, Any] | None = None
) -> Costs:
    return Costs(preset_job(name, objects, overrides), target)


def tune(costs: Costs, budget_bytes: int) -> Tuned | None:
    """Return None if nothing fits. The host is taken to have enough RAM."""
    freedom = SearchSpace.of(costs.job, costs.model)
    if not (memory := choose(costs.footprint, freedom, budget_bytes)):
        return None
    footprint, host = costs.footprint(memory), Host(costs.job, costs.model, memory)
    return Tuned(
        micro_batch_size=memory.micro_batch_size,
        checkpointing=freedom.checkpointing(memory),
        optimizer_state=memory.optimizer_state,
        offload_gradients=memory.offload_gradients,
        reserved_gib=round(footprint.peak_reserved_bytes / GIB, 2),
        host_gib=round(host.steady_ram_bytes / GIB, 1),
        transfer_seconds=host.transfer_seconds,
        gflop_per_image=round(footprint.flops / memory.micro_batch_size / 1e9),
        million_parameters=round(sum(parameter.numel() for parameter in costs.model.parameters()) / 1e6),
    )


def settings_of(tuned: Tuned, costs: Costs) -> MemorySettings:
    parts = len(costs.model.recomputable())
    recomputed = {"none": 0, "full": parts}.get(str(tuned.checkpointing), tuned.checkpointing)
    state = cast(OptimizerState, tuned.optimizer_state)
    return MemorySettings(tuned.micro_batch_size, int(recomputed), state, tuned.offload_gradients)
