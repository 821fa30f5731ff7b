"""RoIAlign across the pyramid: a feature map of fixed size for each box, from the level that suits the box's size."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import roi_align

from memdet.execution import Execution
from memdet.models.inputs import PATCH
from memdet.models.overlap import area
from memdet.models.vitdet.pyramid import STRIDES

POOLED_LEVELS = 4  # the fifth level only makes proposals
# The FPN paper (Lin et al. 2017) pools a box of 224 pixels from the level at stride 16. That is 7 times its smallest
# anchor, and here the rule is scaled with the anchors.
CANONICAL_LEVEL = 2
CANONICAL_SIZE_IN_ANCHORS = 7


def assign_levels(areas: Tensor, smallest_anchor: float) -> Tensor:
    """Return the level, counted from 0, that a box of each area is pooled from."""
    relative_sizes = areas.sqrt() / (CANONICAL_SIZE_IN_ANCHORS * smallest_anchor)
    levels = (CANONICAL_LEVEL + torch.log2(relative_sizes + 1e-8)).floor()
    return levels.clamp(0, POOLED_LEVELS - 1).long()


def drops_padding(execution: Execution) -> bool:
    """Whether to remove the RoIs that are only padding before pooling.

    On a CPU, counting them is free and every row costs time. On a GPU, counting would make Python wait.
    """
    return execution.target.device == "cpu" and not execution.worst_case


class Pooler:
    """Pools from the feature maps of one forward pass."""

    def __init__(
        self,
        features: Sequence[Tensor],
        smallest_anchor: float,
        execution: Execution,
        vit_features: Tensor | None = None,
    ) -> None:
        self.dtype = features[0].dtype
        self.smallest_anchor = smallest_anchor
        self.execution = execution
        self.vit_features = vit_features
        self.features = list(features[:POOLED_LEVELS])
        # All heads share one converted copy, except on a GPU that is short of room: in evaluation, or where parts are
        # recomputed. That has the bandwidth to convert each time.
        has_room = torch.is_grad_enabled() and not execution.recompute
        if execution.target.device == "cpu" or has_room:
            self.features = [_for_roi_align(feature_map) for feature_map in self.features]

    def pool(self, boxes: Tensor, image_indices: Tensor, side: int) -> Tensor:
        """Return (R, C, side, side) for (R, 4) boxes, which lie in the images with these (R,) indices."""
        rois = torch.cat([image_indices[:, None].to(boxes.dtype), boxes], dim=1)  # (R, 5)
        levels = assign_levels(area(boxes), self.smallest_anchor)  # (R,)
        on_level = levels == torch.arange(POOLED_LEVELS, device=boxes.device)[:, None]  # (4, R)
        if self.execution.target.device == "cpu":
            return self._pool_sorted(rois, levels, on_level, side)

        # Sorting by level would make Python wait for the counts. So every level gets all the RoIs, but those of the
        # other levels are made empty, and RoIAlign returns zeros for them without taking a sample.
        rois = rois * on_level[..., None]  # (4, R, 5)
        pooled = self._roi_align(0, rois[0], side)
        for level in range(1, POOLED_LEVELS):
            pooled += self._roi_align(level, rois[level], side)
        return pooled.to(self.dtype, memory_format=torch.channels_last)

    def pool_batch(self, boxes: Tensor, side: int) -> Tensor:
        """Return (B × R, C, side, side) for (B, R, 4) boxes."""
        image_indices = torch.arange(len(boxes), device=boxes.device)[:, None].expand(boxes.shape[:2])
        return self.pool(boxes.flatten(0, 1), image_indices.flatten(), side)

    def pool_vit_features(self, boxes: Tensor, side: int) -> Tensor:
        """Return the same as `pool_batch`, but from the ViT's own feature map."""
        assert self.vit_features is not None
        image_indices = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)[:, None, None]
        rois = torch.cat([image_indices.expand(*boxes.shape[:2], 1), boxes], dim=2).flatten(0, 1)  # (B × R, 5)
        return roi_align(_for_roi_align(self.vit_features), rois, side, 1 / PATCH, aligned=True)

    def _pool_sorted(self, rois: Tensor, levels: Tensor, on_level: Tensor, side: int) -> Tensor:
        """Give each level only its own RoIs, and put the results back in the RoIs' order."""
        counts = [0] * (POOLED_LEVELS - 1) + [len(rois)]  # for the planner's trace, which has no values to count
        if not self.execution.worst_case:
            counts = on_level.sum(dim=1).tolist()
        order = levels.argsort(stable=True)
        pooled = torch.cat(
            [
                self._roi_align(level, level_rois, side).to(self.dtype).permute(0, 2, 3, 1)
                for level, level_rois in enumerate(rois[order].split(counts))
            ]
        )  # (R, side, side, C)
        return pooled.index_select(0, order.argsort()).permute(0, 3, 1, 2)

    def _roi_align(self, level: int, rois: Tensor, side: int) -> Tensor:
        return roi_align(_for_roi_align(self.features[level]), rois, side, 1 / STRIDES[level], aligned=True)


def _for_roi_align(feature_map: Tensor) -> Tensor:
    """Return the map as torchvision's kernel reads it: with the channels first, and in the boxes' dtype."""
    dtype = torch.promote_types(feature_map.dtype, torch.float32)
    if feature_map.dtype == dtype:
        return feature_map.contiguous()
    return feature_map.to(dtype, memory_format=torch.contiguous_format)
