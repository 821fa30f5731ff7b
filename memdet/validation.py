"""Checking settings against their annotated types. pydantic does the checking, and this module words the refusal.

A class of settings is a frozen dataclass whose annotations say what each field takes:

    @dataclass(frozen=True)
    class Options:
        depth: PositiveInt = 12
        width: Annotated[int, Field(ge=4)] = 768
        mode: Literal["fast", "exact"] = "fast"

        def __post_init__(self) -> None:
            check_fields(self, "model.")

A wrong value raises a ConfigError such as "model.width is 2, but takes a whole number of at least 4". The words after
"takes" are made from the annotation. Where they would be clumsy, give your own with `Field(description=...)`.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter

from memdet.errors import ConfigError

Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]

Schema = Mapping[str, Any]  # pydantic's description of a type, as JSON Schema
BOUND_WORDS = {"minimum": "of at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}


def check_fields(settings: Any, prefix: str) -> None:
    """Check each field of a frozen dataclass, and store it in its declared form, such as a tuple for a list.

    `prefix` turns a field's name into its key, as "model." does. Fields that hold other than plain data are left alone.
    """
    for name, kind in plain_fields(type(settings)).items():
        value = checked(kind, getattr(settings, name), prefix + name)
        object.__setattr__(settings, name, value)


def checked(kind: Any, value: Any, key: str) -> Any:
    """Return `value` as a `kind`, or raise a ConfigError that says what `key` takes. Text is never a number."""
    is_switch = bool in (kind, *get_args(kind))
    if is_switch and type(value) is int and value in (0, 1):
        return bool(value)
    try:
        # As JSON, because that is where pydantic's strict mode lets a list stand for a tuple.
        result = _adapter(kind).validate_json(json.dumps(value, default=_as_json), strict=True)
    except (ValueError, TypeError, RecursionError):
        raise ConfigError(_refusal(kind, value, key)) from None
    if type(value) is int and type(result) is float:
        return value  # so that 32 is not stored and shown as 32.0
    return result


def plain_fields(dataclass_type: Any) -> dict[str, Any]:
    """Return the annotation of each field that takes plain data: switches, numbers, words, and lists of them."""
    return dict(_plain_fields(dataclass_type))


@cache
def _plain_fields(dataclass_type: Any) -> dict[str, Any]:
    try:
        annotations = get_type_hints(dataclass_type, include_extras=True)
    except NameError:  # a user's subclass may name a type that cannot be looked up from here
        return plain_fields(next(base for base in dataclass_type.__mro__[1:] if is_dataclass(base)))
    names = [field.name for field in fields(dataclass_type)]
    return {name: annotations[name] for name in names if describe(annotations[name])}


def describe(kind: Any) -> str | None:
    """Say in words what a type takes, such as "a number above 0". Return None unless it takes only plain data."""
    try:
        return _describe(_schema(kind))
    except (TypeError, RuntimeError):  # pydantic has no schema for it
        return None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))


@cache
def _schema(kind: Any) -> Schema:
    return _adapter(kind).json_schema()


def _as_json(value: Any) -> Any:
    """Convert what `json` does not know: a config's lists and maps, paths, and NumPy's values."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value)


def _refusal(kind: Any, value: Any, key: str) -> str:
    message = f"{key} is {value!r:.200}, but takes {describe(kind)}."
    nearest = get_close_matches(str(value).lower(), _words(_schema(kind)), n=1)
    if nearest:
        message += f" Did you mean {nearest[0]}?"
    return message


def _words(schema: Schema) -> list[str]:
    """Return the fixed words that a type takes, such as `auto`."""
    words = list(schema.get("enum", []))
    if "const" in schema:
        words.append(schema["const"])
    for choice in schema.get("anyOf", []):
        words += _words(choice)
    return [str(word) for word in words]


def _describe(schema: Schema) -> str | None:
    if "description" in schema:
        return schema["description"]
    if "anyOf" in schema:
        choices = [_describe(choice) for choice in schema["anyOf"]]
        if None in choices:
            return None
        return ", or ".join(map(str, choices))
    if words := _words(schema):
        return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))

    kind = schema.get("type")
    if kind == "integer":
        return f"a whole number{_bounds(schema)}"
    if kind == "number":
        return f"a number{_bounds(schema)}"
    if kind == "array":
        return _describe_list(schema)
    return {"boolean": "True or False", "string": "text", "null": "None"}.get(str(kind))


def _describe_list(schema: Schema) -> str | None:
    items = schema.get("prefixItems") or [schema.get("items", {})]
    item = _describe(items[0])
    if item is None:
        return None
    length = schema.get("minItems")
    if length and length == schema.get("maxItems"):
        return f"a list of {length} values, each {item}"
    return f"a list in which each value is {item}"


def _bounds(schema: Schema) -> str:
    if schema["type"] == "integer" and schema.get("exclusiveMinimum") == 0:
        return " of at least 1"
    bounds = [f" {words} {schema[name]:g}" for name, words in BOUND_WORDS.items() if name in schema]
    return " and".join(bounds)
