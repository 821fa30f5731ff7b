"""CVAT's own XML, "CVAT for images 1.1": boxes, polygons, ellipses and painted masks."""

import re
from xml.etree.ElementTree import Element

import numpy as np

from memdet.data.formats.shared.collector import Collector, ImageEntry, bounds
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.groups import Drawn, add_grouped
from memdet.data.formats.shared.listing import Listing, Shape, ellipse, painted, read_listings
from memdet.data.formats.shared.text import peek, read_xml, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import to_flag, to_integer, to_number
from memdet.data.formats.voc import reader as voc
from memdet.data.limits import MAX_EXPORT_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"
CONTENT = re.compile(r"<annotations[\s>]", re.IGNORECASE)
UNSUPPORTED = {"points": "keypoints", "skeleton": "keypoints", "polyline": "lines", "cuboid": "cuboids"}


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
    if (track := root.find("track")) is not None:
        message = 'this is "CVAT for video", whose tracks name no images. Export as "CVAT for images", with the images.'
        raise unreadable(message, int(track.attrib["line"]))
    if root.tag != "annotations" or root.find("image") is None:
        raise unreadable("the file has no <image> under <annotations>, as CVAT's XML for images does.")
    declared = [(name.text or "").strip() for name in root.iterfind("meta//labels/label/name")]
    collector.class_order = list(dict.fromkeys([*(collector.class_order or ()), *declared]))
    for element in root:
        if element.tag != "image" and element.find("*[@label]") is not None and not collector.options.literal_labels:
            raise unreadable(f"shapes belong in an <image>, but this is <{element.tag}>.", int(element.attrib["line"]))
    for element in root.iterfind("image"):
        with collector.reading(listing.path, f"line {element.attrib['line']}"):
            _read_image(element, listing)


def _read_image(element: Element, listing: Listing) -> None:
    collector, name, subset = listing.collector, element.get("name"), element.get("subset", "")
    if not name:
        raise LabelError("the <image> has no name.")
    spellings = [f"{subset}/{name}", name] if subset else [name]  # a project keeps a folder for each subset
    size = element.get("width"), element.get("height")
    image = listing.add_image(listing.find_image(spellings, subset), size, subset)
    shapes = []
    for child in element:
        line = int(child.attrib["line"])
        with collector.reading(listing.path, f"line {line}"):
            if child.tag == "tag" or to_flag(child.get("outside"), "outside"):
                continue
            if child.tag not in ("box", "polygon", "ellipse", "mask"):
                listing.leave_out(UNSUPPORTED.get(child.tag, f"<{child.tag}> shapes"), f"line {line}")
                continue
            box, mask = _shape(child, collector.images[image], listing)
            class_id, group = collector.class_id(child.get("label")), child.get("group_id", "0")
            joins = group != "0" and (child.tag == "polygon" or not collector.options.literal_labels)
            shapes.append(Drawn(line, class_id, box, mask, group if joins else None))
    add_grouped(shapes, image, collector)


def _shape(element: Element, image: ImageEntry, listing: Listing) -> Shape:
    def numbers(*names: str) -> list[float]:
        return [to_number(element.get(name), name) for name in names]

    degrees = to_number(element.get("rotation", 0), "rotation")
    if element.tag == "box":
        x0, y0, x1, y1 = box = numbers("xtl", "ytl", "xbr", "ybr")
        return listing.rectangle(box, degrees, ((x0 + x1) / 2, (y0 + y1) / 2), f"line {element.attrib['line']}")
    if element.tag == "ellipse":
        return ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees)
    if element.tag == "mask":
        return _painted_mask(element, image)
    points = [point.split(",") for point in element.get("points", "").strip("; ").split(";")]
    if any(len(point) != 2 for point in points):
        raise LabelError("the polygon's points must be written as x,y;x,y;x,y.")
    values = [to_number(value, "a coordinate") for point in points for value in point]
    return bounds(values), [values]


def _painted_mask(element: Element, image: ImageEntry) -> Shape:
    """Runs alternate between background and object, along the rows of the mask's own window."""
    left, top, width, height = (to_integer(element.get(name), name) for name in ("left", "top", "width", "height"))
    runs = [to_integer(run, "a run") for run in element.get("rle", "").split(",")]
    if not (abs(left) <= image.width >= width - 1 >= 0 and abs(top) <= image.height >= height - 1 >= 0):
        raise LabelError(f"the mask, {width}x{height} at {left}, {top}, does not fit {image.width}x{image.height}.")
    if min(runs) < 0 or sum(runs) != width * height:
        raise LabelError(f"the mask's runs do not add up to its size, {width}x{height}.")
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return painted(left, top, pixels, image)
