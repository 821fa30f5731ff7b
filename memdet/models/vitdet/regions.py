"""The RoIs that one image trains on, and what a box stage loses on them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from memdet.models.overlap import paired_iou
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.truth import Truth

# From Cascade R-CNN (Cai and Vasconcelos 2018).
STAGE_IOUS = (0.5, 0.6, 0.7)
STAGE_CODERS = (box_ops.BoxCoder(10, 5), box_ops.BoxCoder(20, 10), box_ops.BoxCoder(30, 15))
JITTER = box_ops.BoxCoder(10, 5)  # noise of unit variance becomes a tenth of a side in place, and a fifth in size


@dataclass(frozen=True)
class Regions:
    """One image's RoIs in one stage of training."""

    boxes: Tensor  # (R, 4)
    objects: Tensor  # (R,) the object that each overlaps most
    foreground: Tensor  # (R,) bool
    counted: Tensor  # (R,) bool; the others only keep R independent of values


def draw(spec: ViTDetSpec, proposals: Tensor, truth: Truth) -> Regions:
    """Return the first stage's RoIs, foreground first."""
    sure_hits = _jittered(truth, spec.jittered_rois) if spec.jittered_rois and len(truth.boxes) else truth.boxes
    boxes = torch.cat([proposals, sure_hits])
    iou, objects, _ = box_ops.match(boxes, truth.boxes)
    overlaps = iou >= STAGE_IOUS[0]
    chosen, foreground, counted = box_ops.sample(
        overlaps, ~overlaps, spec.roi_samples, spec.foreground_rois, truth.generator, truth.crowding(overlaps, objects)
    )
    return Regions(boxes[chosen], objects[chosen], foreground, counted)


def refined(stage: int, deltas: Tensor, regions: Regions, truth: Truth) -> Regions:
    """Return the next stage's RoIs: this stage's boxes, matched again at a stricter IoU."""
    boxes = box_ops.clip(STAGE_CODERS[stage].decode(deltas.detach()[:, 0], regions.boxes), *truth.size)
    counted = regions.counted & box_ops.has_area(boxes)
    iou, objects, _ = box_ops.match(boxes, truth.boxes)
    return Regions(boxes, objects, (iou >= STAGE_IOUS[stage + 1]) & counted, counted)


def box_losses(spec: ViTDetSpec, stage: int, logits: Tensor, deltas: Tensor, regions: Regions, truth: Truth) -> Tensor:
    """Return one image's classification and regression loss, (2,)."""
    coder, classes, true_boxes = STAGE_CODERS[stage], truth.classes_of(regions.objects), truth.boxes_of(regions.objects)
    own = deltas.expand(-1, spec.num_classes, -1).gather(1, classes[:, None, None].expand(-1, 1, 4))[:, 0]
    if spec.soft_labels or spec.giou_weight:
        iou, giou = paired_iou(coder.decode(own, regions.boxes), true_boxes)
    of_class = F.cross_entropy(logits, torch.where(regions.foreground, classes, spec.num_classes), reduction="none")
    if spec.soft_labels:  # the class gets the share that the refined box overlaps, and the background the rest
        of_class = torch.lerp(-logits.log_softmax(1)[:, -1], of_class, iou.detach())
    if spec.giou_weight:
        of_box = spec.giou_weight * (1 - giou)
    else:
        of_box = (own - torch.where(regions.foreground[:, None], coder.encode(true_boxes, regions.boxes), 0)).abs()
        of_box = of_box.sum(1)
    sums = (of_class * regions.counted).sum(), (of_box * regions.foreground).sum()
    return torch.stack(sums) / regions.counted.sum().clamp(min=1)


def _jittered(truth: Truth, count: int) -> Tensor:
    """Return boxes near the objects. Their own boxes, which need no refining, would teach the regression nothing."""
    shares = (torch.ones_like(truth.boxes[:, 0]) if truth.weights is None else truth.weights).cumsum(0)
    like = {"generator": truth.generator, "device": shares.device, "dtype": torch.float32}
    lots, noise = torch.rand(count, **like), torch.randn(count, 4, **like)  # type: ignore[call-overload]
    objects = torch.searchsorted(shares, lots.to(shares) * shares[-1]).clamp(max=len(shares) - 1)
    return box_ops.clip(JITTER.decode(noise.to(shares), truth.boxes[objects]), *truth.size)
