"""Average precision of oriented boxes, by the overlap of polygons, under two rules.

COCO's rule gives AP, AP50 and AP75, which so compare with those of upright boxes. DOTA's rule gives the figure that
papers on that dataset report. It is Pascal VOC 2007's, as in dota_evaluation_task1.py of DOTA_devkit. Neither rule caps
the number of detections here.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.oriented import overlaps, polygons_of
from memdet.structures import Instances

# Each is written as its source writes it, since rounding decides whether a recall of exactly 0.3 reaches its level.
COCO_IOUS = np.linspace(0.5, 0.95, 10)
COCO_RECALLS = np.linspace(0, 1, 101)
DOTA_IOU = 0.5
DOTA_RECALLS = np.arange(0, 1.1, 0.1)
IOU_50, IOU_75 = 0, 5  # among COCO_IOUS

FALSE, TRUE, IGNORED = 0, 1, 2  # what a detection turns out to be


class _Candidate(NamedTuple):
    """An object of a detection's own class that it overlaps."""

    object_index: int
    iou: float
    share_within: float  # of the detection's area


def oriented_tables(
    truths: Iterable[Instances], predictions: Sequence[Instances]
) -> dict[int, dict[str, NDArray[np.float64]]]:
    """Return, for each class that has objects to find, the precisions whose mean is each statistic."""
    object_counts: dict[int, int] = defaultdict(int)
    coco_outcomes, dota_outcomes = [], []
    for truth, found in zip(truths, predictions, strict=True):
        for class_id in truth.classes[~truth.crowd].tolist():
            object_counts[class_id] += 1
        candidates = _candidates(found, truth)
        crowd = truth.crowd.tolist()
        coco_outcomes.append(_match_as_coco(candidates, crowd, len(found)))
        dota_outcomes.append(_match_as_dota(candidates, crowd, len(found)))
    if not object_counts:
        return {}

    best_first = np.argsort(-np.concatenate([found.scores for found in predictions]), kind="stable")
    classes = np.concatenate([found.classes for found in predictions])[best_first]
    by_coco = np.concatenate(coco_outcomes)[best_first]  # (detections, IoUs)
    by_dota = np.concatenate(dota_outcomes)[best_first]  # (detections,)
    tables = {}
    for class_id, count in sorted(object_counts.items()):
        own = classes == class_id
        precision = np.stack([_precisions(outcomes, count, COCO_RECALLS) for outcomes in by_coco[own].T])
        tables[class_id] = {
            "AP": precision,
            "AP50": precision[IOU_50],
            "AP75": precision[IOU_75],
            "DOTA-AP50": _precisions(by_dota[own], count, DOTA_RECALLS),
        }
    return tables


def _candidates(found: Instances, truth: Instances) -> dict[int, list[_Candidate]]:
    """Return the objects that each detection could match, by its index and so best first. Many have none."""
    pairs = overlaps(polygons_of(found.corners), polygons_of(truth.corners))
    # The share within an object is never below the IoU, so this keeps every pair that either rule could take.
    useful = (found.classes[pairs.rows] == truth.classes[pairs.columns]) & (pairs.share_of_row >= COCO_IOUS[0])
    columns = (values[useful].tolist() for values in (pairs.rows, pairs.columns, pairs.iou, pairs.share_of_row))
    candidates = {}
    for detection, own_pairs in groupby(zip(*columns, strict=True), key=lambda pair: pair[0]):
        candidates[detection] = [_Candidate(*pair[1:]) for pair in own_pairs]
    return candidates


def _match_as_coco(candidates: dict[int, list[_Candidate]], crowd: list[bool], count: int) -> NDArray[np.int8]:
    """Return each detection's outcome at each of COCO_IOUS, (detections, IoUs).

    A detection takes the free object that it overlaps most. Failing that, it is ignored if it lies within a crowd.
    """
    outcomes = np.full((count, len(COCO_IOUS)), FALSE, np.int8)
    taken: list[set[int]] = [set() for _ in COCO_IOUS]
    for detection, own in candidates.items():
        # Of equal overlaps the later object comes first, as in pycocotools.
        objects = sorted(((each.iou, each.object_index) for each in own if not crowd[each.object_index]), reverse=True)
        within_crowd = max((each.share_within for each in own if crowd[each.object_index]), default=0)
        for level, least_iou in enumerate(COCO_IOUS.tolist()):
            free = [index for iou, index in objects if iou >= least_iou and index not in taken[level]]
            if free:
                taken[level].add(free[0])
                outcomes[detection, level] = TRUE
            elif within_crowd >= least_iou:
                outcomes[detection, level] = IGNORED
    return outcomes


def _match_as_dota(candidates: dict[int, list[_Candidate]], difficult: list[bool], count: int) -> NDArray[np.int8]:
    """Return each detection's outcome, (detections,).

    A detection looks only at the object that it overlaps most. It is ignored if that one is difficult, and false if
    that one is taken, even if another is free.
    """
    outcomes = np.full(count, FALSE, np.int8)
    taken = set()
    for detection, own in candidates.items():
        best = max(own, key=lambda candidate: candidate.iou)
        if best.iou <= DOTA_IOU:
            continue
        if difficult[best.object_index]:
            outcomes[detection] = IGNORED
        elif best.object_index not in taken:
            taken.add(best.object_index)
            outcomes[detection] = TRUE
    return outcomes


def _precisions(outcomes: NDArray[np.int8], object_count: int, levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the best precision at a recall of at least each level, for one class's outcomes, best first."""
    true_so_far = np.cumsum(outcomes[outcomes != IGNORED] == TRUE)
    recall = true_so_far / object_count
    precision = true_so_far / np.arange(1, len(true_so_far) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(best_from_here, 0)[recall.searchsorted(levels)]  # 0 for a recall that is never reached
