"""Scoring a saved model on its own validation images, or on other labelled ones."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memdet.errors import DataError
from memdet.evaluation.analysis import summarise
from memdet.evaluation.labelled import Labelled
from memdet.evaluation.scoring import score
from memdet.inference.detector import Detector, explaining_memory
from memdet.inference.predictor import ImageResult, record_sources
from memdet.inference.thresholds import Thresholds
from memdet.runs.summary import Summary
from memdet.structures import Instances

OnImage = Callable[[int, ImageResult], object]  # gets each image's index and result, also if it cannot be read

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predicted:
    """The images of a split that could be predicted, and the detections in each, whatever their score."""

    labelled: Labelled
    predictions: list[Instances]


def predict_labelled(
    detector: Detector,
    labelled: Labelled,
    batch_size: int | None = None,
    on_image: OnImage | None = None,
    *,
    masks: bool = True,
) -> Predicted:
    """Predict a split's images, and leave out those that cannot be read. Without `masks`, only boxes are kept."""
    predictions = {}
    with explaining_memory():
        results = detector.predictor.run(record_sources(labelled.records), batch_size, masks=masks)
        for index, result in enumerate(results):
            if result.prediction is not None and result.error is None:
                predictions[index] = result.prediction
            detector.warn_if_huge(result)
            if on_image:
                on_image(index, result)
    records = labelled.records.select(np.array(list(predictions), np.int64))
    return Predicted(replace(labelled, records=records), list(predictions.values()))


def score_predicted(detector: Detector, predicted: Predicted, thresholds: Thresholds | None = None) -> Summary:
    """Return the scores, and the mistakes at `thresholds`, or else at the best threshold for these images."""
    labelled, predictions = predicted.labelled, predicted.predictions
    if not predictions:
        raise DataError(f"None of the {labelled.split} images of {labelled.source} could be predicted.")
    is_of_known_class = np.isin(labelled.records.class_ids, list(labelled.class_ids))
    has_true_masks = bool((labelled.records.has_mask & is_of_known_class).any())
    masks = detector.model.predicts_masks and has_true_masks
    max_detections = detector.model.arguments["max_detections"]
    if detector.predictor.tiling:  # the model's cap is for each tile
        max_detections = max(max_detections, *map(len, predictions))

    evaluation = score(labelled, detector.classes, predictions, max_detections=max_detections, masks=masks)
    step = detector.summary.step if detector.summary else 0
    summary = summarise(step, evaluation, labelled, predictions, thresholds)
    return replace(summary, on_training_images=labelled.on_training_images)


def coco_ids(detector: Detector, labelled: Labelled) -> tuple[list[int | str], list[int | None]]:
    """Return an id for each image and for each of the model's classes: those of the user's COCO file, if there is one.

    A class that the file lacks has None.
    """
    source_ids = [ids for ids in labelled.records.source_ids if ids is not None]
    image_ids = [ids.image for ids in source_ids]
    tables = {id(ids.categories): ids.categories for ids in source_ids}  # the images of one file share one table
    pairs: set[tuple[str, Any]] = set()
    for table in tables.values():
        pairs.update(table.items())
    category_ids = dict(pairs)

    # Several files serve as one only if they agree on the classes' ids, and give no two images the same id.
    has_one_numbering = len(pairs) == len(category_ids) == len(set(category_ids.values()))
    if has_one_numbering and len(set(image_ids)) == len(labelled):
        return image_ids, [category_ids.get(name) for name in detector.classes]
    if source_ids:
        logger.warning("These images have no one COCO file, so the results use the ids in coco_images.json.")
    return [record["image_id"] for record in labelled.records], list(range(len(detector.classes)))
