"""The costliest input that a detectron2 mapper can make."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints, PolygonMasks
from detectron2.utils.env import seed_all_rng

USUAL_SIZE = 800, 1333  # detectron2's default, for a mapper that says nothing and data that is not there
TRIED_IMAGES = 16
COCO_KEYPOINTS = 17
VISIBLE = 2  # a keypoint's third value, in COCO
NO_LIMIT = 2**31  # a `max_size` that is left out is sys.maxsize


@dataclass(frozen=True)
class Bounds:
    """Upper limits on an image's short side, its long side, and their ratio."""

    short: float = math.inf
    long: float = math.inf
    ratio: float = math.inf


def largest_size(mapper: Any, records: Sequence[dict[str, Any]]) -> tuple[int, int] | None:
    """Return the largest short and long side that the mapper's augmentations can make, if they tell."""
    augmentations = getattr(mapper, "augmentations", None)
    if not isinstance(augmentations, T.AugmentationList):
        return None
    bounds = _bounds_after(augmentations, _bounds_of(records))
    if not math.isfinite(bounds.long):
        return None
    return math.ceil(bounds.short), math.ceil(bounds.long)


def is_predictable(mapper: Any) -> bool:
    """Say whether `worst_inputs` gives all that this mapper would."""
    return type(mapper).__call__ is DatasetMapper.__call__ and mapper.proposal_topk is None


def costliest_mapped(mapper: Any, records: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Map the largest and the densest images, and return the costliest result."""
    largest = nlargest(TRIED_IMAGES // 2, records, lambda record: record.get("height", 0) * record.get("width", 0))
    densest = nlargest(TRIED_IMAGES // 2, records, lambda record: len(record.get("annotations", ())))
    seed_all_rng(0)
    tried = deepcopy([*largest, *densest])
    if mapper:
        tried = [mapper(record) for record in tried]
    return max(filter(None, tried), key=cost, default=None)  # a mapper may return None, to skip an image


def cost(inputs: dict[str, Any]) -> tuple[int, int]:
    """Return the number of values in a mapped image, and its number of objects."""
    values = inputs["image"].numel() if "image" in inputs else 0
    return values, len(inputs.get("instances", ()))


def worst_inputs(mapper: Any, model: Any, size: tuple[int, int], objects: int) -> dict[str, Any]:
    """Return a blank image with so many objects, and whatever else the model's config says that it learns from."""
    height, width = size
    heads = model.get("roi_heads") or {}
    # Each box covers a quarter of the image.
    top_left = torch.rand(objects, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float32) / 2
    boxes = torch.cat([top_left, top_left + 0.5], 1) * torch.tensor([width, height, width, height])  # (N, 4)
    targets = Instances(size, gt_boxes=Boxes(boxes), gt_classes=torch.zeros(objects, dtype=torch.int64))

    if heads.get("mask_head"):
        if getattr(mapper, "instance_mask_format", None) == "bitmask":
            targets.gt_masks = BitMasks(torch.ones(objects, height, width, dtype=torch.bool))
        else:
            targets.gt_masks = PolygonMasks([[[x0, y0, x1, y0, x1, y1]] for x0, y0, x1, y1 in boxes.tolist()])
    if heads.get("keypoint_head"):
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        keypoint = torch.cat([centres, torch.full((objects, 1), VISIBLE)], 1)  # (N, 3)
        count = heads["keypoint_head"].get("num_keypoints", COCO_KEYPOINTS)
        targets.gt_keypoints = Keypoints(keypoint[:, None].repeat(1, count, 1))

    channels = len(model.get("pixel_mean") or "RGB")
    image = torch.zeros(channels, height, width, dtype=torch.uint8)
    inputs = {"image": image, "instances": targets, "height": height, "width": width}
    if model.get("sem_seg_head"):
        inputs["sem_seg"] = torch.zeros(size, dtype=torch.int64)
    return inputs


def _bounds_of(records: Sequence[dict[str, Any]]) -> Bounds:
    sizes = [(record["height"], record["width"]) for record in records if "height" in record]
    if not sizes:
        return Bounds()
    shorts, longs = np.sort(sizes).T
    return Bounds(shorts.max(), longs.max(), (longs / shorts).max())


def _bounds_after(step: Any, before: Bounds) -> Bounds:
    """Follow the bounds through one augmentation. One that is not named here is taken to make no image larger."""
    if isinstance(step, T.AugmentationList):
        for inner in step.augs:
            before = _bounds_after(inner, before)
        return before
    if isinstance(step, T.RandomApply):
        applied = _bounds_after(step.aug, before)
        return Bounds(
            max(before.short, applied.short), max(before.long, applied.long), max(before.ratio, applied.ratio)
        )
    if isinstance(step, T.ResizeShortestEdge):
        short = min(max(step.short_edge_length), step.max_size)
        if short == 0:  # which turns the resizing off
            return before
        long = min(short * before.ratio, step.max_size)
        if long >= NO_LIMIT:
            long = math.inf
        return replace(before, short=short, long=long)
    if isinstance(step, T.ResizeScale):
        short, long = sorted(side * step.max_scale for side in (step.target_height, step.target_width))
        return replace(before, short=short, long=long)
    if isinstance(step, T.Resize):
        short, long = sorted(step.shape)
        return Bounds(short, long, long / short)
    if isinstance(step, T.FixedSizeCrop):
        short, long = sorted(step.crop_size)
        if getattr(step, "pad", True):
            return Bounds(short, long, long / short)
        return Bounds(min(short, before.short), min(long, before.long))
    if isinstance(step, T.RandomRotation) and step.expand:
        diagonal = math.hypot(before.short, before.long)
        return Bounds(diagonal, diagonal, before.ratio)
    if "Crop" in type(step).__name__:
        return replace(before, ratio=math.inf)
    return before
