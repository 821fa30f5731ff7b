"""Finding the image that a label means. The path that it states may be another machine's, or only a name."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import unquote

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.folder_search import FolderSearch
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.uploads import UPLOAD_PREFIX, OtherNames


class ImageFinder:
    """Looks in the likeliest folders first, and never borrows a namesake from another split or a sibling folder."""

    def __init__(self, tree: Tree, collector: Collector, has_uploads: bool = False) -> None:
        self.tree = tree
        self.collector = collector
        self._search = FolderSearch(tree)
        self._tries_other_names = has_uploads or not collector.options.literal_labels
        self._upload_prefixes: dict[str, str] = {}  # by image: the prefix of the upload that it was taken for

    def find(self, stated: str, label_file: str, split: str | None, any_suffix: bool = False) -> str | None:
        """Return the image that the `stated` path means, or None. With `any_suffix`, the path may lack its suffix."""
        stated = stated.replace("\\", "/")
        found = self._find_by_name(stated, label_file, split, any_suffix)
        if found or not self._tries_other_names:
            return found
        return self._find_by_other_name(stated, label_file, split, any_suffix)

    def find_or_expect(self, stated: str, label_file: str, split: str | None) -> str:
        """Return the image, or else the path where it should have been, which the checks then report."""
        if found := self.find(stated, label_file, split):
            return found
        return os.path.normpath(os.path.join(os.path.dirname(label_file), stated.replace("\\", "/")))

    def for_label_file(self, label_file: str, stated: str = "") -> str:
        """Return the image of a file that labels one image, or else the path where it should have been.

        The label file's own name counts most, since the name `stated` in it goes stale when files are renamed.
        """
        folder = os.path.dirname(label_file)
        split = self.tree.split_of(folder)
        stem = stem_of(label_file)
        stated_name = stated.replace("\\", "/").rpartition("/")[2]
        names_agree = folded(stem_of(stated_name)) == folded(stem)

        found = None
        if names_agree:
            found = self.find(stated_name, label_file, split)
        if not found:
            found = self.find(stem, label_file, split, any_suffix=True)
        if not found and stated:
            found = self.find(stated, label_file, split)
        if found:
            return found
        return os.path.join(folder, stated_name if names_agree else f"{stem}.jpg")

    def unclaimed(self) -> Iterator[str]:
        """Yield the images that the collector lacks, from the folders of which it has others."""
        claimed = defaultdict(set)
        for image in self.collector.images:
            folder, _, name = image.path.rpartition(os.sep)
            claimed[folder].add(name)
        for folder, names in claimed.items():
            for name in sorted(set(self.tree.images.get(folder, ())) - names):
                yield os.path.join(folder, name)

    def report_unclaimed(self, advice: str) -> None:
        """Warn of the images that have no labels. `advice` says how to mark one as showing no object."""
        if any(problem.kind == "unreadable-labels" for problem in self.collector.problems):
            return  # their labels may be in the file that cannot be read
        for path in self.unclaimed():
            self.collector.report("unlabelled-image", path, f"if it shows no object, {advice} to train on it.")

    def _find_by_name(self, stated: str, label_file: str, split: str | None, any_suffix: bool = False) -> str | None:
        label_folder = label_file.rpartition(os.sep)[0]
        unescaped = unquote(stated.strip()).replace("\\", "/")  # Label Studio writes paths as URLs
        for spelling in dict.fromkeys([stated, unescaped]):
            folder, _, name = spelling.rpartition("/")
            if _may_lead_outside(folder):
                path = os.path.normpath(os.path.join(label_folder, spelling))
                if os.path.isfile(path):
                    return path
            for tier in self._search.tiers(folder, label_folder, split, name):
                found = [path for candidate in tier for path in candidate.matches(name, any_suffix)]
                if found:
                    self._report_if_several(stated, found, label_file)
                    return found[0]
        return None

    def _find_by_other_name(self, stated: str, label_file: str, split: str | None, any_suffix: bool) -> str | None:
        """Find an image whose name differs by an upload's prefix, or by characters that cannot be seen."""
        folder, slash, name = unquote(stated).replace("\\", "/").rpartition("/")
        if not any_suffix and "." not in name:
            return None
        found = []
        for other in self._other_names.of(name):
            if path := self._find_by_name(folder + slash + other, label_file, split):
                found.append(path)
        if not found:
            return None
        self._report_if_several(stated, found, label_file)
        prefix = UPLOAD_PREFIX.match(name)
        if prefix and len(found) == 1:
            first_prefix = self._upload_prefixes.setdefault(found[0], prefix[0])
            if first_prefix != prefix[0]:
                finding = f"the uploads {first_prefix}* and {name} both lead to {found[0]}."
                self.collector.report("ambiguous-image", label_file, f"{finding} Use Label Studio's copies of them.")
        return found[0]

    def _report_if_several(self, stated: str, found: list[str], label_file: str) -> None:
        if len(found) > 1:
            message = f"{stated} could be {found[0]} or {found[1]}. Remove or rename one."
            self.collector.report("ambiguous-image", label_file, message)

    @cached_property
    def _other_names(self) -> OtherNames:
        return OtherNames(name for folder in self._search.folders for name in folder.names)


def _may_lead_outside(folder: str) -> bool:
    """Whether a stated folder is absolute or starts above the labels, so that the tree may not have listed it."""
    if folder.startswith("//"):
        return False  # a network share that is gone takes long to answer
    has_drive = folder[1:2] == ":"
    return has_drive or folder.startswith(("/", ".."))
