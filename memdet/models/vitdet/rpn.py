"""The region proposal network."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.execution import DeviceProfile
from memdet.models.inputs import upload_as, wide
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.layers import start_small
from memdet.models.vitdet.pyramid import STRIDES
from memdet.models.vitdet.spec import NEGATIVE_IOU, ViTDetSpec
from memdet.models.vitdet.targets import Draw, Targets

# As in detectron2's configs/common/models/mask_rcnn_fpn.py.
ASPECT_RATIOS = (0.5, 1.0, 2.0)
NMS_IOU = 0.7
CODER = box_ops.BoxCoder()


class RPNHead(nn.Module):
    def __init__(self, channels: int, convs: int) -> None:
        super().__init__()
        layers = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(convs)]
        # detectron2 numbers the convolutions only when there are several.
        named: OrderedDict[str, nn.Module] = OrderedDict((f"conv{index}", conv) for index, conv in enumerate(layers))
        self.conv = nn.Sequential(named) if convs > 1 else layers[0]
        self.objectness_logits = nn.Conv2d(channels, len(ASPECT_RATIOS), 1)
        self.anchor_deltas = nn.Conv2d(channels, 4 * len(ASPECT_RATIOS), 1)
        for layer in (*layers, self.objectness_logits, self.anchor_deltas):
            start_small(layer, std=0.01)

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [layer for layer in self.conv.modules() if isinstance(layer, nn.Conv2d)]

    def forward(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Return every anchor's logit, (B, anchors), and deltas, (B, anchors, 4)."""
        for conv in self.convs:
            level = conv(level).relu_()
        return self._outputs(level)

    def at(self, levels: Sequence[Tensor], images: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `forward` gives for S anchors, numbered across the levels, from their neighbourhoods alone."""
        patches, inside = _neighbourhoods(levels, images, anchors // len(ASPECT_RATIOS), len(self.convs))
        for conv in self.convs:
            inside = inside[:, :, 1:-1, 1:-1]  # beyond the map's edge, each layer reads zeros
            patches = F.conv2d(patches, conv.weight, conv.bias).relu_() * inside
        logits, deltas = self._outputs(patches)
        ratio = (anchors % len(ASPECT_RATIOS))[:, None]
        return logits.gather(1, ratio)[:, 0], deltas.gather(1, ratio[..., None].expand(-1, 1, 4))[:, 0]

    def _outputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.objectness_logits(hidden).permute(0, 2, 3, 1).flatten(1)
        deltas = self.anchor_deltas(hidden).permute(0, 2, 3, 1).reshape(hidden.shape[0], -1, 4)
        return wide(logits), wide(deltas)


class RPN(nn.Module):
    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.spec = spec
        self.rpn_head = RPNHead(spec.channels, spec.rpn_convs)

    def anchors(self, levels: Sequence[Tensor]) -> list[Tensor]:
        """Return each level's anchors, (H × W × ratios, 4)."""
        like = self.rpn_head.anchor_deltas.weight
        sizes = [self.spec.anchor_size * 2**index for index in range(len(STRIDES))]
        halves = np.array(
            [[(size / ratio**0.5 / 2, size * ratio**0.5 / 2) for ratio in ASPECT_RATIOS] for size in sizes]
        )
        all_shapes = upload_as(np.concatenate([-halves, halves], -1), like)
        anchors = []
        for level, stride, shapes in zip(levels, STRIDES, all_shapes, strict=True):
            steps = [torch.arange(0, side * stride, stride, device=like.device) for side in level.shape[2:]]
            y, x = torch.meshgrid(steps, indexing="ij")
            anchors.append((torch.stack([x, y, x, y], -1).reshape(-1, 1, 4) + shapes).reshape(-1, 4))
        return anchors

    @torch.no_grad()
    def candidates(self, levels: Sequence[Tensor], anchors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best boxes of every level, (B, N, 4), their logits, (B, N), and their levels, (N,)."""
        parts = []
        for index, (level, level_anchors, count) in enumerate(zip(levels, anchors, self._counts(anchors), strict=True)):
            all_logits, deltas = self.rpn_head(level)
            best, chosen = all_logits.topk(count)
            parts.append(
                (box_ops.take(deltas, chosen), level_anchors[chosen], best, torch.full_like(chosen[:1], index))
            )
        deltas, references, logits, level_numbers = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        return CODER.decode(deltas, references), logits, level_numbers[0]

    def propose(
        self, levels: Sequence[Tensor], anchors: Sequence[Tensor], limits: Tensor, target: DeviceProfile
    ) -> Tensor:
        return self.select(self.candidates(levels, anchors), anchors, limits, target)

    def select(
        self, candidates: Sequence[Tensor], anchors: Sequence[Tensor], limits: Tensor, target: DeviceProfile
    ) -> Tensor:
        """Return the proposals, (B, P, 4), best first. Where NMS leaves too few, empty boxes follow."""
        boxes, logits, level_numbers = candidates
        boxes, shifts = box_ops.clip(boxes, limits), level_numbers * (limits.amax(2) + 1)
        counts = [self._counts(anchors)] * len(boxes)
        kept, _ = box_ops.survivors(boxes.flatten(0, 1), logits.flatten(), shifts.flatten(), counts, NMS_IOU, target)
        kept = kept.view_as(logits) & box_ops.has_area(boxes)  # an empty box overlaps nothing, so it suppressed nothing
        order = torch.where(kept, logits, -torch.inf).argsort(dim=1, descending=True, stable=True)
        return box_ops.take(boxes * kept[..., None], order[:, : self.spec.post_nms_topk[not self.training]])

    def losses(
        self, levels: Sequence[Tensor], anchors: Tensor, truth: Targets, target: DeviceProfile
    ) -> dict[str, Tensor]:
        """Return the sum over the images. Only sampled anchors have a gradient, so only they are run with one."""
        chosen, positive, counted, wanted = self._draw(anchors, truth, target)
        images = torch.arange(len(chosen), device=chosen.device)[:, None].expand_as(chosen)
        logits, deltas = self.rpn_head.at(levels, images.flatten(), chosen.flatten())
        logits, deltas = logits.view_as(chosen), deltas.view_as(wanted)
        objectness = F.binary_cross_entropy_with_logits(logits, positive.to(logits.dtype), reduction="none")
        distance = self.spec.rpn_box_weight * (deltas - wanted).abs().sum(2)
        return {
            "loss_rpn_cls": (objectness * counted).sum() / self.spec.anchor_samples,
            "loss_rpn_loc": (distance * positive).sum() / self.spec.anchor_samples,
        }

    def _counts(self, anchors: Sequence[Tensor]) -> list[int]:
        return [min(self.spec.pre_nms_topk[not self.training], level.shape[0]) for level in anchors]

    def _draw(self, anchors: Tensor, truth: Targets, target: DeviceProfile) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the sampled anchors, (B, S), which are positive, which count, and their wanted deltas, (B, S, 4)."""
        if target.device == "cpu":  # it would pay for filling every image up to the objects of the most crowded
            own = zip(truth.boxes, truth.samples, strict=True)
            matches = [box_ops.match(anchors, boxes[: len(sample.boxes)]) for boxes, sample in own]
            iou, objects, is_closest = (torch.stack(part) for part in zip(*matches, strict=True))
        else:
            iou, objects, is_closest = box_ops.match(anchors, truth.boxes)
        fits = (iou >= self.spec.anchor_iou) | is_closest
        misses = truth.background((iou < NEGATIVE_IOU) & ~is_closest, anchors)
        count, lots = self.spec.anchor_samples, truth.lots(Draw.ANCHORS, len(anchors))
        chosen, positive, counted = box_ops.sample(fits, misses, count, count // 2, lots, truth.crowding(fits, objects))
        wanted = CODER.encode(box_ops.take(truth.boxes, objects.gather(1, chosen)), anchors[chosen])
        return chosen, positive, counted, torch.where(positive[..., None], wanted, 0)


def _neighbourhoods(levels: Sequence[Tensor], images: Tensor, cells: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """Return the (S, C, side, side) patches around cells numbered across the levels, and where they are on the map."""
    offsets = torch.arange(-radius, radius + 1, device=cells.device)
    cells, images = cells[:, None, None], images[:, None, None]
    patches, inside = levels[0].new_zeros(()), torch.zeros_like(cells, dtype=torch.bool)
    for level in levels:
        _, channels, height, width = level.shape
        y, x = cells // width + offsets[:, None], cells % width + offsets
        here = (cells >= 0) & (cells < height * width) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        table = level.permute(0, 2, 3, 1).reshape(-1, channels)
        rows = ((images * height + y) * width + x) % len(table)
        patches = torch.where(here[..., None], table.index_select(0, rows.flatten()).unflatten(0, rows.shape), patches)
        inside = inside | here
        cells = cells - height * width
    return patches.permute(0, 3, 1, 2), inside[:, None]
