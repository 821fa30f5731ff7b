"""How long a whole run takes, given the time of a step and of a validation image. And the reverse, for --hours."""

import math
import sys
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from memdet.data.annotations.records import Records
from memdet.data.loading.tiles import Tiling
from memdet.data.prepare import PreparedData
from memdet.engine.loop import period_in_steps
from memdet.inference.tiles import places_in


@dataclass(frozen=True)
class Pace:
    step_seconds: float
    window_seconds: float  # to validate one window: an image, or a tile if there are tiles


@dataclass(frozen=True)
class Scoring:
    """What a run scores, on each GPU, beside its steps."""

    validation_windows: int = 0  # in each validation
    test_windows: int = 0  # once, at the end
    eval_period: int | None = None  # as in `Settings`

    @classmethod
    def of(cls, data: PreparedData | None, tiling: Tiling | None, eval_period: int | None, ranks: int = 1) -> "Scoring":
        if data is None:
            return cls(eval_period=eval_period)
        validation_windows = window_count(data.splits["val"], tiling)
        test_windows = window_count(data.splits["test"], tiling) if data.has_test_split else 0
        return cls(math.ceil(validation_windows / ranks), math.ceil(test_windows / ranks), eval_period)

    def validations(self, steps: int) -> int:
        """A run validates at each period, and after its last step."""
        period = period_in_steps(self.eval_period, steps)
        if period == 0:
            return 1
        return math.ceil(steps / period)


def format_length(steps: int, epochs: float) -> str:
    """As in "615 steps, 24 epochs"."""
    epochs_text = f"{epochs:.3g}" if epochs < 100 else f"{epochs:,.0f}"
    return f"{steps:,} step{'' if steps == 1 else 's'}, {epochs_text} epoch{'' if epochs_text == '1' else 's'}"


def window_count(records: Records, tiling: Tiling | None) -> int:
    """Count the inputs that the model gets when it predicts on these images."""
    if tiling is None:
        return len(records)
    sizes, counts = np.unique(records.sizes, axis=0, return_counts=True)
    total = 0
    for (height, width), count in zip(sizes.tolist(), counts.tolist(), strict=True):
        total += count * len(places_in(height, width, tiling))
    return total


def total_seconds(steps: int, pace: Pace, scoring: Scoring) -> float:
    windows = scoring.validations(steps) * scoring.validation_windows + scoring.test_windows
    return steps * pace.step_seconds + windows * pace.window_seconds


def steps_within(seconds: float, pace: Pace, scoring: Scoring) -> int:
    """Return the most steps with which a run ends in this time, and at least one."""
    most = min(int(seconds / pace.step_seconds), sys.maxsize - 1)
    fitting = bisect_right(range(1, most + 1), seconds, key=lambda steps: total_seconds(steps, pace, scoring))
    return max(fitting, 1)
