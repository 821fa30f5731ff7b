"""What a job's steps cost: the training step itself, traced on a model that has no weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from memdet.distributed.sharding import WHOLE, Shard
from memdet.engine.ema import AVERAGE_LABEL, average_bytes
from memdet.engine.job import Job
from memdet.engine.optimizer import build_optimizer, host_gradients, host_tensors
from memdet.engine.step import TrainStep
from memdet.execution import Attention, DeviceProfile, Execution, MemorySettings, OptimizerState
from memdet.memory.footprint import HOST, Footprint, Recording, replay, with_block, with_side_stream
from memdet.memory.operations import Call
from memdet.memory.trace import check_torch
from memdet.planner.graph_costs import add_graphs, watching_static_part
from memdet.planner.trace_cache import TraceCache

if TYPE_CHECKING:
    from memdet.memory.trace.tracing import Tracer

# On a card memdet's own models take no size from a value, so little has to be computed for them.
OWN_MODEL_ELEMENTS = 2**16


def mixed_passes(job: Job, size: int, world_size: int = 1) -> list[list[Any]]:
    """Return the worst pass at this micro-batch, with which a run on a card starts, and others that it mixes in."""
    images = math.ceil(job.settings.total_batch_size / world_size)
    last_size = images % size or max(size - 1, 1)
    passes = [
        job.worst_samples(size),
        job.worst_samples(last_size),
        job.worst_samples(size, shares=(3 / 4, 1)),  # another aspect ratio
        job.worst_samples(math.ceil(size / 2), shares=(5 / 8, 1 / 2)),  # a few small images
    ]
    distinct = {(len(samples), job.describe(samples)): samples for samples in passes}
    return list(distinct.values())


@dataclass(frozen=True)
class StepWork:
    """The calls of one pass through the model, of the optimizer's update, and of evaluating the largest image."""

    pass_calls: list[Call]
    update_calls: list[Call]
    evaluation_calls: list[Call]


@dataclass(frozen=True)
class _TracedStep:
    recording: Recording  # of one pass and an update
    calls_before_update: int


@dataclass(frozen=True)
class _Rig:
    """A model and its optimizer in place, ready for any number of traced steps."""

    placement: tuple[OptimizerState, bool]
    tracer: "Tracer"
    train_step: TrainStep
    setup: Recording
    evaluation: Recording
    worst_steps: dict[object, _TracedStep] = field(default_factory=dict)


class Costs:
    """Traces a job on a target under any memory settings, and remembers the results, also on disk."""

    def __init__(self, job: Job, target: DeviceProfile, world_size: int = 1) -> None:
        check_torch()
        from memdet.memory.trace.skipping import build_weightless

        self.job = job
        self.target = target
        self.world_size = world_size
        self.model = build_weightless(job.build_model)
        self._shard = Shard(None, world_size) if job.settings.shard_optimizer else WHOLE
        self._metered = target.device == "cpu" and job.settings.memory_limit_bytes is not None
        self._rig: _Rig | None = None  # the model can serve one optimizer at a time
        self._footprints: dict[object, Footprint] = {}
        self._works: dict[object, StepWork] = {}

    def footprint(self, memory: MemorySettings, mixed: bool = True) -> Footprint:
        """Return the memory of a run. Without `mixed` only its worst pass counts, which gives a quick lower bound."""
        mixed = mixed and self.target.device == "cuda"  # only a caching allocator remembers other shapes
        key: tuple[object, ...] = (memory,)
        if mixed:
            key += (self.job.settings.total_batch_size, self.world_size)
        if key not in self._footprints:
            self._footprints[key] = self._cache.get(Footprint, key, partial(self.trace, memory, mixed))
        if self.job.settings.ema_device == "cuda":
            return self.with_average(self._footprints[key])
        return self._footprints[key]

    def with_average(self, footprint: Footprint) -> Footprint:
        """Add the averaged weights, for a run that keeps them on the device."""
        return with_block(footprint, self.target, AVERAGE_LABEL, average_bytes(self.model))

    def trace(self, memory: MemorySettings, mixed: bool = False) -> Footprint:
        """Trace anew. One pass stands for a step: with the gradients held, passes of one shape need the same."""
        rig = self._rig_for(memory)
        if mixed:
            passes = mixed_passes(self.job, memory.micro_batch_size, self.world_size)
        else:
            passes = [self.job.worst_samples(memory.micro_batch_size)]
        worst, *others = (self._worst_step(rig, samples, memory).recording for samples in passes)
        footprint = replay(self.target, rig.setup, worst, rig.evaluation, others)
        if memory.cuda_graphs:
            footprint = add_graphs(footprint, rig.tracer, self.model, passes)
        if self.target.device == "cuda" and memory.optimizer_state == "host":
            footprint = with_side_stream(footprint)
        return footprint

    def worst_work(self, memory: MemorySettings) -> StepWork:
        """Return the work of the pass that `footprint` goes by."""

        def trace() -> StepWork:
            rig = self._rig_for(memory)
            samples = self.job.worst_samples(memory.micro_batch_size)
            return _work_of(self._worst_step(rig, samples, memory, with_calls=True), rig)

        return self._work(("worst", memory), trace)

    def work_on(self, samples: Sequence[Any], memory: MemorySettings, attention: Attention) -> StepWork:
        """Return the work of a pass over these samples as a run takes it, and not at its worst."""

        def trace() -> StepWork:
            rig = self._rig_for(memory)
            train_step = replace(rig.train_step, target=replace(self.target, attention=attention))
            if memory.cuda_graphs:
                train_step = watching_static_part(train_step)
            return _work_of(self._trace_step(train_step, samples, memory, worst_case=False, with_calls=True), rig)

        return self._work((self.job.describe(list(samples)), memory, attention), trace)

    def _work(self, key: object, trace: Callable[[], StepWork]) -> StepWork:
        if key not in self._works:
            self._works[key] = self._cache.get(StepWork, key, trace)
        return self._works[key]

    def _worst_step(
        self, rig: _Rig, samples: list[Any], memory: MemorySettings, with_calls: bool = False
    ) -> _TracedStep:
        memory = replace(memory, micro_batch_size=len(samples), cuda_graphs=False)
        key = memory, self.job.describe(samples)
        if key in rig.worst_steps and (rig.worst_steps[key].recording.calls or not with_calls):
            return rig.worst_steps[key]
        with_calls |= not rig.worst_steps  # the search's first trace is also asked for its time
        rig.worst_steps[key] = self._trace_step(rig.train_step, samples, memory, worst_case=True, with_calls=with_calls)
        return rig.worst_steps[key]

    def _trace_step(
        self, train_step: TrainStep, samples: Sequence[Any], memory: MemorySettings, worst_case: bool, with_calls: bool
    ) -> _TracedStep:
        tracer = self._rig_for(memory).tracer
        with tracer.recording(self.model, with_calls) as recording, tracer.marking_parts():
            train_step.accumulate(samples, self.model.normalisers(samples), memory, worst_case=worst_case)
            calls_before_update = len(recording.calls)
            train_step.update()
        return _TracedStep(recording, calls_before_update)

    def _rig_for(self, memory: MemorySettings) -> _Rig:
        placement = memory.optimizer_state, memory.offload_gradients
        if self._rig is None or self._rig.placement != placement:
            self._rig = self._new_rig(*placement)
        return self._rig

    def _new_rig(self, state: OptimizerState, offload_gradients: bool) -> _Rig:
        from memdet.memory.trace.tracing import READABLE_ELEMENTS, Tracer

        model = self.model
        if self._rig:
            earlier_gradients = host_gradients(self._rig.train_step.optimizer)
            if earlier_gradients:
                earlier_gradients.close()
        model.zero_grad(set_to_none=True)
        small = READABLE_ELEMENTS if model.has_outside_code else OWN_MODEL_ELEMENTS
        tracer = Tracer(self.target, small, self._metered)
        with tracer.recording(model) as setup:
            tracer.hold("weights", list(_in_moving_order(model)))
            optimizer = build_optimizer(self.job.config.optimizer, model, state, self._shard, offload_gradients)
            tracer.hold("gradients", [parameter.grad for parameter in model.parameters()])
            if not optimizer.state:
                optimizer.step()  # the user's own optimizer makes its state on its first step
            tracer.hold("optimizer", list(optimizer.state.values()))
            tracer.hold(HOST, host_tensors(optimizer))
            train_step = TrainStep.of(model, optimizer, self.target, self.job.settings.clip_grad_norm)
        with tracer.recording(model) as evaluation, torch.no_grad():
            self.job.worst_evaluation(model, Execution(self.target, worst_case=True))
        return _Rig((state, offload_gradients), tracer, train_step, setup, evaluation)

    @cached_property
    def _cache(self) -> TraceCache:
        from memdet.memory.trace.workspaces import processors_of

        setting = self.target, processors_of(self.target), self._shard.count, self._metered
        return TraceCache(self.job, self.model, setting)


def _work_of(step: _TracedStep, rig: _Rig) -> StepWork:
    calls = step.recording.calls
    return StepWork(calls[: step.calls_before_update], calls[step.calls_before_update :], rig.evaluation.calls)


def _in_moving_order(module: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors as `Module.to` moves them, children first. The order decides which share a segment."""
    for child in module.children():
        yield from _in_moving_order(child)
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)
