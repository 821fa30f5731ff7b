"""Exporting RF-DETR."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from memdet.errors import InputError
from memdet.models.exporting import exporter_for
from memdet.models.pretrained.rfdetr_package import BACKGROUND
from memdet.models.rfdetr.model import RfDetr
from memdet.models.set_prediction.export import SetExporter

NEVER = -1e4  # a logit whose sigmoid is exactly 0


@exporter_for.register(RfDetr)
class RfDetrExporter(SetExporter):
    model: RfDetr

    @property
    def processor(self) -> str:
        # RF-DETR's own processor shrinks without antialiasing, unlike memdet's training. RT-DETR's antialiases, and
        # ranks detections the same way, but knows no masks.
        if self.model.spec.masks or not self.model.antialias:
            return "RfDetrImageProcessor"
        return "RTDetrImageProcessor"

    @property
    def resizing_may_differ(self) -> bool:
        return self.model.spec.masks or not self.model.antialias

    @property
    def side_rounding(self) -> int:
        return self.model.spec.multiple // 2

    def library_size(self) -> dict[str, int]:
        spec = self.model.spec
        if spec.keep_aspect:
            raise InputError(
                "This model has model.keep_aspect=True, but transformers runs RF-DETR correctly only on squares. "
                "Use --format onnx."
            )
        height, width = self.model.largest_input()
        patches = height * width // spec.patch_size**2
        if patches < spec.queries:
            raise InputError(
                f"transformers needs a patch for each of the {spec.queries} queries, and this model's input has "
                f"only {patches}. Use --format onnx."
            )
        return {"height": height, "width": width}

    def write_library_config(self, folder: Path, classes: Sequence[str]) -> None:
        if self.model.spec.background_row:
            classes = [*classes, BACKGROUND]
        super().write_library_config(folder, classes)

    def library_tensors(self) -> dict[str, Tensor]:
        tensors = super().library_tensors()
        if self.model.spec.background_row:  # transformers would report it as a class, unless it never scores
            bias = tensors["class_embed.bias"]
            tensors["class_embed.bias"] = torch.cat([bias[:-1], torch.tensor([NEVER])])
        return tensors
