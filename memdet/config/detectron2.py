"""Configs written for detectron2's lazyconfig_train_net.py: what they set is kept, and memdet's keys are added."""

import logging
from collections.abc import Collection

from omegaconf import DictConfig, OmegaConf

from memdet.config.draft import Change
from memdet.config.lazy import TARGET, arguments_of
from memdet.errors import ConfigError

CALLS = ("model", "dataloader.train", "optimizer", "optimizer.params", "lr_multiplier")
# The keys that only memdet's presets have, each with what takes its place in a detectron2 config.
PRESET_KEYS = {
    "train.image_size": "the augmentations of dataloader.train.mapper and dataloader.test.mapper set the size",
    "train.tile_size": "dataloader.train.mapper decides what the model sees. For tiles, use a --preset",
    "train.freeze_blocks": "the model's own arguments, such as freeze_at, say what is frozen",
    "train.compile": "the model runs as it is written",
}
AUGMENTATIONS = "dataloader.train.mapper.augmentations"
# The names under which --data is registered with detectron2, and the keys that take them.
NAMES = {"train": "memdet_train", "val": "memdet_val"}
NAME_KEYS = {"train": "dataloader.train.dataset.names", "val": "dataloader.test.dataset.names"}
EVERY_CHECKPOINT = 10**6
OWN_FOLDER = "memdet"  # where a run goes within a folder that holds a run of detectron2's own

logger = logging.getLogger(__name__)


def require_calls(config: DictConfig, source: object) -> None:
    """Refuse a config that lacks something that detectron2's own script would need too."""
    for key in CALLS:
        node = OmegaConf.select(config, key)
        if not (isinstance(node, DictConfig) and TARGET in node):
            raise ConfigError(
                f"{source}: `model` is not one of memdet's, so {key} must be a lazy call, as in detectron2."
            )
    if "total_batch_size" not in config.dataloader.train:
        raise ConfigError(f"{source} does not set dataloader.train.total_batch_size, the images in a step.")


def in_our_terms(config: DictConfig, defaults: DictConfig) -> list[Change]:
    """Return the changes with which their values mean to memdet what they mean to detectron2."""
    _note_unread_keys(config, defaults)
    train = config.train
    changes = []
    if "lr" not in config.optimizer:
        rate = arguments_of(config.optimizer).get("lr")
        changes.append(Change("optimizer.lr", rate, "This is the optimizer's own default."))
    if OmegaConf.select(train, "amp.enabled") is True:
        changes.append(Change("train.amp.enabled", "auto", "detectron2's mixed precision is for a GPU alone."))
    if "checkpointer" in train and train.checkpointer.get("max_to_keep") is None:
        reason = "detectron2 keeps every checkpoint unless it is given a limit."
        changes.append(Change("train.checkpointer.max_to_keep", EVERY_CHECKPOINT, reason))
    if train.get("seed") in (None, -1):
        changes.append(Change("train.seed", 0, "A run needs a fixed seed, so that it can be resumed."))
    return changes


def own_defaults(defaults: DictConfig) -> DictConfig:
    """Turn the defaults of memdet's presets, in place, into those of a detectron2 config."""
    defaults.train.merge_with({"init_checkpoint": "", "image_size": None, "tile_size": None, "amp": {"enabled": False}})
    defaults.dataloader.train = {"num_workers": 0}
    return defaults


def refuse_preset_keys(config: DictConfig, given: Collection[str]) -> None:
    """Refuse an override that would do nothing. If the config has the key itself, the rest of it may refer to it."""
    for key, instead in PRESET_KEYS.items():
        if key in given and not OmegaConf.select(config, key):
            raise ConfigError(f"{key} is a key of memdet's presets. In a detectron2 config, {instead}.")


def _note_unread_keys(config: DictConfig, defaults: DictConfig) -> None:
    """They are not refused, since the user's own script may give them a meaning."""
    known = [*defaults.train, "ddp"]
    unread = [f"train.{name!s}" for name in config.train if name not in known]
    if unread:
        logger.info("Nothing in memdet reads %s.", ", ".join(unread))
    for key in PRESET_KEYS:
        if OmegaConf.select(config, key):
            logger.info("memdet does not act on %s.", key)
