"""Turning an exported ONNX file into 8-bit integers, and measuring what that gains and costs.

This is onnxruntime's static quantisation. It runs the graph on some images to find the range of each layer's input,
which is called calibration. It writes the standard QuantizeLinear and DequantizeLinear operators around each layer,
and a runtime fuses those into an integer kernel.
"""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.errors import InputError
from memdet.evaluation.evaluate import predict_labelled, score_predicted
from memdet.evaluation.labelled import Labelled
from memdet.exporters.progress import stage
from memdet.inference.detector import Detector
from memdet.inference.onnx_model import OnnxModel
from memdet.inference.thresholds import Thresholds
from memdet.models.protocol import DetectionModel
from memdet.units import GIB, format_size

Feed = dict[str, NDArray[Any]]  # the inputs of one call of the graph

CALIBRATION_IMAGES = 32
MOST_CALIBRATION_FEEDS = 64  # a tiled image gives a feed for each tile
MOST_SCORED_IMAGES = 500
TIMED_FEEDS = 9
LAYERS = ["Conv", "Gemm", "MatMul"]
# Narrower layers are the first convolution and the heads' last layers. They take little time, and rounding them would
# round the pixels, the scores and the box coordinates themselves.
LEAST_CHANNELS = 64
LARGEST_WEIGHTS_BYTES = int(1.5 * GIB)  # beyond this, torch stores the weights in a file of their own
NOTABLE_AP_LOSS = 1.0
TASKS = {"bbox": "Box AP", "segm": "Mask AP", "obb": "Oriented box AP"}


@dataclass(frozen=True)
class Int8Data:
    calibration: Labelled  # the training images, if there are any
    scoring: Labelled  # the images that `eval` would score


def require_small_enough(model: DetectionModel) -> None:
    size_bytes = sum(parameter.nbytes for parameter in model.parameters())
    if size_bytes > LARGEST_WEIGHTS_BYTES:
        raise InputError(
            f"This model's weights take {format_size(size_bytes)}, and --int8 works on up to "
            f"{format_size(LARGEST_WEIGHTS_BYTES)}. Use --fp16, or a smaller preset."
        )


def quantise(path: Path, data: Int8Data) -> list[str]:
    """Replace the fp32 file at `path` with one in int8, and return sentences that compare the two."""
    calibration = _spread(data.calibration, CALIBRATION_IMAGES)
    scoring = _spread(data.scoring, MOST_SCORED_IMAGES)
    int8_path = path.with_name(f"int8-{path.name}")
    original = _detector_of(path)

    with stage(f"Calibrating on {len(calibration)} {calibration.split} images"):
        feeds = _feeds_for(original, calibration)
        _write_quantised(path, int8_path, feeds)
        quantised = _detector_of(int8_path)

    with stage(f"Scoring fp32 and int8 on {len(scoring)} {scoring.split} images"):
        fp32_scores = _scores(original, scoring)
        int8_scores = _scores(quantised, scoring)
        seconds = _median_seconds([_session_of(original), _session_of(quantised)], feeds[:TIMED_FEEDS])

    unit = "a tile" if original.predictor.tiling else "an image"
    notes = _describe_scores(fp32_scores, int8_scores, images=f"{len(scoring)} {scoring.split} images")
    notes.append(
        f"On this CPU, {unit} takes {1000 * seconds[0]:.0f} ms in fp32 and {1000 * seconds[1]:.0f} ms in int8, "
        f"which is {seconds[0] / seconds[1]:.1f} times the speed."
    )
    notes.append(
        f"The file has {format_size(int8_path.stat().st_size)}, in place of {format_size(path.stat().st_size)}."
    )
    del original, quantised  # Windows cannot replace a file that a session holds open
    os.replace(int8_path, path)
    return notes


def _detector_of(path: Path) -> Detector:
    """Open the file whatever the user has named it. `Detector.load` goes by the suffix."""
    model = OnnxModel(path)
    return Detector(model, model.description.classes, device="cpu")


def _spread(labelled: Labelled, most: int) -> Labelled:
    """Take at most so many images, evenly from the first to the last."""
    indices = np.linspace(0, len(labelled) - 1, min(most, len(labelled))).round().astype(int)
    return replace(labelled, records=labelled.records.select(indices))


def _scores(detector: Detector, labelled: Labelled) -> dict[str, float | None]:
    predicted = predict_labelled(detector, labelled, batch_size=1, on_image=lambda *_: None)
    return score_predicted(detector, predicted, Thresholds(detector.threshold)).scores


def _session_of(detector: Detector) -> Any:
    assert isinstance(detector.model, OnnxModel)
    return detector.model.session


class _RecordingSession:
    """Stands in for an onnxruntime session, and keeps a random sample of its inputs (reservoir sampling)."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.feeds: list[Feed] = []
        self._calls = 0
        self._rng = np.random.default_rng(0)

    def run(self, outputs: Any, feed: Feed) -> Any:
        self._calls += 1
        if len(self.feeds) < MOST_CALIBRATION_FEEDS:
            self.feeds.append(feed)
        else:
            place = self._rng.integers(self._calls)
            if place < MOST_CALIBRATION_FEEDS:
                self.feeds[place] = feed
        return self.session.run(outputs, feed)


def _feeds_for(detector: Detector, labelled: Labelled) -> list[Feed]:
    """Return the graph's inputs for these images, with the very resizing, padding and tiles that `predict` uses."""
    assert isinstance(detector.model, OnnxModel)
    recorder = _RecordingSession(detector.model.session)
    detector.model.session = recorder
    try:
        predict_labelled(detector, labelled, batch_size=1, on_image=lambda *_: None)
    finally:
        detector.model.session = recorder.session
    return recorder.feeds


def _write_quantised(source: Path, destination: Path, feeds: Sequence[Feed]) -> None:
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._feeds: Iterator[Feed] = iter(feeds)

        def get_next(self) -> Feed | None:
            return next(self._feeds, None)

    # This joins each MatMul and its bias into a Gemm. Done only when the file is loaded, it would come between the
    # layer and its DequantizeLinear, and the layer would run in fp32.
    quantization.quant_pre_process(source, destination, skip_symbolic_shape=True)
    quantization.quantize_static(
        destination,
        destination,
        Reader(),
        op_types_to_quantize=LAYERS,
        nodes_to_quantize=_wide_layers(onnx.load(destination).graph),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        reduce_range=True,  # weights of 7 bits, since the sums of 8-bit ones overflow on x86 CPUs without VNNI
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},  # their kernels can give fp32
    )

    # The quantiser signs the file as its own, and lists all of onnxruntime's operator sets.
    original = onnx.load(source)
    model = onnx.load(destination)
    model.producer_name = original.producer_name
    model.producer_version = original.producer_version
    del model.opset_import[:]
    model.opset_import.extend(original.opset_import)
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in original.metadata_props})
    onnx.save(model, destination)


def _wide_layers(graph: Any) -> list[str]:
    """Name the layers that have weights, and enough channels on both sides."""
    shapes = {weight.name: list(weight.dims) for weight in graph.initializer}
    names = []
    for node in graph.node:
        if node.op_type not in LAYERS or node.input[1] not in shapes:
            continue
        channels = shapes[node.input[1]][:2]  # a convolution's weight goes on with its kernel's height and width
        if len(channels) == 2 and min(channels) >= LEAST_CHANNELS:
            names.append(node.name)
    if not names:
        raise InputError(f"This model has no layer of {LEAST_CHANNELS} channels or more, so --int8 would gain nothing.")
    return names


def _median_seconds(sessions: Sequence[Any], feeds: Sequence[Feed]) -> list[float]:
    """Time one call of each session. They take turns, so that other work on the machine slows them alike."""
    seconds: list[list[float]] = [[] for _ in sessions]
    for feed in feeds:
        for session, timings in zip(sessions, seconds, strict=True):
            session.run(None, feed)  # not timed: the other session's threads go on spinning for a while
            started = time.perf_counter()
            session.run(None, feed)
            timings.append(time.perf_counter() - started)
    return [median(timings) for timings in seconds]


def _describe_scores(fp32: dict[str, float | None], int8: dict[str, float | None], images: str) -> list[str]:
    notes = []
    for task, title in TASKS.items():
        before = fp32.get(f"{task}/AP")
        after = int8.get(f"{task}/AP")
        if before is None or after is None:
            continue
        note = f"{title} on {images} is {before:.1f} in fp32 and {after:.1f} in int8."
        if before - after > NOTABLE_AP_LOSS:
            note += " If that loss is too much, export without --int8."
        notes.append(note)
    return notes
