"""The feature pyramid on a backbone that `model.backbone` names. It takes the place of `Pyramid` in ViTDet."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from memdet.errors import ConfigError
from memdet.execution import Execution
from memdet.models.backbones import build_backbone
from memdet.models.inputs import PATCH
from memdet.models.vitdet.layers import NormedConv
from memdet.models.vitdet.pyramid import STRIDES, Stem, simple_pyramid
from memdet.models.vitdet.spec import ViTDetSpec

NET = "net."


class BackbonePyramid(nn.Module):
    """A backbone with four maps gets an FPN (Lin et al. 2017). One with a single map gets ViTDet's simple pyramid."""

    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.name = spec.backbone
        self.net = build_backbone(spec.backbone, spec.taps)
        strides = tuple(getattr(self.net, "strides", ()))
        channels = tuple(getattr(self.net, "channels", ()))
        if strides not in (STRIDES[:4], (PATCH,)) or len(channels) != len(strides):
            raise ConfigError(
                f"The backbone '{self.name}' has strides={list(strides)} and channels={list(channels)}. It needs the "
                "strides [4, 8, 16, 32] or [16], and a number of channels for each."
            )
        self.width = channels[strides.index(PATCH)]  # of the map that `model.class_pool` reads
        self.has_stages = len(strides) > 1
        self.stem = None
        if self.has_stages:
            self.laterals = nn.ModuleList(NormedConv(count, spec.channels, kernel_size=1) for count in channels)
            self.outputs = nn.ModuleList(NormedConv(spec.channels, spec.channels, kernel_size=3) for _ in channels)
        else:
            self.outputs = nn.ModuleList(simple_pyramid(self.width, spec.channels))
            if spec.stem_channels:
                self.stem = Stem(spec.stem_channels, spec.channels)

    def forward(self, pixels: Tensor, execution: Execution, seeds: Sequence[int] = ()) -> tuple[list[Tensor], Tensor]:
        """Return a (B, C, H / stride, W / stride) map for each of `STRIDES`, and the backbone's map at stride 16."""
        maps = list(self.net(pixels, execution, seeds))
        self._require_declared_shapes(maps, pixels)
        if self.has_stages:
            features = self._top_down(maps, execution)
            # A ViT's map is normalised already, and the layer that reads this one is made for that scale.
            channels_last = maps[STRIDES.index(PATCH)].permute(0, 2, 3, 1)
            own_map = F.layer_norm(channels_last, (self.width,)).permute(0, 3, 1, 2)
        else:
            (own_map,) = maps
            features = [execution.run("pyramid", level, own_map) for level in self.outputs]
            if self.stem is not None:
                for level, detail in enumerate(execution.run("pyramid", self.stem, pixels)):
                    features[level] = features[level] + detail
        coarsest = features[-1][:, :, ::2, ::2]
        return [*features, coarsest], own_map

    def recomputable(self) -> list[str]:
        """A submodule goes by its name in the whole model, where `DetectionModel` looks for it."""
        submodules = dict(self.net.named_modules())
        parts = [f"backbone.{NET}{name}" if name in submodules else name for name in self.net.recomputable()]
        return [*parts, "pyramid"]

    def depth_of(self, parameter_name: str) -> int | None:
        if not parameter_name.startswith(NET):
            return None
        return self.net.depth_of(parameter_name.removeprefix(NET))

    def no_weight_decay(self) -> set[str]:
        return {NET + name for name in self.net.no_weight_decay()}

    def _top_down(self, maps: list[Tensor], execution: Execution) -> list[Tensor]:
        """Add each coarser level to the next finer one, which then has both its meaning and its own detail."""
        features: list[Tensor] = []
        coarser = None
        for level in reversed(range(len(maps))):
            merged = execution.run("pyramid", self.laterals[level], maps[level])
            if coarser is not None:
                merged = merged + F.interpolate(coarser, scale_factor=2).to(merged.dtype)
            coarser = merged
            features.insert(0, execution.run("pyramid", self.outputs[level], merged))
        return features

    def _require_declared_shapes(self, maps: list[Tensor], pixels: Tensor) -> None:
        """A map of another size would put every box in the wrong place, with no error."""
        batch, _, height, width = pixels.shape
        if not isinstance(height, int) or not isinstance(width, int):  # an export traces with symbols
            return
        declared = zip(self.net.channels, self.net.strides, strict=True)
        expected = [(batch, channels, height // stride, width // stride) for channels, stride in declared]
        found = [tuple(feature_map.shape) for feature_map in maps]
        if found != expected:
            raise ConfigError(
                f"For images of {width}x{height}, the backbone '{self.name}' gave maps of the shapes {found}. Its "
                f"strides and channels stand for {expected}."
            )
