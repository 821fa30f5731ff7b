"""What the loop shows of itself: the progress bar, metrics.json, the report and the callbacks."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from memdet.callbacks import Callbacks, RunInfo
from memdet.callbacks.loggers import TRACKERS
from memdet.config.lazy import to_plain
from memdet.engine.job import Job, Validation
from memdet.engine.logging import RunLog, log_scores, with_caveat
from memdet.engine.recovery import Recovery
from memdet.engine.signals import StoppedError
from memdet.engine.step import StepResult
from memdet.models.protocol import Trainable
from memdet.report import Reporter
from memdet.runs.checkpoints import Progress
from memdet.runs.description import recorded_sections
from memdet.units import format_size

REPORT_SECONDS = 120
TIMED_STEPS = 50  # for the time left

logger = logging.getLogger(__name__)


class DivergedError(Exception):
    """The weights are broken: step after step has a gradient that is NaN or infinite."""

    STEPS = 10  # in a row, whose gradient is not finite

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step


@dataclass
class UnreadStep:
    """A step whose losses are still on the device. Reading them at every step would make the host wait."""

    result: StepResult
    seconds: float
    data_seconds: float  # spent waiting for the loader
    costliest_image: str


@dataclass(frozen=True)
class StepValues:
    """One rank's results of a step, on the host."""

    grad_norm: float
    loss_scale: float
    losses: dict[str, float]
    costliest_image: str


class Monitor:
    """Every rank calls it. The main rank alone has a `reporter` and `callbacks`, and writes."""

    def __init__(
        self,
        job: Job,
        progress: Progress,
        log: RunLog,
        reporter: Reporter | None,
        show: Callable[..., None],  # updates the progress bar
        callbacks: Callbacks,
        run: RunInfo,
    ) -> None:
        self.job = job
        self.progress = progress
        self.log = log
        self.reporter = reporter
        self.show = show
        self.callbacks = callbacks
        self.run = run
        self._step_seconds: deque[float] = deque(maxlen=TIMED_STEPS)
        self._unread: list[UnreadStep] = []
        self._reported_at = time.monotonic()

    def tell(self, hook: str, *arguments: Any) -> None:
        """Call this hook of every callback."""
        self.run.step = self.progress.steps
        self.callbacks.call(hook, self.run, *arguments)

    def after_step(self, result: StepResult, samples: list[Any], seconds: float, data_seconds: float) -> None:
        """Show what is known without asking the device."""
        costliest_image = self.job.describe(samples) if samples else ""
        self._unread.append(UnreadStep(result, seconds, data_seconds, costliest_image))
        self._step_seconds.append(seconds)
        self.show(description=self._position(), completed=self.progress.steps, total=self.job.config.train.max_iter)
        if self.reporter:
            self.job.show_samples(self.reporter, samples)
        if time.monotonic() - self._reported_at > REPORT_SECONDS:
            self._write_report()

    def read_results(self) -> None:
        """Fetch the losses and norms of the steps since the last call, and count the steps that were skipped."""
        unread = self._unread
        self._unread = []
        if not unread:
            return
        started = time.perf_counter()
        own_values = _read_from_device(unread)
        unread[-1].seconds += time.perf_counter() - started  # the wait for the card belongs to these steps

        values_by_rank = self.job.comm.all_gather(own_values)
        first_step = self.progress.steps - len(unread) + 1
        for index, step in enumerate(unread):
            self._note_step(first_step + index, step, [values[index] for values in values_by_rank])

    def _note_step(self, number: int, step: UnreadStep, ranks: list[StepValues]) -> None:
        """Keep a step's metrics for the next line of the log."""
        losses = Counter[str]()
        for rank in ranks:
            losses.update(rank.losses)
        total_loss = losses.total()
        grad_norm = ranks[0].grad_norm  # this and the loss scale are the same on all ranks

        metrics = {"lr": step.result.lr, "time": step.seconds, "data_time": step.data_seconds}
        if math.isfinite(total_loss):  # also of a step that is skipped, as fp16's first few are
            metrics |= {"total_loss": total_loss, **losses}
        if math.isfinite(grad_norm):
            self.progress.bad_in_a_row = 0
            metrics["grad_norm"] = grad_norm
        else:
            self.progress.skipped_steps += 1
            scaler_is_finding_its_range = ranks[0].loss_scale > 1 and math.isfinite(total_loss)
            if not scaler_is_finding_its_range:
                self._count_bad_step(number, [rank.costliest_image for rank in ranks if rank.costliest_image])

        for name, value in metrics.items():
            self.progress.unlogged.setdefault(name, []).append(float(value))

    def log_metrics(self, recovery: Recovery) -> None:
        """Log the means of the steps since the last call."""
        self.read_results()
        self.log.gather_warnings()

        unlogged = self.progress.unlogged
        metrics = {name: fmean(series) for name, series in unlogged.items()}
        metrics["lr"] = unlogged["lr"][-1]
        metrics |= self._memory_use(recovery)
        metrics["skipped_steps"] = self.progress.skipped_steps
        if self.job.steps_per_epoch:
            metrics["epoch"] = self.progress.steps / self.job.steps_per_epoch
        unlogged.clear()

        status = self._status(metrics)
        self.show(status=status)
        logger.info("%s  %s", self._position(), status, extra={"shown_by_bar": True})
        self._record(metrics)
        self.tell("on_log", metrics)

    def _status(self, metrics: Mapping[str, float]) -> str:
        if "peak_memory_bytes" in metrics:
            memory = f"allocated {format_size(metrics['peak_memory_bytes'])}"
        else:
            memory = f"RAM {format_size(psutil.Process().memory_info().rss)}"
        if "peak_reserved_bytes" in metrics:
            memory += f", reserved {format_size(metrics['peak_reserved_bytes'])}"
        loss = metrics.get("total_loss", math.nan)
        images_per_second = self.job.settings.total_batch_size / metrics["time"]
        return f"loss {loss:.3f}  lr {metrics['lr']:.2e}  {images_per_second:.3g} images/s  {memory}"

    def after_validation(self, validation: Validation, is_new: bool, is_best: bool, is_final: bool) -> None:
        """Show a validation's scores. It is not `is_new` if this step's scores have been recorded already."""
        self.log.gather_warnings()
        on_training_images = "val" in self.job.on_training_images
        heading = f"Validation after step {self.progress.steps}"
        if is_best:
            heading += ", the best so far"
        log_scores(f"{heading}:", validation.scores, per_class=is_final, on_training_images=on_training_images)

        scores = with_caveat(validation.scores, on_training_images)
        if is_new:
            self._record(scores)
        if self.reporter:
            self.job.show_validation(self.reporter, self.progress.steps - 1, validation, is_best, is_final)
        self._write_report()
        if is_new:
            self.run.is_best = is_best
            self.tell("on_evaluation", scores)

    def after_test(self, test: Validation) -> None:
        self.log.gather_warnings()
        on_training_images = self.job.on_training_images
        if best := self.progress.best_scores:
            log_scores("Validation of the best weights:", best, False, "val" in on_training_images)
        log_scores("Test of the best weights:", test.scores, True, "test" in on_training_images)
        if self.reporter:
            self.reporter.show_test(test.scores, test.details)
        self.tell("on_test", with_caveat(test.scores, "test" in on_training_images))

    def _count_bad_step(self, step: int, images: list[str]) -> None:
        self.progress.bad_in_a_row += 1
        logger.warning("Step %d was skipped, as its gradient is not finite. It held %s.", step, " and ".join(images))
        if self.progress.bad_in_a_row >= DivergedError.STEPS:
            raise DivergedError(step - self.progress.bad_in_a_row + 1)

    def _position(self) -> str:
        """Say how far the run is, as in `step 40/100  epoch 1.2/3  ETA 0:01:30`."""
        done = self.progress.steps
        steps = self.job.config.train.max_iter
        position = f"step {done}/{steps}"
        if per_epoch := self.job.steps_per_epoch:
            position += f"  epoch {done / per_epoch:.1f}/{round(steps / per_epoch, 1):g}"
        seconds_left = round((steps - done) * fmean(self._step_seconds))
        return f"{position}  ETA {timedelta(seconds=seconds_left)}"

    def _memory_use(self, recovery: Recovery) -> dict[str, int]:
        """Return the highest peaks and the smallest micro-batch of any rank. With several ranks, add each one's own."""
        own = recovery.meter.take_peaks() | {"micro_batch_size": recovery.memory.micro_batch_size}
        ranks = self.job.comm.all_gather(own)
        use = {name: max(figures.get(name, 0) for figures in ranks) for name in own}
        use["micro_batch_size"] = min(figures["micro_batch_size"] for figures in ranks)
        if len(ranks) > 1:
            for rank, figures in enumerate(ranks):
                use |= {f"{name}_rank{rank}": value for name, value in figures.items()}
        return use

    def _record(self, values: Mapping[str, Any]) -> None:
        if self.log.files:
            self.log.files.append_metrics(max(self.progress.steps - 1, 0), values)
        self.progress.metric_lines += 1
        if self.reporter:
            self.reporter.log_scalars(self.progress.steps - 1, values)

    def _write_report(self) -> None:
        if self.reporter:
            self.reporter.write()
        self._reported_at = time.monotonic()


def _read_from_device(steps: list[UnreadStep]) -> list[StepValues]:
    """Fetch the scalars of all these steps in one transfer."""
    scalars = []
    for step in steps:
        scalars += [step.result.grad_norm, step.result.loss_scale, *step.result.losses.values()]
    numbers = iter(torch.stack(scalars).tolist())

    values = []
    for step in steps:
        grad_norm = next(numbers)
        loss_scale = next(numbers)
        losses = {name: next(numbers) for name in step.result.losses}
        values.append(StepValues(grad_norm, loss_scale, losses, step.costliest_image))
    return values


@contextmanager
def monitoring(job: Job, model: Trainable, progress: Progress, log: RunLog, own: Callbacks) -> Iterator[Monitor]:
    """Start the report, the progress bar, the trackers and the user's `own` callbacks, and end them with the block."""
    config = to_plain(job.config)
    run = RunInfo(
        folder=log.files.folder if log.files else Path(),
        config=recorded_sections(config),
        classes=job.classes,
        model=model,
        max_iter=config["train"]["max_iter"],
        steps_per_epoch=job.steps_per_epoch,
        resumed_at=progress.steps,
        step=progress.steps,
    )
    callbacks = Callbacks()
    reporter = None
    if log.files:  # which only the main rank has
        trackers = [TRACKERS[name](job.settings.log_images) for name in job.settings.loggers]
        callbacks = Callbacks([*trackers, *own.items])  # the trackers first, so that a user's error loses nothing
        reporter = Reporter(run.folder, job.classes, progress.steps or None, job.on_training_images)

    try:
        with closing(reporter) if reporter else nullcontext(), log.bar() as show:
            callbacks.call("on_start", run)
            yield Monitor(job, progress, log, reporter, show, callbacks, run)
    except BaseException as error:
        run.error = error.as_exit() if isinstance(error, StoppedError) else error
        raise
    finally:
        run.step = progress.steps
        callbacks.call("on_end", run)
