"""The whole detector: the backbone, the region proposal network and the RoI heads, joined for training and testing."""

from collections.abc import MutableMapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.models.inputs import box_limits, in_batches, normalised_batch, upload_as
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import DataProfile, DetectionModel, autocast_layers
from memdet.models.vitdet.backbone_pyramid import BackbonePyramid
from memdet.models.vitdet.layers import ChannelNorm
from memdet.models.vitdet.pooler import Pooler
from memdet.models.vitdet.pyramid import Pyramid
from memdet.models.vitdet.roi_heads import ROIHeads
from memdet.models.vitdet.rpn import RPN
from memdet.models.vitdet.self_check import checked_attention
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.targets import Targets
from memdet.models.vitdet.weights import load_vitdet
from memdet.structures import Instances, Sample

PROPOSAL_LIMITS = ("pre_nms_topk", "post_nms_topk")
PROPOSALS_PER_DETECTION = 2
# Two oriented boxes on one object overlap less than their hulls do, and those of two objects hardly overlap at all.
ORIENTED_NMS_THRESHOLD = 0.3

# For anchor_size="auto".
OBJECT_SIZE_PERCENTILES = (2, 98)  # the objects that count as the smallest and the largest
# Three cells of the finest level. With smaller anchors, most objects would fall to coarser levels.
USUAL_MIN_ANCHOR_SIZE = 12
# Two cells, for data whose typical object is smaller than that. A tiny object lies wholly inside a dozen larger
# anchors, which tie as its best match and are all taught to find it. Still smaller anchors would miss objects.
MIN_ANCHOR_SIZE = 8
MAX_ANCHOR_SIZE = 32  # the published size
ANCHOR_RANGE = 16  # the size of the coarsest level's anchors over that of the finest level's


class ViTDet(DetectionModel):
    """ViTDet with the heads of Mask R-CNN or Cascade Mask R-CNN. Its keyword arguments are `ViTDetSpec`'s fields."""

    family = "vitdet"
    spec_type = ViTDetSpec
    free_on_resume = DetectionModel.free_on_resume | {*PROPOSAL_LIMITS, "score_threshold", "nms_threshold", "drop_path"}

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.spec = ViTDetSpec.of(arguments)
        self.backbone: Pyramid | BackbonePyramid
        spec_of_heads = self.spec
        if self.spec.backbone:
            self.backbone = BackbonePyramid(self.spec)
            spec_of_heads = replace(self.spec, width=self.backbone.width, heads=1)  # for model.class_pool
        else:
            self.backbone = Pyramid(self.spec)
        self.proposal_generator = RPN(spec_of_heads)
        self.roi_heads = ROIHeads(spec_of_heads)

    # Training and detection.

    def losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        targets = Targets.of(samples, self._any_weight, self.spec.balanced_sampling, self.spec.oriented)
        images = [sample.image for sample in samples]
        pixels = normalised_batch(images, self.batch_key(samples[0]), self._any_weight, self.spec.statistics)
        features, vit_features = self.backbone(pixels, execution, [sample.seed for sample in samples])

        rpn = self.proposal_generator
        anchors = rpn.anchors(features)
        losses = rpn.losses(features, torch.cat(anchors), targets, execution.target)
        proposals = rpn.propose(features, anchors, targets.limits, execution.target)  # (B, P, 4)

        pooler = Pooler(features, self.spec.anchor_size, execution, vit_features)
        losses |= self.roi_heads.losses(pooler, proposals, targets, execution)
        (images_in_step,) = normalisers
        return {name: loss / images_in_step for name, loss in losses.items()}

    def normalisers(self, samples: Sequence[Sample]) -> list[float]:
        # The published recipe has one image on each GPU. So each loss is a mean over one image, and the step averages
        # those means.
        return [len(samples)]

    @torch.no_grad()
    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        return in_batches(lambda batch: self._detect_batch(batch, execution), images, self._padded_size)

    def _detect_batch(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        """Detect in images that have the same size after padding."""
        pixels = normalised_batch(images, self._padded_size(images[0]), self._any_weight, self.spec.statistics)
        features, vit_features = self.backbone(pixels, execution)

        rpn = self.proposal_generator
        limits = upload_as(box_limits(images), self._any_weight)  # (B, 1, 4)
        candidates = rpn.candidates(features, rpn.anchors(features))
        proposals = rpn.select(candidates, limits, execution.target)  # (B, P, 4)

        pooler = Pooler(features, self.spec.anchor_size, execution, vit_features)
        detections = self.roi_heads.detect(pooler, proposals, limits, execution)

        # Thresholds drop NaN silently, so each image says whether it met any. Top-k ranks NaN first, which means that
        # a NaN anywhere on a level shows among the candidates.
        rpn_finite = candidates.logits.isfinite().all(dim=1)  # (B,)
        return [
            replace(found, finite=finite & found.finite) for found, finite in zip(detections, rpn_finite, strict=True)
        ]

    @property
    def _any_weight(self) -> Tensor:
        """A parameter, from which inputs take their device and dtype."""
        return next(self.parameters())

    # The model's arguments and weights.

    @property
    def arguments(self) -> dict[str, Any]:
        return self.spec.plain()

    @property
    def predicts_masks(self) -> bool:
        return self.spec.masks

    @property
    def has_outside_code(self) -> bool:
        return super().has_outside_code or bool(self.spec.backbone)

    @classmethod
    def adapt_to(cls, data: DataProfile, arguments: MutableMapping[str, Any], chosen: Set[str]) -> list[str]:
        notes = super().adapt_to(data, arguments, chosen)
        max_detections_was_raised = bool(notes)
        if max_detections_was_raised:
            _raise_proposal_limits(arguments, chosen)
        if arguments.get("anchor_size") == "auto" and len(data.object_sides):
            notes.append(_fit_anchor_size(data, arguments))
        if arguments.get("oriented") and "nms_threshold" not in chosen:
            arguments["nms_threshold"] = ORIENTED_NMS_THRESHOLD
            notes.append(
                f"Oriented boxes that overlap by more than {ORIENTED_NMS_THRESHOLD} are taken for one object "
                "(model.nms_threshold)."
            )
        return notes

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        return load_vitdet(self, self.spec, source, classes, may_reset)

    # The sizes of its inputs.

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        scale = self.spec.image_size / max(height, width)
        new_height = int(height * scale + 0.5)  # halves round up, as in detectron2
        new_width = int(width * scale + 0.5)
        return max(new_height, 1), max(new_width, 1)

    def largest_input(self) -> tuple[int, int]:
        return self.spec.image_size, self.spec.image_size

    def batch_key(self, sample: Sample) -> tuple[int, int]:
        height, width = sample.canvas or sample.image.shape[1:]
        return self.spec.padded_size(height, width)

    def _padded_size(self, image: Tensor) -> tuple[int, int]:
        return self.spec.padded_size(*image.shape[1:])

    # What the optimizer and the memory planner ask. `Trainable` and `DetectionModel` describe these methods.

    def depth_of(self, parameter_name: str) -> int | None:
        if not parameter_name.startswith("backbone."):
            return None
        return self.backbone.depth_of(parameter_name.removeprefix("backbone."))

    def no_weight_decay(self) -> set[str]:
        return super().no_weight_decay() | {f"backbone.{name}" for name in self.backbone.no_weight_decay()}

    def recomputable(self) -> list[str]:
        parts = [*self.backbone.recomputable(), "box_head"]
        if self.spec.masks:
            parts.append("mask_head")
        return parts

    def static_module(self) -> nn.Module | None:
        if self.spec.backbone:  # nothing is known of what it launches
            return None
        return self.backbone

    def half_modules(self) -> list[nn.Module]:
        in_fp32 = []
        if self.roi_heads.mask_head is not None:
            # Its rows are picked by class, and their gradients are summed, in fp32.
            in_fp32.append(self.roi_heads.mask_head.predictor)
        norms = [module for module in self.modules() if isinstance(module, ChannelNorm)]
        return [*autocast_layers(self, but=in_fp32), *norms]

    def checked_target(self, target: DeviceProfile) -> DeviceProfile:
        if not isinstance(self.backbone, Pyramid):
            return target
        if self.spec.register_tokens and target.attention != "chunked":  # the Triton kernel takes no registers
            return replace(target, attention="folded")
        shapes = self.backbone.attention_shapes(*self.spec.padded_size(*self.largest_input()))
        return checked_attention(target, self.device, shapes, self.training)


def _raise_proposal_limits(arguments: MutableMapping[str, Any], chosen: Set[str]) -> None:
    """Allow enough proposals for `max_detections`, except where the user has chosen a limit."""
    needed = PROPOSALS_PER_DETECTION * arguments["max_detections"]
    for name in PROPOSAL_LIMITS:
        if name in arguments and name not in chosen:
            arguments[name] = [max(limit, needed) for limit in arguments[name]]


def _fit_anchor_size(data: DataProfile, arguments: MutableMapping[str, Any]) -> str:
    """Start the anchors at the smallest objects, as far as they then still reach the largest. Return a note."""
    image_size = arguments.get("image_size", ViTDetSpec.image_size)
    smallest, largest = image_size * np.percentile(np.asarray(data.object_sides), OBJECT_SIZE_PERCENTILES)
    size = max(smallest, largest / ANCHOR_RANGE)
    typical = image_size * np.median(np.asarray(data.object_sides))
    least = np.clip(typical, MIN_ANCHOR_SIZE, USUAL_MIN_ANCHOR_SIZE)
    arguments["anchor_size"] = round(float(np.clip(size, least, MAX_ANCHOR_SIZE)))
    return (
        f"Most objects are {smallest:.0f} to {largest:.0f} pixels across at this input size, "
        f"so the anchors start at {arguments['anchor_size']} (model.anchor_size)."
    )
