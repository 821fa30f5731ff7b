"""A run's record, its config.yaml, as a config again.

The file is data from anywhere, so it can name only a few known things to call.
"""

import inspect
import logging
from collections.abc import Collection
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from memdet.config.completing import draft_of
from memdet.config.draft import Draft
from memdet.config.lazy import TARGET, as_config, dotted_name, target_of
from memdet.config.received import blaming, receive
from memdet.config.settings import logger_names
from memdet.data import transforms
from memdet.data.augmentation.base import BaseAugmentation
from memdet.data.augmentation.custom import EXTRA_KEY
from memdet.data.options import PREFIX
from memdet.engine import schedule
from memdet.engine.optimizer import parameter_groups
from memdet.errors import ConfigError
from memdet.runs.description import DETECTRON2_FAMILY, REFERENCES, RunDescription
from memdet.runs.layout import CONFIG_FILE
from memdet.runs.own_class import is_built_in, own_class_name, trained_class

LOCAL_TRACKER = "tensorboard"  # it only writes into the run's folder
WAY_OUT = "To resume or repeat it, give the --config-file that it was made from."

Place = tuple[str, ...]  # the parts of a key. A name in the file may itself hold a dot.
AllowedCalls = dict[Place, list[Any]]

logger = logging.getLogger(__name__)


def stored_config(folder: Path, record: RunDescription, given: Collection[str] = ()) -> DictConfig:
    """Return the config of the run in `folder`. `given` has the keys that the command sets."""
    if record.family == DETECTRON2_FAMILY:
        raise ConfigError(f"{folder} was trained from a detectron2 config. {WAY_OUT}")
    file = folder / CONFIG_FILE
    record = deepcopy(record)
    _drop_what_the_user_must_name(record, given)

    config = as_config({})
    model_class = trained_class(record, folder)
    if own_class_name(record):  # its module may go by another name in this process
        record.setting("model")[TARGET] = dotted_name(model_class)
    calls = _allowed_calls(model_class)
    _rebuild(config, record.config, (), calls, file)
    with blaming(file):
        _check(config, calls, given)

    for key, source in REFERENCES.items():  # they come back, so that an override reaches both ends
        value = OmegaConf.select(config, key)
        if value is not None and value == OmegaConf.select(config, source):
            OmegaConf.update(config, key, f"${{{source}}}")
    return config


def require_transform(folder: Path, record: RunDescription, draft: Draft, given: Collection[str]) -> None:
    """Refuse to train on without the user's own transform, if the run had one, unless the command says so."""
    if record.value(EXTRA_KEY) and EXTRA_KEY not in given and draft.get(EXTRA_KEY) is None:
        raise ConfigError(
            f"{folder} was trained with a transform of your own, {EXTRA_KEY}, and a run stores no code. To have it "
            f"again, repeat the --config-file or the override that set it. To go on without it, add {EXTRA_KEY}=None."
        )


def _drop_what_the_user_must_name(record: RunDescription, given: Collection[str]) -> None:
    """A folder cannot show who wrote it, so it starts no code and sends nothing off the machine."""
    train = record.setting("train")
    if train.pop("callbacks", None):
        logger.warning("A run does not store its train.callbacks. To have them again, repeat its --config-file.")

    trackers = logger_names(train.get("loggers"))
    remote = [name for name in trackers if name != LOCAL_TRACKER]
    if remote:
        train["loggers"] = [name for name in trackers if name == LOCAL_TRACKER]
    if remote and "train.loggers" not in given:
        logger.warning(
            "This run logged to %s, which a run's folder cannot turn on. To go on logging there, add train.loggers=%s.",
            " and ".join(remote),
            ",".join(trackers),
        )
    train.pop("log_images", None)

    augmentation = record.setting("dataloader", "train", "augmentation")
    if "extra" in augmentation:  # the user's transform is code: training asks for it, and scoring needs none
        augmentation["extra"] = None


def _allowed_calls(model_class: type) -> AllowedCalls:
    """Return the only places at which a stored config calls anything, and what each of them may call."""
    schedules = []
    for name, function in inspect.getmembers(schedule, inspect.isfunction):
        if function.__module__ == schedule.__name__ and not name.startswith("_"):
            schedules.append(function)
    return {
        ("model",): [model_class],
        ("dataloader", "train", "augmentation"): _subclasses_in(transforms, BaseAugmentation),
        ("optimizer",): _subclasses_in(torch.optim, torch.optim.Optimizer),
        ("optimizer", "params"): [parameter_groups],
        ("lr_multiplier",): schedules,
    }


def _subclasses_in(module: ModuleType, base: type) -> list[type]:
    classes = [item for _, item in inspect.getmembers(module, inspect.isclass)]
    return [item for item in classes if base in item.__mro__[1:]]


def _rebuild(node: DictConfig, stored: Any, place: Place, calls: AllowedCalls, file: Path) -> None:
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
        if place == ("model",) and not is_built_in(calls[place][0]):
            node[TARGET] = calls[place][0]  # the registered class itself, since a name would be imported

    depth = len(place)
    calls_below = [call for call in calls if len(call) > depth and call[:depth] == place]
    for name in dict.fromkeys(call[depth] for call in calls_below):
        node[name] = {}
        _rebuild(node[name], values.pop(name, None), (*place, name), calls, file)
    receive(node, values, file, key)


def _check(config: DictConfig, calls: AllowedCalls, given: Collection[str]) -> None:
    """Make the checks that any config meets later, while it is still known that the values are the file's."""
    for place in calls:
        key = ".".join(place)
        call = OmegaConf.select(config, key)
        names = [name for name in call if name != TARGET]
        if key == "optimizer.params":
            names.append("model")  # which the trainer gives it
        try:
            inspect.signature(target_of(call)).bind(**dict.fromkeys(names))
        except TypeError as error:
            raise ConfigError(f"{key} does not have the arguments of {call[TARGET]}: {error}.") from None

    trial = deepcopy(config)
    dataset = trial.dataloader.get("dataset")
    if not isinstance(dataset, DictConfig):
        raise ConfigError("dataloader.dataset is missing, or is not a group of settings.")
    for name in list(dataset):
        if f"{PREFIX}{name!s}" in given:  # an override may mend it
            del dataset[name]
    draft_of("trial", trial, "its config", is_record=True).freeze()
