"""What a YOLO dataset says about itself in `data.yaml`, darknet's `obj.data`, and lists of names or images."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from memdet.data.collector import UNSUPPORTED_ADVICE, Collector
from memdet.data.formats.finder import ImageFinder
from memdet.data.formats.names import name_lists
from memdet.data.formats.text import peek, read_lines, read_yaml, unreadable
from memdet.data.formats.tree import SPLIT_WORDS, Tree, folded, split_in, stem_of
from memdet.data.problems import LabelError
from memdet.data.values import shown, to_integer

USUAL_STEMS = ("data", "dataset", "obj")
CONFIG_KEY = re.compile(r"(^|[{,])\s*[\"']?names[\"']?\s*[:=]", re.MULTILINE | re.IGNORECASE)


@dataclass
class Config:
    path: str
    names: dict[int, str] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)  # by split: folders of images, or lists of them


def config_files(tree: Tree) -> list[str]:
    """Return the files that name the classes, the most authoritative first."""
    configs = [
        path
        for path in tree.own_files(".yaml", ".yml", ".data")
        if folded(stem_of(path)) in USUAL_STEMS or CONFIG_KEY.search(peek(path))
    ]
    configs.sort(key=lambda path: (path.count(os.sep), folded(stem_of(path)) not in USUAL_STEMS))
    if tree.chosen and not tree.chosen.lower().endswith(".txt"):
        return [tree.chosen, *(name_lists(tree) if tree.chosen.lower().endswith(".data") else ())]
    return configs + name_lists(tree)


def names_from_above(tree: Tree, collector: Collector) -> list[Config]:
    """Return the names in the `data.yaml` beside a split's folder, for a user who named that folder alone."""
    path = os.path.join(os.path.dirname(tree.root), "data.yaml")
    if split_in(os.path.basename(tree.root)) and os.path.isfile(path):
        with collector.reading(path):
            return [replace(read_config(path, tree, collector), places={})]
    return []


def read_config(path: str, tree: Tree, collector: Collector) -> Config:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".yaml", ".yml"):
        content = read_yaml(path, collector)
    elif suffix == ".data":
        pairs = (line.partition("=") for _, line in read_lines(path, collector))
        content = {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}
    else:
        return Config(path, _read_names(path, collector))
    if not content or not isinstance(content, dict):
        raise unreadable("the file should hold keys such as `names` and `train`.")
    content = {folded(key): value for key, value in content.items()}
    if "kpt_shape" in content:
        raise LabelError(f"`kpt_shape` says that the labels are keypoints. {UNSUPPORTED_ADVICE}", "unsupported-label")
    config = Config(path)
    folder, base = os.path.dirname(path), content.get("path")
    bases = [folder, tree.root]
    if isinstance(base, str):
        bases.insert(0, os.path.join(folder, base.replace("\\", "/")))
    if suffix != ".data":  # there, `names` is the path of a file that is found by its suffix
        config.names = _names_in_yaml(content)
    for key, value in content.items():
        entries = value if isinstance(value, list) else [value]
        if key in SPLIT_WORDS and key != "eval":  # darknet's `eval` names a metric
            places = (_locate(entry, bases) for entry in entries if isinstance(entry, str))
            config.places[SPLIT_WORDS[key]] = [place for place in places if place]
    return config


def _read_names(path: str, collector: Collector) -> dict[int, str]:
    lines = [line for _, line in read_lines(path, collector)]
    numbered = [re.fullmatch(rf"{number}\s*[:\s]\s*(.+)", line) for number, line in enumerate(lines)]
    return dict(enumerate([match[1] for match in numbered if match] if all(numbered) else lines))


def _names_in_yaml(content: dict[str, Any]) -> dict[int, str]:
    names = content.get("names") or []
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        raise unreadable(f"`names` is {shown(names)}, but must be a list such as [cat, dog].")
    if names and content.get("nc") and to_integer(content["nc"], "nc") != len(names):
        raise unreadable(f"`nc` is {content['nc']}, but `names` has {len(names)} entries.")
    return dict(sorted({to_integer(key, "a key of `names`"): name for key, name in names.items()}.items()))


def _locate(entry: str, bases: list[str]) -> str | None:
    """Find a stated path, or a tail of it: exporters write `../train/images`, and users another machine's paths."""
    entry = entry.strip().replace("\\", "/")
    parts = [part for part in entry.split("/") if part]
    tails = ["/".join(parts[first:]) for first in range(len(parts)) if ".." not in parts[first:]]
    tails = [tail for tail in tails if split_in(tail) == split_in(entry)]
    whole = [entry] if parts and not entry.startswith("//") else []
    without_dots = tails[:1] if entry.startswith("..") else []
    for candidate in (*without_dots, *whole, *tails):
        for base in bases:
            if os.path.exists(path := os.path.normpath(os.path.join(base, candidate))):
                return path
    return None


def add_outside_places(config: Config, tree: Tree) -> None:
    """List the folders that a config names outside its own, with their twin folders of labels."""
    for place in (place for places in config.places.values() for place in places):
        if os.path.isfile(place):
            place = os.path.dirname(place)
        head, found, tail = os.path.join(place, "").rpartition(f"{os.sep}images{os.sep}")
        for folder in (place, os.path.normpath(os.path.join(head, "labels", tail)) if found else place):
            if os.path.isdir(folder) and not tree.root.startswith(os.path.join(folder, "")):
                tree.add(folder)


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
