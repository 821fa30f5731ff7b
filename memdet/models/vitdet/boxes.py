"""Box arithmetic, and the matching and sampling of anchors and proposals.

Boxes are (..., 4): x0, y0, x1, y1 in pixels. An empty box overlaps nothing, and serves as padding.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from memdet.models.overlap import LEAST_AREA, area, intersections

MAX_LOG_SCALE = math.log(1000 / 16)  # Faster R-CNN's bound on how much a box may grow


@dataclass(frozen=True)
class BoxCoder:
    """Converts between boxes and Faster R-CNN's deltas, which describe a box relative to a reference box.

    The deltas are (dx, dy, dw, dh): the centre's shift in units of the reference's sides, and the logarithm of the
    change in size. Each pair is multiplied by its weight.
    """

    shift_weight: float = 1.0
    scale_weight: float = 1.0

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        """Return the deltas, (..., 4), that turn the references into the boxes."""
        centre, size = centre_and_size(boxes)
        reference_centre, reference_size = centre_and_size(references)
        shift = self.shift_weight * (centre - reference_centre) / reference_size
        log_scale = self.scale_weight * (size / reference_size).log()
        return torch.cat([shift, log_scale], dim=-1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        """Apply the deltas to the references, and return the boxes, (..., 4)."""
        reference_centre, reference_size = centre_and_size(references)
        centre = reference_centre + deltas[..., :2] / self.shift_weight * reference_size
        log_scale = (deltas[..., 2:4] / self.scale_weight).clamp(max=MAX_LOG_SCALE)
        size = log_scale.exp() * reference_size
        return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


class Matches(NamedTuple):
    """For each candidate box, the labelled object that it overlaps most. Each field is (..., A)."""

    iou: Tensor
    gt_indices: Tensor
    is_best: Tensor  # whether some object has no better candidate than this one


class Sampled(NamedTuple):
    """The candidates that were drawn for a loss, with the positives first. Each field is (..., count)."""

    indices: Tensor
    positive: Tensor
    valid: Tensor  # False for the rows that only fill up the count


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the boxes' centres, (..., 2), and their widths and heights, (..., 2)."""
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    """Clip boxes to an image whose `limits` are (width, height, width, height).

    A coordinate that is NaN becomes 0, since RoIAlign would read out of bounds for it.
    """
    return boxes.nan_to_num(0).clamp(min=0).minimum(limits)


def gather(boxes: Tensor, indices: Tensor) -> Tensor:
    """Pick the (B, S) indices from each image's own (B, N, 4) boxes, and return (B, S, 4)."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, boxes.shape[2]))


def nonempty(boxes: Tensor) -> Tensor:
    """Return which boxes have both a width and a height, (...)."""
    return (boxes[..., 2:] > boxes[..., :2]).all(dim=-1)


def match(candidates: Tensor, gt_boxes: Tensor) -> Matches:
    """Match anchors or proposals, (..., A, 4), to the labelled boxes, (..., N, 4)."""
    best_iou = candidates.new_zeros(*gt_boxes.shape[:-2], candidates.shape[-2])  # (..., A)
    gt_indices = torch.zeros_like(best_iou, dtype=torch.int64)
    is_best = torch.zeros_like(best_iou, dtype=torch.bool)
    candidate_areas = area(candidates)[..., None, :]  # (..., 1, A)
    gt_areas = area(gt_boxes).clamp(min=LEAST_AREA)[..., None]  # (..., N, 1)

    # The whole IoU table of a crowded image would be larger than the model, so this takes n objects at a time.
    # Taking a few candidates at a time instead would need a second pass to find each object's best.
    for chunk, intersection in intersections(candidates, gt_boxes):
        iou = intersection.div_((gt_areas[..., chunk, :] + candidate_areas).sub_(intersection))  # (..., n, A)
        chunk_iou, chunk_indices = iou.max(dim=-2)
        gt_indices = torch.where(chunk_iou > best_iou, chunk_indices + chunk.start, gt_indices)
        best_iou = torch.maximum(best_iou, chunk_iou)
        # The clamp keeps an object that overlaps nothing, such as padding, from making every candidate its best.
        best_iou_of_object = iou.amax(dim=-1, keepdim=True).clamp(min=torch.finfo(iou.dtype).tiny)  # (..., n, 1)
        is_best |= (iou == best_iou_of_object).any(dim=-2)
    return Matches(best_iou, gt_indices, is_best)


def sample(
    positive: Tensor, negative: Tensor, count: int, max_positive: int, random: Tensor, crowding: Tensor | None = None
) -> Sampled:
    """Draw up to `max_positive` positives, and then negatives until there are `count` candidates.

    All tensors are (..., A), and `random` is uniform in [0, 1). A positive's odds are proportional to 1 / `crowding`.
    The result's length does not depend on the labels, so Python need not wait for the GPU to compute them.
    """
    num_candidates = random.shape[-1]
    positive_keys = random
    if crowding is not None:
        positive_keys = random ** crowding.float()  # weighted sampling (Efraimidis and Spirakis 2006)
    drawn_keys, drawn = torch.where(positive, positive_keys, -1).topk(min(max_positive, num_candidates))

    # One more top-k picks them all, because a drawn positive gets a priority of 2 to 3, a negative one of 0 to 1,
    # and everything else -1.
    priority = torch.where(negative, random, -1)
    drawn_priority = torch.where(drawn_keys >= 0, drawn_keys + 2, priority.gather(-1, drawn))
    priority.scatter_(-1, drawn, drawn_priority)
    priority, indices = priority.topk(min(count, num_candidates))
    return Sampled(indices, positive=priority >= 2, valid=priority >= 0)
