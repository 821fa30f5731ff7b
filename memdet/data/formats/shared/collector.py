"""Where every format's reader puts what it finds. `repairs.finish` turns it into records."""

import math
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from memdet.data.annotations import rle
from memdet.data.annotations.records import SourceIds
from memdet.data.formats.shared.values import shown, to_integer, to_number
from memdet.data.images.reading import ImageError, read_header, upright_size
from memdet.data.limits import MAX_CLASSES, MAX_PIXELS
from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.data.problems import LabelError, Problem

NO_BOX = (math.nan,) * 4  # to be taken from the mask
IGNORED = 2  # as an object's `crowd`: a region to ignore, even where crowds are read as objects
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")  # colour codes and control characters
UNSUPPORTED_ADVICE = "memdet trains on upright boxes and masks."


@dataclass(slots=True)
class ImageEntry:
    path: str
    splits: Sequence[str]  # none if the data does not say
    width: int  # 0 if unknown
    height: int
    label_file: str
    image_id: Any = None
    source_ids: SourceIds | None = None
    orientation: int = 0  # the EXIF tag, if the size is the upright one from the image and not from its labels


class Collector:
    """Images, objects and problems as read. Objects go straight into arrays, as there can be millions."""

    def __init__(self, place_format: str = "line {}", options: DatasetOptions = DEFAULTS) -> None:
        self.place_format = place_format  # words an object's `place`
        self.options = options
        self.problems: list[Problem] = []
        self.classes: dict[str, int] = {}
        self.class_order: list[str] | None = None  # for formats that declare none: these first, the rest sorted
        self.images: list[ImageEntry] = []
        self.objects = array("d")  # per object: image, class, place, crowd, area, x0, y0, x1, y1
        self.coordinates = array("d")
        self.polygons = array("q")  # per polygon: its object, its length
        self.rles: list[bytes] = []
        self.rle_places = array("q")  # per RLE: its object, height, width
        self.mask_faults: list[tuple[int, str]] = []
        self.object_count = 0
        self.in_fractions = False  # the boxes were shares of the image's size, in a format that may have pixels

    @property
    def has_errors(self) -> bool:
        return any(problem.severity == "error" for problem in self.problems)

    def report(self, kind: str, file: str, message: str, place: str = "") -> None:
        self.problems.append(Problem(kind, file, message, place))

    def report_error(self, error: LabelError, file: str, place: str = "") -> None:
        self.report(error.kind, file, str(error), error.place or place)

    @contextmanager
    def reading(self, file: str, place: str = "") -> Iterator[None]:
        """Record a LabelError from the block, and go on after it."""
        try:
            yield
        except LabelError as error:
            self.report_error(error, file, place)

    def report_unless_named(self, file: str, finding: str, format: str, outcome: str, place: str = "") -> None:
        """Refuse labels that can also be read as plain boxes or polygons, unless the user named the format."""
        if self.options.format != "auto":
            self.report("read-as-plain", file, f"{finding}.", place)
        else:
            advice = f"To {outcome}, set dataloader.dataset.format={format} (memdet check: --format {format})."
            self.report("unsupported-label", file, f"{finding}. {UNSUPPORTED_ADVICE} {advice}", place)

    def class_id(self, name: Any) -> int:
        text = class_name(name)
        if text not in self.classes and len(self.classes) >= MAX_CLASSES:
            raise LabelError(f"there are over {MAX_CLASSES:,} classes.")
        return self.classes.setdefault(text, len(self.classes))

    def numbered_class(self, number: int) -> int:
        """Name the classes up to `number` by their numbers, for labels that come without names."""
        while len(self.classes) <= number:
            self.class_id(len(self.classes))
        return number

    def add_image(
        self, path: str, splits: Sequence[str], label_file: str, size: tuple[Any, Any] | None, image_id: Any = None
    ) -> int:
        """Add an image and return its index. `size` is the stated width and height; None if the format has none."""
        width, height = (_side(size[0], "width"), _side(size[1], "height")) if size else (0, 0)
        if width * height > MAX_PIXELS:
            raise LabelError(f"the size {width}x{height} is over {MAX_PIXELS:,} pixels.", "over-limit")
        orientation = 0
        if not (width and height):
            try:
                stored, orientation = read_header(path)
                width, height = upright_size(stored, orientation)
            except ImageError:
                width = height = 0  # the checks name the image
            if size and width:
                self.report("size-from-image", label_file, f"{path} is {width}x{height}.")
        self.images.append(ImageEntry(path, splits, width, height, label_file, image_id, orientation=orientation))
        return len(self.images) - 1

    def add_object(
        self,
        image: int,
        class_id: int,
        place: int,
        box: Sequence[float],
        segmentation: Any = None,
        crowd: int = 0,
        area: float = 0.0,
    ) -> None:
        self.objects.fromlist([image, class_id, place, crowd, area, *box])
        self.add_masks([segmentation])

    def add_masks(self, segmentations: Iterable[Any]) -> None:
        """Complete the rows that were just added to `objects`, each with its segmentation or None."""
        for segmentation in segmentations:
            if segmentation:
                try:
                    self._add_mask(segmentation)
                except LabelError as error:
                    self.mask_faults.append((self.object_count, str(error)))
            self.object_count += 1

    def _add_mask(self, segmentation: Any) -> None:
        if isinstance(segmentation, dict):
            counts, height, width = _compressed(segmentation)
            self.rles.append(counts)
            self.rle_places.fromlist([self.object_count, height, width])
            return
        if not isinstance(segmentation, list | tuple):
            raise LabelError(f"the segmentation is {shown(segmentation)}, not polygons or RLE.")
        first = segmentation[0]
        if isinstance(first, int | float | str) or (_is_point(first) and _are_points(segmentation)):
            segmentation = [segmentation]  # one polygon, without the list around it
        for polygon in segmentation:
            before = len(self.coordinates)
            try:
                self.coordinates.fromlist(polygon)
            except (TypeError, OverflowError):
                self.coordinates.fromlist(_polygon_numbers(polygon))
            length = len(self.coordinates) - before
            if length >= 6 and length % 2 == 0:
                self.polygons.fromlist([self.object_count, length])
            else:
                del self.coordinates[before:]
                fault = f"a polygon has {length} usable numbers, but needs x and y for three points or more."
                self.mask_faults.append((self.object_count, fault))


def class_name(name: Any) -> str:
    """Return a name as text in one spelling, without what cannot be seen."""
    if isinstance(name, bool) or not isinstance(name, str | int | float) or not INVISIBLE.sub("", str(name)).strip():
        raise LabelError(f"the class name is {shown(name)}.")
    return plain_text(str(name)).encode("utf-8", "backslashreplace").decode()  # JSON can hold half of a surrogate pair


def plain_text(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(INVISIBLE.sub("", text).split()))


def bounds(polygon: Sequence[float]) -> list[float]:
    return [min(polygon[::2]), min(polygon[1::2]), max(polygon[::2]), max(polygon[1::2])]


def _side(value: Any, name: str) -> int:
    if type(value) is not int:
        value = 0 if value is None or value == "" else round(to_number(value, name))
    return min(max(value, 0), MAX_PIXELS + 1)


def _is_point(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _are_points(values: Sequence[Any]) -> bool:
    return all(map(_is_point, values))


def _polygon_numbers(polygon: Any) -> list[float]:
    """Read a polygon that is not a plain list of numbers: strings, pairs or an array. Anything else has no numbers."""
    polygon = polygon.tolist() if hasattr(polygon, "tolist") else polygon
    if not isinstance(polygon, list | tuple):
        return []
    try:
        values = [value for point in polygon for value in point] if _are_points(polygon) else polygon
        return [to_number(value, "a coordinate") for value in values]
    except LabelError:
        return []


def _compressed(segmentation: dict[str, Any]) -> tuple[bytes, int, int]:
    size, counts = segmentation.get("size"), segmentation.get("counts")
    if type(counts) is str and counts and type(size) is list and len(size) == 2:
        height, width = size
        if type(height) is int and type(width) is int and 0 < height <= MAX_PIXELS and 0 < width <= MAX_PIXELS:
            return counts.encode("utf-8", "replace"), height, width  # as COCO writes it, with nothing to convert
    if not _is_point(size) or not isinstance(counts, str | bytes | list) or not counts:
        raise LabelError("the RLE needs `size` as [height, width], and `counts`.")
    height, width = (_side(side, "the RLE's size") for side in segmentation["size"])
    if isinstance(counts, list):
        runs = [run if type(run) is int else to_integer(run, "a run") for run in counts]
        if min(runs) < 0 or not sum(runs) == height * width <= MAX_PIXELS:
            raise LabelError(f"the RLE's runs do not add up to its size, {width}x{height}.")
        counts = rle.compress(runs, height, width)
    return counts.encode("utf-8", "replace") if isinstance(counts, str) else counts, height, width
