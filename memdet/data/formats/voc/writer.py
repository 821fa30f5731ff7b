"""Writing Pascal VOC's XML, in VOC's own layout or beside the images for roLabelImg.

VOC keeps masks in PNG files, in which objects cannot overlap. So each object also gets its whole outline in the XML,
as Roboflow writes it.
"""

import math
import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.formats.masks.legend import voc_colour
from memdet.data.formats.shared.geometry import as_one_polygon, parts_of, pixels_of, rectangle_of
from memdet.data.formats.shared.writing import (
    File,
    FilePerImageWriter,
    Label,
    LabelledImage,
    add_children,
    as_lines,
    as_xml,
    rounded,
)
from memdet.files import encode_image

VOID = 255  # in a PNG mask, the number of a region to ignore
PALETTE = b"".join(voc_colour(number).to_bytes(3, "big") for number in range(256))


class _XmlWriter(FilePerImageWriter):
    """What the two layouts share."""

    suffix = ".xml"

    def text_of(self, image: LabelledImage) -> str:
        root = Element("annotation")
        folder, name = posixpath.split(image.link)
        SubElement(root, "folder").text = posixpath.basename(folder)
        SubElement(root, "filename").text = name
        add_children(root, "size", {"width": image.width, "height": image.height, "depth": 3})
        for label in image.labels:
            fields = {"name": self.name_of(label), "pose": "Unspecified", "truncated": 0}
            fields["difficult"] = int(label.is_crowd)  # which VOC's score ignores
            if label.is_crowd and not self.is_marked_by_name(label):
                fields["iscrowd"] = 1
            self.add_geometry(add_children(root, "object", fields), label, image)
        return as_xml(root)

    @abstractmethod
    def add_geometry(self, element: Element, label: Label, image: LabelledImage) -> None:
        """Add to an <object> the elements that say where it is."""

    def add_oriented_box(self, element: Element, label: Label, image: LabelledImage) -> None:
        rectangle = rectangle_of(label, image, self)
        x, y, width, height = rounded([rectangle.x, rectangle.y, rectangle.width, rectangle.height])
        angle = round(rectangle.radians % math.pi, 6)
        add_children(element, "robndbox", {"cx": x, "cy": y, "w": width, "h": height, "angle": angle})


class VocWriter(_XmlWriter):
    title = "Pascal VOC"
    has_folder_for_each_split = False
    allows_spaces_in_names = False  # a line of ImageSets is cut at its spaces

    def image_folder(self, split: str) -> str:
        return "JPEGImages"

    def label_folder(self, split: str) -> str:
        return "Annotations"

    def spelling_of(self, class_name: str) -> str:
        """A line of labelmap.txt is cut at its colons, and is a comment if it starts with #."""
        if self.contents.are_predictions:  # they have no labelmap.txt, and must keep the names of the training data
            return class_name
        return re.sub(r":|^#", "_", class_name)

    def add_geometry(self, element: Element, label: Label, image: LabelledImage) -> None:
        _add_upright_box(element, label)
        if label.corners is not None:
            self.add_oriented_box(element, label, image)
        if parts := parts_of(label, image, self):
            coordinates = {}
            for number, (x, y) in enumerate(rounded(as_one_polygon(parts, image, self)), 1):
                coordinates[f"x{number}"] = x
                coordinates[f"y{number}"] = y
            add_children(element, "polygon", coordinates)

    def other_files(self, splits: Mapping[str, Sequence[LabelledImage]]) -> Iterator[File]:
        yield "labelmap.txt", self._label_map()
        for split, images in splits.items():
            names = as_lines([image.stem for image in images])
            yield f"ImageSets/Main/{split}.txt", names
            if self.contents.have_masks:
                yield f"ImageSets/Segmentation/{split}.txt", names
                for image in images:
                    yield from self._mask_files(image)

    def _label_map(self) -> str:
        """Return CVAT's list of the classes, each with its colour in the masks."""
        lines = []
        for number, name in enumerate(self._names_by_number()):
            red, green, blue = voc_colour(number).to_bytes(3, "big")
            colour = f"{red},{green},{blue}" if number < VOID else ""
            lines.append(f"{name}:{colour}::")
        return as_lines(lines)

    def _names_by_number(self) -> list[str]:
        return list(dict.fromkeys(["background", *self.label_names]))

    def _mask_files(self, image: LabelledImage) -> Iterator[File]:
        numbers = {name: number for number, name in enumerate(self._names_by_number())}
        of_objects = np.zeros((image.height, image.width), np.uint8)
        of_classes = np.zeros_like(of_objects)
        for object_number, label in enumerate(image.labels, 1):
            crop = pixels_of(label, image)
            if crop is None or label.is_crowd:
                continue
            class_number = numbers[self.name_of(label)]
            if max(object_number, class_number) >= VOID:
                self.losses.add("hidden-pixels", image.source)
                continue
            left, top, right, bottom = crop.box
            window = np.s_[top:bottom, left:right]
            is_free = crop.pixels & (of_objects[window] == 0)
            if is_free.sum() < crop.pixels.sum():
                self.losses.add("hidden-pixels", image.source)
            of_objects[window][is_free] = object_number
            of_classes[window][is_free] = class_number
        yield f"SegmentationObject/{image.stem}.png", _as_png(of_objects)
        yield f"SegmentationClass/{image.stem}.png", _as_png(of_classes)


class RoLabelImgWriter(_XmlWriter):
    title = "roLabelImg"

    def image_folder(self, split: str) -> str:
        return split

    def label_folder(self, split: str) -> str:
        return split

    def add_geometry(self, element: Element, label: Label, image: LabelledImage) -> None:
        if label.segmentation:
            self.losses.add("mask", image.source)
        if label.corners is None:
            SubElement(element, "type").text = "bndbox"
            _add_upright_box(element, label)
        else:
            SubElement(element, "type").text = "robndbox"
            self.add_oriented_box(element, label, image)


def _add_upright_box(element: Element, label: Label) -> None:
    """Most readers of VOC take only whole numbers."""
    x0, y0, x1, y1 = label.box
    left, right = _whole_span(x0, x1)
    top, bottom = _whole_span(y0, y1)
    add_children(element, "bndbox", {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom})


def _whole_span(low: float, high: float) -> tuple[int, int]:
    if round(low) == round(high) and low < high:  # a thin box must not vanish
        middle = math.floor((low + high) / 2)
        return middle, middle + 1
    return round(low), round(high)


def _as_png(numbers: NDArray[np.uint8]) -> bytes:
    picture = Image.fromarray(numbers)
    picture.putpalette(PALETTE)
    return encode_image(picture, "PNG")
