"""Capturing the static part of a pass, for one shape, as two CUDA graphs: its forward and its backward.

A graph repeats its kernels on the addresses that they had when it was captured. So its inputs, its outputs and their
gradients go through buffers that stay where they are, and it adds to the parameters' gradients in place.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from memdet.engine.working_weights import Slot, working_weights
from memdet.execution import DTYPES, Execution, StaticFunction


@dataclass(frozen=True)
class Layout:
    """What a buffer needs to stand in for a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    order: list[int]  # the dimensions as they lie in memory, outermost first

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        return cls(tensor.shape, tensor.dtype, order)

    def over(self, block: Tensor) -> Tensor:
        """Return a tensor of this layout at the start of a flat block."""
        as_stored = block[: self.shape.numel()].view([self.shape[dim] for dim in self.order])
        return as_stored.permute([self.order.index(dim) for dim in range(len(self.order))])


@dataclass(frozen=True)
class StaticCall:
    """How a plain pass called its static part."""

    function: StaticFunction
    execution: Execution
    inputs: list[Layout]
    outputs: list[Layout]


class Watcher:
    """An `Execution.replay` that runs the static part as it is written, and notes the call."""

    def __init__(self) -> None:
        self.calls: list[StaticCall] = []

    def __call__(self, function: StaticFunction, execution: Execution, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = function(execution, *inputs)
        self.calls.append(StaticCall(function, replace(execution, replay=None), _layouts(inputs), _layouts(outputs)))
        return outputs


class Buffers:
    """Memory that the graphs of all shapes share, as only one runs at a time. The largest shape should come first."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.blocks: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def like(self, role: str, layouts: Sequence[Layout]) -> list[Tensor]:
        """Return a buffer for each layout. Those with the same `role` and place in the list share their memory."""
        tensors = []
        for index, layout in enumerate(layouts):
            key = (role, index, layout.dtype)
            size = layout.shape.numel()
            if key not in self.blocks or len(self.blocks[key]) < size:  # earlier graphs keep the old one
                self.blocks[key] = torch.empty(size, dtype=layout.dtype, device=self.device)
            tensors.append(layout.over(self.blocks[key]))
        return tensors


class StaticPart:
    """The work that the two graphs hold. The planner traces it, to learn their memory."""

    def __init__(self, call: StaticCall, slots: Sequence[Slot], buffers: Buffers) -> None:
        self.call = call
        self.slots = slots
        self.device = buffers.device
        self.inputs = buffers.like("input", call.inputs)
        self.outputs = buffers.like("output", call.outputs)
        self.output_gradients = buffers.like("gradient", call.outputs)

    def run(
        self, around_forward: Callable[[], Any] = ExitStack, around_backward: Callable[[], Any] = ExitStack
    ) -> None:
        """Run the two halves, each within the context that its argument makes."""
        execution = self.call.execution
        with ExitStack() as weights:
            with around_forward():
                weights.enter_context(working_weights(self.slots, DTYPES[execution.target.precision]))
                with execution.autocast(self.device):
                    results = self.call.function(execution, *self.inputs)
                _copy(self.outputs, results)
            with around_backward():
                trained = [index for index, result in enumerate(results) if result.requires_grad]
                torch.autograd.backward([results[i] for i in trained], [self.output_gradients[i] for i in trained])
                weights.close()  # which adds the gradients to the step's


class Graph:
    """An `Execution.replay` that replays the captured part."""

    def __init__(self, part: StaticPart, pool: Any) -> None:
        """Capture the part on the current stream. Nothing is computed, and its memory goes back to the `pool`."""
        self.part = part
        self.forward = torch.cuda.CUDAGraph()
        self.backward = torch.cuda.CUDAGraph()
        self.is_checked = False
        self._anchor = torch.empty(0, device=part.device, requires_grad=True)  # makes autograd call `backward`
        part.run(lambda: _capturing(self.forward, pool), lambda: _capturing(self.backward, pool))

    def __call__(self, function: StaticFunction, execution: Execution, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if [each.shape for each in inputs] != [each.shape for each in self.part.inputs]:
            raise RuntimeError("its inputs' shapes differ between passes that have one batch key")
        _copy(self.part.inputs, inputs)
        return _Replay.apply(self, self._anchor)


class _Replay(torch.autograd.Function):
    """Joins the two graphs to autograd, as one operator of the pass around them."""

    @staticmethod
    def forward(context: Any, graph: Graph, anchor: Tensor) -> tuple[Tensor, ...]:
        context.graph = graph
        graph.forward.replay()
        return tuple(output.detach() for output in graph.part.outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        _copy(context.graph.part.output_gradients, gradients)
        context.graph.backward.replay()
        return None, None


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither waits for the card nor empties the allocator's cache."""
    # A wait for the card would spoil the capture, and leave PyTorch's generator unusable. So it is refused before.
    debug_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype|The CUDA Graph is empty")
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's watchdog may go on polling
        try:
            torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
            graph.capture_end()


def _layouts(tensors: Sequence[Tensor]) -> list[Layout]:
    return [Layout.of(tensor) for tensor in tensors]


@torch.no_grad()
def _copy(buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    for buffer, tensor in zip(buffers, tensors, strict=True):
        buffer.copy_(tensor)
