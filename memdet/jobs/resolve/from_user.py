"""The user's flags and overrides, and the defaults that follow from them alone."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from memdet.config.defaults import DERIVED_KEYS, take_defaults
from memdet.config.detectron2 import AUGMENTATIONS, OWN_FOLDER, refuse_preset_keys
from memdet.config.draft import Change, Draft
from memdet.config.lazy import target_of, to_plain
from memdet.config.presets import closest_preset, load_preset
from memdet.config.settings import Settings
from memdet.errors import ConfigError
from memdet.runs.layout import has_detectron2_config

BATCH = "dataloader.train.total_batch_size"

logger = logging.getLogger(__name__)


def apply_given(draft: Draft, given: Mapping[str, Any], is_record: bool) -> None:
    """Apply the flags and overrides, and note in the draft which keys are then left to be derived."""
    if draft.is_detectron2:
        refuse_preset_keys(draft.config, given)
    draft.explicit = frozenset(given)
    draft.apply(Change(key, value, "You set this.", is_given=True) for key, value in given.items())

    draft.defaults = take_defaults(draft.config)
    if draft.is_detectron2:
        draft.defaults = {AUGMENTATIONS: None}  # nothing is rescaled, but the data may rule out a flip
        draft.apply(_folder_beside_theirs(draft))
    else:
        _restore_defaults(draft)
    if is_record and "model.num_classes" not in given:
        draft.defaults["model.num_classes"] = None  # resuming compares the classes by name, which says more
    draft.apply(_one_length(draft))


def thawed_blocks(draft: Draft, settings: Settings) -> list[Change]:
    """A preset freezes blocks of the backbone that it starts from, and of no other."""
    if "train.freeze_blocks" not in draft.defaults or not settings.freeze_blocks:
        return []
    has_another_vit = target_of(draft.config.model).has_vit and "model.depth" not in draft.defaults
    if settings.init_checkpoint != "none" and not has_another_vit:
        return []
    reason = "This is not the preset's pretrained backbone, so no block is frozen (train.freeze_blocks)."
    return [Change("train.freeze_blocks", 0, reason, announce=True)]


def rate_and_length_for_batch(draft: Draft, own_batch: Any, announce: bool) -> list[Change]:
    """Fit a default learning rate and length to the total batch. `own_batch` is the config's, before any override.

    A resumed run goes on with its own rate, so for it there is nothing to `announce`.
    """
    batch = int(draft.get(BATCH))
    rate_batch = draft.defaults.get("optimizer.lr")  # the batch that each of the two was chosen for
    length_batch = draft.defaults.get("train.max_iter")
    usual_batch = rate_batch or length_batch or own_batch
    if batch == usual_batch or not isinstance(usual_batch, int):
        return []

    changes, effects = [], []
    steps = draft.get("train.max_iter")
    if draft.is_detectron2:
        effects.append("a detectron2 config is never rescaled, so its length and learning rate do not follow")
    elif steps is None and draft.get("train.hours") is None:
        effects.append("the epochs are kept")
    elif steps is not None and length_batch:
        reason = f"This keeps the epochs of {steps} steps at a total batch of {length_batch}."
        changes.append(Change("train.max_iter", max(round(steps * length_batch / batch), 1), reason))
        effects.append("the epochs are kept")
    if rate_batch:
        usual_rate = draft.get("optimizer.lr")
        rate = usual_rate * (batch / rate_batch) ** 0.5  # the square root suits Adam
        reason = f"The default is {usual_rate:g} at a total batch of {rate_batch}, and follows the batch's square root."
        changes.append(Change("optimizer.lr", rate, reason))
        effects.append(f"the learning rate goes from {usual_rate:.3g} to {rate:.3g}")

    if not announce:
        return changes
    followed = ", and ".join(effects) or "nothing else changes"
    logger.info(f"The total batch is {batch} instead of {usual_batch}: {followed}.")
    if batch < usual_batch:
        logger.info(f"To save memory alone, --micro-batch {batch} saves as much without changing the recipe.")
    return changes


def _one_length(draft: Draft) -> list[Change]:
    """Of steps, hours and epochs, the one that the user gave wins. Among equals, they win in that order."""
    given = [key for key in ("train.hours", "train.epochs") if key in draft.explicit and draft.get(key) is not None]
    if len(given) == 2:
        raise ConfigError("--hours and --epochs both set the run's length. Give only one.")
    if "train.max_iter" in draft.explicit:
        return []

    changes = []
    if given == ["train.epochs"]:
        changes.append(Change("train.hours", None, "train.epochs sets the length."))
    has_other_length = draft.get("train.hours") is not None or draft.get("train.epochs") is not None
    if given or (has_other_length and "train.max_iter" in draft.defaults):
        changes.append(Change("train.max_iter", None, "The steps are worked out from the epochs or the hours."))
    return changes


def _restore_defaults(draft: Draft) -> None:
    """The word `auto` stands for the default of the preset that the config is closest to."""
    keys = [key for key in DERIVED_KEYS if draft.get(key) == "auto"]
    if not keys:
        return
    model = draft.config.model
    name = closest_preset(getattr(target_of(model), "family", ""), to_plain(model))
    if not name:
        raise ConfigError(f"{keys[0]} is 'auto', but this model has no preset to take the value from.")

    preset = load_preset(name)
    preset_defaults = take_defaults(preset)
    for key in keys:
        value = to_plain(OmegaConf.select(preset, key))
        if value is not None:
            draft.apply([Change(key, value, f"This is the default of {name}.")])
        if key in preset_defaults:
            draft.defaults[key] = preset_defaults[key]


def _folder_beside_theirs(draft: Draft) -> list[Change]:
    """detectron2's script and memdet both write config.yaml, log.txt and metrics.json, so they share no folder."""
    theirs = Path(str(draft.get("train.output_dir"))).expanduser()
    if not has_detectron2_config(theirs):
        return []
    ours = theirs / OWN_FOLDER
    reason = f"{theirs} holds a run of detectron2's own, which is left as it is. This one goes to {ours}."
    return [Change("train.output_dir", str(ours), reason, announce=True)]
