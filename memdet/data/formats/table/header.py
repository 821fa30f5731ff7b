"""Working out a table's layout: its delimiter, its header, and which of its columns says what."""

import re
from collections.abc import Sequence
from itertools import islice

from memdet.data.formats.shared.csv_text import CsvRow, csv_rows, likely_delimiters
from memdet.data.formats.shared.text import unreadable
from memdet.data.formats.shared.tree import stem_of
from memdet.data.formats.shared.values import key_of, shown
from memdet.data.formats.table.layout import NUMBER, ORIENTED_ADVICE, Layout, are_units, is_image_name
from memdet.data.problems import LabelError

ROWS_SEARCHED = 50  # for the header, which may lie below a title and notes
HEAD_CHARACTERS = 1 << 16
EXAMPLE = "filename, class, xmin, ymin, xmax, ymax"

# Titles are compared as keys: in lower case, and without punctuation, units or a leading "bbox".
FILES = re.compile(r"(image|img|photo|picture|frame)?(file)?(name|path)?|(image|img|file)id|fname")
CLASSES = re.compile(r"(object)?(class|label|category|tag|species|type)(e?s|name|id)?|object(name)?|cls")
SCORES = re.compile(r"(pred(icted|iction)?|det(ection)?|class|label)?(scores?|conf(idence)?(score)?|prob(ability)?)")
PLAIN_SPLITS = ("split", "set", "subset")
SPLITS = (*PLAIN_SPLITS, "partition", "datasplit", "datasetsplit", "splitname", "splits", "imageset", "usage", "fold")
MARKS = ("iscrowd", "ignore", "deleted")
BOX_WORD = r"^(?:bbox|box|bndbox|boundingbox|bb|b|obj|object|rect|region|roi)"
UNIT_ENDING = r"(?<=.)(px|pixels?|pct|perc|percent(age)?|norm(ali[sz]ed)?|rel(ative)?)$"

# Each entry is one way to spell the keys of several columns that belong together.
TWO_CORNERS = (
    *("xmin ymin xmax ymax", "minx miny maxx maxy", "x1 y1 x2 y2", "x0 y0 x1 y1"),
    *("left top right bottom", "xtl ytl xbr ybr", "xstart ystart xend yend", "x y x2 y2"),
)
TOP_LEFT_CORNERS = ("xmin ymin", "minx miny", "x1 y1", "x0 y0", "left top", "bboxx bboxy")
CENTRES = ("xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey", "cx cy", "xc yc")
UNCLEAR_POINTS = ("x y", "boxx boxy", "bx by")
BOX_SIZES = ("bboxwidth bboxheight", "bboxw bboxh", "w h", "width height")
IMAGE_SIZES = ("imagewidth imageheight", "imgwidth imgheight", "imgw imgh", "width height")

# The tables that come without a header: RetinaNet's in two orders, TensorFlow's, and makesense.ai's.
BARE_TABLES = (
    "filename xmin ymin xmax ymax class",
    "filename class xmin ymin xmax ymax",
    "filename width height class xmin ymin xmax ymax",
    "class left top w h filename width height",
)


def layout_of(text: str) -> Layout:
    head = text[:HEAD_CHARACTERS]
    tables = {each: list(islice(csv_rows(head, each), ROWS_SEARCHED)) for each in likely_delimiters(head)}
    for delimiter, rows in tables.items():
        for position, row in enumerate(rows):
            below = [each.cells for each in rows[position + 1 :]]
            if layout := _Header(row, below).layout(delimiter):
                return layout
    for delimiter, rows in tables.items():
        if layout := _layout_without_header(delimiter, rows):
            return layout

    all_rows = [row for rows in tables.values() for row in rows]
    if not all_rows:
        raise unreadable("the file is empty.")
    widest = max(all_rows, key=lambda row: len(row.cells))
    raise unreadable(f"the table needs a header such as {EXAMPLE}. It has {shown(widest.cells)}.", widest.line)


class _Header:
    """A row that may be the header, with the first rows below it."""

    def __init__(self, row: CsvRow, rows_below: list[list[str]]) -> None:
        self.line = row.line
        self.titles = row.cells
        self.keys = [_key(title) for title in self.titles]
        self.rows_below = rows_below

    def layout(self, delimiter: str) -> Layout | None:
        """Return None if the row does not name the four columns of a box, and so is not the header."""
        box_columns, anchor = self._box_columns()
        if len(box_columns) != 4:
            return None
        if "x3" in self.keys and "y3" in self.keys:
            raise LabelError(f"these are polygons or oriented boxes. {ORIENTED_ADVICE}", "unsupported-label")

        file_columns = self._file_columns()
        file_column = max(file_columns, key=self._rank_as_file)
        split_columns = self._find(SPLITS)
        size_columns = self._find(IMAGE_SIZES)
        class_column = self._class_column(file_column, taken=file_columns + box_columns + size_columns + split_columns)
        if not set(size_columns).isdisjoint(box_columns):  # `width` and `height` are the box's
            size_columns = []
        units = []
        if self.rows_below and are_units(self.rows_below[0]):
            units = self.rows_below[0]
        return Layout(
            delimiter=delimiter,
            first_line=self.line + 1,
            titles=self.titles,
            file_column=file_column,
            class_column=class_column,
            box_columns=box_columns,
            anchor=anchor,
            size_columns=size_columns,
            split_column=next(iter(split_columns), None),
            angle_column=next(iter(self._find(["angle", "rotation"])), None),
            mark_columns=[(key, column) for column, key in enumerate(self.keys) if key in MARKS],
            has_scores=any(map(SCORES.fullmatch, self.keys)),
            units=units,
        )

    def _find(self, spellings: Sequence[str]) -> list[int]:
        """Return the columns of the first spelling of which the header has every key."""
        for spelling in spellings:
            keys = spelling.split()
            if not set(keys) <= set(self.keys):
                continue
            for key in keys:
                if self.keys.count(key) > 1:
                    title = self.titles[self.keys.index(key)]
                    raise unreadable(f"two columns are called '{title}'. Delete one.", self.line)
            return [self.keys.index(key) for key in keys]
        return []

    def _values(self, column: int) -> list[str]:
        rows = [cells for cells in self.rows_below if column < len(cells) and cells != self.titles]
        return [cells[column] for cells in rows if cells[column]]

    def _holds_text(self, column: int) -> bool:
        return not all(map(NUMBER.fullmatch, self._values(column)))

    def _box_columns(self) -> tuple[list[int], float | None]:
        """Return the box's columns, and the layout's `anchor`."""
        if two_corners := self._find(TWO_CORNERS):
            return two_corners, None
        size = self._find(BOX_SIZES)
        if not size:
            return [], None
        if top_left := self._find(TOP_LEFT_CORNERS):
            return top_left + size, 0.0
        if centre := self._find(CENTRES):
            return centre + size, 0.5
        if self._find(UNCLEAR_POINTS):
            advice = "In the header, call them xmin and ymin, or x_center and y_center."
            raise unreadable(f"x and y could be a box's top left corner or its centre. {advice}", self.line)
        return [], None

    def _file_columns(self) -> list[int]:
        """Return the columns that may name the image, by their titles or else by what they hold."""
        columns = [column for column, key in enumerate(self.keys) if key and FILES.fullmatch(key)]
        if columns:
            return columns
        for column in range(len(self.keys)):
            values = self._values(column)
            if values and all(map(is_image_name, values)):
                columns.append(column)
        if not columns:
            raise unreadable(f"no column names the image. A header has {EXAMPLE}.", self.line)
        return columns

    def _rank_as_file(self, column: int) -> tuple[bool, bool, bool]:
        """Best is a column of paths, then one of file names, and then anything but `name`, which is often the class."""
        key = self.keys[column]
        return any(map(is_image_name, self._values(column))), "path" in key, key != "name"

    def _class_column(self, file_column: int, taken: list[int]) -> int | None:
        """Return None if the table has no classes, which it can have only if no other column holds text."""
        free = [column for column, key in enumerate(self.keys) if column not in taken and key not in MARKS]
        free_with_text = list(filter(self._holds_text, free))
        columns = self._columns_titled_as_class(file_column)
        if not columns:
            columns = [each for each in free_with_text if re.search("(class|label|type)(name)?$", self.keys[each])]

        if len({tuple(self._values(column)) for column in columns}) > 1:
            first, second = (self.titles[column] for column in columns[:2])
            raise unreadable(f"'{first}' and '{second}' could both be the class. Rename one.", self.line)
        if free_with_text and not columns:
            title = self.titles[free_with_text[0]]
            raise unreadable(f"no column is called class. If '{title}' is that, rename it.", self.line)
        return next(iter(columns), None)

    def _columns_titled_as_class(self, file_column: int) -> list[int]:
        columns = [column for column, key in enumerate(self.keys) if column != file_column and CLASSES.fullmatch(key)]
        plainest = [column for column in columns if re.match("class|label|category", self.keys[column])]
        columns = plainest or columns
        with_text = list(filter(self._holds_text, columns))
        # Beside a class's number, `name` is the class's, unless it repeats the image's name.
        image_stems = set(map(stem_of, self._values(file_column)))
        called_name = []
        for column in self._find(["name"]):
            if column != file_column and image_stems.isdisjoint(map(stem_of, self._values(column))):
                called_name.append(column)
        return with_text or called_name or columns


def _key(title: str) -> str:
    key = re.sub(UNIT_ENDING, "", key_of(title))
    key = re.sub(BOX_WORD + r"(?=[xy](min|max|cent|\d)|c[xy]$|left|top|right|bottom)", "", key)
    return re.sub(BOX_WORD + r"(?=(w|h|width|height)$)", "bbox", key)  # which tells it from the image's size


def _layout_without_header(delimiter: str, rows: list[CsvRow]) -> Layout | None:
    with_boxes = [row.cells for row in rows if any(row.cells[1:])]
    for bare_table in BARE_TABLES:
        titles = bare_table.split()
        if _fit_titles(with_boxes, titles):
            return _Header(CsvRow(0, titles), with_boxes).layout(delimiter)
    return None


def _fit_titles(rows: list[list[str]], titles: list[str]) -> bool:
    if {len(cells) for cells in rows} != {len(titles)}:
        return False
    columns = dict(zip(titles, zip(*rows, strict=True), strict=True))
    files = columns.pop("filename")
    classes = columns.pop("class")
    # With numbers for the classes' names, no order of the columns could be told.
    if not all(map(is_image_name, files)) or all(map(NUMBER.fullmatch, classes)):
        return False
    if not all(re.fullmatch(r"-?\d+(\.\d*)?", cell) for column in columns.values() for cell in column):
        return False
    for axis in "xy":
        sides = zip(columns.get(f"{axis}min", ()), columns.get(f"{axis}max", ()), strict=True)
        if any(float(low) > float(high) for low, high in sides):
            return False
    return True
