"""Recognising what memdet itself has written inside a dataset's folder.

Its drawings look like images, and its results look like labels, so they must not be read as part of the dataset.
"""

import os
import re
from pathlib import Path

from memdet.manifest import MANIFEST_FILE, listed_files

# The commands in a manifest whose files are meant to be read as a dataset.
CONVERT_COMMAND = "convert"
LABELS_COMMAND = "predict --labels"

# Outputs that were copied without their manifest are known by their names. One such name alone may be the user's.
OUTPUT_FOLDERS = frozenset({"drawn", "report_curves", "report_images"})
OUTPUT_FILES = frozenset({"coco_images.json", "coco_results.json", "predictions.json", "detections.csv"})
RUN_FILE = re.compile(  # a run's folder may hold the user's files too
    r"config\.yaml|log\.txt|example\.jpg|(metrics|progress|plan|evaluation|trackers)\.json"
    r"|predictions|samples|tensorboard|wandb"
)
HEAD_BYTES = 1 << 20


def own_outputs(folder: str, names: set[str]) -> set[str]:
    """Return the paths of memdet's files and folders in or below a folder, given the names of all that is in it."""
    own = _known_by_name(folder, names)
    if MANIFEST_FILE in names:
        for name, command in listed_files(Path(folder)).items():
            if command not in (CONVERT_COMMAND, LABELS_COMMAND):
                own.add(os.path.normpath(name))
    return {os.path.join(folder, name) for name in own}


def _known_by_name(folder: str, names: set[str]) -> set[str]:
    outputs = names & (OUTPUT_FILES | OUTPUT_FOLDERS)
    if "config.yaml" in names and _is_config_of_run(_head(folder, "config.yaml")):
        return outputs | set(filter(RUN_FILE.fullmatch, names))
    if len(names & OUTPUT_FILES) > 1:
        return outputs
    if "coco_images.json" in names and b'"annotations": [], "images"' in _head(folder, "coco_images.json"):
        return outputs
    return set()


def _is_config_of_run(content: bytes) -> bool:
    return b"memdet." in content and re.search(rb"(?m)^\W*format_version:", content) is not None


def _head(folder: str, name: str) -> bytes:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read(HEAD_BYTES)
    except OSError:
        return b""
