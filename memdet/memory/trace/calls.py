"""Noting each operator's work in a trace, with the copies over the bus and the moments at which the host waits.

All of a trace's tensors lie on the CPU. Those that would be on the card are the weights, the inputs, what is sent to
a device, and whatever is computed from any of those. Only reading one of them makes the host wait.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from memdet.memory.operations import Operation
from memdet.memory.trace.blanks import is_blank
from memdet.memory.trace.ledger import tensors_in
from memdet.memory.trace.work import OperatorCall, describe

WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CallDescriber:
    """Turns calls into operations, and follows which tensors would be on the card."""

    def __init__(self, stays_in_ram: Callable[[Tensor], bool]) -> None:
        self._stays_in_ram = stays_in_ram  # true of offloaded state
        # By storage, for those that have been placed. Blanks stand for the model's work, and so start on the card.
        self._is_on_card: WeakKeyDictionary[UntypedStorage, bool] = WeakKeyDictionary()

    def place_on_card(self, tensor: Tensor) -> None:
        self._is_on_card[tensor.untyped_storage()] = True

    def place_in_ram(self, tensor: Tensor) -> None:
        self._is_on_card[tensor.untyped_storage()] = False

    def is_on_card(self, tensor: Tensor) -> bool:
        placed_on_card = self._is_on_card.get(tensor.untyped_storage())
        if placed_on_card is None:
            return is_blank(tensor)
        return placed_on_card

    def operation_of(self, operator: Any, call: OperatorCall) -> Operation | None:
        """Return None for a call that costs next to nothing."""
        reads_the_card = any(map(self.is_on_card, call.inputs))
        if call.inputs:
            for tensor in call.outputs:
                self._is_on_card[tensor.untyped_storage()] = reads_the_card
        if call.name == "_local_scalar_dense" and not reads_the_card:  # such as an optimizer's count of steps
            return None
        if call.name == "copy_":
            destination, source = call.inputs[:2]
            if self._stays_in_ram(source):
                return Operation(call.name, "side upload", source.nbytes)
            if self._stays_in_ram(destination):
                return Operation(call.name, "side download", source.nbytes)
        operation = describe(call)
        if operation and reads_the_card and _needs_a_value(operator, call):
            return replace(operation, waits=True)
        return operation


def upload(tensor: Tensor, blocks: bool) -> Operation:
    """Describe a copy to the card. Unless it is `non_blocking`, PyTorch waits for it."""
    return Operation("upload", "transfer", tensor.nbytes, waits=blocks)


def download(tensor: Tensor) -> Operation:
    """Describe a `cpu()`, `tolist()` or `numpy()` of a tensor on the card."""
    return Operation("download", "transfer", tensor.nbytes, waits=True, values_read=tensor.numel())


def _needs_a_value(operator: Any, call: OperatorCall) -> bool:
    """Say whether the host has to read a value, such as the size of the result, before it can go on."""
    name = call.name
    args = call.args
    if name in ("index", "index_put", "index_put_"):
        by_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        fills_in_a_number = name != "index" and args[2].numel() == 1
        return by_mask and not fills_in_a_number
    return name == "nms" or _has_a_waiting_tag(operator)


@cache
def _has_a_waiting_tag(operator: Any) -> bool:
    return not WAITING_TAGS.isdisjoint(operator.tags)
