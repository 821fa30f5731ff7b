"""Finding the image that a label means, when the path it states belongs to another machine or is only a name."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, groupby, takewhile
from urllib.parse import unquote

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.tree import LABEL_FOLDERS, Tree, folded, stem_of
from memdet.data.formats.shared.uploads import UPLOAD_PREFIX, OtherNames

IMAGE_FOLDERS = frozenset({"images", "image", "jpegimages", "imgs", "img"})
FEW_FOLDERS = 8  # that have an image of one name: so few are ranked afresh, and the others not at all


class _Folder:
    def __init__(self, path: str, names: list[str], split: str | None) -> None:
        self.prefix, self.names, self.split = os.path.join(path, ""), set(names), split
        self.parts = _parts(path)

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in sorted(self.names):
            names[folded(name.rpartition(".")[0])].append(name)
        return names

    def matches(self, name: str, any_suffix: bool) -> list[str]:
        if name in self.names:
            return [self.prefix + name]
        if any_suffix:
            found = self.by_stem.get(folded(name), [])
            found = [other for other in found if other.rpartition(".")[0] == name] or found
        else:
            same_stem = self.by_stem.get(folded(name.rpartition(".")[0]), ())
            found = [other for other in same_stem if folded(other) == folded(name)]
        return [self.prefix + other for other in found]


class ImageFinder:
    """Looks in the likeliest folders first, and never borrows a namesake from another split or sibling folder."""

    def __init__(self, tree: Tree, collector: Collector, has_uploads: bool = False) -> None:
        self.tree, self.collector = tree, collector
        self._tries_other_names = has_uploads or not collector.options.literal_labels
        self._prefixes: dict[str, str] = {}  # of the upload that each image was taken for
        self.folders = [_Folder(path, names, tree.split_of(path)) for path, names in sorted(tree.images.items())]
        self._by_role: dict[tuple[str, ...], list[_Folder]] = defaultdict(list)
        self._by_tail: dict[tuple[str, ...], list[_Folder]] = defaultdict(list)
        self._by_head: dict[tuple[str, ...], list[_Folder]] = defaultdict(list)  # of the role
        for folder in self.folders:
            self._by_role[role := _role(folder.parts)].append(folder)
            for count in range(1, len(folder.parts) + 1):
                self._by_tail[folder.parts[-count:]].append(folder)
            for count in range(1, len(role) + 1):
                self._by_head[role[:count]].append(folder)
        self._splits_with_folders = tree.splits_with_folders()
        self._tiers: dict[tuple[str, str, str | None], list[list[_Folder]]] = {}

    def find(self, stated: str, label_file: str, split: str | None, any_suffix: bool = False) -> str | None:
        """Return the image at the `stated` path. With `any_suffix`, the path may lack its suffix."""
        stated = stated.replace("\\", "/")
        found = self._find_by_name(stated, label_file, split, any_suffix)
        if found or not self._tries_other_names:
            return found
        folder, slash, name = unquote(stated).replace("\\", "/").rpartition("/")
        others = (other for other in self._other_names.of(name) if any_suffix or "." in name)
        paths = [path for other in others if (path := self._find_by_name(folder + slash + other, label_file, split))]
        if len(paths) > 1:
            message = f"{stated} could be {paths[0]} or {paths[1]}. Remove or rename one."
            self.collector.report("ambiguous-image", label_file, message)
        elif paths and (prefix := UPLOAD_PREFIX.match(name)):
            earlier = self._prefixes.setdefault(paths[0], prefix[0])
            if earlier != prefix[0]:
                finding = f"the uploads {earlier}* and {name} both lead to {paths[0]}."
                self.collector.report("ambiguous-image", label_file, f"{finding} Use Label Studio's copies of them.")
        return next(iter(paths), None)

    @cached_property
    def _other_names(self) -> OtherNames:
        return OtherNames(name for folder in self.folders for name in folder.names)

    def _find_by_name(self, stated: str, label_file: str, split: str | None, any_suffix: bool = False) -> str | None:
        label_folder = label_file.rpartition(os.sep)[0]
        for spelling in _spellings(stated):
            folder, _, name = spelling.rpartition("/")
            if folder.startswith(("/", "..")) or folder[1:2] == ":":
                literal = os.path.normpath(os.path.join(label_folder, spelling))
                if not folder.startswith("//") and os.path.isfile(literal):  # a dead share takes long to answer
                    return literal
            key = folder, label_folder, split
            for tier in self._tiers[key] if key in self._tiers else self._rank(*key, name):
                if found := [path for candidate in tier for path in candidate.matches(name, any_suffix)]:
                    if len(found) > 1:
                        message = f"{stated} could be {found[0]} or {found[1]}. Remove or rename one."
                        self.collector.report("ambiguous-image", label_file, message)
                    return found[0]
        return None

    def find_or_expect(self, stated: str, label_file: str, split: str | None) -> str:
        """Return the image, or else the path where it should have been, for the checks to name."""
        found = self.find(stated, label_file, split)
        return found or os.path.normpath(os.path.join(os.path.dirname(label_file), stated.replace("\\", "/")))

    def for_label_file(self, label_file: str, stated: str = "") -> str:
        """Return the image of a file that labels one image. Its own name counts most, as `stated` goes stale."""
        split, stem = self.tree.split_of(os.path.dirname(label_file)), stem_of(label_file)
        name = stated.replace("\\", "/").rpartition("/")[2]
        agrees = folded(stem_of(name)) == folded(stem)
        return (
            (agrees and self.find(name, label_file, split))
            or self.find(stem, label_file, split, any_suffix=True)
            or (stated and self.find(stated, label_file, split))
            or os.path.join(os.path.dirname(label_file), name if agrees else f"{stem}.jpg")
        )

    def _rank(self, stated_folder: str, label_folder: str, split: str | None, name: str) -> list[list[_Folder]]:
        stated, label = _parts(stated_folder), _parts(label_folder)
        # Beside the labels, or in their twin such as images/a for labels/a: then an image that is not there is missing.
        folders = self._by_role.get(_role(label + stated), [])
        is_for_any_name = True
        if not folders or (split and not any(folder.split == split for folder in folders)):
            folders = self._by_tail.get(stated[-1:]) or self.folders
            if folders is self.folders and len(folders) > FEW_FOLDERS:
                holders = [self._by_stem.get(folded(stem), ()) for stem in (name, name.rpartition(".")[0])]
                if sum(map(len, holders)) <= FEW_FOLDERS:
                    folders, is_for_any_name = list(dict.fromkeys(chain(*holders))), False
            if len(folders) > FEW_FOLDERS and (near := self._nearest(stated, label, split, name)):
                folders, is_for_any_name = near, False
            if split and split in self._splits_with_folders:
                folders = [folder for folder in folders if folder.split in (split, None)]

        def likeness(folder: _Folder) -> tuple[int, ...]:
            return (
                folder.parts == label + stated,
                _shared(folder.parts[::-1], stated[::-1]),
                folder.split == split,
                _shared(_role(folder.parts), _role(label)),
                folder.parts[-1:] == label[-1:],
                not IMAGE_FOLDERS.isdisjoint(folder.parts[-2:]),
            )

        tiers = [list(tier) for _, tier in groupby(sorted(folders, key=likeness, reverse=True), likeness)]
        if is_for_any_name:
            self._tiers[stated_folder, label_folder, split] = tiers
        return tiers

    def _nearest(self, stated: tuple[str, ...], label: tuple[str, ...], split: str | None, name: str) -> list[_Folder]:
        """Return the few folders that would rank first, if the image is there: every video has a frame 0001."""
        role = _role(label)
        tails = (self._by_tail.get(stated[first:]) for first in range(len(stated)))
        heads = (self._by_head.get(role[:count]) for count in range(len(role), 0, -1))
        namesakes = (self._by_tail.get(label[first:]) for first in range(len(label)))
        groups = (next(filter(None, each), []) for each in (tails, heads, namesakes))
        near = next((group for group in groups if 0 < len(group) <= FEW_FOLDERS), [])
        near = [at for at in near if at.parts[-1:] == stated[-1:] or stated[-1:] not in self._by_tail]
        is_there = any(at.split in (split, None) and (at.matches(name, False) or at.matches(name, True)) for at in near)
        return near if is_there else []

    @cached_property
    def _by_stem(self) -> dict[str, list[_Folder]]:
        folders = defaultdict(list)
        for folder in self.folders:
            for stem in folder.by_stem:
                folders[stem].append(folder)
        return folders

    def unclaimed(self) -> Iterator[str]:
        """Yield the images that have no entry, in the folders where others have one."""
        claimed = defaultdict(set)
        for image in self.collector.images:
            folder, _, name = image.path.rpartition(os.sep)
            claimed[folder].add(name)
        for folder, names in claimed.items():
            for name in sorted(set(self.tree.images.get(folder, ())) - names):
                yield os.path.join(folder, name)

    def report_unclaimed(self, advice: str) -> None:
        if not any(problem.kind == "unreadable-labels" for problem in self.collector.problems):
            for path in self.unclaimed():
                self.collector.report("unlabelled-image", path, f"if it shows no object, {advice} to train on it.")


def _spellings(stated: str) -> Iterator[str]:
    yield stated
    if (plain := unquote(stated.strip()).replace("\\", "/")) != stated:  # Label Studio writes paths as URLs
        yield plain


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in folded(path).replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _role(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Return what a folder of labels and its folder of images have in common."""
    return tuple(part for part in parts if part not in LABEL_FOLDERS and part not in IMAGE_FOLDERS)


def _shared(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))
