"""The region proposal network (RPN) of Faster R-CNN.

Each cell of each pyramid level has three anchor boxes. The RPN scores every anchor for how likely it holds an object,
and refines it. The best refined anchors that survive NMS are the proposals.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.execution import DeviceProfile
from memdet.models.inputs import upload_as, wide
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.layers import init_normal
from memdet.models.vitdet.nms import grouped_nms
from memdet.models.vitdet.pyramid import STRIDES
from memdet.models.vitdet.spec import NEGATIVE_IOU, ViTDetSpec
from memdet.models.vitdet.targets import RandomStream, Targets

# As in detectron2's configs/common/models/mask_rcnn_fpn.py.
ASPECT_RATIOS = (0.5, 1.0, 2.0)  # height over width
NMS_IOU = 0.7
BOX_CODER = box_ops.BoxCoder()
# Long diagonal objects that lie side by side have hulls that overlap much: by 0.7 if their sides are 10 to 1, and by
# 0.8 if they are 17 to 1. At NMS_IOU, every other one of them would lose its proposal.
ORIENTED_NMS_IOU = 0.8


@dataclass(frozen=True)
class Candidates:
    """The M best refined anchors of each image, level by level, before NMS."""

    boxes: Tensor  # (B, M, 4)
    logits: Tensor  # (B, M)
    levels: Tensor  # (M,) the level that each comes from
    level_sizes: list[int]  # how many come from each level


class RPNHead(nn.Module):
    """The convolutions that score and refine the anchors. All levels share them."""

    def __init__(self, channels: int, num_convs: int) -> None:
        super().__init__()
        convs = [nn.Conv2d(channels, channels, kernel_size=3, padding=1) for _ in range(num_convs)]
        self.conv: nn.Module
        if num_convs == 1:  # detectron2 numbers the convolutions only when there are several
            self.conv = convs[0]
        else:
            self.conv = nn.Sequential(OrderedDict((f"conv{index}", conv) for index, conv in enumerate(convs)))
        self.objectness_logits = nn.Conv2d(channels, len(ASPECT_RATIOS), kernel_size=1)
        self.anchor_deltas = nn.Conv2d(channels, 4 * len(ASPECT_RATIOS), kernel_size=1)
        for layer in (*convs, self.objectness_logits, self.anchor_deltas):
            init_normal(layer, std=0.01)

    @property
    def convs(self) -> list[nn.Conv2d]:
        return [layer for layer in self.conv.modules() if isinstance(layer, nn.Conv2d)]

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, (B, A), and the deltas, (B, A, 4), of all anchors on one level, (B, C, H, W)."""
        for conv in self.convs:
            features = conv(features).relu_()
        return self._predict(features)

    def forward_at(
        self, features: Sequence[Tensor], image_indices: Tensor, anchor_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, (S,), and deltas, (S, 4), of just S anchors, which are numbered across all levels.

        The result is the same as that of `forward`, but only a small patch around each anchor is computed. So the
        backward pass keeps a few hundred patches in memory, where it would keep whole feature maps.
        """
        cells = anchor_indices // len(ASPECT_RATIOS)
        patches, on_map = _patches_around(features, image_indices, cells, radius=len(self.convs))
        for conv in self.convs:
            # Without padding, each convolution takes one cell off each side. Cells beyond the edge of the map are
            # set to zero again, as the padding in `forward` would be.
            on_map = on_map[:, :, 1:-1, 1:-1]
            patches = F.conv2d(patches, conv.weight, conv.bias).relu_() * on_map
        logits, deltas = self._predict(patches)  # (S, 3) and (S, 3, 4), for the three anchors of each cell

        ratio_indices = (anchor_indices % len(ASPECT_RATIOS))[:, None]  # (S, 1)
        return logits.gather(1, ratio_indices)[:, 0], box_ops.gather(deltas, ratio_indices)[:, 0]

    def _predict(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.objectness_logits(hidden).permute(0, 2, 3, 1).flatten(1)
        deltas = self.anchor_deltas(hidden).permute(0, 2, 3, 1).reshape(hidden.shape[0], -1, 4)
        return wide(logits), wide(deltas)


class RPN(nn.Module):
    """Makes the anchors, the proposals and the RPN's losses from the pyramid's feature maps."""

    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.spec = spec
        self.nms_iou = ORIENTED_NMS_IOU if spec.oriented else NMS_IOU
        self.rpn_head = RPNHead(spec.channels, spec.rpn_convs)

    def anchors(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Return each level's anchors, (H × W × 3, 4)."""
        like = self.rpn_head.anchor_deltas.weight
        all_cell_anchors = upload_as(_cell_anchors(self.spec.anchor_size), like)  # (levels, 3, 4)
        anchors = []
        for feature_map, stride, cell_anchors in zip(features, STRIDES, all_cell_anchors, strict=True):
            height, width = feature_map.shape[2:]
            rows = torch.arange(0, height * stride, stride, device=like.device)
            columns = torch.arange(0, width * stride, stride, device=like.device)
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            shifts = torch.stack([x, y, x, y], dim=-1).reshape(-1, 1, 4)  # (H × W, 1, 4)
            anchors.append((shifts + cell_anchors).reshape(-1, 4))
        return anchors

    def propose(
        self, features: Sequence[Tensor], anchors: Sequence[Tensor], limits: Tensor, profile: DeviceProfile
    ) -> Tensor:
        """Return the proposals, (B, P, 4), best first. Where NMS leaves too few, empty boxes follow."""
        return self.select(self.candidates(features, anchors), limits, profile)

    @torch.no_grad()
    def candidates(self, features: Sequence[Tensor], anchors: Sequence[Tensor]) -> Candidates:
        """Refine the anchors with the highest scores on each level."""
        pre_nms_topk = self._for_this_mode(self.spec.pre_nms_topk)
        level_sizes = [min(pre_nms_topk, level_anchors.shape[0]) for level_anchors in anchors]
        top_logits, top_deltas, top_anchors, levels = [], [], [], []
        for level, count in enumerate(level_sizes):
            logits, deltas = self.rpn_head(features[level])
            logits, indices = logits.topk(count)  # (B, count)
            top_logits.append(logits)
            top_deltas.append(box_ops.gather(deltas, indices))
            top_anchors.append(anchors[level][indices])
            levels.append(torch.full_like(indices[0], level))
        boxes = BOX_CODER.decode(torch.cat(top_deltas, dim=1), torch.cat(top_anchors, dim=1))
        return Candidates(boxes, torch.cat(top_logits, dim=1), torch.cat(levels), level_sizes)

    def select(self, candidates: Candidates, limits: Tensor, profile: DeviceProfile) -> Tensor:
        """Run NMS on each level, and return the best of the candidates that remain, (B, P, 4)."""
        logits = candidates.logits
        boxes = box_ops.clip(candidates.boxes, limits)
        offsets = candidates.levels * (limits.amax(dim=2) + 1)  # (B, M)
        group_sizes = [candidates.level_sizes] * len(boxes)
        keep, _ = grouped_nms(
            boxes.flatten(0, 1), logits.flatten(), offsets.flatten(), group_sizes, self.nms_iou, profile
        )
        # An empty box overlaps nothing, so it suppressed nothing, and can be dropped after NMS.
        keep = keep.view_as(logits) & box_ops.nonempty(boxes)

        order = torch.where(keep, logits, -torch.inf).argsort(dim=1, descending=True, stable=True)
        post_nms_topk = self._for_this_mode(self.spec.post_nms_topk)
        return box_ops.gather(boxes * keep[..., None], order[:, :post_nms_topk])

    def losses(
        self, features: Sequence[Tensor], anchors: Tensor, targets: Targets, profile: DeviceProfile
    ) -> dict[str, Tensor]:
        """Return the objectness loss and the box loss, summed over the images. `anchors` is (A, 4), of all levels."""
        sampled, gt_deltas = self._sample_anchors(anchors, targets, profile)
        indices = sampled.indices  # (B, S)
        image_indices = torch.arange(len(indices), device=indices.device)[:, None].expand_as(indices)
        logits, deltas = self.rpn_head.forward_at(features, image_indices.flatten(), indices.flatten())
        logits = logits.view_as(indices)  # (B, S)
        deltas = deltas.view_as(gt_deltas)  # (B, S, 4)

        loss_cls = F.binary_cross_entropy_with_logits(logits, sampled.positive.to(logits.dtype), reduction="none")
        loss_loc = self.spec.rpn_box_weight * (deltas - gt_deltas).abs().sum(dim=2)
        return {
            "loss_rpn_cls": (loss_cls * sampled.valid).sum() / self.spec.anchor_samples,
            "loss_rpn_loc": (loss_loc * sampled.positive).sum() / self.spec.anchor_samples,
        }

    def _sample_anchors(
        self, anchors: Tensor, targets: Targets, profile: DeviceProfile
    ) -> tuple[box_ops.Sampled, Tensor]:
        """Draw S anchors for each image, and return them with the deltas that they should predict, (B, S, 4)."""
        matches = _match_anchors(anchors, targets, profile)
        positive = (matches.iou >= self.spec.anchor_iou) | matches.is_best  # (B, A)
        negative = targets.background((matches.iou < NEGATIVE_IOU) & ~matches.is_best, anchors)

        count = self.spec.anchor_samples
        random = targets.random(RandomStream.ANCHORS, len(anchors))
        crowding = targets.crowding(positive, matches.gt_indices)
        sampled = box_ops.sample(positive, negative, count, count // 2, random, crowding)

        gt_boxes = box_ops.gather(targets.boxes, matches.gt_indices.gather(1, sampled.indices))
        gt_deltas = BOX_CODER.encode(gt_boxes, anchors[sampled.indices])
        # A negative may be matched to padding, whose deltas are infinite.
        return sampled, torch.where(sampled.positive[..., None], gt_deltas, 0)

    def _for_this_mode(self, topk: tuple[int, int]) -> int:
        in_training, in_testing = topk
        return in_training if self.training else in_testing


def _cell_anchors(smallest_size: float) -> np.ndarray:
    """Return the anchors of a cell at the origin, (levels, 3, 4). Their size doubles with each level."""
    anchors = np.empty((len(STRIDES), len(ASPECT_RATIOS), 4))
    for level in range(len(STRIDES)):
        size = smallest_size * 2**level
        for index, ratio in enumerate(ASPECT_RATIOS):
            width = size / ratio**0.5
            height = size * ratio**0.5
            anchors[level, index] = -width / 2, -height / 2, width / 2, height / 2
    return anchors


def _match_anchors(anchors: Tensor, targets: Targets, profile: DeviceProfile) -> box_ops.Matches:
    if profile.device != "cpu":
        return box_ops.match(anchors, targets.boxes)
    # A CPU pays for every row of padding, so it matches each image to just its own objects.
    per_image = []
    for gt_boxes, sample in zip(targets.boxes, targets.samples, strict=True):
        per_image.append(box_ops.match(anchors, gt_boxes[: len(sample.instances)]))
    return box_ops.Matches(*(torch.stack(field) for field in zip(*per_image, strict=True)))


def _patches_around(
    features: Sequence[Tensor], image_indices: Tensor, cells: Tensor, radius: int
) -> tuple[Tensor, Tensor]:
    """Cut a square patch around each of S cells, which are numbered row by row, and on across the levels.

    Return the patches, (S, C, side, side), and which of their cells lie on the map, (S, 1, side, side).
    """
    offsets = torch.arange(-radius, radius + 1, device=cells.device)  # (side,)
    cells = cells[:, None, None]
    image_indices = image_indices[:, None, None]
    patches = features[0].new_zeros(())
    on_map = torch.zeros_like(cells, dtype=torch.bool)

    # Sorting the cells by level would make Python wait for the counts. So all S patches are read from every level,
    # and each is kept only from its own.
    for feature_map in features:
        _, channels, height, width = feature_map.shape
        y = cells // width + offsets[:, None]  # (S, side, 1)
        x = cells % width + offsets  # (S, 1, side)
        on_this_level = (cells >= 0) & (cells < height * width)
        on_this_map = on_this_level & (y >= 0) & (y < height) & (x >= 0) & (x < width)  # (S, side, side)

        table = feature_map.permute(0, 2, 3, 1).reshape(-1, channels)  # (B × H × W, C)
        rows = ((image_indices * height + y) * width + x) % len(table)  # a cell that is not on the map reads any row
        patches = torch.where(
            on_this_map[..., None], table.index_select(0, rows.flatten()).unflatten(0, rows.shape), patches
        )
        on_map = on_map | on_this_map
        cells = cells - height * width
    return patches.permute(0, 3, 1, 2), on_map[:, None]
