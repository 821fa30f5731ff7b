"""The findings of an audit in the user's terms, and how far those of each split can be trusted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from memdet.evaluation.analysis import sweep_thresholds
from memdet.evaluation.disagreements import (
    LOOSE,
    MISSING,
    NONE,
    SPURIOUS,
    WRONG_CLASS,
    Disagreement,
    find_disagreements,
)
from memdet.evaluation.evaluate import Predicted
from memdet.evaluation.labelled import Labelled
from memdet.evaluation.scoring import truth_for
from memdet.structures import Instances

KINDS = {WRONG_CLASS: "Wrong class", MISSING: "Missing label", SPURIOUS: "Label on nothing", LOOSE: "Loose box"}
WEAK_F1 = 0.6  # under this, the model's own mistakes far outnumber those of any ordinary labels

Box = list[float]  # x0, y0, x1, y1
Corners = list[list[float]]  # of an oriented box: four points, in order round it


@dataclass(frozen=True)
class Finding:
    """One likely mistake. Its coordinates are pixels of the upright image."""

    file: str
    split: str
    kind: str  # a key of KINDS
    box: Box  # of the label, or where a label is missing, of the detection
    label: str | None  # the label's class; None where a label is missing
    suggested: str | None  # the detection's class; None for a label on nothing
    score: float  # from 0 to 1. It ranks the findings, and is no probability.
    suggested_box: Box | None = None
    corners: Corners | None = None
    suggested_corners: Corners | None = None

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        if self.corners is None:
            del content["corners"], content["suggested_corners"]
        return content


@dataclass(frozen=True)
class SplitTrust:
    """What decides how far the findings in a split can be trusted."""

    split: str
    images: int
    findings: int
    learned: bool | None  # whether the model was trained on these images; None if that is unknown
    f1: float | None  # of the model against these labels, at its best threshold; None if there are no labels

    @property
    def advice(self) -> str:
        if self.learned is None:
            text = "The model's training images are not at hand. If these are among them, some mistakes stay hidden."
        elif self.learned:
            text = (
                "The model was trained on these labels, and has learned some of their mistakes. "
                "What is listed deserves a look, but other mistakes stay hidden."
            )
        else:
            text = "The model was not trained on these labels, so it judges them without bias."
        if self.f1 is None:
            return f"{text} These images have no labels, so every detection is listed as missing."
        text += f" It agrees with them to an F1 of {100 * self.f1:.0f}."
        if self.f1 < WEAK_F1:
            text += " That is low, so most of what is listed will be the model's own mistakes. Train it for longer."
        return text


def audit_splits(parts: Sequence[Predicted], classes: Sequence[str]) -> tuple[list[Finding], list[SplitTrust]]:
    """Return the findings of all parts, the likeliest first, and how far to trust each part."""
    places = []  # for each image, the number of its part and its index in that
    truths = []
    predictions = []
    for number, part in enumerate(parts):
        for index, prediction in enumerate(part.predictions):
            places.append((number, index))
            truths.append(_labels_of(part.labelled, index, prediction))
            predictions.append(prediction)

    findings = []
    counts: Counter[int] = Counter()
    for each in find_disagreements(truths, predictions, len(classes)):
        number, index = places[each.image]
        labelled = parts[number].labelled
        file = labelled.records.file_name(index)
        findings.append(_finding(each, truths[each.image], predictions[each.image], classes, file, labelled.split))
        counts[number] += 1

    splits = []
    start = 0
    for number, part in enumerate(parts):
        end = start + len(part.predictions)
        f1 = None
        if part.labelled.has_objects:
            f1 = float(sweep_thresholds(truths[start:end], part.predictions).f1.max())
        learned = part.labelled.on_training_images if part.labelled.is_checked else None
        splits.append(SplitTrust(part.labelled.split, len(part.predictions), counts[number], learned, f1))
        start = end
    return findings, splits


def _labels_of(labelled: Labelled, index: int, prediction: Instances) -> Instances:
    """Return an image's labels, numbered by the model's classes.

    A label of a class that the model does not know becomes a crowd region. So it is not judged, and whatever the model
    takes its object for is not called a missing label.
    """
    truth = truth_for(labelled.records[index], prediction)
    classes = np.array([labelled.class_ids.get(each, NONE) for each in truth.classes.tolist()], np.int64)
    return replace(truth, classes=classes, crowd=truth.crowd | (classes == NONE), masks=None)


def _finding(
    disagreement: Disagreement, truth: Instances, found: Instances, classes: Sequence[str], file: str, split: str
) -> Finding:
    label = suggested = suggested_box = suggested_corners = None
    if disagreement.detection != NONE:
        suggested = classes[found.classes[disagreement.detection]]
        suggested_box, suggested_corners = _shape_of(found, disagreement.detection)
    if disagreement.label == NONE:
        box, corners = _shape_of(found, disagreement.detection)
    else:
        label = classes[truth.classes[disagreement.label]]
        box, corners = _shape_of(truth, disagreement.label)
    return Finding(
        file=file,
        split=split,
        kind=disagreement.kind,
        box=box,
        label=label,
        suggested=suggested,
        score=round(disagreement.score, 4),
        suggested_box=suggested_box,
        corners=corners,
        suggested_corners=suggested_corners,
    )


def _shape_of(objects: Instances, index: int) -> tuple[Box, Corners | None]:
    box = objects.boxes[index].astype(np.float64).round(2).tolist()
    if objects.corners is None:
        return box, None
    return box, objects.corners[index].astype(np.float64).round(2).tolist()
