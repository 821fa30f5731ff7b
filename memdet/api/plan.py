"""`memdet.plan`: what `memdet.train` would choose and need, with no GPU and no download."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from omegaconf import DictConfig

from memdet.config.selection import PathOrName, Resolved, Selection
from memdet.config.settings import Settings
from memdet.devices import ROCM_NOTE, find_device
from memdet.distributed.launch import Machines
from memdet.engine.job import Job
from memdet.errors import ConfigError, DataError
from memdet.jobs.architecture import implied_keys, set_keys
from memdet.jobs.build import open_detectron2, open_job, resolve_selection
from memdet.jobs.preset import PresetJob
from memdet.log import Collected, notes_to
from memdet.memory.cards import Card, find_card, installed_card
from memdet.planner.budget import Budget, budget_of, target_of_card
from memdet.planner.driver import make_plan
from memdet.planner.plan import Plan
from memdet.ram import usable_ram
from memdet.units import GIB

ASSUMED_GB = 12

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
        config_file,
        recipe,
        gpu,
        data,
        weights,
        batch_size,
        micro_batch,
        overrides,
        register,
        epochs,
        lr,
        image_size,
        device,
        val_data=val_data,
    )
    with notes_to(collected := Collected()):
        resolved = resolve_selection(selection, for_real_data=True)
        set_keys(resolved, implied_keys(resolved))
        settings = Settings.of(resolved.config)
        budget, job = _budget(settings), _open(resolved, objects)
    found = make_plan(job, target_of_card(settings, budget.card), budget, ranks)
    return replace(found, notes=[*collected.notes, *found.notes])


def _budget(settings: Settings) -> Budget:
    """Take the card that was named, even beside a real one; else this machine's, the CPU if asked, or a usual card."""
    if settings.gpu != "auto" and (named := find_card(settings.gpu)):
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
    logger.info("No GPU was found, so this is for %d GB. Name a card with --gpu, or set train.device=cpu.", ASSUMED_GB)
    return budget_of(settings, Card(f"{ASSUMED_GB} GB card", ASSUMED_GB * GIB))


def _open(resolved: Resolved, objects: int | None) -> Job:
    if resolved.is_detectron2:
        job = open_detectron2(resolved, verify_images=False)
        job.plan_without_missing_data()
        if objects is not None:
            job.objects = objects
        return job
    dataset = resolved.config.dataloader.get("dataset")
    if dataset is not None and dataset.source is None:
        return PresetJob(resolved, None, objects)
    try:
        job = open_job(resolved, verify_images=False)
    except DataError:
        if dataset is None or "dataloader.dataset.source" in resolved.explicit:
            raise
        logger.info("The config's data, %s, could not be read, so this plan goes without it.", dataset.source)
        return PresetJob(resolved, None, objects)
    if objects is not None:
        job.objects = objects  # type: ignore[attr-defined]
    return job
