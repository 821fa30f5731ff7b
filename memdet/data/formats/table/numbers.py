"""The numbers in a table of boxes: their decimal marks, and their units."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize

from memdet.data.formats.shared.text import unreadable
from memdet.data.formats.shared.values import to_number
from memdet.data.formats.table.layout import BLANKS, Layout, Row
from memdet.data.problems import LabelError

TWO_WAYS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.250 is a thousand and more, or one and a quarter
PERCENT = re.compile(r"[%％]|(?<![a-z])(pct|perc|percent|percentage)(?![a-z])", re.IGNORECASE)
LENGTH_UNIT = re.compile(r"[(\[]\s*(mm|cm|m|[uµμ]m|nm|in|inch|inches|pt|deg)\s*[)\]]", re.IGNORECASE)
UNIT_IN_CELL = re.compile(r"\s*([%％]|px|pixels?)$", re.IGNORECASE)


def is_in_percent(rows: Sequence[Row], layout: Layout) -> bool:
    """Whether the titles, a row of units or the cells say so. They must say it of all four numbers of a box."""
    header_line = layout.first_line - 1
    titles = [layout.title_with_unit(column) for column in layout.box_columns]
    for title in titles:
        if LENGTH_UNIT.search(title):
            raise unreadable(f"'{title}' is not in pixels, percent or fractions of the image. Convert it.", header_line)

    titles_say_percent = [PERCENT.search(title) is not None for title in titles]
    first_lines: dict[bool, int] = {}  # of a number that is in percent, and of one that is not
    for row in rows:
        for cell, title_says_percent in zip(row.box, titles_say_percent, strict=True):
            if cell.lower() not in BLANKS:
                first_lines.setdefault(title_says_percent or cell.endswith(("%", "％")), row.line)
    if len(first_lines) > 1:
        line = header_line if any(titles_say_percent) else max(first_lines.values())
        raise unreadable("only some of the boxes' numbers are marked as percent. Mark all of them, or none.", line)
    return True in first_lines


class NumberReader:
    """Reads the numbers of one table. Its other numbers say whether the mark in 1.250 or 1,250 is the decimal one."""

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        numbers = {UNIT_IN_CELL.sub("", cell) for cell in set(cells)}
        decimal_marks = set()
        for number in numbers:
            if re.search(r"[.,]\d", number) and not TWO_WAYS.fullmatch(number):
                decimal_marks.add(max(".,", key=number.rfind))  # the last mark

        self._thousands_mark = ""
        if decimal_marks == {"."}:
            self._thousands_mark = ","
        elif decimal_marks == {","}:
            self._thousands_mark = "."
        # Semicolons come with decimal commas, so among whole numbers a dot may mark thousands.
        has_whole_numbers = any(number.isdecimal() for number in numbers)
        self._marks_are_unclear = not decimal_marks and delimiter == ";" and has_whole_numbers

    def read(self, cell: str, name: str) -> float:
        if cell.isdecimal():
            return to_number(cell, name)
        cell = UNIT_IN_CELL.sub("", cell)
        if self._marks_are_unclear and TWO_WAYS.fullmatch(cell):
            raise LabelError(f"{name} is {cell}, which can be read in two ways. Save it with no mark for thousands.")
        plain = normalize("NFKC", cell).replace("−", "-")
        plain = re.sub(rf"(?<=\d)[\s'’{self._thousands_mark}](?=\d{{3}}\b)", "", plain)
        if self._thousands_mark == ".":
            plain = plain.replace(",", ".")
        return to_number(plain, name)
