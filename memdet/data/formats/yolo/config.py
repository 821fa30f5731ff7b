"""What a YOLO dataset says about itself in `data.yaml`, darknet's `obj.data`, and lists of names or images."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memdet.data.formats.shared.class_lists import name_lists
from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE, Collector
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, split_in
from memdet.data.formats.shared.text import peek, read_json, read_lines, read_yaml, unreadable
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.values import shown, to_integer
from memdet.data.problems import LabelError
from memdet.errors import ConfigError

USUAL_STEMS = ("data", "dataset", "obj")
NOTES = re.compile(r'"categories"\s*:\s*\[\s*\{')  # Label Studio's notes.json
NO_NAME = re.compile(r"#\s|(class names|classes|names|labels):?$", re.IGNORECASE)  # a comment or a title
CONFIG_KEY = re.compile(r"(^|[{,])\s*[\"']?names[\"']?\s*[:=]", re.MULTILINE | re.IGNORECASE)


@dataclass
class Config:
    path: str
    names: dict[int, str] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)  # by split: folders of images, or lists of them
    lost: list[tuple[str, str]] = field(default_factory=list)  # the split and entry of each place that is not there
    by_line: dict[int, str] | None = None  # the names if blank lines and titles count, where there are any
    names_file: str = ""  # the list that darknet's `obj.data` names
    base: str = ""  # its `path`, as stated
    masks_folder: str = "masks"  # what stands for `images` in the path of an image's mask
    mask_numbers: dict[str, Any] = field(default_factory=dict)  # Ultralytics' `label_mapping`


def read_configs(tree: Tree, collector: Collector, suffixes: tuple[str, ...] = ("",)) -> list[Config]:
    configs = []
    for path in _config_files(tree):
        if path.lower().endswith(suffixes):
            with collector.reading(path):
                configs.append(read_config(path, tree, collector))
    return configs or _names_from_above(tree, collector)


def class_lists(configs: list[Config], tree: Tree, collector: Collector) -> list[Config]:
    """Return the configs whose names are meant for the labels."""
    if (named := collector.options.class_list) not in ("auto", "legacy"):
        path = named_class_list(named, tree)
        with collector.reading(path):
            if not (config := read_config(path, tree, collector)).names:
                raise unreadable("dataloader.dataset.class_list names this file, but it lists no classes.")
            return [config]
        return []
    lists = [config for config in configs if config.names]
    if wanted := {config.names_file for config in configs} & {folded(os.path.basename(at.path)) for at in lists}:
        lists = [at for at in lists if not at.path.endswith(".names") or folded(os.path.basename(at.path)) in wanted]
    # Label Studio's classes.txt is its notes.json without the ids, which the user may have chosen.
    noted = {(os.path.dirname(at.path), *map(str, at.names.values())) for at in lists if at.path.endswith(".json")}
    lists = [
        at
        for at in lists
        if not at.path.endswith(".txt") or (os.path.dirname(at.path), *at.names.values()) not in noted
    ]
    # labelImg's suggestions, and LabelMe's list in a converted dataset, number no row.
    others = [at for at in lists if "predefined" not in stem_of(at.path) and at.names.get(0) != "__ignore__"]
    return others or lists


def named_class_list(named: str, tree: Tree) -> str:
    places = [os.path.join(base, named.replace("\\", "/")) for base in (tree.start, tree.root, os.getcwd())]
    if not (path := next(filter(os.path.isfile, places), None)):
        raise ConfigError(f"dataloader.dataset.class_list is {named!r}, but {places[0]} is not a file.")
    return os.path.normpath(path)


def _config_files(tree: Tree) -> list[str]:
    """Return the files that name the classes, the most authoritative first."""
    configs = [
        path
        for path in tree.own_files(".yaml", ".yml", ".data")
        if folded(stem_of(path)) in USUAL_STEMS or CONFIG_KEY.search(peek(path))
    ]
    configs.sort(key=lambda path: (path.count(os.sep), folded(stem_of(path)) not in USUAL_STEMS))
    if tree.chosen and not tree.chosen.lower().endswith(".txt"):
        configs = [tree.chosen]
    notes = [path for path in tree.own_files(".json") if os.path.basename(path) == "notes.json"]
    return list(dict.fromkeys(configs + name_lists(tree) + [path for path in notes if NOTES.search(peek(path))]))


def _names_from_above(tree: Tree, collector: Collector) -> list[Config]:
    """Return the names in the `data.yaml` beside a split's folder, for a user who named that folder alone."""
    path = os.path.join(os.path.dirname(tree.root), "data.yaml")
    if split_in(os.path.basename(tree.root)) and os.path.isfile(path):
        with collector.reading(path):
            return [replace(read_config(path, tree, collector), places={}, lost=[])]
    return []


def read_config(path: str, tree: Tree, collector: Collector) -> Config:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".yaml", ".yml"):
        content = read_yaml(path, collector)
    elif suffix == ".data":
        pairs = (line.partition("=") for _, line in read_lines(path, collector))
        content = {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}
    else:
        return (_read_notes if suffix == ".json" else _read_names)(path, collector)
    if not content or not isinstance(content, dict):
        raise unreadable("the file should hold keys such as `names` and `train`.")
    content = {folded(key): value for key, value in content.items()}
    if "kpt_shape" in content:
        raise LabelError(f"`kpt_shape` says that the labels are keypoints. {UNSUPPORTED_ADVICE}", "unsupported-label")
    config = Config(path)
    folder, base = os.path.dirname(path), content.get("path")
    bases = [folder, tree.root]
    if isinstance(base, str):
        config.base = base
        bases.insert(0, os.path.join(folder, base.replace("\\", "/")))
    if not collector.options.literal_labels and (home := _find_home(config, content.get("train"), tree)):
        bases = [home]
    if isinstance(content.get("masks_dir"), str):
        config.masks_folder = content["masks_dir"]
    if isinstance(content.get("label_mapping"), dict):
        config.mask_numbers = content["label_mapping"]
    if suffix == ".data":
        config.names_file = folded(re.split(r"[\\/]", content.get("names", ""))[-1])
    else:
        config.names = _names_in_yaml(content)
    for key, value in content.items():
        if key in SPLIT_WORDS and key != "eval":  # darknet's `eval` names a metric
            split = SPLIT_WORDS[key]
            entries = [entry for entry in (value if isinstance(value, list) else [value]) if _is_stated(entry)]
            places = {
                entry: _locate(entry, bases, split == "train" or value == content.get("train")) for entry in entries
            }
            config.places[split] = [place for place in places.values() if place]
            config.lost += [(split, entry) for entry, place in places.items() if not place]
    return config


def _find_home(config: Config, train: Any, tree: Tree) -> str | None:
    """Return the folder that `path` means: the first in which `train` is found.

    Ultralytics takes `path` from its `datasets` folder, and YOLOv5 from its repository, above the config's folder.
    """
    folder, base = os.path.dirname(config.path), config.base.strip().replace("\\", "/")
    entry = train[0] if isinstance(train, list) and train else train
    if not _is_stated(entry) or os.path.isabs(entry) or base.startswith("//"):
        return None
    parts = [part for part in base.split("/") if part not in ("", ".", "..")]
    homes = [os.path.join(folder, base)]
    if parts:
        above = [os.path.dirname(folder), os.path.dirname(os.path.dirname(folder))]
        homes += [os.path.join(folder, "datasets", base), folder]
        homes += [os.path.join(folder, *parts[first:]) for first in range(len(parts))]
        homes += [os.path.join(anchor, *inner, base) for anchor in above for inner in ((), ("datasets",))]
    # A dataset that has moved is still known by its name, if only one folder has that.
    name = folded(parts[-1] if parts else stem_of(config.path))
    if len(namesakes := [at for at in tree.folders if folded(os.path.basename(at)) == name]) == 1:
        homes += namesakes
    found = next((home for home in map(os.path.normpath, homes) if _locate(entry, [home], True)), None)
    return None if found == folder else found


def _is_stated(entry: Any) -> bool:
    return isinstance(entry, str) and entry.strip().lower() not in ("", "~", "null", "none")


def _read_names(path: str, collector: Collector) -> Config:
    by_line = {number - 1: line for number, line in read_lines(path, collector) if not NO_NAME.match(line)}
    names = dict(enumerate(by_line.values()))
    numbered = [re.fullmatch(rf"{number}\s*[:\s]\s*(.+)", line) for number, line in names.items()]
    if all(numbered):
        return Config(path, dict(enumerate(match[1] for match in numbered if match)))
    return Config(path, names, by_line=None if by_line == names else by_line)


def _read_notes(path: str, collector: Collector) -> Config:
    content = read_json(path, collector)
    try:
        names = {to_integer(entry["id"], "id"): entry["name"] for entry in content["categories"]}
    except (KeyError, TypeError):
        raise unreadable("`categories` must list each class with its `id` and `name`.") from None
    return Config(path, names)


def _names_in_yaml(content: dict[str, Any]) -> dict[int, str]:
    names = content.get("names") or []
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        raise unreadable(f"`names` is {shown(names)}, but must be a list such as [cat, dog].")
    if names and content.get("nc") and to_integer(content["nc"], "nc") != len(names):
        raise unreadable(f"`nc` is {content['nc']}, but `names` has {len(names)} entries.")
    return dict(sorted({to_integer(key, "a key of `names`"): name for key, name in names.items()}.items()))


def _locate(entry: str, bases: list[str], may_be_all: bool) -> str | None:
    """Find a stated path, or a tail of it: exporters write `../train/images`, and users another machine's paths."""
    entry = entry.strip().replace("\\", "/")
    parts = [part for part in entry.split("/") if part]
    tails = ["/".join(parts[first:]) for first in range(len(parts)) if ".." not in parts[first:]]
    tails = [tail for tail in tails if split_in(tail) == split_in(entry)]
    if not may_be_all:  # `images` is no tail of `holdout/images`, as it holds the training images
        tails = [tail for tail in tails if not FILLER.fullmatch(tail.lower())]
    whole = [entry] if parts and not entry.startswith("//") else []
    without_dots = tails[:1] if entry.startswith("..") else []
    for candidate in (*without_dots, *whole, *tails):
        for base in bases:
            if os.path.exists(path := os.path.normpath(os.path.join(base, candidate))):
                return path
    return None


def add_outside_places(config: Config, tree: Tree, twin_names: Sequence[str] = ("labels",)) -> None:
    """List the folders that a config names outside its own, with their twin folders of labels."""
    for place in (place for places in config.places.values() for place in places):
        if os.path.isfile(place):
            place = os.path.dirname(place)
        head, found, tail = os.path.join(place, "").rpartition(f"{os.sep}images{os.sep}")
        twins = [os.path.normpath(os.path.join(head, name, tail)) for name in twin_names if found]
        for folder in (place, *twins):
            if os.path.isdir(folder) and not tree.root.startswith(os.path.join(folder, "")):
                tree.add(folder)


def report_missing_places(configs: list[Config], main: Config, collector: Collector) -> None:
    """Name each place that gave no images, unless the name of a folder made up for it."""
    config = next((config for config in configs if config is main), None) or next(
        (at for at in configs if at.lost), main
    )
    filled = {split for image in collector.images for split in image.splits or ("train",)}
    empty = [(split, place) for split, places in config.places.items() if split not in filled for place in places]
    for split, entry in config.lost + empty:
        is_replaced = split in filled and not config.places[split] and (split == "train" or split_in(entry) == split)
        is_boilerplate = entry == "../test/images"  # Roboflow writes it whether or not there is a test split
        # Having no training images at all is an error of its own.
        if not is_replaced and not is_boilerplate and (split != "train" or split in filled):
            collector.report("missing-split", config.path, f"`{split}` is {entry}, but no images are there.")


def declared_splits(config: Config, tree: Tree, finder: ImageFinder, collector: Collector) -> dict[str, list[str]]:
    """Return the splits of each image that the config places."""
    splits: dict[str, list[str]] = {}
    for split, places in config.places.items():
        images: list[str] = []
        for place in places:
            if os.path.isdir(place):
                inside = [folder for folder in tree.images if (folder + os.sep).startswith(os.path.join(place, ""))]
                images += [os.path.join(folder, name) for folder in inside for name in tree.images[folder]]
            else:
                with collector.reading(place):
                    lines = read_lines(place, collector)
                    images += [finder.find_or_expect(line.strip('"'), place, None) for _, line in lines]
        for image in dict.fromkeys(images):
            splits.setdefault(image, []).append(split)
    return splits
