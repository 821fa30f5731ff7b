"""Ranking the folders in which an image may lie.

Paths are compared as *parts*: a tuple of folder names in lower case. A folder's *role* is its parts without names such
as `images` and `labels`, so `pets/labels/day1` and its twin `pets/images/day1` have the same role.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from memdet.data.formats.shared.tree import LABEL_FOLDERS, Tree, folded

Parts = tuple[str, ...]

IMAGE_FOLDERS = frozenset({"images", "image", "jpegimages", "imgs", "img"})
FEW_FOLDERS = 8  # so few can be ranked afresh for each image


class ImageFolder:
    def __init__(self, path: str, names: list[str], split: str | None) -> None:
        self.names = set(names)
        self.split = split
        self.parts = _parts(path)
        self.role = _role(self.parts)
        self._prefix = os.path.join(path, "")

    @cached_property
    def names_by_stem(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in sorted(self.names):
            names[folded(_stem(name))].append(name)
        return names

    def matches(self, name: str, any_suffix: bool) -> list[str]:
        """Return the paths of the images of this name, in any case. With `any_suffix`, the name may be a stem."""
        if name in self.names:
            found = [name]
        elif any_suffix:
            in_any_case = self.names_by_stem.get(folded(name), [])
            found = [other for other in in_any_case if _stem(other) == name] or in_any_case
        else:
            same_stem = self.names_by_stem.get(folded(_stem(name)), [])
            found = [other for other in same_stem if folded(other) == folded(name)]
        return [self._prefix + other for other in found]


@dataclass(frozen=True)
class _Query:
    stated: Parts  # the folder that the label states
    label: Parts  # the label file's own folder
    split: str | None

    def likeness(self, folder: ImageFolder) -> tuple[int, ...]:
        """Rate a folder. Each entry counts for more than all that follow it."""
        return (
            folder.parts == self.label + self.stated,
            shared_length(folder.parts[::-1], self.stated[::-1]),
            folder.split == self.split,
            shared_length(folder.role, _role(self.label)),
            folder.parts[-1:] == self.label[-1:],
            not IMAGE_FOLDERS.isdisjoint(folder.parts[-2:]),
        )


class FolderSearch:
    """The folders of images, with indexes that keep a search fast where there are thousands."""

    def __init__(self, tree: Tree) -> None:
        self.folders = [ImageFolder(path, names, tree.split_of(path)) for path, names in sorted(tree.images.items())]
        self._splits_with_folders = tree.splits_with_folders()
        self._by_role: dict[Parts, list[ImageFolder]] = defaultdict(list)
        self._by_start_of_role: dict[Parts, list[ImageFolder]] = defaultdict(list)
        self._by_end_of_path: dict[Parts, list[ImageFolder]] = defaultdict(list)
        for folder in self.folders:
            self._by_role[folder.role].append(folder)
            for count in range(1, len(folder.role) + 1):
                self._by_start_of_role[folder.role[:count]].append(folder)
            for count in range(1, len(folder.parts) + 1):
                self._by_end_of_path[folder.parts[-count:]].append(folder)
        self._ranked: dict[tuple[str, str, str | None], list[list[ImageFolder]]] = {}

    def tiers(self, stated_folder: str, label_folder: str, split: str | None, name: str) -> list[list[ImageFolder]]:
        """Return the folders to look in, the likeliest first. The folders of one tier are equally likely."""
        key = stated_folder, label_folder, split
        if key in self._ranked:
            return self._ranked[key]
        query = _Query(_parts(stated_folder), _parts(label_folder), split)
        folders, depends_on_name = self._candidates(query, name)
        ranked = sorted(folders, key=query.likeness, reverse=True)
        tiers = [list(tier) for _, tier in groupby(ranked, query.likeness)]
        if not depends_on_name:
            self._ranked[key] = tiers
        return tiers

    def _candidates(self, query: _Query, name: str) -> tuple[list[ImageFolder], bool]:
        """Return the folders that are worth ranking, and whether the image's name went into the choice."""
        # If the labels have a twin folder, an image that is not in it is missing, and no namesake may stand in.
        twins = self._by_role.get(_role(query.label + query.stated), [])
        if twins and (not query.split or any(folder.split == query.split for folder in twins)):
            return twins, False

        depends_on_name = False
        folders = self._by_end_of_path.get(query.stated[-1:], [])
        if not folders:
            folders = self.folders
            holders = self._few_that_hold(name) if len(folders) > FEW_FOLDERS else None
            if holders is not None:
                folders = holders
                depends_on_name = True
        if len(folders) > FEW_FOLDERS:
            nearest = self._nearest(query)
            if _have_image(nearest, name, query.split):
                folders = nearest
                depends_on_name = True
        if query.split and query.split in self._splits_with_folders:
            folders = [folder for folder in folders if folder.split in (query.split, None)]
        return folders, depends_on_name

    def _few_that_hold(self, name: str) -> list[ImageFolder] | None:
        """Return the folders that have an image of this name or stem, or None if there are many."""
        as_stem = self._by_stem.get(folded(name), [])
        as_file_name = self._by_stem.get(folded(_stem(name)), [])
        if len(as_stem) + len(as_file_name) > FEW_FOLDERS:
            return None
        return list(dict.fromkeys(as_stem + as_file_name))

    def _nearest(self, query: _Query) -> list[ImageFolder]:
        """Return the few folders that would rank first. This helps where every video has a frame called 0001."""
        role = _role(query.label)
        groups = (
            _first_known(self._by_end_of_path, _endings(query.stated)),
            _first_known(self._by_start_of_role, (role[:count] for count in range(len(role), 0, -1))),
            _first_known(self._by_end_of_path, _endings(query.label)),
        )
        nearest = next((group for group in groups if 0 < len(group) <= FEW_FOLDERS), [])
        stated_name = query.stated[-1:]
        if stated_name in self._by_end_of_path:
            return [folder for folder in nearest if folder.parts[-1:] == stated_name]
        return nearest

    @cached_property
    def _by_stem(self) -> dict[str, list[ImageFolder]]:
        folders = defaultdict(list)
        for folder in self.folders:
            for stem in folder.names_by_stem:
                folders[stem].append(folder)
        return folders


def shared_length(first: Iterable[str], second: Iterable[str]) -> int:
    """Return how many names two paths share at their start."""
    length = 0
    for ours, theirs in zip(first, second, strict=False):
        if ours != theirs:
            break
        length += 1
    return length


def _have_image(folders: list[ImageFolder], name: str, split: str | None) -> bool:
    in_split = [folder for folder in folders if folder.split in (split, None)]
    return any(folder.matches(name, any_suffix=False) or folder.matches(name, any_suffix=True) for folder in in_split)


def _first_known(index: dict[Parts, list[ImageFolder]], keys: Iterable[Parts]) -> list[ImageFolder]:
    return next((index[key] for key in keys if key in index), [])


def _endings(parts: Parts) -> list[Parts]:
    """Return the endings of a path, the longest first."""
    return [parts[first:] for first in range(len(parts))]


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _parts(path: str) -> Parts:
    names = folded(path).replace("\\", "/").split("/")
    return tuple(name for name in names if name not in ("", ".", ".."))


def _role(parts: Parts) -> Parts:
    return tuple(name for name in parts if name not in LABEL_FOLDERS and name not in IMAGE_FOLDERS)
