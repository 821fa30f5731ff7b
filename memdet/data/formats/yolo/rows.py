"""The rows of a YOLO label file: a class number, and then coordinates as fractions of the image's size.

Four coordinates are a box's centre and size. More are the points of a polygon, or the corners of an oriented box.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from memdet.data.formats.dota import rows as dota_rows
from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE
from memdet.data.formats.shared.text import peek
from memdet.data.formats.shared.values import NUMBER_PATTERN, to_integer, to_number
from memdet.data.problems import LabelError

OVERSHOOT = 0.25  # how far outside 0 to 1 a value may lie and still be a fraction, which is then clipped
ROUNDING = 2e-3
ROW_START = re.compile(rf"\s*[-+\d.,e]+(?:[ \t;]+{NUMBER_PATTERN},?){{4}}|\s*\d+(?:,[\d.]+){{4}}", re.IGNORECASE)
BOX_NAMES = ("x", "y", "width", "height")
# Corners that people clicked one by one, as DOTA's were, miss a true rectangle by up to about this many pixels plus
# this share of its diagonal.
CLICK_SLACK_PIXELS = 2
CLICK_SLACK_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class Row:
    class_number: int
    values: list[float]


def starts_with_row(path: str) -> bool:
    return ROW_START.match(peek(path)) is not None


def parse_line(line: str) -> list[Row]:
    """Return a line's row. A comment has none, and boxes that were written with no line break are several."""
    line = line.partition("#")[0].strip()
    if not line:
        return []
    row = _parse_row(line)
    if has_visibilities(row.values):
        return [row]
    boxes = _as_spaced_boxes([row.class_number, *row.values])
    cannot_be_polygon = len(row.values) % 2 == 1 or any(box.class_number > 1 for box in boxes[1:])
    if boxes and (cannot_be_polygon or all(_box_fits_image(box.values) for box in boxes)):
        return boxes
    return [row]


def check_row(values: Sequence[float]) -> None:
    """Raise a LabelError unless the values are a box or points."""
    if len(values) == 5:
        raise LabelError(
            "the row has one value more than a box. A confidence or track id must be removed. "
            "If it is an angle, write the oriented box as its four corners."
        )
    if has_visibilities(values):
        raise LabelError(f"this is a box with keypoints. {UNSUPPORTED_ADVICE}", "unsupported-label")
    if len(values) % 2:
        raise LabelError(f"the row has {len(values)} coordinates, but a polygon has an x and a y for each point.")
    for position, value in enumerate(values):
        if not -OVERSHOOT <= value <= 1 + OVERSHOOT:
            name = BOX_NAMES[position if len(values) == 4 else position % 2]
            hint = " Are these pixels?" if value > 1 else ""
            raise LabelError(f"{name} is {value:g}, but YOLO coordinates lie between 0 and 1.{hint}")


def has_visibilities(values: Sequence[float]) -> bool:
    """Whether a row is a box followed by x, y and a visibility of 0, 1 or 2 for each keypoint."""
    if len(values) < 7 or len(values) % 3 != 1:
        return False
    visibilities = values[6::3]
    if not all(visibility in (0, 1, 2) for visibility in visibilities):
        return False
    return len(values) % 2 == 1 or 2 in visibilities  # otherwise it may be a polygon along the image's edge


def could_be_keypoints(values: Sequence[float]) -> bool:
    """Whether a row reads as a box followed by points that lie in it. A point that is absent is written as 0, 0."""
    x, y, width, height = values[:4]
    if len(values) == 4 or not _is_inside_image(x, y, width, height):
        return False
    for point_x, point_y in zip(values[4::2], values[5::2], strict=True):
        is_absent = point_x == 0 and point_y == 0
        is_in_box = abs(point_x - x) <= width / 2 + ROUNDING and abs(point_y - y) <= height / 2 + ROUNDING
        if not is_absent and not is_in_box:
            return False
    return True


def could_be_spaced_boxes(values: list[float]) -> bool:
    return bool(_as_spaced_boxes([0, *values]))


def could_be_glued_boxes(values: Sequence[float]) -> bool:
    """Whether a row may be boxes with nothing between them, so that each class became the last digits of a height."""
    if len(values) % 4:
        return False
    return all(_box_fits_image(values[start : start + 4]) for start in range(0, len(values), 4))


def has_glued_digits(line: str) -> bool:
    """Whether every height but the last has more digits than the row's other values, which all have as many."""
    lengths = [len(word) for word in line.split()[1:]]
    height_lengths = lengths[3:-1:4]
    del lengths[3:-1:4]
    return len(set(lengths)) == 1 and min(height_lengths, default=0) > lengths[0]


def is_parallelogram(values: Sequence[float], width: int, height: int) -> bool:
    """Whether four points are a rectangle, or what one becomes when its image is stretched.

    In both, the diagonals halve each other.
    """
    xs = [value * width for value in values[::2]]
    ys = [value * height for value in values[1::2]]
    gap = math.hypot(xs[0] + xs[2] - xs[1] - xs[3], ys[0] + ys[2] - ys[1] - ys[3])
    diagonal = math.hypot(xs[2] - xs[0], ys[2] - ys[0])
    return gap <= CLICK_SLACK_PIXELS + CLICK_SLACK_SHARE * diagonal


def touches_edge(values: Sequence[float]) -> bool:
    """Whether a point lies on the image's edge, where a tool may have clipped it."""
    return 0 in values or 1 in values


def is_upright(values: Sequence[float]) -> bool:
    """Whether the edge between the first two points is level or plumb."""
    return min(abs(values[0] - values[2]), abs(values[1] - values[3])) < ROUNDING


def _parse_row(line: str) -> Row:
    words = [word.strip(',"') for word in re.split(r"[\s;]+", line)]
    if len(words) == 1:
        words = line.split(",")
    words = [word for word in words if word]
    if len(words) >= 9 and dota_rows.NAMED_ROW.match(line):
        raise LabelError(
            "this is an oriented box in DOTA's form, among YOLO's labels. To read DOTA's, set "
            "dataloader.dataset.format=dota (memdet check: --format dota).",
            "unsupported-label",
        )
    if len(words) < 5:
        raise LabelError(f"the row has {len(words)} values, but a box is class, x, y, width and height.")
    return Row(to_integer(words[0], "the class"), [to_number(word, "a coordinate") for word in words[1:]])


def _as_spaced_boxes(numbers: list[float]) -> list[Row]:
    """Read a line as several boxes of five numbers each. Return none if it cannot be that."""
    if len(numbers) == 5 or len(numbers) % 5:
        return []
    boxes = []
    for start in range(0, len(numbers), 5):
        class_number, *box = numbers[start : start + 5]
        is_class = class_number >= 0 and class_number % 1 == 0
        is_box = min(box[2:]) > 0 and max(box) <= 1 + OVERSHOOT
        if not is_class or not is_box:
            return []
        boxes.append(Row(int(class_number), box))
    return boxes


def _box_fits_image(box: Sequence[float]) -> bool:
    x, y, width, height = box
    return width > 0 and height > 0 and _is_inside_image(x, y, width, height)


def _is_inside_image(x: float, y: float, width: float, height: float) -> bool:
    return width / 2 <= min(x, 1 - x) + ROUNDING and height / 2 <= min(y, 1 - y) + ROUNDING
