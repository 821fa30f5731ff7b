"""The split of each of a table's rows, from a column that people title and fill in many ways."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from memdet.data.formats.shared.listing import Listing
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, words_of
from memdet.data.formats.shared.values import is_set, key_of, shown
from memdet.data.formats.table.header import PLAIN_SPLITS
from memdet.data.formats.table.layout import BLANKS, Layout, Row
from memdet.data.problems import LabelError

NO_SPLIT = ""
WORDS = SPLIT_WORDS | {"dev": "val", "evaluation": "val"}
WORDS_FOR_NO_SPLIT = BLANKS | {"unused", "unassigned", "ignore", "ignored", "exclude", "excluded", "skip"}
FLAG_TITLE = re.compile(r"is(train|val|validation|test)")  # `is_valid` may say that the row is correct
ADVICE = "Write train, val or test, or set dataloader.dataset.splits=none."


def splits_of(rows: Sequence[Row], layout: Layout, listing: Listing) -> list[str]:
    """Return `train`, `val`, `test` or NO_SPLIT for each row. An image's split need stand in only one of its rows."""
    if listing.collector.options.literal_labels:
        return _literal_splits(rows, layout)
    stated = _stated_splits(rows, layout, listing)

    # A row without a split takes the one last stated for its file, or else the first. So one name can stand for an
    # image in each split's folder.
    current: dict[str, str] = {}
    for row, split in zip(rows, stated, strict=True):
        if split:
            current.setdefault(row.file, split)
    splits = []
    for row, split in zip(rows, stated, strict=True):
        if split:
            current[row.file] = split
        splits.append(current.get(row.file, NO_SPLIT))
    return splits


def _literal_splits(rows: Sequence[Row], layout: Layout) -> list[str]:
    column = layout.split_column
    if column is None or key_of(layout.titles[column]) not in PLAIN_SPLITS:
        return [NO_SPLIT] * len(rows)
    return [row.cells[column] for row in rows]


def _stated_splits(rows: Sequence[Row], layout: Layout, listing: Listing) -> list[str]:
    rule = listing.collector.options.splits
    taken = {layout.file_column, layout.class_column, *layout.box_columns, *layout.size_columns}
    free = [column for column in range(len(layout.titles)) if column not in taken]

    for column in sorted(free, key=lambda column: column != layout.split_column):  # the one with a split's title first
        meanings = {cell: _split_named(cell) for cell in {row.cells[column] for row in rows}}
        if _is_column_of_splits(set(meanings.values()), has_its_title=column == layout.split_column):
            if rule != "none":
                _refuse_other_words(rows, column, meanings, layout)
            return [meanings[row.cells[column]] or NO_SPLIT for row in rows]
    for column in free:
        if flag := FLAG_TITLE.fullmatch(key_of(layout.titles[column])):
            return [_split_by_flag(row.cells[column], SPLIT_WORDS[flag[1]]) for row in rows]
    if layout.split_column is not None and rule == "auto":
        _report_unused_column(rows, layout.split_column, layout, listing)
    return [NO_SPLIT] * len(rows)


def _split_named(cell: str) -> str | None:
    """Return the split in `Train`, `val.` or `test set`, NO_SPLIT for an empty cell, and None for any other word."""
    text = normalize("NFKC", cell).strip().lower()
    if text in WORDS_FOR_NO_SPLIT:
        return NO_SPLIT
    words = [word for word in words_of(text) if word in WORDS or not FILLER.fullmatch(word)]
    if len(words) > 1:
        words = [word for word in words if word != "dev"]  # as in `test-dev`
    splits = [WORDS.get(word) for word in words]
    if len(splits) == 1 or splits == ["train", "val"]:
        return splits[0]
    return None


def _is_column_of_splits(meanings: set[str | None], has_its_title: bool) -> bool:
    splits = meanings - {None, NO_SPLIT}
    if has_its_title:
        return bool(splits)
    return len(splits) > 1 and None not in meanings  # `train` alone may be a vehicle


def _split_by_flag(cell: str, flagged_split: str) -> str:
    if not cell:
        return NO_SPLIT
    if is_set(cell):
        return flagged_split
    return "val" if flagged_split == "train" else "train"


def _refuse_other_words(rows: Sequence[Row], column: int, meanings: dict[str, str | None], layout: Layout) -> None:
    for row in rows:
        if meanings[row.cells[column]] is None:
            finding = f"{layout.titles[column]} is {shown(row.cells[column])}, which is no split."
            raise LabelError(f"{finding} {ADVICE}", place=f"line {row.line}")


def _report_unused_column(rows: Sequence[Row], column: int, layout: Layout, listing: Listing) -> None:
    """A column of folds or batches only gets a warning. One that is called `split` has test images in it."""
    filled = [row for row in rows if row.cells[column].lower() not in WORDS_FOR_NO_SPLIT]
    if len({row.cells[column] for row in filled}) < 2:
        return
    title = layout.titles[column]
    place = f"line {filled[0].line}"
    finding = f"{title} is {shown(filled[0].cells[column])}, which does not say whether the image trains."
    if re.search("split|partition", key_of(title)):
        raise LabelError(f"{finding} {ADVICE}", place=place)
    listing.collector.report("unclear-split", listing.path, f"{finding} The column is not used. {ADVICE}", place)
