"""What the formats share in which one file lists many images: CVAT, Label Studio, Create ML and CSV."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from memdet.data.formats.shared.class_lists import declared_order
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.split_names import SPLIT_WORDS
from memdet.data.formats.shared.tree import Tree, folded


class Listing:
    """One such label file, while it is being read. `is_alone` says that the dataset has no other."""

    def __init__(self, path: str, format: str, finder: ImageFinder, is_alone: bool) -> None:
        self.path = path
        self.format = format
        self.finder = finder
        self.is_alone = is_alone
        self.tree = finder.tree
        self.collector = finder.collector
        self._left_out: dict[str, list[str]] = defaultdict(list)  # the places of each kind of shape

    @cached_property
    def split(self) -> str | None:
        """The split that the file's own path names."""
        return self.tree.split_of(self.path)

    def find_image(self, spellings: Sequence[str], subset: str = "") -> str:
        """Return the image that one of `spellings` names, the first if possible. `subset` is its stated split."""
        split = SPLIT_WORDS.get(folded(subset)) or self.split
        for any_suffix in (False, True):
            for name in spellings:
                if path := self.finder.find(name, self.path, split, any_suffix):
                    return path
        return self.finder.find_or_expect(spellings[-1], self.path, split)

    def add_image(self, image: str, size: tuple[Any, Any] | None, subset: str = "") -> int:
        return self.collector.add_image(image, self._splits_of(image, subset), self.path, size)

    def leave_out(self, kind: str, place: str) -> None:
        """Note a shape of a kind that memdet does not train on, such as "keypoints"."""
        self._left_out[kind].append(place)

    def report_left_out(self) -> None:
        for kind, places in self._left_out.items():
            finding = f"the file has {kind} ({len(places):,}), of which this is the first"
            self.collector.report_unless_named(self.path, finding, self.format, "leave them out", places[0])

    def _splits_of(self, image: str, subset: str) -> Sequence[str]:
        if stated := SPLIT_WORDS.get(folded(subset)):
            return (stated,)
        if self.tree.chosen:
            return ()  # a file that the user named is trained on, whatever it is called
        if self.split:
            return (self.split,)
        if self.is_alone:
            return self.tree.folder_splits(image)
        return ()


def read_listings(
    tree: Tree, collector: Collector, format: str, files: Sequence[str], read_file: Callable[[Listing], None]
) -> ImageFinder:
    """Call `read_file` on each of the files, and return the finder, which knows the images that none has named."""
    collector.class_order = declared_order(tree, collector)
    finder = ImageFinder(tree, collector, has_uploads=format == "labelstudio")
    for path in files:
        with collector.reading(path):
            listing = Listing(path, format, finder, is_alone=len(files) == 1)
            read_file(listing)
            listing.report_left_out()
    return finder
