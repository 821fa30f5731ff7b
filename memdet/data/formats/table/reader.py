"""Reading a CSV table of boxes, as TensorFlow's tutorials, Roboflow, RetinaNet and spreadsheets write it."""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from memdet.data.formats.shared.collector import Collector, crowd_value
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.listing import Listing, read_listings
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.text import peek, read_text, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import without_pasted_characters
from memdet.data.formats.table.header import layout_of
from memdet.data.formats.table.layout import BLANKS, Layout, Row, body_rows
from memdet.data.formats.table.numbers import PERCENT, NumberReader, is_in_percent
from memdet.data.formats.table.splits import NO_SPLIT, splits_of
from memdet.data.limits import MAX_CSV_BYTES
from memdet.data.problems import LabelError

RowsByImage = dict[tuple[str, str], list[Row]]  # by the image's path and its split

PLACE_FORMAT = "line {}"
SUFFIXES = (".csv", ".tsv")
UNNAMED_CLASS = "object"
LARGEST_FRACTION = 1.25  # a table with no larger coordinate is in fractions of the image
NO_OBJECT = BLANKS | {"background", "negative", "empty", "no finding"}  # as the class of a row that has no box


@dataclass
class _Numbers:
    """The numbers of the rows that have any, by line."""

    boxes: dict[int, list[float]] = field(default_factory=dict)  # two corners, in pixels or fractions
    image_sizes: dict[int, tuple[float, float]] = field(default_factory=dict)


def label_files(tree: Tree) -> list[str]:
    files = []
    for path in _tables(tree):
        layout = _peek_layout(path)
        if layout and not layout.has_scores:
            files.append(path)
    return files


def read(tree: Tree, collector: Collector) -> None:
    files = label_files(tree)
    if files:
        # Predictions and lists of classes are known for what they are, and need no warning.
        unknown = [path for path in _tables(tree) if not _peek_layout(path)]
        unknown = [path for path in unknown if "class" not in os.path.basename(path).lower()]
        files = with_damaged(files, unknown, tree, collector)
    else:
        files = _tables(tree)  # reading them says what is wrong
    finder = read_listings(tree, collector, "csv", files, _read_file)
    if not tree.chosen:
        finder.report_unclaimed("give it a row with no class and no box")


def _tables(tree: Tree) -> list[str]:
    return sorted({path for suffix in SUFFIXES for path in tree.labels(suffix)})


def _peek_layout(path: str) -> Layout | None:
    try:
        return layout_of(peek(path))
    except LabelError:
        return None


def _read_file(listing: Listing) -> None:
    collector = listing.collector
    text = read_text(listing.path, collector, MAX_CSV_BYTES)
    layout = layout_of(text)
    if layout.has_scores:
        raise unreadable("the table has scores, so it holds predictions. To train on them, delete that column.")
    rows = []
    for line, cells in body_rows(text, layout, checks_quotes=not collector.options.literal_labels):
        with collector.reading(listing.path, f"line {line}"):
            rows.append(layout.row(line, cells))

    numbers = _numbers_in_pixels_or_fractions(rows, layout, listing)
    if layout.class_column is None and numbers.boxes:
        collector.report("unnamed-classes", listing.path, f"there is no class column, so all are '{UNNAMED_CLASS}'.")
    for (path, split), own_rows in _rows_by_image(rows, layout, listing).items():
        with collector.reading(listing.path, f"line {own_rows[0].line}"):
            image = listing.add_image(path, _image_size(own_rows, numbers), split)
            _add_objects(own_rows, image, numbers, layout, listing)


def _add_objects(rows: list[Row], image: int, numbers: _Numbers, layout: Layout, listing: Listing) -> None:
    collector = listing.collector
    x_scale = y_scale = 1
    if collector.in_fractions:
        x_scale = collector.images[image].width or 1
        y_scale = collector.images[image].height or 1
    for row in rows:
        if row.line not in numbers.boxes:
            continue
        x0, y0, x1, y1 = numbers.boxes[row.line]
        shape = Shape([x0 * x_scale, y0 * y_scale, x1 * x_scale, y1 * y_scale])
        name = UNNAMED_CLASS if layout.class_column is None else row.class_name
        crowd = crowd_value("ignore" in row.marks, "iscrowd" in row.marks)
        try:  # faster than `collector.reading`
            collector.add_object(image, collector.class_id(name), row.line, shape, crowd)
        except LabelError as error:
            collector.report_error(error, listing.path, f"line {row.line}")


def _numbers_in_pixels_or_fractions(rows: list[Row], layout: Layout, listing: Listing) -> _Numbers:
    """Read the numbers, and tell the collector which of the two they are."""
    collector = listing.collector
    in_percent = not collector.options.literal_labels and is_in_percent(rows, layout)
    numbers = _read_numbers(rows, layout, listing)

    sizes_are_in_percent = in_percent and any(PERCENT.search(layout.titles[column]) for column in layout.size_columns)
    if sizes_are_in_percent or _are_sizes_of_the_boxes(numbers):
        numbers.image_sizes = {}

    collector.in_fractions = all(value <= LARGEST_FRACTION for box in numbers.boxes.values() for value in box)
    if in_percent:
        # Under a title in percent, a spreadsheet may still have written fractions.
        cells_say_percent = any("%" in cell for row in rows for cell in row.box)
        if cells_say_percent or not collector.in_fractions:
            for box in numbers.boxes.values():
                box[:] = [value / 100 for value in box]
            collector.in_fractions = True
    return numbers


def _read_numbers(rows: list[Row], layout: Layout, listing: Listing) -> _Numbers:
    reader = NumberReader((cell for row in rows for cell in (*row.box, *row.image_size)), layout.delimiter)
    numbers = _Numbers()
    for row in rows:
        has_no_object = row.class_name.lower() in NO_OBJECT and all(cell.lower() in BLANKS for cell in row.box)
        try:
            if not has_no_object and "deleted" not in row.marks:
                values = list(map(reader.read, row.box, layout.box_titles))
                numbers.boxes[row.line] = layout.as_two_corners(values)
            if row.image_size and not any(cell.lower() in BLANKS for cell in row.image_size):
                width, height = row.image_size
                numbers.image_sizes[row.line] = reader.read(width, "width"), reader.read(height, "height")
        except LabelError as error:
            listing.collector.report_error(error, listing.path, f"line {row.line}")
    return numbers


def _are_sizes_of_the_boxes(numbers: _Numbers) -> bool:
    """Whether the columns `width` and `height` give each box's own size, and not the image's."""
    for line, (x0, y0, x1, y1) in numbers.boxes.items():
        if line in numbers.image_sizes:
            width, height = numbers.image_sizes[line]
            if abs(x1 - x0 - width) > 1 or abs(y1 - y0 - height) > 1:
                return False
    return bool(numbers.boxes)


def _image_size(rows: list[Row], numbers: _Numbers) -> tuple[float, float] | None:
    stated = [numbers.image_sizes[row.line] for row in rows if row.line in numbers.image_sizes]
    sizes = list(dict.fromkeys(stated))
    if len(sizes) > 1:
        first, second = (f"{width:g}x{height:g}" for width, height in sizes[:2])
        raise LabelError(f"{rows[0].file} is {first} in one row, and {second} in another.")
    return next(iter(sizes), None)


def _rows_by_image(rows: list[Row], layout: Layout, listing: Listing) -> RowsByImage:
    """Group the rows by their image and their split, however each row spells the two."""
    paths: dict[tuple[str, str], str] = {}  # by the stated name and the split
    groups: RowsByImage = defaultdict(list)
    for row, split in zip(rows, splits_of(rows, layout, listing), strict=True):
        if (row.file, split) not in paths:
            paths[row.file, split] = listing.find_image([row.file, without_pasted_characters(row.file)], split)
        groups[paths[row.file, split], split].append(row)

    options = listing.collector.options
    if options.literal_labels:
        return groups
    if options.splits != "none":
        _report_torn_images(groups, listing)
        return groups
    merged: RowsByImage = defaultdict(list)
    for (path, _), own_rows in groups.items():
        merged[path, NO_SPLIT] += own_rows
    return merged


def _report_torn_images(groups: RowsByImage, listing: Listing) -> None:
    """A table that was split by rows leaves an image with some of its boxes in each split."""
    first_splits: dict[str, str] = {}  # by image
    for (path, split), rows in groups.items():
        first_split = first_splits.setdefault(path, split)
        first_rows = groups[path, first_split]
        has_other_boxes = [row.box for row in rows] != [row.box for row in first_rows]
        if has_other_boxes and os.path.exists(path):
            finding = f"{rows[0].file} is in {split or 'no split'} here, but in {first_split or 'none'}"
            message = f"{finding} on line {first_rows[0].line}. Give all of an image's rows one split."
            listing.collector.report("bad-label", listing.path, message, f"line {rows[0].line}")
