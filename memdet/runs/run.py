"""A trained model in its run folder."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from memdet.errors import ConfigError, InputError, MemdetError, WeightsError
from memdet.files import replacing
from memdet.models import registered_name
from memdet.models.protocol import DetectionModel
from memdet.runs.description import DETECTRON2_FAMILY, RunDescription, recorded_sections
from memdet.runs.layout import CONFIG_FILE, WEIGHTS_FILES
from memdet.runs.own_class import called_arguments, trained_class


def describe_run(
    folder: Path,
    model: nn.Module,
    classes: Sequence[str],
    config: Mapping[str, Any],
    precision: str | None = None,
    **facts: Any,
) -> None:
    """Write the run's config.yaml. `facts` are further fields of `RunDescription`."""
    family, arguments = DETECTRON2_FAMILY, {}
    if isinstance(model, DetectionModel):
        family, arguments = registered_name(type(model)), model.arguments
    RunDescription(
        family=family,
        arguments=arguments,
        classes=list(classes),
        trained_on=next(model.parameters()).device.type,
        precision=precision,
        config=recorded_sections(config),
        **facts,
    ).write(folder)


def save_weights(path: Path, state_dict: Mapping[str, Tensor]) -> None:
    """Write a safetensors file, or leave `path` as it was."""
    tensors, storages = {}, set()
    for name, tensor in state_dict.items():
        if tensor.is_floating_point() and not torch.isfinite(tensor).all():
            raise MemdetError(f"{path} was not written: '{name}' holds NaN or infinite values.")
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        if storage in storages:  # safetensors refuses tensors that share their memory
            tensor = tensor.clone()
        tensors[name] = tensor
        storages.add(storage)
    try:
        with replacing(path) as partial:
            partial.touch()
            usual_mode = partial.stat().st_mode
            save_file(tensors, partial, metadata={"format": "pt"})
            partial.chmod(usual_mode)  # safetensors leaves a file that only its owner can read
    except (OSError, SafetensorError) as error:
        raise MemdetError(f"{path} could not be written: {error}") from error


@dataclass(frozen=True)
class Run:
    """A run folder, and the weights chosen from it."""

    folder: Path
    description: RunDescription
    weights_path: Path

    @classmethod
    def open(cls, path: str | os.PathLike[str], weights: str | None = None) -> "Run":
        """Open a run folder, or a weights file in one. Unless told, take the best weights, else the final ones."""
        path = Path(path).expanduser()
        if not path.exists():
            raise InputError(f"{path}: there is no such run folder or weights file.")
        if path.is_dir():
            return cls(path, RunDescription.read(path), _choose_weights(path, weights))
        if path.suffix != ".safetensors":
            raise InputError(f"{path} is neither a run folder nor a .safetensors file in one.")
        if weights is not None and path.name != WEIGHTS_FILES.get(weights):
            raise InputError(f"{path} already names the weights. To take the {weights} ones, give the run's folder.")
        return cls(path.parent, RunDescription.read(path.parent), path)

    @property
    def classes(self) -> list[str]:
        return list(self.description.classes)

    @property
    def choice(self) -> str | None:
        """Say whether these are the best or the final weights; None for another file."""
        choices = {name: choice for choice, name in WEIGHTS_FILES.items()}
        return choices.get(self.weights_path.name)

    def setting(self, *keys: str) -> dict[str, Any]:
        return self.description.setting(*keys)

    def load_model(self, changes: Mapping[str, Any] | None = None) -> DetectionModel:
        """Rebuild the trained model, with any `changes` to its arguments, on the CPU and in eval mode."""
        described_in = self.folder / CONFIG_FILE
        cls = trained_class(self.description, self.folder)
        arguments = {**called_arguments(self.description), **(changes or {})}
        try:
            model = cls(**arguments)
        except (MemdetError, TypeError, ValueError, KeyError, RuntimeError) as error:
            is_about_a_change = any(f"model.{name} " in str(error) for name in changes or ())
            if isinstance(error, ConfigError) and is_about_a_change:
                raise
            raise InputError(f"{described_in} does not describe a model that memdet can build: {error}") from error
        if model.arguments["num_classes"] != len(self.classes):
            counts = f"names {len(self.classes)} classes, but its model has {model.arguments['num_classes']}"
            raise InputError(f"{described_in} {counts}.")
        try:
            tensors = load_file(self.weights_path)
        except (OSError, SafetensorError) as error:
            raise WeightsError(f"{self.weights_path} is damaged or was not copied whole: {error}") from error
        differences = describe_differences(model.state_dict(), tensors)
        if differences:
            raise WeightsError(f"{self.weights_path} was not made for the model in {described_in}: {differences}.")
        model.load_state_dict(tensors)
        return model.eval()


def describe_differences(expected: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    """Say how two sets of named arrays differ in names and shapes; nothing if they do not."""
    shared = [name for name in expected if name in found]
    kinds = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "of another shape": [name for name in shared if tuple(expected[name].shape) != tuple(found[name].shape)],
    }
    return "; ".join(f"{len(names)} tensors {kind}, such as '{names[0]}'" for kind, names in kinds.items() if names)


def _choose_weights(folder: Path, weights: str | None) -> Path:
    if weights is not None and weights not in WEIGHTS_FILES:
        raise InputError(f"A run's weights are 'best' or 'final', not {weights!r}.")
    names = [WEIGHTS_FILES[weights]] if weights else list(WEIGHTS_FILES.values())
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise WeightsError(
        f"{folder} has no {' or '.join(names)}. Training writes the best weights after an evaluation and the final "
        "ones at its end; `memdet train --resume` carries on a run that was stopped."
    )
