"""The overlap of paired boxes. torchvision's loss for this indexes by a mask, which makes the host wait for a card."""

import torch
from torch import Tensor

LEAST_AREA = 1e-20


def paired_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU (Rezatofighi et al. 2019) of (..., 4) corners, each (...)."""
    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = _area((torch.minimum(high, other_high) - torch.maximum(low, other_low)).clamp(min=0))
    union = _area(high - low) + _area(other_high - other_low) - shared
    hull = _area(torch.maximum(high, other_high) - torch.minimum(low, other_low))
    iou = shared / union.clamp(min=LEAST_AREA)
    return iou, iou - (hull - union) / hull.clamp(min=LEAST_AREA)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]
