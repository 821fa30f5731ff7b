"""The one driver of planning: `make_plan` serves `memdet plan`, and through `fit` a run that is about to start."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from memdet.devices import ROCM_NOTE
from memdet.engine.graphs import why_no_graphs
from memdet.engine.job import Job
from memdet.errors import DoesNotFitError, InputError, MemdetError
from memdet.execution import DeviceProfile, MemorySettings
from memdet.memory.cards import installed_card
from memdet.memory.trace import release_cached_memory
from memdet.models.protocol import Trainable
from memdet.planner.advice import enlargement_notes, options
from memdet.planner.budget import Budget, budget_of_run, target_of_card
from memdet.planner.costs import Costs
from memdet.planner.host import Host, ram_for_state_bytes
from memdet.planner.plan import Plan, cheapest_plan
from memdet.planner.search import SearchSpace
from memdet.units import format_size

CPU_PIXELS_PER_PASS, CPU_IMAGES_PER_PASS = 2**20, 8

logger = logging.getLogger(__name__)


class PlanningError(MemdetError):
    """The step could not be traced. This says nothing of whether it fits."""


def make_plan(job: Job, target: DeviceProfile, budget: Budget, world_size: int = 1, recovers: bool = False) -> Plan:
    """Find the cheapest settings that fit, keeping those that the user gave, or else the changes that would fit.

    A run that `recovers` can give up the user's micro-batch and checkpointing as it goes. Its plan has options only
    where even that would not do; and where the user has set everything, the first step decides.
    """
    try:
        costs = Costs(job, target, world_size)
        freedom = SearchSpace.of(job, costs.model, world_size, ram_for_state_bytes())
        plan = cheapest_plan(costs, freedom, budget)
        if recovers and not plan.fits:
            fallback = cheapest_plan(costs, freedom.released, budget)
            if fallback.fits or freedom.all_set:
                placed = replace(
                    freedom, optimizer_state=fallback.optimizer_state, offload_gradients=fallback.offload_gradients
                )
                plan = cheapest_plan(costs, placed, budget)
            else:
                plan = replace(fallback, options=options(costs, freedom.released, budget))
        elif not plan.fits:
            plan = replace(plan, options=options(costs, freedom, budget))
        return replace(
            plan, notes=enlargement_notes(job, costs.model, (costs, replace(plan.memory, cuda_graphs=False)))
        )
    except InputError:
        raise
    except Exception as error:  # a model may do anything with the values that a trace leaves out, and torch may change
        cause = error if isinstance(error, MemdetError) else repr(error)
        raise PlanningError(
            f"The memory of {job.name} cannot be planned ({cause}). "
            "Training goes without a plan, and recovers when memory runs out."
        ) from error


@dataclass(frozen=True)
class Fit:
    memory: MemorySettings
    limit_bytes: int | None = None  # for the meter
    average_on_device: bool = False
    plan: Plan | None = None  # None where there was nothing to plan for, or planning failed


def fit(
    job: Job, model: Trainable, target: DeviceProfile, folder: Path | None, world_size: int = 1, training: bool = True
) -> Fit:
    """Settle every `auto` of a run, and check it against this machine. `folder` exists, or this rank writes nothing."""
    settings, freedom = job.settings, SearchSpace.of(job, model, world_size, ram_for_state_bytes())
    release_cached_memory()
    present = installed_card(model.device.index) if target.device == "cuda" else None
    limits = [settings.memory_limit_bytes, present.usable_bytes if present else None]
    limit_bytes = min((limit for limit in limits if limit is not None), default=None)
    budget = budget_of_run(settings, present)
    on_card = Host(job, model, MemorySettings(), target.device, world_size)
    memory = _unplanned(job, freedom, on_card.resident_bytes, budget)
    if not training:
        return Fit(memory, limit_bytes)

    plan, notes = None, []
    if budget is None or (present is None and freedom.all_set):
        notes = enlargement_notes(job, model)
    else:
        borrowed = None if present else budget.card  # a CPU takes the settings of the card that was named
        planned_target = target_of_card(settings, borrowed) if borrowed else target
        try:
            plan = make_plan(job, planned_target, budget, world_size, recovers=True)
        except MemdetError as error:  # if the config itself is at fault, the run will say so too
            logger.warning(str(error))
    if plan:
        if present and torch.version.hip:
            logger.warning(ROCM_NOTE)
        elif plan.options:
            raise DoesNotFitError(plan.refusal())
        memory, notes = plan.memory, [_outcome(plan), *plan.notes]
    memory = replace(memory, cuda_graphs=_uses_graphs(job, model, target, memory, plan))
    notes += replace(on_card, memory=memory, traced=dict(plan.breakdown, headroom=0) if plan else None).check(folder)
    for note in notes:
        logger.info(note)
    return Fit(memory, limit_bytes, plan.average_on_device if plan else settings.ema_device != "cpu", plan)


def _uses_graphs(job: Job, model: Trainable, target: DeviceProfile, memory: MemorySettings, plan: Plan | None) -> bool:
    """Without a plan, only `True` takes graphs. Where it cannot have them, say why."""
    if target.device != "cuda":  # even if it has borrowed a card's plan
        reason: str | None = "they need a card"
    elif plan:
        reason = plan.without_graphs_because
    elif job.settings.cuda_graphs:
        reason = why_no_graphs(model, memory, job.settings.compile)
    else:
        return False
    if reason and job.settings.cuda_graphs:
        logger.warning("train.cuda_graphs is True, but this run goes without graphs: %s.", reason)
    return reason is None


def _unplanned(job: Job, freedom: SearchSpace, resident_bytes: int, budget: Budget | None) -> MemorySettings:
    """Batch small images only, and leave the rest to recovery, which cannot change the optimizer's state."""
    size = job.settings.image_size
    images = min(max(CPU_PIXELS_PER_PASS // size**2, 1), CPU_IMAGES_PER_PASS, freedom.images) if size else 1
    placement = freedom.placements[-1 if budget and resident_bytes > budget.size_bytes else 0]
    return MemorySettings(freedom.micro_batch_size or images, freedom.recomputed or 0, *placement)


def _outcome(plan: Plan) -> str:
    kept = " These settings are kept. If memory runs out, the step is redone in smaller pieces."
    return (
        f"Planned peak memory ({'reserved' if plan.device == 'cuda' else 'live tensors'}): "
        f"{format_size(plan.peak_reserved_bytes)} of {format_size(plan.budget_bytes)} ({plan.budget_source})."
        + ("" if plan.fits else kept)
        + (f" The host holds {format_size(plan.host_state_bytes)} of state." if plan.host_state_bytes else "")
        + (f" Transfers: {plan.transfers}." if plan.transfer_bytes else "")
    )
