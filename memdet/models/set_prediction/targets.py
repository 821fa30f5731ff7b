"""A micro-batch's labels, in the form that the matcher and the losses take."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memdet.models.inputs import box_limits, padded, upload, upload_as
from memdet.models.overlap import ignored_regions
from memdet.structures import Sample


@dataclass(frozen=True)
class Targets:
    """The tensors are on the model's device, and are padded to the most crowded image."""

    counts: list[int]  # of each image's real objects
    classes: Tensor  # (B, N)
    boxes: Tensor  # (B, N, 4)
    ignored: Tensor | None  # (B, M, 4) corners of the regions to ignore, as shares of the image

    @classmethod
    def of(cls, samples: Sequence[Sample], like: Tensor) -> "Targets":
        """Upload the samples' labels to the device of `like`, with boxes in its dtype."""
        image_sides = box_limits([sample.image for sample in samples])  # (B, 1, 4)
        corners = padded([sample.instances.boxes.numpy() for sample in samples]) / image_sides
        top_left, bottom_right = np.split(corners, 2, axis=-1)
        boxes = np.concatenate([(top_left + bottom_right) / 2, bottom_right - top_left], axis=-1)
        classes = padded([sample.instances.classes.numpy() for sample in samples])

        regions = ignored_regions(samples)
        return cls(
            counts=[len(sample.instances) for sample in samples],
            classes=upload(classes, like.device),
            boxes=upload_as(boxes, like),
            ignored=None if regions is None else upload_as(regions / image_sides, like),
        )


def to_corners(boxes: Tensor) -> Tensor:
    """Turn (..., 4) centres and sizes into x0, y0, x1, y1."""
    centre = boxes[..., :2]
    half_size = boxes[..., 2:] / 2
    return torch.cat([centre - half_size, centre + half_size], dim=-1)
