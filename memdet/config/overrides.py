"""KEY=VALUE overrides. A key must exist, so that a misspelt one cannot be accepted and do nothing."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher, get_close_matches
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from memdet.config.lazy import ANY_KEYWORD, TARGET, arguments_of
from memdet.errors import ConfigError

FLAGS = {
    "dataloader.train.total_batch_size": "--batch-size",
    "train.micro_batch_size": "--micro-batch",
    "train.init_checkpoint": "--weights",
    "dataloader.dataset.source": "--data",
    "train.gpu": "--gpu",
}
# What other toolkits call a setting, by the last part of the key.
SYNONYMS = {
    "batch_size": "dataloader.train.total_batch_size",
    "ims_per_batch": "dataloader.train.total_batch_size",
    "learning_rate": "optimizer.lr",
    "base_lr": "optimizer.lr",
    "img_size": "train.image_size",
    "imgsz": "train.image_size",
    "names": "dataloader.dataset.source",
    "weights": "train.init_checkpoint",
    "use_act_checkpoint": "train.checkpointing",
    "gradient_checkpointing": "train.checkpointing",
    "gradient_accumulation_steps": "train.micro_batch_size",
}
TEXT_KEYS = ("train.output_dir", "train.init_checkpoint", "dataloader.dataset.source")
WORDS = {"true": True, "false": False, "null": None}


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in overrides.items()}
    parsed = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise ConfigError(
                f"'{override}' is not an override. Write KEY=VALUE with no spaces, as in train.epochs=12."
            )
        value = _parse_value(text)
        parsed[key.strip()] = text if key.strip() in TEXT_KEYS and not isinstance(value, str) else value
    return parsed


def apply_override(config: DictConfig, key: str, value: Any, foreign: bool = False) -> None:
    """Set a key. In a `foreign` config, a call's argument that is left at its default counts as one too."""
    node: Any = config
    *parents, last = (int(part) if part.isdigit() else part for part in re.findall(r"[^.\[\]]+", key) or [key])
    for part in parents:
        node = node[part] if _holds(node, part) else None
    if foreign and not _holds(node, last) and _takes(node, str(last)):
        node[last] = None
    if not _holds(node, last):
        raise ConfigError(f"Unknown key '{key}'.{_suggestion(config, key, foreign)}")
    if OmegaConf.is_interpolation(node, last) and key.endswith(".image_size") and key != "train.image_size":
        raise ConfigError(f"{key} follows train.image_size, the one setting for input size. Set that instead.")
    if value is None and node[last] is not None and not foreign and not key.startswith("train."):
        raise ConfigError(f"{key} cannot be None.")
    # Many of detectron2's arguments take one number or several.
    if not (foreign and {_kind(node[last]), _kind(value)} == {"a number", "a list"}):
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
    looks_misspelt = name in SYNONYMS or get_close_matches(name, known, cutoff=0.8)
    return name in known or (ANY_KEYWORD in known and not looks_misspelt)


def _check_kind(key: str, old: Any, new: Any) -> None:
    # `train` takes words and numbers in the same keys, and is checked as a whole by `Settings`.
    mixed = key.startswith("train.") or key.endswith((".num_workers", ".anchor_size"))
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
        if name == TARGET or OmegaConf.is_interpolation(node, str(name)):
            continue
        if isinstance(child := node.get(name), DictConfig):
            yield from _keys(child, with_defaults, f"{prefix}{name!s}.")
        else:
            yield f"{prefix}{name!s}"


def _suggestion(config: DictConfig, key: str, with_defaults: bool = False) -> str:
    keys, key = list(_keys(config, with_defaults)), key.lower()
    last = key.rpartition(".")[2]

    def likeness(other: str) -> float:
        whole, ending = SequenceMatcher(None, key, other), SequenceMatcher(None, last, other.rpartition(".")[2])
        return (whole.ratio() + 2 * ending.ratio()) / 3

    nearest = SYNONYMS[last] if SYNONYMS.get(last) in keys else max(keys, key=likeness, default="")
    if nearest != SYNONYMS.get(last) and likeness(nearest) < 0.5:
        return " docs/configs.md lists every key."
    return f" Did you mean '{nearest}'" + (f" ({FLAGS[nearest]})?" if nearest in FLAGS else "?")
