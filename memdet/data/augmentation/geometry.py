"""Turning, rotating, resizing and joining samples, with their objects and their ignored regions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.augmentation.views import MIN_BOX_PIXELS, area_shares, visible_part
from memdet.structures import Affine, CropMasks, Instances, Sample, Size
from memdet.structures.crops import warp

FILL = (124, 116, 104)  # ImageNet's mean, which the models normalise to zero


class Piece(NamedTuple):
    """A sample, and where its top left corner goes in a larger image."""

    sample: Sample
    left: int = 0
    top: int = 0


def turned(sample: Sample) -> Sample:
    """Turn a sample a quarter, anticlockwise."""
    height, width = sample.size
    affine = Affine.quarter_turn(sample.size)
    return replace(
        sample,
        image=np.rot90(sample.image, axes=(1, 2)).copy(),
        instances=sample.instances.transform(affine, (width, height)),
        ignored=_moved_regions(sample.ignored, affine),
    )


def rotated(sample: Sample, degrees: float, min_visible: float = 0.0) -> Sample:
    """Rotate a sample anticlockwise about its centre, within its own frame.

    An oriented box turns. An upright box is fitted to its rotated mask, or, where it has none, encloses its own rotated
    corners. Objects of which less than the share `min_visible` stays in the frame are dropped.
    """
    height, width = sample.size
    affine = Affine.rotation(sample.size, degrees)
    exact = replace(sample.instances, boxes=sample.instances.boxes.astype(np.float64))
    whole = exact.transform(affine)
    shown, visible_shares = visible_part(whole, sample.size)
    if whole.corners is None and isinstance(whole.masks, CropMasks) and isinstance(shown.masks, CropMasks):
        for index, (whole_mask, shown_mask) in enumerate(zip(whole.masks, shown.masks, strict=True)):
            if whole_mask is not None:
                whole.boxes[index] = whole_mask.box
                shown.boxes[index] = shown_mask.box if shown_mask else 0
        visible_shares = area_shares(shown.boxes, whole.boxes)
    keep = shown.has_area(MIN_BOX_PIXELS) & (visible_shares > 0) & (visible_shares >= min_visible)

    pixels = warp(Image.fromarray(sample.image.transpose(1, 2, 0)), affine, (0, 0, width, height), FILL)
    ignored = _moved_regions(sample.ignored, affine)
    if ignored is not None:
        ignored = visible_regions(ignored, sample.size)
    image = pixels.transpose(2, 0, 1).copy()
    return keeping(replace(sample, image=image, instances=shown.in_float32(), ignored=ignored), keep)


def resized(sample: Sample, size: Size) -> Sample:
    if sample.size == size:
        return sample
    affine = Affine.resizing(sample.size, size)
    image = Image.fromarray(sample.image.transpose(1, 2, 0)).resize(size[::-1], Image.Resampling.BILINEAR)
    instances, _ = visible_part(sample.instances.transform(affine, size), size)
    moved = replace(
        sample,
        image=np.asarray(image).transpose(2, 0, 1).copy(),
        instances=instances,
        ignored=_moved_regions(sample.ignored, affine),
    )
    return keeping(moved, moved.instances.has_area(MIN_BOX_PIXELS))


def joined(pieces: Sequence[Piece], size: Size) -> Sample:
    """Lay samples on a grey image of this size."""
    image = np.empty((3, *size), np.uint8)
    image[:] = np.reshape(FILL, (3, 1, 1))
    instances, regions = [], []
    for sample, left, top in pieces:
        height, width = sample.size
        image[:, top : top + height, left : left + width] = sample.image
        shift = Affine(shift=(left, top))
        instances.append(sample.instances.transform(shift, size))
        if sample.ignored is not None:
            # Cut to the piece, or a region would also cover a part of its neighbour.
            regions.append(_moved_regions(visible_regions(sample.ignored, sample.size), shift))
    ignored = np.vstack(regions) if regions else None
    return Sample(image, Instances.cat(instances), file_name=pieces[0].sample.file_name, ignored=ignored)


def keeping(sample: Sample, keep: NDArray[np.bool_]) -> Sample:
    """Drop the other objects. In a sample that has ignored regions, as a tile has, they become such regions."""
    ignored = sample.ignored
    if ignored is not None:
        dropped = sample.instances.boxes[~keep]
        ignored = np.vstack([ignored, visible_regions(dropped, sample.size)])
    return replace(sample, instances=sample.instances[keep], ignored=ignored)


def visible_regions(boxes: NDArray[np.floating], size: Size) -> NDArray[np.float32]:
    """Cut (N, 4) boxes at the edges of an image of this size, and drop those of which nothing is left."""
    height, width = size
    shown = boxes.clip(0, (width, height, width, height)).astype(np.float32)
    return shown[has_area(shown)]


def has_area(boxes: NDArray[np.floating]) -> NDArray[np.bool_]:
    return (boxes[:, 2:] - boxes[:, :2]).min(1) > MIN_BOX_PIXELS


def _moved_regions(regions: NDArray[np.float32] | None, affine: Affine) -> Any:
    if regions is None:
        return None
    return affine.move_boxes(regions).astype(np.float32)
