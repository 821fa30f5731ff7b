"""From the class numbers in YOLO's rows to classes, when a dataset has one list of names, several lists, or none."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import PurePath

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.text import read_lines, unreadable
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.values import class_name, first_stray, shown
from memdet.data.formats.yolo.config import Config, named_class_list, read_config
from memdet.data.formats.yolo.rows import parse_line
from memdet.data.problems import LabelError

Names = dict[int, str]  # by the number in the rows

TWO_LISTS_ADVICE = "Correct one, or name the right one in dataloader.dataset.class_list."


def class_lists(configs: list[Config], tree: Tree, collector: Collector) -> list[Config]:
    """Return the configs whose names are meant for the label files."""
    named = collector.options.class_list
    if named not in ("auto", "as-listed"):
        return _read_named_list(named_class_list(named, tree), tree, collector)
    lists = [config for config in configs if config.names]
    lists = _without_unused_darknet_lists(lists, configs)
    lists = _without_copies_of_notes(lists)
    # labelImg's suggestions, and LabelMe's list in a dataset that was converted, number no row.
    usual = [each for each in lists if "predefined" not in stem_of(each.path) and each.names.get(0) != "__ignore__"]
    return usual or lists


def _read_named_list(path: str, tree: Tree, collector: Collector) -> list[Config]:
    with collector.reading(path):
        config = read_config(path, tree, collector)
        if not config.names:
            raise unreadable("dataloader.dataset.class_list names this file, but it lists no classes.")
        return [config]
    return []


def _without_unused_darknet_lists(lists: list[Config], configs: list[Config]) -> list[Config]:
    """If `obj.data` names one of the `.names` files, the others do not count."""

    def file_name(config: Config) -> str:
        return folded(os.path.basename(config.path))

    wanted = {config.names_file for config in configs} & set(map(file_name, lists))
    if not wanted:
        return lists
    return [each for each in lists if not each.path.endswith(".names") or file_name(each) in wanted]


def _without_copies_of_notes(lists: list[Config]) -> list[Config]:
    """Label Studio's classes.txt is its notes.json without the ids, which the user may have chosen."""

    def folder_and_names(config: Config) -> tuple[str, ...]:
        return os.path.dirname(config.path), *map(str, config.names.values())

    notes = {folder_and_names(each) for each in lists if each.path.endswith(".json")}
    return [each for each in lists if not each.path.endswith(".txt") or folder_and_names(each) not in notes]


class Classes:
    """`chosen` is the file that the user named. The `label_files` are read ahead where the lists leave a doubt."""

    def __init__(self, lists: list[Config], chosen: str | None, label_files: list[str], collector: Collector) -> None:
        self.collector = collector
        self._lists = lists
        self._chosen = chosen
        self._label_files = label_files
        self._takes_lists_as_they_are = collector.options.class_list == "as-listed"
        self._lists_by_folder: dict[str, list[Config]] = defaultdict(list)
        for config in lists:
            self._lists_by_folder[os.path.dirname(config.path)].append(config)
        self._ids_by_folder: dict[str, dict[int, int]] = {}
        self._ids_by_lists: dict[tuple[str, ...], dict[int, int]] = {}

    def class_id(self, number: int, label_file: str) -> int:
        """Return the collector's id of the class that has this number in this file."""
        if not self._lists:
            return self._unnamed_class(number, label_file)
        ids = self.ids_for(label_file)
        if number not in ids:
            raise LabelError(f"the class is {number}, but the list of names has {len(ids)} classes, counted from 0.")
        return ids[number]

    def ids_for(self, label_file: str) -> dict[int, int]:
        """Return the collector's id for each class number of this file."""
        folder = label_file.rpartition(os.sep)[0]
        if folder not in self._ids_by_folder:
            self._ids_by_folder[folder] = self._ids_from(self._lists_for(label_file))
        return self._ids_by_folder[folder]

    def _lists_for(self, label_file: str) -> list[Config]:
        """Return the lists that may apply, the nearest first. labelImg keeps one in each folder, in any order."""
        lists = []
        for parent in PurePath(label_file).parents:
            lists += self._lists_by_folder.get(str(parent), [])
        folder = os.path.dirname(label_file)
        folder_of_images = "images".join(folder.rsplit("labels", 1))
        if folder_of_images != folder:
            lists += self._lists_by_folder.get(folder_of_images, [])
        first = self._lists[:1]
        if not lists:
            lists = first
        if first and first[0].path == self._chosen:
            lists = first + lists
        return lists

    def _ids_from(self, lists: list[Config]) -> dict[int, int]:
        """Use the first of the lists, and report where the others contradict it."""
        if not lists:
            return {}
        key = tuple(config.path for config in lists)
        if key not in self._ids_by_lists:
            self._ids_by_lists[key] = {}
            used, *others = lists
            with self.collector.reading(used.path):
                names = self._names_in(used, lists)
                for other in others:
                    with suppress(LabelError):
                        self._compare(used.path, names, other.path, self._names_in(other, lists))
                self._ids_by_lists[key] = {number: self.collector.class_id(name) for number, name in names.items()}
        return self._ids_by_lists[key]

    def _compare(self, path: str, names: Names, other_path: str, other_names: Names) -> None:
        """Names that have moved contradict each other. Other names in the same places may be a translation."""
        ours = {number: folded(class_name(name)) for number, name in names.items()}
        theirs = {number: folded(class_name(name)) for number, name in other_names.items()}
        their_names = set(theirs.values())
        moved = [number for number, name in ours.items() if name in their_names and theirs.get(number) != name]
        renamed = [number for number, name in ours.items() if theirs.get(number, name) != name]
        if not moved and not renamed:
            return
        number = (moved or renamed)[0]
        finding = (
            f"class {number} is {shown(names[number])} here, but {shown(other_names.get(number))} in {other_path}."
        )
        if moved and path != self._chosen and not self._takes_lists_as_they_are:
            self.collector.report("two-class-lists", path, f"{finding} {TWO_LISTS_ADVICE}")
        else:
            self.collector.report("unused-class-list", path, f"{finding} The first is used. {TWO_LISTS_ADVICE}")

    def _names_in(self, config: Config, lists: list[Config]) -> Names:
        """Return a list's names by number, where it can be read in more than one way."""
        if self._takes_lists_as_they_are:
            return config.names
        if list(config.names) == [0] and any(number != 0 for number in self._rows_per_number):
            return _names_on_one_line(str(config.names[0])) or config.names
        if config.by_line:
            return self._names_with_blank_lines(config, config.by_line, lists)
        return config.names

    def _names_with_blank_lines(self, config: Config, by_line: Names, lists: list[Config]) -> Names:
        """Darknet counts a blank line as a class, and people do not. Another list or the rows may tell."""
        readings = [config.names, by_line]
        plain_lists = [other.names for other in lists if not other.by_line]
        fitting = [names for names in readings if names in plain_lists]
        if not fitting:
            fitting = [names for names in readings if self._rows_per_number.keys() <= names.keys()]
        if not fitting:
            return config.names

        gaps = [after - before for before, after in pairwise(by_line)]
        is_double_spaced = len(gaps) > 1 and min(gaps) == max(gaps) > 1
        if len(fitting) > 1 and not is_double_spaced:
            self._report_if_readings_differ(config, by_line)
        return fitting[0]

    def _report_if_readings_differ(self, config: Config, by_line: Names) -> None:
        for number in sorted(self._rows_per_number):
            if config.names[number] != by_line[number]:
                blank = next(line for line in config.names if line not in by_line)
                finding = f"class {number} is {shown(by_line[number])} if it counts, else {shown(config.names[number])}"
                message = f"the line has no name, and {finding}. Remove the line, or put a name on it."
                self.collector.report("unreadable-labels", config.path, message, f"line {blank + 1}")
                return

    def _unnamed_class(self, number: int, label_file: str) -> int:
        if not 0 <= number < self._first_stray_number:
            advice = "Correct it, or name the classes in a data.yaml or classes.txt."
            raise LabelError(f"the class is {number}, which has no name and is far from the usual numbers. {advice}")
        if not self.collector.classes:
            message = "there is no data.yaml, classes.txt or .names file that names them."
            self.collector.report("unnamed-classes", os.path.dirname(label_file), message)
        return self.collector.numbered_class(number)

    @cached_property
    def _first_stray_number(self) -> int:
        return first_stray(self._rows_per_number)

    @cached_property
    def _rows_per_number(self) -> Counter[int]:
        """Whatever is wrong with a file is passed over here, since it is reported when the file is read."""
        counts: Counter[int] = Counter()
        for path in self._label_files:
            with suppress(LabelError):
                for _, line in read_lines(path, Collector(options=self.collector.options)):
                    with suppress(LabelError):
                        counts.update(row.class_number for row in parse_line(line))
        return counts


def _names_on_one_line(line: str) -> Names | None:
    names = [name.strip(" '\"") for name in re.split(r"[,;\t]", line.strip("[]"))]
    if len(names) == 1:
        return None
    return dict(enumerate(filter(None, names)))
