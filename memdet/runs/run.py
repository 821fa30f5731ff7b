"""A trained model in its run folder."""

import logging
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
from memdet.runs.checkpoints import last_whole_checkpoint, read_weights
from memdet.runs.description import DETECTRON2_FAMILY, RunDescription, recorded_sections
from memdet.runs.layout import CONFIG_FILE, WEIGHTS_FILES, checkpoints_in
from memdet.runs.own_class import called_arguments, trained_class
from memdet.runs.stopped import is_finished

LAST = "last"  # beside the keys of WEIGHTS_FILES: the weights in the last checkpoint

logger = logging.getLogger(__name__)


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
        """Open a run folder, or a weights file or a checkpoint in one.

        Unless told, take the best weights, else the final ones, else those in the last checkpoint.
        """
        path = Path(path).expanduser()
        if not path.exists():
            raise InputError(f"{path}: there is no such run folder or weights file.")
        if path.is_dir():
            run = cls(path, RunDescription.read(path), _choose_weights(path, weights))
            run._say_if_unfinished()
            return run
        if path.suffix != ".safetensors" and path not in checkpoints_in(path.parent).values():
            raise InputError(f"{path} is neither a run folder, nor a .safetensors file or a checkpoint in one.")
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
        tensors, averages = self._read_tensors()
        differences = describe_differences(model.state_dict(), tensors)
        # Training validates and saves the average of the weights, if it keeps one. It has no frozen parameters.
        by_name = dict(model.named_parameters()) | model.state_dict(keep_vars=True)
        averaged = {name: by_name[name] for name in averages if name in by_name}
        differences = differences or describe_differences(averaged, averages)
        if differences:
            raise WeightsError(f"{self.weights_path} was not made for the model in {described_in}: {differences}.")
        model.load_state_dict(tensors)
        for name, average in averages.items():
            averaged[name].detach().copy_(average)
        return model.eval()

    @property
    def is_checkpoint(self) -> bool:
        return self.weights_path.suffix != ".safetensors"

    def _read_tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the weights, and the moving averages that a checkpoint may hold of some of them."""
        if self.is_checkpoint:
            return read_weights(self.weights_path)
        try:
            return load_file(self.weights_path), {}
        except (OSError, SafetensorError) as error:
            raise WeightsError(f"{self.weights_path} is damaged or was not copied whole: {error}") from error

    def _say_if_unfinished(self) -> None:
        last_step = max(checkpoints_in(self.folder), default=None)
        if last_step is None or is_finished(self.folder):
            return
        if self.is_checkpoint:
            which = "These are the weights in its last checkpoint, for which validation has chosen no threshold."
        else:
            which = (
                f"These are its {self.choice} weights so far. --weights last takes the checkpoint of step {last_step}."
            )
        logger.warning("The run in %s has not finished. %s", self.folder, which)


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
    if weights not in (None, LAST, *WEIGHTS_FILES):
        raise InputError(f"A run's weights are 'best', 'final' or 'last', not {weights!r}.")
    names = [name for choice, name in WEIGHTS_FILES.items() if weights in (None, choice)]
    for name in names:
        if (folder / name).is_file():
            return folder / name

    if weights in (None, LAST):
        checkpoint = last_whole_checkpoint(folder)
        if checkpoint:
            return checkpoint
        names.append("checkpoint")
    message = (
        f"{folder} has no {' or '.join(names)}. Training writes the best weights after an evaluation, and the final "
        "ones at its end. `memdet train --resume` carries on a run that was stopped."
    )
    if weights in WEIGHTS_FILES and checkpoints_in(folder):
        message += " To try its last checkpoint, give --weights last."
    raise WeightsError(message)
