"""The split of each of a table's rows, from a column that people title and fill in many ways."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from memdet.data.formats.shared.listing import Listing
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, words_of
from memdet.data.formats.shared.values import is_set, shown
from memdet.data.formats.table.columns import BLANKS, PLAIN_SPLITS, Layout, Row, key_of
from memdet.data.problems import LabelError

WORDS = SPLIT_WORDS | {"dev": "val", "evaluation": "val"}
NO_SPLIT = BLANKS | {"unused", "unassigned", "ignore", "ignored", "exclude", "excluded", "skip"}
FLAG_TITLE = re.compile(r"is(train|val|validation|test)")  # `is_valid` may say that the row is correct
ADVICE = "Write train, val or test, or set dataloader.dataset.splits=none."


def splits_of(rows: Sequence[Row], layout: Layout, listing: Listing) -> list[str]:
    """Return `train`, `val`, `test` or nothing for each row. An image's split need stand in only one of its rows."""
    options = listing.collector.options
    if options.literal_labels:
        is_read = layout.split is not None and key_of(layout.titles[layout.split]) in PLAIN_SPLITS
        return [row.cells[layout.split] if is_read and layout.split is not None else "" for row in rows]
    stated = _stated(rows, layout, listing)
    latest: dict[str, str] = {}  # by file; one name may stand for an image in each split's folder
    for row, split in zip(rows, stated, strict=True):
        if split:
            latest.setdefault(row.file, split)
    filled = []
    for row, split in zip(rows, stated, strict=True):
        if split:
            latest[row.file] = split
        filled.append(latest.get(row.file, ""))
    return filled


def _stated(rows: Sequence[Row], layout: Layout, listing: Listing) -> list[str]:
    taken = {layout.file, layout.name, *layout.box, *layout.size}
    free = [at for at in range(len(layout.titles)) if at not in taken]
    for at in sorted(free, key=lambda at: at != layout.split):
        named = {cell: _split_named(cell) for cell in {row.cells[at] for row in rows}}
        splits = set(named.values()) - {None, ""}
        # Under another title, only a column of nothing but several splits is one: `train` alone may be a vehicle.
        if (at == layout.split and splits) or (len(splits) > 1 and None not in named.values()):
            if listing.collector.options.splits != "none":
                _refuse_unknown(rows, at, named, layout)
            return [named[row.cells[at]] or "" for row in rows]
    for at in free:
        if flag := FLAG_TITLE.fullmatch(key_of(layout.titles[at])):
            marked = SPLIT_WORDS[flag[1]]
            rest = "val" if marked == "train" else "train"
            return ["" if not row.cells[at] else marked if is_set(row.cells[at]) else rest for row in rows]
    if layout.split is not None and listing.collector.options.splits == "auto":
        _report_unread(rows, layout.split, layout, listing)
    return [""] * len(rows)


def _split_named(cell: str) -> str | None:
    """Return the split in `Train`, `val.` or `test set`; nothing for an empty cell, and None for any other word."""
    text = normalize("NFKC", cell).strip().lower()
    if text in NO_SPLIT:
        return ""
    words = [word for word in words_of(text) if word in WORDS or not FILLER.fullmatch(word)]
    splits = [WORDS.get(word) for word in words if word != "dev" or len(words) == 1]
    return splits[0] if len(splits) == 1 or splits == ["train", "val"] else None


def _refuse_unknown(rows: Sequence[Row], at: int, named: dict[str, str | None], layout: Layout) -> None:
    for row in rows:
        if named[row.cells[at]] is None:
            finding = f"{layout.titles[at]} is {shown(row.cells[at])}, which is no split."
            raise LabelError(f"{finding} {ADVICE}", place=f"line {row.line}")


def _report_unread(rows: Sequence[Row], at: int, layout: Layout, listing: Listing) -> None:
    """A column of folds or batches leaves the split open. One that is called `split` has test images in it."""
    filled = {row.cells[at]: row for row in reversed(rows) if row.cells[at].lower() not in NO_SPLIT}
    if len(filled) < 2:
        return
    first = min(filled.values(), key=lambda row: row.line)
    finding = f"{layout.titles[at]} is {shown(first.cells[at])}, which does not say whether the image trains."
    if re.search("split|partition", key_of(layout.titles[at])):
        raise LabelError(f"{finding} {ADVICE}", place=f"line {first.line}")
    message = f"{finding} The column is not used. {ADVICE}"
    listing.collector.report("unclear-split", listing.path, message, f"line {first.line}")
