"""The names by which runs and configs know models and backbones.

A run stores such a name, and no code. So a name stands only for what this process has registered, or what an installed
package declares as an entry point. Nothing here imports torch, since listing the presets should not wait for it.
"""

import re
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any

from memdet.errors import ConfigError

NAME = re.compile(r"[A-Za-z][\w-]*", re.ASCII)  # it becomes the name of a run's folder


@dataclass(frozen=True)
class Registered:
    target: type | str  # a class, or its place as "module:Class", which is imported when it is first needed
    preset: str | None = None  # for a model: the preset whose recipe it is trained with


class Registry:
    """Classes of one kind, by name."""

    def __init__(self, kind: str, base: str) -> None:
        self.kind = kind  # "model" or "backbone"
        self.entries: dict[str, Registered] = {}
        self.reserved: set[str] = set()  # the names that are memdet's own
        self._base = base

    def add(self, name: str, entry: Registered) -> None:
        """Register a class. A name may be given anew, as it is each time that a notebook's cell runs."""
        function = f"memdet.register_{self.kind}"
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ConfigError(
                f"{function} takes a name and then a class. The name is a letter followed by letters, digits, "
                f"_ and -, which {name!r} is not."
            )
        if name.lower() in self.reserved:
            raise ConfigError(f"{function}: '{name}' is one of memdet's own names. Choose another.")
        if not isinstance(entry.target, str):
            self._require_subclass(name, entry.target)
        self.entries[name] = entry

    def find(self, name: str) -> Any:
        """Return the class of this name, or None if there is none."""
        if name not in self.entries:
            for declared in entry_points(group=self.entry_point_group, name=name):
                self._load(declared)
        if name not in self.entries:
            return None
        target = self.entries[name].target
        if isinstance(target, str):
            target = resolve_name(target)
            self._require_subclass(name, target)
        return target

    def name_of(self, cls: type) -> str | None:
        """Return the name under which this very class is registered. A subclass does not inherit it."""
        package = cls.__module__.partition(".")[0]
        if package != "memdet":
            for declared in entry_points(group=self.entry_point_group):
                if declared.module.partition(".")[0] == package and declared.name not in self.entries:
                    self._load(declared)
        for name, entry in self.entries.items():
            if isinstance(entry.target, str):
                # Only a class of the same name is imported, so that ViTDet does not wait for transformers.
                if entry.target.endswith(f":{cls.__qualname__}") and self.find(name) is cls:
                    return name
            elif _is_same_class(entry.target, cls):
                return name
        return None

    def how_to_register(self, name: str) -> str:
        return (
            f'Give --register FILE, where FILE is the Python file that calls memdet.register_{self.kind}("{name}", ...)'
            ". In a program, make that call first. If it comes from a package, install that."
        )

    @property
    def entry_point_group(self) -> str:
        return f"memdet.{self.kind}s"

    def _load(self, declared: EntryPoint) -> None:
        try:
            loaded = declared.load()
        except Exception as error:  # importing someone's package can raise anything
            raise ConfigError(
                f"An installed package declares the {self.kind} '{declared.name}' as {declared.value}, which cannot "
                f"be imported: {error}"
            ) from error
        if declared.name not in self.entries:  # its module may have registered it, with a preset
            self.add(declared.name, Registered(loaded))

    def _require_subclass(self, name: str, target: Any) -> None:
        base = resolve_name(self._base)
        if not (isinstance(target, type) and issubclass(target, base)):
            given = getattr(target, "__qualname__", f"an object of the class {type(target).__name__}")
            raise ConfigError(
                f"The {self.kind} '{name}' must be a class that derives from memdet.{base.__name__}, and is {given}."
            )


def _is_same_class(first: type, second: type) -> bool:
    """A file that is both given to --register and imported by a config runs twice, and makes its classes twice."""
    return (first.__module__, first.__qualname__) == (second.__module__, second.__qualname__)


MODELS = Registry("model", "memdet.models.protocol:DetectionModel")
BACKBONES = Registry("backbone", "memdet.models.backbones.base:Backbone")


def register_model(name: str, cls: type | str, *, preset: str | None = None) -> None:
    """Give a subclass of `DetectionModel` the name that its runs store, and that `--preset` takes.

    `preset` is the one of memdet's presets whose recipe it is trained with. By default, a subclass of one of memdet's
    models takes that family's smallest, and any other class a plain recipe.
    """
    MODELS.add(name, Registered(cls, preset))


def register_backbone(name: str, cls: type | str) -> None:
    """Give a subclass of `Backbone` the name that `model.backbone` takes."""
    BACKBONES.add(name, Registered(cls))
