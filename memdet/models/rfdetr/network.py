"""Building transformers' RF-DETR, and the names under which its weights are stored.

memdet takes the steps between the layers itself. The network's own `forward` mixes up the windows of an image that is
not square, needs as many patches as queries, and keeps every group's proposal for every patch until backward.
"""

from typing import Any

from torch import nn

from memdet.models.rfdetr.spec import BACKBONE_NAMES, CONFIG_NAMES, MASK_MLP_RATIO, RfDetrSpec

VIT = "backbone.0.encoder.encoder."  # how the ViT's tensors' names begin in the Hub's files, which are the package's
MASK_HEAD = "segmentation_head."
HUB_NAMES = (
    (r"^(model\.)+", ""),
    (r"^backbone\.backbone\.", VIT),
    (r"\.attention\.q_proj", ".attention.attention.query"),
    (r"\.attention\.k_proj", ".attention.attention.key"),
    (r"\.attention\.v_proj", ".attention.attention.value"),
    (r"\.attention\.o_proj", ".attention.output.dense"),
    (r"^backbone\.projector\.layer_norm", "backbone.0.projector.stages.0.1"),
    (r"^backbone\.projector\.projector_layer", "backbone.0.projector.stages.0.0"),
    (r"\.bottlenecks\.", ".m."),
    (r"\.conv(\d)\.norm", r".cv\1.bn"),
    (r"\.conv(\d)\.conv", r".cv\1.conv"),
    (r"^(decoder\.|enc_out)", r"transformer.\1"),
    (r"self_attn\.[qkv]_proj\.", "self_attn.in_proj_"),
    (r"self_attn\.o_proj", "self_attn.out_proj"),
    (r"self_attn_layer_norm", "norm1"),
    (r"cross_attn_layer_norm", "norm2"),
    (r"(decoder\.layers\.\d+)\.layer_norm", r"\1.norm3"),
    (r"(decoder\.layers\.\d+)\.mlp\.fc", r"\1.linear"),
    (r"decoder\.layernorm", "decoder.norm"),
    (r"^reference_point_embed", "refpoint_embed"),
    (r"^segmentation_bias$", f"{MASK_HEAD}bias"),
    (r"^(?=blocks\.|spatial_features_proj\.|query_features_)", MASK_HEAD),
    (r"(\.blocks\.\d+)\.layernorm", r"\1.norm"),
    (r"\.depthwise_conv\.", ".dwconv."),
    (r"\.pointwise_conv\.", ".pwconv1."),
    (r"query_features_block\.norm\.", "query_features_block.norm_in."),
    (r"query_features_block\.mlp\.fc1", "query_features_block.layers.0"),
    (r"query_features_block\.mlp\.fc2", "query_features_block.layers.2"),
)


def build_network(spec: RfDetrSpec) -> nn.Module:
    """Return the detector, or with `spec.masks` the network that holds it as `model`, beside the mask head."""
    # This takes seconds, which loading a config should not.
    from transformers import RfDetrConfig, RfDetrDinov2Config, RfDetrForInstanceSegmentation, RfDetrForObjectDetection

    vit_options: dict[str, Any] = {theirs: getattr(spec, ours) for ours, theirs in BACKBONE_NAMES.items()}
    vit_options.update(out_indices=list(spec.taps), use_mask_token=False)

    options: dict[str, Any] = {theirs: getattr(spec, ours) for ours, theirs in CONFIG_NAMES.items()}
    options.update(
        backbone_config=RfDetrDinov2Config(**vit_options),
        num_labels=spec.num_classes + spec.background_row,
        intermediate_size=MASK_MLP_RATIO * spec.decoder_width,
        attn_implementation="sdpa",
        # These two are the rfdetr package's. transformers' defaults differ.
        dropout=0.0,
        layer_norm_eps=1e-6,
    )
    config = RfDetrConfig(**options)
    network: Any
    if spec.masks:
        network = RfDetrForInstanceSegmentation(config)
        detector = network.model
    else:
        network = detector = RfDetrForObjectDetection(config)
    nn.init.normal_(detector.model.query_feat.weight)  # as in the package
    return network
