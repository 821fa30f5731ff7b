"""A run's record, its config.yaml: plain data, from which a model is rebuilt without running anyone's code."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from memdet import __version__
from memdet.data.images.levels import PixelRule
from memdet.errors import InputError
from memdet.files import write_text
from memdet.runs.layout import CONFIG_FILE, FORMAT_VERSION, unwritable
from memdet.runs.migrate import upgrade_config, value_of

CONFIG_SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
DETECTRON2_FAMILY = "detectron2"
# A record holds values where the config held references. These are the keys that followed another, and that other.
REFERENCES = {
    "lr_multiplier.max_iter": "train.max_iter",
    "optimizer.params.base_lr": "optimizer.lr",
    "model.image_size": "train.image_size",
    "dataloader.train.augmentation.image_size": "train.image_size",
}
MOST_VALUES, MOST_LEVELS = 1_000_000, 32  # far above those of any real run


@dataclass(frozen=True, kw_only=True)
class RunDescription:
    """What config.yaml holds. A new field needs a default that leaves older runs as they were."""

    format_version: int = FORMAT_VERSION
    memdet_version: str = __version__
    family: str  # the model's registered name
    arguments: dict[str, Any]  # of the model's constructor
    classes: list[str]
    trained_on: str | None = None  # cpu or cuda
    precision: str | None = None  # the one that ran
    # These two are in the training images' own pixels.
    image_side: int | None = None  # the longer side that nine images in ten stay within
    longest_object: int | None = None
    # These two are for a model with code that is not memdet's.
    frozen_norms: list[str] = field(default_factory=list)  # the BatchNorm layers that keep pretrained statistics
    depends_on_split: bool | None = None  # whether the micro-batch is part of the recipe; None if that was not tried
    config: dict[str, Any] = field(default_factory=dict)  # its sections stand at the top level of the file

    @classmethod
    def read(cls, folder: Path, allow_detectron2: bool = False) -> "RunDescription":
        """With `allow_detectron2`, also read the record of a run whose model cannot be rebuilt from it."""
        path = folder / CONFIG_FILE
        stored = _load(path)
        _check_format(path, stored, allow_detectron2)
        _check_fields(path, stored)
        _require_bounded(path, stored)

        known: dict[str, Any] = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known["config"] = recorded_sections(stored)
        upgrade_config(known["config"], stored["format_version"], stored["family"] == DETECTRON2_FAMILY)
        return cls(**known)

    def write(self, folder: Path) -> None:
        stored = asdict(self)
        stored |= stored.pop("config")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / CONFIG_FILE, yaml.safe_dump(_plain(stored), sort_keys=False, allow_unicode=True))
        except OSError as error:
            raise unwritable(folder / CONFIG_FILE, error) from error

    @property
    def pixel_rule(self) -> PixelRule:
        dataset = self.setting("dataloader", "dataset")
        return PixelRule.of(*(dataset.get(key, "auto") for key in ("levels", "bands", "colours")))

    def setting(self, *keys: str) -> dict[str, Any]:
        """Return a group of the config that the run was trained with; an empty one if it has no such group."""
        group = self.config
        for key in keys:
            if not isinstance(group.get(key), dict):
                return {}
            group = group[key]
        return group

    def value(self, key: str) -> Any:
        """Return the value of a dotted key of that config, such as `train.seed`, or None if it has no such key."""
        return value_of(self.config, key)

    def was_trained_on(self, source: Any) -> bool:
        """`source` is a path, a name or a list of them, as `dataloader.dataset.source` takes it."""
        return _places(source) == _places(self.value("dataloader.dataset.source"))


def _places(source: Any) -> list[str]:
    sources = source if isinstance(source, list) else [source]
    return [os.path.abspath(os.path.expanduser(str(each))) for each in sources]


def recorded_sections(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's sections as config.yaml holds them."""
    return {name: _plain(config[name]) for name in CONFIG_SECTIONS if name in config}


def by_dotted_key(node: Any, key: str = "") -> dict[str, Any]:
    """Flatten recorded sections, for comparing two runs. A list of numbers stays whole."""
    if isinstance(node, list) and any(isinstance(item, Mapping | str) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return {key: without_addresses(node)}
    flat: dict[str, Any] = {}
    for name, child in node.items():
        flat |= by_dotted_key(child, f"{key}.{name}".lstrip("."))
    return flat


def without_addresses(value: Any) -> Any:
    """An object is recorded as its text, which may hold its address in memory, and that differs from run to run."""
    if isinstance(value, list):
        return [without_addresses(item) for item in value]
    if isinstance(value, str):
        return re.sub(r" at 0x[0-9a-fA-F]+", "", value)
    return value


def _load(path: Path) -> Any:
    if not path.is_file():
        message = f"{path.parent} is not a run folder: it has no {CONFIG_FILE}."
        runs_within = sorted(found.parent for found in path.parent.glob(f"*/{CONFIG_FILE}"))
        if runs_within:
            message += f" Did you mean {runs_within[-1]}?"
        raise InputError(message)
    try:
        return yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not plain data: {' '.join(str(error).split())}") from error


def _check_format(path: Path, stored: Any, allow_detectron2: bool) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise InputError(f"{path} has no format_version, so `memdet train` did not write it, or it is damaged.")
    if stored["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {stored['format_version']}, and memdet {__version__} reads up to {FORMAT_VERSION}. "
            "Upgrade memdet."
        )
    if stored.get("family") == DETECTRON2_FAMILY and not allow_detectron2:
        raise InputError(
            f"{path.parent} was trained from a detectron2 config, and only that config's code can rebuild its model. "
            f"If you trust it: memdet train --config-file FILE --eval-only --weights {path.parent}"
        )


def _check_fields(path: Path, stored: dict[str, Any]) -> None:
    for key, kind in (("family", str), ("arguments", dict), ("classes", list)):
        if not isinstance(stored.get(key), kind):
            raise InputError(f"{path} is damaged: '{key}' is missing or is not a {kind.__name__}.")
    if not all(isinstance(name, str) for name in stored["classes"]):
        raise InputError(f"{path}: every name in 'classes' must be text. Put quotes around numbers.")
    for key in ("trained_on", "precision"):
        if not isinstance(stored.get(key), str | None):
            raise InputError(f"{path} is damaged: '{key}' is not text.")
    if stored["family"] == DETECTRON2_FAMILY:
        return

    norms = stored.get("frozen_norms", [])
    if not isinstance(norms, list) or not all(isinstance(name, str) for name in norms):
        raise InputError(f"{path} is damaged: 'frozen_norms' is not a list of names.")
    if not isinstance(stored.get("depends_on_split"), bool | None):
        raise InputError(f"{path} is damaged: 'depends_on_split' is neither true nor false.")

    sizes = {key: stored.get(key) for key in ("image_side", "longest_object")}
    sizes["tile_size"] = value_of(stored, "train.tile_size")
    for key, size in sizes.items():
        if size is not None and (type(size) is not int or size < 1):
            raise InputError(f"{path} is damaged: '{key}' is not a number of pixels.")


def _require_bounded(path: Path, stored: Any) -> None:
    """YAML's aliases let a few lines stand for billions of values, or contain themselves."""
    level, count = [stored], 0
    for _ in range(MOST_LEVELS):
        groups = [node for node in level if isinstance(node, dict | list | tuple)]
        if not groups:
            return
        count += sum(map(len, groups))
        if count > MOST_VALUES:
            break
        level = []
        for group in groups:
            level += group.values() if isinstance(group, dict) else group
    raise InputError(f"{path} is damaged: it is too large, or contains itself.")


def _plain(value: Any) -> Any:
    """Return `value` as lists, dicts and scalars. What has no such form is only for reading, and becomes text."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {key if type(key) is int else str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return str(value)
