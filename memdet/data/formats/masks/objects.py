"""From masks to objects.

In a *mask of classes*, each value stands for a class, and each connected region is one object. In a *mask of
instances*, each value is one object.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from memdet.data.formats.masks.label_maps import LabelMap
from memdet.data.formats.masks.legend import BACKGROUND, UNNAMED, VOID, Legend
from memdet.data.formats.masks.pixels import MaskValues, Values, read_mask
from memdet.data.formats.masks.regions import (
    Found,
    connected_regions,
    crops_by_class,
    crops_by_value,
    require_few_enough,
    void_regions,
)
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.mask_names import IMAGE_WORD, MASK_ENDING, MASK_WORD
from memdet.data.formats.shared.split_names import SPLIT_WORDS, words_of
from memdet.data.formats.shared.tree import MaskFile, folded
from memdet.data.problems import LabelError
from memdet.structures import MaskCrop

Size = tuple[int, int]  # width and height

INSTANCE_WORD = re.compile(r"inst|instances?|objects?|segmentationobject\w*")
COLOUR_WORDS = frozenset({"color", "colour", "colored", "coloured", "rgb"})
NUMBERING = re.compile(r"(v|obj)?\d+(st|nd|rd|th)?|[\da-f]{16,}")  # a count, a version or a hash
IDS_PER_CLASS = 1000  # Cityscapes and MOTS number an object as its class times this, plus a count
FILES_SAMPLED = 20
MAX_THREADS = 8


@dataclass(eq=False)
class MaskGroup:
    """Masks of one kind that share a label map."""

    legend: Legend
    are_instances: bool
    classes_in_paths: dict[str, str] = field(default_factory=dict)  # by mask, for binary masks such as masks/cat/a.png


class MaskObjects:
    """Reads every mask once to learn what the values mean, and again for its objects, so that few are in memory."""

    def __init__(self, masks: Sequence[MaskFile], maps: dict[str, LabelMap | None], collector: Collector) -> None:
        """`maps` has the label map of each folder of masks."""
        self.collector = collector
        masks = _without_coloured_copies(masks)
        self.values = _summarise(masks, collector)  # by path, of the masks that can be read
        self.groups: dict[str, MaskGroup] = {}  # by path

        members: dict[tuple[str, bool], list[MaskFile]] = defaultdict(list)
        for mask in masks:
            if mask.path in self.values:
                label_map = maps[os.path.dirname(mask.path)]
                map_path = label_map.path if label_map else ""
                members[map_path, _is_named_as_instances(mask)].append(mask)
        for (_, are_named_as_instances), own in members.items():
            group = self._group(own, maps[os.path.dirname(own[0].path)], are_named_as_instances)
            for mask in own:
                self.groups[mask.path] = group

    def of_image(self, masks: Sequence[MaskFile]) -> tuple[list[Found], Size]:
        """Return the objects in the masks of one image, and the masks' size."""
        masks = sorted(masks, key=lambda mask: mask.path)
        of_instances = [mask for mask in masks if self.groups[mask.path].are_instances]
        of_classes = [mask for mask in masks if not self.groups[mask.path].are_instances]
        if of_instances:
            found, size = self._instances(of_instances[0], next(iter(of_classes), None))
        else:
            found, size = self._regions_of_classes(of_classes)
        require_few_enough(len(found))
        return found, size

    def has_instances(self, masks: Sequence[MaskFile]) -> bool:
        return any(self.groups[mask.path].are_instances for mask in masks)

    def _group(self, masks: list[MaskFile], label_map: LabelMap | None, are_named_as_instances: bool) -> MaskGroup:
        values = [self.values[mask.path] for mask in masks]
        legend = Legend(values, label_map)
        if legend.is_binary:
            classes_in_paths = {mask.path: _class_in_path(mask) for mask in masks}
            names = set(classes_in_paths.values())
            if len(names - {""}) > 1 or names <= set(legend.classes):
                return MaskGroup(Legend(values, None), are_instances=False, classes_in_paths=classes_in_paths)
            if not are_named_as_instances:
                return MaskGroup(legend, are_instances=False)
        if are_named_as_instances:
            # A label map's colours and numbers are those of classes, even where an instance has the same.
            numbering = Legend(values, None)
            numbering.label_map = legend.label_map
            numbering.names = legend.names
            return MaskGroup(numbering, are_instances=True)
        if label_map:
            return MaskGroup(legend, are_instances=_outnumber_their_map(legend, label_map))
        return MaskGroup(legend, are_instances=self._look_like_instances(masks, legend))

    def _look_like_instances(self, masks: list[MaskFile], legend: Legend) -> bool:
        """Judge masks that have no label map. Instances are numbered afresh in each file, and each is one region."""
        summaries = [self.values[mask.path] for mask in masks]
        values_by_file = [[value for value in each.counts if legend.is_object(each, value)] for each in summaries]
        count_up = all(values == list(range(1, len(values) + 1)) for values in values_by_file)
        counts_vary = len(set(map(len, values_by_file)) - {0}) > 2
        have_16_bits = any(each.kind == "deep" for each in summaries)
        value_count = sum(map(len, values_by_file))
        colours_rarely_repeat = legend.by_colour and len(legend.keys) > max(0.9 * value_count, FILES_SAMPLED)

        if have_16_bits and (count_up or max(legend.keys) > 255):
            return True
        if have_16_bits or colours_rarely_repeat or (count_up and counts_vary):
            return _most_values_are_one_region(masks, legend)
        return False

    def _regions_of_classes(self, masks: list[MaskFile]) -> tuple[list[Found], Size]:
        group = self.groups[masks[0].path]
        used = self._masks_to_use(masks, group)
        files_per_class = Counter(group.classes_in_paths.get(mask.path) for mask in used)
        found: list[Found] = []
        sizes = set()
        for mask in used:
            pixels, summary = read_mask(mask.path)
            sizes.add(_size_of(pixels))
            class_in_path = group.classes_in_paths.get(mask.path)
            for name, crop in crops_by_class(pixels, summary, group.legend).items():
                if name == VOID:
                    found += void_regions(crop)
                elif files_per_class[class_in_path] > 1:  # there is a file for each object
                    found.append(Found(class_in_path or name, crop))
                else:
                    found += [Found(class_in_path or name, region) for region in connected_regions(crop)]
        if len(sizes) > 1:
            raise LabelError("the masks of its image have different sizes.")
        return found, sizes.pop()

    def _masks_to_use(self, masks: list[MaskFile], group: MaskGroup) -> list[MaskFile]:
        """An image may have several masks if each is binary: one for each class, or one for each object."""
        used = masks[:1]
        if group.legend.is_binary:
            used = [mask for mask in masks if self.groups[mask.path] is group]
        if len({group.classes_in_paths.get(mask.path) for mask in used}) < 2:  # then other folders hold other versions
            folder = os.path.dirname(used[0].path)
            used = [mask for mask in used if os.path.dirname(mask.path) == folder]
        for mask in sorted(set(masks) - set(used)):
            self.collector.report("ignored-file", mask.path, f"the image's mask is {used[0].path}.")
        return used

    def _instances(self, of_instances: MaskFile, of_classes: MaskFile | None) -> tuple[list[Found], Size]:
        pixels, summary = read_mask(of_instances.path)
        legend = self.groups[of_instances.path].legend
        crops = crops_by_value(pixels, summary)
        instances = {value: crop for value, crop in crops.items() if legend.is_object(summary, value)}
        if of_classes is None:
            found = [Found(_class_of_number(value, legend, of_instances), crop) for value, crop in instances.items()]
            voids = [crop for value, crop in crops.items() if value in legend.voids]
        else:
            class_pixels, class_summary = read_mask(of_classes.path)
            if class_pixels.shape != pixels.shape:
                raise LabelError(f"{of_instances.path} and {of_classes.path} have different sizes.")
            class_legend = self.groups[of_classes.path].legend
            found = []
            for crop in instances.values():
                found.append(Found(_commonest_class(crop, class_pixels, class_summary, class_legend), crop))
            by_class = crops_by_class(class_pixels, class_summary, class_legend)
            voids = [crop for name, crop in by_class.items() if name == VOID]

        found = [each for each in found if each.name not in (BACKGROUND, VOID)]
        for crop in voids:
            found += void_regions(crop)
        return found, _size_of(pixels)


def _size_of(pixels: Values) -> Size:
    height, width = pixels.shape
    return width, height


def _summarise(masks: Sequence[MaskFile], collector: Collector) -> dict[str, MaskValues]:
    def summary_or_error(mask: MaskFile) -> MaskValues | LabelError:
        try:
            return read_mask(mask.path)[1]
        except LabelError as error:
            return error

    summaries = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:  # decoding releases the GIL
        for mask, result in zip(masks, pool.map(summary_or_error, masks), strict=True):
            if isinstance(result, LabelError):
                collector.report_error(result, mask.path)
            else:
                summaries[mask.path] = result
    return summaries


def _without_coloured_copies(masks: Sequence[MaskFile]) -> list[MaskFile]:
    """Datasets such as Cityscapes have a second mask of each image in colour, for people to look at."""
    plain = [mask for mask in masks if not _is_named_as_coloured(mask) and not _is_named_as_instances(mask)]
    images_with_plain_mask = {mask.image for mask in plain if mask.image}
    return [mask for mask in masks if not _is_named_as_coloured(mask) or mask.image not in images_with_plain_mask]


def _words_in_path(mask: MaskFile) -> list[str]:
    return [word for text in mask.words for word in words_of(text)]


def _is_named_as_instances(mask: MaskFile) -> bool:
    return any(map(INSTANCE_WORD.fullmatch, _words_in_path(mask)))


def _is_named_as_coloured(mask: MaskFile) -> bool:
    return not COLOUR_WORDS.isdisjoint(_words_in_path(mask))


def _class_in_path(mask: MaskFile) -> str:
    """Return the class in `masks/cat/a.png`, `cat_masks/a.png` or `a_cat.png`."""
    if not mask.image:
        return ""
    return "_".join(filter(_may_be_class, mask.words))


def _may_be_class(text: str) -> bool:
    if NUMBERING.fullmatch(folded(text)):
        return False
    words = words_of(text) if text.isascii() else [text]
    return not all(map(_is_word_of_layout, words))


def _is_word_of_layout(word: str) -> bool:
    if word in SPLIT_WORDS or word == "ground":  # as in `ground_truth`
        return True
    return any(pattern.fullmatch(word) for pattern in (MASK_WORD, MASK_ENDING, IMAGE_WORD))


def _outnumber_their_map(legend: Legend, label_map: LabelMap) -> bool:
    """Whether the masks have values that the label map does not name, because they number instances."""
    if all(key in legend.names for key in legend.keys):
        return False
    has_one_class = len(legend.classes) == 1 and not label_map.by_colour
    thousands_are_classes = all(key // IDS_PER_CLASS in legend.names for key in legend.keys)
    return has_one_class or (thousands_are_classes and not legend.by_colour and max(legend.keys) >= IDS_PER_CLASS)


def _most_values_are_one_region(masks: list[MaskFile], legend: Legend) -> bool:
    region_counts = []
    step = max(len(masks) // FILES_SAMPLED, 1)
    for mask in masks[::step]:
        pixels, summary = read_mask(mask.path)
        for value, crop in crops_by_value(pixels, summary).items():
            if legend.is_object(summary, value):
                region_counts.append(len(connected_regions(crop)))
    return region_counts.count(1) >= 0.8 * len(region_counts)


def _class_of_number(value: int, legend: Legend, mask: MaskFile) -> str:
    """Return the class of an instance, where there is no mask of classes to tell."""
    if len(legend.classes) == 1:
        return legend.classes[0]
    # Plain counts reach the thousands too, but they do so without gaps.
    thousands_are_classes = not legend.by_colour and legend.keys[-1] >= max(IDS_PER_CLASS, 2 * len(legend.keys))
    class_number = value // IDS_PER_CLASS or value
    if thousands_are_classes and legend.classes:
        return legend.name_of(class_number)
    if thousands_are_classes and _is_named_as_instances(mask):
        return str(class_number)
    if legend.classes:
        raise LabelError("the mask numbers objects, and no mask of classes says which class each has.")
    return UNNAMED


def _commonest_class(crop: MaskCrop, class_pixels: Values, summary: MaskValues, legend: Legend) -> str:
    """Return the class that most of an instance's pixels have in the mask of classes."""
    height, width = crop.pixels.shape
    window = class_pixels[crop.top : crop.top + height, crop.left : crop.left + width]
    values, counts = np.unique(window[crop.pixels], return_counts=True)
    names = [legend.meaning(summary, value) for value in values[np.argsort(-counts)].tolist()]
    return next((name for name in names if name not in (BACKGROUND, VOID)), BACKGROUND)
