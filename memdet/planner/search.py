"""Choosing the cheapest memory settings that fit a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch

from memdet.config.lazy import target_of
from memdet.engine.job import Job
from memdet.execution import MemorySettings, OptimizerState
from memdet.memory.footprint import ACTIVATIONS, Footprint
from memdet.models.protocol import Trainable
from memdet.planner.host import Host

Placement = tuple[OptimizerState, bool]  # where the state is, and whether the gradients go to the host with it
ON_HOST: tuple[Placement, ...] = ("host", False), ("host", True)
GUIDED_GUESSES = 4  # after these the search halves its range, so that a poor guide cannot make it long


@dataclass(frozen=True)
class SearchSpace:
    """What may be chosen. A setting that is not None was set by the user, and is kept."""

    parts: Sequence[str]
    images: int  # per step and GPU, which is the largest micro-batch
    micro_batch_size: int | None = None
    recomputed: int | None = None
    optimizer_state: OptimizerState | None = None
    offload_gradients: bool | None = None
    beyond_ram: frozenset[Placement] = frozenset()  # what `auto` passes over

    @classmethod
    def of(cls, job: Job, model: Trainable, world_size: int = 1, ram_bytes: int | None = None) -> "SearchSpace":
        """`ram_bytes` is what the host can spare for the run's state; None stands for enough."""
        settings, parts = job.settings, model.recomputable()
        images, wanted = -(-settings.total_batch_size // world_size), settings.checkpointing
        is_adamw = target_of(job.config.optimizer) is torch.optim.AdamW  # no other has a second form of state
        hosts = {each: Host(job, model, MemorySettings(1, 0, *each), world_size=world_size) for each in ON_HOST}
        return cls(
            parts,
            images,
            micro_batch_size=settings.micro_batch_size and min(settings.micro_batch_size, images),
            recomputed=None if wanted is None else len(parts) if isinstance(wanted, str) else min(wanted, len(parts)),
            optimizer_state=settings.optimizer_state or (None if is_adamw else "fp32"),
            offload_gradients=settings.offload_gradients,
            beyond_ram=frozenset(
                each for each, host in hosts.items() if ram_bytes is not None and host.steady_ram_bytes > ram_bytes
            ),
        )

    @property
    def placements(self) -> list[Placement]:
        """In the order of preference, ending with the leanest. 8 bits change the updates, so they are never chosen."""
        on_host = [each for each in ON_HOST if self.offload_gradients in (None, each[1])]
        if self.optimizer_state:
            return on_host if self.optimizer_state == "host" else [(self.optimizer_state, False)]
        return [("fp32", False), *(each for each in on_host if each not in self.beyond_ram)]

    @property
    def leanest(self) -> MemorySettings:
        recomputed = len(self.parts) if self.recomputed is None else self.recomputed
        return MemorySettings(self.micro_batch_size or 1, recomputed, *self.placements[-1])

    @property
    def released(self) -> "SearchSpace":
        """Free the settings that recovery may change during a run."""
        return replace(self, micro_batch_size=None, recomputed=None)

    @property
    def all_set(self) -> bool:
        return None not in (self.micro_batch_size, self.recomputed, self.optimizer_state)

    def checkpointing(self, memory: MemorySettings) -> str | int:
        """Return the recomputed parts as `train.checkpointing` takes them."""
        return {len(self.parts): "full", 0: "none"}.get(memory.recomputed, memory.recomputed)


def choose(
    footprint: Callable[[MemorySettings, bool], Footprint], freedom: SearchSpace, budget_bytes: int
) -> MemorySettings | None:
    """Prefer the first placement, then the fewest recomputed parts, then the largest micro-batch.

    The search goes by the worst pass alone, and only its answer is replayed among mixed shapes. If that no longer
    fits, it searches again. `footprint(memory, mixed)` should remember its answers.
    """
    mixed: set[MemorySettings] = set()
    while memory := _search(lambda memory: footprint(memory, memory in mixed), freedom, budget_bytes):
        if footprint(memory, True).peak_reserved_bytes <= budget_bytes:
            break
        mixed.add(memory)
    return memory


def _search(
    trace: Callable[[MemorySettings], Footprint], freedom: SearchSpace, budget_bytes: int
) -> MemorySettings | None:
    """Costs from earlier traces guide each guess, and a full trace decides it."""

    def excess_bytes(memory: MemorySettings) -> int:
        return trace(memory).peak_reserved_bytes - budget_bytes

    for placement in freedom.placements:
        memory = MemorySettings(freedom.micro_batch_size or 1, freedom.recomputed or 0, *placement)
        if freedom.recomputed is None and excess_bytes(memory) > 0:
            memory = _fewest_recomputed(trace, memory, freedom.parts, budget_bytes)
        if excess_bytes(memory) <= 0:
            fixed = freedom.micro_batch_size is not None
            return memory if fixed else _largest_micro_batch(trace, memory, freedom.images, budget_bytes)
    return None


def _fewest_recomputed(
    trace: Callable[[MemorySettings], Footprint], memory: MemorySettings, parts: Sequence[str], budget_bytes: int
) -> MemorySettings:
    """`memory` does not fit. If no count does, return the one with everything recomputed."""
    failing, fitting = memory.recomputed, len(parts) + 1
    for attempt in count():
        if fitting - failing == 1:
            break
        footprint, guess = trace(replace(memory, recomputed=failing)), failing
        excess_bytes = footprint.peak_reserved_bytes - budget_bytes
        while excess_bytes > 0 and guess < fitting - 1:
            excess_bytes -= footprint.part_bytes.get(parts[guess], 0)
            guess += 1
        if attempt >= GUIDED_GUESSES:
            guess = (failing + fitting) // 2
        if trace(replace(memory, recomputed=guess)).peak_reserved_bytes <= budget_bytes:
            fitting = guess
        else:
            failing = guess
    return replace(memory, recomputed=min(fitting, len(parts)))


def _largest_micro_batch(
    trace: Callable[[MemorySettings], Footprint], memory: MemorySettings, images: int, budget_bytes: int
) -> MemorySettings:
    """`memory` fits, with a micro-batch of one."""

    def reserved_bytes(size: int) -> int:
        return trace(replace(memory, micro_batch_size=size)).peak_reserved_bytes

    breakdown = trace(memory).breakdown
    image_bytes: float = sum(size for label, size in breakdown.items() if label.startswith(ACTIVATIONS))
    fitting, failing = 1, images + 1
    for attempt in count():
        if failing - fitting == 1:
            break
        guess = fitting + int((budget_bytes - reserved_bytes(fitting)) / max(image_bytes, 1))
        guess = min(max(guess, fitting + 1), failing - 1) if attempt < GUIDED_GUESSES else (fitting + failing) // 2
        image_bytes = (reserved_bytes(guess) - reserved_bytes(1)) / (guess - 1)
        if reserved_bytes(guess) <= budget_bytes:
            fitting = guess
        else:
            failing = guess
    return replace(memory, micro_batch_size=fitting)
