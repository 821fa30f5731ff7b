"""evaluation.json: what a run keeps of its best, final and test evaluations, for the report, `predict` and `eval`."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from memdet.files import write_text
from memdet.runs.layout import SUMMARY_FILE
from memdet.runs.typed import as_typed

DEFAULT_THRESHOLD = 0.5
ON_TRAINING_IMAGES = "These scores are on training images, so they are too high."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """One evaluation of some weights on some images."""

    step: int
    image_count: int
    fingerprint: str  # of the images' names
    scores: dict[str, float | None]
    precision_curves: dict[str, list[float]]
    # Threshold, precision, recall and f1 where F1 is best; None if it is 0. At a threshold that other images chose,
    # there may be no detection, and then no precision.
    operating_point: dict[str, float | None] | None
    sweep: dict[str, list[float | None]]  # the same four, over all thresholds
    confusion: list[list[int]]  # true class, predicted class, count; -1 is the background
    worst: list[dict[str, Any]]  # index, file, missed, false
    examples: list[dict[str, Any]]
    on_training_images: bool = False  # there were no others to score

    @property
    def threshold(self) -> float:
        threshold = self.operating_point["threshold"] if self.operating_point else None
        return DEFAULT_THRESHOLD if threshold is None else threshold


def write_summaries(folder: Path, summaries: Mapping[str, Summary]) -> None:
    write_text(folder / SUMMARY_FILE, json.dumps({name: asdict(summary) for name, summary in summaries.items()}))


def read_summaries(folder: Path) -> dict[str, Summary]:
    """Return the summaries by name, `best`, `final` and `test`. A run still predicts without them."""
    path = folder / SUMMARY_FILE
    if not path.exists():
        return {}
    try:
        summaries = as_typed(dict[str, Summary], json.loads(path.read_text(encoding="utf-8")))
        if not all(0 <= summary.threshold <= 1 for summary in summaries.values()):
            raise ValueError("a threshold lies outside 0 to 1")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        logger.warning("%s is damaged and is ignored: %s", path, error)
        return {}
    return summaries
