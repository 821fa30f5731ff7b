"""Replaying recordings as a run would go through them, to find its peaks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from memdet.execution import DeviceProfile
from memdet.memory.allocator import SMALL_SEGMENT, Block, CachingAllocator
from memdet.memory.operations import Call
from memdet.units import round_up

Stretch = TypeVar("Stretch")

CPU_ALIGNMENT = 64  # c10/core/alignment.h
# Labels of allocations, which become the lines of a breakdown.
ACTIVATIONS = "activations/"
WORKSPACE = "workspace"
HOST = "host"  # for what is not on the device


@dataclass(eq=False, slots=True)
class Allocation:
    """The memory of one tensor, or of one kernel's buffer."""

    size: int
    label: str  # its line in a breakdown
    part: str = ""  # the recomputable part whose forward pass made it
    optional: bool = False  # cuDNN's workspace, which a card may or may not take


@dataclass(eq=False)
class Recording:
    """One stretch of a run, such as a step.

    Each event is an allocation, with True where it is made and False where it is freed. Making one that is already
    there changes nothing.
    """

    events: list[tuple[Allocation, bool]] = field(default_factory=list)
    flops: int = 0
    calls: list[Call] = field(default_factory=list)  # of operators, in order, without those that only make views


@dataclass(frozen=True)
class Footprint:
    """What a run needs. On the CPU, which has no caching allocator, both peaks count the live tensors."""

    peak_allocated_bytes: int
    peak_reserved_bytes: int
    breakdown: dict[str, int]  # at the allocated peak; adds up to the reserved peak
    first_step_bytes: int  # allocated, before the optimizer has any state
    step_bytes: int  # allocated, in every later step
    evaluation_bytes: int  # allocated; 0 if evaluation was not traced
    part_bytes: dict[str, int]  # what each recomputable part holds at the step's peak
    flops: int  # of the step's matrix products, convolutions and attention


@dataclass(frozen=True)
class _Peak:
    """The moment of a recording at which the most memory is allocated."""

    allocated_bytes: int
    alive: list[Allocation]


def schedule(step: Stretch, evaluation: Stretch, others: Sequence[Stretch] = ()) -> list[Stretch]:
    """Return what stands for a run: the worst `step` and an evaluation, then both again among steps of other shapes.

    What is reserved depends on this order, so a measurement follows it too.
    """
    stretches = [step, step, evaluation, step]
    if others:
        stretches += [*others, evaluation, *reversed(others), step]
    return stretches


def replay(
    target: DeviceProfile,
    setup: Recording,
    step: Recording,
    evaluation: Recording | None = None,
    others: Sequence[Recording] = (),
) -> Footprint:
    """Play the recordings in the order of `schedule`, and return their peaks.

    What outlives a recording, such as the optimizer's state, is allocated on its first replay and then stays.
    """
    recordings = schedule(step, evaluation or Recording(), others)
    allocator = CachingAllocator() if target.device == "cuda" else None
    device = _Device(allocator)
    device.play(setup)
    peaks = [device.play(recording) for recording in recordings]
    in_first_step, _, in_evaluation, in_step = peaks[:4]

    allocated_bytes = max(peak.allocated_bytes for peak in peaks)
    reserved_bytes = allocator.reserved_bytes if allocator else allocated_bytes
    if any(allocation.optional for allocation, _ in step.events):
        # Taking less can reserve more: a large workspace leaves a segment behind, into which later tensors pack well.
        frugal_allocator = CachingAllocator()
        frugal = _Device(frugal_allocator, takes_optional=False)
        for recording in (setup, *recordings):
            allocated_bytes = max(allocated_bytes, frugal.play(recording).allocated_bytes)
        reserved_bytes = max(reserved_bytes, frugal_allocator.reserved_bytes)

    evaluation_bytes = 0
    highest = in_step
    if evaluation:
        evaluation_bytes = in_evaluation.allocated_bytes
        highest = max(in_step, in_evaluation, key=lambda peak: peak.allocated_bytes)
    return Footprint(
        peak_allocated_bytes=allocated_bytes,
        peak_reserved_bytes=reserved_bytes,
        breakdown=_breakdown(highest.alive, reserved_bytes),
        first_step_bytes=in_first_step.allocated_bytes,
        step_bytes=in_step.allocated_bytes,
        evaluation_bytes=evaluation_bytes,
        part_bytes=_bytes_by_part(in_step.alive),
        flops=step.flops,
    )


def lasting_bytes(recording: Recording) -> int:
    """Return how much of what the recording allocated is still alive at its end."""
    is_live = dict(recording.events)  # each allocation's last event decides
    return sum(allocation.size for allocation, live in is_live.items() if live)


def with_block(footprint: Footprint, target: DeviceProfile, label: str, size_bytes: int) -> Footprint:
    """Add one allocation that lives as long as the run, in a segment of its own."""
    reserved_bytes = size_bytes
    if target.device == "cuda":
        allocator = CachingAllocator()
        allocator.allocate(size_bytes)
        reserved_bytes = allocator.reserved_bytes
    breakdown = {"weights": 0, label: size_bytes} | footprint.breakdown  # the new line follows the weights
    breakdown["fragmentation"] += reserved_bytes - size_bytes
    evaluation_bytes = footprint.evaluation_bytes
    if evaluation_bytes:
        evaluation_bytes += size_bytes
    return replace(
        footprint,
        peak_allocated_bytes=footprint.peak_allocated_bytes + size_bytes,
        peak_reserved_bytes=footprint.peak_reserved_bytes + reserved_bytes,
        breakdown=breakdown,
        first_step_bytes=footprint.first_step_bytes + size_bytes,
        step_bytes=footprint.step_bytes + size_bytes,
        evaluation_bytes=evaluation_bytes,
    )


def with_side_stream(footprint: Footprint) -> Footprint:
    """Add the segment that a second stream's few scalars take, since streams share no blocks."""
    breakdown = dict(footprint.breakdown)
    breakdown["fragmentation"] += SMALL_SEGMENT
    return replace(footprint, peak_reserved_bytes=footprint.peak_reserved_bytes + SMALL_SEGMENT, breakdown=breakdown)


class _Device:
    """The memory of a card, or without an allocator that of the CPU, while recordings are played on it."""

    def __init__(self, allocator: CachingAllocator | None, takes_optional: bool = True) -> None:
        self._allocator = allocator
        self._takes_optional = takes_optional
        self._live: dict[Allocation, Block | None] = {}
        self._live_bytes = 0
        self._events: dict[Recording, list[tuple[Allocation, bool]]] = {}

    def play(self, recording: Recording) -> _Peak:
        if recording not in self._events:  # a schedule plays each recording several times
            self._events[recording] = [event for event in recording.events if self._takes(event[0])]
        events = self._events[recording]
        alive_at_start = list(self._live)
        peak_bytes = self._allocated_bytes()
        events_to_peak = 0
        for played, (allocation, made) in enumerate(events, start=1):
            if not made:
                self._free(allocation)
                continue
            self._allocate(allocation)
            allocated_bytes = self._allocated_bytes()
            if allocated_bytes > peak_bytes:
                peak_bytes = allocated_bytes
                events_to_peak = played
        return _Peak(peak_bytes, _alive_after(alive_at_start, events[:events_to_peak]))

    def _allocate(self, allocation: Allocation) -> None:
        if allocation in self._live:
            return
        if self._allocator:
            self._live[allocation] = self._allocator.allocate(allocation.size)
        else:
            self._live[allocation] = None
            self._live_bytes += round_up(allocation.size, CPU_ALIGNMENT)

    def _free(self, allocation: Allocation) -> None:
        if allocation not in self._live:
            return
        block = self._live.pop(allocation)
        if block and self._allocator:
            self._allocator.free(block)
        else:
            self._live_bytes -= round_up(allocation.size, CPU_ALIGNMENT)

    def _takes(self, allocation: Allocation) -> bool:
        if allocation.label == HOST:
            return False
        return self._takes_optional or not allocation.optional

    def _allocated_bytes(self) -> int:
        if self._allocator:
            return self._allocator.allocated_bytes
        return self._live_bytes


def _alive_after(alive_at_start: list[Allocation], events: list[tuple[Allocation, bool]]) -> list[Allocation]:
    alive = dict.fromkeys(alive_at_start)  # a set that keeps its order, which becomes that of the breakdown's lines
    for allocation, made in events:
        if made:
            alive[allocation] = None
        else:
            alive.pop(allocation, None)
    return list(alive)


def _bytes_by_part(alive: list[Allocation]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for allocation in alive:
        if allocation.part:
            sizes[allocation.part] += allocation.size
    return dict(sizes)


def _breakdown(alive: list[Allocation], reserved_bytes: int) -> dict[str, int]:
    """Sum the sizes by label: first what stays, then the activations, the workspace, and what no tensor uses."""
    sizes = Counter({"weights": 0, "gradients": 0, "optimizer": 0, WORKSPACE: 0})
    for allocation in alive:
        sizes[allocation.label] += allocation.size
    labels = sorted(sizes, key=lambda label: (label == WORKSPACE, label.startswith(ACTIVATIONS)))
    breakdown = {label: sizes[label] for label in labels}
    breakdown["fragmentation"] = reserved_bytes - sizes.total()
    return breakdown
