"""Numbers and flags as tools and people write them."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from memdet.data.limits import MAX_CLASSES
from memdet.data.problems import LabelError

# "12,5" and "0,125" can only be decimals. "1,250" could be either, and is refused.
DECIMAL_COMMA = re.compile(r"[-+]?(0?,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?")
FLAGS = {"": False, "0": False, "0.0": False, "false": False, "no": False, "none": False}
FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}
WIDE_GAP, HUGE_GAP = 100, 2_000  # unused class numbers in a row; a subset of COCO leaves 80, and one of LVIS 1,200


def shown(value: Any) -> str:
    """Quote a value for a message, briefly."""
    return "missing" if value is None else reprlib.repr(value)


def to_number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        is_decimal = isinstance(value, str) and DECIMAL_COMMA.fullmatch(value.strip())
        number = float(value.replace(",", ".")) if is_decimal else math.nan
    if not math.isfinite(number):
        raise LabelError(f"{name} is {shown(value)}, but must be a number such as 1250 or 12.5.")
    return number


def to_integer(value: Any, name: str) -> int:
    number = to_number(value, name)
    if not number.is_integer():
        raise LabelError(f"{name} is {shown(value)}, but must be a whole number.")
    return int(number)


def first_stray(counts: Mapping[int, int]) -> int:
    """Return from where class numbers without names look mistyped, given how many objects each has."""
    previous, rest = 0, sum(count for number, count in counts.items() if number >= 0)
    few = max(rest / 100, 1)
    for number in sorted(number for number in counts if number >= 0):
        if number - previous > (WIDE_GAP if rest <= few else HUGE_GAP):
            return min(number, MAX_CLASSES)
        previous, rest = number, rest - counts[number]
    return MAX_CLASSES


def is_set(value: Any) -> bool:
    """Whether a mark that few tools write says yes. Another tool may use its name for anything."""
    return bool(value) and isinstance(value, str | int | float) and FLAGS.get(str(value).strip().lower(), False)


def to_flag(value: Any, name: str) -> bool:
    flag = FLAGS.get(shown(value) if isinstance(value, list | dict) else str(value).strip().lower())
    if flag is None:
        raise LabelError(f"{name} is {shown(value)}, but must be 0 or 1.")
    return flag
