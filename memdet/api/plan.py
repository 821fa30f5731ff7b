"""`memdet.plan`: what `memdet.train` would choose and need. It takes no GPU, and downloads no weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from omegaconf import DictConfig

from memdet.api.length import with_length
from memdet.config.selection import PathOrName, Selection
from memdet.config.settings import Settings
from memdet.devices import ROCM_NOTE, find_device
from memdet.distributed.launch import Machines
from memdet.errors import ConfigError
from memdet.jobs.build import open_job
from memdet.jobs.resolve import resolve
from memdet.log import Collected, notes_to
from memdet.memory.cards import Card, find_card, installed_card
from memdet.planner.budget import Budget, budget_of, target_of_card
from memdet.planner.driver import make_plan
from memdet.planner.plan import Plan
from memdet.ram import usable_ram
from memdet.units import GIB

ASSUMED_CARD = Card("12 GB card", 12 * GIB)  # where none is named, and this machine has none

logger = logging.getLogger(__name__)


def plan(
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
    objects: int | None = None,
    num_gpus: int = 1,
) -> Plan:
    """Do what `memdet plan` does. `objects` stands in for the densest image's count. See `Plan.fits`."""
    if objects is not None and objects < 0:
        raise ConfigError(f"--objects is {objects}, but counts the objects in the densest image: 0 or more.")
    ranks = Machines(num_gpus).num_gpus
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
    )
    collected = Collected()
    with notes_to(collected):
        resolved = resolve(selection, "plan")
        budget = _budget(resolved.settings)
        job = open_job(resolved, objects)
        job.plan_without_missing_data()
    found = make_plan(job, target_of_card(job.settings, budget.card), budget, ranks)
    return replace(with_length(found, job), notes=[*collected.notes, *found.notes])


def _budget(settings: Settings) -> Budget:
    """Take the card that was named, even beside a real one; else this machine's, the CPU if asked, or a usual card."""
    named = find_card(settings.gpu) if settings.gpu != "auto" else None
    if named:
        return budget_of(settings, named)
    if settings.device != "cpu" and torch.cuda.is_available():
        present = installed_card(find_device(settings.device).index)
        assert present is not None
        if torch.version.hip:
            logger.info(ROCM_NOTE)
        return budget_of(settings, present)
    if settings.device in ("auto", "cpu") and settings.memory_limit_bytes:
        return Budget(settings.memory_limit_bytes, "train.memory_limit")
    if settings.device == "cpu":
        return Budget(usable_ram().free_bytes, "free RAM")
    logger.info(
        "No GPU was found, so this is for a %s. Name another with --gpu, or give --device cpu.", ASSUMED_CARD.name
    )
    return budget_of(settings, ASSUMED_CARD)
