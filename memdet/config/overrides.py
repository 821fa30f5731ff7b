"""KEY=VALUE overrides. A key must exist, so that a misspelt one cannot be accepted and do nothing."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memdet.config.defaults import DERIVED_KEYS, is_reference
from memdet.config.hints import nearest_key
from memdet.config.kinds import exact_types, kind_of
from memdet.config.lazy import ANY_KEYWORD, TARGET, arguments_of, literal
from memdet.data.augmentation.custom import EXTRA_KEY
from memdet.data.options import DatasetOptions
from memdet.errors import ConfigError
from memdet.validation import checked

FLAGS = {
    "dataloader.train.total_batch_size": "--batch-size",
    "train.micro_batch_size": "--micro-batch",
    "train.init_checkpoint": "--weights",
    "dataloader.dataset.source": "--data",
    "dataloader.dataset.val_data": "--val-data",
    "train.gpu": "--gpu",
    "train.epochs": "--epochs",
    "train.hours": "--hours",
    "optimizer.lr": "--lr",
    "train.image_size": "--image-size",
    "train.device": "--device",
    "train.output_dir": "--output",
}
CLASSES = "dataloader.dataset.classes"
VAL_DATA = "dataloader.dataset.val_data"
PAIRS = ("dataloader.train.augmentation.horizontal_pairs", "dataloader.train.augmentation.vertical_pairs")
SOURCES = ("dataloader.dataset.source", VAL_DATA)
PATH_KEYS = ("train.output_dir", "train.init_checkpoint", *SOURCES)
# `Settings` and `DatasetOptions` know the exact types of the keys that begin so.
TYPED_ELSEWHERE = ("train.", "dataloader.dataset.", "dataloader.train.num_workers")
# Other toolkits' names for keys of ours, which a call that takes any keyword would swallow.
NEVER_ARGUMENTS = frozenset(
    {"batch_size", "ims_per_batch", "learning_rate", "base_lr", "img_size", "imgsz", "names", "weights"}
    | {"use_act_checkpoint", "gradient_checkpointing", "gradient_accumulation_steps", "batch", "workers", "lr0"}
)
WORDS = {"true": True, "false": False, "null": None}


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by key. `overrides` is "KEY=VALUE" texts, or a dict whose values are Python's already."""
    if isinstance(overrides, Mapping):
        return {key: _paths_as_text(key, value) for key, value in overrides.items()}
    if isinstance(overrides, str):
        overrides = [overrides]

    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip()
        if not equals or not key:
            raise ConfigError(
                f"'{override}' is not an override. Write KEY=VALUE with no spaces, as in train.epochs=12."
            )
        parsed[key] = _parse_for_key(key, text)
    return parsed


def apply_override(config: DictConfig, key: str, value: Any, is_detectron2: bool = False) -> None:
    """Set a key. In a detectron2 config, an argument that a call leaves at its default counts as a key too."""
    group, name = _locate(config, key)
    if is_detectron2 and not _holds(group, name) and _takes_argument(group, str(name)):
        group[name] = None
    if not _holds(group, name):
        raise ConfigError(f"Unknown key '{key}'.{_suggestion(config, key, is_detectron2)}")

    if key == EXTRA_KEY or (key == VAL_DATA and value is None):
        _replace(group, name, value)
    elif key == CLASSES:
        _replace(group, name, literal(DatasetOptions(classes=value).classes))
    elif key in PAIRS or (key in PATH_KEYS and value is not None and not _is_reference(config, value)):
        _replace(group, name, literal(value))
    else:
        _check_override(group, name, key, value, is_detectron2)
        try:
            OmegaConf.update(config, key, value, merge=isinstance(value, Mapping))
            group[name]  # a reference that leads nowhere fails here, where the key is known
        except OmegaConfBaseException as error:
            raise ConfigError(f"{key} cannot be {value!r}: {str(error).splitlines()[0]}") from error


def refuse_unknown_keys(config: DictConfig, known: DictConfig, source: object) -> None:
    """Refuse what a file sets beside the keys of `known`, since nothing would read it. Lazy calls check their own."""

    def check(group: Any, allowed: Any, group_key: str) -> None:
        if not (isinstance(group, DictConfig) and isinstance(allowed, DictConfig)):
            return
        for name in group:
            key = f"{group_key}.{name!s}"
            if name not in list(allowed):
                raise ConfigError(f"{source}: unknown key '{key}'.{_suggestion(known, key)}")
            if isinstance(allowed.get(name), DictConfig):
                check(group.get(name), allowed[name], key)

    for section in known:
        check(config.get(section), known[section], str(section))


def _parse_for_key(key: str, text: str) -> Any:
    value = _parse_value(text)
    if value is None and key in (CLASSES, VAL_DATA, *PAIRS):
        return None
    if key == CLASSES or (key in PAIRS and value != "auto"):
        return _parse_names(text)
    if key in SOURCES and re.fullmatch(r"\[.*\]", text) and not os.path.exists(text):
        return _paths_as_text(key, _parse_names(text))
    if key in PATH_KEYS and not isinstance(value, str):
        return text  # a folder may be called 007
    return value


def _parse_value(text: str) -> Any:
    """Read a Python literal, else a list or a map as YAML writes it. Anything else is text."""
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a Windows path is full of escapes that Python warns about
            value = ast.literal_eval(text)
        return list(value) if isinstance(value, tuple) else value
    except (ValueError, SyntaxError):
        pass
    if not text.startswith(("[", "{")):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _parse_names(text: str) -> Any:
    """Read `[a, b]`, `a,b` or `{a: b, c: null}`. Names stay as they are typed, even `no` and `007`."""
    bracketed = text.strip()
    if bracketed.startswith("("):
        bracketed = f"[{bracketed[1:-1]}]"
    elif not bracketed.startswith(("[", "{")):
        bracketed = f"[{bracketed}]"
    try:
        return _names_in(yaml.compose(bracketed, yaml.BaseLoader))
    except (yaml.YAMLError, AttributeError):
        raise ConfigError(
            f"{text} is not a list such as [a, b], or a map such as {{a: b}}. Put odd names in quotes."
        ) from None


def _names_in(node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_names_in(item) for item in node.value]

    names = {}
    for key_node, value_node in node.value:
        if value_node.value:
            old, new = key_node.value, _names_in(value_node)
        else:  # YAML wants a space after the colon, at which a shell would split
            old, _, new = key_node.value.partition(":")
        is_quoted = bool(getattr(value_node, "style", None))
        if new in ("null", "None", "~") and not is_quoted:
            new = None
        names[str(old)] = new
    return names


def _paths_as_text(key: str, value: Any) -> Any:
    if key in SOURCES and isinstance(value, list | tuple | ListConfig):
        paths = [_paths_as_text("", path) for path in value]
        return paths[0] if len(paths) == 1 else paths
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _locate(config: DictConfig, key: str) -> tuple[Any, str | int]:
    """Return the group that would hold a key such as `a.b[0].c`, or None if there is none, and the key's last part."""
    words = re.findall(r"[^.\[\]]+", key) or [key]
    *parents, name = (int(word) if word.isdigit() else word for word in words)
    group: Any = config
    for parent in parents:
        if not _holds(group, parent):
            return None, name
        group = group[parent]
    return group, name


def _holds(group: Any, name: str | int) -> bool:
    if isinstance(group, ListConfig):
        return isinstance(name, int) and name < len(group)
    return isinstance(group, DictConfig) and name in list(group)


def _takes_argument(call: Any, name: str) -> bool:
    known = arguments_of(call)
    looks_misspelt = name in NEVER_ARGUMENTS or get_close_matches(name, known, cutoff=0.8)
    return name in known or (ANY_KEYWORD in known and not looks_misspelt)


def _replace(group: Any, name: str | int, value: Any) -> None:
    group[name] = None  # so that nothing of an earlier map or transform is left
    group[name] = value


def _is_reference(config: DictConfig, path: Any) -> bool:
    """`out/${train.seed}` refers to a key. A path that exists, or whose `${...}` leads nowhere, is text."""
    if not isinstance(path, str) or "${" not in path or os.path.exists(path):
        return False
    try:
        looked_up = DictConfig({"path": path}, parent=config).path
    except OmegaConfBaseException:
        return False
    return "${" not in str(looked_up)


def _check_override(group: Any, name: str | int, key: str, value: Any, is_detectron2: bool) -> None:
    """Refuse a value that cannot take the place of the one that the key has."""
    old = group[name]
    if key.endswith(".image_size") and key != "train.image_size" and OmegaConf.is_interpolation(group, name):
        raise ConfigError(f"{key} follows train.image_size, the one setting for input size. Set that instead.")
    if value is None and old is not None and not is_detectron2 and not key.startswith("train."):
        raise ConfigError(f"{key} cannot be None.")
    if isinstance(old, DictConfig):
        _check_group(key, old, value)
        return

    asks_for_default = not is_detectron2 and key in DERIVED_KEYS and value == "auto"
    is_typed_elsewhere = key.startswith(TYPED_ELSEWHERE) or name in exact_types(group)
    if value is None or asks_for_default or is_typed_elsewhere or str(value).startswith("${"):
        return
    if is_detectron2 and _is_number_or_list(old) and _is_number_or_list(value):
        return  # many of its arguments take either one number or several
    kind = kind_of(old)
    if kind is not None:
        checked(kind, value, key)


def _is_number_or_list(value: Any) -> bool:
    return kind_of(value) is float or isinstance(value, list | tuple | ListConfig)


def _check_group(key: str, group: DictConfig, value: Any) -> None:
    if isinstance(value, Mapping):
        for name in value:
            if name not in list(group):
                raise ConfigError(f"Unknown key '{key}.{name}'.")
        return
    is_optional_part = "." in key and not key.startswith("train.")  # such as the mask head of a detectron2 model
    if value is not None or not is_optional_part:
        inner = ", ".join(f"{key}.{name!s}" for name in group if name != TARGET)
        raise ConfigError(f"{key} is a group of settings. Set one of {inner}.")


def _suggestion(config: DictConfig, key: str, with_defaults: bool = False) -> str:
    nearest = nearest_key(key, list(_keys(config, with_defaults)))
    if nearest is None:
        return " docs/configs.md lists every key."
    if nearest in FLAGS:
        return f" Did you mean '{nearest}' ({FLAGS[nearest]})?"
    return f" Did you mean '{nearest}'?"


def _keys(group: DictConfig, with_defaults: bool, prefix: str = "") -> Iterator[str]:
    """Yield the keys that can be set. `with_defaults` adds the arguments that a call leaves at their default."""
    if with_defaults:
        yield from (prefix + name for name in arguments_of(group) if name not in [*group, ANY_KEYWORD])
    for name in group:
        if name == TARGET or is_reference(group, str(name)):
            continue
        child = group.get(name)
        if isinstance(child, DictConfig):
            yield from _keys(child, with_defaults, f"{prefix}{name!s}.")
        else:
            yield f"{prefix}{name!s}"
