"""Recording every allocation that a piece of PyTorch code would make on a target."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.memory.footprint import ACTIVATIONS, WORKSPACE, Allocation, Recording
from memdet.memory.trace.blanks import READABLE_ELEMENTS, direct_reads_guarded, replaced
from memdet.memory.trace.kernels import as_on_cuda, cuda_substitutes
from memdet.memory.trace.ledger import Ledger, new_storages, tensors_under
from memdet.memory.trace.skipping import Skipping
from memdet.memory.trace.workspaces import MATRIX_PRODUCTS, cublas_bytes, cudnn_bytes, operand_copies, scratch_bytes

aten = torch.ops.aten
# How backward adds to a gradient. Under a dispatch mode it takes these, and otherwise their forms in place.
GRADIENT_SUMS = (aten.add.Tensor, aten.scatter_add.default, aten.index_add.default)


class Tracer(Skipping):
    """Runs code on a weightless model, on the CPU, and records what the target would allocate.

    Autograd sums a tensor's gradients in place, except under a dispatch mode such as this one. The recording undoes
    that, unless the real run will be `metered` on the CPU, which takes a dispatch mode too.
    """

    def __init__(self, target: DeviceProfile, small: int = READABLE_ELEMENTS, metered: bool = False) -> None:
        super().__init__(small)
        self.target = target
        self._sums_in_place = not (metered and target.device == "cpu")
        self._part = ""
        self._ledger = _RecordingLedger()
        self._modules: list[str] = []
        # For the thread of the forward pass, and for that of backward. Once made, they stay.
        self._cublas = [[Allocation(size, WORKSPACE) for size in cublas_bytes(target)] for _ in range(2)]
        if target.device == "cuda":
            self.substitutes = cuda_substitutes(target, lambda tensor: tensor.untyped_storage() in self._ledger)

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[Recording]:
        """Record what happens in the block. Activations are labelled by the child of `model` that made them."""
        recording = self._ledger.recording = Recording()
        self.flops = 0
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(0)
            stack.enter_context(_collecting_at_the_end())
            stack.enter_context(_without_mkldnn())
            for name, module in _with_part_names(model):
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter_module, name)))
                stack.enter_context(module.register_forward_hook(self._leave_module, always_call=True))
            if self.target.device == "cuda":
                stack.enter_context(as_on_cuda(self.substitutes))
            stack.enter_context(direct_reads_guarded())
            stack.enter_context(self)
            yield recording
        recording.flops = self.flops
        self._ledger.recording = Recording()

    def hold(self, label: str, tensors: Any) -> None:
        """Count these nested tensors as on the device, from now if they were not yet, and list them under `label`."""
        for tensor in tensors_under(tensors):
            storage = tensor.untyped_storage()
            self._ledger.add(storage)
            if storage in self._ledger:
                self._ledger.allocations[id(storage)].label = label

    @contextmanager
    def marking_parts(self) -> Iterator[None]:
        """Note which recomputable part makes each allocation, by watching `Execution.run`."""
        run = Execution.run

        def marked(execution: Execution, part: str, *arguments: Any) -> Any:
            outer, self._part = self._part, part
            try:
                return run(execution, part, *arguments)
            finally:
                self._part = outer

        with replaced(Execution, "run", marked):
            yield

    def is_state(self, tensor: Tensor) -> bool:
        allocation = self._ledger.allocations.get(id(tensor.untyped_storage()))
        return allocation is not None and not allocation.label.startswith(ACTIVATIONS)

    def observe(self, operator: Any, args: tuple[Any, ...], inputs: list[Tensor], result: Any) -> None:
        self._ledger.recording.operators += 1
        in_backward = torch._C._current_graph_task_id() != -1
        self._ledger.label = ACTIVATIONS + ("backward" if in_backward else (self._modules or ["other"])[0])
        self._ledger.part = "" if in_backward else self._part
        name, on_card = operator.overloadpacket.__name__, self.target.device == "cuda"
        copies = [Allocation(size, WORKSPACE) for size in operand_copies(name, args)] if on_card else []
        events = self._ledger.recording.events
        events.extend((copy, True) for copy in copies)
        for storage in new_storages(result, inputs):
            self._ledger.add(storage)
        self._ledger.sum = None
        is_sum = in_backward and operator in GRADIENT_SUMS and not torch.is_grad_enabled()
        if is_sum and self._sums_in_place and _could_hold(args[0], result):
            self._ledger.sum = id(args[0].untyped_storage()), id(result.untyped_storage())
        if on_card:
            self._add_workspaces(name, args, result, in_backward)
        events.extend((copy, False) for copy in copies)

    def _add_workspaces(self, name: str, args: tuple[Any, ...], result: Any, in_backward: bool) -> None:
        events = self._ledger.recording.events
        if name in MATRIX_PRODUCTS:
            events.extend((allocation, True) for allocation in self._cublas[in_backward])
        scratch = [Allocation(size, WORKSPACE) for size in scratch_bytes(name, args, result, self.target)]
        if size := cudnn_bytes(name, args, result):
            scratch.append(Allocation(size, WORKSPACE, optional=True))
        events.extend((allocation, made) for made in (True, False) for allocation in scratch)

    def _enter_module(self, name: str, *_: object) -> None:
        self._modules.append(name)

    def _leave_module(self, *_: object) -> None:
        self._modules.pop()


class _RecordingLedger(Ledger):
    def __init__(self) -> None:
        super().__init__()
        self.recording = Recording()
        self.allocations: dict[int, Allocation] = {}
        self.label = self.part = ""
        self.sum: tuple[int, int] | None = None  # the first term and the result, if the last operator summed gradients

    def born(self, key: int, size: int) -> None:
        self.allocations[key] = Allocation(size, self.label, self.part)
        self.recording.events.append((self.allocations[key], True))

    def died(self, key: int) -> None:
        allocation, events = self.allocations.pop(key), self.recording.events
        if self.sum and self.sum[0] == key and events[-1:] == [(self.allocations.get(self.sum[1]), True)]:
            events.pop()  # nothing else held the first term, so the sum would have been written over it
            self.allocations[self.sum[1]] = allocation
        else:
            events.append((allocation, False))


def _could_hold(first_term: Tensor, total: Tensor) -> bool:
    """Autograd never sums into a view, whose base shares its storage."""
    return not first_term._is_view() and first_term.untyped_storage().nbytes() == total.untyped_storage().nbytes()


def _with_part_names(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Pair each module with the name of the child that holds it. A wrapper around a single child is looked through."""
    children = dict(model.named_children())
    if len(children) == 1 and any(next(model.children()).children()):
        yield from _with_part_names(next(model.children()))
        return
    for name, child in children.items():
        yield from ((name, module) for module in child.modules() if not isinstance(module, torch.jit.ScriptModule))


@contextmanager
def _collecting_at_the_end() -> Iterator[None]:
    """Keep tensors in reference cycles alive to the end: the same every time, and the worst that can happen."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


@contextmanager
def _without_mkldnn() -> Iterator[None]:
    """Its LSTM saves the gates in a workspace to which the meta device gives no size. PyTorch's own shows them."""
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled
