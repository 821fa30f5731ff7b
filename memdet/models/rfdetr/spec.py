"""RF-DETR's constructor arguments. The defaults are the published RF-DETR Nano."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from memdet.errors import ConfigError
from memdet.models.pretrained.architecture import renamed
from memdet.models.spec import Spec, require_settings
from memdet.units import round_up

MASK_STRIDE = 4  # a mask has one cell for so many pixels of the input, each way
MASK_MLP_RATIO = 4  # the hidden width of the mask head's MLP, over the decoder's width
# The model's arguments, by their names in transformers' config.json, and in its backbone_config.
CONFIG_NAMES = {
    "decoder_width": "d_model",
    "decoder_layers": "decoder_layers",
    "decoder_heads": "decoder_self_attention_heads",
    "sampling_heads": "decoder_cross_attention_heads",
    "sampling_points": "decoder_n_points",
    "mlp_width": "decoder_ffn_dim",
    "queries": "num_queries",
    "groups": "group_detr",
}
BACKBONE_NAMES = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "patch_size": "patch_size",
    "windows": "num_windows",
    "position_size": "image_size",
}
# Those that only a checkpoint of the rfdetr package states.
PACKAGE_NAMES = {"background_row": "background_row", "max_detections": "num_select"}


@dataclass(frozen=True)
class RfDetrSpec(Spec):
    """`width`, `depth` and `heads` are those of the ViT."""

    max_detections: PositiveInt = 300
    width: PositiveInt = 384
    heads: PositiveInt = 6
    image_size: PositiveInt = 384
    masks: bool = False  # add the mask head of RF-DETR-Seg
    keep_aspect: bool = False  # make image_size the long side, and do not stretch images to a square
    patch_size: PositiveInt = 16
    windows: PositiveInt = 2  # along each side
    position_size: PositiveInt = 384  # the square, in pixels, that the position table spans
    # The decoder sees the tokens after so many blocks. The block that follows each of them attends to the whole image.
    taps: tuple[PositiveInt, ...] = (3, 6, 9, 12)
    decoder_width: PositiveInt = 256
    decoder_layers: PositiveInt = 2
    decoder_heads: PositiveInt = 8  # of the attention among the queries
    sampling_heads: PositiveInt = 16  # of the deformable attention to the image
    sampling_points: PositiveInt = 2  # that each of those heads reads
    mlp_width: PositiveInt = 2048
    queries: PositiveInt = 300
    groups: PositiveInt = 13  # of queries in training
    # The rfdetr package's class layers have a last row that is never detected, but helps to choose the queries.
    background_row: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("image_size", "position_size"):
            if getattr(self, name) < self.multiple:
                raise ConfigError(
                    f"model.{name} is {getattr(self, name)}, but must be at least {self.multiple}, so that each "
                    "window has a patch."
                )
        are_rising = list(self.taps) == sorted(set(self.taps))
        if not self.taps or not are_rising or self.taps[-1] > self.depth:
            raise ConfigError(
                f"model.taps is {list(self.taps)}, but takes rising counts of blocks, up to model.depth ({self.depth})."
            )
        if any(self.decoder_width % count for count in (4, self.decoder_heads, self.sampling_heads)):
            raise ConfigError(
                f"model.decoder_width is {self.decoder_width}, but must be a multiple of 4, of model.decoder_heads "
                f"({self.decoder_heads}) and of model.sampling_heads ({self.sampling_heads})."
            )

    @property
    def multiple(self) -> int:
        """Both sides of the network's input are a multiple of this, so that each window has whole patches."""
        return self.patch_size * self.windows


def arguments_of(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the arguments for transformers' config.json. Refuse a model that they cannot describe."""
    backbone = config.get("backbone_config") or {}
    require_settings(
        config, source, num_feature_levels=1, activation_function="silu", decoder_activation_function="relu"
    )
    require_settings(backbone, source, hidden_act="gelu", use_swiglu_ffn=False, apply_layernorm=True, num_channels=3)
    arguments = renamed(config, CONFIG_NAMES) | renamed(backbone, BACKBONE_NAMES) | renamed(config, PACKAGE_NAMES)

    arguments["masks"] = any("Segmentation" in name for name in config.get("architectures") or ())
    if arguments["masks"]:
        require_settings(
            config,
            source,
            mask_downsample_ratio=MASK_STRIDE,
            segmentation_head_activation_function="gelu",
            intermediate_size=MASK_MLP_RATIO * config.get("d_model", RfDetrSpec.decoder_width),
        )

    if backbone.get("out_indices"):
        arguments["taps"] = backbone["out_indices"]
    elif backbone.get("out_features"):
        arguments["taps"] = [int(name.removeprefix("stage")) for name in backbone["out_features"]]

    if {"position_size", "patch_size", "windows"} <= set(arguments):
        multiple = arguments["patch_size"] * arguments["windows"]
        arguments["image_size"] = round_up(arguments["position_size"], multiple)
    return arguments
