"""Which names of folders and files are splits. `test_tube` is none, nor is the `train` of `val/train`."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from enum import IntEnum
from typing import NamedTuple

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "minival", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}
ONLY_SPLITS = frozenset({"val", "validation", "valset", "minival", "trainval", "trainset", "testset"})  # never things
FILLER = re.compile(
    r"(image|img|photo|picture|frame|file|label|ann|anno|annot|annotation|instance|xml|json|txt|set|dataset|split)s?"
    r"|data|obj|coco|voc|yolo|dev|gt|all|and|v"
)
NOT_VALID = re.compile(r"(?<![a-z])(in|un|non|not)[\W_]*valid", re.IGNORECASE)  # beside it, `valid` is a class
SPLIT_ADVICE = "dataloader.dataset.splits settles it: folders, files (the label files' names) or none."


class Evidence(IntEnum):
    DOUBTFUL = 1  # `test_tube` beside `train`
    PLAIN = 2  # `train2017` alone, or `pets_test` where there is a `pets_train`
    CONTRASTED = 3  # `train` beside `test`


class Mark(NamedTuple):
    evidence: Evidence
    split: str
    path: str


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(path: str) -> str | None:
    """Return the split of a path's last split word, as in `images/val2017` or `TrainSet`, whatever stands with it."""
    for part in reversed(re.split(r"[\\/]", path)):
        if named := [SPLIT_WORDS[word] for word in words_of(part) if word in SPLIT_WORDS]:
            return "train" if named == ["train", "val"] else named[-1]
    return None


def marks_of(paths: Iterable[str], are_files: bool, with_images: Container[str] = ()) -> dict[str, Mark]:
    """Judge all folders of a dataset, or all its files of one suffix, each name by those beside it."""
    siblings = defaultdict(list)
    variants = defaultdict(set)  # the splits that the rest of a name comes with
    for path in paths:
        parent, name = os.path.split(os.path.splitext(path)[0] if are_files else path)
        words, split = words_of(name), split_in(name)
        rest = tuple(word for word in words if word not in SPLIT_WORDS and not FILLER.fullmatch(word))
        siblings[parent].append((path, split, rest, not ONLY_SPLITS.isdisjoint(words)))
        if split or are_files:
            variants[rest].add(split)
    marks = {}
    for group in siblings.values():
        worded = {path: split for path, split, _, _ in group if split}
        plain = {path for path, split, rest, sure in group if split and (sure or not rest or len(variants[rest]) > 1)}
        has_other_data = any(rest and path in with_images for path, split, rest, _ in group if not split)
        among_splits = len(set(worded.values())) > 1 and not has_other_data
        contrast = len({worded[path] for path in plain}) > 1
        has_opposite = not contrast and any(NOT_VALID.search(os.path.basename(path)) for path, *_ in group)
        for path, split, _, sure in group:
            if has_opposite and "valid" in words_of(os.path.basename(path)):
                continue
            if split and path in plain:
                evidence = Evidence.CONTRASTED if contrast or (sure and not are_files) else Evidence.PLAIN
                marks[path] = Mark(evidence, split, path)
            elif split and (among_splits or (plain and split == "train")):
                marks[path] = Mark(Evidence.DOUBTFUL, split, path)
    return marks
