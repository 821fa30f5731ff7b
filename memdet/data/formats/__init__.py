"""Readers of label formats. Each has `label_files(tree)`, which recognises it, and `read(tree, collector)`."""

import os
from dataclasses import replace
from types import ModuleType

from memdet.data.formats import createml
from memdet.data.formats import unsupported as unread
from memdet.data.formats.coco import reader as coco
from memdet.data.formats.cvat import reader as cvat
from memdet.data.formats.labelme import reader as labelme
from memdet.data.formats.labelstudio import reader as labelstudio
from memdet.data.formats.masks import reader as masks
from memdet.data.formats.shared.archive import code_page_of, unmarked_names, unpacked
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.tree import Tree, stem_of
from memdet.data.formats.table import reader as table
from memdet.data.formats.voc import reader as voc
from memdet.data.formats.yolo import reader as yolo
from memdet.data.options import DatasetOptions
from memdet.data.problems import in_archives
from memdet.errors import DataError

READERS: dict[str, ModuleType] = {
    "coco": coco,
    "voc": voc,
    "yolo": yolo,
    "labelme": labelme,
    "cvat": cvat,
    "labelstudio": labelstudio,
    "createml": createml,
    "csv": table,
    "masks": masks,
}
# A later rank counts only where no earlier one is there: such files often lie beside the labels made from them.
RANKS = (("coco", "voc", "yolo", "labelme", "cvat"), ("labelstudio", "createml"), ("csv",), ("masks",))
# The formats that a named file can have. The last is taken if none is recognised, and says what is wrong.
BY_SUFFIX = {
    ".json": ("labelme", "labelstudio", "createml", "coco"),
    ".xml": ("cvat", "voc"),
    ".txt": ("csv", "yolo"),
    **dict.fromkeys(table.SUFFIXES, ("csv",)),
    **dict.fromkeys([".yaml", ".yml", ".data", ".names"], ("yolo",)),
}
FILES_SAMPLED = 20  # of each suffix, to name a format that is not read
SUPPORTED = "memdet reads COCO, Pascal VOC, YOLO, LabelMe, CVAT, Label Studio, Create ML, CSV tables and PNG masks."


def read_path(path: str, options: DatasetOptions, images: str | None, is_joined: bool) -> tuple[str, Collector]:
    """Read the labels in a file, folder or zip, and return their format too. `images` is where the images are."""
    if path.lower().endswith(".zip") and not os.path.isdir(path):
        try:
            return _read_archive(path, options, images, is_joined)
        except DataError as error:
            raise DataError(in_archives(str(error))) from None
    tree = _listed(path, options, images, with_masks=True)
    if is_joined and options.format != "auto" and not READERS[options.format].label_files(tree):
        options = replace(options, format="auto")  # the key is for another of the datasets
    name = _recognise(tree, options) if options.format == "auto" else options.format
    if name != "masks" and options.literal_labels:
        tree = _listed(path, options, images, with_masks=False)
    collector = Collector(READERS[name].PLACE_FORMAT, options)
    READERS[name].read(tree, collector)
    if name != "masks" and _has_labelled_masks(tree, collector):
        tree = _listed(path, options, images, with_masks=False)
        collector = Collector(READERS[name].PLACE_FORMAT, options)
        READERS[name].read(tree, collector)
    for doubted, message in tree.split_doubts.items():
        collector.report("unclear-split", doubted, message)
    if name != "masks" and tree.masks and not (collector.polygons or collector.rles):
        message = f"the labels are read as {name}, without the masks. dataloader.dataset.format=masks reads those."
        collector.report("ignored-file", os.path.dirname(tree.masks[0].path), message)
    if not collector.object_count:
        suspects = [path, *dict.fromkeys(problem.file for problem in collector.problems)]
        unread.refuse_known(filter(os.path.isfile, suspects[:FILES_SAMPLED]))
    if not collector.images and not collector.has_errors:
        raise DataError(f"{path} holds no labelled images in the format '{name}'.")
    return name, collector


def _has_labelled_masks(tree: Tree, collector: Collector) -> bool:
    """Whether the labels name as an image what was taken for a mask, such as a drawing `shirt_m.png` of `shirt.png`."""
    names = {stem_of(mask.path) for mask in tree.masks if mask.image and stem_of(mask.path) != stem_of(mask.image)}
    return any(stem_of(image.path) in names and not os.path.exists(image.path) for image in collector.images)


def _read_archive(path: str, options: DatasetOptions, images: str | None, is_joined: bool) -> tuple[str, Collector]:
    """A zip does not say which code page its names are in, but the names in the labels can."""
    name, collector = read_path(unpacked(path, options.encoding), options, images, is_joined)
    if options.literal_labels or not (missing := _missing_names(collector)) or not unmarked_names(path):
        return name, collector
    if code_page := code_page_of(path, missing):
        return read_path(unpacked(path, code_page), options, images, is_joined)
    if options.encoding == "auto" and not options.skip_bad_images:
        raise DataError(
            f"{path} does not say which encoding its names are in, and {missing[0]} is not found in it. "
            "Name the code page, as in dataloader.dataset.encoding=gbk for Chinese, or cp866 for Russian."
        )
    return name, collector


def _missing_names(collector: Collector) -> list[str]:
    paths = (image.path for image in collector.images if not os.path.basename(image.path).isascii())
    return [os.path.basename(path) for path in paths if not os.path.exists(path)]


def _listed(path: str, options: DatasetOptions, images: str | None, with_masks: bool) -> Tree:
    tree = Tree(path, options.splits)
    if images and not os.path.isdir(images):
        raise DataError(f"The folder of images, {images}, does not exist.")
    if images:
        tree.add(images)
    if with_masks:
        masks.find_masks(tree, options)
    if images:
        tree.use_images(images)
    return tree


def _recognise(tree: Tree, options: DatasetOptions) -> str:
    if masks.are_the_labels(tree, options):
        return "masks"
    if tree.chosen:
        names = BY_SUFFIX.get(os.path.splitext(tree.chosen)[1].lower())
        if not names:
            unread.refuse_known([tree.chosen])
            raise DataError(f"{tree.chosen} is not a label file. {SUPPORTED} Name one, or the dataset's folder.")
        return next((name for name in names[:-1] if READERS[name].label_files(tree)), names[-1])
    for rank in RANKS:
        found = {name: files[0] for name in rank if (files := READERS[name].label_files(tree))}
        if "coco" in found and labelstudio.holds_tasks(found["coco"]):  # a single task also has `annotations`
            del found["coco"]
        if len(found) > 1:
            examples = "; ".join(f"{name}, such as {path}" for name, path in found.items())
            raise DataError(
                f"{tree.start} holds labels in several formats: {examples}. "
                f"Choose with dataloader.dataset.format={'|'.join(found)} (memdet check: --format)."
            )
        if found:
            return next(iter(found))
    return _guess_damaged(tree)


def _guess_damaged(tree: Tree) -> str:
    """No file is recognisable. If one has a label file's name, its reader can say what is wrong with it."""
    if any(coco.TELLING_NAME.search(os.path.basename(path)) for path in tree.labels(".json")):
        return "coco"
    if tree.labels(".xml"):
        return "voc"
    images = {stem_of(name) for names in tree.images.values() for name in names}
    for suffix, name in ((".json", "labelme"), (".txt", "yolo")):
        if any(stem_of(path) in images for path in tree.labels(suffix)):
            return name
    if any(map(tree.labels, table.SUFFIXES)):
        return "csv"
    unread.refuse_known(path for suffix in unread.SUFFIXES for path in tree.labels(suffix)[:FILES_SAMPLED])
    if zips := tree.labels(".zip"):
        raise DataError(f"{tree.start} holds no labels, but an archive. Name that: {zips[0]}")
    if masks.are_under_another_name(tree):
        return "masks"
    others = tree.files(".json", ".txt")
    example = f" {others[0]} is none of these." if others else ""
    count = sum(map(len, tree.images.values()))
    raise DataError(f"{tree.start} holds {count:,} images and no labels. {SUPPORTED}{example}")
