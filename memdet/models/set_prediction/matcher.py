"""DETR's Hungarian matcher (Carion et al. 2020), which gives each object to the query that costs least in all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from memdet.models.inputs import upload
from memdet.models.overlap import LEAST_AREA, area, intersections, mostly_inside
from memdet.models.set_prediction.targets import Targets, to_corners

# The box terms weigh the same in the matching cost as in the loss.
L1_WEIGHT = 5.0
GIOU_WEIGHT = 2.0
UNMATCHED = -1


@dataclass(frozen=True)
class Assignment:
    """What each query is taught. The class and the box of an unmatched query mean nothing."""

    matched: Tensor  # (..., B, Q) bool
    classes: Tensor  # (..., B, Q)
    boxes: Tensor  # (..., B, Q, 4)
    # (..., B, Q) bool, False for the unmatched queries in ignored regions. It is None if there are no such regions.
    counted: Tensor | None
    object_of_query: NDArray[np.int64]  # (..., B, Q) on the host: the object's index in its image, or UNMATCHED


@torch.no_grad()
def assign(class_costs: Tensor, boxes: Tensor, targets: Targets, extra_costs: Tensor | None = None) -> Assignment:
    """Match queries and objects one to one, in every set of every image.

    `class_costs`, (..., B, Q, K), is what it costs to give each class to each query, and `boxes` is (..., B, Q, 4).
    The leading dimensions count the sets. `extra_costs`, (B, N, S × Q), are added for each pair of object and query.
    """
    batch_size, num_queries = boxes.shape[-3:-1]
    corners = _by_image(to_corners(boxes))  # (B, S × Q, 4)

    # The solver runs on the host. All sets go there in one table, so a pass waits for the card only once.
    costs = _cost_table(_by_image(class_costs), _by_image(boxes), corners, targets)
    if extra_costs is not None:
        costs += extra_costs
    # The solver raises an error on NaN. With zeros the step goes on, and is skipped since its loss is NaN too.
    costs = costs.nan_to_num_(0, 0, 0).unflatten(2, (-1, num_queries)).cpu()  # (B, N, S, Q)
    object_of_query = _solve(costs.numpy(), targets.counts).reshape(boxes.shape[:-1])  # (..., B, Q)

    object_index = upload(object_of_query, boxes.device)
    matched = object_index >= 0
    image_index = torch.arange(batch_size, device=boxes.device)[:, None]
    object_index = object_index.clamp(min=0)

    counted = None
    if targets.ignored is not None:
        # All of an image's sets are tested in one call, so that its bound on memory holds for them together.
        is_ignored = mostly_inside(corners, targets.ignored)  # (B, S × Q)
        is_ignored = is_ignored.view_as(matched.movedim(-2, 0)).movedim(0, -2)  # (..., B, Q)
        counted = matched | ~is_ignored

    return Assignment(
        matched=matched,
        classes=targets.classes[image_index, object_index],
        boxes=targets.boxes[image_index, object_index],
        counted=counted,
        object_of_query=object_of_query,
    )


def _by_image(values: Tensor) -> Tensor:
    """Turn (..., B, Q, X) into (B, S × Q, X)."""
    return values.movedim(-3, 0).flatten(1, -2)


def _solve(costs: NDArray[np.floating], counts: Sequence[int]) -> NDArray[np.int64]:
    """Given (B, N, S, Q) costs, return the index of each query's object, or UNMATCHED, (S, B, Q)."""
    batch_size, _, num_sets, num_queries = costs.shape
    object_of_query = np.full((num_sets, batch_size, num_queries), UNMATCHED, np.int64)
    for set_index in range(num_sets):
        for image, count in enumerate(counts):
            objects, queries = linear_sum_assignment(costs[image, :count, set_index])
            object_of_query[set_index, image, queries] = objects
    return object_of_query


def _cost_table(class_costs: Tensor, boxes: Tensor, corners: Tensor, targets: Targets) -> Tensor:
    """Return what it costs to give each object to each of its own image's R queries, (B, N, R).

    The arguments are (B, R, K), (B, R, 4) and (B, R, 4). Only the result grows with the number of objects: it is
    filled a few objects at a time, and the arithmetic is done in place.
    """
    batch_size, num_queries, _ = boxes.shape
    table = boxes.new_empty(*targets.classes.shape, num_queries)
    costs_by_class = class_costs.mT.contiguous()  # (B, K, R)
    image_index = torch.arange(batch_size, device=boxes.device)[:, None]
    target_corners = to_corners(targets.boxes)

    # With the coordinates first, each of them is one contiguous row that broadcasts over the objects.
    query_coordinates = boxes.movedim(-1, 0).contiguous()[:, :, None]  # (4, B, 1, R)
    query_edges = corners.movedim(-1, 0).contiguous()[:, :, None]  # (4, B, 1, R)

    for chunk, intersection in intersections(corners, target_corners):  # (B, n, R)
        target_coordinates = targets.boxes[:, chunk].movedim(-1, 0)[..., None]  # (4, B, n, 1)
        target_edges = target_corners[:, chunk].movedim(-1, 0)[..., None]  # (4, B, n, 1)

        # The generalised IoU is IoU + union / hull - 1. The constant changes no matching, so it is left out.
        union = area(corners)[:, None] + area(target_corners[:, chunk])[..., None]
        union.sub_(intersection).clamp_(min=LEAST_AREA)
        giou = intersection.div_(union).addcdiv_(union, _hull_area(query_edges, target_edges))

        costs = costs_by_class[image_index, targets.classes[:, chunk]]
        costs.sub_(giou, alpha=GIOU_WEIGHT)
        for predicted, target in zip(query_coordinates, target_coordinates, strict=True):
            costs.add_((predicted - target).abs_(), alpha=L1_WEIGHT)
        table[:, chunk] = costs
    return table


def _hull_area(first: Tensor, second: Tensor) -> Tensor:
    """Return the area of the smallest box around two boxes, given as (4, ...) corners."""
    width = torch.maximum(first[2], second[2]).sub_(torch.minimum(first[0], second[0]))
    height = torch.maximum(first[3], second[3]).sub_(torch.minimum(first[1], second[1]))
    return width.mul_(height).clamp_(min=LEAST_AREA)
