"""Reading the labels at a path: list its files, recognise their format, and run that format's reader."""

import os
from dataclasses import replace

from memdet.data.formats import unsupported
from memdet.data.formats.masks import reader as masks
from memdet.data.formats.recognition import FILES_SAMPLED, recognise
from memdet.data.formats.registry import FORMATS
from memdet.data.formats.shared.archive import code_page_of, unmarked_names, unpacked
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.tree import Tree, stem_of
from memdet.data.options import DatasetOptions
from memdet.data.problems import in_archives
from memdet.errors import DataError


def read_path(path: str, options: DatasetOptions, images: str | None, is_joined: bool) -> tuple[str, Collector]:
    """Return the name of the format and the labels of a file, folder or zip archive.

    `images` is the folder of the images, if they lie apart. `is_joined` says that other datasets share the options.
    """
    if path.lower().endswith(".zip") and not os.path.isdir(path):
        try:
            return _read_archive(path, options, images, is_joined)
        except DataError as error:
            raise DataError(in_archives(str(error))) from None

    tree = _list_files(path, options, images, find_masks=True)
    if is_joined and options.format != "auto" and not FORMATS[options.format].reader.label_files(tree):
        options = replace(options, format="auto")  # the key is meant for another of the datasets
    name: str = options.format
    if name == "auto":
        name = recognise(tree, options)

    if name != "masks" and options.literal_labels:
        tree = _list_files(path, options, images, find_masks=False)
    collector = _run_reader(name, tree, options)
    if name != "masks" and _took_an_image_for_a_mask(tree, collector):
        tree = _list_files(path, options, images, find_masks=False)
        collector = _run_reader(name, tree, options)

    for doubted_path, message in tree.split_doubts.items():
        collector.report("unclear-split", doubted_path, message)
    if name != "masks" and tree.masks and not collector.coordinates and not collector.rles:
        message = f"the labels are read as {name}, without the masks. dataloader.dataset.format=masks reads those."
        collector.report("ignored-file", os.path.dirname(tree.masks[0].path), message)
    _refuse_if_empty(path, name, collector)
    return name, collector


def _list_files(path: str, options: DatasetOptions, images: str | None, find_masks: bool) -> Tree:
    tree = Tree(path, options.splits)
    if images:
        if not os.path.isdir(images):
            raise DataError(f"The folder of images, {images}, does not exist.")
        tree.add(images)
    if find_masks:
        masks.find_masks(tree, options)
    if images:
        tree.use_images(images)
    return tree


def _run_reader(name: str, tree: Tree, options: DatasetOptions) -> Collector:
    reader = FORMATS[name].reader
    collector = Collector(reader.PLACE_FORMAT, options)
    reader.read(tree, collector)
    return collector


def _took_an_image_for_a_mask(tree: Tree, collector: Collector) -> bool:
    """Whether the labels name a picture that looked like a mask, such as a drawing `shirt_m.png` by `shirt.png`."""
    mask_stems = set()
    for mask in tree.masks:
        if mask.image and stem_of(mask.path) != stem_of(mask.image):
            mask_stems.add(stem_of(mask.path))
    return any(stem_of(image.path) in mask_stems and not os.path.exists(image.path) for image in collector.images)


def _refuse_if_empty(path: str, name: str, collector: Collector) -> None:
    if not collector.object_count:  # the files may be in a format that only looks like this one
        suspects = [path, *dict.fromkeys(problem.file for problem in collector.problems)]
        unsupported.refuse_known(filter(os.path.isfile, suspects[:FILES_SAMPLED]))
    if not collector.images and not collector.has_errors:
        raise DataError(f"{path} holds no labelled images in the format '{name}'.")


def _read_archive(path: str, options: DatasetOptions, images: str | None, is_joined: bool) -> tuple[str, Collector]:
    """An archive from Windows does not say which code page its names are in, but the names in the labels can tell."""
    name, collector = read_path(unpacked(path, options.encoding), options, images, is_joined)
    if options.literal_labels:
        return name, collector
    missing = _missing_names_beyond_ascii(collector)
    if not missing or not unmarked_names(path):
        return name, collector
    if code_page := code_page_of(path, missing):
        return read_path(unpacked(path, code_page), options, images, is_joined)
    if options.encoding == "auto" and not options.skip_bad_images:
        raise DataError(
            f"{path} does not say which encoding its names are in, and {missing[0]} is not found in it. "
            "Name the code page, as in dataloader.dataset.encoding=gbk for Chinese, or cp866 for Russian. "
            "If the label files are in another encoding, unpack the archive yourself."
        )
    return name, collector


def _missing_names_beyond_ascii(collector: Collector) -> list[str]:
    missing = []
    for image in collector.images:
        name = os.path.basename(image.path)
        if not name.isascii() and not os.path.exists(image.path):
            missing.append(name)
    return missing
