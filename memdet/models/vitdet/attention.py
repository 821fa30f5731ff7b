"""Attention over a grid of tokens with decomposed relative positions, without a tensor of all the scores.

The score of query q for key k is

    q·k / √D + row_bias[q, row of k] + column_bias[q, column of k]

where each bias is the product of the query with a learned table, indexed by the offset between q and k. The usual
implementation stores a score for every pair of tokens, which is most of ViTDet's memory. There are three forms here
that do not, and `DeviceProfile.attention` chooses one:

    folded   The biases are appended to the query, and one-hot codes of its row and column to the key. The score is
             then a plain dot product, which the fused kernels of `scaled_dot_product_attention` compute.
    triton   Our own kernel adds the biases itself, which is less arithmetic. See triton_attention.py.
    chunked  A few queries at a time are computed plainly, and again in the backward pass. It needs no fused kernel.
"""

import logging
import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from memdet.execution import DeviceProfile, KernelError
from memdet.models.vitdet.cpu_attention import position_bias, tiled_attention
from memdet.models.vitdet.triton_attention import triton_attention

KERNEL_ALIGNMENT = 8  # unless the head width is a multiple of this, CUDA silently falls back to the quadratic kernel
QUERY_CHUNK = 512


def windowed_attention(
    qkv: Tensor,
    grid: tuple[int, int],
    heads: int,
    rel_pos: tuple[Tensor, Tensor],
    window: int,
    padding: Tensor | None,
    profile: DeviceProfile,
) -> Tensor:
    """Attend within windows of side `window`, or over the whole grid if that is 0. Map (B, T, 3C) to (B, T, C).

    The tokens are those of the grid, row by row, after a class token if there is one. The class token attends to all
    tokens, and every window attends to it. Register tokens count as further class tokens, which the Triton kernel does
    not take. `rel_pos` holds the tables for rows and for columns.

    Windows that overhang the grid are filled up with `padding`, (3C,). detectron2 pads with zeros before the
    projection, which turns them into its bias. Padding afterwards, with that bias, gives the same for less work.
    """
    output = None
    class_tokens = qkv.shape[1] - grid[0] * grid[1]
    if profile.attention == "triton" and class_tokens <= 1:
        output = _try_triton(qkv, grid, heads, rel_pos, window, padding)
    if output is None:
        output = _attend_from_patches(qkv, grid, heads, rel_pos, window, padding, profile)

    if not class_tokens:
        return output
    query, key, value = qkv.unflatten(2, (3, heads, -1)).transpose(1, 3).unbind(2)  # each (B, heads, T, D)
    class_output = F.scaled_dot_product_attention(query[:, :, :class_tokens], key, value)
    return torch.cat([class_output.transpose(1, 2).flatten(2), output], dim=1)


def grid_attention(
    qkv: Tensor,
    heads: int,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    profile: DeviceProfile,
    class_qkv: Tensor | None = None,
) -> Tensor:
    """Attend within each grid of (B, H, W, 3C), and to its class token, (B, 1, 3C), if any. Return (B, H, W, C).

    The tables are (any length, D), and are resized to the grid.
    """
    batch, height, width, _ = qkv.shape
    query, key, value = qkv.reshape(batch, height * width, 3, heads, -1).unbind(2)  # each (B, H × W, heads, D)
    head_width = query.shape[-1]
    if class_qkv is not None:
        _, class_key, class_value = class_qkv.unflatten(2, (3, heads, -1)).unbind(2)
        key = torch.cat([key, class_key], dim=1)
        value = torch.cat([value, class_value], dim=1)

    query_grid = query.unflatten(1, (height, width))  # (B, H, W, heads, D)
    # The biases are (B, H × W, heads, H) and (B, H × W, heads, W).
    row_bias = torch.einsum("byxnd,ydk->byxnk", query_grid, _rel_pos_pairs(rel_pos_h, height)).flatten(1, 2)
    column_bias = torch.einsum("byxnd,xdk->byxnk", query_grid, _rel_pos_pairs(rel_pos_w, width)).flatten(1, 2)
    query = query * head_width**-0.5

    folding_doubles_the_width = height + width > head_width
    if profile.attention == "chunked":
        output = _chunked(query, key, value, row_bias, column_bias)
    elif profile.device == "cpu" and profile.precision == "fp32" and folding_doubles_the_width:
        output = tiled_attention(query, key, value, row_bias, column_bias)
    else:
        output = _folded(query, key, value, row_bias, column_bias, profile)
    return output.reshape(batch, height, width, -1)


def resize_rel_pos(table: Tensor, length: int) -> Tensor:
    """Interpolate a (any length, D) table of relative positions to (length, D)."""
    if len(table) == length:
        return table
    return F.interpolate(table.T[None], length, mode="linear")[0].T


def _try_triton(
    qkv: Tensor, grid: tuple[int, int], heads: int, rel_pos: tuple[Tensor, Tensor], window: int, padding: Tensor | None
) -> Tensor | None:
    """Return the Triton kernel's result, or None if it fails in prediction, where another form can take over."""
    window_height, window_width = (window, window) if window else grid
    tables = (resize_rel_pos(rel_pos[0], 2 * window_height - 1), resize_rel_pos(rel_pos[1], 2 * window_width - 1))
    windows_overhang = grid[0] % window_height or grid[1] % window_width
    if not windows_overhang:
        padding = None
    elif padding is None:
        padding = qkv.new_zeros(qkv.shape[2])
    try:
        return triton_attention(qkv, grid, heads, tables, padding)
    except KernelError as error:
        if torch.is_grad_enabled():
            raise  # recomputation must repeat the forward pass, so the whole step starts again in another form
        _warn_once(f"The Triton kernel failed, so attention takes the folded form: {error}")
        return None


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _attend_from_patches(
    qkv: Tensor,
    grid: tuple[int, int],
    heads: int,
    rel_pos: tuple[Tensor, Tensor],
    window: int,
    padding: Tensor | None,
    profile: DeviceProfile,
) -> Tensor:
    """Return the outputs of the grid's tokens, (B, H × W, C), without that of the class token."""
    height, width = grid
    class_qkv = None
    if qkv.shape[1] > height * width:
        class_qkv, qkv = qkv.split([qkv.shape[1] - height * width, height * width], dim=1)
    qkv = qkv.unflatten(1, grid)  # (B, H, W, 3C)
    if not window:
        return grid_attention(qkv, heads, *rel_pos, profile, class_qkv).flatten(1, 2)

    batch = qkv.shape[0]
    rows, columns = math.ceil(height / window), math.ceil(width / window)  # of windows
    qkv = _pad_to_windows(qkv, window, padding)
    qkv = qkv.reshape(batch, rows, window, columns, window, -1).transpose(2, 3).flatten(0, 2)  # (windows, w, w, 3C)
    if class_qkv is not None:
        class_qkv = class_qkv[:, None].expand(-1, rows * columns, -1, -1).flatten(0, 1)  # (windows, 1, 3C)

    output = grid_attention(qkv, heads, *rel_pos, profile, class_qkv)  # (windows, w, w, C)
    output = output.reshape(batch, rows, columns, window, window, -1).transpose(2, 3)
    output = output.reshape(batch, rows * window, columns * window, -1)
    del qkv  # before cutting off the padding makes another copy
    return output[:, :height, :width].flatten(1, 2)


def _pad_to_windows(qkv: Tensor, window: int, padding: Tensor | None) -> Tensor:
    """Extend (B, H, W, 3C) to the right and below with the (3C,) `padding`, until whole windows cover it."""
    batch, height, width, channels = qkv.shape
    if padding is None:
        padding = qkv.new_zeros(channels)
    padding = padding.to(qkv.dtype)
    extra_rows = -height % window
    extra_columns = -width % window
    if extra_columns:
        qkv = torch.cat([qkv, padding.expand(batch, height, extra_columns, -1)], dim=2)
    if extra_rows:
        qkv = torch.cat([qkv, padding.expand(batch, extra_rows, width + extra_columns, -1)], dim=1)
    return qkv


def _rel_pos_pairs(table: Tensor, side: int) -> Tensor:
    """Return the table's row for each pair of a query's and a key's position: (queries, D, keys), with `side` each."""
    return resize_rel_pos(table, 2 * side - 1).unfold(0, side, 1).flip(-1)


def _folded(
    query: Tensor, key: Tensor, value: Tensor, row_bias: Tensor, column_bias: Tensor, profile: DeviceProfile
) -> Tensor:
    """The folded form. All tensors are (B, tokens, heads, any width), and the query is scaled already."""
    height, width, head_width = row_bias.shape[-1], column_bias.shape[-1], query.shape[-1]
    extra = -(head_width + height + width) % KERNEL_ALIGNMENT  # zeros that round the folded width up
    row_codes = torch.eye(height, dtype=key.dtype, device=key.device)[:, None].expand(-1, width, -1)
    column_codes = torch.eye(width, width + extra, dtype=key.dtype, device=key.device).expand(height, -1, -1)
    codes = torch.cat([row_codes, column_codes], dim=-1).flatten(0, 1)[:, None]  # (H × W, 1, H + W + extra)
    class_tokens = key.shape[1] - len(codes)
    if class_tokens:  # these are the last keys, and have no position
        codes = F.pad(codes, (0, 0, 0, 0, 0, class_tokens))
    query = torch.cat([query, row_bias, column_bias, query.new_zeros(*query.shape[:-1], extra)], dim=-1)
    key = torch.cat([key, codes.expand(*key.shape[:-1], -1)], dim=-1)

    value_width = head_width + -head_width % KERNEL_ALIGNMENT
    if profile.device == "cpu":  # its fused kernel needs one width for all three; CUDA's memory-efficient one does not
        value_width = query.shape[-1]
    value = F.pad(value, (0, value_width - head_width))  # this always copies, so the rest of qkv can be freed
    output = F.scaled_dot_product_attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale=1.0
    )
    return output.transpose(1, 2)[..., :head_width]


def _chunked(query: Tensor, key: Tensor, value: Tensor, row_bias: Tensor, column_bias: Tensor) -> Tensor:
    """The chunked form. It takes and returns the same as `_folded`."""
    key = key.transpose(1, 2).contiguous()  # (B, heads, tokens, D)
    value = value.transpose(1, 2).contiguous()
    chunks = [tensor.transpose(1, 2).split(QUERY_CHUNK, dim=2) for tensor in (query, row_bias, column_bias)]
    outputs = [
        checkpoint(_plain_attention, *chunk, key, value, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(*chunks, strict=True)
    ]
    return torch.cat(outputs, dim=2).transpose(1, 2)


def _plain_attention(query: Tensor, row_bias: Tensor, column_bias: Tensor, key: Tensor, value: Tensor) -> Tensor:
    weights = (query @ key.mT + position_bias(row_bias, column_bias, key)).softmax(dim=-1)
    return weights @ value
