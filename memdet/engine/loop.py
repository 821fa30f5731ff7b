"""The training loop: steps, and between them logging, checkpoints and validation. Every rank runs it."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from memdet.config.lazy import instantiate
from memdet.distributed.comm import LostContactError
from memdet.engine.job import Job, Validation
from memdet.engine.logging import RunLog
from memdet.engine.monitor import DivergedError, Monitor
from memdet.engine.signals import StoppedError, StopRequest
from memdet.engine.state import TrainState
from memdet.errors import MemdetError
from memdet.execution import DeviceProfile, Execution
from memdet.models.protocol import Trainable
from memdet.runs.checkpoints import prune_checkpoints, roll_back, write_checkpoint, write_progress
from memdet.runs.layout import WEIGHTS_FILES

AUTO_EVALUATIONS = 8  # in a run whose period is `auto`
LEAST_AUTO_PERIOD = 100  # steps

logger = logging.getLogger(__name__)


class Loop:
    """Takes a run from the step at which it stands to its end."""

    def __init__(self, state: TrainState, monitor: Monitor, folder: Path, stop: StopRequest) -> None:
        self.state = state
        self.monitor = monitor
        self.folder = folder
        self.stop = stop
        self.job = monitor.job
        self.progress = monitor.progress
        self.comm = self.job.comm
        self.settings = self.job.settings
        self.model = state.train_step.model
        self.steps: int = self.job.config.train.max_iter
        self.schedule: Callable[[float], float] = instantiate(self.job.config.lr_multiplier)

        self._saved_step = self.progress.steps
        self._saved_at = time.monotonic()
        self._is_stopped = False  # by a callback
        self._validation: Validation | None = None  # of the weights as they are

    def run(self) -> None:
        """Train to the last step, or until early stopping or a callback ends the run."""
        self._check_early_stopping()
        batches = self.job.batches(self.progress.steps, self.model.device, self.comm.rank, self.comm.world_size)
        with closing(batches), self._rolling_back_if_diverged():
            self._between_steps(batches)  # a resumed run may still owe its step's evaluation
            while not self._is_over():
                self._is_stopped = any(self.comm.all_gather(self.monitor.run.should_stop))
                if not self._is_stopped:
                    self._step(batches)
                self._between_steps(batches)

    def _step(self, batches: Iterator[list[Any]]) -> None:
        progress = self.progress
        recovery = self.state.recovery
        started = time.perf_counter()
        _seed_step(self.settings.seed, progress.steps, self.comm.rank, self.model.device)

        with self._saving_on_failure():  # a failure comes before the update, so the last step's state still stands
            self.stop.check()
            samples = next(batches)
            data_seconds = time.perf_counter() - started
            lr_multiplier = self.schedule(progress.steps / self.steps)
            accumulate = partial(recovery.accumulate, describe=partial(self.job.describe, samples))
            result = self.state.train_step(samples, lr_multiplier, accumulate)
        progress.steps += 1
        self._validation = None

        self.monitor.after_step(result, samples, time.perf_counter() - started, data_seconds)
        if progress.steps in (1, self.steps) or progress.steps % self.settings.log_period == 0:
            self.monitor.log_metrics(recovery)
            self._prune()

    def _between_steps(self, batches: Iterator[list[Any]]) -> None:
        """Write a checkpoint and validate, if either is due."""
        progress = self.progress
        validation_is_due = self._is_due(self.settings.eval_period) and progress.evaluated_at != progress.steps
        is_last = self._is_over() and progress.finished_at != progress.steps
        if is_last and progress.bad_in_a_row:
            self._rule_out_divergence(batches)

        # The checkpoint comes first, in case the validation fails.
        checkpoint_is_due = self._checkpoint_is_old() or self._is_due(self.settings.checkpoint_period)
        if checkpoint_is_due or validation_is_due or is_last:
            self._save()

        if is_last or (validation_is_due and not progress.bad_in_a_row):
            self.comm.broadcast(self.model.buffers())  # running statistics differ from rank to rank
            ema = self.state.train_step.ema
            averaged_weights = ema.applied() if ema else nullcontext()
            with self._saving_on_failure(), averaged_weights:
                self._validate(batches)

    def _validate(self, batches: Iterator[list[Any]]) -> None:
        """Score the weights, and save them if they are the best so far or the last."""
        progress = self.progress
        was_over = self._is_over()
        is_new = progress.evaluated_at != progress.steps
        if was_over:
            self._save_weights("final")  # before the validation, in case that fails

        if self._validation is None:
            target = self.state.train_step.target
            attempt = partial(validate, self.job, self.model, target, self.monitor.log, self.stop.check)
            self._validation = self.state.recovery.evaluate(attempt)
        validation = self._validation
        scores, merit = self.comm.on_main(lambda: (validation.scores, validation.merit))
        is_best = progress.note_evaluation(scores, merit)  # which may end the run, by early stopping
        is_over = self._is_over()

        # No step follows the last update, so only the validation can show that it broke the weights.
        if is_over and self.comm.on_main(lambda: validation.is_all_nan):
            try:
                self._rule_out_divergence(batches)
            except DivergedError:
                self._remove_weights("final")
                raise

        if is_best:
            self._save_weights("best")
        if is_over and not was_over:
            self._save_weights("final")
            logger.info("Stopping early: %d validations in a row brought no gain.", progress.evaluations_without_gain)
        progress.finished_at = progress.steps if is_over else None
        self.monitor.after_validation(validation, is_new, is_best, is_final=is_over)
        self.comm.on_main(partial(write_progress, self.folder, progress))
        self._prune()

    def _is_over(self) -> bool:
        return self._is_stopped or self.progress.is_over(self.steps, self.settings.early_stopping)

    def _is_due(self, period: int | None) -> bool:
        period = period_in_steps(period, self.steps)
        return period > 0 and self.progress.steps > 0 and self.progress.steps % period == 0

    def _checkpoint_is_old(self) -> bool:
        """Whether `train.checkpoint_minutes` have passed on any rank's clock. All ranks must save together."""
        minutes = self.settings.checkpoint_minutes
        is_old = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return any(self.comm.all_gather(is_old))

    def _check_early_stopping(self) -> None:
        """Warn of too few validations. The first only sets the mark, and at the last the run ends anyway."""
        patience = self.settings.early_stopping
        if not patience:
            return
        evaluations = (self.steps - 1) // period_in_steps(self.settings.eval_period, self.steps)
        if patience >= evaluations:
            logger.warning(
                f"train.early_stopping={patience} can never fire: it needs {patience + 1} validations before the last "
                f"step, and this run has {evaluations}. Lower it or train.eval_period."
            )

    def _save(self) -> None:
        """Write this step's checkpoint, unless it exists."""
        if self._saved_step == self.progress.steps:
            return
        self.monitor.read_results()
        content = self.state.state_dict() | {"data": self.job.data_fingerprints()}
        kept = self.settings.checkpoints_kept
        path = self.comm.on_main(partial(write_checkpoint, self.folder, content, self.progress, kept))
        self._saved_step = self.progress.steps
        self._saved_at = time.monotonic()
        self.monitor.tell("on_checkpoint", path)

    def _prune(self) -> None:
        if self.comm.is_main:
            prune_checkpoints(self.folder, self.progress, self.settings.checkpoints_kept)

    def _save_weights(self, choice: str) -> None:
        self.comm.on_main(partial(self.job.save_weights, self.model, self.folder / WEIGHTS_FILES[choice]))

    def _remove_weights(self, choice: str) -> None:
        self.comm.on_main(partial(self.job.remove_weights, self.folder / WEIGHTS_FILES[choice]))

    def _rule_out_divergence(self, batches: Iterator[list[Any]]) -> None:
        """The run is about to end on NaN. Try further batches, to tell broken weights from one bad image."""
        for _ in range(DivergedError.STEPS - self.progress.bad_in_a_row):
            samples = next(batches)
            normalisers = self.state.train_step.normalisers(samples)
            losses = self.state.recovery.accumulate(samples, normalisers, partial(self.job.describe, samples))
            losses_are_finite = all(loss.isfinite() for loss in losses.values())
            is_finite = losses_are_finite and self.state.train_step.has_finite_gradients()
            if all(self.comm.all_gather(is_finite)):
                return
        raise DivergedError(self.progress.steps - self.progress.bad_in_a_row + 1)

    @contextmanager
    def _rolling_back_if_diverged(self) -> Iterator[None]:
        """If training diverges in this block, delete the checkpoints with broken weights, and say how to go on."""
        # The checkpoint from which this run resumed is never deleted, unless its own last steps were bad.
        resumed_at = 0 if self.progress.bad_in_a_row else self.progress.steps
        try:
            yield
        except DivergedError as error:
            # The weights after the step before the first bad one are already the broken ones.
            last_sound_step = max(error.first_step - 2, resumed_at)
            kept = self.comm.on_main(partial(roll_back, self.folder, last_sound_step))
            if kept:
                way_on = f"goes on from {kept.name}"
            else:
                # Each validation has a checkpoint, so without a sound one the best weights are broken too.
                self._remove_weights("best")
                way_on = "starts again"
            raise MemdetError(
                f"Training has diverged: from step {error.first_step} on, the gradient is NaN or infinite. Repeat the "
                f"command with --resume train.output_dir={self.folder} and a lower optimizer.lr, or in half precision "
                f"with train.amp.enabled=False. It then {way_on}."
            ) from None

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """If this block fails or is stopped on any rank, write a checkpoint before the run ends."""
        try:
            with self.comm.sharing_errors():
                yield
        except MemdetError as error:
            if isinstance(error, LostContactError) or not self.progress.steps:
                raise
            self._save()
            saved = f"The run is saved after step {self.progress.steps}, in {self.folder}; --resume goes on from there."
            if isinstance(error, StoppedError):
                logger.info("Stopped. %s", saved)
            else:
                error.args = (f"{error}\n{saved}",)
            raise


def validate(
    job: Job,
    model: Trainable,
    target: DeviceProfile,
    log: RunLog,
    after_image: Callable[[], None] = lambda: None,
    split: str = "val",
) -> Validation:
    """Score the model on the `val` or the `test` split, with a progress bar."""
    if split == "test":
        doing, score = "testing", job.test
    else:
        doing, score = "validating", job.validate
    done = 0
    with log.bar() as show:

        def on_image(total: int) -> None:
            nonlocal done
            done += 1
            show(description=f"{doing} {done}/{total}", completed=done, total=total)
            after_image()

        return score(model, Execution(target), on_image)


def period_in_steps(period: int | None, steps: int) -> int:
    """Return the steps between two validations or checkpoints of a run of `steps`. None stands for `auto`."""
    if period is not None:
        return period
    return max(math.ceil(steps / AUTO_EVALUATIONS), LEAST_AUTO_PERIOD)


def _seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed the global generators from the step's number, so that a resumed run makes the same draws.

    memdet's own models draw from their samples' seeds. This is for all others.
    """
    number = int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)
