"""The rows of a DOTA label file: `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`, of which the last may be left out."""

import re
from dataclasses import dataclass

from memdet.data.formats.shared.text import peek
from memdet.data.formats.shared.values import NUMBER_PATTERN, to_number
from memdet.data.problems import LabelError

HEADER = re.compile(r"\s*(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
CORNERS = rf"\s*(?:{NUMBER_PATTERN}[ \t;]+){{8}}"
NAMED_ROW = re.compile(rf"{CORNERS}(?!{NUMBER_PATTERN},?(\s|$)|#)\S", re.IGNORECASE)
NUMBERED_ROW = re.compile(rf"{CORNERS}{NUMBER_PATTERN}[ \t]+[012][ \t]*(\r|\n|$)", re.IGNORECASE)
PIXEL_VALUE = re.compile(r"[ \t;][1-9]\d")  # ten or more, and not at the start of a row, where YOLO has its class
DIFFICULTIES = ("0", "1", "2")  # DOTA's tiling script gives 2 to an object that the tile's edge cuts


@dataclass(frozen=True)
class Row:
    corners: list[float]
    name: str
    is_difficult: bool


def is_label_file(path: str) -> bool:
    """Whether a file starts as DOTA's do."""
    text = peek(path, unknown="?")  # so that a class's name in any script is seen
    text = text.lstrip("?")  # a byte order mark
    if HEADER.match(text) or NAMED_ROW.match(text):
        return True
    # With a number as its class, a row could also be two of YOLO's, but those would hold fractions.
    return NUMBERED_ROW.match(text) is not None and PIXEL_VALUE.search(text) is not None


def parse_row(line: str) -> Row:
    words = [word.strip(',"') for word in re.split(r"[\s;]+", line)]
    if len(words) < 9:
        raise LabelError(f"the row has {len(words)} values, but DOTA's have x and y of four corners, and a class.")
    corners = [to_number(word, "a coordinate") for word in words[:8]]
    name_words = words[8:]
    is_difficult = False
    if len(name_words) > 1 and name_words[-1] in DIFFICULTIES:
        is_difficult = name_words.pop() != "0"
    elif len(name_words) > 1 and re.fullmatch(r"[-+]?[\d.,]+", name_words[-1]):
        raise LabelError(
            f"the row ends in {name_words[-1]}, where DOTA has 0 for an ordinary object or 1 for a difficult one. "
            "A confidence must be removed."
        )
    return Row(corners, " ".join(name_words), is_difficult)
