"""A trained model, ready to use on images."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch

from memdet.data.images.levels import DEFAULT_RULE
from memdet.devices import choose_device, target_for
from memdet.errors import InputError, MemdetError
from memdet.execution import Execution
from memdet.inference.inputs import ImageSource, Input, input_of, inputs_of
from memdet.inference.onnx_model import OnnxModel
from memdet.inference.opening import PUBLISHED_WEIGHTS, Overrides, open_model
from memdet.inference.predictor import ImageResult, Predictor, Source
from memdet.inference.result import Result, doubt_of
from memdet.inference.stream import Stream, is_stream
from memdet.inference.thresholds import Goal, SweepTable, Threshold, Thresholds
from memdet.inference.tiles import tiling_for
from memdet.memory.cards import installed_card
from memdet.memory.limit import is_out_of_memory
from memdet.models.protocol import DetectionModel
from memdet.runs.description import RunDescription
from memdet.runs.migrate import unstated_image_side
from memdet.runs.run import Run
from memdet.runs.summary import DEFAULT_THRESHOLD, Summary, read_summaries

Classes = str | int | Iterable[str | int]  # names, or indices

NEAR_MISS_SHARE = 0.25  # of the threshold; a lower score does not count towards an image's doubt
FAR_LARGER = 3  # times the training images' longer side

logger = logging.getLogger(__name__)


class Detector:
    """Finds objects in files, videos, Pillow images, arrays and tensors, and answers in each image's own pixels."""

    def __init__(
        self,
        model: DetectionModel | OnnxModel,
        classes: Sequence[str],
        *,
        device: str = "auto",
        run: Run | None = None,
        tile_size: int | None = None,
        source: str = PUBLISHED_WEIGHTS,
    ) -> None:
        place = choose_device(device)
        if not isinstance(model, OnnxModel):
            model = model.eval().to(place)
        self.model = model
        self.classes = list(classes)
        self.run = run
        self._source = source  # what to call weights that are in no run

        # What is known of the model's training and validation.
        self.description: RunDescription | None = None
        self.summary: Summary | None = None
        self.threshold = DEFAULT_THRESHOLD
        self.fingerprint: str | None = None  # of the validation images
        if isinstance(model, OnnxModel):
            self.description = model.description
            self.threshold = model.threshold
            self.fingerprint = model.fingerprint
        elif run is not None:
            self._read_validation(run)
        self.pixel_rule = self.description.pixel_rule if self.description else DEFAULT_RULE
        # Precision and recall in validation, at each threshold. They hold only if the model predicts as it did then.
        self.validation_sweep: SweepTable | None = None
        if self.summary and self.summary.sweep and tile_size is None:
            self.validation_sweep = self.summary.sweep

        self.predictor = self._build_predictor(place, tile_size)
        self._usual_side = None  # the longer side of the images that the run was trained on
        if run and tile_size is None and not self.predictor.tiling:
            self._usual_side = run.description.image_side or unstated_image_side(run.folder)

    def _read_validation(self, run: Run) -> None:
        self.description = run.description
        summaries = read_summaries(run.folder)
        self.summary = summaries.get(run.choice or "")
        if self.summary is not None:
            self.threshold = self.summary.threshold
        any_validation = self.summary or summaries.get("best")  # a checkpoint has the same images, if no scores
        if any_validation is not None:
            self.fingerprint = any_validation.fingerprint

    def _build_predictor(self, device: torch.device, tile_size: int | None) -> Predictor:
        if self.run is None:
            target = target_for(device, {}, None)
        else:
            target = target_for(device, self.run.setting("train", "amp"), self.run.description.trained_on)
        execution = Execution(self.model.checked_target(target))
        tiling = tiling_for(self.description, tile_size)
        card = installed_card(device.index) if self.model.device.type == "cuda" else None
        limit_bytes = card.usable_bytes if card else None
        return Predictor(self.model, execution, tiling=tiling, limit_bytes=limit_bytes)

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        *,
        weights: str | None = None,
        device: str = "auto",
        overrides: Overrides = (),
        tile_size: int | None = None,
    ) -> "Detector":
        """Load a run folder, a weights file in one, an export, a checkpoint of the rfdetr package, or a preset's name.

        A preset's name stands for its COCO weights.
        For a run, `weights` is `best` (the default, if it has them), `final`, or `last` for its last checkpoint.
        For a preset, it is a local copy.
        `device` is `auto`, `cpu`, `cuda` or `cuda:N`. `overrides` sets keys such as `model.nms_threshold`.
        `tile_size` is the side of the windows that the model is shown: by default the run's, and 0 for whole images.
        """
        place = choose_device(device)  # before the weights, which can take minutes to arrive
        opened = open_model(run, weights, overrides, place, may_use_cpu=device == "auto")
        detector = cls(
            opened.model, opened.classes, device=device, run=opened.run, tile_size=tile_size, source=opened.source
        )
        if opened.is_changed:
            detector.validation_sweep = None
        return detector

    @property
    def execution(self) -> Execution:
        return self.predictor.execution

    def predict(
        self,
        image: ImageSource,
        threshold: Threshold | Thresholds | None = None,
        *,
        recall: float | None = None,
        precision: float | None = None,
        batch_size: int | None = None,
        classes: Classes | None = None,
    ) -> Result:
        """Return the detections of `classes` that reach the threshold. `thresholds` explains how it is chosen.

        An array is (height, width) or (height, width, channels), and a tensor has its channels first, in RGB order.
        Deep pixels and further bands are read as in training.
        """
        thresholds = self.thresholds(threshold, recall=recall, precision=precision)
        ((outcome, result),) = self._outcomes([input_of(image, self.pixel_rule)], thresholds, batch_size, classes)
        if outcome.error is not None:
            raise outcome.error
        return result

    __call__ = predict

    def predict_all(
        self,
        images: ImageSource | Iterable[ImageSource] | Stream | int,
        threshold: Threshold | Thresholds | None = None,
        *,
        recall: float | None = None,
        precision: float | None = None,
        batch_size: int | None = None,
        classes: Classes | None = None,
        rate_doubt: bool = False,
    ) -> Iterator[Result]:
        """Yield a result for each image, and each frame of a video, in order. Folders are searched to any depth.

        An image that cannot be read gives a result with an `error`, and the rest go on. A generator may be a live
        camera, so it is read ahead only if a `batch_size` is given. `images` may also be a camera's number or a
        stream's address. With `rate_doubt`, each result has its `doubt`, for which near misses count too.
        """
        thresholds = self.thresholds(threshold, recall=recall, precision=precision)
        if isinstance(images, str | int) and is_stream(images):
            images = Stream(images)
        if isinstance(images, Stream):
            batch_size = 1  # a batch would wait for later frames
        elif batch_size is None and isinstance(images, Iterator):
            batch_size = 1
        inputs = inputs_of(images, self.pixel_rule)
        for _, result in self._outcomes(inputs, thresholds, batch_size, classes, rate_doubt):
            yield result

    def thresholds(
        self,
        threshold: Threshold | Thresholds | None = None,
        *,
        recall: float | None = None,
        precision: float | None = None,
    ) -> Thresholds:
        """Return the least score that a detection of each class needs. By default it is `self.threshold`.

        `threshold` is one score for all classes, or a dict such as {"cat": 0.3}. The classes that a dict leaves out
        take the score under its key None, or else the default. `recall` or `precision`, from 0 to 1, takes the
        threshold that reached it in validation.
        """
        goal = Goal.of(threshold, recall, precision)
        if goal:
            return Thresholds(self.operating_point_for(goal)["threshold"])
        if isinstance(threshold, Thresholds):
            return threshold
        if not isinstance(threshold, Mapping):
            return Thresholds(self.threshold if threshold is None else threshold)
        by_class: dict[int, float] = {}
        for name, value in threshold.items():
            if name is not None:
                by_class |= dict.fromkeys(self.class_ids(name), value)
        return Thresholds(threshold.get(None, self.threshold), by_class)

    def operating_point_for(self, goal: Goal) -> dict[str, float]:
        """Return the threshold that reaches a goal, with the precision and recall that it had in validation."""
        if self.validation_sweep:
            return goal.choose(self.validation_sweep)
        if self.summary and self.summary.sweep:
            reason = "The run was validated with other settings than these"
        else:
            reason = "These weights come with no record of their validation"
        raise InputError(
            f"{reason}, so the threshold for a {goal} is unknown. `memdet eval` with the same arguments and "
            f"--{goal.measure} {goal.share:g} measures it. Give the threshold that it prints to --threshold."
        )

    def warn_if_huge(self, outcome: ImageResult) -> None:
        """Say once that an image which was shown whole is far larger than those in training."""
        side = self._usual_side
        if not side or max(outcome.size) <= FAR_LARGER * side:
            return
        self._usual_side = None
        height, width = outcome.size
        logger.warning(
            f"{outcome.file or 'The image'} is {width}x{height}, far larger than the training images of about {side} "
            "pixels, so small objects vanish as it shrinks. If its objects have about as many pixels as theirs, use "
            f"--tile-size {side} (in Python, tile_size={side}). With 0, images stay whole without this warning."
        )

    def describe(self) -> str:
        """Say which weights these are."""
        if isinstance(self.model, OnnxModel):
            text = str(self.model.path)
        elif self.run is None:
            text = self._source
        else:
            text = str(self.run.weights_path)
        if self.summary:
            text += f" (step {self.summary.step})"
        if self.predictor.tiling:
            text += f" in tiles of {self.predictor.tiling.size} pixels"
        return text

    def class_ids(self, classes: Classes) -> set[int]:
        """Return the indices of one or more classes, each given by its name or its index."""
        if isinstance(classes, str) or not isinstance(classes, Iterable):
            classes = [classes]
        ids: set[int] = set()
        for wanted in classes:
            found = [index for index, name in enumerate(self.classes) if wanted in (name, index)]
            if not found:
                raise self._unknown_class(wanted)
            ids.update(found)
        return ids

    def _unknown_class(self, wanted: str | int) -> InputError:
        near = get_close_matches(str(wanted).lower(), self.classes, n=1)
        if near:
            return InputError(f"The model has no class {wanted!r}. Did you mean {near[0]!r}?")
        return InputError(f"The model has no class {wanted!r}. It has {', '.join(self.classes)}.")

    def _outcomes(
        self,
        inputs: Iterable[Input],
        thresholds: Thresholds,
        batch_size: int | None,
        classes: Classes | None,
        rate_doubt: bool = False,
    ) -> Iterator[tuple[ImageResult, Result]]:
        """Yield each input's raw outcome, and the result that a user gets."""
        kept = None if classes is None else self.class_ids(classes)
        origins: deque[Any] = deque()  # of the inputs that the predictor has taken, and not yet answered

        def sources() -> Iterator[Source]:
            for file, read, origin in inputs:
                origins.append(origin)
                yield file, read

        lowest_score = thresholds.lowest
        if rate_doubt:
            lowest_score *= NEAR_MISS_SHARE
        with explaining_memory():
            for outcome in self.predictor.run(sources(), batch_size, lowest_score):
                self.warn_if_huge(outcome)
                result = Result.of(outcome, self.classes, self.pixel_rule)
                if kept is not None:
                    result = replace(result, detections=tuple(item for item in result if item.class_id in kept))
                if rate_doubt:
                    doubt = doubt_of((item.score, thresholds.of(item.class_id)) for item in result)
                    result = replace(result, doubt=doubt)
                above = tuple(item for item in result if item.score >= thresholds.of(item.class_id))
                yield outcome, replace(result, detections=above).found_in(origins.popleft())


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn running out of memory into a message of one line."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        file = getattr(error, "file_name", None) or "an image"
        raise MemdetError(f"Out of memory on {file}. Close what else uses the GPU, or use the CPU.") from error
