"""A switch is True or False, and a number is a number, wherever it was written.

Python would take the text "no" for True, and a constructor rarely checks. So each argument of a config's lazy calls is
compared with the kind of value that its function declares, by a default or an annotation.
"""

import math
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from memdet.config.lazy import TARGET, annotations_of, arguments_of, target_of
from memdet.data.augmentation.base import Flip
from memdet.errors import ConfigError
from memdet.models import FAMILIES, spec_class

SWITCH, NUMBER, NUMBERS = "True or False", "a number", "a list of numbers"
ANNOTATED_KINDS = (
    (bool, SWITCH),
    (bool | None, SWITCH),
    (Flip, SWITCH),
    (int, NUMBER),
    (float, NUMBER),
    (Sequence[float], NUMBERS),
)
TAKE_AUTO = ("anchor_size", "horizontal_flip", "vertical_flip")
# Another library's switch or number may take words too, such as padding="same". But it never takes these.
SWITCH_OR_NUMBER_AS_TEXT = re.compile(r"yes|no|on|off|true|false|y|n|[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


def check_calls(node: Any, key: str = "") -> None:
    """Check every lazy call in a config, and turn a switch's 0 or 1 into False or True."""
    if isinstance(node, DictConfig):
        names: list[Any] = list(node)
        if TARGET in names:
            _check_arguments(node, key)
    elif isinstance(node, ListConfig):
        names = list(range(len(node)))
    else:
        return
    for name in names:
        if not OmegaConf.is_interpolation(node, name) and not OmegaConf.is_missing(node, name):
            check_calls(node[name], f"{key}.{name}".lstrip("."))


def kind_of(value: Any) -> str | None:
    if isinstance(value, bool):
        return SWITCH
    if isinstance(value, Real):
        return NUMBER
    if _is_list(value) and len(value) and all(kind_of(item) == NUMBER for item in value):
        return NUMBERS
    return None


def _check_arguments(call: DictConfig, key: str) -> None:
    try:
        target = target_of(call)
    except (ImportError, AttributeError, ValueError):
        return  # making the call will say what is missing
    kinds = _declared_kinds(target)
    is_model = getattr(target, "family", None) in list(FAMILIES)  # asked by name, so that no torch is imported
    if is_model:
        kinds = _declared_kinds(spec_class(target.family)) | kinds
    is_known = _is_well_known(target)

    for name, kind in kinds.items():
        # None is for the constructor to judge, and a reference that leads nowhere for whoever reads it.
        value = OmegaConf.select(call, name, throw_on_resolution_failure=False)
        if value is None or isinstance(value, DictConfig):
            continue
        takes_auto = is_known and name in TAKE_AUTO
        if kind == SWITCH and type(value) is int and value in (0, 1):
            call[name] = bool(value)
        elif isinstance(value, str) and value == "auto" and (takes_auto or not is_known):
            continue
        elif not _is_of_kind(value, kind) and (is_known or _is_mistaken_text(value)):
            accepted = f"auto, or {kind}" if takes_auto else kind
            raise ConfigError(f"{key}.{name} is {value!r}, but takes {accepted}.")


def _is_well_known(target: Any) -> bool:
    """Say whether it is known exactly what the target takes: it is memdet's own, or one of torch's optimizers."""
    return str(getattr(target, "__module__", "")).startswith(("memdet.", "torch.optim."))


def _declared_kinds(target: Any) -> dict[str, str]:
    defaults = arguments_of({TARGET: target})
    annotations = annotations_of(target)
    kinds = {}
    for name, default in defaults.items():
        kind = kind_of(default) or _annotated_kind(annotations.get(name))
        if kind:
            kinds[name] = kind
    return kinds


def _annotated_kind(annotation: Any) -> str | None:
    return next((kind for known, kind in ANNOTATED_KINDS if annotation == known), None)


def _is_of_kind(value: Any, kind: str) -> bool:
    if kind == NUMBERS:
        return _is_list(value) and all(_is_of_kind(item, NUMBER) for item in value)
    return kind_of(value) == kind and math.isfinite(value)


def _is_mistaken_text(value: Any) -> bool:
    return isinstance(value, str) and bool(SWITCH_OR_NUMBER_AS_TEXT.fullmatch(value.strip()))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
