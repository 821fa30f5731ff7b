"""Reading a dataset whose labels are masks: class numbers, palettes, colours, instance numbers, or black and white.

`files` finds the masks and their images. `pixels` decodes one mask, `label_maps` reads the file that names its values,
and `legend` decides what each value means. `objects` and `regions` then cut each mask into objects.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.formats import createml
from memdet.data.formats.coco import reader as coco
from memdet.data.formats.labelstudio import reader as labelstudio
from memdet.data.formats.masks.files import expected_image, set_masks_apart
from memdet.data.formats.masks.label_maps import LabelMap, from_config, map_files, read_label_map
from memdet.data.formats.masks.legend import BACKGROUND, VOID, Legend
from memdet.data.formats.masks.objects import MaskGroup, MaskObjects
from memdet.data.formats.masks.pixels import looks_like_masks
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.finder import ImageFinder
from memdet.data.formats.shared.image_sets import ImageSets
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.text import peek
from memdet.data.formats.shared.tree import MASK_FOLDERS, MaskFile, Tree, folded, is_within
from memdet.data.formats.table import reader as table
from memdet.data.formats.yolo import places
from memdet.data.formats.yolo.classes import TWO_LISTS_ADVICE
from memdet.data.formats.yolo.config import YAML_SUFFIXES, Config, main_config, named_class_list, read_configs
from memdet.data.formats.yolo.neighbours import leave_out_neighbours
from memdet.data.formats.yolo.rows import starts_with_row
from memdet.data.options import DatasetOptions
from memdet.errors import ConfigError

PLACE_FORMAT = "region {}"


def label_files(tree: Tree) -> list[str]:
    return [mask.path for mask in _own_masks(tree)]


def read(tree: Tree, collector: Collector) -> None:
    if not tree.masks and not are_under_another_name(tree):
        return
    configs = read_configs(tree, collector, YAML_SUFFIXES)
    main = main_config(configs) or Config(tree.root)
    declared = places.DeclaredSplits()
    if collector.options.splits != "folders":
        declared = places.declared_splits(main, ImageFinder(tree, collector))
        configs = leave_out_neighbours(main, configs, declared.by_image, tree, collector)
    masks = _own_masks(tree)
    maps = label_maps(masks, configs, tree, collector)
    if collector.has_errors:
        return

    objects = MaskObjects(masks, maps, collector)
    for group in dict.fromkeys(objects.groups.values()):
        _declare_classes(group, collector)
        if not group.are_instances:
            _report_unclear_background(group, objects)
    image_sets = _image_sets(tree, collector)
    for image, own in by_image(masks, objects, tree).items():
        first_mask = own[0].path
        listed = declared.by_image.get(image) or image_sets.claim(image) or image_sets.claim(first_mask)
        by_folder = tree.folder_splits(image) or tree.folder_splits(first_mask)
        with collector.reading(first_mask):
            _add_image(image, listed or declared.splits_of(image, by_folder), own, objects)
    if collector.classes.keys() - {VOID} and not any(maps.values()):
        _report_unnamed_classes(objects, masks)
    ImageFinder(tree, collector).report_unclaimed("give it an empty mask")


def find_masks(tree: Tree, options: DatasetOptions) -> None:
    """Take the masks out of the tree's images. This is done whatever the format of the labels is."""
    scratch = Collector(options=options)  # what is wrong with a config is reported when the labels are read
    main = main_config(read_configs(tree, scratch, YAML_SUFFIXES)) or Config(tree.root)
    if _is_yaml(tree.chosen):
        places.add_outside_places(main, tree, ("labels", main.masks_folder))
    elif tree.root == tree.start:
        _climb_out_of_masks(tree)
    set_masks_apart(tree, main.masks_folder)


def are_the_labels(tree: Tree, options: DatasetOptions) -> bool:
    """Whether the file that the user named is a config or a label map that goes with the masks."""
    if not tree.masks or not tree.chosen:
        return False
    if _is_yaml(tree.chosen) and "masks_dir" in peek(tree.chosen) and not options.literal_labels:
        return True
    maps = set(map_files(tree))
    if any(starts_with_row(path) for path in tree.files(".txt") if path not in maps):
        return False  # it goes with YOLO's labels
    if _is_yaml(tree.chosen):
        return True
    # A file called `labels.json` or `labels.csv` may be a label map, or it may hold the labels themselves.
    return tree.chosen in maps and not any(reader.label_files(tree) for reader in (coco, createml, labelstudio, table))


def are_under_another_name(tree: Tree) -> bool:
    """For a dataset with no other labels: whether a folder of any name holds masks of its images."""
    set_masks_apart(tree, None)
    return bool(tree.masks)


def by_image(masks: Sequence[MaskFile], objects: MaskObjects, tree: Tree) -> dict[str, list[MaskFile]]:
    """Group the masks that can be read by the path of their image."""
    groups = defaultdict(list)
    for mask in masks:
        if mask.path in objects.values:
            groups[mask.image or expected_image(mask.path, tree.root)].append(mask)
    return groups


def label_maps(
    masks: Sequence[MaskFile], configs: list[Config], tree: Tree, collector: Collector
) -> dict[str, LabelMap | None]:
    """Return the label map of each folder of masks: the one that the user named, or else the nearest."""
    named = _named_label_maps(configs, tree, collector)
    maps = named
    if maps is None:
        maps = _read_label_maps(configs, map_files(tree), tree, collector)
    by_folder: dict[str, LabelMap] = {}
    for label_map in maps:
        used = by_folder.setdefault(os.path.dirname(label_map.path), label_map)
        if used is not label_map:
            _compare(used, label_map, collector)

    def map_for(folder: str) -> LabelMap | None:
        if named is None:
            for above in (folder, *map(str, PurePath(folder).parents)):
                if above in by_folder:
                    return by_folder[above]
        return next(iter(maps), None)

    return {folder: map_for(folder) for folder in {os.path.dirname(mask.path) for mask in masks}}


def _named_label_maps(configs: list[Config], tree: Tree, collector: Collector) -> list[LabelMap] | None:
    """Return None if the user has named no label map."""
    class_list = collector.options.class_list
    if class_list not in ("auto", "as-listed"):
        maps = _read_label_maps([], [named_class_list(class_list, tree)], tree, collector)
        if not maps and not collector.has_errors:
            raise ConfigError(f"dataloader.dataset.class_list is {class_list!r}, but that file lists no classes.")
        return maps
    if tree.chosen and not _is_yaml(tree.chosen):
        return _read_label_maps([], [tree.chosen], tree, collector)
    if tree.chosen and any(config.names for config in configs):
        return _read_label_maps(configs, [], tree, collector)
    return None


def _read_label_maps(configs: list[Config], paths: list[str], tree: Tree, collector: Collector) -> list[LabelMap]:
    """Return the maps that name any class. Those that also give colours come first."""
    maps = []
    for config in configs:
        with collector.reading(config.path):
            maps.append(from_config(config))
    for path in paths:
        with collector.reading(path):
            maps.append(read_label_map(path, tree, collector))
    maps = [label_map for label_map in maps if label_map.by_number]
    return sorted(maps, key=lambda label_map: not label_map.by_colour)


def _compare(used: LabelMap, other: LabelMap, collector: Collector) -> None:
    """Two maps in one folder may differ in their background, but not in the order of their classes."""
    shared = set(used.by_number.values()) & set(other.by_number.values())

    def order_in(label_map: LabelMap) -> list[str]:
        return [name for _, name in sorted(label_map.by_number.items()) if name in shared]

    if order_in(used) != order_in(other) and not used.by_colour:
        message = f"{other.path} has its classes in another order. {TWO_LISTS_ADVICE}"
        collector.report("two-class-lists", used.path, message)


def _is_yaml(path: str | None) -> bool:
    return path is not None and path.lower().endswith(YAML_SUFFIXES)


def _own_masks(tree: Tree) -> list[MaskFile]:
    return [mask for mask in tree.masks if tree.chosen or is_within(mask.path, tree.start)]


def _climb_out_of_masks(tree: Tree) -> None:
    """If the user named `masks/` or `masks/train/`, the images lie beside that folder."""
    for folder in (tree.start, os.path.dirname(tree.start)):
        if folded(os.path.basename(folder)) in ("masks", "mask", *MASK_FOLDERS):
            pictures = [os.path.join(parent, name) for parent, names in tree.images.items() for name in names]
            if looks_like_masks(pictures, strictly=False):
                tree.climb_to(os.path.dirname(folder))
            return


def _image_sets(tree: Tree, collector: Collector) -> ImageSets:
    """Pascal VOC has lists of their own for the images that have masks."""
    folders = {os.path.dirname(path).lower() for path in tree.files(".txt")}
    if any(folder.endswith(os.path.join("imagesets", "segmentation")) for folder in folders):
        return ImageSets(tree, collector, "segmentation")
    return ImageSets(tree, collector, "main")


def _declare_classes(group: MaskGroup, collector: Collector) -> None:
    """Add the classes in the order of their label map, or else in that of their names or numbers."""
    legend = group.legend
    if legend.label_map:
        names = legend.classes
    elif group.are_instances or legend.is_binary:
        names = sorted(set(group.classes_in_paths.values()))
    else:
        names = [legend.name_of(key) for key in legend.keys]
    with collector.reading(legend.label_map.path if legend.label_map else ""):
        for name in names:
            if name not in (BACKGROUND, VOID):
                collector.class_id(name)


def _report_unclear_background(group: MaskGroup, objects: MaskObjects) -> None:
    """The background is nearly always the larger part of an image. Where it is not, it may have been mistaken."""
    legend = group.legend
    paths = [path for path, its_group in objects.groups.items() if its_group is group]
    share = legend.background_share([objects.values[path] for path in paths])
    name = legend.name_of(legend.background_key)
    if legend.label_map and name not in (BACKGROUND, VOID) and share > 0.5:
        message = (
            f"0 is read as the class {name!r}, and covers {share:.0%} of the masks. "
            "If 0 is the background, put `background` first in the list."
        )
        objects.collector.report("unclear-masks", legend.label_map.path, message)
    elif _is_black_and_one_grey(legend) and share < 0.5:
        message = (
            f"black is read as the background, but covers only {share:.0%} of the masks. If the objects are black, "
            f"write the lines `0 object` and `{legend.keys[-1]} background` in a classes.txt."
        )
        objects.collector.report("unclear-masks", os.path.dirname(paths[0]), message)


def _is_black_and_one_grey(legend: Legend) -> bool:
    return len(legend.keys) == 1 and not legend.label_map and not legend.by_colour


def _add_image(path: str, splits: Sequence[str], masks: list[MaskFile], objects: MaskObjects) -> None:
    collector = objects.collector
    found, (width, height) = objects.of_image(masks)
    image = collector.add_image(path, splits, masks[0].path, (width, height))
    for place, (name, crop) in enumerate(found, 1):
        if name == VOID and collector.options.class_list == "as-listed":
            continue  # under that rule, the label of a region to ignore would become a class
        shape = Shape(crop.box, crop_to_rle(crop, height, width))
        collector.add_object(image, collector.class_id(name), place, shape)


def _report_unnamed_classes(objects: MaskObjects, masks: Sequence[MaskFile]) -> None:
    groups = set(objects.groups.values())
    if any(any(group.classes_in_paths.values()) for group in groups):
        return
    if all(group.are_instances for group in groups):
        reading = "each value is read as one object. If they are classes, list their names in a classes.txt"
    elif all(group.legend.is_binary for group in groups):
        reading = "each region is read as one object. To name their class, write it in a classes.txt"
    else:
        reading = "each value is read as a class. Name them in a classes.txt; if they count objects, name one class"
    message = f"there is no label map, so {reading}."
    objects.collector.report("unnamed-classes", os.path.dirname(masks[0].path), message)
