"""The one door through which a value from someone else's file enters a config.

A config is a program: a mapping with `_target_` is called, and `${...}` is looked up, even among the environment's
variables. A run, an export or a model from the Hub is only data. So its values must be plain, and of the type that
their key takes, and their text is escaped.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import MISSING, DictConfig

from memdet.config.defaults import spec_of
from memdet.config.lazy import TARGET, annotations_of, literal, target_of
from memdet.errors import ConfigError
from memdet.runs.typed import as_typed


def receive(node: DictConfig, values: Mapping[Any, Any], file: object, group: str) -> None:
    """Put `values`, which come from `file`, into `node`. `group` is the node's own key, such as `model`."""
    require_data(values, file, group, taken_by=target_of(node))
    for name, value in values.items():
        node[name] = literal(value)


def require_data(values: Mapping[Any, Any], file: object, group: str, taken_by: Any = None) -> None:
    """Refuse all but plain data. As arguments of the function or class `taken_by`, they must suit its annotations."""
    _require_plain(values, file, group)
    spec = spec_of(taken_by)
    types = annotations_of(spec or taken_by)
    is_users_model = spec is None and hasattr(taken_by, "spec_type")
    if is_users_model:  # it has trained whether or not its annotations are true, as in `name: str = None`
        types = {}
    for name, value in values.items():
        follows_the_data = spec is not None and value == "auto"
        is_switch_as_number = types.get(name) is bool and type(value) is int and value in (0, 1)  # as in any config
        if name not in types or follows_the_data or is_switch_as_number:
            continue
        try:
            as_typed(types[name], value)
        except ValueError as error:
            raise ConfigError(f"{file}: {_key(group, name)} is {value!r:.80}, and {error}.") from None


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Add the file's name to what a check of its values raises."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from error


def _require_plain(value: Any, file: object, key: str) -> None:
    waiting = [(value, key)]  # a list and no recursion, since the file decides how deep its values are nested
    while waiting:
        value, key = waiting.pop()
        if isinstance(value, dict):
            if TARGET in value:
                raise ConfigError(
                    f"{file}: {key} asks to call {value[TARGET]!s:.80}. memdet reads this file as data, and runs "
                    "nothing that it names. Code of your own belongs in a --config-file."
                )
            for name, item in value.items():
                if type(name) not in (str, int):
                    raise ConfigError(f"{file}: {key} has the key {name!r}, which is neither text nor a whole number.")
                waiting.append((item, _key(key, name)))
        elif isinstance(value, list):
            waiting += [(item, key) for item in value]
        elif value is not None and type(value) not in (bool, int, float, str):
            raise ConfigError(f"{file}: {key} is a {type(value).__name__}, and not a number, text, a list or a map.")
        elif value == MISSING:  # omegaconf's mark for a missing value, which has no escape before its release 2.4
            raise ConfigError(f"{file}: {key} has no value, only {MISSING}.")


def _key(group: str, name: object) -> str:
    return f"{group}.{name}" if group else str(name)
