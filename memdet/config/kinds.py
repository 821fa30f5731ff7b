"""Checking the arguments of a config's lazy calls, wherever they were written.

Python would take the text "no" for True, and a constructor rarely checks. So each argument is compared with its
declared type. memdet's models and augmentations declare exact types, as fields. Of any other function only the kind of
an argument is known, from its default or its annotation: a switch, a number, or a list of numbers.
"""

import re
from collections.abc import Sequence
from dataclasses import is_dataclass
from numbers import Real
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from memdet.config.defaults import built_in_spec, spec_of
from memdet.config.lazy import TARGET, annotations_of, arguments_of, groups_in, target_of, to_plain
from memdet.errors import ConfigError
from memdet.validation import checked, plain_fields

NUMBERS = list[float]
KINDS_BY_ANNOTATION = ((bool, bool), (bool | None, bool), (int, float), (float, float), (Sequence[float], NUMBERS))
# Another library's switch or number may take words too, such as padding="same". But it never takes these.
SWITCH_OR_NUMBER_AS_TEXT = re.compile(r"yes|no|on|off|true|false|y|n|[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)


def check_calls(node: Any, key: str) -> dict[str, bool]:
    """Check every lazy call within `node`. Return the switches that were written as 0 or 1, by key."""
    switches: dict[str, bool] = {}
    for group_key, group in groups_in(node, key):
        if TARGET in group:
            switches |= _check_arguments(group, group_key)
    return switches


def why_unbuildable(model: DictConfig) -> str | None:
    """Check how the arguments of one of memdet's own models go together, without building it."""
    spec = built_in_spec(target_of(model))
    if spec is None:
        return None
    arguments = to_plain(model)
    del arguments[TARGET]
    try:
        spec.of(arguments)
    except ConfigError as error:
        return str(error)
    return None


def exact_types(call: Any) -> dict[str, Any]:
    """Return the types of a lazy call's arguments, where it calls one of memdet's models or augmentations."""
    target = _target_if_found(call)
    spec = spec_of(target)
    if spec is not None:
        types = plain_fields(spec)
        for name in types.keys() & spec.takes_auto:
            types[name] = Literal["auto"] | types[name]
        return types
    if is_dataclass(target) and any(map(_is_ours, getattr(target, "__mro__", ()))):
        return dict(plain_fields(target))
    return {}


def kind_of(value: Any) -> Any:
    """Return the type of a switch, of a number or of a list of numbers, and None for any other value."""
    if isinstance(value, bool):
        return bool
    if isinstance(value, Real):
        return float
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    if is_list and len(value) and all(kind_of(item) is float for item in value):
        return NUMBERS
    return None


def _check_arguments(call: DictConfig, key: str) -> dict[str, bool]:
    target = _target_if_found(call)
    if target is None:
        return {}
    is_well_known = _is_ours(target) or str(getattr(target, "__module__", "")).startswith("torch.optim.")

    switches = {}
    for name, kind in (_kinds(target) | exact_types(call)).items():
        # None is for the constructor to judge, and a reference that leads nowhere for whoever reads it.
        value = OmegaConf.select(call, name, throw_on_resolution_failure=False)
        if value is None or isinstance(value, DictConfig):
            continue
        is_switch_as_number = type(value) is int and value in (0, 1) and (kind is bool or is_well_known)
        if is_well_known or is_switch_as_number or _is_mistaken_text(value):
            accepted = checked(kind, value, f"{key}.{name}")
            if is_switch_as_number and isinstance(accepted, bool):
                switches[f"{key}.{name}"] = accepted
    return switches


def _kinds(target: Any) -> dict[str, Any]:
    annotations = annotations_of(target)
    kinds = {}
    for name, default in arguments_of({TARGET: target}).items():
        kind = kind_of(default) or _annotated_kind(annotations.get(name))
        if kind:
            kinds[name] = kind
    return kinds


def _annotated_kind(annotation: Any) -> Any:
    for known, kind in KINDS_BY_ANNOTATION:
        if annotation == known:
            return kind
    return None


def _target_if_found(call: Any) -> Any:
    try:
        return target_of(call)
    except (ImportError, AttributeError, ValueError):
        return None  # making the call will say what is missing


def _is_ours(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).startswith("memdet.")


def _is_mistaken_text(value: Any) -> bool:
    return isinstance(value, str) and bool(SWITCH_OR_NUMBER_AS_TEXT.fullmatch(value.strip()))
