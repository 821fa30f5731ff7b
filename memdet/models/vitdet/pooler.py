"""RoIAlign across the pyramid."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from memdet.models.inputs import wide
from memdet.models.vitdet.pyramid import STRIDES

POOLED_LEVELS = 4


def level_of(boxes: Tensor, smallest_anchor: float) -> Tensor:
    """Return the level, from 0, that each box is pooled from."""
    # The FPN paper's rule, 224 pixels at stride 16, scaled with the anchors, whose published smallest is 32.
    sides = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])).sqrt()
    return (2 + torch.log2(sides / (7 * smallest_anchor) + 1e-8)).floor().clamp(0, POOLED_LEVELS - 1).long()


class Pooler:
    """Holds one pass's levels in the form that the kernel reads, so that all heads share one copy."""

    def __init__(self, levels: Sequence[Tensor], smallest_anchor: float, worst_case: bool) -> None:
        self.dtype = levels[0].dtype
        self.maps = [wide(level.contiguous()) for level in levels[:POOLED_LEVELS]]
        self.smallest_anchor, self.worst_case = smallest_anchor, worst_case

    def __call__(self, boxes: Sequence[Tensor], side: int) -> Tensor:
        """Return (R, C, side, side) for the boxes of successive images."""
        rois = torch.cat([F.pad(part, (1, 0), value=image) for image, part in enumerate(boxes)])
        levels, order = level_of(rois[:, 1:], self.smallest_anchor).sort(stable=True)
        if self.worst_case:
            counts = [0] * (POOLED_LEVELS - 1) + [len(rois)]
        else:
            counts = (levels[:, None] == torch.arange(POOLED_LEVELS, device=rois.device)).sum(0).tolist()
        pooled = torch.cat(
            [
                roi_align(level, part, side, 1 / stride, aligned=True).to(self.dtype).permute(0, 2, 3, 1)
                for level, part, stride in zip(self.maps, rois[order].split(counts), STRIDES, strict=False)
            ]
        )
        return pooled.index_select(0, order.argsort()).permute(0, 3, 1, 2)
