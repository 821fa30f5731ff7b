"""Checkpoint files: tensors and plain values, written whole or not at all."""

import json
import logging
import pickle
import zipfile
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from memdet.errors import InputError, MemdetError
from memdet.execution import MemorySettings, OptimizerState
from memdet.files import replacing, write_text
from memdet.runs.layout import CHECKPOINT_FILE, FORMAT_VERSION, PROGRESS_FILE, checkpoints_in, unwritable
from memdet.runs.typed import as_typed

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """How far a run has come. The data's position, the schedule and every random draw follow from `steps`."""

    steps: int = 0
    skipped_steps: int = 0  # whose gradient was not finite
    bad_in_a_row: int = 0  # such steps since the last good one
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # since the last line of metrics.json
    metric_lines: int = 0  # those after them are from steps that a resumed run does again

    best_merit: float | None = None  # the mean of box and mask AP, which picks the best weights
    evaluations_without_gain: int = 0
    evaluated_at: int | None = None
    scores: dict[str, float | None] = field(default_factory=dict)  # of that evaluation
    finished_at: int | None = None  # the step of the final weights
    best_scores: dict[str, float | None] = field(default_factory=dict)  # of the best weights, in validation
    test_scores: dict[str, float | None] = field(default_factory=dict)  # of the best weights, once the run has ended

    def note_evaluation(self, scores: dict[str, float | None], merit: float | None) -> bool:
        """Return whether these weights are the best so far."""
        is_best = self.best_merit is None or (merit is not None and merit > self.best_merit)
        if is_best:
            self.best_merit = merit
            self.best_scores = scores
            self.evaluations_without_gain = 0
        elif self.evaluated_at != self.steps:  # an evaluation that is done again counts once
            self.evaluations_without_gain += 1
        self.evaluated_at = self.steps
        self.scores = scores
        self.test_scores = {}  # the run goes on after an earlier end
        return is_best

    def is_over(self, max_iter: int, early_stopping: int | None) -> bool:
        if early_stopping is not None and self.evaluations_without_gain >= early_stopping:
            return True
        return self.steps >= max_iter


@dataclass(frozen=True)
class _RankMemory:
    """The memory settings with which a rank started, and those that recovery has brought it to."""

    given: dict[str, bool | int | str | None]
    reached: MemorySettings


@dataclass(frozen=True)
class _PlainValues:
    """What a checkpoint holds beside its tensors."""

    progress: Progress
    data: dict[str, str] = field(default_factory=dict)
    optimizer_state: OptimizerState = "fp32"
    scaler: dict[str, float] = field(default_factory=dict)
    average_updates: int = 0
    memory: list[_RankMemory] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    content: dict[str, Any]
    progress: Progress


def write_checkpoint(folder: Path, content: dict[str, Any], progress: Progress, kept: int) -> Path:
    path = folder / CHECKPOINT_FILE.format(progress.steps)
    for name, tensor in content["model"].items():
        if not tensor.isfinite().all():
            raise MemdetError(f"{path} was not written: '{name}' holds NaN or infinite values. Lower optimizer.lr.")
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, "progress": asdict(progress), **content}, file)
    except (OSError, RuntimeError) as error:
        raise unwritable(path, error) from error
    prune_checkpoints(folder, progress, kept)
    return path


def prune_checkpoints(folder: Path, progress: Progress, kept: int) -> None:
    """Keep the last `kept`, and until the run has finished the last whose weights have given a finite gradient."""
    # A later one can only be a damaged one that this run has passed over.
    found = {steps: path for steps, path in checkpoints_in(folder).items() if steps <= progress.steps}
    last_good_step = progress.steps - progress.bad_in_a_row
    last_sound = max((steps for steps in found if steps < last_good_step), default=None)
    has_finished = progress.finished_at == progress.steps
    for steps in list(found)[:-kept]:
        if steps != last_sound or has_finished:
            with suppress(OSError):  # Windows refuses while someone has it open; the next save tries again
                found[steps].unlink()


def roll_back(folder: Path, last_sound_step: int) -> Path | None:
    """Delete the checkpoints of a diverged run's broken weights. Return the one that is left to resume from."""
    found = checkpoints_in(folder)
    kept = [path for steps, path in found.items() if steps <= last_sound_step]
    for path in set(found.values()) - set(kept):
        with suppress(OSError):
            path.unlink()
    return kept[-1] if kept else None


def write_progress(folder: Path, progress: Progress) -> None:
    try:
        write_text(folder / PROGRESS_FILE, json.dumps(asdict(progress)))
    except OSError as error:
        raise unwritable(folder / PROGRESS_FILE, error) from error


def drop_later_progress(folder: Path, progress: Progress) -> None:
    """progress.json may be that of a step which is about to be done again."""
    if progress.evaluated_at != progress.steps:
        with suppress(OSError):
            (folder / PROGRESS_FILE).unlink()


def read_last_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the newest checkpoint that is whole, or None if the folder has none at all."""
    found = checkpoints_in(folder)
    for path in reversed(found.values()):
        content = _read(path)
        if content is not None:
            progress = _checked_progress(content, path)
            return Checkpoint(path, content, _latest_progress(folder, progress))
        logger.warning("%s is damaged, and is passed over.", path)
    if found:
        raise InputError(
            f"Every checkpoint in {folder} is damaged. If it has model_best.safetensors, a new run can start from "
            f"that: --weights {folder}"
        )
    return None


def label_fingerprints(folder: Path) -> dict[str, str]:
    """Return what identifies the `train` and `val` labels of a run, if its last checkpoint says. No tensor is read."""
    checkpoints = list(checkpoints_in(folder).values())
    try:
        content = torch.load(checkpoints[-1], map_location="meta", weights_only=True, mmap=True)
        return as_typed(dict[str, str], content["data"])
    except (LookupError, OSError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError):
        return {}


def last_whole_checkpoint(folder: Path) -> Path | None:
    """Return the path of the newest checkpoint that is not damaged, without loading it."""
    for path in reversed(checkpoints_in(folder).values()):
        with path.open("rb") as file:
            if _is_whole(file):
                return path
        logger.warning("%s is damaged, and is passed over.", path)
    return None


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """Return a checkpoint's weights, and their moving averages. The second is empty if the run keeps none."""
    content = _read(path)
    if content is None:
        raise InputError(f"{path} is damaged. Give the run's folder with --weights last, to take an earlier one.")
    weights = content.get("model")
    averages = content.get("average") if content.get("average_updates") else {}
    for tensors in (weights, averages):
        if not isinstance(tensors, dict) or not all(isinstance(each, torch.Tensor) for each in tensors.values()):
            raise InputError(f"{path} is not a checkpoint that memdet wrote.")
    return content["model"], averages or {}


def _read(path: Path) -> dict[str, Any] | None:
    """Return a checkpoint's content, or None if the file is damaged."""
    try:
        with path.open("rb") as file:
            if not _is_whole(file):
                return None
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors and plain values, so memdet does not load it.") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is not a checkpoint that memdet wrote.")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this memdet reads up to {FORMAT_VERSION}. Upgrade memdet.")
    return content


def _checked_progress(content: dict[str, Any], path: Path) -> Progress:
    """Check the types of all plain values in a checkpoint, which may be anyone's, and return its progress."""
    plain = {each.name: content[each.name] for each in fields(_PlainValues) if each.name in content}
    try:
        return as_typed(_PlainValues, plain).progress
    except ValueError as error:
        raise InputError(f"{path} is not a checkpoint that memdet wrote: {error}.") from error


def _is_whole(file: Any) -> bool:
    """`torch.load` does not compare the archive's checksums, and would take a hole in the file for weights."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError):
        return False


def _latest_progress(folder: Path, saved: Progress) -> Progress:
    """A checkpoint is written before its step's evaluation. progress.json adds the outcome, if there was one."""
    with suppress(OSError, ValueError, TypeError):  # without it, the evaluation is done again
        later = as_typed(Progress, json.loads((folder / PROGRESS_FILE).read_text(encoding="utf-8")))
        if later.steps == saved.steps:
            return later
    return saved
