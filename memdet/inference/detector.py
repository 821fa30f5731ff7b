"""A trained model, ready to use on images."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memdet.config.architecture import architecture_of, describing_file
from memdet.config.lazy import as_config, instantiate, target_of, to_plain
from memdet.config.overrides import apply_override, parse_overrides
from memdet.config.presets import ADDRESSES, PRESETS, load_preset, split_preset
from memdet.config.received import blaming, receive, require_data
from memdet.config.selection import SECTIONS
from memdet.data.images.levels import DEFAULT_RULE
from memdet.devices import choose_device, target_for
from memdet.errors import ConfigError, InputError, MemdetError, WeightsError
from memdet.execution import Execution
from memdet.inference.inputs import ImageSource, Input, input_of, inputs_of
from memdet.inference.onnx_model import OnnxModel
from memdet.inference.predictor import ImageResult, Predictor, Source
from memdet.inference.result import Result, doubt_of
from memdet.inference.stream import Stream, is_stream
from memdet.inference.thresholds import Goal, SweepTable, Threshold, Thresholds
from memdet.inference.tiles import tiling_for
from memdet.memory.cards import installed_card
from memdet.memory.limit import is_out_of_memory
from memdet.models.pretrained.classes import all_classes
from memdet.models.pretrained.sources import FOLDER_FILES, Pretrained, UnreachableError, read_pretrained
from memdet.models.protocol import DetectionModel
from memdet.runs.layout import CONFIG_FILE, WEIGHTS_FILES
from memdet.runs.migrate import unstated_image_side
from memdet.runs.own_class import trained_class
from memdet.runs.run import Run
from memdet.runs.summary import DEFAULT_THRESHOLD, Summary, read_summaries
from memdet.runs.weights import with_run

Overrides = Sequence[str] | Mapping[str, Any]
Classes = str | int | Iterable[str | int]  # names, or indices

# The arguments that only choose among what a model finds. A family has those that apply to it.
TEST_TIME_ARGUMENTS = ("score_threshold", "nms_threshold", "max_detections", "pre_nms_topk", "post_nms_topk")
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
        source: str = "the published COCO weights",
    ) -> None:
        place = choose_device(device)
        self.model = model if isinstance(model, OnnxModel) else model.eval().to(place)
        self.classes = list(classes)
        self.run = run
        self._source = source  # of weights that are in no run
        summaries = read_summaries(run.folder) if run else {}
        self.summary: Summary | None = summaries.get(run.choice or "") if run else None
        self.description = run.description if run else None
        self.threshold = self.summary.threshold if self.summary else DEFAULT_THRESHOLD
        any_validation = self.summary or summaries.get("best")  # a checkpoint has the same images, if no scores
        self.fingerprint = any_validation.fingerprint if any_validation else None  # of the validation images
        # Precision and recall in validation, at each threshold. They hold only if the model predicts as it did then.
        self.validation_sweep: SweepTable | None = None
        if self.summary and self.summary.sweep and tile_size is None:
            self.validation_sweep = self.summary.sweep
        if isinstance(model, OnnxModel):
            self.description, self.threshold, self.fingerprint = model.description, model.threshold, model.fingerprint
        self.pixel_rule = self.description.pixel_rule if self.description else DEFAULT_RULE
        amp, trained_on = (run.setting("train", "amp"), run.description.trained_on) if run else ({}, None)
        execution = Execution(model.checked_target(target_for(place, amp, trained_on)))
        tiling = tiling_for(self.description, tile_size)
        card = installed_card(place.index) if self.model.device.type == "cuda" else None
        limit_bytes = card.usable_bytes if card else None
        self.predictor = Predictor(self.model, execution, tiling=tiling, limit_bytes=limit_bytes)
        self._usual_side = None  # the longer side of the images that the run was trained on
        if run and tile_size is None and not self.predictor.tiling:
            self._usual_side = run.description.image_side or unstated_image_side(run.folder)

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
        if (path := Path(run).expanduser()).suffix.lower() == ".onnx" and not path.is_dir():
            if weights is not None:
                raise InputError(f"{path} holds its own weights. To take the {weights} ones, give the run's folder.")
            exported = OnnxModel(path, place, may_use_cpu=device == "auto")
            exported.change(_changed_arguments(exported.arguments, overrides, path))
            return cls(exported, exported.description.classes, device=device, tile_size=tile_size)
        if elsewhere := _outside_a_run(run, weights):
            model, pretrained = _pretrained_model(*elsewhere, overrides)
            named: dict[str, Any] = {"source": elsewhere[1]} if elsewhere[1] else {}
            return cls(model, pretrained.classes or (), device=device, tile_size=tile_size, **named)
        opened = Run.open(run, weights)
        arguments, file = opened.description.arguments, opened.folder / CONFIG_FILE
        kind = trained_class(opened.description, opened.folder)
        require_data(arguments, file, "arguments", taken_by=kind)
        changes = _changed_arguments(arguments, overrides, file)
        detector = cls(opened.load_model(changes), opened.classes, device=device, run=opened, tile_size=tile_size)
        if changes:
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
        if (side := self._usual_side) and max(outcome.size) > FAR_LARGER * side:
            self._usual_side = None
            logger.warning(
                "%s is %dx%d, far larger than the training images of about %d pixels, so small objects vanish as it "
                "shrinks. If its objects have about as many pixels as theirs, use --tile-size %d (in Python, "
                "tile_size=%d). With 0, images stay whole without this warning.",
                outcome.file or "The image", *outcome.size[::-1], side, side, side,
            )  # fmt: skip

    def describe(self) -> str:
        """Say which weights these are."""
        tiles = f" in tiles of {self.predictor.tiling.size} pixels" if self.predictor.tiling else ""
        if isinstance(self.model, OnnxModel):
            return f"{self.model.path}{tiles}"
        if self.run is None:
            return f"{self._source}{tiles}"
        return f"{self.run.weights_path}" + (f" (step {self.summary.step})" if self.summary else "") + tiles

    def class_ids(self, classes: Classes) -> set[int]:
        ids: set[int] = set()
        for wanted in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
            found = [index for index, name in enumerate(self.classes) if wanted in (name, index)]
            if not found:
                near = get_close_matches(str(wanted).lower(), self.classes, n=1)
                hint = f"Did you mean {near[0]!r}?" if near else f"It has {', '.join(self.classes)}."
                raise InputError(f"The model has no class {wanted!r}. {hint}")
            ids.update(found)
        return ids

    def _outcomes(
        self,
        inputs: Iterable[Input],
        thresholds: Thresholds,
        batch_size: int | None,
        classes: Classes | None,
        rate_doubt: bool = False,
    ) -> Iterator[tuple[ImageResult, Result]]:
        kept, origins = None if classes is None else self.class_ids(classes), deque[Any]()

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
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        file = getattr(error, "file_name", None) or "an image"
        raise MemdetError(f"Out of memory on {file}. Close what else uses the GPU, or use the CPU.") from error


def _changed_arguments(arguments: Mapping[str, Any], overrides: Overrides, file: object) -> dict[str, Any]:
    allowed = {name: arguments[name] for name in TEST_TIME_ARGUMENTS if name in arguments}
    config = as_config({"model": {}})
    receive(config.model, allowed, file, "model")
    for key, value in parse_overrides(overrides).items():
        section, name, *_ = (*key.replace("[", ".").split("."), "")
        if section in SECTIONS and (section != "model" or name in {*arguments, *TEST_TIME_ARGUMENTS} - {*allowed}):
            can = ", ".join(f"model.{name}" for name in allowed)
            raise ConfigError(f"{key} cannot be changed for this model after training. These can: {can}.")
        apply_override(config, key, value)
    return {name: value for name, value in config.model.items() if value != allowed[name]}


def _outside_a_run(run: str | os.PathLike[str], weights: str | None) -> tuple[str, str | None] | None:
    """Return a preset, and weights for it unless they are its published ones. None stands for a run."""
    path = Path(run).expanduser()
    if isinstance(run, str) and not os.path.exists(path):
        with suppress(ConfigError):
            split_preset(run)
            return run, weights
    folder = path if path.is_dir() else path.parent
    has_weights = path.is_file() or any((path / name).is_file() for name in FOLDER_FILES)
    # Safetensors without a config.json hold no settings, so the input's size and the classes would be guesses.
    is_described = (folder / "config.json").is_file() or path.suffix in (".pth", ".ckpt") or any(path.glob("*.pth"))
    if weights is not None or (folder / CONFIG_FILE).exists() or not (has_weights and is_described):
        return None
    found = architecture_of(str(path))
    return (found.preset, str(path)) if found and found.arguments and not found.is_backbone else None


def _pretrained_model(preset: str, weights: str | None, overrides: Overrides) -> tuple[DetectionModel, Pretrained]:
    """Return a preset's model with these weights, or else with COCO's. The second result names all of its classes."""
    config = load_preset(preset).model
    if weights in WEIGHTS_FILES or not (weights or config.coco_weights):
        lacking = f"{weights} weights" if weights in WEIGHTS_FILES else "published COCO weights"
        folder = Path("output", preset)
        raise WeightsError(f"The preset {preset} has no {lacking}. Give a run's folder, such as {folder}.")
    if weights:
        _follow_weights(config, weights)
    config.update(_changed_arguments(to_plain(config), overrides, preset))
    source = with_run(weights or config.coco_weights, target_of(config))
    try:
        pretrained = source if isinstance(source, Pretrained) else read_pretrained(source)
    except UnreachableError as error:
        raise WeightsError(f"{error} Use --weights PATH for a copy on this machine.") from error

    # Every class of the weights is kept, even one that COCO never labels, since the scores are a softmax over all.
    classes = all_classes(pretrained)
    pretrained = replace(pretrained, classes=classes)
    with blaming(describing_file(weights)) if weights and not overrides else nullcontext():
        model: DetectionModel = instantiate(config, num_classes=len(classes))
    model.load_pretrained(pretrained, classes, may_reset=False)
    return model, pretrained


def _follow_weights(config: DictConfig, weights: str) -> None:
    """Give a preset's model the shape and the input that these weights were trained with."""
    found = architecture_of(weights)
    if found is None or found.is_backbone or PRESETS.get(found.preset) != target_of(config).family:
        return
    arguments = found.arguments | found.input_arguments
    known = {name: value for name, value in arguments.items() if name in config and name not in ADDRESSES}
    receive(config, known, describing_file(weights), "model")
