"""Attention over a large grid on the CPU, a few heads and queries at a time.

The CPU's fused kernel pays for the folded width in every product, which is three times the arithmetic on a 64² grid.
It takes a bias instead, but gives that no gradient, so the backward pass is written out here.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

HEADS_AT_ONCE, QUERIES_AT_ONCE = 4, 256  # so that a tile's scores stay near the cache


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    """All are (B, tokens, heads, any width), as is the result. The query is scaled already."""
    by_head = (part.transpose(1, 2).flatten(0, 1).contiguous() for part in (query, key, value, by_row, by_column))
    return _Tiled.apply(*by_head).unflatten(0, (len(query), -1)).transpose(1, 2)


def position_bias(by_row: Tensor, by_column: Tensor, key: Tensor) -> Tensor:
    """Return (..., queries, keys). A last key beyond the grid is the shared token, which has no position."""
    bias = (by_row[..., :, None] + by_column[..., None, :]).flatten(-2)
    return F.pad(bias, (0, 1)) if key.shape[-2] > bias.shape[-1] else bias


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
        mixed = torch.empty_like(query)
        for heads, tile in _tiles(query):
            bias = position_bias(by_row[tile], by_column[tile], key)[None]
            mixed[tile] = F.scaled_dot_product_attention(
                query[tile][None], key[heads][None], value[heads][None], bias, scale=1.0
            )[0]
            del bias
        context.save_for_backward(query, key, value, by_row, by_column, mixed)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        query, key, value, by_row, by_column, mixed = context.saved_tensors
        of_query, of_key, of_value, of_row, of_column = map(torch.zeros_like, (query, key, value, by_row, by_column))
        height, width = by_row.shape[-1], by_column.shape[-1]
        upstream = upstream.contiguous()
        weighted_mean = (upstream * mixed).sum(-1, keepdim=True)  # of the weights' gradient, which softmax subtracts
        for heads, tile in _tiles(query):
            weights = position_bias(by_row[tile], by_column[tile], key).baddbmm_(query[tile], key[heads].mT).softmax(-1)
            of_value[heads].baddbmm_(weights.mT, upstream[tile])
            of_scores = (upstream[tile] @ value[heads].mT).sub_(weighted_mean[tile]).mul_(weights)
            of_query[tile] = of_scores @ key[heads]
            of_key[heads].baddbmm_(of_scores.mT, query[tile])
            on_grid = of_scores[..., : height * width].unflatten(-1, (height, width))
            of_row[tile], of_column[tile] = on_grid.sum(-1), on_grid.sum(-2)
            del weights, of_scores, on_grid  # before the next tile's are made
        return of_query, of_key, of_value, of_row, of_column


def _tiles(query: Tensor) -> Iterator[tuple[slice, tuple[slice, slice]]]:
    for head, token in product(range(0, len(query), HEADS_AT_ONCE), range(0, query.shape[1], QUERIES_AT_ONCE)):
        heads = slice(head, head + HEADS_AT_ONCE)
        yield heads, (heads, slice(token, token + QUERIES_AT_ONCE))
