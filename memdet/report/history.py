"""The scalars of a run, by name and step. Iterations count from 0, as in metrics.json, and steps from 1."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np


class History:
    """Every number that a run has logged, such as its losses and scores."""

    def __init__(self) -> None:
        self._values: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self.step = 0

    def add(self, iteration: int, values: Mapping[str, Any]) -> None:
        self.step = max(self.step, iteration + 1)
        for name, value in finite_numbers(values).items():
            self._values[name][iteration + 1] = value

    def add_logged(self, metrics_path: Path, steps: int) -> None:
        """Take in the lines of a metrics.json up to the step at which a run resumes."""
        if not metrics_path.exists():
            return
        for line in metrics_path.read_text(encoding="utf-8", errors="replace").splitlines():
            with suppress(ValueError, KeyError, TypeError):  # a kill can leave half a line
                values = json.loads(line)
                if values["iteration"] < steps:
                    self.add(values["iteration"], values)

    @property
    def names(self) -> list[str]:
        return list(self._values)

    @property
    def steps_per_epoch(self) -> float | None:
        """None for a run whose epochs are unknown, or were not logged."""
        step, epoch = max(self._values.get("epoch", {}).items(), default=(0, 0))
        if epoch <= 0:
            return None
        return step / epoch

    def series(self, name: str) -> dict[int, float]:
        """Return one scalar's values by step, in order."""
        return dict(sorted(self._values.get(name, {}).items()))

    def last(self, name: str) -> float | None:
        points = self._values.get(name)
        if not points:
            return None
        return points[max(points)]

    def mean(self, name: str) -> float | None:
        """Return the mean over all steps, where each logged value stands for the steps since the one before."""
        points = self.series(name)
        if not points:
            return None
        return float(np.average(list(points.values()), weights=np.diff([0, *points])))


def finite_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Keep the values that can be drawn."""
    return {
        name: float(value)
        for name, value in values.items()
        if name != "iteration" and isinstance(value, Real) and math.isfinite(value)
    }
