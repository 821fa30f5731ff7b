"""A run's length as a time: what a plan predicts of it, and the steps that --hours stands for."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch

from memdet.api import setup
from memdet.api.ranks import open_same_job
from memdet.config.draft import Change, Resolved
from memdet.distributed.comm import Communicator
from memdet.engine.job import Job
from memdet.engine.logging import RunLog
from memdet.execution import Execution
from memdet.jobs.duration import Pace, Scoring, steps_within, total_seconds
from memdet.log import Collected, notes_to
from memdet.planner.plan import Plan
from memdet.units import format_duration

HOUR_SECONDS = 3600
# The timed steps take this share of the run's time, within these limits. As long again goes to warming up.
TIMED_SHARE = 0.01
MOST_TIMED_SECONDS = 30
LEAST_TIMED_STEPS = 3

logger = logging.getLogger(__name__)


def with_length(plan: Plan, job: Job) -> Plan:
    """Give a plan the run's steps, epochs and total time, as far as the data and the card make them known."""
    settings = job.settings
    scoring = _scoring_of(job.resolved, plan.num_gpus)
    pace = None
    if plan.step_time and plan.validation_time:
        pace = Pace(plan.step_time.seconds, plan.validation_time.seconds)

    steps = settings.max_iter
    if steps is None and settings.hours and pace:
        steps = steps_within(settings.hours * HOUR_SECONDS, pace, scoring)
    if steps is None:
        return replace(plan, epochs=None if settings.hours else settings.epochs)

    epochs = steps / job.steps_per_epoch if job.steps_per_epoch else None
    seconds = total_seconds(steps, pace, scoring) if pace else None
    return replace(plan, steps=steps, epochs=epochs, total_seconds=seconds)


def with_timed_length(resolved: Resolved, comm: Communicator, device: torch.device) -> Resolved:
    """If the length is given in hours, time a trial on this device, and return the config with the steps that fit.

    The trial has a model of its own, which is thrown away. So the run is the very one that train.max_iter would give.
    """
    hours = resolved.settings.hours
    if resolved.settings.max_iter is not None or hours is None:
        return resolved
    logger.info("Timing a few steps, to find how many fit into %s.", format_duration(hours * HOUR_SECONDS))
    started = time.perf_counter()
    with notes_to(Collected()):  # the run itself will give these notes
        own_pace = _timed_pace(resolved, comm, device, min(TIMED_SHARE * hours * HOUR_SECONDS, MOST_TIMED_SECONDS))
    gc.collect()
    torch.cuda.empty_cache()

    paces = comm.all_gather(own_pace)  # the slowest rank sets the pace
    pace = Pace(max(each.step_seconds for each in paces), max(each.window_seconds for each in paces))
    seconds_left = hours * HOUR_SECONDS - comm.on_main(lambda: time.perf_counter() - started)
    scoring = _scoring_of(resolved, comm.world_size)
    steps = steps_within(seconds_left, pace, scoring)

    reason = (
        f"A step takes {format_duration(pace.step_seconds)}, so the run gets {steps:,} of them (train.max_iter), "
        f"which take about {format_duration(total_seconds(steps, pace, scoring))} with validation."
    )
    if total_seconds(steps, pace, scoring) > seconds_left:
        logger.warning("Warning: even one step and its validation take longer than --hours %g.", hours)
    return resolved.with_changes([Change("train.max_iter", steps, reason, announce=True)])


def _scoring_of(resolved: Resolved, ranks: int) -> Scoring:
    return Scoring.of(resolved.data, resolved.tiling, resolved.settings.eval_period, ranks)


def _timed_pace(resolved: Resolved, comm: Communicator, device: torch.device, seconds: float) -> Pace:
    """Take real steps as the loop does, with the loader, and then validate a few images."""
    job = open_same_job(resolved, comm)
    comm.on_main(job.try_augmentation)
    if resolved.resumed:  # its starting weights may be gone, and the time hardly depends on them
        model = job.build_model()
    else:
        model = setup.build_model(job, None, training=True)
    state, _ = setup.build_state(job, model.to(device), RunLog(comm))

    with closing(job.batches(0, device, comm.rank, comm.world_size)) as batches:

        def take_step() -> None:
            samples = next(batches)
            accumulate = partial(state.recovery.accumulate, describe=partial(job.describe, samples))
            state.train_step(samples, 0.0, accumulate)  # with no learning rate, the trial cannot diverge

        _mean_seconds(take_step, seconds, comm, device)  # the loader starts, and kernels and graphs are prepared
        step_seconds = _mean_seconds(take_step, seconds, comm, device)

    def validate() -> float:
        execution = Execution(state.train_step.target)
        if device.type == "cuda":
            job.validate_a_sample(model, execution)  # to warm up
        started = time.perf_counter()
        windows = job.validate_a_sample(model, execution)
        _wait_for(device)
        return (time.perf_counter() - started) / windows

    return Pace(step_seconds, state.recovery.evaluate(validate))


def _mean_seconds(take_step: Callable[[], None], seconds: float, comm: Communicator, device: torch.device) -> float:
    """Take steps for about `seconds`, the same number on every rank, and return the time of one."""
    started = time.perf_counter()
    steps = 0
    while steps < LEAST_TIMED_STEPS or all(comm.all_gather(time.perf_counter() - started < seconds)):
        with comm.sharing_errors():
            take_step()
        steps += 1
    _wait_for(device)
    return (time.perf_counter() - started) / steps


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
