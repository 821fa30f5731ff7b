"""ViTDet for onnxruntime and for detectron2."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from memdet.models.exporting import Exporter, OnnxGraph
from memdet.models.vitdet.export_config import CHECKPOINT_FILE, lazy_config
from memdet.models.vitdet.model import ViTDet
from memdet.structures import Detections


class FamilyExporter(Exporter):
    library = "detectron2"
    model: ViTDet

    def onnx_graph(self, image: Tensor) -> OnnxGraph:
        from memdet.models.vitdet.export_graph import TRANSLATIONS, FixedShapeViTDet  # needs onnxscript

        _, height, width = image.shape
        full_height, full_width = self.model.spec.padded_size(height, width)
        inputs = {
            "image": F.pad(image, (0, full_width - width, 0, full_height - height))[None],
            "size": torch.tensor([height, width]),
        }
        preprocessing = {"resize": "fit", "longest_side": self.model.spec.image_size, "pad": "bottom and right"}
        return OnnxGraph(FixedShapeViTDet(self.model), inputs, preprocessing, TRANSLATIONS)

    def write_for_library(self, folder: Path, classes: Sequence[str]) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        torch.save({"model": tensors}, folder / CHECKPOINT_FILE)
        (folder / "config.py").write_text(lazy_config(self.model.spec, classes), encoding="utf-8")

    def detect_all(self, image: Tensor) -> Detections:
        heads = self.model.roi_heads
        heads.spec = replace(self.model.spec, score_threshold=0)
        try:
            return super().detect_all(image)
        finally:
            heads.spec = self.model.spec
