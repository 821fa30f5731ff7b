"""Checkpoints: all that a run needs to go on, as tensors and plain values."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from memdet.engine.step import Learner
from memdet.files import replacing
from memdet.results.run import FORMAT_VERSION

PATTERN = "checkpoint_*.pt"


@dataclass
class Progress:
    """Where a run stands. The data's order and every random draw follow from the seed and `steps`."""

    steps: int = 0
    best_merit: float | None = None
    skipped_steps: int = 0


def save_checkpoint(folder: Path, learner: Learner, progress: Progress, kept: int) -> Path:
    path = folder / PATTERN.replace("*", f"{progress.steps:07d}")
    content = {
        "format_version": FORMAT_VERSION,
        "progress": asdict(progress),
        "model": learner.model.state_dict(),
        "optimizer": learner.optimizer.state_dict(),
        "scaler": learner.scaler.state_dict(),
    }
    with replacing(path) as partial:
        torch.save(content, partial)
    for old in sorted(folder.glob(PATTERN))[:-kept]:
        old.unlink()
    return path


def last_checkpoint(folder: Path) -> Path | None:
    return max(folder.glob(PATTERN), default=None)


def load_checkpoint(path: Path, learner: Learner) -> Progress:
    content = torch.load(path, map_location="cpu", weights_only=True)
    learner.model.load_state_dict(content["model"])
    learner.optimizer.load_state_dict(content["optimizer"])
    learner.scaler.load_state_dict(content["scaler"])
    return Progress(**content["progress"])
