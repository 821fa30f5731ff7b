"""Which flips a run makes, and which classes they exchange."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from memdet.config.lazy import instantiate, literal, target_of, to_plain
from memdet.data.augmentation.base import BaseAugmentation
from memdet.data.augmentation.class_names import Pairs, horizontal_pairs, unsafe_class, vertical_pairs
from memdet.data.augmentation.flips import MirrorImages, Mirrors, mirror_images
from memdet.data.prepare import PreparedData

GROUP = "dataloader.train.augmentation"
AXES = ("horizontal", "vertical")
FLIP_KEYS = tuple(f"{GROUP}.{axis}_{name}" for axis in AXES for name in ("flip", "pairs"))
MOST_NAMES_SHOWN = 6

logger = logging.getLogger(__name__)


def build_augmentation(node: Any, data: PreparedData | None) -> Any:
    """Build the config's augmentation, with flips that keep the classes of `data` true."""
    kind = target_of(node)
    if data is None or not (isinstance(kind, type) and issubclass(kind, BaseAugmentation)):
        return instantiate(node)
    mirrors = _choose_flips(node, data)
    return replace(instantiate(node), mirrors=mirrors)


def _choose_flips(augmentation: DictConfig, data: PreparedData) -> Mirrors:
    """Settle the flips and the pairs that are `auto`, say what was chosen, and return what flips do to the classes."""
    images: dict[str, MirrorImages] = {}
    for axis in AXES:
        flip, pairs = f"{axis}_flip", f"{axis}_pairs"
        if flip not in augmentation:  # a subclass of the user's that has no such flip
            images[axis] = {}
            continue
        is_asked_for = augmentation[flip] is True and augmentation[pairs] == "auto"
        if augmentation[flip] == "auto":
            augmentation[flip] = _is_safe(axis, augmentation[pairs], data)
        if augmentation[flip] and augmentation[pairs] == "auto":
            augmentation[pairs] = literal(_pairs_by_name(axis, augmentation, data.classes))

        given = {} if augmentation[pairs] == "auto" else to_plain(augmentation[pairs])
        images[axis] = mirror_images(given, data.classes, f"{GROUP}.{pairs}")
        if augmentation[flip] and given:
            logger.info(_describe(axis, given))
        elif is_asked_for:
            logger.info(f"A {axis} flip keeps every class. If two are mirror images, name them in {GROUP}.{pairs}.")
    return Mirrors(**images)


def _is_safe(axis: str, pairs: object, data: PreparedData) -> bool:
    if isinstance(pairs, Mapping) and pairs:
        return True  # the user has said what a flip does
    if data.source == "demo":
        return True  # its shapes are symmetric, and are drawn at any angle

    key = f"{GROUP}.{axis}_flip"
    unsafe = unsafe_class(data.classes, vertical=axis == "vertical")
    if unsafe is None:
        logger.info(f"Half of the images get a {axis} flip, since no class has a side. {key}=False turns that off.")
    else:
        logger.info(
            f"No image gets a {axis} flip, since the mirror image of '{unsafe}' may not be of that class. "
            f"{key}=True turns flips on, and swaps pairs such as left_hand and right_hand."
        )
    return unsafe is None


def _pairs_by_name(axis: str, augmentation: DictConfig, classes: Sequence[str]) -> Pairs:
    if axis == "horizontal":
        return horizontal_pairs(classes)
    known = to_plain(augmentation.horizontal_pairs)
    return vertical_pairs(classes, known if isinstance(known, dict) else None)


def _describe(axis: str, pairs: Pairs) -> str:
    swapped = [f"'{one}' with '{other}'" for one, other in pairs.items() if other is not None]
    held = [f"'{one}'" for one, other in pairs.items() if other is None]
    effects = []
    if swapped:
        effects.append(f"swaps {_listed(swapped)}")
    if held:
        effects.append(f"skips images with {_listed(held)}, whose mirror image has no certain class")
    return f"A {axis} flip {', and '.join(effects)}. {GROUP}.{axis}_pairs changes that."


def _listed(items: list[str]) -> str:
    rest = len(items) - MOST_NAMES_SHOWN
    return ", ".join(items[:MOST_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
