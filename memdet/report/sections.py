"""The report's account of one evaluation: classes, curves, confusions and pictures."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from memdet.data.annotations.drawing import class_color
from memdet.report.charts import INK, PALETTE, Chart, Line, data_uri
from memdet.runs.summary import Summary

MOST_CURVES = len(PALETTE)
MOST_LISTED = 20


class Confusion:
    """A confusion matrix that holds only the cells that are not empty. Class -1 is the background."""

    def __init__(self, summary: Summary) -> None:
        self.cells = Counter({(true, predicted): count for true, predicted, count in summary.confusion})
        self.true: Counter[int] = Counter()
        self.predicted: Counter[int] = Counter()
        for (true, predicted), count in self.cells.items():
            self.true[true] += count
            self.predicted[predicted] += count


def evaluation_section(
    picture_path: Callable[[str, int], Path], classes: Sequence[str], summary: Summary, is_tuned: bool = True
) -> dict[str, Any]:
    """`picture_path` takes a kind and a number. `is_tuned` says that the threshold was chosen on these images."""
    counts = Confusion(summary)
    return {
        "summary": summary,
        "is_tuned": is_tuned,
        "object_count": counts.true.total() - counts.true[-1],
        "has_masks": "segm/AP" in summary.scores,
        "classes": _class_rows(classes, summary, counts),
        "charts": [chart for chart in (_precision_chart(summary), _threshold_chart(summary, is_tuned)) if chart],
        "confusion": _confusion_table(classes, counts),
        "colours": {name: class_color(index) for index, name in enumerate(classes) if len(classes) <= MOST_LISTED},
        "worst": _pictures(picture_path, "worst", summary.worst),
        "examples": _pictures(picture_path, "example", summary.examples),
    }


def _class_rows(classes: Sequence[str], summary: Summary, counts: Confusion) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for index, name in enumerate(classes):
        right, objects, detections = counts.cells[index, index], counts.true[index], counts.predicted[index]
        rows.append(
            {
                "name": name,
                "objects": objects,
                "box_ap": summary.scores.get(f"bbox/AP-{name}"),
                "mask_ap": summary.scores.get(f"segm/AP-{name}"),
                "precision": 100 * right / detections if detections else None,
                "recall": 100 * right / objects if objects else None,
            }
        )
    return sorted(rows, key=lambda row: (row["box_ap"] is None, row["box_ap"]))


def _precision_chart(summary: Summary) -> Chart:
    curves = summary.precision_curves
    names = list(curves)
    note = "Boxes, at IoU 0.5. The area under a curve is that class's AP50."
    if len(names) > MOST_CURVES:
        names = sorted(names, key=lambda name: sum(curves[name]))[:MOST_CURVES]
        note += f" These are the {MOST_CURVES} weakest of {len(curves)} classes."
    lines = [Line(name, colour, _by_recall(curves[name])) for name, colour in zip(names, cycle(PALETTE))]
    if len(curves) > 1:
        lines.append(Line("mean", INK, _by_recall(np.mean(list(curves.values()), axis=0).tolist()), dashed=True))
    return Chart("precision_recall", "Precision against recall", lines, "recall", "precision", y_top=1, note=note)


def _by_recall(precisions: Sequence[float]) -> dict[float, float]:
    return dict(zip(np.linspace(0, 1, len(precisions)).tolist(), precisions, strict=True))


def _threshold_chart(summary: Summary, is_tuned: bool) -> Chart:
    def points(name: str) -> dict[float, float]:
        pairs = zip(summary.sweep["threshold"], summary.sweep[name], strict=True)
        return {threshold: value for threshold, value in pairs if threshold is not None and value is not None}

    lines = [
        Line("precision", PALETTE[0], points("precision")),
        Line("recall", PALETTE[1], points("recall")),
        Line("F1", INK, points("f1")),
    ]
    found = "the best F1" if summary.operating_point else "the default, since no threshold finds an object"
    found = found if is_tuned else "the threshold that predict uses"
    note = f"The dotted line at {summary.threshold:g} is {found}. Raise it for fewer false detections."
    return Chart("threshold", "Score threshold", lines, "threshold", y_top=1, mark_x=summary.threshold, note=note)


def _confusion_table(classes: Sequence[str], counts: Confusion) -> dict[str, Any]:
    mistakes = np.array(
        [counts.true[at] + counts.predicted[at] - 2 * counts.cells[at, at] for at in range(len(classes))]
    )
    shown = sorted(np.argsort(-mistakes, kind="stable")[:MOST_LISTED].tolist())

    def cell(true: int, predicted: int) -> dict[str, Any]:
        count, whole = counts.cells[true, predicted], counts.true[true] if true >= 0 else counts.predicted[predicted]
        return {"count": count, "share": count / max(whole, 1), "right": true == predicted}

    rows = [
        {"name": classes[true] if true >= 0 else None, "cells": [cell(true, predicted) for predicted in [*shown, -1]]}
        for true in [*shown, -1]
    ]
    return {"names": [classes[index] for index in shown], "rows": rows, "left_out": len(classes) - len(shown)}


def _pictures(path_of: Callable[[str, int], Path], kind: str, images: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    paths = [path_of(kind, number) for number in range(1, len(images) + 1)]
    pairs = zip(images, paths, strict=True)
    return [image | {"source": data_uri("image/jpeg", path.read_bytes())} for image, path in pairs if path.exists()]
