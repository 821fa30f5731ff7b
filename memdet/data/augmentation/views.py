"""Rendering a record through a crop, a resize and flips, in one pass over only the pixels that are kept."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from memdet.data.annotations.masks import polygons_to_crop, segmentation_to_crop
from memdet.data.images.reading import Pixels, open_record_image
from memdet.structures import Affine, CropMasks, Instances, MaskCrop, Sample, Size

MIN_BOX_PIXELS = 1e-2  # stays above zero in float32 at any image size
ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


@dataclass(frozen=True)
class View:
    """Which part of an image is shown, at what size, and with which flips and colours."""

    window: tuple[float, float, float, float]  # x0, y0, x1, y1 in the labels' pixels
    height: int
    width: int
    flip_x: bool = False
    flip_y: bool = False
    colors: tuple[float, ...] = ()  # factors for brightness, contrast and saturation
    canvas: Size | None = None  # a larger height and width, to which the augmentation fills it up with grey

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def scale(self) -> tuple[float, float]:
        """The view's pixels for each of the labels' pixels, along x and y."""
        x0, y0, x1, y1 = self.window
        return self.width / (x1 - x0), self.height / (y1 - y0)

    @property
    def resizing(self) -> Affine:
        """The map from the labels' pixels to the view's, before the flips."""
        return Affine.scaling(*self.scale, origin=self.window[:2])

    @property
    def flipping(self) -> Affine:
        return Affine.flipping(self.size, horizontal=self.flip_x, vertical=self.flip_y)


def render(
    record: Mapping[str, Any], view: View, *, masks: bool, boxes_from_masks: bool = False, min_visible: float = 0.0
) -> Sample:
    """Return what a view shows of a record, in NumPy arrays.

    Crowd regions are not taught, and neither are objects of which less than the share `min_visible` shows. In a tile
    they become ignored regions. In a whole image they are background, as in detectron2.
    """
    annotations = record["annotations"]
    labelled = Instances(
        boxes=np.array([entry["bbox"] for entry in annotations], np.float64).reshape(-1, 4),
        classes=np.array([entry["category_id"] for entry in annotations], np.int64),
    )
    whole = labelled.transform(view.resizing).transform(view.flipping)
    shown = whole.clip(view.size)
    whole_sides = whole.boxes[:, 2:] - whole.boxes[:, :2]  # (N, 2)
    shown_sides = shown.boxes[:, 2:] - shown.boxes[:, :2]
    in_view = shown.has_area(MIN_BOX_PIXELS)
    is_crowd = np.array([bool(entry.get("iscrowd")) for entry in annotations], np.bool_)
    shows_enough = shown_sides.prod(1) >= min_visible * whole_sides.prod(1)
    keep = in_view & ~is_crowd & shows_enough

    crops: list[MaskCrop | None] = [None] * len(annotations)
    if masks or boxes_from_masks:
        for index in np.flatnonzero(keep):
            segmentation = annotations[index].get("segmentation")
            if not segmentation:
                continue
            crops[index] = crop = _render_mask(segmentation, record, view)
            if not boxes_from_masks:
                continue
            if crop is not None:
                shown.boxes[index] = crop.box
            elif (shown_sides[index] < whole_sides[index]).any():
                keep[index] = False  # the view has a corner of the box, and none of the object
    if masks:
        shown = replace(shown, masks=CropMasks(crops))

    ignored = None
    if "tile" in record:
        ignored = whole.boxes[in_view & ~keep].astype(np.float32)
    instances = replace(shown, boxes=shown.boxes.astype(np.float32))[keep]
    return Sample(_render_image(record, view), instances, file_name=record["file_name"], ignored=ignored)


def _render_image(record: Mapping[str, Any], view: View) -> Pixels:
    """Return the view's pixels, (3, height, width)."""
    # A view that shrinks the image lets the decoder shrink it too, so the image may be smaller than its labels say.
    image, (span_x, span_y) = open_record_image(record, max(view.scale))
    factor_x, factor_y = span_x / record["width"], span_y / record["height"]
    window = np.multiply(view.window, (factor_x, factor_y, factor_x, factor_y))
    x0, y0, x1, y1 = np.minimum(window, (*image.size, *image.size)).tolist()
    image = image.resize((view.width, view.height), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
    for enhancer, factor in zip(ENHANCERS, view.colors, strict=False):
        image = enhancer(image).enhance(factor)
    if view.flip_x:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    row_step = -1 if view.flip_y else 1
    planes = np.empty((3, view.height, view.width), np.uint8)
    for plane, band in zip(planes, image.split(), strict=True):
        plane[...] = np.asarray(band)[::row_step]
    return planes


def _render_mask(segmentation: Any, record: Mapping[str, Any], view: View) -> MaskCrop | None:
    resizing, flipping = view.resizing, view.flipping
    if not isinstance(segmentation, dict):  # polygons are filled after the move, so they stay sharp at any scale
        polygons = [flipping(resizing(np.reshape(polygon, (-1, 2)))) for polygon in segmentation]
        return polygons_to_crop(polygons, *view.size)
    crop = segmentation_to_crop(segmentation, record["height"], record["width"])
    crop = crop and crop.transform(resizing, view.size)
    return crop and crop.transform(flipping)
