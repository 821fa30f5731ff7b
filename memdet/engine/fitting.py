"""Choosing the memory settings of a run that is about to start."""

from dataclasses import dataclass, field
from pathlib import Path

from memdet.engine.hardware import choose_device
from memdet.engine.job import Job
from memdet.execution import MemorySettings, Target
from memdet.models.protocol import Trainable


@dataclass(frozen=True)
class Fit:
    memory: MemorySettings
    limit_bytes: int | None = None  # for the meter
    notes: list[str] = field(default_factory=list)


def fit(job: Job, model: Trainable, target: Target, folder: Path, world_size: int = 1) -> Fit:
    """Settle every `auto`, keeping what the user set. The run's folder exists; the optimizer does not yet."""
    settings, parts = job.settings, len(model.recomputable())
    checkpointing = settings.checkpointing
    if checkpointing is None:
        checkpointing = parts if target.device == "cuda" else 0
    memory = MemorySettings(
        micro_batch_size=min(settings.micro_batch_size or 1, -(-settings.total_batch_size // world_size)),
        recomputed=parts if isinstance(checkpointing, str) else min(checkpointing, parts),
        optimizer_state=settings.optimizer_state or "fp32",
    )
    return Fit(memory, settings.memory_limit_bytes)


def pick_preset(gpu: str, device: str) -> tuple[str, str]:
    """Return a preset for this machine, and the reason."""
    if gpu == "auto" and choose_device(device).type == "cpu":
        return "vitdet_s", "there is no GPU, and it is the one that learns in reasonable time on a CPU"
    return "vitdet_b", "it starts from a COCO detector and fits every tier"
