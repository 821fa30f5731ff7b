"""Bringing the config of an earlier format's run up to today's, so that the run goes on as it was."""

from collections.abc import Mapping
from typing import Any

# The keys that format 1 lacks, each with the value that gives what its runs did. New runs have other defaults.
FORMAT_1_VALUES: dict[str, Any] = {
    "dataloader.train.one_shape": False,
    "dataloader.dataset.colours": "stored",
    "dataloader.train.limit_empty_tiles": False,
    "dataloader.dataset.literal_labels": True,
    "dataloader.dataset.group_copies": False,
}


def add_later_keys(config: dict[str, Any], format_version: int, is_detectron2: bool = False) -> None:
    """Give a stored config, in place, the keys that its format did not have.

    In detectron2's config, or an ONNX file's, only the way of reading the dataset is memdet's.
    """
    if format_version > 1:
        return
    for key, value in FORMAT_1_VALUES.items():
        if key.startswith("dataloader.dataset.") or not is_detectron2:
            group, name = _locate(config, key)
            group.setdefault(name, value)
    _keep_flips(config)
    _keep_mosaic(config)


def _keep_flips(config: dict[str, Any]) -> None:
    """Format 1 flipped horizontally unless told not to, took any text for True, and never swapped classes."""
    augmentation, _ = _locate(config, "dataloader.train.augmentation.horizontal_flip")
    is_a_subclass = "mosaic" in augmentation  # of one of memdet's, which all got this key
    if is_a_subclass or str(augmentation.get("_target_")).startswith("memdet."):
        augmentation.setdefault("horizontal_flip", True)
    for axis in ("horizontal", "vertical"):
        if augmentation.get(f"{axis}_flip"):
            augmentation[f"{axis}_flip"] = True
            augmentation.setdefault(f"{axis}_pairs", {})


def _keep_mosaic(config: dict[str, Any]) -> None:
    """Format 1 took True and False for the shares 1 and 0."""
    augmentation, name = _locate(config, "dataloader.train.augmentation.mosaic")
    if isinstance(augmentation.get(name), bool):
        augmentation[name] = float(augmentation[name])


def was_given_8_bits(config: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> bool:
    """Format 1's planner could take 8-bit state for `auto`, which only the checkpoint shows."""
    train, name = _locate(config, "train.optimizer_state")
    return bool(checkpoint["optimizer_state"] == "8bit" and train.get(name, "auto") == "auto")


def unstated_rounding(family: str, preprocessing: Mapping[str, Any]) -> int | None:
    """Format 1's ONNX files of fixed shape do not say whether the run kept proportions, nor within how many pixels."""
    is_square = preprocessing["height"] == preprocessing["width"]  # as RF-DETR is, unless it keeps them
    return {"yolos": 8, "detr": 1, "rfdetr": None if is_square else 16}.get(family)


def earlier_ways(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys in which a run keeps to format 1. They hold even if its preset or config file is named again."""
    kept = {}
    for key, value in FORMAT_1_VALUES.items():
        group, name = _locate(config, key)
        if name in group and group[name] == value:
            kept[key] = value
    return kept


def _locate(config: Mapping[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the group that holds a dotted key, and the key's name in it. A missing group gives an empty stand-in."""
    *groups, name = key.split(".")
    node: Any = config
    for group in groups:
        node = node[group] if isinstance(node.get(group), dict) else {}
    return node, name
