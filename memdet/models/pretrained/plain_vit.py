"""Image backbones (ViT, MAE, DeiT, DINOv2, SAM, ViTDet), brought to the one naming that MAE's own checkpoints use."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from memdet.errors import WeightsError
from memdet.models.pretrained.loading import resized_patch_kernel
from memdet.models.pretrained.sources import Pretrained

# Patterns and their replacements, which are applied in this order.
_FROM_OTHER_NAMES = (
    (r"^(vit|deit|dinov2|dinov2_with_registers|vitdet|image_encoder|vision_encoder|backbone\.net)\.", ""),
    (r"^(embeddings\.patch_embeddings|embeddings|patch_embed)\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "register_tokens"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"\.attention\.(?=qkv|proj|rel_pos)", ".attn."),
    (r"\.layer_norm(?=[12]\.)", ".norm"),
    (r"mlp\.lin", "mlp.fc"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)
# The rest of such a checkpoint served its pretraining: a decoder, a mask token, a classifier.
_ENCODER = ("patch_embed.", "pos_embed", "cls_token", "register_tokens", "blocks.", "norm.")
# But these take part in the features, so a model that has no place for them cannot take the weights.
_SPECIAL_PARTS = {
    "register tokens": r"^register_tokens$",
    "register tokens in another form than DINOv2's": r"(^|\.)(reg_token|storage_tokens)$",
    "a norm before the blocks": r"^norm_pre\.",
    "rotary positions": r"^rope",
    "a table of relative biases": r"relative_position_bias",
    "SwiGLU layers": r"\.mlp\.(weights_in|w12)\.",
}


@dataclass(frozen=True)
class PlainVit:
    """An encoder with joined qkv, no LayerScale and 16-pixel patches. `pos_embed` starts with the class token's row."""

    tensors: dict[str, Tensor]
    grid_side: int  # of the position table
    unused: list[str]  # the names of the file's other tensors


def is_plain_vit(tensors: dict[str, Tensor]) -> bool:
    """Say whether these are the tensors of a ViT alone, with no detector around it."""
    is_detector = any(re.search(r"detection_tokens|^(roi_heads|proposal_generator)\.", name) for name in tensors)
    return not is_detector and any(_renamed(name) == "pos_embed" for name in tensors)


def plain_vit(pretrained: Pretrained, registers: bool = False, swiglu: bool = False) -> PlainVit:
    """Convert a backbone's tensors, or refuse one whose features the result would not give.

    `registers` and `swiglu` say whether the model has those parts.
    """
    renamed = {_renamed(name): tensor for name, tensor in pretrained.tensors.items()}
    _require_supported(pretrained, renamed, {"register tokens": registers, "SwiGLU layers": swiglu})
    tensors = {}
    for name, tensor in renamed.items():
        if name.startswith(_ENCODER):
            name = re.sub(r"mlp\.(weights_in|w12)", "mlp.fc1", name)  # SwiGLU's two layers
            name = re.sub(r"mlp\.(weights_out|w3)", "mlp.fc2", name)
            tensors[name] = tensor.float()
    try:
        _join_qkv(tensors)
        _fold_layer_scales(tensors)
        tensors["patch_embed.proj.weight"] = resized_patch_kernel(tensors["patch_embed.proj.weight"])
    except KeyError as error:
        raise WeightsError(f"{pretrained.name} is not a whole ViT: it lacks {error}.") from error
    tensors["pos_embed"], grid_side = _with_one_class_row(tensors["pos_embed"])
    unused = [name.removeprefix("embeddings.") for name in renamed if not name.startswith(_ENCODER)]
    return PlainVit(tensors, grid_side, unused)


def require_heads(pretrained: Pretrained, heads: int) -> None:
    """No tensor's shape shows the number of heads, so a wrong one would load and compute nonsense."""
    config = pretrained.config
    stated = [config.get(key) for key in ("num_attention_heads", "encoder_attention_heads", "heads")]
    for key in ("backbone_config", "vision_config"):
        if isinstance(config.get(key), dict):
            stated.append(config[key].get("num_attention_heads"))
    theirs = next(filter(None, stated), heads)
    if theirs != heads:
        raise WeightsError(
            f"{pretrained.name} does not fit this model: it has {theirs} attention heads, not {heads}. "
            "Is it for another preset?"
        )


def _require_supported(pretrained: Pretrained, names: Collection[str], model_has: dict[str, bool]) -> None:
    unsupported = []
    for part, pattern in _SPECIAL_PARTS.items():
        if not model_has.get(part) and any(re.search(pattern, name) for name in names):
            unsupported.append(part)
    activation = pretrained.config.get("hidden_act", "gelu")
    if activation != "gelu":
        unsupported.append(f"the activation {activation}")
    if unsupported:
        raise WeightsError(
            f"{pretrained.name} has {' and '.join(unsupported)}, which this model cannot use, so its features would "
            "be wrong. Take a plain ViT, such as facebook/dinov2-small or facebook/vit-mae-base. ViTDet also takes "
            "DINOv2 with registers or SwiGLU, and other networks as model.backbone=timm/NAME."
        )


def _join_qkv(tensors: dict[str, Tensor]) -> None:
    """transformers has three projections where MAE has one."""
    queries = [name for name in tensors if ".query." in name]
    for name in queries:
        parts = [tensors.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        tensors[name.replace("query", "qkv")] = torch.cat(parts)


def _fold_layer_scales(tensors: dict[str, Tensor]) -> None:
    """LayerScale multiplies a linear layer's output by a vector, and so can become part of that layer."""
    scales = [name for name in tensors if name.endswith(".gamma")]
    for name in scales:
        scale = tensors.pop(name)  # (C,)
        layer = name.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] * scale[:, None]
        tensors[f"{layer}.bias"] = tensors[f"{layer}.bias"] * scale


def _with_one_class_row(table: Tensor) -> tuple[Tensor, int]:
    """Return the position table as (1, 1 + side², C), and that side. DeiT has two leading rows, and SAM has none."""
    table = table.flatten(1, -2)  # SAM's is (1, H, W, C)
    side = math.isqrt(table.shape[1])
    leading, grid = table.split([table.shape[1] - side**2, side**2], 1)
    if leading.shape[1] == 0:
        leading = torch.zeros_like(grid[:, :1])
    return torch.cat([leading[:, :1], grid], 1), side


def _renamed(name: str) -> str:
    for pattern, replacement in _FROM_OTHER_NAMES:
        name = re.sub(pattern, replacement, name)
    return name
