"""RF-DETR's first stage: each patch is scored, and the best ones propose the boxes that the decoder starts from.

In training there are G groups of queries, each with layers of its own for this. Their weights are stacked, so that one
matrix product serves all groups.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.models.inputs import wide
from memdet.models.rfdetr.grid import GridTables


@torch.no_grad()
def best_patches(model: Any, memory: Tensor, tables: GridTables, groups: int) -> Tensor:
    """Score (B, patches, C) features, and return the patches that each group makes its queries, (G, B, Q), best first.

    Only the chosen patches get a gradient, so `propose` computes theirs again, and nothing is kept of the others.
    """
    batch_size, num_patches, _ = memory.shape
    _, logits = _classify(model, memory.flatten(0, 1).expand(groups, -1, -1))  # (G, B × patches, K)
    scores = logits.amax(dim=-1).unflatten(1, (batch_size, num_patches))
    scores = scores.masked_fill(tables.at_edge, -torch.inf)
    return scores.topk(min(model.num_queries, len(tables.anchors))).indices


def propose(model: Any, memory: Tensor, patches: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, boxes and tokens, each (G, B, Q, ...), of (G, B, Q) patches with (G, B, Q, 4) anchors."""
    groups, batch_size, num_queries = patches.shape
    index = patches.transpose(0, 1).flatten(1)  # (B, G × Q)
    tokens = memory.gather(1, index[..., None].expand(-1, -1, memory.shape[-1]))
    tokens = tokens.unflatten(1, (groups, -1)).transpose(0, 1).flatten(1, 2)  # (G, B × Q, C)
    tokens, logits = _classify(model, tokens)

    # Each group has an MLP for its boxes. This takes their first layers together, then their second, and so on.
    *hidden_layers, last_layers = zip(*(head.layers for head in model.enc_out_bbox_embed), strict=True)
    hidden = tokens
    for layers in hidden_layers:
        hidden = _grouped_linear(layers, hidden).relu()
    deltas = _grouped_linear(last_layers, hidden).view_as(anchors)
    by_image = batch_size, num_queries
    return logits.unflatten(1, by_image), apply_deltas(anchors, deltas), tokens.unflatten(1, by_image)


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Move (..., 4) boxes by shares of their own size, and scale them by the exponentials of the last two deltas."""
    centre, size = boxes.chunk(2, dim=-1)
    shift, log_scale = wide(deltas).chunk(2, dim=-1)
    return torch.cat([centre + shift * size, size * log_scale.exp()], dim=-1)


def _classify(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each group's own features of (G, T, C) tokens, and their logits, (G, T, K)."""
    projected = _grouped_linear(model.enc_output, tokens)
    scale, shift = _stacked_weights(model.enc_output_norm, len(tokens))
    normalised = F.layer_norm(wide(projected), projected.shape[-1:], eps=model.enc_output_norm[0].eps)
    features = torch.addcmul(shift[:, None], normalised, scale[:, None])
    with torch.autocast(tokens.device.type, enabled=False):  # in bf16 many patches would tie
        return features, _grouped_linear(model.enc_out_class_embed, features)


def _grouped_linear(layers: Sequence[nn.Module], tokens: Tensor) -> Tensor:
    """Send each group of (G, T, C) tokens through its own linear layer."""
    weight, bias = _stacked_weights(layers, len(tokens))
    return torch.baddbmm(bias[:, None], tokens, weight.mT)


def _stacked_weights(layers: Sequence[Any], groups: int) -> tuple[Tensor, Tensor]:
    """Return the weights and the biases of the first `groups` layers. Prediction uses only the first group."""
    used = list(layers)[:groups]
    return torch.stack([layer.weight for layer in used]), torch.stack([layer.bias for layer in used])
