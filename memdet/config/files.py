"""Running config files, which are Python, in the way that detectron2's `LazyConfig` also does."""

import builtins
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from omegaconf import DictConfig, ListConfig

from memdet.config.failures import detectron2_failure, not_a_lazy_config
from memdet.config.lazy import as_config
from memdet.errors import ConfigError, MemdetError

HOW_TO_LOAD_A_PRESET = 'To start from a preset, call memdet.config.load_preset("vitdet_s"). See docs/configs.md.'


def configs_folder() -> Path:
    """Return the folder of memdet's own configs: inside the package once installed, and beside it in a checkout."""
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
    sections = {}
    for name, value in _run_explaining(path).items():
        if not name.startswith("_") and isinstance(value, DictConfig | ListConfig | dict):
            sections[name] = value
    return as_config(sections)


def run_registration(path: str | os.PathLike[str]) -> None:
    """Run a file that registers datasets or models, once in a process: detectron2 refuses a name a second time."""
    path = Path(path).expanduser()
    if not path.is_file() or path.suffix.lower() != ".py":
        raise ConfigError(f"--register takes a .py file that registers datasets or models, and {path} is none.")
    _run_once(path.resolve())


@cache
def _run_once(path: Path) -> None:
    _run_explaining(path)


def _run_explaining(path: Path) -> dict[str, Any]:
    """Run a file, and turn its failure into one message with the line."""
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
        config_file = _config_file_for(name, level, bool(fromlist), path)
        if config_file:
            return _as_module(_run(config_file))
        package = name.partition(".")[0]
        if package == module.__name__:  # the file means another of its own name
            _unlist(module)
        _reach_own_module(package, path)
        return builtins.__import__(name, globals, locals, fromlist, level)

    module = ModuleType(path.stem)
    names = vars(module)
    names.update(__file__=str(path), __builtins__={**vars(builtins), "__import__": import_})
    with _listed_as_imported(module, path):
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), names)
    return names


@contextmanager
def _listed_as_imported(module: ModuleType, path: Path) -> Iterator[None]:
    """`@dataclass` looks for its class's module in `sys.modules`. The file goes there unless it would hide another."""
    name = module.__name__
    is_free = name not in sys.modules
    if is_free and name.isidentifier():
        importable = find_spec(name)
        is_free = importable is None or Path(importable.origin or "").resolve() == path.resolve()
    if not is_free:
        yield
        return
    sys.modules[name] = module
    try:
        yield
    finally:
        _unlist(module)


def _unlist(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]


def _config_file_for(module: str, level: int, is_from_import: bool, importer: Path) -> Path | None:
    """Return the config file that an import names, or None for an ordinary module. `level` counts its leading dots."""
    if level:
        file = importer.resolve().parents[level - 1] / (module.replace(".", "/") + ".py")
        if not file.is_file():
            raise ImportError(f"a relative import names a config file, and {file} does not exist")
        return file
    if not _is_shipped_config(module):
        return None
    parts_below_configs = module.removeprefix("memdet.").split(".")[1:]
    file = configs_folder().joinpath(*parts_below_configs).with_suffix(".py")
    if not (is_from_import and file.is_file()):
        raise ImportError(f"{module} is no module. {HOW_TO_LOAD_A_PRESET}")
    return file


def _as_module(names: dict[str, Any]) -> SimpleNamespace:
    """The file's dicts become configs, so that the importer can write `train.epochs = 3`."""
    module = SimpleNamespace()
    for name, value in names.items():
        if not name.startswith("__"):
            setattr(module, name, as_config(value) if isinstance(value, dict) else value)
    return module


def _is_shipped_config(module: str) -> bool:
    """memdet's configs are `memdet.configs` once installed, and `configs` to a program that runs in its repository."""
    parts = module.split(".")
    if parts[0] == "configs":
        return Path.cwd() == configs_folder().parent
    return parts[:2] == ["memdet", "configs"]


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
