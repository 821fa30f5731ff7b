"""Pascal VOC: an XML file for each image, split by `ImageSets` or by folder."""

import os
import re
from xml.etree.ElementTree import Element

from memdet.data.formats.shared.class_lists import declared_order
from memdet.data.formats.shared.collector import IGNORED, UNSUPPORTED_ADVICE, Collector, bounds
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.groups import Drawn, add_grouped
from memdet.data.formats.shared.image_sets import ImageSets
from memdet.data.formats.shared.text import peek, read_xml, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import is_set, to_number
from memdet.data.formats.voc.masks import VocMasks
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"
CORNERS = ("xmin", "ymin", "xmax", "ymax")


def label_files(tree: Tree) -> list[str]:
    files = tree.labels(".xml")
    return files if any(map(is_label_file, files)) else []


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
    for (base, name), (list_file, splits) in image_sets.unclaimed().items():
        image = finder.find(name, list_file, None, any_suffix=True)
        collector.add_image(image or os.path.join(base, "JPEGImages", f"{name}.jpg"), splits, list_file, None)
        collector.report("no-label-file", list_file, f"{name} has no XML file.")
    if not tree.chosen:
        finder.report_unclaimed("give it an XML file with no objects")


def _read_file(path: str, splits: list[str] | tuple[str, ...], finder: ImageFinder, masks: VocMasks) -> None:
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
    image = collector.add_image(image_path, splits, path, (_text(root, "size/width"), _text(root, "size/height")))
    shapes = []
    for element in root.iter("object"):
        if _is_marked(element, "deleted"):
            if collector.options.class_list == "legacy" and (name := _text(element, "name")):
                collector.class_id(name)  # the run's model has a place for it
            continue
        line = int(element.attrib["line"])
        with collector.reading(path, f"line {line}"):
            _refuse_unsupported(element)
            polygon, box = _polygon(element), element.find("bndbox")
            if box is not None:
                corners = [to_number(_text(box, corner), f"<{corner}>") for corner in CORNERS]
            elif len(polygon) > 1:
                corners = bounds(polygon)
            else:
                raise LabelError("the object has no <bndbox>.")
            crowd = IGNORED if _is_marked(element, "ignore") else _is_marked(element, "iscrowd")
            shapes.append(Drawn(line, collector.class_id(_text(element, "name")), corners, polygon, crowd=crowd))
    add_grouped(masks.added_to(shapes, collector.images[image]), image, collector)


def _refuse_boxes_outside_objects(parent: Element) -> None:
    """With a misspelt <object>, the image would train as background."""
    for child in parent:
        if child.tag == "bndbox":
            message = f"a <bndbox> belongs in an <object>, but this one is in <{parent.tag}>."
            raise unreadable(message, int(child.attrib["line"]))
        if child.tag != "object":
            _refuse_boxes_outside_objects(child)


def _text(element: Element, path: str) -> str | None:
    text = element.findtext(path)
    return text and text.strip()


def _stated(element: Element, name: str) -> list[str | None]:
    """Return an object's values of a name, as a tag of its own or among CVAT's attributes."""
    attributes = element.iterfind("attributes/attribute")
    return [_text(element, name), *(_text(at, "value") for at in attributes if _text(at, "name") == name)]


def _is_marked(element: Element, name: str) -> bool:
    return any(map(is_set, _stated(element, name)))


def _polygon(element: Element) -> list[float]:
    """Read Roboflow's <x1>, <y1>, <x2>..., or LabelMe's <pt> with <x> and <y>."""
    values = [child for child in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", child.tag)]
    try:
        return [to_number(child.text, f"<{child.tag}>") for child in values] if len(values) > 1 else []
    except LabelError:
        if element.find("bndbox") is None:
            raise
        return [0.0]  # counted as an unusable polygon


def _refuse_unsupported(element: Element) -> None:
    angles = [_text(element, "bndbox/angle"), *_stated(element, "rotation")]
    if element.find("robndbox") is not None or any(to_number(angle, "the angle") % 180 for angle in angles if angle):
        raise LabelError(f"this is an oriented box. {UNSUPPORTED_ADVICE}", "unsupported-label")
    if element.find("keypoints/*") is not None:
        raise LabelError(f"the object has keypoints. {UNSUPPORTED_ADVICE}", "unsupported-label")
