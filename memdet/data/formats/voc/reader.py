"""Reading Pascal VOC's XML. The splits come from the lists in `ImageSets`, or from the folders."""

import math
import os
import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from memdet.data.formats.shared import shapes
from memdet.data.formats.shared.class_lists import declared_order
from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE, Collector, crowd_value
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.groups import Drawn, add_grouped
from memdet.data.formats.shared.image_sets import ImageSets
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.text import line_of, peek, read_xml, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import is_set, to_number
from memdet.data.formats.voc.masks import VocMasks
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"
UNUSABLE_POLYGON = [0.0]  # too short for a polygon, so the repairs report it and keep the box
LARGEST_RADIANS = 2 * math.tau  # roLabelImg writes 0 to pi, and some of its forks up to two pi


def label_files(tree: Tree) -> list[str]:
    files = tree.labels(".xml")
    if any(map(is_label_file, files)):
        return files
    return []


def is_label_file(path: str) -> bool:
    return bool(re.search(r"<(\w+:)?annotation[\s>]", peek(path), re.IGNORECASE))


def read(tree: Tree, collector: Collector) -> None:
    collector.class_order = declared_order(tree, collector)
    finder = ImageFinder(tree, collector)
    image_sets = ImageSets(tree, collector)
    masks = VocMasks(tree, collector)
    for path in tree.labels(".xml"):
        with collector.reading(path):
            _read_file(path, image_sets.claim(path) or tree.folder_splits(path), finder, masks)

    for listed in image_sets.unclaimed():  # an image that is listed but has no XML file shows no object
        image = finder.find(listed.name, listed.list_file, None, any_suffix=True)
        expected = os.path.join(listed.base, "JPEGImages", f"{listed.name}.jpg")
        collector.add_image(image or expected, listed.splits, listed.list_file, size=None)
        collector.report("no-label-file", listed.list_file, f"{listed.name} has no XML file.")
    if not tree.chosen:
        finder.report_unclaimed("give it an XML file with no objects")


def _read_file(path: str, splits: Sequence[str], finder: ImageFinder, masks: VocMasks) -> None:
    collector = finder.collector
    root = read_xml(path, collector)
    if root.tag == "annotations":
        raise unreadable("this is CVAT's own XML. Export the task as COCO, Pascal VOC or YOLO.")
    if root.tag != "annotation" and root.find("object") is None:
        collector.report("ignored-file", path, f"it holds <{root.tag}>, not a VOC <annotation>.")
        return
    if not collector.options.literal_labels:
        _refuse_boxes_outside_objects(root)

    image_path = finder.for_label_file(path, _text(root, "filename") or "")
    size = _text(root, "size/width"), _text(root, "size/height")
    image = collector.add_image(image_path, splits, path, size)
    drawings = []
    for element in root.iter("object"):
        name = _text(element, "name")
        if _is_marked(element, "deleted"):
            if name and collector.options.class_list == "as-listed":
                collector.class_id(name)  # the model of a stored run has a place for this class
            continue
        with collector.reading(path, PLACE_FORMAT.format(line_of(element))):
            shape = _shape(element)
            crowd = crowd_value(_is_marked(element, "ignore"), _is_marked(element, "iscrowd"))
            drawings.append(Drawn(line_of(element), collector.class_id(name), shape, crowd=crowd))
    add_grouped(masks.added_to(drawings, collector.images[image]), image, collector)


def _refuse_boxes_outside_objects(parent: Element) -> None:
    """With a misspelt <object>, the image would be trained on as background."""
    for child in parent:
        if child.tag in ("bndbox", "robndbox"):
            message = f"a <{child.tag}> belongs in an <object>, but this one is in <{parent.tag}>."
            raise unreadable(message, line_of(child))
        if child.tag != "object":
            _refuse_boxes_outside_objects(child)


def _shape(element: Element) -> Shape:
    if element.find("keypoints/*") is not None:
        raise LabelError(f"the object has keypoints. {UNSUPPORTED_ADVICE}", "unsupported-label")
    polygon = _polygon(element)
    oriented_box = element.find("robndbox")
    box = element.find("bndbox")
    if oriented_box is not None:
        shape = _oriented_box(oriented_box)
    elif box is not None:
        shape = shapes.rectangle(_numbers(box, "xmin", "ymin", "xmax", "ymax"), _cvat_degrees(element))
    elif polygon:
        shape = Shape(shapes.bounds(polygon))
    else:
        raise LabelError("the object has no <bndbox>.")
    shape.segmentation = polygon
    return shape


def _oriented_box(robndbox: Element) -> Shape:
    """roLabelImg stores the centre, the size, and an angle in radians that turns clockwise about the centre."""
    x, y, width, height, radians = _numbers(robndbox, "cx", "cy", "w", "h", "angle")
    if abs(radians) > LARGEST_RADIANS:
        raise LabelError(f"<angle> is {radians:g}, but roLabelImg's angles are in radians. Is this one in degrees?")
    box = shapes.centred_box(x, y, width, height)
    return shapes.oriented_box(shapes.turned_corners(box, math.degrees(radians)))


def _cvat_degrees(element: Element) -> float:
    """Return the clockwise angle that CVAT writes among an object's attributes."""
    for other_tools in (_text(element, "bndbox/angle"), _text(element, "rotation")):
        if other_tools and to_number(other_tools, "the angle") % 180:
            raise LabelError(
                "this is an oriented box, but tools differ in what its angle means. "
                "Export the labels as DOTA, or in the format of CVAT or roLabelImg.",
                "unsupported-label",
            )
    for value in _attribute_values(element, "rotation"):
        if value:
            return math.fmod(to_number(value, "the angle"), 180)
    return 0.0


def _polygon(element: Element) -> list[float]:
    """Read Roboflow's <x1>, <y1>, <x2> and so on, or LabelMe's <pt> with <x> and <y>."""
    values = [child for child in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", child.tag)]
    if len(values) < 2:
        return []
    try:
        return [to_number(child.text, f"<{child.tag}>") for child in values]
    except LabelError:
        if element.find("bndbox") is None:
            raise
        return UNUSABLE_POLYGON


def _numbers(element: Element, *tags: str) -> list[float]:
    return [to_number(_text(element, tag), f"<{tag}>") for tag in tags]


def _text(element: Element, path: str) -> str | None:
    text = element.findtext(path)
    return text and text.strip()


def _attribute_values(element: Element, name: str) -> list[str | None]:
    attributes = element.iterfind("attributes/attribute")
    return [_text(attribute, "value") for attribute in attributes if _text(attribute, "name") == name]


def _is_marked(element: Element, name: str) -> bool:
    """Whether an object has this mark, as a tag of its own or among CVAT's attributes."""
    return is_set(_text(element, name)) or any(map(is_set, _attribute_values(element, name)))
