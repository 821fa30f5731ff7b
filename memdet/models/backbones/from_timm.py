"""timm's networks as backbones. timm is an extra, and is imported only when one is asked for."""

import inspect
import math
import re
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memdet.errors import ConfigError, WeightsError
from memdet.execution import Execution
from memdet.models.backbones.base import Backbone
from memdet.models.inputs import PATCH, Statistics
from memdet.models.pretrained.downloads import UnreachableError
from memdet.models.pretrained.loading import load_exactly
from memdet.models.pretrained.sources import HUB_SCHEME, Pretrained, read_pretrained

TIMM_PREFIX = "timm/"
# An architecture, and perhaps the tag of its weights. timm reads a name with a colon, such as hf-hub:OWNER/NAME, as
# a place to fetch a config from. A run's record may come from anyone, so no such name gets through.
NAME = re.compile(r"\w+(\.[\w-]+)?", re.ASCII)
STAGE_STRIDES = [4, 8, 16, 32]
SUPPORTED = "Take a ResNet, a ConvNeXt, a Swin or a plain ViT."


class TimmBackbone(Backbone):
    """Gives the last four stages of a network that has stages. For a plain ViT, it gives one map.

    That map is the sum of `taps` evenly spaced blocks' outputs, each normalised, or the last block's for 0.
    """

    def __init__(self, name: str, taps: int = 0) -> None:
        super().__init__()
        self.name = name
        self._options = _options_for_any_size(name)
        self.traces_any_shape = not self._options  # positions and windows are worked out in Python for each size
        self.network: Any = _timm().create_model(name, pretrained=False, num_classes=0, **self._options)
        if not hasattr(self.network, "forward_intermediates"):
            raise ConfigError(f"model.backbone: timm's {name} does not give its feature maps. {SUPPORTED}")

        maps = list(self.network.feature_info)
        strides = [each["reduction"] for each in maps]
        if set(strides) == {PATCH}:
            taps = max(taps, 1)
            self._taken = sorted({math.ceil(tap * len(maps) / taps) - 1 for tap in range(1, taps + 1)})
            self.strides = [PATCH]
        elif strides[-4:] == STAGE_STRIDES:
            self._taken = [-4, -3, -2, -1]
            self.strides = STAGE_STRIDES
        else:
            raise ConfigError(
                f"model.backbone: timm's {name} has feature maps at the strides {sorted(set(strides))}, and ViTDet's "
                f"heads need 4, 8, 16 and 32, or 16 alone. {SUPPORTED}"
            )
        self.channels = [each["num_chs"] for each in maps[-len(self.strides) :]]
        self.network.prune_intermediate_layers(self._taken, prune_norm=True, prune_head=True)
        if hasattr(self.network, "head"):  # some releases of timm leave its norm, and a run must open under any
            self.network.head = torch.nn.Identity()

    def forward(self, pixels: Tensor, execution: Execution, seeds: Sequence[int] = ()) -> list[Tensor]:
        maps = self.network.forward_intermediates(pixels, self._taken, output_fmt="NCHW", intermediates_only=True)
        if len(self.strides) > 1:
            return list(maps)
        channels_last = [feature_map.permute(0, 2, 3, 1) for feature_map in maps]  # (B, H / 16, W / 16, C) each
        normalised = [F.layer_norm(tokens, tokens.shape[-1:]) for tokens in channels_last]
        return [reduce(torch.add, normalised).permute(0, 3, 1, 2)]

    def no_weight_decay(self) -> set[str]:
        """timm names positions and tokens. Vectors such as LayerScale's do not decay in its recipes either."""
        named = self.network.no_weight_decay() if hasattr(self.network, "no_weight_decay") else set()
        parameters = self.network.named_parameters()
        return {f"network.{name}" for name, parameter in parameters if name in named or parameter.dim() <= 1}

    def load_pretrained(self, source: Pretrained | None) -> list[str]:
        """timm converts the file's tensors, as for another patch size, and memdet takes them from its network."""
        source = source or self._published()
        try:
            overlay = {"state_dict": dict(source.tensors)}
            loaded = _timm().create_model(self.name, pretrained=True, pretrained_cfg_overlay=overlay, **self._options)
        except (RuntimeError, KeyError, ValueError, AttributeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise WeightsError(f"{source.name} does not hold the weights of timm's {self.name}: {cause}") from error
        own = self.network.state_dict()
        kept = {name: tensor for name, tensor in loaded.state_dict().items() if name in own}
        load_exactly(self.network, kept, source.name, fresh=(), may_reset=True)
        return [f"The backbone has the weights of {source.name}."]

    def _published(self) -> Pretrained:
        ways_out = "Use --weights PATH for a copy on this machine, or --weights none (random)."
        config = _pretrained_config(self.name)
        if config.hf_hub_id and not config.hf_hub_filename:
            location = HUB_SCHEME + config.hf_hub_id
        elif config.url:
            location = config.url
        else:
            raise WeightsError(f"timm has no weights for {self.name} that memdet can fetch. {ways_out}")
        try:
            return read_pretrained(location)
        except UnreachableError as error:
            raise UnreachableError(f"{error} {ways_out}") from error


def timm_statistics(name: str) -> Statistics:
    """Return the mean and deviation that the weights were trained with. They are part of timm's own code."""
    config = _pretrained_config(name)
    mean = [round(255 * value, 4) for value in config.mean]
    std = [round(255 * value, 4) for value in config.std]
    return mean, std


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise ConfigError("model.backbone needs timm (memdet's extra `timm`): pip install timm") from error
    return timm


def _pretrained_config(name: str) -> Any:
    """Return what timm records about a network and its weights. This refuses any name but that of one of its own."""
    timm = _timm()
    given = f"model.backbone is {TIMM_PREFIX + name!r:.100}"
    if not NAME.fullmatch(name) or not timm.is_model(name):
        nearest = get_close_matches(name.partition(".")[0], timm.list_models(), n=1)
        hint = "".join(f" Did you mean {TIMM_PREFIX}{match}?" for match in nearest)
        raise ConfigError(f"{given}, but timm {timm.__version__} has no network of that name.{hint}")
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        architecture = name.partition(".")[0]
        known = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise ConfigError(f"{given}, but timm has no such weights for {architecture}. It has: {known}.") from error
    return config or timm.models.PretrainedCfg()


def _options_for_any_size(name: str) -> dict[str, Any]:
    """Return the arguments with which timm's network takes images of any size. Refuse one that has none."""
    config = _pretrained_config(name)
    module = sys.modules[_timm().model_entrypoint(name).__module__]
    accepted: set[str] = set()
    for item in vars(module).values():
        if inspect.isclass(item) and hasattr(item, "forward_intermediates"):
            accepted |= set(inspect.signature(item.__init__).parameters)

    if "strict_img_size" in accepted:  # Swin
        return {"strict_img_size": False}
    if "dynamic_img_size" in accepted and re.search(r"_patch\d+", name):  # a plain ViT
        return {"dynamic_img_size": True, "patch_size": PATCH}
    if config.fixed_input_size:
        raise ConfigError(f"model.backbone: timm's {name} takes images of one size only. {SUPPORTED}")
    return {}
