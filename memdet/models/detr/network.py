"""Building transformers' `DetrForObjectDetection` on transformers' own ResNet, which needs no timm, and running it.

memdet runs the layers by the functions here, and not by their own `forward`, for three reasons. The encoder's waits for
the card to look for NaN. The frozen norms turn every feature map into fp32. And asking for auxiliary outputs changes
what the next decoder layer is given.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.models.detr.spec import CONFIG_NAMES, DetrSpec
from memdet.models.set_prediction.layers import multi_head_attention, sine_embedding

NORM_EPSILON = 1e-5
RESNET = "model.backbone.conv_encoder.model."  # how the ResNet's tensors' names begin in the Hub's files
HUB_NAMES = (
    (r"^model\.backbone\.model\.", RESNET),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.fc", ".fc"),
)


def build_network(spec: DetrSpec) -> nn.Module:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig  # takes seconds

    resnet_options: dict[str, Any] = {
        "embedding_size": spec.resnet_width,
        "hidden_sizes": spec.stage_widths,
        "depths": list(spec.resnet_blocks),
        "layer_type": "bottleneck" if spec.bottleneck else "basic",
        "out_features": ["stage4"],
    }
    options: dict[str, Any] = {theirs: getattr(spec, ours) for ours, theirs in CONFIG_NAMES.items()}
    options.update(
        decoder_attention_heads=spec.heads,
        decoder_ffn_dim=spec.mlp_width,
        num_labels=spec.num_classes,
        dropout=0.0,  # its draws would depend on how a batch is split
        backbone_config=ResNetConfig(**resnet_options),
    )
    network = DetrForObjectDetection(DetrConfig(**options))
    # This is the published start. From transformers' deviation of 0.02, all queries act alike.
    nn.init.normal_(network.model.query_position_embeddings.weight)
    if spec.dilation:
        _dilate(resnet_of(network).encoder.stages[-1])
    return network.requires_grad_()  # transformers freezes some layers, but that is for train.freeze_blocks to say


def resnet_of(network: Any) -> Any:
    return network.model.backbone.model


def stem(embedder: Any, pixels: Tensor) -> Tensor:
    return embedder.pooler(_conv_and_norm(embedder.embedder, pixels).relu_())


def residual_block(block: Any, features: Tensor) -> Tensor:
    *hidden_layers, last_layer = block.layer
    branch = features
    for layer in hidden_layers:
        branch = _conv_and_norm(layer, branch).relu_()

    shortcut = features
    if not isinstance(block.shortcut, nn.Identity):
        shortcut = _conv_and_norm(block.shortcut, features)
    return _conv_and_norm(last_layer, branch).add_(shortcut).relu_()


def grid_positions(height: int, width: int, channels: int, like: Tensor) -> Tensor:
    """Return the encoding of each cell's row and column, (height × width, channels), in the dtype of `like`."""

    def encode(length: int) -> Tensor:
        positions = (torch.arange(length, device=like.device).to(like.dtype) + 1) / length
        return sine_embedding(positions, channels // 2)

    rows = encode(height)[:, None].expand(-1, width, -1)  # (height, width, channels / 2)
    columns = encode(width).expand(height, -1, -1)
    return torch.cat([rows, columns], dim=-1).flatten(0, 1)


def encoder_layer(layer: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    tokens = _self_attention(layer, tokens, positions)
    return _feed_forward(layer, tokens)


def decoder_layer(layer: Any, tokens: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Update (B, Q, C) tokens. `queries` are their learned positions, and the keys and values are the encoder's."""
    tokens = _self_attention(layer, tokens, queries)
    attended = _attention(layer.encoder_attn, tokens + queries, keys, values)
    tokens = layer.encoder_attn_layer_norm(tokens + attended)
    return _feed_forward(layer, tokens)


def _dilate(stage: Any) -> None:
    """Make a ResNet stage keep its input's resolution, with dilated kernels in place of its stride."""
    first_block, *later_blocks = stage.layers
    first_block.shortcut.convolution.stride = (1, 1)
    first_block.layer[1].convolution.stride = (1, 1)
    for block in later_blocks:
        block.layer[1].convolution.dilation = (2, 2)
        block.layer[1].convolution.padding = (2, 2)


def _conv_and_norm(layer: Any, features: Tensor) -> Tensor:
    """The frozen norm is folded into the kernel, so it costs no pass over the feature map, and no copy of it."""
    conv = layer.convolution
    norm = layer.normalization
    scale = norm.weight * (norm.running_var + NORM_EPSILON).rsqrt()
    weight = conv.weight * scale[:, None, None, None]
    bias = norm.bias - norm.running_mean * scale
    return F.conv2d(features, weight, bias, conv.stride, conv.padding, conv.dilation)


def _self_attention(layer: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    """Positions are added to the queries and keys, and not to the values."""
    with_positions = tokens + positions
    return layer.self_attn_layer_norm(tokens + _attention(layer.self_attn, with_positions, with_positions, tokens))


def _attention(attention: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    query = attention.q_proj(queries)
    key = attention.k_proj(keys)
    value = attention.v_proj(values)
    return attention.o_proj(multi_head_attention(query, key, value, attention.head_dim))


def _feed_forward(layer: Any, tokens: Tensor) -> Tensor:
    mlp = layer.mlp
    return layer.final_layer_norm(tokens + mlp.fc2(mlp.fc1(tokens).relu()))
