"""`memdet.evaluate`: a trained model's scores on labelled images."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from memdet.config.lazy import run_registration
from memdet.config.overrides import parse_overrides
from memdet.config.selection import PathOrName
from memdet.data.options import DatasetOptions
from memdet.errors import DataError, InputError
from memdet.evaluation import evaluate as evaluation
from memdet.evaluation.labelled import choose_images
from memdet.inference.detector import Detector, Overrides
from memdet.inference.outputs import OutputFolder
from memdet.inference.predictor import ImageResult
from memdet.inference.result import Result
from memdet.jobs.detectron2.catalog import know_catalog_names
from memdet.report.scores import write_scores_report
from memdet.runs.summary import ON_TRAINING_IMAGES

READING_KEYS = [each.name for each in fields(DatasetOptions)]

logger = logging.getLogger(__name__)


class Scores(dict[str, float | None]):
    """By key, such as `bbox/AP`."""

    operating_point: dict[str, float | None] | None  # the detector's threshold, and precision, recall and f1 there
    on_training_images: bool  # whether the model has learned from these very images, so that they are too high
    report: Path | None = None
    skipped: list[str]  # why each image that the scores leave out could not be predicted


def evaluate(
    run: PathOrName | Detector,
    data: PathOrName | Sequence[PathOrName] | None = None,
    split: str | None = None,
    *,
    val_data: PathOrName | Sequence[PathOrName] | None = None,
    weights: str | None = None,
    device: str = "auto",
    overrides: Overrides = (),
    tile_size: int | None = None,
    batch_size: int | None = None,
    register: PathOrName | None = None,
    output: PathOrName | None = None,
    overwrite: bool = False,
) -> Scores:
    """Do what `memdet eval` does: score a run or an .onnx file on its own validation images, or on `data`."""
    know_catalog_names()
    if register is not None:
        run_registration(register)
    overrides = parse_overrides(overrides)
    reading = {name: overrides.pop(key) for name in READING_KEYS if (key := f"dataloader.dataset.{name}") in overrides}
    if not isinstance(run, Detector):
        detector = Detector.load(run, weights=weights, device=device, overrides=overrides, tile_size=tile_size)
    elif weights or overrides or device != "auto" or tile_size is not None:
        raise InputError("This detector is loaded already. Give weights, device, overrides and tile_size to its load.")
    else:
        detector = run
    if val_data:
        reading["val_data"] = val_data
    labelled = choose_images(detector, data, split, **reading)
    images = f"{len(labelled)} {labelled.split} images of {labelled.source}"
    logger.info("Scoring %s on %s.", detector.describe(), images)

    console, skipped = Console(stderr=True), []
    with ExitStack() as stack:
        if output:
            image_ids, ids = evaluation.coco_ids(detector, labelled)
            orientations = [theirs.orientation if theirs else 1 for theirs in labelled.records.source_ids]
            folder = OutputFolder(Path(output).expanduser(), detector.classes, ids, draw=False, overwrite=overwrite)
            stack.enter_context(folder)
        bars = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        bar = bars.add_task("scoring", total=len(labelled))

        def on_image(index: int, outcome: ImageResult) -> None:
            bars.advance(bar)
            if outcome.error is not None:
                skipped.append(str(outcome.error))
                logger.warning("memdet: skipped %s", outcome.error)
            elif output:
                folder.add(Result.of(outcome, detector.classes), image_ids[index], orientations[index])

        scored = evaluation.evaluate(detector, labelled, batch_size, on_image)

    scores = Scores(scored.summary.scores)
    scores.operating_point, scores.skipped = scored.summary.operating_point, skipped
    scores.on_training_images = labelled.on_training_images
    if scores.on_training_images:
        logger.warning(ON_TRAINING_IMAGES)
    if scores["bbox/AP"] is None:
        nothing = f"The {images} hold no object of the model's classes, so there is nothing to score."
        if not output:  # else the results are the job, as for a test set whose labels are withheld
            raise DataError(nothing)
        logger.warning("%s The detections are in %s.", nothing, output)
    elif output:
        facts = [detector.describe(), images]
        scores.report = write_scores_report(folder.folder, detector.classes, *scored, split=labelled.split, facts=facts)
    return scores
