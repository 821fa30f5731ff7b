"""DETR: a ResNet, a transformer encoder over its last feature map, and a decoder that turns queries into objects."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.detr import network as layers
from memdet.models.detr.spec import DetrSpec
from memdet.models.detr.weights import load_detr
from memdet.models.pretrained.sources import Pretrained
from memdet.models.protocol import autocast_layers
from memdet.models.set_prediction.detector import SetDetector
from memdet.models.set_prediction.layers import in_full_precision


class Detr(SetDetector):
    """Takes the fields of `DetrSpec` as keyword arguments. For `train.freeze_blocks`, a block is a ResNet stage."""

    family = "detr"
    spec_type = DetrSpec
    title = "DETR"
    has_vit = False
    spec: DetrSpec

    def __init__(self, **arguments: Any) -> None:
        spec = DetrSpec.of(arguments)
        super().__init__(spec, layers.build_network(spec), layers.HUB_NAMES)

    def outputs(self, pixels: Tensor, execution: Execution, *constants: Tensor) -> tuple[Tensor, Tensor]:
        """In training, every decoder layer gives a set. Otherwise only the last one does."""
        model = self.network.model

        features = layers.stem(layers.resnet_of(self.network).embedder, pixels)
        residual_block = execution.target.kernel(layers.residual_block)
        for index, block in enumerate(self._residual_blocks):
            features = execution.run(f"block{index}", residual_block, block, features)

        _, _, height, width = features.shape
        memory = model.input_projection(features).flatten(2).mT  # (B, height × width, C)
        positions = layers.grid_positions(height, width, self.spec.width, pixels)
        encoder_layer = execution.target.kernel(layers.encoder_layer)
        for index, layer in enumerate(model.encoder.layers):
            memory = execution.run(f"encoder{index}", encoder_layer, layer, memory, positions)

        keys = memory + positions
        queries = model.query_position_embeddings.weight  # (Q, C)
        batch_size = pixels.shape[0]  # len() would fix the batch size of an export
        tokens = queries.new_zeros(batch_size, *queries.shape)
        after_each_layer = []
        for index, layer in enumerate(model.decoder.layers):
            tokens = execution.run(f"decoder{index}", layers.decoder_layer, layer, tokens, queries, keys, memory)
            after_each_layer.append(tokens)
        if not self.training:
            after_each_layer = after_each_layer[-1:]

        tokens = model.decoder.layernorm(torch.stack(after_each_layer))  # (S, B, Q, C)
        logits = in_full_precision(self.network.class_labels_classifier, tokens)
        boxes = in_full_precision(self.network.bbox_predictor, tokens).sigmoid()
        return logits, boxes

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Scale the image as far as the caps on its two sides allow. Round as transformers' image processor does."""
        short_cap, long_cap = self.largest_input()
        short, long = sorted((height, width))
        new_short = min(short_cap, max(round(long_cap * short / long), 1))
        new_long = min(long_cap, short_cap * long // short)
        if height <= width:
            return new_short, new_long
        return new_long, new_short

    def largest_input(self) -> tuple[int, int]:
        short_side = max(round(self.spec.short_side * self.spec.image_size), 1)
        return short_side, self.spec.image_size

    def recomputable(self) -> list[str]:
        parts = []
        for index, block in enumerate(self._residual_blocks):
            if next(block.parameters()).requires_grad:  # a frozen block keeps nothing for backward
                parts.append(f"block{index}")
        parts += [f"encoder{index}" for index in range(self.spec.depth)]
        parts += [f"decoder{index}" for index in range(self.spec.decoder_layers)]
        return parts

    def depth_of(self, parameter_name: str) -> int | None:
        if stage := re.search(r"\.stages\.(\d+)\.", parameter_name):
            return int(stage[1]) + 1
        if ".embedder." in parameter_name:
            return 0
        return None

    def half_modules(self) -> list[nn.Module]:
        # The ResNet's kernels are multiplied by their norms' scales in fp32, and only then cast.
        resnet = layers.resnet_of(self.network)
        return autocast_layers(self, but=[resnet, self.network.class_labels_classifier, self.network.bbox_predictor])

    def load_pretrained(self, source: str | Pretrained, classes: Sequence[str], may_reset: bool = True) -> list[str]:
        return load_detr(self, self.spec, source, classes, may_reset)

    @property
    def _residual_blocks(self) -> list[nn.Module]:
        stages = layers.resnet_of(self.network).encoder.stages
        return [block for stage in stages for block in stage.layers]
