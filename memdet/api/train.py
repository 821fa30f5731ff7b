"""`memdet.train`: a run, from the user's selection to its final weights. `_train` tells the story."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from memdet.api import setup
from memdet.api.length import with_length, with_timed_length
from memdet.api.outside_code import keep_micro_batch
from memdet.api.overview import settings_rows, time_rows
from memdet.api.pace import PaceReport
from memdet.api.ranks import agreed_target, open_same_job
from memdet.callbacks import Callbacks
from memdet.config.lazy import instantiate, to_plain
from memdet.config.selection import PathOrName, Selection
from memdet.config.settings import Settings
from memdet.devices import find_device
from memdet.distributed.comm import Communicator
from memdet.distributed.launch import Machines, launch
from memdet.engine.job import Job
from memdet.engine.logging import RunLog, log_scores, log_table, with_caveat
from memdet.engine.loop import Loop, validate
from memdet.engine.monitor import monitoring
from memdet.engine.resume import checkpoint_to_resume
from memdet.engine.signals import StoppedError, deferring_signals
from memdet.engine.state import TrainState
from memdet.engine.testing import score_test_split
from memdet.errors import ConfigError, DoesNotFitError
from memdet.jobs.resolve import resolve
from memdet.log import notes_to
from memdet.memory.cards import prefer_expandable_segments
from memdet.memory.limit import MemoryMeter, is_out_of_memory
from memdet.models.protocol import Trainable
from memdet.planner.driver import fit
from memdet.runs.checkpoints import Checkpoint, Progress, drop_later_progress, read_last_checkpoint
from memdet.runs.folder import claim_folder, locked, named_folder
from memdet.runs.layout import PREDICTIONS_FOLDER, REPORT_FILE, holds_run
from memdet.runs.next_steps import next_steps
from memdet.runs.run import describe_run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns. It can stand wherever the run's folder can."""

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
    hours: float | None = None,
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
        config_file=config_file,
        recipe=recipe,
        gpu=gpu,
        data=data,
        val_data=val_data,
        weights=weights,
        batch_size=batch_size,
        micro_batch=micro_batch,
        overrides=overrides,
        register=register,
        epochs=epochs,
        hours=hours,
        lr=lr,
        image_size=image_size,
        device=device,
        output=output,
    )
    if eval_only:
        work = partial(_evaluate, selection, resume)
    else:
        work = partial(_train, selection, resume, Callbacks(callbacks))
    try:
        return launch(work, Machines(num_gpus, num_machines, machine_rank, dist_url))
    except StoppedError as stopped:
        raise stopped.as_exit() from None


def _train(selection: Selection, resume: bool, callbacks: Callbacks, comm: Communicator) -> TrainResult:
    log = RunLog(comm)
    with ExitStack() as stack, notes_to(log):

        def claim(settings: Settings, name: str) -> Path:
            find_device(settings.device)  # a card that is not there is refused before the data is read
            return comm.on_main(lambda: stack.enter_context(claim_folder(settings.output_dir, name, resume)))

        # The config, and the job that it describes.
        resolved = resolve(selection, "train", resume=resume, comm=comm, claim_folder=claim)
        folder = resolved.folder
        assert folder is not None
        device = setup.select_device(resolved.settings, comm)
        if comm.is_main:
            callbacks.items += Callbacks(instantiate(resolved.config.train.callbacks)).items
        job = open_same_job(with_timed_length(resolved, comm, device), comm)
        comm.on_main(job.try_augmentation)

        # Where the run left off. Only the main rank has the checkpoint.
        checkpoint = None
        if resume and comm.is_main:
            checkpoint = checkpoint_to_resume(folder, job)
        progress = comm.on_main(lambda: checkpoint.progress if checkpoint else Progress())
        if _has_finished(job, progress, folder):
            return _result(folder, job, progress)
        log.write_to(folder)
        if resume and not progress.steps:
            logger.info("%s has no checkpoint to resume from, so the run starts afresh.", folder)

        # The model, the optimizer and the memory settings.
        setup.keep_8_bit_state(job, checkpoint)
        model = setup.build_model(job, checkpoint, training=True).to(device)
        state, plan = setup.build_state(job, model, log)
        if plan:
            plan = with_length(plan, job)
        if log.files:
            log.files.write_plan(asdict(plan) if plan else None)
        if progress.steps:
            state.load_state_dict(checkpoint.content if checkpoint else {})
        if device.type != "cuda":  # a CPU may have borrowed the plan of a card, whose times are not its own
            plan = None
        rows = job.summary() | time_rows(plan) | {"weights": _weights_source(job, checkpoint)}
        log_table(rows | settings_rows(job, state) | {"output": str(folder)})
        callbacks.items.append(PaceReport(plan.step_time if plan else None))
        # Once a micro-batch is part of the recipe, recovery cannot lower it. So it is tried first, under any limit.
        if device.type == "cuda" or (job.depends_on_split and job.settings.memory_limit_bytes):
            setup.try_worst_batch(job, state)
        keep_micro_batch(job, state.recovery)
        comm.on_main(partial(_begin_records, job, state, progress, log))

        # The training itself.
        with (
            deferring_signals(speak=comm.local_rank == 0) as stop,
            monitoring(job, model, progress, log, callbacks) as monitor,
        ):
            Loop(state, monitor, folder, stop).run()
            score_test_split(state, monitor, folder, stop)
        logger.info("Done. The run is in %s: open %s.", folder, folder / REPORT_FILE)
        if (folder / PREDICTIONS_FOLDER).is_dir():
            logger.info("Pictures of its predictions are in %s.", folder / PREDICTIONS_FOLDER)
        for line in next_steps(folder, selection.register):
            logger.info(line)
    return _result(folder, job, progress)


def _has_finished(job: Job, progress: Progress, folder: Path) -> bool:
    """Say so, and return True, if a resumed run has nothing left to do."""
    steps = job.config.train.max_iter
    if progress.finished_at != progress.steps or not progress.is_over(steps, job.settings.early_stopping):
        return False
    limit = "train.early_stopping" if progress.steps < steps else "train.max_iter"
    logger.info("The run in %s finished after step %d. To train on, raise %s.", folder, progress.steps, limit)
    return True


def _weights_source(job: Job, checkpoint: Checkpoint | None) -> str:
    if checkpoint:
        return f"{checkpoint.path}, after step {checkpoint.progress.steps}"
    return job.settings.init_checkpoint


def _begin_records(job: Job, state: TrainState, progress: Progress, log: RunLog) -> None:
    """Drop the records of steps that will be done again, and describe the run as it is from here on."""
    assert log.files is not None
    folder = log.files.folder
    lines_to_keep = progress.metric_lines if holds_run(folder) else None  # an earlier --eval-only keeps all of its
    progress.metric_lines = log.files.truncate_metrics(lines_to_keep)
    drop_later_progress(folder, progress)
    model, precision = state.train_step.model, state.train_step.target.precision
    facts = {**job.data_sizes(), "frozen_norms": list(job.frozen_norms), "depends_on_split": job.depends_on_split}
    describe_run(folder, model, job.classes, to_plain(job.config), precision, **facts)


def _result(folder: Path, job: Job, progress: Progress) -> TrainResult:
    return TrainResult(folder, progress.scores, progress.best_scores, progress.test_scores, job.on_training_images)


def _evaluate(selection: Selection, resume: bool, comm: Communicator) -> TrainResult:
    """Do --eval-only. A folder that holds a run is only read. Any other gets the log and the scores."""
    log = RunLog(comm)
    with ExitStack() as stack, notes_to(log):
        resolved = resolve(selection, "evaluate", resume=resume, comm=comm)
        settings = resolved.settings
        device = setup.select_device(settings, comm)
        folder = resolved.folder or comm.on_main(lambda: named_folder(settings.output_dir, f"{resolved.name}-eval"))

        checkpoint = None
        if resume and comm.is_main:
            checkpoint = read_last_checkpoint(folder)
        steps = comm.on_main(lambda: checkpoint.progress.steps if checkpoint else 0)
        if not steps and settings.init_checkpoint == "none":
            raise ConfigError("--eval-only needs weights: give --weights, or train.init_checkpoint.")
        if comm.is_main and not holds_run(folder):
            log.write_to(stack.enter_context(locked(folder)))
        else:
            log.write_to(None)

        job = open_same_job(resolved, comm)
        model = setup.build_model(job, checkpoint, training=False).to(device)
        log_table({**job.summary(), "weights": _weights_source(job, checkpoint)})
        scores = _validate_without_optimizer(job, model, log)
        log.gather_warnings()

        on_training_images = job.on_training_images & {"val"}
        log_scores("Validation:", scores, per_class=True, on_training_images=bool(on_training_images))
        if log.files:
            log.files.append_metrics(max(steps - 1, 0), with_caveat(scores, bool(on_training_images)))
    return TrainResult(folder, scores, on_training_images=on_training_images)


def _validate_without_optimizer(job: Job, model: Trainable, log: RunLog) -> dict[str, float | None]:
    """With no optimizer's state to hold, the model may be one that this card could not train."""
    target = agreed_target(job, model)
    limit_bytes = fit(job, model, target, None, training=False).limit_bytes
    try:
        with MemoryMeter(model.device, limit_bytes, lambda: [*model.parameters(), *model.buffers()]):
            validation = validate(job, model, target, log)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFitError(f"Out of memory {error}\n{model.evaluation_levers}.") from None
    return job.comm.on_main(lambda: validation.scores)
