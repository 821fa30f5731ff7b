"""Leaner forms of detectron2's attention, channel LayerNorm and anchor matching, which give the same results.

Methods are replaced on the instances, so every module keeps its class and its names. A subclass that has its own
version of a method keeps that.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from detectron2 import layers, modeling
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from memdet.models.recomputing import CurrentPass
from memdet.models.vitdet.attention import windowed_attention
from memdet.models.vitdet.boxes import match
from memdet.models.vitdet.layers import channel_norm
from memdet.models.vitdet.self_check import AttentionShape

Labels = tuple[list[Tensor], list[Tensor]]  # for each image, every anchor's label and its object's box
FOREGROUND, BACKGROUND, IGNORED = 1, 0, -1  # an anchor's labels in detectron2


@dataclass(frozen=True)
class Savings:
    """What was replaced in a model."""

    names: list[str]  # for the log
    attention_shapes: set[AttentionShape]  # on which to check the attention kernel


def apply_savings(model: nn.Module, current: CurrentPass) -> Savings:
    """Replace each method of the model for which there is a leaner form."""
    # detectron2's release 0.6 has neither of these.
    vit = getattr(modeling.backbone, "vit", None)
    layer_norm = getattr(layers.batch_norm, "LayerNorm", None)
    names = set()
    shapes = set()
    module: Any
    for module in model.modules():
        if vit and _inherits(module, vit.Block, "forward") and _inherits(module.attn, vit.Attention, "forward"):
            shapes.add(_fold_attention(module, current))
            names.add("folded attention")
        elif layer_norm and _inherits(module, layer_norm, "forward"):
            module.forward = partial(_normalise, module)
            names.add("fused LayerNorm")
        elif _inherits(module, RPN, "label_and_sample_anchors") and type(module.anchor_matcher) is Matcher:
            module.label_and_sample_anchors = partial(_label_for_rpn, module)
            names.add("chunked anchor matching")
        elif _inherits(module, modeling.RetinaNet, "label_anchors") and type(module.anchor_matcher) is Matcher:
            module.label_anchors = partial(_label_by_class, module)
            names.add("chunked anchor matching")
    return Savings(sorted(names), shapes)


def _inherits(module: object, owner: type, method: str) -> bool:
    """Say whether the module is an `owner` whose class has not overridden this method."""
    return isinstance(module, owner) and getattr(type(module), method) is getattr(owner, method)


def _fold_attention(block: Any, current: CurrentPass) -> AttentionShape:
    """Move the windows from the block into its attention, which can then project before it pads."""
    attention = block.attn
    window = block.window_size
    block.window_size = 0
    attention.forward = partial(_attend, attention, window, current)
    heads = attention.num_heads
    shape = AttentionShape(window=window, heads=heads, head_width=attention.proj.in_features // heads)
    if window or not attention.use_rel_pos:
        return shape  # nothing here tells the grid, so the published one stands for it
    # A table of relative positions has 2 × side − 1 rows.
    height = (len(attention.rel_pos_h) + 1) // 2
    width = (len(attention.rel_pos_w) + 1) // 2
    return replace(shape, grid=(height, width))


def _attend(attention: Any, window: int, current: CurrentPass, tokens: Tensor) -> Tensor:
    """Map (B, H, W, C) to the same."""
    _, height, width, channels = tokens.shape
    heads = attention.num_heads
    target = current.execution.target
    if attention.use_rel_pos:
        tables = attention.rel_pos_h, attention.rel_pos_w
    else:
        tables = tokens.new_zeros(1, channels // heads), tokens.new_zeros(1, channels // heads)
    qkv = attention.qkv(tokens.flatten(1, 2))  # (B, H × W, 3 × C)
    mixed = windowed_attention(qkv, (height, width), heads, tables, window, attention.qkv.bias, target)
    return attention.proj(mixed).unflatten(1, (height, width))


def _normalise(norm: Any, features: Tensor) -> Tensor:
    normed = channel_norm(features, norm.weight, norm.bias, norm.eps)
    if features.is_contiguous():  # what follows may rely on the layout
        return normed.contiguous()
    return normed


@torch.no_grad()
def _label_for_rpn(rpn: Any, levels: list[Boxes], targets: list[Instances]) -> Labels:
    """Stands for `RPN.label_and_sample_anchors`."""
    anchors = Boxes.cat(levels)
    all_labels, all_boxes = [], []
    for target in targets:
        labels, _, matched_boxes = _match(rpn.anchor_matcher, anchors, target)
        if rpn.anchor_boundary_thresh >= 0:
            is_inside = anchors.inside_box(target.image_size, rpn.anchor_boundary_thresh)
            labels.masked_fill_(~is_inside, IGNORED)
        all_labels.append(rpn._subsample_labels(labels))
        all_boxes.append(matched_boxes)
    return all_labels, all_boxes


@torch.no_grad()
def _label_by_class(detector: Any, levels: list[Boxes], targets: list[Instances]) -> Labels:
    """Stands for `RetinaNet.label_anchors`, whose labels are classes, with `num_classes` for the background."""
    anchors = Boxes.cat(levels)
    all_classes, all_boxes = [], []
    for target in targets:
        labels, matched, matched_boxes = _match(detector.anchor_matcher, anchors, target)
        classes = torch.full_like(matched, detector.num_classes)
        if len(target) > 0:
            classes = torch.where(labels == BACKGROUND, classes, target.gt_classes[matched])
            classes.masked_fill_(labels == IGNORED, IGNORED)
        all_classes.append(classes)
        all_boxes.append(matched_boxes)
    return all_classes, all_boxes


def _match(matcher: Matcher, anchors: Boxes, target: Instances) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's label, (A,), the index of its object, (A,), and that object's box, (A, 4)."""
    boxes = target.gt_boxes.tensor
    best_iou, matched, is_closest = match(anchors.tensor, boxes)
    # The matcher's thresholds need only each anchor's best IoU: a table of one row, or of none without objects.
    _, labels = matcher(best_iou[None][: len(boxes)])
    if matcher.allow_low_quality_matches:
        labels.masked_fill_(is_closest, FOREGROUND)
    if len(boxes) == 0:
        return labels, matched, torch.zeros_like(anchors.tensor)
    return labels, matched, boxes[matched]
