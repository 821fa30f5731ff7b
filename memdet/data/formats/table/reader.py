"""A CSV of boxes, one a row, as TensorFlow's tutorials, Roboflow, RetinaNet and spreadsheets write it."""

import os
from collections import defaultdict
from contextlib import suppress
from typing import Any

from memdet.data.formats.shared.collector import IGNORED, Collector
from memdet.data.formats.shared.damaged import with_damaged
from memdet.data.formats.shared.listing import Listing, read_listings
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.text import peek, read_text, unreadable
from memdet.data.formats.shared.tree import Tree
from memdet.data.formats.shared.values import INVISIBLE
from memdet.data.formats.table.columns import BLANKS, Layout, Row, layout_of, rows_of
from memdet.data.formats.table.numbers import PERCENT, is_in_percent, number_reader
from memdet.data.formats.table.splits import splits_of
from memdet.data.limits import MAX_CSV_BYTES
from memdet.data.problems import LabelError

PLACE_FORMAT = "line {}"
SUFFIXES = (".csv", ".tsv")
UNNAMED_CLASS = "object"
LARGEST_FRACTION = 1.25  # a table with no larger coordinate is in fractions of the image
NO_OBJECT = BLANKS | {"background", "negative", "empty", "no finding"}  # as the class of a row with no box


def label_files(tree: Tree) -> list[str]:
    return [path for path in _tables(tree) if (layout := _peek_layout(path)) and not layout.has_scores]


def _tables(tree: Tree) -> list[str]:
    return sorted({path for suffix in SUFFIXES for path in tree.labels(suffix)})


def _peek_layout(path: str) -> Layout | None:
    with suppress(LabelError):
        return layout_of(peek(path))
    return None


def read(tree: Tree, collector: Collector) -> None:
    files = label_files(tree)
    # Predictions and lists of names are known, and need no word.
    others = [
        path for path in _tables(tree) if not _peek_layout(path) and "class" not in os.path.basename(path).lower()
    ]
    files = with_damaged(files, others, tree, collector) if files else _tables(tree)
    finder = read_listings(tree, collector, "csv", files, _read_file)
    if not tree.chosen:
        finder.report_unclaimed("give it a row with no class and no box")


def _read_file(listing: Listing) -> None:
    collector = listing.collector
    text = read_text(listing.path, collector, MAX_CSV_BYTES)
    layout = layout_of(text)
    if layout.has_scores:
        raise unreadable("the table has scores, so it holds predictions. To train on them, delete that column.")
    rows = []
    for line, cells in rows_of(text, layout, checks_quotes=not collector.options.literal_labels):
        with collector.reading(listing.path, f"line {line}"):
            rows.append(layout.row(line, cells))
    boxes, sizes = _numbers(rows, layout, listing)
    if layout.name is None and boxes:
        collector.report("unnamed-classes", listing.path, f"there is no class column, so all are '{UNNAMED_CLASS}'.")
    for (path, split), own_rows in _by_image(rows, layout, listing).items():
        with collector.reading(listing.path, f"line {own_rows[0].line}"):
            size = _one_size(own_rows[0].file, [sizes.get(row.line) for row in own_rows])
            image = listing.add_image(path, size, split)
            entry = collector.images[image]
            scales = (entry.width or 1, entry.height or 1) * 2 if collector.in_fractions else (1,) * 4
            for row in own_rows:
                try:
                    if row.line in boxes:
                        class_id = collector.class_id(UNNAMED_CLASS if layout.name is None else row.name)
                        box = [*map(float.__mul__, boxes[row.line], scales)]
                        crowd = IGNORED if "ignore" in row.marks else "iscrowd" in row.marks
                        collector.add_object(image, class_id, row.line, Shape(box), crowd)
                except LabelError as error:
                    collector.report_error(error, listing.path, f"line {row.line}")


def _numbers(
    rows: list[Row], layout: Layout, listing: Listing
) -> tuple[dict[int, list[float]], dict[int, tuple[float, ...]]]:
    """Return the boxes' corners, in pixels or fractions, and the images' sizes, both by line."""
    collector = listing.collector
    in_percent = not collector.options.literal_labels and is_in_percent(rows, layout)
    number = number_reader((cell for row in rows for cell in (*row.box, *row.size)), layout.delimiter)
    boxes: dict[int, list[float]] = {}
    sizes: dict[int, tuple[float, ...]] = {}
    for row in rows:
        try:
            is_empty = row.name.lower() in NO_OBJECT and all(cell.lower() in BLANKS for cell in row.box)
            if not is_empty and "deleted" not in row.marks:
                boxes[row.line] = layout.corners(list(map(number, row.box, layout.box_titles)))
            if row.size and not any(cell.lower() in BLANKS for cell in row.size):
                sizes[row.line] = tuple(map(number, row.size, ("width", "height")))
        except LabelError as error:
            collector.report_error(error, listing.path, f"line {row.line}")
    are_shares = in_percent and any(PERCENT.search(layout.titles[at]) for at in layout.size)
    if are_shares or (boxes and all(_is_size_of(boxes[line], size) for line, size in sizes.items() if line in boxes)):
        sizes = {}  # `width` and `height` are the boxes' own
    collector.in_fractions = all(value <= LARGEST_FRACTION for box in boxes.values() for value in box)
    # Under a title in percent, a spreadsheet may still have written fractions.
    if in_percent and (not collector.in_fractions or any("%" in cell for row in rows for cell in row.box)):
        boxes = {line: [value / 100 for value in box] for line, box in boxes.items()}
        collector.in_fractions = True
    return boxes, sizes


def _by_image(rows: list[Row], layout: Layout, listing: Listing) -> dict[tuple[str, str], list[Row]]:
    """Group the rows by their image's path and their split, however each spells the two."""
    is_literal = listing.collector.options.literal_labels
    paths: dict[tuple[str, str], str] = {}
    images: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row, split in zip(rows, splits_of(rows, layout, listing), strict=True):
        if (row.file, split) not in paths:
            paths[row.file, split] = listing.find_image([row.file, _plain_name(row.file)], split)
        images[paths[row.file, split], split].append(row)
    if is_literal:
        return images
    if listing.collector.options.splits == "none":
        merged: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for (path, _), own_rows in images.items():
            merged[path, ""] += own_rows
        return merged
    _report_torn_images(images, listing)
    return images


def _report_torn_images(images: dict[tuple[str, str], list[Row]], listing: Listing) -> None:
    """A table that was split by rows leaves an image some of its boxes in each split."""
    first_seen: dict[str, tuple[str, list[Row]]] = {}
    for (path, split), rows in images.items():
        other_split, others = first_seen.setdefault(path, (split, rows))
        if others is not rows and [row.box for row in rows] != [row.box for row in others] and os.path.exists(path):
            finding = f"{rows[0].file} is in {split or 'no split'} here, but in {other_split or 'none'}"
            message = f"{finding} on line {others[0].line}. Give all of an image's rows one split."
            listing.collector.report("bad-label", listing.path, message, f"line {rows[0].line}")


def _plain_name(file: str) -> str:
    """Text that was pasted from a page or a terminal brings no-break spaces and unseen characters."""
    return INVISIBLE.sub("", file).replace("\xa0", " ")


def _is_size_of(box: list[float], size: tuple[float, ...]) -> bool:
    return abs(box[2] - box[0] - size[0]) <= 1 and abs(box[3] - box[1] - size[1]) <= 1


def _one_size(file: str, sizes: list[Any]) -> Any:
    stated = list(dict.fromkeys(filter(None, sizes)))
    if len(stated) > 1:
        raise LabelError("{} is {:g}x{:g} in one row, and {:g}x{:g} in another.".format(file, *stated[0], *stated[1]))
    return stated[0] if stated else None
