"""LabelMe: a JSON file for each image, with polygons, rectangles, circles and painted masks."""

import base64
import hashlib
import io
import math
import os
from typing import Any

import numpy as np

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.formats.shared.class_lists import declared_order
from memdet.data.formats.shared.collector import IGNORED, UNSUPPORTED_ADVICE, Collector, ImageEntry, bounds
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.groups import Drawn, add_grouped
from memdet.data.formats.shared.text import has_key, keys_found, peek, read_json, unreadable
from memdet.data.formats.shared.tree import Tree, stem_of
from memdet.data.formats.shared.values import is_set, shown, to_number
from memdet.data.images.reading import ImageError, as_rgb, opened
from memdet.data.limits import MAX_PIXELS
from memdet.data.problems import LabelError
from memdet.files import cache_folder, replacing
from memdet.structures import MaskCrop

PLACE_FORMAT = "shapes[{}]"
CIRCLE_POINTS = 32  # a multiple of four, so that the polygon's box is the circle's
UNSUPPORTED = {
    **dict.fromkeys(["point", "points"], "a keypoint"),
    **dict.fromkeys(["line", "linestrip"], "a line"),
    **dict.fromkeys(["rotation", "oriented_rectangle"], "an oriented box"),
}


def label_files(tree: Tree) -> list[str]:
    texts = ((path, peek(path)) for path in tree.labels(".json"))
    return next(([path] for path, text in texts if has_key(text, "shapes") and has_key(text, r"image\w*")), [])


def read(tree: Tree, collector: Collector) -> None:
    collector.class_order = declared_order(tree, collector)
    finder = ImageFinder(tree, collector)
    files = [
        path
        for path in tree.labels(".json")
        if has_key(peek(path), "shapes") or finder.find(stem_of(path), path, None, any_suffix=True)
    ]
    for path in with_damaged(files, tree.labels(".json"), tree, collector):
        with collector.reading(path):
            _read_file(path, tree, finder, collector)
    if not tree.chosen:
        finder.report_unclaimed("give it a JSON file with no shapes")


def _read_file(path: str, tree: Tree, finder: ImageFinder, collector: Collector) -> None:
    content = read_json(path, collector)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise unreadable(f"this is not LabelMe's JSON, which has a list of `shapes`.{keys_found(content)}")
    stated = content.get("imagePath")
    image_path = finder.for_label_file(path, stated if isinstance(stated, str) else "")
    if content.get("imageData") and not os.path.isfile(image_path):
        image_path = _unpack_image(content["imageData"], os.path.basename(image_path))
    size = content.get("imageWidth"), content.get("imageHeight")
    image = collector.add_image(image_path, tree.folder_splits(path), path, size)

    shapes = []
    for place, entry in enumerate(content["shapes"]):
        with collector.reading(path, PLACE_FORMAT.format(place)):
            if not isinstance(entry, dict):
                raise LabelError(f"the shape is {shown(entry)}, but must be an object in braces.")
            flags = entry | entry["flags"] if isinstance(entry.get("flags"), dict) else entry
            if is_set(flags.get("deleted")):
                continue
            crowd = IGNORED if is_set(flags.get("ignore")) else is_set(flags.get("iscrowd"))
            box, segmentation = _geometry(entry, collector.images[image])
            class_id, group = collector.class_id(entry.get("label")), entry.get("group_id")
            shapes.append(Drawn(place, class_id, box, segmentation, None if group is None else shown(group), crowd))
    add_grouped(shapes, image, collector)


def _geometry(entry: dict[str, Any], image: ImageEntry) -> tuple[list[float], Any]:
    kind, points = str(entry.get("shape_type") or "polygon").strip().lower(), entry.get("points")
    if kind not in ("polygon", "rectangle", "circle", "mask"):
        raise LabelError(f"this is {UNSUPPORTED.get(kind, shown(kind))}. {UNSUPPORTED_ADVICE}", "unsupported-label")
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise LabelError(f"`points` is {shown(points)}, but must be pairs of x and y.")
    values = [to_number(value, "a coordinate") for point in points for value in point]
    if kind == "polygon":
        return bounds(values or [0, 0]), [values]
    if len(points) != 2 and (kind, len(points)) != ("rectangle", 4):  # X-AnyLabeling writes all four corners
        raise LabelError(f"a {kind} has two points, but this has {len(points)}.")
    if kind == "circle":
        x, y, radius = values[0], values[1], math.dist(values[:2], values[2:])
        turns = [math.tau * step / CIRCLE_POINTS for step in range(CIRCLE_POINTS)]
        outline = [value for turn in turns for value in (x + radius * math.cos(turn), y + radius * math.sin(turn))]
        return [x - radius, y - radius, x + radius, y + radius], [outline]
    return _painted_mask(entry.get("mask"), bounds(values), image) if kind == "mask" else (bounds(values), None)


def _painted_mask(encoded: Any, box: list[float], image: ImageEntry) -> tuple[list[float], Any]:
    """The mask is a PNG whose top left pixel lies at the box's."""
    try:
        with opened(io.BytesIO(_decode(encoded, "mask"))) as picture:
            pixels = as_rgb(picture)[..., 0] > 0
    except (ImageError, LabelError):
        return box, [[]]  # counted as an unusable mask
    left, top = (int(np.clip(value, -MAX_PIXELS, MAX_PIXELS)) for value in box[:2])
    box = [left, top, left + pixels.shape[1], top + pixels.shape[0]]
    return box, crop_to_rle(MaskCrop(left, top, pixels), image.height, image.width) if image.width else None


def _unpack_image(encoded: Any, name: str) -> str:
    """Write an embedded image to the cache, under a name that follows its content."""
    data = _decode(encoded, "imageData")
    path = cache_folder() / "embedded" / hashlib.sha256(data).hexdigest()[:16] / name
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_bytes(data)
    except (OSError, ValueError) as error:
        raise unreadable(f"its embedded image cannot be written to {path}: {error}. Set MEMDET_CACHE.") from None
    return os.path.abspath(path)


def _decode(encoded: Any, name: str) -> bytes:
    try:
        return base64.b64decode(encoded)
    except (TypeError, ValueError):
        raise unreadable(f"`{name}` is not base64.") from None
