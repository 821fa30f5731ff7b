"""An exported .onnx file in a model's place. All that it needs is in the file's metadata, as docs/export.md says."""

import json
import logging
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.errors import ConfigError, DataError, InputError, MemdetError, WeightsError
from memdet.execution import DeviceProfile, Execution
from memdet.runs.description import RunDescription
from memdet.runs.migrate import unstated_arguments, unstated_rounding, upgrade_onnx_dataset
from memdet.runs.typed import as_typed
from memdet.structures import BoxMasks, ImageMasks, Instances, Sample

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
    if absent := [name for name in names if find_spec(name) is None]:
        raise MemdetError(f"ONNX needs {', '.join(absent)} (memdet's extra `onnx`): pip install {' '.join(names)}")


class OnnxModel:
    """Has what a Predictor uses of a model."""

    device = torch.device("cpu")  # of the tensors that go in and come out

    def __init__(self, path: Path, device: torch.device = device, may_use_cpu: bool = True) -> None:
        require_packages("onnx", "onnxruntime")
        self.path, self.session = path, _open(path, device, may_use_cpu)
        stored = self.session.get_modelmeta()
        if stored.producer_name != PRODUCER:
            raise WeightsError(f"{path} was not written by `memdet export`, so its inputs and classes are unknown.")
        self._has_warned = False
        self._inputs = {item.name: item.shape for item in self.session.get_inputs()}
        outputs = self.session.get_outputs()
        self._takes_batches, self.predicts_masks = len(outputs[1].shape) == 2, len(outputs) == 4
        try:
            about = {name: json.loads(text) for name, text in stored.custom_metadata_map.items() if name in METADATA}
            self._rule, self.threshold = about["preprocessing"], float(about["threshold"])
            self.antialias = self._rule.get("antialias") is not False
            self._masks_span_image = about.get("masks_span") == "image"
            self._rounding = self._rule.get("keep_aspect_within", unstated_rounding(about["family"], self._rule))
            self.input_size(*self.largest_input())
            scoring, tiles = about.get("scoring", {}), about.get("tiles", {})
            self.arguments: dict[str, Any] = scoring.get("arguments") or unstated_arguments(path, outputs[1].shape[0])
            self.fingerprint = scoring.get("fingerprint")
            _require_types(about, self.arguments)
            dataset = scoring.get("dataset", {}) | about.get("pixels", {})
            upgrade_onnx_dataset(dataset, about.get("format_version", 1))
            self.description = RunDescription(
                family=about["family"],
                arguments=self.arguments,
                classes=list(map(str, about["classes"])),
                **{name: tiles.get(name) for name in ("image_side", "longest_object")},
                config={"dataloader": {"dataset": dataset}, "train": {"tile_size": tiles.get("size")}},
            )
            DatasetOptions.of({name: value for name, value in dataset.items() if name in vars(DEFAULTS)})
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise WeightsError(f"{path}: its metadata is damaged ({error!r}). Export it again.") from error

    def change(self, arguments: Mapping[str, Any]) -> None:
        """Take another least score, or fewer detections."""
        for name, value in arguments.items():
            kind, most = (int, self.arguments[name]) if name == "max_detections" else (Real, 1)
            if not isinstance(value, kind) or not 0 <= float(value) <= most:
                raise ConfigError(f"model.{name} is {value!r}, but for {self.path} it lies between 0 and {most}.")
        self.arguments |= arguments

    def checked_target(self, target: DeviceProfile) -> DeviceProfile:
        return Execution().target  # the file has its own precision

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        rule, sides = self._rule, np.array([height, width])
        size = np.array(self.largest_input())
        if rule["resize"] == "fit":
            size = sides * min(*size / sides, rule["longest_side"] / sides.max()) + 0.5
        elif "multiple" in rule:
            scale = min(rule["shortest_side"] / sides.min(), rule["longest_side"] / sides.max())
            size = (sides * scale / rule["multiple"]).round().clip(1) * rule["multiple"]
            if rule.get("long_side_rounding") == "down":
                size[sides.argmax()] = min(rule["longest_side"], rule["shortest_side"] * sides.max() // sides.min())
        elif self._rounding:
            self._require_own_proportions(height, width)
        return max(int(size[0]), 1), max(int(size[1]), 1)

    def _require_own_proportions(self, height: int, width: int) -> None:
        """The run scales one side exactly and rounds the other. No image is stretched further than that.

        Padding is no way out: a model that was never shown any loses most of its AP.
        """
        own_height, own_width = self.largest_input()
        if abs(own_height * width - own_width * height) > self._rounding * max(height, width):
            raise DataError(
                f"{width}x{height} pixels would be stretched to fit {self.path}, which has a fixed shape, "
                f"{own_width}x{own_height}. Export the run again, without --fixed-shape or with such an --image."
            )

    def largest_input(self) -> tuple[int, int]:
        return self._rule["height"], self._rule["width"]

    def batch_key(self, sample: Sample) -> tuple[int, ...]:
        return tuple(sample.image.shape)

    def detect(self, images: Sequence[Tensor], execution: Execution) -> list[Instances]:
        self._warn_if_shrunk(images)
        least, most = self.arguments.get("score_threshold", 0), self.arguments["max_detections"]
        rows = [(found, (~(found.scores <= least)).nonzero()[:most, 0]) for found in self.all_rows(images)]  # NaN stays
        return [found[kept] for found, kept in rows]

    def all_rows(self, images: Sequence[Tensor]) -> list[Instances]:
        """Run the file on resized images of one shape."""
        if len(images) > 1 and not self._takes_batches:
            return [found for image in images for found in self.all_rows([image])]
        pixels, size = np.stack([image.numpy() for image in images]), np.array(images[0].shape[1:], np.int64)
        sides = zip(self._inputs["image"][2:], size, strict=True)
        padding = [(0, side - own if isinstance(side, int) else 0) for side, own in sides]
        inputs = {
            "image": np.pad(pixels, [(0, 0), (0, 0), *padding]),
            "size": np.tile(size, (len(images), 1)) if self._takes_batches else size,
        }
        outputs = map(torch.from_numpy, self.session.run(None, {name: inputs[name] for name in self._inputs}))
        return [self._as_instances(*own) for own in (zip(*outputs, strict=True) if self._takes_batches else [outputs])]

    def _warn_if_shrunk(self, images: Sequence[Tensor]) -> None:
        if self._has_warned or self._rule["resize"] != "fit":
            return
        if any(max(image.shape[1:]) < self._rule["longest_side"] for image in images):
            self._has_warned = True
            logger.warning(
                "%s has a fixed shape, %dx%d. Some images or tiles are shrunk further than in the run to fit it, which "
                "loses small objects. Export the run again, without --fixed-shape or with such an --image.",
                self.path, *self.largest_input()[::-1],
            )  # fmt: skip

    def _as_instances(self, boxes: Tensor, scores: Tensor, classes: Tensor, masks: Tensor | None = None) -> Instances:
        if masks is None:
            return Instances(boxes, classes, scores)
        if self._masks_span_image:
            return Instances(boxes, classes, scores, ImageMasks(masks))
        return Instances(boxes, classes, scores, BoxMasks(masks))


def _require_types(about: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """The file may be anyone's."""
    as_typed(list[str], about["classes"])
    as_typed(dict[str, PositiveInt | None], about.get("tiles", {}))
    as_typed(dict[str, PositiveInt], {name: about["preprocessing"][name] for name in ("height", "width")})
    as_typed(dict[str, float], arguments)
    as_typed(dict[str, int], {"max_detections": arguments["max_detections"]})


def _open(path: Path, device: torch.device, may_use_cpu: bool) -> Any:
    import onnxruntime

    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    on_card = device.type == "cuda" and CUDA in onnxruntime.get_available_providers()
    if device.type == "cuda" and not (on_card or may_use_cpu):
        raise InputError("This onnxruntime has no CUDA. Install onnxruntime-gpu in its place, or use --device cpu.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors alone: it remarks on every fp16 constant that it cannot fold
    providers = [(CUDA, {"device_id": device.index or 0}), CPU] if on_card else [CPU]
    try:
        return onnxruntime.InferenceSession(path, options, providers)
    except Exception as error:  # its errors share no base class
        raise WeightsError(f"{path} is damaged or was not copied whole: {error}") from error
