"""Holding a plan to real steps: what `memdet doctor --measure` and the memory benchmarks run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memdet.distributed.sharding import WHOLE
from memdet.engine.job import Job
from memdet.engine.optimizer import build_optimizer, resident_tensors
from memdet.engine.step import TrainStep
from memdet.errors import MemdetError
from memdet.execution import DeviceProfile, Execution, MemorySettings
from memdet.memory.footprint import schedule
from memdet.memory.limit import MemoryMeter
from memdet.memory.trace import release_cached_memory
from memdet.models.vitdet.self_check import least_seconds
from memdet.planner.costs import mixed_passes
from memdet.units import format_size

TIMED_STEPS = 2


@dataclass(frozen=True)
class Measured:
    target: DeviceProfile  # with the kernels that passed their self-check
    peak_allocated_bytes: int
    peak_reserved_bytes: int  # on the CPU, the same
    seconds_per_image: float  # of worst passes and an update


def measure(
    job: Job, target: DeviceProfile, memory: MemorySettings, limit_bytes: int, device: torch.device, images: int = 0
) -> Measured:
    """Run the passes and the evaluation that a plan replays, from random weights, with no recovery under the limit.

    The step that is timed has this many `images`, or else those of one pass.
    """
    release_cached_memory()
    model = job.build_model().to(device)
    target = model.checked_target(target)
    release_cached_memory()
    optimizer = build_optimizer(job.config.optimizer, model, memory.optimizer_state, WHOLE, memory.offload_gradients)
    train_step = TrainStep.of(model, optimizer, target, job.settings.clip_grad_norm)
    with MemoryMeter(device, limit_bytes, partial(resident_tensors, model, optimizer)) as meter:
        meter.take_peaks()
        run_as_planned(job, train_step, memory)
    peaks = meter.take_peaks()
    timed = job.worst_samples(images or memory.micro_batch_size)

    def checked_step() -> None:
        losses = _worst_step(train_step, timed, memory)
        if not torch.stack(list(losses.values())).isfinite().all():
            raise MemdetError(f"The loss of {job.name} in {target.precision} is not finite.")

    seconds = least_seconds(checked_step, device, TIMED_STEPS - 1)  # outside the meter, which slows a CPU
    allocated_bytes = peaks["peak_memory_bytes"]
    return Measured(target, allocated_bytes, peaks.get("peak_reserved_bytes", allocated_bytes), seconds / len(timed))


def run_as_planned(job: Job, train_step: TrainStep, memory: MemorySettings) -> None:
    """Take the steps and evaluations that a plan replays, in the same order."""

    @torch.no_grad()
    def evaluate() -> None:
        job.worst_evaluation(train_step.model, Execution(train_step.target, worst_case=True))

    passes = mixed_passes(job, memory.micro_batch_size)
    steps: list[Callable[[], object]] = [partial(_worst_step, train_step, samples, memory) for samples in passes]
    worst, *others = steps
    is_card = train_step.target.device == "cuda"  # only a caching allocator remembers other shapes
    for stretch in schedule(worst, evaluate, others if is_card else []):
        stretch()


def _worst_step(train_step: TrainStep, samples: list[Any], memory: MemorySettings) -> dict[str, Tensor]:
    losses = train_step.accumulate(samples, train_step.model.normalisers(samples), memory, worst_case=True)
    train_step.update()
    return losses


def beside(planned_bytes: int, measured_bytes: int) -> str:
    error = planned_bytes / measured_bytes - 1
    return f"planned {format_size(planned_bytes)}, measured {format_size(measured_bytes)} ({error:+.1%})"
