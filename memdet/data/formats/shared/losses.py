"""Counting what had to be changed or left out, because the format that is written cannot hold it."""

from collections import Counter
from dataclasses import dataclass

# What happened, by kind. {format} stands for the format's title.
KINDS = {
    "crowd": "Crowd regions are left out, since {format} cannot mark them",
    "mask": "Masks are left out, since {format} cannot hold them here",
    "holes-filled": "Holes in masks are filled, since {format} has only polygons",
    "holes-bridged": "Holes in masks are joined to the outline by a line of no width, since an object is one polygon",
    "parts-bridged": "Masks of several parts are joined by lines of no width, since an object is one polygon",
    "box-as-polygon": "Boxes without a mask become rectangular polygons, since one file cannot mix boxes and polygons",
    "box-from-mask": "Boxes that differ from their mask's bounds are lost, since {format} keeps only the mask",
    "hidden-pixels": "Masks lose pixels in the PNG files, where objects overlap or are too many; the XML has all",
    "angle": "Turned boxes become the upright boxes around them, since the other labels are not oriented",
    "not-a-rectangle": "Corners that form no rectangle become the smallest rectangle around them",
    "corners-clipped": "Points are moved onto the edge of the image, since Ultralytics refuses any farther out",
    "empty-class": "Classes without an object are listed, but a dataset in {format} is read without them",
    "class-name": "Classes are renamed, since {format} cannot hold their names",
    "image-name": "Images are renamed, since their names clash or would be misread",
    "image-turned": "Photos with an EXIF rotation are saved upright, since tools disagree about that tag",
    "image-resized": "Labels are scaled to their image, which has another size than they stated",
    "image-skipped": "Images that are missing or cannot be read are left out",
}


@dataclass(frozen=True)
class Loss:
    kind: str
    count: int
    example: str  # the first image or class that it happened to
    message: str


class Losses:
    def __init__(self, format_title: str) -> None:
        self._format_title = format_title
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, kind: str, example: str) -> None:
        self._counts[kind] += 1
        self._examples.setdefault(kind, example)

    def listed(self) -> list[Loss]:
        losses = []
        for kind, count in self._counts.items():
            example = self._examples[kind]
            sentence = KINDS[kind].format(format=self._format_title)
            which = f"{count:,}, such as {example}" if count > 1 else f"1: {example}"
            losses.append(Loss(kind, count, example, f"{sentence} ({which})."))
        return losses
