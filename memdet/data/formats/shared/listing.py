"""What the formats share in which one file lists many images: their splits, and shapes that are turned or round."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.masks import crop_box, crop_to_rle, trimmed
from memdet.data.formats.shared.class_lists import declared_order
from memdet.data.formats.shared.collector import Collector, ImageEntry, bounds
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.split_names import SPLIT_WORDS
from memdet.data.formats.shared.tree import Tree, folded

ELLIPSE_POINTS = 32
UPRIGHT_DEGREES = 0.01  # what a tool's rounding leaves of a quarter turn

Shape = tuple[Sequence[float], Any]  # a box, and a segmentation or None


class Listing:
    """One label file, as it is read."""

    def __init__(self, path: str, format: str, finder: ImageFinder, is_alone: bool) -> None:
        self.path, self.format, self.finder, self.is_alone = path, format, finder, is_alone
        self.tree, self.collector = finder.tree, finder.collector
        self._plain: dict[tuple[str, str], list[str]] = {}

    @cached_property
    def split(self) -> str | None:
        return self.tree.split_of(self.path)

    def find_image(self, spellings: Sequence[str], subset: str = "") -> str:
        """Return the image that the first of `spellings` to be found names. `subset` is its split, as stated."""
        hint = SPLIT_WORDS.get(folded(subset)) or self.split
        found = (
            self.finder.find(name, self.path, hint, any_suffix) for any_suffix in (False, True) for name in spellings
        )
        return next(filter(None, found), None) or self.finder.find_or_expect(spellings[-1], self.path, hint)

    def add_image(self, image: str, size: tuple[Any, Any] | None, subset: str = "") -> int:
        own = SPLIT_WORDS.get(folded(subset))
        if own or self.tree.chosen:
            splits: Sequence[str] = (own,) if own else ()
        else:
            splits = (self.split,) if self.split else self.tree.folder_splits(image) if self.is_alone else ()
        return self.collector.add_image(image, splits, self.path, size)

    def rectangle(self, box: Sequence[float], degrees: float, pivot: Sequence[float], place: str) -> Shape:
        """Return the upright box around a rectangle that is turned clockwise about `pivot`."""
        if not degrees % 360:
            return box, None
        if abs(math.remainder(degrees, 90)) > UPRIGHT_DEGREES:
            self._plain.setdefault(("oriented boxes", "use the upright boxes around them"), []).append(place)
        x0, y0, x1, y1 = box
        return bounds(list(_turned([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], degrees, pivot))), None

    def leave_out(self, kind: str, place: str) -> None:
        self._plain.setdefault((kind, "leave them out"), []).append(place)

    def refuse_unless_named(self) -> None:
        for (kind, outcome), places in self._plain.items():
            finding = f"the file has {kind} ({len(places):,}), of which this is the first"
            self.collector.report_unless_named(self.path, finding, self.format, outcome, places[0])


def read_listings(
    tree: Tree, collector: Collector, format: str, files: Sequence[str], read_file: Callable[[Listing], None]
) -> ImageFinder:
    collector.class_order = declared_order(tree, collector)
    finder = ImageFinder(tree, collector, has_uploads=format == "labelstudio")
    for path in files:
        with collector.reading(path):
            listing = Listing(path, format, finder, is_alone=len(files) == 1)
            read_file(listing)
            listing.refuse_unless_named()
    return finder


def painted(left: int, top: int, pixels: NDArray[np.bool_], image: ImageEntry) -> Shape:
    crop = trimmed(left, top, pixels)
    return (crop_box(crop), crop_to_rle(crop, image.height, image.width)) if crop else ((left, top, left, top), None)


def ellipse(centre: Sequence[float], radii: Sequence[float], degrees: float) -> Shape:
    (x, y), (radius_x, radius_y) = centre, radii
    angles = [math.tau * step / ELLIPSE_POINTS for step in range(ELLIPSE_POINTS)]
    points = [(x + radius_x * math.cos(angle), y + radius_y * math.sin(angle)) for angle in angles]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    reach_x, reach_y = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return [x - reach_x, y - reach_y, x + reach_x, y + reach_y], [list(_turned(points, degrees, (x, y)))]


def _turned(points: Sequence[tuple[float, float]], degrees: float, pivot: Sequence[float]) -> Iterator[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    for x, y in points:
        yield pivot[0] + (x - pivot[0]) * cos - (y - pivot[1]) * sin
        yield pivot[1] + (x - pivot[0]) * sin + (y - pivot[1]) * cos
