"""ViTDet's detection as the ONNX graph runs it, in which no shape depends on a value.

Where the model drops a box, the graph keeps its row and gives it the score `ABSENT`. So a runtime can plan its memory
from the size of the image alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from onnxscript import opset18
from torch import Tensor, nn
from torchvision.ops import nms, roi_align

from memdet.execution import Execution
from memdet.models.exporting import normalised
from memdet.models.inputs import PATCH
from memdet.models.overlap import area
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet import oriented
from memdet.models.vitdet.heads import BOX_POOL, MASK_POOL
from memdet.models.vitdet.model import ViTDet
from memdet.models.vitdet.pooler import POOLED_LEVELS, assign_levels
from memdet.models.vitdet.pyramid import STRIDES
from memdet.models.vitdet.roi_losses import STAGE_CODERS

op: Any = opset18  # its annotations describe ONNX values, but the exporter passes its own stand-ins for them
ABSENT = -1e30  # the score of a row that holds no box
EXECUTION = Execution()


class GraphViTDet(nn.Module):
    """The module that is traced for ONNX."""

    def __init__(self, model: ViTDet) -> None:
        super().__init__()
        self.model = model
        self.spec = model.spec
        self.last_coder = STAGE_CODERS[len(model.roi_heads.stages) - 1]

    def forward(self, image: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        """Take padded images, (B, 3, H, W) uint8, and each one's height and width before padding, (B, 2).

        Return boxes, (B, M, 4), scores, (B, M), and classes, (B, M). Masks, (B, M, 28, 28), and then corners,
        (B, M, 4, 2), follow if the model predicts them.
        """
        heights, widths = size[:, :, None, None, None].unbind(1)  # each (B, 1, 1, 1)
        in_image = (torch.arange(image.shape[2])[:, None] < heights) & (torch.arange(image.shape[3]) < widths)
        pixels = normalised(image, self.spec.statistics) * in_image
        features, vit_features = self.model.backbone(pixels, EXECUTION)

        limits = size.flip(1).repeat(1, 2).float()[:, None]  # (B, 1, 4)
        proposals, present = self._propose(features, limits)
        rois, scores, deltas = self._run_stages(features, vit_features, proposals, limits)
        scores = torch.where(present[..., None], scores, ABSENT)  # (B, P, K)
        if self.spec.oriented:
            boxes, scores, classes, corners = self._select_oriented(rois, scores, deltas, limits)
        else:
            boxes, scores, classes = self._select_upright(rois, scores, deltas, limits)

        outputs = [boxes, scores, classes]
        mask_head = self.model.roi_heads.mask_head
        if mask_head is not None:
            mask_logits = mask_head(self._pool(features, boxes, MASK_POOL), classes.flatten())
            outputs.append(mask_logits.sigmoid().unflatten(0, classes.shape))
        if self.spec.oriented:
            outputs.append(corners)
        return tuple(outputs)

    def _propose(self, features: list[Tensor], limits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the proposals, (B, P, 4), and which rows hold one, (B, P)."""
        rpn = self.model.proposal_generator
        candidates = rpn.candidates(features, rpn.anchors(features))
        boxes = box_ops.clip(candidates.boxes, limits)  # (B, M, 4)

        # NMS runs for each of the L levels on all the candidates, but those of the other levels are absent.
        on_level = candidates.levels == torch.arange(len(features))[:, None]  # (L, M)
        present = on_level & box_ops.nonempty(boxes)[:, None]  # (B, L, M)
        boxes = boxes[:, None].repeat(1, len(features), 1, 1)
        logits = torch.where(present, candidates.logits[:, None], ABSENT)
        logits, indices = _top_after_nms(boxes, logits, rpn.nms_iou, self.spec.post_nms_topk[1])
        return box_ops.gather(boxes.flatten(1, 2), indices), logits > ABSENT

    def _run_stages(
        self, features: list[Tensor], vit_features: Tensor, rois: Tensor, limits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last stage's RoIs, (B, P, 4), the stages' mean scores, (B, P, K), and the last stage's deltas."""
        heads = self.model.roi_heads
        stage_scores = []
        for stage in range(len(heads.stages)):
            pooled_vit_features = None
            if self.spec.class_pool:
                pooled_vit_features = align_regions(vit_features, *_flatten(rois), self.spec.class_pool, 1 / PATCH)
            logits, deltas = heads.run_stage(
                stage, self._pool(features, rois, BOX_POOL), pooled_vit_features, EXECUTION
            )
            logits = logits.unflatten(0, rois.shape[:2])  # (B, P, K + 1)
            deltas = deltas.unflatten(0, rois.shape[:2])  # (B, P, K or 1, 4)
            stage_scores.append(logits.softmax(dim=2)[..., :-1])
            if stage + 1 < len(heads.stages):
                rois = box_ops.clip(STAGE_CODERS[stage].decode(deltas[:, :, 0], rois), limits)
        return rois, torch.stack(stage_scores).mean(dim=0), deltas

    def _select_upright(self, rois: Tensor, scores: Tensor, deltas: Tensor, limits: Tensor) -> tuple[Tensor, ...]:
        """Return the boxes, scores and classes of the best detections. Rows that hold none are all zeros."""
        boxes = box_ops.clip(self.last_coder.decode(deltas, rois[:, :, None]), limits[:, None])
        boxes = boxes.transpose(1, 2).expand(-1, self.spec.num_classes, -1, -1)  # (B, K, P, 4)
        scores, indices = _top_after_nms(boxes, scores.mT, self.spec.nms_threshold, self.spec.max_detections)
        present = scores > ABSENT  # (B, M)
        classes = indices // boxes.shape[2] * present
        boxes = box_ops.gather(boxes.flatten(1, 2), indices) * present[..., None]
        return boxes, scores.clamp(min=0), classes

    def _select_oriented(self, rois: Tensor, scores: Tensor, deltas: Tensor, limits: Tensor) -> tuple[Tensor, ...]:
        """Return the same, and the corners. ONNX has no NMS for oriented boxes, so the model's own is traced."""
        # That NMS unrolls into a fixed number of blocks, so even a small image, with few proposals, is given the full
        # number of candidates.
        missing = self.spec.post_nms_topk[1] - rois.shape[1]
        rois = F.pad(rois, (0, 0, 0, missing))
        scores = F.pad(scores, (0, 0, 0, missing))
        deltas = F.pad(deltas, (0, 0, 0, 0, 0, missing))
        num_candidates = min(oriented.nms_candidates(self.spec), self.spec.post_nms_topk[1] * self.spec.num_classes)
        return oriented.select_detections(
            self.spec, self.last_coder, rois, scores, deltas, limits, num_candidates, score_threshold=0
        )

    def _pool(self, features: list[Tensor], boxes: Tensor, side: int) -> Tensor:
        """Return (B × R, C, side, side) for (B, R, 4) boxes."""
        boxes, image_indices = _flatten(boxes)
        levels = assign_levels(area(boxes), self.spec.anchor_size)[:, None]  # (B × R, 1)
        pooled = boxes.new_zeros(())
        for level in range(POOLED_LEVELS):
            # The boxes of the other levels are made empty, so that RoIAlign takes no samples for them.
            on_level = levels == level
            from_level = align_regions(features[level], boxes * on_level, image_indices, side, 1 / STRIDES[level])
            pooled = torch.where(on_level[..., None, None], from_level, pooled)
        return pooled


def _flatten(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return (B, R, 4) boxes as (B × R, 4), and the index of each one's image, (B × R,)."""
    image_indices = torch.arange(boxes.shape[0])[:, None].expand(boxes.shape[:2])
    return boxes.flatten(0, 1), image_indices.flatten()


def _top_after_nms(boxes: Tensor, scores: Tensor, iou: float, count: int) -> tuple[Tensor, Tensor]:
    """Run NMS within each of G groups of boxes, (B, G, M, 4), with scores (B, G, M).

    Return each image's best scores over all groups, (B, count), and their indices among its G × M rows.
    """
    remaining = suppress(boxes.flatten(0, 1), scores.flatten(0, 1), iou, count)  # (B × G, M)
    remaining = remaining.reshape(scores.shape).flatten(1)  # (B, G × M)
    return remaining.topk(min(count, remaining.shape[1]))


# NMS and RoIAlign are custom operators, so that the tracer does not look inside them. Each has a version for PyTorch,
# a "fake" one that gives only the shape of its result, and a translation to ONNX's own operator.


@torch.library.custom_op("memdet::suppress", mutates_args=())
def suppress(boxes: Tensor, scores: Tensor, iou: float, count: int) -> Tensor:
    """Return the (G, M) scores, with `ABSENT` for all but the best `count` boxes of each group that survive NMS."""
    remaining = torch.full_like(scores, ABSENT)
    for group, group_scores in enumerate(scores):
        kept = nms(boxes[group], group_scores, iou)[:count]
        remaining[group, kept] = group_scores[kept]
    return remaining


@suppress.register_fake
def _suppress_fake(boxes: Tensor, scores: Tensor, iou: float, count: int) -> Tensor:
    return torch.empty_like(scores)


def _suppress_in_onnx(boxes: Any, scores: Any, iou: float, count: int) -> Any:
    max_boxes = op.Constant(value_ints=[count])
    iou_threshold = op.Constant(value_floats=[iou])
    score_threshold = op.Constant(value_floats=[ABSENT / 2])
    # Each group is passed as an image with one class, so each row of the result is (group, 0, box).
    selected = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), max_boxes, iou_threshold, score_threshold)
    kept = op.Gather(selected, [0, 2], axis=1)
    all_absent = op.Expand(op.Constant(value_float=ABSENT), op.Shape(scores))
    return op.ScatterND(all_absent, kept, op.GatherND(scores, kept))


@torch.library.custom_op("memdet::align_regions", mutates_args=())
def align_regions(feature_map: Tensor, boxes: Tensor, image_indices: Tensor, side: int, scale: float) -> Tensor:
    """RoIAlign, with the images' indices apart from the (R, 4) boxes, as ONNX has them."""
    rois = torch.cat([image_indices[:, None], boxes], dim=1)
    return roi_align(feature_map, rois, side, scale, aligned=True)


@align_regions.register_fake
def _align_regions_fake(feature_map: Tensor, boxes: Tensor, image_indices: Tensor, side: int, scale: float) -> Tensor:
    return feature_map.new_empty(boxes.shape[0], feature_map.shape[1], side, side)


def _align_regions_in_onnx(feature_map: Any, boxes: Any, image_indices: Any, side: int, scale: float) -> Any:
    return op.RoiAlign(
        feature_map,
        boxes,
        image_indices,
        coordinate_transformation_mode="half_pixel",
        output_height=side,
        output_width=side,
        sampling_ratio=0,
        spatial_scale=scale,
    )


TRANSLATIONS = {
    torch.ops.memdet.suppress.default: _suppress_in_onnx,
    torch.ops.memdet.align_regions.default: _align_regions_in_onnx,
}
