"""Which names of folders and files are those of splits.

A word alone does not settle it: `test_tube` is no split, and neither is the `train` in `val/train`. So each name is
judged together with the names beside it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "minival", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}
# Unlike `train` and `test`, these never name a thing in a photo.
SURE_WORDS = frozenset({"val", "validation", "valset", "minival", "trainval", "trainset", "testset"})
# Words that say nothing about what a file or folder shows.
FILLER = re.compile(
    r"(image|img|photo|picture|frame|file|label|ann|anno|annot|annotation|instance|xml|json|txt|set|dataset|split)s?"
    r"|data|obj|coco|voc|yolo|dev|gt|all|and|v"
)
NOT_VALID = re.compile(r"(?<![a-z])(in|un|non|not)[\W_]*valid", re.IGNORECASE)  # beside it, `valid` is a class
SPLIT_ADVICE = (
    "To settle it, set dataloader.dataset.splits to folders (their names count), files (the label files' names "
    "count) or none."
)


class Evidence(IntEnum):
    """How sure it is that a name means a split."""

    DOUBTFUL = 1  # `test_tube` beside `train`
    PLAIN = 2  # `train2017` alone, or `pets_test` where there is a `pets_train`
    CONTRASTED = 3  # `train` beside `test`


class Mark(NamedTuple):
    """The verdict that the last name in `path` means a split."""

    evidence: Evidence
    split: str
    path: str


@dataclass(frozen=True)
class _Name:
    path: str
    split: str | None  # that one of its words names
    subject: tuple[str, ...]  # its other words, without fillers: ("pets",) for `pets_test_images`
    is_sure: bool

    @classmethod
    def of(cls, path: str, is_file: bool) -> "_Name":
        name = os.path.basename(path)
        if is_file:
            name = os.path.splitext(name)[0]
        words = words_of(name)
        subject = tuple(word for word in words if word not in SPLIT_WORDS and not FILLER.fullmatch(word))
        return cls(path, split_in(name), subject, is_sure=not SURE_WORDS.isdisjoint(words))


def words_of(name: str) -> list[str]:
    """Return the words of a name such as `TrainSet_2` in lower case. Only the letters A to Z count."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(path: str) -> str | None:
    """Return the split of a path's last split word, as in `images/val2017`, whatever else stands with that word."""
    for part in reversed(re.split(r"[\\/]", path)):
        splits = [SPLIT_WORDS[word] for word in words_of(part) if word in SPLIT_WORDS]
        if splits == ["train", "val"]:
            return "train"
        if splits:
            return splits[-1]
    return None


def marks_of(paths: Iterable[str], are_files: bool, with_images: Container[str] = ()) -> dict[str, Mark]:
    """Judge all folders of a dataset, or all its files of one suffix. `with_images` has the folders with images."""
    by_parent = defaultdict(list)
    splits_by_subject = defaultdict(set)
    for path in paths:
        name = _Name.of(path, are_files)
        by_parent[os.path.dirname(path)].append(name)
        if name.split or are_files:
            splits_by_subject[name.subject].add(name.split)
    subjects_in_several = {subject for subject, splits in splits_by_subject.items() if len(splits) > 1}

    marks = {}
    for siblings in by_parent.values():
        for mark in _judge_siblings(siblings, subjects_in_several, are_files, with_images):
            marks[mark.path] = mark
    return marks


def _judge_siblings(
    names: list[_Name], subjects_in_several: set[tuple[str, ...]], are_files: bool, with_images: Container[str]
) -> Iterator[Mark]:
    def is_plain(name: _Name) -> bool:
        return name.is_sure or not name.subject or name.subject in subjects_in_several

    all_splits = {name.split for name in names if name.split}
    plain_splits = {name.split for name in names if name.split and is_plain(name)}
    have_contrast = len(plain_splits) > 1
    # Beside `beaker`, `test_tube` is one more kind of thing. Beside only `train_set_a`, it may be a split.
    has_other_data = any(name.subject and not name.split and name.path in with_images for name in names)
    all_may_be_splits = len(all_splits) > 1 and not has_other_data
    valid_is_a_class = not have_contrast and any(NOT_VALID.search(os.path.basename(name.path)) for name in names)

    for name in names:
        if not name.split or (valid_is_a_class and "valid" in words_of(os.path.basename(name.path))):
            continue
        if not is_plain(name):
            if all_may_be_splits or (plain_splits and name.split == "train"):
                yield Mark(Evidence.DOUBTFUL, name.split, name.path)
        elif have_contrast or (name.is_sure and not are_files):
            yield Mark(Evidence.CONTRASTED, name.split, name.path)
        else:
            yield Mark(Evidence.PLAIN, name.split, name.path)
