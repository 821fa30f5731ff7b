"""What the files of pretrained weights say about the model that they are for.

Each family has an `architecture.py` whose `describe` reads a config.json and returns an `Architecture`, or None if the
weights are not of that family. This module has what those share.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from memdet.errors import WeightsError
from memdet.models.inputs import PATCH
from memdet.models.pretrained.preprocessor import Preprocessing

STATISTICS = ("pixel_mean", "pixel_std")
# A ViT's arguments, by their names in transformers' config.json.
VIT_NAMES = {"width": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}
DETR_ASPECT = 1333 / 800  # the long side over the short one, where a processor states only one of them
BLOCK_INDEX = r"(?:blocks|encoder\.layer|vision_encoder\.layers)\.(\d+)\."

_DEPENDS_ON_SPLIT = "so what it learns would depend on how a batch is split to fit the card"
_DENOISING = (
    "which has BatchNorm, and denoising queries that are sized by the most crowded image of a pass, "
    f"{_DEPENDS_ON_SPLIT}"
)
_OTHER_LAYERS = "whose layers memdet does not have, and so can neither plan nor recompute"
_PROMPTED = "a detector that is prompted with text, and memdet trains fixed classes"
# The Hub's detectors that no preset can load, by their `model_type`.
REFUSED = {
    "rt_detr": f"RT-DETR, {_DENOISING}",
    "rt_detr_v2": f"RT-DETRv2, {_DENOISING}",
    "d_fine": f"D-FINE, {_DENOISING}",
    "deimv2": f"DEIMv2, {_DENOISING}",
    "lw_detr": f"LW-DETR, whose projector has BatchNorm, {_DEPENDS_ON_SPLIT}",
    "conditional_detr": f"Conditional DETR, {_OTHER_LAYERS}",
    "deformable_detr": f"Deformable DETR, {_OTHER_LAYERS}",
    "dab-detr": f"DAB-DETR, {_OTHER_LAYERS}",
    "table-transformer": f"Table Transformer, {_OTHER_LAYERS}",
    "grounding-dino": _PROMPTED,
    "mm-grounding-dino": _PROMPTED,
    "owlvit": _PROMPTED,
    "owlv2": _PROMPTED,
    "omdet-turbo": _PROMPTED,
}


@dataclass(frozen=True)
class Architecture:
    """The model that some weights are for."""

    preset: str = ""  # the one that suits them best. If a family leaves it empty, `resembles` decides.
    arguments: dict[str, Any] = field(default_factory=dict)  # of the model, under a preset that they fit
    is_backbone: bool = False
    # The arguments that hold under any preset, such as the statistics that normalise an image.
    input_arguments: dict[str, Any] = field(default_factory=dict)
    resembles: dict[str, Any] = field(default_factory=dict)  # the best preset has the most of these arguments
    also_fits: tuple[str, ...] = ()  # other presets that can take on all of `arguments`

    def fits(self, preset: str) -> bool:
        return preset == self.preset or preset in self.also_fits


def renamed(config: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Return the config's values under memdet's names. `names` maps those to the config's own."""
    return {ours: config[theirs] for ours, theirs in names.items() if theirs in config}


def require_boxes_alone(config: Mapping[str, Any], source: str) -> None:
    if any("Segmentation" in name for name in config.get("architectures") or ()):
        raise WeightsError(f"{source} predicts masks, and memdet trains this model for boxes alone.")


def size_of_long_side(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the input size that the weights were trained at, for a model that has only `image_size`."""
    side = preprocessing.long_side or preprocessing.short_side
    if not side:
        return {}
    return {"image_size": side}


def size_of_both_sides(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the same for a model that also has `short_side`, as a share of `image_size`."""
    short, long = preprocessing.short_side, preprocessing.long_side
    if long is None:
        if short is None:
            return {}
        long = round(short * DETR_ASPECT)
    return {"image_size": long, "short_side": min(short or long, long) / long}


def config_from_shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return what a config.json would say of a ViT, or of a detector on one. It is empty for any other network."""

    def has(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in tensors)

    tables = [tensor for name, tensor in tensors.items() if name.endswith(("pos_embed", "position_embeddings"))]
    block_of = _block_indices(tensors)
    if not tables or not block_of:
        return {}
    width = tables[0].shape[-1]
    config: dict[str, Any] = {"hidden_size": width, "num_hidden_layers": len(set(block_of.values()))}

    # A block's table of relative positions is (2 × its window − 1, the width of a head).
    relative = {block: tensors[name].shape for name, block in block_of.items() if name.endswith(".rel_pos_h")}
    if relative:
        head_width = next(iter(relative.values()))[1]
        config["num_attention_heads"] = width // head_width
    elif width == 1280:  # ViT-H gives each head 80 channels
        config["num_attention_heads"] = 16
    elif width % 64 == 0:  # the other published ViTs give each 64
        config["num_attention_heads"] = width // 64

    if has("detection_tokens"):
        return config | {"model_type": "yolos"}
    if has(r"^roi_heads\."):
        return config | {"model_type": "vitdet", "cascade": has(r"box_head\.2\.")}

    lengths = {shape[0] for shape in relative.values()}
    if len(lengths) > 1:  # some blocks attend within windows, and those with the longest tables attend globally
        config["global_attn_indexes"] = sorted(block for block in relative if relative[block][0] == max(lengths))
        config["window_size"] = (min(lengths) + 1) // 2
        config["image_size"] = math.isqrt(tables[0].numel() // width) * PATCH
        config["patch_size"] = PATCH
    has_layer_scale = has(r"\.(ls1|layer_scale1)\.")
    config["model_type"] = "dinov2" if has_layer_scale else "vit"
    config["use_swiglu_ffn"] = has(r"\.mlp\.(weights_in|w12)\.")
    for name, tensor in tensors.items():
        if name.endswith("register_tokens"):  # (1, registers, C)
            config |= {"model_type": "dinov2_with_registers", "num_register_tokens": tensor.shape[1]}
    return config


def _block_indices(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the index of the encoder's block that each tensor belongs to, for those that belong to one."""
    indices = {}
    for name in tensors:
        match = re.search(BLOCK_INDEX, name)
        if match and "decoder" not in name:
            indices[name] = int(match[1])
    return indices
