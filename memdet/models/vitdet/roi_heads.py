"""From proposals to losses or detections. Mask R-CNN is the cascade of one stage."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import upload
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.heads import BOX_POOL, MASK_POOL, MASK_SIDE, BoxPredictor, MaskHead, box_head
from memdet.models.vitdet.mask_targets import has_mask, mask_targets
from memdet.models.vitdet.pooler import Pooler
from memdet.models.vitdet.regions import STAGE_CODERS, STAGE_IOUS, Regions, box_losses, draw, refined
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.targets import Targets
from memdet.structures import Detections

MASKS_AT_ONCE = 128  # for each image of a batch


class ROIHeads(nn.Module):
    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.spec = spec
        count = len(STAGE_IOUS) if spec.cascade else 1
        # A tuple, so that the modules are registered once, under detectron2's names.
        self.stages = tuple((box_head(spec), BoxPredictor(spec)) for _ in range(count))
        heads, predictors = zip(*self.stages, strict=True)
        self.box_head = nn.ModuleList(heads) if spec.cascade else heads[0]
        self.box_predictor = nn.ModuleList(predictors) if spec.cascade else predictors[0]
        self.mask_head = MaskHead(spec) if spec.masks else None

    def losses(self, pooler: Pooler, proposals: Tensor, truth: Targets, execution: Execution) -> dict[str, Tensor]:
        """Return the sum over the images of each image's own mean."""
        drawn = regions = draw(self.spec, proposals, truth)
        losses: dict[str, Tensor] = {}
        for stage in range(len(self.stages)):
            logits, deltas = self._stage_outputs(stage, pooler, regions.boxes, execution)
            of_class, of_box = box_losses(self.spec, stage, logits, deltas, regions, truth)
            suffix = f"_stage{stage}" if self.spec.cascade else ""
            losses |= {f"loss_cls{suffix}": of_class, f"loss_box_reg{suffix}": of_box}
            if stage + 1 < len(self.stages):
                regions = refined(stage, deltas, regions, truth)
        if self.mask_head is not None:
            losses["loss_mask"] = self._mask_loss(self.mask_head, pooler, drawn, truth, execution)
        return losses

    def detect(self, pooler: Pooler, boxes: Tensor, limits: Tensor, execution: Execution) -> list[Detections]:
        """Turn (B, P, 4) proposals into each image's detections."""
        present = box_ops.has_area(boxes)
        if _drops_padding(execution):
            width = int(present.sum(1).max())
            boxes, present = boxes[:, :width], present[:, :width]
        stage_scores = []
        for stage in range(len(self.stages)):
            logits, deltas = self._stage_outputs(stage, pooler, boxes, execution)
            stage_scores.append(logits.softmax(2)[..., :-1])
            if stage + 1 < len(self.stages):
                boxes = box_ops.clip(STAGE_CODERS[stage].decode(deltas[:, :, 0], boxes), limits)
        scores = torch.stack(stage_scores).mean(0) * present[..., None]  # (B, P, K)

        finite = (scores.sum((1, 2)) + deltas.sum((1, 2, 3), dtype=scores.dtype)).isfinite()
        passing = self._passing(scores, execution)
        images, classes, rois = upload(np.stack(passing.nonzero()), boxes.device)
        deltas, limits = deltas.expand(-1, -1, self.spec.num_classes, -1)[images, rois, classes], limits[images, 0]
        boxes = box_ops.clip(STAGE_CODERS[stage].decode(deltas, boxes[images, rois]), limits)
        scores = scores[images, rois, classes]
        shifts = classes * (limits.amax(1) + 1)
        best, counts = self._best(boxes, scores, images, shifts, passing.sum(2), execution)
        boxes, scores, classes, images = boxes[best], scores[best], classes[best], images[best]

        columns = [boxes, scores, classes]
        if (head := self.mask_head) is not None:
            chunks = zip(*(part.split(MASKS_AT_ONCE * len(counts)) for part in (boxes, images, classes)), strict=True)
            masks = [head(pooler(part, owners, MASK_POOL), kinds).sigmoid() for part, owners, kinds in chunks]
            columns.append(torch.cat(masks))
        rows = zip(*(column.split(counts) for column in columns), strict=True)
        return [replace(Detections(*own), finite=flag) for own, flag in zip(rows, finite, strict=True)]

    def run_stage(
        self, stage: int, pooled: Tensor, tokens: Tensor | None, execution: Execution
    ) -> tuple[Tensor, Tensor]:
        if self.spec.cascade and pooled.requires_grad:
            # The stages' losses add up, and together they should pull on the backbone as hard as one.
            count = len(self.stages)
            for part in (pooled, tokens):
                if part is not None and part.requires_grad:
                    part.register_hook(lambda gradient: gradient / count)
        head, predictor = self.stages[stage]
        return predictor(execution.run("box_head", head, pooled), tokens)

    def _stage_outputs(self, stage: int, pooler: Pooler, boxes: Tensor, execution: Execution) -> tuple[Tensor, Tensor]:
        tokens = pooler.of_tokens(boxes, self.spec.class_pool) if self.spec.class_pool else None
        logits, deltas = self.run_stage(stage, pooler.of_batch(boxes, BOX_POOL), tokens, execution)
        return logits.unflatten(0, boxes.shape[:2]), deltas.unflatten(0, boxes.shape[:2])

    def _passing(self, scores: Tensor, execution: Execution) -> NDArray[np.bool_]:
        """Read which of the (B, P, K) scores go on to NMS, as (B, K, P)."""
        passing = (scores > self.spec.score_threshold).cpu().numpy().transpose(0, 2, 1)
        if execution.worst_case:
            # Scores sum to one, which bounds how many classes of one RoI can pass the threshold.
            passing = np.zeros_like(passing)
            passing[:, : math.ceil(1 / max(self.spec.score_threshold, 1e-9))] = True
        return passing

    def _best(
        self,
        boxes: Tensor,
        scores: Tensor,
        images: Tensor,
        shifts: Tensor,
        counts: NDArray[np.int64],
        execution: Execution,
    ) -> tuple[Tensor, list[int]]:
        """Return the rows that are detections, image by image and best first, and how many each image has."""
        kept, found = box_ops.survivors(
            boxes, scores, shifts, counts.tolist(), self.spec.nms_threshold, execution.target
        )
        order = torch.where(kept, scores, -1).argsort(descending=True, stable=True)
        order = order[images[order].argsort(stable=True)]
        totals = counts.sum(1)
        lengths = np.minimum(totals if execution.worst_case else found, self.spec.max_detections)
        places = [start + np.arange(length) for start, length in zip(totals.cumsum() - totals, lengths, strict=True)]
        return order[upload(np.concatenate(places), order.device)], lengths.tolist()

    def _mask_loss(
        self, head: MaskHead, pooler: Pooler, drawn: Regions, truth: Targets, execution: Execution
    ) -> Tensor:
        """The loss on the foreground RoIs whose object has a mask."""
        masked = has_mask(truth.samples, truth.classes.shape[1])
        most = self.spec.foreground_rois if masked.any() else 0
        boxes, objects = drawn.boxes[:, :most], drawn.objects[:, :most]
        counted = drawn.foreground[:, :most] & upload(masked, boxes.device).gather(1, objects)
        shares = counted.to(boxes.dtype) / counted.sum(1, keepdim=True).clamp(min=1)
        images = torch.arange(len(boxes), device=boxes.device)[:, None].expand_as(objects)
        columns = boxes * counted[..., None], images, images * masked.shape[1] + objects, shares
        if _drops_padding(execution):
            boxes, images, objects, shares = (column[counted] for column in columns)
            masked = masked & np.isin(np.arange(masked.size), objects.cpu().numpy()).reshape(masked.shape)
        else:
            boxes, images, objects, shares = (column.flatten(0, 1) for column in columns)
        wanted = mask_targets(truth.samples, masked, objects, boxes, MASK_SIDE, execution)
        logits = execution.run("mask_head", head, pooler(boxes, images, MASK_POOL), truth.classes.flatten()[objects])
        errors = F.binary_cross_entropy_with_logits(logits, wanted.to(logits.dtype), reduction="none")
        return (errors.mean((1, 2)) * shares).sum()


def _drops_padding(execution: Execution) -> bool:
    """A CPU reads a value for nothing and pays for every row. A card would rather not be waited for."""
    return execution.target.device == "cpu" and not execution.worst_case
