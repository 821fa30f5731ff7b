"""The costliest input that a detectron2 mapper can make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, Instances, Keypoints, PolygonMasks

from memdet.errors import ConfigError

USUAL_SIZE = 800, 1333  # detectron2's default, for a mapper that says nothing and data that is not there
MEASURED_IMAGES = 16
COCO_KEYPOINTS = 17


@dataclass(frozen=True)
class Bounds:
    """Upper limits on an image's short side, its long side, and their ratio."""

    short: float = math.inf
    long: float = math.inf
    ratio: float = math.inf


def largest_size(mapper: Any, records: Sequence[dict[str, Any]]) -> tuple[tuple[int, int], bool]:
    """Return the short and long side of the largest mapped image, and whether that is a bound or only an estimate."""
    sizes = np.sort([(each["height"], each["width"]) for each in records if "height" in each] or np.empty((0, 2)))
    bounds = Bounds(*sizes.max(0).tolist(), (sizes[:, 1] / sizes[:, 0]).max()) if len(sizes) else Bounds()
    augmentations = getattr(mapper, "augmentations", None)
    if isinstance(augmentations, T.AugmentationList):
        bounds = _after(augmentations, bounds)
        if math.isfinite(bounds.long):
            return (math.ceil(bounds.short), math.ceil(bounds.long)), True
    return _measured(mapper, records), False


def worst_inputs(mapper: Any, model: Any, size: tuple[int, int], objects: int) -> dict[str, Any]:
    """Return a blank image with so many objects, and whatever else the model's config says that it learns from."""
    (height, width), heads = size, model.get("roi_heads") or {}
    if "proposal_generator" in model and model.proposal_generator is None:
        raise ConfigError("Memory cannot be planned for a model that reads its proposals from files.")
    corners = torch.rand(objects, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float32) / 2
    boxes = torch.cat([corners, corners + 0.5], 1) * torch.tensor([width, height] * 2)
    truth = Instances(size, gt_boxes=Boxes(boxes), gt_classes=torch.zeros(objects, dtype=torch.int64))
    if heads.get("mask_head") and getattr(mapper, "instance_mask_format", None) == "bitmask":
        truth.gt_masks = BitMasks(torch.ones(objects, height, width, dtype=torch.bool))
    elif heads.get("mask_head"):
        truth.gt_masks = PolygonMasks([[[x0, y0, x1, y0, x1, y1]] for x0, y0, x1, y1 in boxes.tolist()])
    if keypoint_head := heads.get("keypoint_head"):
        visible_centres = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, torch.full((objects, 1), 2)], 1)
        count = keypoint_head.get("num_keypoints", COCO_KEYPOINTS)
        truth.gt_keypoints = Keypoints(visible_centres[:, None].repeat(1, count, 1))
    image = torch.zeros(len(model.get("pixel_mean") or "RGB"), height, width, dtype=torch.uint8)
    stuff = {"sem_seg": torch.zeros(size, dtype=torch.int64)} if model.get("sem_seg_head") else {}
    return {"image": image, "instances": truth, "height": height, "width": width, **stuff}


def _after(step: Any, before: Bounds) -> Bounds:
    """Augmentations that are not named here are taken to make no image larger."""
    if isinstance(step, T.AugmentationList):
        for inner in step.augs:
            before = _after(inner, before)
        return before
    if isinstance(step, T.RandomApply):
        applied = _after(step.aug, before)
        return Bounds(*map(max, vars(before).values(), vars(applied).values()))
    if isinstance(step, T.ResizeShortestEdge) and (edge := min(max(step.short_edge_length), step.max_size)):
        long = min(edge * before.ratio, step.max_size)
        return replace(before, short=edge, long=long if long < 2**31 else math.inf)  # no max_size is sys.maxsize
    if isinstance(step, T.ResizeScale):
        short, long = sorted(side * step.max_scale for side in (step.target_height, step.target_width))
        return replace(before, short=short, long=long)
    if isinstance(step, T.Resize):
        return Bounds(min(step.shape), max(step.shape), max(step.shape) / min(step.shape))
    if isinstance(step, T.FixedSizeCrop):
        short, long = sorted(step.crop_size)
        pads = getattr(step, "pad", True)
        return Bounds(short, long, long / short) if pads else Bounds(min(short, before.short), min(long, before.long))
    if isinstance(step, T.RandomRotation) and step.expand:
        diagonal = math.hypot(before.short, before.long)
        return Bounds(diagonal, diagonal, before.ratio)
    return replace(before, ratio=math.inf) if "Crop" in type(step).__name__ else before


def _measured(mapper: Any, records: Sequence[dict[str, Any]]) -> tuple[int, int]:
    largest = sorted(records, key=lambda each: -each.get("height", 0) * each.get("width", 0))[:MEASURED_IMAGES]
    mapped = filter(None, map(mapper, largest) if mapper else largest)
    shapes = [sorted(each["image"].shape[-2:]) for each in mapped]
    return (max(short for short, _ in shapes), max(long for _, long in shapes)) if shapes else USUAL_SIZE
