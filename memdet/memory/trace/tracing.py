"""Recording every allocation and every kernel that a piece of PyTorch code would make on a target."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.memory.footprint import ACTIVATIONS, HOST, WORKSPACE, Allocation, Recording
from memdet.memory.operations import Call, Operation
from memdet.memory.trace.blanks import READABLE_ELEMENTS, direct_reads_guarded, replaced
from memdet.memory.trace.calls import CallDescriber, download, upload
from memdet.memory.trace.kernels import as_on_cuda, cuda_substitutes
from memdet.memory.trace.ledger import Ledger, new_storages, tensors_in, tensors_under
from memdet.memory.trace.skipping import Skipping
from memdet.memory.trace.work import OperatorCall
from memdet.memory.trace.workspaces import MATRIX_PRODUCTS, cublas_bytes, cudnn_bytes, operand_copies, scratch_bytes

aten = torch.ops.aten
# How backward adds to a gradient. Under a dispatch mode it takes these, and otherwise their forms in place.
GRADIENT_SUMS = (aten.add.Tensor, aten.scatter_add.default, aten.index_add.default)


class Tracer(Skipping):
    """Runs code on a weightless model, on the CPU, and records what the target would allocate and launch.

    Autograd sums a tensor's gradients in place, except under a dispatch mode such as this one. The recording undoes
    that, unless the real run will be `metered` on the CPU, which takes a dispatch mode too.
    """

    def __init__(self, target: DeviceProfile, small: int = READABLE_ELEMENTS, metered: bool = False) -> None:
        super().__init__(small)
        self.target = target
        self._on_card = target.device == "cuda"
        self._sums_in_place = self._on_card or not metered
        self._ledger = _RecordingLedger()
        self._describer = CallDescriber(self._stays_in_ram)
        self._modules: list[str] = []  # the labels of those whose forward is running, outermost first
        self._part = ""
        self._notes_calls = True
        self._is_reading = False
        self._in_static_forward = False
        self._in_static_backward = False
        # cuBLAS keeps workspaces for the thread of the forward pass, and for that of backward. Once made, they stay.
        self._forward_cublas = [Allocation(size, WORKSPACE) for size in cublas_bytes(target)]
        self._backward_cublas = [Allocation(size, WORKSPACE) for size in cublas_bytes(target)]
        if self._on_card:
            self.substitutes = cuda_substitutes(target, self._move_to_card)

    @contextmanager
    def recording(self, model: nn.Module, with_calls: bool = True) -> Iterator[Recording]:
        """Record what happens in the block. Activations are labelled by the child of `model` that made them.

        Only time needs the calls, and a trace is a little quicker without them.
        """
        self._notes_calls = with_calls
        recording = Recording()
        self._ledger.recording = recording
        self.flops = 0
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(0)
            stack.enter_context(_collecting_at_the_end())
            stack.enter_context(_without_mkldnn())
            for label, module in _labelled_modules(model):
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter_module, label)))
                stack.enter_context(module.register_forward_hook(self._leave_module, always_call=True))
            if self._on_card:
                stack.enter_context(as_on_cuda(self.substitutes))
                stack.enter_context(replaced(Tensor, "cpu", lambda tensor, **_: self._move_to_ram(tensor)))
            stack.enter_context(direct_reads_guarded(self._reading))
            stack.enter_context(self)
            yield recording
        recording.flops = self.flops
        self._ledger.recording = Recording()

    def hold(self, label: str, tensors: Any) -> None:
        """Count these nested tensors as on the device, from now if they were not yet, and list them under `label`."""
        for tensor in tensors_under(tensors):
            storage = tensor.untyped_storage()
            self._ledger.add(storage)
            if storage in self._ledger:  # which an empty one never is
                self._ledger.allocations[id(storage)].label = label
            if label in ("weights", "inputs"):
                self._describer.place_on_card(tensor)

    @contextmanager
    def marking_parts(self) -> Iterator[None]:
        """Note which work belongs to a recomputable part, and which to the static part, by watching `Execution`."""
        run, static = Execution.run, Execution.static

        def marked_run(execution: Execution, part: str, *arguments: Any) -> Any:
            outer_part = self._part
            self._part = part
            try:
                return run(execution, part, *arguments)
            finally:
                self._part = outer_part

        def marked_static(execution: Execution, *arguments: Any) -> Sequence[Tensor]:
            self._in_static_forward = True
            try:
                outputs = static(execution, *arguments)
            finally:
                self._in_static_forward = False
            # The static part opens the pass, so once backward reaches its outputs, all that is left belongs to it.
            for output in outputs:
                if output.requires_grad:
                    output.register_hook(self._enter_static_backward)
            return outputs

        with replaced(Execution, "run", marked_run), replaced(Execution, "static", marked_static):
            yield

    def is_state(self, tensor: Tensor) -> bool:
        label = self._label_of(tensor)
        return label is not None and not label.startswith(ACTIVATIONS)

    def observe(self, operator: Any, args: Any, inputs: list[Tensor], written: list[Tensor], result: Any) -> None:
        name = operator.overloadpacket.__name__
        in_backward = torch._C._current_graph_task_id() != -1
        self._label_what_follows(in_backward)
        if not self._on_card:
            self._add_results(operator, args, inputs, result, in_backward)
            return
        copies = [Allocation(size, WORKSPACE) for size in operand_copies(name, args)]
        self._add_events(copies, made=True)
        self._add_results(operator, args, inputs, result, in_backward)
        self._add_workspaces(name, args, result, in_backward)
        self._add_events(copies, made=False)
        if self._notes_calls:
            call = OperatorCall(name, args, inputs, written or list(tensors_in(result)))
            self._add_call(self._describer.operation_of(operator, call))

    def _label_what_follows(self, in_backward: bool) -> None:
        if in_backward:
            self._ledger.label = ACTIVATIONS + "backward"
            self._ledger.part = ""
            return
        self._in_static_backward = False
        self._ledger.label = ACTIVATIONS + (self._modules[0] if self._modules else "other")
        self._ledger.part = self._part

    def _add_results(self, operator: Any, args: Any, inputs: list[Tensor], result: Any, in_backward: bool) -> None:
        for storage in new_storages(result, inputs):
            self._ledger.add(storage)
        self._ledger.last_sum = None
        sums_gradients = in_backward and operator in GRADIENT_SUMS and not torch.is_grad_enabled()
        if sums_gradients and self._sums_in_place and _could_hold(args[0], result):
            self._ledger.last_sum = _Sum(id(args[0].untyped_storage()), id(result.untyped_storage()))

    def _add_workspaces(self, name: str, args: Any, result: Any, in_backward: bool) -> None:
        if name in MATRIX_PRODUCTS:
            self._add_events(self._backward_cublas if in_backward else self._forward_cublas, made=True)
        scratch = [Allocation(size, WORKSPACE) for size in scratch_bytes(name, args, result, self.target)]
        cudnn_size = cudnn_bytes(name, args, result)
        if cudnn_size:
            scratch.append(Allocation(cudnn_size, WORKSPACE, optional=True))
        self._add_events(scratch, made=True)
        self._add_events(scratch, made=False)

    def _add_events(self, allocations: list[Allocation], made: bool) -> None:
        for allocation in allocations:
            self._ledger.recording.events.append((allocation, made))

    def _add_call(self, operation: Operation | None) -> None:
        if operation and self._notes_calls:
            is_static = self._in_static_forward or self._in_static_backward
            self._ledger.recording.calls.append(Call(operation, self._ledger.part, is_static))

    def _move_to_card(self, tensor: Tensor, non_blocking: bool) -> Tensor:
        """Do what `tensor.to(card)` does. On the CPU it would return the tensor itself, wherever that belongs."""
        if self._is_reading:  # `numpy()` sends its tensor to the CPU, which looks the same from here
            return tensor
        if tensor.untyped_storage() in self._ledger:
            self._describer.place_on_card(tensor)
            return tensor
        calls = self._ledger.recording.calls
        count_before = len(calls)
        copy = tensor.clone()
        del calls[count_before:]  # the clone stands for the upload
        self._add_call(upload(tensor, blocks=not non_blocking))
        self._describer.place_on_card(copy)
        return copy

    @contextmanager
    def _reading(self, tensor: Tensor) -> Iterator[None]:
        """Surround a `tolist()` or `numpy()`."""
        self._note_download(tensor)
        self._is_reading = True
        try:
            yield
        finally:
            self._is_reading = False

    def _note_download(self, tensor: Tensor) -> None:
        if self._on_card and self._describer.is_on_card(tensor):
            self._add_call(download(tensor))

    def _move_to_ram(self, tensor: Tensor) -> Tensor:
        """Do what `tensor.cpu()` does. Reading the result afterwards costs no second wait."""
        self._note_download(tensor)
        self._describer.place_in_ram(tensor)
        return tensor

    def _label_of(self, tensor: Tensor) -> str | None:
        allocation = self._ledger.allocations.get(id(tensor.untyped_storage()))
        return allocation.label if allocation else None

    def _stays_in_ram(self, tensor: Tensor) -> bool:
        return self._label_of(tensor) == HOST

    def _enter_static_backward(self, _: Tensor) -> None:
        self._in_static_backward = True

    def _enter_module(self, label: str, *_: object) -> None:
        self._modules.append(label)

    def _leave_module(self, *_: object) -> None:
        self._modules.pop()


@dataclass(frozen=True)
class _Sum:
    """A sum of two gradients, by the ledger's keys for its storages."""

    first_term: int
    total: int


class _RecordingLedger(Ledger):
    """Writes each storage's birth and death into a recording."""

    def __init__(self) -> None:
        super().__init__()
        self.recording = Recording()
        self.allocations: dict[int, Allocation] = {}
        self.label = ""  # this and the part go to new allocations
        self.part = ""
        self.last_sum: _Sum | None = None  # set if the last operator summed gradients

    def born(self, key: int, size: int) -> None:
        allocation = Allocation(size, self.label, self.part)
        self.allocations[key] = allocation
        self.recording.events.append((allocation, True))

    def died(self, key: int) -> None:
        allocation = self.allocations.pop(key)
        events = self.recording.events
        if self.last_sum and self.last_sum.first_term == key:
            total = self.allocations.get(self.last_sum.total)
            if events[-1:] == [(total, True)]:
                # Nothing else held the first term, so a real run would have written the sum over it.
                events.pop()
                self.allocations[self.last_sum.total] = allocation
                return
        events.append((allocation, False))


def _could_hold(first_term: Tensor, total: Tensor) -> bool:
    """Autograd never sums into a view, whose base shares its storage."""
    return not first_term._is_view() and first_term.untyped_storage().nbytes() == total.untyped_storage().nbytes()


def _labelled_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Pair each module with the name of the child that holds it. A wrapper around a single child is looked through."""
    children = dict(model.named_children())
    if len(children) == 1:
        (only_child,) = children.values()
        if any(only_child.children()):
            yield from _labelled_modules(only_child)
            return
    for name, child in children.items():
        for module in child.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                yield name, module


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
