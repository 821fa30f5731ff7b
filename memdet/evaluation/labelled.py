"""Finding the labelled images that a saved model is scored or audited on, and telling which of them it has learned."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memdet.data.annotations.records import Dataset, Records
from memdet.data.checks.scan import Survey, survey_images
from memdet.data.datasets.catalog import Sources, load_dataset
from memdet.data.datasets.class_map import listed, with_new_names
from memdet.data.datasets.joining import only_split
from memdet.data.images.thumbnails import Thumbnail
from memdet.data.prepare import prepare_data, problem_notes, split_notes
from memdet.data.splits.leaks import Leaks, find_leaks, shared_videos
from memdet.data.splits.splitting import split_images, without_seen_images
from memdet.errors import ConfigError, DataError, InputError
from memdet.evaluation.analysis import fingerprint
from memdet.evaluation.scoring import Record
from memdet.inference.detector import Detector
from memdet.runs.migrate import dataset_keys_for_other_data

SPLIT_PREFERENCE = ("val", "test", "train")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labelled(Sequence[Record]):
    """A split's records, with their objects numbered by the model's classes. Those of other classes are left out."""

    source: str
    split: str
    records: Records
    class_ids: Mapping[int, int]  # from the dataset's to the model's
    on_training_images: bool = False  # whether the model has learned from these very images
    is_checked: bool = True  # False if the model's training images are not at hand, so that nobody can tell

    @property
    def has_objects(self) -> bool:
        """Whether any object that is no crowd has one of the model's classes."""
        return bool((self.records.trainable & np.isin(self.records.class_ids, list(self.class_ids))).any())

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        record = self.records[index]
        annotations = []
        for annotation in record["annotations"]:
            if annotation["category_id"] in self.class_ids:
                annotations.append(annotation | {"category_id": self.class_ids[annotation["category_id"]]})
        return record | {"annotations": annotations}


@dataclass(frozen=True)
class _Data:
    """A dataset as it relates to one run: it is either the run's own, split as in training, or other data."""

    source: str
    classes: list[str]
    splits: dict[str, Records]
    notes: Sequence[str] = ()
    learned_splits: frozenset[str] = frozenset()  # of the run's own data, those that hold only training images
    survey: Survey | None = None  # of other data, to find the run's training images in it


@dataclass(frozen=True)
class _TrainingImages:
    records: Records
    thumbnails: Mapping[str, Thumbnail]


def choose_images(
    detector: Detector, data: Sources | None = None, split: str | None = None, **changes: Any
) -> Labelled:
    """Choose the images to score: a split of the run's own data, or of `data` without the images that the run learned.

    The split is by default val, else test, else all images. `changes` are keys of `dataloader.dataset`, to read the
    labels otherwise than the run did.
    """
    opened = _open(detector, data, changes, narrow=lambda dataset: _with_one_split(dataset, split))
    split = _chosen_split(opened.source, opened.splits, split)
    records = opened.splits[split]
    notes = list(opened.notes)
    on_training_images = split in opened.learned_splits

    if opened.survey is None:
        if split == "val" and _has_other_validation_images(detector, opened):
            notes.append(
                "The validation images have changed since training, so the scores will differ from the logged."
            )
    else:
        leaks = _find_training_images(split, records, opened.survey, _training_images(detector))
        notes += problem_notes(leaks.problems)
        if leaks.is_identical.any():
            unseen = without_seen_images(records, leaks.is_identical)
            if unseen is None:
                on_training_images = True
            else:
                seen_count = len(records) - len(unseen)
                notes.append(f"The run trained on {seen_count:,} of these images, which are left out of the scores.")
                records = unseen

    class_ids = _shared_classes(detector, opened, notes)
    return Labelled(opened.source, split, records, class_ids, on_training_images)


def all_images(detector: Detector, data: Sources | None = None, **changes: Any) -> list[Labelled]:
    """Return every labelled split of the run's own data, or of `data`.

    A split of which the run has learned only some images comes in two parts: those images, and the others.
    """
    opened = _open(detector, data, changes, narrow=lambda dataset: dataset)
    notes = list(opened.notes)
    if _has_other_validation_images(detector, opened):
        notes.append("The validation images have changed since training, so the model may have learned some of them.")
    class_ids = _shared_classes(detector, opened, notes)
    training_images = _training_images(detector) if opened.survey else None
    is_checked = opened.survey is None or training_images is not None
    parts = []
    for split, records in opened.splits.items():
        if split != "train" and records is opened.splits.get("train"):
            continue  # the run validated on its training images
        if not len(records.boxes):
            # Each of its objects would count as a missing label, and make the real gaps elsewhere seem too common.
            logger.warning("The %s split has no labels, so it is left out (%d images).", split, len(records))
            continue
        if opened.survey is None:
            is_learned = np.full(len(records), split in opened.learned_splits)
        else:
            is_learned = _find_training_images(split, records, opened.survey, training_images).is_identical
        for learned in (True, False):
            chosen = records.select(np.flatnonzero(is_learned == learned))
            if chosen:
                parts.append(Labelled(opened.source, split, chosen, class_ids, learned, is_checked))
    if not any(part.has_objects for part in parts):
        raise DataError(
            f"{opened.source} has no label of the model's classes to audit. `memdet predict --labels` makes some."
        )
    return parts


def _has_other_validation_images(detector: Detector, data: _Data) -> bool:
    """Whether the run's own data no longer has the validation images that it had in training."""
    is_the_runs_own = data.survey is None
    return is_the_runs_own and detector.fingerprint not in (None, fingerprint(data.splits["val"]))


def _shared_classes(detector: Detector, data: _Data, notes: Sequence[str]) -> dict[int, int]:
    """Map the dataset's classes to the model's by name. Unless they share none, tell the user the `notes`."""
    model_ids = {name: index for index, name in enumerate(detector.classes)}
    class_ids = {index: model_ids[name] for index, name in enumerate(data.classes) if name in model_ids}
    if not class_ids:
        raise DataError(
            f"{data.source} has the classes {listed(data.classes)}, and the model has none of them: "
            f"{listed(detector.classes)}."
        )
    for note in notes:
        logger.warning(note)
    unknown = [name for name in data.classes if name not in model_ids]
    if unknown:
        logger.warning("The model does not know these classes, so they are not scored: %s.", listed(unknown))
    return class_ids


def _open(
    detector: Detector, data: Sources | None, changes: dict[str, Any], narrow: Callable[[Dataset], Dataset]
) -> _Data:
    """Read the run's own data, or other data. `narrow` leaves of other data the splits that need to be decoded."""
    keys = _stored_keys(detector)
    own_source = keys.pop("source", None)
    if not data and not changes.get("val_data"):
        return _own_data(own_source, keys | changes)

    keys["val_data"] = None  # the run's own has nothing to do with other data

    # It may be the run's own data in a new place, of which training held out or skipped some images. A run of an
    # earlier release reads its own labels as it did then, and any others as they were meant.
    readings = [keys | changes]
    as_meant = dataset_keys_for_other_data(keys) | changes
    if as_meant != readings[0]:
        readings.append(as_meant)
    survey = None
    for reading in readings:
        try:
            dataset = _load_other_data(data, reading)
        except DataError:
            if reading is readings[-1]:
                raise
            continue
        if detector.fingerprint is None or "train" not in dataset.splits:
            continue
        survey = survey_images(dataset, strict=False, progress=True, earlier=survey)
        splitting = split_images(survey)
        if _is_the_runs_own(detector, splitting.splits):
            learned_splits = frozenset({"train", *splitting.on_training_images})
            return _Data(dataset.source, dataset.classes, splitting.splits, split_notes(splitting), learned_splits)

    survey = survey_images(narrow(dataset), strict=False, progress=True, earlier=survey)
    splits = {name: records.with_objects(records.has_area) for name, records in survey.dataset.splits.items()}
    doubts = [problem for problem in (*dataset.problems, *survey.problems) if "orientation" in problem.kind]
    return _Data(dataset.source, dataset.classes, splits, list(problem_notes(doubts)), survey=survey)


def _own_data(source: Sources | None, keys: dict[str, Any]) -> _Data:
    if not source:
        raise InputError("These weights do not name a dataset. Give one with --data.")
    try:
        data = prepare_data(source, **keys, verify_images="lenient", progress=True)
    except DataError as error:
        advice = "This is the data that the run was trained on. If it has moved, give --data."
        raise DataError(f"{error}\n{advice}") from error
    return _Data(data.source, data.classes, data.splits, data.split_notes, data.on_training_images | {"train"})


def _load_other_data(data: Sources | None, keys: dict[str, Any]) -> Dataset:
    """Read `data`, or without it the key `val_data`, and rename its classes as the run did."""
    reading = keys | {"classes": None}  # other data need not have every class that the run keeps or renames
    if data:
        dataset = _load_like_the_runs(data, reading)
    else:
        dataset = only_split(_load_like_the_runs(keys["val_data"], reading | {"val_data": None}), "val")
    return with_new_names(dataset, keys.get("classes"))


def _is_the_runs_own(detector: Detector, splits: Mapping[str, Records]) -> bool:
    return {"train", "val"} <= splits.keys() and detector.fingerprint == fingerprint(splits["val"])


def _training_images(detector: Detector) -> _TrainingImages | None:
    """Return the images that the run learned from, or None if they are unknown or no longer there."""
    keys = _stored_keys(detector)
    source = keys.pop("source", None)
    if not source:
        return None
    try:
        survey = survey_images(load_dataset(source, **keys), strict=False, progress=True)
    except (DataError, ConfigError):
        logger.info("The run's training images are not at hand, so copies of them in this data would go unnoticed.")
        return None
    records = split_images(survey).splits.get("train")
    if not records:
        return None
    return _TrainingImages(records, survey.thumbnails)


def _find_training_images(split: str, records: Records, survey: Survey, training: _TrainingImages | None) -> Leaks:
    """Find the images of other data that the run has learned, or that are like those."""
    if training is None:
        return Leaks(np.zeros(len(records), np.bool_), [])
    seen_in = "the run's training images"
    leaks = find_leaks(split, records, seen_in, training.records, {**training.thumbnails, **survey.thumbnails})
    return replace(leaks, problems=[*leaks.problems, *shared_videos(split, records, seen_in, training.records)])


def _stored_keys(detector: Detector) -> dict[str, Any]:
    """Return the run's `dataloader.dataset`. Weights that come from no run have none."""
    if detector.description is None:
        return {}
    return dict(detector.description.setting("dataloader", "dataset"))


def _with_one_split(dataset: Dataset, wanted: str | None) -> Dataset:
    split = _chosen_split(dataset.source, dataset.splits, wanted)
    return replace(dataset, splits={split: dataset.splits[split]})


def _chosen_split(source: str, splits: Mapping[str, Records], wanted: str | None) -> str:
    candidates = [wanted] if wanted else SPLIT_PREFERENCE
    for split in candidates:
        if splits.get(split):
            return split
    raise DataError(f"{source} has no '{candidates[0]}' split. It has {', '.join(splits)}.")


def _load_like_the_runs(data: Sources, keys: dict[str, Any]) -> Dataset:
    """Read labels with the run's keys, and in its format unless they have only another."""
    if keys.get("format", "auto") == "auto":
        return load_dataset(data, **keys)
    failure = None
    try:
        dataset = load_dataset(data, **keys)
        if any(len(records.boxes) for records in dataset.splits.values()):
            return dataset
    except DataError as error:
        failure = error
    try:
        return load_dataset(data, **keys | {"format": "auto"})
    except DataError as error:
        if failure is None or str(failure) == str(error):
            raise
        raise DataError(f"As {keys['format']}, like the run's data: {failure}\nIn any format: {error}") from error
