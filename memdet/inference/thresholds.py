"""The least score at which a detection is kept: one for all classes, one for each, or one that meets a goal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from memdet.errors import InputError
from memdet.structures import Instances

# As a user gives it: one score, or scores by the class's name or number. The key None stands for all other classes.
Threshold = float | Mapping[Any, float]
# The columns `threshold`, `precision`, `recall` and `f1`, at rising thresholds. Precision is None without a detection.
SweepTable = Mapping[str, Sequence[float | None]]


@dataclass(frozen=True)
class Thresholds:
    """A threshold for every class."""

    default: float
    by_class: Mapping[int, float] = field(default_factory=dict)  # of the classes that have their own

    def __post_init__(self) -> None:
        for value in (self.default, *self.by_class.values()):
            if not _is_share(value):
                raise InputError(f"The threshold is {value!r}, but scores lie between 0 and 1.")

    @property
    def lowest(self) -> float:
        return min([self.default, *self.by_class.values()])

    def of(self, class_id: int) -> float:
        return self.by_class.get(class_id, self.default)

    def apply(self, detections: Instances) -> Instances:
        """Return the detections, in NumPy arrays, that reach the threshold of their class."""
        limits = np.array([self.of(class_id) for class_id in detections.classes.tolist()], np.float64)
        return detections[detections.scores.astype(np.float64) >= limits]

    def describe(self, classes: Sequence[str]) -> str:
        """Return text such as `0.5`, or `0.3 for cat, 0.5 for the other classes`."""
        if not self.by_class:
            return f"{self.default:g}"
        parts = [f"{value:g} for {classes[class_id]}" for class_id, value in self.by_class.items()]
        if len(self.by_class) < len(classes):
            parts.append(f"{self.default:g} for the other classes")
        return ", ".join(parts)


@dataclass(frozen=True)
class Goal:
    """A recall or a precision that the threshold must reach on the validation images, over all classes together."""

    measure: str  # "recall" or "precision"
    share: float

    @classmethod
    def of(cls, threshold: object, recall: float | None, precision: float | None) -> "Goal | None":
        """Check the three ways to ask for a threshold, and return the goal if one is given."""
        if sum(value is not None for value in (threshold, recall, precision)) > 1:
            raise InputError("Give only one of threshold, recall and precision, since each decides the threshold.")
        for measure, share in (("recall", recall), ("precision", precision)):
            if share is None:
                continue
            if not _is_share(share) or share == 0:
                raise InputError(f"The {measure} is {share!r}, but must be above 0 and at most 1, such as 0.95.")
            return cls(measure, share)
        return None

    def choose(self, sweep: SweepTable) -> dict[str, Any]:
        """Return the row of the sweep that reaches the goal and gives up least, or say what can be reached."""
        rows: list[dict[str, Any]] = [dict(zip(sweep, row, strict=True)) for row in zip(*sweep.values(), strict=False)]
        rows = [row for row in rows if row.get("threshold") and row.get("recall") and row.get("precision")]
        if not rows:
            raise InputError(f"No threshold gives a {self}: the model finds none of the objects in validation.")
        reaching = [row for row in rows if row[self.measure] >= self.share]
        if not reaching:
            raise InputError(self._describe_shortfall(rows))

        # Of the thresholds that find the same detections, the middle one is furthest from a change on new images.
        best = max(self._merit(row) for row in reaching)
        equally_good = [row for row in reaching if self._merit(row) == best]
        return equally_good[len(equally_good) // 2]

    def __str__(self) -> str:
        return f"{self.measure} of {self.share:g}"

    @property
    def _other_measure(self) -> str:
        return "precision" if self.measure == "recall" else "recall"

    def _merit(self, row: dict[str, Any]) -> tuple[float, float]:
        return row[self._other_measure], row[self.measure]

    def _describe_shortfall(self, rows: list[dict[str, Any]]) -> str:
        other = self._other_measure
        closest = max(rows, key=lambda row: (row[self.measure], row[other]))
        return (
            f"No threshold gives a {self} on the validation images. The most is {closest[self.measure]:g}, at "
            f"threshold {closest['threshold']:g}, where the {other} is {closest[other]:g}. Ask for less, or train a "
            "better model."
        )


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1
