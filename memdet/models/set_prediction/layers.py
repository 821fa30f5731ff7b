"""Small pieces that the networks of several families use."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from memdet.models.inputs import wide

SINE_TEMPERATURE = 10_000


def in_full_precision(head: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """Run a small head outside autocast. In bf16, a coordinate would move in steps of five pixels."""
    with torch.autocast(tokens.device.type, enabled=False):
        return head(wide(tokens))


def sine_embedding(positions: Tensor, channels: int) -> Tensor:
    """Return DETR's encoding, (..., channels), of positions that lie between 0 and 1."""
    exponents = torch.arange(0, channels, 2, dtype=positions.dtype, device=positions.device) / channels
    frequencies = 2 * math.pi / SINE_TEMPERATURE**exponents
    angles = positions[..., None] * frequencies  # (..., channels / 2)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, head_width: int) -> Tensor:
    """Attend from (B, Q, C) projected queries to (B, T, C) projected keys and values, and return (B, Q, C)."""

    def split_heads(tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (-1, head_width)).transpose(1, 2)  # (B, heads, tokens, head_width)

    attended = F.scaled_dot_product_attention(split_heads(query), split_heads(key), split_heads(value))
    return attended.transpose(1, 2).flatten(2)
