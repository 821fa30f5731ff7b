"""The whole detector."""

import re
from collections.abc import MutableMapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.models.exporting import Exporter
from memdet.models.inputs import PATCH, box_limits, in_batches, normalised_batch, upload_as
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import DataProfile, DetectionModel, autocast_layers
from memdet.models.vitdet.layers import ChannelNorm
from memdet.models.vitdet.pooler import Pooler
from memdet.models.vitdet.pyramid import Pyramid
from memdet.models.vitdet.roi_heads import ROIHeads
from memdet.models.vitdet.rpn import RPN
from memdet.models.vitdet.self_check import AttentionShape, checked_attention
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.models.vitdet.targets import Targets
from memdet.models.vitdet.weights import load_vitdet
from memdet.structures import Detections, Sample

PROPOSAL_CAPS, PROPOSALS_PER_DETECTION = ("pre_nms_topk", "post_nms_topk"), 2
ANCHOR_PERCENTILES = 2, 98
ANCHOR_SIZES = 12, 32  # under three cells of the finest level, most objects would fall to coarser ones
ANCHOR_RANGE = 16  # the coarsest level's anchors over the finest's


class ViTDet(DetectionModel):
    """Takes the fields of `ViTDetSpec` as keyword arguments."""

    family = "vitdet"
    free_on_resume = DetectionModel.free_on_resume | {*PROPOSAL_CAPS, "score_threshold", "nms_threshold", "drop_path"}

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.spec = ViTDetSpec.of(arguments)
        self.backbone = Pyramid(self.spec)
        self.proposal_generator = RPN(self.spec)
        self.roi_heads = ROIHeads(self.spec)

    @classmethod
    def adapt_to(cls, data: DataProfile, arguments: MutableMapping[str, Any], chosen: Set[str]) -> list[str]:
        if notes := super().adapt_to(data, arguments, chosen):
            for key in set(PROPOSAL_CAPS) & set(arguments) - chosen:
                least = PROPOSALS_PER_DETECTION * arguments["max_detections"]
                arguments[key] = [max(cap, least) for cap in arguments[key]]
        if arguments.get("anchor_size") != "auto" or not len(data.object_sides):
            return notes
        # The anchors start at the smallest objects, as far as they then still reach the largest.
        image_size = arguments.get("image_size", ViTDetSpec.image_size)
        small, large = image_size * np.percentile(np.asarray(data.object_sides), ANCHOR_PERCENTILES)
        arguments["anchor_size"] = round(float(np.clip(max(small, large / ANCHOR_RANGE), *ANCHOR_SIZES)))
        return [
            *notes,
            f"Most objects are {small:.0f} to {large:.0f} pixels across at this input size, "
            f"so the anchors start at {arguments['anchor_size']} (model.anchor_size).",
        ]

    @property
    def arguments(self) -> dict[str, Any]:
        return self.spec.plain()

    @property
    def predicts_masks(self) -> bool:
        return self.spec.masks

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        scale = self.spec.image_size / max(height, width)
        return max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)

    def largest_input(self) -> tuple[int, int]:
        return self.spec.image_size, self.spec.image_size

    def recomputable(self) -> list[str]:
        blocks = enumerate(self.backbone.net.blocks)
        trained = [f"block{index}" for index, block in blocks if next(block.parameters()).requires_grad]
        return [*trained, "pyramid", "box_head", *(["mask_head"] if self.spec.masks else [])]

    def depth_of(self, parameter_name: str) -> int | None:
        if block := re.match(r"backbone\.net\.blocks\.(\d+)\.", parameter_name):
            return int(block[1]) + 1
        return 0 if parameter_name.startswith("backbone.net.") else None

    def no_weight_decay(self) -> set[str]:
        return super().no_weight_decay() | {"backbone.net.pos_embed"}

    def static_module(self) -> nn.Module:
        return self.backbone

    def half_modules(self) -> list[nn.Module]:
        mask_head = self.roi_heads.mask_head  # whose predictor's rows are picked, and their gradients summed, in fp32
        layers = autocast_layers(self, but=[mask_head.predictor] if mask_head else [])
        return [*layers, *(module for module in self.modules() if isinstance(module, ChannelNorm))]

    def batch_key(self, sample: Sample) -> tuple[int, int]:
        return self.spec.padded_size(*(sample.canvas or sample.image.shape[1:]))

    def normalisers(self, samples: Sequence[Sample]) -> list[float]:
        # The published recipe has one image per GPU, so every loss is a mean over one image, averaged over the step.
        return [len(samples)]

    def losses(
        self, samples: Sequence[Sample], normalisers: Sequence[float], execution: Execution
    ) -> dict[str, Tensor]:
        like = self.backbone.net.pos_embed
        truth = Targets.of(samples, like, self.spec.balanced_sampling)
        images = [sample.image for sample in samples]
        pixels = normalised_batch(images, self.batch_key(samples[0]), like, self.spec.statistics)
        levels, tokens = self.backbone(pixels, execution, [sample.seed for sample in samples])
        anchors = self.proposal_generator.anchors(levels)
        losses = self.proposal_generator.losses(levels, torch.cat(anchors), truth, execution.target)
        proposals = self.proposal_generator.propose(levels, anchors, truth.limits, execution.target)
        pooler = Pooler(levels, self.spec.anchor_size, execution, tokens)
        losses |= self.roi_heads.losses(pooler, proposals, truth, execution)
        return {name: loss / normalisers[0] for name, loss in losses.items()}

    @torch.no_grad()
    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Detections]:
        return in_batches(lambda batch: self._detect(batch, execution), images, self._padded_size)

    def checked_target(self, target: DeviceProfile) -> DeviceProfile:
        spec, (height, width) = self.spec, self.spec.padded_size(*self.largest_input())
        grid, head_width = (height // PATCH, width // PATCH), spec.width // spec.heads
        windows = {spec.window_of(block) for block in range(spec.depth)}
        shapes = [AttentionShape(grid, window, spec.heads, head_width, spec.class_token) for window in windows]
        return checked_attention(target, self.device, shapes, self.training)

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        return load_vitdet(self, self.spec, source, classes, may_reset)

    def exporter(self) -> Exporter:
        from memdet.models.vitdet.export import ViTDetExporter

        return ViTDetExporter(self)

    def _padded_size(self, image: Tensor) -> tuple[int, int]:
        return self.spec.padded_size(*image.shape[1:])

    def _detect(self, images: Sequence[Tensor], execution: Execution) -> list[Detections]:
        like, rpn = self.backbone.net.pos_embed, self.proposal_generator
        pixels = normalised_batch(images, self._padded_size(images[0]), like, self.spec.statistics)
        levels, tokens = self.backbone(pixels, execution)
        limits = upload_as(box_limits(images), like)
        candidates = rpn.candidates(levels, anchors := rpn.anchors(levels))
        proposals = rpn.select(candidates, anchors, limits, execution.target)
        pooler = Pooler(levels, self.spec.anchor_size, execution, tokens)
        found = self.roi_heads.detect(pooler, proposals, limits, execution)
        finite = candidates[1].isfinite().all(1)  # topk ranks NaN first, so one anywhere on a level shows here
        return [replace(own, finite=flag & own.finite) for own, flag in zip(found, finite, strict=True)]
