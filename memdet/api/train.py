"""`memdet.train`: a run, from the user's selection to its final weights."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memdet.api import setup
from memdet.callbacks import Callbacks
from memdet.config.lazy import instantiate, literal
from memdet.config.selection import PathOrName, Selection
from memdet.config.settings import Settings
from memdet.distributed.comm import Communicator
from memdet.distributed.launch import Machines, launch
from memdet.engine.job import Job
from memdet.engine.logging import RunLog, log_scores, log_table, with_caveat
from memdet.engine.loop import Loop
from memdet.engine.monitor import monitoring
from memdet.engine.resume import checkpoint_to_resume
from memdet.engine.signals import StoppedError, deferring_signals
from memdet.engine.testing import score_test_split
from memdet.errors import ConfigError
from memdet.log import notes_to
from memdet.memory.cards import prefer_expandable_segments
from memdet.runs.checkpoints import Progress, read_last_checkpoint
from memdet.runs.folder import claim_folder, locked, named_folder
from memdet.runs.layout import PREDICTIONS_FOLDER, REPORT_FILE, holds_run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    folder: Path  # on the first machine
    scores: dict[str, float | None]  # of the final weights, on the validation images
    best_scores: dict[str, float | None] = field(default_factory=dict)  # of the best weights, on the same images
    test_scores: dict[str, float | None] = field(default_factory=dict)  # of the best weights, if there is a test split
    on_training_images: frozenset[str] = frozenset()  # those of `val` and `test` whose scores are therefore too high

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    preset: str | DictConfig | None = None,
    *,
    config_file: PathOrName | None = None,
    recipe: str | None = None,
    gpu: str | float | None = None,
    data: PathOrName | Sequence[PathOrName] | None = None,
    val_data: PathOrName | Sequence[PathOrName] | None = None,
    weights: PathOrName | None = None,
    batch_size: int | None = None,
    micro_batch: int | str | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    register: PathOrName | None = None,
    epochs: float | None = None,
    lr: float | None = None,
    image_size: int | None = None,
    device: str | None = None,
    output: PathOrName | None = None,
    callbacks: Sequence[Any] = (),
    resume: bool = False,
    eval_only: bool = False,
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
) -> TrainResult:
    """Do what `memdet train` does. `preset` may be a loaded config. `overrides` is a list of "KEY=VALUE", or a dict.

    Ctrl-C saves the run and then raises KeyboardInterrupt; SIGTERM saves it and raises SystemExit.
    """
    prefer_expandable_segments()
    selection = Selection(
        preset,
        config_file,
        recipe,
        gpu,
        data,
        weights,
        batch_size,
        micro_batch,
        overrides,
        register,
        epochs,
        lr,
        image_size,
        device,
        output,
        val_data=val_data,
    )
    work = (
        partial(_evaluate, selection, resume) if eval_only else partial(_train, selection, resume, Callbacks(callbacks))
    )
    try:
        return launch(work, Machines(num_gpus, num_machines, machine_rank, dist_url))
    except StoppedError as stopped:
        raise stopped.as_exit() from None


def _train(selection: Selection, resume: bool, callbacks: Callbacks, comm: Communicator) -> TrainResult:
    with ExitStack() as stack, notes_to(log := RunLog(comm)):
        resolved = setup.resolve_config(selection, resume, comm)
        settings = Settings.of(resolved.config)
        device = setup.select_device(settings, comm)
        if comm.is_main:
            callbacks.items += Callbacks(instantiate(resolved.config.train.callbacks)).items
        folder = comm.on_main(lambda: stack.enter_context(claim_folder(settings.output_dir, resolved.name, resume)))
        job = setup.build_job(resolved, comm, folder if resume else None)
        job.config.train.output_dir = literal(str(folder.resolve()))

        checkpoint = checkpoint_to_resume(folder, job, resolved.explicit) if resume and comm.is_main else None
        progress = comm.on_main(lambda: checkpoint.progress if checkpoint else Progress())
        steps = job.config.train.max_iter
        if progress.finished_at == progress.steps and progress.is_over(steps, job.settings.early_stopping):
            key = "train.early_stopping" if progress.steps < steps else "train.max_iter"
            logger.info("The run in %s finished after step %d. To train on, raise %s.", folder, progress.steps, key)
            return _outcome(folder, job, progress)
        log.write_to(folder)
        if resume and not progress.steps:
            logger.info("%s has no checkpoint to resume from, so the run starts afresh.", folder)

        setup.keep_8_bit_state(job, checkpoint)
        model = setup.build_model(job, checkpoint, training=True).to(device)
        state = setup.build_state(job, model, log)
        if progress.steps:
            state.load_state_dict(checkpoint.content if checkpoint else {})
        source = f"{checkpoint.path}, after step {progress.steps}" if checkpoint else job.settings.init_checkpoint
        log_table({**job.summary(), "weights": source, **setup.summary(job, state), "output": str(folder)})
        if device.type == "cuda":
            setup.try_worst_batch(job, state)
        comm.on_main(partial(setup.begin_records, job, state, progress, log))

        with (
            deferring_signals(speak=comm.local_rank == 0) as stop,
            monitoring(job, model, progress, log, callbacks) as monitor,
        ):
            Loop(state, monitor, folder, stop).run()
            score_test_split(state, monitor, folder, stop)
        logger.info("Done. The run is in %s: open %s.", folder, folder / REPORT_FILE)
        if (folder / PREDICTIONS_FOLDER).is_dir():
            logger.info("Pictures of its predictions are in %s.", folder / PREDICTIONS_FOLDER)
    return _outcome(folder, job, progress)


def _outcome(folder: Path, job: Job, progress: Progress) -> TrainResult:
    return TrainResult(folder, progress.scores, progress.best_scores, progress.test_scores, job.on_training_images)


def _evaluate(selection: Selection, resume: bool, comm: Communicator) -> TrainResult:
    """A folder that holds a run is only read. Any other gets the log and the scores."""
    with ExitStack() as stack, notes_to(log := RunLog(comm)):
        resolved = setup.resolve_config(selection, resume, comm)
        settings = Settings.of(resolved.config)
        device = setup.select_device(settings, comm)
        folder = comm.on_main(lambda: named_folder(settings.output_dir, resolved.name + ("" if resume else "-eval")))
        checkpoint = read_last_checkpoint(folder) if resume and comm.is_main else None
        steps = comm.on_main(lambda: checkpoint.progress.steps if checkpoint else 0)
        if not steps and settings.init_checkpoint == "none":
            raise ConfigError("--eval-only needs weights: give --weights, or train.init_checkpoint.")
        log.write_to(stack.enter_context(locked(folder)) if comm.is_main and not holds_run(folder) else None)

        job = setup.build_job(resolved, comm, folder if resume else None, training=False)
        model = setup.build_model(job, checkpoint, training=False).to(device)
        log_table({**job.summary(), "weights": str(checkpoint.path if checkpoint else settings.init_checkpoint)})
        scores = setup.validate_without_optimizer(job, model, log)
        log.gather_warnings()
        on_training_images = job.on_training_images & {"val"}
        log_scores("Validation:", scores, per_class=True, on_training_images=bool(on_training_images))
        if log.files:
            log.files.append_metrics(max(steps - 1, 0), with_caveat(scores, bool(on_training_images)))
    return TrainResult(folder, scores, on_training_images=on_training_images)
