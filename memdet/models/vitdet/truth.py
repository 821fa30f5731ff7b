"""One training image's labels, as the heads use them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import roi_align

from memdet.models.inputs import upload
from memdet.structures import MaskCrop, Sample

RARITY_POWER = 0.7  # 0 would give each object of an image the same share, and 1 each class


@dataclass(frozen=True)
class Truth:
    size: tuple[int, int]  # before padding
    boxes: Tensor  # (N, 4), on the model's device
    classes: Tensor  # (N,)
    masks: tuple[MaskCrop | None, ...]  # on the host: only those that an RoI picks are ever uploaded
    generator: torch.Generator
    weights: Tensor | None = None  # (N,) each object's share of the positives, if they are balanced

    @classmethod
    def of(cls, sample: Sample, like: Tensor, balanced: bool = False) -> "Truth":
        weights = None
        if balanced and len(sample.classes):
            weights = upload(sample.classes.bincount()[sample.classes].to(like.dtype) ** -RARITY_POWER, like.device)
        return cls(
            size=(sample.image.shape[1], sample.image.shape[2]),
            boxes=upload(sample.boxes, like.device).to(like.dtype),
            classes=upload(sample.classes, like.device),
            masks=sample.masks,
            generator=torch.Generator(like.device).manual_seed(sample.seed),
            weights=weights,
        )

    def boxes_of(self, objects: Tensor) -> Tensor:
        """Look up matched objects. An image with none gives zeros, which no loss counts."""
        return self.boxes[objects] if len(self.boxes) else self.boxes.new_zeros(len(objects), 4)

    def classes_of(self, objects: Tensor) -> Tensor:
        return self.classes[objects] if len(self.classes) else torch.zeros_like(objects)

    def crowding(self, positive: Tensor, objects: Tensor) -> Tensor | None:
        """Return, for each candidate, how many positives compete for its object's share, scaled to at most 1."""
        if self.weights is None:
            return None
        crowds = torch.zeros_like(self.weights).index_add_(0, objects, positive.to(self.weights.dtype)) / self.weights
        return (crowds / crowds.max().clamp(min=1))[objects]

    def mask_within(self, index: int, rois: Tensor, side: int) -> Tensor:
        """Return one object's mask as seen through each of (R, 4) RoIs: (R, side, side) bool."""
        crop = self.masks[index]
        assert crop is not None
        height, width = crop.pixels.shape
        # RoIAlign repeats a map's outermost pixels. A rim of zeros, except at the image's edge, makes the crop read
        # exactly as the whole mask would.
        left, top = int(crop.left > 0), int(crop.top > 0)
        right, bottom = int(crop.left + width < self.size[1]), int(crop.top + height < self.size[0])
        rimmed = rois.new_zeros(1, 1, top + height + bottom, left + width + right)
        rimmed[0, 0, top : top + height, left : left + width] = upload(torch.tensor(crop.pixels), rois.device)
        origin = upload(torch.tensor([crop.left - left, crop.top - top] * 2), rois.device)
        return roi_align(rimmed, [rois - origin], side, aligned=True)[:, 0] >= 0.5
