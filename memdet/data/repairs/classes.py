"""The list of classes: taking out the labels that are no classes, warning of odd names, and putting it in order."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import compress

import numpy as np

from memdet.data.annotations.records import Indices
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.values import is_dont_care, plain_text
from memdet.data.repairs.object_table import ObjectTable

REGION_LABELS = ("__ignore__", "_background_", "__background__")  # LabelMe's labels for regions that are no objects
# A name that ends in a number, such as `cat-1` or `cat (2)`, but not one such as `grade 1`.
NUMBERED = re.compile(
    r"(?i)(?!(?:label|class|category|type|grade|level|stage)[\W_]?\d)(.*?[^\d\W_])[\W_]{0,2}(\d{1,4})\)?"
)


def mark_regions_to_ignore(objects: ObjectTable, background_labels: Collection[str]) -> None:
    """Make crowd regions of the objects whose label is no class, such as `DontCare`, and drop those labels.

    A crowd region needs a class, so each takes that of the first object in its image.
    """
    collector = objects.collector
    region_ids = []
    for name, class_id in collector.classes.items():
        means_dont_care = is_dont_care(name) and collector.options.dont_care == "ignore"
        is_region_label = means_dont_care or name in REGION_LABELS or name in background_labels
        # An unused `DontCare` goes too, so that splits that are read apart have the same classes.
        if is_region_label and (means_dont_care or class_id in objects.class_ids):
            region_ids.append(class_id)
    if not region_ids or len(region_ids) == len(collector.classes) or collector.options.class_list == "as-listed":
        return

    is_region = np.isin(objects.class_ids, region_ids)  # (N,)
    is_class = ~np.isin(np.arange(len(collector.classes)), region_ids)  # (classes,)
    new_ids = np.cumsum(is_class) - 1
    objects.class_ids = new_ids[objects.class_ids]
    collector.classes = {name: class_id for class_id, name in enumerate(compress(collector.classes, is_class))}

    images, first_objects = np.unique(objects.owners[~is_region], return_index=True)
    first_classes = np.zeros(len(objects.sizes), np.int64)
    first_classes[images] = objects.class_ids[~is_region][first_objects]
    objects.class_ids[is_region] = first_classes[objects.owners[is_region]]
    objects.ignored |= is_region


def report_numbered_classes(objects: ObjectTable) -> None:
    """Old LabelMe counts objects in their labels, as in cat-1 and cat-2. Unlike grades, these count up in an image."""
    collector = objects.collector
    if collector.class_order is None or collector.options.classes is not None:
        return
    numbered: dict[int, tuple[str, int]] = {}  # the stem and the number, by class
    names_by_stem = defaultdict(list)
    for name, class_id in collector.classes.items():
        if match := NUMBERED.fullmatch(name):
            numbered[class_id] = match[1], int(match[2])
            names_by_stem[match[1]].append(name)
        else:
            names_by_stem[name].append(name)

    numbers: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by stem, and then by image
    for index in np.flatnonzero(np.isin(objects.class_ids, list(numbered))):
        stem, number = numbered[objects.class_ids[index]]
        numbers[stem][objects.owners[index]].append(number)

    for stem, by_image in numbers.items():
        names = names_by_stem[stem]
        if len(names) > 1 and _count_objects(list(by_image.values()), first_is_bare=stem in names):
            merged = ", ".join(f"{name}: {stem}" for name in sorted(names) if name != stem)
            message = (
                f"{len(names)} classes differ only in a number. To merge them, set "
                f"dataloader.dataset.classes='{{{merged}}}'. To keep them apart, list all classes in that key."
            )
            first_image = collector.images[next(iter(by_image))]
            collector.report("numbered-classes", first_image.label_file, message)


def ordered_classes(collector: Collector, class_ids: Indices) -> tuple[list[str], Indices]:
    """Return the classes in their final order, and the objects' class ids in that order."""
    names = list(collector.classes)
    if collector.class_order is None:
        return names, class_ids
    ranks = {name: rank for rank, name in enumerate(collector.class_order)}
    if not collector.options.literal_labels:
        ranks = {plain_text(name): rank for name, rank in ranks.items()}
    ordered = sorted(names, key=lambda name: (ranks.get(name, len(ranks)), name))
    new_ids = np.argsort([collector.classes[name] for name in ordered])
    return ordered, new_ids[class_ids]


def _count_objects(numbers_by_image: list[list[int]], first_is_bare: bool) -> bool:
    counting = [numbers for numbers in numbers_by_image if _counts_up(numbers, first_is_bare)]
    gets_past_one = any(len(numbers) > 1 or max(numbers) > 1 for numbers in counting)
    return len(counting) > len(numbers_by_image) / 2 and gets_past_one


def _counts_up(numbers: list[int], first_is_bare: bool) -> bool:
    """Whether an image's numbers run from the first without a gap. A few may repeat, as the parts of one object."""
    distinct = set(numbers)
    highest_start = 2 if first_is_bare else 1  # as in cat, cat-2, cat-3
    has_no_gap = max(distinct) - min(distinct) < len(distinct)
    return min(distinct) <= highest_start and has_no_gap and len(numbers) < 2 * len(distinct)
