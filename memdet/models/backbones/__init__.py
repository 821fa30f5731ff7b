"""Other networks than memdet's own ViT under ViTDet's heads: those that `model.backbone` names."""

from memdet.errors import ConfigError
from memdet.models.backbones.base import Backbone
from memdet.models.backbones.from_timm import TIMM_PREFIX, TimmBackbone, timm_statistics
from memdet.models.inputs import Statistics
from memdet.models.registry import BACKBONES

__all__ = ["Backbone", "backbone_statistics", "build_backbone"]


def build_backbone(name: str, taps: int = 0) -> Backbone:
    """Make a backbone without fetching anything. `taps` is how many blocks of a plain ViT from timm are summed."""
    if name.startswith(TIMM_PREFIX):
        return TimmBackbone(name.removeprefix(TIMM_PREFIX), taps)
    return _registered(name)()


def backbone_statistics(name: str) -> Statistics:
    """Return the mean and the deviation with which a backbone expects its images to be normalised."""
    if name.startswith(TIMM_PREFIX):
        return timm_statistics(name.removeprefix(TIMM_PREFIX))
    cls = _registered(name)
    return cls.pixel_mean, cls.pixel_std


def _registered(name: str) -> type[Backbone]:
    cls: type[Backbone] | None = BACKBONES.find(name)
    if cls is None:
        raise ConfigError(
            f"model.backbone is {name!r:.80}, and no backbone is registered under that name. One of timm's is written "
            f"as timm/resnet50.a1_in1k. For one of your own: {BACKBONES.how_to_register(name[:80])}"
        )
    return cls
