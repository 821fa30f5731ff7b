"""A block's attention in plain operators, for the ONNX graph.

It computes the same as attention.py. But it never branches on the size of the batch or the grid, which are symbols
while the graph is traced, so one trace holds for images of every size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TraceableAttention(nn.Module):
    """Takes the place of a block's `Attention`, and uses its weights."""

    def __init__(self, attention: Any, leading_tokens: int) -> None:
        super().__init__()
        self.attention = attention
        self.leading_tokens = leading_tokens  # the class token and the registers

    def forward(self, tokens: Tensor, grid: tuple[int, int], *_: Any) -> Tensor:
        attention = self.attention
        batch, channels = tokens.shape[0], tokens.shape[2]
        height, width = grid
        qkv = attention.qkv(tokens).unflatten(2, (3, attention.heads, -1))  # (B, T, 3, heads, D)
        leading = self.leading_tokens
        patches = qkv[:, leading:].reshape(batch, height, width, 3 * channels)

        # A global block has one window, as large as the grid.
        rows, columns, window_shape = 1, 1, grid
        if attention.window:
            window_shape = (attention.window, attention.window)
            rows = (height + attention.window - 1) // attention.window
            columns = (width + attention.window - 1) // attention.window
            patches = self._split_into_windows(patches, rows, columns)
        patches = patches.reshape(batch * rows * columns, window_shape[0] * window_shape[1], *qkv.shape[2:])
        query, key, value = patches.permute(2, 0, 3, 1, 4).unbind()  # each (windows, heads, tokens, D)
        bias = self._position_bias(query, window_shape)

        if leading:
            qkv = qkv.permute(2, 0, 3, 1, 4)  # (3, B, heads, T, D)
            class_output = _attend(qkv[0, :, :, :leading], qkv[1], qkv[2]).reshape(batch, leading, channels)
            # Every window gets the leading tokens as its first keys, with no bias.
            class_qkv = qkv[:, :, None, :, :leading].expand(-1, -1, rows * columns, -1, -1, -1).flatten(1, 2)
            key = torch.cat([class_qkv[1], key], dim=2)
            value = torch.cat([class_qkv[2], value], dim=2)
            bias = F.pad(bias, (leading, 0))

        output = _attend(query, key, value, bias)
        output = output.reshape(batch * rows, columns, *window_shape, channels).transpose(1, 2)
        output = output.reshape(batch, rows * window_shape[0], columns * window_shape[1], channels)
        if attention.window:  # cut off the padding; a slice would make the tracer branch on whether there is any
            output = output.index_select(1, torch.arange(height)).index_select(2, torch.arange(width))
        output = output.reshape(batch, height * width, channels)
        if leading:
            output = torch.cat([class_output, output], dim=1)
        return attention.proj(output)

    def _split_into_windows(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        """Map (B, H, W, 3C) to (B × rows, columns, window, window, 3C)."""
        window, qkv_bias = self.attention.window, self.attention.qkv.bias
        batch, height, width, channels = patches.shape
        # The windows are filled up with the bias, which is what the projection makes of zeros.
        padding = (0, 0, 0, columns * window - width, 0, rows * window - height)
        patches = F.pad(patches - qkv_bias, padding) + qkv_bias
        return patches.reshape(batch * rows, window, columns, window, channels).transpose(1, 2)

    def _position_bias(self, query: Tensor, window_shape: tuple[int, int]) -> Tensor:
        """Return the bias of each score, (windows, heads, queries, keys)."""
        height, width = window_shape
        query = query.unflatten(2, window_shape)  # (windows, heads, height, width, D)
        row_bias = torch.einsum("bnyxd,ykd->bnyxk", query, _rel_pos_pairs(self.attention.rel_pos_h, height))
        column_bias = torch.einsum("bnyxd,xkd->bnyxk", query, _rel_pos_pairs(self.attention.rel_pos_w, width))
        return (row_bias[..., None] + column_bias[..., None, :]).flatten(4).flatten(2, 3)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Map (B, heads, tokens, D) to (B, queries, heads, D)."""
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if bias is not None:
        scores = scores + bias
    return (scores.softmax(dim=-1) @ value).transpose(1, 2)


def _rel_pos_pairs(table: Tensor, side: int) -> Tensor:
    """Return the resized table's row for each pair of a query's and a key's position, (side, side, D)."""
    resized = F.interpolate(table[None, None], (2 * side - 1, table.shape[1]), mode="bilinear")[0, 0]
    positions = torch.arange(side)
    offsets = positions[:, None] - positions + (side - 1)
    return F.embedding(offsets, resized)
