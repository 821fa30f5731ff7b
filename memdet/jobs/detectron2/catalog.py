"""detectron2's DatasetCatalog, as a source of datasets for memdet. Importing this does not import detectron2."""

import re
from typing import Any

from memdet.data.datasets.catalog import Registration, add_lookup
from memdet.errors import DataError

VALIDATION_WORDS = ("val", "valid", "validation", "test")


def know_catalog_names() -> None:
    """Have memdet ask the catalog about names that it does not know."""
    add_lookup(_look_up)


def catalog_records(name: str) -> list[dict[str, Any]]:
    from detectron2.data import DatasetCatalog

    try:
        return list(DatasetCatalog.get(name))
    except OSError as error:
        raise DataError(f"detectron2's dataset '{name}' cannot be read: {error}") from error


def _look_up(name: str) -> Registration | None:
    """`x_train` and `x` both stand for `x_train`, with `x_val` or its like for validation if there is one."""
    try:
        from detectron2.data import DatasetCatalog, MetadataCatalog
    except Exception:  # absent, or broken on this torch: either way nothing is registered with it
        return None
    train = next((found for found in (name, f"{name}_train") if found in DatasetCatalog.list()), None)
    if train is None:
        return None
    siblings = (re.sub(r"train(?!.*train)", word, train) for word in VALIDATION_WORDS)
    validation = next((found for found in siblings if found != train and found in DatasetCatalog.list()), None)
    splits = {"train": catalog_records(train)} | ({"val": catalog_records(validation)} if validation else {})
    # Only now: a COCO file's class names are set as it is read.
    classes = MetadataCatalog.get(train).get("thing_classes")
    if validation and MetadataCatalog.get(validation).get("thing_classes", classes) != classes:
        raise DataError(f"detectron2's datasets '{train}' and '{validation}' have different thing_classes.")
    return Registration(lambda: splits, classes)
