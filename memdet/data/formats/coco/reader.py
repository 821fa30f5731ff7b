"""COCO JSON, in the layouts of COCO itself, Roboflow, CVAT and Label Studio."""

import math
import os
import re
from array import array
from collections.abc import Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import SourceIds
from memdet.data.formats.shared.collector import IGNORED, NO_BOX, UNSUPPORTED_ADVICE, Collector, class_name
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.split_names import split_in
from memdet.data.formats.shared.text import has_key, keys_found, peek, read_json, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import is_set, shown, to_flag, to_number
from memdet.data.limits import MAX_COCO_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "annotations[{}]"
CONTENT = re.compile(r'"(images|annotations)"\s*:\s*\[\s*[{\]]|"(image_id|iscrowd|file_name)"\s*:')
TELLING_NAME = re.compile(r"annotation|instances|coco|^result\.json$|^(train|val|valid|test)\d*\.json$", re.IGNORECASE)
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
LISTS = {"images": "file_name", "annotations": "image_id", "categories": "name"}  # with a field of their entries
SPECIAL_KEYS = frozenset({"attributes", "rotation", "keypoints", "segments_info"})
MARKS = ("ignore", "deleted")  # from crowd-counting sets and MMDetection, and from COCO Annotator
CHUNK = 1024  # annotations
ENOUGH_TO_JUDGE = 10  # boxes in a file, before their sizes say anything about its convention


def label_files(tree: Tree) -> list[str]:
    files = [path for path in tree.labels(".json") if _has_coco_content(path)]
    if any(os.path.basename(path).startswith("instances_") for path in files):
        return [path for path in files if not os.path.basename(path).startswith(OTHER_TASKS)]
    return files


def _has_coco_content(path: str) -> bool:
    text = peek(path)
    return text.lstrip().startswith("{") and bool(CONTENT.search(text)) and not has_key(text, "imagePath")


def _is_for_another_task(path: str) -> bool:
    return os.path.basename(path).startswith(OTHER_TASKS) and _has_coco_content(path)


def _has_coco_name(path: str) -> bool:
    name = os.path.basename(path)
    return bool(TELLING_NAME.search(name)) and not name.startswith(OTHER_TASKS) and peek(path).lstrip()[:1] != "["


def read(tree: Tree, collector: Collector) -> None:
    finder = ImageFinder(tree, collector)
    candidates = [path for path in tree.labels(".json") if not _is_for_another_task(path)]
    files = with_damaged({*label_files(tree), *filter(_has_coco_name, candidates)}, candidates, tree, collector)
    for path in sorted(files, key=lambda path: tree.split_of(path) != "train"):  # train's class order wins
        with collector.reading(path):
            _File(path, collector).read(tree, finder)
    if not tree.chosen:
        finder.report_unclaimed("list it under `images`")


class _File:
    def __init__(self, path: str, collector: Collector) -> None:
        self.path, self.collector = path, collector
        self.content = read_json(path, collector, MAX_COCO_BYTES)
        if isinstance(self.content, dict) and not collector.options.literal_labels:
            _correct_keys(self.content)
        if not isinstance(self.content, dict) or not isinstance(self.content.get("images"), list):
            raise unreadable(
                "this is not COCO JSON, which has the lists `images`, `annotations` and `categories`."
                f"{keys_found(self.content)} Export the labels as COCO, Pascal VOC, YOLO or LabelMe."
            )
        self.images: dict[Any, int | None] = {}  # by id; None where the entry is deleted or reported as unreadable
        self.class_ids: dict[Any, int] = {}
        self.category_ids: dict[str, Any] = {}
        self.with_keypoints: list[int] = []

    def entries(self, key: str) -> list[Any]:
        entries = self.content.get(key) or []
        if not isinstance(entries, list):
            raise unreadable(f"`{key}` is {shown(entries)}, but must be a list.")
        return entries

    def read(self, tree: Tree, finder: ImageFinder) -> None:
        collector, split = self.collector, tree.split_of(self.path)
        may_be_unlabelled = split == "test" or (not split and collector.options.literal_labels)
        if "annotations" not in self.content and not may_be_unlabelled:
            advice = 'If its images show no object, add "annotations": [].'
            raise unreadable(f"the file has no `annotations`.{keys_found(self.content)} {advice}")
        self.read_categories()
        splits = (split,) if split and not tree.chosen else ()
        hint = split or split_in(os.path.basename(self.path))
        first_image = len(collector.images)
        for place, entry in enumerate(self.entries("images")):
            try:
                self.read_image(_as_object(entry), finder, splits, hint)
            except LabelError as error:
                collector.report_error(error, self.path, f"images[{place}]")
        first = collector.object_count
        annotations = self.entries("annotations")
        for start in range(0, len(annotations), CHUNK):
            self.read_annotations(annotations[start : start + CHUNK], start)
        if self.with_keypoints:
            finding = f"this and {len(self.with_keypoints) - 1:,} more annotations have keypoints"
            place_name = PLACE_FORMAT.format(self.with_keypoints[0])
            collector.report_unless_named(self.path, finding, "coco", "use their boxes and masks alone", place_name)
        self.check_convention(first_image, first)

    def read_categories(self) -> None:
        categories: dict[Any, dict[str, Any]] = {}
        for place, entry in enumerate(self.entries("categories")):
            with self.collector.reading(self.path, f"categories[{place}]"):
                key = _key(_as_object(entry).get("id"), "id")
                if categories.setdefault(key, entry).get("name") != entry.get("name"):
                    raise LabelError(f"id {key} is both {shown(categories[key].get('name'))} and this category.")
        if not categories and self.entries("annotations"):
            raise unreadable("the file has no `categories`, so its classes have no names.")
        for key in sorted(categories, key=lambda key: (isinstance(key, str), key)):
            name = categories[key].get("name")
            if self.is_unused_parent(key, categories):
                self.collector.report("parent-category", self.path, f"{shown(name)} only groups the other categories.")
                continue
            with self.collector.reading(self.path, f"category {key}"):
                self.class_ids[key] = -1
                if not is_set(categories[key].get("deleted")):
                    self.class_ids[key] = self.collector.class_id(name)
                    self.category_ids.setdefault(class_name(name), categories[key]["id"])

    def is_unused_parent(self, key: Any, categories: dict[Any, dict[str, Any]]) -> bool:
        """Roboflow adds the project's name as a first category, and makes it the supercategory of the rest."""
        name = categories[key].get("name")
        if key != 0 or not any(other.get("supercategory") == name for at, other in categories.items() if at != 0):
            return False
        entries = self.entries("annotations")
        return not any(isinstance(entry, dict) and entry.get("category_id") in (0, "0") for entry in entries)

    def read_image(self, entry: dict[str, Any], finder: ImageFinder, splits: tuple[str, ...], hint: str | None) -> None:
        key = _key(entry.get("id"), "id")
        earlier = self.images.setdefault(key, None)
        if is_set(entry.get("deleted")):
            return
        stated = entry.get("file_name") or entry.get("coco_url") or entry.get("path")  # LVIS has only the URL
        if not isinstance(stated, str):
            raise LabelError(f"file_name is {shown(stated)}.")
        path = finder.find_or_expect(stated, self.path, hint)
        if earlier is None:
            size = entry.get("width"), entry.get("height")
            self.images[key] = self.collector.add_image(path, splits, self.path, size, key)
            self.collector.images[-1].source_ids = SourceIds(entry["id"], self.category_ids)
        elif (other := self.collector.images[earlier].path) != path:
            raise LabelError(f"{path} and {other} both have id {key}, so their annotations cannot be told apart.")

    def read_annotations(self, entries: list[Any], start: int) -> None:
        if (table := self.plain_table(entries, start)) is not None:
            self.collector.objects.frombytes(table.tobytes())
            self.collector.add_masks([entry.get("segmentation") for entry in entries])
            return
        for place, entry in enumerate(entries, start):
            try:
                self.read_annotation(_as_object(entry), place)
            except LabelError as error:
                self.collector.report_error(error, self.path, PLACE_FORMAT.format(place))

    def plain_table(self, entries: list[Any], start: int) -> NDArray[np.float64] | None:
        """Return the collector's rows, read a column at a time, if all of `entries` are just as COCO defines them."""
        try:
            boxes = [entry["bbox"] for entry in entries]
            keys = set().union(*entries)
            is_marked = any(entry.get(mark) for mark in MARKS if mark in keys for entry in entries)
            if set(map(len, boxes)) != {4} or is_marked or not SPECIAL_KEYS.isdisjoint(keys):
                return None
            columns: list[Any] = [
                array("d", [self.images[entry["image_id"]] for entry in entries]),  # type: ignore[type-var,misc]
                array("d", [self.class_ids[entry["category_id"]] for entry in entries]),
                np.arange(start, start + len(entries)),
                array("d", [entry.get("iscrowd", 0) for entry in entries]),
                array("d", [entry.get("area", 0) for entry in entries]),
                np.frombuffer(array("d", list(chain.from_iterable(boxes)))).reshape(-1, 4),
            ]
        except (KeyError, TypeError, OverflowError):
            return None
        table = np.column_stack(columns)
        if not np.isfinite(table).all() or table[:, 1].min() < 0 or not np.isin(table[:, 3], (0, 1)).all():
            return None
        table[:, 7:] += table[:, 5:7]
        return table

    def read_annotation(self, entry: dict[str, Any], place: int) -> None:
        try:
            image, class_id = self.images[entry["image_id"]], self.class_ids[entry["category_id"]]
        except (KeyError, TypeError):
            image = _look_up(self.images, entry, "image_id", "images")
            class_id = _look_up(self.class_ids, entry, "category_id", "categories")
        if image is None or class_id < 0 or is_set(entry.get("deleted")):
            return
        if "attributes" in entry or "rotation" in entry:
            _refuse_rotation(entry)
        if "keypoints" in entry and isinstance(entry["keypoints"], list) and any(entry["keypoints"]):
            self.with_keypoints.append(place)
        if "segments_info" in entry:
            raise LabelError(f"this is a panoptic annotation. {UNSUPPORTED_ADVICE}", "unsupported-label")
        area = entry.get("area")
        self.collector.add_object(
            image,
            class_id,
            place,
            corners(entry.get("bbox")),
            entry.get("segmentation"),
            crowd_of(entry),
            area if type(area) is float else stated_area(area),
        )

    def check_convention(self, first_image: int, first_object: int) -> None:
        """Refuse a file whose boxes, taken together, are clearly not x, y, width and height in pixels."""
        table = np.frombuffer(self.collector.objects).reshape(-1, 9)[first_object:]
        sizes = np.array([(image.width, image.height) for image in self.collector.images[first_image:]])
        sizes, near, far = sizes.reshape(-1, 2)[table[:, 0].astype(np.int64) - first_image], table[:, 5:7], table[:, 7:]
        if not len(table) or not sizes.all():
            return
        if (far - near < 1).all() and (near < 1).all() and (far > near).any() and (sizes > 1).all():
            raise LabelError("every box is smaller than a pixel. COCO boxes are in pixels; are these fractions?")
        fit_as_corners = ((far - near > near) & (far - near <= sizes)).all()
        if len(table) >= ENOUGH_TO_JUDGE and fit_as_corners and (far > sizes + 1).any(1).mean() > 0.25:
            raise LabelError(
                "many boxes leave their image, yet all would fit as x0, y0, x1, y1. COCO's are x, y, width, height."
            )


def _correct_keys(content: dict[str, Any]) -> None:
    """Give the three lists their names, where a file has them as `annotation`, `Images` or the like."""
    for name, field in LISTS.items():
        if content.get(name):
            continue
        fitting = {
            key.lower(): entries
            for key, entries in content.items()
            if key not in LISTS and isinstance(entries, list) and entries
            if isinstance(entries[0], dict) and field in entries[0]
        }
        if near := get_close_matches(name, fitting, n=1):
            content[name] = fitting[near[0]]
        elif fitting and name == "annotations":
            raise unreadable(f"the file has no `annotations`, but {shown(min(fitting))} looks like them. Rename it.")


def corners(bbox: Any, from_size: bool = True) -> tuple[float, ...]:
    """Read x, y, width, height, or else two corners, as two corners."""
    try:
        x, y, right, bottom = bbox
        if not math.isfinite(x + y + right + bottom):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        if bbox is None or bbox == []:
            return NO_BOX
        if isinstance(bbox, list) and len(bbox) in (5, 8):
            message = f"bbox has {len(bbox)} numbers, as an oriented box does. {UNSUPPORTED_ADVICE}"
            raise LabelError(message, "unsupported-label") from None
        if not isinstance(bbox, list | tuple) or len(bbox) != 4:
            raise LabelError(f"bbox is {shown(bbox)}, but must be four numbers.") from None
        x, y, right, bottom = (to_number(value, "a value of bbox") for value in bbox)
    return (x, y, x + right, y + bottom) if from_size else (x, y, right, bottom)


def crowd_of(entry: Mapping[str, Any]) -> int:
    crowd, attributes = entry.get("iscrowd", 0), entry.get("attributes")
    if is_set(entry.get("ignore")) or (isinstance(attributes, dict) and is_set(attributes.get("ignore"))):
        return IGNORED
    return crowd != 0 and to_flag(crowd, "iscrowd")


def stated_area(value: Any) -> float:
    try:
        return float(value or 0)
    except (TypeError, ValueError, OverflowError):
        return 0.0  # it is computed instead


def _refuse_rotation(entry: dict[str, Any]) -> None:
    """CVAT and Label Studio write a rotated box as the box before rotation, with the angle beside it."""
    attributes = entry.get("attributes")
    rotation = entry.get("rotation") or (attributes.get("rotation") if isinstance(attributes, dict) else None)
    if rotation and not entry.get("segmentation") and to_number(rotation, "rotation") % 180:
        message = f"this is an oriented box, rotated by {shown(rotation)} degrees. {UNSUPPORTED_ADVICE}"
        raise LabelError(message, "unsupported-label")


def _as_object(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise LabelError(f"the entry is {shown(entry)}, but must be an object in braces.")
    return entry


def _key(value: Any, name: str) -> Any:
    """Return an id such that 7, 7.0 and "7" are the same."""
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*(0|-?[1-9]\d{0,17})\s*", value) else value
    if not isinstance(value, int | float):
        raise LabelError(f"{name} is {shown(value)}, but must be a number or text.")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _look_up(known: dict[Any, Any], entry: dict[str, Any], field: str, listed_in: str) -> Any:
    key = _key(entry.get(field), field)
    if key not in known:
        raise LabelError(f"{field} is {shown(key)}, but `{listed_in}` has no such id.")
    return known[key]
