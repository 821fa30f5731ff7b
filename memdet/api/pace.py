"""The line in which a run says how long its steps really take, beside what was predicted."""

import logging
from collections.abc import Mapping

from memdet.callbacks import Callback, RunInfo
from memdet.timing.estimate import TimeEstimate
from memdet.units import format_duration

WARM_UP_STEPS = 20  # in which the loader starts, and kernels and graphs are prepared
MEASURED_STEPS = 40

logger = logging.getLogger(__name__)


class PaceReport(Callback):
    """Reports once: when enough steps have been measured, or else at the end of a shorter run."""

    def __init__(self, predicted: TimeEstimate | None) -> None:
        self.predicted = predicted
        self._last_logged = 0  # the steps since this start that the lines of the log have covered
        self._steps = 0  # that were measured
        self._seconds = 0.0  # of those together
        self._has_reported = False

    def on_log(self, run: RunInfo, metrics: Mapping[str, float]) -> None:
        """`metrics` has the mean time of the steps since the line before."""
        first, self._last_logged = self._last_logged, run.step - run.resumed_at
        is_long_run = run.max_iter - run.resumed_at >= WARM_UP_STEPS + MEASURED_STEPS
        warm_up_steps = WARM_UP_STEPS if is_long_run else 1
        if self._has_reported or self._last_logged <= warm_up_steps:
            return
        steps = self._last_logged - first
        self._steps += steps
        self._seconds += steps * metrics["time"]
        if self._steps >= MEASURED_STEPS or run.step == run.max_iter:
            self._has_reported = True
            logger.info(self._sentence(self._seconds / self._steps, run.max_iter))

    def _sentence(self, step_seconds: float, max_iter: int) -> str:
        sentence = f"A step takes {format_duration(step_seconds)}"
        if self.predicted:
            low, high = format_duration(self.predicted.low), format_duration(self.predicted.high)
            sentence += f", where {format_duration(self.predicted.seconds)} was predicted ({low} to {high})"
        all_steps = format_duration(step_seconds * max_iter)
        return f"{sentence}. At that pace the run's {max_iter:,} steps take {all_steps}, without validation."
