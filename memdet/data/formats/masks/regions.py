"""Cutting a mask's pixels into pieces: by value, by class, or into connected regions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memdet.data.formats.masks.legend import BACKGROUND, VOID, Legend
from memdet.data.formats.masks.pixels import MaskValues, Values
from memdet.data.limits import MAX_OBJECTS_PER_IMAGE
from memdet.data.problems import LabelError
from memdet.structures import MaskCrop

EIGHT_NEIGHBOURS = np.ones((3, 3), np.bool_)  # pixels that touch at a corner are connected
THINNEST_VOID_PIXELS = 9  # VOC draws a line of void around each object, 5 pixels wide, which is no region to ignore


class Found(NamedTuple):
    """An object that was found in a mask."""

    name: str  # of its class, or VOID
    crop: MaskCrop


def crops_by_value(pixels: Values, summary: MaskValues) -> dict[int, MaskCrop]:
    values = sorted(summary.counts)
    labels = np.searchsorted(values, pixels) + 1  # (height, width)
    return dict(zip(values, _labelled_crops(labels, 0, 0), strict=True))


def crops_by_class(pixels: Values, summary: MaskValues, legend: Legend) -> dict[str, MaskCrop]:
    """Return the pixels of each class, and those of VOID. Several values may stand for one class."""
    values = sorted(summary.counts)
    meanings = [legend.meaning(summary, value) for value in values]
    names = [name for name in dict.fromkeys(meanings) if name != BACKGROUND]
    label_of_name = {name: label for label, name in enumerate(names, 1)}
    label_of_value = np.array([label_of_name.get(name, 0) for name in meanings], np.int32)
    labels = label_of_value[np.searchsorted(values, pixels)]  # (height, width)
    return dict(zip(names, _labelled_crops(labels, 0, 0), strict=True))


def connected_regions(crop: MaskCrop) -> list[MaskCrop]:
    from scipy import ndimage

    labels, count = ndimage.label(crop.pixels, EIGHT_NEIGHBOURS)
    require_few_enough(count)
    return list(_labelled_crops(labels, crop.left, crop.top))


def void_regions(crop: MaskCrop) -> list[Found]:
    """Return the regions to ignore.

    A region is ignored by its box. So lines and frames of void, whose boxes would hold objects, stay background.
    """
    from scipy import ndimage

    eroded = ndimage.minimum_filter(crop.pixels, THINNEST_VOID_PIXELS, mode="constant")
    without_lines = ndimage.maximum_filter(eroded, THINNEST_VOID_PIXELS, mode="constant")
    regions = connected_regions(MaskCrop(crop.left, crop.top, without_lines))
    return [Found(VOID, region) for region in regions if region.pixels.mean() >= 0.5]


def require_few_enough(count: int) -> None:
    if count > MAX_OBJECTS_PER_IMAGE:
        raise LabelError(f"the mask has {count:,} regions, and the limit is {MAX_OBJECTS_PER_IMAGE:,}.", "over-limit")


def _labelled_crops(labels: NDArray[np.integer], left: int, top: int) -> Iterator[MaskCrop]:
    """Yield the pixels of each label from 1 up. The array `labels` lies at `left` and `top` of the image."""
    from scipy import ndimage

    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        yield MaskCrop(left + columns.start, top + rows.start, labels[rows, columns] == label)
