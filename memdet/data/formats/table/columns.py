"""Finding a table's separator and header, and which of its columns say what."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE
from memdet.data.formats.shared.text import unreadable
from memdet.data.formats.shared.tree import stem_of
from memdet.data.formats.shared.values import is_set, shown
from memdet.data.images.decoding import IMAGE_SUFFIXES
from memdet.data.problems import LabelError

DELIMITERS = ",;\t|"
ROWS_SEARCHED = 50  # for the header, below a title and notes
HEAD_CHARACTERS = 1 << 16
NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?(e[-+]?\d+)?", re.IGNORECASE)
TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
UNIT = re.compile(r"[(\[]?(px|pixels?|%|percent|mm|cm|text|-+)[)\]]?", re.IGNORECASE)
BLANKS = frozenset({"", "nan", "na", "n/a", "null", "none", "-"})
EXAMPLE = "filename, class, xmin, ymin, xmax, ymax"

# Titles are compared in lower case, without punctuation, units or a leading "bbox".
FILES = re.compile(r"(image|img|photo|picture|frame)?(file)?(name|path)?|(image|img|file)id|fname")
CLASSES = re.compile(r"(object)?(class|label|category|tag|species|type)(e?s|name|id)?|object(name)?|cls")
PLAIN_SPLITS = ("split", "set", "subset")
SPLITS = (*PLAIN_SPLITS, "partition", "datasplit", "datasetsplit", "splitname", "splits", "imageset", "usage", "fold")
SCORES = re.compile(r"(pred(icted|iction)?|det(ection)?|class|label)?(scores?|conf(idence)?(score)?|prob(ability)?)")
MARKS = ("iscrowd", "ignore", "deleted")
BOX_WORD = r"^(?:bbox|box|bndbox|boundingbox|bb|b|obj|object|rect|region|roi)"
UNIT_ENDING = r"(?<=.)(px|pixels?|pct|perc|percent(age)?|norm(ali[sz]ed)?|rel(ative)?)$"
CORNERS = (
    *("xmin ymin xmax ymax", "minx miny maxx maxy", "x1 y1 x2 y2", "x0 y0 x1 y1"),
    *("left top right bottom", "xtl ytl xbr ybr", "xstart ystart xend yend", "x y x2 y2"),
)
ORIGINS = ("xmin ymin", "minx miny", "x1 y1", "x0 y0", "left top", "bboxx bboxy")
CENTRES = ("xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey", "cx cy", "xc yc")
EXTENTS = ("bboxwidth bboxheight", "bboxw bboxh", "w h", "width height")
IMAGE_SIZES = ("imagewidth imageheight", "imgwidth imgheight", "imgw imgh", "width height")
# The tables that come with no header: RetinaNet's in two orders, TensorFlow's, and makesense.ai's.
BARE_TABLES = (
    "filename xmin ymin xmax ymax class",
    "filename class xmin ymin xmax ymax",
    "filename width height class xmin ymin xmax ymax",
    "class left top w h filename width height",
)


class Row(NamedTuple):
    line: int
    cells: list[str]
    file: str
    name: str
    box: list[str]
    size: list[str]
    marks: frozenset[str]


@dataclass(frozen=True)
class Layout:
    """Columns are given by their position."""

    delimiter: str
    first_line: int
    titles: list[str]
    file: int
    name: int | None
    box: Sequence[int]
    anchor: float | None = None  # where x and y lie, as a share of the box's size; None if the box is two corners
    size: Sequence[int] = ()
    split: int | None = None
    angle: int | None = None
    has_scores: bool = False
    marks: Sequence[tuple[str, int]] = ()
    units: Sequence[str] = ()  # the row below the header, if it holds units

    @property
    def box_titles(self) -> list[str]:
        return [self.titles[at] for at in self.box]

    def unit(self, column: int) -> str:
        unit = self.units[column].strip("()[]") if column < len(self.units) else ""
        return f"({unit})" if unit else ""

    def row(self, line: int, cells: list[str]) -> Row:
        if any(cells[len(self.titles) :]):
            raise LabelError(f"the row has more than {len(self.titles)} cells. Is a '{self.delimiter}' not in quotes?")
        cells += [""] * (len(self.titles) - len(cells))
        if not cells[self.file]:
            raise LabelError(f"the row names no image under '{self.titles[self.file]}'.")
        name, angle = ("" if at is None else cells[at] for at in (self.name, self.angle))
        if angle.strip("-0.,"):
            raise LabelError(f"this is an oriented box. {UNSUPPORTED_ADVICE}", "unsupported-label")
        box, size = [cells[at] for at in self.box], [cells[at] for at in self.size]
        marks = frozenset(mark for mark, at in self.marks if is_set(cells[at]))
        return Row(line, cells, cells[self.file], name, box, size, marks)

    def corners(self, values: list[float]) -> list[float]:
        if self.anchor is None:
            return values
        x, y, width, height = values
        left, top = x - self.anchor * width, y - self.anchor * height
        return [left, top, left + width, top + height]


def layout_of(text: str) -> Layout:
    head = text[:HEAD_CHARACTERS]
    stated = re.match(r'\s*"?sep=(.)', head, re.IGNORECASE)
    tables = {each: list(islice(csv_rows(head, each), ROWS_SEARCHED)) for each in (stated[1] if stated else DELIMITERS)}
    for delimiter, rows in tables.items():
        for at, (line, titles) in enumerate(rows):
            if layout := _from_header(delimiter, line, titles, [cells for _, cells in rows[at + 1 :]]):
                return layout
    for delimiter, rows in tables.items():
        if layout := _without_header(delimiter, rows):
            return layout
    widest = max((row for rows in tables.values() for row in rows), key=lambda row: len(row[1]), default=None)
    if widest is None:
        raise unreadable("the file is empty.")
    raise unreadable(f"the table needs a header such as {EXAMPLE}. It has {shown(widest[1])}.", widest[0])


def rows_of(text: str, layout: Layout, checks_quotes: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below the header, less notes, units, totals and the header's repeats in files that were joined."""
    for line, cells in csv_rows(text, layout.delimiter):
        if checks_quotes and line >= layout.first_line:
            _refuse_open_quote(line, cells, layout)
        filled, file = [cell for cell in cells if cell], "".join(cells[layout.file : layout.file + 1])
        is_total = TOTAL.fullmatch(file or filled[0])
        is_note = (len(filled) == 1 or (filled[0].startswith("#") and len(filled) < 5)) and not _is_image(file)
        if line >= layout.first_line and cells != layout.titles and not (is_total or is_note or _are_units(cells)):
            yield line, cells


def _are_units(cells: list[str]) -> bool:
    return all(UNIT.fullmatch(cell) for cell in cells if cell)


def _refuse_open_quote(line: int, cells: list[str], layout: Layout) -> None:
    """An open quote makes one cell of all that follows it. Only a note may rightly span lines."""
    for at, cell in enumerate(cells):
        if layout.delimiter not in cell:
            continue
        first, *later = cell.splitlines()
        is_whole_row = not any(cells[:at] + cells[at + 1 :])
        for text in [first, *later] if is_whole_row else later:
            fields = [field.strip(' "') for field in text.split(layout.delimiter)]
            has_box = sum(bool(NUMBER.fullmatch(field)) for field in fields) >= 4
            if len(fields) > 4 and (any(map(_is_image, fields)) or (has_box and len(fields) >= len(layout.titles))):
                raise unreadable(f"a quote is left open or out of place, so {shown(cell)} is one cell.", line)


def key_of(title: str) -> str:
    return re.sub(r"[(\[].*|[\W_]", "", title.lower())


def csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != " ")
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip().lstrip("\ufeff") for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise unreadable(f"this is not valid CSV: {error}. Is a quote left open?", line) from None


def _from_header(delimiter: str, line: int, titles: list[str], rows: list[list[str]]) -> Layout | None:
    keys = [re.sub(UNIT_ENDING, "", key_of(title)) for title in titles]
    keys = [re.sub(BOX_WORD + r"(?=[xy](min|max|cent|\d)|c[xy]$|left|top|right|bottom)", "", key) for key in keys]
    keys = [re.sub(BOX_WORD + r"(?=(w|h|width|height)$)", "bbox", key) for key in keys]

    def find(spellings: Sequence[str]) -> list[int]:
        words = next((each.split() for each in spellings if set(each.split()) <= set(keys)), [])
        if repeated := [word for word in words if keys.count(word) > 1]:
            raise unreadable(f"two columns are called '{titles[keys.index(repeated[0])]}'. Delete one.", line)
        return [keys.index(word) for word in words]

    def values(at: int) -> list[str]:
        return [cells[at] for cells in rows if at < len(cells) and cells[at] and cells != titles]

    box, anchor = find(CORNERS), None
    if not box and (extent := find(EXTENTS)):
        if not (point := find(ORIGINS) or find(CENTRES)) and find(["x y", "boxx boxy", "bx by"]):
            advice = "In the header, call them xmin and ymin, or x_center and y_center."
            raise unreadable(f"x and y could be a box's top left corner or its centre. {advice}", line)
        box, anchor = point + extent, 0.0 if find(ORIGINS) else 0.5
    if len(box) != 4:
        return None
    if {"x3", "y3"} <= set(keys):
        raise LabelError(f"these are polygons or oriented boxes. {UNSUPPORTED_ADVICE}", "unsupported-label")

    files = [at for at, key in enumerate(keys) if key and FILES.fullmatch(key)]
    files = files or [at for at in range(len(keys)) if values(at) and all(map(_is_image, values(at)))]
    if not files:
        raise unreadable(f"no column names the image. A header has {EXAMPLE}.", line)
    # Best is a column of paths, then of file names, then of anything but `name`, which is often the class.
    file = max(files, key=lambda at: (any(map(_is_image, values(at))), "path" in keys[at], keys[at] != "name"))
    split, size = next(iter(find(SPLITS)), None), find(IMAGE_SIZES)
    others = [at for at in range(len(keys)) if at not in (*files, *box, *size, split) and keys[at] not in MARKS]
    texts = [at for at in others if not all(map(NUMBER.fullmatch, values(at)))]
    names = [at for at, key in enumerate(keys) if at != file and CLASSES.fullmatch(key)]
    names = [at for at in names if re.match("class|label|category", keys[at])] or names
    worded = [at for at in names if not all(map(NUMBER.fullmatch, values(at)))]
    # Beside a number, `name` is the class's, unless it repeats the image's.
    stems = set(map(stem_of, values(file)))
    bare = [at for at in find(["name"]) if at != file and stems.isdisjoint(map(stem_of, values(at)))]
    names = worded or bare or names or [at for at in texts if re.search("(class|label|type)(name)?$", keys[at])]
    if len({tuple(values(at)) for at in names}) > 1:
        raise unreadable(f"'{titles[names[0]]}' and '{titles[names[1]]}' could both be the class. Rename one.", line)
    if texts and not names:
        raise unreadable(f"no column is called class. If '{titles[texts[0]]}' is that, rename it.", line)
    size = [] if set(size) & set(box) else size
    name, angle = next(iter(names), None), next(iter(find(["angle", "rotation"])), None)
    has_scores, marks = any(map(SCORES.fullmatch, keys)), [(key, at) for at, key in enumerate(keys) if key in MARKS]
    units = rows[0] if rows and _are_units(rows[0]) else []
    return Layout(delimiter, line + 1, titles, file, name, box, anchor, size, split, angle, has_scores, marks, units)


def _without_header(delimiter: str, rows: list[tuple[int, list[str]]]) -> Layout | None:
    """With a number for a class's name, no order could be told."""
    boxes = [cells for _, cells in rows if any(cells[1:])]
    for titles in map(str.split, BARE_TABLES):
        if {len(cells) for cells in boxes} != {len(titles)}:
            continue
        columns = dict(zip(titles, zip(*boxes, strict=True), strict=True))
        if not all(map(_is_image, columns.pop("filename"))) or all(map(NUMBER.fullmatch, columns.pop("class"))):
            continue
        if all(re.fullmatch(r"-?\d+(\.\d*)?", cell) for column in columns.values() for cell in column):
            sides = [zip(columns.get(f"{axis}min", ()), columns.get(f"{axis}max", ()), strict=True) for axis in "xy"]
            are_in_order = all(float(low) <= float(high) for side in sides for low, high in side)
            if are_in_order and (layout := _from_header(delimiter, 0, titles, boxes)):
                return layout
    return None


def _is_image(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in IMAGE_SUFFIXES
