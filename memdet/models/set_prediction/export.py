"""Exporting YOLOS, DETR and RF-DETR, for onnxruntime and for transformers."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.exporting import TRACED_SHAPE, Exporter, OnnxGraph, normalised
from memdet.models.set_prediction.detector import SetDetector


class SetExporter(Exporter):
    """A family's subclass names its image processor, and says how the sides of its input are rounded."""

    library = "transformers"
    # The part of an ONNX file's preprocessing rule that rounds the sides. None if the graph takes only one shape.
    rounding: ClassVar[dict[str, Any] | None] = None
    model: SetDetector

    def onnx_graph(self, size: tuple[int, int], fixed_shape: bool) -> OnnxGraph:
        preprocessing = self.fixed_preprocessing(size)
        if fixed_shape or self.rounding is None:
            image = torch.zeros(1, 3, *size, dtype=torch.uint8)
            return OnnxGraph(_Graph(self.model), {"image": image}, preprocessing, any_shape=False)

        short_side, long_side = self.model.largest_input()
        preprocessing.update(keep_aspect_within=None, shortest_side=short_side, longest_side=long_side, **self.rounding)
        image = torch.zeros(1, 3, *TRACED_SHAPE, dtype=torch.uint8)
        return OnnxGraph(_Graph(self.model), {"image": image}, preprocessing, any_shape=True)

    @property
    def side_rounding(self) -> int:
        if self.rounding is None:
            return super().side_rounding
        return max(self.rounding["multiple"] // 2, 1)

    @property
    def processor(self) -> str:
        """The class name of transformers' image processor."""
        raise NotImplementedError

    @property
    def resizing_may_differ(self) -> bool:
        """Whether the processor has to be taken even if it does not resize as `predict` does, for lack of another."""
        return False

    def library_size(self) -> dict[str, int]:
        """Return the image processor's `size`. Raise InputError if transformers cannot run this model."""
        short_side, long_side = self.model.largest_input()
        return {"shortest_edge": short_side, "longest_edge": long_side}

    def write_library_config(self, folder: Path, classes: Sequence[str]) -> None:
        import transformers

        processor = getattr(transformers, self.processor)(
            size=self.library_size(),
            do_normalize=True,
            image_mean=[round(value / 255, 9) for value in self.model.spec.pixel_mean],
            image_std=[round(value / 255, 9) for value in self.model.spec.pixel_std],
        )
        if not self.model.antialias:
            processor.antialias = False  # for memdet, when it loads the export
        processor.save_pretrained(folder)

        config = deepcopy(self.model.network.config)
        config.architectures = [type(self.model.network).__name__]
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
        config.save_pretrained(folder)


class _Graph(nn.Module):
    """What an ONNX file holds: it takes (B, 3, H, W) uint8 images, and returns their detections in pixels."""

    def __init__(self, model: SetDetector) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        _, _, height, width = image.shape
        found = self.model.best_detections(normalised(image, self.model.spec.statistics), Execution())
        boxes = found.corners * torch.tensor([width, height, width, height])
        if found.masks is None:
            return boxes, found.scores, found.classes
        return boxes, found.scores, found.classes, found.masks
