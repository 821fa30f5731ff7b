"""The training loop: steps, and between them logging, checkpoints and validation."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from memdet.config.lazy import instantiate
from memdet.engine.checkpoints import Progress, save_checkpoint
from memdet.engine.job import Job, Validation
from memdet.engine.journal import Journal, format_status
from memdet.engine.optimizer import set_rates
from memdet.engine.recovery import Recovery
from memdet.errors import DoesNotFitError, MemdetError
from memdet.execution import Execution
from memdet.results.report import Reporter
from memdet.results.run import WEIGHTS_FILES

BAD_STEPS_IN_A_ROW = 10
AUTO_EVALUATIONS, LEAST_AUTO_PERIOD = 8, 100
REPORT_SECONDS = 120


class Loop:
    def __init__(self, job: Job, recovery: Recovery, progress: Progress, journal: Journal, reporter: Reporter) -> None:
        self.job, self.recovery, self.progress, self.journal, self.reporter = job, recovery, progress, journal, reporter
        self.learner, self.settings = recovery.learner, job.settings
        self.steps: int = job.config.train.max_iter
        self.schedule: Callable[[float], float] = instantiate(job.config.lr_multiplier)
        self._window: dict[str, list[float]] = defaultdict(list)  # since the last logged line
        self._peaks: dict[str, int] = {}
        self._bad_in_a_row = 0
        self._reported_at = time.monotonic()

    @property
    def folder(self) -> Path:
        return self.journal.folder

    def run(self) -> Validation:
        """Train to the last step, and return the final weights' validation."""
        batches = self.job.batches(self.progress.steps, self.learner.model.device)
        try:
            with closing(batches), self.journal.bar("training") as show:
                while self.progress.steps < self.steps:
                    self._step(batches)
                    self._log(show)
                    if self.progress.steps < self.steps:
                        self._between_steps()
        except DoesNotFitError as error:
            raise DoesNotFitError(
                f"{error}\nThe run is saved in {self._save()}; --resume goes on from there."
            ) from None
        self._save()
        self.job.save_weights(self.learner.model, self.folder / WEIGHTS_FILES["final"])
        return self._validate(is_final=True)

    def _step(self, batches: Iterator[list[Any]]) -> None:
        started = time.perf_counter()
        samples = next(batches)
        loaded = time.perf_counter()
        rate = set_rates(self.learner.optimizer, self.schedule(self.progress.steps / self.steps))
        describe = partial(self.job.describe, samples)
        shares = self.recovery.accumulate(samples, self.learner.model.normalisers(samples), describe)
        norm = self.learner.update()
        losses = {name: share.item() for name, share in shares.items()}
        self.progress.steps += 1

        values = {"lr": rate, "time": time.perf_counter() - started, "data_time": loaded - started}
        if math.isfinite(norm):
            self._bad_in_a_row = 0
            values |= {"total_loss": sum(losses.values()), **losses, "grad_norm": norm}
        else:
            self._count_bad_step(math.isfinite(sum(losses.values())), describe)
        for name, value in values.items():
            self._window[name].append(value)
        self.job.show_samples(self.reporter, samples)

    def _count_bad_step(self, loss_is_finite: bool, describe: Callable[[], str]) -> None:
        self.progress.skipped_steps += 1
        if loss_is_finite and self.learner.scaler.get_scale() > 1:
            return  # fp16's scaler is finding its range
        self._bad_in_a_row += 1
        self.journal.say(f"Step {self.progress.steps} was skipped: its gradient is not finite. It held {describe()}.")
        if self._bad_in_a_row >= BAD_STEPS_IN_A_ROW:
            raise MemdetError(
                f"Training has diverged: {BAD_STEPS_IN_A_ROW} steps in a row were not finite. "
                "Lower optimizer.lr, or set train.amp.enabled=False."
            )

    def _log(self, show: Callable[..., None]) -> None:
        done = self.progress.steps
        values = {name: fmean(series) for name, series in self._window.items()} | {"lr": self._window["lr"][-1]}
        is_due = done == 1 or done == self.steps or _is_due(done, self.settings.log_period)
        if is_due:
            self._peaks = self.recovery.meter.take_peaks()
        values |= self._peaks
        ram_bytes = psutil.Process().memory_info().rss
        status = format_status(values, self.settings.total_batch_size, self.steps - done, ram_bytes)
        show(completed=done, total=self.steps, status=status)
        if is_due:
            self.journal.say_step(done, self.steps, status)
            values["micro_batch_size"] = self.recovery.memory.micro_batch_size
            self._record(values | {"skipped_steps": self.progress.skipped_steps})
            self._window.clear()

    def _between_steps(self) -> None:
        auto = max(math.ceil(self.steps / AUTO_EVALUATIONS), LEAST_AUTO_PERIOD)
        evaluate, save = (
            _is_due(self.progress.steps, auto if period is None else period)
            for period in (self.settings.eval_period, self.settings.checkpoint_period)
        )
        if save:
            self._save()  # first, in case the evaluation fails
        if evaluate:
            self._validate(is_final=False)
        elif time.monotonic() - self._reported_at > REPORT_SECONDS:
            self._report()

    def _validate(self, is_final: bool) -> Validation:
        validation = validate(self.job, self.recovery, self.journal)
        merit, best = validation.merit, self.progress.best_merit
        is_best = best is None or (merit is not None and merit > best)
        if is_best:
            self.progress.best_merit = merit
            self.job.save_weights(self.learner.model, self.folder / WEIGHTS_FILES["best"])
        heading = f"Validation after step {self.progress.steps}{', the best so far' if is_best else ''}:"
        self.journal.say_scores(heading, validation.scores, per_class=is_final)
        self._record(validation.scores)
        self.job.show_validation(self.reporter, self.progress.steps - 1, validation, is_best, is_final)
        self._report()
        return validation

    def _record(self, values: dict[str, Any]) -> None:
        self.journal.record(self.progress.steps - 1, values)
        self.reporter.log_scalars(self.progress.steps - 1, values)

    def _report(self) -> None:
        self.reporter.write()
        self._reported_at = time.monotonic()

    def _save(self) -> Path:
        return save_checkpoint(self.folder, self.learner, self.progress, self.settings.checkpoints_kept)


def validate(job: Job, recovery: Recovery, journal: Journal) -> Validation:
    def attempt() -> Validation:
        with journal.bar("validating") as show:
            execution = Execution(recovery.learner.target)
            return job.validate(recovery.learner.model, execution, lambda total: show(total=total, advance=1))

    return recovery.evaluate(attempt)


def _is_due(steps: int, period: int) -> bool:
    return period > 0 and steps % period == 0
