"""Records in detectron2's style, as a function that was given to `register_dataset` returns them."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from memdet.data.annotations.records import XYWH_ABS, XYXY_ABS
from memdet.data.formats.coco.fields import crowd_of, plain, shape_of, stated_area
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.shapes import Shape, centred_box, oriented_box, turned_corners
from memdet.data.formats.shared.values import first_stray, shown, to_integer, to_number
from memdet.data.limits import MAX_CLASSES
from memdet.data.problems import LabelError

PLACE_FORMAT = "annotations[{}] of {image}"
XYWHA_ABS = 4  # detectron2's BoxMode for a centre, a size, and an angle in degrees that turns anticlockwise


def read(splits: Mapping[str, Iterable[Any]], classes: Sequence[str] | None, name: str, collector: Collector) -> None:
    """Read the records of each split. `name` is the dataset's, and stands for the label file in messages."""
    with collector.reading(name):
        for number, class_name in enumerate(classes or ()):
            if collector.class_id(class_name) != number:
                raise LabelError(f"`classes` has {shown(class_name)} twice.")
    for split, records in splits.items():
        for number, record in enumerate(records):
            with collector.reading(name, f"{split} record {number}"):
                _read_record(record, split, name, collector, has_names=classes is not None)
    if classes is None and collector.classes:
        collector.report("unnamed-classes", name, "pass classes=[...] to register_dataset to name them.")
        _report_stray_class(name, collector)


def _read_record(record: Any, split: str, name: str, collector: Collector, has_names: bool) -> None:
    if not isinstance(record, Mapping) or not isinstance(record.get("file_name"), str | os.PathLike):
        raise LabelError(f"a record is a dict with `file_name` and `annotations`, but this is {shown(record)}.")
    annotations = record.get("annotations") or []
    if not isinstance(annotations, list | tuple) or not all(isinstance(entry, Mapping) for entry in annotations):
        raise LabelError(f"`annotations` is {shown(annotations)}, but must be a list of dicts.")

    path = os.path.abspath(record["file_name"])
    size = None
    if "width" in record:
        size = record["width"], record.get("height")
    image = collector.add_image(path, (split,), name, size, plain(record.get("image_id")))
    for place, entry in enumerate(annotations):
        with collector.reading(name, PLACE_FORMAT.format(place, image=path)):
            shape = _shape(entry)
            class_id = _class_id(entry.get("category_id"), collector, has_names)
            collector.add_object(image, class_id, place, shape, crowd_of(entry), stated_area(entry))


def _shape(entry: Mapping[str, Any]) -> Shape:
    mode = entry.get("bbox_mode", XYXY_ABS)
    if mode in (XYXY_ABS, XYWH_ABS):
        return shape_of(entry, bbox_has_size=mode == XYWH_ABS)
    if mode != XYWHA_ABS:
        message = f"bbox_mode is {shown(mode)}, but must be XYXY_ABS (0), XYWH_ABS (1) or XYWHA_ABS (4)."
        raise LabelError(message, "unsupported-label")

    bbox = plain(entry.get("bbox"))
    if not isinstance(bbox, list | tuple) or len(bbox) != 5:
        raise LabelError(f"bbox is {shown(bbox)}, but XYWHA_ABS needs a centre, a width, a height and an angle.")
    x, y, width, height, anticlockwise_degrees = (to_number(value, "a value of bbox") for value in bbox)
    shape = oriented_box(turned_corners(centred_box(x, y, width, height), -anticlockwise_degrees))
    shape.segmentation = plain(entry.get("segmentation"))
    return shape


def _class_id(value: Any, collector: Collector, has_names: bool) -> int:
    number = to_integer(value, "category_id")
    count = len(collector.classes) if has_names else MAX_CLASSES
    if not 0 <= number < count:
        raise LabelError(f"category_id is {number}, but must lie between 0 and {count - 1}, as an index of `classes`.")
    return collector.numbered_class(number)


def _report_stray_class(name: str, collector: Collector) -> None:
    """Without names, one mistyped number would add thousands of classes."""
    rows = collector.object_rows()
    counts = Counter(rows["class_id"].astype(int).tolist())
    stray = first_stray(counts)
    if stray in counts:
        first = rows[rows["class_id"] == stray][0]
        image = collector.images[int(first["image"])]
        collector.report("bad-label", name, f"{image.path} has category_id {stray}, far from the usual numbers.")
