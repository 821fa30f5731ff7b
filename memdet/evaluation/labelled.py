"""Which labelled images a saved model is scored on: its own validation images, or others that it has not seen."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memdet.data.annotations.records import Dataset, Records
from memdet.data.checks.scan import Survey, survey_images
from memdet.data.datasets.catalog import Sources, load_dataset
from memdet.data.datasets.class_map import with_new_names
from memdet.data.datasets.joining import only_split
from memdet.data.prepare import prepare_data, problem_notes, split_notes
from memdet.data.splits.leaks import find_leaks, shared_videos
from memdet.data.splits.splitting import split_images, without_seen_images
from memdet.errors import ConfigError, DataError, InputError
from memdet.evaluation.analysis import fingerprint
from memdet.evaluation.scoring import Record
from memdet.inference.detector import Detector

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

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        record, ids = self.records[index], self.class_ids
        kept = [item for item in record["annotations"] if item["category_id"] in ids]
        return record | {"annotations": [item | {"category_id": ids[item["category_id"]]} for item in kept]}


@dataclass(frozen=True)
class _Choice:
    source: str
    classes: list[str]
    split: str
    records: Records
    on_training_images: bool
    notes: Sequence[str] = ()


def choose_images(
    detector: Detector, data: Sources | None = None, split: str | None = None, **changes: Any
) -> Labelled:
    """Take the run's own data as training split it, or `data`: by default its val, else test, else all its images.

    `changes` are keys of `dataloader.dataset`, to read the labels otherwise than the run did.
    """
    keys = _stored_keys(detector)
    own_source = keys.pop("source", None)
    if data or changes.get("val_data"):
        # The run's own val_data has nothing to do with other data.
        keys["val_data"] = None
        # Nor has its way of taking labels literally, which misreads some, and is kept only so that its classes stay.
        if keys.get("literal_labels") and not _has_only_moved(detector, data, split, keys | changes):
            keys["literal_labels"] = False
        choice = _other_data(detector, data, split, keys | changes)
    else:
        choice = _own_data(detector, own_source, split, keys | changes)

    known = {name: index for index, name in enumerate(detector.classes)}
    class_ids = {index: known[name] for index, name in enumerate(choice.classes) if name in known}
    if not class_ids:
        raise DataError(
            f"{choice.source} has the classes {_some(choice.classes)}, and the model has none of them: "
            f"{_some([*known])}."
        )
    for note in choice.notes:
        logger.warning(note)
    if unknown := [name for name in choice.classes if name not in known]:
        logger.warning("The model does not know these classes, so they are not scored: %s.", _some(unknown))
    return Labelled(choice.source, choice.split, choice.records, class_ids, choice.on_training_images)


def _own_data(detector: Detector, source: Sources | None, split: str | None, keys: dict[str, Any]) -> _Choice:
    if not source:
        raise InputError("These weights do not name a dataset. Give one with --data.")
    try:
        data = prepare_data(source, **keys, verify_images="lenient")
    except DataError as error:
        raise DataError(
            f"{error}\nThis is the data that the run was trained on. If it has moved, give --data."
        ) from error
    split = _chosen_split(data.source, data.splits, split)
    records, notes = data.splits[split], list(data.split_notes)
    if split == "val" and detector.fingerprint not in (None, fingerprint(records)):
        notes.append("The validation images have changed since training, so the scores will differ from the logged.")
    return _Choice(data.source, data.classes, split, records, split in {"train", *data.on_training_images}, notes)


def _survey(detector: Detector, data: Sources | None, split: str | None, keys: dict[str, Any]) -> Survey:
    reading = keys | {"classes": None}  # other data need not have every class that the run keeps or renames
    if data:
        dataset = _load_like_the_runs(data, reading)
    else:
        dataset = only_split(_load_like_the_runs(keys["val_data"], reading | {"val_data": None}), "val")
    dataset = with_new_names(dataset, keys.get("classes"))
    if detector.fingerprint is None or "train" not in dataset.splits:  # then no other split needs to be decoded
        split = _chosen_split(dataset.source, dataset.splits, split)
        dataset = replace(dataset, splits={split: dataset.splits[split]})
    return survey_images(dataset, strict=False)


def _is_the_runs_own(detector: Detector, splits: Mapping[str, Records]) -> bool:
    return {"train", "val"} <= splits.keys() and detector.fingerprint == fingerprint(splits["val"])


def _has_only_moved(detector: Detector, data: Sources | None, split: str | None, keys: dict[str, Any]) -> bool:
    try:
        return _is_the_runs_own(detector, split_images(_survey(detector, data, split, keys)).splits)
    except DataError:
        return False


def _other_data(detector: Detector, data: Sources | None, split: str | None, keys: dict[str, Any]) -> _Choice:
    survey = _survey(detector, data, split, keys)
    dataset = survey.dataset

    # It may be the run's own data in a new place, of which training held out or skipped some images.
    own = split_images(survey)
    if _is_the_runs_own(detector, own.splits):
        split = _chosen_split(dataset.source, own.splits, split)
        on_training_images = split in {"train", *own.on_training_images}
        return _Choice(dataset.source, dataset.classes, split, own.splits[split], on_training_images, split_notes(own))

    split = _chosen_split(dataset.source, dataset.splits, split)
    records = survey.dataset.splits[split]
    records, on_training_images, notes = _unseen_part(detector, split, records.with_objects(records.has_area), survey)
    doubts = [problem for problem in (*dataset.problems, *survey.problems) if "orientation" in problem.kind]
    return _Choice(
        dataset.source, dataset.classes, split, records, on_training_images, [*problem_notes(doubts), *notes]
    )


def _unseen_part(detector: Detector, split: str, records: Records, survey: Survey) -> tuple[Records, bool, list[str]]:
    """Leave out the run's training images. Return the rest, whether there is nothing else to score, and notes."""
    keys = _stored_keys(detector)
    if not keys.get("source"):
        return records, False, []
    try:
        own = survey_images(load_dataset(keys.pop("source"), **keys), strict=False)
    except (DataError, ConfigError):
        logger.info("The run's training images are not at hand, so copies of them in this data would go unnoticed.")
        return records, False, []
    trained = split_images(own).splits.get("train")
    if not trained:
        return records, False, []
    seen_in = "the run's training images"
    leaks = find_leaks(split, records, seen_in, trained, {**own.thumbnails, **survey.thumbnails})
    notes = list(problem_notes([*leaks.problems, *shared_videos(split, records, seen_in, trained)]))
    if not leaks.is_identical.any():
        return records, False, notes
    rest = without_seen_images(records, leaks.is_identical)
    if rest is None:
        return records, True, notes
    notes.append(f"The run trained on {len(records) - len(rest):,} of these images, which are left out of the scores.")
    return rest, False, notes


def _stored_keys(detector: Detector) -> dict[str, Any]:
    return dict(detector.description.setting("dataloader", "dataset")) if detector.description else {}


def _chosen_split(source: str, splits: Mapping[str, Records], wanted: str | None) -> str:
    split = wanted or next((name for name in SPLIT_PREFERENCE if splits.get(name)), SPLIT_PREFERENCE[0])
    if not splits.get(split):
        raise DataError(f"{source} has no '{split}' split. It has {', '.join(splits)}.")
    return split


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


def _some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
