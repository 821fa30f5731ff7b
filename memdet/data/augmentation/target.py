"""From a sample to the `image, target` that a user's transform takes, and back, checking all that it returns."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from memdet.data.augmentation.adapters import Adapted, Target, UnsuitableError
from memdet.data.augmentation.geometry import has_area, keeping, visible_regions
from memdet.data.augmentation.mask_map import MaskMap
from memdet.data.augmentation.views import MIN_BOX_PIXELS, visible_part
from memdet.structures import Affine, CropMasks, Instances, MaskCrop, Sample, Size
from memdet.structures.affine import box_corners

IGNORED = -1  # the label of a region that is neither object nor background


def apply_transform(transform: Adapted, sample: Sample, rng: Generator, class_count: int | None) -> Sample:
    mask_map = MaskMap(sample.instances.mask_crops, *sample.size)
    given = _target_of(sample, mask_map)
    copies = {name: array.copy() for name, array in given.items()}  # it may change them in place
    image, target = transform(sample.image.transpose(1, 2, 0).copy(), copies, rng)

    image = _checked_image(image)
    size = image.shape[0], image.shape[1]
    moved = _checked_objects(target, class_count).clip(size).in_float32()
    is_shown = has_area(moved.boxes)
    is_object = moved.classes != IGNORED
    if "corners" in given:
        moved = replace(moved, corners=_checked_corners(target, given))
        is_object &= np.isfinite(moved.corners).all((1, 2))  # a library has dropped a corner of the others
    keep = is_shown & is_object

    instances = moved[keep]
    if sample.instances.masks is not None:
        masks = CropMasks([None] * len(instances))
        if mask_map.values.any() and len(instances):
            ids = _column(target, "ids", len(moved))[keep]
            masks = _moved_masks(mask_map, target.get("mask"), size, ids, instances.boxes, sample.instances.boxes)
        instances = replace(instances, masks=masks)
    regions = moved.boxes[is_shown & ~is_object]
    ignored = regions if sample.ignored is not None or len(regions) else None
    result = Sample(image.transpose(2, 0, 1).copy(), instances, file_name=sample.file_name, ignored=ignored)
    if instances.corners is None:
        return result
    shown, shares = visible_part(instances, size)
    return keeping(replace(result, instances=shown), (shares > 0) & shown.has_area(MIN_BOX_PIXELS))


def _target_of(sample: Sample, mask_map: MaskMap) -> Target:
    """Ignored regions follow the objects, as boxes with the label IGNORED, so that they are moved alike."""
    instances = sample.instances
    regions = instances.boxes[:0]
    if sample.ignored is not None:
        regions = visible_regions(sample.ignored, sample.size)
    target = {
        "boxes": np.vstack([instances.boxes, regions]),
        "labels": np.concatenate([instances.classes, np.full(len(regions), IGNORED)]),
        "ids": np.arange(len(instances) + len(regions)),
        "mask": mask_map.values,
    }
    if instances.corners is not None:
        target["corners"] = np.concatenate([instances.corners, box_corners(regions)])
    return target


def _checked_image(image: Any) -> NDArray[np.uint8]:
    """Return the image as (height, width, 3)."""
    if isinstance(image, Image.Image):
        image = np.asarray(image.convert("RGB"))
    elif hasattr(image, "permute"):  # a tensor, which has its channels first
        image = image.numpy()
        if image.ndim == 3:
            image = np.moveaxis(image, 0, -1)
    if not isinstance(image, np.ndarray):
        raise UnsuitableError(f"returned a {type(image).__name__} as the image, and not an array")
    if image.dtype != np.uint8:
        raise UnsuitableError(
            f"returned {image.dtype} pixels, and they must stay uint8. Leave out Normalize, ToDtype, ToFloat and "
            "ToTensor: the model normalises its input itself"
        )
    image = np.atleast_3d(image)
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise UnsuitableError(f"returned an image of shape {image.shape}, and not (height, width, 3)")
    return np.broadcast_to(image, (*image.shape[:2], 3))


def _checked_objects(target: Target, class_count: int | None) -> Instances:
    if "boxes" not in target:
        raise UnsuitableError("returned a target without 'boxes'")
    boxes = np.asarray(target["boxes"], np.float64)
    if not boxes.size:
        boxes = boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any():
        raise UnsuitableError("returned boxes that are not (N, 4) finite x0, y0, x1, y1, with x0 <= x1 and y0 <= y1")
    labels = _column(target, "labels", len(boxes))
    is_unknown = (labels < IGNORED) | (labels >= (class_count or np.inf))
    if is_unknown.any():
        raise UnsuitableError(f"returned the label {labels[is_unknown][0]}, and the data has no such class")
    return Instances(boxes, labels)


def _checked_corners(target: Target, given: Target) -> NDArray[np.float32]:
    if "corners" not in target:
        raise UnsuitableError("returned a target without 'corners', which an oriented model is taught")
    boxes = np.asarray(target["boxes"], np.float32).reshape(-1, 4)
    corners = np.asarray(target["corners"], np.float32)
    if not corners.size:
        corners = corners.reshape(0, 4, 2)
    if corners.shape != (len(boxes), 4, 2):
        raise UnsuitableError(
            f"returned {len(boxes)} boxes and corners of shape {corners.shape}, and not ({len(boxes)}, 4, 2). "
            "Drop or add both alike"
        )
    if _rows(corners) <= _rows(given["corners"]) and not _rows(boxes) <= _rows(given["boxes"]):
        raise UnsuitableError("moved the boxes and left target['corners'] behind. Move those points with the image")
    return corners


def _rows(array: NDArray[np.floating]) -> set[tuple[float, ...]]:
    """Return the rows as a set, rounded so that a library's change of units and back does not count as a move."""
    return {tuple(row.ravel().tolist()) for row in array.astype(np.float64).round(2)}


def _column(target: Target, name: str, count: int) -> NDArray[np.int64]:
    column = np.asarray(target.get(name, ()))
    if column.shape != (count,):
        raise UnsuitableError(f"returned {count} boxes and {column.size} {name}. Drop or add both alike")
    return column.astype(np.int64)


def _moved_masks(
    mask_map: MaskMap,
    moved_map: Any,
    size: Size,
    ids: NDArray[np.int64],
    boxes: NDArray[np.float32],
    old_boxes: NDArray[np.float32],
) -> CropMasks:
    """Read each box's mask from the moved map. `ids` says which of the old objects each box is."""
    moved_map = np.asarray(moved_map)
    is_old = (ids >= 0) & (ids < len(old_boxes))
    centres = (boxes[is_old, :2] + boxes[is_old, 2:]) / 2
    own_old_boxes = old_boxes[ids[is_old]]
    boxes_have_moved = ((centres < own_old_boxes[:, :2]) | (centres > own_old_boxes[:, 2:])).any()
    if moved_map.shape != size or (boxes_have_moved and np.array_equal(moved_map, mask_map.values)):
        raise UnsuitableError("left target['mask'] behind. Move it as the image is moved, by the nearest pixel")

    crops = dict(enumerate(mask_map.masks_in(moved_map)))
    copies = Counter(ids.tolist())
    masks = []
    for index, box in zip(ids.tolist(), boxes, strict=True):
        crop = crops.get(index)
        if crop is not None and copies[index] > 1:  # a mirrored border or a shuffled grid shows it several times
            crop = _part_within(crop, box)
        masks.append(crop)
    return CropMasks(masks)


def _part_within(crop: MaskCrop, box: NDArray[np.float32]) -> MaskCrop | None:
    x0, y0, x1, y1 = np.round(box).astype(int).tolist()
    part = crop.transform(Affine(origin=(x0, y0)), (y1 - y0, x1 - x0))
    return part and part.transform(Affine(shift=(x0, y0)))
