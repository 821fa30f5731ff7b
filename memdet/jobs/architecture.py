"""The keys of a config that follow from the starting weights, or from the run that is resumed."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from memdet.config.architecture import (
    LIGHT_PRESET,
    Architecture,
    architecture_of,
    architecture_of_run,
    describing_file,
)
from memdet.config.lazy import TARGET, target_of, to_plain
from memdet.config.presets import ADDRESSES, PRESETS, SHORT_SIDE_RANGE, closest_preset
from memdet.config.received import blaming, receive
from memdet.config.selection import Resolved
from memdet.config.settings import Settings
from memdet.data.options import DatasetOptions
from memdet.errors import ConfigError
from memdet.models import SPECS, model_class, spec_class
from memdet.models.pretrained.sources import KEYWORDS
from memdet.runs.description import RunDescription
from memdet.runs.layout import CONFIG_FILE, checkpoints_in
from memdet.runs.weights import run_of

NOT_INHERITED = ("num_classes", "masks", *ADDRESSES)  # the first two follow the data
AUGMENTATION = "dataloader.train.augmentation"

logger = logging.getLogger(__name__)


def implied_keys(resolved: Resolved, resumed: Path | None = None) -> dict[str, Any]:
    """Return what the weights imply for the keys that nobody has set. A resumed run keeps what it began with."""
    if resolved.is_detectron2:
        return {}
    model, train = to_plain(resolved.config.model), resolved.config.train
    source = str(train.init_checkpoint)
    resumes = resumed is not None and bool(checkpoints_in(resumed))
    run = RunDescription.read(resumed, allow_detectron2=True) if resumed and resumes else run_of(source)
    began_with = run.setting("train").get("init_checkpoint") if run and resumes else source
    described_in = _describing_file(source, resumed)
    keys: dict[str, Any] = {}
    if began_with not in KEYWORDS:
        found = architecture_of_run(run, described_in) if run else architecture_of(source)
        keys = _keys_for(found, resolved, model) if found else {}
    left_out = {key for key in keys if key.startswith("model.") and key.removeprefix("model.") not in model}
    keys = {key: value for key, value in keys.items() if key in resolved.auto or key in left_out}
    if "model.short_side" in keys:
        arguments = spec_class(target_of(resolved.config.model).family)().plain() | model  # a config may leave it out
        keys |= _training_sides(resolved, keys["model.short_side"] / arguments["short_side"], run)
    if run:  # what was fitted to its data must not be chosen anew
        keys |= {f"model.{name}": value for name, value in run.arguments.items() if model.get(name) == "auto"}
    said = ", ".join(f"{key}={value}".replace(" ", "") for key, value in keys.items())
    if keys and not resumes:
        logger.info("To match %s, this run has %s.", source, said)
    return keys


def set_keys(resolved: Resolved, keys: Mapping[str, Any], resumed: Path | None = None) -> None:
    """Set keys whose values come from the starting weights' files, or from the run that is resumed."""
    if not keys:
        return
    file = _describing_file(str(resolved.config.train.init_checkpoint), resumed)
    was_buildable = why_unbuildable(resolved.config.model) is None
    for key, value in keys.items():
        group, _, name = key.rpartition(".")
        receive(OmegaConf.select(resolved.config, group), {name: value}, file, group)
        if group == "dataloader.dataset":
            with blaming(file):
                DatasetOptions.of({name: value})
    with blaming(file):
        Settings.of(resolved.config)
    if was_buildable and (fault := why_unbuildable(resolved.config.model)):
        raise ConfigError(f"{file}: {fault}")


def why_unbuildable(model: DictConfig) -> str | None:
    """Check the arguments of one of memdet's own classes, without building it."""
    kind = target_of(model)
    if getattr(kind, "family", None) not in SPECS or kind is not model_class(kind.family):
        return None
    try:
        spec_class(kind.family).of({name: value for name, value in to_plain(model).items() if name != TARGET})
    except ConfigError as error:
        return str(error)
    return None


def _describing_file(weights: str, resumed: Path | None = None) -> str:
    """Name the file that describes the model, for messages."""
    if resumed and checkpoints_in(resumed):
        return str(resumed / CONFIG_FILE)
    return describing_file(weights)


def _keys_for(found: Architecture, resolved: Resolved, model: Mapping[str, Any]) -> dict[str, Any]:
    """Weights of another preset change nothing, and are then refused, rather than overrule the name that was given."""
    arguments = dict(found.arguments)
    family = getattr(target_of(resolved.config.model), "family", "")
    preset = resolved.name
    if preset not in PRESETS:  # a config that began as one
        preset = closest_preset(family, model)
    if found.preset != preset and not (found.is_backbone and preset == LIGHT_PRESET):
        arguments = {"class_token": True} if found.is_backbone and arguments.get("class_token") else {}
    if found.is_backbone or PRESETS[found.preset] == family:
        arguments |= found.input_arguments
        # A config may leave these to their defaults.
        defaults = spec_class(family)().plain() if family in PRESETS.values() else {}
        model = {name: defaults[name] for name in found.input_arguments if name in defaults} | dict(model)
    names = [name for name in arguments if name in model and name not in NOT_INHERITED]
    changed = {name: arguments[name] for name in names if arguments[name] not in (model[name], "auto")}
    keys = {f"{'train' if name == 'image_size' else 'model'}.{name}": value for name, value in changed.items()}
    frozen = before = resolved.config.train.freeze_blocks
    depth = changed.get("depth")
    if depth and "model.depth" in resolved.auto and target_of(resolved.config.model).has_vit:
        frozen = before * depth // model["depth"]
        if found.is_backbone and "global_blocks" not in arguments:  # the last block of each quarter, as in ViTDet
            keys["model.global_blocks"] = sorted({-(-depth * quarter // 4) - 1 for quarter in range(1, 5)})
    return keys | ({"train.freeze_blocks": frozen} if frozen != before else {})


def _training_sides(resolved: Resolved, factor: float, run: RunDescription | None) -> dict[str, Any]:
    """The range of short sides in training follows the one that is tested on. A run has its own."""
    stored = run.setting(*AUGMENTATION.split(".")) if run else {}
    keys = {}
    for name in SHORT_SIDE_RANGE:
        if (key := f"{AUGMENTATION}.{name}") in resolved.auto:
            keys[key] = stored.get(name, min(round(OmegaConf.select(resolved.config, key) * factor, 4), 1.0))
    return keys
