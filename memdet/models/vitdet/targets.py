"""A micro-batch's labels and random draws, as the heads use them."""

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
from memdet.structures import Sample

RARITY_POWER = 0.7  # 0 would give each object of an image the same share, and 1 each class


class Draw(IntEnum):
    """Each purpose has its own stream, so that an image's draws depend on neither its batch nor the padding."""

    ANCHORS = 0
    JITTER = 1
    ROIS = 2


@dataclass(frozen=True)
class Targets:
    samples: Sequence[Sample]  # on the host; the tensors are on the model's device
    limits: Tensor  # (B, 1, 4) each image's width and height, before padding
    boxes: Tensor  # (B, N, 4), padded with empty boxes
    classes: Tensor  # (B, N)
    weights: Tensor | None  # (B, N) each object's share of the positives, if they are balanced
    ignored: Tensor | None  # (B, M, 4)

    @classmethod
    def of(cls, samples: Sequence[Sample], like: Tensor, balanced: bool = False) -> "Targets":
        ignored = ignored_regions(samples)
        return cls(
            samples=samples,
            limits=upload_as(box_limits([sample.image for sample in samples]), like),
            boxes=upload_as(padded([sample.boxes.numpy() for sample in samples]), like),
            classes=upload(padded([sample.classes.numpy() for sample in samples]), like.device),
            weights=upload_as(padded([_shares(sample) for sample in samples], 1), like) if balanced else None,
            ignored=None if ignored is None else upload_as(ignored, like),
        )

    def lots(self, purpose: Draw, count: int) -> Tensor:
        """Return (B, count) uniform numbers. A larger count only adds columns."""
        lots = [_generator(sample, purpose).random(count, np.float32) for sample in self.samples]
        return upload(np.stack(lots), self.boxes.device)

    def noisy_objects(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the boxes of objects drawn by their shares, and normal noise, each (B, count, 4)."""
        drawn = np.zeros((2, len(self.samples), count, 4))
        for image, sample in enumerate(self.samples):
            if len(sample.boxes):
                generator, shares = _generator(sample, Draw.JITTER), _shares(sample)
                odds = None if self.weights is None else shares / shares.sum()
                drawn[0, image] = generator.choice(sample.boxes.numpy(), count, p=odds)
                drawn[1, image] = generator.standard_normal((count, 4))
        boxes, noise = upload_as(drawn, self.boxes)
        return boxes, noise

    def crowding(self, positive: Tensor, objects: Tensor) -> Tensor | None:
        """Return, for each candidate, how many positives compete for its object's share, scaled to at most 1."""
        if self.weights is None:
            return None
        crowds = torch.zeros_like(self.weights).scatter_add_(1, objects, positive.to(self.weights.dtype)) / self.weights
        return (crowds / crowds.amax(1, keepdim=True).clamp(min=1)).gather(1, objects)

    def background(self, unmatched: Tensor, candidates: Tensor) -> Tensor:
        """Return which of the unmatched candidates, (B, A), may be taught as background."""
        return unmatched if self.ignored is None else unmatched & ~mostly_inside(candidates, self.ignored)


def _generator(sample: Sample, purpose: Draw) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(sample.seed % 2**64, spawn_key=[purpose]))


def _shares(sample: Sample) -> NDArray[Any]:
    classes = sample.classes.numpy()
    return np.bincount(classes)[classes] ** -RARITY_POWER
