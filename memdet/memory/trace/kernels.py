"""Making CPU tensors take the kernels and the autocast rules that they would take on a CUDA card.

The rules go into PyTorch's dispatcher for the length of a trace, so they also hold inside other operators and in
recomputation, where a `TorchFunctionMode` does not reach.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from memdet.execution import THIS_SYSTEM, DeviceProfile
from memdet.memory.trace.ledger import tensors_in
from memdet.memory.trace.skipping import composite_kernel

aten = torch.ops.aten
Kernel = Callable[..., Any]
MoveToCard = Callable[[Tensor, bool], Tensor]  # of a tensor, and whether the copy is non-blocking

# CUDA autocast's policies, from ATen/autocast_mode.h. Its other operators run in fp32.
HALF_PRECISION = {
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "einsum", "linalg_multi_dot"),
    *("linalg_vecdot", "linear", "matmul", "mm", "mv", "prelu", "scaled_dot_product_attention"),
    *("_convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "convolution"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "_scaled_dot_product_flash_attention"),
    *("_thnn_fused_gru_cell", "_thnn_fused_lstm_cell", "gru_cell", "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell"),
}
FP32_RESULT = {"cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "log_softmax", "prod", "softmax", "sum"}
WIDEST_INPUT = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "scatter_add"),
    *("tensordot", "vdot"),
}
FLASH_LARGEST_HEAD = 256
FLASH_REFUSED_WITH_GRADIENTS = range(193, 225)  # on consumer cards; aten/native/transformers/cuda/sdp_utils.cpp
HEAD_ALIGNMENT = 8  # in elements of half precision


def cuda_substitutes(target: DeviceProfile, move_to_card: MoveToCard) -> dict[Any, Kernel]:
    """Return replacements for the composite operators that choose by device."""
    return {
        aten.scaled_dot_product_attention.default: partial(_attention, target),
        aten.dropout.default: _dropout,
        aten.softmax.int: _softmax,
        aten.to.dtype_layout: partial(_to_device, aten.to.dtype_layout, move_to_card),
        aten.to.device: partial(_to_device, aten.to.device, move_to_card),
    }


@contextmanager
def as_on_cuda(substitutes: dict[Any, Kernel]) -> Iterator[None]:
    """Give the CPU the autocast rules of CUDA, and these kernels, for the length of the block."""
    cast_on_cpu = _autocast_operators("AutocastCPU")
    cast_on_cuda = _autocast_operators("AutocastCUDA")
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding kernels, which come back when the library is closed
            for name in cast_on_cpu - cast_on_cuda:
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
            for name in cast_on_cuda:
                packet, _, overload = name.partition(".")
                is_cast_alike = packet in HALF_PRECISION and name in cast_on_cpu
                if not is_cast_alike:
                    operator = getattr(getattr(aten, packet), overload or "default")
                    library.impl(name, partial(_autocast, operator), "AutocastCPU")
            for operator, kernel in substitutes.items():
                library.impl(operator, kernel, "AutogradCPU")
        yield


def attention_kernel(
    target: DeviceProfile, dtype: torch.dtype, key_width: int, value_width: int, masked: bool = False
) -> str:
    """Return `flash`, `memory-efficient` or `math`: what a card runs when it trains with heads of these widths."""
    is_ampere_or_later = target.capability >= (8, 0)
    is_half = dtype in (torch.float16, torch.bfloat16)
    if is_ampere_or_later and is_half and not masked and _suits_flash(key_width, value_width) and _has_flash(target):
        return "flash"

    if is_half:
        multiple = HEAD_ALIGNMENT
    elif is_ampere_or_later:
        multiple = 4
    else:
        multiple = 1
    is_aligned = key_width % multiple == 0 and value_width % multiple == 0
    has_dtype = dtype in (torch.float16, torch.float32) or (dtype == torch.bfloat16 and is_ampere_or_later)
    if is_aligned and has_dtype:
        return "memory-efficient"
    return "math"


def _suits_flash(key_width: int, value_width: int) -> bool:
    return key_width == value_width <= FLASH_LARGEST_HEAD and key_width not in FLASH_REFUSED_WITH_GRADIENTS


def _has_flash(target: DeviceProfile) -> bool:
    if target.system == THIS_SYSTEM and torch.cuda.is_available():
        return torch.backends.cuda.is_flash_attention_available()
    return target.system != "windows"  # whose wheels lack it, up to torch 2.14


def _attention(
    target: DeviceProfile,
    query: Tensor,  # (B, heads, queries, width)
    key: Tensor,  # (B, heads, keys, width)
    value: Tensor,  # (B, heads, keys, value width)
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Do `scaled_dot_product_attention` by the kernel that the target would choose."""
    operands = (query, key, value)
    width = query.shape[-1]
    kernel = attention_kernel(target, query.dtype, width, value.shape[-1], masked=attn_mask is not None)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype)  # every kernel gets it as a bias
    can_be_fused = all(each.dim() == 4 and each.stride(-1) == 1 and each.dtype == query.dtype for each in operands)

    if can_be_fused and kernel == "flash":
        padded = [_padded(tensor) for tensor in operands]
        output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return output[..., :width]
    if can_be_fused and kernel == "memory-efficient" and query.shape[1] == key.shape[1]:
        bias = None
        if attn_mask is not None:
            aligned = _padded(attn_mask)[..., : attn_mask.shape[-1]]  # the same values, in rows that start aligned
            bias = aligned.expand(*query.shape[:3], key.shape[2])
        is_training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
        return aten._scaled_dot_product_efficient_attention(
            *operands, bias, is_training, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_attention_math(
        *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _padded(tensor: Tensor) -> Tensor:
    """Pad the last dimension to the fused kernels' alignment."""
    missing = -tensor.shape[-1] % HEAD_ALIGNMENT
    if not missing:
        return tensor
    return F.pad(tensor, (0, missing))


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    """For backward, CUDA keeps a byte for each element, where the CPU keeps a float."""
    if not train or probability <= 0:
        return tensor
    return aten.native_dropout(tensor, probability, train)[0]


def _softmax(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if tensor.dtype == torch.float16 and dtype == torch.float32:
        return aten._softmax(tensor, dim, True)  # with no fp32 copy of the input
    return composite_kernel(aten.softmax.int)(tensor, dim, dtype)


def _to_device(operator: Any, move_to_card: MoveToCard, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Do `tensor.to(device, ...)`, which on the CPU alone would copy nothing."""
    moved = composite_kernel(operator)(tensor, *args, **kwargs)
    if moved is not tensor:
        return moved
    positional_flags = [argument for argument in args if isinstance(argument, bool)]
    non_blocking = kwargs.get("non_blocking") or positional_flags[:1] == [True]
    return move_to_card(tensor, non_blocking)


def _autocast_operators(key: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an operator as CUDA's autocast does."""
    name = operator.overloadpacket.__name__
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        if name in FP32_RESULT:
            is_dtype_given = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
            if _is_castable(args[0]) and not is_dtype_given:
                kwargs["dtype"] = torch.float32
            return operator(*args, **kwargs)

        has_fp32_input = any(tensor.dtype == torch.float32 for tensor in tensors_in(args))
        dtype = torch.float32
        if name in HALF_PRECISION or (name in WIDEST_INPUT and not has_fp32_input):
            dtype = torch.get_autocast_dtype("cpu")
        args = pytree.tree_map_only(Tensor, partial(_cast, dtype), args)
        return operator(*args, **kwargs)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if _is_castable(tensor) else tensor


def _is_castable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64
