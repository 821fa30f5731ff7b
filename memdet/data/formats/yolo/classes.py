"""From the class numbers in YOLO's rows to classes, when a dataset has one list of names, several, or none."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import PurePath

from memdet.data.formats.shared.collector import Collector, class_name
from memdet.data.formats.shared.text import read_lines
from memdet.data.formats.shared.tree import folded
from memdet.data.formats.shared.values import first_stray, shown
from memdet.data.formats.yolo.config import Config
from memdet.data.formats.yolo.rows import parse_line
from memdet.data.problems import LabelError

ADVICE = "Correct one, or name the right one in dataloader.dataset.class_list."


class Classes:
    """`chosen` is a list that the user named, and `label_files` are looked ahead at where the lists leave a doubt."""

    def __init__(self, configs: list[Config], chosen: str | None, label_files: list[str], collector: Collector) -> None:
        self.lists = [config for config in configs if config.names]
        self.chosen, self.label_files, self.collector = chosen, label_files, collector
        self.is_legacy = collector.options.class_list == "legacy"
        self._by_folder = defaultdict(list)
        for config in self.lists:
            self._by_folder[os.path.dirname(config.path)].append(config)
        self._ids: dict[str, dict[int, int]] = {}  # by folder of labels
        self._compared: dict[tuple[str, ...], dict[int, int]] = {}

    def class_id(self, number: int, label_file: str) -> int:
        if not self.lists:
            return self._unnamed(number, label_file)
        ids = self.ids_for(label_file)
        if number not in ids:
            raise LabelError(f"the class is {number}, but the list of names has {len(ids)} classes, counted from 0.")
        return ids[number]

    def ids_for(self, label_file: str) -> dict[int, int]:
        """Use the nearest list: labelImg keeps one in each folder, and their orders can differ."""
        folder = label_file.rpartition(os.sep)[0]
        if folder not in self._ids:
            above = [config for at in PurePath(label_file).parents for config in self._by_folder.get(str(at), ())]
            twin = "images".join(folder.rsplit("labels", 1))
            lists = above + (self._by_folder.get(twin, []) if twin != folder else []) or self.lists[:1]
            lists = [config for config in self.lists[:1] if config.path == self.chosen] + lists
            if (key := tuple(config.path for config in lists)) not in self._compared:
                self._compared[key] = {}
                with self.collector.reading(lists[0].path if lists else label_file):
                    self._compared[key] = self._ids_of(lists) if lists else {}
            self._ids[folder] = self._compared[key]
        return self._ids[folder]

    def _ids_of(self, lists: list[Config]) -> dict[int, int]:
        names = self._reading_of(lists[0], lists)
        for other in lists[1:]:
            with suppress(LabelError):
                self._compare(lists[0].path, names, other.path, self._reading_of(other, lists))
        return {number: self.collector.class_id(name) for number, name in names.items()}

    def _compare(self, path: str, names: dict[int, str], other_path: str, other_names: dict[int, str]) -> None:
        """Names that have moved contradict each other. Other names in the same places may be a translation."""
        ours, theirs = ({at: folded(class_name(name)) for at, name in each.items()} for each in (names, other_names))
        known = set(theirs.values())
        moved = [at for at, name in ours.items() if name in known and theirs.get(at) != name]
        if differing := moved or [at for at, name in ours.items() if theirs.get(at, name) != name]:
            at = differing[0]
            finding = f"class {at} is {shown(names[at])} here, but {shown(other_names.get(at))} in {other_path}."
            if moved and path != self.chosen and not self.is_legacy:
                self.collector.report("two-class-lists", path, f"{finding} {ADVICE}")
            else:
                self.collector.report("unused-class-list", path, f"{finding} The first is used. {ADVICE}")

    def _reading_of(self, config: Config, lists: list[Config]) -> dict[int, str]:
        """Darknet counts a blank line as a class, and people do not. Another list or the labels may tell."""
        if list(config.names) == [0] and any(self._used) and not self.is_legacy:  # all names on one line
            listed = [name.strip(" '\"") for name in re.split(r"[,;\t]", str(config.names[0]).strip("[]"))]
            return dict(enumerate(filter(None, listed))) if len(listed) > 1 else config.names
        if not config.by_line or self.is_legacy:
            return config.names
        readings = [config.names, config.by_line]
        agreed = [names for names in readings if any(other.names == names for other in lists if not other.by_line)]
        fitting = agreed or [names for names in readings if self._used.keys() <= names.keys()] or readings[:1]
        gaps = [after - before for before, after in pairwise(config.by_line)]
        is_double_spaced = len(gaps) > 1 and min(gaps) == max(gaps) > 1
        for at in sorted(self._used) if len(fitting) > 1 and not is_double_spaced else ():
            if config.names[at] != config.by_line[at]:
                blank = next(line for line in config.names if line not in config.by_line)
                finding = f"class {at} is {shown(config.by_line[at])} if it counts, else {shown(config.names[at])}"
                message = f"the line has no name, and {finding}. Remove the line, or put a name on it."
                self.collector.report("unreadable-labels", config.path, message, f"line {blank + 1}")
                break
        return fitting[0]

    def _unnamed(self, number: int, label_file: str) -> int:
        if not 0 <= number < self._first_stray:
            advice = "Correct it, or name the classes in a data.yaml or classes.txt."
            raise LabelError(f"the class is {number}, which has no name and is far from the usual numbers. {advice}")
        if not self.collector.classes:
            message = "there is no data.yaml, classes.txt or .names file that names them."
            self.collector.report("unnamed-classes", os.path.dirname(label_file), message)
        return self.collector.numbered_class(number)

    @cached_property
    def _first_stray(self) -> int:
        return first_stray(self._used)

    @cached_property
    def _used(self) -> Counter[int]:
        """How many rows each class number has."""
        used: Counter[int] = Counter()
        for path in self.label_files:
            with suppress(LabelError):  # it is reported when the file is read
                for _, line in read_lines(path, Collector(options=self.collector.options)):
                    with suppress(LabelError):
                        used.update(number for number, _ in parse_line(line))
        return used
