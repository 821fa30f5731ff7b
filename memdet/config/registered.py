"""A user's model in a config: which keys it has, and whether a run can store it."""

import inspect
from typing import Any

from omegaconf import DictConfig, OmegaConf

from memdet.config.defaults import auto, built_in_spec
from memdet.config.lazy import TARGET, arguments_of, literal, target_of
from memdet.errors import ConfigError
from memdet.models import registered_name

IMAGE_SIZE = "${train.image_size}"


def complete_own_model(model: DictConfig) -> None:
    """Give the config a key for each plain default of the constructor, so that it can be overridden, and is stored."""
    from memdet.models.protocol import COMMON_ARGUMENTS  # listing the presets should not wait for torch

    cls = target_of(model)
    defaults = constructor_defaults(cls)
    if not cls.family:  # a subclass of a family may set these itself
        defaults = COMMON_ARGUMENTS | defaults | {"image_size": IMAGE_SIZE}
    for name, default in defaults.items():
        if name in list(model):
            continue
        if name in ("num_classes", "max_detections", "masks") and default is not None:
            model[name] = auto(default)
        elif default is IMAGE_SIZE:
            model[name] = default
        else:
            model[name] = literal(default)

    for name, parameter in named_parameters(cls).items():
        if parameter.default is parameter.empty and name not in list(model):
            model[name] = None  # so that an override can give it


def constructor_defaults(cls: type) -> dict[str, Any]:
    """Return the defaults of a class's arguments, as far as they are plain data. A tuple becomes a list."""
    defaults = {name: value for name, value in arguments_of({TARGET: cls}).items() if value is not None}
    defaults |= {name: None for name, parameter in named_parameters(cls).items() if parameter.default is None}
    plain = {}
    for name, value in defaults.items():
        if _is_plain(value):
            plain[name] = list(value) if isinstance(value, tuple) else value
    return plain


def named_parameters(cls: Any) -> dict[str, inspect.Parameter]:
    """Return the constructor's parameters, without `self`, `*args` and `**kwargs`."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    return {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}


def takes_any_keyword(cls: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(cls.__init__).parameters.values())


def require_arguments(model: DictConfig) -> None:
    """Refuse a config that leaves out an argument for which the constructor has no default."""
    cls = target_of(model)
    for name, parameter in named_parameters(cls).items():
        if parameter.default is parameter.empty and model.get(name) is None:
            raise ConfigError(f"{cls.__name__} has no default for its argument {name}. Add model.{name}=VALUE.")


def require_storable(model: DictConfig) -> None:
    """Refuse to train a model that could not be built again from its run."""
    cls = target_of(model)
    if built_in_spec(cls):
        return
    registered_name(cls)
    arguments: Any = OmegaConf.to_container(model, resolve=True)
    for name, value in arguments.items():
        if name != TARGET and not _is_plain(value):
            raise ConfigError(
                f"model.{name} is not plain data, and a run stores only numbers, text, switches and lists. Make it "
                f"inside the constructor of {cls.__name__}, or of a registered subclass."
            )


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return TARGET not in value and all(isinstance(key, str | int) for key in value) and _is_plain([*value.values()])
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
