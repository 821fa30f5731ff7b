"""The end of a run: the best weights are scored once on the test split, which has had no say in choosing them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from memdet.distributed.comm import Communicator, LostContactError
from memdet.engine.job import Validation
from memdet.engine.loop import validate
from memdet.engine.monitor import Monitor
from memdet.engine.signals import StoppedError, StopRequest
from memdet.engine.state import TrainState
from memdet.errors import MemdetError
from memdet.models.protocol import Trainable
from memdet.runs.checkpoints import write_progress
from memdet.runs.layout import WEIGHTS_FILES

logger = logging.getLogger(__name__)


def score_test_split(state: TrainState, monitor: Monitor, folder: Path, stop: StopRequest) -> None:
    """Every rank calls it. The run is complete by now, so a failure here is only a warning."""
    job = monitor.job
    progress = monitor.progress
    if not job.has_test_split:
        return
    try:
        with job.comm.sharing_errors():
            test = _score(state, monitor, folder, stop)
            progress.test_scores = job.comm.on_main(lambda: test.scores)
            job.comm.on_main(partial(write_progress, folder, progress))
    except MemdetError as error:
        cause = "the run was stopped." if isinstance(error, StoppedError) else error
        logger.warning(
            f"The test split was not scored: {cause}\nThe run is complete, and its weights are saved. "
            f"To score them: memdet eval {folder} --split test"
        )
        if isinstance(error, StoppedError | LostContactError):
            raise
        monitor.log.gather_warnings()
        return
    monitor.after_test(test)


def _score(state: TrainState, monitor: Monitor, folder: Path, stop: StopRequest) -> Validation:
    job = monitor.job
    model = state.train_step.model
    target = state.train_step.target
    try:
        with _weights_of(folder / WEIGHTS_FILES["best"], model, job.comm):
            return state.recovery.evaluate(partial(validate, job, model, target, monitor.log, stop.check, "test"))
    except MemdetError:
        raise
    except Exception as error:  # the ranks can share only errors of memdet's own
        logger.debug("The failure in full:", exc_info=True)
        raise MemdetError(f"{type(error).__name__}: {error}") from error


@contextmanager
def _weights_of(path: Path, model: Trainable, comm: Communicator) -> Iterator[None]:
    """Give every rank's model the weights in the main rank's file, for this block.

    The main rank then gets the last step's weights back, since its callbacks expect those.
    """
    last = {}
    if comm.is_main:
        last = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    try:
        if comm.is_main:
            model.load_state_dict(load_file(path))
        comm.broadcast([*model.parameters(), *model.buffers()])
        yield
    finally:
        if comm.is_main:
            model.load_state_dict(last)
