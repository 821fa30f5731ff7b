"""Masks as pictures: class numbers, palettes, colours with a label map, instance numbers, or black and white."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from memdet.data.annotations.masks import crop_box, crop_to_rle
from memdet.data.formats import createml
from memdet.data.formats.coco import reader as coco
from memdet.data.formats.labelstudio import reader as labelstudio
from memdet.data.formats.masks.files import expected_image, set_masks_apart
from memdet.data.formats.masks.label_maps import LabelMap, from_config, map_files, read_label_map
from memdet.data.formats.masks.legend import BACKGROUND, VOID, Legend
from memdet.data.formats.masks.objects import MaskObjects
from memdet.data.formats.masks.pixels import looks_like_masks
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.image_sets import ImageSets
from memdet.data.formats.shared.text import peek
from memdet.data.formats.shared.tree import MASK_FOLDERS, MaskFile, Tree, folded, is_within
from memdet.data.formats.table import reader as table
from memdet.data.formats.yolo import config as yolo_config
from memdet.data.formats.yolo.config import Config
from memdet.data.formats.yolo.neighbours import leave_out_neighbours
from memdet.data.formats.yolo.rows import ROW_START
from memdet.data.options import DatasetOptions
from memdet.errors import ConfigError

PLACE_FORMAT = "region {}"
CONFIG_SUFFIXES = (".yaml", ".yml")


def label_files(tree: Tree) -> list[str]:
    return [mask.path for mask in _own_masks(tree)]


def find_masks(tree: Tree, options: DatasetOptions) -> None:
    """Take the masks out of the tree's images, whatever the format of the labels."""
    scratch = Collector(options=options)  # what is wrong with a config is reported when the labels are read
    configs = read_yaml_configs(tree, scratch)
    main = next((config for config in configs if any(config.places.values())), Config(tree.root))
    if tree.chosen and tree.chosen.lower().endswith(CONFIG_SUFFIXES):
        yolo_config.add_outside_places(main, tree, ("labels", main.masks_folder))
    elif tree.root == tree.start:
        _climb_out_of_masks(tree)
    set_masks_apart(tree, main.masks_folder)


def _climb_out_of_masks(tree: Tree) -> None:
    """The images of `masks/` or `masks/train/` lie beside that folder."""
    for folder in (tree.start, os.path.dirname(tree.start)):
        if folded(os.path.basename(folder)) in ("masks", "mask", *MASK_FOLDERS):
            paths = [os.path.join(at, name) for at, names in tree.images.items() for name in names]
            if looks_like_masks(paths, strictly=False):
                tree.climb_to(os.path.dirname(folder))
            return


def are_the_labels(tree: Tree, options: DatasetOptions) -> bool:
    """Whether the user named a config or a label map that goes with the masks."""
    if not tree.masks or not tree.chosen:
        return False
    is_config = tree.chosen.lower().endswith(CONFIG_SUFFIXES)
    if is_config and "masks_dir" in peek(tree.chosen) and not options.literal_labels:
        return True
    maps = set(map_files(tree))
    if any(ROW_START.match(peek(path)) for path in tree.files(".txt") if path not in maps):
        return False  # it goes with YOLO's labels
    return is_config or (tree.chosen in maps and not _holds_other_labels(tree))


def _holds_other_labels(tree: Tree) -> bool:
    """A file called `labels.json` or `labels.csv` may be a label map, or the labels themselves."""
    return any(reader.label_files(tree) for reader in (coco, createml, labelstudio, table))


def _own_masks(tree: Tree) -> list[MaskFile]:
    return [mask for mask in tree.masks if tree.chosen or is_within(mask.path, tree.start)]


def are_under_another_name(tree: Tree) -> bool:
    """For a dataset with no other labels: whether a folder of any name holds masks of its images."""
    set_masks_apart(tree, None)
    return bool(tree.masks)


def read(tree: Tree, collector: Collector) -> None:
    if not tree.masks and not are_under_another_name(tree):
        return
    configs = read_yaml_configs(tree, collector)
    main = next((config for config in configs if any(config.places.values())), Config(tree.root))
    declared = {}
    if collector.options.splits != "folders":
        declared = yolo_config.declared_splits(main, tree, ImageFinder(tree, collector), collector)
        configs = leave_out_neighbours(main, configs, declared, tree, collector)
    masks = _own_masks(tree)
    maps = label_maps(masks, configs, tree, collector)
    if collector.has_errors:
        return
    objects = MaskObjects(masks, maps, collector)
    _declare_classes(objects, collector)
    has_lists = any(
        os.path.dirname(path).lower().endswith(f"imagesets{os.sep}segmentation") for path in tree.files(".txt")
    )
    image_sets = ImageSets(tree, collector, "segmentation" if has_lists else "main")
    placed = {split for splits in declared.values() for split in splits}
    for image, own in by_image(masks, objects, tree).items():
        listed = declared.get(image) or image_sets.claim(image) or image_sets.claim(own[0].path)
        by_folder = tree.folder_splits(image) or tree.folder_splits(own[0].path)
        with collector.reading(own[0].path):
            _add_image(image, listed or [split for split in by_folder if split not in placed], own, objects, collector)
    if collector.classes.keys() - {VOID} and not any(maps.values()):
        _report_unnamed(objects, masks, collector)
    ImageFinder(tree, collector).report_unclaimed("give it an empty mask")


def read_yaml_configs(tree: Tree, collector: Collector) -> list[Config]:
    return yolo_config.read_configs(tree, collector, CONFIG_SUFFIXES)


def by_image(masks: Sequence[MaskFile], objects: MaskObjects, tree: Tree) -> dict[str, list[MaskFile]]:
    """Group the masks that can be read."""
    groups = defaultdict(list)
    for mask in masks:
        if mask.path in objects.values:
            groups[mask.image or expected_image(mask.path, tree.root)].append(mask)
    return groups


def label_maps(
    masks: Sequence[MaskFile], configs: list[Config], tree: Tree, collector: Collector
) -> dict[str, LabelMap | None]:
    """Return the label map of each folder of masks: the one that the user named, or else the nearest."""
    paths, is_named = map_files(tree), True
    if (named := collector.options.class_list) not in ("auto", "legacy"):
        paths, configs = [yolo_config.named_class_list(named, tree)], []
    elif tree.chosen and not tree.chosen.lower().endswith(CONFIG_SUFFIXES):
        paths, configs = [tree.chosen], []
    elif tree.chosen and any(config.names for config in configs):
        paths = []
    else:
        is_named = False
    maps = []
    for config in configs:
        with collector.reading(config.path):
            maps.append(from_config(config))
    for path in paths:
        with collector.reading(path):
            maps.append(read_label_map(path, tree, collector))
    maps = sorted((each for each in maps if each.by_number), key=lambda each: not each.by_colour)
    if named not in ("auto", "legacy") and not maps and not collector.has_errors:
        raise ConfigError(f"dataloader.dataset.class_list is {named!r}, but that file lists no classes.")
    by_folder: dict[str, LabelMap] = {}
    for label_map in maps:
        used = by_folder.setdefault(os.path.dirname(label_map.path), label_map)
        if used is not label_map:
            _compare(used, label_map, collector)

    def nearest(folder: str) -> LabelMap | None:
        above = [] if is_named else [folder, *map(str, PurePath(folder).parents)]
        return next((by_folder[at] for at in above if at in by_folder), next(iter(maps), None))

    return {folder: nearest(folder) for folder in {os.path.dirname(mask.path) for mask in masks}}


def _compare(used: LabelMap, other: LabelMap, collector: Collector) -> None:
    """Two maps in one folder may differ in their background, but not in the order of their classes."""
    shared = set(used.by_number.values()) & set(other.by_number.values())
    ours, theirs = ([name for _, name in sorted(at.by_number.items()) if name in shared] for at in (used, other))
    if ours != theirs and not used.by_colour:
        advice = "Correct one, or name the right one in dataloader.dataset.class_list."
        collector.report("two-class-lists", used.path, f"{other.path} has its classes in another order. {advice}")


def _declare_classes(objects: MaskObjects, collector: Collector) -> None:
    """Give classes their label map's order, or that of their numbers."""
    for group in {id(group): group for group in objects.groups.values()}.values():
        legend = group.legend
        if legend.label_map:
            names = legend.classes
        elif group.are_instances or legend.is_binary:
            names = sorted(set(group.labels.values()) - {""})
        else:
            names = [legend.name_of(key) for key in legend.keys]
        with collector.reading(legend.label_map.path if legend.label_map else ""):
            for name in names:
                if name not in (BACKGROUND, VOID):
                    collector.class_id(name)
        if not group.are_instances:
            _report_unclear_ground(legend, [path for path, its in objects.groups.items() if its is group], objects)


def _report_unclear_ground(legend: Legend, paths: list[str], objects: MaskObjects) -> None:
    """The background is nearly always the larger part of an image. Where it is not, it may have been mistaken."""
    share = legend.ground_share([objects.values[path] for path in paths])
    name = legend.name_of(legend.ground)
    if legend.label_map and name not in (BACKGROUND, VOID) and share > 0.5:
        finding = f"0 is read as the class {name!r}, and covers {share:.0%} of the masks."
        advice = "If 0 is the background, put `background` first in the list."
        objects.collector.report("unclear-masks", legend.label_map.path, f"{finding} {advice}")
    elif len(legend.keys) == 1 and not legend.label_map and not legend.by_colour and share < 0.5:
        finding = f"black is read as the background, but covers only {share:.0%} of the masks."
        advice = (
            f"If the objects are black, write the lines `0 object` and `{legend.keys[-1]} background` in a classes.txt."
        )
        objects.collector.report("unclear-masks", os.path.dirname(paths[0]), f"{finding} {advice}")


def _add_image(
    path: str, splits: Sequence[str], masks: list[MaskFile], objects: MaskObjects, collector: Collector
) -> None:
    found, (width, height) = objects.of_image(masks)
    image = collector.add_image(path, splits, masks[0].path, (width, height))
    for place, (name, crop) in enumerate(found, 1):
        if name != VOID or collector.options.class_list != "legacy":  # that would make a class of it
            collector.add_object(
                image, collector.class_id(name), place, crop_box(crop), crop_to_rle(crop, height, width)
            )


def _report_unnamed(objects: MaskObjects, masks: Sequence[MaskFile], collector: Collector) -> None:
    groups = objects.groups.values()
    if any(any(group.labels.values()) for group in groups):
        return
    if all(group.are_instances for group in groups):
        reading = "each value is read as one object. If they are classes, list their names in a classes.txt"
    elif all(group.legend.is_binary for group in groups):
        reading = "each region is read as one object. To name their class, write it in a classes.txt"
    else:
        reading = "each value is read as a class. Name them in a classes.txt; if they count objects, name one class"
    collector.report("unnamed-classes", os.path.dirname(masks[0].path), f"there is no label map, so {reading}.")
