"""Attention over a large grid on the CPU, a few heads and queries at a time.

The folded form widens the queries and keys, which on a grid of 64 × 64 triples the arithmetic of the CPU's fused
kernel. That kernel can take the bias as a mask instead, but gives a mask no gradient. So the backward pass is written
out here.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# These keep a tile's scores near the size of the cache.
HEADS_AT_ONCE = 4
QUERIES_AT_ONCE = 256


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, row_bias: Tensor, column_bias: Tensor) -> Tensor:
    """All tensors are (B, tokens, heads, any width), as is the result. The query is scaled already."""
    inputs = (query, key, value, row_bias, column_bias)
    output = _TiledAttention.apply(*(tensor.transpose(1, 2).flatten(0, 1).contiguous() for tensor in inputs))
    return output.unflatten(0, (len(query), -1)).transpose(1, 2)


def position_bias(row_bias: Tensor, column_bias: Tensor, key: Tensor) -> Tensor:
    """Add up (..., queries, H) and (..., queries, W) to the bias of each score, (..., queries, keys)."""
    bias = (row_bias[..., :, None] + column_bias[..., None, :]).flatten(-2)
    class_tokens = key.shape[-2] - bias.shape[-1]
    if class_tokens:  # these are the last keys, and have no position
        return F.pad(bias, (0, class_tokens))
    return bias


class _TiledAttention(torch.autograd.Function):
    """Its inputs and output are (B × heads, tokens, any width)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, row_bias: Tensor, column_bias: Tensor) -> Tensor:
        output = torch.empty_like(query)
        for heads, queries in _tiles(query):
            tile = (heads, queries)
            bias = position_bias(row_bias[tile], column_bias[tile], key)
            output[tile] = F.scaled_dot_product_attention(
                query[tile][None], key[heads][None], value[heads][None], attn_mask=bias[None], scale=1.0
            )[0]
            del bias  # before the next tile's is made
        ctx.save_for_backward(query, key, value, row_bias, column_bias, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        query, key, value, row_bias, column_bias, output = ctx.saved_tensors
        grad_query = torch.zeros_like(query)
        grad_key = torch.zeros_like(key)
        grad_value = torch.zeros_like(value)
        grad_row_bias = torch.zeros_like(row_bias)
        grad_column_bias = torch.zeros_like(column_bias)
        height, width = row_bias.shape[-1], column_bias.shape[-1]
        grad_output = grad_output.contiguous()
        # Softmax's backward pass subtracts the weighted mean of the weights' gradient, which equals this.
        delta = (grad_output * output).sum(dim=-1, keepdim=True)

        for heads, queries in _tiles(query):
            tile = (heads, queries)
            # The attention weights, (heads, queries, keys), are computed again: first the bias, then the products.
            weights = position_bias(row_bias[tile], column_bias[tile], key)
            weights = weights.baddbmm_(query[tile], key[heads].mT).softmax(dim=-1)
            grad_value[heads].baddbmm_(weights.mT, grad_output[tile])

            grad_scores = (grad_output[tile] @ value[heads].mT).sub_(delta[tile]).mul_(weights)
            grad_query[tile] = grad_scores @ key[heads]
            grad_key[heads].baddbmm_(grad_scores.mT, query[tile])

            grad_bias = grad_scores[..., : height * width].unflatten(-1, (height, width))
            grad_row_bias[tile] = grad_bias.sum(dim=-1)
            grad_column_bias[tile] = grad_bias.sum(dim=-2)
            del weights, grad_scores, grad_bias  # before the next tile's are made
        return grad_query, grad_key, grad_value, grad_row_bias, grad_column_bias


def _tiles(query: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield the heads and the queries of each tile."""
    for head in range(0, len(query), HEADS_AT_ONCE):
        for token in range(0, query.shape[1], QUERIES_AT_ONCE):
            yield slice(head, head + HEADS_AT_ONCE), slice(token, token + QUERIES_AT_ONCE)
