"""From labels as read to records: the repairs that all formats share, each made on whole arrays and counted."""

import os
import re
from collections import defaultdict

import numpy as np

from memdet.data.annotations.records import SPLITS, Columns, Indices, Records, Texts
from memdet.data.formats.shared.collector import Collector, plain_text
from memdet.data.limits import MAX_OBJECTS_PER_IMAGE
from memdet.data.repairs.holes import cut_holes
from memdet.data.repairs.object_table import ObjectTable
from memdet.data.repairs.outlines import align_outlines

NUMBERED = re.compile(
    r"(?i)(?!(?:label|class|category|type|grade|level|stage)[\W_]?\d)(.*?[^\d\W_])[\W_]{0,2}(\d{1,4})\)?"
)


def finish(collector: Collector, crowd_as_objects: bool, sort: bool) -> tuple[list[str], dict[str, Records]]:
    """Return the classes and the splits, adding to the collector's problems."""
    objects = ObjectTable(collector)
    objects.measure_polygons()
    objects.settle_sizes()
    if not collector.options.literal_labels:
        align_outlines(objects)
    objects.check_masks()
    objects.repair_boxes()
    if not collector.options.literal_labels:
        cut_holes(objects)
    objects.mark_classless()
    _report_numbered(collector, objects.owners, objects.class_ids)
    classes, class_ids = _order_classes(collector, objects.class_ids)
    columns = Columns(
        Texts.of([image.path for image in collector.images]),
        objects.sizes,
        objects.boxes,
        class_ids,
        objects.ignored if crowd_as_objects else objects.crowd | objects.ignored,
        objects.areas(),
        objects.has_mask,
        objects.shapes,
        {index: image.source_ids for index, image in enumerate(collector.images) if image.source_ids},
        objects.ignored,
    )
    everything = np.arange(len(collector.images))
    kept = np.flatnonzero(objects.is_kept)
    counts = np.bincount(objects.owners[kept], minlength=len(everything))
    for index in np.flatnonzero(counts > MAX_OBJECTS_PER_IMAGE):
        image = collector.images[index]
        message = f"{image.path} has {counts[index]:,} objects, and the limit is {MAX_OBJECTS_PER_IMAGE:,}."
        collector.report("over-limit", image.label_file, message)
    records = Records(columns, everything, everything, kept[np.argsort(objects.owners[kept], kind="stable")], counts)
    return classes, {
        split: records.select(np.array(members)).with_ids(_image_ids(collector, members))
        for split, members in _split_members(collector, sort).items()
    }


def _report_numbered(collector: Collector, owners: Indices, class_ids: Indices) -> None:
    """Old LabelMe counts objects in their labels: cat-1, cat-2. Unlike grades, these count up in most images."""
    if collector.class_order is None or collector.options.classes is not None:
        return
    parts = {
        at: (match[1], int(match[2])) for name, at in collector.classes.items() if (match := NUMBERED.fullmatch(name))
    }
    numbers: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by stem and image
    names = defaultdict(list)
    for name, at in collector.classes.items():
        names[parts[at][0] if at in parts else name].append(name)
    for index in np.flatnonzero(np.isin(class_ids, list(parts))):
        stem, number = parts[class_ids[index]]
        numbers[stem][owners[index]].append(number)
    for stem, images in numbers.items():
        counted = [found for found in images.values() if _counts_up(found, stem in names[stem])]
        if (
            len(names[stem]) > 1
            and len(counted) > len(images) / 2
            and any(len(found) > 1 or max(found) > 1 for found in counted)
        ):
            merged = ", ".join(f"{name}: {stem}" for name in sorted(names[stem]) if name != stem)
            message = (
                f"{len(names[stem])} classes differ only in a number. To merge them, set "
                f"dataloader.dataset.classes='{{{merged}}}'. To keep them apart, list all classes in that key."
            )
            collector.report("numbered-classes", collector.images[next(iter(images))].label_file, message)


def _counts_up(numbers: list[int], first_is_bare: bool) -> bool:
    """Whether there is no gap from the first number on. Few repeat, as the parts of one object."""
    distinct = set(numbers)
    from_first = min(distinct) <= 1 + first_is_bare and max(distinct) - min(distinct) < len(distinct)
    return from_first and len(numbers) < 2 * len(distinct)


def _order_classes(collector: Collector, class_ids: Indices) -> tuple[list[str], Indices]:
    names = list(collector.classes)
    if collector.class_order is None:
        return names, class_ids
    declared = {name: rank for rank, name in enumerate(collector.class_order)}
    if not collector.options.literal_labels:
        declared = {plain_text(name): rank for name, rank in declared.items()}
    order = sorted(range(len(names)), key=lambda at: (declared.get(names[at], len(declared)), names[at]))
    return [names[at] for at in order], np.argsort(order)[class_ids]


def _split_members(collector: Collector, sort: bool) -> dict[str, list[int]]:
    images = collector.images
    members: dict[str, list[int]] = defaultdict(list)
    rule = collector.options.splits
    is_unsplit = rule == "none" or (rule != "legacy" and _train_is_a_class(collector))
    for index in sorted(range(len(images)), key=lambda at: images[at].path) if sort else range(len(images)):
        for split in ("train",) if is_unsplit else images[index].splits or ("",):
            members[split].append(index)
    if members[""]:  # such as a file of all labels, beside the files that it was split into
        placed = {image.path for image in images if image.splits}
        unplaced = [index for index in members[""] if images[index].path not in placed]
        for index in unplaced if members["train"] else ():
            collector.report("not-in-a-split", images[index].label_file, f"{images[index].path} is in no split.")
        members["train"] = members["train"] or unplaced
    for split in SPLITS:
        _report_repeats(collector, members[split])
    return {split: members[split] for split in SPLITS if members[split]}


def _train_is_a_class(collector: Collector) -> bool:
    """Whether the only split is a folder of photos of trains, beside the folders of other classes."""
    names = {name.casefold() for name in collector.classes}
    if "train" not in names or any(split != "train" for image in collector.images for split in image.splits):
        return False
    return all(not names.isdisjoint(image.label_file.casefold().split(os.sep)) for image in collector.images)


def _report_repeats(collector: Collector, members: list[int]) -> None:
    label_files: dict[str, str] = {}
    for index in members:
        image = collector.images[index]
        if image.path not in label_files:
            label_files[image.path] = image.label_file
        elif label_files[image.path] == image.label_file:
            collector.report("listed-twice", image.label_file, f"{image.path} has two entries, and both are used.")
        else:
            message = f"{image.path} also has labels in {label_files[image.path]}. Move one file away, or name one."
            collector.report("labelled-twice", image.label_file, message)


def _image_ids(collector: Collector, members: list[int]) -> Indices:
    """Keep the data's own ids where they are distinct whole numbers, so that results can be matched with them."""
    ids = [collector.images[index].image_id for index in members]
    if all(type(value) is int and 0 <= value < 2**63 for value in ids) and len(set(ids)) == len(ids):
        return np.array(ids, np.int64)
    return np.arange(1, len(ids) + 1)
