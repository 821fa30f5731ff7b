"""Configs written for detectron2's lazyconfig_train_net.py: what they set is kept, and memdet's keys are added."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from memdet.config.lazy import TARGET, arguments_of, literal
from memdet.errors import ConfigError
from memdet.runs.layout import has_detectron2_config

CALLS = ("model", "dataloader.train", "optimizer", "optimizer.params", "lr_multiplier")
PRESET_KEYS = {
    "train.image_size": "the augmentations of dataloader.train.mapper and dataloader.test.mapper set the size",
    "train.tile_size": "dataloader.train.mapper decides what the model sees. For tiles, use a --preset",
    "train.freeze_blocks": "the model's own arguments, such as freeze_at, say what is frozen",
    "train.compile": "the model runs as it is written",
}
AUGMENTATIONS = "dataloader.train.mapper.augmentations"
EVERY_CHECKPOINT = 10**6
OWN_FOLDER = "memdet"

logger = logging.getLogger(__name__)


def adopt(config: DictConfig, defaults: DictConfig, source: object) -> None:
    """Put their values into memdet's terms, and turn `defaults` into those for such a config."""
    for key in CALLS:
        node = OmegaConf.select(config, key)
        if not (isinstance(node, DictConfig) and TARGET in node):
            raise ConfigError(
                f"{source}: `model` is not one of memdet's, so {key} must be a lazy call, as in detectron2."
            )
    if "total_batch_size" not in config.dataloader.train:
        raise ConfigError(f"{source} does not set dataloader.train.total_batch_size, the images in a step.")
    if "lr" not in config.optimizer:
        config.optimizer.lr = arguments_of(config.optimizer).get("lr")

    train = config.train
    if OmegaConf.select(train, "amp.enabled") is True:
        train.amp.enabled = "auto"  # theirs is for CUDA alone
    if "checkpointer" in train and train.checkpointer.get("max_to_keep") is None:
        train.checkpointer.max_to_keep = EVERY_CHECKPOINT
    if train.get("seed") in (None, -1):
        train.seed = 0
    unread = [f"train.{key!s}" for key in train if key not in [*defaults.train, "ddp"]]
    if unread:
        logger.info("Nothing in memdet reads %s.", ", ".join(unread))
    # Their own script may give these a meaning, and the rest of the config may refer to them.
    for key in PRESET_KEYS:
        if OmegaConf.select(config, key):
            logger.info("memdet does not act on %s.", key)

    defaults.train.merge_with({"init_checkpoint": "", "image_size": None, "amp": {"enabled": False}})
    defaults.dataloader.train = {"num_workers": 0}


def refuse_preset_keys(config: DictConfig, changes: Mapping[str, Any]) -> None:
    for key, instead in PRESET_KEYS.items():
        if key in changes and not OmegaConf.select(config, key):
            raise ConfigError(f"{key} is a key of memdet's presets. In a detectron2 config, {instead}.")


def step_aside(config: DictConfig) -> None:
    """Their script and memdet both write config.yaml, log.txt and metrics.json, so they cannot share a folder."""
    folder = Path(str(config.train.output_dir)).expanduser()
    if not has_detectron2_config(folder):
        return
    config.train.output_dir = literal(str(folder / OWN_FOLDER))
    logger.info(
        f"{folder} holds a run of detectron2's own, which is left as it is. This one goes to {folder / OWN_FOLDER}."
    )
