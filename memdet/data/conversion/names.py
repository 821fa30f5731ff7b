"""Naming the images of a converted dataset.

All images of a split go into one folder, since many tools do not look below it. Each needs a stem of its own there,
because its label file has the same stem.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from memdet.data.formats.shared.class_lists import is_list_name
from memdet.data.formats.shared.tree import folded
from memdet.data.images.decoding import IMAGE_SUFFIXES

# Windows forbids these characters, XML forbids control characters, and a lone surrogate is a byte that was no UTF-8.
# A leading dot or `~$` hides a file, and a space at either end is lost in a list of names.
UNSAFE = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|^[.\s]|^~(?=\$)|\s$')
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
LONGEST_STEM_BYTES = 200  # file systems allow 255, and a suffix and a number may follow


def distinct_names(paths: Sequence[str], allow_spaces: bool) -> list[str]:
    """Return a file name for each image. It is the image's own, unless that clashes with another or is unsafe."""
    own_stems = [PurePath(path).stem for path in paths]
    stems = [_safe(stem, allow_spaces) for stem in own_stems]
    counts = Counter(map(folded, stems))
    taken = {stem for stem, count in counts.items() if count == 1}
    root = _common_folder(paths)

    names = []
    next_numbers: Counter[str] = Counter()
    for path, stem in zip(paths, stems, strict=True):
        if counts[folded(stem)] > 1:
            with_folders = _safe(_with_folders(path, root), allow_spaces)
            stem = with_folders
            while folded(stem) in taken:
                next_numbers[with_folders] += 1
                stem = f"{with_folders}_{next_numbers[with_folders] + 1}"
            taken.add(folded(stem))
        names.append(stem + PurePath(path).suffix)
    return names


def _safe(stem: str, allow_spaces: bool) -> str:
    stem = UNSAFE.sub("_", stem)
    shortened = stem.encode()[-LONGEST_STEM_BYTES:].decode(errors="ignore")
    stem = UNSAFE.sub("_", shortened)  # it may start with a dot now
    start, ending = os.path.splitext(stem)
    if ending.lower() in IMAGE_SUFFIXES:  # the stem of `a.jpg.png` would be taken for the name of another image
        stem = f"{start}_{ending[1:]}"
    if not allow_spaces:
        stem = re.sub(r"\s", "_", stem)
    if WINDOWS_DEVICE.match(stem) or is_list_name(f"{stem}.txt"):  # the labels of `classes.jpg` would be `classes.txt`
        stem = f"_{stem}_image"
    return stem


def _common_folder(paths: Sequence[str]) -> str | None:
    try:
        return os.path.commonpath([os.path.dirname(path) for path in paths])
    except ValueError:  # they lie on several drives
        return None


def _with_folders(path: str, root: str | None) -> str:
    """Return `day1_a` for `day1/a.jpg`."""
    file = PurePath(path)
    folders = file.parent.relative_to(root or file.anchor).parts
    return "_".join([*folders, file.stem])
