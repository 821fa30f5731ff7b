"""Training the box head: which RoIs it sees, and its losses on them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from memdet.models.overlap import paired_iou
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet import oriented
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.targets import RandomStream, Targets

# For each stage of Cascade R-CNN (Cai and Vasconcelos 2018), the IoU from which an RoI is foreground, and the weights
# of its deltas. Mask R-CNN has only the first stage.
STAGE_IOUS = (0.5, 0.6, 0.7)
STAGE_CODERS = (box_ops.BoxCoder(10, 5), box_ops.BoxCoder(20, 10), box_ops.BoxCoder(30, 15))
# Decoding normal noise with this moves a box by about a tenth of its side, and changes its size by about a fifth.
JITTER_CODER = box_ops.BoxCoder(10, 5)


@dataclass(frozen=True)
class SampledRoIs:
    """The R RoIs of each image that one stage trains on."""

    boxes: Tensor  # (B, R, 4)
    gt_indices: Tensor  # (B, R) the labelled object that each overlaps most
    foreground: Tensor  # (B, R) bool
    valid: Tensor  # (B, R) bool; the other rows add nothing to the loss, and only keep R fixed


def sample_rois(spec: ViTDetSpec, proposals: Tensor, targets: Targets) -> SampledRoIs:
    """Draw the first stage's RoIs from the (B, P, 4) proposals. The foreground comes first."""
    # Early in training no proposal is any good, so boxes that are sure to be foreground join them.
    if spec.jittered_rois:
        # The labelled boxes themselves need no refining, so they would teach the box regression nothing.
        gt_boxes, noise = targets.draw_boxes_and_noise(spec.jittered_rois)
        extra_boxes = box_ops.clip(JITTER_CODER.decode(noise, gt_boxes), targets.limits)
    else:
        extra_boxes = targets.boxes
    boxes = torch.cat([proposals, extra_boxes], dim=1)

    matches = box_ops.match(boxes, targets.boxes)
    foreground = matches.iou >= STAGE_IOUS[0]
    background = targets.background(~foreground & box_ops.nonempty(boxes), boxes)
    random = targets.random(RandomStream.ROIS, boxes.shape[1])
    crowding = targets.crowding(foreground, matches.gt_indices)
    sampled = box_ops.sample(foreground, background, spec.roi_samples, spec.foreground_rois, random, crowding)
    return SampledRoIs(
        boxes=box_ops.gather(boxes, sampled.indices),
        gt_indices=matches.gt_indices.gather(1, sampled.indices),
        foreground=sampled.positive,
        valid=sampled.valid,
    )


def next_stage_rois(stage: int, deltas: Tensor, rois: SampledRoIs, targets: Targets) -> SampledRoIs:
    """Refine a cascade stage's RoIs with its (B, R, 1, 4) deltas, and match them again at the next stage's IoU."""
    boxes = STAGE_CODERS[stage].decode(deltas.detach()[:, :, 0], rois.boxes)
    boxes = box_ops.clip(boxes, targets.limits)
    matches = box_ops.match(boxes, targets.boxes)
    present = rois.valid & box_ops.nonempty(boxes)
    foreground = present & (matches.iou >= STAGE_IOUS[stage + 1])
    valid = foreground | targets.background(present, boxes)
    return SampledRoIs(boxes, matches.gt_indices, foreground, valid)


def box_losses(
    spec: ViTDetSpec, stage: int, logits: Tensor, deltas: Tensor, rois: SampledRoIs, targets: Targets
) -> dict[str, Tensor]:
    """Return one stage's losses. Each is an image's mean over its RoIs, summed over the images.

    The logits are (B, R, K + 1). The deltas are (B, R, K, 4), or (B, R, 1, 4) in a cascade. In an oriented model they
    have three more columns, for the orientation.
    """
    coder = STAGE_CODERS[stage]
    gt_classes = targets.classes.gather(1, rois.gt_indices)  # (B, R)
    deltas = _deltas_of_classes(deltas, gt_classes, spec.num_classes)  # (B, R, 4 or 7)
    if targets.oriented is None:
        gt_boxes = box_ops.gather(targets.boxes, rois.gt_indices)  # (B, R, 4)
    else:
        gt_oriented = oriented.OrientedLabels.from_table(box_ops.gather(targets.oriented, rois.gt_indices))
        gt_boxes = gt_oriented.hulls
        deltas, orientations = deltas.split([4, oriented.ORIENTATION_SIZE], dim=2)

    # RoIs are matched to objects by their hulls. In an oriented model only a soft label can then tell a box that fits
    # its object from one that just fits the hull.
    soft_labels = spec.soft_labels or spec.oriented
    if soft_labels or spec.giou_weight:
        boxes = coder.decode(deltas, rois.boxes)
        iou, giou = paired_iou(boxes, gt_boxes)  # (B, R)
    if spec.oriented:
        iou = oriented.estimate_iou(boxes, orientations, iou, gt_oriented)

    labels = torch.where(rois.foreground, gt_classes, spec.num_classes)  # (B, R); background is the last class
    neg_log_probs = -logits.log_softmax(dim=2)  # (B, R, K + 1)
    loss_cls = neg_log_probs.gather(2, labels[..., None])[..., 0]  # cross-entropy, (B, R)
    if soft_labels:
        # The label gives the class a probability equal to the refined box's IoU, and the background the rest.
        loss_cls = torch.lerp(neg_log_probs[..., -1], loss_cls, iou.detach())

    if spec.giou_weight:
        loss_box = spec.giou_weight * (1 - giou)
    else:
        # A background RoI may be matched to padding, whose deltas are infinite.
        gt_deltas = torch.where(rois.foreground[..., None], coder.encode(gt_boxes, rois.boxes), 0)
        loss_box = (deltas - gt_deltas).abs().sum(dim=2)

    losses = {"loss_cls": loss_cls * rois.valid, "loss_box_reg": loss_box * rois.foreground}
    if spec.oriented:
        losses["loss_orientation"] = oriented.orientation_loss(orientations, gt_oriented) * rois.foreground
    sums = torch.stack(list(losses.values())).sum(dim=2)  # (losses, B)
    num_valid = rois.valid.sum(dim=1).clamp(min=1)  # (B,)
    return dict(zip(losses, (sums / num_valid).sum(dim=1), strict=True))


def _deltas_of_classes(deltas: Tensor, classes: Tensor, num_classes: int) -> Tensor:
    """Pick the deltas of each RoI's own class, (B, R), and return (B, R, 4 or 7)."""
    indices = classes[..., None, None].expand(-1, -1, 1, deltas.shape[3])
    return deltas.expand(-1, -1, num_classes, -1).gather(2, indices)[:, :, 0]
