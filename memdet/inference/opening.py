"""From what a user names, which may be a run, an export, a checkpoint or a preset, to a model with its weights."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from memdet.config.architecture import architecture_of, describing_file
from memdet.config.lazy import as_config, instantiate, target_of, to_plain
from memdet.config.overrides import apply_override, parse_overrides
from memdet.config.presets import ADDRESSES, PRESETS, load_preset, split_preset
from memdet.config.received import blaming, receive, require_data
from memdet.config.selection import SECTIONS
from memdet.errors import ConfigError, InputError, WeightsError
from memdet.inference.onnx_model import OnnxModel
from memdet.models.pretrained.classes import all_classes
from memdet.models.pretrained.sources import FOLDER_FILES, Pretrained, UnreachableError, read_pretrained
from memdet.models.protocol import DetectionModel
from memdet.runs.layout import CONFIG_FILE, WEIGHTS_FILES
from memdet.runs.own_class import trained_class
from memdet.runs.run import Run
from memdet.runs.weights import with_run

Overrides = Sequence[str] | Mapping[str, Any]

PUBLISHED_WEIGHTS = "the published COCO weights"
# The arguments that only choose among what a model finds. A family has those that apply to it.
TEST_TIME_ARGUMENTS = ("score_threshold", "nms_threshold", "max_detections", "pre_nms_topk", "post_nms_topk")


@dataclass(frozen=True)
class Opened:
    model: DetectionModel | OnnxModel
    classes: Sequence[str]
    run: Run | None = None
    source: str = PUBLISHED_WEIGHTS  # what to call weights that are neither a run's nor an ONNX file's
    is_changed: bool = False  # whether overrides make a run's model predict otherwise than in its validation


def open_model(
    name: str | os.PathLike[str], weights: str | None, overrides: Overrides, device: torch.device, may_use_cpu: bool
) -> Opened:
    """Open whatever `name` is. Only an ONNX file is put on the `device`, or, with `may_use_cpu`, else on the CPU."""
    path = Path(name).expanduser()
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        if weights is not None:
            raise InputError(f"{path} holds its own weights. To take the {weights} ones, give the run's folder.")
        exported = OnnxModel(path, device, may_use_cpu)
        exported.change(_changed_arguments(exported.arguments, overrides, path))
        return Opened(exported, exported.description.classes)
    if isinstance(name, str) and not os.path.exists(path) and _is_preset(name):
        return _open_preset(name, weights, overrides)
    if weights is None:
        preset = _preset_of_checkpoint(path)
        if preset is not None:
            return _open_preset(preset, str(path), overrides)
    return _open_run(name, weights, overrides)


def _is_preset(name: str) -> bool:
    try:
        split_preset(name)
    except ConfigError:
        return False
    return True


def _preset_of_checkpoint(path: Path) -> str | None:
    """Return the preset that fits another library's checkpoint or an exported folder. A run's files have none."""
    folder = path if path.is_dir() else path.parent
    if (folder / CONFIG_FILE).exists():
        return None
    has_weights = path.is_file() or any((path / name).is_file() for name in FOLDER_FILES)
    # Safetensors without a config.json hold no settings, so the input's size and the classes would be guesses.
    is_described = (folder / "config.json").is_file() or path.suffix in (".pth", ".ckpt") or any(path.glob("*.pth"))
    if not (has_weights and is_described):
        return None
    found = architecture_of(str(path))
    if found is None or not found.arguments or found.is_backbone:
        return None
    return found.preset


def _open_run(name: str | os.PathLike[str], weights: str | None, overrides: Overrides) -> Opened:
    run = Run.open(name, weights)
    arguments = run.description.arguments
    config_file = run.folder / CONFIG_FILE
    require_data(arguments, config_file, "arguments", taken_by=trained_class(run.description, run.folder))
    changes = _changed_arguments(arguments, overrides, config_file)
    return Opened(run.load_model(changes), run.classes, run, is_changed=bool(changes))


def _open_preset(preset: str, weights: str | None, overrides: Overrides) -> Opened:
    """Build a preset's model with these weights, or else with its published COCO weights."""
    config = load_preset(preset).model
    advice = f"Give a run's folder, such as {Path('output', preset)}."
    if weights in WEIGHTS_FILES:
        raise WeightsError(f"The preset {preset} has no {weights} weights. {advice}")
    if weights:
        _follow_weights(config, weights)
    elif not config.coco_weights:
        raise WeightsError(f"The preset {preset} has no published COCO weights. {advice}")
    config.update(_changed_arguments(to_plain(config), overrides, preset))

    source = with_run(weights or config.coco_weights, target_of(config))
    try:
        pretrained = source if isinstance(source, Pretrained) else read_pretrained(source)
    except UnreachableError as error:
        raise WeightsError(f"{error} Use --weights PATH for a copy on this machine.") from error
    # Every class of the weights is kept, even one that COCO never labels, since the scores are a softmax over all.
    classes = all_classes(pretrained)

    # Without overrides, a value that the model refuses can only have come from the weights' own file.
    blame: AbstractContextManager[None] = nullcontext()
    if weights and not overrides:
        blame = blaming(describing_file(weights))
    with blame:
        model: DetectionModel = instantiate(config, num_classes=len(classes))
    model.load_pretrained(replace(pretrained, classes=classes), classes, may_reset=False)
    return Opened(model, classes, source=weights or PUBLISHED_WEIGHTS)


def _follow_weights(config: DictConfig, weights: str) -> None:
    """Give a preset's model the shape and the input that these weights were trained with."""
    found = architecture_of(weights)
    if found is None or found.is_backbone or PRESETS.get(found.preset) != target_of(config).family:
        return
    arguments = found.arguments | found.input_arguments
    known = {name: value for name, value in arguments.items() if name in config and name not in ADDRESSES}
    receive(config, known, describing_file(weights), "model")


def _changed_arguments(arguments: Mapping[str, Any], overrides: Overrides, file: object) -> dict[str, Any]:
    """Return the model's arguments that the overrides change, and refuse any that training has fixed."""
    changeable = {name: arguments[name] for name in TEST_TIME_ARGUMENTS if name in arguments}
    fixed = {*arguments, *TEST_TIME_ARGUMENTS} - changeable.keys()
    config = as_config({"model": {}})
    receive(config.model, changeable, file, "model")
    for key, value in parse_overrides(overrides).items():
        section, _, rest = key.replace("[", ".").partition(".")
        name, _, _ = rest.partition(".")
        if section in SECTIONS and (section != "model" or name in fixed):
            allowed = ", ".join(f"model.{name}" for name in changeable)
            raise ConfigError(f"{key} cannot be changed for this model after training. These can: {allowed}.")
        apply_override(config, key, value)  # which refuses an unknown key
    return {name: value for name, value in config.model.items() if value != changeable[name]}
