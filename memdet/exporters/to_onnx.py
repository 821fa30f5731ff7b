"""One ONNX file, with all that is needed to use it in its metadata."""

import json
from collections.abc import Mapping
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
from memdet.inference.onnx_model import PRODUCER, OnnxModel
from memdet.inference.prediction import resize_for_model
from memdet.models.exporting import Exporter, OnnxGraph
from memdet.structures.masks import MASK_THRESHOLD

OPSET = 18
PACKAGES = ("onnx", "onnxscript", "onnxruntime")
PIXELS = dict(
    layout="NCHW", dtype="uint8", channels="RGB", normalisation="in the graph", interpolation="Pillow bilinear"
)
OUTPUTS = {
    "boxes": "x0, y0, x1, y1 in the resized image's pixels",
    "scores": "best first; 0 in a row that holds no detection",
    "classes": "indices into the metadata's classes",
    "masks": f"probabilities, each spanning its box; stretch over the box and keep what is at least {MASK_THRESHOLD}",
}
OTHER_SHAPES = (600, 600), (640, 360), (300, 640)  # to which the check's image is stretched, as height and width


@dataclass(frozen=True)
class Options:
    fixed_shape: bool = False
    dynamic_batch: bool = False
    fp16: bool = False


def files_of(path: Path) -> list[Path]:
    return [path, path.with_name(f"{path.name}.data")]  # weights beyond protobuf's 2 GiB go into the second


def write(
    exporter: Exporter, path: Path, about: Mapping[str, Any], image: NDArray[np.uint8], options: Options
) -> list[str]:
    """Write the graph with `about` in its metadata, check it on the image, and return notes for the user."""
    model = exporter.model
    graph = exporter.onnx_graph(model.input_size(*image.shape[:2]), options.fixed_shape)
    if options.dynamic_batch and not graph.any_batch:
        raise InputError(f"A {model.family} model is exported for one image at a time. Leave out --dynamic-batch.")
    outputs = dict(list(OUTPUTS.items())[: 4 if model.predicts_masks else 3])
    rule = graph.preprocessing
    _save(graph, path, {**about, "preprocessing": rule | PIXELS, "outputs": outputs, "family": model.family}, options)
    written, looseness = OnnxModel(path), FP16_LOOSENESS if options.fp16 else 1

    def check(*images: NDArray[np.uint8]) -> str:
        size, agreements = images[0].shape[:2], []
        rows = written.all_rows([resize_for_model(image, written.input_size(*size)) for image in images])
        for image, found in zip(images, rows, strict=True):
            exported = found[found.scores > 0]
            source = exporter.detect_all(resize_for_model(image, model.input_size(*size)))
            agreements.append(require_agreement(source, exported, "onnxruntime", looseness=looseness))
        return agreements[0]

    notes = [check(image)]
    if options.dynamic_batch:
        check(image[:, ::-1], image, image[::-1])
        notes.append("It takes batches of any size, and also agrees on one of three images.")
    if not graph.any_shape:
        return [*notes, f"Its input is fixed at {rule['width']}x{rule['height']} (width x height)."]
    for shape in OTHER_SHAPES:
        check(resize_for_model(image, shape).permute(1, 2, 0).numpy())
    return [*notes, "It takes images of any shape, and also agrees on a square, a tall and a wide one."]


class _OneImage(nn.Module):
    """A graph with no batch axis on `size` or the outputs."""

    def __init__(self, batched: nn.Module) -> None:
        super().__init__()
        self.batched = batched

    def forward(self, image: Tensor, size: Tensor | None = None) -> tuple[Tensor, ...]:
        return tuple(output[0] for output in self.batched(image, *([] if size is None else [size[None]])))


def _save(graph: OnnxGraph, path: Path, metadata: Mapping[str, Any], options: Options) -> None:
    from memdet.exporters import onnx_passes  # needs onnxscript

    image, *sizes = graph.inputs.values()
    batch = {0: "batch"} if options.dynamic_batch else {}
    # onnxruntime takes axes of one name to have one length, and shares their memory.
    sides = {2: "padded_height", 3: "padded_width"} if graph.pad_to_multiple else {2: "height", 3: "width"}
    axes = batch | (sides if graph.any_shape else {})
    if batch:  # of two, since a trace takes 1 for a constant
        module, inputs = graph.module, [torch.cat([tensor, tensor]) for tensor in (image, *sizes)]
    else:
        module, inputs = _OneImage(graph.module), [image, *(size[0] for size in sizes)]
    with torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs),
            input_names=list(graph.inputs),
            output_names=list(metadata["outputs"]),
            dynamic_shapes=(axes, *[batch or None] * len(sizes)) if axes else None,
            opset_version=OPSET,
            custom_translation_table=graph.translations,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model
    if graph.pad_to_multiple:
        onnx_passes.pad_first(model.graph, graph.pad_to_multiple)
    for output in model.graph.outputs:  # else its name is a formula of some hundred letters
        if output.shape is not None and not isinstance(output.shape[len(batch)], int):
            output.shape = output.shape.copy()
            output.shape[len(batch)] = "detections"
    if options.fp16:
        onnx_passes.multiply_in_fp16(model.graph)
    onnx_passes.keep_to_tensorrt(model.graph)
    model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    model.producer_name, model.producer_version = PRODUCER, __version__
    for node in model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)
