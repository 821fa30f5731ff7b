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
    registered = set(DatasetCatalog.list())
    train = name if name in registered else f"{name}_train"
    if train not in registered:
        return None
    validation = _validation_name(train, registered)
    splits = {"train": catalog_records(train)}
    if validation:
        splits["val"] = catalog_records(validation)

    # A COCO file's class names are set only as it is read, so this comes after the records.
    classes = MetadataCatalog.get(train).get("thing_classes")
    if validation and MetadataCatalog.get(validation).get("thing_classes", classes) != classes:
        raise DataError(f"detectron2's datasets '{train}' and '{validation}' have different thing_classes.")
    return Registration(lambda: splits, classes)


def _validation_name(train: str, registered: set[str]) -> str | None:
    """Return the registered name that has a word for validation in place of the last `train`."""
    for word in VALIDATION_WORDS:
        sibling = re.sub(r"train(?!.*train)", word, train)
        if sibling != train and sibling in registered:
            return sibling
    return None
