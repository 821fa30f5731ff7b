"""What a YOLO dataset says about itself: in `data.yaml`, in darknet's `obj.data`, or in a list of class names."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from memdet.data.formats.shared.class_lists import name_lists
from memdet.data.formats.shared.collector import UNSUPPORTED_ADVICE, Collector
from memdet.data.formats.shared.split_names import FILLER, SPLIT_WORDS, split_in
from memdet.data.formats.shared.text import peek, read_json, read_lines, read_yaml, unreadable
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.values import shown, to_integer
from memdet.data.problems import LabelError
from memdet.errors import ConfigError

YAML_SUFFIXES = (".yaml", ".yml")
USUAL_STEMS = ("data", "dataset", "obj")
NOTES = re.compile(r'"categories"\s*:\s*\[\s*\{')  # the content of Label Studio's notes.json
COMMENT_OR_TITLE = re.compile(r"#\s|(class names|classes|names|labels):?$", re.IGNORECASE)
NAMES_KEY = re.compile(r"(^|[{,])\s*[\"']?names[\"']?\s*[:=]", re.MULTILINE | re.IGNORECASE)


@dataclass
class Config:
    """A config, or a plain list of class names, which has only `names`."""

    path: str
    names: dict[int, str] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)  # by split: folders of images, or lists of them
    lost: list[tuple[str, str]] = field(default_factory=list)  # the split and entry of each place that is not there
    by_line: dict[int, str] | None = None  # if a list has blank lines or titles: the names, counting those too
    names_file: str = ""  # the list that darknet's `obj.data` names
    base: str = ""  # the key `path`, as it is written
    task: str = ""  # `obb` or `segment` says what rows of four points are
    masks_folder: str = "masks"  # what stands for `images` in the path of an image's mask
    mask_numbers: dict[str, Any] = field(default_factory=dict)  # Ultralytics' `label_mapping`


def read_configs(tree: Tree, collector: Collector, suffixes: tuple[str, ...] = ("",)) -> list[Config]:
    """Read the dataset's configs and lists of names that have one of `suffixes`, the most authoritative first."""
    configs = []
    for path in _config_files(tree):
        if path.lower().endswith(suffixes):
            with collector.reading(path):
                configs.append(read_config(path, tree, collector))
    return configs or _names_from_above(tree, collector)


def main_config(configs: list[Config]) -> Config | None:
    """Return the first config that leads to images."""
    return next((config for config in configs if any(config.places.values())), None)


def named_class_list(named: str, tree: Tree) -> str:
    """Return the path of the file that dataloader.dataset.class_list names."""
    candidates = [os.path.join(base, named.replace("\\", "/")) for base in (tree.start, tree.root, os.getcwd())]
    for path in candidates:
        if os.path.isfile(path):
            return os.path.normpath(path)
    raise ConfigError(f"dataloader.dataset.class_list is {named!r}, but {candidates[0]} is not a file.")


def read_config(path: str, tree: Tree, collector: Collector) -> Config:
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".json":
        return _read_notes(path, collector)
    if suffix in YAML_SUFFIXES:
        content = _checked_keys(read_yaml(path, collector))
        config = Config(path, names=_names_in_yaml(content))
    elif suffix == ".data":
        content = _checked_keys(_read_darknet_keys(path, collector))
        names_file = re.split(r"[\\/]", content.get("names", ""))[-1]
        config = Config(path, names_file=folded(names_file))
    else:
        return _read_names(path, collector)

    if isinstance(content.get("task"), str):
        config.task = content["task"].strip().lower()
    if isinstance(content.get("masks_dir"), str):
        config.masks_folder = content["masks_dir"]
    if isinstance(content.get("label_mapping"), dict):
        config.mask_numbers = content["label_mapping"]
    _locate_splits(config, content, tree, collector.options.literal_labels)
    return config


def _config_files(tree: Tree) -> list[str]:
    if tree.chosen and not tree.chosen.lower().endswith(".txt"):
        configs = [tree.chosen]
    else:
        candidates = tree.own_files(*YAML_SUFFIXES, ".data")
        configs = [path for path in candidates if _has_usual_name(path) or NAMES_KEY.search(peek(path))]
        configs.sort(key=lambda path: (path.count(os.sep), not _has_usual_name(path)))
    notes = [path for path in tree.own_files(".json") if os.path.basename(path) == "notes.json"]
    notes = [path for path in notes if NOTES.search(peek(path))]
    return list(dict.fromkeys(configs + name_lists(tree) + notes))


def _has_usual_name(path: str) -> bool:
    return folded(stem_of(path)) in USUAL_STEMS


def _names_from_above(tree: Tree, collector: Collector) -> list[Config]:
    """Return the names in the `data.yaml` beside a split's folder, for a user who named that folder alone."""
    path = os.path.join(os.path.dirname(tree.root), "data.yaml")
    if split_in(os.path.basename(tree.root)) and os.path.isfile(path):
        with collector.reading(path):
            return [replace(read_config(path, tree, collector), places={}, lost=[])]
    return []


def _read_darknet_keys(path: str, collector: Collector) -> dict[str, str]:
    content = {}
    for _, line in read_lines(path, collector):
        key, _, value = line.partition("=")
        content[key.strip()] = value.strip().strip("\"'")
    return content


def _checked_keys(content: Any) -> dict[str, Any]:
    """Return a config's content with its keys in lower case."""
    if not content or not isinstance(content, dict):
        raise unreadable("the file should hold keys such as `names` and `train`.")
    content = {folded(key): value for key, value in content.items()}
    if "kpt_shape" in content:
        raise LabelError(f"`kpt_shape` says that the labels are keypoints. {UNSUPPORTED_ADVICE}", "unsupported-label")
    return content


def _names_in_yaml(content: dict[str, Any]) -> dict[int, str]:
    names = content.get("names") or []
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        raise unreadable(f"`names` is {shown(names)}, but must be a list such as [cat, dog].")
    if names and content.get("nc") and to_integer(content["nc"], "nc") != len(names):
        raise unreadable(f"`nc` is {content['nc']}, but `names` has {len(names)} entries.")
    by_number = {to_integer(key, "a key of `names`"): name for key, name in names.items()}
    return dict(sorted(by_number.items()))


def _read_names(path: str, collector: Collector) -> Config:
    by_line = {number - 1: line for number, line in read_lines(path, collector) if not COMMENT_OR_TITLE.match(line)}
    names = dict(enumerate(by_line.values()))
    after_numbers = {}  # of lines such as `0: cat`
    for number, line in names.items():
        if match := re.fullmatch(rf"{number}\s*[:\s]\s*(.+)", line):
            after_numbers[number] = match[1]
    if len(after_numbers) == len(names):
        return Config(path, after_numbers)
    if by_line == names:
        return Config(path, names)
    return Config(path, names, by_line=by_line)


def _read_notes(path: str, collector: Collector) -> Config:
    content = read_json(path, collector)
    try:
        names = {to_integer(entry["id"], "id"): entry["name"] for entry in content["categories"]}
    except (KeyError, TypeError):
        raise unreadable("`categories` must list each class with its `id` and `name`.") from None
    return Config(path, names)


def _locate_splits(config: Config, content: dict[str, Any], tree: Tree, is_literal: bool) -> None:
    """Fill in the config's `places` and `lost`."""
    folder = os.path.dirname(config.path)
    bases = [folder, tree.root]  # the folders from which a relative path may start
    if isinstance(content.get("path"), str):
        config.base = content["path"]
        bases.insert(0, os.path.join(folder, config.base.replace("\\", "/")))
    if not is_literal:
        home = _find_home(config, content.get("train"), tree)
        if home and home != folder:
            bases = [home]

    for key, value in content.items():
        if key not in SPLIT_WORDS or key == "eval":  # darknet's `eval` names a metric
            continue
        split = SPLIT_WORDS[key]
        may_be_all_images = split == "train" or value == content.get("train")
        entries = value if isinstance(value, list) else [value]
        config.places[split] = []
        for entry in dict.fromkeys(filter(_is_stated, entries)):
            if place := _locate(entry, bases, may_be_all_images):
                config.places[split].append(place)
            else:
                config.lost.append((split, entry))


def _find_home(config: Config, train: Any, tree: Tree) -> str | None:
    """Return the folder that the key `path` means, which is the first in which `train` is found.

    Ultralytics starts `path` from its `datasets` folder, and YOLOv5 from its repository, above the config's folder.
    """
    if isinstance(train, list) and train:
        train = train[0]
    base = config.base.strip().replace("\\", "/")
    if not _is_stated(train) or os.path.isabs(train) or base.startswith("//"):
        return None

    folder = os.path.dirname(config.path)
    parts = [part for part in base.split("/") if part not in ("", ".", "..")]
    homes = [os.path.join(folder, base)]
    name = stem_of(config.path)
    if parts:
        name = parts[-1]
        homes += [os.path.join(folder, "datasets", base), folder]
        homes += [os.path.join(folder, *parts[first:]) for first in range(len(parts))]
        parent = os.path.dirname(folder)
        for above in (parent, os.path.dirname(parent)):
            homes += [os.path.join(above, base), os.path.join(above, "datasets", base)]
    # A dataset that has moved is still known by its name, if only one folder has that name.
    namesakes = [other for other in tree.folders if folded(os.path.basename(other)) == folded(name)]
    if len(namesakes) == 1:
        homes += namesakes

    for home in map(os.path.normpath, homes):
        if _locate(train, [home], may_be_all_images=True):
            return home
    return None


def _is_stated(entry: Any) -> bool:
    return isinstance(entry, str) and entry.strip().lower() not in ("", "~", "null", "none")


def _locate(entry: str, bases: list[str], may_be_all_images: bool) -> str | None:
    """Find a stated path, or else its tail. Exporters write `../train/images`, and users another machine's paths."""
    entry = entry.strip().replace("\\", "/")
    parts = [part for part in entry.split("/") if part]
    tails = ["/".join(parts[first:]) for first in range(len(parts)) if ".." not in parts[first:]]
    tails = [tail for tail in tails if split_in(tail) == split_in(entry)]
    if not may_be_all_images:  # `images` is no tail of `holdout/images`, since it holds the training images
        tails = [tail for tail in tails if not FILLER.fullmatch(tail.lower())]

    candidates = []
    if entry.startswith(".."):
        candidates += tails[:1]
    if parts and not entry.startswith("//"):  # a network share that is gone takes long to answer
        candidates.append(entry)
    for candidate in candidates + tails:
        for base in bases:
            path = os.path.normpath(os.path.join(base, candidate))
            if os.path.exists(path):
                return path
    return None
