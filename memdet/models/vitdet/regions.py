"""The RoIs that a micro-batch trains on, and what a box stage loses on them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from memdet.models.overlap import paired_iou
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.targets import Draw, Targets

# From Cascade R-CNN (Cai and Vasconcelos 2018).
STAGE_IOUS = (0.5, 0.6, 0.7)
STAGE_CODERS = (box_ops.BoxCoder(10, 5), box_ops.BoxCoder(20, 10), box_ops.BoxCoder(30, 15))
JITTER = box_ops.BoxCoder(10, 5)  # noise of unit variance becomes a tenth of a side in place, and a fifth in size


@dataclass(frozen=True)
class Regions:
    """The RoIs of one stage of training."""

    boxes: Tensor  # (B, R, 4)
    objects: Tensor  # (B, R) the object that each overlaps most
    foreground: Tensor  # (B, R) bool
    counted: Tensor  # (B, R) bool; the others only keep R independent of values


def draw(spec: ViTDetSpec, proposals: Tensor, truth: Targets) -> Regions:
    """Return the first stage's RoIs, foreground first, from (B, P, 4) proposals."""
    sure_hits = truth.boxes
    if spec.jittered_rois:  # the objects' own boxes, which need no refining, would teach the regression nothing
        near, noise = truth.noisy_objects(spec.jittered_rois)
        sure_hits = box_ops.clip(JITTER.decode(noise, near), truth.limits)
    boxes = torch.cat([proposals, sure_hits], 1)
    iou, objects, _ = box_ops.match(boxes, truth.boxes)
    overlaps = iou >= STAGE_IOUS[0]
    misses = truth.background(~overlaps & box_ops.has_area(boxes), boxes)
    lots, crowding = truth.lots(Draw.ROIS, boxes.shape[1]), truth.crowding(overlaps, objects)
    chosen, foreground, counted = box_ops.sample(
        overlaps, misses, spec.roi_samples, spec.foreground_rois, lots, crowding
    )
    return Regions(box_ops.take(boxes, chosen), objects.gather(1, chosen), foreground, counted)


def refined(stage: int, deltas: Tensor, regions: Regions, truth: Targets) -> Regions:
    """Return the next stage's RoIs: this stage's boxes, matched again at a stricter IoU."""
    boxes = box_ops.clip(STAGE_CODERS[stage].decode(deltas.detach()[:, :, 0], regions.boxes), truth.limits)
    iou, objects, _ = box_ops.match(boxes, truth.boxes)
    present = regions.counted & box_ops.has_area(boxes)
    foreground = present & (iou >= STAGE_IOUS[stage + 1])
    return Regions(boxes, objects, foreground, foreground | truth.background(present, boxes))


def box_losses(
    spec: ViTDetSpec, stage: int, logits: Tensor, deltas: Tensor, regions: Regions, truth: Targets
) -> Tensor:
    """Return the classification and regression loss, (2,), as the sum of each image's own mean.

    Logits are (B, R, K + 1), and deltas (B, R, K, 4) or (B, R, 1, 4).
    """
    coder, foreground = STAGE_CODERS[stage], regions.foreground
    classes, true_boxes = truth.classes.gather(1, regions.objects), box_ops.take(truth.boxes, regions.objects)
    own = deltas.expand(-1, -1, spec.num_classes, -1).gather(2, classes[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
    if spec.soft_labels or spec.giou_weight:
        iou, giou = paired_iou(coder.decode(own, regions.boxes), true_boxes)
    surprise = -logits.log_softmax(2)
    of_class = surprise.gather(2, torch.where(foreground, classes, spec.num_classes)[..., None])[..., 0]
    if spec.soft_labels:  # the class gets the share that the refined box overlaps, and the background the rest
        of_class = torch.lerp(surprise[..., -1], of_class, iou.detach())
    if spec.giou_weight:
        of_box = spec.giou_weight * (1 - giou)
    else:
        of_box = (own - torch.where(foreground[..., None], coder.encode(true_boxes, regions.boxes), 0)).abs().sum(2)
    sums = torch.stack([of_class * regions.counted, of_box * foreground]).sum(2)
    return (sums / regions.counted.sum(1).clamp(min=1)).sum(1)
