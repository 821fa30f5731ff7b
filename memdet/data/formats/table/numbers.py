"""The numbers in a table of boxes: their decimal marks, and their units."""

import re
from collections.abc import Callable, Iterable, Sequence
from unicodedata import normalize

from memdet.data.formats.shared.text import unreadable
from memdet.data.formats.shared.values import to_number
from memdet.data.formats.table.columns import BLANKS, Layout, Row
from memdet.data.problems import LabelError

GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1.250: a thousand and more, or one and a quarter
PERCENT = re.compile(r"[%％]|(?<![a-z])(pct|perc|percent|percentage)(?![a-z])", re.IGNORECASE)
LENGTH_UNIT = re.compile(r"[(\[]\s*(mm|cm|m|[uµμ]m|nm|in|inch|inches|pt|deg)\s*[)\]]", re.IGNORECASE)
UNIT_IN_CELL = re.compile(r"\s*([%％]|px|pixels?)$", re.IGNORECASE)


def is_in_percent(rows: Sequence[Row], layout: Layout) -> bool:
    """Whether the titles, a row of units or the cells say so. They must say it of all four numbers of a box."""
    titles = [f"{layout.titles[at]} {layout.unit(at)}".strip() for at in layout.box]
    header = layout.first_line - 1
    if other := next(filter(LENGTH_UNIT.search, titles), None):
        raise unreadable(f"'{other}' is not in pixels, percent or fractions of the image. Convert it.", header)
    in_title = [bool(PERCENT.search(title)) for title in titles]
    marked: dict[bool, int] = {}  # the first line, by whether it is in percent
    for row in rows:
        for cell, title_says in zip(row.box, in_title, strict=True):
            if cell.lower() not in BLANKS:
                marked.setdefault(title_says or cell.endswith(("%", "％")), row.line)
    if len(marked) > 1:
        line = header if any(in_title) else max(marked.values())
        raise unreadable("only some of the boxes' numbers are marked as percent. Mark all of them, or none.", line)
    return True in marked


def number_reader(cells: Iterable[str], delimiter: str) -> Callable[[str, str], float]:
    """The table's other numbers say whether the mark in 1.250 or 1,250 is the decimal one."""
    distinct = {UNIT_IN_CELL.sub("", cell) for cell in set(cells)}
    marks = {
        max(".,", key=cell.rfind) for cell in distinct if re.search(r"[.,]\d", cell) and not GROUPED.fullmatch(cell)
    }
    # Semicolons come with decimal commas, so a dot among whole numbers may group thousands.
    dot_is_doubtful = not marks and delimiter == ";" and any(cell.isdecimal() for cell in distinct)
    grouping = {".": ",", ",": "."}[min(marks)] if len(marks) == 1 else ""

    def number(cell: str, name: str) -> float:
        if cell.isdecimal():
            return to_number(cell, name)
        cell = UNIT_IN_CELL.sub("", cell)
        if dot_is_doubtful and GROUPED.fullmatch(cell):
            raise LabelError(f"{name} is {cell}, which can be read in two ways. Save it with no mark for thousands.")
        plain = re.sub(rf"(?<=\d)[\s'’{grouping}](?=\d{{3}}\b)", "", normalize("NFKC", cell)).replace("−", "-")
        return to_number(plain.replace(",", ".") if grouping == "." else plain, name)

    return number
