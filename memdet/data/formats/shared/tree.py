"""The files of a dataset, listed once, and the splits that their names imply."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from memdet.data.formats.shared.split_names import SPLIT_ADVICE, Evidence, Mark, marks_of, split_in
from memdet.data.images.decoding import IMAGE_SUFFIXES, REFUSED_SUFFIXES, images_among
from memdet.data.limits import MAX_FILES
from memdet.errors import DataError

LABEL_FOLDERS = frozenset({"annotations", "annotation", "labels", "label", "anns", "ann", "xml", "xmls", "labeltxt"})
SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"})
MASK_FOLDERS = frozenset({"segmentationclass", "segmentationobject"})  # VOC's, with PNGs named like the images
# What `predict` and `eval` write. One of these names alone may be the user's.
OUTPUT_FOLDERS = frozenset({"drawn", "report_curves", "report_images"})  # a run has the curves too
OUTPUTS = OUTPUT_FOLDERS | {"coco_images.json", "coco_results.json", "predictions.json", "detections.csv"}
RUN_FILE = re.compile(  # a run's folder may hold the user's files too
    r"config\.yaml|log\.txt|example\.jpg|(metrics|progress|plan|evaluation|trackers)\.json"
    r"|predictions|samples|tensorboard|wandb"
)


def folded(name: str) -> str:
    """Return a name as Windows and macOS compare it."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def is_within(path: str, folder: str) -> bool:
    """Whether a path is this folder, or lies below it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _own_outputs(folder: str, names: set[str]) -> set[str]:
    """Return what memdet wrote in a folder. Its drawings, and its list of images with no labels, look like data."""
    config = _head(folder, "config.yaml") if "config.yaml" in names else b""
    if b"memdet." in config and re.search(rb"(?m)^\W*format_version:", config):
        return set(filter(RUN_FILE.fullmatch, names)) | (names & OUTPUTS)
    is_ours = "coco_images.json" in names and b'"annotations": [], "images"' in _head(folder, "coco_images.json")
    return names & OUTPUTS if is_ours or len(names & OUTPUTS - OUTPUT_FOLDERS) > 1 else set()


def _head(folder: str, name: str) -> bytes:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read(1 << 20)
    except OSError:
        return b""


class MaskFile(NamedTuple):
    """A picture that holds labels."""

    path: str
    image: str | None  # None if it is missing
    words: tuple[str, ...]  # what its path says that the image's does not, such as `masks` and `cat`


class Tree:
    """Everything under a dataset's root, less hidden and system files. `chosen` is the file that the user named."""

    def __init__(self, path: str, split_rule: str = "auto") -> None:
        self.split_rule = split_rule
        self.split_doubts: dict[str, str] = {}  # messages, by path
        self._marks: dict[str, dict[str, Mark]] = {}  # by suffix; "" for the folders
        self._folder_marks: dict[str, Mark | None] = {}
        self.chosen = None if os.path.isdir(path) else path
        self.start = os.path.dirname(path) if self.chosen else path  # labels are looked for here
        self.root = self.start  # and images here
        self.images: dict[str, list[str]] = {}  # names, by folder
        self.masks: list[MaskFile] = []
        self.mask_folders: list[str] = []  # VOC's, which are listed only in the search for masks
        self._others: dict[str, list[str]] = defaultdict(list)  # paths, by suffix
        self._listed: set[str] = set()
        self._count = 0
        self.add(self.root)
        if self.chosen or not self.images:
            self._climb_out_of_labels()

    def _climb_out_of_labels(self) -> None:
        """The images of `annotations/` or `labels/train/` lie beside that folder."""
        for folder in (self.start, os.path.dirname(self.start)):
            if folded(os.path.basename(folder)) in LABEL_FOLDERS:
                self.climb_to(os.path.dirname(folder))
                return

    def climb_to(self, root: str) -> None:
        self.root = root
        self.add(root)

    def add(self, top: str) -> None:
        """List a folder and those below it, following links."""
        self._marks, self._folder_marks = {}, {}
        pending: list[tuple[str, tuple[str, ...]]] = [(top, ())]
        while pending:
            folder, above = pending.pop()
            if folder not in self._listed and (real := os.path.realpath(folder)) not in above:
                self._listed.add(folder)
                pending += [(child, (*above, real)) for child in self._list(folder)]

    def use_images(self, folder: str) -> None:
        """Look for images in this folder alone."""
        self.images = {path: names for path, names in self.images.items() if is_within(path, folder)}

    def keep(self, is_kept: Callable[[str], bool]) -> None:
        """Forget the files in all folders but these."""
        is_kept = cache(is_kept)
        self.images = {folder: names for folder, names in self.images.items() if is_kept(folder)}
        self.masks = [mask for mask in self.masks if is_kept(os.path.dirname(mask.path))]
        for paths in self._others.values():
            paths[:] = [path for path in paths if is_kept(os.path.dirname(path))]

    @property
    def folders(self) -> list[str]:
        return sorted(self._listed)

    def _list(self, folder: str) -> list[str]:
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            if folder == self.root or split_in(os.path.basename(folder)):
                raise DataError(f"{folder} cannot be listed: {error.strerror}.") from None
            return []
        self._count += len(entries)
        if self._count > MAX_FILES:
            raise DataError(f"{self.root} holds over {MAX_FILES:,} files. Name the dataset's own folder.")
        folders, images = [], []
        outputs = _own_outputs(folder, {entry.name for entry in entries})
        for entry in entries:
            name = entry.name
            suffix = name[name.rfind(".") :].lower()
            if name.startswith((".", "~$")) or name in outputs:
                continue
            if (suffix in IMAGE_SUFFIXES or suffix in REFUSED_SUFFIXES) and (entry.is_symlink() or entry.is_file()):
                images.append(name)
            elif not os.path.isdir(entry):
                self._others[suffix].append(entry.path)
            elif folded(name) in MASK_FOLDERS:
                self.mask_folders.append(entry.path)
            elif folded(name) not in SYSTEM_FOLDERS:
                folders.append(entry.path)
        if images:
            self.images[folder] = images_among(images)
        return folders

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._others.get(suffix, ()))

    def own_files(self, *suffixes: str) -> list[str]:
        """Return the files at, above or below the labels, and not those of a dataset beside them."""
        start = os.path.join(self.start, "")
        return [
            path
            for path in self.files(*suffixes)
            if path.startswith(start) or start.startswith(os.path.join(os.path.dirname(path), ""))
        ]

    def labels(self, suffix: str) -> list[str]:
        """Return the label files that the user pointed at."""
        if self.chosen:
            return [self.chosen]
        return [path for path in self.files(suffix) if path.startswith(os.path.join(self.start, ""))]

    def split_of(self, path: str) -> str | None:
        """Return the split that a folder, or a file of many images' labels, names below the root."""
        if self.split_rule == "legacy":
            return split_in(path.removeprefix(self.root))
        suffix = os.path.splitext(path)[1].lower()
        if path in self._listed or suffix not in self._others:
            mark = self._folder_mark(path)
            return mark.split if mark else None
        if suffix not in self._marks:
            self._marks[suffix] = marks_of(self._others[suffix], are_files=True)
        folder, file = self._folder_mark(os.path.dirname(path)), self._marks[suffix].get(path)
        if not file or self.split_rule == "folders":
            return self._trusted(folder)
        if not folder or self.split_rule == "files":
            return self._trusted(file)
        mark = folder if folder.evidence > file.evidence else file
        if folder.split != file.split and folder.evidence > file.evidence > Evidence.DOUBTFUL:
            self._doubt(
                path, f"its name says {file.split}, but it is read as {folder.split}, as it lies in {folder.path}."
            )
        return self._trusted(mark)

    def _folder_mark(self, folder: str) -> Mark | None:
        """Of the names on the way from the root, the one with the best evidence counts, and of equals the last."""
        if folder not in self._folder_marks:
            parent = os.path.dirname(folder)
            if parent == folder or os.path.join(self.root, "").startswith(os.path.join(folder, "")):
                return None
            if "" not in self._marks:
                with_images = {*self.images, *map(os.path.dirname, self.images)}
                self._marks[""] = marks_of(self._listed - {self.root}, are_files=False, with_images=with_images)
            own = (self._marks[""] if folder in self._listed else marks_of([folder], are_files=False)).get(folder)
            marks = filter(None, (own, self._folder_mark(parent)))
            self._folder_marks[folder] = max(marks, key=lambda mark: mark.evidence, default=None)
        return self._folder_marks[folder]

    def _trusted(self, mark: Mark | None) -> str | None:
        if mark and mark.evidence == Evidence.DOUBTFUL and mark.split != "train":
            self._doubt(mark.path, f"it is read as the {mark.split} split, though its name may mean something else.")
        return mark.split if mark else None

    def _doubt(self, path: str, message: str) -> None:
        if self.split_rule == "auto" and path != self.chosen:
            self.split_doubts[path] = f"{message} {SPLIT_ADVICE}"

    def splits_with_folders(self) -> set[str | None]:
        return set(map(self.split_of, self._listed))

    def folder_splits(self, label_file: str) -> tuple[str, ...]:
        folder = os.path.dirname(label_file)
        split = self.split_of(folder) if self.split_rule == "legacy" else self._trusted(self._folder_mark(folder))
        return (split,) if split else ()
