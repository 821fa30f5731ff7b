"""A run's config.yaml as a config again. It is data from anywhere, so it can name only a few known things to call."""

import inspect
import logging
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from memdet.config.lazy import TARGET, as_config, dotted_name, target_of
from memdet.config.received import blaming, receive
from memdet.config.selection import Selection, resolve
from memdet.data import transforms
from memdet.data.augmentation.base import BaseAugmentation
from memdet.data.options import DatasetOptions
from memdet.engine import schedule
from memdet.engine.optimizer import parameter_groups
from memdet.errors import ConfigError
from memdet.jobs.architecture import why_unbuildable
from memdet.models import model_class
from memdet.runs.description import DETECTRON2_FAMILY, RunDescription
from memdet.runs.layout import CONFIG_FILE

# The file holds values where the config held references. These come back, so that an override reaches both ends.
REFERENCES = {
    "lr_multiplier.max_iter": "train.max_iter",
    "optimizer.params.base_lr": "optimizer.lr",
    "model.image_size": "train.image_size",
    "dataloader.train.augmentation.image_size": "train.image_size",
}
LOCAL_TRACKER = "tensorboard"  # it only writes into the run's folder
WAY_OUT = "To resume it, repeat its --config-file."

Place = tuple[str, ...]  # the parts of a key. A name in the file may itself hold a dot.

logger = logging.getLogger(__name__)


def stored_config(folder: Path, description: RunDescription, given: Collection[str] = ()) -> DictConfig:
    """`given` has the keys that the command sets."""
    if description.family == DETECTRON2_FAMILY:
        raise ConfigError(f"{folder} was trained from a detectron2 config. {WAY_OUT}")
    file = folder / CONFIG_FILE
    stored = deepcopy(description)
    _drop_what_the_user_must_name(stored, given)

    config = as_config({})
    calls = _allowed_calls(description.family)
    _rebuild(config, stored.config, (), calls, file)
    with blaming(file):
        _check(config, calls, given)

    for key, source in REFERENCES.items():
        if (value := OmegaConf.select(config, key)) is not None and value == OmegaConf.select(config, source):
            OmegaConf.update(config, key, f"${{{source}}}")
    return config


def _drop_what_the_user_must_name(run: RunDescription, given: Collection[str]) -> None:
    """A folder cannot show who wrote it, so it starts no code and sends nothing off the machine."""
    train = run.setting("train")
    if train.pop("callbacks", None):
        logger.warning("A run does not store its train.callbacks. To have them again, repeat its --config-file.")

    named = train.get("loggers") or []
    trackers = [str(name).strip().lower() for name in (named if isinstance(named, list) else str(named).split(","))]
    remote = [name for name in trackers if name not in (LOCAL_TRACKER, "none")]
    if remote:
        train["loggers"] = [name for name in trackers if name == LOCAL_TRACKER]
    if remote and "train.loggers" not in given:
        logger.warning(
            "This run logged to %s, which a run's folder cannot turn on. To go on logging there, add train.loggers=%s.",
            " and ".join(remote),
            ",".join(trackers),
        )
    train.pop("log_images", None)

    augmentation = run.setting("dataloader", "train", "augmentation")
    if "extra" in augmentation:  # the user's transform is code: resuming asks for it, and scoring needs none
        augmentation["extra"] = None


def _allowed_calls(family: str) -> dict[Place, list[Any]]:
    """Return the only places at which a stored config calls anything, and what each of them may call."""

    def subclasses_in(module: Any, base: type) -> list[type]:
        return [item for _, item in inspect.getmembers(module, inspect.isclass) if base in item.__mro__[1:]]

    schedules = [
        function
        for name, function in inspect.getmembers(schedule, inspect.isfunction)
        if function.__module__ == schedule.__name__ and not name.startswith("_")
    ]
    return {
        ("model",): [model_class(family)],
        ("dataloader", "train", "augmentation"): subclasses_in(transforms, BaseAugmentation),
        ("optimizer",): subclasses_in(torch.optim, torch.optim.Optimizer),
        ("optimizer", "params"): [parameter_groups],
        ("lr_multiplier",): schedules,
    }


def _rebuild(node: DictConfig, stored: Any, place: Place, calls: dict[Place, list[Any]], file: Path) -> None:
    """Fill `node`, the group at `place`. The groups that lead to a call are made here; all else is received as data."""
    key = ".".join(place)
    if not isinstance(stored, dict):
        raise ConfigError(f"{file}: {key} is missing, or is not a group of settings.")
    values = dict(stored)
    if place in calls:
        target = values.pop(TARGET, None)
        if target not in [dotted_name(allowed) for allowed in calls[place]]:
            raise ConfigError(f"{file} names {target} as its {key}, which memdet does not run from there. {WAY_OUT}")
        node[TARGET] = target

    depth = len(place)
    inner_groups = dict.fromkeys(call[depth] for call in calls if len(call) > depth and call[:depth] == place)
    for name in inner_groups:
        node[name] = {}
        _rebuild(node[name], values.pop(name, None), (*place, name), calls, file)
    for name, value in values.items():
        receive(node, {name: value}, file, key)


def _check(config: DictConfig, calls: Collection[Place], given: Collection[str]) -> None:
    """Make the checks that any config meets later, while it is still known that the values are the file's."""
    for key in (".".join(place) for place in calls):
        call = OmegaConf.select(config, key)
        signature = inspect.signature(target_of(call))
        names = [name for name in call if name != TARGET]
        names += ["model"] if key == "optimizer.params" else []  # which the trainer gives it
        try:
            signature.bind(**dict.fromkeys(names))
        except TypeError as error:
            raise ConfigError(f"{key} does not have the arguments of {call[TARGET]}: {error}.") from None

    if fault := why_unbuildable(config.model):
        raise ConfigError(fault)

    dataset = config.dataloader.get("dataset")
    if not isinstance(dataset, DictConfig):
        raise ConfigError("dataloader.dataset is missing, or is not a group of settings.")
    DatasetOptions.of({name: dataset[name] for name in dataset if f"dataloader.dataset.{name!s}" not in given})
    resolve(Selection(), base=("its config", deepcopy(config)))
