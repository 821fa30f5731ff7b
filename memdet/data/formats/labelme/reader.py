"""Reading LabelMe's and X-AnyLabeling's JSON: polygons, rectangles, oriented boxes, circles and painted masks."""

import base64
import hashlib
import io
import math
import os
from typing import Any

import numpy as np

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.formats.shared import shapes
from memdet.data.formats.shared.class_lists import declared_order
from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE, Collector, ImageEntry, crowd_value
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.groups import Drawn, add_grouped
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.text import has_key, keys_found, peek, read_json, unreadable
from memdet.data.formats.shared.tree import Tree, stem_of
from memdet.data.formats.shared.values import is_set, shown
from memdet.data.images.reading import ImageError, as_rgb, opened
from memdet.data.limits import MAX_PIXELS
from memdet.data.problems import LabelError
from memdet.files import cache_folder, replacing
from memdet.structures import MaskCrop

PLACE_FORMAT = "shapes[{}]"
# LabelMe's name for an oriented box, and X-AnyLabeling's. Both store the four corners as they are after the turn.
ORIENTED_TYPES = ("oriented_rectangle", "rotation")
POLYGON_TYPES = ("polygon", "quadrilateral")
SHAPE_TYPES = (*POLYGON_TYPES, *ORIENTED_TYPES, "rectangle", "circle", "mask")
UNSUPPORTED = {"point": "a keypoint", "points": "a keypoint", "line": "a line", "linestrip": "a line"}


def label_files(tree: Tree) -> list[str]:
    for path in tree.labels(".json"):
        text = peek(path)
        if has_key(text, "shapes") and has_key(text, r"image\w*"):
            return [path]
    return []


def read(tree: Tree, collector: Collector) -> None:
    collector.class_order = declared_order(tree, collector)
    finder = ImageFinder(tree, collector)
    recognised = []
    for path in tree.labels(".json"):
        # A file that is named after an image holds its labels, or is damaged.
        if has_key(peek(path), "shapes") or finder.find(stem_of(path), path, None, any_suffix=True):
            recognised.append(path)
    for path in with_damaged(recognised, tree.labels(".json"), tree, collector):
        with collector.reading(path):
            _read_file(path, finder)
    if not tree.chosen:
        finder.report_unclaimed("give it a JSON file with no shapes")


def _read_file(path: str, finder: ImageFinder) -> None:
    collector = finder.collector
    content = read_json(path, collector)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise unreadable(f"this is not LabelMe's JSON, which has a list of `shapes`.{keys_found(content)}")
    size = content.get("imageWidth"), content.get("imageHeight")
    image = collector.add_image(_image_path(path, content, finder), finder.tree.folder_splits(path), path, size)

    drawings = []
    for place, entry in enumerate(content["shapes"]):
        with collector.reading(path, PLACE_FORMAT.format(place)):
            if drawn := _drawn(entry, place, collector.images[image], collector):
                drawings.append(drawn)
    add_grouped(drawings, image, collector)


def _image_path(label_file: str, content: dict[str, Any], finder: ImageFinder) -> str:
    stated = content.get("imagePath")
    if not isinstance(stated, str):
        stated = ""
    path = finder.for_label_file(label_file, stated)
    if content.get("imageData") and not os.path.isfile(path):
        return _unpack_image(content["imageData"], os.path.basename(path))
    return path


def _drawn(entry: Any, place: int, image: ImageEntry, collector: Collector) -> Drawn | None:
    """Return None for a shape that is marked as deleted."""
    if not isinstance(entry, dict):
        raise LabelError(f"the shape is {shown(entry)}, but must be an object in braces.")
    marks = entry
    if isinstance(entry.get("flags"), dict):
        marks = entry | entry["flags"]
    if is_set(marks.get("deleted")):
        return None
    shape = _shape(entry, image)
    class_id = collector.class_id(entry.get("label"))
    group = entry.get("group_id")
    if group is not None:
        group = shown(group)  # as text, since a list could not be a dict's key
    return Drawn(place, class_id, shape, group, crowd_value(is_set(marks.get("ignore")), is_set(marks.get("iscrowd"))))


def _shape(entry: dict[str, Any], image: ImageEntry) -> Shape:
    kind = str(entry.get("shape_type") or "polygon").strip().lower()
    if kind not in SHAPE_TYPES:
        raise LabelError(f"this is {UNSUPPORTED.get(kind, shown(kind))}. {UNSUPPORTED_ADVICE}", "unsupported-label")
    coordinates = shapes.coordinates_of(entry.get("points"), "points")
    if kind in POLYGON_TYPES:
        return shapes.polygon(coordinates)
    if kind in ORIENTED_TYPES:
        return shapes.oriented_box(coordinates)

    point_count = len(coordinates) // 2
    has_all_corners = kind == "rectangle" and point_count == 4  # as X-AnyLabeling writes a rectangle
    if point_count != 2 and not has_all_corners:
        raise LabelError(f"a {kind} has two points, but this has {point_count}.")
    if kind == "circle":
        return _circle(coordinates[:2], coordinates[2:])
    if kind == "mask":
        return _painted_mask(entry.get("mask"), shapes.bounds(coordinates), image)
    return Shape(shapes.bounds(coordinates))


def _circle(centre: list[float], point_on_edge: list[float]) -> Shape:
    x, y = centre
    radius = math.dist(centre, point_on_edge)
    outline = []
    for step in range(shapes.ELLIPSE_POINTS):
        angle = math.tau * step / shapes.ELLIPSE_POINTS
        outline += [x + radius * math.cos(angle), y + radius * math.sin(angle)]
    return Shape([x - radius, y - radius, x + radius, y + radius], [outline])


def _painted_mask(encoded: Any, box: list[float], image: ImageEntry) -> Shape:
    """The mask is a PNG file in base64, whose top left pixel lies at the box's top left corner."""
    try:
        with opened(io.BytesIO(_from_base64(encoded, "mask"))) as picture:
            pixels = as_rgb(picture)[..., 0] > 0  # (height, width)
    except (ImageError, LabelError):
        return Shape(box, [[]])  # an empty polygon, which is reported as an unusable mask
    left, top = (int(np.clip(value, -MAX_PIXELS, MAX_PIXELS)) for value in box[:2])
    height, width = pixels.shape
    shape = Shape([left, top, left + width, top + height])
    if image.width:
        shape.segmentation = crop_to_rle(MaskCrop(left, top, pixels), image.height, image.width)
    return shape


def _unpack_image(encoded: Any, name: str) -> str:
    """Write an embedded image to the cache, in a folder that is named after its content."""
    data = _from_base64(encoded, "imageData")
    path = cache_folder() / "embedded" / hashlib.sha256(data).hexdigest()[:16] / name
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_bytes(data)
    except (OSError, ValueError) as error:
        raise unreadable(f"its embedded image cannot be written to {path}: {error}. Set MEMDET_CACHE.") from None
    return os.path.abspath(path)


def _from_base64(encoded: Any, name: str) -> bytes:
    try:
        return base64.b64decode(encoded)
    except (TypeError, ValueError):
        raise unreadable(f"`{name}` is not base64.") from None
