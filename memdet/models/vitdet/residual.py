"""Adding a block's branch to the tokens, in a way that moves few bytes through a card's memory.

Under autocast the tokens stay in fp32, while a branch works in half precision. Written plainly, each conversion
between the two is a kernel of its own, in forward and again in backward, and so is picking the images that drop path
keeps. Together that would be an eighth of ViTDet-B's step. Here each conversion is part of a copy or a sum that is
needed anyway. The branch's norm then reads half precision too, and keeps half as much for the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.models.inputs import upload


@dataclass(frozen=True)
class _Span:
    """Neighbouring images of a batch that are all kept, or all dropped."""

    in_batch: slice
    in_branch: slice | None  # their place among the kept images, or None if they are dropped


class TokenNorm(nn.LayerNorm):
    """A LayerNorm that leaves bf16 tokens in bf16, where autocast would widen them. Its sums are fp32 either way."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.bfloat16:
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            weight = self.weight.to(input.dtype)
            bias = self.bias.to(input.dtype)
            return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


def add_branch(tokens: Tensor, branch: Callable[[Tensor], Tensor], kept: list[int] | None, scale: float) -> Tensor:
    """Return `tokens + scale * branch(tokens)`, (B, T, C), for the `kept` images, or with None for all."""
    if kept is None or len(kept) == len(tokens):
        return torch.add(tokens, branch(tokens), alpha=scale)
    indices = upload(torch.tensor(kept), tokens.device)
    residual = branch(tokens.index_select(0, indices)).to(tokens.dtype)
    return tokens.index_add(0, indices, residual, alpha=scale)


def add_half_branch(
    tokens: Tensor, branch: Callable[[Tensor], Tensor], kept: list[int] | None, scale: float, dtype: torch.dtype
) -> Tensor:
    """Do the same, but give the branch its input in `dtype`. The sum stays in the tokens' own precision."""
    spans = _spans(kept, len(tokens))
    tokens, branch_input = _Fork.apply(tokens, spans, dtype)
    return _Join.apply(tokens, branch(branch_input), spans, scale)


def _spans(kept: list[int] | None, images: int) -> list[_Span]:
    spans = []
    start = branch_start = 0
    for is_kept, group in groupby(range(images), key=lambda image: kept is None or image in kept):
        count = len(list(group))
        in_branch = None
        if is_kept:
            in_branch = slice(branch_start, branch_start + count)
            branch_start += count
        spans.append(_Span(slice(start, start + count), in_branch))
        start += count
    return spans


def _select(batch: Tensor, spans: list[_Span], scale: float, dtype: torch.dtype) -> Tensor:
    """Return the kept images of a batch, times `scale` and in `dtype`."""
    kept_spans = [(span.in_batch, span.in_branch) for span in spans if span.in_branch]
    count = kept_spans[-1][1].stop
    selected = batch.new_empty((count, *batch.shape[1:]), dtype=dtype)
    for in_batch, in_branch in kept_spans:
        torch.mul(batch[in_batch], scale, out=selected[in_branch])
    return selected


def _add_selected(batch: Tensor, selected: Tensor, spans: list[_Span], scale: float) -> Tensor:
    """Return a batch with `scale * selected` added to its kept images."""
    total = batch.new_empty(batch.shape)
    for span in spans:
        if span.in_branch:
            torch.add(batch[span.in_batch], selected[span.in_branch], alpha=scale, out=total[span.in_batch])
        else:
            total[span.in_batch].copy_(batch[span.in_batch])
    return total


class _Fork(torch.autograd.Function):
    """Returns the tokens as they are, and the branch's input. Having both outputs lets backward add in one kernel."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, spans: list[_Span], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        context.spans = spans
        return tokens, _select(tokens, spans, 1, dtype)

    @staticmethod
    def backward(context: Any, tokens_gradient: Tensor, branch_gradient: Tensor) -> tuple[Tensor, None, None]:
        return _add_selected(tokens_gradient, branch_gradient, context.spans, 1), None, None


class _Join(torch.autograd.Function):
    """Adds the branch's output to the tokens."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, branch_output: Tensor, spans: list[_Span], scale: float) -> Tensor:
        context.spans = spans
        context.scale = scale
        context.dtype = branch_output.dtype
        return _add_selected(tokens, branch_output, spans, scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return gradient, _select(gradient, context.spans, context.scale, context.dtype), None, None
