"""The images of each split, from the *places* that a YOLO config names: folders of images, or text files of paths."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.split_names import split_in
from memdet.data.formats.shared.text import read_lines
from memdet.data.formats.shared.tree import Tree, is_within
from memdet.data.formats.yolo.config import Config

ROBOFLOW_TEST_ENTRY = "../test/images"  # Roboflow writes it whether or not there is a test split


@dataclass
class DeclaredSplits:
    """The splits of each image that a config places."""

    by_image: dict[str, list[str]] = field(default_factory=dict)
    filled: set[str] = field(default_factory=set)  # the splits that have any image

    def splits_of(self, image: str, by_folder: Sequence[str]) -> list[str]:
        """Return an image's splits. Its folder's name counts only for a split that the config leaves empty."""
        return self.by_image.get(image) or [split for split in by_folder if split not in self.filled]


def declared_splits(config: Config, finder: ImageFinder) -> DeclaredSplits:
    declared = DeclaredSplits()
    for split, places in config.places.items():
        images = [image for place in places for image in _images_at(place, finder)]
        for image in dict.fromkeys(images):
            declared.by_image.setdefault(image, []).append(split)
            declared.filled.add(split)
    return declared


def add_outside_places(config: Config, tree: Tree, twin_names: Sequence[str] = ("labels",)) -> None:
    """Add to the tree the folders that a config names outside its own.

    With `images/train` come its twins, which have one of `twin_names` in the place of `images`.
    """
    for places in config.places.values():
        for place in places:
            for folder in _with_twins(place, twin_names):
                if os.path.isdir(folder) and not tree.root.startswith(os.path.join(folder, "")):
                    tree.add(folder)


def report_missing_places(configs: list[Config], main: Config, collector: Collector) -> None:
    """Warn of each place that gave no images, unless a folder that is named after the split made up for it."""
    config = main
    if not any(each is main for each in configs):
        config = next((each for each in configs if each.lost), main)

    filled = {split for image in collector.images for split in image.splits or ("train",)}
    missing = list(config.lost)
    for split, places in config.places.items():
        if split not in filled:
            missing += [(split, place) for place in places]

    for split, entry in missing:
        means_that_folder = split == "train" or split_in(entry) == split
        is_made_up_for = split in filled and not config.places[split] and means_that_folder
        has_its_own_error = split == "train" and split not in filled
        if not is_made_up_for and not has_its_own_error and entry != ROBOFLOW_TEST_ENTRY:
            collector.report("missing-split", config.path, f"`{split}` is {entry}, but no images are there.")


def _images_at(place: str, finder: ImageFinder) -> list[str]:
    images = []
    if os.path.isdir(place):
        for folder, names in finder.tree.images.items():
            if is_within(folder, place):
                images += [os.path.join(folder, name) for name in names]
        return images
    with finder.collector.reading(place):
        for _, line in read_lines(place, finder.collector):
            images.append(finder.find_or_expect(line.strip('"'), place, None))
    return images


def _with_twins(place: str, twin_names: Sequence[str]) -> list[str]:
    folder = place
    if os.path.isfile(place):
        folder = os.path.dirname(place)
    above, found, below = os.path.join(folder, "").rpartition(f"{os.sep}images{os.sep}")
    if not found:
        return [folder]
    return [folder, *(os.path.normpath(os.path.join(above, name, below)) for name in twin_names)]
