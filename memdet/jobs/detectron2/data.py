"""Pointing a detectron2 config at data that memdet has read, for --data."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_json
from detectron2.structures import BoxMode
from omegaconf import DictConfig, ListConfig, OmegaConf

from memdet.config.lazy import arguments_of, literal
from memdet.data.annotations.records import Records
from memdet.data.prepare import PreparedData
from memdet.errors import ConfigError

NAMES = {"train": "memdet_train", "val": "memdet_val"}
TEST_NAME = "memdet_test"
NAME_KEYS = {"train": "dataloader.train.dataset.names", "val": "dataloader.test.dataset.names"}
MASK_ARGUMENTS = ("mask_in_features", "mask_pooler", "mask_head")


def follow_data(config: DictConfig, data: PreparedData, explicit: frozenset[str]) -> list[str]:
    """Register the data, and set the config's datasets, class count and masks. Return notes for the user."""
    _check(config, explicit)
    config.dataloader.dataset.source = literal(data.stored_source)
    config.dataloader.dataset.val_data = literal(data.options.val_data)
    _set_class_count(config, data, explicit)
    has_mask_head = bool(OmegaConf.select(config, "model.roi_heads.mask_head"))
    masks = has_mask_head and data.has_masks
    notes = _fit_mapper_to_masks(config, data) if masks else _turn_masks_off(config, has_mask_head)
    if (data.options.levels, data.options.bands) != ("auto", "auto"):
        notes.append(
            "Warning: the config's own mapper reads the images, so dataloader.dataset.levels and .bands are not "
            "applied. detectron2's clips deep pixels at 255: save what memdet.read_image returns, or use a preset."
        )
    for split, name in NAMES.items():
        _register(name, data.splits[split], data.classes, masks)
        if OmegaConf.select(config, NAME_KEYS[split]) is not None:
            OmegaConf.update(config, NAME_KEYS[split], name, merge=False)
    if data.has_test_split:
        _register(TEST_NAME, data.splits["test"], data.classes, masks)
    for _, node in _nodes(config.dataloader.get("evaluator"), ""):
        if "dataset_name" in node:
            node.dataset_name = NAMES["val"]
    return notes


def config_for_test(config: DictConfig) -> DictConfig:
    """Return a copy whose loader and evaluators take the test split in place of the validation split."""
    config = deepcopy(config)
    OmegaConf.update(config, NAME_KEYS["val"], TEST_NAME, merge=False)
    for _, node in _nodes(config.dataloader.get("evaluator"), ""):
        if "dataset_name" in node:
            node.dataset_name = TEST_NAME
        if node.get("output_dir"):  # which holds the validation's detections
            node.output_dir = literal(os.path.join(node.output_dir, "test"))
    return config


def write_ground_truth(name: str) -> None:
    """Give their COCOEvaluator the file that it needs. One that it wrote itself would outlive changes to the labels."""
    metadata = MetadataCatalog.get(name)
    if metadata.get("json_file") is None:
        folder = tempfile.mkdtemp(prefix="memdet-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        metadata.json_file = str(Path(folder) / f"{name}.json")
        convert_to_coco_json(name, metadata.json_file)


def _check(config: DictConfig, explicit: frozenset[str]) -> None:
    if OmegaConf.select(config, NAME_KEYS["train"]) is None:
        raise ConfigError(f"--data sets {NAME_KEYS['train']}, which this config does not have.")
    if both := sorted(explicit & set(NAME_KEYS.values())):
        raise ConfigError(f"--data and {both[0]} both name the data. Give only one.")
    for key in ("model.roi_heads.keypoint_head", "model.sem_seg_head"):
        if OmegaConf.select(config, key):
            raise ConfigError(
                f"--data gives boxes and masks, and {key} needs more. Register the dataset with detectron2 "
                f"(--register FILE), and set {' and '.join(NAME_KEYS.values())}."
            )


def _set_class_count(config: DictConfig, data: PreparedData, explicit: frozenset[str]) -> None:
    holders = {path: node for path, node in _nodes(config.model, "model") if "num_classes" in node}
    if not holders:
        raise ConfigError("--data sets the model's num_classes, and nothing in this config's `model` has that key.")
    for path, node in holders.items():
        if f"{path}.num_classes" in explicit and node.num_classes != len(data.classes):
            raise ConfigError(
                f"{path}.num_classes is {node.num_classes}, but {data.source} has {len(data.classes)} classes. "
                "Leave it out: the count is taken from the data."
            )
        # A backbone's is for ImageNet, and a mask head's 1 means one mask for all classes.
        is_other = ".backbone" in path or (path.endswith("mask_head") and node.num_classes == 1)
        if not is_other and not OmegaConf.is_interpolation(node, "num_classes"):
            node.num_classes = len(data.classes)


def _turn_masks_off(config: DictConfig, has_mask_head: bool) -> list[str]:
    for name in MASK_ARGUMENTS if has_mask_head else ():
        config.model.roi_heads.pop(name, None)
    mapper = config.dataloader.train.get("mapper") or {}
    for name in ("use_instance_mask", "recompute_boxes"):  # the second takes boxes from masks
        if name in mapper:
            mapper[name] = False
    return ["The data has no masks, so the mask head is left out."] if has_mask_head else []


def _fit_mapper_to_masks(config: DictConfig, data: PreparedData) -> list[str]:
    records, mapper, notes = data.splits["train"], config.dataloader.train.get("mapper"), []
    objects = (each for record in records for each in record["annotations"] if not each["iscrowd"])
    if any(isinstance(each.get("segmentation"), dict) for each in objects) and (
        "instance_mask_format" in arguments_of(mapper)
    ):
        mapper.instance_mask_format = "bitmask"
        notes.append("Some masks are run-length encoded, so dataloader.train.mapper.instance_mask_format is bitmask.")
    if bare := int((records.trainable & ~records.has_mask).sum()):
        notes.append(f"detectron2 needs a mask for every object, so the {bare:,} without one get their whole box.")
    return notes


def _register(name: str, records: Records, classes: list[str], masks: bool) -> None:
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop(name, None)
    DatasetCatalog.register(name, partial(_as_their_records, records, masks))
    MetadataCatalog.get(name).set(thing_classes=list(classes), evaluator_type="coco")


def _as_their_records(records: Records, masks: bool) -> list[dict[str, Any]]:
    plain = list(records)
    for each in (each for record in plain for each in record["annotations"]):
        each["bbox_mode"] = BoxMode.XYXY_ABS
        x0, y0, x1, y1 = each["bbox"]
        if masks:
            each.setdefault("segmentation", [[x0, y0, x1, y0, x1, y1, x0, y1]])
        else:
            each.pop("segmentation", None)
    return plain


def _nodes(node: Any, path: str) -> Iterator[tuple[str, DictConfig]]:
    """Yield every group of settings within `node`, with its key."""
    if isinstance(node, DictConfig):
        yield path, node
    keys = list(node) if isinstance(node, DictConfig) else range(len(node)) if isinstance(node, ListConfig) else ()
    for key in keys:
        if not OmegaConf.is_interpolation(node, key):
            yield from _nodes(node.get(key), f"{path}.{key!s}")
