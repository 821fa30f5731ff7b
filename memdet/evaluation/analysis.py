"""What a model gets right and wrong at one score threshold, and the threshold at which it does best."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.evaluation.scoring import Evaluation, Record, iou_table, matchable_parts, truth_for
from memdet.inference.thresholds import Thresholds
from memdet.runs.summary import DEFAULT_THRESHOLD, Summary
from memdet.structures import Instances

MATCH_IOU = 0.5
NOTHING = -1  # in place of an index or a class: a detection of no object, or an object with no detection
IN_CROWD = -2  # in place of an index: a detection in a crowd region of its class, which is neither right nor wrong
THRESHOLDS = np.arange(1, 1000) / 1000
WORST_IMAGES = 6
EXAMPLE_IMAGES = 4


@dataclass(frozen=True)
class Sweep:
    """Precision, recall and F1 over all classes, at each of THRESHOLDS."""

    precision: NDArray[np.float64]  # NaN at a threshold that no detection reaches
    recall: NDArray[np.float64]
    f1: NDArray[np.float64]

    def best(self) -> int | None:
        """Return the index of the threshold with the best F1, or None if no threshold finds an object."""
        if self.f1.max() == 0:
            return None
        equally_good = np.flatnonzero(self.f1 == self.f1.max())
        return int(equally_good[len(equally_good) // 2])  # furthest from the scores at which F1 drops

    def table(self) -> dict[str, list[Any]]:
        """Return the columns as a run stores them, with None for NaN."""
        columns = {"threshold": THRESHOLDS, "precision": self.precision, "recall": self.recall, "f1": self.f1}
        table = {}
        for name, values in columns.items():
            table[name] = [None if math.isnan(value) else value for value in values.round(4).tolist()]
        return table


@dataclass(frozen=True)
class Matches:
    """For each detection, (detections,), the index of an object."""

    same_class: NDArray[np.int64]  # by COCO's rule; or NOTHING, or IN_CROWD
    other_class: NDArray[np.int64]  # for a detection of NOTHING, a missed object that it lies on; or NOTHING


@dataclass(frozen=True)
class Mistakes:
    """One image's outcome.

    For precision and recall, an object that is detected under another class is both a miss and a false detection.
    To the reader it is one mistake, so `taken_for` and `found_as_other` mark its two halves.
    """

    missed: NDArray[np.bool_]  # (objects,)
    false: NDArray[np.bool_]  # (detections,)
    taken_for: NDArray[np.int64]  # (objects,) the other class that a missed object was detected as, or NOTHING
    found_as_other: NDArray[np.bool_]  # (detections,) the false ones that lie on such an object
    confusion: Counter[tuple[int, int]]  # (true class or NOTHING, predicted class or NOTHING) -> count

    def counts(self) -> dict[str, int]:
        """Count each mistake once."""
        wrong_class = int(self.found_as_other.sum())
        return {
            "missed": int(self.missed.sum()) - wrong_class,
            "false": int(self.false.sum()) - wrong_class,
            "wrong_class": wrong_class,
        }


def summarise(
    step: int,
    evaluation: Evaluation,
    records: Sequence[Record],
    predictions: Sequence[Instances],
    thresholds: Thresholds | None = None,
) -> Summary:
    """Count the mistakes at `thresholds`, or else at the threshold with the best F1 on these images."""
    sweep = sweep_thresholds(map(truth_for, records, predictions), predictions)
    best = sweep.best()
    has_operating_point = thresholds is not None or best is not None
    if thresholds is None:
        thresholds = Thresholds(DEFAULT_THRESHOLD if best is None else float(THRESHOLDS[best]))

    confusion: Counter[tuple[int, int]] = Counter()
    images: list[dict[str, Any]] = []
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        mistakes = find_mistakes(truth_for(record, prediction), thresholds.apply(prediction))
        confusion.update(mistakes.confusion)
        images.append({"index": index, "file": _name_of(record), **mistakes.counts()})

    operating_point = None
    if has_operating_point:
        operating_point = {"threshold": thresholds.default, **precision_and_recall(confusion)}
    flawed = [image for image in images if _badness(image)]
    example_stride = max(len(images) // EXAMPLE_IMAGES, 1)
    return Summary(
        step=step,
        image_count=len(records),
        fingerprint=fingerprint(records),
        scores=evaluation.scores,
        precision_curves=evaluation.precision_curves,
        operating_point=operating_point,
        sweep=sweep.table(),
        confusion=[[true, predicted, count] for (true, predicted), count in sorted(confusion.items())],
        worst=sorted(flawed, key=_badness, reverse=True)[:WORST_IMAGES],
        examples=images[::example_stride][:EXAMPLE_IMAGES],
    )


def precision_and_recall(confusion: Counter[tuple[int, int]]) -> dict[str, float | None]:
    """Return precision, recall and f1 over all classes. Without any detection there is no precision."""
    right = sum(count for (true, predicted), count in confusion.items() if true == predicted)
    objects = sum(count for (true, _), count in confusion.items() if true != NOTHING)
    detections = sum(count for (_, predicted), count in confusion.items() if predicted != NOTHING)
    return {
        "precision": round(right / detections, 4) if detections else None,
        "recall": round(right / max(objects, 1), 4),
        "f1": round(2 * right / max(objects + detections, 1), 4),
    }


def fingerprint(records: Sequence[Record]) -> str:
    """Identify a set of images by their names, wherever their folder has been moved."""
    names = sorted(map(_name_of, records))
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def sweep_thresholds(truths: Iterable[Instances], predictions: Sequence[Instances]) -> Sweep:
    """Measure precision and recall at every threshold.

    One matching serves all thresholds: the best detections choose their objects first, so dropping the weaker ones
    changes no other match.
    """
    right = np.zeros(len(THRESHOLDS))
    kept = np.zeros(len(THRESHOLDS))
    object_count = 0
    for truth, prediction in zip(truths, predictions, strict=True):
        matches = _match(truth, prediction).same_class
        right += _count_reaching(prediction.scores[matches >= 0])
        kept += _count_reaching(prediction.scores[matches != IN_CROWD])
        object_count += int((~truth.crowd).sum())
    return Sweep(
        precision=np.divide(right, kept, out=np.full_like(right, np.nan), where=kept > 0),
        recall=right / max(object_count, 1),
        f1=2 * right / np.maximum(kept + object_count, 1),
    )


def find_mistakes(truth: Instances, prediction: Instances) -> Mistakes:
    """Compare one image's detections, best first, with its labels."""
    matches = _match(truth, prediction)
    is_right = matches.same_class >= 0
    is_false = matches.same_class == NOTHING
    is_confused = matches.other_class >= 0

    missed = ~truth.crowd
    missed[matches.same_class[is_right]] = False
    confused_objects = matches.other_class[is_confused]
    taken_for = np.full(len(truth), NOTHING, np.int64)
    taken_for[confused_objects] = prediction.classes[is_confused]

    confusion: Counter[tuple[int, int]] = Counter()
    confusion.update((predicted, predicted) for predicted in prediction.classes[is_right].tolist())
    confusion.update((NOTHING, predicted) for predicted in prediction.classes[is_false & ~is_confused].tolist())
    confusion.update(zip(truth.classes[missed].tolist(), taken_for[missed].tolist(), strict=True))
    return Mistakes(missed, is_false, taken_for, is_confused, confusion)


def _count_reaching(scores: NDArray[np.floating]) -> NDArray[np.int64]:
    """Return how many of the scores reach each of THRESHOLDS."""
    return len(scores) - np.searchsorted(np.sort(scores), THRESHOLDS)


def _match(truth: Instances, prediction: Instances) -> Matches:
    """Match detections with objects of their class. Then pair up what is left on both sides, whatever its class."""
    same_class = np.full(len(prediction), NOTHING, np.int64)
    other_class = np.full(len(prediction), NOTHING, np.int64)
    for rows, columns in matchable_parts(prediction, truth):
        if not len(rows) or not len(columns):
            continue
        crowd = truth.crowd[columns]
        # (rows, columns). For a crowd region it is not the IoU, but the share of the detection that lies within.
        overlaps = iou_table(prediction[rows], truth[columns])
        class_overlaps = overlaps * (prediction.classes[rows, None] == truth.classes[columns])

        matches = _pair_greedily(class_overlaps * ~crowd)
        is_matched = matches != NOTHING
        is_in_crowd = ~is_matched & (class_overlaps[:, crowd] >= MATCH_IOU).any(axis=1)
        same_class[rows[is_matched]] = columns[matches[is_matched]]
        same_class[rows[is_in_crowd]] = IN_CROWD

        is_missed = ~crowd & ~np.isin(np.arange(len(columns)), matches)
        is_false = ~is_matched & ~is_in_crowd
        pairs = _pair_greedily(overlaps * is_missed * is_false[:, None])
        is_paired = pairs != NOTHING
        other_class[rows[is_paired]] = columns[pairs[is_paired]]
    return Matches(same_class, other_class)


def _pair_greedily(overlaps: NDArray[np.float64]) -> NDArray[np.int64]:
    """Give each row in turn the free column that it overlaps most, or NOTHING."""
    pairs = np.full(len(overlaps), NOTHING, dtype=np.int64)
    is_free = np.ones(overlaps.shape[1], dtype=np.bool_)
    for row in np.flatnonzero((overlaps >= MATCH_IOU).any(axis=1)):
        free_overlaps = overlaps[row] * is_free
        column = len(is_free) - 1 - free_overlaps[::-1].argmax()  # of equals the last, as COCO does
        if free_overlaps[column] >= MATCH_IOU:
            pairs[row] = column
            is_free[column] = False
    return pairs


def _badness(image: dict[str, Any]) -> int:
    """A wrong class weighs double, since it lowers both precision and recall."""
    return image["missed"] + image["false"] + 2 * image["wrong_class"]


def _name_of(record: Record) -> str:
    return PureWindowsPath(record["file_name"]).name  # splits at either kind of slash
