"""Running the repairs in their order, and making the records of each split."""

import os
from collections import defaultdict

import numpy as np

from memdet.data.annotations.records import SPLITS, Columns, Indices, Records, Texts
from memdet.data.formats.shared.collector import Collector
from memdet.data.limits import MAX_OBJECTS_PER_IMAGE
from memdet.data.repairs.boxes import object_areas, repair_boxes, settle_unknown_sizes, take_corners
from memdet.data.repairs.classes import mark_regions_to_ignore, ordered_classes, report_numbered_classes
from memdet.data.repairs.holes import cut_holes
from memdet.data.repairs.masks import check_masks, measure_polygons
from memdet.data.repairs.object_table import ObjectTable
from memdet.data.repairs.outlines import align_outlines
from memdet.structures.affine import box_corners

NO_SPLIT = ""


def finish(collector: Collector, crowd_as_objects: bool, sort: bool) -> tuple[list[str], dict[str, Records]]:
    """Return the classes and the splits. Each repair is added to the collector's problems.

    With `sort`, the images of each split are put in the order of their paths.
    """
    objects = _repaired_objects(collector)
    classes, class_ids = ordered_classes(collector, objects.class_ids)
    everything = _all_records(objects, class_ids, crowd_as_objects)
    _report_crowded_images(everything, collector)
    if everything.is_oriented:
        _give_corners_to_upright_boxes(everything.columns)

    splits = {}
    for split, members in _split_members(collector, sort).items():
        splits[split] = everything.select(np.array(members)).with_ids(_image_ids(collector, members))
    return classes, splits


def _repaired_objects(collector: Collector) -> ObjectTable:
    is_literal = collector.options.literal_labels
    objects = ObjectTable(collector)
    measure_polygons(objects)
    settle_unknown_sizes(objects)
    take_corners(objects)
    if not is_literal:
        align_outlines(objects)
    check_masks(objects)
    repair_boxes(objects)
    background_labels: set[str] = set()
    if not is_literal:
        background_labels = cut_holes(objects)
    mark_regions_to_ignore(objects, background_labels)
    report_numbered_classes(objects)
    return objects


def _all_records(objects: ObjectTable, class_ids: Indices, crowd_as_objects: bool) -> Records:
    images = objects.collector.images
    crowd = objects.ignored
    if not crowd_as_objects:
        crowd = objects.ignored | objects.crowd
    columns = Columns(
        file_names=Texts.of([image.path for image in images]),
        sizes=objects.sizes,
        boxes=objects.boxes,
        class_ids=class_ids,
        crowd=crowd,
        areas=object_areas(objects),
        has_mask=objects.has_mask,
        shapes=objects.shapes,
        source_ids={index: image.source_ids for index, image in enumerate(images) if image.source_ids},
        ignored=objects.ignored,
        corners=objects.corners,
    )
    kept = np.flatnonzero(objects.is_kept)
    kept_by_image = kept[np.argsort(objects.owners[kept], kind="stable")]
    counts = np.bincount(objects.owners[kept], minlength=len(images))
    indices = np.arange(len(images))
    return Records(columns, indices, indices, kept_by_image, counts)


def _give_corners_to_upright_boxes(columns: Columns) -> None:
    """Among oriented boxes, an upright box is one whose angle is 0, though some formats do not say so."""
    assert columns.corners is not None
    is_plain_box = np.isnan(columns.corners[:, 0, 0]) & ~columns.has_mask
    columns.corners[is_plain_box] = box_corners(columns.boxes[is_plain_box])


def _report_crowded_images(everything: Records, collector: Collector) -> None:
    counts = everything.object_counts
    for index in np.flatnonzero(counts > MAX_OBJECTS_PER_IMAGE):
        image = collector.images[index]
        message = f"{image.path} has {counts[index]:,} objects, and the limit is {MAX_OBJECTS_PER_IMAGE:,}."
        collector.report("over-limit", image.label_file, message)


def _split_members(collector: Collector, sort: bool) -> dict[str, list[int]]:
    """Return the indices of the images of each split that has any."""
    images = collector.images
    order = list(range(len(images)))
    if sort:
        order.sort(key=lambda index: images[index].path)

    members: dict[str, list[int]] = defaultdict(list)
    rule = collector.options.splits
    if rule == "none" or (rule != "any-word" and _train_is_a_class(collector)):
        members["train"] = order
    else:
        for index in order:
            for split in images[index].splits or (NO_SPLIT,):
                members[split].append(index)
    _place_images_without_split(members, collector)
    for split in SPLITS:
        _report_repeats(collector, members[split])
    return {split: members[split] for split in SPLITS if members[split]}


def _place_images_without_split(members: dict[str, list[int]], collector: Collector) -> None:
    """Such images are the training split if there is no other. Otherwise they are left out."""
    images = collector.images
    # A file of all labels may lie beside the files that it was split into.
    placed = {image.path for image in images if image.splits}
    unplaced = [index for index in members[NO_SPLIT] if images[index].path not in placed]
    if not members["train"]:
        members["train"] = unplaced
        return
    for index in unplaced:
        collector.report("not-in-a-split", images[index].label_file, f"{images[index].path} is in no split.")


def _train_is_a_class(collector: Collector) -> bool:
    """Whether the only split is a folder of photos of trains, beside the folders of the other classes."""
    names = {name.casefold() for name in collector.classes}
    if "train" not in names:
        return False
    for image in collector.images:
        is_in_another_split = any(split != "train" for split in image.splits)
        is_in_a_class_folder = not names.isdisjoint(image.label_file.casefold().split(os.sep))
        if is_in_another_split or not is_in_a_class_folder:
            return False
    return True


def _report_repeats(collector: Collector, members: list[int]) -> None:
    first_label_files: dict[str, str] = {}  # by image
    for index in members:
        image = collector.images[index]
        first = first_label_files.get(image.path)
        if first is None:
            first_label_files[image.path] = image.label_file
        elif first == image.label_file:
            collector.report("listed-twice", image.label_file, f"{image.path} has two entries, and both are used.")
        else:
            message = f"{image.path} also has labels in {first}. Move one file away, or name one."
            collector.report("labelled-twice", image.label_file, message)


def _image_ids(collector: Collector, members: list[int]) -> Indices:
    """Keep the dataset's own ids if they are distinct whole numbers, so that results can be matched with them."""
    ids = [collector.images[index].image_id for index in members]
    are_whole_numbers = all(type(value) is int and 0 <= value < 2**63 for value in ids)
    if are_whole_numbers and len(set(ids)) == len(ids):
        return np.array(ids, np.int64)
    return np.arange(1, len(ids) + 1)
