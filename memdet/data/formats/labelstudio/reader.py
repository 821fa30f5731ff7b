"""Label Studio's JSON and JSON-MIN: rectangles, polygons and ellipses in percent of the image, and brush masks."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from memdet.data.formats.shared.collector import Collector, ImageEntry, bounds
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.listing import Listing, Shape, ellipse, painted, read_listings
from memdet.data.formats.shared.text import has_key, peek, read_json
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import shown, to_number
from memdet.data.images.decoding import IMAGE_SUFFIXES
from memdet.data.limits import MAX_EXPORT_BYTES
from memdet.data.problems import LabelError

Region = dict[str, Any]

PLACE_FORMAT = "[{}]"  # the task's position in the file
CONTENT = re.compile(r'"(from_name|original_width|was_cancelled|total_annotations|lead_time)"\s*:')
GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle", "sequence", "vertices", "imageDataURL")
UNSUPPORTED = {"sequence": "video tracks", "vertices": "vector paths", "imageDataURL": "bitmasks"}
CHANNELS = 4  # a brush paints RGBA, and the last says where


def label_files(tree: Tree) -> list[str]:
    return [path for path in tree.labels(".json") if holds_tasks(path)]


def holds_tasks(path: str) -> bool:
    text = peek(path)
    is_list = text.lstrip().startswith("[")
    return bool(CONTENT.search(text)) and (is_list or (has_key(text, "data") and not has_key(text, "categories")))


def read(tree: Tree, collector: Collector) -> None:
    files = with_damaged(label_files(tree), tree.labels(".json"), tree, collector)
    finder = read_listings(tree, collector, "labelstudio", files, _read_file)
    if not collector.images and not collector.has_errors and files:
        message = "no task has a submitted annotation. Predictions, drafts and skipped tasks are not labels."
        collector.report("unreadable-labels", files[0], message)
    if not tree.chosen:
        finder.report_unclaimed("submit its task with no region")


def _read_file(listing: Listing) -> None:
    collector = listing.collector
    content = read_json(listing.path, collector, MAX_EXPORT_BYTES)
    tasks: dict[str, list[tuple[int, Region, list[Region]]]] = defaultdict(list)  # annotations, by the image's address
    for place, task in enumerate(content if isinstance(content, list) else [content]):
        with collector.reading(listing.path, PLACE_FORMAT.format(place)):
            for annotation, regions in _annotations(_checked(task, dict, "the task")):
                if not regions and not collector.options.literal_labels:
                    _refuse_misnamed_result(annotation)
                tasks[_address(task, regions)].append((place, annotation, regions))
    addresses: dict[str, str] = {}
    for address, annotations in tasks.items():
        place, _, regions = max(annotations, key=lambda entry: _precedence(entry[1], entry[0]))
        where = PLACE_FORMAT.format(place)
        if len(annotations) > 1:
            message = f"{address} has {len(annotations)}. The ground truth is used, or else the latest."
            collector.report("several-annotations", listing.path, message, where)
        with collector.reading(listing.path, where):
            size = next(
                ((r["original_width"], r.get("original_height")) for r in regions if "original_width" in r), None
            )
            image = listing.add_image(listing.find_image(_spellings(address)), size)
            path = collector.images[image].path
            if addresses.setdefault(path, address) != address:
                message = (
                    f"{addresses[path]} and {address} both lead to {path}. Use Label Studio's copies of the images."
                )
                collector.report("ambiguous-image", listing.path, message, where)
            for region, name in _labelled(regions):
                with collector.reading(listing.path, where):
                    if shape := _shape(region, collector.images[image], listing, where):
                        collector.add_object(image, collector.class_id(_only(name)), place, *shape)


def _annotations(task: Region) -> Iterator[tuple[Region, list[Region]]]:
    """Yield a task's submitted annotations, each with its regions as JSON-MIN has them: flat."""
    if isinstance(task.get("task"), dict):  # cloud storage gets a file for each annotation
        task["data"], task["annotations"] = task["task"].get("data"), [dict(task)]
    if isinstance(task.get("data"), dict):
        for annotation in _checked(task.get("annotations") or task.get("completions") or [], list, "`annotations`"):
            if not (_checked(annotation, dict, "an annotation").get("was_cancelled") or annotation.get("skipped")):
                results = _checked(annotation.get("result") or [], list, "`result`")
                flat = [_checked(r, dict, "a result") | _checked(r.get("value", {}), dict, "`value`") for r in results]
                yield annotation, flat
    elif task.get("annotation_id", True) not in (None, ""):
        controls = {key: value for key, value in task.items() if isinstance(value, list)}
        yield task, [r | {"from_name": key} for key in controls for r in controls[key] if isinstance(r, dict)]


def _refuse_misnamed_result(annotation: Region) -> None:
    """With a misspelt `result`, the image would train as background."""
    for key in get_close_matches("result", annotation):
        if key != "result" and isinstance(annotation[key], list) and annotation[key]:
            raise LabelError(f"an annotation's regions belong under `result`, but this has {shown(key)}.")


def _precedence(annotation: Region, place: int) -> tuple[bool, str, int]:
    return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or ""), place


def _address(task: Region, regions: list[Region]) -> str:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    images = [key for key in texts if os.path.splitext(_path_in(texts[key]))[1].lower() in IMAGE_SUFFIXES]
    targets = {str(region.get("to_name", "image")) for region in regions if _geometry(region)}
    if len(targets) > 1 or any(region.get("item_index") for region in regions):
        raise LabelError("the task has several images. Make a task of each.", "unsupported-label")
    for key in (*targets, "image", *images, "img", "ocr"):
        if texts.get(key):
            return texts[key]
    raise LabelError("the task names no image. Of Label Studio's projects, memdet reads those for images.")


def _path_in(address: str) -> str:
    if local := re.search(r"local-files/?\?d=([^&]*)", address):
        return local[1]
    url = re.match(r"\w{2,}://[^/]*/([^?]*)", address)
    return url[1] if url else address


def _spellings(address: str) -> list[str]:
    """An upload is found as Label Studio stored it, or else under the name that it had before."""
    folder, _, name = (path := _path_in(address)).rpartition("/")
    if not re.search(r"(^|/)upload(/\d+)?$", folder):
        return [path]
    return [name, re.sub(r"^[0-9a-f]{8}-", "", unquote(name))]


def _geometry(region: Region) -> str:
    return "".join(f"{key}{region[key]}" for key in GEOMETRY if key in region)


def _labelled(regions: list[Region]) -> Iterator[tuple[Region, Any]]:
    """A region is listed again for each control that describes it. Its class is its own label, or a <Labels> one."""

    def names(region: Region) -> Any:
        return next((value for key, value in region.items() if key.endswith("labels") and value), None)

    shapes = [(region, geometry) for region in regions if (geometry := _geometry(region))]
    controls: dict[str, Any] = {}
    for region, geometry in sorted(shapes, key=lambda entry: (not names(entry[0]), "labels" in entry[0])):
        controls.setdefault(geometry, region.get("from_name"))
    return ((region, names(region)) for region, geometry in shapes if controls[geometry] == region.get("from_name"))


def _only(names: Any) -> Any:
    if not isinstance(names, list) or len(names) != 1:
        raise LabelError(f"a region's labels are {shown(names)}, but it must have exactly one.")
    return names[0]


def _shape(region: Region, image: ImageEntry, listing: Listing, place: str) -> Shape | None:
    scales = (image.width or 1) / 100, (image.height or 1) / 100

    def pixels(values: Sequence[Any], name: str) -> list[float]:
        return [to_number(value, name) * scales[at % 2] for at, value in enumerate(values)]

    def pair(*keys: str) -> list[float]:
        return pixels([region.get(key) for key in keys], " or ".join(keys))

    degrees = to_number(region.get("rotation") or 0, "rotation")
    if "rle" in region:
        return painted(0, 0, _brush(region["rle"], image), image)
    if "points" in region:
        points = _checked(region["points"], list, "`points`")
        if not all(isinstance(point, list) and len(point) == 2 for point in points):
            raise LabelError(f"`points` is {shown(points)}, but must be pairs of x and y.")
        values = pixels([value for point in points for value in point], "a coordinate")
        return bounds(values or [0, 0]), [values]
    if "radiusX" in region:
        return ellipse(pair("x", "y"), pair("radiusX", "radiusY"), degrees)
    if "height" in region or "rectanglelabels" in region:
        (x, y), (width, height) = pair("x", "y"), pair("width", "height")
        return listing.rectangle([x, y, x + width, y + height], degrees, (x, y), place)
    listing.leave_out(next((kind for key, kind in UNSUPPORTED.items() if key in region), "keypoints"), place)
    return None


def _brush(encoded: Any, image: ImageEntry) -> NDArray[np.bool_]:
    """Decode the bit stream of @thi.ng/rle-pack: a header, then packets of one repeated value or of several."""
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    try:
        data = bytes(_checked(encoded, list, "`rle`"))
        bits = format(int.from_bytes(data, "big"), f"0{8 * len(data)}b")
        total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
        if total != CHANNELS * image.width * image.height:
            raise LabelError(f"the brush mask has {total // CHANNELS:,} pixels, in {image.width}x{image.height}.")
        values, ends = [], [0]
        while ends[-1] < total:
            repeats, length = take(1), take(length_bits[take(2)]) + 1
            for _ in range(1 if repeats else length):
                values.append(take(value_bits))
                ends.append(min(ends[-1] + (length if repeats else 1), total))
    except (TypeError, ValueError):
        raise LabelError("the brush mask's `rle` is damaged.") from None
    covered = np.array(values) > max(values, default=0) / 2  # edges are smoothed
    return np.repeat(covered, np.diff(np.array(ends) // CHANNELS)).reshape(image.height, image.width)


def _checked(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise LabelError(
            f"{name} is {shown(value)}, but must be {'a list' if kind is list else 'an object in braces'}."
        )
    return value
