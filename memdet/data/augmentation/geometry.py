"""Turning, rotating, resizing and joining rendered samples, with their boxes, masks and ignored regions."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.annotations.masks import clipped, crop_box, trimmed
from memdet.data.augmentation.views import MIN_BOX_PIXELS, Rendered, View, resample_mask
from memdet.structures import MaskCrop

FILL = (124, 116, 104)  # ImageNet's mean, which the models normalise to zero


def turned(sample: Rendered) -> Rendered:
    """Turn a quarter, anticlockwise."""
    width = sample.image.shape[2]

    def move(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.stack([boxes[:, 1], width - boxes[:, 2], boxes[:, 3], width - boxes[:, 0]], 1)

    return replace(
        sample,
        image=np.rot90(sample.image, axes=(1, 2)).copy(),
        boxes=move(sample.boxes),
        masks=tuple(m and MaskCrop(m.top, width - crop_box(m)[2], np.rot90(m.pixels).copy()) for m in sample.masks),
        ignored=None if sample.ignored is None else move(sample.ignored),
    )


def rotated(sample: Rendered, degrees: float, min_visible: float = 0.0) -> Rendered:
    """Rotate anticlockwise about the centre, in the same frame. A box fits its mask, or else its rotated corners."""
    _, height, width = sample.image.shape
    cos, sin, centre = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), np.array([width, height]) / 2
    rotation = np.array([[cos, sin], [-sin, cos]])

    def hulls(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
        corners = (boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] - centre) @ rotation.T + centre
        return np.hstack([corners.min(1), corners.max(1)])

    def warp(image: Image.Image, corner: Sequence[int], window: Sequence[int], fill: int | tuple[int, ...]) -> NDArray:
        """Show, in a `window` of the rotated frame, an image whose top left lay at `corner`."""
        shift = rotation.T @ (window[:2] - centre) + centre - corner
        matrix, size = np.c_[rotation.T, shift].ravel().tolist(), (window[2] - window[0], window[3] - window[1])
        moved = image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=fill)
        return np.asarray(moved)

    def rotated_mask(mask: MaskCrop) -> MaskCrop | None:
        window = (np.floor(hulls(np.array([crop_box(mask)], float))[0]).astype(int) + np.array([0, 0, 1, 1])).tolist()
        grey = Image.fromarray(np.pad(mask.pixels, 1).astype(np.uint8) * 255)
        return trimmed(window[0], window[1], warp(grey, (mask.left - 1, mask.top - 1), window, 0) > 127)

    whole, masks = hulls(sample.boxes), [mask and rotated_mask(mask) for mask in sample.masks]
    boxes = whole.clip(0, (width, height) * 2)
    for index, mask in enumerate(masks):
        if mask:
            inside = clipped(mask, height, width)
            masks[index] = shown = trimmed(inside.left, inside.top, inside.pixels)
            whole[index], boxes[index] = crop_box(mask), crop_box(shown) if shown else 0
    keep = has_area(boxes) & (_sides(boxes).prod(1) >= min_visible * _sides(whole).prod(1))
    pixels = warp(Image.fromarray(sample.image.transpose(1, 2, 0)), (0, 0), (0, 0, width, height), FILL)
    ignored = None if sample.ignored is None else inside_of(hulls(sample.ignored), height, width)
    image = pixels.transpose(2, 0, 1).copy()
    moved = replace(sample, image=image, boxes=boxes.astype(np.float32), masks=tuple(masks), ignored=ignored)
    return keeping(moved, keep)


def resized(sample: Rendered, height: int, width: int) -> Rendered:
    if sample.image.shape[1:] == (height, width):
        return sample
    view = View((0, 0, sample.image.shape[2], sample.image.shape[1]), height, width)
    image = Image.fromarray(sample.image.transpose(1, 2, 0)).resize((width, height), Image.Resampling.BILINEAR)
    factors = np.array(view.scale * 2, np.float32)
    moved = replace(
        sample,
        image=np.asarray(image).transpose(2, 0, 1).copy(),
        boxes=np.minimum(sample.boxes * factors, np.array((width, height) * 2, np.float32)),
        masks=tuple(mask and resample_mask(mask, view) for mask in sample.masks),
        ignored=None if sample.ignored is None else sample.ignored * factors,
    )
    return keeping(moved, has_area(moved.boxes))


def joined(pieces: Sequence[tuple[Rendered, int, int]], height: int, width: int) -> Rendered:
    """Lay samples, each with its left and top, on a grey image."""
    image = np.empty((3, height, width), np.uint8)
    image[:] = np.reshape(FILL, (3, 1, 1))
    boxes, masks, ignored = [], [], []
    for piece, left, top in pieces:
        (_, rows, columns), shift = piece.image.shape, np.array((left, top) * 2, np.float32)
        image[:, top : top + rows, left : left + columns] = piece.image
        boxes.append(piece.boxes + shift)
        masks += [mask and MaskCrop(mask.left + left, mask.top + top, mask.pixels) for mask in piece.masks]
        if piece.ignored is not None:
            ignored.append(inside_of(piece.ignored, rows, columns) + shift)
    classes, regions = np.concatenate([piece.classes for piece, *_ in pieces]), np.vstack(ignored) if ignored else None
    return Rendered(image, np.vstack(boxes), classes, tuple(masks), pieces[0][0].file_name, regions)


def keeping(sample: Rendered, keep: NDArray[np.bool_]) -> Rendered:
    """Drop objects. In a sample that has ignored regions, as a tile has, what shows of them is ignored too."""
    ignored = sample.ignored
    if ignored is not None:
        ignored = np.vstack([ignored, inside_of(sample.boxes[~keep], *sample.image.shape[1:])])
    masks = tuple(mask for mask, kept in zip(sample.masks, keep, strict=False) if kept)
    return replace(sample, boxes=sample.boxes[keep], classes=sample.classes[keep], masks=masks, ignored=ignored)


def inside_of(boxes: NDArray[np.floating], height: int, width: int) -> NDArray[np.float32]:
    """Return what an image of this size shows of the boxes."""
    shown = boxes.clip(0, (width, height) * 2).astype(np.float32)
    return shown[has_area(shown)]


def has_area(boxes: NDArray[np.floating]) -> NDArray[np.bool_]:
    return _sides(boxes).min(1) > MIN_BOX_PIXELS


def _sides(boxes: NDArray[np.floating]) -> NDArray[np.floating]:
    return boxes[:, 2:] - boxes[:, :2]
