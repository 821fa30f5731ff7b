"""DETR's constructor arguments. The defaults are the published DETR-R50."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from memdet.errors import ConfigError
from memdet.models.pretrained.architecture import renamed
from memdet.models.spec import ShareOfImage, Spec, require_settings

STRIDE = 32
# By timm's names: the blocks in each stage, and whether they are bottlenecks (He et al. 2016).
RESNETS = {
    "resnet18": ([2, 2, 2, 2], False),
    "resnet34": ([3, 4, 6, 3], False),
    "resnet50": ([3, 4, 6, 3], True),
    "resnet101": ([3, 4, 23, 3], True),
    "resnet152": ([3, 8, 36, 3], True),
}
# The model's arguments, by their names in transformers' config.json.
CONFIG_NAMES = {
    "width": "d_model",
    "depth": "encoder_layers",
    "heads": "encoder_attention_heads",
    "decoder_layers": "decoder_layers",
    "mlp_width": "encoder_ffn_dim",
    "queries": "num_queries",
}
StageCounts = Annotated[
    tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt],
    Field(description="a count for each of four stages, such as [3,4,23,3]"),
]


@dataclass(frozen=True)
class DetrSpec(Spec):
    """`width`, `depth` and `heads` are those of the transformer, and not of the ResNet."""

    width: PositiveInt = 256
    depth: PositiveInt = 6  # the encoder's layers
    heads: PositiveInt = 8
    decoder_layers: PositiveInt = 6
    mlp_width: PositiveInt = 2048
    queries: PositiveInt = 100
    image_size: Annotated[int, Field(ge=STRIDE)] = 1333  # the most pixels of the input's long side
    short_side: ShareOfImage = 800 / 1333  # the most of its short side in prediction, as a share of image_size
    resnet_blocks: StageCounts = (3, 4, 6, 3)  # in each of the four stages
    resnet_width: PositiveInt = 64  # the channels of its stem
    bottleneck: bool = True
    dilation: bool = False  # DC5: the last stage keeps its input's resolution

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 4:
            raise ConfigError(f"model.width is {self.width}, but DETR's position encoding needs a multiple of 4.")
        if self.dilation and not self.bottleneck:
            raise ConfigError("model.dilation needs model.bottleneck=True.")

    @property
    def stage_widths(self) -> list[int]:
        """The channels that each of the ResNet's four stages puts out."""
        expansion = 4 if self.bottleneck else 1
        return [self.resnet_width * 2**stage * expansion for stage in range(4)]


def arguments_of(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the arguments for transformers' config.json. Refuse a model that they cannot describe."""
    require_settings(
        config,
        source,
        position_embedding_type="sine",
        activation_function="relu",
        num_channels=3,
        decoder_attention_heads=config.get("encoder_attention_heads"),
        decoder_ffn_dim=config.get("encoder_ffn_dim"),
    )
    arguments = renamed(config, CONFIG_NAMES)
    backbone = config.get("backbone_config") or {}
    if backbone.get("model_type") == "resnet":
        return arguments | _described_resnet(backbone, source)
    return arguments | _named_resnet(config, backbone, source)


def _described_resnet(backbone: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Read the config of transformers' own ResNet."""
    require_settings(
        backbone, source, hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False
    )
    return {
        "resnet_blocks": backbone.get("depths", [3, 4, 6, 3]),
        "bottleneck": backbone.get("layer_type") != "basic",
        "resnet_width": backbone.get("embedding_size", 64),
    }


def _named_resnet(config: Mapping[str, Any], backbone: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Read a config that only names its ResNet, as `resnet50`, `resnet50.a1_in1k` or `microsoft/resnet-50`."""
    # Where the name stands depends on the release of transformers that wrote the file.
    stated = backbone.get("backbone") or backbone.get("architecture") or backbone.get("model_type")
    stated = stated or config.get("backbone") or "resnet50"
    name = str(stated).partition(".")[0].removeprefix("microsoft/").replace("-", "")
    require_settings({"backbone": name}, source, backbone=tuple(RESNETS))

    blocks, bottleneck = RESNETS[name]
    dilation = bool(config.get("dilation")) or backbone.get("output_stride") == STRIDE // 2
    return {"resnet_blocks": blocks, "bottleneck": bottleneck, "dilation": dilation}
