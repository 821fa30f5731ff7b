"""The problems that reading and checking a dataset can find, and how they are worded.

docs/problems.md explains each kind to the user, and a test holds that page to KINDS.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from memdet.errors import DataError

Severity = Literal["error", "warning", "repaired"]
LISTED_IN_AN_ERROR = 100
PROBLEMS_PAGE = "docs/problems.md"

# Each kind's severity and title. An error stops training, a warning deserves a look, and a repair is made in memory.
KINDS: dict[str, tuple[Severity, str]] = {
    "unreadable-labels": ("error", "label files that cannot be read"),
    "bad-label": ("error", "labels that cannot be read"),
    "unsupported-label": ("error", "labels of a kind that memdet does not train on"),
    "over-limit": ("error", "images beyond memdet's limits"),
    "labelled-twice": ("error", "images with labels in two files"),
    "two-class-lists": ("error", "lists of class names that contradict each other"),
    "ambiguous-image": ("error", "labels that fit several images"),
    "missing-image": ("error", "missing images"),
    "bad-image": ("error", "images that cannot be read"),
    "wrong-size": ("error", "images whose size does not fit their labels"),
    "bands": ("error", "images whose bands must be chosen"),
    "no-common-class": ("error", "splits that have no class in common"),
    "mostly-crowd": ("error", "datasets that are mostly crowd regions"),
    "nothing-to-learn": ("error", "datasets with nothing to train on"),
    "code-page": ("warning", "files that are not UTF-8"),
    "ignored-file": ("warning", "files that were not read"),
    "unlabelled-image": ("warning", "images that no label file mentions, left out"),
    "no-label-file": ("warning", "images without a label file, taken as background"),
    "not-in-a-split": ("warning", "labelled images that belong to no split, left out"),
    "missing-split": ("warning", "splits whose images are not where the dataset says"),
    "unclear-split": ("warning", "splits that could be read another way"),
    "not-validated": ("warning", "joined datasets that no validation image comes from"),
    "named-like-a-split": ("warning", "joined datasets that train, though their names say otherwise"),
    "class-not-labelled": ("warning", "joined datasets that lack a class"),
    "replaced-split": ("warning", "splits that another dataset replaces"),
    "several-annotations": ("warning", "images that were annotated several times, of which one is used"),
    "listed-twice": ("warning", "images listed twice in one split"),
    "in-two-splits": ("warning", "identical images in two splits"),
    "look-alike": ("warning", "images that look like one in another split, which flatter the scores"),
    "read-as-plain": ("warning", "keypoints or lines, read as plain labels or left out as asked"),
    "crowd": ("warning", "crowd regions, which are neither trained on nor scored"),
    "unnamed-classes": ("warning", "classes known only by number"),
    "unclear-masks": ("warning", "masks whose values could be read another way"),
    "similar-classes": ("warning", "class names that differ only in case, punctuation or the form of a letter"),
    "numbered-classes": ("warning", "class names that seem to number the objects of one class"),
    "unused-class-list": ("warning", "lists of class names that differ from the one used"),
    "untrained-class": ("warning", "classes with no training object"),
    "repeated-object": ("warning", "objects labelled twice with the same box"),
    "unclear-orientation": ("warning", "photos whose labels may be for the upright or for the stored pixels"),
    "unread-bands": ("warning", "images with pages, frames or bands that are not read"),
    "levels": ("warning", "images that dataloader.dataset.levels does not suit"),
    "orientation-from-labels": ("repaired", "photos whose boxes, and not their stated size, show which way is up"),
    "stored-orientation": ("repaired", "images labelled without their EXIF rotation, whose labels are turned upright"),
    "resized-image": ("repaired", "images resized after labelling, scaled back to their labels"),
    "size-from-image": ("repaired", "image sizes missing from the labels, read from the image"),
    "reversed-box": ("repaired", "boxes with reversed corners, sorted"),
    "clipped-box": ("repaired", "boxes that reach outside their image, clipped"),
    "empty-box": ("repaired", "boxes with no area inside their image, left out of training"),
    "box-from-mask": ("repaired", "missing boxes, taken from the mask"),
    "bad-mask": ("repaired", "unusable masks or polygons, dropped while their boxes are kept"),
    "rescaled-shape": ("repaired", "polygons or boxes that were not resized with their image, scaled to fit"),
    "hole": ("repaired", "objects with a hole drawn in them, cut out of their masks"),
    "joined-rows": ("repaired", "YOLO rows with no line break between them, read as separate boxes"),
    "parent-category": ("repaired", "unused parent categories, dropped"),
}
# With these, some labels could not be read, so the records would not be what the user labelled.
LABEL_ERRORS = frozenset(
    {"unreadable-labels", "bad-label", "unsupported-label", "over-limit", "labelled-twice", "two-class-lists"}
)
# These concern one image each, which `skip_bad_images` can leave out.
IMAGE_ERRORS = frozenset({"missing-image", "bad-image", "wrong-size"})
ARCHIVES: dict[str, str] = {}  # the zip that each folder in the cache was unpacked from


def in_archives(message: str) -> str:
    """Name files by where the user has them, since a correction in the cache would be lost."""
    for folder, archive in ARCHIVES.items():
        message = message.replace(folder, archive)
    return message


@dataclass(frozen=True, slots=True)
class Problem:
    """One finding about one file. Its message follows the file's name, so it begins in lower case."""

    kind: str  # a key of KINDS
    file: str
    message: str
    place: str = ""  # within the file: "line 3", or "annotations[17]"

    @property
    def severity(self) -> Severity:
        return KINDS[self.kind][0]

    @property
    def line(self) -> int | None:
        if not self.place.startswith("line "):
            return None
        return int(self.place.removeprefix("line "))

    def __str__(self) -> str:
        where = self.file
        if self.place:
            where += f", {self.place}"
        return in_archives(f"{where}: {self.message}")


class LabelError(Exception):
    """Raised by a reader for one file or label. Whoever knows the file turns it into a Problem and reads on."""

    def __init__(self, message: str, kind: str = "bad-label", place: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.place = place


def by_kind(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    """Group problems by their kind, in the order of KINDS, which has the errors first."""
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.kind].append(problem)
    return {kind: groups[kind] for kind in KINDS if kind in groups}


def heading(kind: str, count: int) -> str:
    _, title = KINDS[kind]
    return f"{title[0].upper()}{title[1:]} ({count:,})"


def stopping_errors(problems: Iterable[Problem], skip_bad_images: bool) -> list[Problem]:
    """Return the errors, without those whose image will be left out."""
    errors = [problem for problem in problems if problem.severity == "error"]
    if skip_bad_images:
        return [error for error in errors if error.kind not in IMAGE_ERRORS]
    return errors


def refuse(source: str, errors: Iterable[Problem]) -> None:
    """Raise one DataError that lists `errors`, if there are any."""
    groups = by_kind(errors)
    if not groups:
        return
    lines = [f"{source} cannot be used as it is."]
    for kind, group in groups.items():
        lines.append(f"{heading(kind, len(group))}:")
        lines += [f"  {problem}" for problem in group[:LISTED_IN_AN_ERROR]]
        if len(group) > LISTED_IN_AN_ERROR:
            lines.append(f"  and {len(group) - LISTED_IN_AN_ERROR:,} more, which `memdet check --all` lists")
    if IMAGE_ERRORS & groups.keys():
        lines.append("To go on without these images, set dataloader.dataset.skip_bad_images=True.")
    raise DataError("\n".join(lines))
