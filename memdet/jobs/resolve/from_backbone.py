"""The keys that follow from `model.backbone`, which puts another network in place of a preset's own ViT."""

from memdet.config.defaults import spec_of
from memdet.config.draft import Change, Draft
from memdet.config.lazy import target_of
from memdet.errors import ConfigError
from memdet.models.backbones import backbone_statistics

BACKBONE = "model.backbone"


def weights_and_statistics(draft: Draft) -> list[Change]:
    """Start from the backbone's own weights, and normalise the images as it expects."""
    name = _backbone(draft)
    if not name:
        return []
    if "model.backbone_weights" in draft.explicit:
        raise ConfigError(f"model.backbone_weights is for memdet's own ViT. Give {name} its weights with --weights.")

    changes = []
    if draft.get("train.init_checkpoint") == "coco" and "train.init_checkpoint" not in draft.explicit:
        reason = f"The preset's COCO weights are for another backbone, so this run starts from those of {name}."
        changes.append(Change("train.init_checkpoint", "backbone", reason, announce=True))
    for key, values in zip(("model.pixel_mean", "model.pixel_std"), backbone_statistics(name), strict=True):
        if key in draft.defaults or draft.get(key) is None:
            changes.append(Change(key, [float(value) for value in values], f"{name} expects this."))
    return changes


def thawed_blocks(draft: Draft) -> list[Change]:
    """The blocks that a preset freezes are those of its own ViT."""
    if not _backbone(draft) or "train.freeze_blocks" not in draft.defaults:
        return []
    return [Change("train.freeze_blocks", 0, "This is not the preset's own backbone.")]


def _backbone(draft: Draft) -> str:
    """A model of the user's may have an argument of the same name, which means what it likes."""
    if draft.is_detectron2 or not hasattr(spec_of(target_of(draft.config.model)), "backbone"):
        return ""
    return str(draft.get(BACKBONE) or "")
