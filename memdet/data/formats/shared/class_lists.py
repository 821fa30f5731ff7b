"""Files that list class names, one a line."""

import os

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.text import read_lines
from memdet.data.formats.shared.tree import Tree, folded

NAME_LISTS = frozenset(
    {"classes.txt", "_classes.txt", "labels.txt", "labelmap.txt", "class_names.txt", "predefined_classes.txt"}
)


def name_lists(tree: Tree) -> list[str]:
    """Return the dataset's lists of class names, those nearest to its root first."""
    lists = [path for path in tree.own_files(".txt") if folded(os.path.basename(path)) in NAME_LISTS]
    return sorted(tree.own_files(".names", ".labels") + lists, key=lambda path: path.count(os.sep))


def declared_order(tree: Tree, collector: Collector) -> list[str]:
    """Return the order of classes for formats whose labels carry their own names, and so need no list."""
    for path in name_lists(tree):
        scratch = Collector(options=collector.options)
        with scratch.reading(path):
            return [line.partition(":")[0] for _, line in read_lines(path, scratch)]  # CVAT appends colours
    return []
