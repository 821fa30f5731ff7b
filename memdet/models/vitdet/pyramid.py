"""ViTDet's backbone: the ViT, and the simple feature pyramid, whose levels all come from the ViT's one feature map."""

import math
import re
from collections.abc import Sequence

from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import PATCH, upload
from memdet.models.vitdet.layers import ChannelNorm, NormedConv
from memdet.models.vitdet.self_check import AttentionShape
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.vit import KeepMask, ViT

STRIDES = (4, 8, 16, 32, 64)  # of the pyramid's levels, in pixels


class Stem(nn.Module):
    """A few convolutions on the pixels, which give the two finest levels the detail that patches of 16 lose."""

    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__()
        half_width = math.ceil(width / 2)
        self.to_4 = nn.Sequential(
            nn.Conv2d(3, half_width, kernel_size=4, stride=2, padding=1),
            nn.GELU(),
            *_conv_norm_gelu(half_width, width, stride=2),
            *_conv_norm_gelu(width, width, stride=1),
        )
        self.to_8 = nn.Sequential(*_conv_norm_gelu(width, width, stride=2))
        self.out_4 = NormedConv(width, out_channels, kernel_size=1)
        self.out_8 = NormedConv(width, out_channels, kernel_size=1)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return feature maps at strides 4 and 8."""
        features = self.to_4(pixels)
        return self.out_4(features), self.out_8(self.to_8(features))


class Pyramid(nn.Module):
    """The ViT with its feature pyramid. As in detectron2, `simfp_N` makes the level whose stride is 2^N."""

    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.spec = spec
        self.simfp_2, self.simfp_3, self.simfp_4, self.simfp_5 = simple_pyramid(spec.width, spec.channels)
        self.net = ViT(spec)
        self.stem = Stem(spec.stem_channels, spec.channels) if spec.stem_channels else None

    def forward(self, pixels: Tensor, execution: Execution, seeds: Sequence[int] = ()) -> tuple[list[Tensor], Tensor]:
        """Return a (B, C, H / stride, W / stride) feature map for each of `STRIDES`, and the ViT's own feature map.

        A training pass gives each image's seed, from which drop path draws.
        """
        keep_mask = None
        if seeds and self.training and self.spec.drop_path > 0:
            keep_mask = self.net.draw_keep_mask(seeds)

        if keep_mask is None:
            maps = execution.static(self._feature_maps, pixels)
        elif execution.replay:  # a CUDA graph takes the mask as one of its inputs
            maps = execution.static(self._feature_maps, pixels, upload(keep_mask, pixels.device))
        elif execution.worst_case:  # a pass costs most when nothing is dropped
            maps = self._feature_maps(execution, pixels)
        else:
            maps = self._feature_maps(execution, pixels, keep_mask)

        *features, vit_features = maps
        coarsest = features[-1][:, :, ::2, ::2]
        return [*features, coarsest], vit_features

    def recomputable(self) -> list[str]:
        """Name the parts that go through `Execution.run`. A frozen block keeps nothing for the backward pass anyway."""
        blocks = enumerate(self.net.blocks)
        trained_blocks = [f"block{index}" for index, block in blocks if next(block.parameters()).requires_grad]
        return [*trained_blocks, "pyramid"]

    def depth_of(self, parameter_name: str) -> int | None:
        """Return 0 for the ViT's embeddings, 1 + its index for a block, and None for the pyramid."""
        if in_block := re.match(r"net\.blocks\.(\d+)\.", parameter_name):
            return int(in_block[1]) + 1
        if parameter_name.startswith("net."):
            return 0
        return None

    def no_weight_decay(self) -> set[str]:
        if self.spec.register_tokens:
            return {"net.pos_embed", "net.register_tokens"}
        return {"net.pos_embed"}

    def attention_shapes(self, height: int, width: int) -> list[AttentionShape]:
        """Return each different kind of attention that the blocks run on a padded image of this size."""
        spec = self.spec
        grid = (height // PATCH, width // PATCH)
        windows = {spec.window_of(block) for block in range(spec.depth)}
        head_width = spec.width // spec.heads
        return [AttentionShape(grid, window, spec.heads, head_width, spec.class_token) for window in windows]

    def _feature_maps(self, execution: Execution, pixels: Tensor, keep_mask: KeepMask = None) -> list[Tensor]:
        """Return the four finest levels, followed by the ViT's feature map."""
        vit_features = self.net(pixels, execution, keep_mask)
        stages = (self.simfp_2, self.simfp_3, self.simfp_4, self.simfp_5)
        features = [execution.run("pyramid", stage, vit_features) for stage in stages]
        if self.stem is not None:
            for level, detail in enumerate(execution.run("pyramid", self.stem, pixels)):
                features[level] = features[level] + detail
        return [*features, vit_features]


def simple_pyramid(width: int, channels: int) -> list[nn.Sequential]:
    """Return the layers that turn a map at stride 16 into one at stride 4, 8, 16 and 32."""
    return [
        nn.Sequential(
            _upsampling(width),
            ChannelNorm(width // 2),
            nn.GELU(),
            _upsampling(width // 2),
            *_output_convs(width // 4, channels),
        ),
        nn.Sequential(_upsampling(width), *_output_convs(width // 2, channels)),
        nn.Sequential(*_output_convs(width, channels)),
        nn.Sequential(nn.MaxPool2d(2), *_output_convs(width, channels)),
    ]


def _conv_norm_gelu(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    # At stride 2, the even kernel centres each output on its cell, where RoIAlign expects it.
    conv = nn.Conv2d(in_channels, out_channels, kernel_size=stride + 2, stride=stride, padding=1)
    return [conv, ChannelNorm(out_channels), nn.GELU()]


def _upsampling(channels: int) -> nn.Module:
    """Return a layer that doubles the height and width, and halves the channels."""
    layer = nn.ConvTranspose2d(channels, channels // 2, kernel_size=2, stride=2)
    # All four taps start equal (ICNR, Aitken et al. 2017), or the heads would first have to unlearn a checkerboard.
    first_tap = layer.weight.data[..., :1, :1].clone()
    layer.weight.data.copy_(first_tap)
    return layer


def _output_convs(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [NormedConv(in_channels, out_channels, kernel_size=1), NormedConv(out_channels, out_channels, kernel_size=3)]
