"""Pascal VOC's `ImageSets`: a list of names for each split."""

import os
import re
from collections import defaultdict

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.split_names import SPLIT_ADVICE, SPLIT_WORDS
from memdet.data.formats.shared.text import read_lines
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.images.reading import IMAGE_SUFFIXES

LIST_NAME = re.compile(rf"(?:(.+)[-_ ])?({'|'.join(SPLIT_WORDS)})[-_ ]?\d*")  # `val`, or for one class `cat_val`
FLAG = re.compile(r"\s+(-1|0|1)$")  # whether the image shows the list's class


class ImageSets:
    """The lists of names in `ImageSets/Main` or another `task`'s folder, keyed by the folder that holds `ImageSets`."""

    def __init__(self, tree: Tree, collector: Collector, task: str = "main") -> None:
        self.listed: dict[tuple[str, str], tuple[str, list[str]]] = {}
        self.spelling: dict[tuple[str, str], str] = {}
        self.claimed: set[tuple[str, str]] = set()
        lists = defaultdict(list)
        for path in [] if tree.chosen or collector.options.splits == "folders" else tree.files(".txt"):
            match = re.fullmatch(rf"(.*)[\\/]imagesets([\\/]{task})?", os.path.dirname(path), re.IGNORECASE)
            base, name = match[1] if match else os.path.dirname(path), LIST_NAME.fullmatch(folded(stem_of(path)))
            if name and name[0] in SPLIT_WORDS and (match or base == tree.root):
                lists[base].append((name[2], False, path))
            elif name and match and collector.options.splits != "legacy":
                lists[base].append((name[2], True, path))
        for base, found in lists.items():
            whole = {SPLIT_WORDS[word] for word, is_part, _ in found if not is_part and word != "trainval"}
            # `trainval` comes last, and gives `train` only the names that no other list has.
            for word, is_part, path in sorted(found, key=lambda at: (at[0] == "trainval", at[1], at[0] != "train")):
                if not is_part or SPLIT_WORDS[word] not in whole:
                    with collector.reading(path):
                        self._read_list(base, word, is_part, path, collector)
        self.bases = sorted(lists, key=len, reverse=True)

    def _read_list(self, base: str, word: str, is_part: bool, path: str, collector: Collector) -> None:
        lines = [line for _, line in read_lines(path, collector)]
        all_flagged = is_part and all(map(FLAG.search, lines))
        for line in lines:
            name = FLAG.sub("", line)
            if not (all_flagged or _has_suffix(name) or re.search(r"\s(-1|\s[01])$", line)):
                name = line  # such as `photo 1`
            name = name.strip('"').replace("\\", "/")
            name = stem_of(name) if _has_suffix(name) else name
            key = base, folded(name)
            first_list, splits = self.listed.setdefault(key, (path, []))
            self.spelling[key] = name
            if SPLIT_WORDS[word] in splits or (word == "trainval" and splits):
                continue
            if not is_part or not splits:
                splits.append(SPLIT_WORDS[word])
            elif collector.options.splits == "auto":
                message = f"{name} is also in {first_list}, and stays in {splits[0]} alone. {SPLIT_ADVICE}"
                collector.report("unclear-split", path, message)

    def claim(self, label_file: str) -> list[str]:
        base = next((base for base in self.bases if label_file.startswith(os.path.join(base, ""))), "")
        parts = folded(os.path.splitext(label_file[len(base) :])[0]).replace("\\", "/").split("/")
        for first in range(len(parts)):  # a name may include folders
            if (key := (base, "/".join(parts[first:]))) in self.listed:
                self.claimed.add(key)
                return self.listed[key][1]
        return []

    def unclaimed(self) -> dict[tuple[str, str], tuple[str, list[str]]]:
        return {(key[0], self.spelling[key]): entry for key, entry in self.listed.items() if key not in self.claimed}


def _has_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES | {".xml"}
