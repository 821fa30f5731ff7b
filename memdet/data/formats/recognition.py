"""Telling which format a dataset's labels are in."""

import os

from memdet.data.formats import unsupported
from memdet.data.formats.coco import reader as coco
from memdet.data.formats.labelstudio import reader as labelstudio
from memdet.data.formats.masks import reader as masks
from memdet.data.formats.registry import FORMATS
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.text import read_json
from memdet.data.formats.shared.tree import Tree, stem_of
from memdet.data.formats.table import reader as table
from memdet.data.options import DatasetOptions
from memdet.data.problems import LabelError, Problem
from memdet.errors import DataError

FILES_SAMPLED = 20  # of each suffix, in the search for a format that memdet knows but does not read


def recognise(tree: Tree, options: DatasetOptions) -> str:
    """Return the name of the labels' format, or raise a DataError that says what was found in its place."""
    if masks.are_the_labels(tree, options):
        return "masks"
    if tree.chosen:
        return _format_of_file(tree.chosen, tree)
    for rank in sorted({format.rank for format in FORMATS.values()}):
        found = _formats_of_rank(rank, tree)
        if len(found) > 1:
            examples = "; ".join(f"{name}, such as {path}" for name, path in found.items())
            raise DataError(
                f"{tree.start} holds labels in several formats: {examples}. "
                f"Choose with dataloader.dataset.format={'|'.join(found)} (memdet check: --format)."
            )
        if found:
            return next(iter(found))
    return _format_of_damaged_files(tree) or _last_resort(tree)


def _format_of_file(path: str, tree: Tree) -> str:
    suffix = os.path.splitext(path)[1].lower()
    usual = None
    for name, format in FORMATS.items():
        if suffix in format.usual_suffixes:
            usual = name
        elif suffix in format.suffixes and format.reader.label_files(tree):
            return name
    if usual is None:
        unsupported.refuse_known([path])
        raise DataError(f"{path} is not a label file. {_what_is_read()} Name one, or the dataset's folder.")
    return usual


def _formats_of_rank(rank: int, tree: Tree) -> dict[str, str]:
    """Return one label file of each format of this rank that is there."""
    found = {}
    for name, format in FORMATS.items():
        if format.rank != rank:
            continue
        if files := format.reader.label_files(tree):
            found[name] = files[0]
    if "coco" in found and labelstudio.holds_tasks(found["coco"]):  # a single task also has a list of `annotations`
        del found["coco"]
    return found


def _format_of_damaged_files(tree: Tree) -> str | None:
    """No file was recognised. If one is named like a label file, its reader can say what is wrong with it."""
    if any(coco.TELLING_NAME.search(os.path.basename(path)) for path in tree.labels(".json")):
        return "coco"
    if tree.labels(".xml"):
        return "voc"
    image_stems = {stem_of(name) for names in tree.images.values() for name in names}
    for suffix, name in ((".json", "labelme"), (".txt", "yolo")):
        if any(stem_of(path) in image_stems for path in tree.labels(suffix)):
            return name
    if any(map(tree.labels, table.SUFFIXES)):
        return "csv"
    return None


def _last_resort(tree: Tree) -> str:
    """Look for masks in a folder of any name, or else say as well as possible why there are no labels."""
    for suffix in unsupported.SUFFIXES:
        unsupported.refuse_known(tree.labels(suffix)[:FILES_SAMPLED])
    if archives := tree.labels(".zip"):
        raise DataError(f"{tree.start} holds no labels, but an archive. Name that: {archives[0]}")
    if masks.are_under_another_name(tree):
        return "masks"
    image_count = sum(map(len, tree.images.values()))
    message = f"{tree.start} holds {image_count:,} images and no labels. {_what_is_read()}"
    if others := tree.files(".json", ".txt"):
        message += f" {_why_not_read(others[0])}"
    raise DataError(message)


def _why_not_read(path: str) -> str:
    if path.lower().endswith(".json"):
        try:
            read_json(path, Collector())
        except LabelError as error:
            return str(Problem(error.kind, path, str(error), error.place))
    return f"{path} is none of these."


def _what_is_read() -> str:
    *titles, last = (format.title for format in FORMATS.values())
    return f"memdet reads {', '.join(titles)} and {last}."
