"""From uint8 images to what a network takes, and back to exact arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor

PATCH = 16
# ImageNet's statistics, on the scale of 0 to 255.
PIXEL_MEAN = (123.675, 116.28, 103.53)
PIXEL_STD = (58.395, 57.12, 57.375)


def normalised_batch(images: Sequence[Tensor], size: tuple[int, int], like: Tensor) -> Tensor:
    """Return (B, 3, *size) with the dtype and device of `like`, padded with zeros below and to the right."""
    mean, std = upload(torch.tensor([PIXEL_MEAN, PIXEL_STD], dtype=like.dtype), like.device)[..., None, None]
    batch = like.new_zeros(len(images), *size, 3).permute(0, 3, 1, 2)
    for slot, image in zip(batch, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]].copy_(upload(image, like.device)).sub_(mean).div_(std)
    return batch


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def wide(tensor: Tensor) -> Tensor:
    """Return the tensor in at least fp32, as box arithmetic and losses need."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
