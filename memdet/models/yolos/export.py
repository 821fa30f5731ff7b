"""YOLOS for onnxruntime and for transformers."""

import shutil
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import YolosImageProcessor

from memdet.execution import Execution
from memdet.models.exporting import Exporter, OnnxGraph
from memdet.models.inputs import PIXEL_MEAN, PIXEL_STD
from memdet.models.yolos.model import Yolos


class FamilyExporter(Exporter):
    library = "transformers"
    model: Yolos

    def onnx_graph(self, image: Tensor) -> OnnxGraph:
        # Stretched, never padded: the model would attend to the padding.
        return OnnxGraph(_Graph(self.model), {"image": image[None]}, {"resize": "stretch"})

    def write_for_library(self, folder: Path, classes: Sequence[str]) -> None:
        config = deepcopy(self.model.network.config)
        config.architectures = [type(self.model.network).__name__]
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
        config.save_pretrained(folder)

        tensors = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # else only its owner can read it

        short, long = self.model.largest_input()
        YolosImageProcessor(
            size={"shortest_edge": short, "longest_edge": long},
            image_mean=[round(value / 255, 6) for value in PIXEL_MEAN],
            image_std=[round(value / 255, 6) for value in PIXEL_STD],
        ).save_pretrained(folder)


class _Graph(nn.Module):
    def __init__(self, model: Yolos) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.model.detect([image[0]], Execution())
        return found.boxes, found.scores, found.classes
