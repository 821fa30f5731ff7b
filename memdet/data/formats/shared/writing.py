"""What the writers of all formats share: the labels that they are given, and the two kinds of writer.

A writer only makes the content of files. `memdet convert` and `memdet predict --labels` choose the images' names, and
put the files on the disk.
"""

import json
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from xml.etree import ElementTree

import numpy as np

from memdet.data.annotations.records import Floats
from memdet.data.formats.shared.losses import Losses
from memdet.data.formats.shared.values import is_dont_care

File = tuple[str, str | bytes]  # a path below the output folder, with forward slashes, and the file's content

CLASS_LIST = "classes.txt"
DONT_CARE = "DontCare"
PIXEL_DECIMALS = 3


@dataclass(frozen=True)
class Label:
    """One object, in the pixels of the upright image."""

    class_id: int
    box: Sequence[float]  # x0, y0, x1, y1
    segmentation: Any = None  # COCO's list of polygons, or an RLE
    corners: Floats | None = None  # (4, 2), in the standard order
    is_crowd: bool = False
    is_ignored: bool = False  # a crowd region that is no object of its class, such as DontCare
    area: float | None = None
    score: float | None = None  # if a model made it


@dataclass(frozen=True)
class LabelledImage:
    name: str  # its path below the folder of images, with forward slashes
    link: str  # its path from its own label file's folder, or from the dataset's root if one file lists many images
    width: int
    height: int
    labels: Sequence[Label]
    source: str  # the image as the user knows it, for messages

    @property
    def stem(self) -> str:
        """The name without its suffix."""
        return posixpath.splitext(self.name)[0]


@dataclass
class Contents:
    """What the labels hold as a whole."""

    classes: Sequence[str]
    are_oriented: bool = False
    have_masks: bool = False
    have_ignored_regions: bool = False
    are_predictions: bool = False  # a model made them, for a person to correct


class Writer(ABC):
    """Each format's writer subclasses `FilePerImageWriter` or `ListingWriter`."""

    title: ClassVar[str]
    keeps_empty_classes: ClassVar[bool] = False  # whether a class without objects is still there on reading
    has_folder_for_each_split: ClassVar[bool] = True  # otherwise no two images of the dataset may share a name
    allows_spaces_in_names: ClassVar[bool] = True  # of images

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.losses = Losses(self.title)
        self.classes = self._distinct_spellings(contents.classes)
        self._marks_regions_by_name = not any(map(is_dont_care, self.classes))

    def image_folder(self, split: str) -> str:
        return f"images/{split}"

    @abstractmethod
    def dataset_files(self, splits: Mapping[str, Sequence[LabelledImage]]) -> Iterator[File]:
        """Yield every file of a whole dataset but its images."""

    def class_files(self) -> Iterator[File]:
        """Yield the files that tell a labelling tool the classes. Call it once all labels have been written."""
        yield CLASS_LIST, as_lines(self.label_names)

    def spelling_of(self, class_name: str) -> str:
        """Return a class's name without the characters that the format cannot hold."""
        return class_name

    @property
    def label_names(self) -> list[str]:
        """The classes, and the label of the regions to ignore if there are any."""
        names = list(dict.fromkeys(self.classes))  # a model for COCO has one name for all its unused numbers
        if self.contents.have_ignored_regions and self._marks_regions_by_name:
            names.append(DONT_CARE)
        return names

    def name_of(self, label: Label) -> str:
        """For the formats in which each label names its class. Unlike a flag, `DontCare` survives in every tool."""
        if self.is_marked_by_name(label):
            return DONT_CARE
        return self.classes[label.class_id]

    def is_marked_by_name(self, label: Label) -> bool:
        return label.is_ignored and self._marks_regions_by_name

    def without_crowds(self, image: LabelledImage, keep_dont_care: bool) -> list[Label]:
        """For the formats that have no flag for a crowd region. Written as an object, it would be learned as one."""
        kept = []
        for label in image.labels:
            if not label.is_crowd or (keep_dont_care and self.is_marked_by_name(label)):
                kept.append(label)
            else:
                self.losses.add("crowd", image.source)
        return kept

    def _distinct_spellings(self, classes: Sequence[str]) -> list[str]:
        taken = set(classes)
        spellings = []
        for name in classes:
            spelling = self.spelling_of(name)
            if spelling != name:
                while spelling in taken:
                    spelling += "_"
                taken.add(spelling)
                self.losses.add("class-name", f"{name!r}, now {spelling!r}")
            spellings.append(spelling)
        return spellings


class FilePerImageWriter(Writer):
    """For a format in which each image has a label file of its own name."""

    suffix: ClassVar[str]

    @abstractmethod
    def label_folder(self, split: str) -> str:
        """Return where a whole dataset keeps the label files of a split."""

    @abstractmethod
    def text_of(self, image: LabelledImage) -> str:
        """Return the content of an image's label file. An image with no object has one too."""

    def dataset_files(self, splits: Mapping[str, Sequence[LabelledImage]]) -> Iterator[File]:
        for split, images in splits.items():
            for image in images:
                yield f"{self.label_folder(split)}/{image.stem}{self.suffix}", self.text_of(image)
        yield from self.other_files(splits)

    def other_files(self, splits: Mapping[str, Sequence[LabelledImage]]) -> Iterator[File]:
        """Yield what a whole dataset has besides its images and their label files."""
        return self.class_files()


class ListingWriter(Writer):
    """For a format in which one file lists many images."""

    lone_file: ClassVar[str]  # the name of the file for images that are in no split

    @abstractmethod
    def file_of_split(self, split: str) -> str:
        """Return where a whole dataset keeps the labels of a split."""

    @abstractmethod
    def text_of(self, images: Sequence[LabelledImage], split: str | None) -> str:
        """Return the content of the file that lists these images."""

    def dataset_files(self, splits: Mapping[str, Sequence[LabelledImage]]) -> Iterator[File]:
        for split, images in splits.items():
            yield self.file_of_split(split), self.text_of(images, split)
        yield from self.class_files()


def as_lines(texts: Sequence[str]) -> str:
    return "".join(f"{text}\n" for text in texts)


def as_json(content: Any, indent: int | None = None) -> str:
    """JSON is written in ASCII, since pycocotools and many scripts open it in the code page of Windows."""
    return json.dumps(content, indent=indent) + "\n"


def as_xml(root: ElementTree.Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def add_children(parent: ElementTree.Element, tag: str, texts: Mapping[str, Any]) -> ElementTree.Element:
    """Add an element that has one child for each entry of `texts`."""
    element = ElementTree.SubElement(parent, tag)
    for child_tag, text in texts.items():
        ElementTree.SubElement(element, child_tag).text = str(text)
    return element


def rounded(pixels: Any) -> Any:
    """Return a number, or an array as nested lists, with no more decimals than a position needs."""
    return (np.round(np.asarray(pixels, np.float64), PIXEL_DECIMALS) + 0.0).tolist()  # adding 0.0 turns -0.0 into 0.0
