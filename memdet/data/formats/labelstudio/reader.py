"""Reading Label Studio's exports JSON and JSON-MIN.

A *task* is one image. It has an *annotation* from each person who labelled it, and each annotation has *regions*.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any
from urllib.parse import unquote

from memdet.data.formats.labelstudio.regions import (
    Region,
    checked,
    class_of,
    distinct_shapes,
    geometry_of,
    shape_of,
    unsupported_kind,
)
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.listing import Listing, read_listings
from memdet.data.formats.shared.text import has_key, peek, read_json
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import shown
from memdet.data.images.decoding import IMAGE_SUFFIXES
from memdet.data.limits import MAX_EXPORT_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "[{}]"  # the task's position in the file
CONTENT = re.compile(r'"(from_name|original_width|was_cancelled|total_annotations|lead_time)"\s*:')


@dataclass(frozen=True)
class _Annotation:
    place: int
    fields: dict[str, Any]
    regions: list[Region]

    @property
    def precedence(self) -> tuple[bool, str, int]:
        """Of an image's annotations, the ground truth is used, or else the latest."""
        return bool(self.fields.get("ground_truth")), str(self.fields.get("updated_at") or ""), self.place

    @property
    def image_size(self) -> tuple[Any, Any] | None:
        for region in self.regions:
            if "original_width" in region:
                return region["original_width"], region.get("original_height")
        return None


def label_files(tree: Tree) -> list[str]:
    return [path for path in tree.labels(".json") if holds_tasks(path)]


def holds_tasks(path: str) -> bool:
    text = peek(path)
    if not CONTENT.search(text):
        return False
    is_list = text.lstrip().startswith("[")
    return is_list or (has_key(text, "data") and not has_key(text, "categories"))


def read(tree: Tree, collector: Collector) -> None:
    collector.in_fractions = True
    files = with_damaged(label_files(tree), tree.labels(".json"), tree, collector)
    finder = read_listings(tree, collector, "labelstudio", files, _read_file)
    if files and not collector.images and not collector.has_errors:
        message = "no task has a submitted annotation. Predictions, drafts and skipped tasks are not labels."
        collector.report("unreadable-labels", files[0], message)
    if not tree.chosen:
        finder.report_unclaimed("submit its task with no region")


def _read_file(listing: Listing) -> None:
    collector = listing.collector
    address_of_image: dict[str, str] = {}
    for address, annotations in _annotations_by_address(listing).items():
        annotation = max(annotations, key=lambda annotation: annotation.precedence)
        place = PLACE_FORMAT.format(annotation.place)
        if len(annotations) > 1:
            message = f"{address} has {len(annotations)}. The ground truth is used, or else the latest."
            collector.report("several-annotations", listing.path, message, place)
        with collector.reading(listing.path, place):
            path = listing.find_image(_spellings(address))
            image = listing.add_image(path, annotation.image_size)
            first_address = address_of_image.setdefault(path, address)
            if first_address != address:
                message = f"{first_address} and {address} both lead to {path}. Use Label Studio's copies of the images."
                collector.report("ambiguous-image", listing.path, message, place)
            _read_regions(annotation, image, listing)


def _read_regions(annotation: _Annotation, image: int, listing: Listing) -> None:
    collector = listing.collector
    place = PLACE_FORMAT.format(annotation.place)
    for region in distinct_shapes(annotation.regions):
        with collector.reading(listing.path, place):
            shape = shape_of(region, collector.images[image])
            if shape is None:
                listing.leave_out(unsupported_kind(region), place)
            else:
                collector.add_object(image, collector.class_id(class_of(region)), annotation.place, shape)


def _annotations_by_address(listing: Listing) -> dict[str, list[_Annotation]]:
    """Group the submitted annotations by the address of their image, which is a path or a URL."""
    collector = listing.collector
    tasks = read_json(listing.path, collector, MAX_EXPORT_BYTES)
    if not isinstance(tasks, list):
        tasks = [tasks]
    by_address = defaultdict(list)
    for place, task in enumerate(tasks):
        with collector.reading(listing.path, PLACE_FORMAT.format(place)):
            for annotation in _submitted(checked(task, dict, "the task"), place):
                if not annotation.regions and not collector.options.literal_labels:
                    _refuse_misnamed_result(annotation.fields)
                by_address[_address(task, annotation.regions)].append(annotation)
    return by_address


def _submitted(task: dict[str, Any], place: int) -> Iterator[_Annotation]:
    if isinstance(task.get("task"), dict):  # cloud storage gets a file for each annotation, with the task inside it
        task["annotations"] = [dict(task)]
        task["data"] = task["task"].get("data")
    if isinstance(task.get("data"), dict):
        annotations = task.get("annotations") or task.get("completions") or []
        for fields in checked(annotations, list, "`annotations`"):
            checked(fields, dict, "an annotation")
            if not fields.get("was_cancelled") and not fields.get("skipped"):
                yield _Annotation(place, fields, _regions_of_json(fields))
    elif task.get("annotation_id", True) not in (None, ""):  # JSON-MIN has one annotation in each entry
        yield _Annotation(place, task, _regions_of_json_min(task))


def _regions_of_json(fields: dict[str, Any]) -> list[Region]:
    regions = []
    for result in checked(fields.get("result") or [], list, "`result`"):
        checked(result, dict, "a result")
        regions.append(result | checked(result.get("value", {}), dict, "`value`"))
    return regions


def _regions_of_json_min(task: dict[str, Any]) -> list[Region]:
    regions = []
    for control, entries in task.items():
        if isinstance(entries, list):
            regions += [entry | {"from_name": control} for entry in entries if isinstance(entry, dict)]
    return regions


def _refuse_misnamed_result(fields: dict[str, Any]) -> None:
    """With a misspelt `result`, the image would be trained on as background."""
    for key in get_close_matches("result", fields):
        if key != "result" and isinstance(fields[key], list) and fields[key]:
            raise LabelError(f"an annotation's regions belong under `result`, but this has {shown(key)}.")


def _address(task: dict[str, Any], regions: list[Region]) -> str:
    """Return the address of the task's image. Each project chooses the key that holds it."""
    data = task
    if isinstance(task.get("data"), dict):
        data = task["data"]
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    keys_with_images = [key for key, text in texts.items() if _is_image_address(text)]
    keys_drawn_on = {str(region.get("to_name", "image")) for region in regions if geometry_of(region)}
    if len(keys_drawn_on) > 1 or any(region.get("item_index") for region in regions):
        raise LabelError("the task has several images. Make a task of each.", "unsupported-label")
    for key in (*keys_drawn_on, "image", *keys_with_images, "img", "ocr"):
        if texts.get(key):
            return texts[key]
    raise LabelError("the task names no image. Of Label Studio's projects, memdet reads those for images.")


def _is_image_address(address: str) -> bool:
    return os.path.splitext(_path_in(address))[1].lower() in IMAGE_SUFFIXES


def _path_in(address: str) -> str:
    if local_file := re.search(r"local-files/?\?d=([^&]*)", address):
        return local_file[1]
    if url := re.match(r"\w{2,}://[^/]*/([^?]*)", address):
        return url[1]
    return address


def _spellings(address: str) -> list[str]:
    """An upload is found under the name that Label Studio gave it, or else under the name that it had before."""
    path = _path_in(address)
    folder, _, name = path.rpartition("/")
    if not re.search(r"(^|/)upload(/\d+)?$", folder):
        return [path]
    return [name, re.sub(r"^[0-9a-f]{8}-", "", unquote(name))]
