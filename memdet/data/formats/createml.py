"""Create ML's JSON, as labelImg and Roboflow write it: boxes by their centre and size, in pixels."""

import re

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.listing import Listing, read_listings
from memdet.data.formats.shared.text import has_key, peek, read_json, unreadable
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.values import shown, to_number
from memdet.data.limits import MAX_EXPORT_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "[{}]"
CONTENT = re.compile(r'"annotations?"\s*:\s*\[\s*(\]|\{.{0,1000}?"coordinates"\s*:\s*\{)', re.DOTALL)
IMAGE_KEYS = ("image", "imagefilename", "imageFilename")


def label_files(tree: Tree) -> list[str]:
    return [path for path in tree.labels(".json") if _has_createml_content(peek(path))]


def _has_createml_content(text: str) -> bool:
    return text.lstrip().startswith("[") and bool(CONTENT.search(text)) and not has_key(text, "data")


def read(tree: Tree, collector: Collector) -> None:
    # A file that is named after an image holds its labels, or is damaged.
    images = {folded(stem_of(name)) for names in tree.images.values() for name in names}
    files = {*label_files(tree), *(path for path in tree.labels(".json") if folded(stem_of(path)) in images)}
    listed = with_damaged(files, tree.labels(".json"), tree, collector)
    finder = read_listings(tree, collector, "createml", listed, _read_file)
    if not tree.chosen:
        finder.report_unclaimed("list it with no annotations")


def _read_file(listing: Listing) -> None:
    collector = listing.collector
    content = read_json(listing.path, collector, MAX_EXPORT_BYTES)
    if not isinstance(content, list):
        raise unreadable("this is not Create ML's JSON, which is a list of images.")
    for place, entry in enumerate(content):
        with collector.reading(listing.path, PLACE_FORMAT.format(place)):
            name = next((entry[key] for key in IMAGE_KEYS if key in entry), None) if isinstance(entry, dict) else None
            objects = entry.get("annotations", entry.get("annotation")) if name else None
            if not isinstance(name, str) or not isinstance(objects, list):
                raise LabelError(f"the entry is {shown(entry)}, but must have `image` and a list of `annotations`.")
            if folded(stem_of(name)) == folded(stem_of(listing.path)):  # then the file's name says nothing of a split
                listing.split = next(iter(listing.tree.folder_splits(listing.path)), None)
            image = listing.add_image(listing.find_image([name]), None)
            for item in objects:
                if not isinstance(item, dict) or not isinstance(box := item.get("coordinates"), dict):
                    raise LabelError(f"an annotation is {shown(item)}, but must have `label` and `coordinates`.")
                x, y, width, height = (to_number(box.get(key), key) for key in ("x", "y", "width", "height"))
                corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
                collector.add_object(image, collector.class_id(item.get("label")), place, corners)
