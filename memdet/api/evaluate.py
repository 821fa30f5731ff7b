"""`memdet.evaluate`: a trained model's scores on labelled images."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memdet.api.trained import open_detector, watching
from memdet.config.selection import PathOrName
from memdet.errors import DataError, InputError
from memdet.evaluation.analysis import sweep_thresholds
from memdet.evaluation.evaluate import OnImage, Predicted, coco_ids, predict_labelled, score_predicted
from memdet.evaluation.labelled import Labelled, choose_images
from memdet.evaluation.scoring import truth_for
from memdet.inference.detector import Detector
from memdet.inference.opening import Overrides
from memdet.inference.outputs import OutputFolder
from memdet.inference.predictor import ImageResult
from memdet.inference.result import Result
from memdet.inference.thresholds import Goal, Threshold, Thresholds
from memdet.report.scores import write_scores_report
from memdet.report.sections import Confusion
from memdet.runs.summary import ON_TRAINING_IMAGES, Summary

logger = logging.getLogger(__name__)


class Scores(dict[str, float | None]):
    """The scores by their keys, such as `bbox/AP`, with more about the evaluation as attributes."""

    operating_point: dict[str, float | None] | None  # the threshold, and precision, recall and f1 there, from 0 to 1
    by_class: dict[str, dict[str, float | None]]  # each class's threshold, and its precision and recall there
    on_training_images: bool  # whether the model has learned from these very images, so that they are too high
    report: Path | None = None
    skipped: list[str]  # why each image that the scores leave out could not be predicted


def evaluate(
    run: PathOrName | Detector,
    data: PathOrName | Sequence[PathOrName] | None = None,
    split: str | None = None,
    *,
    val_data: PathOrName | Sequence[PathOrName] | None = None,
    threshold: Threshold | None = None,
    recall: float | None = None,
    precision: float | None = None,
    weights: str | None = None,
    device: str = "auto",
    overrides: Overrides = (),
    tile_size: int | None = None,
    batch_size: int | None = None,
    register: PathOrName | None = None,
    output: PathOrName | None = None,
    overwrite: bool = False,
) -> Scores:
    """Do what `memdet eval` does: score a run or an .onnx file on its own validation images, or on `data`.

    Precision and recall are counted at the run's threshold, unless `threshold`, `recall` or `precision` asks for
    another, as in `Detector.predict`. AP does not depend on it.
    """
    goal = Goal.of(threshold, recall, precision)
    detector, dataset_keys = open_detector(
        run,
        val_data=val_data,
        weights=weights,
        device=device,
        overrides=overrides,
        tile_size=tile_size,
        register=register,
    )
    # Thresholds that need no prediction are settled first, so that a mistake in them is told at once.
    thresholds = None
    if goal is None or detector.validation_sweep:
        thresholds = detector.thresholds(threshold, recall=recall, precision=precision)

    labelled = choose_images(detector, data, split, **dataset_keys)
    images = f"{len(labelled)} {labelled.split} images of {labelled.source}"
    logger.info("Scoring %s on %s.", detector.describe(), images)
    folder = Path(output).expanduser() if output else None
    skipped: list[str] = []
    with watching("scoring", len(labelled), skipped) as on_image:
        if folder is None:
            predicted = predict_labelled(detector, labelled, batch_size, on_image)
        else:
            predicted = _predict_and_write(detector, labelled, batch_size, on_image, folder, overwrite)

    if thresholds is None:
        assert goal is not None
        validation = predicted
        if data or val_data or labelled.split != "val":
            validation = _predict_validation(detector, data, dataset_keys, batch_size)
        sweep = sweep_thresholds(map(truth_for, validation.labelled, validation.predictions), validation.predictions)
        thresholds = Thresholds(goal.choose(sweep.table())["threshold"])
    summary = score_predicted(detector, predicted, thresholds)
    scores = _scores_of(summary, detector.classes, thresholds, skipped)

    if scores.on_training_images:
        logger.warning(ON_TRAINING_IMAGES)
    if scores["bbox/AP"] is None:
        nothing = f"The {images} hold no object of the model's classes, so there is nothing to score."
        if folder is None:  # otherwise the detections are what the user wants, as for a test set without labels
            raise DataError(nothing)
        logger.warning("%s The detections are in %s.", nothing, output)
    elif folder is not None:
        facts = [detector.describe(), images]
        scores.report = write_scores_report(folder, detector.classes, summary, predicted, thresholds, facts)
    return scores


def _predict_and_write(
    detector: Detector, labelled: Labelled, batch_size: int | None, on_image: OnImage, folder: Path, overwrite: bool
) -> Predicted:
    """Predict, and write the detections under the ids of the user's COCO file."""
    image_ids, category_ids = coco_ids(detector, labelled)
    orientations = [ids.orientation if ids else 1 for ids in labelled.records.source_ids]
    with OutputFolder(folder, detector.classes, category_ids, draw=False, overwrite=overwrite) as outputs:

        def write(index: int, result: ImageResult) -> None:
            on_image(index, result)
            if result.error is None:
                outputs.add(Result.of(result, detector.classes), image_ids[index], orientations[index])

        return predict_labelled(detector, labelled, batch_size, write)


def _predict_validation(
    detector: Detector, data: Any, dataset_keys: dict[str, Any], batch_size: int | None
) -> Predicted:
    """Predict the run's validation images, so that the scored images do not choose their own threshold.

    If the run's are not at hand, those of `data` serve.
    """
    try:
        labelled = choose_images(detector, split="val")
    except (DataError, InputError):
        try:
            labelled = choose_images(detector, data, "val", **dataset_keys)
        except DataError as error:
            advice = "A recall or a precision is reached on validation images. Give some with --val-data."
            raise InputError(f"{error}\n{advice}") from error
    with watching("choosing the threshold", len(labelled), skipped=[]) as on_image:
        return predict_labelled(detector, labelled, batch_size, on_image, masks=False)


def _scores_of(summary: Summary, classes: Sequence[str], thresholds: Thresholds, skipped: list[str]) -> Scores:
    scores = Scores(summary.scores)
    scores.operating_point = summary.operating_point
    scores.on_training_images = summary.on_training_images
    scores.skipped = skipped
    confusion = Confusion(summary)
    scores.by_class = {}
    for class_id, name in enumerate(classes):
        scores.by_class[name] = {
            "threshold": thresholds.of(class_id),
            "precision": confusion.precision(class_id),
            "recall": confusion.recall(class_id),
        }
    return scores
