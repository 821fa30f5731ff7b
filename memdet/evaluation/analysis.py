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
from pycocotools import mask as coco_mask

from memdet.evaluation.scoring import Evaluation, Record, corner_and_size, ground_truth, independent_parts
from memdet.runs.summary import DEFAULT_THRESHOLD, Summary
from memdet.structures import Instances

MATCH_IOU = 0.5
NOTHING = -1  # in place of an index or a class: a detection of no object, or an object with no detection
IN_CROWD = -2
THRESHOLDS = np.arange(1, 1000) / 1000
CURVE_STRIDE = 10
WORST_IMAGES, EXAMPLE_IMAGES = 6, 4


@dataclass(frozen=True)
class Sweep:
    """Precision, recall and F1 over all classes, at each of THRESHOLDS."""

    precision: NDArray[np.float64]
    recall: NDArray[np.float64]
    f1: NDArray[np.float64]

    def best(self) -> int | None:
        """Return the index of the best threshold, or None if no threshold finds an object."""
        if self.f1.max() == 0:
            return None
        equally_good = np.flatnonzero(self.f1 == self.f1.max())
        return int(equally_good[len(equally_good) // 2])  # furthest from the scores at which F1 drops


@dataclass(frozen=True)
class Mistakes:
    """One image's outcome. A detection of a real object under another class is both false and a miss."""

    missed: NDArray[np.bool_]  # (objects,)
    false: NDArray[np.bool_]  # (detections,)
    confusion: Counter[tuple[int, int]]  # (true class or NOTHING, predicted class or NOTHING) -> count


def summarise(
    step: int,
    evaluation: Evaluation,
    records: Sequence[Record],
    predictions: Sequence[Instances],
    threshold: float | None = None,
) -> Summary:
    """Count the mistakes at `threshold`, or else at the one with the best F1 on these images."""
    columns = _columns(sweep := sweep_thresholds(map(ground_truth, records), predictions))
    best = sweep.best() if threshold is None else int(np.abs(THRESHOLDS - threshold).argmin())
    point = None if best is None else {name: values[best] for name, values in columns.items()}
    threshold = point["threshold"] if point else DEFAULT_THRESHOLD

    confusion: Counter[tuple[int, int]] = Counter()
    images: list[dict[str, Any]] = []
    for index, (record, prediction) in enumerate(zip(records, predictions, strict=True)):
        mistakes = find_mistakes(ground_truth(record), prediction.above(threshold))
        confusion.update(mistakes.confusion)
        counts = {"missed": int(mistakes.missed.sum()), "false": int(mistakes.false.sum())}
        images.append({"index": index, "file": _name_of(record), **counts})
    flawed = [image for image in images if image["missed"] + image["false"]]
    worst = sorted(flawed, key=lambda image: -image["missed"] - image["false"])[:WORST_IMAGES]
    return Summary(
        step=step,
        image_count=len(records),
        fingerprint=fingerprint(records),
        scores=evaluation.scores,
        precision_curves=evaluation.precision_curves,
        operating_point=point,
        sweep={name: values[::CURVE_STRIDE] for name, values in columns.items()},
        confusion=[[*pair, count] for pair, count in sorted(confusion.items())],
        worst=worst,
        examples=images[:: max(len(images) // EXAMPLE_IMAGES, 1)][:EXAMPLE_IMAGES],
    )


def fingerprint(records: Sequence[Record]) -> str:
    """Identify a set of images by their names, wherever their folder has been moved."""
    return hashlib.sha256(json.dumps(sorted(map(_name_of, records))).encode()).hexdigest()[:16]


def sweep_thresholds(truths: Iterable[Instances], predictions: Sequence[Instances]) -> Sweep:
    # The best detections choose first, so dropping those below a threshold changes no other match.
    right, kept, objects = np.zeros(len(THRESHOLDS)), np.zeros(len(THRESHOLDS)), 0
    for truth, prediction in zip(truths, predictions, strict=True):
        matches, _ = _match(truth, prediction)
        passes = prediction.scores[:, None] >= THRESHOLDS
        right += passes[matches >= 0].sum(axis=0)
        kept += passes[matches != IN_CROWD].sum(axis=0)
        objects += int((~truth.crowd).sum())
    precision = np.divide(right, kept, out=np.full_like(right, np.nan), where=kept > 0)
    return Sweep(precision, right / max(objects, 1), 2 * right / np.maximum(kept + objects, 1))


def find_mistakes(truth: Instances, prediction: Instances) -> Mistakes:
    matches, pairs = _match(truth, prediction)
    missed, false = ~truth.crowd, matches == NOTHING
    missed[matches[matches >= 0]] = False
    confusion = Counter(
        (int(truth.classes[index]) if index >= 0 else NOTHING, int(predicted))
        for index, predicted in zip(pairs, prediction.classes, strict=True)
        if index != IN_CROWD
    )
    unseen = np.setdiff1d(np.flatnonzero(missed), pairs)
    confusion.update((int(true), NOTHING) for true in truth.classes[unseen])
    return Mistakes(missed, false, confusion)


def _match(truth: Instances, prediction: Instances) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return, for each detection, the index of its object by COCO's rule, or NOTHING or IN_CROWD.

    In the second result, what is left over on both sides has paired up whatever its class: these are the confusions.
    """
    found, labelled = corner_and_size(prediction.boxes), corner_and_size(truth.boxes)
    results = np.full((2, len(found)), NOTHING, np.int64)
    for rows, columns in independent_parts(found, labelled, truth.crowd.tolist()):
        if not len(rows) or not len(columns):
            continue
        crowd = truth.crowd[columns]
        overlaps = coco_mask.iou(found[rows], labelled[columns], crowd.tolist())  # for a crowd, the share within it
        same_class = overlaps * (prediction.classes[rows, None] == truth.classes[columns])
        matches = _pair_greedily(same_class * ~crowd)
        matches[(matches == NOTHING) & (same_class[:, crowd] >= MATCH_IOU).any(axis=1)] = IN_CROWD
        missed, false = ~crowd & ~np.isin(np.arange(len(columns)), matches), matches == NOTHING
        both = np.stack([matches, np.where(false, _pair_greedily(overlaps * missed * false[:, None]), matches)])
        results[:, rows] = np.where(both < 0, both, columns[both.clip(0)])
    return results[0], results[1]


def _pair_greedily(overlaps: NDArray[np.float64]) -> NDArray[np.int64]:
    """Give each row in turn the free column that it overlaps most."""
    pairs = np.full(len(overlaps), NOTHING, dtype=np.int64)
    free = np.ones(overlaps.shape[1], dtype=np.bool_)
    for row in np.flatnonzero((overlaps >= MATCH_IOU).any(axis=1)):
        open_overlaps = overlaps[row] * free
        column = len(free) - 1 - open_overlaps[::-1].argmax()  # of equals the last, as COCO does
        if open_overlaps[column] >= MATCH_IOU:
            pairs[row], free[column] = column, False
    return pairs


def _columns(sweep: Sweep) -> dict[str, list[Any]]:
    """Precision is None at a threshold that no detection reaches."""
    columns = {"threshold": THRESHOLDS, "precision": sweep.precision, "recall": sweep.recall, "f1": sweep.f1}
    return {name: [None if math.isnan(x) else x for x in values.round(4).tolist()] for name, values in columns.items()}


def _name_of(record: Record) -> str:
    return PureWindowsPath(record["file_name"]).name  # splits at either kind of slash
