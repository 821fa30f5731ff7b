"""Counting storages from their birth to their death."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from memdet.units import format_size


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the dense tensors among an operator's arguments or results."""
    if isinstance(value, Tensor):
        if value.layout is torch.strided:
            yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            if isinstance(item, (Tensor, tuple, list)):
                yield from tensors_in(item)


def tensors_under(nested: Any) -> Iterator[Tensor]:
    """Yield the dense tensors in containers of any kind, more slowly."""
    return tensors_in(pytree.tree_leaves(nested))


def new_storages(result: Any, arguments: Any) -> list[UntypedStorage]:
    """Return the storages that an operator made, leaving out views of its arguments and results written in place."""
    made = {}
    for tensor in tensors_in(result):
        storage = tensor.untyped_storage()
        made[id(storage)] = storage
    if not made:
        return []
    for tensor in tensors_in(arguments):
        made.pop(id(tensor.untyped_storage()), None)
    return list(made.values())


class Ledger:
    """The storages that are alive. PyTorch keeps one Python object for each, for as long as anything uses it."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self._entries: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}

    def __contains__(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._entries

    def add(self, storage: UntypedStorage) -> None:
        """Count a storage from now until it dies, unless it is empty or is counted already."""
        key = id(storage)
        size = storage.nbytes()
        if not size or key in self._entries:
            return
        reference = weakref.ref(storage, partial(self._remove, key))
        self._entries[key] = (reference, size)
        self.live_bytes += size
        self.born(key, size)

    def born(self, key: int, size: int) -> None:
        """Called for each new storage. Its key is free for another once it has died."""

    def died(self, key: int) -> None:
        """Called when a storage is freed."""

    def _remove(self, key: int, _: object) -> None:
        _, size = self._entries.pop(key)
        self.live_bytes -= size
        self.died(key)


class Counter(TorchDispatchMode):
    """Counts the live tensors of real work on the CPU, and runs out of memory at a limit as a card would."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__()
        self.limit_bytes = limit_bytes
        self.ledger = Ledger()
        self.peak_bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        made = new_storages(result, (args, *kwargs.values()))
        wanted_bytes = sum(storage.nbytes() for storage in made)
        if wanted_bytes and self.ledger.live_bytes + wanted_bytes > self.limit_bytes:
            del result, made  # the traceback would keep them
            raise torch.OutOfMemoryError(
                f"Out of memory under train.memory_limit. Tried to allocate {format_size(wanted_bytes)} with "
                f"{format_size(self.ledger.live_bytes)} of {format_size(self.limit_bytes)} in use."
            )
        for storage in made:
            self.ledger.add(storage)
        self.peak_bytes = max(self.peak_bytes, self.ledger.live_bytes)
        return result
