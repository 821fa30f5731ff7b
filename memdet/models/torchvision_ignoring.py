"""Keeping torchvision's detectors from learning a tile's ignored regions as background.

They have no notion of an ignored region. So the methods in which they label their candidates are wrapped: those of the
R-CNNs' two stages, that of the head of RetinaNet and FCOS, and SSD's own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.ssd import SSD

from memdet.models.overlap import mostly_inside

# As an R-CNN labels an anchor or a proposal.
BACKGROUND = 0
NOT_SAMPLED = -1
NO_OBJECT = -100.0  # a class's logit whose loss as background is zero

Boxes = Sequence[Tensor]  # (N, 4) for each image
Labels = list[Tensor]  # (N,) for each image


class IgnoredRegions:
    """Makes a network leave out of its losses the background candidates that lie mostly inside an ignored region."""

    def __init__(self, network: nn.Module) -> None:
        self._boxes: Tensor | None = None  # (B, M, 4), during a pass
        self._has_candidates: dict[str, Tensor] = {}  # for the class loss of each stage of an R-CNN
        for part in network.modules():
            if isinstance(part, RegionProposalNetwork):
                self._wrap(part, "assign_targets_to_anchors", self._label_anchors)
            elif isinstance(part, RoIHeads):
                self._wrap(part, "assign_targets_to_proposals", self._label_proposals)
            elif isinstance(part, RetinaNetHead | FCOSHead):
                self._wrap(part, "compute_loss", partial(self._dense_losses, has_background_class=False))
            elif isinstance(part, SSD):
                self._wrap(part, "compute_loss", partial(self._dense_losses, has_background_class=True))

    def losses(
        self, network: nn.Module, images: Sequence[Tensor], targets: Any, boxes: Tensor | None
    ) -> dict[str, Tensor]:
        """Return the network's losses. `boxes` is (B, M, 4), with each image's ignored regions."""
        self._boxes = boxes
        try:
            losses = network(images, targets)
            for name, has_candidates in self._has_candidates.items():
                losses[name] = losses[name] * has_candidates
        finally:
            self._boxes = None
            self._has_candidates.clear()
        return losses

    @staticmethod
    def _wrap(part: nn.Module, method: str, wrapper: Callable[..., Any]) -> None:
        setattr(part, method, partial(wrapper, getattr(part, method)))

    def _label_anchors(self, assign: Callable[..., Any], anchors: Boxes, targets: Any) -> tuple[Labels, Boxes]:
        labels, matched_boxes = assign(anchors, targets)
        return self._unsampled(labels, anchors, "loss_objectness"), matched_boxes

    def _label_proposals(self, assign: Callable[..., Any], proposals: Boxes, *objects: Any) -> tuple[Labels, Labels]:
        matches, labels = assign(proposals, *objects)
        return matches, self._unsampled(labels, proposals, "loss_classifier")

    def _unsampled(self, labels: Labels, candidates: Boxes, loss_name: str) -> Labels:
        if self._boxes is None:
            return labels
        kept = []
        for image_labels, image_candidates, regions in zip(labels, candidates, self._boxes, strict=True):
            is_ignored = (image_labels == BACKGROUND) & mostly_inside(image_candidates, regions)
            kept.append(image_labels.masked_fill(is_ignored, NOT_SAMPLED))

        # With nothing to sample, the stage's mean loss would be NaN. Then one candidate stays, and the loss is zeroed.
        has_candidates = (torch.cat(kept) != NOT_SAMPLED).any()
        kept[0][:1].masked_fill_(~has_candidates, BACKGROUND)
        self._has_candidates[loss_name] = has_candidates
        return kept

    def _dense_losses(
        self,
        compute: Callable[..., Any],
        targets: Any,
        outputs: dict[str, Tensor],
        anchors: Boxes,
        matches: Labels,
        has_background_class: bool,
    ) -> dict[str, Tensor]:
        """Give each ignored anchor the answer that costs nothing, since not all these heads can leave one out."""
        if self._boxes is not None:
            is_unmatched = torch.stack(matches) < 0  # (B, A)
            is_ignored = is_unmatched & mostly_inside(torch.stack(list(anchors)), self._boxes)
            logits = outputs["cls_logits"]  # (B, A, K)
            background = logits.new_full(logits.shape[-1:], NO_OBJECT)
            if has_background_class:
                background[:1] = 0
            outputs = outputs | {"cls_logits": torch.where(is_ignored[..., None], background, logits)}
        return compute(targets, outputs, anchors, matches)
