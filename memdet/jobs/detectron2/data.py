"""Handing data that memdet has read to detectron2, for --data."""

import atexit
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_json
from detectron2.structures import BoxMode
from omegaconf import DictConfig

from memdet.config.detectron2 import NAME_KEYS, NAMES
from memdet.config.draft import Change, Resolved
from memdet.config.lazy import groups_in
from memdet.data.annotations.records import Records
from memdet.data.prepare import PreparedData

TEST_NAME = "memdet_test"


def register_splits(data: PreparedData, masks: bool) -> None:
    """Put the data into detectron2's catalog, under the names that the resolved config has."""
    for split, name in NAMES.items():
        _register(name, data.splits[split], data.classes, masks)
    if data.has_test_split:
        _register(TEST_NAME, data.splits["test"], data.classes, masks)


def config_for_test(resolved: Resolved) -> DictConfig:
    """Return a copy of the config whose loader and evaluators take the test split in place of the validation split."""
    keys = {NAME_KEYS["val"]: TEST_NAME}
    for key, evaluator in groups_in(resolved.config.dataloader.get("evaluator"), "dataloader.evaluator"):
        if "dataset_name" in evaluator:
            keys[f"{key}.dataset_name"] = TEST_NAME
        if evaluator.get("output_dir"):  # which holds the validation's detections
            keys[f"{key}.output_dir"] = os.path.join(evaluator.output_dir, "test")
    changes = [Change(key, value, "This is for the test split.") for key, value in keys.items()]
    return resolved.with_changes(changes).config


def write_ground_truth(name: str) -> None:
    """Give COCOEvaluator the file that it needs. One that it wrote itself would outlive changes to the labels."""
    metadata = MetadataCatalog.get(name)
    if metadata.get("json_file") is None:
        folder = tempfile.mkdtemp(prefix="memdet-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        metadata.json_file = str(Path(folder) / f"{name}.json")
        convert_to_coco_json(name, metadata.json_file)


def _register(name: str, records: Records, classes: list[str], masks: bool) -> None:
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop(name, None)
    DatasetCatalog.register(name, partial(_detectron2_records, records, masks))
    MetadataCatalog.get(name).set(thing_classes=list(classes), evaluator_type="coco")


def _detectron2_records(records: Records, masks: bool) -> list[dict[str, Any]]:
    """Return plain records. With `masks` every object needs one, so an object that has none gets its box."""
    plain = list(records)
    for record in plain:
        for annotation in record["annotations"]:
            annotation["bbox_mode"] = BoxMode.XYXY_ABS
            x0, y0, x1, y1 = annotation["bbox"]
            if masks:
                annotation.setdefault("segmentation", [[x0, y0, x1, y0, x1, y1, x0, y1]])
            else:
                annotation.pop("segmentation", None)
    return plain
