"""From the user's selection to a job."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from memdet.config.architecture import architecture_of
from memdet.config.failures import detectron2_failure
from memdet.config.selection import Resolved, Selection, resolve
from memdet.config.tiers import recommended_for
from memdet.data.prepare import PreparedData, prepare_data
from memdet.devices import find_device
from memdet.engine.job import Job
from memdet.errors import ConfigError
from memdet.jobs.detectron2.catalog import know_catalog_names
from memdet.jobs.preset import PresetJob
from memdet.memory.cards import find_card, installed_card
from memdet.units import format_size

if TYPE_CHECKING:
    from memdet.jobs.detectron2.job import Detectron2Job

logger = logging.getLogger(__name__)


def resolve_selection(selection: Selection, for_real_data: bool = False) -> Resolved:
    """Resolve the selection, picking a preset for the weights, else for the machine. With no data, it is the demo."""
    if selection.preset or selection.config_file:
        return resolve(selection)
    changes = selection.changes()
    source = str(changes.get("train.init_checkpoint", "none"))
    if (weights := architecture_of(source)) and weights.preset:
        preset, reason = weights.preset, f"it is the one that fits {source}"
    elif for_real_data or "dataloader.dataset.source" in changes:
        preset, reason = pick_preset(str(changes.get("train.gpu", "auto")), str(changes.get("train.device", "auto")))
    else:
        return resolve(selection)
    logger.info("No --preset was given, so this is %s: %s.", preset, reason)
    return resolve(replace(selection, preset=preset))


def pick_preset(gpu: str, device: str) -> tuple[str, str]:
    """Return a preset for this machine, and the reason."""
    chosen = find_device(device) if gpu == "auto" else None
    card = find_card(gpu) if chosen is None else installed_card(chosen.index) if chosen.type == "cuda" else None
    if card is None:
        return "vitdet_s", "there is no GPU, and it is the one that learns in reasonable time on a CPU"
    # By the card's size and not by what is free just now, so that the same command always means the same model.
    budget_bytes = card.idle_budget_bytes
    reason = f"it is the one recommended for a budget of {format_size(budget_bytes)} ({card.name})"
    return recommended_for(budget_bytes), reason


def open_job(resolved: Resolved, progress: bool = True, **checking: Any) -> Job:
    """Read and check the data, and return the job. `checking` is `prepare_data`'s `verify_images` and `share`."""
    if resolved.is_detectron2:
        return open_detectron2(resolved, progress, **checking)
    source = resolved.config.dataloader.dataset.source
    if source is None:
        logger.info("No --data was given, so this run uses the built-in generated scenes.")
        source = "demo"
    return PresetJob(resolved, _prepare(source, resolved, progress=progress, **checking))


def open_detectron2(resolved: Resolved, progress: bool = True, **checking: Any) -> "Detectron2Job":
    try:
        from memdet.jobs.detectron2.job import Detectron2Job
    except Exception as error:
        if cause := detectron2_failure(error):
            raise ConfigError(f"{resolved.name}: `model` is not one of memdet's, and {cause}") from error
        raise
    source = resolved.config.dataloader.dataset.source
    return Detectron2Job(
        resolved, None if source is None else _prepare(source, resolved, progress=progress, **checking)
    )


def _prepare(source: str, resolved: Resolved, **checking: Any) -> PreparedData:
    know_catalog_names()
    options = {str(key): value for key, value in resolved.config.dataloader.dataset.items() if key != "source"}
    data = prepare_data(source, **options, **checking)
    for note in data.notes:
        logger.info(note)
    return data
