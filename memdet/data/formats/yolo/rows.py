"""The rows of a YOLO label file: a class, then a box or a polygon in fractions of the image."""

import re
from collections.abc import Sequence

from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE
from memdet.data.formats.shared.values import to_integer, to_number
from memdet.data.problems import LabelError

OVERSHOOT = 0.25  # how far outside 0 to 1 a value may lie and still be a fraction, to be clipped
ROUNDING = 2e-3
NUMBER = r"[-+]?[\d.,]*\d\.?(?:e[-+]?\d+)?"
ROW_START = re.compile(rf"\s*[-+\d.,e]+(?:[ \t;]+{NUMBER},?){{4}}|\s*\d+(?:,[\d.]+){{4}}", re.IGNORECASE)


Row = tuple[int, list[float]]  # the class and its coordinates


def parse_line(line: str) -> list[Row]:
    """Return a line's row: none for a comment, and several for boxes that were written with no line break."""
    if not (line := line.partition("#")[0].strip()):
        return []
    number, values = _parse_row(line)
    boxes = [] if has_visibilities(values) else _spaced_boxes([number, *values])
    cannot_be_polygon = len(values) % 2 or any(other > 1 for other, _ in boxes[1:])
    return boxes if boxes and (cannot_be_polygon or all(_fits(box) for _, box in boxes)) else [(number, values)]


def _spaced_boxes(numbers: list[float]) -> list[Row]:
    if len(numbers) % 5 or len(numbers) == 5 or not all(number >= 0 and number % 1 == 0 for number in numbers[::5]):
        return []
    boxes = [(int(numbers[at]), numbers[at + 1 : at + 5]) for at in range(0, len(numbers), 5)]
    return boxes if all(min(box[2:]) > 0 and max(box) <= 1 + OVERSHOOT for _, box in boxes) else []


def _fits(box: Sequence[float]) -> bool:
    x, y, width, height = box
    return 0 < width / 2 <= min(x, 1 - x) + ROUNDING and 0 < height / 2 <= min(y, 1 - y) + ROUNDING


def could_be_spaced_boxes(values: list[float]) -> bool:
    return bool(_spaced_boxes([0, *values]))


def could_be_glued_boxes(values: Sequence[float]) -> bool:
    """Whether a row may be boxes with nothing between them, so that each class became the last digits of a height."""
    return len(values) % 4 == 0 and all(_fits(values[at : at + 4]) for at in range(0, len(values), 4))


def has_glued_digits(line: str) -> bool:
    """Whether every height but the last has more digits than the row's other values, which all have the same."""
    lengths = [len(word) for word in line.split()[1:]]
    heights = lengths[3:-1:4]
    del lengths[3:-1:4]
    return len(set(lengths)) == 1 and min(heights, default=0) > lengths[0]


def _parse_row(line: str) -> Row:
    words = [word.strip(',"') for word in re.split(r"[\s;]+", line)]
    if len(words) == 1:
        words = line.split(",")
    words = [word for word in words if word]
    if len(words) == 10 and not re.fullmatch(NUMBER, words[8], re.IGNORECASE):
        raise LabelError(f"this is an oriented box in DOTA's form. {UNSUPPORTED_ADVICE}", "unsupported-label")
    if len(words) < 5:
        raise LabelError(f"the row has {len(words)} values, but a box is class, x, y, width and height.")
    return to_integer(words[0], "the class"), [to_number(word, "a coordinate") for word in words[1:]]


def check_row(values: Sequence[float]) -> None:
    if len(values) == 5:
        raise LabelError(
            "the row has one value more than a box. A confidence or track id must be removed; "
            f"an angle makes it an oriented box. {UNSUPPORTED_ADVICE}"
        )
    if has_visibilities(values):
        raise LabelError(f"this is a box with keypoints. {UNSUPPORTED_ADVICE}", "unsupported-label")
    if len(values) % 2:
        raise LabelError(f"the row has {len(values)} coordinates, but a polygon has an x and a y for each point.")
    for position, value in enumerate(values):
        if not -OVERSHOOT <= value <= 1 + OVERSHOOT:
            name = ("x", "y", "width", "height")[position if len(values) == 4 else position % 2]
            hint = " Are these pixels?" if value > 1 else ""
            raise LabelError(f"{name} is {value:g}, but YOLO coordinates lie between 0 and 1.{hint}")


def has_visibilities(values: Sequence[float]) -> bool:
    """Whether a row is a box followed by x, y and a visibility of 0, 1 or 2 for each keypoint."""
    flags = values[6::3]
    if len(values) < 7 or len(values) % 3 != 1 or not all(flag in (0, 1, 2) for flag in flags):
        return False
    return len(values) % 2 == 1 or 2 in flags  # otherwise it may be a polygon along the image's edge


def could_be_keypoints(values: Sequence[float]) -> bool:
    """Whether a row reads as a box followed by points that lie in it. Absent points are written as 0, 0."""
    x, y, width, height = values[:4]
    points = [point for point in zip(values[4::2], values[5::2], strict=True) if any(point)]
    in_image = width / 2 <= min(x, 1 - x) + ROUNDING and height / 2 <= min(y, 1 - y) + ROUNDING
    inside = all(abs(px - x) <= width / 2 + ROUNDING and abs(py - y) <= height / 2 + ROUNDING for px, py in points)
    return len(values) > 4 and in_image and inside


def is_parallelogram(values: Sequence[float]) -> bool:
    """Whether a row is what a rectangle becomes once its x and y are divided by different sides."""
    if len(values) != 8:
        return False
    return all(abs(values[axis] + values[4 + axis] - values[2 + axis] - values[6 + axis]) < ROUNDING for axis in (0, 1))


def is_upright(values: Sequence[float]) -> bool:
    return min(abs(values[0] - values[2]), abs(values[1] - values[3])) < ROUNDING
