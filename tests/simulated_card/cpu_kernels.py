"""Values for the CUDA operators that the CPU lacks, or has in another form. Each takes its arguments by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _attention_weights(query, key, attn_bias=None, is_causal=False, scale=None, dropout_p=0.0, **_):
    """Return the (B, heads, queries, keys) weights, and the scale of the scores."""
    if dropout_p:
        raise NotImplementedError("dropout within attention")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale
    if attn_bias is not None:
        scores += attn_bias
    if is_causal:
        scores += torch.full_like(scores, -torch.inf).triu(1)
    return torch.ops.aten._safe_softmax(scores, -1), scale  # a query that may see no key gives zeros


def _attention(value, **others) -> Tensor:
    """The other results are only for backward, which here makes the weights again."""
    weights, _ = _attention_weights(**others)
    return weights @ value


def _attention_backward(query, key, value, out, grad_out=None, grad_out_=None, **others) -> tuple[Tensor, ...]:
    upstream = grad_out_ if grad_out is None else grad_out  # the two kernels name it differently
    weights, scale = _attention_weights(query, key, **others)
    of_scores = weights * (upstream @ value.mT - (upstream * out).sum(-1, keepdim=True))
    return of_scores @ key * scale, of_scores.mT @ query * scale, weights.mT @ upstream, of_scores


def _softmax_backward(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda grad_output, output, dim, input_dtype: operator(grad_output, output, dim, output.dtype)


def _batch_norm(**arguments) -> tuple[Tensor, ...]:
    """In evaluation, CUDA's kernel also returns the statistics that it used, where the CPU's returns none."""
    output, mean, inverse_std = torch.native_batch_norm(**arguments)
    if arguments["training"]:
        return output, mean, inverse_std
    return output, arguments["running_mean"], (arguments["running_var"] + arguments["eps"]).rsqrt()


BY_NAME: dict[str, Callable[..., Any]] = {
    "native_batch_norm": _batch_norm,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    # Only a card's softmax reads half precision and writes fp32.
    "_softmax": lambda self, dim, half_to_float: self.softmax(dim),
    "_log_softmax": lambda self, dim, half_to_float: self.log_softmax(dim),
    "_softmax_backward_data": _softmax_backward(torch.ops.aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(torch.ops.aten._log_softmax_backward_data),
    # The CPU's reads a buffer that the card's forward leaves empty.
    "log_sigmoid_backward": lambda grad_output, self, buffer: grad_output * torch.sigmoid(-self),
}
