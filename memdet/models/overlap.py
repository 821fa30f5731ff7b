"""How upright boxes overlap.

Boxes are (..., 4) corners: x0, y0, x1, y1. An empty box overlaps nothing, and so serves as padding.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memdet.models.inputs import padded
from memdet.structures import Sample

LEAST_AREA = 1e-20  # keeps a division by an empty box's area finite
# The most pairs of boxes that are compared at once in each image. A crowded image's whole table would be larger than
# the model.
TABLE_ELEMENTS = 2**22
IGNORED_SHARE = 0.5  # a box is ignored if this much of its own area lies inside an ignored region


def area(boxes: Tensor) -> Tensor:
    return _area_of_sides(boxes[..., 2:] - boxes[..., :2])


def paired_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU (Rezatofighi et al. 2019) of each box with its partner, each (...).

    torchvision's loss for this indexes by a mask, which makes the host wait for a card.
    """
    first_min, first_max = first.chunk(2, dim=-1)
    second_min, second_max = second.chunk(2, dim=-1)

    shared_sides = torch.minimum(first_max, second_max) - torch.maximum(first_min, second_min)
    intersection = _area_of_sides(shared_sides.clamp(min=0))
    union = _area_of_sides(first_max - first_min) + _area_of_sides(second_max - second_min) - intersection
    hull = _area_of_sides(torch.maximum(first_max, second_max) - torch.minimum(first_min, second_min))

    iou = intersection / union.clamp(min=LEAST_AREA)
    giou = iou - (hull - union) / hull.clamp(min=LEAST_AREA)
    return iou, giou


def intersections(candidates: Tensor, boxes: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Compare (..., N, 4) boxes with all (..., A, 4) candidates, n boxes at a time.

    Yield the slice that selects those boxes, and the area that each shares with each candidate, (..., n, A).
    """
    candidate_edges = candidates.movedim(-1, 0).contiguous()[..., None, :]  # (4, ..., 1, A)
    num_candidates = max(candidates.shape[-2], 1)
    chunk_size = max(TABLE_ELEMENTS // num_candidates, 1)
    for start in range(0, boxes.shape[-2], chunk_size):
        chunk = slice(start, start + chunk_size)
        box_edges = boxes[..., chunk, :].movedim(-1, 0)[..., None]  # (4, ..., n, 1)
        yield chunk, _shared_area(box_edges, candidate_edges)


def ignored_regions(samples: Sequence[Sample]) -> NDArray[np.float32] | None:
    """Return the samples' regions to ignore, padded to (B, M, 4), or None if no sample has any."""
    regions = []
    for sample in samples:
        if sample.ignored is None:
            regions.append(np.zeros((0, 4), np.float32))
        else:
            regions.append(sample.ignored.numpy())
    if not any(len(own) for own in regions):
        return None
    return padded(regions)


def mostly_inside(candidates: Tensor, regions: Tensor) -> Tensor:
    """Return which of (B, A, 4) or (A, 4) candidates lie mostly inside one of their image's (B, M, 4) regions."""
    candidates = candidates.float()  # in fp16, the area of a large anchor would overflow
    largest_intersection = candidates.new_zeros(())
    for _, intersection in intersections(candidates, regions):
        largest_intersection = torch.maximum(largest_intersection, intersection.amax(dim=-2))
    return largest_intersection >= IGNORED_SHARE * area(candidates).clamp(min=LEAST_AREA)


def _shared_area(first: Tensor, second: Tensor) -> Tensor:
    """Return the area of the intersection of boxes that are given as (4, ...) corners. It works in place."""
    width = torch.minimum(first[2], second[2]).sub_(torch.maximum(first[0], second[0])).clamp_(min=0)
    height = torch.minimum(first[3], second[3]).sub_(torch.maximum(first[1], second[1])).clamp_(min=0)
    return width.mul_(height)


def _area_of_sides(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]
