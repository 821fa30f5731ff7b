"""The table that a run prints before its first step."""

import torch

from memdet.engine.job import Job
from memdet.engine.state import TrainState
from memdet.execution import MemorySettings
from memdet.planner.plan import Plan
from memdet.units import format_duration, format_passes


def settings_rows(job: Job, state: TrainState) -> dict[str, str]:
    """Describe the settings that the run has arrived at, by label."""
    memory, train_step = state.recovery.memory, state.train_step
    device = train_step.model.device
    is_on_card = device.type == "cuda"
    batch, ranks = job.settings.total_batch_size, job.comm.world_size

    rows = {
        "total batch": format_passes(batch, memory.micro_batch_size, ranks, "GPU" if is_on_card else "CPU"),
        "learning rate": f"{job.config.optimizer.lr:.3g}",
        "precision": f"{train_step.target.precision}, with {_optimizer_state(memory, train_step.shard.count)}",
        "checkpointing": _checkpointing(memory.recomputed, len(train_step.model.recomputable())),
        "device": torch.cuda.get_device_name(device) if is_on_card else "CPU",
    }
    if train_step.target.attention != "auto":  # a model without ViTDet's attention leaves it at that
        rows["attention"] = train_step.target.attention
    if is_on_card:
        rows["CUDA graphs"] = "on" if memory.cuda_graphs else "off"
    if train_step.ema:
        place = "with the model" if train_step.ema.on_device else "in RAM"
        rows["EMA"] = f"decay {train_step.ema.decay}, kept {place}"
    return rows


def time_rows(plan: Plan | None) -> dict[str, str]:
    """Describe the predicted time, if there is one. The run says later what it has measured."""
    if plan is None or plan.step_seconds is None or plan.total_seconds is None:
        return {}
    return {"predicted time": f"{plan.total_in_words}, at {format_duration(plan.step_seconds)} a step"}


def _optimizer_state(memory: MemorySettings, shards: int) -> str:
    words = f"{memory.optimizer_state} optimizer state"
    if shards > 1:
        words += f" in {shards} shards"
    if memory.offload_gradients:
        words += " and gradients"
    return words


def _checkpointing(recomputed: int, parts: int) -> str:
    if recomputed == 0:
        return "none"
    if recomputed == parts:
        return "full"
    return f"{recomputed} of {parts} parts"
