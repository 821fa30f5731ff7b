"""Training the mask head: each labelled mask as it looks through an RoI, and the loss against that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import roi_align

from memdet.execution import Execution
from memdet.models.inputs import upload, upload_as
from memdet.models.vitdet.heads import MASK_POOL, MASK_SIDE, MaskHead
from memdet.models.vitdet.pooler import Pooler, drops_padding
from memdet.models.vitdet.roi_losses import SampledRoIs
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.targets import Targets
from memdet.structures import MaskCrop, Sample

STACK_PIXELS = 2**22  # for each image, how many pixels of labelled masks are on the device at once
BORDER = 1  # pixels around each crop in a stack


@dataclass(frozen=True)
class _LabelledMask:
    object_id: int  # the object's index in the flattened (B, N) table of labels
    crop: MaskCrop
    image_height: int
    image_width: int


def mask_loss(
    spec: ViTDetSpec, head: MaskHead, pooler: Pooler, rois: SampledRoIs, targets: Targets, execution: Execution
) -> Tensor:
    """Return the loss on the foreground RoIs whose object has a mask: an image's mean, summed over the images."""
    masked = has_mask(targets.samples, targets.classes.shape[1])  # (B, N)
    num_rois = spec.foreground_rois if masked.any() else 0  # the foreground comes first among the RoIs
    boxes = rois.boxes[:, :num_rois]  # (B, R, 4)
    gt_indices = rois.gt_indices[:, :num_rois]  # (B, R)
    valid = rois.foreground[:, :num_rois] & upload(masked, boxes.device).gather(1, gt_indices)
    weights = valid.to(boxes.dtype) / valid.sum(dim=1, keepdim=True).clamp(min=1)
    image_indices = torch.arange(len(boxes), device=boxes.device)[:, None].expand_as(gt_indices)
    boxes = boxes * valid[..., None]  # RoIAlign takes no samples for an empty box
    object_ids = image_indices * masked.shape[1] + gt_indices

    # From here on, the RoIs of all images are M rows.
    columns = (boxes, image_indices, object_ids, weights)
    if drops_padding(execution):
        boxes, image_indices, object_ids, weights = (column[valid] for column in columns)
        has_roi = np.isin(np.arange(masked.size), object_ids.cpu().numpy()).reshape(masked.shape)
        masked = masked & has_roi
    else:
        boxes, image_indices, object_ids, weights = (column.flatten(0, 1) for column in columns)

    gt_masks = mask_targets(targets.samples, masked, object_ids, boxes, MASK_SIDE, execution)  # (M, 28, 28)
    gt_classes = targets.classes.flatten()[object_ids]
    logits = execution.run("mask_head", head, pooler.pool(boxes, image_indices, MASK_POOL), gt_classes)
    loss = F.binary_cross_entropy_with_logits(logits, gt_masks.to(logits.dtype), reduction="none")
    return (loss.mean(dim=(1, 2)) * weights).sum()


def has_mask(samples: Sequence[Sample], num_objects: int) -> NDArray[np.bool_]:
    """Return which objects have a mask, (B, N), where N is `num_objects`."""
    table = np.zeros((len(samples), num_objects), bool)
    for row, sample in zip(table, samples, strict=True):
        crops = sample.instances.mask_crops
        row[: len(crops)] = [crop is not None for crop in crops]
    return table


def mask_targets(
    samples: Sequence[Sample],
    needed: NDArray[np.bool_],
    object_ids: Tensor,
    rois: Tensor,
    side: int,
    execution: Execution,
) -> Tensor:
    """Return the mask of each RoI's object, cut to the RoI and resized: (M, side, side) bool for (M, 4) RoIs.

    `needed`, (B, N), says which objects' masks to upload, and `object_ids`, (M,), index that table once flattened.
    The host does not know which RoI has which object, since finding out would make it wait for the GPU. So it uploads
    the masks' crops in a few stacks, and each RoI reads the plane of its own object.
    """
    masks = []
    for image, index in np.argwhere(needed).tolist():
        crop = samples[image].instances.mask_crops[index]
        if crop is not None:
            masks.append(_LabelledMask(image * needed.shape[1] + index, crop, *samples[image].size))

    coverage = rois.new_zeros(len(rois), 1, side, side)
    for stack in _stacks(masks, STACK_PIXELS * len(samples)):
        planes = np.zeros(_stack_shape(stack), np.uint8)
        # For each object: whether it is in this stack, its plane, and that plane's origin in the image as x, y, x, y.
        lookup = np.zeros((needed.size, 6))
        for plane, mask in enumerate(stack):
            _paint(planes[plane], mask)
            x, y = mask.crop.left - BORDER, mask.crop.top - BORDER
            lookup[mask.object_id] = 1, plane, x, y, x, y
        in_stack, plane_indices, origins = upload_as(lookup, rois).index_select(0, object_ids).split([1, 1, 4], dim=1)

        # An RoI whose object is in another stack is made empty, and reads zeros.
        plane_rois = torch.cat([plane_indices, (rois - origins) * in_stack], dim=1)  # (M, 5)
        coverage += roi_align(upload(planes, rois.device)[:, None].to(rois.dtype), plane_rois, side, aligned=True)
        if execution.worst_case:  # if any stack is full, the first is, so the others cannot need more memory
            break
    return coverage[:, 0] >= 0.5


def _stacks(masks: list[_LabelledMask], max_pixels: int) -> Iterator[list[_LabelledMask]]:
    """Split the masks, largest first, into stacks of at most `max_pixels`. A larger mask is a stack of its own."""
    stack: list[_LabelledMask] = []
    height = width = 0
    for mask in sorted(masks, key=lambda mask: -max(mask.crop.pixels.shape)):
        _, own_height, own_width = _stack_shape([mask])
        height, width = max(height, own_height), max(width, own_width)
        if stack and (len(stack) + 1) * height * width > max_pixels:
            yield stack
            stack = []
            height, width = own_height, own_width
        stack.append(mask)
    if stack:
        yield stack


def _stack_shape(stack: list[_LabelledMask]) -> tuple[int, int, int]:
    height = max(mask.crop.pixels.shape[0] for mask in stack)
    width = max(mask.crop.pixels.shape[1] for mask in stack)
    return len(stack), height + 2 * BORDER, width + 2 * BORDER


def _paint(plane: NDArray[np.uint8], mask: _LabelledMask) -> None:
    """Copy a crop into a plane of zeros, so that RoIAlign reads the same from it as from the whole mask.

    RoIAlign repeats a map's outermost pixels. So the border repeats the crop where that touches the image's edge, and
    stays zero elsewhere.
    """
    crop = mask.crop
    height, width = crop.pixels.shape
    bottom, right = BORDER + height, BORDER + width
    plane[BORDER:bottom, BORDER:right] = crop.pixels
    if crop.top == 0:
        plane[0] = plane[BORDER]
    if crop.top + height == mask.image_height:
        plane[bottom] = plane[bottom - 1]
    if crop.left == 0:
        plane[:, 0] = plane[:, BORDER]
    if crop.left + width == mask.image_width:
        plane[:, right] = plane[:, right - 1]
