"""The one rule for files that have a format's suffix, but are not recognised as its labels.

Such a file is read if it seems to be a label file that came to harm, so that its reader stops with the cause.
Otherwise it is named in a warning. None is passed over in silence.
"""

import os
import re
from collections.abc import Collection, Iterable

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, split_in, words_of
from memdet.data.formats.shared.text import peek
from memdet.data.formats.shared.tree import Tree, stem_of

LAST_CHARACTERS = {".json": "}]", ".xml": ">"}  # of a file that was written to its end


def with_damaged(files: Collection[str], others: Iterable[str], tree: Tree, collector: Collector) -> list[str]:
    """Return the recognised `files`, and those of `others` that should have been among them."""
    if tree.chosen:
        return [tree.chosen]
    patterns, splits = set(map(_name_pattern, files)), set(map(tree.split_of, files))
    found = set(files)
    for path in sorted(set(others) - found):
        split = tree.split_of(path)
        # A test split often has no labels, and then its folder holds other files.
        is_only_hope = split in ("train", "val") and split not in splits
        if splits == {None}:  # then the labels cover all splits, and `val_predictions.json` is not missed
            is_only_hope = is_only_hope and _names_only_a_split(path)
        is_suspect = is_only_hope or _name_pattern(path) in patterns or _is_cut_short(path)
        if is_suspect and not collector.options.literal_labels:
            found.add(path)
        else:
            collector.report("ignored-file", path, "it does not hold labels in the dataset's format.")
    return sorted(found)


def _name_pattern(path: str) -> tuple[str, ...]:
    """Return what `batch_1_train` and `batch_b_val` have in common. Other scripts than Latin count as they are."""
    stem = stem_of(path)
    words = [word for word in words_of(stem) if len(word) > 1 and word not in SPLIT_WORDS]
    pattern = (*words, *re.findall(r"[^\x00-\x7f]+", stem))
    return ("train",) if not pattern and split_in(stem) else pattern  # `val` is like `train`, but `0001` is not


def _names_only_a_split(path: str) -> bool:
    """Whether a name is like `val.csv` or `val_labels.json`."""
    stem = stem_of(path)
    return bool(split_in(stem)) and all(word in SPLIT_WORDS or FILLER.fullmatch(word) for word in words_of(stem))


def _is_cut_short(path: str) -> bool:
    """Whether a file is empty, holds only zeros, is a Git LFS pointer or lacks its end."""
    text = peek(path).strip().rstrip("\x1a")
    if not text or text.startswith("version https://git-lfs"):
        return True
    return text[-1] not in LAST_CHARACTERS.get(os.path.splitext(path)[1].lower(), text[-1])
