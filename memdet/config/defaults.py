"""Defaults that memdet may adapt to the data, the weights or the batch.

A preset writes such a default as `auto(100)`. It reads as 100, so a program can compute with it or build the model
from it. Assigning to the key, in a file, an override or Python, replaces the mark together with the value. So what
is still marked when a run starts is what nobody has set, and nothing else is ever derived.
"""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from memdet.models import FAMILIES, model_class

if TYPE_CHECKING:  # listing the presets should not wait for torch
    from memdet.models.spec import Spec

# A mark is omegaconf's look-up of a key that no config has, with the value as the fallback.
MARK = re.compile(r"\$\{oc\.select:_auto(?:_for_batch_(?P<batch>\d+))?,[^,]+\}")
MARKED_GROUPS = ("model", "optimizer", "train", "dataloader.train.augmentation")

QUERY_COUNTS = ("queries", "detection_tokens")  # these are sizes of weights, so only a new training run changes them
# The model's arguments that follow the data.
FOLLOW_THE_DATA = ("num_classes", "masks", "oriented", "max_detections", "pre_nms_topk", "post_nms_topk", *QUERY_COUNTS)
# The keys for which the word `auto` stands for their preset's marked default.
DERIVED_KEYS = (*(f"model.{name}" for name in FOLLOW_THE_DATA), "optimizer.lr", "train.freeze_blocks")


def auto(value: float | list[int], batch: int | None = None) -> Any:
    """Mark a number, a switch or a list of numbers as a default. `batch` is the total batch that it was chosen for."""
    if isinstance(value, list):
        return [auto(item) for item in value]
    if batch is None:
        return f"${{oc.select:_auto,{value}}}"
    return f"${{oc.select:_auto_for_batch_{batch},{value}}}"


def spec_of(target: Any) -> "type[Spec] | None":
    """Return the dataclass with the types and defaults of a model's arguments, or None if `target` has none."""
    return getattr(target, "spec_type", None)


def built_in_spec(target: Any) -> "type[Spec] | None":
    """Do as `spec_of`, but only for memdet's own classes, which take exactly the fields of their spec."""
    spec = spec_of(target)
    if spec and target.family in FAMILIES and target is model_class(target.family):
        return spec
    return None


def model_defaults(target: Any) -> dict[str, Any]:
    """Return the defaults of the arguments that follow the data; none if `target` is no model of memdet's."""
    spec = spec_of(target)
    if spec is None:
        return {}
    defaults = spec().plain()
    return {name: defaults[name] for name in FOLLOW_THE_DATA if name in defaults}


def mark_unchanged(target: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Mark a model's arguments that follow the data and only repeat its defaults, as `**ViTDetSpec().plain()` does."""
    marked = dict(arguments)
    for name, default in model_defaults(target).items():
        if name in arguments and arguments[name] == default:
            marked[name] = auto(default)
    return marked


def mark_group(group: DictConfig, names: Iterable[str]) -> None:
    """Mark those of `names` that hold numbers, switches or lists of them."""
    written = _as_written(group)
    for name in names:
        value: Any = written.get(name)
        if all(isinstance(item, int | float) for item in _items_of(value)):
            group[name] = auto(value)


def take_defaults(config: DictConfig) -> dict[str, int | None]:
    """Replace every mark with its value. Return the keys that had one, each with the batch that it was chosen for."""
    defaults: dict[str, int | None] = {}
    for key, written in _written_values(config):
        items = _items_of(written)
        marks = list(filter(None, map(_mark_in, items)))
        if not marks:
            continue
        value = OmegaConf.select(config, key)
        if isinstance(written, list):
            value = list(value)
        OmegaConf.update(config, key, value, merge=False)
        if len(marks) == len(items):  # setting one number of a list sets the list
            batch = marks[0]["batch"]
            defaults[key] = int(batch) if batch else None
    return defaults


def is_reference(group: DictConfig, name: str) -> bool:
    """Say whether a key follows another key. To omegaconf, a mark looks like that too."""
    return OmegaConf.is_interpolation(group, name) and not _mark_in(_as_written(group)[name])


def _mark_in(written: Any) -> re.Match[str] | None:
    return MARK.fullmatch(written) if isinstance(written, str) else None


def _items_of(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _written_values(config: DictConfig) -> Iterator[tuple[str, Any]]:
    for group_key in MARKED_GROUPS:
        group = OmegaConf.select(config, group_key)
        if isinstance(group, DictConfig):
            for name, written in _as_written(group).items():
                yield f"{group_key}.{name}", written


def _as_written(group: DictConfig) -> dict[str, Any]:
    """Return a group's content with its references and marks left as text."""
    content: Any = OmegaConf.to_container(group, resolve=False)
    return content
