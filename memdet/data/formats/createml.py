"""Create ML's JSON, as labelImg and Roboflow write it: a list of images, with each box's centre and size in pixels."""

import re
from typing import Any

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.listing import Listing, read_listings
from memdet.data.formats.shared.shapes import Shape, centred_box
from memdet.data.formats.shared.text import has_key, peek, read_json, unreadable
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.values import shown, to_number
from memdet.data.limits import MAX_EXPORT_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "[{}]"  # the image's position in the file
CONTENT = re.compile(r'"annotations?"\s*:\s*\[\s*(\]|\{.{0,1000}?"coordinates"\s*:\s*\{)', re.DOTALL)
IMAGE_KEYS = ("image", "imagefilename", "imageFilename")


def label_files(tree: Tree) -> list[str]:
    return [path for path in tree.labels(".json") if _has_createml_content(peek(path))]


def read(tree: Tree, collector: Collector) -> None:
    # A file that is named after an image holds its labels, or is damaged.
    image_stems = {folded(stem_of(name)) for names in tree.images.values() for name in names}
    named_like_images = [path for path in tree.labels(".json") if folded(stem_of(path)) in image_stems]
    files = with_damaged({*label_files(tree), *named_like_images}, tree.labels(".json"), tree, collector)
    finder = read_listings(tree, collector, "createml", files, _read_file)
    if not tree.chosen:
        finder.report_unclaimed("list it with no annotations")


def _has_createml_content(text: str) -> bool:
    is_label_studio = has_key(text, "data")
    return text.lstrip().startswith("[") and bool(CONTENT.search(text)) and not is_label_studio


def _read_file(listing: Listing) -> None:
    content = read_json(listing.path, listing.collector, MAX_EXPORT_BYTES)
    if not isinstance(content, list):
        raise unreadable("this is not Create ML's JSON, which is a list of images.")
    for place, entry in enumerate(content):
        with listing.collector.reading(listing.path, PLACE_FORMAT.format(place)):
            _read_image(entry, place, listing)


def _read_image(entry: Any, place: int, listing: Listing) -> None:
    name = annotations = None
    if isinstance(entry, dict):
        name = next((entry[key] for key in IMAGE_KEYS if key in entry), None)
        annotations = entry.get("annotations", entry.get("annotation"))
    if not name or not isinstance(name, str) or not isinstance(annotations, list):
        raise LabelError(f"the entry is {shown(entry)}, but must have `image` and a list of `annotations`.")
    if folded(stem_of(name)) == folded(stem_of(listing.path)):
        # The file is named after its image, so only its folder can name a split.
        listing.split = next(iter(listing.tree.folder_splits(listing.path)), None)

    collector = listing.collector
    image = listing.add_image(listing.find_image([name]), size=None)
    for annotation in annotations:
        if not isinstance(annotation, dict) or not isinstance(annotation.get("coordinates"), dict):
            raise LabelError(f"an annotation is {shown(annotation)}, but must have `label` and `coordinates`.")
        numbers = [to_number(annotation["coordinates"].get(key), key) for key in ("x", "y", "width", "height")]
        collector.add_object(image, collector.class_id(annotation.get("label")), place, Shape(centred_box(*numbers)))
