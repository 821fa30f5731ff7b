"""Pascal VOC's `ImageSets`: for each split, a text file that lists the names of its images."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.split_names import SPLIT_ADVICE, SPLIT_WORDS
from memdet.data.formats.shared.text import read_lines
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.images.reading import IMAGE_SUFFIXES

LIST_NAME = re.compile(rf"(?:(.+)[-_ ])?({'|'.join(SPLIT_WORDS)})[-_ ]?\d*")  # `val`, or for one class `cat_val`
FLAG = re.compile(r"\s+(-1|0|1)$")  # after a name, it says whether the image shows the list's class
SURE_FLAG = re.compile(r"\s(-1|\s[01])$")  # unlike the 1 in `photo 1`, this cannot be part of a name


@dataclass
class ListedImage:
    base: str  # the folder that holds `ImageSets`
    name: str
    list_file: str  # the first list that names it
    splits: list[str] = field(default_factory=list)
    is_claimed: bool = False


@dataclass(frozen=True)
class _List:
    path: str
    word: str  # the split, as the file's name spells it
    is_part: bool  # whether it lists only a part of its split, as `cat_val.txt` does

    @property
    def split(self) -> str:
        return SPLIT_WORDS[self.word]

    @property
    def reading_order(self) -> tuple[bool, bool, bool]:
        """`trainval` comes last, since it gives `train` only the names that no other list has."""
        return self.word == "trainval", self.is_part, self.word != "train"


class ImageSets:
    """The lists in `ImageSets/Main`, in the folder of another `task`, or in the dataset's root."""

    def __init__(self, tree: Tree, collector: Collector, task: str = "main") -> None:
        self._collector = collector
        self._images: dict[tuple[str, str], ListedImage] = {}  # by base and folded name
        lists_by_base = _find_lists(tree, task, collector.options.splits)
        self._bases = sorted(lists_by_base, key=len, reverse=True)
        for base, lists in lists_by_base.items():
            whole_splits = {each.split for each in lists if not each.is_part and each.word != "trainval"}
            for each in sorted(lists, key=lambda each: each.reading_order):
                if not each.is_part or each.split not in whole_splits:
                    with collector.reading(each.path):
                        self._read_list(base, each)

    def claim(self, path: str) -> list[str]:
        """Return the splits of the image that a label file, mask or image is named after."""
        base = next((base for base in self._bases if path.startswith(os.path.join(base, ""))), "")
        below_base = os.path.splitext(path[len(base) :])[0]
        parts = folded(below_base).replace("\\", "/").split("/")
        for first in range(len(parts)):  # a listed name may include folders
            if image := self._images.get((base, "/".join(parts[first:]))):
                image.is_claimed = True
                return image.splits
        return []

    def unclaimed(self) -> list[ListedImage]:
        return [image for image in self._images.values() if not image.is_claimed]

    def _read_list(self, base: str, image_list: _List) -> None:
        lines = [line for _, line in read_lines(image_list.path, self._collector)]
        all_have_flags = image_list.is_part and all(map(FLAG.search, lines))
        for line in lines:
            name = _name_in(line, all_have_flags)
            image = self._images.setdefault((base, folded(name)), ListedImage(base, name, image_list.path))
            image.name = name
            if image_list.split in image.splits or (image_list.word == "trainval" and image.splits):
                continue
            if not image_list.is_part or not image.splits:
                image.splits.append(image_list.split)
            elif self._collector.options.splits == "auto":
                message = f"{name} is also in {image.list_file}, and stays in {image.splits[0]} alone. {SPLIT_ADVICE}"
                self._collector.report("unclear-split", image_list.path, message)


def _find_lists(tree: Tree, task: str, split_rule: str) -> dict[str, list[_List]]:
    """Return the lists by their base, which is the folder that holds `ImageSets`."""
    lists: dict[str, list[_List]] = defaultdict(list)
    if tree.chosen or split_rule == "folders":
        return lists
    for path in tree.files(".txt"):
        name = LIST_NAME.fullmatch(folded(stem_of(path)))
        if not name:
            continue
        folder = os.path.dirname(path)
        in_image_sets = re.fullmatch(rf"(.*)[\\/]imagesets([\\/]{task})?", folder, re.IGNORECASE)
        base = in_image_sets[1] if in_image_sets else folder
        if name[0] in SPLIT_WORDS and (in_image_sets or base == tree.root):
            lists[base].append(_List(path, name[2], is_part=False))
        elif in_image_sets and split_rule != "any-word":
            lists[base].append(_List(path, name[2], is_part=True))
    return lists


def _name_in(line: str, all_have_flags: bool) -> str:
    name = line
    without_flag = FLAG.sub("", line)
    if all_have_flags or _has_suffix(without_flag) or SURE_FLAG.search(line):
        name = without_flag
    name = name.strip('"').replace("\\", "/")
    if _has_suffix(name):
        return stem_of(name)
    return name


def _has_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES | {".xml"}
