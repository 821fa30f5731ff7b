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
from memdet.memory.cards import Card, installed_card
from memdet.memory.trace import release_cached_memory
from memdet.models.protocol import Trainable
from memdet.planner.advice import enlargement_notes, options
from memdet.planner.budget import Budget, budget_of_run, target_of_card
from memdet.planner.costs import Costs
from memdet.planner.host import Host, ram_for_state_bytes
from memdet.planner.plan import Plan, fastest_plan
from memdet.planner.search import SearchSpace
from memdet.planner.timer import Timer
from memdet.units import format_size

# Without a plan, a pass takes up to so many pixels and so many images.
UNPLANNED_PIXELS = 2**20
UNPLANNED_IMAGES = 8

logger = logging.getLogger(__name__)


class PlanningError(MemdetError):
    """The step could not be traced. This says nothing of whether it fits."""


@dataclass(frozen=True)
class Fit:
    """The settings with which a run starts."""

    memory: MemorySettings
    limit_bytes: int | None = None  # for the meter
    average_on_device: bool = False
    plan: Plan | None = None  # None where there was nothing to plan for, or planning failed


def make_plan(job: Job, target: DeviceProfile, budget: Budget, world_size: int = 1, recovers: bool = False) -> Plan:
    """Find the fastest settings that fit, keeping those that the user gave, or else the changes that would fit.

    A run that `recovers` can give up the user's micro-batch and checkpointing as it goes. Its plan has options only
    where even that would not do; and where the user has set everything, the first step decides.
    """
    try:
        return _make_plan(job, target, budget, world_size, recovers)
    except InputError:
        raise
    except Exception as error:  # a model may do anything with the values that a trace leaves out, and torch may change
        cause = error if isinstance(error, MemdetError) else repr(error)
        raise PlanningError(
            f"The memory of {job.name} cannot be planned ({cause}). "
            "Training goes without a plan, and recovers when memory runs out."
        ) from error


def _make_plan(job: Job, target: DeviceProfile, budget: Budget, world_size: int, recovers: bool) -> Plan:
    """Memory matters more than time, so a step that cannot be timed still gets settings that fit."""
    costs = Costs(job, target, world_size)
    if budget.card is None or target.device != "cuda":
        return _plan_by(costs, None, budget, recovers)
    try:
        timer = Timer(costs, budget.card, are_checked=recovers and budget.card.is_installed)
        return _plan_by(costs, timer, budget, recovers)
    except Exception as error:  # if the fault is not the timer's, it comes again below
        note = f"The time of {job.name} cannot be predicted ({error!r}), so the plan goes by memory alone."
    fresh_costs = Costs(job, target, world_size)  # the failure may have left a traced step half done
    plan = _plan_by(fresh_costs, None, budget, recovers)
    return replace(plan, notes=[note, *plan.notes])


def _plan_by(costs: Costs, timer: Timer | None, budget: Budget, recovers: bool) -> Plan:
    space = SearchSpace.of(costs.job, costs.model, costs.world_size, ram_for_state_bytes())
    plan = fastest_plan(costs, space, budget, timer)
    if not plan.fits and recovers:
        plan = _plan_for_recovery(costs, space, budget, timer)
    elif not plan.fits:
        plan = replace(plan, options=options(costs, space, budget))
    planned = costs, replace(plan.memory, cuda_graphs=False)
    return replace(plan, notes=enlargement_notes(costs.job, costs.model, planned))


def _plan_for_recovery(costs: Costs, space: SearchSpace, budget: Budget, timer: Timer | None) -> Plan:
    """The user's settings do not fit. Keep them, but put the optimizer's state where recovery will need it."""
    released = space.released
    if costs.job.keeps_micro_batch:
        released = replace(released, micro_batch_size=space.micro_batch_size)
    recovered = fastest_plan(costs, released, budget, timer)
    if not recovered.fits and not space.all_set:
        return replace(recovered, options=options(costs, released, budget))
    placed = replace(space, optimizer_state=recovered.optimizer_state, offload_gradients=recovered.offload_gradients)
    return fastest_plan(costs, placed, budget, timer)


def fit(
    job: Job, model: Trainable, target: DeviceProfile, folder: Path | None, world_size: int = 1, training: bool = True
) -> Fit:
    """Settle every `auto` of a run, and check it against this machine. `folder` exists, or this rank writes nothing."""
    settings = job.settings
    space = SearchSpace.of(job, model, world_size, ram_for_state_bytes())
    release_cached_memory()
    present = installed_card(model.device.index) if target.device == "cuda" else None
    limit_bytes = _limit_bytes(settings.memory_limit_bytes, present)
    budget = budget_of_run(settings, present)
    host = Host(job, model, MemorySettings(), target.device, world_size)
    memory = _unplanned(job, space, host.resident_bytes, budget)
    if not training:
        return Fit(memory, limit_bytes)

    plan = None
    notes = []
    if budget is None or (present is None and space.all_set):
        notes = enlargement_notes(job, model)
    else:
        plan = _plan_of_run(job, target, budget, present, world_size)
    average_on_device = settings.ema_device != "cpu"
    if plan:
        memory = plan.memory
        notes = [_outcome(plan), *plan.notes]
        average_on_device = plan.average_on_device
        host = replace(host, traced=dict(plan.breakdown, headroom=0), average_on_device=average_on_device)
    memory = replace(memory, cuda_graphs=_uses_graphs(job, model, target, memory, plan))
    notes += replace(host, memory=memory).check(folder)
    for note in notes:
        logger.info(note)
    return Fit(memory, limit_bytes, average_on_device, plan)


def _limit_bytes(users_limit_bytes: int | None, present: Card | None) -> int | None:
    if present is None:
        return users_limit_bytes
    if users_limit_bytes is None:
        return present.usable_bytes
    return min(users_limit_bytes, present.usable_bytes)


def _plan_of_run(job: Job, target: DeviceProfile, budget: Budget, present: Card | None, world_size: int) -> Plan | None:
    """Return None if no plan can be made, and refuse a run that nothing would make fit."""
    if present is None and budget.card:  # a CPU takes the settings of the card that was named
        target = target_of_card(job.settings, budget.card)
    try:
        plan = make_plan(job, target, budget, world_size, recovers=True)
    except MemdetError as error:  # if the config itself is at fault, the run will say so too
        logger.warning(str(error))
        return None
    if present and torch.version.hip:
        logger.warning(ROCM_NOTE)
    elif plan.options:
        raise DoesNotFitError(plan.refusal())
    return plan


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


def _unplanned(job: Job, space: SearchSpace, resident_bytes: int, budget: Budget | None) -> MemorySettings:
    """Batch small images only, and leave the rest to recovery, which cannot move the optimizer's state."""
    images = 1
    if job.settings.image_size:
        images = max(UNPLANNED_PIXELS // job.settings.image_size**2, 1)
    images = min(images, UNPLANNED_IMAGES, space.images)
    placement = space.placements[0]
    if budget and resident_bytes > budget.size_bytes:
        placement = space.placements[-1]
    return replace(space.start(placement), micro_batch_size=space.micro_batch_size or images)


def _outcome(plan: Plan) -> str:
    """Sum the plan up for the run's log."""
    counted = "reserved" if plan.device == "cuda" else "live tensors"
    sentences = [
        f"Planned peak memory ({counted}): {format_size(plan.peak_reserved_bytes)} of "
        f"{format_size(plan.budget_bytes)} ({plan.budget_source})."
    ]
    if not plan.fits:
        sentences.append("Your settings are kept. If memory runs out, the step is redone in smaller pieces.")
    if plan.host_state_bytes:
        sentences.append(f"{format_size(plan.host_state_bytes)} of state is kept in RAM.")
    if plan.transfer_bytes:
        sentences.append(f"The run copies {plan.transfers}.")
    return " ".join(sentences)
