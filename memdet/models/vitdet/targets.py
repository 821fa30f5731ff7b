"""A micro-batch's labels as padded tensors, and the random numbers with which the heads sample from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from memdet.models.inputs import box_limits, padded, upload, upload_as
from memdet.models.overlap import ignored_regions, mostly_inside
from memdet.models.vitdet.oriented import label_table
from memdet.structures import Sample

RARITY_POWER = 0.7  # in balanced sampling, 0 would give each object of an image the same weight, and 1 each class


class RandomStream(IntEnum):
    """Each use has its own stream, so that an image's draws depend neither on its batch nor on the padding."""

    ANCHORS = 0
    JITTER = 1
    ROIS = 2


@dataclass(frozen=True)
class Targets:
    """The labels of a micro-batch. The samples stay on the host, and the tensors are on the model's device."""

    samples: Sequence[Sample]
    limits: Tensor  # (B, 1, 4) each image's width, height, width and height, before padding
    boxes: Tensor  # (B, N, 4), padded with empty boxes
    classes: Tensor  # (B, N)
    weights: Tensor | None  # (B, N) each object's weight in balanced sampling, or None without it
    ignored: Tensor | None  # (B, M, 4) regions in which nothing is trained as background
    oriented: Tensor | None  # (B, N, 11) the table of `OrientedLabels`, for an oriented model

    @classmethod
    def of(cls, samples: Sequence[Sample], like: Tensor, balanced: bool = False, oriented: bool = False) -> "Targets":
        """Upload the samples' labels to the device of `like`."""
        limits = upload_as(box_limits([sample.image for sample in samples]), like)
        boxes = upload_as(padded([sample.instances.boxes.numpy() for sample in samples]), like)
        classes = upload(padded([sample.instances.classes.numpy() for sample in samples]), like.device)
        weights = None
        if balanced:
            weights = upload_as(padded([_sampling_weights(sample) for sample in samples], fill=1), like)
        ignored = None
        regions = ignored_regions(samples)
        if regions is not None:
            ignored = upload_as(regions, like)
        oriented_labels = None
        if oriented:
            oriented_labels = upload_as(padded([label_table(sample.instances) for sample in samples]), like)
        return cls(samples, limits, boxes, classes, weights, ignored, oriented_labels)

    def random(self, stream: RandomStream, count: int) -> Tensor:
        """Return (B, count) uniform numbers in [0, 1). A larger count only adds columns."""
        numbers = [_rng(sample, stream).random(count, np.float32) for sample in self.samples]
        return upload(np.stack(numbers), self.boxes.device)

    def draw_boxes_and_noise(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw `count` labelled boxes from each image, with replacement, and normal noise. Both are (B, count, 4)."""
        boxes = np.zeros((len(self.samples), count, 4))
        noise = np.zeros_like(boxes)
        for image, sample in enumerate(self.samples):
            if not len(sample.instances.boxes):
                continue
            probabilities = None
            if self.weights is not None:
                weights = _sampling_weights(sample)
                probabilities = weights / weights.sum()
            rng = _rng(sample, RandomStream.JITTER)
            boxes[image] = rng.choice(sample.instances.boxes.numpy(), count, p=probabilities)
            noise[image] = rng.standard_normal((count, 4))
        uploaded_boxes, uploaded_noise = upload_as(np.stack([boxes, noise]), self.boxes)  # in one copy
        return uploaded_boxes, uploaded_noise

    def crowding(self, positive: Tensor, gt_indices: Tensor) -> Tensor | None:
        """Return how much less likely each candidate, (B, A), should be drawn, or None without balanced sampling.

        That is the number of positives that share its object, over that object's weight, and scaled to at most 1.
        """
        if self.weights is None:
            return None
        num_positives = torch.zeros_like(self.weights).scatter_add_(1, gt_indices, positive.to(self.weights.dtype))
        crowding = num_positives / self.weights  # (B, N)
        crowding = crowding / crowding.amax(dim=1, keepdim=True).clamp(min=1)
        return crowding.gather(1, gt_indices)

    def background(self, unmatched: Tensor, candidates: Tensor) -> Tensor:
        """Return which of the unmatched candidates, (B, A), may be trained as background."""
        if self.ignored is None:
            return unmatched
        return unmatched & ~mostly_inside(candidates, self.ignored)


def _rng(sample: Sample, stream: RandomStream) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(sample.seed % 2**64, spawn_key=[stream]))


def _sampling_weights(sample: Sample) -> NDArray[Any]:
    """Return each object's weight, (N,), which is larger the rarer its class is in this image."""
    classes = sample.instances.classes.numpy()
    objects_of_same_class = np.bincount(classes)[classes]
    return objects_of_same_class**-RARITY_POWER
