"""Measuring a real CPU step with PyTorch's profiler, which shares nothing with memdet's tracer."""

import gc

from torch.profiler import ProfilerActivity, profile

from memdet.engine.job import Job
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.execution import DeviceProfile, MemorySettings


def profiled_peak_bytes(job: Job, memory: MemorySettings) -> int:
    """Return the most that the CPU's allocator has handed out at once, from building the model to its first update."""
    samples = job.worst_samples(memory.micro_batch_size)
    gc.collect()  # what other tests have left is not to be freed within the profile
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        model = job.build_model()
        optimizer = build_optimizer(job.config.optimizer, model, memory.optimizer_state)
        train_step = TrainStep.of(model, optimizer, DeviceProfile(), job.settings.clip_grad_norm)
        train_step.accumulate(samples, model.normalisers(samples), memory, worst_case=True)
        train_step.update()
        del model, optimizer, train_step  # or a later profile would see them freed
        gc.collect()
    # The allocator's own running total, so that nothing depends on the events' timestamps.
    totals = [each.total_allocated for each in allocations(profiled.profiler.kineto_results.experimental_event_tree())]
    return max(totals) - min(totals)


def allocations(events):
    for event in events:
        if hasattr(event.extra_fields, "total_allocated"):
            yield event.extra_fields
        yield from allocations(event.children)
