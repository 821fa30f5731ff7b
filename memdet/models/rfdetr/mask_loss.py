"""RF-DETR-Seg's mask terms, for the matcher and for the loss: cross-entropy and Dice, both at random points.

They equal the `rfdetr` package's, given the same points. T counts the stages, M the matched queries of one image at
one stage, and P the points of one mask. The work is batched over all objects, so more objects launch no more kernels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from memdet.models.inputs import padded, upload, wide
from memdet.models.rfdetr.mask_head import MaskFactors
from memdet.models.rfdetr.mask_targets import Points, TargetMasks, has_mask
from memdet.models.set_prediction.matcher import UNMATCHED, Assignment
from memdet.structures import Sample

# Each term weighs the same in the matching cost as in the loss.
CE_WEIGHT = 5.0
DICE_WEIGHT = 5.0
# How aten numbers grid_sample's `mode` and `padding_mode`.
BILINEAR = 0
BORDER = 1


class MaskCriterion:
    """The mask terms of one pass. Take `matching_costs` to the matcher, and bring its result to `losses`."""

    def __init__(self, factors: MaskFactors, samples: Sequence[Sample], groups: int) -> None:
        stages, _, all_queries = factors.offsets.shape
        # Every group matches every object, unless it runs out of queries.
        matched_counts = [min(groups * len(sample.instances), all_queries) for sample in samples]
        seeds = [sample.seed for sample in samples]
        self.factors = factors
        self.targets = TargetMasks.of(samples, factors.offsets)
        self.points = Points.draw(seeds, matched_counts, stages, factors.maps[0].shape[2:], factors.offsets)

    @torch.no_grad()
    def matching_costs(self) -> Tensor:
        """Return what each object's mask adds to its cost with each query of its image, (B, N, T × G × Q)."""
        embeddings, offsets, maps = self.factors
        points = self.points.for_matching
        windows = upload(self.targets.windows, offsets.device)
        labels = self.targets.read(windows, points[:, :, None])  # (T, B, N, P)

        with torch.autocast(offsets.device.type, enabled=False):
            # Sampling is linear. So the maps are sampled before the product, and no whole mask is made.
            features = [_sample(wide(map_), own_points) for map_, own_points in zip(maps, points, strict=True)]
            logits = wide(embeddings @ torch.stack(features).to(embeddings.dtype)).add_(offsets[..., None])
            logits = logits.mT  # (T, B, P, G × Q)

            # A point's cross-entropy is softplus(logit) - label × logit, so that of all pairs is one product.
            ce = (F.softplus(logits).sum(dim=2, keepdim=True) - labels @ logits) / labels.shape[-1]
            probabilities = logits.sigmoid_()
            total = labels.sum(dim=3, keepdim=True) + probabilities.sum(dim=2, keepdim=True)
            dice = _dice_loss(labels @ probabilities, total)

        costs = (CE_WEIGHT * ce + DICE_WEIGHT * dice) * has_mask(windows)[..., None]  # (T, B, N, G × Q)
        return costs.permute(1, 2, 0, 3).flatten(2)

    def losses(self, assignment: Assignment, num_masks: float) -> dict[str, Tensor]:
        """Return the weighted losses, summed over the stages. `num_masks` is the step's masks times the groups."""
        embeddings, offsets, maps = self.factors
        queries, windows = self._matched_pairs(assignment)
        embeddings = embeddings.gather(2, queries[..., None].expand(-1, -1, -1, embeddings.shape[-1]))
        offsets = offsets.gather(2, queries)

        # One stage at a time, since a stage's matched masks exist whole for a moment.
        terms = []
        with torch.autocast(offsets.device.type, enabled=False):
            for stage, own in enumerate(zip(embeddings, offsets, maps, windows, strict=True)):
                terms.append(self._stage_losses(stage, *own))
        counted = torch.stack(terms, dim=1) * has_mask(windows)  # (2, T, B, M)
        ce, dice = counted.sum(dim=(1, 2, 3)) / max(num_masks, 1)
        return {"loss_mask_ce": CE_WEIGHT * ce, "loss_mask_dice": DICE_WEIGHT * dice}

    def _matched_pairs(self, assignment: Assignment) -> tuple[Tensor, Tensor]:
        """Return the matched queries' indices, (T, B, M), and their objects' windows, (T, B, M, 5), padded with 0."""
        stages, batch_size, _ = self.factors.offsets.shape
        num_queries = assignment.object_of_query.shape[-1]
        by_group = assignment.object_of_query.reshape(stages, -1, batch_size, num_queries)  # (T, G, B, Q)

        rows = []
        for stage, image in np.ndindex(stages, batch_size):
            objects = by_group[stage, :, image].ravel()
            queries = np.flatnonzero(objects != UNMATCHED)
            rows.append(np.column_stack([queries, self.targets.windows[image, objects[queries]]]))
        table = upload(padded(rows), self.factors.offsets.device).unflatten(0, (stages, batch_size))
        return table[..., 0], table[..., 1:]

    def _stage_losses(
        self, stage: int, embeddings: Tensor, offsets: Tensor, features: Tensor, windows: Tensor
    ) -> Tensor:
        """Return the cross-entropy and the Dice loss of each matched query of a stage, (2, B, M)."""
        points, products = self._sample_where_uncertain(stage, embeddings, offsets, features)
        logits = _SampledProducts.apply(embeddings, features, points, products) + offsets[..., None]  # (B, M, P)
        labels = self.targets.read(windows, points)

        ce = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=2)
        probabilities = logits.sigmoid()
        dice = _dice_loss((probabilities * labels).sum(dim=2), probabilities.sum(dim=2) + labels.sum(dim=2))
        return torch.stack([ce, dice])

    @torch.no_grad()
    def _sample_where_uncertain(
        self, stage: int, embeddings: Tensor, offsets: Tensor, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each matched mask's points, (B, M, P, 2), and its logits there without its offset, (B, M, P)."""
        batch_size, matched, _ = embeddings.shape
        masks = wide(embeddings @ features.flatten(2)).view(-1, 1, *features.shape[2:])  # (B × M, 1, h, w)

        def sample_masks(points: Tensor) -> Tensor:
            return _sample(masks, points.flatten(0, 1)).view(batch_size, matched, -1)

        candidates = self.points.shifted(self.points.candidates, stage)
        certainty = sample_masks(candidates).add_(offsets[..., None]).abs_()
        uncertain = certainty.topk(self.points.uncertain_count, largest=False, sorted=False).indices
        candidates = candidates.gather(2, uncertain[..., None].expand(-1, -1, -1, 2))
        points = torch.cat([candidates, self.points.shifted(self.points.fresh, stage)], dim=2)
        return points, sample_masks(points)


class _SampledProducts(torch.autograd.Function):
    """Gives a gradient to `products`, which are `embeddings @ features` sampled at `points`.

    Autograd would keep every matched mask of every stage until backward, which in a crowded image is gigabytes. But
    sampling is linear, so its backward needs only the points.
    """

    @staticmethod
    def forward(context: Any, embeddings: Tensor, features: Tensor, points: Tensor, products: Tensor) -> Tensor:
        context.save_for_backward(embeddings, features, points)
        return products

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        embeddings, features, points = context.saved_tensors
        batch_size, matched, num_points = gradient.shape
        _, _, height, width = features.shape

        # The operator wants the masks too, but reads their values only for the points' gradient, which is not used.
        blank_masks = gradient.new_zeros(()).expand(batch_size * matched, 1, height, width)
        of_masks = torch.ops.aten.grid_sampler_2d_backward(
            gradient.reshape(-1, 1, 1, num_points),
            blank_masks,
            _as_grid(points.flatten(0, 1)),
            interpolation_mode=BILINEAR,
            padding_mode=BORDER,
            align_corners=False,
            output_mask=[True, False],
        )[0]
        of_masks = of_masks.view(batch_size, matched, -1).to(features.dtype)  # (B, M, h × w)

        of_embeddings = of_masks @ features.flatten(2).mT
        of_features = (of_masks.mT @ embeddings).mT.unflatten(2, (height, width))  # channels last, as the maps are
        return of_embeddings, of_features, None, None


def _sample(maps: Tensor, points: Tensor) -> Tensor:
    """Read (n, C, h, w) maps bilinearly at (n, P, 2) points, and return (n, C, P). The border's cells repeat."""
    return F.grid_sample(maps, _as_grid(points), padding_mode="border", align_corners=False)[:, :, 0]


def _as_grid(points: Tensor) -> Tensor:
    """Turn (n, P, 2) points into grid_sample's (n, 1, P, 2), which go from -1 to 1."""
    return (2 * points).sub_(1)[:, None]


def _dice_loss(overlap: Tensor, total: Tensor) -> Tensor:
    """`overlap` is the sum of probability × label, and `total` the sum of both. The ones keep an empty mask finite."""
    return 1 - (2 * overlap + 1) / (total + 1)
