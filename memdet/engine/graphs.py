"""A run's CUDA graphs: which shapes have one, and whether each gives what the plain pass gives.

A shape's first pass runs as it is written, and is then captured. When the shape next comes up, with other images and
other weights, its pass is run both ways. Only if the two agree does the graph serve from then on.
"""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from memdet.engine.capture import Buffers, Graph, StaticPart, Watcher
from memdet.engine.working_weights import Slot, slots_of
from memdet.execution import Execution, MemorySettings, Precision
from memdet.memory.limit import is_out_of_memory
from memdet.models.protocol import Trainable
from memdet.units import MIB

# The driver keeps each graph outside PyTorch's allocator, where no plan sees it. Further shapes get none.
MOST_SHAPES = 32
LEAST_FREE_BYTES = 256 * MIB
# Two plain passes differ too, since a card's backward kernels add in no fixed order. This is a few roundings' worth.
# In fp32, cuDNN rounds a convolution's inputs to TF32, which has no more digits than fp16.
TOLERANCES: dict[Precision, float] = {"fp32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
NEGLIGIBLE_SHARE = 1e-2  # of the whole gradient's norm: a key bias's gradient, for one, is nothing but rounding

RunPass = Callable[[Sequence[Any], Execution, Sequence[Slot]], dict[str, Tensor]]


class GraphError(RuntimeError):
    """A graph could not be captured or replayed, or gave another result than the plain pass."""


def why_no_graphs(model: Trainable, memory: MemorySettings, compiled: bool) -> str | None:
    """Say what rules graphs out, if anything does."""
    static = model.static_module()
    if static is None or not any(parameter.requires_grad for parameter in static.parameters()):
        return "this model has no trained part whose work follows from its input's shape alone"
    if compiled:
        return "train.compile is on"
    if memory.recomputed:
        return "parts are recomputed to save memory"
    if memory.offload_gradients:
        return "the gradients are kept on the host"
    return None


class Graphs:
    """Runs passes, by a graph where their shape has one. `slots` are the weights that a plain pass casts together."""

    def __init__(self, model: Trainable, slots: Sequence[Slot]) -> None:
        static = model.static_module()
        assert static is not None
        self.model = model
        self._static_slots = slots_of(static, model.half_modules())
        self._slots = slots
        static_modules = set(static.modules())
        self._other_slots = [slot for slot in slots if slot.module not in static_modules]
        self._parameters = list(static.parameters())
        self._stream = torch.cuda.Stream(model.device)
        self._captured_addresses: list[tuple[int, int]] = []
        self._graphs: dict[Hashable, Graph] = {}
        self.forget()

    def check(self, passes: Sequence[Sequence[Any]], execution: Execution, run_pass: RunPass) -> None:
        """Try the unchecked graphs that these passes would use. It overwrites the gradients, so a step starts here."""
        addresses = self._addresses()
        if addresses != self._captured_addresses:  # a callback may have frozen a layer, or replaced its weights
            self.forget()
            self._captured_addresses = addresses
        for samples in passes:
            graph = self._graphs.get(self._key(samples))
            if graph and not graph.is_checked:
                graph.is_checked = self._agrees(graph, samples, execution, run_pass)

    def run(self, samples: Sequence[Any], execution: Execution, run_pass: RunPass) -> dict[str, Tensor]:
        """Run a pass by its graph, or else as it is written."""
        key = self._key(samples)
        graph = self._graphs.get(key)
        if graph and graph.is_checked:
            return self._replay(graph, samples, execution, run_pass)
        watcher = Watcher()
        losses = run_pass(samples, replace(execution, replay=watcher), self._slots)
        if graph is None and self._has_room():
            self._graphs[key] = self._capture(watcher)
        return losses

    def forget(self) -> None:
        """Drop all graphs, which gives their memory back to the allocator."""
        if self._graphs:
            # Before it unmaps an expandable segment, the allocator waits only for the stream of the capture.
            torch.cuda.synchronize(self.model.device)
        self._graphs = {}
        self._buffers = Buffers(self.model.device)
        self._pool = torch.cuda.graph_pool_handle()

    def _key(self, samples: Sequence[Any]) -> Hashable:
        return self.model.batch_key(samples[0]), len(samples)

    def _addresses(self) -> list[tuple[int, int]]:
        """Return where each weight and its gradient lie in memory. A graph is valid only while they stay there."""
        addresses = []
        for parameter in self._parameters:
            gradient_address = 0
            if parameter.requires_grad and parameter.grad is not None:
                gradient_address = parameter.grad.data_ptr()
            addresses.append((parameter.data_ptr(), gradient_address))
        return addresses

    def _has_room(self) -> bool:
        if len(self._graphs) >= MOST_SHAPES:
            return False
        free_bytes, _ = torch.cuda.mem_get_info(self.model.device)
        return free_bytes >= LEAST_FREE_BYTES

    def _capture(self, watcher: Watcher, may_retry: bool = True) -> Graph:
        if len(watcher.calls) != 1:
            raise GraphError(f"a pass ran the model's static part {len(watcher.calls)} times, and not once")
        if not self._graphs:
            gc.collect()  # an earlier run's graphs must not be destroyed during a capture
        try:
            # The allocator keeps separate segments for each stream. Made on this stream, the buffers cannot take a
            # segment that a plain pass needs again.
            with torch.cuda.stream(self._stream):
                return Graph(StaticPart(watcher.calls[0], self._static_slots, self._buffers), self._pool)
        except Exception as error:  # the driver, or any library that the model calls, may refuse a capture
            if not (may_retry and is_out_of_memory(error)):
                raise GraphError(f"a capture failed ({_cause(error)})") from error
        # During a capture the allocator cannot give back its cache, which other work may have filled.
        gc.collect()
        if not self._graphs:
            self.forget()  # a pool cannot be used again once its last graph is gone
        torch.cuda.empty_cache()
        return self._capture(watcher, may_retry=False)

    def _replay(
        self, graph: Graph, samples: Sequence[Any], execution: Execution, run_pass: RunPass
    ) -> dict[str, Tensor]:
        try:
            return run_pass(samples, replace(execution, replay=graph), self._other_slots)
        except Exception as error:  # one that is not the graph's own comes again without it
            raise GraphError(f"a replay failed ({_cause(error)})") from error

    def _agrees(self, graph: Graph, samples: Sequence[Any], execution: Execution, run_pass: RunPass) -> bool:
        """Raise if the graph differs from the plain pass. Return False if that overflowed, and so proves nothing."""
        trained = {name: each.grad for name, each in self.model.named_parameters() if each.grad is not None}
        gradients = list(trained.values())

        torch._foreach_zero_(gradients)
        plain = run_pass(samples, replace(execution, replay=Watcher()), self._slots)
        gradient_norms = torch.stack(torch._foreach_norm(gradients))  # (parameters,)

        torch._foreach_neg_(gradients)  # the replay adds to this, so the difference needs no second copy
        replayed = self._replay(graph, samples, execution, run_pass)
        gradient_differences = torch.stack(torch._foreach_norm(gradients))  # (parameters,)

        plain_losses = torch.stack(list(plain.values()))  # (losses,)
        loss_differences = (torch.stack(list(replayed.values())) - plain_losses).abs()
        sizes = torch.cat([_with_floor(plain_losses.abs()), _with_floor(gradient_norms)])
        differences = torch.cat([loss_differences, gradient_differences])
        sizes, differences = torch.stack([sizes, differences]).cpu()  # in one transfer
        if not sizes.isfinite().all():
            return False

        names = list(plain) + [f"the gradient of {name}" for name in trained]
        tolerance = TOLERANCES[execution.target.precision]
        for name, size, difference in zip(names, sizes.tolist(), differences.tolist(), strict=True):
            if not difference <= tolerance * size:  # written so, NaN fails too
                raise GraphError(f"in a replay, {name} differed from the plain step's")
        return True


def _with_floor(sizes: Tensor) -> Tensor:
    return sizes.maximum(NEGLIGIBLE_SHARE * torch.linalg.vector_norm(sizes))


def _cause(error: Exception) -> str:
    if is_out_of_memory(error):
        return "memory ran out"
    first_line, _, _ = str(error).strip().partition("\n")
    return first_line
