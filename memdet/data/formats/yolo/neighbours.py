"""Telling the dataset that a `data.yaml` describes from the other datasets around it."""

import os
from collections.abc import Collection, Iterator

from memdet.data.formats.masks.files import names_masks
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.finder import IMAGE_FOLDERS
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, split_in, words_of
from memdet.data.formats.shared.tree import Tree, folded, is_within, stem_of
from memdet.data.formats.yolo.config import Config
from memdet.errors import DataError


def leave_out_neighbours(
    main: Config, configs: list[Config], images: Collection[str], tree: Tree, collector: Collector
) -> list[Config]:
    """Take the datasets that have none of the config's `images` out of the tree, and return the configs that remain."""
    homes = {_home_of(folder, tree) for folder in tree.images}
    if not main.places.get("train") or not images:
        _refuse_a_guess(configs, homes, tree)
        return configs
    folders = {os.path.dirname(image) for image in images if os.path.exists(image)}
    used = {parent for folder in folders for parent in _from_here_up(folder)}
    neighbours = homes - used if folders else set()
    if not tree.chosen:
        _refuse_rivals(main, configs, used)
        for home in sorted(neighbours & _with_labels(tree)):
            collector.report("ignored-file", home, f"{main.path} names none of its images.")

    def is_own(path: str) -> bool:
        return neighbours.isdisjoint(_from_here_up(path))

    if neighbours:
        tree.keep(is_own)
    return [config for config in configs if config is main or is_own(config.path)]


def _with_labels(tree: Tree) -> set[str]:
    """Return the folders that have text files or masks in or below them."""
    folders = set(map(os.path.dirname, [*tree.files(".txt"), *(mask.path for mask in tree.masks)]))
    return {parent for folder in folders for parent in _from_here_up(folder)}


def _home_of(folder: str, tree: Tree) -> str:
    """Return the dataset's own folder, for a folder of images such as `pets/images/train` or `pets/train/images`."""
    inside = [at for at in _from_here_up(folder) if not is_within(tree.root, at)]
    named = next((at for at in inside if folded(os.path.basename(at)) in IMAGE_FOLDERS), None)
    # A picture that strayed among the labels does not make their folder another dataset.
    named = named or next((at for at in inside if _is_for_labels(os.path.basename(at))), None)
    home = os.path.dirname(named) if named else folder
    if home in inside and split_in(os.path.basename(home)):
        home = os.path.dirname(home)
    return home


def _is_for_labels(name: str) -> bool:
    """Whether a folder's name is like `labels` or `train_masks`, and unlike the dataset `face_masks`."""
    words = words_of(name)
    return names_masks(name) and all(names_masks(at) or at in SPLIT_WORDS or FILLER.fullmatch(at) for at in words)


def _from_here_up(folder: str) -> Iterator[str]:
    yield folder
    while (parent := os.path.dirname(folder)) != folder:
        yield (folder := parent)


def _refuse_rivals(main: Config, configs: list[Config], used: set[str]) -> None:
    """Of two configs that lie equally deep and name different datasets, neither is the obvious one."""
    for other in configs:
        places = [place for place in other.places.get("train", ()) if os.path.isdir(place)]
        is_level = other.path.count(os.sep) == main.path.count(os.sep)
        is_usual = folded(stem_of(main.path)) == "data" != folded(stem_of(other.path))
        if places and is_level and not is_usual and used.isdisjoint(places):
            raise DataError(f"{main.path} and {other.path} describe two datasets. Name one, or give --data for each.")


def _refuse_a_guess(configs: list[Config], homes: set[str], tree: Tree) -> None:
    """A config whose images are not found is taken to mean those below it, unless they may be another dataset's."""
    config = next((at for at in configs if any(split == "train" for split, _ in at.lost)), None)
    if config is None or not homes:
        return
    beside = os.path.dirname(config.path)
    below = [home for home in sorted(homes & _with_labels(tree)) if home != beside and is_within(home, beside)]
    in_collection = any(folded(os.path.basename(os.path.dirname(home))) == "datasets" for home in below)
    if beside not in homes and (len(below) > 1 or in_collection):
        stated = next(entry for split, entry in config.lost if split == "train")
        where = f" under `path`, {config.base}" if config.base else ""
        advice = f"If the dataset is {below[0]}, set `path` to that."
        raise DataError(f"{config.path}: `train` is {stated}, which is not there{where}. {advice}")
