"""Recognising the weights that ViTDet starts from: its own detectors, and plain ViTs that become its backbone."""

import math
from collections.abc import Mapping
from typing import Any

from memdet.models.pretrained.architecture import STATISTICS, VIT_NAMES, Architecture, renamed, size_of_long_side
from memdet.models.pretrained.preprocessor import Preprocessing

RUN_INPUT_ARGUMENTS = STATISTICS
PLAIN_VITS = ("vit", "vit_mae", "deit", "dinov2", "dinov2_with_registers", "sam_vision_model", "vitdet")
LIGHT_PRESET = "vitdet_s"  # its heads suit DINOv2, and any ViT that is narrower than the published ones
NARROWEST_PUBLISHED = 768
USUAL_REGISTERS = 4  # transformers' default


def describe(config: Mapping[str, Any], preprocessing: Preprocessing, source: str) -> Architecture | None:
    kind = config.get("model_type")
    size = size_of_long_side(preprocessing)
    if kind == "vitdet" and "arguments" in config:  # memdet's export for detectron2
        arguments = dict(config["arguments"])
        statistics = {name: arguments[name] for name in STATISTICS if name in arguments}
        return Architecture(arguments=arguments, resembles=arguments, input_arguments=statistics | size)
    if kind == "vitdet" and "cascade" in config:  # a detector's bare file, whose shapes tell only the preset
        resembles = renamed(config, VIT_NAMES) | {"cascade": config["cascade"]}
        return Architecture(resembles=resembles, input_arguments=size)
    if kind == "sam":
        return _of_backbone(config["vision_config"], is_dinov2=False)
    if kind in PLAIN_VITS:
        return _of_backbone(config, is_dinov2=kind.startswith("dinov2"))
    return None


def _of_backbone(config: Mapping[str, Any], is_dinov2: bool) -> Architecture:
    """A backbone passes on no input size, since that of its pretraining is too small for detection."""
    shape = renamed(config, VIT_NAMES)
    arguments = dict(shape)
    if "depth" in shape:  # as in the published ViTDet, the last block of each quarter attends globally
        arguments["global_blocks"] = sorted({math.ceil(shape["depth"] * quarter / 4) - 1 for quarter in (1, 2, 3, 4)})
    if is_dinov2:
        essential: dict[str, Any] = {"class_token": True}  # its features fall apart without
        if config.get("model_type") == "dinov2_with_registers":
            essential["register_tokens"] = config.get("num_register_tokens", USUAL_REGISTERS)
        if config.get("use_swiglu_ffn"):
            essential["swiglu"] = True
        return Architecture(LIGHT_PRESET, arguments | essential, is_backbone=True, input_arguments=essential)

    arguments |= _windows(config)
    if shape.get("width", NARROWEST_PUBLISHED) < NARROWEST_PUBLISHED:
        return Architecture(LIGHT_PRESET, arguments, is_backbone=True)
    published = shape | {"class_token": False, "square_pad": True, "cascade": False}
    return Architecture(arguments=arguments, is_backbone=True, resembles=published, also_fits=(LIGHT_PRESET,))


def _windows(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attention of a ViT that was pretrained with windows, whose relative positions hold only for those."""
    global_blocks = config.get("global_attn_indexes")
    windowed_blocks = config.get("window_block_indices")
    if windowed_blocks:
        global_blocks = [block for block in range(config["num_hidden_layers"]) if block not in windowed_blocks]
    if global_blocks is None:
        return {}
    side = config.get("pretrain_image_size") or config["image_size"]
    return {
        "global_blocks": global_blocks,
        "window_size": config["window_size"],
        "global_up_to": 0,
        "class_token": False,
        "position_grid": side // config["patch_size"],
    }
