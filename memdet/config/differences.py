"""The settings in which some runs differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from memdet.config.completing import plain_defaults
from memdet.config.lazy import TARGET, to_plain
from memdet.config.overrides import CLASSES, PAIRS
from memdet.data.augmentation.base import OPTIONAL_KEYS
from memdet.models import FAMILIES, model_class
from memdet.runs.description import DETECTRON2_FAMILY, REFERENCES, RunDescription, without_addresses

AUGMENTATION = "dataloader.train.augmentation"
MAPS = (CLASSES, *PAIRS)  # these are values, and not groups of settings

Flat = dict[str, Any]  # values by dotted key


def differing_settings(records: Sequence[RunDescription]) -> list[Flat]:
    """Return, for each run, its values of the keys in which the runs differ.

    Where two runs call different things, such as two families of model, the call's name shows that. The arguments that
    only one of them takes are then no difference.
    """
    settings = [_flatten(record.config) for record in records]
    _fill_in_defaults(records, settings)
    for own in settings:
        own.pop("train.output_dir", None)
        for key, source in REFERENCES.items():
            if own.get(key) == own.get(source):
                own.pop(key, None)

    all_keys: dict[str, None] = {}
    for own in settings:
        all_keys |= dict.fromkeys(own)
    differing = [key for key in all_keys if _differs(key, settings)]
    return [{key: own.get(key) for key in differing} for own in settings]


def _differs(key: str, settings: Sequence[Flat]) -> bool:
    call_key = f"{key.rpartition('.')[0]}.{TARGET}"
    calls_that_take_it = [own.get(call_key) for own in settings if key in own]
    values = [own.get(key) for own in settings if own.get(call_key) in calls_that_take_it]
    return any(value != values[0] for value in values)


def _fill_in_defaults(records: Sequence[RunDescription], settings: Sequence[Flat]) -> None:
    """An older run lacks the keys that were added since. It ran as their defaults do, so they are no difference."""
    common = _flatten(to_plain(plain_defaults()))
    del common[AUGMENTATION]
    common |= {f"{AUGMENTATION}.{name}": default for name, default in OPTIONAL_KEYS.items()}
    for record, own in zip(records, settings, strict=True):
        if record.family == DETECTRON2_FAMILY:
            continue
        defaults = dict(common)
        if _lacks_model_keys(record, records):
            spec = model_class(record.family).spec_type
            assert spec is not None
            defaults |= _flatten({"model": spec().plain()})
        for key, default in defaults.items():
            own.setdefault(key, default)


def _lacks_model_keys(record: RunDescription, records: Sequence[RunDescription]) -> bool:
    """Ask this first, since a family's defaults may take seconds to import."""
    if record.family not in FAMILIES:
        return False
    relatives = [other for other in records if other.family == record.family]
    return any(other.setting("model").keys() - record.setting("model").keys() for other in relatives)


def _flatten(group: Mapping[Any, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for name, value in group.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in MAPS:
            flat |= _flatten(value, f"{key}.")
        else:
            flat[key] = without_addresses(value)
    return flat
