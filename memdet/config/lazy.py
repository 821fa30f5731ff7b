"""Lazy calls, as in detectron2: a config describes a call, whose arguments can be edited until it is made."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any, get_type_hints

from omegaconf import Container, DictConfig, ListConfig, OmegaConf

from memdet.config.defaults import mark_unchanged

TARGET = "_target_"  # the key that holds what a lazy call calls, or its dotted name
ANY_KEYWORD = "**"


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
    if not isinstance(node, Mapping):
        return None
    target = node.get(TARGET)
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


def arguments_of(node: Any) -> dict[str, Any]:
    """Return the keywords that a lazy call takes, with their defaults. ANY_KEYWORD is there if a function takes all."""
    try:
        target = target_of(node)
    except (ImportError, AttributeError, ValueError):
        return {}
    if not isinstance(target, type):
        return _keywords(target)

    # A class that takes any keyword hands the rest on to its bases.
    found: dict[str, Any] = {}
    for base in target.__mro__:
        if "__init__" in vars(base):
            own = _keywords(vars(base)["__init__"], skip=1)
            takes_any = ANY_KEYWORD in own
            own.pop(ANY_KEYWORD, None)
            found = own | found
            if not takes_any:
                break
    return found


def _keywords(function: Any, skip: int = 0) -> dict[str, Any]:
    """Return a function's keywords, after the first `skip` arguments, each with its default or None."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except (TypeError, ValueError):  # it is not callable, or is built in and has no signature
        return {}
    keywords: dict[str, Any] = {}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords[ANY_KEYWORD] = None
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            keywords[parameter.name] = None if parameter.default is parameter.empty else parameter.default
    return keywords


def annotations_of(target: Any) -> dict[str, Any]:
    """Return the types that a function or a class declares for its arguments."""
    if isinstance(target, type) and not is_dataclass(target):
        target = target.__init__  # type: ignore[misc]
    try:
        return get_type_hints(target)
    except (TypeError, NameError):  # there is no target, or it is a user's own whose annotations cannot be resolved
        return {}


def instantiate(node: Any, **extra: Any) -> Any:
    """Make the calls that `node` describes, innermost first. `extra` adds to or replaces the outermost's arguments."""
    if isinstance(node, ListConfig | list):
        return [instantiate(item) for item in node]
    if isinstance(node, Container) and not isinstance(node, Mapping):  # from omegaconf 2.4, a tuple
        return tuple(instantiate(item) for item in node)  # type: ignore[attr-defined]
    if not isinstance(node, Mapping):
        return node
    if _is_callable_taken_apart(node):
        return OmegaConf.to_object(node)

    arguments = {key: instantiate(node[key]) for key in node if key != TARGET and key not in extra}
    if TARGET not in node:
        return arguments
    function = instantiate(target_of(node))  # which may itself be a lazy call
    return function(**arguments, **extra)


def _is_callable_taken_apart(node: Any) -> bool:
    """omegaconf takes a dataclass apart into its fields, even if it is a transform."""
    if not isinstance(node, DictConfig):
        return False
    kind = OmegaConf.get_type(node)
    return is_dataclass(kind) and "__call__" in dir(kind)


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
    if hasattr(node, "__qualname__"):
        return dotted_name(node)
    return node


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


def literal(value: Any) -> Any:
    """Keep omegaconf from reading text as a reference."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, str):  # a backslash escapes `${`, and the backslashes before it are doubled
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value
