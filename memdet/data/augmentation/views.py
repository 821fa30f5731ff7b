"""Rendering a record through a resize, a crop and flips, in one pass over only the pixels that are kept."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance

from memdet.data.annotations.masks import crop_box, polygons_to_crop, segmentation_to_crop, trimmed
from memdet.data.images.reading import Pixels, open_record_image
from memdet.structures import MaskCrop, Sample

MIN_BOX_PIXELS = 1e-2  # stays above zero in float32 at any image size
ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


@dataclass(frozen=True)
class View:
    """Which part of an image is shown, how large, and how."""

    window: tuple[float, float, float, float]  # x0, y0, x1, y1 in the labels' pixels
    height: int
    width: int
    flip_x: bool = False
    flip_y: bool = False
    colors: tuple[float, ...] = ()  # factors for brightness, contrast and saturation
    canvas: tuple[int, int] | None = None  # a larger height and width, to which the augmentation fills it up with grey

    @property
    def scale(self) -> tuple[float, float]:
        x0, y0, x1, y1 = self.window
        return self.width / (x1 - x0), self.height / (y1 - y0)

    def map_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Move (..., 2) points from the labels' pixels to the view's."""
        moved = (points - self.window[:2]) * self.scale
        if self.flip_x:
            moved[..., 0] = self.width - moved[..., 0]
        if self.flip_y:
            moved[..., 1] = self.height - moved[..., 1]
        return moved


@dataclass(frozen=True)
class Rendered:
    """A Sample in NumPy arrays, so that workers have no need of torch."""

    image: Pixels  # (3, height, width)
    boxes: NDArray[np.float32]
    classes: NDArray[np.int64]
    masks: tuple[MaskCrop | None, ...]
    file_name: str
    ignored: NDArray[np.float32] | None = None

    def to_sample(self, seed: int = 0, pin_memory: bool = False) -> Sample:
        import torch

        from memdet.pinning import pinned

        tensors = [torch.from_numpy(array) for array in (self.image, self.boxes, self.classes)]
        image, boxes, classes = (pinned(tensor) if pin_memory else tensor for tensor in tensors)
        ignored = None if self.ignored is None else torch.from_numpy(self.ignored)
        return Sample(image, boxes, classes, self.masks, seed, self.file_name, ignored)


def render(
    record: Mapping[str, Any], view: View, *, masks: bool, boxes_from_masks: bool = False, min_visible: float = 0.0
) -> Rendered:
    """In a tile, whatever is in view and not taught is ignored. In a whole image it is background, as in detectron2."""
    annotations = record["annotations"]
    corners = view.map_points(np.array([entry["bbox"] for entry in annotations], np.float64).reshape(-1, 2, 2))
    whole = np.sort(corners, axis=1)
    boxes = whole.clip(0, (view.width, view.height))
    sides, whole_sides = boxes[:, 1] - boxes[:, 0], whole[:, 1] - whole[:, 0]
    in_view = (sides > MIN_BOX_PIXELS).all(1)
    crowd = np.array([bool(entry.get("iscrowd")) for entry in annotations], np.bool_)
    keep = in_view & ~crowd & (sides.prod(1) >= min_visible * whole_sides.prod(1))
    boxes = boxes.reshape(-1, 4)

    crops: list[MaskCrop | None] = [None] * len(annotations)
    for index in np.flatnonzero(keep) if masks or boxes_from_masks else ():
        segmentation = annotations[index].get("segmentation")
        crop = crops[index] = _render_mask(segmentation, record, view) if segmentation else None
        if boxes_from_masks and crop:
            boxes[index] = crop_box(crop)
        elif boxes_from_masks and segmentation and (sides[index] < whole_sides[index]).any():
            keep[index] = False  # the crop left a corner of the box, and none of the object
    return Rendered(
        _render_image(record, view),
        boxes[keep].astype(np.float32),
        np.array([entry["category_id"] for entry in annotations], np.int64)[keep],
        tuple(crops[index] for index in np.flatnonzero(keep)) if masks else (),
        record["file_name"],
        whole[in_view & ~keep].reshape(-1, 4).astype(np.float32) if "tile" in record else None,
    )


def _render_image(record: Mapping[str, Any], view: View) -> Pixels:
    image, (span_x, span_y) = open_record_image(record, max(view.scale))
    factors = (span_x / record["width"], span_y / record["height"]) * 2
    x0, y0, x1, y1 = (min(at * by, side) for at, by, side in zip(view.window, factors, image.size * 2, strict=True))
    image = image.resize((view.width, view.height), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
    for enhancer, factor in zip(ENHANCERS, view.colors, strict=False):
        image = enhancer(image).enhance(factor)
    if view.flip_x:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    planes = np.empty((3, view.height, view.width), np.uint8)
    for plane, band in zip(planes, image.split(), strict=True):
        plane[...] = np.asarray(band)[:: -1 if view.flip_y else 1]
    return planes


def _render_mask(segmentation: Any, record: Mapping[str, Any], view: View) -> MaskCrop | None:
    if not isinstance(segmentation, dict):
        polygons = [view.map_points(np.array(polygon, np.float64).reshape(-1, 2)) for polygon in segmentation]
        return polygons_to_crop(polygons, view.height, view.width)
    crop = segmentation_to_crop(segmentation, record["height"], record["width"])
    return crop and resample_mask(crop, view)


def resample_mask(crop: MaskCrop, view: View) -> MaskCrop | None:
    """Resize a bitmap as the image is resized, and cut it at one half: smoother than the nearest pixel."""
    (scale_x, scale_y), (x0, y0, _, _) = view.scale, view.window
    box = crop_box(crop)
    left, right = max(math.floor((box[0] - x0) * scale_x), 0), min(math.ceil((box[2] - x0) * scale_x), view.width)
    top, bottom = max(math.floor((box[1] - y0) * scale_y), 0), min(math.ceil((box[3] - y0) * scale_y), view.height)
    if right <= left or bottom <= top:
        return None
    margin = math.ceil(2 / min(scale_x, scale_y, 1))  # rounding outwards, and the filter's reach
    padded = np.zeros(np.add(crop.pixels.shape, 2 * margin), np.uint8)
    padded[margin:-margin, margin:-margin] = crop.pixels
    shift_x, shift_y = x0 - crop.left + margin, y0 - crop.top + margin
    source = left / scale_x + shift_x, top / scale_y + shift_y, right / scale_x + shift_x, bottom / scale_y + shift_y
    resized = Image.fromarray(padded * 255).resize((right - left, bottom - top), Image.Resampling.BILINEAR, source)
    pixels = np.asarray(resized) > 127
    if view.flip_x:
        left, pixels = view.width - right, pixels[:, ::-1].copy()
    if view.flip_y:
        top, pixels = view.height - bottom, pixels[::-1].copy()
    return trimmed(left, top, pixels)
