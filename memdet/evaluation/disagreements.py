"""Where a model's detections disagree with the labels, and how likely it is that the label is the wrong one.

No threshold is applied, since a weak detection under a label still shows that something is there. Instead each
disagreement gets a score from two factors, which both compare it with the rest of the same dataset:

- Its strength: how far the model is from its usual opinion of that class's labels. A model gives small objects lower
  scores and looser boxes than large ones, so a fixed bar would list only the small classes.
- Its rarity: how seldom the model disagrees in the same way, and as strongly, about that class. Mistakes in labels are
  scattered, whereas a model that confuses two classes, or overlooks one, does so all the time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.oriented import overlaps, polygons_of
from memdet.structures import Instances
from memdet.structures.affine import box_corners

WRONG_CLASS, MISSING, SPURIOUS, LOOSE = "wrong-class", "missing", "spurious", "loose"
NONE = -1  # in place of an index

SAME_OBJECT_IOU = 0.5  # as in scoring
NEAR_IOU = 0.25  # a detection that overlaps a label less than this is of something else
TIGHT_IOU = 0.75  # a box that fits the detection this well is never called loose
LOOSEST_IOU = 0.4  # and one that fits no better than this is as loose as can be
NESTED_SHARE = 0.7  # if this much of one box lies in another of its class, the detection is no further object
COMPARABLE_SHARE = 0.6  # of a detection's score, for another to be comparable with it
LEAST_RIVAL = 0.25  # of its usual score, for a detection of another class to be suggested
PRIOR_LABELS = 5  # a class with few labels borrows the usual values of all classes, with the weight of this many
LEAST_STRENGTH = 0.4  # weaker disagreements are not listed
LEAST_MISSING_STRENGTH = 0.6  # higher, since every model gives many faint detections of nothing
LIKE_STRENGTH = 0.2  # a disagreement that is weaker by no more than this counts as one like it
CLEAN_LABELS = 200  # added to each class's labels, so that a few disagreements in a small class are not called common
COMMON_RATE = 0.03  # a disagreement that this share of a class's labels has too gets half its strength as its score

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Disagreement:
    """A label that the model does not confirm, or a detection that has no label."""

    kind: str
    image: int
    label: int  # the index among the image's labels, or NONE
    detection: int  # the index among its detections, or NONE
    label_class: int  # or NONE
    detection_class: int  # or NONE
    strength: float  # from 0 to 1
    score: float = 0.0


@dataclass(frozen=True)
class _Pairs:
    """The pairs of a detection and a label that lie near each other in one image. All but the last are (pairs,)."""

    detections: Indices  # in rising order, and so the best first
    labels: Indices
    iou: Floats
    is_same_class: NDArray[np.bool_]
    is_closest: NDArray[np.bool_]  # whether no other label accounts better for the detection
    unlabelled: Indices  # the detections that no label accounts for


@dataclass(frozen=True)
class _Usual:
    """The median score and IoU with which the model finds the labels of each class. Both are (classes,)."""

    score: Floats
    iou: Floats


@dataclass(frozen=True)
class _Evidence:
    """How strongly the detections speak for something about each label, and which of them does. Both are (labels,)."""

    strength: Floats
    detection: Indices


def find_disagreements(
    truths: Sequence[Instances], predictions: Sequence[Instances], class_count: int
) -> list[Disagreement]:
    """Return the disagreements in all images, the likeliest mistake of a label first.

    Each image's detections come best first. Crowd regions are not judged, and excuse the detections in them.
    """
    label_counts = np.zeros(class_count, np.int64)
    for truth in truths:
        np.add.at(label_counts, truth.classes[~truth.crowd], 1)
    # If a class has no label anywhere, the dataset is not about it.
    images = zip(truths, predictions, strict=True)
    pairings = [_pair(truth, found, label_counts[found.classes] > 0) for truth, found in images]
    usual = _usual_values(truths, predictions, pairings, class_count)

    disagreements: list[Disagreement] = []
    for image, (truth, found, pairing) in enumerate(zip(truths, predictions, pairings, strict=True)):
        disagreements += _in_image(image, truth, found, pairing, usual)
    scored = _with_scores(disagreements, label_counts)
    return sorted(scored, key=lambda each: -each.score)


def _pair(truth: Instances, found: Instances, is_relevant: NDArray[np.bool_]) -> _Pairs:
    """Find which of the relevant detections lie near which labels."""
    pairs = overlaps(_shapes(found), _shapes(truth))
    is_crowd = truth.crowd[pairs.columns]
    is_same_class = found.classes[pairs.rows] == truth.classes[pairs.columns]
    is_near = (pairs.iou >= NEAR_IOU) & ~is_crowd & is_relevant[pairs.rows]

    # A label that fits the detection and has its class comes first, even if one of another class fits a little better.
    preference = is_near * (pairs.iou + (is_same_class & (pairs.iou >= SAME_OBJECT_IOU)))
    best_preference = np.zeros(len(found))
    np.maximum.at(best_preference, pairs.rows, preference)
    is_closest = preference == best_preference[pairs.rows]

    # A label that a comparable detection fits does not also account for one that only overlaps it, a neighbour.
    fits = is_near & (pairs.iou >= SAME_OBJECT_IOU)
    best_fitting_score = np.zeros(len(truth))
    np.maximum.at(best_fitting_score, pairs.columns[fits], found.scores[pairs.rows[fits]])
    is_taken = best_fitting_score[pairs.columns] >= COMPARABLE_SHARE * found.scores[pairs.rows]
    is_its_object = fits | (is_near & ~is_taken)
    is_in_crowd = is_crowd & (pairs.share_of_row >= SAME_OBJECT_IOU)
    is_nested = is_same_class & (np.maximum(pairs.share_of_row, pairs.share_of_column) >= NESTED_SHARE)
    is_unlabelled = is_relevant.copy()
    is_unlabelled[pairs.rows[is_its_object | is_in_crowd | is_nested]] = False
    return _Pairs(
        detections=pairs.rows[is_near],
        labels=pairs.columns[is_near],
        iou=pairs.iou[is_near],
        is_same_class=is_same_class[is_near],
        is_closest=is_closest[is_near],
        unlabelled=np.flatnonzero(is_unlabelled),
    )


def _shapes(objects: Instances) -> NDArray[np.object_]:
    if objects.corners is not None:
        return polygons_of(objects.corners)
    return polygons_of(box_corners(objects.boxes))


def _missing_objects(found: Instances, unlabelled: Indices, confidence: Floats) -> Indices:
    """Return the confident ones of the `unlabelled` detections, and only the best for each object.

    A model may detect one object several times, under several classes. The faint detections, which are most, are not
    compared with each other.
    """
    confident = unlabelled[confidence[unlabelled] >= LEAST_MISSING_STRENGTH]
    if not len(confident):
        return confident
    rivals = unlabelled[unlabelled < confident[-1]]
    pairs = overlaps(_shapes(found[confident]), _shapes(found[rivals]))
    detections = confident[pairs.rows]
    is_repeat = (rivals[pairs.columns] < detections) & (pairs.iou >= NEAR_IOU)
    return np.setdiff1d(confident, detections[is_repeat])


def _usual_values(
    truths: Sequence[Instances], predictions: Sequence[Instances], pairings: Sequence[_Pairs], class_count: int
) -> _Usual:
    """Measure each class on the best detection that matches each of its labels."""
    classes, scores, ious = [], [], []
    for truth, found, pairs in zip(truths, predictions, pairings, strict=True):
        matching = np.flatnonzero(pairs.is_same_class & (pairs.iou >= SAME_OBJECT_IOU))
        labels, firsts = np.unique(pairs.labels[matching], return_index=True)
        best = matching[firsts]
        classes.append(truth.classes[labels])
        scores.append(found.scores[pairs.detections[best]])
        ious.append(pairs.iou[best])
    all_classes = np.concatenate(classes)
    return _Usual(
        score=_class_medians(np.concatenate(scores), all_classes, class_count),
        iou=_class_medians(np.concatenate(ious), all_classes, class_count),
    )


def _class_medians(values: Floats, classes: Indices, class_count: int) -> Floats:
    if not len(values):
        return np.ones(class_count)
    overall = float(np.median(values))
    result = np.full(class_count, overall)
    for class_id in np.unique(classes):
        own = values[classes == class_id]
        weights = [len(own), PRIOR_LABELS]
        result[class_id] = np.average([np.median(own), overall], weights=weights)
    return result


def _in_image(image: int, truth: Instances, found: Instances, pairs: _Pairs, usual: _Usual) -> Iterator[Disagreement]:
    """Yield the disagreements that are strong enough to list, and at most one for each label."""
    # A detection's confidence is 1 if it scores as well as is usual for its class.
    confidence = np.minimum(found.scores / usual.score[found.classes], 1)  # (detections,)
    by_kind = _label_evidence(truth, pairs, confidence, usual)
    for label in np.flatnonzero(~truth.crowd).tolist():
        kind = max(by_kind, key=lambda kind: by_kind[kind].strength[label])
        strength = float(by_kind[kind].strength[label])
        if strength < LEAST_STRENGTH:
            continue
        detection = int(by_kind[kind].detection[label])
        detection_class = NONE if detection == NONE else int(found.classes[detection])
        yield Disagreement(kind, image, label, detection, int(truth.classes[label]), detection_class, strength)

    for detection in _missing_objects(found, pairs.unlabelled, confidence).tolist():
        strength = float(confidence[detection])
        yield Disagreement(MISSING, image, NONE, detection, NONE, int(found.classes[detection]), strength)


def _label_evidence(truth: Instances, pairs: _Pairs, confidence: Floats, usual: _Usual) -> dict[str, _Evidence]:
    """Return the evidence for each kind of mistake that a label can be."""
    strongest = partial(_strongest, pairs, len(truth))
    pair_confidence = confidence[pairs.detections]  # (pairs,)

    # Is the object there, and of which class? A detection that belongs to another label says nothing against this one.
    support = pair_confidence * _ramp(pairs.iou, NEAR_IOU, SAME_OBJECT_IOU)
    own = strongest(support * pairs.is_same_class).strength  # (labels,)
    rival = strongest(support * (~pairs.is_same_class & pairs.is_closest))
    spurious = 1 - np.maximum(own, rival.strength)
    # A rival that stands alone counts for at least a half, even if it is faint, since nothing speaks for the label.
    lead = 1 - own / np.maximum(rival.strength, LEAST_RIVAL)
    wrong_class = lead * (1 + rival.strength) / 2 * (rival.strength >= LEAST_RIVAL)

    # Is the box loose? It is if a confident detection lies on the object, and none that is as confident fits the box.
    good_iou = usual.iou[truth.classes[pairs.labels]]
    fit = _ramp(pairs.iou, LOOSEST_IOU, good_iou)  # (pairs,)
    fitting = strongest(pair_confidence * fit * pairs.is_same_class)
    other_box = strongest(pair_confidence * (pairs.is_same_class & pairs.is_closest & (pairs.iou < TIGHT_IOU)))
    loose = other_box.strength - fitting.strength
    return {
        WRONG_CLASS: _Evidence(wrong_class, rival.detection),
        LOOSE: _Evidence(loose, other_box.detection),
        SPURIOUS: _Evidence(spurious, np.full(len(truth), NONE)),
    }


def _strongest(pairs: _Pairs, label_count: int, values: Floats) -> _Evidence:
    """Return the highest of the `values` among each label's pairs, and that pair's detection."""
    order = np.argsort(-values, kind="stable")
    labels, firsts = np.unique(pairs.labels[order], return_index=True)
    best_pairs = order[firsts]
    strength = np.zeros(label_count)
    strength[labels] = values[best_pairs]
    detection = np.full(label_count, NONE, np.int64)
    detection[labels] = pairs.detections[best_pairs]
    return _Evidence(strength, detection)


def _ramp(values: Floats, low: float, high: float | Floats) -> Floats:
    """Return 0 up to `low`, 1 from `high` on, and a straight line between them."""
    return ((values - low) / (high - low)).clip(0, 1)


def _with_scores(disagreements: list[Disagreement], label_counts: Indices) -> Iterator[Disagreement]:
    """Lower each strength by how common such a disagreement is."""
    groups = defaultdict(list)
    for each in disagreements:
        groups[each.kind, each.label_class, each.detection_class].append(each)
    for (_, label_class, detection_class), group in groups.items():
        class_id = label_class if detection_class == NONE else detection_class  # the objects' class, by the model
        strengths = np.array([each.strength for each in group])
        far_weaker = np.searchsorted(np.sort(strengths), strengths - LIKE_STRENGTH)
        others_like_it = len(group) - 1 - far_weaker
        rates = others_like_it / (label_counts[class_id] + CLEAN_LABELS)
        scores = strengths * COMMON_RATE / (COMMON_RATE + rates)
        for each, score in zip(group, scores.tolist(), strict=True):
            yield replace(each, score=score)
