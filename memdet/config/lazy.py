"""Configs as Python files that describe calls, in the form that detectron2's `LazyConfig` also reads."""

import builtins
import os
import pkgutil
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig, ListConfig

from memdet.errors import ConfigError, MemdetError

TARGET = "_target_"


class LazyCall:
    """`LazyCall(f)(x=1)` describes the call `f(x=1)`: its arguments can be edited until `instantiate` makes it."""

    def __init__(self, target: Callable[..., Any]) -> None:
        # omegaconf would take a dataclass apart into its fields, so it goes by name.
        self.target = dotted_name(target) if is_dataclass(target) else target

    def __call__(self, **arguments: Any) -> DictConfig:
        return as_config({**arguments, TARGET: self.target})


def as_config(content: Mapping[str, Any]) -> DictConfig:
    return DictConfig(dict(content), flags={"allow_objects": True})


def target_of(node: Any) -> Any:
    """Return what a lazy call would call, or None if `node` is no lazy call."""
    target = node.get(TARGET) if isinstance(node, Mapping) else None
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


def instantiate(node: Any, **extra: Any) -> Any:
    """Make the calls that `node` describes, innermost first. `extra` adds to or replaces the outermost's arguments."""
    if isinstance(node, ListConfig | list):
        return [instantiate(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    arguments = {key: instantiate(node[key]) for key in node if key != TARGET and key not in extra}
    return instantiate(target_of(node))(**arguments, **extra) if TARGET in node else arguments


def to_plain(node: Any) -> Any:
    """Return the config as dicts and lists, with references resolved and callables as their names."""
    if isinstance(node, Mapping):
        return {key: to_plain(node[key]) for key in node}
    if isinstance(node, Sequence) and not isinstance(node, str | bytes):
        return [to_plain(item) for item in node]
    return dotted_name(node) if hasattr(node, "__qualname__") else node


def dotted_name(target: Any) -> str:
    return f"{target.__module__}.{target.__qualname__}"


def load_config(path: str | os.PathLike[str]) -> DictConfig:
    """Run a config file, and return its top-level dicts and lazy calls."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ConfigError(f"{path}: there is no such config file.")
    if path.suffix.lower() != ".py":
        raise ConfigError(
            f"{path} is not a lazy config, which is a .py file. Start from a preset: see docs/configs.md."
        )
    try:
        names = _run(path)
    except MemdetError:
        raise
    except Exception as error:
        raise ConfigError(f"{_place_of(error, path)}: {type(error).__name__}: {error}") from error
    sections = (DictConfig, ListConfig, dict)
    return as_config({name: value for name, value in names.items() if name[0] != "_" and isinstance(value, sections)})


def _run(path: Path) -> dict[str, Any]:
    """Run a file. Its relative imports name other config files, each run afresh so that edits do not leak."""

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level:
            return builtins.__import__(name, globals, locals, fromlist, level)
        other = path.resolve().parents[level - 1] / (name.replace(".", "/") + ".py")
        if not other.is_file():
            raise ImportError(f"a relative import names a config file, and {other} does not exist")
        public = {key: value for key, value in _run(other).items() if not key.startswith("__")}
        return SimpleNamespace(**{k: as_config(v) if isinstance(v, dict) else v for k, v in public.items()})

    names = {"__file__": str(path), "__name__": path.stem, "__builtins__": {**vars(builtins), "__import__": import_}}
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), names)
    return names


def _place_of(error: Exception, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else str(path)
