"""All that exists only for the runs and the ONNX files that earlier releases wrote.

Releases 0.1.0 and 0.2.0 wrote format 1. Such a run opens, predicts as it did, and resumes with the splits, classes and
pixels that it had. A stored config is plain data here: dicts and lists.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from memdet.data.augmentation.base import OPTIONAL_KEYS
from memdet.data.images.reading import ImageError, read_header
from memdet.data.options import DEFAULTS, LEGACY_WORDS, PREFIX
from memdet.models import FAMILIES
from memdet.models.registry import MODELS
from memdet.runs.layout import EXAMPLE_FILE, EXAMPLE_SIDE

AUGMENTATION = "dataloader.train.augmentation"
BATCH = "dataloader.train.total_batch_size"

# How labels were read before there were oriented boxes. The first runs of format 2 lack these keys too.
BEFORE_ORIENTED_BOXES = {"dataloader.dataset.corners": "never", "dataloader.dataset.dont_care": "class"}
# The keys that format 1 lacks, each with the value that gives what its runs did. New runs have other defaults.
FORMAT_1_VALUES: dict[str, Any] = {
    **BEFORE_ORIENTED_BOXES,
    "dataloader.train.one_shape": False,
    "dataloader.dataset.colours": "stored",
    "dataloader.train.limit_empty_tiles": False,
    "dataloader.dataset.literal_labels": True,
    "dataloader.dataset.group_copies": False,
}
# Of those, the keys that hold only for the run's own data. Other data is read as its labels were meant.
FOR_ITS_OWN_DATA = ("dataloader.dataset.literal_labels", *BEFORE_ORIENTED_BOXES)
# The defaults of vitdet_s that were tuned anew when it got model.class_pool.
RETUNED_KEYS = ("optimizer.params.backbone_factor",)
EARLIER_RFDETR_BATCH = 4


# A run's config.yaml.


def upgrade_config(config: dict[str, Any], format_version: int, is_detectron2: bool) -> None:
    """Give a run's stored config, in place, today's keys and words."""
    dataset = _group(config, "dataloader.dataset")
    if format_version == 1:
        _add_format_1_values(config, only_dataset=is_detectron2)
        _keep_augmentation(_group(config, AUGMENTATION))
    if dataset and not is_detectron2:  # detectron2's own mapper reads the pixels
        _name_first_release_rules(dataset, where_missing=LEGACY_WORDS)
    if dataset:
        for key, value in BEFORE_ORIENTED_BOXES.items():
            dataset.setdefault(key.removeprefix(PREFIX), value)
        for name, default in asdict(DEFAULTS).items():
            dataset.setdefault(name, default)
    _group(config, "train").setdefault("tile_size", None)


def _add_format_1_values(config: dict[str, Any], only_dataset: bool) -> None:
    for key, value in FORMAT_1_VALUES.items():
        if key.startswith(PREFIX) or not only_dataset:
            group_key, _, name = key.rpartition(".")
            _group(config, group_key).setdefault(name, value)


def _name_first_release_rules(dataset: dict[str, Any], where_missing: Collection[str]) -> None:
    """Release 0.1.0 had no keys for its rules of pixels, splits and classes. Release 0.2.0 called them `legacy`."""
    for name, rule in LEGACY_WORDS.items():
        is_unstated = name in where_missing and name not in dataset
        if is_unstated or dataset.get(name) == "legacy":
            dataset[name] = rule


def _keep_augmentation(augmentation: dict[str, Any]) -> None:
    """Format 1 flipped horizontally unless told not to, took any text for True, and never swapped classes."""
    is_a_subclass = "mosaic" in augmentation  # of one of memdet's, which all got this key
    if is_a_subclass or str(augmentation.get("_target_")).startswith("memdet."):
        augmentation.setdefault("horizontal_flip", True)
    for axis in ("horizontal", "vertical"):
        if augmentation.get(f"{axis}_flip"):
            augmentation[f"{axis}_flip"] = True
            augmentation.setdefault(f"{axis}_pairs", {})
    if isinstance(augmentation.get("mosaic"), bool):  # it took True and False for the shares 1 and 0
        augmentation["mosaic"] = float(augmentation["mosaic"])


def dataset_keys_for_other_data(dataset: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's `dataloader.dataset` without the earlier ways of reading that hold only for its own data."""
    keys = dict(dataset)
    for key in FOR_ITS_OWN_DATA:
        name = key.removeprefix(PREFIX)
        if keys.get(name) == FORMAT_1_VALUES[key]:
            keys[name] = getattr(DEFAULTS, name)
    return keys


# Resuming with the preset or the config file named again, whose defaults may have changed since.


def earlier_ways(config: Mapping[str, Any], is_its_own_data: bool, only_dataset: bool) -> dict[str, Any]:
    """Return the keys in which a run keeps to format 1. They stay when its record is written again as format 2."""
    kept = {}
    for key, value in FORMAT_1_VALUES.items():
        applies = (is_its_own_data or key not in FOR_ITS_OWN_DATA) and (key.startswith(PREFIX) or not only_dataset)
        if applies and value_of(config, key) == value:
            kept[key] = value
    return kept


def earlier_defaults(
    config: Mapping[str, Any], now: Callable[[str], Any], default_of: Callable[[str, str], Any]
) -> dict[str, Any]:
    """Return the keys in which a run keeps what its preset had when it began.

    `now` gives a key's value in this command's config, and `default_of` gives it in a preset.
    """
    return _earlier_vitdet_s(config, now, default_of) | _earlier_rfdetr(config, now, default_of)


def _earlier_rfdetr(
    config: Mapping[str, Any], now: Callable[[str], Any], default_of: Callable[[str, str], Any]
) -> dict[str, Any]:
    """An RF-DETR from when its presets took 4 images a step goes on with 4."""
    if not _is_rfdetr(config) or value_of(config, BATCH) != EARLIER_RFDETR_BATCH:
        return {}
    if now(BATCH) != default_of("rfdetr_nano", BATCH):
        return {}
    return {BATCH: EARLIER_RFDETR_BATCH}


def _earlier_vitdet_s(
    config: Mapping[str, Any], now: Callable[[str], Any], default_of: Callable[[str, str], Any]
) -> dict[str, Any]:
    """A `vitdet_s` from before `model.class_pool` goes on without it, and with the recipe that it had."""
    if value_of(config, "model.class_pool") or not now("model.class_pool"):
        return {}
    kept: dict[str, Any] = {"model.class_pool": 0}
    for key in RETUNED_KEYS:
        stored = value_of(config, key)
        if stored is not None and now(key) == default_of("vitdet_s", key):
            kept[key] = stored
    return kept


def rescaled_for_batch(
    config: Mapping[str, Any], now: Callable[[str], Any], own_batch: Any, own_steps: Any, explicit: Collection[str]
) -> dict[str, Any]:
    """Return the run's rate and steps, where they are what an earlier release made of this command's config.

    It fitted both to --batch-size even if a config file had set them, and never to a batch that the file set.
    `own_batch` and `own_steps` are the config's, before any override. `explicit` has the keys that the command sets.
    """
    if not _began_earlier(config) or not isinstance(own_batch, int) or own_batch < 1:
        return {}
    batch = now(BATCH)
    own_batches = [own_batch]
    if _is_rfdetr(config) and BATCH in explicit:  # its preset's batch has changed since
        own_batches.append(EARLIER_RFDETR_BATCH)

    kept = {}
    for batch_then in own_batches:
        rescaled = {"optimizer.lr": now("optimizer.lr") * (batch / batch_then) ** 0.5}
        if isinstance(own_steps, int | float) and now("train.max_iter") is not None:
            rescaled["train.max_iter"] = max(round(own_steps * batch_then / batch), 1)
        for key, value in rescaled.items():
            stored = value_of(config, key)
            if isinstance(stored, int | float) and math.isclose(stored, value):
                kept[key] = stored
    return kept


def _began_earlier(config: Mapping[str, Any]) -> bool:
    """A resumed run's record gets today's format and version, but it keeps its earlier way of reading labels."""
    return all(value_of(config, key) == value for key, value in BEFORE_ORIENTED_BOXES.items())


def _is_rfdetr(config: Mapping[str, Any]) -> bool:
    return value_of(config, "model.groups") is not None


def with_later_keys(stored: dict[str, Any], now: dict[str, Any], explicit: Collection[str]) -> tuple[dict, dict]:
    """Return both configs, by dotted key, without the differences that come only of keys that were added since.

    The defaults of such keys leave a run as it was. `explicit` has the keys that the command sets.
    """
    unset = {f"{AUGMENTATION}.{name}": default for name, default in OPTIONAL_KEYS.items()}
    later = {}
    for key, value in now.items():
        if key not in stored and key not in explicit and key.startswith(("train.", "model.", PREFIX)):
            later[key] = value
    return unset | later | stored, unset | now


# Checkpoints and other files of a run.


def name_of_model(family: str, own_class: str | None) -> str | None:
    """Return the registered name of a run's model. `own_class` is the dotted name of its class, if that is a user's.

    The run of a subclass used to store its base's name. It takes any name that the class has now, or else None.
    """
    if own_class is None or family not in FAMILIES:
        return family
    for name in list(MODELS.entries):
        if name not in FAMILIES and MODELS.find(name).__name__ == own_class.rpartition(".")[2]:
            return name
    return None


def was_given_8_bits(config: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> bool:
    """Format 1's planner could take 8-bit state for `auto`, which only the checkpoint shows."""
    was_left_open = value_of(config, "train.optimizer_state") in (None, "auto")
    return was_left_open and checkpoint["optimizer_state"] == "8bit"


def upgrade_memory_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Give the memory settings in a checkpoint those that its release did not have."""
    return {"offload_gradients": False, "cuda_graphs": False, **stored}


def unstated_image_side(folder: Path) -> int | None:
    """Release 0.1.0 did not record the size of its images. Its example shows it, unless that was shrunk."""
    try:
        side = max(read_header(str(folder / EXAMPLE_FILE))[0])
    except ImageError:
        return None
    return side if side < EXAMPLE_SIDE else None


# ONNX files.


def upgrade_onnx_dataset(dataset: dict[str, Any], format_version: int) -> None:
    """Give the dataset's keys in an ONNX file's metadata, in place, today's keys and words."""
    _name_first_release_rules(dataset, where_missing=["levels"])
    if format_version == 1:
        _add_format_1_values({"dataloader": {"dataset": dataset}}, only_dataset=True)


def unstated_rounding(family: str, preprocessing: Mapping[str, Any]) -> int | None:
    """Format 1's ONNX files of fixed shape do not say whether the run kept proportions, nor within how many pixels."""
    if family == "rfdetr":
        is_stretched = preprocessing["height"] == preprocessing["width"]
        return None if is_stretched else 16
    return {"yolos": 8, "detr": 1}.get(family)


def unstated_arguments(path: Path, rows: int) -> dict[str, Any]:
    """Release 0.1.0 stored no arguments in an ONNX file, whose outputs have `rows` detections. Take its presets'."""
    import onnx

    graph = onnx.load(path, "protobuf", load_external_data=False).graph
    arguments: dict[str, Any] = {"max_detections": rows}
    is_vitdet = len(graph.input) == 2
    if is_vitdet:
        is_vitdet_s = any(".stem." in weight.name for weight in graph.initializer)
        arguments["score_threshold"] = 0.01 if is_vitdet_s else 0.05
    return arguments


def value_of(config: Mapping[str, Any], key: str) -> Any:
    """Return the value of a dotted key in a stored config, or None if it has no such key."""
    group_key, _, name = key.rpartition(".")
    return _group(config, group_key).get(name)


def _group(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the group with this dotted key. A missing group gives an empty stand-in."""
    group: Any = config
    for name in key.split("."):
        group = group.get(name)
        if not isinstance(group, dict):
            return {}
    return group
