"""Records in detectron2's style, from a registered function."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from memdet.data.annotations.records import XYWH_ABS, XYXY_ABS
from memdet.data.formats.coco.reader import corners, crowd_of, stated_area
from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE, Collector
from memdet.data.formats.shared.values import first_stray, shown, to_integer
from memdet.data.limits import MAX_CLASSES
from memdet.data.problems import LabelError

PLACE_FORMAT = "annotations[{}] of {image}"


def read(splits: Mapping[str, Iterable[Any]], classes: Sequence[str] | None, name: str, collector: Collector) -> None:
    with collector.reading(name):
        for number, class_name in enumerate(classes or ()):
            if collector.class_id(class_name) != number:
                raise LabelError(f"`classes` has {shown(class_name)} twice.")
    for split, records in splits.items():
        for number, record in enumerate(records):
            with collector.reading(name, f"{split} record {number}"):
                _read_record(record, split, name, collector, classes is not None)
    if classes is None and collector.classes:
        collector.report("unnamed-classes", name, "pass classes=[...] to register_dataset to name them.")
        numbers = Counter(map(int, collector.objects[1::9]))
        if (stray := first_stray(numbers)) in numbers:
            image = collector.images[int(collector.objects[9 * collector.objects[1::9].index(stray)])]
            collector.report("bad-label", name, f"{image.path} has category_id {stray}, far from the usual numbers.")


def _read_record(record: Any, split: str, name: str, collector: Collector, has_names: bool) -> None:
    if not isinstance(record, Mapping) or not isinstance(record.get("file_name"), str | os.PathLike):
        raise LabelError(f"a record is a dict with `file_name` and `annotations`, but this is {shown(record)}.")
    annotations = record.get("annotations") or []
    if not isinstance(annotations, list | tuple) or not all(isinstance(entry, Mapping) for entry in annotations):
        raise LabelError(f"`annotations` is {shown(annotations)}, but must be a list of dicts.")
    path = os.path.abspath(record["file_name"])
    size = (record.get("width"), record.get("height")) if "width" in record else None
    image = collector.add_image(path, (split,), name, size, _plain(record.get("image_id")))
    for place, entry in enumerate(annotations):
        with collector.reading(name, PLACE_FORMAT.format(place, image=path)):
            mode = entry.get("bbox_mode", XYXY_ABS)
            if mode not in (XYXY_ABS, XYWH_ABS):
                message = f"bbox_mode is {shown(mode)}, not XYXY_ABS (0) or XYWH_ABS (1). {UNSUPPORTED_ADVICE}"
                raise LabelError(message, "unsupported-label")
            collector.add_object(
                image,
                _class_id(entry.get("category_id"), collector, has_names),
                place,
                corners(_plain(entry.get("bbox")), from_size=mode == XYWH_ABS),
                _plain(entry.get("segmentation")),
                crowd_of(entry),
                stated_area(entry.get("area")),
            )


def _class_id(value: Any, collector: Collector, has_names: bool) -> int:
    number = to_integer(value, "category_id")
    count = len(collector.classes) if has_names else MAX_CLASSES
    if not 0 <= number < count:
        raise LabelError(f"category_id is {number}, but must lie between 0 and {count - 1}, as an index of `classes`.")
    return collector.numbered_class(number)


def _plain(value: Any) -> Any:
    """Turn an array or a tensor into Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value
