"""Text files that list the names of the classes, one in each line."""

import os

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.split_names import SPLIT_WORDS
from memdet.data.formats.shared.text import read_lines
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.problems import LabelError

NAME_LISTS = frozenset(
    {"classes.txt", "_classes.txt", "labels.txt", "labelmap.txt", "class_names.txt", "predefined_classes.txt"}
)


def name_lists(tree: Tree) -> list[str]:
    """Return the dataset's lists of class names, those nearest to its root first."""
    lists = tree.own_files(".names", ".labels")
    lists += [path for path in tree.own_files(".txt") if folded(os.path.basename(path)) in NAME_LISTS]
    return sorted(lists, key=lambda path: path.count(os.sep))


def is_list_name(path: str) -> bool:
    """Whether a text file is named like a list of classes or of a split's images, and not like an image's labels."""
    return folded(os.path.basename(path)) in NAME_LISTS or folded(stem_of(path)) in SPLIT_WORDS


def declared_order(tree: Tree, collector: Collector) -> list[str]:
    """Return the order of the classes, for a format in which each label names its class.

    Such a format needs no list, so what is wrong with one is not reported.
    """
    for path in name_lists(tree):
        try:
            lines = read_lines(path, Collector(options=collector.options))
        except LabelError:
            continue
        return [line.partition(":")[0] for _, line in lines]  # CVAT writes a colour after each name
    return []
