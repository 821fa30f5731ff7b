"""Which flips a run makes, and which classes they exchange."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from memdet.config.draft import Change, Draft
from memdet.config.lazy import target_of, to_plain
from memdet.data.augmentation.base import BaseAugmentation
from memdet.data.augmentation.class_names import Pairs, horizontal_pairs, unsafe_class, vertical_pairs
from memdet.data.augmentation.flips import Mirrors, mirror_images
from memdet.data.prepare import PreparedData

GROUP = "dataloader.train.augmentation"
AXES = ("horizontal", "vertical")
FLIP_KEYS = tuple(f"{GROUP}.{axis}_{name}" for axis in AXES for name in ("flip", "pairs"))
MOST_NAMES_SHOWN = 6

logger = logging.getLogger(__name__)


def changes(draft: Draft, data: PreparedData) -> list[Change]:
    """Settle the flips and the pairs of classes that are `auto`, and say what was chosen."""
    call = draft.get(GROUP)
    kind = target_of(call)
    if not (isinstance(kind, type) and issubclass(kind, BaseAugmentation)):
        return []

    found = []
    pairs_by_axis: dict[str, Any] = {"horizontal": to_plain(call.get("horizontal_pairs"))}
    for axis in AXES:
        if f"{axis}_flip" not in call:  # a subclass of the user's that has no such flip
            continue
        flips, pairs = call[f"{axis}_flip"], to_plain(call[f"{axis}_pairs"])
        pairs_key = f"{GROUP}.{axis}_pairs"
        is_asked_for = flips is True and pairs == "auto"

        if flips == "auto":
            found.append(_flip_if_safe(axis, pairs, data))
            flips = found[-1].value
        if flips and pairs == "auto":
            pairs = _pairs_by_name(axis, data.classes, pairs_by_axis["horizontal"])
            found.append(Change(pairs_key, pairs, "The classes' names say which of them a flip exchanges."))
        pairs_by_axis[axis] = pairs
        if pairs == "auto":
            continue

        mirror_images(pairs, data.classes, pairs_key)  # which refuses pairs that do not suit the data
        if flips and pairs:
            logger.info(_describe(axis, pairs))
        elif is_asked_for:
            logger.info(f"A {axis} flip keeps every class. If two are mirror images, name them in {pairs_key}.")
    return found


def mirrors_of(call: Mapping[str, Any], classes: Sequence[str]) -> Mirrors:
    """Return what the flips of a resolved augmentation do to each class, by the classes' indices."""
    by_axis = {}
    for axis in AXES:
        pairs = to_plain(call.get(f"{axis}_pairs", "auto"))
        if pairs == "auto" or f"{axis}_flip" not in call:
            pairs = {}
        by_axis[axis] = mirror_images(pairs, classes, f"{GROUP}.{axis}_pairs")
    return Mirrors(**by_axis)


def _flip_if_safe(axis: str, pairs: object, data: PreparedData) -> Change:
    key = f"{GROUP}.{axis}_flip"
    if isinstance(pairs, Mapping) and pairs:
        return Change(key, True, "You have said which classes this flip exchanges.")
    if data.source == "demo":
        return Change(key, True, "The demo's shapes are symmetric, and are drawn at any angle.")

    unsafe = unsafe_class(data.classes, vertical=axis == "vertical")
    if unsafe is None:
        reason = f"Half of the images get a {axis} flip, since no class has a side. {key}=False turns that off."
    else:
        reason = (
            f"No image gets a {axis} flip, since the mirror image of '{unsafe}' may not be of that class. "
            f"{key}=True turns flips on, and swaps pairs such as left_hand and right_hand."
        )
    return Change(key, unsafe is None, reason, announce=True)


def _pairs_by_name(axis: str, classes: Sequence[str], horizontal: Any) -> Pairs:
    """`horizontal` is the pairs of the horizontal flip, which a vertical flip exchanges too, or the word `auto`."""
    if axis == "horizontal":
        return horizontal_pairs(classes)
    return vertical_pairs(classes, horizontal if isinstance(horizontal, dict) else None)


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
    shown = ", ".join(items[:MOST_NAMES_SHOWN])
    if len(items) > MOST_NAMES_SHOWN:
        return f"{shown} and {len(items) - MOST_NAMES_SHOWN} more"
    return shown
