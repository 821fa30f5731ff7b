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


def cuda_substitutes(target: DeviceProfile, on_device: Callable[[Tensor], bool]) -> dict[Any, Kernel]:
    """Return replacements for the composite operators that choose by device."""
    return {
        aten.scaled_dot_product_attention.default: partial(_attention, target),
        aten.dropout.default: _dropout,
        aten.softmax.int: _softmax,
        aten.to.dtype_layout: partial(_upload, aten.to.dtype_layout, on_device),
        aten.to.device: partial(_upload, aten.to.device, on_device),
    }


@contextmanager
def as_on_cuda(substitutes: dict[Any, Kernel]) -> Iterator[None]:
    cpu, cuda = _autocast_operators("AutocastCPU"), _autocast_operators("AutocastCUDA")
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding kernels, which come back when the library is closed
            for name in cpu - cuda:
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
            for name in cuda:
                packet, _, overload = name.partition(".")
                if not (packet in HALF_PRECISION and name in cpu):
                    operator = getattr(getattr(aten, packet), overload or "default")
                    library.impl(name, partial(_autocast, operator), "AutocastCPU")
            for operator, kernel in substitutes.items():
                library.impl(operator, kernel, "AutogradCPU")
        yield


def attention_kernel(
    target: DeviceProfile, dtype: torch.dtype, key_width: int, value_width: int, masked: bool = False
) -> str:
    """Return `flash`, `memory-efficient` or `math`: what a card runs when it trains with heads of these widths."""
    ampere, half = target.capability >= (8, 0), dtype in (torch.float16, torch.bfloat16)
    flash_width = key_width <= FLASH_LARGEST_HEAD and key_width not in FLASH_REFUSED_WITH_GRADIENTS
    if ampere and half and _has_flash(target) and not masked and key_width == value_width and flash_width:
        return "flash"
    multiple = 8 if half else 4 if ampere else 1
    known_dtype = dtype in (torch.float16, torch.float32) or (dtype == torch.bfloat16 and ampere)
    return "memory-efficient" if known_dtype and key_width % multiple == value_width % multiple == 0 else "math"


def _has_flash(target: DeviceProfile) -> bool:
    if target.system == THIS_SYSTEM and torch.cuda.is_available():
        return torch.backends.cuda.is_flash_attention_available()
    return target.system != "windows"  # whose wheels lack it, up to torch 2.14


def _attention(
    target: DeviceProfile,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands, width = (query, key, value), query.shape[-1]
    kernel = attention_kernel(target, query.dtype, width, value.shape[-1], attn_mask is not None)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype)  # every kernel gets it as a bias
    if all(tensor.dim() == 4 and tensor.stride(-1) == 1 and tensor.dtype == query.dtype for tensor in operands):
        if kernel == "flash":
            padded = [F.pad(tensor, (0, -width % 8)) if width % 8 else tensor for tensor in operands]
            return aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0][..., :width]
        if kernel == "memory-efficient" and query.shape[1] == key.shape[1]:
            bias = None if attn_mask is None else _aligned(attn_mask).expand(*query.shape[:3], key.shape[2])
            training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
            return aten._scaled_dot_product_efficient_attention(
                *operands, bias, training, dropout_p, is_causal, scale=scale
            )[0]
    return aten._scaled_dot_product_attention_math(
        *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _aligned(bias: Tensor) -> Tensor:
    length = bias.shape[-1]
    return F.pad(bias, (0, -length % 8))[..., :length] if length % 8 else bias


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    # CUDA keeps a byte for each element, where the CPU keeps a float.
    return aten.native_dropout(tensor, probability, train)[0] if train and probability > 0 else tensor


def _softmax(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if tensor.dtype == torch.float16 and dtype == torch.float32:
        return aten._softmax(tensor, dim, True)  # with no fp32 copy of the input
    return composite_kernel(aten.softmax.int)(tensor, dim, dtype)


def _upload(operator: Any, on_device: Callable[[Tensor], bool], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    moved = composite_kernel(operator)(tensor, *args, **kwargs)
    return tensor.clone() if moved is tensor and not on_device(tensor) else moved


def _autocast_operators(key: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def _autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    name = operator.overloadpacket.__name__
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        if name in FP32_RESULT:
            if _castable(args[0]) and not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
                kwargs["dtype"] = torch.float32
            return operator(*args, **kwargs)
        any_fp32 = any(tensor.dtype == torch.float32 for tensor in tensors_in(args))
        half = name in HALF_PRECISION or (name in WIDEST_INPUT and not any_fp32)
        dtype = torch.get_autocast_dtype("cpu") if half else torch.float32
        args = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if _castable(tensor) else tensor, args)
        return operator(*args, **kwargs)


def _castable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64
