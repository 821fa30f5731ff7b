"""Choosing the fastest of the memory settings that fit.

Tracing them all would take minutes. So `search.choose` finds settings that waste nothing, and the predicted time
decides the trades that it leaves open: recomputing against offloading, fewer passes against recomputing, and CUDA
graphs against a larger micro-batch.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from memdet.engine.graphs import why_no_graphs
from memdet.engine.transfers import WINDOW_BYTES
from memdet.execution import MemorySettings
from memdet.planner.costs import Costs
from memdet.planner.host import Host
from memdet.planner.search import Placement, SearchSpace, choose
from memdet.planner.timer import Timer
from memdet.timing.clocks import card_seconds_of
from memdet.timing.constants import PCIE_BYTES_PER_SECOND
from memdet.units import format_size

# Settings that ask more of the machine are taken only if they are predicted to save more than this share of a step.
LEAST_GAIN = 0.02
BACKWARD_SHARE = 2 / 3  # of a pass


@dataclass(frozen=True)
class Choice:
    """The settings for a run. Where nothing fits, they are the leanest allowed."""

    memory: MemorySettings
    average_on_device: bool
    without_graphs_because: str | None


def choose_fastest(costs: Costs, space: SearchSpace, budget_bytes: int, timer: Timer | None) -> Choice:
    """Without a timer, as on the CPU, take the first settings that fit."""
    placements = space.placements
    if timer:
        placements = placements_by_speed(timer, space, budget_bytes)
    memory = choose(costs.footprint, space, budget_bytes, placements)
    if memory is None:
        reason = _why_no_graphs(costs, space.leanest) or "no memory is left over for them"
        return Choice(space.leanest, costs.job.settings.ema_device == "cuda", reason)
    if timer is None:
        reason = _why_no_graphs(costs, memory) or "the step's time, by which they are chosen, cannot be predicted"
        return Choice(memory, _has_room_for_average(costs, memory, budget_bytes), reason)

    choice = _with_extras(timer, space, memory, budget_bytes)
    while _is_idle_at_times(timer, choice):
        rival = _in_fewer_passes(timer, space, choice.memory, budget_bytes)
        if rival is None or not _is_faster(timer, rival, choice):
            break
        choice = rival
    return choice


def placements_by_speed(timer: Timer, space: SearchSpace, budget_bytes: int) -> list[Placement]:
    """Order the placements by the step that each is expected to take, with the recomputation that it leaves to do.

    This goes by the search's first trace alone, which tells what each part holds and how long it runs.
    """
    costs = timer.costs
    start = space.start(space.placements[0])
    footprint = costs.footprint(start, mixed=False)
    excess_bytes = footprint.peak_reserved_bytes - budget_bytes
    if excess_bytes <= 0 or space.recomputed is not None:
        return space.placements

    calls = costs.worst_work(start).pass_calls
    part_seconds: defaultdict[str, float] = defaultdict(float)
    for call, seconds in zip(calls, card_seconds_of(calls, timer.rates), strict=True):
        part_seconds[call.part] += seconds
    pass_seconds = sum(part_seconds.values())
    passes = math.ceil(space.images / start.micro_batch_size)

    def host_for(placement: Placement) -> Host:
        memory = space.start(placement)
        return Host(costs.job, costs.model, memory, world_size=costs.world_size, system=costs.target.system)

    def expected_seconds(placement: Placement) -> float:
        host = host_for(placement)
        moved_bytes = host_for(space.placements[0]).resident_bytes - host.resident_bytes
        missing_bytes = excess_bytes - max(moved_bytes - WINDOW_BYTES, 0)
        seconds = passes * pass_seconds
        for part in space.parts:
            if missing_bytes > 0:
                missing_bytes -= footprint.part_bytes.get(part, 0)
                seconds += passes * part_seconds[part]
        if missing_bytes > 0:
            return math.inf
        # The update waits for all that it fetches. Gradients leave during backward, and hold it up only if it is short.
        seconds += moved_bytes / PCIE_BYTES_PER_SECOND + host.waiting_seconds
        if host.memory.offload_gradients:
            sending_seconds = host.trained_bytes / PCIE_BYTES_PER_SECOND
            seconds += passes * max(sending_seconds - BACKWARD_SHARE * pass_seconds, 0)
        return seconds * (1 + LEAST_GAIN) ** space.placements.index(placement)

    return sorted(space.placements, key=expected_seconds)


def _in_fewer_passes(timer: Timer, space: SearchSpace, memory: MemorySettings, budget_bytes: int) -> Choice | None:
    """Recompute enough to take the step in half the passes, and so with fewer launches, if that is allowed and fits."""
    passes = math.ceil(space.images / memory.micro_batch_size)
    if passes == 1 or space.micro_batch_size is not None or space.recomputed is not None:
        return None
    if timer.costs.job.settings.cuda_graphs:  # the user wants graphs, which recomputation rules out
        return None
    larger = replace(space, micro_batch_size=math.ceil(space.images / (passes // 2)))
    placement = memory.optimizer_state, memory.offload_gradients
    found = choose(timer.costs.footprint, larger, budget_bytes, [placement])
    if found is None:
        return None
    return _with_extras(timer, larger, found, budget_bytes)


def _with_extras(timer: Timer, space: SearchSpace, memory: MemorySettings, budget_bytes: int) -> Choice:
    """Give what is left over first to the averaged weights, which otherwise cross the bus each step, then to graphs."""
    costs = timer.costs
    plain = Choice(memory, _has_room_for_average(costs, memory, budget_bytes), _why_no_graphs(costs, memory))
    if plain.without_graphs_because:
        return plain
    is_demanded = costs.job.settings.cuda_graphs is True
    no_gain = replace(plain, without_graphs_because="they would not make this step faster")
    if not is_demanded and not _is_idle_at_times(timer, plain):
        return no_gain

    missing_bytes = None
    for size in _micro_batch_sizes(space, memory):
        graphed = Choice(replace(memory, micro_batch_size=size, cuda_graphs=True), plain.average_on_device, None)
        if not is_demanded and not _is_faster(timer, graphed, plain):
            break
        footprint = costs.footprint(graphed.memory)
        if plain.average_on_device and costs.job.settings.ema_device is None:
            footprint = costs.with_average(footprint)
        missing_bytes = footprint.peak_reserved_bytes - budget_bytes
        if missing_bytes <= 0:
            return graphed
    if missing_bytes is None:
        return no_gain
    return replace(plain, without_graphs_because=f"they would need {format_size(missing_bytes)} more than is left over")


def _micro_batch_sizes(space: SearchSpace, memory: MemorySettings) -> list[int]:
    """List the micro-batch and, unless the user has set it, the smaller ones that split the step evenly."""
    sizes = {memory.micro_batch_size}
    if space.micro_batch_size is None:
        even_sizes = {math.ceil(space.images / passes) for passes in range(1, space.images + 1)}
        sizes |= {size for size in even_sizes if size < memory.micro_batch_size}
    return sorted(sizes, reverse=True)


def _why_no_graphs(costs: Costs, memory: MemorySettings) -> str | None:
    settings = costs.job.settings
    if costs.target.device != "cuda":
        return "they need a card"
    if settings.cuda_graphs is False:
        return "train.cuda_graphs is False"
    return why_no_graphs(costs.model, memory, settings.compile)


def _has_room_for_average(costs: Costs, memory: MemorySettings, budget_bytes: int) -> bool:
    settings = costs.job.settings
    if settings.ema_decay is None or settings.ema_device is not None:
        return settings.ema_device == "cuda"
    return costs.with_average(costs.footprint(memory)).peak_reserved_bytes <= budget_bytes


def _is_idle_at_times(timer: Timer, choice: Choice) -> bool:
    """Say whether the card waits for the host long enough for fewer launches to be of use."""
    step = timer.step(choice.memory, choice.average_on_device)
    return max(step.card_seconds, step.loader_seconds) < (1 - LEAST_GAIN) * step.seconds


def _is_faster(timer: Timer, rival: Choice, choice: Choice) -> bool:
    rival_seconds = timer.step(rival.memory, rival.average_on_device).seconds
    return rival_seconds < (1 - LEAST_GAIN) * timer.step(choice.memory, choice.average_on_device).seconds
