"""YOLOS: a plain ViT with learned detection tokens beside the patches. Each of those tokens ends as one query."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.inputs import PATCH
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import autocast_layers
from memdet.models.set_prediction.detector import SetDetector
from memdet.models.set_prediction.layers import in_full_precision
from memdet.models.yolos.network import HUB_NAMES, blocks_run_by, build_network
from memdet.models.yolos.spec import YolosSpec
from memdet.models.yolos.weights import load_yolos

EMBEDDING_TABLES = ("position_embeddings", "cls_token", "detection_tokens")  # the ends of their parameters' names


class Yolos(SetDetector):
    """Takes the fields of `YolosSpec` as keyword arguments."""

    family = "yolos"
    spec_type = YolosSpec
    title = "YOLOS"
    queries_argument = "detection_tokens"
    spec: YolosSpec

    def __init__(self, **arguments: Any) -> None:
        spec = YolosSpec.of(arguments)
        super().__init__(spec, build_network(spec), HUB_NAMES)

    def outputs(self, pixels: Tensor, execution: Execution, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """YOLOS has one set of queries."""
        vit = self.network.vit
        with blocks_run_by(execution, vit.encoder.layer, self.spec.detection_tokens):
            tokens = vit(pixels).last_hidden_state[None]  # (1, B, Q, C)
        logits = in_full_precision(self.network.class_labels_classifier, tokens)
        boxes = in_full_precision(self.network.bbox_predictor, tokens).sigmoid()
        return logits, boxes

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Scale the image as far as the caps on its two sides allow, and round both sides to whole patches."""
        short_cap, long_cap = self.largest_input()
        scale = min(short_cap / min(height, width), long_cap / max(height, width))
        return _whole_patches(height * scale), _whole_patches(width * scale)

    def largest_input(self) -> tuple[int, int]:
        long_side = self.spec.image_size // PATCH * PATCH
        short_side = _whole_patches(self.spec.short_side * self.spec.image_size)
        return min(short_side, long_side), long_side

    def recomputable(self) -> list[str]:
        """Name the trained blocks. A frozen block keeps nothing for backward."""
        blocks = self.network.vit.encoder.layer
        return [f"block{index}" for index, block in enumerate(blocks) if next(block.parameters()).requires_grad]

    def depth_of(self, parameter_name: str) -> int | None:
        if block := re.search(r"\.encoder\.layer\.(\d+)\.", parameter_name):
            return int(block[1]) + 1
        if "embeddings" in parameter_name:
            return 0
        return None

    def no_weight_decay(self) -> set[str]:
        tables = {name for name, _ in self.named_parameters() if name.endswith(EMBEDDING_TABLES)}
        return super().no_weight_decay() | tables

    def half_modules(self) -> list[nn.Module]:
        return autocast_layers(self, but=[self.network.class_labels_classifier, self.network.bbox_predictor])

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        return load_yolos(self, self.spec, source, classes, may_reset)


def _whole_patches(pixels: float) -> int:
    return max(round(pixels / PATCH), 1) * PATCH
