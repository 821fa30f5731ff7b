"""The layout of a table of boxes, and its rows. `header.py` works out the layout."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from memdet.data.formats.shared.csv_text import CsvRow, csv_rows
from memdet.data.formats.shared.text import unreadable
from memdet.data.formats.shared.values import NUMBER_PATTERN, is_set, shown
from memdet.data.images.decoding import IMAGE_SUFFIXES
from memdet.data.problems import LabelError

NUMBER = re.compile(NUMBER_PATTERN, re.IGNORECASE)
TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
UNIT = re.compile(r"[(\[]?(px|pixels?|%|percent|mm|cm|text|-+)[)\]]?", re.IGNORECASE)
BLANKS = frozenset({"", "nan", "na", "n/a", "null", "none", "-"})
ORIENTED_ADVICE = "memdet reads only upright boxes from a table. Write these as DOTA's or YOLO's rows."


@dataclass(frozen=True, slots=True)
class Row:
    """One row, with its cells still as text."""

    line: int
    cells: list[str]
    file: str
    class_name: str
    box: list[str]
    image_size: list[str]
    marks: frozenset[str]  # those of `iscrowd`, `ignore` and `deleted` that are set


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Which column says what. Columns are given by their position."""

    delimiter: str
    first_line: int  # below the header
    titles: list[str]
    file_column: int
    class_column: int | None
    box_columns: Sequence[int]
    # For a box that is a point and a size: where the point lies, as a share of the size. None for two corners.
    anchor: float | None = None
    size_columns: Sequence[int] = ()  # the image's width and height
    split_column: int | None = None
    angle_column: int | None = None
    mark_columns: Sequence[tuple[str, int]] = ()
    has_scores: bool = False
    units: list[str] = field(default_factory=list)  # the row below the header, if it holds units

    @property
    def box_titles(self) -> list[str]:
        return [self.titles[column] for column in self.box_columns]

    def title_with_unit(self, column: int) -> str:
        unit = "".join(self.units[column : column + 1]).strip("()[]")
        if unit:
            return f"{self.titles[column]} ({unit})"
        return self.titles[column]

    def row(self, line: int, cells: list[str]) -> Row:
        width = len(self.titles)
        if any(cells[width:]):
            raise LabelError(f"the row has more than {width} cells. Is a '{self.delimiter}' not in quotes?")
        cells = cells + [""] * (width - len(cells))
        if not cells[self.file_column]:
            raise LabelError(f"the row names no image under '{self.titles[self.file_column]}'.")
        if self.angle_column is not None and cells[self.angle_column].strip("-0.,"):
            raise LabelError(f"this is an oriented box. {ORIENTED_ADVICE}", "unsupported-label")
        return Row(
            line=line,
            cells=cells,
            file=cells[self.file_column],
            class_name="" if self.class_column is None else cells[self.class_column],
            box=[cells[column] for column in self.box_columns],
            image_size=[cells[column] for column in self.size_columns],
            marks=frozenset(mark for mark, column in self.mark_columns if is_set(cells[column])),
        )

    def as_two_corners(self, values: list[float]) -> list[float]:
        if self.anchor is None:
            return values
        x, y, width, height = values
        left = x - self.anchor * width
        top = y - self.anchor * height
        return [left, top, left + width, top + height]


def body_rows(text: str, layout: Layout, checks_quotes: bool) -> Iterator[CsvRow]:
    """Yield the rows below the header, without notes, units, totals, and the header's repeats in joined files."""
    for row in csv_rows(text, layout.delimiter):
        if row.line < layout.first_line:
            continue
        if checks_quotes:
            _refuse_open_quote(row, layout)
        if row.cells != layout.titles and not _is_note_or_total(row.cells, layout) and not are_units(row.cells):
            yield row


def are_units(cells: list[str]) -> bool:
    return all(UNIT.fullmatch(cell) for cell in cells if cell)


def is_image_name(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES


def _is_note_or_total(cells: list[str], layout: Layout) -> bool:
    filled = [cell for cell in cells if cell]
    file = ""
    if layout.file_column < len(cells):
        file = cells[layout.file_column]
    if TOTAL.fullmatch(file or filled[0]):
        return True
    is_comment = filled[0].startswith("#") and len(filled) < 5
    return (len(filled) == 1 or is_comment) and not is_image_name(file)


def _refuse_open_quote(row: CsvRow, layout: Layout) -> None:
    """An open quote makes one cell of all that follows it. Only a note may rightly span several lines."""
    for column, cell in enumerate(row.cells):
        if layout.delimiter not in cell:
            continue
        lines = cell.splitlines()
        is_whole_row = not any(row.cells[:column] + row.cells[column + 1 :])
        if not is_whole_row:
            del lines[0]  # the rest of the row on which the quote opens
        if any(_looks_like_a_row(line, layout) for line in lines):
            raise unreadable(f"a quote is left open or out of place, so {shown(cell)} is one cell.", row.line)


def _looks_like_a_row(text: str, layout: Layout) -> bool:
    cells = [cell.strip(' "') for cell in text.split(layout.delimiter)]
    if len(cells) <= 4:
        return False
    has_box = sum(NUMBER.fullmatch(cell) is not None for cell in cells) >= 4
    return any(map(is_image_name, cells)) or (has_box and len(cells) >= len(layout.titles))
