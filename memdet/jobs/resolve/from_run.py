"""The keys that a stored run has settled: the run that is resumed, or the run whose weights are scored.

They hold even if the command names the run's preset or config file again, unless it sets them itself.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from memdet.config.architecture import describing_file
from memdet.config.defaults import QUERY_COUNTS
from memdet.config.detectron2 import AUGMENTATIONS
from memdet.config.draft import Change, Draft
from memdet.config.lazy import to_plain
from memdet.config.presets import load_preset
from memdet.data.options import DEFAULTS, PREFIX
from memdet.jobs.detectron2.mapper import flip_axes
from memdet.jobs.flips import FLIP_KEYS
from memdet.jobs.resolve.reading import SOURCE, Purpose
from memdet.jobs.resolve.record import require_transform
from memdet.runs import migrate
from memdet.runs.description import RunDescription
from memdet.runs.layout import CONFIG_FILE, checkpoints_in, has_detectron2_config, holds_run
from memdet.runs.weights import run_of

QUERY_KEYS = tuple(f"model.{name}" for name in QUERY_COUNTS)
# These decide which weights a model has, so they follow the data only in a new training run.
SHAPE_KEYS = (*QUERY_KEYS, "model.oriented")
DERIVED_ONCE = ("optimizer.lr", "train.freeze_blocks", *SHAPE_KEYS, *FLIP_KEYS)
# The dataset's keys that say which images are held out, and those that say how files are read.
SPLITTING = ("val_data", "val_fraction")
READING = ("levels", "bands", "orientation", "splits", "class_list", "encoding")


@dataclass(frozen=True)
class StoredRun:
    record: RunDescription
    file: str  # which holds the record


def run_to_resume(folder: Path, known: RunDescription | None, draft: Draft, purpose: Purpose) -> StoredRun | None:
    """Return the run in `folder` if it has a checkpoint. `known` is its record, if that has been read already."""
    has_checkpoint = bool(checkpoints_in(folder))
    has_record = (folder / CONFIG_FILE).is_file() and not has_detectron2_config(folder)
    if not (has_checkpoint or (has_record and holds_run(folder))):
        return None
    record = known or RunDescription.read(folder, allow_detectron2=True)
    if purpose == "train":
        require_transform(folder, record, draft, draft.explicit)
    if not has_checkpoint:
        return None
    return StoredRun(record, str(folder / CONFIG_FILE))


def to_resume(draft: Draft, run: StoredRun, own_batch: Any, own_steps: Any) -> list[Change]:
    """`own_batch` and `own_steps` are those of the preset or the config file, before any override."""
    record = run.record
    keys = _splitting(draft, record) | _earlier_ways(draft, record, is_its_own_data=True)
    if not draft.is_detectron2:
        keys |= _reading(draft, record) | _micro_batch(draft, record)
        keys |= migrate.earlier_defaults(record.config, draft.get, _preset_default)
        keys |= migrate.rescaled_for_batch(record.config, draft.get, own_batch, own_steps, draft.explicit)
    keys = _unless_given(draft, keys) | _timed_length(draft, record)
    if not draft.is_detectron2:
        keys |= _derived_before(draft, record)

    changes = [Change(key, value, "The run that is resumed has this.", file=run.file) for key, value in keys.items()]
    return changes + _starting_weights(draft, run)


def to_score(draft: Draft) -> list[Change]:
    """If the starting weights are a run's, they are scored on images that are split and read as that run's were."""
    weights = str(draft.get("train.init_checkpoint"))
    record = run_of(weights)
    if record is None:
        return []

    is_its_own_data = record.was_trained_on(to_plain(draft.get(SOURCE)))
    is_memdets_model = bool(record.arguments) and not draft.is_detectron2
    keys: dict[str, Any] = {}
    if is_its_own_data:
        keys |= _splitting(draft, record)
    if is_its_own_data or is_memdets_model:
        keys |= _earlier_ways(draft, record, is_its_own_data)
    keys = _unless_given(draft, keys)
    if is_memdets_model:
        keys |= _unless_given(draft, _reading(draft, record)) | _tiles(draft, record)
        if "model.oriented" in draft.defaults:
            keys["model.oriented"] = record.arguments.get("oriented", False)
    file = describing_file(weights)
    return [Change(key, value, f"{weights} was trained with this.", file=file) for key, value in keys.items()]


def close_keys(draft: Draft, resumed: StoredRun | None, purpose: Purpose) -> None:
    """Some keys follow the data only in a new training run. In any other, take them off the draft's defaults."""
    if resumed or purpose == "evaluate":
        for key in SHAPE_KEYS:
            draft.defaults.pop(key, None)
    if resumed and draft.is_detectron2:
        flips_now = flip_axes(to_plain(draft.get(AUGMENTATIONS)))
        flips_before = flip_axes(resumed.record.value(AUGMENTATIONS))
        if flips_now <= flips_before:
            draft.defaults.pop(AUGMENTATIONS, None)


def _splitting(draft: Draft, record: RunDescription) -> dict[str, Any]:
    """Split otherwise, the run would be validated on images that it has already trained on."""
    stored = record.setting("dataloader", "dataset")
    keys = {}
    for name in SPLITTING:
        if name in stored and draft.get(PREFIX + name) == getattr(DEFAULTS, name):
            keys[PREFIX + name] = stored[name]
    return keys


def _reading(draft: Draft, record: RunDescription) -> dict[str, Any]:
    """Return how the run read its files, where this command leaves that open."""
    stored = record.setting("dataloader", "dataset")
    return {PREFIX + name: stored[name] for name in READING if name in stored and draft.get(PREFIX + name) == "auto"}


def _micro_batch(draft: Draft, record: RunDescription) -> dict[str, Any]:
    """It is part of the recipe if the model's gradient depends on it."""
    key = "train.micro_batch_size"
    if not record.depends_on_split or draft.get(key) != "auto":
        return {}
    return {key: record.value(key)}


def _tiles(draft: Draft, record: RunDescription) -> dict[str, Any]:
    if draft.get("train.tile_size") != "auto":
        return {}
    return {"train.tile_size": record.value("train.tile_size")}


def _earlier_ways(draft: Draft, record: RunDescription, is_its_own_data: bool) -> dict[str, Any]:
    return migrate.earlier_ways(record.config, is_its_own_data, only_dataset=draft.is_detectron2)


def _derived_before(draft: Draft, record: RunDescription) -> dict[str, Any]:
    """Return the run's values for the keys that this command leaves to be derived."""
    keys = _tiles(draft, record)
    for key in DERIVED_ONCE:
        *group, name = key.split(".")
        is_open = key in draft.defaults or draft.get(key) == "auto"
        if is_open and name in record.setting(*group):
            keys[key] = record.value(key)
    return keys


def _timed_length(draft: Draft, record: RunDescription) -> dict[str, Any]:
    """The same hours stand for the same steps, however fast the machine is today. Else the schedule would move."""
    hours = draft.get("train.hours")
    if draft.get("train.max_iter") is None and hours is not None and hours == record.value("train.hours"):
        return {"train.max_iter": record.value("train.max_iter")}
    return {}


def _starting_weights(draft: Draft, run: StoredRun) -> list[Change]:
    key = "train.init_checkpoint"
    before, now = run.record.value(key), draft.get(key)
    if before is None or before == now:
        return []
    reason = f"Not applied, since the weights come from the checkpoint: {key} was {before} and is now {now}."
    return [Change(key, before, reason, announce=True, file=run.file)]


def _preset_default(preset: str, key: str) -> Any:
    return OmegaConf.select(load_preset(preset), key)


def _unless_given(draft: Draft, keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in draft.explicit}
