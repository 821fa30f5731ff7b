"""What export knows about a model. A family registers its own `Exporter` with `exporter_for`, beside its model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from memdet.errors import MemdetError
from memdet.execution import Execution
from memdet.models.inputs import Statistics
from memdet.models.pretrained.loading import family_class_of
from memdet.models.protocol import DetectionModel
from memdet.structures import BoxMasks, Instances

# What a graph for any shape is traced with: sides that differ, and that no stride brings down to 1.
TRACED_SHAPE = 224, 352
USUAL_ROUNDING = 32  # many detectors round both sides of their input to a multiple of this


@dataclass(frozen=True)
class OnnxGraph:
    """A module that takes `image`, (B, 3, H, W) uint8, and returns boxes, (B, N, 4), scores, classes and any masks."""

    module: nn.Module
    inputs: dict[str, Tensor]  # to trace it with; each is a batch of one
    preprocessing: dict[str, Any]  # how any image becomes the inputs, as docs/export.md describes
    any_shape: bool = False
    pad_to_multiple: int = 0  # if not 0, the file first cuts or pads `image` to the input `size`, rounded up to this
    translations: dict[Any, Any] = field(default_factory=dict)  # ONNX for operators that torch.onnx lacks
    any_batch: bool = True


class Exporter:
    """Exports one model. This base class traces `detect`, for ONNX at one input size and one image at a time."""

    library: ClassVar[str | None] = None  # `transformers` or `detectron2`, if that has this family

    def __init__(self, model: DetectionModel) -> None:
        self.model = model

    def onnx_graph(self, size: tuple[int, int], fixed_shape: bool) -> OnnxGraph:
        """Return the graph for resized images of this height and width, and unless `fixed_shape`, for all others."""
        image = torch.zeros(1, 3, *size, dtype=torch.uint8)
        return OnnxGraph(_Detect(self.model), {"image": image}, self.fixed_preprocessing(size), any_batch=False)

    @property
    def side_rounding(self) -> int:
        """The most pixels by which `input_size` moves a side from the image's own proportions."""
        return USUAL_ROUNDING

    def fixed_preprocessing(self, size: tuple[int, int]) -> dict[str, Any]:
        """Return the rule for a graph of one size. It takes other proportions only if the model is used to that."""
        stretches = self.model.input_size(1000, 2000) == self.model.input_size(2000, 1000)
        rounding = None if stretches else self.side_rounding
        return dict(height=size[0], width=size[1], resize="stretch", keep_aspect_within=rounding)

    def write_library_config(self, folder: Path, classes: Sequence[str]) -> None:
        """Write the text files with which `library` builds a model that takes `library_tensors`."""
        raise NotImplementedError

    def library_tensors(self) -> dict[str, Tensor]:
        """Return the weights that `library` is given."""
        return {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}

    def detect_all(self, image: Tensor) -> Instances:
        """Detect with no score threshold, so that even a weak model leaves something to compare an export with."""
        return self.model.detect([image], Execution())[0]


@singledispatch
def exporter_for(model: DetectionModel) -> Exporter:
    """Return the exporter that is registered for the model's class, or for its nearest base class."""
    return Exporter(model)


def onnx_exporter_for(model: DetectionModel) -> Exporter:
    """A family's graph repeats the family's `detect`. So a subclass that has its own gets that one traced instead."""
    family_class = family_class_of(model)
    if family_class is None or type(model).detect is family_class.detect:
        return exporter_for(model)
    has_own_exporter = exporter_for.dispatch(type(model)) is not exporter_for.dispatch(family_class)
    if has_own_exporter:
        return exporter_for(model)
    return Exporter(model)


class _Detect(nn.Module):
    """A model's `detect`, for a batch of one image, with tensors in and out."""

    def __init__(self, model: DetectionModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        (found,) = self.model.detect([image[0]], Execution())
        if found.masks is not None and not isinstance(found.masks, BoxMasks):
            raise MemdetError("A traced `detect` can export only masks that span their boxes (BoxMasks).")
        masks = None if found.masks is None else found.masks.probabilities
        outputs = found.boxes, found.scores, found.classes, masks, found.corners
        best_first = found.scores.argsort(descending=True)
        return tuple(output[best_first][None] for output in outputs if output is not None)


def normalised(image: Tensor, statistics: Statistics) -> Tensor:
    """Do what `normalised_batch` does to a graph's input, (B, 3, H, W), whose sides may be symbols."""
    mean, std = (torch.tensor(values, dtype=torch.float32)[:, None, None] for values in statistics)
    return (image.float() - mean) / std
