"""Helpers that turn images and labels on the host into batches on the model's device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memdet.pinning import pinned
from memdet.structures import Sample

Result = TypeVar("Result")

PATCH = 16  # the side of a ViT's patch, in pixels
# ImageNet's statistics, on the scale of 0 to 255.
PIXEL_MEAN = (123.675, 116.28, 103.53)
PIXEL_STD = (58.395, 57.12, 57.375)
Statistics = tuple[Sequence[float], Sequence[float]]  # the mean and the standard deviation of red, green and blue


def normalised_batch(
    images: Sequence[Tensor], size: tuple[int, int], like: Tensor, statistics: Statistics = (PIXEL_MEAN, PIXEL_STD)
) -> Tensor:
    """Normalise (3, height, width) uint8 images into one batch, (B, 3, *size), with the dtype and device of `like`.

    A smaller image is padded below and to the right. The padding is zero after normalising.
    """
    mean, std = upload_as(np.array(statistics), like)  # (3,) each
    # Filled with the mean, and laid out channels-last, in which convolutions run fastest.
    batch = mean.repeat(len(images), *size, 1).permute(0, 3, 1, 2)
    for slot, image in zip(batch, images, strict=True):
        _, height, width = image.shape
        slot[:, :height, :width].copy_(upload(image, like.device))
    return batch.sub_(mean[:, None, None]).div_(std[:, None, None])


def padded_sample(sample: Sample, size: tuple[int, int]) -> Sample:
    """Extend a sample's image below and to the right, to this height and width, with ImageNet's mean colour."""
    height, width = sample.size
    if (height, width) == size:
        return sample
    # In NumPy, so that the planner's trace knows the image for the host's.
    image = np.empty((3, *size), np.uint8)
    image[:] = np.round(PIXEL_MEAN)[:, None, None]
    image[:, :height, :width] = sample.image.numpy()
    return replace(sample, image=torch.from_numpy(image))


def box_limits(images: Sequence[Tensor]) -> NDArray[np.int64]:
    """Return the largest x0, y0, x1 and y1 of a box in each image, (B, 1, 4)."""
    sizes = [image.shape[1:] for image in images]
    return np.array([[[width, height, width, height]] for height, width in sizes], np.int64)


def in_batches(
    run: Callable[[list[Tensor]], list[Result]], images: Sequence[Tensor], key: Callable[[Tensor], Hashable]
) -> list[Result]:
    """Run images with equal keys together, and return the results in the images' order."""
    groups: dict[Hashable, list[int]] = {}
    for index, image in enumerate(images):
        groups.setdefault(key(image), []).append(index)
    results: dict[int, Result] = {}
    for group in groups.values():
        batch = [images[index] for index in group]
        results.update(zip(group, run(batch), strict=True))
    return [results[index] for index in range(len(images))]


def padded(rows: Sequence[NDArray[Any]], fill: float = 0) -> NDArray[Any]:
    """Stack arrays of different lengths, (B, longest, ...). There is at least one column, so that 0 is an index."""
    longest = max(1, *map(len, rows))
    table = np.full((len(rows), longest, *rows[0].shape[1:]), fill, rows[0].dtype)
    for slot, row in zip(table, rows, strict=True):
        slot[: len(row)] = row
    return table


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there, as a copy from pageable memory may."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = pinned(tensor)
    return tensor.to(device, non_blocking=tensor.is_cpu)


def upload_as(values: NDArray[Any], like: Tensor) -> Tensor:
    """Upload numbers for box arithmetic, to the device of `like`. They become fp32, or fp64 if `like` is."""
    dtype = np.float64 if like.dtype == torch.float64 else np.float32
    return upload(values.astype(dtype), like.device)


def wide(tensor: Tensor) -> Tensor:
    """Return the tensor in at least fp32, as box arithmetic and losses need."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
