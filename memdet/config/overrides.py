"""KEY=VALUE overrides. A key must exist, so that a misspelt one cannot be accepted and do nothing."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memdet.config.defaults import DERIVED_KEYS, is_reference
from memdet.config.hints import nearest_key
from memdet.config.kinds import TAKE_AUTO
from memdet.config.lazy import ANY_KEYWORD, TARGET, arguments_of, literal
from memdet.data.augmentation.custom import EXTRA_KEY
from memdet.data.options import DatasetOptions
from memdet.errors import ConfigError

FLAGS = {
    "dataloader.train.total_batch_size": "--batch-size",
    "train.micro_batch_size": "--micro-batch",
    "train.init_checkpoint": "--weights",
    "dataloader.dataset.source": "--data",
    "dataloader.dataset.val_data": "--val-data",
    "train.gpu": "--gpu",
    "train.epochs": "--epochs",
    "optimizer.lr": "--lr",
    "train.image_size": "--image-size",
    "train.device": "--device",
    "train.output_dir": "--output",
}
CLASSES = "dataloader.dataset.classes"
PAIRS = ("dataloader.train.augmentation.horizontal_pairs", "dataloader.train.augmentation.vertical_pairs")
SOURCES = ("dataloader.dataset.source", "dataloader.dataset.val_data")
PATH_KEYS = ("train.output_dir", "train.init_checkpoint", *SOURCES)
# Other toolkits' names for keys of ours, which a call that takes any keyword would swallow.
NEVER_ARGUMENTS = frozenset(
    {"batch_size", "ims_per_batch", "learning_rate", "base_lr", "img_size", "imgsz", "names", "weights"}
    | {"use_act_checkpoint", "gradient_checkpointing", "gradient_accumulation_steps", "batch", "workers", "lr0"}
)
WORDS = {"true": True, "false": False, "null": None}


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return {key: _paths_as_text(key, value) for key, value in overrides.items()}
    parsed = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise ConfigError(
                f"'{override}' is not an override. Write KEY=VALUE with no spaces, as in train.epochs=12."
            )
        key, value = key.strip(), _parse_value(text)
        if (key == CLASSES and value is not None) or (key in PAIRS and value not in (None, "auto")):
            value = _parse_names(text)
        elif key in SOURCES and re.fullmatch(r"\[.*\]", text) and not os.path.exists(text):
            value = _paths_as_text(key, _parse_names(text))
        elif key == "dataloader.dataset.val_data" and value is None:
            pass  # takes a stored one away
        elif key in PATH_KEYS and not isinstance(value, str):
            value = text
        parsed[key] = value
    return parsed


def apply_override(config: DictConfig, key: str, value: Any, is_detectron2: bool = False) -> None:
    """Set a key. In a `is_detectron2` config, a call's argument that is left at its default counts as one too."""
    node: Any = config
    *parents, last = (int(part) if part.isdigit() else part for part in re.findall(r"[^.\[\]]+", key) or [key])
    for part in parents:
        node = node[part] if _holds(node, part) else None
    if is_detectron2 and not _holds(node, last) and _takes(node, str(last)):
        node[last] = None
    if not _holds(node, last):
        raise ConfigError(f"Unknown key '{key}'.{_suggestion(config, key, is_detectron2)}")
    if key == EXTRA_KEY:
        node[last] = None  # a transform is replaced, not merged
        node[last] = value
        return
    if key == "dataloader.dataset.val_data" and value is None:
        node[last] = None
        return
    if key in (CLASSES, *PAIRS) or (key in PATH_KEYS and value is not None and not _is_reference(config, value)):
        node[last] = None  # a map is replaced, not merged
        node[last] = literal(DatasetOptions(classes=value).classes if key == CLASSES else value)
        return
    if OmegaConf.is_interpolation(node, last) and key.endswith(".image_size") and key != "train.image_size":
        raise ConfigError(f"{key} follows train.image_size, the one setting for input size. Set that instead.")
    if value is None and node[last] is not None and not is_detectron2 and not key.startswith("train."):
        raise ConfigError(f"{key} cannot be None.")
    # Many of detectron2's arguments take one number or several.
    is_one_or_several = is_detectron2 and {_kind(node[last]), _kind(value)} == {"a number", "a list"}
    is_derived = not is_detectron2 and key in DERIVED_KEYS and value == "auto"
    if not (is_one_or_several or is_derived):
        _check_kind(key, node[last], value)
    try:
        OmegaConf.update(config, key, value, merge=isinstance(value, Mapping))
        node[last]  # a reference that leads nowhere fails here, where the key is known
    except OmegaConfBaseException as error:
        raise ConfigError(f"{key} cannot be {value!r}: {str(error).splitlines()[0]}") from error


def refuse_unknown_keys(config: DictConfig, known: DictConfig, source: object) -> None:
    """Refuse what a file sets beside the keys of `known`, since nothing would read it. Lazy calls check their own."""

    def check(node: DictConfig, allowed: DictConfig, prefix: str) -> None:
        for name in node:
            if prefix and name not in list(allowed):
                key = f"{prefix}{name!s}"
                raise ConfigError(f"{source}: unknown key '{key}'.{_suggestion(known, key)}")
            if isinstance(allowed.get(name), DictConfig) and isinstance(node.get(name), DictConfig):
                check(node[name], allowed[name], f"{prefix}{name!s}.")

    check(config, known, "")


def _paths_as_text(key: str, value: Any) -> Any:
    if key in SOURCES and isinstance(value, list | tuple | ListConfig):
        paths = [_paths_as_text("", path) for path in value]
        return paths[0] if len(paths) == 1 else paths
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_reference(config: DictConfig, path: Any) -> bool:
    """`out/${train.seed}` refers to a key. A path that exists, or whose `${...}` leads nowhere, is text."""
    if isinstance(path, str) and "${" in path and not os.path.exists(path):
        with suppress(OmegaConfBaseException):
            return "${" not in str(DictConfig({"path": path}, parent=config).path)
    return False


def _parse_names(text: str) -> Any:
    """Read `[a, b]`, `a,b` or `{a: b, c: null}`. Names stay as they are typed, even `no` and `007`."""

    def read(node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [read(item) for item in node.value]
        names = {}
        for old, new in node.value:
            # YAML wants a space after the colon, at which a shell would split.
            pair = (old.value, read(new)) if new.value else old.value.partition(":")[::2]
            names[str(pair[0])] = None if pair[1] in ("null", "None", "~") and not new.style else pair[1]
        return names

    flow = text.strip()
    flow = f"[{flow[1:-1]}]" if flow.startswith("(") else flow if flow.startswith(("[", "{")) else f"[{flow}]"
    try:
        return read(yaml.compose(flow, yaml.BaseLoader))
    except (yaml.YAMLError, AttributeError):
        raise ConfigError(
            f"{text} is not a list such as [a, b], or a map such as {{a: b}}. Put odd names in quotes."
        ) from None


def _parse_value(text: str) -> Any:
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a Windows path is full of escapes that Python warns about
            value = ast.literal_eval(text)
        return list(value) if isinstance(value, tuple) else value
    except (ValueError, SyntaxError):
        pass
    try:
        return yaml.safe_load(text) if text.startswith(("[", "{")) else text
    except yaml.YAMLError:
        return text


def _holds(node: Any, part: str | int) -> bool:
    if isinstance(node, ListConfig):
        return isinstance(part, int) and part < len(node)
    return isinstance(node, DictConfig) and part in list(node)


def _takes(node: Any, name: str) -> bool:
    known = arguments_of(node)
    looks_misspelt = name in NEVER_ARGUMENTS or get_close_matches(name, known, cutoff=0.8)
    return name in known or (ANY_KEYWORD in known and not looks_misspelt)


def _check_kind(key: str, old: Any, new: Any) -> None:
    # `train` takes words and numbers in the same keys, and is checked as a whole by `Settings`.
    mixed = key.startswith("train.") or key.rpartition(".")[2] in ("num_workers", *TAKE_AUTO)
    if isinstance(old, bool) and type(new) is int and new in (0, 1):
        return
    if isinstance(old, DictConfig) and not isinstance(new, Mapping):
        inner = ", ".join(f"{key}.{name!s}" for name in old if name != TARGET)
        if new is not None or mixed or "." not in key:
            raise ConfigError(f"{key} is a group of settings. Set one of {inner}.")
    elif isinstance(old, DictConfig) and (unknown := [name for name in new if name not in list(old)]):
        raise ConfigError(f"Unknown key '{key}.{unknown[0]}'.")
    elif not mixed and not str(new).startswith("${") and _kind(old) and _kind(new) != _kind(old) and new is not None:
        raise ConfigError(f"{key} takes {_kind(old)}, such as {old}, not {new!r}.")


def _kind(value: Any) -> str | None:
    if isinstance(value, bool):
        return "True or False"
    if isinstance(value, int | float):
        return "a number"
    return "a list" if isinstance(value, Sequence) and not isinstance(value, str) else None


def _keys(node: DictConfig, with_defaults: bool, prefix: str = "") -> Iterator[str]:
    if with_defaults:
        yield from (prefix + name for name in arguments_of(node) if name not in [*node, ANY_KEYWORD])
    for name in node:
        if name == TARGET or is_reference(node, str(name)):
            continue
        if isinstance(child := node.get(name), DictConfig):
            yield from _keys(child, with_defaults, f"{prefix}{name!s}.")
        else:
            yield f"{prefix}{name!s}"


def _suggestion(config: DictConfig, key: str, with_defaults: bool = False) -> str:
    if not (nearest := nearest_key(key, list(_keys(config, with_defaults)))):
        return " docs/configs.md lists every key."
    return f" Did you mean '{nearest}'" + (f" ({FLAGS[nearest]})?" if nearest in FLAGS else "?")
