"""The report's account of one evaluation: classes, curves, confusions and pictures."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from memdet.data.annotations.drawing import class_color
from memdet.evaluation.analysis import NOTHING
from memdet.inference.thresholds import Thresholds
from memdet.report.charts import INK, PALETTE, Chart, Line, data_uri
from memdet.runs.summary import Summary

PicturePath = Callable[[str, int], Path]  # takes a picture's kind, "worst" or "example", and its number from 1

MOST_CURVES = len(PALETTE)
MOST_LISTED = 20  # classes, in the confusion matrix and in the legend of colours
MISTAKE_NAMES = {"wrong_class": "of another class", "missed": "missed", "false": "false"}


class Confusion:
    """A confusion matrix that holds only the cells that are not empty. The class NOTHING is the background."""

    def __init__(self, summary: Summary) -> None:
        self.cells = Counter({(true, predicted): count for true, predicted, count in summary.confusion})
        self.true: Counter[int] = Counter()  # the sum of each row
        self.predicted: Counter[int] = Counter()  # and of each column
        for (true, predicted), count in self.cells.items():
            self.true[true] += count
            self.predicted[predicted] += count

    def precision(self, class_id: int) -> float | None:
        """From 0 to 1, or None without any detection of the class."""
        return _share(self.cells[class_id, class_id], self.predicted[class_id])

    def recall(self, class_id: int) -> float | None:
        """From 0 to 1, or None without any object of the class."""
        return _share(self.cells[class_id, class_id], self.true[class_id])

    def mistakes(self, class_id: int) -> int:
        return self.true[class_id] + self.predicted[class_id] - 2 * self.cells[class_id, class_id]


def evaluation_section(
    picture_path: PicturePath, classes: Sequence[str], summary: Summary, given: Thresholds | None = None
) -> dict[str, Any]:
    """Return what the page shows of an evaluation. Thresholds are `given` if they were not chosen on these images."""
    counts = Confusion(summary)
    thresholds = given or Thresholds(summary.threshold)
    charts = [_precision_chart(summary), _threshold_chart(summary, given)]
    colours = {}
    if len(classes) <= MOST_LISTED:
        colours = {name: class_color(index) for index, name in enumerate(classes)}
    return {
        "summary": summary,
        "is_tuned": given is None,
        "thresholds": thresholds.describe(classes),
        "has_one_threshold": not thresholds.by_class,
        "object_count": counts.true.total() - counts.true[NOTHING],
        "is_oriented": _box_task(summary) == "obb",
        "has_masks": "segm/AP" in summary.scores,
        "classes": _class_rows(classes, summary, counts),
        "charts": [chart for chart in charts if chart],
        "confusion": _confusion_table(classes, counts),
        "colours": colours,
        "worst": _pictures(picture_path, "worst", summary.worst),
        "examples": _pictures(picture_path, "example", summary.examples),
    }


def describe_mistakes(counts: Mapping[str, Any]) -> str:
    """Word one image's mistakes, as in `1 of another class, 2 missed`."""
    parts = [f"{counts[key]} {name}" for key, name in MISTAKE_NAMES.items() if counts.get(key)]
    return ", ".join(parts) or "no mistake"


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _box_task(summary: Summary) -> str:
    """An oriented model's boxes are judged as oriented boxes, and not by their hulls."""
    return "obb" if "obb/AP" in summary.scores else "bbox"


def _class_rows(classes: Sequence[str], summary: Summary, counts: Confusion) -> list[dict[str, Any]]:
    """Return a row for each class, the weakest first. Classes without objects come last."""
    rows: list[dict[str, Any]] = []
    for index, name in enumerate(classes):
        rows.append(
            {
                "name": name,
                "objects": counts.true[index],
                "box_ap": summary.scores.get(f"{_box_task(summary)}/AP-{name}"),
                "mask_ap": summary.scores.get(f"segm/AP-{name}"),
                "precision": counts.precision(index),
                "recall": counts.recall(index),
            }
        )
    return sorted(rows, key=lambda row: (row["box_ap"] is None, row["box_ap"]))


def _precision_chart(summary: Summary) -> Chart:
    curves = summary.precision_curves
    names = list(curves)
    boxes = "Oriented boxes" if _box_task(summary) == "obb" else "Boxes"
    note = f"{boxes}, at IoU 0.5. The area under a curve is that class's AP50."
    if len(names) > MOST_CURVES:
        names = sorted(names, key=lambda name: sum(curves[name]))[:MOST_CURVES]
        note += f" These are the {MOST_CURVES} weakest of {len(curves)} classes."
    lines = [Line(name, colour, _by_recall(curves[name])) for name, colour in zip(names, cycle(PALETTE))]
    if len(curves) > 1:
        mean_curve = np.mean(list(curves.values()), axis=0).tolist()
        lines.append(Line("mean", INK, _by_recall(mean_curve), dashed=True))
    return Chart("precision_recall", "Precision against recall", lines, "recall", "precision", y_top=1, note=note)


def _by_recall(precisions: Sequence[float]) -> dict[float, float]:
    """A curve's precisions are for evenly spaced recalls, from 0 to 1."""
    recalls = np.linspace(0, 1, len(precisions)).tolist()
    return dict(zip(recalls, precisions, strict=True))


def _threshold_chart(summary: Summary, given: Thresholds | None) -> Chart:
    def points(name: str) -> dict[float, float]:
        pairs = zip(summary.sweep["threshold"], summary.sweep[name], strict=True)
        return {threshold: value for threshold, value in pairs if threshold is not None and value is not None}

    lines = [
        Line("precision", PALETTE[0], points("precision")),
        Line("recall", PALETTE[1], points("recall")),
        Line("F1", INK, points("f1")),
    ]
    if given and given.by_class:
        note = "The curves are for one threshold that all classes share."
        return Chart("threshold", "Score threshold", lines, "threshold", y_top=1, note=note)

    if given:
        meaning = "the threshold of this report"
    elif summary.operating_point:
        meaning = "the best F1"
    else:
        meaning = "the default, since no threshold finds an object"
    note = f"The dotted line at {summary.threshold:g} is {meaning}. Raise it for fewer false detections."
    return Chart("threshold", "Score threshold", lines, "threshold", y_top=1, mark_x=summary.threshold, note=note)


def _confusion_table(classes: Sequence[str], counts: Confusion) -> dict[str, Any]:
    """Return the matrix of the classes with the most mistakes. Its last row and column are the background."""
    worst_first = sorted(range(len(classes)), key=counts.mistakes, reverse=True)
    shown = sorted(worst_first[:MOST_LISTED])

    rows = []
    for true in [*shown, NOTHING]:
        cells = []
        for predicted in [*shown, NOTHING]:
            count = counts.cells[true, predicted]
            # The background has no number of objects, so its cells are shares of their columns.
            whole = counts.predicted[predicted] if true == NOTHING else counts.true[true]
            cells.append({"count": count, "share": count / max(whole, 1), "right": true == predicted})
        name = None if true == NOTHING else classes[true]
        rows.append({"name": name, "cells": cells})
    return {"names": [classes[index] for index in shown], "rows": rows, "left_out": len(classes) - len(shown)}


def _pictures(picture_path: PicturePath, kind: str, images: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add to each image its picture, as a data URI. An image that could not be drawn is left out."""
    pictures = []
    for number, image in enumerate(images, start=1):
        path = picture_path(kind, number)
        if path.exists():
            pictures.append(image | {"source": data_uri("image/jpeg", path.read_bytes())})
    return pictures
