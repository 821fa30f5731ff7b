"""Exporting DETR."""

from typing import ClassVar

from memdet.errors import InputError
from memdet.models.detr.model import Detr
from memdet.models.exporting import exporter_for
from memdet.models.set_prediction.export import SetExporter


@exporter_for.register(Detr)
class DetrExporter(SetExporter):
    processor = "DetrImageProcessor"
    rounding: ClassVar = {"multiple": 1, "long_side_rounding": "down"}
    model: Detr

    def library_size(self) -> dict[str, int]:
        if self.model.spec.dilation:
            raise InputError(
                "This model has model.dilation=True, but transformers' own ResNet has no dilation. Use --format onnx."
            )
        return super().library_size()
