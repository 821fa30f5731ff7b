"""Keeping a config's own mapper from spoiling the data that --data gives it. This imports no detectron2."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from memdet.config.detectron2 import AUGMENTATIONS
from memdet.config.draft import REMOVED, Change
from memdet.config.lazy import TARGET, to_plain
from memdet.data.augmentation.class_names import horizontal_pairs, vertical_pairs
from memdet.errors import ConfigError

BRIGHTEST_8_BIT = 255


def flip_axes(transforms: Any) -> set[str]:
    """Return the axes along which a mapper flips. `transforms` is its list of lazy calls, as plain data."""
    if not isinstance(transforms, list):
        return set()
    return {_axis_of(transform) for transform in transforms if _is_flip(transform)}


def class_changing_flips(config: DictConfig, classes: Sequence[str]) -> list[Change]:
    """detectron2's mapper cannot swap classes, so a flip is taken out if the names show that it would have to."""
    transforms = OmegaConf.select(config, AUGMENTATIONS)
    if not OmegaConf.is_list(transforms):
        return []
    changes = []
    for index, transform in enumerate(to_plain(transforms)):
        if not _is_flip(transform):
            continue
        axis = _axis_of(transform)
        sided = vertical_pairs(classes) if axis == "vertical" else horizontal_pairs(classes)
        if sided:
            reason = (
                f"The {axis} RandomFlip is left out of {AUGMENTATIONS}, since the mirror image of "
                f"'{next(iter(sided))}' is not of that class. A preset can flip such images, and swap the classes."
            )
            changes.append(Change(f"{AUGMENTATIONS}.{index}", REMOVED, reason, announce=True))
    return changes[::-1]  # from the end, so that each index still holds when its turn comes


def refuse_clipped_pixels(config: DictConfig, levels: Any) -> None:
    """`levels` is the range of the data's deep pixels, or a word."""
    mapper = to_plain(OmegaConf.select(config, "dataloader.train.mapper"))
    if _calls(mapper, "DatasetMapper") and isinstance(levels, list) and np.max(levels) > BRIGHTEST_8_BIT:
        raise ConfigError(
            f"The images have values up to {np.max(levels):g}, and detectron2's DatasetMapper turns all above "
            f"{BRIGHTEST_8_BIT} white. Use a preset, or a mapper that reads them with memdet.read_image."
        )


def _axis_of(flip: dict[str, Any]) -> str:
    return "vertical" if flip.get("vertical") else "horizontal"


def _is_flip(transform: Any) -> bool:
    return _calls(transform, "RandomFlip")


def _calls(node: Any, name: str) -> bool:
    """Say whether `node` is a lazy call, as plain data, of a class with this name."""
    return isinstance(node, dict) and str(node.get(TARGET)).rpartition(".")[2] == name
