"""Configs as Python files that describe calls, in the form that detectron2's `LazyConfig` also reads."""

import builtins
import inspect
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

from omegaconf import Container, DictConfig, ListConfig, OmegaConf

from memdet.config.defaults import mark_unchanged
from memdet.config.failures import detectron2_failure, not_a_lazy_config
from memdet.errors import ConfigError, MemdetError

TARGET = "_target_"
ANY_KEYWORD = "**"
HOW_TO_LOAD_A_PRESET = 'To start from a preset, call memdet.config.load_preset("vitdet_s"). See docs/configs.md.'


class LazyCall:
    """`LazyCall(f)(x=1)` describes the call `f(x=1)`: its arguments can be edited until `instantiate` makes it."""

    def __init__(self, target: Callable[..., Any]) -> None:
        # omegaconf would take a dataclass apart into its fields, so it goes by name.
        self.target = dotted_name(target) if is_dataclass(target) else target

    def __call__(self, **arguments: Any) -> DictConfig:
        return as_config({**mark_unchanged(self.target, arguments), TARGET: self.target})


def as_config(content: Mapping[str, Any]) -> DictConfig:
    return DictConfig(dict(content), flags={"allow_objects": True})


def target_of(node: Any) -> Any:
    """Return what a lazy call would call, or None if `node` is no lazy call."""
    target = node.get(TARGET) if isinstance(node, Mapping) else None
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


def arguments_of(node: Any) -> dict[str, Any]:
    """Return the keywords that a lazy call takes, with their defaults. ANY_KEYWORD is there if a function takes all."""
    found: dict[str, Any] = {}
    try:
        target = target_of(node)
        is_class = isinstance(target, type)
        # A class that takes any keyword hands the rest on to its bases.
        for function in (
            [vars(c)["__init__"] for c in target.__mro__ if "__init__" in vars(c)] if is_class else [target]
        ):
            parameters = list(inspect.signature(function).parameters.values())[int(is_class) :]
            named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
            found = {each.name: None if each.default is each.empty else each.default for each in named} | found
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                return found
    except (ImportError, AttributeError, TypeError, ValueError):
        return found
    return found if is_class else found | {ANY_KEYWORD: None}


def annotations_of(target: Any) -> dict[str, Any]:
    """Return the types that a function or a class declares for its arguments."""
    is_plain_class = isinstance(target, type) and not is_dataclass(target)
    function = target.__init__ if is_plain_class else target
    with suppress(TypeError, NameError):  # no target, or a user's own whose annotations cannot be resolved
        return get_type_hints(function)
    return {}


def instantiate(node: Any, **extra: Any) -> Any:
    """Make the calls that `node` describes, innermost first. `extra` adds to or replaces the outermost's arguments."""
    if isinstance(node, ListConfig | list):
        return [instantiate(item) for item in node]
    if isinstance(node, Container) and not isinstance(node, Mapping):  # from omegaconf 2.4, a tuple
        return tuple(instantiate(item) for item in node)  # type: ignore[attr-defined]
    if not isinstance(node, Mapping):
        return node
    if isinstance(node, DictConfig) and is_dataclass(kind := OmegaConf.get_type(node)) and "__call__" in dir(kind):
        return OmegaConf.to_object(node)  # a transform that omegaconf took apart into its fields
    arguments = {key: instantiate(node[key]) for key in node if key != TARGET and key not in extra}
    return instantiate(target_of(node))(**arguments, **extra) if TARGET in node else arguments


def to_plain(node: Any) -> Any:
    """Return the config as dicts and lists, with references resolved and callables as their names."""
    if isinstance(node, Mapping):
        return {key: to_plain(node[key]) for key in node}
    if isinstance(node, Sequence) and not isinstance(node, str | bytes):
        return [to_plain(item) for item in node]
    # The text of these two would hold an address, and differ from run to run.
    if isinstance(node, partial):
        return {"partial": to_plain(node.func), "args": to_plain(node.args), "keywords": to_plain(node.keywords)}
    if type(node).__repr__ is object.__repr__:
        return dotted_name(type(node))
    return dotted_name(node) if hasattr(node, "__qualname__") else node


def groups_in(node: Any, key: str) -> Iterator[tuple[str, DictConfig]]:
    """Yield every group of settings within `node`, itself included, with its key. References are not followed."""
    if isinstance(node, DictConfig):
        yield key, node
        names: list[Any] = list(node)
    elif isinstance(node, ListConfig):
        names = list(range(len(node)))
    else:
        return
    for name in names:
        if not OmegaConf.is_interpolation(node, name) and not OmegaConf.is_missing(node, name):
            yield from groups_in(node[name], f"{key}.{name}")


def dotted_name(target: Any) -> str:
    return f"{target.__module__}.{target.__qualname__}"


def configs_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "configs"
    return in_wheel if (in_wheel / "common").is_dir() else package.parent / "configs"


def load_config(path: str | os.PathLike[str]) -> DictConfig:
    """Run a config file, and return its top-level dicts and lazy calls."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ConfigError(f"{path}: there is no such config file.")
    if path.suffix.lower() != ".py":
        raise ConfigError(not_a_lazy_config(path))
    names = _run_explaining(path)
    sections = (DictConfig, ListConfig, dict)
    return as_config({name: value for name, value in names.items() if name[0] != "_" and isinstance(value, sections)})


def run_registration(path: str | os.PathLike[str]) -> None:
    """Run a file that registers datasets, once in a process: detectron2 refuses a name a second time."""
    path = Path(path).expanduser()
    if not path.is_file() or path.suffix.lower() != ".py":
        raise ConfigError(f"--register takes a .py file that registers datasets, and {path} is none.")
    _run_once(path.resolve())


@cache
def _run_once(path: Path) -> None:
    _run_explaining(path)


def _run_explaining(path: Path) -> dict[str, Any]:
    try:
        return _run(path)
    except MemdetError:
        raise
    except Exception as error:
        cause = detectron2_failure(error) or f"{type(error).__name__}: {error}"
        raise ConfigError(f"{_place_of(error, path)}: {cause}") from error


def _run(path: Path) -> dict[str, Any]:
    """Run a file. The config files that it imports, its own or memdet's, run afresh, so that edits do not leak."""

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level:
            other = path.resolve().parents[level - 1] / (name.replace(".", "/") + ".py")
            if not other.is_file():
                raise ImportError(f"a relative import names a config file, and {other} does not exist")
        elif _is_shipped_config(name):
            other = configs_folder().joinpath(*name.removeprefix("memdet.").split(".")[1:]).with_suffix(".py")
            if not (fromlist and other.is_file()):
                raise ImportError(f"{name} is no module. {HOW_TO_LOAD_A_PRESET}")
        else:
            _reach_own_module(name.partition(".")[0], path)
            return builtins.__import__(name, globals, locals, fromlist, level)
        public = {key: value for key, value in _run(other).items() if not key.startswith("__")}
        return SimpleNamespace(**{k: as_config(v) if isinstance(v, dict) else v for k, v in public.items()})

    names = {"__file__": str(path), "__name__": path.stem, "__builtins__": {**vars(builtins), "__import__": import_}}
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), names)
    return names


def _is_shipped_config(module: str) -> bool:
    """memdet's configs are `memdet.configs` once installed, and `configs` to a program that runs in its repository."""
    parts = module.split(".")
    return parts[:2] == ["memdet", "configs"] or (parts[0] == "configs" and Path.cwd() == configs_folder().parent)


def _reach_own_module(name: str, importer: Path) -> None:
    """Let a file import what lies beside it or in the working folder, as a training script there could."""
    if name in sys.modules or find_spec(name):
        return
    for folder in (importer.resolve().parent, Path.cwd()):
        if (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py")):
            sys.path.append(str(folder))
            return


def _place_of(error: Exception, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else str(path)


def literal(value: Any) -> Any:
    """Keep omegaconf from reading text as a reference."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
