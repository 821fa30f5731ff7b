"""The second stage of the detector, from proposals to losses or to detections.

Cascade R-CNN refines each box in three stages. Mask R-CNN is treated as a cascade of one stage.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import upload
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet import oriented
from memdet.models.vitdet.heads import BOX_POOL, MASK_POOL, BoxPredictor, MaskHead, build_box_head
from memdet.models.vitdet.mask_loss import mask_loss
from memdet.models.vitdet.nms import grouped_nms
from memdet.models.vitdet.pooler import Pooler, drops_padding
from memdet.models.vitdet.roi_losses import STAGE_CODERS, STAGE_IOUS, box_losses, next_stage_rois, sample_rois
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.targets import Targets
from memdet.structures import BoxMasks, Instances

MASKS_AT_ONCE = 128  # in detection, for each image of a batch


@dataclass(frozen=True)
class BatchDetections:
    """The M detections of a whole batch, image by image, and best first within each."""

    boxes: Tensor  # (M, 4)
    scores: Tensor  # (M,)
    classes: Tensor  # (M,)
    image_indices: Tensor  # (M,)
    counts: list[int]  # how many each image has
    corners: Tensor | None = None  # (M, 4, 2)


class ROIHeads(nn.Module):
    """A box head and a predictor for each stage, and the mask head."""

    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.spec = spec
        num_stages = len(STAGE_IOUS) if spec.cascade else 1
        # PyTorch does not look into a tuple, so each module is registered only once, under detectron2's name for it.
        self.stages = tuple((build_box_head(spec), BoxPredictor(spec)) for _ in range(num_stages))
        self.box_head: nn.Module
        self.box_predictor: nn.Module
        if spec.cascade:
            self.box_head = nn.ModuleList(head for head, _ in self.stages)
            self.box_predictor = nn.ModuleList(predictor for _, predictor in self.stages)
        else:
            self.box_head, self.box_predictor = self.stages[0]
        self.mask_head = MaskHead(spec) if spec.masks else None

    def losses(self, pooler: Pooler, proposals: Tensor, targets: Targets, execution: Execution) -> dict[str, Tensor]:
        """Return the losses on RoIs drawn from the (B, P, 4) proposals. Each is an image's mean, summed over images."""
        first_rois = sample_rois(self.spec, proposals, targets)
        rois = first_rois
        losses = {}
        for stage in range(len(self.stages)):
            logits, deltas = self._pool_and_run_stage(stage, pooler, rois.boxes, execution)
            suffix = f"_stage{stage}" if self.spec.cascade else ""
            for name, loss in box_losses(self.spec, stage, logits, deltas, rois, targets).items():
                losses[name + suffix] = loss
            if stage + 1 < len(self.stages):
                rois = next_stage_rois(stage, deltas, rois, targets)

        if self.mask_head is not None:
            losses["loss_mask"] = mask_loss(self.spec, self.mask_head, pooler, first_rois, targets, execution)
        return losses

    def detect(self, pooler: Pooler, proposals: Tensor, limits: Tensor, execution: Execution) -> list[Instances]:
        """Turn (B, P, 4) proposals into each image's detections, best first."""
        rois, scores, deltas = self._run_stages(pooler, proposals, limits, execution)
        finite = (scores.sum(dim=(1, 2)) + deltas.sum(dim=(1, 2, 3), dtype=scores.dtype)).isfinite()  # (B,)
        if self.spec.oriented:
            found = self._select_oriented(rois, scores, deltas, limits, execution)
        else:
            found = self._select_upright(rois, scores, deltas, limits, execution)

        counts = found.counts
        boxes = found.boxes.split(counts)
        top_scores = found.scores.split(counts)
        classes = found.classes.split(counts)
        corners: list[Tensor | None] = [None] * len(counts)
        if found.corners is not None:
            corners = list(found.corners.split(counts))
        masks: list[BoxMasks | None] = [None] * len(counts)
        if self.mask_head is not None:
            probabilities = self._predict_masks(self.mask_head, pooler, found)
            masks = [BoxMasks(part) for part in probabilities.split(counts)]
        return [
            Instances(
                boxes[image], classes[image], top_scores[image], masks[image], corners[image], finite=finite[image]
            )
            for image in range(len(counts))
        ]

    def run_stage(
        self, stage: int, features: Tensor, vit_features: Tensor | None, execution: Execution
    ) -> tuple[Tensor, Tensor]:
        """Return one stage's logits and deltas for pooled features. `BoxPredictor.forward` gives the shapes."""
        if self.spec.cascade:
            # The stages' losses are summed. Together they should pull on the backbone as hard as one stage would.
            _divide_gradient(features, len(self.stages))
            _divide_gradient(vit_features, len(self.stages))
        head, predictor = self.stages[stage]
        return predictor(execution.run("box_head", head, features), vit_features)

    def _pool_and_run_stage(
        self, stage: int, pooler: Pooler, boxes: Tensor, execution: Execution
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, (B, R, K + 1), and the deltas, (B, R, K or 1, 4), for (B, R, 4) boxes."""
        vit_features = None
        if self.spec.class_pool:
            vit_features = pooler.pool_vit_features(boxes, self.spec.class_pool)
        logits, deltas = self.run_stage(stage, pooler.pool_batch(boxes, BOX_POOL), vit_features, execution)
        return logits.unflatten(0, boxes.shape[:2]), deltas.unflatten(0, boxes.shape[:2])

    def _run_stages(
        self, pooler: Pooler, rois: Tensor, limits: Tensor, execution: Execution
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last stage's RoIs, (B, P, 4), the stages' mean scores, (B, P, K), and the last stage's deltas."""
        present = box_ops.nonempty(rois)  # (B, P)
        if drops_padding(execution):
            most_present = int(present.sum(dim=1).max())
            rois = rois[:, :most_present]
            present = present[:, :most_present]

        stage_scores = []
        for stage in range(len(self.stages)):
            logits, deltas = self._pool_and_run_stage(stage, pooler, rois, execution)
            stage_scores.append(logits.softmax(dim=2)[..., :-1])
            if stage + 1 < len(self.stages):
                rois = box_ops.clip(STAGE_CODERS[stage].decode(deltas[:, :, 0], rois), limits)
        scores = torch.stack(stage_scores).mean(dim=0) * present[..., None]
        return rois, scores, deltas

    def _select_upright(
        self, rois: Tensor, scores: Tensor, deltas: Tensor, limits: Tensor, execution: Execution
    ) -> BatchDetections:
        """Apply the score threshold, NMS within each class, and `max_detections`."""
        spec = self.spec
        passing = (scores > spec.score_threshold).cpu().numpy().transpose(0, 2, 1)  # (B, K, P)
        if execution.worst_case:
            # An RoI's scores sum to at most 1, which bounds how many of its classes can pass the threshold.
            passing = np.zeros_like(passing)
            passing[:, : math.ceil(1 / max(spec.score_threshold, 1e-9))] = True

        # One row for each of the M pairs of an RoI and a class that pass, sorted by image and then by class.
        image_indices, classes, roi_indices = upload(np.stack(passing.nonzero()), rois.device)
        deltas = deltas.expand(-1, -1, spec.num_classes, -1)[image_indices, roi_indices, classes]  # (M, 4)
        limits = limits[image_indices, 0]  # (M, 4)
        last_coder = STAGE_CODERS[len(self.stages) - 1]
        boxes = box_ops.clip(last_coder.decode(deltas, rois[image_indices, roi_indices]), limits)
        scores = scores[image_indices, roi_indices, classes]  # (M,)

        class_sizes = passing.sum(axis=2)  # (B, K)
        offsets = classes * (limits.amax(dim=1) + 1)
        keep, num_kept = grouped_nms(boxes, scores, offsets, class_sizes.tolist(), spec.nms_threshold, execution.target)

        # Sort by image, and within an image by score, with the suppressed boxes last. Then take each image's first.
        order = torch.where(keep, scores, -1).argsort(descending=True, stable=True)
        order = order[image_indices[order].argsort(stable=True)]
        image_sizes = class_sizes.sum(axis=1)  # (B,)
        if execution.worst_case:
            num_kept = image_sizes.tolist()
        counts = [min(count, spec.max_detections) for count in num_kept]
        starts = image_sizes.cumsum() - image_sizes
        positions = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])
        best = order[upload(positions, order.device)]
        return BatchDetections(boxes[best], scores[best], classes[best], image_indices[best], counts)

    def _select_oriented(
        self, rois: Tensor, scores: Tensor, deltas: Tensor, limits: Tensor, execution: Execution
    ) -> BatchDetections:
        """Do the same for oriented boxes, whose NMS works in fixed shapes. Its empty rows are dropped at the end."""
        spec = self.spec
        num_candidates = min(oriented.nms_candidates(spec), scores.shape[1] * scores.shape[2])
        if drops_padding(execution):
            most_passing = int((scores > spec.score_threshold).sum(dim=(1, 2)).max())
            num_candidates = min(num_candidates, most_passing)
        last_coder = STAGE_CODERS[len(self.stages) - 1]
        boxes, scores, classes, corners = oriented.select_detections(
            spec, last_coder, rois, scores, deltas, limits, num_candidates, spec.score_threshold
        )

        is_detection = (scores > 0).cpu().numpy()  # (B, D)
        if execution.worst_case:
            is_detection = np.ones_like(is_detection)
        image_indices, ranks = upload(np.stack(is_detection.nonzero()), rois.device)
        rows = (image_indices, ranks)
        counts = is_detection.sum(axis=1).tolist()
        return BatchDetections(boxes[rows], scores[rows], classes[rows], image_indices, counts, corners[rows])

    def _predict_masks(self, head: MaskHead, pooler: Pooler, found: BatchDetections) -> Tensor:
        """Return the probabilities, (M, 28, 28), of a mask that spans each box."""
        chunk_size = MASKS_AT_ONCE * len(found.counts)
        chunks = zip(
            found.boxes.split(chunk_size),
            found.image_indices.split(chunk_size),
            found.classes.split(chunk_size),
            strict=True,
        )
        masks = []
        for boxes, image_indices, classes in chunks:
            masks.append(head(pooler.pool(boxes, image_indices, MASK_POOL), classes).sigmoid())
        return torch.cat(masks)


def _divide_gradient(tensor: Tensor | None, divisor: int) -> None:
    if tensor is not None and tensor.requires_grad:
        tensor.register_hook(lambda gradient: gradient / divisor)
