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
from memdet.timing.estimate import TimeEstimate
from memdet.units import format_duration, format_size

TIMED_STEPS = 2  # of which the faster counts


@dataclass(frozen=True)
class Measured:
    """What real steps took."""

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
    allocated_bytes = peaks["peak_memory_bytes"]
    reserved_bytes = peaks.get("peak_reserved_bytes", allocated_bytes)

    samples = job.worst_samples(images or memory.micro_batch_size)

    def checked_step() -> None:
        losses = _worst_step(train_step, samples, memory)
        if not torch.stack(list(losses.values())).isfinite().all():
            raise MemdetError(f"The loss of {job.name} in {target.precision} is not finite.")

    seconds = least_seconds(checked_step, device, TIMED_STEPS - 1)  # outside the meter, which slows a CPU
    return Measured(target, allocated_bytes, reserved_bytes, seconds / len(samples))


def run_as_planned(job: Job, train_step: TrainStep, memory: MemorySettings) -> None:
    """Take the steps and evaluations that a plan replays, in the same order."""

    @torch.no_grad()
    def evaluate() -> None:
        job.worst_evaluation(train_step.model, Execution(train_step.target, worst_case=True))

    passes = mixed_passes(job, memory.micro_batch_size)
    steps: list[Callable[[], object]] = [partial(_worst_step, train_step, samples, memory) for samples in passes]
    worst, *others = steps
    if train_step.target.device != "cuda":  # only a caching allocator remembers other shapes
        others = []
    for stretch in schedule(worst, evaluate, others):
        stretch()


def _worst_step(train_step: TrainStep, samples: list[Any], memory: MemorySettings) -> dict[str, Tensor]:
    losses = train_step.accumulate(samples, train_step.model.normalisers(samples), memory, worst_case=True)
    train_step.update()
    return losses


def beside(planned_bytes: int, measured_bytes: int) -> str:
    """Put a planned size beside the measured one, with the plan's error."""
    error = planned_bytes / measured_bytes - 1
    return f"planned {format_size(planned_bytes)}, measured {format_size(measured_bytes)} ({error:+.1%})"


def time_beside(predicted: TimeEstimate, measured_seconds: float) -> str:
    """Put a predicted time and its range beside the measured one, with the prediction's error."""
    error = predicted.seconds / measured_seconds - 1
    return (
        f"predicted {format_duration(predicted.seconds)} ({format_duration(predicted.low)} to "
        f"{format_duration(predicted.high)}), measured {format_duration(measured_seconds)} ({error:+.0%})"
    )
