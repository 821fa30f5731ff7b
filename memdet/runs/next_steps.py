"""What a run tells its user at its end: the threshold that it has chosen, and the commands that usually follow."""

import os
from pathlib import Path

from memdet.runs.stopped import quoted
from memdet.runs.summary import Summary, read_summaries


def next_steps(folder: Path, register: str | os.PathLike[str] | None = None) -> list[str]:
    """Return the lines to print. A run without an evaluation.json, such as one of detectron2's model, has none.

    `register` is the file that the run was given with --register, which the next commands need too.
    """
    best = read_summaries(folder).get("best")
    if best is None:
        return []
    run = quoted(folder)
    if register is not None:
        run = f"--register {quoted(Path(register).expanduser())} {run}"
    commands = {
        "find objects": f"memdet predict {run} YOUR_IMAGES --output found",
        "find wrong labels": f"memdet audit {run}",
        "export the model": f"memdet export {run} --format onnx --output model.onnx",
    }
    width = max(map(len, commands))
    lines = [_describe_threshold(best), "What you can do next:"]
    for purpose, command in commands.items():
        lines.append(f"  {purpose:<{width}}  {command}")
    return lines


def _describe_threshold(summary: Summary) -> str:
    point = summary.operating_point
    if point is None:
        return f"The model finds no object in validation at any threshold, so predict uses {summary.threshold:g}."
    where = "On the training images" if summary.on_training_images else "In validation"
    precision = 100 * (point["precision"] or 0)
    recall = 100 * (point["recall"] or 0)
    return (
        f"predict keeps the detections that score at least {summary.threshold:g}. {where}, that threshold has the best "
        f"F1, with precision {precision:.1f} and recall {recall:.1f}. --recall or --precision chooses another."
    )
