"""The arguments by which `check` and `convert` name a dataset, and say how to read it."""

import argparse
import os
import re
from collections.abc import Iterable
from typing import Any

from memdet.cli.selection import add_registration, add_val_data
from memdet.data.options import CHOICES, PREFIX
from memdet.errors import ConfigError, InputError

# The keys of `dataloader.dataset` that have a flag of their own, with the flag's help.
OPTION_FLAGS = {
    "format": "the format of the labels to read, if a folder holds several kinds",
    "classes": "keep only some classes, as [cat,dog], or rename and drop them, as '{kitten: cat, bird: null}'",
    "class_list": "the file that names the classes of YOLO labels or of masks, if several files disagree",
    "splits": "take the splits from the names of folders or of label files, or use no splits",
    "crowd": "read iscrowd=1 as ordinary objects, or as regions to ignore even if most objects have it",
    "corners": "always reads YOLO rows of four points as oriented boxes, and never reads all boxes as upright",
    "encoding": "the code page of label files that are not UTF-8, such as cp1251 or gbk",
    "orientation": "whether the labels of a photo with an EXIF rotation were drawn on it upright, or as it is stored",
    "levels": "for images of over 8 bits, the values that become black and white, as [LOW,HIGH]",
    "bands": "the one or three bands or pages to use, counted from 0, as [2,1,0]",
    "colours": "auto shows transparency and HDR as a viewer does, and stored takes the values as they are in the file",
}


def add_dataset_options(parser: argparse.ArgumentParser, keys_with_flags: Iterable[str]) -> None:
    parser.add_argument(
        "words",
        metavar="DATA",
        nargs="*",
        help=f"a dataset's folder, label file, zip or name. Several are joined. KEY=VALUE sets a key of {PREFIX[:-1]}.",
    )
    parser.add_argument("--data", action="append", default=[], help="another way to give DATA, as in `memdet train`")
    add_val_data(parser)
    add_registration(parser)
    for key in keys_with_flags:
        parser.add_argument(_flag(key), choices=CHOICES.get(key), help=OPTION_FLAGS[key])


def dataset_sources(arguments: argparse.Namespace, command: str) -> list[str]:
    sources = [word for word in arguments.words if not _is_override(word)] + arguments.data
    if not sources:
        raise InputError(f"Name a dataset: memdet {command} DATA")
    return sources


def dataset_keys(arguments: argparse.Namespace, command: str) -> dict[str, Any]:
    """Gather the keys of `dataloader.dataset` from the flags and from KEY=VALUE."""
    from memdet.config.overrides import parse_overrides

    flags = vars(arguments)
    keys = parse_overrides([f"{PREFIX}{key}={flags[key]}" for key in OPTION_FLAGS if flags.get(key) is not None])
    if arguments.val_data:
        keys |= parse_overrides({f"{PREFIX}val_data": arguments.val_data})
    for key, value in parse_overrides(list(filter(_is_override, arguments.words))).items():
        if not key.startswith(PREFIX):
            raise ConfigError(f"memdet {command} takes the keys that begin with '{PREFIX}', and not '{key}'.")
        if key in keys and keys[key] != value:
            raise ConfigError(f"{_flag(key)} and {key} set the same thing. Give only one.")
        keys[key] = value
    return {key.removeprefix(PREFIX): value for key, value in keys.items()}


def _is_override(word: str) -> bool:
    """Tell KEY=VALUE from a dataset, whose path may have an equals sign too."""
    return bool(re.match(r"[\w.]+=", word)) and not os.path.exists(word)


def _flag(key: str) -> str:
    return f"--{key.removeprefix(PREFIX).replace('_', '-')}"
