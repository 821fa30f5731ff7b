"""What the mask loss takes from the host: the objects' true masks, and the random points at which it reads them.

A point is an x and a y, as shares of the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from memdet.models.inputs import padded, upload, upload_as
from memdet.structures import Sample

# These are the rfdetr package's, which follows PointRend (Kirillov et al. 2020).
CELLS_PER_POINT = 16  # a map has so many cells for each point that is read
OVERSAMPLING = 3  # the loss draws so many candidates for each of its points
UNCERTAIN_SHARE = 0.75  # of its points are the candidates with logits nearest zero. The others are fresh ones.


@dataclass(frozen=True)
class TargetMasks:
    """The masks of a micro-batch, as their crops laid end to end. No mask is ever made at its image's size."""

    pixels: Tensor  # (1 + the crops' pixels,) bool. The first is False, and is read for any point outside a crop.
    # (B, N, 5): where each object's crop starts in `pixels`, and its left, top, width and height in the image.
    # All five are 0 for padding and for an object that has no mask.
    windows: NDArray[np.int64]
    image_size: Tensor  # (2,) width and height

    @classmethod
    def of(cls, samples: Sequence[Sample], like: Tensor) -> "TargetMasks":
        """Upload the masks of samples of one size to the device of `like`."""
        parts = [np.zeros(1, np.bool_)]
        start = 1
        windows = []
        for sample in samples:
            own_windows = np.zeros((len(sample.instances), 5), np.int64)
            for index, crop in enumerate(sample.instances.mask_crops):
                if crop is None:
                    continue
                height, width = crop.pixels.shape
                own_windows[index] = start, crop.left, crop.top, width, height
                parts.append(crop.pixels.ravel())
                start += crop.pixels.size
            windows.append(own_windows)

        height, width = samples[0].size
        image_size = upload_as(np.array([width, height]), like)
        return cls(upload(np.concatenate(parts), like.device), padded(windows), image_size)

    def read(self, windows: Tensor, points: Tensor) -> Tensor:
        """Return 1 where the pixel under a point belongs to the mask, and 0 elsewhere, (..., P).

        `windows`, (..., 5), are rows of `self.windows` on the device, and `points` are (..., P, 2).
        """
        start, origin, extent = windows[..., None, :].split([1, 2, 2], dim=-1)
        position = (points * self.image_size).long() - origin  # (..., P, 2) the column and row in the crop
        is_inside = ((position >= 0) & (position < extent)).all(dim=-1)
        index = start[..., 0] + position[..., 1] * extent[..., 0] + position[..., 0]
        return self.pixels[index * is_inside].to(points.dtype)


def has_mask(windows: Tensor) -> Tensor:
    """Say which of (..., 5) windows hold a mask."""
    return windows[..., 0] > 0


@dataclass(frozen=True)
class Points:
    """The random points of one pass. An image's points come from its seed alone, whatever else is in the pass.

    Drawing thousands of points for each matched mask would keep the host busy for longer than the card. So an image
    has one pattern of points for each stage, and each mask moves it by a random shift, wrapping round the edges. The
    points of each mask are still independent and uniform, so the expected loss is that of separate draws.
    """

    for_matching: Tensor  # (T, B, points, 2)
    candidates: Tensor  # (T, B, 3 × P, 2) the pattern from which the loss picks each mask's most uncertain points
    fresh: Tensor  # (T, B, P / 4, 2) the pattern that it always takes
    shifts: Tensor  # (T, B, M, 2) for the M matched queries of each image

    @classmethod
    def draw(
        cls, seeds: Sequence[int], matched_counts: Sequence[int], stages: int, map_size: Sequence[int], like: Tensor
    ) -> "Points":
        """`matched_counts` says how many queries of each image get an object at one stage."""
        height, width = map_size
        matching_count = max(height * width // CELLS_PER_POINT, 1)
        loss_count = max(height * width // CELLS_PER_POINT, height)
        counts = [matching_count, OVERSAMPLING * loss_count, loss_count - int(UNCERTAIN_SHARE * loss_count)]

        patterns = []
        shifts = []
        for seed, matched_count in zip(seeds, matched_counts, strict=True):
            rng = np.random.default_rng(seed)
            patterns.append(rng.random((stages, sum(counts), 2)))
            shifts.append(rng.random((matched_count, stages, 2)))

        for_matching, candidates, fresh = upload_as(np.stack(patterns, axis=1), like).split(counts, dim=2)
        return cls(for_matching, candidates, fresh, upload_as(padded(shifts), like).movedim(2, 0))

    @property
    def uncertain_count(self) -> int:
        """How many of its candidates a mask keeps."""
        return self.candidates.shape[2] // OVERSAMPLING - self.fresh.shape[2]

    def shifted(self, pattern: Tensor, stage: int) -> Tensor:
        """Return `candidates` or `fresh` as each matched mask of a stage gets them, (B, M, points, 2)."""
        return (pattern[stage, :, None] + self.shifts[stage, :, :, None]).frac_()
