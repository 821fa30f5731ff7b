"""Scoring a saved model on its own validation images, or on other labelled ones."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memdet.errors import DataError
from memdet.evaluation.analysis import summarise
from memdet.evaluation.labelled import Labelled
from memdet.evaluation.scoring import score
from memdet.inference.detector import Detector, explaining_memory
from memdet.inference.predictor import ImageResult, record_sources
from memdet.runs.summary import Summary
from memdet.structures import Instances

logger = logging.getLogger(__name__)


class Scored(NamedTuple):
    summary: Summary  # with the scores, and the mistakes at the detector's threshold
    records: Labelled  # those that could be predicted
    predictions: list[Instances]


def evaluate(
    detector: Detector,
    labelled: Labelled,
    batch_size: int | None = None,
    on_image: Callable[[int, ImageResult], object] = lambda *_: None,
) -> Scored:
    """Score the images that can be predicted. `on_image` gets the index and the outcome of each, also of the others."""
    predictions = {}
    with explaining_memory():
        for index, outcome in enumerate(detector.predictor.run(record_sources(labelled.records), batch_size)):
            if outcome.prediction is not None and outcome.error is None:
                predictions[index] = outcome.prediction
            detector.warn_if_huge(outcome)
            on_image(index, outcome)
    if not predictions:
        raise DataError(f"None of the {labelled.split} images of {labelled.source} could be predicted.")
    scored = replace(labelled, records=labelled.records.select(np.array(list(predictions))))
    has_masks = (scored.records.has_mask & np.isin(scored.records.class_ids, list(scored.class_ids))).any()
    most, masks = detector.model.arguments["max_detections"], detector.model.predicts_masks and bool(has_masks)
    if detector.predictor.tiling:  # the model's cap is for each tile
        most = max(most, *(len(found.scores) for found in predictions.values()))
    predicted, step = list(predictions.values()), detector.summary.step if detector.summary else 0
    evaluation = score(scored, detector.classes, predicted, max_detections=most, masks=masks)
    summary = summarise(step, evaluation, scored, predicted, detector.threshold)
    return Scored(replace(summary, on_training_images=labelled.on_training_images), scored, predicted)


def coco_ids(detector: Detector, labelled: Labelled) -> tuple[list[int | str], list[int | None]]:
    """Return an id for each image and for each of the model's classes: those of the user's COCO file, if there is one.

    A class that the file lacks has None.
    """
    theirs = [ids for ids in labelled.records.source_ids if ids is not None]
    pairs = {pair for ids in {id(ids.categories): ids for ids in theirs}.values() for pair in ids.categories.items()}
    one_numbering = len(pairs) == len(dict(pairs)) == len({number for _, number in pairs})
    if not (one_numbering and len({ids.image for ids in theirs}) == len(labelled)):
        if theirs:
            logger.warning("These images have no one COCO file, so the results use the ids in coco_images.json.")
        return [record["image_id"] for record in labelled.records], list(range(len(detector.classes)))
    numbers = dict(pairs)
    return [ids.image for ids in theirs], [numbers.get(name) for name in detector.classes]
