"""From masks to objects: one for each connected region of a class, or one for each number in a mask of instances."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from memdet.data.formats.masks.files import IMAGE_WORD, MASK_ENDING, MASK_WORD
from memdet.data.formats.masks.label_maps import LabelMap
from memdet.data.formats.masks.legend import BACKGROUND, UNNAMED, VOID, Legend
from memdet.data.formats.masks.pixels import MaskValues, Values, read_mask
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.split_names import SPLIT_WORDS, words_of
from memdet.data.formats.shared.tree import MaskFile, folded
from memdet.data.limits import MAX_OBJECTS_PER_IMAGE
from memdet.data.problems import LabelError
from memdet.structures import MaskCrop

Found = tuple[str, MaskCrop]  # an object's class and mask

INSTANCE_WORD = re.compile(r"inst|instances?|objects?|segmentationobject\w*")
NUMBERING = re.compile(r"(v|obj)?\d+(st|nd|rd|th)?|[\da-f]{16,}")  # a count, a version or a hash
EIGHT_NEIGHBOURS = np.ones((3, 3), np.bool_)
THINNEST_VOID = 9  # pixels; VOC's line of void around each object has 5, and is no region to ignore
IDS_PER_CLASS = 1000  # Cityscapes and MOTS number an object as its class times this, plus a count
FILES_SAMPLED = 20
MAX_THREADS = 8


@dataclass
class _Group:
    """Masks of one kind that share a label map."""

    legend: Legend
    are_instances: bool
    labels: dict[str, str] = field(default_factory=dict)  # the class of each binary mask whose path names one


class MaskObjects:
    """Reads every mask once to learn what the values mean, and again for its objects, so that few are in memory."""

    def __init__(self, masks: Sequence[MaskFile], maps: dict[str, LabelMap | None], collector: Collector) -> None:
        """`maps` has the label map of each folder of masks."""
        self.collector = collector
        with_plain = {mask.image for mask in masks if not _is_for_show(mask) and not _names_instances(mask)} - {None}
        masks = [mask for mask in masks if not _is_for_show(mask) or mask.image not in with_plain]
        self.values: dict[str, MaskValues] = {}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:  # decoding releases the GIL
            for mask, result in zip(masks, pool.map(_survey, masks), strict=True):
                if isinstance(result, LabelError):
                    collector.report_error(result, mask.path)
                else:
                    self.values[mask.path] = result
        members: dict[tuple[str, bool], list[MaskFile]] = defaultdict(list)
        for mask in masks:
            if mask.path in self.values:
                label_map = maps[os.path.dirname(mask.path)]
                members[label_map.path if label_map else "", _names_instances(mask)].append(mask)
        self.groups: dict[str, _Group] = {}
        for (_, are_named_instances), own in members.items():
            group = self._group(own, maps[os.path.dirname(own[0].path)], are_named_instances)
            self.groups |= {mask.path: group for mask in own}

    def of_image(self, masks: Sequence[MaskFile]) -> tuple[list[Found], tuple[int, int]]:
        """Return the objects in one image's masks, and the masks' width and height."""
        masks = sorted(masks, key=lambda mask: mask.path)
        instances = [mask for mask in masks if self.groups[mask.path].are_instances]
        classes = [mask for mask in masks if not self.groups[mask.path].are_instances]
        if instances:
            found, size = self._numbered(instances[0], next(iter(classes), None))
        else:
            found, size = self._by_class(classes)
        if len(found) > MAX_OBJECTS_PER_IMAGE:
            raise _too_many(len(found))
        return found, size

    def has_instances(self, masks: Sequence[MaskFile]) -> bool:
        return any(self.groups[mask.path].are_instances for mask in masks)

    def _group(self, masks: list[MaskFile], label_map: LabelMap | None, are_named_instances: bool) -> _Group:
        values = [self.values[mask.path] for mask in masks]
        legend = Legend(values, label_map)
        if legend.is_binary:
            labels = {mask.path: _label_in(mask) for mask in masks}
            if len(set(labels.values()) - {""}) > 1 or set(labels.values()) <= set(legend.classes):
                return _Group(Legend(values, None), False, labels)
            if not are_named_instances:
                return _Group(legend, False)
        if are_named_instances:
            # A label map's colours and numbers are those of classes, even where an instance has the same.
            numbering = Legend(values, None)
            numbering.label_map, numbering.names = legend.label_map, legend.names
            return _Group(numbering, True)
        if label_map:
            named = [key for key in legend.keys if key in legend.names]
            is_coded = bool(legend.keys) and all(key // IDS_PER_CLASS in legend.names for key in legend.keys)
            is_coded = is_coded and not legend.by_colour and max(legend.keys) >= IDS_PER_CLASS
            has_one_class = len(legend.classes) == 1 and not label_map.by_colour
            return _Group(legend, len(named) < len(legend.keys) and (has_one_class or is_coded))
        return _Group(legend, self._count_objects(masks, legend))

    def _count_objects(self, masks: list[MaskFile], legend: Legend) -> bool:
        """Whether the values of masks with no label map number their objects: each is one region, and they count up."""
        summaries = [self.values[mask.path] for mask in masks]
        used = [[value for value in each.counts if legend.is_object(each, value)] for each in summaries]
        counts = set(map(len, used)) - {0}
        count_up = all(values == list(range(1, len(values) + 1)) for values in used)
        is_deep = any(each.kind == "deep" for each in summaries)
        are_colours_fresh = legend.by_colour and len(legend.keys) > max(0.9 * sum(map(len, used)), FILES_SAMPLED)
        if not (is_deep or are_colours_fresh or (count_up and len(counts) > 2)):
            return False
        if is_deep and (count_up or max(legend.keys) > 255):
            return True
        regions = []
        for mask in masks[:: max(len(masks) // FILES_SAMPLED, 1)]:
            pixels, summary = read_mask(mask.path)
            crops = (crop for value, crop in _crops(pixels, summary) if legend.is_object(summary, value))
            regions += [len(_regions(crop)) for crop in crops]
        return regions.count(1) >= 0.8 * len(regions)

    def _by_class(self, masks: list[MaskFile]) -> tuple[list[Found], tuple[int, int]]:
        """An image may have several masks if each is binary: one for each class, or for each object."""
        first = self.groups[masks[0].path]
        used = [mask for mask in masks if self.groups[mask.path] is first] if first.legend.is_binary else masks[:1]
        if len({first.labels.get(mask.path) for mask in used}) < 2:  # then other folders hold other versions
            used = [mask for mask in used if os.path.dirname(mask.path) == os.path.dirname(used[0].path)]
        files_per_class = Counter(first.labels.get(mask.path) for mask in used)
        for mask in sorted(set(masks) - set(used)):
            self.collector.report("ignored-file", mask.path, f"the image's mask is {used[0].path}.")
        found: list[Found] = []
        sizes = set()
        for mask in used:
            pixels, summary = read_mask(mask.path)
            sizes.add(pixels.shape[::-1])
            label = first.labels.get(mask.path)
            is_one_object = files_per_class[label] > 1
            for name, crop in _by_meaning(pixels, summary, first.legend).items():
                if name == VOID:
                    found += _void_regions(crop)
                else:
                    found += [(label or name, region) for region in ([crop] if is_one_object else _regions(crop))]
        if len(sizes) > 1:
            raise LabelError("the masks of its image have different sizes.")
        return found, sizes.pop()

    def _numbered(self, instances: MaskFile, classes: MaskFile | None) -> tuple[list[Found], tuple[int, int]]:
        pixels, summary = read_mask(instances.path)
        legend = self.groups[instances.path].legend
        crops = [(value, crop) for value, crop in _crops(pixels, summary) if legend.is_object(summary, value)]
        if classes is None:
            found = [(_class_of_number(value, legend, instances), crop) for value, crop in crops]
            voids = [crop for value, crop in _crops(pixels, summary) if value in legend.voids]
        else:
            class_pixels, class_summary = read_mask(classes.path)
            if class_pixels.shape != pixels.shape:
                raise LabelError(f"{instances.path} and {classes.path} have different sizes.")
            class_legend = self.groups[classes.path].legend
            found = [(_commonest(crop, class_pixels, class_summary, class_legend), crop) for _, crop in crops]
            voids = [
                crop for name, crop in _by_meaning(class_pixels, class_summary, class_legend).items() if name == VOID
            ]
        objects = [(name, crop) for name, crop in found if name not in (BACKGROUND, VOID)]
        return objects + [region for crop in voids for region in _void_regions(crop)], pixels.shape[::-1]


def _survey(mask: MaskFile) -> MaskValues | LabelError:
    try:
        return read_mask(mask.path)[1]
    except LabelError as error:
        return error


def _words(mask: MaskFile) -> list[str]:
    return [word for text in mask.words for word in words_of(text)]


def _names_instances(mask: MaskFile) -> bool:
    return any(map(INSTANCE_WORD.fullmatch, _words(mask)))


def _is_for_show(mask: MaskFile) -> bool:
    """Whether its name marks it as a second, coloured copy of a mask."""
    return not {"color", "colour", "colored", "coloured", "rgb"}.isdisjoint(_words(mask))


def _label_in(mask: MaskFile) -> str:
    """Return the class in `masks/cat/a.png`, `cat_masks/a.png` or `a_cat.png`."""
    return "_".join(filter(_may_be_class, mask.words)) if mask.image else ""


def _may_be_class(text: str) -> bool:
    if NUMBERING.fullmatch(folded(text)):
        return False
    words = words_of(text) if text.isascii() else [text]
    return not all(
        word in (*SPLIT_WORDS, "ground") or any(kind.fullmatch(word) for kind in (MASK_WORD, MASK_ENDING, IMAGE_WORD))
        for word in words
    )


def _class_of_number(value: int, legend: Legend, mask: MaskFile) -> str:
    if len(legend.classes) == 1:
        return legend.classes[0]
    # Plain counts reach the thousands too, but without gaps.
    is_coded = not legend.by_colour and legend.keys[-1] >= max(IDS_PER_CLASS, 2 * len(legend.keys))
    if is_coded and legend.classes:
        return legend.name_of(value // IDS_PER_CLASS or value)
    if is_coded and _names_instances(mask):
        return str(value // IDS_PER_CLASS or value)
    if legend.classes:
        raise LabelError("the mask numbers objects, and no mask of classes says which class each has.")
    return UNNAMED


def _commonest(crop: MaskCrop, pixels: Values, summary: MaskValues, legend: Legend) -> str:
    """Return the class that most of an object's pixels have."""
    height, width = crop.pixels.shape
    values, counts = np.unique(pixels[crop.top :, crop.left :][:height, :width][crop.pixels], return_counts=True)
    names = [legend.meaning(summary, value) for value in values[np.argsort(-counts)].tolist()]
    return next((name for name in names if name not in (BACKGROUND, VOID)), BACKGROUND)


def _crops(pixels: Values, summary: MaskValues) -> Iterator[tuple[int, MaskCrop]]:
    """Yield each value with the pixels that have it."""
    values = sorted(summary.counts)
    return zip(values, _labelled_crops(np.searchsorted(values, pixels) + 1, 0, 0), strict=True)


def _by_meaning(pixels: Values, summary: MaskValues, legend: Legend) -> dict[str, MaskCrop]:
    """Return the pixels of each class, and of VOID. Several values may stand for one."""
    values = sorted(summary.counts)
    meanings = [legend.meaning(summary, value) for value in values]
    names = [name for name in dict.fromkeys(meanings) if name != BACKGROUND]
    numbers = np.array([names.index(name) + 1 if name in names else 0 for name in meanings], np.int32)
    return dict(zip(names, _labelled_crops(numbers[np.searchsorted(values, pixels)], 0, 0), strict=True))


def _regions(crop: MaskCrop) -> list[MaskCrop]:
    from scipy import ndimage

    labels, count = ndimage.label(crop.pixels, EIGHT_NEIGHBOURS)
    if count > MAX_OBJECTS_PER_IMAGE:
        raise _too_many(count)
    return list(_labelled_crops(labels, crop.left, crop.top))


def _labelled_crops(labels: NDArray[np.integer], left: int, top: int) -> Iterator[MaskCrop]:
    """Yield the pixels of each label from 1 up, where `labels` lies at `left` and `top` of the image."""
    from scipy import ndimage

    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        yield MaskCrop(left + columns.start, top + rows.start, labels[rows, columns] == label)


def _void_regions(crop: MaskCrop) -> list[Found]:
    """A region is ignored by its box, so lines and frames of void, whose boxes hold objects, are left as background."""
    from scipy import ndimage

    core = ndimage.minimum_filter(crop.pixels, THINNEST_VOID, mode="constant")
    thick = MaskCrop(crop.left, crop.top, ndimage.maximum_filter(core, THINNEST_VOID, mode="constant"))
    return [(VOID, region) for region in _regions(thick) if region.pixels.mean() >= 0.5]


def _too_many(count: int) -> LabelError:
    return LabelError(f"the mask has {count:,} regions, and the limit is {MAX_OBJECTS_PER_IMAGE:,}.", "over-limit")
