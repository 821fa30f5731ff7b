"""What a callback is told, and when."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memdet.errors import ConfigError


@dataclass
class RunInfo:
    """The run, as its callbacks see it."""

    folder: Path
    config: dict[str, Any]  # as in config.yaml
    classes: list[str]
    model: Any  # the torch module. With EMA, it has the averaged weights during `on_evaluation` alone.
    max_iter: int
    steps_per_epoch: float | None
    resumed_at: int  # the steps that were done before this start
    step: int  # the steps that are done
    is_best: bool = False  # whether the last evaluation was the best so far
    error: BaseException | None = None  # what ended the run, in `on_end`
    should_stop: bool = False

    @property
    def epoch(self) -> float | None:
        return self.step / self.steps_per_epoch if self.steps_per_epoch else None

    def stop(self) -> None:
        """End the run here, with a checkpoint, an evaluation and its final weights. `--resume` can go on from it."""
        self.should_stop = True


class Callback:
    """Override any of these. With several GPUs they are called on the main rank alone."""

    def on_start(self, run: RunInfo) -> None:
        """Before the first step, also of a resumed run."""

    def on_log(self, run: RunInfo, metrics: Mapping[str, float]) -> None:
        """Every `train.log_period` steps, with that line of metrics.json."""

    def on_evaluation(self, run: RunInfo, scores: Mapping[str, float | None]) -> None:
        """After a validation, once its weights and pictures are saved."""

    def on_test(self, run: RunInfo, scores: Mapping[str, float | None]) -> None:
        """After the last step, with the best weights' scores on the test split, if the data has one."""

    def on_checkpoint(self, run: RunInfo, path: Path) -> None:
        """After a checkpoint is written."""

    def on_end(self, run: RunInfo) -> None:
        """However the run ends: see `run.error`."""


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Callbacks:
    """A run's callbacks, which need not subclass `Callback`. They stay in the process that made them."""

    def __init__(self, callbacks: Any = ()) -> None:
        self.items: list[Any] = _as_list(callbacks)
        for callback in self.items:
            _check_hooks(callback)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Callbacks, ()  # the other ranks get an empty set, so a callback need not be picklable

    def call(self, hook: str, run: RunInfo, *arguments: Any) -> None:
        for callback in self.items:
            if method := getattr(callback, hook, None):
                method(run, *arguments)


def _as_list(callbacks: Any) -> list[Any]:
    """Take None, one callback, or several."""
    if callbacks is None:
        return []
    if isinstance(callbacks, Iterable) and not isinstance(callbacks, str | Mapping):
        return list(callbacks)
    return [callbacks]


def _check_hooks(callback: Any) -> None:
    """Refuse a callback whose misspelt hook would never be called."""
    if isinstance(callback, type):
        raise ConfigError(f"A callback is an object, not a class. Give {callback.__name__}().")
    known = f"The hooks are {', '.join(HOOKS)}."
    methods = [name for name in dir(callback) if name.startswith("on_")]
    if not methods:
        raise ConfigError(f"The callback {callback!r} has no hook. {known}")
    for name in methods:
        if name not in HOOKS and callable(getattr(callback, name)):
            raise ConfigError(f"The callback {callback!r} has {name}, which is never called. {known}")
