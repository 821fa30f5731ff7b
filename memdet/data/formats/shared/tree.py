"""The files of a dataset, which are listed once, and the splits that their paths imply."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from memdet.data.formats.shared.own_outputs import own_outputs
from memdet.data.formats.shared.split_names import SPLIT_ADVICE, Evidence, Mark, marks_of, split_in
from memdet.data.images.decoding import IMAGE_SUFFIXES, REFUSED_SUFFIXES, images_among
from memdet.data.limits import MAX_FILES
from memdet.errors import DataError

LABEL_FOLDERS = frozenset({"annotations", "annotation", "labels", "label", "anns", "ann", "xml", "xmls", "labeltxt"})
SYSTEM_FOLDERS = frozenset({"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"})
MASK_FOLDERS = frozenset({"segmentationclass", "segmentationobject"})  # VOC's, with PNGs named like the images
HIDDEN_PREFIXES = (".", "~$")  # the second is for Excel's lock files


def folded(name: str) -> str:
    """Return a name in the form in which Windows and macOS compare it."""
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFC", name).casefold()


def stem_of(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def is_within(path: str, folder: str) -> bool:
    """Whether a path is this folder, or lies below it."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


class MaskFile(NamedTuple):
    """A picture that holds labels."""

    path: str
    image: str | None  # None if it is missing
    words: tuple[str, ...]  # what its path says that the image's does not, such as `masks` and `cat`


class Tree:
    """Everything in a dataset, but for hidden files, system files and memdet's own outputs.

    The user names either a folder or one file, which is then `chosen`. Labels are looked for in `start`, which is that
    folder or the file's. Images are looked for in `root`, which lies higher if `start` is a folder such as `labels`.
    """

    def __init__(self, path: str, split_rule: str = "auto") -> None:
        self.chosen: str | None = None
        self.start = path
        if not os.path.isdir(path):
            self.chosen = path
            self.start = os.path.dirname(path)
        self.root = self.start
        self.images: dict[str, list[str]] = {}  # their names, by folder
        self.masks: list[MaskFile] = []
        self.mask_folders: list[str] = []  # VOC's, which are listed only in the search for masks
        self.split_rule = split_rule  # dataloader.dataset.splits
        self.split_doubts: dict[str, str] = {}  # warnings, by path

        self._other_files: dict[str, list[str]] = defaultdict(list)  # their paths, by suffix
        self._folders: set[str] = set()
        self._own_outputs: set[str] = set()
        self._entry_count = 0
        self._forget_marks()
        self.add(self.root)
        if self.chosen or not self.images:
            self._climb_out_of_labels()

    @property
    def folders(self) -> list[str]:
        return sorted(self._folders)

    def files(self, *suffixes: str) -> list[str]:
        """Return all files of these suffixes, which must not be those of images."""
        return sorted(path for suffix in suffixes for path in self._other_files.get(suffix, ()))

    def own_files(self, *suffixes: str) -> list[str]:
        """Return the files that lie at, above or below the labels, and not those of a dataset beside them."""
        files = self.files(*suffixes)
        return [path for path in files if is_within(path, self.start) or is_within(self.start, os.path.dirname(path))]

    def labels(self, suffix: str) -> list[str]:
        """Return the files of this suffix that the user pointed at. A chosen file is returned whatever its suffix."""
        if self.chosen:
            return [self.chosen]
        prefix = os.path.join(self.start, "")
        return [path for path in self.files(suffix) if path.startswith(prefix)]

    def add(self, top: str) -> None:
        """List a folder and all folders below it. Links are followed, unless they lead back up."""
        self._forget_marks()
        pending: list[tuple[str, tuple[str, ...]]] = [(top, ())]  # each folder with the real paths of those above it
        while pending:
            folder, above = pending.pop()
            if folder in self._folders:
                continue
            real_path = os.path.realpath(folder)
            if real_path not in above:
                self._folders.add(folder)
                pending += [(child, (*above, real_path)) for child in self._list(folder)]

    def climb_to(self, root: str) -> None:
        self.root = root
        self.add(root)

    def use_images(self, folder: str) -> None:
        """Look for images in this folder alone."""
        self.images = {path: names for path, names in self.images.items() if is_within(path, folder)}

    def keep(self, is_kept: Callable[[str], bool]) -> None:
        """Forget the files in all folders but those for which `is_kept` is true."""
        is_kept = cache(is_kept)
        self.images = {folder: names for folder, names in self.images.items() if is_kept(folder)}
        self.masks = [mask for mask in self.masks if is_kept(os.path.dirname(mask.path))]
        for paths in self._other_files.values():
            paths[:] = [path for path in paths if is_kept(os.path.dirname(path))]

    def split_of(self, path: str) -> str | None:
        """Return the split that the path of a folder, or of a file with many images' labels, names below the root."""
        if self.split_rule == "any-word":
            return split_in(path.removeprefix(self.root))
        suffix = os.path.splitext(path)[1].lower()
        if path not in self._folders and suffix in self._other_files:
            return self._accept(self._mark_of_file(path, suffix))
        mark = self._mark_of_folder(path)
        return mark.split if mark else None

    def folder_splits(self, file: str) -> tuple[str, ...]:
        """Return the split that a file's folders name, or none. The file's own name is not looked at."""
        folder = os.path.dirname(file)
        if self.split_rule == "any-word":
            split = self.split_of(folder)
        else:
            split = self._accept(self._mark_of_folder(folder))
        return (split,) if split else ()

    def splits_with_folders(self) -> set[str | None]:
        return set(map(self.split_of, self._folders))

    def _climb_out_of_labels(self) -> None:
        """The images of `annotations/` or `labels/train/` lie beside that folder."""
        for folder in (self.start, os.path.dirname(self.start)):
            if folded(os.path.basename(folder)) in LABEL_FOLDERS:
                self.climb_to(os.path.dirname(folder))
                return

    def _list(self, folder: str) -> list[str]:
        """Note the files of one folder, and return the folders in it."""
        entries = self._entries(folder)
        self._own_outputs |= own_outputs(folder, {entry.name for entry in entries})
        folders = []
        images = []
        for entry in entries:
            name = entry.name
            if name.startswith(HIDDEN_PREFIXES) or entry.path in self._own_outputs:
                continue
            suffix = name[name.rfind(".") :].lower()
            is_named_as_image = suffix in IMAGE_SUFFIXES or suffix in REFUSED_SUFFIXES
            if is_named_as_image and (entry.is_symlink() or entry.is_file()):  # a broken link is reported later
                images.append(name)
            elif not os.path.isdir(entry):
                self._other_files[suffix].append(entry.path)
            elif folded(name) in MASK_FOLDERS:
                self.mask_folders.append(entry.path)
            elif folded(name) not in SYSTEM_FOLDERS:
                folders.append(entry.path)
        if images:
            self.images[folder] = images_among(images)
        return folders

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            if folder == self.root or split_in(os.path.basename(folder)):
                raise DataError(f"{folder} cannot be listed: {error.strerror}.") from None
            return []
        self._entry_count += len(entries)
        if self._entry_count > MAX_FILES:
            raise DataError(f"{self.root} holds over {MAX_FILES:,} files. Name the dataset's own folder.")
        return entries

    def _forget_marks(self) -> None:
        """A name is judged by those beside it, so new files can change every verdict."""
        self._marks_of_file_names: dict[str, dict[str, Mark]] = {}  # by suffix, and then by path
        self._marks_of_folder_names: dict[str, Mark] | None = None
        self._best_marks_of_folders: dict[str, Mark | None] = {}

    def _mark_of_file(self, path: str, suffix: str) -> Mark | None:
        """Choose between what a file's name says and what its folders say."""
        if suffix not in self._marks_of_file_names:
            self._marks_of_file_names[suffix] = marks_of(self._other_files[suffix], are_files=True)
        of_file = self._marks_of_file_names[suffix].get(path)
        of_folder = self._mark_of_folder(os.path.dirname(path))
        if not of_file or self.split_rule == "folders":
            return of_folder
        if not of_folder or self.split_rule == "files" or of_file.evidence >= of_folder.evidence:
            return of_file
        if of_folder.split != of_file.split and of_file.evidence > Evidence.DOUBTFUL:
            finding = f"its name says {of_file.split}, but it is read as {of_folder.split}"
            self._doubt(path, f"{finding}, as it lies in {of_folder.path}.")
        return of_folder

    def _mark_of_folder(self, folder: str) -> Mark | None:
        """Of the names on the way from the root, the one with the best evidence counts, and of equals the last."""
        if folder not in self._best_marks_of_folders:
            parent = os.path.dirname(folder)
            if parent == folder or is_within(self.root, folder):
                return None
            marks = filter(None, (self._mark_of_folder_name(folder), self._mark_of_folder(parent)))
            self._best_marks_of_folders[folder] = max(marks, key=lambda mark: mark.evidence, default=None)
        return self._best_marks_of_folders[folder]

    def _mark_of_folder_name(self, folder: str) -> Mark | None:
        if self._marks_of_folder_names is None:
            with_images = {*self.images, *map(os.path.dirname, self.images)}
            below_root = self._folders - {self.root}
            self._marks_of_folder_names = marks_of(below_root, are_files=False, with_images=with_images)
        if folder in self._folders:
            return self._marks_of_folder_names.get(folder)
        return marks_of([folder], are_files=False).get(folder)

    def _accept(self, mark: Mark | None) -> str | None:
        """Return a mark's split, and warn if a doubtful name keeps images out of training."""
        if mark is None:
            return None
        if mark.evidence == Evidence.DOUBTFUL and mark.split != "train":
            self._doubt(mark.path, f"it is read as the {mark.split} split, though its name may mean something else.")
        return mark.split

    def _doubt(self, path: str, message: str) -> None:
        if self.split_rule == "auto" and path != self.chosen:
            self.split_doubts[path] = f"{message} {SPLIT_ADVICE}"
