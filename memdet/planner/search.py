"""Finding memory settings that fit a budget, with few traces."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from memdet.config.lazy import target_of
from memdet.engine.job import Job
from memdet.execution import MemorySettings, OptimizerState
from memdet.memory.footprint import ACTIVATIONS, Footprint
from memdet.models.protocol import Trainable
from memdet.planner.host import Host

# Where the optimizer's state is, and whether the gradients go to the host with it.
Placement = tuple[OptimizerState, bool]
Trace = Callable[[MemorySettings], Footprint]

ON_CARD: Placement = ("fp32", False)
ON_HOST: tuple[Placement, ...] = (("host", False), ("host", True))
GUIDED_GUESSES = 4  # after these the search halves its range, so that a poor guide cannot make it long


@dataclass(frozen=True)
class SearchSpace:
    """What may be chosen. A setting that is not None was set by the user, and is kept."""

    parts: Sequence[str]  # that can be recomputed
    images: int  # per step and GPU, which is the largest micro-batch
    micro_batch_size: int | None = None
    recomputed: int | None = None
    optimizer_state: OptimizerState | None = None
    offload_gradients: bool | None = None
    beyond_ram: frozenset[Placement] = frozenset()  # what `auto` passes over

    @classmethod
    def of(cls, job: Job, model: Trainable, world_size: int = 1, ram_bytes: int | None = None) -> "SearchSpace":
        """`ram_bytes` is what the host can spare for the run's state. None stands for enough."""
        settings = job.settings
        parts = model.recomputable()
        images = math.ceil(settings.total_batch_size / world_size)

        micro_batch_size = settings.micro_batch_size
        if micro_batch_size is not None:
            micro_batch_size = min(micro_batch_size, images)
        if settings.checkpointing is None:  # "auto": the planner chooses
            recomputed = None
        elif isinstance(settings.checkpointing, str):  # "full"
            recomputed = len(parts)
        else:
            recomputed = min(settings.checkpointing, len(parts))
        optimizer_state = settings.optimizer_state
        if optimizer_state is None and target_of(job.config.optimizer) is not torch.optim.AdamW:
            optimizer_state = "fp32"  # no other optimizer has a second form of state

        beyond_ram = set()
        for placement in ON_HOST:
            host = Host(job, model, MemorySettings(1, 0, *placement), world_size=world_size)
            if ram_bytes is not None and host.steady_ram_bytes > ram_bytes:
                beyond_ram.add(placement)
        offload_gradients = settings.offload_gradients
        return cls(
            parts, images, micro_batch_size, recomputed, optimizer_state, offload_gradients, frozenset(beyond_ram)
        )

    @property
    def placements(self) -> list[Placement]:
        """Those allowed, ending with the leanest. 8 bits change the updates, so they are never chosen."""
        on_host = [each for each in ON_HOST if self.offload_gradients in (None, each[1])]
        if self.optimizer_state == "host":
            return on_host
        if self.optimizer_state:
            return [(self.optimizer_state, False)]
        return [ON_CARD, *(each for each in on_host if each not in self.beyond_ram)]

    def start(self, placement: Placement) -> MemorySettings:
        """Return the settings from which a search sets out: one image at a time, and nothing recomputed."""
        return MemorySettings(self.micro_batch_size or 1, self.recomputed or 0, *placement)

    @property
    def leanest(self) -> MemorySettings:
        recomputed = len(self.parts) if self.recomputed is None else self.recomputed
        return replace(self.start(self.placements[-1]), recomputed=recomputed)

    @property
    def released(self) -> "SearchSpace":
        """The same, without the settings that recovery may change during a run."""
        return replace(self, micro_batch_size=None, recomputed=None)

    @property
    def all_set(self) -> bool:
        return None not in (self.micro_batch_size, self.recomputed, self.optimizer_state)

    def checkpointing(self, memory: MemorySettings) -> str | int:
        """Return the recomputed parts as `train.checkpointing` takes them."""
        if memory.recomputed == 0:
            return "none"
        if memory.recomputed == len(self.parts):
            return "full"
        return memory.recomputed


def choose(
    footprint: Callable[[MemorySettings, bool], Footprint],
    space: SearchSpace,
    budget_bytes: int,
    placements: Sequence[Placement] = (),
) -> MemorySettings | None:
    """Prefer the first of the placements, then the fewest recomputed parts, then the largest micro-batch.

    The search goes by the worst pass alone, and only its answer is replayed among mixed shapes. If that no longer
    fits, it searches again. `footprint(memory, mixed)` should remember its answers.
    """
    too_large_when_mixed: set[MemorySettings] = set()

    def trace(memory: MemorySettings) -> Footprint:
        return footprint(memory, memory in too_large_when_mixed)

    while True:
        memory = _search(trace, space, placements or space.placements, budget_bytes)
        if memory is None or footprint(memory, True).peak_reserved_bytes <= budget_bytes:
            return memory
        too_large_when_mixed.add(memory)


def _search(
    trace: Trace, space: SearchSpace, placements: Sequence[Placement], budget_bytes: int
) -> MemorySettings | None:
    """Earlier traces guide each guess, and a full trace decides it."""

    def fits(memory: MemorySettings) -> bool:
        return trace(memory).peak_reserved_bytes <= budget_bytes

    for placement in placements:
        memory = space.start(placement)
        if space.recomputed is None and not fits(memory):
            memory = _fewest_recomputed(trace, memory, space.parts, budget_bytes)
        if not fits(memory):
            continue
        if space.micro_batch_size is None:
            return _largest_micro_batch(trace, memory, space.images, budget_bytes)
        return memory
    return None


def _fewest_recomputed(trace: Trace, memory: MemorySettings, parts: Sequence[str], budget_bytes: int) -> MemorySettings:
    """`memory` does not fit. If no count does, return the settings with everything recomputed."""
    failing = memory.recomputed  # the answer lies above this count, and at or below the next
    fitting = len(parts) + 1
    guesses = 0
    while fitting - failing > 1:
        if guesses < GUIDED_GUESSES:
            # Give up parts until what they hold covers the excess.
            footprint = trace(replace(memory, recomputed=failing))
            excess_bytes = footprint.peak_reserved_bytes - budget_bytes
            guess = failing
            while excess_bytes > 0 and guess < fitting - 1:
                excess_bytes -= footprint.part_bytes.get(parts[guess], 0)
                guess += 1
        else:
            guess = (failing + fitting) // 2
        guesses += 1
        if trace(replace(memory, recomputed=guess)).peak_reserved_bytes <= budget_bytes:
            fitting = guess
        else:
            failing = guess
    return replace(memory, recomputed=min(fitting, len(parts)))


def _largest_micro_batch(trace: Trace, memory: MemorySettings, images: int, budget_bytes: int) -> MemorySettings:
    """`memory` fits, with a micro-batch of one."""

    def reserved_bytes(size: int) -> int:
        return trace(replace(memory, micro_batch_size=size)).peak_reserved_bytes

    breakdown = trace(memory).breakdown
    bytes_per_image: float = sum(size for label, size in breakdown.items() if label.startswith(ACTIVATIONS))
    fitting = 1  # the answer lies at or above this size, and below the next
    failing = images + 1
    guesses = 0
    while failing - fitting > 1:
        if guesses < GUIDED_GUESSES:
            further_images = int((budget_bytes - reserved_bytes(fitting)) / max(bytes_per_image, 1))
            guess = min(fitting + max(further_images, 1), failing - 1)
        else:
            guess = (fitting + failing) // 2
        guesses += 1
        bytes_per_image = (reserved_bytes(guess) - reserved_bytes(1)) / (guess - 1)
        if reserved_bytes(guess) <= budget_bytes:
            fitting = guess
        else:
            failing = guess
    return replace(memory, micro_batch_size=fitting)
