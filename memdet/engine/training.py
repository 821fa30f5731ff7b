"""`memdet.train`: set a run up, say what was resolved, and start the loop."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from memdet.config.lazy import to_plain
from memdet.config.selection import PathOrName, Selection
from memdet.config.settings import Settings
from memdet.engine.checkpoints import Progress, last_checkpoint, load_checkpoint
from memdet.engine.fitting import fit
from memdet.engine.folder import choose_folder, create_folder
from memdet.engine.hardware import choose_device, target_of_device
from memdet.engine.job import Job
from memdet.engine.journal import Journal
from memdet.engine.loop import Loop, validate
from memdet.engine.opening import open_job, resolve_selection
from memdet.engine.optimizer import build_optimizer, resident_tensors
from memdet.engine.recovery import Recovery
from memdet.engine.step import Learner
from memdet.errors import ConfigError
from memdet.memory.limit import MemoryMeter
from memdet.models.protocol import Trainable
from memdet.results.report import Reporter
from memdet.results.run import describe_run


@dataclass(frozen=True)
class Outcome:
    folder: Path
    scores: dict[str, float | None]  # of the final weights, on the validation images

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    preset: str | None = None,
    *,
    config_file: PathOrName | None = None,
    recipe: str | None = None,
    gpu: str | float | None = None,
    data: PathOrName | None = None,
    weights: PathOrName | None = None,
    batch_size: int | None = None,
    micro_batch: int | str | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    resume: bool = False,
    eval_only: bool = False,
) -> Outcome:
    """Do what `memdet train` does. `overrides` is a list of "KEY=VALUE", or a dict."""
    selection = Selection(preset, config_file, recipe, gpu, data, weights, batch_size, micro_batch, overrides)
    resolved = resolve_selection(selection)
    settings = Settings.of(resolved.config)
    device = choose_device(settings.device)
    folder = choose_folder(settings.output_dir, resolved.name, resume or eval_only)
    checkpoint = last_checkpoint(folder) if resume else None

    job = open_job(resolved)
    torch.manual_seed(settings.seed)
    model = job.build_model()
    if eval_only and not checkpoint and settings.init_checkpoint == "none":
        raise ConfigError("--eval-only needs weights: give --weights, or train.init_checkpoint.")
    notes = [] if checkpoint else job.load_weights(model, fine_tuning=not eval_only)

    create_folder(folder)
    journal = Journal(folder)
    for note in [*job.notes, *notes]:
        journal.say(note)
    recovery = _equip(job, model.to(device), journal)
    progress = load_checkpoint(checkpoint, recovery.learner) if checkpoint else Progress()
    journal.say_table(_summary(job, recovery, folder, checkpoint))
    if eval_only:
        scores = validate(job, recovery, journal).scores
        journal.say_scores("Validation:", scores, per_class=True)
        return Outcome(folder, scores)

    if device.type == "cuda":
        _probe(job, recovery)
    describe_run(folder, model, job.classes, to_plain(job.config))
    with closing(Reporter(folder, job.classes, resumed_at=progress.steps if checkpoint else None)) as reporter:
        scores = Loop(job, recovery, progress, journal, reporter).run().scores
    journal.say(f"Done. The run is in {folder}: open {folder / 'report.html'}.")
    if (folder / "predictions").is_dir():
        journal.say(f"Pictures of its predictions are in {folder / 'predictions'}.")
    return Outcome(folder, scores)


def _equip(job: Job, model: Trainable, journal: Journal) -> Recovery:
    """Choose kernels and memory settings, and build the optimizer."""
    target = model.checked_target(target_of_device(job.settings, model.device))
    if target.attention == "chunked":
        journal.say("The fused attention kernel failed its self-check here, so attention runs in chunks, more slowly.")
    fitted = fit(job, model, target, journal.folder)
    for note in fitted.notes:
        journal.say(note)
    optimizer = build_optimizer(job.config.optimizer, model, fitted.memory.optimizer_state)
    meter = MemoryMeter(model.device, fitted.limit_bytes, partial(resident_tensors, model, optimizer))
    learner = Learner.of(model, optimizer, target, job.settings.clip_grad_norm)
    return Recovery(learner, fitted.memory, meter, journal.say)


def _probe(job: Job, recovery: Recovery) -> None:
    """Try the worst batch now, rather than meet it hours in. Its gradients are dropped by the first real step."""
    samples = job.worst_samples(recovery.memory.micro_batch_size)
    normalisers = recovery.learner.model.normalisers(samples)
    recovery.accumulate(samples, normalisers, partial(job.describe, samples), worst_case=True)


def _summary(job: Job, recovery: Recovery, folder: Path, checkpoint: Path | None) -> dict[str, str]:
    settings, memory, learner = job.settings, recovery.memory, recovery.learner
    device, parts = learner.model.device, len(learner.model.recomputable())
    passes = math.ceil(settings.total_batch_size / memory.micro_batch_size)
    uneven = " (the last pass is smaller)" if settings.total_batch_size % memory.micro_batch_size else ""
    named = {0: "none", parts: "full"}
    return {
        **job.summary(),
        "weights": str(checkpoint or settings.init_checkpoint),
        "total batch": f"{settings.total_batch_size} = micro-batch {memory.micro_batch_size} x accumulation {passes} "
        f"x 1 {'GPU' if device.type == 'cuda' else 'CPU'}{uneven}",
        "learning rate": f"{job.config.optimizer.lr:.3g}",
        "precision": f"{learner.target.precision}, with {memory.optimizer_state} optimizer state",
        "checkpointing": named.get(memory.recomputed, f"{memory.recomputed} of {parts} parts"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "output": str(folder),
    }
