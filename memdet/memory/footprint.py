"""Replaying recordings as a run would go through them, to find its peaks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from memdet.execution import DeviceProfile
from memdet.memory.allocator import SMALL_SEGMENT, Block, CachingAllocator
from memdet.units import round_up

Stretch = TypeVar("Stretch")

CPU_ALIGNMENT = 64  # c10/core/alignment.h
ACTIVATIONS = "activations/"
WORKSPACE = "workspace"
HOST = "host"  # the label of what is not on the device


@dataclass(eq=False, slots=True)
class Allocation:
    size: int
    label: str  # its line in a breakdown
    part: str = ""  # the recomputable part whose forward pass made it
    optional: bool = False  # cuDNN's workspace, which a card may or may not take


@dataclass(eq=False)
class Recording:
    """One stretch of a run, such as a step. Each event is an allocation, and whether it is made or freed.

    Making one that is already there changes nothing.
    """

    events: list[tuple[Allocation, bool]] = field(default_factory=list)
    flops: int = 0
    operators: int = 0  # views aside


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
    operators: int = 0  # of the step, views aside


def schedule(step: Stretch, evaluation: Stretch, others: Sequence[Stretch] = ()) -> list[Stretch]:
    """Return what stands for a run: the worst `step` and an evaluation, then both again among steps of other shapes.

    What is reserved depends on this order, so a measurement follows it too.
    """
    mixed = [*others, evaluation, *reversed(others), step] if others else []
    return [step, step, evaluation, step, *mixed]


def replay(
    target: DeviceProfile,
    setup: Recording,
    step: Recording,
    evaluation: Recording | None = None,
    others: Sequence[Recording] = (),
) -> Footprint:
    """Play the recordings in the order of `schedule`.

    What outlives a recording, such as the optimizer's state, is allocated on its first replay and then stays.
    """
    played = schedule(step, evaluation or Recording(), others)
    device = _Device(CachingAllocator() if target.device == "cuda" else None)
    device.play(setup)
    peaks = [device.play(recording) for recording in played]
    (first_step_bytes, _), _, (evaluation_bytes, in_evaluation), (step_bytes, in_step), *_ = peaks
    evaluation_bytes = evaluation_bytes if evaluation else 0
    allocated_bytes = max(peak_bytes for peak_bytes, _ in peaks)
    reserved_bytes = device.allocator.reserved_bytes if device.allocator else allocated_bytes
    if any(allocation.optional for allocation, _ in step.events):
        # Taking less can reserve more: a large workspace leaves a segment behind, into which later tensors pack well.
        frugal = _Device(allocator := CachingAllocator(), takes_optional=False)
        allocated_bytes = max(allocated_bytes, *(frugal.play(recording)[0] for recording in (setup, *played)))
        reserved_bytes = max(reserved_bytes, allocator.reserved_bytes)
    part_bytes: Counter[str] = Counter()
    for allocation in in_step:
        part_bytes[allocation.part] += allocation.size
    return Footprint(
        peak_allocated_bytes=allocated_bytes,
        peak_reserved_bytes=reserved_bytes,
        breakdown=_breakdown(in_step if step_bytes >= evaluation_bytes else in_evaluation, reserved_bytes),
        first_step_bytes=first_step_bytes,
        step_bytes=step_bytes,
        evaluation_bytes=evaluation_bytes,
        part_bytes={part: size for part, size in part_bytes.items() if part},
        flops=step.flops,
        operators=step.operators,
    )


def lasting_bytes(recording: Recording) -> int:
    """Return what is still allocated at its end, of what it made."""
    is_live = dict(recording.events)  # by each allocation's last event
    return sum(allocation.size for allocation, live in is_live.items() if live)


def with_block(footprint: Footprint, target: DeviceProfile, label: str, size_bytes: int) -> Footprint:
    """Add one allocation that lives as long as the run, in a segment of its own."""
    reserved_bytes = size_bytes
    if target.device == "cuda":
        (allocator := CachingAllocator()).allocate(size_bytes)
        reserved_bytes = allocator.reserved_bytes
    rest = {name: size for name, size in footprint.breakdown.items() if name != "weights"}
    rest["fragmentation"] += reserved_bytes - size_bytes
    return replace(
        footprint,
        peak_allocated_bytes=footprint.peak_allocated_bytes + size_bytes,
        peak_reserved_bytes=footprint.peak_reserved_bytes + reserved_bytes,
        breakdown={"weights": footprint.breakdown["weights"], label: size_bytes, **rest},
        first_step_bytes=footprint.first_step_bytes + size_bytes,
        step_bytes=footprint.step_bytes + size_bytes,
        evaluation_bytes=footprint.evaluation_bytes and footprint.evaluation_bytes + size_bytes,
    )


def with_side_stream(footprint: Footprint) -> Footprint:
    """Add the segment that a second stream's few scalars take, since streams share no blocks."""
    breakdown = footprint.breakdown | {"fragmentation": footprint.breakdown["fragmentation"] + SMALL_SEGMENT}
    return replace(footprint, peak_reserved_bytes=footprint.peak_reserved_bytes + SMALL_SEGMENT, breakdown=breakdown)


class _Device:
    def __init__(self, allocator: CachingAllocator | None, takes_optional: bool = True) -> None:
        self.allocator, self._takes_optional = allocator, takes_optional
        self._live: dict[Allocation, Block | None] = {}
        self._live_bytes = 0

    def play(self, recording: Recording) -> tuple[int, list[Allocation]]:
        """Return the peak of allocated memory, and what was alive at it."""
        events = [event for event in recording.events if self._takes(event[0])]
        at_peak = dict.fromkeys(self._live)
        peak_bytes, peak_end = self._allocated_bytes(), 0
        for end, (allocation, made) in enumerate(events, 1):
            if made and allocation not in self._live:
                self._live[allocation] = self.allocator.allocate(allocation.size) if self.allocator else None
                self._live_bytes += round_up(allocation.size, CPU_ALIGNMENT)
                if self._allocated_bytes() > peak_bytes:
                    peak_bytes, peak_end = self._allocated_bytes(), end
            elif not made and allocation in self._live:
                self._live_bytes -= round_up(allocation.size, CPU_ALIGNMENT)
                if (block := self._live.pop(allocation)) and self.allocator:
                    self.allocator.free(block)
        for allocation, made in events[:peak_end]:
            if made:
                at_peak[allocation] = None
            else:
                at_peak.pop(allocation, None)
        return peak_bytes, list(at_peak)

    def _takes(self, allocation: Allocation) -> bool:
        return allocation.label != HOST and (self._takes_optional or not allocation.optional)

    def _allocated_bytes(self) -> int:
        return self.allocator.allocated_bytes if self.allocator else self._live_bytes


def _breakdown(alive: list[Allocation], reserved_bytes: int) -> dict[str, int]:
    sizes = Counter({"weights": 0, "gradients": 0, "optimizer": 0, WORKSPACE: 0})
    for allocation in alive:
        sizes[allocation.label] += allocation.size
    labels = sorted(sizes, key=lambda label: (label == WORKSPACE, label.startswith(ACTIVATIONS)))
    return {**{label: sizes[label] for label in labels}, "fragmentation": reserved_bytes - sizes.total()}
