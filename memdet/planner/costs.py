"""What a job's steps cost: the training step itself, traced on a model that has no weights, and kept on disk."""

import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torchvision
from torch import Tensor, nn

from memdet.config.lazy import to_plain
from memdet.distributed.sharding import WHOLE, Shard
from memdet.engine.ema import AVERAGE_LABEL, average_bytes
from memdet.engine.job import Job
from memdet.engine.optimizer import build_optimizer, host_gradients, host_tensors
from memdet.engine.step import TrainStep
from memdet.execution import DeviceProfile, Execution, MemorySettings, OptimizerState
from memdet.files import cache_folder, write_text
from memdet.memory.footprint import HOST, Footprint, Recording, replay, with_block, with_side_stream
from memdet.memory.trace import check_torch
from memdet.models.protocol import DetectionModel
from memdet.planner.graph_costs import add_graphs

if TYPE_CHECKING:
    from memdet.memory.trace.tracing import Tracer

# In their worst case memdet's own models take no size from a value, so little has to be computed for them.
OWN_MODEL_ELEMENTS = 2**16


def mixed_passes(job: Job, size: int, world_size: int = 1) -> list[list[Any]]:
    """Return the worst pass at this micro-batch, with which a run on a card starts, and others that it mixes in."""
    last = -(-job.settings.total_batch_size // world_size) % size or max(size - 1, 1)
    passes = [
        job.worst_samples(size),
        job.worst_samples(last),
        job.worst_samples(size, shares=(3 / 4, 1)),  # another aspect ratio
        job.worst_samples(-(-size // 2), shares=(5 / 8, 1 / 2)),  # a few small images
    ]
    return list({(len(samples), job.describe(samples)): samples for samples in passes}.values())


@dataclass(frozen=True)
class _Rig:
    """A model and its optimizer in place, ready for any number of traced steps."""

    tracer: "Tracer"
    train_step: TrainStep
    setup: Recording
    evaluation: Recording
    steps: dict[object, Recording] = field(default_factory=dict)


class Costs:
    def __init__(self, job: Job, target: DeviceProfile, world_size: int = 1) -> None:
        check_torch()
        from memdet.memory.trace.skipping import build_weightless

        self.job, self.target, self.world_size = job, target, world_size
        self.model = build_weightless(job.build_model)
        self._shard = Shard(None, world_size) if job.settings.shard_optimizer else WHOLE
        self._metered = target.device == "cpu" and job.settings.memory_limit_bytes is not None
        self._rigs: dict[tuple[OptimizerState, bool], _Rig] = {}
        self._footprints: dict[object, Footprint] = {}

    def footprint(self, memory: MemorySettings, mixed: bool = True) -> Footprint:
        """Without `mixed` only the worst pass is replayed, which is quicker, and a lower bound."""
        key = memory, mixed and self.target.device == "cuda"  # only a caching allocator remembers other shapes
        if key not in self._footprints:
            self._footprints[key] = self._stored_trace(*key)
        footprint = self._footprints[key]
        return self.with_average(footprint) if self.job.settings.ema_device == "cuda" else footprint

    def with_average(self, footprint: Footprint) -> Footprint:
        return with_block(footprint, self.target, AVERAGE_LABEL, average_bytes(self.model))

    def trace(self, memory: MemorySettings, mixed: bool = False) -> Footprint:
        """One pass stands for a step: with the gradients held, passes of one shape cost the same."""
        state = memory.optimizer_state, memory.offload_gradients
        if state not in self._rigs:
            self._rigs = {state: self._rig(*state)}
        rig, size = self._rigs[state], memory.micro_batch_size
        passes = mixed_passes(self.job, size, self.world_size) if mixed else [self.job.worst_samples(size)]
        worst, *others = (self._record(rig, samples, memory) for samples in passes)
        footprint = replay(self.target, rig.setup, worst, rig.evaluation, others)
        if memory.cuda_graphs:
            footprint = add_graphs(footprint, rig.tracer, self.model, passes)
        updates_on_the_side = self.target.device == "cuda" and memory.optimizer_state == "host"
        return with_side_stream(footprint) if updates_on_the_side else footprint

    def _record(self, rig: _Rig, samples: list[Any], memory: MemorySettings) -> Recording:
        memory = replace(memory, micro_batch_size=len(samples), cuda_graphs=False)
        key = memory, self.job.describe(samples)
        if key not in rig.steps:
            with rig.tracer.recording(self.model) as step, rig.tracer.marking_parts():
                rig.train_step.accumulate(samples, self.model.normalisers(samples), memory, worst_case=True)
                rig.train_step.update()
            rig.steps[key] = step
        return rig.steps[key]

    def _rig(self, state: OptimizerState, offload_gradients: bool) -> _Rig:
        from memdet.memory.trace.tracing import READABLE_ELEMENTS, Tracer

        model = self.model
        for rig in self._rigs.values():  # the model can serve one optimizer at a time
            if on_host := host_gradients(rig.train_step.optimizer):
                on_host.close()
        model.zero_grad(set_to_none=True)
        small = OWN_MODEL_ELEMENTS if isinstance(model, DetectionModel) else READABLE_ELEMENTS
        tracer = Tracer(self.target, small, self._metered)
        with tracer.recording(model) as setup:
            tracer.hold("weights", list(_in_moving_order(model)))
            optimizer = build_optimizer(self.job.config.optimizer, model, state, self._shard, offload_gradients)
            tracer.hold("gradients", [parameter.grad for parameter in model.parameters()])
            if not optimizer.state:
                optimizer.step()  # the user's own optimizer makes its state on its first step
            tracer.hold("optimizer", list(optimizer.state.values()))
            tracer.hold(HOST, host_tensors(optimizer))
        with tracer.recording(model) as evaluation, torch.no_grad():
            self.job.worst_evaluation(model, Execution(self.target, worst_case=True))
        train_step = TrainStep.of(model, optimizer, self.target, self.job.settings.clip_grad_norm)
        return _Rig(tracer, train_step, setup, evaluation)

    def _stored_trace(self, memory: MemorySettings, mixed: bool) -> Footprint:
        """A damaged or read-only cache only costs time."""
        others = mixed and (self.job.settings.total_batch_size, self.world_size)
        name = hashlib.sha256(repr((self._fingerprint, memory, others)).encode()).hexdigest()[:32]
        path = cache_folder() / "plans" / f"{name}.json"
        with suppress(OSError, ValueError, TypeError):
            return Footprint(**json.loads(path.read_text(encoding="utf-8")))
        footprint = self.trace(memory, mixed)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(asdict(footprint)))
        return footprint

    @cached_property
    def _fingerprint(self) -> str:
        """Describe all that a trace depends on: the code that it runs, the model, the job and the target."""
        from memdet.memory.trace.workspaces import processors_of

        job, config, model = self.job, self.job.config, self.model
        modules = {sys.modules.get(type(module).__module__) for module in model.modules()}
        files = {Path(getattr(module, "__file__", None) or "") for module in modules}
        files |= set(Path(__file__).parents[1].rglob("*.py"))
        (worst,) = job.worst_samples(1)
        ignored = getattr(worst, "ignored", None)  # regions, which only tiles have
        facts = (
            (torch.__version__, torchvision.__version__, self.target, self._shard.count, self._metered),
            processors_of(self.target),
            [(name, each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters()],
            (to_plain(config.model), to_plain(config.optimizer), job.settings.clip_grad_norm),
            job.describe([worst]),
            None if ignored is None else len(ignored),
            # Another library's mappers also decide the masks' form and the test size.
            None if isinstance(model, DetectionModel) else to_plain(config.dataloader),
        )
        digest = hashlib.sha256(repr(facts).encode())
        for path in sorted(filter(Path.is_file, files)):
            digest.update(path.read_bytes())
        return digest.hexdigest()


def _in_moving_order(module: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors as `Module.to` moves them, children first. The order decides which share a segment."""
    for child in module.children():
        yield from _in_moving_order(child)
    yield from module.parameters(recurse=False)
    yield from module.buffers(recurse=False)
