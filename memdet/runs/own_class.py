"""Runs of a user's subclass of a model. A run stores the class's name and no code, and opening it imports nothing."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memdet.errors import InputError
from memdet.models.protocol import DetectionModel
from memdet.runs.description import DETECTRON2_FAMILY, RunDescription

CALL_KEY = "_target_"

# A class that a config file defines belongs to no module, so it could not be found again in any other way.
_trained_here: dict[str, type[DetectionModel]] = {}


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("memdet.")


def name_of(kind: type) -> str:
    return _as_in_the_script(f"{kind.__module__}.{kind.__qualname__}")


def remember(kind: type[DetectionModel]) -> None:
    """Let this process open the runs of a class that it trains."""
    _trained_here[name_of(kind)] = kind


def own_class_name(run: RunDescription) -> str | None:
    """Return the name of the class that the run trained, unless that is one of memdet's."""
    called = run.setting("model")
    if "num_classes" not in called:  # training gives every model that, so this is no record of a training
        return None
    target = called.get(CALL_KEY)
    if run.family == DETECTRON2_FAMILY or target is None or str(target).startswith("memdet."):
        return None
    return _as_in_the_script(str(target))


def find_own_class(run: RunDescription, folder: Path) -> type[DetectionModel] | None:
    """Return the run's own class if this process has it, and refuse the run if not. None stands for memdet's."""
    name = own_class_name(run)
    if name is None:
        return None
    if name in _trained_here:
        return _trained_here[name]
    for kind in _subclasses(DetectionModel):  # type: ignore[type-abstract]
        if name_of(kind) == name and _is_in_its_module(kind):
            return kind
    raise InputError(
        f"{folder} was trained as {name}, a class of your own, and a run stores no code. {how_to_open(name, folder)}"
    )


def own_arguments(run: RunDescription, folder: Path) -> dict[str, Any]:
    """Return what the class was called with, which may be more or less than it passed on to its base."""
    arguments = {name: value for name, value in run.setting("model").items() if name != CALL_KEY}
    if calls := [name for name, value in arguments.items() if _holds_call(value)]:
        raise InputError(
            f"{folder}: model.{calls[0]} is code, which a run does not store. To score it: memdet train --config-file "
            f"FILE --eval-only --weights {folder}"
        )
    return arguments


def how_to_open(name: str, folder: Path) -> str:
    return (
        f"To predict or export, define or import {name.rpartition('.')[2]} in Python, and then call "
        f"memdet.Detector.load. To score it: memdet train --config-file FILE --eval-only --weights {folder}"
    )


def _as_in_the_script(name: str) -> str:
    """The processes of a run on several GPUs know the user's script under another name."""
    return name.replace("__mp_main__.", "__main__.")


def _subclasses(base: type[DetectionModel]) -> Iterator[type[DetectionModel]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _is_in_its_module(kind: type) -> bool:
    """Python also lists a class that has been defined anew since, as in a notebook, until it is collected."""
    module = sys.modules.get(kind.__module__)
    return getattr(module, kind.__name__, None) is kind


def _holds_call(value: Any) -> bool:
    if isinstance(value, dict):
        return CALL_KEY in value or any(map(_holds_call, value.values()))
    return isinstance(value, list) and any(map(_holds_call, value))
