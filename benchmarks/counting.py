"""Counting what a piece of work asks of the host: the operators it launches, and the times it waits for the device."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import boxes as box_ops

from memdet.execution import DeviceProfile
from memdet.memory.trace.ledger import tensors_in
from memdet.memory.trace.skipping import UNDECLARED_VIEWS
from memdet.memory.trace.tracing import Tracer

WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
ONE_NMS_CALL_BOXES = 25_000  # on a card, in torchvision's batched_nms. On a CPU it goes class by class far sooner.


class Counts(TorchDispatchMode):
    """Operators, views and allocations aside, and reads of a device value by their cause. A blocking upload is one.

    A CPU has no second device, so this follows which tensors would be on one: parameters, what is sent to a
    `torch.device` or made on one, and whatever comes of those.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators = 0
        self.reads: Counter[str] = Counter()
        self._placed: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()

    def __str__(self) -> str:
        causes = ", ".join(f"{count} {cause}" for cause, count in self.reads.most_common())
        return f"{self.operators:,} operators, {self.reads.total()} reads" + (f" ({causes})" if causes else "")

    def on_device(self, tensor: Tensor) -> bool:
        return tensor.is_cuda or isinstance(tensor, nn.Parameter) or id(tensor.untyped_storage()) in self._placed

    def place(self, tensor: Tensor, on_device: bool = True) -> Tensor:
        storage = tensor.untyped_storage()
        if on_device:
            self._placed[id(storage)] = storage
        else:
            self._placed.pop(id(storage), None)
        return tensor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        is_view = operator.is_view or name in UNDECLARED_VIEWS
        if not (is_view or "empty" in name or operator.namespace in ("profiler", "prim")):
            self.operators += 1
        if any(map(self.on_device, tensors_in(args))):
            for tensor in tensors_in(args[0] if result is None else result):  # `_foreach_add_` returns nothing
                self.place(tensor)
            if _waits(operator, name, args, kwargs or {}):
                self.reads["item" if name == "_local_scalar_dense" else name] += 1
        return result


class _Transfers(TorchFunctionMode):
    """Sees the copies between host and device, of which none is an operator on a CPU."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, counts = kwargs or {}, self.counts
        result = function(*args, **kwargs)
        if function in (Tensor.tolist, Tensor.numpy) and counts.on_device(args[0]):
            counts.reads["download"] += 1
        elif function in (Tensor.to, Tensor.cpu):
            there = function is Tensor.to and self._destination(args[0], *args[1:], *kwargs.values())
            if there != counts.on_device(args[0]):
                if not (there and kwargs.get("non_blocking")):
                    counts.reads["upload" if there else "download"] += 1
                return counts.place(result.clone() if result is args[0] else result, there)
        elif isinstance(result, Tensor) and isinstance(kwargs.get("device"), torch.device):
            if function in (torch.tensor, torch.as_tensor) and not counts.on_device(result):
                counts.reads["upload"] += 1
            return counts.place(result)
        return result

    def _destination(self, tensor: Tensor, *arguments: Any) -> bool:
        """Whether `tensor.to(*arguments)` is on the device."""
        for argument in arguments:
            if isinstance(argument, Tensor):
                return self.counts.on_device(argument)
            if isinstance(argument, torch.device | str):
                return argument != "cpu"
        return self.counts.on_device(tensor)


def counts_of(run: Callable[[], object]) -> Counts:
    with Counts() as counts, _Transfers(counts):
        run()
    return counts


@contextmanager
def simulated(target: DeviceProfile) -> Iterator[None]:
    """Take the target's kernels and autocast rules on the CPU, and skip the arithmetic, as a plan does."""
    by_class = box_ops._batched_nms_vanilla

    def as_on_a_card(boxes: Tensor, *rest: Any) -> Any:
        return (by_class if len(boxes) > ONE_NMS_CALL_BOXES else box_ops._batched_nms_coordinate_trick)(boxes, *rest)

    with patch.object(box_ops, "_batched_nms_vanilla", as_on_a_card), Tracer(target).recording(nn.Module()):
        yield


def _waits(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("index", "index_put", "index_put_"):  # by a mask, unless it only fills in a number
        by_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        return by_mask and (name == "index" or args[2].numel() > 1)
    return name == "nms" or (not WAITING_TAGS.isdisjoint(operator.tags) and kwargs.get("output_size") is None)
