"""DETR's matcher (Carion et al. 2020) and set losses, as sums, so that the caller can divide by a whole step's totals.

Predicted boxes are centre and size, as shares of their image. Outputs may have leading dimensions, such as a decoder's
layers or groups of queries: each is matched on its own, and their losses add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from memdet.models.inputs import box_limits, padded, upload, upload_as
from memdet.models.overlap import LEAST_AREA, area, ignored_regions, intersections, mostly_inside, paired_iou
from memdet.structures import Sample

# Of the matching cost and the loss alike; the class term weighs 1.
L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0
NO_OBJECT_WEIGHT = 0.1
# With a sigmoid for each class, as in the rfdetr package.
FOCAL_ALPHA, FOCAL_COST_WEIGHT, LEAST_TARGET = 0.25, 2.0, 0.01


@dataclass(frozen=True)
class Targets:
    """A micro-batch's labels on the model's device, padded to its most crowded image."""

    counts: list[int]
    classes: Tensor  # (B, N)
    boxes: Tensor  # (B, N, 4) centre and size, as shares of the image
    ignored: Tensor | None  # (B, M, 4) corners, likewise

    @classmethod
    def of(cls, samples: Sequence[Sample], like: Tensor) -> "Targets":
        limits, ignored = box_limits([sample.image for sample in samples]), ignored_regions(samples)
        low, high = np.split(padded([sample.boxes.numpy() for sample in samples]) / limits, 2, -1)
        return cls(
            counts=[len(sample.boxes) for sample in samples],
            classes=upload(padded([sample.classes.numpy() for sample in samples]), like.device),
            boxes=upload_as(np.concatenate([(low + high) / 2, high - low], -1), like),
            ignored=None if ignored is None else upload_as(ignored / limits, like),
        )


@dataclass(frozen=True)
class Assignment:
    """What each query is taught. All are (..., B, Q), and an unmatched query's class and box mean nothing."""

    matched: Tensor
    classes: Tensor
    boxes: Tensor  # (..., B, Q, 4)
    counted: Tensor | None  # False for unmatched queries in ignored regions; None if there are no such regions


def totals(object_counts: Sequence[int], queries: int) -> list[float]:
    """Return the number of boxes, and the summed class weights of all queries."""
    matched = sum(min(count, queries) for count in object_counts)
    return [sum(object_counts), matched + NO_OBJECT_WEIGHT * (queries * len(object_counts) - matched)]


def corners(boxes: Tensor) -> Tensor:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], -1)


@torch.no_grad()
def assign(class_costs: Tensor, boxes: Tensor, objects: Targets) -> Assignment:
    """Match queries and objects one to one, given (..., B, Q, K) costs of each class and (..., B, Q, 4) boxes."""
    queries = boxes.shape[-2]
    costs, own, outlines = (each.movedim(-3, 0).flatten(1, -2) for each in (class_costs, boxes, corners(boxes)))
    tables = _costs(costs, own, outlines, objects).unflatten(2, (-1, queries)).cpu().numpy()  # the one transfer
    chosen = np.full((tables.shape[2], len(tables), queries), -1, np.int64)
    for place, image in np.ndindex(chosen.shape[:2]):
        found, takers = linear_sum_assignment(tables[image, : objects.counts[image], place])
        chosen[place, image, takers] = found
    indices = upload(chosen.reshape(boxes.shape[:-1]), boxes.device)
    matched, rows = (
        indices >= 0,
        (torch.arange(len(objects.counts), device=boxes.device)[:, None], indices.clamp(min=0)),
    )
    counted = None
    if objects.ignored is not None:  # all sets in one row, so that the table's bound holds for them together
        inside = mostly_inside(outlines, objects.ignored).view_as(matched.movedim(-2, 0))
        counted = matched | ~inside.movedim(0, -2)
    return Assignment(matched, objects.classes[rows], objects.boxes[rows], counted)


def _costs(class_costs: Tensor, boxes: Tensor, outlines: Tensor, objects: Targets) -> Tensor:
    """Return what it costs to give each object to each of its own image's R predictions, (B, N, R).

    Only this table grows with the crowd: it is filled a few objects at a time.
    """
    table = boxes.new_empty(*objects.classes.shape, boxes.shape[1])
    of_classes, images = class_costs.mT.contiguous(), torch.arange(len(boxes), device=boxes.device)[:, None]
    true_outlines = corners(objects.boxes)
    own, own_edges = (each.movedim(-1, 0).contiguous()[:, :, None] for each in (boxes, outlines))
    for part, shared in intersections(outlines, true_outlines):
        true, edges = (each[:, part].movedim(-1, 0)[..., None] for each in (objects.boxes, true_outlines))
        union = (area(outlines)[:, None] + area(true_outlines[:, part])[..., None]).sub_(shared)
        width, height = (
            own_edges[at + 2].maximum(edges[at + 2]).sub_(own_edges[at].minimum(edges[at])) for at in (0, 1)
        )
        # The generalised IoU, but for a constant.
        overlap = shared.div_(union.clamp_(min=LEAST_AREA)).addcdiv_(union, width.mul_(height).clamp_(min=LEAST_AREA))
        costs = of_classes[images, objects.classes[:, part]].sub_(overlap, alpha=GIOU_WEIGHT)
        for ours, theirs in zip(own, true, strict=True):
            costs.add_((ours - theirs).abs_(), alpha=L1_WEIGHT)
        table[:, part] = costs
    return table.nan_to_num_(0, 0, 0)


def box_losses(boxes: Tensor, assignment: Assignment, step_boxes: float) -> dict[str, Tensor]:
    of_distance = (boxes - assignment.boxes).abs().sum(-1) * assignment.matched
    of_overlap = (1 - paired_iou(corners(boxes), corners(assignment.boxes))[1]) * assignment.matched
    return {
        "loss_bbox": L1_WEIGHT / max(step_boxes, 1) * of_distance.sum(),
        "loss_giou": GIOU_WEIGHT / max(step_boxes, 1) * of_overlap.sum(),
    }


def set_losses(logits: Tensor, boxes: Tensor, objects: Targets, step_totals: Sequence[float]) -> dict[str, Tensor]:
    """Score (..., B, Q, K + 1) logits, with "no object" last, and (..., B, Q, 4) boxes."""
    assignment = assign(-logits.detach().softmax(-1), boxes, objects)
    surprise = -logits.log_softmax(-1)
    of_object = surprise.gather(-1, assignment.classes[..., None])[..., 0]
    of_class = torch.where(assignment.matched, of_object, NO_OBJECT_WEIGHT * surprise[..., -1])
    if assignment.counted is not None:
        of_class = of_class * assignment.counted
    return {"loss_ce": of_class.sum() / step_totals[1], **box_losses(boxes, assignment, step_totals[0])}


def iou_aware_losses(logits: Tensor, boxes: Tensor, objects: Targets, step_boxes: float) -> dict[str, Tensor]:
    """Score (..., B, Q, K) logits, each of a sigmoid, and (..., B, Q, 4) boxes, with IA-BCE (Cai et al. 2023).

    A matched query is taught a score that rises with its box's IoU. All other scores get the focal loss of a negative.
    """
    # softplus(x) is -log(1 - p), and stays finite where p rounds to 1.
    scores, if_absent = logits.sigmoid(), F.softplus(logits)
    negative = scores.square() * if_absent
    with torch.no_grad():
        positive = (1 - scores).square() * (if_absent - logits)
        assignment = assign(FOCAL_COST_WEIGHT * (FOCAL_ALPHA * positive - (1 - FOCAL_ALPHA) * negative), boxes, objects)
        iou = paired_iou(corners(boxes), corners(assignment.boxes))[0]
    own = logits.gather(-1, assignment.classes[..., None])[..., 0]
    target = (own.detach().sigmoid() ** FOCAL_ALPHA * iou ** (1 - FOCAL_ALPHA)).clamp(min=LEAST_TARGET)
    instead = F.softplus(own) * (1 - own.sigmoid().square()) - target * own  # its cross-entropy, less its negative term
    of_class = negative.sum(-1) + instead * assignment.matched
    if assignment.counted is not None:
        of_class = of_class * assignment.counted
    return {"loss_ce": of_class.sum() / max(step_boxes, 1), **box_losses(boxes, assignment, step_boxes)}
