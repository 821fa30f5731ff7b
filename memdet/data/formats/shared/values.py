"""Numbers, flags and class names, as tools and people write them."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Mapping
from typing import Any

from memdet.data.limits import MAX_CLASSES
from memdet.data.problems import LabelError

# "12,5" and "0,125" can only be decimals. "1,250" could also be a thousand and more, so it is refused.
DECIMAL_COMMA = re.compile(r"[-+]?(0?,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?")
NUMBER_PATTERN = r"[-+]?[\d.,]*\d\.?(?:e[-+]?\d+)?"  # with any marks for decimals and thousands
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ufeff]")  # colour codes and control characters
TRUE_WORDS = frozenset({"1", "1.0", "true", "yes"})
FALSE_WORDS = frozenset({"", "0", "0.0", "false", "no", "none"})

# Runs of unused class numbers. A subset of COCO may leave 80 numbers unused, and a subset of LVIS 1,200.
WIDE_GAP = 100
HUGE_GAP = 2_000


def shown(value: Any) -> str:
    """Quote a value for a message, and shorten it if it is long."""
    if value is None:
        return "missing"
    return reprlib.repr(value)


def to_number(value: Any, name: str) -> float:
    """Return a finite number, or raise a LabelError that calls the value `name`."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
        if isinstance(value, str) and DECIMAL_COMMA.fullmatch(value.strip()):
            number = float(value.replace(",", "."))
    if not math.isfinite(number):
        raise LabelError(f"{name} is {shown(value)}, but must be a number such as 1250 or 12.5.")
    return number


def to_integer(value: Any, name: str) -> int:
    number = to_number(value, name)
    if not number.is_integer():
        raise LabelError(f"{name} is {shown(value)}, but must be a whole number.")
    return int(number)


def to_flag(value: Any, name: str) -> bool:
    """Read a flag that the format defines. Anything but a word for yes or no is an error."""
    if not isinstance(value, list | dict):
        word = str(value).strip().lower()
        if word in TRUE_WORDS or word in FALSE_WORDS:
            return word in TRUE_WORDS
    raise LabelError(f"{name} is {shown(value)}, but must be 0 or 1.")


def is_set(value: Any) -> bool:
    """Read a flag that only some tools write. Others may use its name for anything, so no value is an error."""
    return isinstance(value, str | int | float) and str(value).strip().lower() in TRUE_WORDS


def class_name(name: Any) -> str:
    """Return a class's name as text in one spelling, or raise a LabelError if it has none."""
    is_text_or_number = isinstance(name, str | int | float) and not isinstance(name, bool)
    if not is_text_or_number or not plain_text(str(name)):
        raise LabelError(f"the class name is {shown(name)}.")
    # JSON can hold half of a surrogate pair, which could not be printed or saved.
    return plain_text(str(name)).encode("utf-8", "backslashreplace").decode()


def plain_text(text: str) -> str:
    """Remove the characters that cannot be seen, leave single spaces, and write each accent in one way."""
    words = INVISIBLE.sub("", text).split()
    return unicodedata.normalize("NFC", " ".join(words))


def without_pasted_characters(file_name: str) -> str:
    """Remove the no-break spaces and unseen characters that come with text that is pasted from a page or a terminal."""
    return INVISIBLE.sub("", file_name).replace("\xa0", " ")


def key_of(title: str) -> str:
    """Return a column's title or a name for comparison: in lower case, without punctuation or a part in brackets."""
    return re.sub(r"[(\[].*|[\W_]", "", title.lower())


def is_dont_care(name: str) -> bool:
    """Whether a label is `DontCare`, which KITTI and the datasets that follow it give to a region to ignore."""
    return key_of(name) == "dontcare"


def first_stray(counts: Mapping[int, int]) -> int:
    """Return the class number from which on numbers look mistyped, given how many objects each number has.

    This is for classes that have no names. A number looks mistyped if it lies far above the one before it.
    """
    numbers = sorted(number for number in counts if number >= 0)
    objects_left = sum(counts[number] for number in numbers)
    few_objects = max(objects_left / 100, 1)
    previous = 0
    for number in numbers:
        largest_gap = WIDE_GAP if objects_left <= few_objects else HUGE_GAP
        if number - previous > largest_gap:
            return min(number, MAX_CLASSES)
        previous = number
        objects_left -= counts[number]
    return MAX_CLASSES
