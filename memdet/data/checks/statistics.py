"""A dataset in figures, as plain data: what `memdet check` prints."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.records import Dataset, Records
from memdet.data.loading.tiles import choose_tile_size
from memdet.data.problems import Problem, by_kind

PERCENTILES = {"min": 0, "p5": 5, "median": 50, "p95": 95, "max": 100}
USUAL_INPUT_SIZES = 640, 1024  # vitdet_s and vitdet_b


def summarise(dataset: Dataset, problems: list[Problem]) -> dict[str, Any]:
    """Count the labels as read: objects that training leaves out are included."""
    sizes: list[NDArray[Any]] = [np.empty((0, 2))]
    boxes = [np.empty((0, 4))]
    for records in dataset.splits.values():
        has_known_size = records.sizes.max(axis=1) > 1  # 1x1 stands for unknown
        sized = records.select(np.flatnonzero(has_known_size))
        sizes.append(sized.sizes)
        boxes.append(sized.boxes[sized.trainable])
    heights, widths = np.concatenate(sizes).T
    x0, y0, x1, y1 = np.concatenate(boxes).T
    most_objects, densest_file = max(map(densest, dataset.splits.values()), default=(0, None))
    return {
        "source": dataset.source,
        "format": dataset.format,
        "classes": dataset.classes,
        "splits": {name: _count(records, dataset.classes) for name, records in dataset.splits.items()},
        "image_width": _spread(widths),
        "image_height": _spread(heights),
        "object_size": _spread(np.sqrt((x1 - x0) * (y1 - y0))),
        "densest": {"file": densest_file, "objects": most_objects},
        "problems": [describe(problem) for group in by_kind(problems).values() for problem in group],
    }


def tile_choices(dataset: Dataset) -> list[dict[str, Any]]:
    """Say what `train.tile_size=auto` stands for at the usual input sizes."""
    records = dataset.splits.get("train")
    if not records:
        return []
    choices = []
    for side in USUAL_INPUT_SIZES:
        tile_size, reason = choose_tile_size(records, (side, side))
        choices.append({"image_size": side, "tile_size": tile_size, "reason": reason})
    return choices


def describe(problem: Problem) -> dict[str, Any]:
    """Return a problem as `memdet check --json` prints it."""
    message = problem.message
    if problem.place:
        message = f"{problem.place}: {message}"
    return {
        "kind": problem.kind,
        "severity": problem.severity,
        "file": problem.file,
        "line": problem.line,
        "message": message,
    }


def densest(records: Records) -> tuple[int, str]:
    """Return the most objects in one image, crowd regions aside, and that image."""
    counts = np.bincount(records.owners[~records.crowd], minlength=len(records))
    return int(counts.max()), records.file_name(int(counts.argmax()))


def _count(records: Records, classes: list[str]) -> dict[str, Any]:
    class_ids = records.class_ids[~records.ignored]  # a region such as DontCare has only borrowed its class
    per_class = np.bincount(class_ids, minlength=len(classes)).tolist()
    return {
        "images": len(records),
        "objects": len(records.class_ids),
        "masks": int(records.has_mask.sum()),
        "turned": int(records.is_turned.sum()),
        "crowd": int(records.crowd.sum()),
        "background_images": int((records.object_counts == 0).sum()),
        "per_class": dict(zip(classes, per_class, strict=True)),
    }


def _spread(values: NDArray[Any]) -> dict[str, float] | None:
    if not len(values):
        return None
    figures = np.percentile(values, list(PERCENTILES.values()), method="nearest").round(1).tolist()
    return dict(zip(PERCENTILES, figures, strict=True))
