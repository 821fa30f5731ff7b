"""What CUDA graphs change in a trace: the memory that they add, and the launches that they take over."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from memdet.engine.capture import Buffers, StaticPart, Watcher
from memdet.engine.step import TrainStep
from memdet.engine.working_weights import batched_slots, slots_of
from memdet.execution import Execution
from memdet.memory.allocator import CachingAllocator
from memdet.memory.footprint import Footprint, Recording, lasting_bytes, replay
from memdet.models.protocol import Trainable

if TYPE_CHECKING:
    from memdet.memory.trace.tracing import Tracer

GRAPHS_LABEL = "CUDA graphs"  # in a plan's breakdown


def add_graphs(plain: Footprint, tracer: "Tracer", model: Trainable, passes: Sequence[Sequence[Any]]) -> Footprint:
    """Add the memory of these passes' graphs. The first pass is the largest.

    They share one pool, which other work cannot use. And a plain pass still needs its own memory: one runs before each
    capture, and one to check it.
    """
    buffers = Buffers(model.device)
    largest, *others = (_trace_capture(tracer, model, samples, buffers) for samples in passes)
    pool = replay(tracer.target, Recording(), largest, others=others)
    for_buffers = CachingAllocator()  # they are made on the capture's stream, which has segments of its own
    for block in buffers.blocks.values():
        for_buffers.allocate(block.nbytes)
    # Between replays only the buffers and cuBLAS's workspaces count as allocated. The pool stays reserved.
    allocated_bytes = for_buffers.allocated_bytes + lasting_bytes(largest)
    reserved_bytes = for_buffers.reserved_bytes + pool.peak_reserved_bytes
    return replace(
        plain,
        peak_allocated_bytes=plain.peak_allocated_bytes + allocated_bytes,
        peak_reserved_bytes=plain.peak_reserved_bytes + reserved_bytes,
        breakdown=plain.breakdown | {GRAPHS_LABEL: reserved_bytes},
        evaluation_bytes=plain.evaluation_bytes + allocated_bytes,
    )


def _trace_capture(tracer: "Tracer", model: Trainable, samples: Sequence[Any], buffers: Buffers) -> Recording:
    """Watch a plain pass call its static part, and then record that part alone, as a capture runs it."""
    static = model.static_module()
    assert static is not None
    watcher = Watcher()
    execution = Execution(tracer.target, worst_case=True, replay=watcher)
    with tracer.recording(model, with_calls=False):
        with execution.autocast(model.device):
            model.losses(samples, model.normalisers(samples), execution)
        part = StaticPart(watcher.calls[0], slots_of(static, model.half_modules()), buffers)
    with tracer.recording(model, with_calls=False) as capture:
        part.run()
    return capture


def watching_static_part(train_step: TrainStep) -> TrainStep:
    """Return a step that under `cuda_graphs` runs the very kernels that its graphs would hold, and captures nothing."""
    watching = replace(train_step)
    vars(watching)["graphs"] = _Uncaptured(train_step.model)  # in place of the cached property's value
    return watching


class _Uncaptured:
    """Stands in for `Graphs`, and runs each pass as that does before a capture."""

    def __init__(self, model: Trainable) -> None:
        self._slots = batched_slots(model)

    def check(self, *_: object) -> None:
        """There is no graph to check."""

    def run(
        self, samples: Sequence[Any], execution: Execution, run_pass: Callable[..., dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        return run_pass(samples, replace(execution, replay=Watcher()), self._slots)
