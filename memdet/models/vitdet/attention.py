"""Attention over a grid with decomposed relative positions, without a tokens² tensor.

The score of query q for key k is `q·k / √D + by_row[q, row(k)] + by_column[q, column(k)]`. Appending the two bias
rows to the query, and one-hot codes of its row and column to the key, makes that a plain dot product, which the fused
kernels of `scaled_dot_product_attention` take: the folded form. The Triton kernel adds the biases itself, which is
less arithmetic, and the chunked form needs no fused kernel at all.
"""

import logging
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from memdet.execution import DeviceProfile, KernelError
from memdet.models.vitdet.cpu_attention import position_bias, tiled_attention
from memdet.models.vitdet.triton_attention import triton_attention

KERNEL_ALIGNMENT = 8  # at any other head width, CUDA silently falls back to the quadratic kernel
QUERY_CHUNK = 512


def windowed_attention(
    qkv: Tensor,
    grid: tuple[int, int],
    heads: int,
    tables: tuple[Tensor, Tensor],
    window: int,
    padding: Tensor | None,
    target: DeviceProfile,
) -> Tensor:
    """Attend within windows of side `window`, or globally if that is 0: from (B, tokens, 3C) to (B, tokens, C).

    The tokens are the grid's, row by row, after a class token if there is one. That sees all and is seen by all.
    Windows are filled up with `padding`, the projection's bias: projecting first spares the padding's share of work.
    """
    mixed = _by_triton(qkv, grid, heads, tables, window, padding) if target.attention == "triton" else None
    if mixed is None:
        cells = grid[0] * grid[1]
        shared, patches = qkv.split([1, cells], 1) if qkv.shape[1] > cells else (None, qkv)
        patches = patches.unflatten(1, grid)
        if window:
            mixed = _in_windows(patches, heads, tables, window, padding, target, shared).flatten(1, 2)
        else:
            mixed = grid_attention(patches, heads, *tables, target, shared).flatten(1, 2)
    if mixed.shape[1] == qkv.shape[1]:
        return mixed
    query, key, value = qkv.unflatten(2, (3, heads, -1)).transpose(1, 3).unbind(2)
    summary = F.scaled_dot_product_attention(query[:, :, :1], key, value)
    return torch.cat([summary.transpose(1, 2).flatten(2), mixed], 1)


def grid_attention(
    qkv: Tensor,
    heads: int,
    row_table: Tensor,
    column_table: Tensor,
    target: DeviceProfile,
    shared: Tensor | None = None,
) -> Tensor:
    """Attend within each grid of (B, H, W, 3C), and to the (B, 1, 3C) `shared` token. Return (B, H, W, C).

    The tables are (any length, C / heads).
    """
    batch, height, width, _ = qkv.shape
    query, key, value = qkv.reshape(batch, height * width, 3, heads, -1).unbind(2)  # (B, HW, heads, D)
    if shared is not None:
        _, shared_key, shared_value = shared.unflatten(2, (3, heads, -1)).unbind(2)
        key, value = torch.cat([key, shared_key], 1), torch.cat([value, shared_value], 1)
    on_grid = query.unflatten(1, (height, width))
    by_row = torch.einsum("byxnd,ydk->byxnk", on_grid, _by_offset(row_table, height)).flatten(1, 2)
    by_column = torch.einsum("byxnd,xdk->byxnk", on_grid, _by_offset(column_table, width)).flatten(1, 2)
    query = query * query.shape[-1] ** -0.5
    if target.attention == "chunked":
        mixed = _in_chunks(query, key, value, by_row, by_column)
    elif (target.device, target.precision) == ("cpu", "fp32") and height + width > query.shape[-1]:
        mixed = tiled_attention(query, key, value, by_row, by_column)
    else:
        mixed = _folded(query, key, value, by_row, by_column, target)
    return mixed.reshape(batch, height, width, -1)


def resized_table(table: Tensor, length: int) -> Tensor:
    """Stretch a (any length, D) table of relative positions to (length, D)."""
    return table if len(table) == length else F.interpolate(table.T[None], length, mode="linear")[0].T


def _by_triton(
    qkv: Tensor, grid: tuple[int, int], heads: int, tables: tuple[Tensor, Tensor], window: int, padding: Tensor | None
) -> Tensor | None:
    """Return None if the kernel fails in prediction, where another form can take over at once."""
    rows, columns = (window, window) if window else grid
    resized = resized_table(tables[0], 2 * rows - 1), resized_table(tables[1], 2 * columns - 1)
    if not (grid[0] % rows or grid[1] % columns):
        padding = None
    elif padding is None:
        padding = qkv.new_zeros(qkv.shape[2])
    try:
        return triton_attention(qkv, grid, heads, resized, padding)
    except KernelError as error:
        if torch.is_grad_enabled():
            raise  # recomputation must repeat the forward pass, so the whole step starts again in another form
        _say_once(f"The Triton kernel failed, so attention takes the folded form: {error}")
        return None


@cache
def _say_once(note: str) -> None:
    logging.getLogger(__name__).warning(note)


def _in_windows(
    qkv: Tensor,
    heads: int,
    tables: tuple[Tensor, Tensor],
    window: int,
    padding: Tensor | None,
    target: DeviceProfile,
    shared: Tensor | None,
) -> Tensor:
    batch, height, width, channels = qkv.shape
    rows, columns = -(-height // window), -(-width // window)
    padding = qkv.new_zeros(channels) if padding is None else padding.to(qkv.dtype)
    if width % window:
        qkv = torch.cat([qkv, padding.expand(batch, height, -width % window, -1)], 2)
    if height % window:
        qkv = torch.cat([qkv, padding.expand(batch, -height % window, columns * window, -1)], 1)
    qkv = qkv.reshape(batch, rows, window, columns, window, -1).transpose(2, 3).flatten(0, 2)
    if shared is not None:
        shared = shared[:, None].expand(-1, rows * columns, -1, -1).flatten(0, 1)
    mixed = grid_attention(qkv, heads, *tables, target, shared)
    mixed = mixed.reshape(batch, rows, columns, window, window, -1).transpose(2, 3)
    return mixed.reshape(batch, rows * window, columns * window, -1)[:, :height, :width]


def _by_offset(table: Tensor, side: int) -> Tensor:
    """Return (side, D, side): the table's row for each pair of query and key positions."""
    return resized_table(table, 2 * side - 1).unfold(0, side, 1).flip(-1)


def _folded(
    query: Tensor, key: Tensor, value: Tensor, by_row: Tensor, by_column: Tensor, target: DeviceProfile
) -> Tensor:
    height, width, head_width = by_row.shape[-1], by_column.shape[-1], query.shape[-1]
    spare = -(head_width + height + width) % KERNEL_ALIGNMENT
    rows = torch.eye(height, dtype=key.dtype, device=key.device)[:, None].expand(-1, width, -1)
    columns = torch.eye(width, width + spare, dtype=key.dtype, device=key.device).expand(height, -1, -1)
    codes = torch.cat([rows, columns], -1).flatten(0, 1)[:, None]  # (HW, 1, H + W + spare)
    if key.shape[1] > len(codes):
        codes = F.pad(codes, (0, 0, 0, 0, 0, 1))  # the shared token has no position
    query = torch.cat([query, by_row, by_column, query.new_zeros(*query.shape[:-1], spare)], -1)
    key = torch.cat([key, codes.expand(*key.shape[:-1], -1)], -1)
    # The CPU's fused kernel needs one width for all three; CUDA's memory-efficient one does not.
    value_width = query.shape[-1] if target.device == "cpu" else head_width + -head_width % KERNEL_ALIGNMENT
    value = F.pad(value, (0, value_width - head_width))  # always a copy, which lets the whole of qkv go
    mixed = F.scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale=1.0)
    return mixed.transpose(1, 2)[..., :head_width]


def _in_chunks(query: Tensor, key: Tensor, value: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    key, value = key.transpose(1, 2).contiguous(), value.transpose(1, 2).contiguous()
    chunks = zip(*(part.transpose(1, 2).split(QUERY_CHUNK, 2) for part in (query, by_row, by_column)), strict=True)
    attend = partial(checkpoint, _attend, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([attend(*chunk, key, value) for chunk in chunks], 2).transpose(1, 2)


def _attend(query: Tensor, by_row: Tensor, by_column: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (query @ key.mT + position_bias(by_row, by_column, key)).softmax(-1) @ value
