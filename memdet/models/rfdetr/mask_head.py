"""RF-DETR-Seg's mask head.

The backbone's features are enlarged to a quarter of the input's side, and pass one residual block for each decoder
layer. A query's mask is the dot product of its embedding with each cell of that map. The head returns the embeddings
and the maps, and not the masks, so that only the few masks that are needed are ever made.

There are T *stages*: the proposals, which use the enlarged map as it is, and then each decoder layer with its block.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from memdet.execution import DeviceProfile, Execution
from memdet.models.inputs import wide
from memdet.models.rfdetr.spec import MASK_STRIDE

AMPERE = (8, 0)  # a CUDA compute capability


class MaskFactors(NamedTuple):
    """At stage t, a query's logit in a cell is `embeddings[t, b, q] @ maps[t][b, :, y, x] + offsets[t, b, q]`."""

    embeddings: Tensor  # (T, B, queries, C), in the maps' dtype
    offsets: Tensor  # (T, B, queries), in at least fp32
    maps: Sequence[Tensor]  # T of (B, C, h, w)


def mask_factors(
    network: Any, tokens: Tensor, features: Tensor, input_size: tuple[int, int], execution: Execution
) -> MaskFactors:
    """Run the head on the queries' tokens, (T, B, queries, C), and the backbone's features, (B, C, rows, columns).

    Given the tokens of fewer than all stages, it returns the last stages' maps, and keeps no others.
    """
    embeddings, offsets = execution.run("mask_queries", _embed_queries, network, tokens)

    height, width = input_size
    features = wide(features).contiguous(memory_format=torch.channels_last)
    features = F.interpolate(features, (height // MASK_STRIDE, width // MASK_STRIDE), mode="bilinear")
    # These maps are the largest tensors of a pass. Under autocast they stay in half precision from here on.
    features = features.to(embeddings.dtype)

    maps = [features]
    for index, block in enumerate(network.blocks):
        features = execution.run(f"mask_block{index}", _residual_block, block, features, execution.target)
        maps = [*maps, features][-len(tokens) :]
    return MaskFactors(embeddings, offsets, maps)


def chosen_masks(factors: MaskFactors, queries: Tensor) -> Tensor:
    """Return the last stage's mask logits, (B, D, h, w), for the queries with these indices, (B, D)."""
    features = factors.maps[-1]
    embeddings = factors.embeddings[-1].gather(1, queries[..., None].expand(-1, -1, features.shape[1]))
    offsets = factors.offsets[-1].gather(1, queries)
    logits = wide(embeddings @ features.flatten(2)) + offsets[..., None]
    return logits.unflatten(2, features.shape[2:])


def _embed_queries(network: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the embeddings and offsets of `MaskFactors`.

    The network projects each map by a 1 × 1 convolution, W x + b. Since q · (W x + b) = (q W) · x + q · b, that
    projection is applied to the queries here, which are far fewer than the cells.
    """
    queries = network.query_features_proj(network.query_features_block(tokens))
    projection = network.spatial_features_proj
    embeddings = queries @ projection.weight.flatten(1)
    offsets = F.linear(queries, projection.bias[None])[..., 0]
    return embeddings, wide(offsets) + network.segmentation_bias


def _residual_block(block: Any, features: Tensor, target: DeviceProfile) -> Tensor:
    """Do what transformers' block does to (B, C, h, w) features, in their own dtype."""
    hidden = _depthwise_conv(block.depthwise_conv, features, target).permute(0, 2, 3, 1)  # (B, h, w, C)
    norm = block.layernorm
    # Autocast would keep an fp32 copy of the map for backward. The kernel computes in fp32 either way.
    with torch.autocast(hidden.device.type, enabled=False):
        weight = norm.weight.to(hidden.dtype)
        bias = norm.bias.to(hidden.dtype)
        hidden = F.layer_norm(hidden, norm.normalized_shape, weight, bias, norm.eps)
    hidden = F.gelu(block.pointwise_conv(hidden))
    return features + hidden.permute(0, 3, 1, 2)


def _depthwise_conv(conv: Any, features: Tensor, target: DeviceProfile) -> Tensor:
    if target.device == "cpu" or target.capability >= AMPERE:
        return conv(features)
    # On older cards cuDNN can fail in this convolution's backward (roboflow/rf-detr, issue 731). For fp32 with the
    # channels first, PyTorch uses a kernel of its own.
    with torch.autocast(features.device.type, enabled=False):
        result = conv(features.to(conv.weight.dtype, memory_format=torch.contiguous_format))
    return result.to(features.dtype, memory_format=torch.channels_last)
