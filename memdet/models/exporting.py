"""What export knows about a model. Each family's `export` module has an `Exporter`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from memdet.execution import Execution
from memdet.models.protocol import DetectionModel
from memdet.structures import Detections


@dataclass(frozen=True)
class OnnxGraph:
    """A module of fixed shapes that returns boxes, scores, classes and perhaps masks, best first."""

    module: nn.Module
    inputs: dict[str, Tensor]  # for the image that it was made for
    preprocessing: dict[str, Any]  # how any image becomes those inputs
    translations: dict[Any, Any] = field(default_factory=dict)  # ONNX for operators that torch.onnx lacks


class Exporter(ABC):
    library: ClassVar[str]  # the other library that has this family

    def __init__(self, model: DetectionModel) -> None:
        self.model = model

    @abstractmethod
    def onnx_graph(self, image: Tensor) -> OnnxGraph:
        """Return the graph for images like this resized one, (3, height, width) uint8."""

    @abstractmethod
    def write_for_library(self, folder: Path, classes: Sequence[str]) -> None: ...

    def detect_all(self, image: Tensor) -> Detections:
        """Detect with no least score, so that even a weak model leaves something to compare an export with."""
        return self.model.detect([image], Execution())[0]


def exporter_of(model: DetectionModel) -> Exporter:
    return import_module(f"memdet.models.{model.family}.export").FamilyExporter(model)
