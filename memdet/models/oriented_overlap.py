"""How oriented boxes overlap, and their non-maximum suppression (NMS), in plain PyTorch operators.

An oriented box is the four corners of a rectangle, (..., 4, 2), in order round it. No shape here depends on a value,
so a GPU is never waited for, and the same code is exported to ONNX.
"""

import math

import torch
from torch import Tensor

from memdet.models.overlap import LEAST_AREA

PAIRS_AT_ONCE = 2**18  # for each image. A pair's intermediate values take about 300 bytes.
NMS_ROUNDS = 32  # see `_suppress_within_block`; the number must be even


def hull(corners: Tensor) -> Tensor:
    """Return the upright box around each oriented box, (..., 4)."""
    return torch.cat([corners.amin(dim=-2), corners.amax(dim=-2)], dim=-1)


def rectangle_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU, (...), of two sets of oriented boxes that have as many axes, and broadcast against each other.

    The usual method lists the corners of the intersection, and fails when rounding makes it miss one, as happens for
    boxes that almost coincide. This one makes no such decisions, so a small error in the input stays small.
    """
    # The short axes go first, (2, 4, ...), because operators are fastest along the last one.
    first = first.movedim((-1, -2), (0, 1)).contiguous()
    second = second.movedim((-1, -2), (0, 1)).contiguous()
    second_area = _signed_area(second).abs()
    intersection = _area_in_unit_square(_in_frame_of(second, first)) * second_area
    union = _signed_area(first).abs() + second_area - intersection
    return intersection / union.clamp(min=LEAST_AREA)


def oriented_nms(corners: Tensor, classes: Tensor, present: Tensor, iou_threshold: float) -> Tensor:
    """Return which boxes survive NMS within their class, (B, M). The (B, M, 4, 2) boxes must be sorted best first.

    Rows that are not `present` are never kept, and suppress nothing. The boxes are decided a block at a time, so the
    memory that this takes does not grow with M.
    """
    count = int(corners.shape[1])
    ranks = torch.arange(count, device=corners.device)
    # Flags are held as 0 or 1, so that a matrix product counts the kept boxes that suppress each box.
    keep = present.to(corners.dtype)[:, None]  # (B, 1, M)
    start = 0
    while start < count:
        end = min(start + _block_size(start), count)
        suppresses = rectangle_iou(corners[:, :end, None], corners[:, None, start:end]) > iou_threshold  # (B, end, n)
        suppresses = suppresses & (classes[:, :end, None] == classes[:, None, start:end])
        suppresses = suppresses & (ranks[:end, None] < ranks[start:end])
        suppresses = suppresses.to(keep.dtype)

        with torch.autocast(corners.device.type, enabled=False):
            if start == 0:
                block = _suppress_within_block(keep[..., :end], suppresses)
            else:
                block = _unless_suppressed(keep[..., start:end], keep[..., :start], suppresses[:, :start])
                block = _suppress_within_block(block, suppresses[:, start:])
        parts = (keep[..., :start], block, keep[..., end:])
        keep = torch.cat([part for part in parts if part.shape[2]], dim=2)
        start = end
    return keep[:, 0] > 0


def _block_size(start: int) -> int:
    """Return the largest n for which n × (start + n) pairs are at most `PAIRS_AT_ONCE`."""
    return max((math.isqrt(start**2 + 4 * PAIRS_AT_ONCE) - start) // 2, 1)


def _suppress_within_block(candidates: Tensor, suppresses: Tensor) -> Tensor:
    """Return which of the (B, 1, n) candidates to keep, given whether box i would suppress box j, (B, n, n).

    Greedy NMS decides one box after another. Each round here decides all boxes at once, from the last round's result,
    as in Cluster-NMS (Zheng et al. 2020). That settles one more link of every chain in which each box overlaps the
    next. So the result is that of greedy NMS, unless a chain has more links than there are rounds. Even then, an even
    number of rounds only keeps a box too many.
    """
    keep = candidates
    for _ in range(min(NMS_ROUNDS, candidates.shape[2])):
        keep = _unless_suppressed(candidates, keep, suppresses)
    return keep


def _unless_suppressed(candidates: Tensor, kept: Tensor, suppresses: Tensor) -> Tensor:
    return (candidates - kept @ suppresses).relu()


def _signed_area(corners: Tensor) -> Tensor:
    """Return the areas, (...), of rectangles given as (2, 4, ...). The sign tells which way round their corners run."""
    return _cross(corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0])


def _in_frame_of(rectangle: Tensor, points: Tensor) -> Tensor:
    """Return (2, 4, ...) points in the coordinates in which the (2, 4, ...) rectangle is the unit square."""
    # This is Cramer's rule. Projecting on the sides would magnify a thin rectangle's rounding from a right angle.
    origin = rectangle[:, 0, None]
    first_side = rectangle[:, 1, None] - origin  # (2, 1, ...)
    second_side = rectangle[:, 3, None] - origin
    determinant = _cross(first_side, second_side)
    determinant = torch.where(determinant.abs() < LEAST_AREA, 1, determinant)
    points = points - origin
    return torch.stack([_cross(points, second_side / determinant), _cross(first_side / determinant, points)])


def _cross(first: Tensor, second: Tensor) -> Tensor:
    return first[0] * second[1] - first[1] * second[0]


def _area_in_unit_square(corners: Tensor) -> Tensor:
    """Return how much of the unit square each quadrilateral, (2, 4, ...), covers.

    Clamping an outline to the square gives the outline of the intersection. Its area is the integral of y dx along
    that outline, which is summed here edge by edge. A point on an edge is `corner + t * step`, for t from 0 to 1.
    """
    next_corners = corners.roll(-1, dims=1)
    step = next_corners - corners
    start, end = corners.clamp(0, 1), next_corners.clamp(0, 1)

    # The clamped x changes only between t = x_from and x_to, and the clamped y only between y_from and y_to.
    divisor = torch.where(step == 0, 1, step)
    x_from, y_from = ((start - corners) / divisor).clamp(0, 1)
    x_to, y_to = ((end - corners) / divisor).clamp(0, 1)
    # Only the part in which x changes adds to the integral. There, y is first constant, then linear, then constant.
    y_from = y_from.maximum(x_from).minimum(x_to)
    y_to = y_to.maximum(x_from).minimum(x_to)
    middle_y = (corners[1] + step[1] * (y_from + y_to) / 2).clamp(0, 1)
    integral = start[1] * (y_from - x_from) + middle_y * (y_to - y_from) + end[1] * (x_to - y_to)
    return (integral * step[0]).sum(dim=0).abs()
