"""What to do with files that have a format's suffix, but are not recognised as its labels.

If such a file seems to be a label file that came to harm, it is read, so that its reader stops with the cause. Any
other is named in a warning. None is passed over in silence.
"""

import os
import re
from collections.abc import Collection, Iterable

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, split_in, words_of
from memdet.data.formats.shared.text import END_OF_FILE_MARK, GIT_LFS_POINTER, peek
from memdet.data.formats.shared.tree import Tree, stem_of

LAST_CHARACTERS = {".json": "}]", ".xml": ">"}  # of a file that was written to its end


def with_damaged(recognised: Collection[str], others: Iterable[str], tree: Tree, collector: Collector) -> list[str]:
    """Return the `recognised` files, and those of the `others` that should have been among them."""
    if tree.chosen:
        return [tree.chosen]
    name_patterns = set(map(_name_pattern, recognised))
    labelled_splits = set(map(tree.split_of, recognised))
    files = set(recognised)
    for path in sorted(set(others) - files):
        is_needed = _is_all_that_its_split_has(path, tree.split_of(path), labelled_splits)
        seems_damaged = is_needed or _name_pattern(path) in name_patterns or _is_cut_short(path)
        if seems_damaged and not collector.options.literal_labels:
            files.add(path)
        else:
            collector.report("ignored-file", path, "it does not hold labels in the dataset's format.")
    return sorted(files)


def _is_all_that_its_split_has(path: str, split: str | None, labelled_splits: set[str | None]) -> bool:
    # A test split often has no labels, and then its folder holds other files.
    if split not in ("train", "val") or split in labelled_splits:
        return False
    if labelled_splits == {None}:  # the labels cover all splits, so `val_predictions.json` is not missed
        return _names_only_a_split(path)
    return True


def _name_pattern(path: str) -> tuple[str, ...]:
    """Return what `batch_1_train` and `batch_b_val` have in common. Other scripts than Latin count as they are."""
    stem = stem_of(path)
    words = [word for word in words_of(stem) if len(word) > 1 and word not in SPLIT_WORDS]
    words += re.findall(r"[^\x00-\x7f]+", stem)
    if not words and split_in(stem):
        return ("train",)  # `val` is like `train`, but `0001` is not
    return tuple(words)


def _names_only_a_split(path: str) -> bool:
    """Whether a name is like `val.csv` or `val_labels.json`."""
    stem = stem_of(path)
    return bool(split_in(stem)) and all(word in SPLIT_WORDS or FILLER.fullmatch(word) for word in words_of(stem))


def _is_cut_short(path: str) -> bool:
    """Whether a file is empty, holds only zeros, is a Git LFS pointer or lacks its end."""
    text = peek(path).strip().rstrip(END_OF_FILE_MARK)
    if not text or text.startswith(GIT_LFS_POINTER):
        return True
    suffix = os.path.splitext(path)[1].lower()
    return suffix in LAST_CHARACTERS and text[-1] not in LAST_CHARACTERS[suffix]
