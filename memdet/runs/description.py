"""The schema of a run's config.yaml: plain data, from which a model is rebuilt without running anyone's code."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from memdet import __version__
from memdet.data.images.levels import PixelRule
from memdet.data.options import DEFAULTS
from memdet.errors import InputError
from memdet.files import write_text
from memdet.runs.layout import CONFIG_FILE, FORMAT_VERSION, unwritable
from memdet.runs.migrate import add_later_keys

CONFIG_SECTIONS = ("model", "dataloader", "optimizer", "lr_multiplier", "train")
DETECTRON2_FAMILY = "detectron2"
GROUPS = (dict, list, tuple)
MOST_VALUES, MOST_LEVELS = 1_000_000, 32  # far above those of any real run


@dataclass(frozen=True, kw_only=True)
class RunDescription:
    """A new field needs a default that leaves older runs as they were."""

    format_version: int = FORMAT_VERSION
    memdet_version: str = __version__
    family: str
    arguments: dict[str, Any]  # of the model's constructor
    classes: list[str]
    trained_on: str | None = None  # cpu or cuda
    precision: str | None = None  # the one that ran; release 0.1.0 did not record it
    # In the training images' own pixels: the longer side that nine in ten stay within, and the longest object's.
    image_side: int | None = None
    longest_object: int | None = None
    config: dict[str, Any] = field(default_factory=dict)  # its sections stand at the top level of the file

    @classmethod
    def read(cls, folder: Path, allow_detectron2: bool = False) -> "RunDescription":
        """With `allow_detectron2`, also read that of a run whose model cannot be rebuilt from it."""
        path = folder / CONFIG_FILE
        if not path.is_file():
            inner = sorted(found.parent for found in folder.glob(f"*/{CONFIG_FILE}"))
            hint = f" Did you mean {inner[-1]}?" if inner else ""
            raise InputError(f"{folder} is not a run folder: it has no {CONFIG_FILE}.{hint}")
        try:
            stored = yaml.safe_load(path.read_bytes())
        except (OSError, yaml.YAMLError, RecursionError, ValueError) as error:
            raise InputError(f"{path} is damaged, or is not plain data: {' '.join(str(error).split())}") from error
        _check(path, stored, allow_detectron2)
        _require_bounded(path, stored)
        known: dict[str, Any] = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known["config"] = recorded_sections(stored)
        description = cls(**known)
        add_later_keys(
            description.config, description.format_version, is_detectron2=description.family == DETECTRON2_FAMILY
        )
        if dataset := description.setting("dataloader", "dataset"):
            # Release 0.1.0 had fewer keys, and its own rules for pixels, splits and classes.
            rules = () if description.family == DETECTRON2_FAMILY else ("levels", "splits", "class_list")
            older = asdict(DEFAULTS) | dict.fromkeys(rules, "legacy")
            dataset |= {key: value for key, value in older.items() if key not in dataset}
        description.setting("train").setdefault("tile_size", None)
        return description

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
            group = group[key] if isinstance(group.get(key), dict) else {}
        return group


def recorded_sections(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's sections as config.yaml holds them."""
    return {name: _plain(config[name]) for name in CONFIG_SECTIONS if name in config}


def _check(path: Path, stored: Any, allow_detectron2: bool) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so `memdet train` did not write it, or it is damaged.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and memdet {__version__} reads up to {FORMAT_VERSION}. Upgrade memdet."
        )
    if stored.get("family") == DETECTRON2_FAMILY and not allow_detectron2:
        raise InputError(
            f"{path.parent} was trained from a detectron2 config, and only that config's code can rebuild its model. "
            f"If you trust it: memdet train --config-file FILE --eval-only --weights {path.parent}"
        )
    for key, kind in (("family", str), ("arguments", dict), ("classes", list)):
        if not isinstance(stored.get(key), kind):
            raise InputError(f"{path} is damaged: '{key}' is missing or is not a {kind.__name__}.")
    sizes = {key: stored.get(key) for key in ("image_side", "longest_object")}
    sizes["tile_size"] = stored["train"].get("tile_size") if isinstance(stored.get("train"), dict) else None
    for key, size in sizes.items():
        if size is not None and stored["family"] != DETECTRON2_FAMILY and (type(size) is not int or size < 1):
            raise InputError(f"{path} is damaged: '{key}' is not a number of pixels.")
    if not all(isinstance(name, str) for name in stored["classes"]):
        raise InputError(f"{path}: every name in 'classes' must be text. Put quotes around numbers.")


def _require_bounded(path: Path, stored: Any) -> None:
    """YAML's aliases let a few lines stand for billions of values, or contain themselves."""
    level, count = [stored], 0
    for _ in range(MOST_LEVELS):
        groups = [node.values() if isinstance(node, dict) else node for node in level if isinstance(node, GROUPS)]
        count += sum(map(len, groups))
        if not groups:
            return
        if count > MOST_VALUES:
            break
        level = [child for group in groups for child in group]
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
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
