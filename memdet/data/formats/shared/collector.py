"""The `Collector`, to which every reader hands the images, objects and problems that it finds.

A reader only translates its format. Clipping boxes, checking masks and forming splits is the same for all formats, and
is done afterwards by `memdet.data.repairs`.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations import rle
from memdet.data.annotations.records import SourceIds
from memdet.data.formats.shared.shapes import Shape, is_pair
from memdet.data.formats.shared.values import class_name, shown, to_integer, to_number
from memdet.data.images.reading import ImageError, read_header, upright_size
from memdet.data.limits import MAX_CLASSES, MAX_PIXELS
from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.data.problems import LabelError, Problem

# The values of an object's `crowd`. An IGNORED region is left alone even where crowds are read as objects.
ORDINARY = 0
CROWD = 1
IGNORED = 2

UNSUPPORTED_ADVICE = "memdet trains on boxes, oriented boxes and masks."

# The rows of the collector's flat arrays.
OBJECT_ROW = np.dtype(
    [("image", "f8"), ("class_id", "f8"), ("place", "f8"), ("crowd", "f8"), ("area", "f8"), ("box", "f8", 4)]
)
CORNERS_ROW = np.dtype([("object", "f8"), ("corners", "f8", (4, 2))])
POLYGON_ROW = np.dtype([("object", "i8"), ("length", "i8")])  # the length counts x and y apart
RLE_ROW = np.dtype([("object", "i8"), ("size", "i8", 2)])  # height and width


@dataclass(slots=True)
class ImageEntry:
    path: str
    splits: Sequence[str]  # empty if the dataset does not say
    width: int  # 0 if it is unknown
    height: int
    label_file: str
    image_id: Any = None
    source_ids: SourceIds | None = None
    orientation: int = 0  # the EXIF tag, if the size was read from the image; 0 if the labels stated the size


class Collector:
    """The images, objects and problems of one dataset, as they were read.

    Objects go straight into flat arrays, since there can be millions. The `*_rows` methods give NumPy views of these
    arrays. Python cannot add to an array while a view of it exists, so a reader must not keep one.
    """

    def __init__(self, place_format: str = "line {}", options: DatasetOptions = DEFAULTS) -> None:
        self.place_format = place_format  # turns an object's `place` into words for a message
        self.options = options
        self.problems: list[Problem] = []
        self.classes: dict[str, int] = {}
        # For formats in which each label names its class: these classes come first, and the rest are sorted.
        self.class_order: list[str] | None = None
        self.in_fractions = False  # whether the labels were shares of the image's size, and not pixels
        self.images: list[ImageEntry] = []
        self.object_count = 0
        self.coordinates = array("d")  # of all polygons
        self.rles: list[bytes] = []
        self.mask_faults: list[tuple[int, str]] = []  # an object, and what is wrong with its mask
        self._objects = array("d")
        self._corners = array("d")
        self._polygons = array("q")
        self._rle_rows = array("q")

    @property
    def has_errors(self) -> bool:
        return any(problem.severity == "error" for problem in self.problems)

    def report(self, kind: str, file: str, message: str, place: str = "") -> None:
        self.problems.append(Problem(kind, file, message, place))

    def report_error(self, error: LabelError, file: str, place: str = "") -> None:
        self.report(error.kind, file, str(error), error.place or place)

    @contextmanager
    def reading(self, file: str, place: str = "") -> Iterator[None]:
        """Report a LabelError that the block raises, and go on after the block."""
        try:
            yield
        except LabelError as error:
            self.report_error(error, file, place)

    def report_unless_named(self, file: str, finding: str, format: str, outcome: str, place: str = "") -> None:
        """Refuse labels that can be read only in part. If the user named the format, only warn about them."""
        if self.options.format != "auto":
            self.report("read-as-plain", file, f"{finding}.", place)
        else:
            advice = f"To {outcome}, set dataloader.dataset.format={format} (memdet check: --format {format})."
            self.report("unsupported-label", file, f"{finding}. {UNSUPPORTED_ADVICE} {advice}", place)

    def class_id(self, name: Any) -> int:
        """Return the number of the class of this name, and add the class if it is new."""
        text = class_name(name)
        if text not in self.classes and len(self.classes) >= MAX_CLASSES:
            raise LabelError(f"there are over {MAX_CLASSES:,} classes.")
        return self.classes.setdefault(text, len(self.classes))

    def numbered_class(self, number: int) -> int:
        """For labels that come without names: name each class up to `number` by its number."""
        while len(self.classes) <= number:
            self.class_id(len(self.classes))
        return number

    def add_image(
        self, path: str, splits: Sequence[str], label_file: str, size: tuple[Any, Any] | None, image_id: Any = None
    ) -> int:
        """Add an image and return its index.

        `size` is the width and height that the labels state, or None if the format states none.
        """
        image = ImageEntry(path, splits, 0, 0, label_file, image_id)
        if size:
            image.width = _side(size[0], "width")
            image.height = _side(size[1], "height")
        if image.width * image.height > MAX_PIXELS:
            raise LabelError(f"the size {image.width}x{image.height} is over {MAX_PIXELS:,} pixels.", "over-limit")
        if not image.width or not image.height:
            _read_size(image)
            if size and image.width:
                self.report("size-from-image", label_file, f"{path} is {image.width}x{image.height}.")
        self.images.append(image)
        return len(self.images) - 1

    def add_object(
        self, image: int, class_id: int, place: int, shape: Shape, crowd: int = ORDINARY, area: float = 0.0
    ) -> None:
        """Add an object. `place` is its line or position in the label file, and `area` is 0 unless it is stated."""
        self._objects.fromlist([image, class_id, place, crowd, area, *shape.box])
        if shape.corners is not None and self.options.corners != "never":
            self._corners.fromlist([self.object_count, *shape.corners])
        self._add_masks([shape.segmentation])

    def add_object_rows(self, rows: NDArray[Any], segmentations: Iterable[Any]) -> None:
        """Add many objects at once, from an array of OBJECT_ROW and the segmentation, or None, of each."""
        self._objects.frombytes(rows.tobytes())
        self._add_masks(segmentations)

    def take_polygons_as_corners(self) -> None:
        """Make an oriented box of every polygon. Each must have four points, and be its object's only polygon."""
        rows = np.empty(len(self.polygon_rows()), CORNERS_ROW)
        rows["object"] = self.polygon_rows()["object"]
        rows["corners"] = np.reshape(self.coordinates, (-1, 4, 2))
        self._corners.frombytes(rows.tobytes())
        self.coordinates = array("d")
        self._polygons = array("q")

    def object_rows(self) -> NDArray[Any]:
        return np.frombuffer(self._objects, OBJECT_ROW)

    def corner_rows(self) -> NDArray[Any]:
        return np.frombuffer(self._corners, CORNERS_ROW)

    def polygon_rows(self) -> NDArray[Any]:
        return np.frombuffer(self._polygons, POLYGON_ROW)

    def rle_rows(self) -> NDArray[Any]:
        return np.frombuffer(self._rle_rows, RLE_ROW)

    def _add_masks(self, segmentations: Iterable[Any]) -> None:
        """Complete the objects whose rows were just added."""
        for segmentation in segmentations:
            if segmentation:
                try:
                    self._add_mask(segmentation)
                except LabelError as error:
                    self.mask_faults.append((self.object_count, str(error)))
            self.object_count += 1

    def _add_mask(self, segmentation: Any) -> None:
        if isinstance(segmentation, dict):
            counts, height, width = _compressed_rle(segmentation)
            self.rles.append(counts)
            self._rle_rows.fromlist([self.object_count, height, width])
        elif not isinstance(segmentation, list | tuple):
            raise LabelError(f"the segmentation is {shown(segmentation)}, not polygons or RLE.")
        elif _is_one_polygon(segmentation):
            self._add_polygon(segmentation)
        else:
            for polygon in segmentation:
                self._add_polygon(polygon)

    def _add_polygon(self, polygon: Any) -> None:
        start = len(self.coordinates)
        try:
            self.coordinates.fromlist(polygon)  # the fast way, for a plain list of numbers
        except (TypeError, OverflowError):
            self.coordinates.fromlist(_polygon_numbers(polygon))
        length = len(self.coordinates) - start
        if length >= 6 and length % 2 == 0:
            self._polygons.fromlist([self.object_count, length])
        else:
            del self.coordinates[start:]
            fault = f"a polygon has {length} usable numbers, but needs x and y for three points or more."
            self.mask_faults.append((self.object_count, fault))


def crowd_value(is_ignored: bool, is_crowd: bool) -> int:
    """Return an object's `crowd`, from its marks `ignore` and `iscrowd`."""
    if is_ignored:
        return IGNORED
    if is_crowd:
        return CROWD
    return ORDINARY


def _read_size(image: ImageEntry) -> None:
    try:
        stored_size, image.orientation = read_header(image.path)
        image.width, image.height = upright_size(stored_size, image.orientation)
    except ImageError:
        image.width = image.height = 0  # the checks report the image


def _side(value: Any, name: str) -> int:
    """Read a stated width or height. One that is missing is 0."""
    if value is None or value == "":
        return 0
    if type(value) is not int:
        value = round(to_number(value, name))
    return min(max(value, 0), MAX_PIXELS + 1)


def _is_one_polygon(segmentation: Sequence[Any]) -> bool:
    """Whether a tool has written a polygon without the list around it."""
    return isinstance(segmentation[0], int | float | str) or all(map(is_pair, segmentation))


def _polygon_numbers(polygon: Any) -> list[float]:
    """Read a polygon that is given as strings, as pairs or as an array. Anything else has no numbers."""
    if hasattr(polygon, "tolist"):
        polygon = polygon.tolist()
    if not isinstance(polygon, list | tuple):
        return []
    if all(map(is_pair, polygon)):
        polygon = [value for point in polygon for value in point]
    try:
        return [to_number(value, "a coordinate") for value in polygon]
    except LabelError:
        return []


def _compressed_rle(segmentation: dict[str, Any]) -> tuple[bytes, int, int]:
    """Return an RLE's compressed runs, its height and its width."""
    size: Any = segmentation.get("size")
    counts = segmentation.get("counts")
    if not is_pair(size) or not isinstance(counts, str | bytes | list) or not counts:
        raise LabelError("the RLE needs `size` as [height, width], and `counts`.")
    height = _side(size[0], "the RLE's size")
    width = _side(size[1], "the RLE's size")
    if isinstance(counts, list):
        runs = [run if type(run) is int else to_integer(run, "a run") for run in counts]
        if min(runs) < 0 or sum(runs) != height * width or height * width > MAX_PIXELS:
            raise LabelError(f"the RLE's runs do not add up to its size, {width}x{height}.")
        counts = rle.compress(runs, height, width)
    if isinstance(counts, str):
        counts = counts.encode("utf-8", "replace")
    return counts, height, width
