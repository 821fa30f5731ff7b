"""An exported .onnx file in a model's place. All that it needs is in the file's metadata, as docs/export.md says."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor

from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.errors import ConfigError, DataError, InputError, MemdetError, WeightsError
from memdet.execution import DeviceProfile, Execution
from memdet.runs.description import RunDescription
from memdet.runs.migrate import unstated_arguments, unstated_rounding, upgrade_onnx_dataset
from memdet.runs.typed import as_typed
from memdet.structures import BoxMasks, ImageMasks, Instances, Sample, Size

PRODUCER = "memdet"
# Each of these is JSON.
METADATA = (
    "classes",
    "threshold",
    "preprocessing",
    "family",
    "pixels",
    "tiles",
    "scoring",
    "format_version",
    "masks_span",
)
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

logger = logging.getLogger(__name__)


def require_packages(*names: str) -> None:
    absent = [name for name in names if find_spec(name) is None]
    if absent:
        raise MemdetError(f"ONNX needs {', '.join(absent)} (memdet's extra `onnx`): pip install {' '.join(names)}")


class OnnxModel:
    """An ONNX file, with the members of a DetectionModel that a Predictor uses."""

    device = torch.device("cpu")  # of the tensors that go in and come out, wherever the file is run

    def __init__(self, path: Path, device: torch.device = device, may_use_cpu: bool = True) -> None:
        require_packages("onnx", "onnxruntime")
        self.path = path
        self.session = _open(path, device, may_use_cpu)
        stored = self.session.get_modelmeta()
        if stored.producer_name != PRODUCER:
            raise WeightsError(f"{path} was not written by `memdet export`, so its inputs and classes are unknown.")
        self._has_warned = False
        # A shape has a name in the place of a side that may vary.
        self._input_shapes = {item.name: item.shape for item in self.session.get_inputs()}
        self._output_shapes = {item.name: item.shape for item in self.session.get_outputs()}
        self.predicts_masks = "masks" in self._output_shapes
        try:
            self._takes_batches = len(self._output_shapes["scores"]) == 2
            texts = stored.custom_metadata_map
            self._read_metadata({name: json.loads(texts[name]) for name in METADATA if name in texts})
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise WeightsError(f"{path}: its metadata is damaged ({error!r}). Export it again.") from error

    def _read_metadata(self, about: dict[str, Any]) -> None:
        """Take every value, and try each out, so that a damaged file fails now and not at its first image."""
        self.threshold = float(about["threshold"])
        self._masks_span_image = about.get("masks_span") == "image"
        self._rule = about["preprocessing"]
        self.antialias = self._rule.get("antialias") is not False
        self._rounding = self._rule.get("keep_aspect_within", unstated_rounding(about["family"], self._rule))
        self.input_size(*self.largest_input())

        scoring = about.get("scoring", {})
        rows = self._output_shapes["scores"][0]
        self.arguments: dict[str, Any] = scoring.get("arguments") or unstated_arguments(self.path, rows)
        self.fingerprint = scoring.get("fingerprint")
        _require_types(about, self.arguments)

        dataset = scoring.get("dataset", {}) | about.get("pixels", {})
        upgrade_onnx_dataset(dataset, about.get("format_version", 1))
        DatasetOptions.of({name: value for name, value in dataset.items() if name in vars(DEFAULTS)})
        tiles = about.get("tiles", {})
        self.description = RunDescription(
            family=about["family"],
            arguments=self.arguments,
            classes=list(map(str, about["classes"])),
            image_side=tiles.get("image_side"),
            longest_object=tiles.get("longest_object"),
            config={"dataloader": {"dataset": dataset}, "train": {"tile_size": tiles.get("size")}},
        )

    def change(self, arguments: Mapping[str, Any]) -> None:
        """Take another least score, or fewer detections."""
        for name, value in arguments.items():
            if name == "max_detections":
                most = self.arguments[name]  # the file has no more rows
                is_valid = isinstance(value, int) and 0 <= value <= most
            else:
                most = 1
                is_valid = isinstance(value, Real) and 0 <= float(value) <= most
            if not is_valid:
                raise ConfigError(f"model.{name} is {value!r}, but for {self.path} it lies between 0 and {most}.")
        self.arguments |= arguments

    def checked_target(self, target: DeviceProfile) -> DeviceProfile:
        return Execution().target  # the file has its own precision

    def input_size(self, height: int, width: int) -> Size:
        """Return the size to which an image is resized, by the rule that the file states."""
        if self._rule["resize"] == "fit":
            size = self._fitted_size(height, width)
        elif "multiple" in self._rule:
            size = self._size_in_multiples(height, width)
        else:
            if self._rounding:
                self._require_own_proportions(height, width)
            size = np.array(self.largest_input())
        return max(int(size[0]), 1), max(int(size[1]), 1)

    def _fitted_size(self, height: int, width: int) -> NDArray[np.float64]:
        """Keep the proportions, and fit both the run's longest side and the file's input."""
        most_height, most_width = self.largest_input()
        scale = min(most_height / height, most_width / width, self._rule["longest_side"] / max(height, width))
        return np.floor(np.array([height, width]) * scale + 0.5)

    def _size_in_multiples(self, height: int, width: int) -> NDArray[np.float64]:
        """Bring the short side to its length, unless the long side would pass its limit, and round both."""
        shortest, longest, multiple = (self._rule[name] for name in ("shortest_side", "longest_side", "multiple"))
        sides = np.array([height, width])
        scale = min(shortest / sides.min(), longest / sides.max())
        size = (sides * scale / multiple).round().clip(1) * multiple
        if self._rule.get("long_side_rounding") == "down":
            size[sides.argmax()] = min(longest, shortest * sides.max() // sides.min())
        return size

    def _require_own_proportions(self, height: int, width: int) -> None:
        """Refuse an image that a file of fixed shape would stretch by more than the run's own rounding does.

        Padding is no way out: a model that was never shown any loses most of its AP.
        """
        own_height, own_width = self.largest_input()
        if abs(own_height * width - own_width * height) > self._rounding * max(height, width):
            raise DataError(
                f"{width}x{height} pixels would be stretched to fit {self.path}, which has a fixed shape, "
                f"{own_width}x{own_height}. Export the run again, without --fixed-shape or with such an --image."
            )

    def largest_input(self) -> Size:
        return self._rule["height"], self._rule["width"]

    def batch_key(self, sample: Sample) -> tuple[int, ...]:
        return tuple(sample.image.shape)

    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        self._warn_if_shrunk(images)
        least_score = self.arguments.get("score_threshold", 0)
        detections = []
        for rows in self.all_rows(images):
            is_faint = rows.scores <= least_score  # asked this way round, NaN stays, and is reported
            detections.append(rows[~is_faint][: self.arguments["max_detections"]])
        return detections

    def all_rows(self, images: Sequence[Tensor]) -> list[Instances]:
        """Run the file on resized images of one shape, and return every row, also those that hold no detection."""
        if not self._takes_batches:
            return [self._as_instances(self._run([image])) for image in images]
        outputs = self._run(images)
        results = []
        for index in range(len(images)):
            results.append(self._as_instances({name: output[index] for name, output in outputs.items()}))
        return results

    def _run(self, images: Sequence[Tensor]) -> dict[str, Tensor]:
        pixels = np.stack([image.numpy() for image in images])  # (B, 3, H, W)
        size = np.array(pixels.shape[2:], np.int64)
        padding = [(0, 0)] * 4
        for axis in (2, 3):
            fixed_side = self._input_shapes["image"][axis]
            if isinstance(fixed_side, int):
                padding[axis] = 0, fixed_side - pixels.shape[axis]
        if self._takes_batches:
            size = np.tile(size, (len(images), 1))
        inputs = {"image": np.pad(pixels, padding), "size": size}
        outputs = self.session.run(None, {name: inputs[name] for name in self._input_shapes})
        return dict(zip(self._output_shapes, map(torch.from_numpy, outputs), strict=True))

    def _as_instances(self, outputs: Mapping[str, Tensor]) -> Instances:
        found = Instances(outputs["boxes"], outputs["classes"], outputs["scores"], corners=outputs.get("corners"))
        if not self.predicts_masks:
            return found
        if self._masks_span_image:
            return replace(found, masks=ImageMasks(outputs["masks"]))
        return replace(found, masks=BoxMasks(outputs["masks"]))

    def _warn_if_shrunk(self, images: Sequence[Tensor]) -> None:
        if self._has_warned or self._rule["resize"] != "fit":
            return
        if any(max(image.shape[1:]) < self._rule["longest_side"] for image in images):
            self._has_warned = True
            height, width = self.largest_input()
            logger.warning(
                f"{self.path} has a fixed shape, {width}x{height}. Some images or tiles are shrunk further than in the "
                "run to fit it, which loses small objects. Export the run again, without --fixed-shape or with such "
                "an --image."
            )


def _require_types(about: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """Check the types of what is used later on, since the file may be anyone's."""
    as_typed(list[str], about["classes"])
    as_typed(dict[str, PositiveInt | None], about.get("tiles", {}))
    as_typed(dict[str, PositiveInt], {name: about["preprocessing"][name] for name in ("height", "width")})
    as_typed(dict[str, float], arguments)
    as_typed(dict[str, int], {"max_detections": arguments["max_detections"]})


def _open(path: Path, device: torch.device, may_use_cpu: bool) -> Any:
    """Return onnxruntime's session, on the card if that is asked for and this onnxruntime can use it."""
    import onnxruntime

    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    on_card = device.type == "cuda" and CUDA in onnxruntime.get_available_providers()
    if device.type == "cuda" and not (on_card or may_use_cpu):
        raise InputError("This onnxruntime has no CUDA. Install onnxruntime-gpu in its place, or use --device cpu.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors alone: it remarks on every fp16 constant that it cannot fold
    providers: list[Any] = [CPU]
    if on_card:
        providers.insert(0, (CUDA, {"device_id": device.index or 0}))
    try:
        return onnxruntime.InferenceSession(path, options, providers)
    except Exception as error:  # its errors share no base class
        raise WeightsError(f"{path} is damaged or was not copied whole: {error}") from error
