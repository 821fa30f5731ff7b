"""`train.loggers`: TensorBoard, MLflow and Weights & Biases. Steps count from 0, as in metrics.json."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from memdet.callbacks.hooks import Callback, RunInfo
from memdet.callbacks.outgoing import last_name, mlflow_names, without_paths
from memdet.runs.layout import CONFIG_FILE, EVENTS_FOLDER, PREDICTIONS_FOLDER, SAMPLE_FILE
from memdet.runs.logs import read_tracker_ids, write_tracker_id

MOST_PICTURES = 8  # of each kind
PAUSE_SECONDS = 300  # after a failure, so that a server that times out does not slow every step
PROJECT = "memdet"

logger = logging.getLogger(__name__)


class Tracker(Callback, ABC):
    """A callback that sends metrics to an experiment tracker.

    Nothing here can end a run: a failure is logged once, and a later call tries again.
    """

    name: ClassVar[str]
    is_local: ClassVar[bool] = False  # whether all that it is given stays in the run's folder

    def __init__(self, log_images: bool = False) -> None:
        self._takes_pictures = log_images or self.is_local
        self._is_open = False
        self._has_warned = False
        self._paused_until: dict[str, float] = {}  # for "files" and for "metrics"
        self._sent: dict[Path, int] = {}  # pictures, with the time at which each was written

    @abstractmethod
    def open(self, run: RunInfo, earlier_id: str | None) -> str | None:
        """Begin a record, or go on with an earlier one. Return its id, if it has one."""

    @abstractmethod
    def scalars(self, iteration: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def picture(self, iteration: int, name: str, path: Path) -> None: ...

    @abstractmethod
    def close(self, error: BaseException | None) -> None: ...

    def own_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return what this tracker calls each metric. A class may be called anything."""
        return {name: name for name in names}

    def on_start(self, run: RunInfo) -> None:
        self._try(run, lambda: None)

    def on_log(self, run: RunInfo, metrics: Mapping[str, Any]) -> None:
        names = self.own_names(metrics)
        finite = {}
        for name, value in metrics.items():
            if value is not None and math.isfinite(value):
                finite[names[name]] = value
        self._try(run, partial(self.scalars, _iteration_of(run), finite))

    def on_test(self, run: RunInfo, scores: Mapping[str, float | None]) -> None:
        self.on_log(run, {f"test/{name}": score for name, score in scores.items()})

    def on_evaluation(self, run: RunInfo, scores: Mapping[str, float | None]) -> None:
        self.on_log(run, scores)
        if self._takes_pictures:
            self._try(run, partial(self._new_pictures, run), files=True)

    def on_end(self, run: RunInfo) -> None:
        if self._is_open:
            self._paused_until.clear()
            self._try(run, partial(self.close, run.error))

    def _new_pictures(self, run: RunInfo) -> None:
        for kind in (Path(SAMPLE_FILE).parent.name, PREDICTIONS_FOLDER):
            paths = sorted((run.folder / kind).glob("*.jpg"))[:MOST_PICTURES]
            for number, path in enumerate(paths, start=1):
                written_at = path.stat().st_mtime_ns
                if self._sent.get(path) != written_at:
                    self.picture(_iteration_of(run), f"{kind}/{number}", path)
                    self._sent[path] = written_at

    def _try(self, run: RunInfo, work: Callable[[], None], files: bool = False) -> None:
        """Do the work, opening the record first if need be. After a failure, do nothing of its kind for a while."""
        # Files often go to a store of their own, whose failure must not hold up the metrics.
        kind = "files" if files and self._is_open else "metrics"
        if time.monotonic() < self._paused_until.get(kind, 0):
            return
        try:
            if not self._is_open:
                self._open_record(run)
            work()
        except Exception as error:
            self._paused_until[kind] = time.monotonic() + PAUSE_SECONDS
            self._warn_once(error)

    def _open_record(self, run: RunInfo) -> None:
        earlier_id = None
        if run.resumed_at:
            earlier_id = read_tracker_ids(run.folder).get(self.name)
        record_id = self.open(run, earlier_id)
        self._is_open = True
        if record_id:
            write_tracker_id(run.folder, self.name, record_id)

    def _warn_once(self, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        message = f"Could not log to {self.name} ({type(error).__name__}: {error}). Training goes on."
        if isinstance(error, ModuleNotFoundError):
            message += f" Run `pip install {self.name}`."
        logger.warning(message)


class TensorBoard(Tracker):
    """Events are written as they come. SummaryWriter's thread would print a traceback when the disk is full."""

    name = "tensorboard"
    is_local = True

    def open(self, run: RunInfo, earlier_id: str | None) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run.folder / EVENTS_FOLDER
        folder.mkdir(exist_ok=True)
        self.writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._write(0, file_version="brain.Event:2")
        # At each such mark but the first, TensorBoard drops what was logged from this step on.
        self._write(run.resumed_at, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, iteration: int, values: dict[str, float]) -> None:
        from torch.utils.tensorboard.summary import scalar

        for name, value in values.items():
            self._write(iteration, summary=scalar(name, value))

    def picture(self, iteration: int, name: str, path: Path) -> None:
        from torch.utils.tensorboard.summary import image

        with Image.open(path) as picture:
            self._write(iteration, summary=image(name, np.array(picture), dataformats="HWC"))

    def close(self, error: BaseException | None) -> None:
        self.writer.close()

    def _write(self, iteration: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.writer.write(Event(wall_time=time.time(), step=iteration, **content).SerializeToString())
        self.writer.flush()


class MLflow(Tracker):
    """MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME say where. A run that the user has made active is left alone."""

    name = "mlflow"
    id = ""

    def on_start(self, run: RunInfo) -> None:
        super().on_start(run)
        described = without_paths({"classes": run.classes, **run.config})
        self._try(run, lambda: self.client.log_dict(self.id, described, CONFIG_FILE), files=True)

    def own_names(self, names: Iterable[str]) -> dict[str, str]:
        return mlflow_names(names)

    def open(self, run: RunInfo, earlier_id: str | None) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param
        from mlflow.environment_variables import MLFLOW_EXPERIMENT_NAME

        client = MlflowClient()
        self.client = client
        self.id = earlier_id or self.id  # an attempt that failed halfway has made the record already
        if self.id:
            client.update_run(self.id, "RUNNING")
        else:
            title = MLFLOW_EXPERIMENT_NAME.get() or PROJECT
            found = client.get_experiment_by_name(title)
            experiment = found.experiment_id if found else client.create_experiment(title)
            self.id = client.create_run(experiment, run_name=_name_of(run)).info.run_id
            # Parameters cannot change later, so a resumed run's changes show in its config.yaml alone.
            config = _flattened(without_paths(run.config))
            params = [Param(name, str(config[key])[:500]) for key, name in mlflow_names(config).items()]
            client.log_batch(self.id, params=params)
        return self.id

    def scalars(self, iteration: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now_ms = int(1000 * time.time())
        self.client.log_batch(self.id, [Metric(name, value, now_ms, iteration) for name, value in values.items()])

    def picture(self, iteration: int, name: str, path: Path) -> None:
        with Image.open(path) as image:
            self.client.log_image(self.id, image, artifact_file=f"{name}.jpg")

    def close(self, error: BaseException | None) -> None:
        if error is None:
            status = "FINISHED"
        elif isinstance(error, Exception):
            status = "FAILED"
        else:  # Ctrl-C or SIGTERM
            status = "KILLED"
        self.client.set_terminated(self.id, status)


class WeightsAndBiases(Tracker):
    """WANDB_PROJECT, WANDB_ENTITY and WANDB_MODE say where."""

    name = "wandb"

    def open(self, run: RunInfo, earlier_id: str | None) -> str:
        import wandb

        self.record = wandb.init(
            project=wandb.env.get_project() or PROJECT,
            name=_name_of(run),
            id=earlier_id,
            resume="allow" if earlier_id else None,
            dir=run.folder,
            config=without_paths(run.config),
            reinit="create_new",
            settings=wandb.Settings(
                # By default it sends all that is printed, the names of the host and the user, the command line, the
                # paths of the program and of Python, the git remote and the installed packages.
                console="off",
                host=os.environ.get("WANDB_HOST", ""),
                program=PROJECT,
                program_abspath="",
                program_relpath="",
                docker="",
                disable_git=True,
                disable_code=True,
                save_code=False,
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
        self.record.define_metric("*", step_metric="iteration")  # its own steps cannot go back, as a resumed run's do
        return self.record.id

    def scalars(self, iteration: int, values: dict[str, float]) -> None:
        self.record.log({**values, "iteration": iteration})

    def picture(self, iteration: int, name: str, path: Path) -> None:
        import wandb

        self.record.log({name: wandb.Image(str(path)), "iteration": iteration})

    def close(self, error: BaseException | None) -> None:
        self.record.finish(exit_code=int(error is not None))


TRACKERS: dict[str, type[Tracker]] = {each.name: each for each in (TensorBoard, MLflow, WeightsAndBiases)}


def _iteration_of(run: RunInfo) -> int:
    """Return the number of the last step that is done, counting from 0."""
    return max(run.step - 1, 0)


def _name_of(run: RunInfo) -> str:
    return last_name(str(run.folder.resolve())) or PROJECT


def _flattened(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
