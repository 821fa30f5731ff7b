"""CPU tensors that have a shape and a size in bytes, but no memory of their own.

`torch.empty` would not do: it is free only where the system overcommits, and Windows does not. All small blanks
read from one shared pool of plausible numbers. Large ones cannot be read in place. Nothing may write to either.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

# Enough for the box deltas of all anchors in a few large images, whose values steer a detector's control flow.
READABLE_ELEMENTS = 2**22
Model = TypeVar("Model", bound=nn.Module)

_CPU = torch.device("cpu")
_UNREADABLE = "This step reads the values of a large tensor directly. Memory is traced without computing those."


def blank(shape: Sequence[int], dtype: torch.dtype, stride: Sequence[int] | None = None) -> Tensor:
    """Make a blank. Call it outside dispatch modes, or from within one's handler."""
    if stride is None:
        stride = torch.empty(shape, device="meta").stride()
    elements = _spanned_elements(shape, stride)
    storage = torch._C._construct_storage_from_data_pointer(_pool(dtype).data_ptr(), _CPU, elements * dtype.itemsize)
    tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, stride)
    fits_the_pool = elements <= READABLE_ELEMENTS
    if not fits_the_pool and hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):  # only CUDA builds have it
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _UNREADABLE)
    vars(storage).update(is_blank=True, is_readable=fits_the_pool)
    return tensor


def _spanned_elements(shape: Sequence[int], stride: Sequence[int]) -> int:
    """Return how many elements a storage needs for a tensor of this shape and stride."""
    if 0 in shape:
        return 0
    last_offset = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return last_offset + 1


def is_blank(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "is_blank")


def is_readable(tensor: Tensor) -> bool:
    """Ask the storage, since a view may count its bytes in wider elements, as `view_as_complex` does."""
    return getattr(tensor.untyped_storage(), "is_readable", True)


def filled(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Make a real tensor with the values that a blank would show."""
    elements = torch.Size(shape).numel()
    repeats = math.ceil(elements / READABLE_ELEMENTS)
    values = _pool(dtype)[:elements].repeat(repeats)
    return values[:elements].view(shape)


def readable(tensor: Tensor) -> Tensor:
    """Return the tensor, or a real one in place of a blank that is too large to read."""
    if is_readable(tensor):
        return tensor
    return filled(tensor.shape, tensor.dtype)


@contextmanager
def direct_reads_guarded(around_read: Callable[[Tensor], AbstractContextManager] = nullcontext) -> Iterator[None]:
    """`tolist` and `numpy` read memory without passing any dispatch mode. Give them values for a large blank too."""

    def guarded(read: Callable[..., Any]) -> Callable[..., Any]:
        def method(tensor: Tensor, **options: Any) -> Any:
            with around_read(tensor), _disable_current_modes():
                return read(readable(tensor), **options)

        return method

    with replaced(Tensor, "tolist", guarded(Tensor.tolist)), replaced(Tensor, "numpy", guarded(Tensor.numpy)):
        yield


@contextmanager
def replaced(owner: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give a class another method for the length of the block."""
    own = vars(owner).get(name)  # None if it is inherited
    setattr(owner, name, method)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own)
        else:
            delattr(owner, name)


def weightless_copy(model: Model) -> Model:
    """Copy a model, from any device, with blanks for its parameters. The original is left as it is."""
    stand_ins: dict[int, Tensor] = {}
    for parameter in model.parameters():
        stand_in = blank(parameter.shape, parameter.dtype, parameter.stride())
        stand_ins[id(parameter)] = nn.Parameter(stand_in, parameter.requires_grad)
    for buffer in model.buffers():
        stand_ins[id(buffer)] = on_cpu(buffer)
    return copy.deepcopy(model, stand_ins)  # type: ignore[arg-type]


def on_cpu(nested: Any) -> Any:
    """Copy nested tensors to the CPU, with their values if they have any."""
    return pytree.tree_map_only(Tensor, _on_cpu, nested)


def _on_cpu(tensor: Tensor) -> Tensor:
    if not tensor.is_meta and not is_blank(tensor):
        return tensor.detach().to(_CPU, copy=True)
    if tensor.numel() <= READABLE_ELEMENTS:
        real = torch.empty_strided(tensor.shape, _dense_stride(tensor), dtype=tensor.dtype, device=_CPU)
        return real.copy_(filled(tensor.shape, tensor.dtype))
    return blank(tensor.shape, tensor.dtype, _dense_stride(tensor))


def _dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """Return the stride that a copy of the tensor gets, which keeps a layout such as channels last."""
    return torch.empty_like(tensor, device="meta").stride()


@cache
def _pool(dtype: torch.dtype) -> Tensor:
    """Return the values that all blanks show.

    Integers are zeros, which are valid indices. Floats are valid as probabilities, as logits, and in fours as boxes.
    """
    with _disable_current_modes(), torch.inference_mode(False):
        if not dtype.is_floating_point:
            return torch.zeros(READABLE_ELEMENTS, dtype=dtype, device=_CPU)
        generator = torch.Generator().manual_seed(0)
        noise = torch.rand(READABLE_ELEMENTS // 4, 4, generator=generator, device=_CPU)
        boxes = 0.4 * noise + torch.tensor([0.05, 0.05, 0.55, 0.55], device=_CPU)  # (N, 4), with x1 > x0 and y1 > y0
        return boxes.flatten().to(dtype)
