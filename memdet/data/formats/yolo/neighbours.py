"""Telling the dataset that a `data.yaml` describes from the other datasets that lie around it.

A dataset's *home* is its own top folder: `pets`, for images in `pets/images/train` or `pets/train/images`.
"""

import os
from collections.abc import Collection, Iterable, Iterator

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.folder_search import IMAGE_FOLDERS
from memdet.data.formats.shared.mask_names import names_masks
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, split_in, words_of
from memdet.data.formats.shared.tree import Tree, folded, is_within, stem_of
from memdet.data.formats.yolo.config import Config
from memdet.errors import DataError


def leave_out_neighbours(
    main: Config, configs: list[Config], images: Collection[str], tree: Tree, collector: Collector
) -> list[Config]:
    """Take out of the tree the datasets that have none of the main config's `images`, and return the other configs."""
    homes = {_home_of(folder, tree) for folder in tree.images}
    if not main.places.get("train") or not images:
        _refuse_a_guess(configs, homes, tree)
        return configs

    used = _with_parents({os.path.dirname(image) for image in images if os.path.exists(image)})
    neighbours = homes - used if used else set()
    if not tree.chosen:
        _refuse_rivals(main, configs, used)
        for home in sorted(neighbours & _folders_with_labels(tree)):
            collector.report("ignored-file", home, f"{main.path} names none of its images.")

    def is_own(path: str) -> bool:
        return neighbours.isdisjoint(_from_here_up(path))

    if neighbours:
        tree.keep(is_own)
    return [config for config in configs if config is main or is_own(config.path)]


def _folders_with_labels(tree: Tree) -> set[str]:
    """Return the folders that have text files or masks in or below them."""
    files = [*tree.files(".txt"), *(mask.path for mask in tree.masks)]
    return _with_parents(set(map(os.path.dirname, files)))


def _home_of(folder: str, tree: Tree) -> str:
    below_root = [each for each in _from_here_up(folder) if not is_within(tree.root, each)]
    named = [each for each in below_root if folded(os.path.basename(each)) in IMAGE_FOLDERS]
    # A picture that has strayed among the labels does not make their folder another dataset.
    named += [each for each in below_root if _is_for_labels(os.path.basename(each))]
    home = folder
    if named:
        home = os.path.dirname(named[0])
    if home in below_root and split_in(os.path.basename(home)):
        home = os.path.dirname(home)
    return home


def _is_for_labels(name: str) -> bool:
    """Whether a folder's name is like `labels` or `train_masks`, and unlike that of the dataset `face_masks`."""
    if not names_masks(name):
        return False
    return all(names_masks(word) or word in SPLIT_WORDS or FILLER.fullmatch(word) for word in words_of(name))


def _with_parents(folders: Iterable[str]) -> set[str]:
    return {parent for folder in folders for parent in _from_here_up(folder)}


def _from_here_up(path: str) -> Iterator[str]:
    yield path
    while os.path.dirname(path) != path:
        path = os.path.dirname(path)
        yield path


def _refuse_rivals(main: Config, configs: list[Config], used: set[str]) -> None:
    """Of two configs that lie equally deep and describe different datasets, neither is the obvious one."""
    for other in configs:
        folders = [place for place in other.places.get("train", ()) if os.path.isdir(place)]
        is_another_dataset = bool(folders) and used.isdisjoint(folders)
        is_equally_deep = other.path.count(os.sep) == main.path.count(os.sep)
        main_is_usual = folded(stem_of(main.path)) == "data" and folded(stem_of(other.path)) != "data"
        if is_another_dataset and is_equally_deep and not main_is_usual:
            raise DataError(f"{main.path} and {other.path} describe two datasets. Name one, or give --data for each.")


def _refuse_a_guess(configs: list[Config], homes: set[str], tree: Tree) -> None:
    """A config whose images are not found is taken to mean those below it, unless they may be another dataset's."""
    config = next((config for config in configs if _lost_train_entry(config)), None)
    if config is None or not homes:
        return
    folder = os.path.dirname(config.path)
    if folder in homes:
        return
    below = [home for home in sorted(homes & _folders_with_labels(tree)) if is_within(home, folder)]
    is_a_collection = any(folded(os.path.basename(os.path.dirname(home))) == "datasets" for home in below)
    if len(below) > 1 or is_a_collection:
        where = f" under `path`, {config.base}" if config.base else ""
        advice = f"If the dataset is {below[0]}, set `path` to that."
        raise DataError(f"{config.path}: `train` is {_lost_train_entry(config)}, which is not there{where}. {advice}")


def _lost_train_entry(config: Config) -> str | None:
    return next((entry for split, entry in config.lost if split == "train"), None)
