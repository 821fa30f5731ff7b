"""`memdet eval`: score a trained model on labelled images."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memdet.cli.run_options import add_labelled_data, add_prediction_options, add_run, add_threshold_options
from memdet.errors import InputError

if TYPE_CHECKING:
    from memdet.api.evaluate import Scores

TASKS = {"obb": "oriented", "bbox": "boxes", "segm": "masks"}
MOST_CLASSES = 20  # with more, the table has only the weakest
WEAKEST_CLASSES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_labelled_data(parser)
    parser.add_argument(
        "--split", metavar="NAME", help="score train, val or test (default: val, else test, else all images)"
    )
    add_threshold_options(parser)
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="write a report here, and the detections as JSON and COCO results"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    add_prediction_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from memdet.api.evaluate import evaluate

    scores = evaluate(**{name: value for name, value in vars(arguments).items() if name != "json"})
    asks_for_threshold = any(
        value is not None for value in (arguments.threshold, arguments.recall, arguments.precision)
    )
    has_objects = scores["bbox/AP"] is not None
    if arguments.json:
        print(json.dumps(_as_json(scores, asks_for_threshold), indent=2))
    elif has_objects:
        print(_table(scores, corner="on training images" if scores.on_training_images else ""))
    if has_objects:
        print(_precision_and_recall(scores, arguments), file=sys.stderr if arguments.json else sys.stdout)
    if scores.report:
        print(f"The report is {scores.report}.", file=sys.stderr)
    if scores.skipped:
        print(f"memdet: the scores leave out the {len(scores.skipped)} skipped images.", file=sys.stderr)
        return InputError.exit_status
    return 0


def _as_json(scores: "Scores", with_threshold: bool) -> dict[str, Any]:
    content: dict[str, Any] = dict(scores)
    if scores.on_training_images:
        content["on_training_images"] = True
    if with_threshold:
        content["operating_point"] = scores.operating_point
        content["by_class"] = scores.by_class
    return content


def _precision_and_recall(scores: "Scores", arguments: argparse.Namespace) -> str:
    point: Any = scores.operating_point
    boxes = "Oriented boxes" if "obb/AP" in scores else "Boxes"
    figures = (
        f"precision {_percent(point['precision'])}, recall {_percent(point['recall'])}, F1 {_percent(point['f1'])}"
    )
    if isinstance(arguments.threshold, Mapping):
        rows = [("", ["threshold", "precision", "recall"])]
        for name, own in scores.by_class.items():
            rows.append((name, [f"{own['threshold']:g}", _percent(own["precision"]), _percent(own["recall"])]))
        return f"{boxes} at IoU 0.5 and each class's threshold: {figures}.\n{_aligned(rows, cell_width=11)}"

    if arguments.threshold is not None:
        which = "your threshold"
    elif arguments.recall is not None:
        which = f"the threshold for a recall of {arguments.recall:g} in validation"
    elif arguments.precision is not None:
        which = f"the threshold for a precision of {arguments.precision:g} in validation"
    else:
        which = "predict's threshold"
    return f"{boxes} at IoU 0.5 and {which}, {point['threshold']:g}: {figures}."


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}"


def _table(scores: Mapping[str, float | None], corner: str = "") -> str:
    """Return a column for each task, and a row for each statistic and each class that has objects."""
    tasks = [task for task in TASKS if f"{task}/AP" in scores]
    box_scores = {}  # an oriented model's own scores come last, and so replace those of its hulls
    for key, value in scores.items():
        task, _, name = key.partition("/")
        if task in ("bbox", "obb") and value is not None:
            box_scores[name] = value
    overall_names = [name for name in box_scores if not name.startswith("AP-")]
    class_names = [name for name in box_scores if name.startswith("AP-")]  # such as AP-cat
    shown_classes = class_names
    if len(class_names) > MOST_CLASSES:
        shown_classes = sorted(class_names, key=lambda name: box_scores[name])[:WEAKEST_CLASSES]

    rows = [(corner, [TASKS[task] for task in tasks])]
    for name in overall_names + shown_classes:
        values = [scores.get(f"{task}/{name}") for task in tasks]
        rows.append((name, ["-" if value is None else f"{value:.1f}" for value in values]))
    table = _aligned(rows, cell_width=10 if "obb" in tasks else 8)
    if len(shown_classes) < len(class_names):
        table += f"\nThese are the {len(shown_classes)} weakest of {len(class_names)} classes. --json has them all."
    return table


def _aligned(rows: Sequence[tuple[str, Sequence[str]]], cell_width: int) -> str:
    title_width = max(len(title) for title, _ in rows)
    lines = []
    for title, cells in rows:
        lines.append(title.ljust(title_width) + "".join(cell.rjust(cell_width) for cell in cells))
    return "\n".join(lines)
