"""Writing "CVAT for images 1.1": one XML file for each split."""

from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from memdet.data.annotations.drawing import class_color
from memdet.data.formats.shared.geometry import note_box_from_mask, parts_of, pixels_of, rectangle_of
from memdet.data.formats.shared.shapes import centred_box
from memdet.data.formats.shared.writing import (
    File,
    Label,
    LabelledImage,
    ListingWriter,
    add_children,
    as_json,
    as_xml,
    rounded,
)
from memdet.structures import MaskCrop

XmlShape = tuple[str, dict[str, Any]]  # its tag and its attributes

DECLARATION = '<?xml version="1.0" encoding="utf-8"?>\n'
LABELS_FILE = "cvat_labels.json"  # for the "Raw" tab of a new task, which must have the labels before an import


class CvatWriter(ListingWriter):
    title = "CVAT"
    lone_file = "annotations.xml"

    def file_of_split(self, split: str) -> str:
        return f"{split}.xml"

    def class_files(self) -> Iterator[File]:
        yield LABELS_FILE, as_json([{**label, "attributes": []} for label in self._labels()], indent=2)

    def text_of(self, images: Sequence[LabelledImage], split: str | None) -> str:
        root = Element("annotations")
        SubElement(root, "version").text = "1.1"
        about = {"size": len(images), "mode": "annotation", "subset": split or "default"}
        labels = SubElement(add_children(SubElement(root, "meta"), "task", about), "labels")
        for label in self._labels():
            SubElement(add_children(labels, "label", label), "attributes")
        for number, image in enumerate(images):
            element = SubElement(root, "image", id=str(number), name=image.name)
            if split:
                element.set("subset", split)
            element.set("width", str(image.width))
            element.set("height", str(image.height))
            self._add_shapes(element, image)
        return DECLARATION + as_xml(root)

    def _labels(self) -> list[dict[str, str]]:
        colours = (bytes(class_color(number)).hex() for number in range(len(self.label_names)))
        return [
            {"name": name, "color": f"#{colour}", "type": "any"}
            for name, colour in zip(self.label_names, colours, strict=True)
        ]

    def _add_shapes(self, element: Element, image: LabelledImage) -> None:
        for number, label in enumerate(self.without_crowds(image, keep_dont_care=True), 1):
            shapes = self._shapes(label, image)
            common = {"label": self.name_of(label), "occluded": 0, "z_order": 0}
            if len(shapes) > 1:
                common["group_id"] = number
            for tag, geometry in shapes:
                SubElement(element, tag, {name: str(value) for name, value in (common | geometry).items()})

    def _shapes(self, label: Label, image: LabelledImage) -> list[XmlShape]:
        shapes = self._mask_shapes(label, image)
        if label.corners is not None:
            rectangle = rectangle_of(label, image, self)
            box = centred_box(rectangle.x, rectangle.y, rectangle.width, rectangle.height)
            shapes.append(("box", _box_attributes(box) | {"rotation": rectangle.degrees}))
        elif not shapes:
            shapes.append(("box", _box_attributes(label.box)))
        return shapes

    def _mask_shapes(self, label: Label, image: LabelledImage) -> list[XmlShape]:
        """Polygons stay polygons, and pixels become a painted mask."""
        parts = parts_of(label, image, self)
        if not parts:
            return []
        note_box_from_mask(label, parts, image, self)
        if isinstance(label.segmentation, dict) or any(part.holes for part in parts):
            crop = pixels_of(label, image)
            assert crop is not None  # the parts were traced from it
            return [("mask", _mask_attributes(crop))]
        return [("polygon", {"points": ";".join(f"{x},{y}" for x, y in rounded(part.outline))}) for part in parts]


def _box_attributes(box: Sequence[float]) -> dict[str, Any]:
    return dict(zip(("xtl", "ytl", "xbr", "ybr"), rounded(box), strict=True))


def _mask_attributes(crop: MaskCrop) -> dict[str, Any]:
    """The runs go along the rows of the mask's own window, and begin with background."""
    pixels = crop.pixels.ravel()
    changes = np.flatnonzero(np.diff(pixels, prepend=False))
    runs = np.diff(changes, prepend=0, append=len(pixels))
    height, width = crop.pixels.shape
    return {"rle": ", ".join(map(str, runs)), "left": crop.left, "top": crop.top, "width": width, "height": height}
