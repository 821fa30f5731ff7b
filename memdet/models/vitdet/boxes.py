"""Box arithmetic, matching and sampling. Boxes are (N, 4): x0, y0, x1, y1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

LARGEST_LOG_SCALE = math.log(1000 / 16)  # Faster R-CNN's bound on how much a box may grow
IOU_CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class BoxCoder:
    """Faster R-CNN's offsets: the centre's shift in box sides, and the logarithm of the change in size."""

    shift_weight: float = 1.0
    scale_weight: float = 1.0

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        (centre, size), (origin, unit) = _centre_and_size(boxes), _centre_and_size(references)
        return torch.cat([self.shift_weight * (centre - origin) / unit, self.scale_weight * (size / unit).log()], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        origin, unit = _centre_and_size(references)
        centre = origin + deltas[..., :2] / self.shift_weight * unit
        size = (deltas[..., 2:] / self.scale_weight).clamp(max=LARGEST_LOG_SCALE).exp() * unit
        return torch.cat([centre - size / 2, centre + size / 2], -1)


def clip(boxes: Tensor, height: int, width: int) -> Tensor:
    """Clip to the image. A box that is not a number becomes empty, since RoIAlign would read out of bounds."""
    corners = boxes.nan_to_num(0).unflatten(-1, (2, 2))
    return torch.stack([corners[..., 0].clamp(0, width), corners[..., 1].clamp(0, height)], -1).flatten(-2)


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


def match(candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each candidate's highest IoU, the object that has it, and whether no candidate fits some object better."""
    best_iou = candidates.new_zeros(len(candidates))
    best_object = torch.zeros_like(best_iou, dtype=torch.int64)
    is_closest = torch.zeros_like(best_iou, dtype=torch.bool)
    columns = candidates.T.contiguous()
    # In chunks: the full table for a crowded image would be larger than the model.
    chunk = max(IOU_CHUNK_ELEMENTS // max(len(candidates), 1), 1)
    for start in range(0, len(objects), chunk):
        iou = _iou_table(objects[start : start + chunk].T[..., None], columns)
        chunk_iou, chunk_object = iou.max(0)
        best_object = torch.where(chunk_iou > best_iou, chunk_object + start, best_object)
        best_iou = torch.maximum(best_iou, chunk_iou)
        closest_iou = iou.amax(1, keepdim=True).clamp(min=torch.finfo(iou.dtype).tiny)
        is_closest |= (iou == closest_iou).any(0)
    return best_iou, best_object, is_closest


def sample(
    positive: Tensor,
    negative: Tensor,
    count: int,
    most_positive: int,
    generator: torch.Generator,
    crowding: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw up to `most_positive` positives, then negatives up to `count`. A positive's odds are 1 / `crowding`.

    Return the indices, positives first, which of them are positive, and which count at all. The length does not depend
    on the labels, so the host need not wait for the device.
    """
    lots = torch.rand(len(positive), generator=generator, device=positive.device, dtype=torch.float32)
    weighted = lots if crowding is None else lots ** crowding.float()  # Efraimidis and Spirakis 2006
    winning_lots, winners = torch.where(positive, weighted, -1).topk(min(most_positive, len(lots)))
    rank = torch.where(negative, lots, -1)
    rank.scatter_(0, winners, torch.where(winning_lots >= 0, winning_lots + 2, rank[winners]))
    rank, chosen = rank.topk(min(count, len(lots)))
    return chosen, rank >= 2, rank >= 0


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size


def _iou_table(first: Tensor, second: Tensor) -> Tensor:
    """Return (M, N) for the coordinates (4, M, 1) and (4, N)."""
    overlap = torch.minimum(first[2], second[2]).sub_(torch.maximum(first[0], second[0])).clamp_(min=0)
    overlap *= torch.minimum(first[3], second[3]).sub_(torch.maximum(first[1], second[1])).clamp_(min=0)
    areas = (first[2] - first[0]) * (first[3] - first[1]) + (second[2] - second[0]) * (second[3] - second[1])
    return overlap.div_(areas.sub_(overlap))
