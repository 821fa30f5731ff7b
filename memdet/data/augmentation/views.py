"""Rendering a record through a crop, a resize and flips, in one pass over only the pixels that are kept."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance

from memdet.data.annotations.masks import polygons_to_crop, segmentation_to_crop
from memdet.data.annotations.oriented import corners_of, cut_at_edges, smallest_rectangles
from memdet.data.images.reading import Pixels, open_record_image
from memdet.structures import Affine, CropMasks, Instances, MaskCrop, Sample, Size
from memdet.structures.affine import hull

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
    record: Mapping[str, Any],
    view: View,
    *,
    masks: bool,
    boxes_from_masks: bool = False,
    min_visible: float = 0.0,
    oriented: bool = False,
) -> Sample:
    """Return what a view shows of a record, in NumPy arrays.

    Crowd regions are not taught, and neither are objects of which less than the share `min_visible` shows. In a tile
    they become ignored regions. In a whole image they are background, as in detectron2. The exception is an
    oriented model, for which crowds are always ignored regions: DOTA's many difficult objects are read as crowds.
    """
    annotations = record["annotations"]
    labelled = Instances(
        boxes=np.array([entry["bbox"] for entry in annotations], np.float64).reshape(-1, 4),
        classes=np.array([entry["category_id"] for entry in annotations], np.int64),
        corners=corners_of(record) if oriented else None,
    )
    whole = labelled.transform(view.resizing).transform(view.flipping)
    shown, visible_shares = visible_part(whole, view.size)
    in_view = shown.has_area(MIN_BOX_PIXELS) & (visible_shares > 0)
    is_crowd = np.array([bool(entry.get("iscrowd")) for entry in annotations], np.bool_)
    keep = in_view & ~is_crowd & (visible_shares >= min_visible)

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
            elif visible_shares[index] < 1:
                keep[index] = False  # the view has a corner of the box, and none of the object
    if masks:
        shown = replace(shown, masks=CropMasks(crops))

    ignored = None
    if "tile" in record:
        ignored = whole.boxes[in_view & ~keep].astype(np.float32)
    elif oriented and (in_view & is_crowd).any():
        ignored = whole.boxes[in_view & is_crowd].astype(np.float32)
    instances = shown[keep].in_float32()
    return Sample(_render_image(record, view), instances, file_name=record["file_name"], ignored=ignored)


def visible_part(instances: Instances, size: Size) -> tuple[Instances, NDArray[np.float64]]:
    """Cut objects at the edges of an image of this size. Also return the share of each box's area that shows, (N,).

    Oriented boxes come back as rectangles, even where the label was none, or a stretch has skewed it.
    """
    if instances.corners is None:
        shown = instances.clip(size)
        return shown, area_shares(shown.boxes, instances.boxes)
    rectangles, shares = cut_at_edges(smallest_rectangles(instances.corners), size)
    rectangles = rectangles.astype(instances.corners.dtype)
    return replace(instances, boxes=hull(rectangles), corners=rectangles).clip(size), shares


def area_shares(parts: NDArray[np.floating], wholes: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the area of each of (N, 4) boxes over that of the box that it is a part of. An empty box has 0."""
    part_areas = (parts[:, 2:] - parts[:, :2]).prod(1)
    whole_areas = (wholes[:, 2:] - wholes[:, :2]).prod(1)
    return np.divide(part_areas, whole_areas, out=np.zeros(len(parts)), where=whole_areas > 0)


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
