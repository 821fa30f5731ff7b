"""What the user chose: a preset or a config file, flags and overrides. `memdet.jobs.resolve` makes a config of it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from memdet.config.overrides import FLAGS, parse_overrides
from memdet.errors import ConfigError

SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
PathOrName = str | os.PathLike[str]


@dataclass(frozen=True)
class Selection:
    """The flags and overrides that `train` and `plan` share, under the names of their Python arguments."""

    preset: str | DictConfig | None = None  # a name, or a config that is loaded already
    config_file: PathOrName | None = None
    recipe: str | None = None
    gpu: str | float | None = None
    data: PathOrName | Sequence[PathOrName] | None = None
    val_data: PathOrName | Sequence[PathOrName] | None = None
    weights: PathOrName | None = None
    batch_size: int | None = None
    micro_batch: int | str | None = None
    overrides: Sequence[str] | Mapping[str, Any] = ()
    register: PathOrName | None = None  # a file that registers datasets
    epochs: float | None = None
    hours: float | None = None
    lr: float | None = None
    image_size: int | None = None
    device: str | None = None
    output: PathOrName | None = None

    @property
    def names_a_config(self) -> bool:
        return bool(self.preset or self.config_file)

    def changes(self) -> dict[str, Any]:
        """Return what the flags and the overrides set, by config key."""
        flagged = {}
        for key, flag in FLAGS.items():
            value = getattr(self, flag.removeprefix("--").replace("-", "_"))
            if value is not None:
                flagged[key] = value

        changes = parse_overrides(flagged)
        for key, value in parse_overrides(self.overrides).items():
            if key not in changes:
                changes[key] = value
            elif str(changes[key]) != str(value):
                raise ConfigError(f"{FLAGS[key]} {changes[key]} and {key}={value} set the same thing. Give only one.")
        return changes
