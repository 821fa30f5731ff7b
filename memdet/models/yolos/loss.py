"""DETR's set loss (Carion et al. 2020), as sums, so that the caller can divide by a whole step's totals."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou

from memdet.models.inputs import upload
from memdet.models.overlap import paired_iou

# Of the matching cost and the loss alike; the class term weighs 1.
L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0
NO_OBJECT_WEIGHT = 0.1


def totals(object_counts: Sequence[int], tokens: int) -> list[float]:
    """Return the number of boxes, and the summed class weights of all tokens."""
    matched = sum(min(count, tokens) for count in object_counts)
    return [sum(object_counts), matched + NO_OBJECT_WEIGHT * (tokens * len(object_counts) - matched)]


def set_losses(
    logits: Tensor, boxes: Tensor, truths: Sequence[tuple[Tensor, Tensor]], step_totals: Sequence[float]
) -> dict[str, Tensor]:
    """Score (B, T, K + 1) logits and (B, T, 4) boxes against each image's classes and boxes, which are on the host.

    Boxes are centre and size, as shares of the image.
    """
    batch, tokens, no_object = logits.shape[0], logits.shape[1], logits.shape[2] - 1
    # One transfer for the micro-batch. The assignment runs on the host anyway, so its costs are made there too.
    outputs = torch.cat([logits.detach().softmax(-1), boxes.detach()], -1).cpu().nan_to_num(0)
    labels = torch.full((batch, tokens), no_object)
    wanted = torch.full((batch, tokens, 4), 0.5, dtype=boxes.dtype)
    for image, (true_classes, true_boxes) in enumerate(truths):
        chosen, objects = _assign(outputs[image, :, :-4], outputs[image, :, -4:], true_classes, true_boxes)
        labels[image, chosen], wanted[image, chosen] = true_classes[objects], true_boxes[objects]
    labels, wanted = upload(labels, logits.device), upload(wanted, logits.device)

    matched = labels != no_object
    of_class = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    of_class = torch.where(matched, of_class, NO_OBJECT_WEIGHT * of_class)
    of_distance = (boxes - wanted).abs().sum(-1) * matched
    of_overlap = (1 - paired_iou(_corners(boxes), _corners(wanted))[1]) * matched
    box_count = max(step_totals[0], 1)
    return {
        "loss_ce": of_class.sum() / step_totals[1],
        "loss_bbox": L1_WEIGHT * of_distance.sum() / box_count,
        "loss_giou": GIOU_WEIGHT * of_overlap.sum() / box_count,
    }


def _assign(probabilities: Tensor, boxes: Tensor, true_classes: Tensor, true_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens and the objects of the cheapest one-to-one assignment."""
    distance = (boxes[:, None] - true_boxes).abs().sum(-1)
    overlap = generalized_box_iou(_corners(boxes), _corners(true_boxes))
    cost = L1_WEIGHT * distance - GIOU_WEIGHT * overlap - probabilities[:, true_classes]
    tokens, objects = linear_sum_assignment(cost.nan_to_num(0, 0, 0).numpy())
    return torch.from_numpy(tokens), torch.from_numpy(objects)


def _corners(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy")
