"""Box arithmetic, matching, sampling and NMS. Boxes are (..., 4): x0, y0, x1, y1. An empty one is padding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import nms

from memdet.execution import DeviceProfile
from memdet.models.overlap import LEAST_AREA, area, intersections

LARGEST_LOG_SCALE = math.log(1000 / 16)  # Faster R-CNN's bound on how much a box may grow
# NMS is quadratic in the boxes of one call, but on a card each call waits for it. There, 2¹⁴ boxes take 32 MiB.
NMS_BOXES = {"cpu": 1000, "cuda": 2**14}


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


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    """Clip to the image. A box that is not a number becomes empty, since RoIAlign would read out of bounds."""
    return boxes.nan_to_num(0).clamp(min=0).minimum(limits)


def take(boxes: Tensor, indices: Tensor) -> Tensor:
    """Pick (B, S) rows from each image's own (B, N, 4)."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


def match(candidates: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each candidate's highest IoU, the object that has it, and whether no candidate fits some object better.

    Candidates are (..., A, 4), objects (..., N, 4), and each result is (..., A).
    """
    best_iou = candidates.new_zeros(*objects.shape[:-2], candidates.shape[-2])
    best_object = torch.zeros_like(best_iou, dtype=torch.int64)
    is_closest = torch.zeros_like(best_iou, dtype=torch.bool)
    areas, object_areas = area(candidates)[..., None, :], area(objects).clamp(min=LEAST_AREA)[..., None]
    # A chunk of objects sees all candidates. Chunks of candidates would need a second pass to find the closest.
    for part, shared in intersections(candidates, objects):
        iou = shared.div_((object_areas[..., part, :] + areas).sub_(shared))
        chunk_iou, chunk_object = iou.max(-2)
        best_object = torch.where(chunk_iou > best_iou, chunk_object + part.start, best_object)
        best_iou = torch.maximum(best_iou, chunk_iou)
        closest_iou = iou.amax(-1, keepdim=True).clamp(min=torch.finfo(iou.dtype).tiny)
        is_closest |= (iou == closest_iou).any(-2)
    return best_iou, best_object, is_closest


def sample(
    positive: Tensor, negative: Tensor, count: int, most_positive: int, lots: Tensor, crowding: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw up to `most_positive` positives, then negatives up to `count`. A positive's odds are 1 / `crowding`.

    All arguments are (..., A), and `lots` are uniform in [0, 1). Return the indices, positives first, which of them are
    positive, and which count at all. The length does not depend on the labels, so the host need not wait for them.
    """
    weighted = lots if crowding is None else lots ** crowding.float()  # Efraimidis and Spirakis 2006
    winning_lots, winners = torch.where(positive, weighted, -1).topk(min(most_positive, lots.shape[-1]))
    rank = torch.where(negative, lots, -1)
    rank.scatter_(-1, winners, torch.where(winning_lots >= 0, winning_lots + 2, rank.gather(-1, winners)))
    rank, chosen = rank.topk(min(count, lots.shape[-1]))
    return chosen, rank >= 2, rank >= 0


def survivors(
    boxes: Tensor, scores: Tensor, shifts: Tensor, counts: Sequence[Sequence[int]], iou: float, target: DeviceProfile
) -> tuple[Tensor, list[int]]:
    """Run NMS within each group, such as a level or a class, of each image.

    Rows come image by image and group by group, and `counts` says how many each has. `shifts` move each box
    clear of the other groups. Return which rows survive, and how many of each image.
    """
    calls = [(image, size) for image, row in enumerate(counts) for size in _packed(row, NMS_BOXES[target.device])]
    survives, kept_counts = torch.zeros_like(scores, dtype=torch.bool), [0] * len(counts)
    shifted, start = boxes + shifts[:, None], 0
    # Images never share a call: a shift rounds the boxes, so their results would depend on their place in the batch.
    for image, size in calls:
        rows = slice(start, start := start + size)
        kept = nms(shifted[rows], scores[rows], iou)
        survives[rows].index_fill_(0, kept, True)
        kept_counts[image] += len(kept)
    return survives, kept_counts


def _packed(counts: Sequence[int], most: int) -> Iterator[int]:
    """Join successive counts into sums of at most `most`. A larger one stays whole."""
    total = 0
    for count in counts:
        if total and total + count > most:
            yield total
            total = 0
        total += count
    if total:
        yield total


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + size / 2, size
