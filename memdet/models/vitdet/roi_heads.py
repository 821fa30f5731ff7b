"""From proposals to losses or detections. Mask R-CNN is the cascade of one stage."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms

from memdet.execution import Execution
from memdet.models.inputs import upload
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.heads import BOX_POOL, MASK_POOL, MASK_SIDE, BoxPredictor, MaskHead, box_head
from memdet.models.vitdet.pooler import Pooler
from memdet.models.vitdet.regions import STAGE_CODERS, STAGE_IOUS, Regions, box_losses, draw, refined
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.truth import Truth
from memdet.structures import Detections

MASKS_AT_ONCE = 128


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

    def losses(
        self, pooler: Pooler, proposals: Sequence[Tensor], truths: Sequence[Truth], execution: Execution
    ) -> dict[str, Tensor]:
        """Return the sum over the images of each image's own mean."""
        drawn = regions = [draw(self.spec, boxes, truth) for boxes, truth in zip(proposals, truths, strict=True)]
        losses: dict[str, Tensor] = {}
        for stage in range(len(self.stages)):
            logits, deltas = self.run_stage(stage, pooler([part.boxes for part in regions], BOX_POOL), execution)
            counts = [len(part.boxes) for part in regions]
            images = list(zip(logits.split(counts), deltas.split(counts), regions, truths, strict=True))
            of_class, of_box = torch.stack([box_losses(self.spec, stage, *image) for image in images]).sum(0)
            suffix = f"_stage{stage}" if self.spec.cascade else ""
            losses |= {f"loss_cls{suffix}": of_class, f"loss_box_reg{suffix}": of_box}
            if stage + 1 < len(self.stages):
                regions = [refined(stage, *image[1:]) for image in images]
        if self.mask_head is not None:
            losses["loss_mask"] = self._mask_loss(self.mask_head, pooler, drawn, truths, execution)
        return losses

    def detect(self, pooler: Pooler, boxes: Tensor, size: tuple[int, int], execution: Execution) -> Detections:
        """Turn one image's proposals into its detections."""
        stage_scores = []
        for stage in range(len(self.stages)):
            logits, deltas = self.run_stage(stage, pooler([boxes], BOX_POOL), execution)
            stage_scores.append(logits.softmax(1)[:, :-1])
            if stage + 1 < len(self.stages):
                boxes = box_ops.clip(STAGE_CODERS[stage].decode(deltas[:, 0], boxes), *size)
        scores = torch.stack(stage_scores).mean(0)  # (R, K)
        rois, classes = self._candidates(scores, execution)
        deltas = deltas.expand(-1, self.spec.num_classes, -1)[rois, classes]
        boxes, scores = box_ops.clip(STAGE_CODERS[stage].decode(deltas, boxes[rois]), *size), scores[rois, classes]
        kept = batched_nms(boxes, scores, classes, self.spec.nms_threshold)
        if execution.worst_case:
            kept = torch.arange(len(boxes), device=boxes.device)
        kept = kept[: self.spec.max_detections]
        boxes, scores, classes = boxes[kept], scores[kept], classes[kept]
        if self.mask_head is None:
            return Detections(boxes, scores, classes)
        chunks = zip(boxes.split(MASKS_AT_ONCE), classes.split(MASKS_AT_ONCE), strict=True)
        masks = [self.mask_head(pooler([part], MASK_POOL), part_classes).sigmoid() for part, part_classes in chunks]
        return Detections(boxes, scores, classes, torch.cat(masks))

    def run_stage(self, stage: int, pooled: Tensor, execution: Execution) -> tuple[Tensor, Tensor]:
        if self.spec.cascade and pooled.requires_grad:
            # The stages' losses add up, and together they should pull on the backbone as hard as one.
            count = len(self.stages)
            pooled.register_hook(lambda gradient: gradient / count)
        head, predictor = self.stages[stage]
        return predictor(execution.run("box_head", head, pooled))

    def _candidates(self, scores: Tensor, execution: Execution) -> tuple[Tensor, ...]:
        if not execution.worst_case:
            return (scores > self.spec.score_threshold).nonzero(as_tuple=True)
        # Scores sum to one, which bounds how many classes of one RoI can pass the threshold.
        per_roi = min(self.spec.num_classes, math.ceil(1 / max(self.spec.score_threshold, 1e-9)))
        pairs = torch.arange(len(scores) * per_roi, device=scores.device)
        return pairs // per_roi, pairs % per_roi

    def _mask_loss(
        self, head: MaskHead, pooler: Pooler, drawn: Sequence[Regions], truths: Sequence[Truth], execution: Execution
    ) -> Tensor:
        parts = [self._mask_targets(*image, execution) for image in zip(drawn, truths, strict=True)]
        boxes, classes, wanted = zip(*parts, strict=True)
        logits = execution.run("mask_head", head, pooler(boxes, MASK_POOL), torch.cat(classes))
        errors = F.binary_cross_entropy_with_logits(logits, torch.cat(wanted).to(logits.dtype), reduction="none")
        per_image = errors.mean((1, 2)).split([len(part) for part in boxes])
        return torch.stack([part.sum() / max(len(part), 1) for part in per_image]).sum()

    def _mask_targets(self, regions: Regions, truth: Truth, execution: Execution) -> tuple[Tensor, Tensor, Tensor]:
        """Return the foreground RoIs whose object has a mask, their classes, and those masks."""
        objects = torch.where(regions.foreground, regions.objects, -1)[: self.spec.foreground_rois].tolist()
        masked = [index for index, mask in enumerate(truth.masks) if mask is not None]
        if execution.worst_case:
            objects = masked[:1] * len(objects)
        rois_of: dict[int, list[int]] = {index: [] for index in sorted(set(masked).intersection(objects))}
        for roi, index in enumerate(objects):
            if index in rois_of:
                rois_of[index].append(roi)
        order = [roi for rois in rois_of.values() for roi in rois]
        rois = upload(torch.tensor(order, dtype=torch.int64), regions.boxes.device)
        boxes = regions.boxes[rois]
        groups = zip(rois_of, boxes.split([len(part) for part in rois_of.values()] or 1), strict=False)
        wanted = [truth.mask_within(index, part, MASK_SIDE) for index, part in groups]
        nothing = boxes.new_zeros(0, MASK_SIDE, MASK_SIDE, dtype=torch.bool)
        return boxes, truth.classes_of(regions.objects[rois]), torch.cat([nothing, *wanted])
