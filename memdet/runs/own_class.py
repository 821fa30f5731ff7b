"""Finding the class that a run was trained as. A run stores a registered name, and opening it imports nothing else."""

from typing import Any

from memdet.errors import InputError
from memdet.models.protocol import DetectionModel
from memdet.models.registry import MODELS
from memdet.runs.description import DETECTRON2_FAMILY, RunDescription
from memdet.runs.migrate import name_of_model

CALL_KEY = "_target_"


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("memdet.")


def name_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def own_class_name(run: RunDescription) -> str | None:
    """Return the dotted name of the class that the run trained, unless that is one of memdet's."""
    called = run.setting("model")
    if "num_classes" not in called:  # training gives every model that, so this is no record of a training
        return None
    target = called.get(CALL_KEY)
    if run.family == DETECTRON2_FAMILY or target is None or str(target).startswith("memdet."):
        return None
    return str(target)


def trained_class(run: RunDescription, where: object) -> type[DetectionModel]:
    """Return the registered class that the run was trained as, or refuse the run. `where` names it in a message."""
    stored = own_class_name(run)
    name = name_of_model(run.family, stored)
    if name is None:
        raise InputError(
            f"{where} was trained as {stored!s:.200}, a class of your own, and a run stores no code. "
            f"{MODELS.how_to_register('NAME')}"
        )

    cls: type[DetectionModel] | None = MODELS.find(name)
    if cls is None:
        name = name[:80]
        raise InputError(
            f"{where} was trained with the model '{name}', which is not one of memdet's, and a run stores no code. "
            f"{MODELS.how_to_register(name)}"
        )
    if stored and not _is_named(cls, stored):
        raise InputError(
            f"{where} was trained as {stored}, but the class that is registered as '{name}' is {name_of(cls)}. "
            "Register the class that it was trained as."
        )
    return cls


def called_arguments(run: RunDescription) -> dict[str, Any]:
    """Return what the class was called with. For a subclass, that may be more or less than its base was given."""
    if own_class_name(run) is None:
        return run.arguments
    return {name: value for name, value in run.setting("model").items() if name != CALL_KEY}


def _is_named(cls: type, stored: str) -> bool:
    """The module is left out, since one file is `__main__` when it is run, and has its own name when it is imported."""
    return cls.__name__ == stored.rpartition(".")[2]
