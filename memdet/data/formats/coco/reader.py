"""Reading COCO JSON: a file for each split, with the lists `images`, `annotations` and `categories`."""

import os
import re
from array import array
from difflib import get_close_matches
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import SourceIds
from memdet.data.formats.coco.fields import crowd_of, shape_of, stated_area
from memdet.data.formats.shared.collector import OBJECT_ROW, UNSUPPORTED_ADVICE, Collector
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.split_names import split_in
from memdet.data.formats.shared.text import has_key, keys_found, peek, read_json, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import class_name, is_set, shown
from memdet.data.limits import MAX_COCO_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "annotations[{}]"
CONTENT = re.compile(r'"(images|annotations)"\s*:\s*\[\s*[{\]]|"(image_id|iscrowd|file_name)"\s*:')
TELLING_NAME = re.compile(r"annotation|instances|coco|^result\.json$|^(train|val|valid|test)\d*\.json$", re.IGNORECASE)
# How the names of COCO's files for other tasks than detection begin.
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
LISTS = {"images": "file_name", "annotations": "image_id", "categories": "name"}  # each with a field of its entries
# An annotation with one of these keys, or with one of the marks set, is not read in bulk.
SPECIAL_KEYS = frozenset({"attributes", "rotation", "corners", "keypoints", "segments_info"})
MARKS = ("ignore", "deleted")  # from crowd-counting sets and MMDetection, and from COCO Annotator
ANNOTATIONS_AT_ONCE = 1024
ENOUGH_TO_JUDGE = 10  # boxes in a file, before their sizes say anything about its convention
LEFT_OUT = -1  # in place of the number of a class that is deleted, or whose name cannot be read


def label_files(tree: Tree) -> list[str]:
    files = [path for path in tree.labels(".json") if _has_coco_content(path)]
    if any(os.path.basename(path).startswith("instances_") for path in files):
        return [path for path in files if not _is_named_for_another_task(path)]
    return files


def read(tree: Tree, collector: Collector) -> None:
    candidates = []
    for path in tree.labels(".json"):
        if not (_is_named_for_another_task(path) and _has_coco_content(path)):
            candidates.append(path)
    recognised = {*label_files(tree), *filter(_has_coco_name, candidates)}
    files = with_damaged(recognised, candidates, tree, collector)

    finder = ImageFinder(tree, collector)
    for path in sorted(files, key=lambda path: tree.split_of(path) != "train"):  # train gives the classes their order
        with collector.reading(path):
            _CocoFile(path, finder).read()
    if not tree.chosen:
        finder.report_unclaimed("list it under `images`")


def _has_coco_content(path: str) -> bool:
    text = peek(path)
    is_labelme = has_key(text, "imagePath")
    return text.lstrip().startswith("{") and bool(CONTENT.search(text)) and not is_labelme


def _is_named_for_another_task(path: str) -> bool:
    return os.path.basename(path).startswith(OTHER_TASKS)


def _has_coco_name(path: str) -> bool:
    if not TELLING_NAME.search(os.path.basename(path)) or _is_named_for_another_task(path):
        return False
    return not peek(path).lstrip().startswith("[")  # a list holds a model's results


class _CocoFile:
    """One file, while it is being read."""

    def __init__(self, path: str, finder: ImageFinder) -> None:
        self.path = path
        self.finder = finder
        self.collector = finder.collector
        self.content = _read_content(path, self.collector)
        # The collector's numbers, by the file's ids. An image that is deleted or cannot be read has None.
        self.images: dict[Any, int | None] = {}
        self.class_ids: dict[Any, int] = {}
        self.category_ids: dict[str, Any] = {}  # the file's ids, by the classes' names
        self.places_with_keypoints: list[int] = []

    def read(self) -> None:
        split = self.finder.tree.split_of(self.path)
        may_be_unlabelled = split == "test" or (not split and self.collector.options.literal_labels)
        if "annotations" not in self.content and not may_be_unlabelled:
            advice = 'If its images show no object, add "annotations": [].'
            raise unreadable(f"the file has no `annotations`.{keys_found(self.content)} {advice}")

        first_image = len(self.collector.images)
        first_object = self.collector.object_count
        self._read_categories()
        self._read_images(split)
        annotations = self._list("annotations")
        for start in range(0, len(annotations), ANNOTATIONS_AT_ONCE):
            self._read_annotations(annotations[start : start + ANNOTATIONS_AT_ONCE], start)
        self._report_keypoints()
        self._check_box_convention(first_image, first_object)

    def _list(self, key: str) -> list[Any]:
        entries = self.content.get(key) or []
        if not isinstance(entries, list):
            raise unreadable(f"`{key}` is {shown(entries)}, but must be a list.")
        return entries

    def _read_categories(self) -> None:
        categories: dict[Any, dict[str, Any]] = {}
        for place, entry in enumerate(self._list("categories")):
            with self.collector.reading(self.path, f"categories[{place}]"):
                key = _id(_as_object(entry).get("id"), "id")
                first = categories.setdefault(key, entry)
                if first.get("name") != entry.get("name"):
                    raise LabelError(f"id {key} is both {shown(first.get('name'))} and this category.")
        if not categories and self._list("annotations"):
            raise unreadable("the file has no `categories`, so its classes have no names.")

        for key in sorted(categories, key=lambda key: (isinstance(key, str), key)):  # numbers first, then text
            category = categories[key]
            name = category.get("name")
            if key == 0 and self._is_unused_parent(categories):
                self.collector.report("parent-category", self.path, f"{shown(name)} only groups the other categories.")
                continue
            self.class_ids[key] = LEFT_OUT
            if not is_set(category.get("deleted")):
                with self.collector.reading(self.path, f"category {key}"):
                    self.class_ids[key] = self.collector.class_id(name)
                    self.category_ids.setdefault(class_name(name), category["id"])

    def _is_unused_parent(self, categories: dict[Any, dict[str, Any]]) -> bool:
        """Roboflow adds the project's name as category 0, and makes it the supercategory of the rest."""
        name = categories[0].get("name")
        if not any(category.get("supercategory") == name for key, category in categories.items() if key != 0):
            return False
        annotations = self._list("annotations")
        return not any(isinstance(entry, dict) and entry.get("category_id") in (0, "0") for entry in annotations)

    def _read_images(self, split: str | None) -> None:
        splits: tuple[str, ...] = ()
        if split and not self.finder.tree.chosen:  # a file that the user named is trained on, whatever it is called
            splits = (split,)
        likely_folder = split or split_in(os.path.basename(self.path))
        for place, entry in enumerate(self._list("images")):
            try:  # faster than `collector.reading`
                self._read_image(_as_object(entry), splits, likely_folder)
            except LabelError as error:
                self.collector.report_error(error, self.path, f"images[{place}]")

    def _read_image(self, entry: dict[str, Any], splits: tuple[str, ...], likely_folder: str | None) -> None:
        key = _id(entry.get("id"), "id")
        earlier = self.images.setdefault(key, None)
        if is_set(entry.get("deleted")):
            return
        stated = entry.get("file_name") or entry.get("coco_url") or entry.get("path")  # LVIS has only the URL
        if not isinstance(stated, str):
            raise LabelError(f"file_name is {shown(stated)}.")
        path = self.finder.find_or_expect(stated, self.path, likely_folder)
        if earlier is None:
            size = entry.get("width"), entry.get("height")
            self.images[key] = self.collector.add_image(path, splits, self.path, size, key)
            self.collector.images[-1].source_ids = SourceIds(entry["id"], self.category_ids)
            return
        earlier_path = self.collector.images[earlier].path
        if earlier_path != path:
            raise LabelError(
                f"{path} and {earlier_path} both have id {key}, so their annotations cannot be told apart."
            )

    def _read_annotations(self, entries: list[Any], start: int) -> None:
        rows = self._rows_in_bulk(entries, start)
        if rows is not None:
            self.collector.add_object_rows(rows, [entry.get("segmentation") for entry in entries])
            return
        for place, entry in enumerate(entries, start):
            try:
                self._read_annotation(_as_object(entry), place)
            except LabelError as error:
                self.collector.report_error(error, self.path, PLACE_FORMAT.format(place))

    def _rows_in_bulk(self, entries: list[Any], start: int) -> NDArray[Any] | None:
        """Read annotations a field at a time, which is faster. Return None unless all are as COCO defines them."""
        rows = np.empty(len(entries), OBJECT_ROW)
        try:
            bboxes = [entry["bbox"] for entry in entries]
            if set(map(len, bboxes)) != {4} or _need_a_closer_look(entries):
                return None
            # Unlike NumPy, `array` refuses text and None.
            rows["image"] = array("d", [self.images[entry["image_id"]] for entry in entries])  # type: ignore
            rows["class_id"] = array("d", [self.class_ids[entry["category_id"]] for entry in entries])
            rows["crowd"] = array("d", [entry.get("iscrowd", 0) for entry in entries])
            rows["area"] = array("d", [entry.get("area", 0) for entry in entries])
            rows["box"] = np.reshape(array("d", list(chain.from_iterable(bboxes))), (-1, 4))
        except (KeyError, TypeError, OverflowError):
            return None
        rows["place"] = np.arange(start, start + len(entries))
        are_finite = np.isfinite(rows.view(np.float64)).all()
        if not are_finite or LEFT_OUT in rows["class_id"] or not np.isin(rows["crowd"], (0, 1)).all():
            return None
        rows["box"][:, 2:] += rows["box"][:, :2]  # from the width and height to the far corner
        return rows

    def _read_annotation(self, entry: dict[str, Any], place: int) -> None:
        image = _look_up(self.images, entry, "image_id", "images")
        class_id = _look_up(self.class_ids, entry, "category_id", "categories")
        if image is None or class_id == LEFT_OUT or is_set(entry.get("deleted")):
            return
        keypoints = entry.get("keypoints")
        if isinstance(keypoints, list) and any(keypoints):
            self.places_with_keypoints.append(place)
        if "segments_info" in entry:
            raise LabelError(f"this is a panoptic annotation. {UNSUPPORTED_ADVICE}", "unsupported-label")
        self.collector.add_object(image, class_id, place, shape_of(entry), crowd_of(entry), stated_area(entry))

    def _report_keypoints(self) -> None:
        if self.places_with_keypoints:
            finding = f"this and {len(self.places_with_keypoints) - 1:,} more annotations have keypoints"
            place = PLACE_FORMAT.format(self.places_with_keypoints[0])
            self.collector.report_unless_named(self.path, finding, "coco", "use their boxes and masks alone", place)

    def _check_box_convention(self, first_image: int, first_object: int) -> None:
        """Refuse a file whose boxes, taken together, are clearly not x, y, width and height in pixels."""
        rows = self.collector.object_rows()[first_object:].copy()
        if not len(rows):
            return
        image_sizes = np.array([(image.width, image.height) for image in self.collector.images[first_image:]])
        image_sizes = image_sizes[rows["image"].astype(np.int64) - first_image]  # (objects, 2)
        if not image_sizes.all():
            return
        near = rows["box"][:, :2]  # (objects, 2)
        far = rows["box"][:, 2:]
        last_two = far - near  # the third and fourth number of each `bbox`, as the file has them

        if (last_two < 1).all() and (near < 1).all() and (last_two > 0).any() and (image_sizes > 1).all():
            raise LabelError("every box is smaller than a pixel. COCO boxes are in pixels; are these fractions?")
        all_fit_as_corners = ((last_two > near) & (last_two <= image_sizes)).all()
        share_outside = (far > image_sizes + 1).any(axis=1).mean()
        if len(rows) >= ENOUGH_TO_JUDGE and all_fit_as_corners and share_outside > 0.25:
            raise LabelError(
                "many boxes leave their image, yet all would fit as x0, y0, x1, y1. COCO's are x, y, width, height."
            )


def _read_content(path: str, collector: Collector) -> dict[str, Any]:
    content = read_json(path, collector, MAX_COCO_BYTES)
    if isinstance(content, dict) and not collector.options.literal_labels:
        _correct_list_names(content)
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise unreadable(
            "this is not COCO JSON, which has the lists `images`, `annotations` and `categories`."
            f"{keys_found(content)} Export the labels as COCO, Pascal VOC, YOLO or LabelMe."
        )
    return content


def _correct_list_names(content: dict[str, Any]) -> None:
    """Give the three lists their names, where a file has them as `annotation`, `Images` or the like."""
    for name, field in LISTS.items():
        if content.get(name):
            continue
        fitting = {}
        for key, entries in content.items():
            if key not in LISTS and _is_list_with(entries, field):
                fitting[key.lower()] = entries
        if nearest := get_close_matches(name, fitting, n=1):
            content[name] = fitting[nearest[0]]
        elif fitting and name == "annotations":
            raise unreadable(f"the file has no `annotations`, but {shown(min(fitting))} looks like them. Rename it.")


def _is_list_with(entries: Any, field: str) -> bool:
    return isinstance(entries, list) and bool(entries) and isinstance(entries[0], dict) and field in entries[0]


def _need_a_closer_look(entries: list[Any]) -> bool:
    keys = set().union(*entries)
    if not SPECIAL_KEYS.isdisjoint(keys):
        return True
    marks = keys.intersection(MARKS)
    return any(entry.get(mark) for mark in marks for entry in entries)


def _as_object(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise LabelError(f"the entry is {shown(entry)}, but must be an object in braces.")
    return entry


def _id(value: Any, name: str) -> Any:
    """Return an id in such a form that 7, 7.0 and "7" are the same."""
    if not isinstance(value, int | float | str):
        raise LabelError(f"{name} is {shown(value)}, but must be a number or text.")
    if isinstance(value, str) and re.fullmatch(r"\s*(0|-?[1-9]\d{0,17})\s*", value):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _look_up(known: dict[Any, Any], entry: dict[str, Any], field: str, list_name: str) -> Any:
    key = _id(entry.get(field), field)
    if key not in known:
        raise LabelError(f"{field} is {shown(key)}, but `{list_name}` has no such id.")
    return known[key]
