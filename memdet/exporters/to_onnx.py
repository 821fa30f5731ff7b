"""One ONNX file, with all that is needed to use it in its metadata."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from memdet import __version__
from memdet.errors import InputError
from memdet.exporters.comparison import FP16_LOOSENESS, require_agreement
from memdet.exporters.progress import stage
from memdet.inference.onnx_model import PRODUCER, OnnxModel
from memdet.inference.prediction import resize_for_model
from memdet.models.exporting import Exporter, OnnxGraph
from memdet.models.protocol import DetectionModel
from memdet.models.registry import MODELS
from memdet.structures import ImageMasks, Instances
from memdet.structures.masks import MASK_THRESHOLD

OPSET = 18
PACKAGES = ("onnx", "onnxscript", "onnxruntime")
PIXELS = dict(
    layout="NCHW", dtype="uint8", channels="RGB", normalisation="in the graph", interpolation="Pillow bilinear"
)
WITHOUT_ANTIALIASING = dict(interpolation="bilinear, without antialiasing", antialias=False)
OUTPUTS = {
    "boxes": "x0, y0, x1, y1 in the resized image's pixels",
    "scores": "best first; 0 in a row that holds no detection",
    "classes": "indices into the metadata's classes",
}
BOX_MASKS = f"probabilities, each spanning its box; stretch over the box and keep what is at least {MASK_THRESHOLD}"
IMAGE_MASKS = "logits, each spanning the resized image; stretch over the image and keep what is above 0"
CORNERS = "x and y of an oriented box's four corners, in order round it; `boxes` is then its upright hull"
OTHER_SHAPES = (600, 600), (640, 360), (300, 640)  # to which the check's image is stretched, as height and width


@dataclass(frozen=True)
class Options:
    fixed_shape: bool = False
    dynamic_batch: bool = False
    fp16: bool = False
    int8: bool = False  # `int8.py` sees to this, once the file is written in fp32


def files_of(path: Path) -> list[Path]:
    return [path, path.with_name(f"{path.name}.data")]  # weights beyond protobuf's 2 GiB go into the second


def write(
    exporter: Exporter, path: Path, about: Mapping[str, Any], image: NDArray[np.uint8], options: Options
) -> list[str]:
    """Write the graph with `about` in its metadata, check it on the image, and return notes for the user."""
    model = exporter.model
    input_size = model.input_size(*image.shape[:2])
    graph = exporter.onnx_graph(input_size, options.fixed_shape)
    if options.dynamic_batch and not graph.any_batch:
        raise InputError("This model is exported for one image at a time. Leave out --dynamic-batch.")

    with stage("Tracing the model, which can take some minutes"):
        example = exporter.detect_all(resize_for_model(image, input_size))
        preprocessing = graph.preprocessing | PIXELS
        if not model.antialias:
            preprocessing |= WITHOUT_ANTIALIASING
        metadata = {
            **about,
            **_describe_outputs(example),
            "preprocessing": preprocessing,
            "family": model.family or MODELS.name_of(type(model)) or "",
        }
        with _explaining_failure(model):
            program = _trace(graph, list(metadata["outputs"]), options.dynamic_batch)
        _finish(program.model, graph, metadata, options)
        program.save(path)

    with stage("Checking the file against the model"):
        return _check(exporter, OnnxModel(path), graph, image, options)


@contextmanager
def _explaining_failure(model: DetectionModel) -> Iterator[None]:
    """memdet's own models are written to be traced. Another's code may not be, which is no fault of memdet's."""
    if not model.has_outside_code:
        yield
        return
    try:
        with redirect_stderr(io.StringIO()):  # where torch prints the whole of an unfinished graph
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{type(model).__name__} cannot be exported to ONNX, since PyTorch cannot trace its code: {cause}. "
            "The usual reason is a branch or a size that depends on a tensor's values."
        ) from error


def _describe_outputs(example: Instances) -> dict[str, Any]:
    """Return the metadata that names a graph's outputs, in their order, for a model that gives such detections."""
    outputs = dict(OUTPUTS)
    metadata: dict[str, Any] = {"outputs": outputs}
    if isinstance(example.masks, ImageMasks):
        outputs["masks"] = IMAGE_MASKS
        metadata["masks_span"] = "image"
    elif example.masks is not None:
        outputs["masks"] = BOX_MASKS
    if example.corners is not None:
        outputs["corners"] = CORNERS
    return metadata


def _check(
    exporter: Exporter, written: OnnxModel, graph: OnnxGraph, image: NDArray[np.uint8], options: Options
) -> list[str]:
    """Compare the file with the model, on the image and on whatever other batches and shapes the file takes."""
    looseness = FP16_LOOSENESS if options.fp16 else 1

    def compare(*photos: NDArray[np.uint8]) -> str:
        size = photos[0].shape[:2]
        rows = written.all_rows([resize_for_model(photo, written.input_size(*size)) for photo in photos])
        agreements = []
        for photo, found in zip(photos, rows, strict=True):
            source = exporter.detect_all(resize_for_model(photo, exporter.model.input_size(*size)))
            exported = found[found.scores > 0]
            agreements.append(require_agreement(source, exported, "onnxruntime", looseness=looseness))
        return agreements[0]

    notes = [compare(image)]
    if options.dynamic_batch:
        compare(image[:, ::-1], image, image[::-1])
        notes.append("It takes batches of any size, and also agrees on a batch of three images.")
    if graph.any_shape:
        for shape in OTHER_SHAPES:
            compare(resize_for_model(image, shape).permute(1, 2, 0).numpy())
        notes.append("It takes images of any shape, and also agrees on a square, a tall and a wide one.")
    else:
        rule = graph.preprocessing
        notes.append(f"Its input is fixed at {rule['width']}x{rule['height']} (width x height).")
    return notes


class _OneImage(nn.Module):
    """A graph with no batch axis on `size` or the outputs."""

    def __init__(self, batched: nn.Module) -> None:
        super().__init__()
        self.batched = batched

    def forward(self, image: Tensor, size: Tensor | None = None) -> tuple[Tensor, ...]:
        if size is None:
            outputs = self.batched(image)
        else:
            outputs = self.batched(image, size[None])
        return tuple(output[0] for output in outputs)


def _trace(graph: OnnxGraph, output_names: list[str], dynamic_batch: bool) -> torch.onnx.ONNXProgram:
    image, *sizes = graph.inputs.values()  # only a model that pads has a `size`
    if dynamic_batch:
        module = graph.module
        inputs = [torch.cat([tensor, tensor]) for tensor in (image, *sizes)]  # a trace takes 1 for a constant
    else:
        module = _OneImage(graph.module)
        inputs = [image, *(size[0] for size in sizes)]

    with torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs),
            input_names=list(graph.inputs),
            output_names=output_names,
            dynamic_shapes=_dynamic_axes(graph, dynamic_batch),
            opset_version=OPSET,
            custom_translation_table=graph.translations,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program


def _dynamic_axes(graph: OnnxGraph, dynamic_batch: bool) -> tuple[dict[int, str] | None, ...] | None:
    """Name each input's axes whose length may vary, or return None if there are none."""
    image_axes = {}
    size_axes = None
    if dynamic_batch:
        image_axes[0] = "batch"
        size_axes = {0: "batch"}
    if graph.any_shape and graph.pad_to_multiple:
        # Not named as the file's own input will be: onnxruntime takes axes of one name to have one length.
        image_axes |= {2: "padded_height", 3: "padded_width"}
    elif graph.any_shape:
        image_axes |= {2: "height", 3: "width"}
    if not image_axes:
        return None
    return image_axes, *[size_axes] * (len(graph.inputs) - 1)


def _finish(model: Any, graph: OnnxGraph, metadata: Mapping[str, Any], options: Options) -> None:
    """Make the changes to the traced ONNX `model` that a trace cannot express, and add the metadata."""
    from memdet.exporters import onnx_passes  # needs onnxscript

    if graph.pad_to_multiple:
        onnx_passes.pad_first(model.graph, graph.pad_to_multiple)
    row_axis = 1 if options.dynamic_batch else 0
    for output in model.graph.outputs:  # else that axis is named by a formula of some hundred letters
        if output.shape is not None and not isinstance(output.shape[row_axis], int):
            output.shape = output.shape.copy()
            output.shape[row_axis] = "detections"
    if options.fp16:
        onnx_passes.multiply_in_fp16(model.graph)
    onnx_passes.keep_to_tensorrt(model.graph)

    model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    model.producer_name = PRODUCER
    model.producer_version = __version__
    for node in model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
