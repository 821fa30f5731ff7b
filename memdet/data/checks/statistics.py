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
    splits = dataset.splits.values()
    sized = [records.select(np.flatnonzero(records.sizes.max(1) > 1)) for records in splits]  # 1x1 stands for unknown
    sizes = np.concatenate([np.empty((0, 2)), *(records.sizes for records in sized)])
    boxes = np.concatenate([np.empty((0, 4)), *(records.boxes[records.trainable] for records in sized)])
    most_objects, densest_file = max(map(densest, splits), default=(0, None))
    return {
        "source": dataset.source,
        "format": dataset.format,
        "classes": dataset.classes,
        "splits": {name: _count(records, dataset.classes) for name, records in dataset.splits.items()},
        "image_width": _spread(sizes[:, 1]),
        "image_height": _spread(sizes[:, 0]),
        "object_size": _spread(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))),
        "densest": {"file": densest_file, "objects": most_objects},
        "problems": [describe(problem) for group in by_kind(problems).values() for problem in group],
    }


def tile_choices(dataset: Dataset) -> list[dict[str, Any]]:
    """Say what `train.tile_size=auto` stands for at the usual input sizes."""
    records = dataset.splits.get("train")
    choices = {side: choose_tile_size(records, (side, side)) for side in USUAL_INPUT_SIZES} if records else {}
    return [{"image_size": side, "tile_size": size, "reason": reason} for side, (size, reason) in choices.items()]


def describe(problem: Problem) -> dict[str, Any]:
    return {
        "kind": problem.kind,
        "severity": problem.severity,
        "file": problem.file,
        "line": problem.line,
        "message": f"{problem.place}: {problem.message}" if problem.place else problem.message,
    }


def densest(records: Records) -> tuple[int, str]:
    """Return the most objects in one image, crowd regions aside, and that image."""
    counts = np.bincount(records.owners[~records.crowd], minlength=len(records))
    return int(counts.max()), records.file_name(int(counts.argmax()))


def _count(records: Records, classes: list[str]) -> dict[str, Any]:
    per_class = np.bincount(records.class_ids, minlength=len(classes)).tolist()
    return {
        "images": len(records),
        "objects": sum(per_class),
        "masks": int(records.has_mask.sum()),
        "crowd": int(records.crowd.sum()),
        "background_images": int((records.object_counts == 0).sum()),
        "per_class": dict(zip(classes, per_class, strict=True)),
    }


def _spread(values: NDArray[Any]) -> dict[str, float] | None:
    if not len(values):
        return None
    figures = np.percentile(values, list(PERCENTILES.values()), method="nearest").round(1).tolist()
    return dict(zip(PERCENTILES, figures, strict=True))
