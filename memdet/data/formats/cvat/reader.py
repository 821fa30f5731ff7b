"""Reading CVAT's XML: boxes, which may be turned, polygons, ellipses and painted masks."""

import re
from xml.etree.ElementTree import Element

import numpy as np

from memdet.data.formats.shared import shapes
from memdet.data.formats.shared.collector import Collector, ImageEntry
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.groups import Drawn, add_grouped
from memdet.data.formats.shared.listing import Listing, read_listings
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.text import line_of, peek, read_xml, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import to_flag, to_integer, to_number
from memdet.data.formats.voc import reader as voc
from memdet.data.limits import MAX_EXPORT_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"
CONTENT = re.compile(r"<annotations[\s>]", re.IGNORECASE)
SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")
UNSUPPORTED = {"points": "keypoints", "skeleton": "keypoints", "polyline": "lines", "cuboid": "cuboids"}
NO_GROUP = "0"


def label_files(tree: Tree) -> list[str]:
    return [path for path in tree.labels(".xml") if CONTENT.search(peek(path))]


def read(tree: Tree, collector: Collector) -> None:
    recognised = label_files(tree)
    others = [path for path in tree.labels(".xml") if path not in recognised and not voc.is_label_file(path)]
    files = with_damaged(recognised, others, tree, collector)
    finder = read_listings(tree, collector, "cvat", files, _read_file)
    if not tree.chosen:
        finder.report_unclaimed("add it to the task")


def _read_file(listing: Listing) -> None:
    collector = listing.collector
    root = read_xml(listing.path, collector, MAX_EXPORT_BYTES)
    track = root.find("track")
    if track is not None:
        message = 'this is "CVAT for video", whose tracks name no images. Export as "CVAT for images", with the images.'
        raise unreadable(message, line_of(track))
    if root.tag != "annotations" or root.find("image") is None:
        raise unreadable("the file has no <image> under <annotations>, as CVAT's XML for images does.")

    declared = [(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")]
    collector.class_order = list(dict.fromkeys([*(collector.class_order or ()), *declared]))
    if not collector.options.literal_labels:
        _refuse_shapes_outside_images(root)
    for element in root.iterfind("image"):
        with collector.reading(listing.path, PLACE_FORMAT.format(line_of(element))):
            _read_image(element, listing)


def _refuse_shapes_outside_images(root: Element) -> None:
    for element in root:
        if element.tag != "image" and element.find("*[@label]") is not None:
            raise unreadable(f"shapes belong in an <image>, but this is <{element.tag}>.", line_of(element))


def _read_image(element: Element, listing: Listing) -> None:
    collector = listing.collector
    name = element.get("name")
    if not name:
        raise LabelError("the <image> has no name.")
    subset = element.get("subset", "")
    spellings = [name]
    if subset:
        spellings.insert(0, f"{subset}/{name}")  # the export of a project has a folder for each subset
    size = element.get("width"), element.get("height")
    image = listing.add_image(listing.find_image(spellings, subset), size, subset)

    drawings = []
    for child in element:
        place = PLACE_FORMAT.format(line_of(child))
        with collector.reading(listing.path, place):
            if child.tag == "tag" or to_flag(child.get("outside"), "outside"):
                continue
            if child.tag in SHAPE_TAGS:
                drawings.append(_drawn(child, collector.images[image], collector))
            else:
                listing.leave_out(UNSUPPORTED.get(child.tag, f"<{child.tag}> shapes"), place)
    add_grouped(drawings, image, collector)


def _drawn(element: Element, image: ImageEntry, collector: Collector) -> Drawn:
    shape = _shape(element, image)
    class_id = collector.class_id(element.get("label"))
    group = element.get("group_id", NO_GROUP)
    may_join = element.tag == "polygon" or not collector.options.literal_labels
    if group == NO_GROUP or not may_join:
        return Drawn(line_of(element), class_id, shape)
    return Drawn(line_of(element), class_id, shape, group)


def _shape(element: Element, image: ImageEntry) -> Shape:
    def numbers(*names: str) -> list[float]:
        return [to_number(element.get(name), name) for name in names]

    # CVAT stores a box or an ellipse as it was before the turn, which is clockwise about its centre.
    degrees = to_number(element.get("rotation", 0), "rotation")
    if element.tag == "box":
        return shapes.rectangle(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if element.tag == "ellipse":
        return shapes.ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees)
    if element.tag == "mask":
        return _painted_mask(element, image)
    points = [point.split(",") for point in element.get("points", "").strip("; ").split(";")]
    if any(len(point) != 2 for point in points):
        raise LabelError("the polygon's points must be written as x,y;x,y;x,y.")
    return shapes.polygon(shapes.coordinates_of(points, "points"))


def _painted_mask(element: Element, image: ImageEntry) -> Shape:
    """The runs alternate between background and object, along the rows of the mask's own window."""
    left, top, width, height = (to_integer(element.get(name), name) for name in ("left", "top", "width", "height"))
    runs = [to_integer(run, "a run") for run in element.get("rle", "").split(",")]
    is_near_image = abs(left) <= image.width and abs(top) <= image.height
    has_usable_size = 1 <= width <= image.width + 1 and 1 <= height <= image.height + 1
    if not is_near_image or not has_usable_size:
        raise LabelError(f"the mask, {width}x{height} at {left}, {top}, does not fit {image.width}x{image.height}.")
    if min(runs) < 0 or sum(runs) != width * height:
        raise LabelError(f"the mask's runs do not add up to its size, {width}x{height}.")
    is_object = np.arange(len(runs)) % 2 == 1
    pixels = np.repeat(is_object, runs).reshape(height, width)
    return shapes.painted(left, top, pixels, image.height, image.width)
