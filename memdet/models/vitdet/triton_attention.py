"""The Triton kernels as PyTorch operators, which the planner, fake tensors and `torch.compile` know by their shapes.

The backward pass keeps only the projection, the output and one number for each query, and computes the biases again.
The operators allocate little besides their results, so tracing them needs no Triton. `triton_kernels.py` gives the
layout of each tensor.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from memdet.execution import OWN_FLOP_FORMULAS, KernelError

TILE_SIDE = 8  # a program of a kernel serves 8 × 8 tokens
SMALLEST_BLOCK = 16  # the narrowest matrix that a tensor core multiplies
TABLE_ALIGNMENT = 8  # unless the table's length is a multiple of this, cuBLAS takes slower kernels
POINTER_ALIGNMENT = 16  # bytes

_failures: dict[tuple[Any, ...], str] = {}  # the builds that failed, so that none is waited for twice


class Sizes(NamedTuple):
    """The operators take these as a plain list. A global block has one window, as large as the grid."""

    heads: int
    height: int
    width: int
    window_height: int
    window_width: int


def triton_attention(
    qkv: Tensor, grid: tuple[int, int], heads: int, rel_pos: tuple[Tensor, Tensor], padding: Tensor | None
) -> Tensor:
    """Map (B, T, 3C) to the outputs of the grid's tokens, (B, H × W, C). A class token serves only as a key.

    Tables of lengths 2h - 1 and 2w - 1 mean windows of h × w. If those overhang the grid, `padding`, (3C,), is needed.
    """
    rel_pos_h, rel_pos_w = rel_pos
    head_width = rel_pos_h.shape[1]
    extra_rows = rel_pos_h.new_zeros(-(len(rel_pos_h) + len(rel_pos_w)) % TABLE_ALIGNMENT, head_width)
    # The kernel divides a score by √D after it has added the biases, so the table is multiplied by that here.
    table = torch.cat([rel_pos_h, rel_pos_w, extra_rows]) * head_width**0.5
    sizes = [heads, *grid, (len(rel_pos_h) + 1) // 2, (len(rel_pos_w) + 1) // 2]
    if padding is not None:
        padding = padding.to(qkv.dtype)
    return _Attention.apply(qkv.contiguous(), padding, table.to(qkv.dtype), sizes)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, padding: Tensor | None, table: Tensor, sizes: list[int]) -> Tensor:
        heads = Sizes(*sizes).heads
        bias = _queries(qkv, heads).bmm(table.T.expand(heads, -1, -1))  # (heads, B × T, the table's length)
        output, log_sum = _forward(qkv, padding, bias, sizes)
        ctx.save_for_backward(qkv, padding, table, output, log_sum)
        ctx.sizes = sizes
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        qkv, padding, table, output, log_sum = ctx.saved_tensors
        heads = Sizes(*ctx.sizes).heads
        queries = _queries(qkv, heads)
        tables = table.expand(heads, -1, -1)
        grad_qkv, grad_bias, class_token_shares, padding_shares = _backward(
            qkv, padding, queries.bmm(tables.mT), output, log_sum, grad_output.contiguous(), ctx.sizes
        )

        # Every program has a share in the gradients of the class token and of the padding. The shares are
        # (B, windows, heads, tiles, 2, D), for the key and the value.
        has_class_token = qkv.shape[1] > output.shape[1]
        if has_class_token:
            grad_qkv[:, 0] = _as_qkv(class_token_shares.sum(dim=(1, 3)))
        _queries(grad_qkv, heads).baddbmm_(grad_bias, tables)
        grad_padding = None
        if padding is not None:
            grad_padding = _as_qkv(padding_shares.sum(dim=(0, 1, 3))).to(qkv.dtype)
        grad_table = grad_bias.mT.bmm(queries).sum(dim=0)
        return grad_qkv, grad_padding, grad_table, None


def _queries(qkv: Tensor, heads: int) -> Tensor:
    """Return a view of the queries, (heads, B × T, D), which cuBLAS reads and writes without a copy."""
    head_width = qkv.shape[2] // (3 * heads)
    return qkv.view(-1, 3, heads, head_width)[:, 0].transpose(0, 1)


def _as_qkv(key_and_value: Tensor) -> Tensor:
    """Map (..., heads, 2, D) to (..., 3C), with zeros for the query."""
    return F.pad(key_and_value, (0, 0, 1, 0)).transpose(-3, -2).flatten(-3)


@torch.library.custom_op("memdet::grid_attention", mutates_args=())
def _forward(qkv: Tensor, padding: Tensor | None, bias: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the output, and the logarithm of each query's softmax denominator."""
    output, log_sum = _allocate_forward(qkv, padding, bias, sizes)
    _launch("forward", sizes, qkv, padding, bias, output, log_sum)
    return output, log_sum


@torch.library.custom_op("memdet::grid_attention_backward", mutates_args=())
def _backward(
    qkv: Tensor,
    padding: Tensor | None,
    bias: Tensor,
    output: Tensor,
    log_sum: Tensor,
    grad_output: Tensor,
    sizes: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of `qkv` and `bias`, and each program's share in those of the class token and padding."""
    results = _allocate_backward(qkv, padding, bias, output, log_sum, grad_output, sizes)
    grad_qkv, grad_bias, class_token_shares, padding_shares = results
    delta = torch.empty_like(log_sum)  # the first kernel writes it, and the second reads it
    common = (log_sum, grad_output, delta, grad_qkv)
    _launch("backward_to_queries", sizes, qkv, padding, bias, output, *common, grad_bias, class_token_shares)
    _launch("backward_to_keys", sizes, qkv, padding, bias, *common, padding_shares)
    return results


def _allocate_forward(qkv: Tensor, padding: Tensor | None, bias: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    size = Sizes(*sizes)
    output = qkv.new_empty(qkv.shape[0], size.height * size.width, qkv.shape[2] // 3)
    log_sum = qkv.new_empty(bias.shape[:2], dtype=torch.float32)
    return output, log_sum


def _allocate_backward(
    qkv: Tensor,
    padding: Tensor | None,
    bias: Tensor,
    output: Tensor,
    log_sum: Tensor,
    grad_output: Tensor,
    sizes: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    size = Sizes(*sizes)
    head_width = qkv.shape[2] // (3 * size.heads)
    shares_shape = (*_programs(qkv.shape[0], size), 2, head_width)
    class_token_shares = qkv.new_empty(shares_shape, dtype=torch.float32)
    padding_shares = qkv.new_empty(shares_shape, dtype=torch.float32)
    return torch.empty_like(qkv), torch.zeros_like(bias), class_token_shares, padding_shares


_forward.register_fake(_allocate_forward)
_backward.register_fake(_allocate_backward)


def _flops(num_products: int, qkv: Tensor, *other_arguments: Any, **_: Any) -> int:
    """Count as PyTorch does for its own attention, so that the forms compare: no padding, and each score made once."""
    size = Sizes(*other_arguments[-1])
    images, tokens, qkv_channels = qkv.shape
    queries = size.height * size.width
    class_tokens = tokens - queries
    keys = size.window_height * size.window_width + class_tokens
    return 2 * num_products * images * queries * keys * (qkv_channels // 3)


OWN_FLOP_FORMULAS[torch.ops.memdet.grid_attention] = partial(_flops, 2)
OWN_FLOP_FORMULAS[torch.ops.memdet.grid_attention_backward] = partial(_flops, 5)


def _build_options(kernel_name: str, head_width: int, class_tokens: int) -> dict[str, Any]:
    """Return all that a kernel's build depends on, besides the dtype."""
    # A head is held as two blocks whose widths are powers of two: the largest that fits, and one that holds the rest.
    first_block = max(SMALLEST_BLOCK, 1 << (head_width.bit_length() - 1))
    rest = max(head_width - first_block, 1)
    second_block = max(SMALLEST_BLOCK, 1 << (rest - 1).bit_length())
    # A third stage loads the next tile during this one's products. It is taken where two programs then still fit in
    # the 100 KB of shared memory that a consumer card has for each processor.
    has_room = kernel_name == "backward_to_keys" or (kernel_name == "forward" and head_width <= 64)
    return {
        "HEAD": (head_width, first_block, second_block),
        "SCALE": head_width**-0.5,
        "CLASS_TOKENS": class_tokens,
        "num_warps": 4,
        "num_stages": 3 if has_room else 2,
    }


def _programs(images: int, size: Sizes) -> tuple[int, int, int, int]:
    """Return the numbers of images, windows, heads and tiles. A kernel runs one program for each combination."""
    windows = math.ceil(size.height / size.window_height) * math.ceil(size.width / size.window_width)
    tiles = math.ceil(size.window_height / TILE_SIDE) * math.ceil(size.window_width / TILE_SIDE)
    return images, windows, size.heads, tiles


def _launch(
    kernel_name: str, sizes: list[int], qkv: Tensor, padding: Tensor | None, bias: Tensor, *others: Tensor
) -> None:
    """Build a kernel if need be, and launch it. Any failure but running out of memory becomes a `KernelError`."""
    size = Sizes(*sizes)
    images, tokens, qkv_channels = qkv.shape
    head_width = qkv_channels // (3 * size.heads)
    class_tokens = tokens - size.height * size.width
    build = (kernel_name, qkv.dtype, qkv.device, head_width, class_tokens)
    if build in _failures:
        raise KernelError(_failures[build])
    if tokens * max(qkv_channels, bias.shape[2]) >= 2**31:
        raise KernelError(f"a grid of {size.height} x {size.width} is too large for its 32-bit offsets within an image")

    if padding is None:
        padding = qkv  # the kernel then reads this address only for keys that have no weight, so any token serves
    qkv = _aligned(qkv)
    padding = _aligned(padding)
    try:
        from memdet.models.vitdet import triton_kernels  # which imports Triton

        kernel = getattr(triton_kernels, kernel_name)[(math.prod(_programs(images, size)),)]
        options = _build_options(kernel_name, head_width, class_tokens)
        with torch.cuda.device_of(qkv):
            kernel(qkv, padding, bias, *others, images, *sizes, bias.shape[2], **options)
    except Exception as error:  # from Triton's compiler, gcc, its cache folder or the driver
        if "out of memory" in str(error).lower():
            raise torch.OutOfMemoryError(str(error)) from error
        last_line = str(error).strip().rpartition("\n")[2]  # Triton quotes the source before it
        _failures[build] = f"{type(error).__name__}: {last_line}"
        raise KernelError(_failures[build]) from error


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.data_ptr() % POINTER_ALIGNMENT:
        return tensor.clone()
    return tensor
