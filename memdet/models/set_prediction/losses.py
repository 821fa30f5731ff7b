"""The class and box losses of set prediction.

Each is a sum over the pass, divided by a total of the whole step. So the passes' losses add up to the step's, however
the step is split.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from memdet.models.overlap import paired_iou
from memdet.models.set_prediction.matcher import GIOU_WEIGHT, L1_WEIGHT, Assignment, assign
from memdet.models.set_prediction.targets import Targets, to_corners

NO_OBJECT_WEIGHT = 0.1  # of an unmatched query's cross-entropy, as in DETR
# For models with a sigmoid for each class. The values are the rfdetr package's.
FOCAL_ALPHA = 0.25
FOCAL_COST_WEIGHT = 2.0
LEAST_TARGET_SCORE = 0.01


def loss_normalisers(object_counts: Sequence[int], num_queries: int) -> list[float]:
    """Return the number of boxes in some images, and the sum of the class weights of one set of queries in each."""
    matched = sum(min(count, num_queries) for count in object_counts)
    unmatched = num_queries * len(object_counts) - matched
    return [sum(object_counts), matched + NO_OBJECT_WEIGHT * unmatched]


def box_losses(boxes: Tensor, assignment: Assignment, num_boxes: float) -> dict[str, Tensor]:
    """Return the L1 and generalised IoU losses of the matched ones among (..., B, Q, 4) boxes."""
    # Multiplying by `matched` keeps the shapes fixed. Indexing by it would make the host wait for the card.
    loss_l1 = (boxes - assignment.boxes).abs().sum(dim=-1) * assignment.matched
    _, giou = paired_iou(to_corners(boxes), to_corners(assignment.boxes))
    loss_giou = (1 - giou) * assignment.matched
    return {
        "loss_bbox": L1_WEIGHT / max(num_boxes, 1) * loss_l1.sum(),
        "loss_giou": GIOU_WEIGHT / max(num_boxes, 1) * loss_giou.sum(),
    }


def softmax_losses(logits: Tensor, boxes: Tensor, targets: Targets, normalisers: Sequence[float]) -> dict[str, Tensor]:
    """Return DETR's losses for (..., B, Q, K + 1) logits, with "no object" last, and (..., B, Q, 4) boxes."""
    num_boxes, class_weight_sum = normalisers
    assignment = assign(-logits.detach().softmax(dim=-1), boxes, targets)

    neg_log_probs = -logits.log_softmax(dim=-1)
    loss_if_matched = neg_log_probs.gather(-1, assignment.classes[..., None])[..., 0]  # (..., B, Q)
    loss_if_unmatched = NO_OBJECT_WEIGHT * neg_log_probs[..., -1]
    loss_ce = torch.where(assignment.matched, loss_if_matched, loss_if_unmatched)
    if assignment.counted is not None:
        loss_ce = loss_ce * assignment.counted
    return {"loss_ce": loss_ce.sum() / class_weight_sum, **box_losses(boxes, assignment, num_boxes)}


def iou_aware_losses(
    logits: Tensor, boxes: Tensor, targets: Targets, num_boxes: float, extra_costs: Tensor | None = None
) -> tuple[dict[str, Tensor], Assignment]:
    """Return RF-DETR's losses for (..., B, Q, K) logits, each of a sigmoid, and (..., B, Q, 4) boxes.

    The matcher also weighs any `extra_costs`, and its result is returned too.

    The class loss is IA-BCE (Cai et al. 2023). A matched query is taught a score that rises with its box's IoU, and
    every other score gets the focal loss of a negative.
    """
    scores = logits.sigmoid()
    loss_if_absent = F.softplus(logits)  # this is -log(1 - score), but stays finite where the score rounds to 1
    focal_negative = scores.square() * loss_if_absent

    with torch.no_grad():
        focal_positive = (1 - scores).square() * (loss_if_absent - logits)
        class_costs = FOCAL_COST_WEIGHT * (FOCAL_ALPHA * focal_positive - (1 - FOCAL_ALPHA) * focal_negative)
        assignment = assign(class_costs, boxes, targets, extra_costs)
        iou, _ = paired_iou(to_corners(boxes), to_corners(assignment.boxes))

    matched_logits = logits.gather(-1, assignment.classes[..., None])[..., 0]  # (..., B, Q)
    target_scores = matched_logits.detach().sigmoid() ** FOCAL_ALPHA * iou ** (1 - FOCAL_ALPHA)
    target_scores = target_scores.clamp(min=LEAST_TARGET_SCORE)

    # Every score is first counted as a negative. For a matched one, the correction takes that term away again, and
    # adds its cross-entropy, which is softplus(logit) - target × logit.
    correction = F.softplus(matched_logits) * (1 - matched_logits.sigmoid().square()) - target_scores * matched_logits
    loss_ce = focal_negative.sum(dim=-1) + correction * assignment.matched
    if assignment.counted is not None:
        loss_ce = loss_ce * assignment.counted
    losses = {"loss_ce": loss_ce.sum() / max(num_boxes, 1), **box_losses(boxes, assignment, num_boxes)}
    return losses, assignment
