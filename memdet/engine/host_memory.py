"""Room in the host's RAM for what is offloaded. It is pinned, so that the card can copy it while it computes."""

import logging
import weakref
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch
from torch import Tensor

from memdet.execution import THIS_SYSTEM, System
from memdet.units import MIB, format_size

SLAB_BYTES = 256 * MIB  # a power of two, to which PyTorch rounds every pinned allocation up
# Of all RAM. Windows lets a card map half of it, for all programs together.
PINNED_SHARE = {"linux": 0.5, "windows": 0.25}

logger = logging.getLogger(__name__)
# The share holds for all that the process has pinned: the optimizer's state, and the averaged weights.
_pinned_slabs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def pinnable_bytes(system: System) -> int:
    return int(psutil.virtual_memory().total * PINNED_SHARE[system])


class HostMemory:
    """Hands out zeroed tensors from large slabs, which are pinned for as long as the system gives such memory."""

    def __init__(self, device: torch.device) -> None:
        self.slabs: list[Tensor] = []
        self._pins = device.type == "cuda"

    def zeros_like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return a host tensor for each of these. It has the same strides, so that a copy is one transfer."""
        made: dict[int, Tensor] = {}
        unused_ends: list[Tensor] = []  # of each slab
        remaining_bytes = sum(tensor.nbytes for tensor in tensors)

        # The largest go first, so that the small ones fill the ends of the slabs.
        for index, tensor in sorted(enumerate(tensors), key=lambda item: -item[1].nbytes):
            place = _first_with_room(unused_ends, tensor)
            if place is None:
                slab_bytes = max(min(remaining_bytes, SLAB_BYTES), tensor.nbytes)
                unused_ends.append(self._slab(slab_bytes, tensor.dtype))
                place = len(unused_ends) - 1
            made[index] = unused_ends[place].as_strided(tensor.shape, tensor.stride())
            unused_ends[place] = unused_ends[place][tensor.numel() :]
            remaining_bytes -= tensor.nbytes
        return [made[index] for index in range(len(tensors))]

    def _slab(self, size_bytes: int, dtype: torch.dtype) -> Tensor:
        slab = self._pinned_slab(size_bytes, dtype) if self._pins else None
        if slab is None:
            slab = torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device="cpu")
        self.slabs.append(slab)
        return slab

    def _pinned_slab(self, size_bytes: int, dtype: torch.dtype) -> Tensor | None:
        """Return None, and pin no more, once the system's share is used up or it refuses."""
        pinned_bytes = sum(slab.nbytes for slab in _pinned_slabs.values())
        if pinned_bytes + size_bytes <= pinnable_bytes(THIS_SYSTEM):
            with suppress(RuntimeError):
                slab = torch.zeros(size_bytes // dtype.itemsize, dtype=dtype, device="cpu", pin_memory=True)
                _pinned_slabs[id(slab)] = slab
                return slab
        self._pins = False
        logger.warning(
            "Only %s of RAM could be pinned. The rest of what is kept in RAM is copied to the card more slowly.",
            format_size(pinned_bytes),
        )
        return None


def _first_with_room(unused_ends: Sequence[Tensor], tensor: Tensor) -> int | None:
    for place, unused in enumerate(unused_ends):
        if unused.dtype == tensor.dtype and len(unused) >= tensor.numel():
            return place
    return None
