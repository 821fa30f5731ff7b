"""Finding where a run left off, and judging what has changed since. A change is logged or refused."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from memdet.config.lazy import literal, to_plain
from memdet.data.augmentation.base import OPTIONAL_KEYS
from memdet.data.augmentation.custom import EXTRA_KEY
from memdet.engine.job import Job
from memdet.engine.state import stored_names
from memdet.errors import ConfigError, InputError, WeightsError
from memdet.models.protocol import Trainable
from memdet.runs.checkpoints import Checkpoint, read_last_checkpoint
from memdet.runs.description import RunDescription, recorded_sections
from memdet.runs.layout import CONFIG_FILE, WEIGHTS_FILES, has_weights, holds_run
from memdet.runs.run import describe_differences

# What the weights, the optimizer's state or the position in the data depend on, but for what the job says is free.
FIXED = re.compile(r"model\..*|dataloader\.train\.total_batch_size|train\.tile_size|optimizer\._target_")

logger = logging.getLogger(__name__)


def checkpoint_to_resume(folder: Path, job: Job, explicit: frozenset[str]) -> Checkpoint | None:
    """Return the last whole checkpoint, or None if the run has to start afresh."""
    _require_extra(folder, job, explicit)
    checkpoint = read_last_checkpoint(folder)
    if checkpoint is None:
        if has_weights(folder):
            raise InputError(
                f"{folder} has trained weights but no checkpoint, so it cannot be resumed. "
                f"A new run can start from them: --weights {folder}"
            )
        return job.inherited_checkpoint(folder)
    progress = checkpoint.progress
    _check_changes(checkpoint, job, explicit)
    if progress.steps > job.config.train.max_iter:
        raise ConfigError(
            f"{folder} has done {progress.steps} steps, and this command asks for {job.config.train.max_iter}. "
            "Raise train.max_iter or train.epochs."
        )
    before, now = checkpoint.content["data"], job.data_fingerprints()
    if before.get("train") != now.get("train"):
        logger.info("The training images or labels have changed. The run goes on with the new ones.")
    if before.get("val") != now.get("val"):
        logger.info("The validation images or labels have changed, so the best score starts anew.")
        progress = replace(progress, best_merit=None, evaluations_without_gain=0)
    if not (folder / WEIGHTS_FILES["final"]).exists():
        progress = replace(progress, finished_at=None)
    return replace(checkpoint, progress=progress)


def load_model(model: Trainable, checkpoint: Checkpoint, averaged: bool = False) -> None:
    weights, average = checkpoint.content.pop("model"), checkpoint.content["average"] if averaged else {}
    if differences := describe_differences(model.state_dict(), weights):
        raise WeightsError(f"{checkpoint.path} was not made for this model: {differences}.\n{_way_out(checkpoint)}")
    model.load_state_dict(weights)
    for parameter, name in stored_names(model).items():
        if name in average:
            parameter.detach().copy_(average[name])


def _way_out(checkpoint: Checkpoint) -> str:
    return f"For a new run from these weights, drop --resume and train.output_dir, and give --weights {checkpoint.path}"


def _require_extra(folder: Path, job: Job, explicit: frozenset[str]) -> None:
    if EXTRA_KEY in explicit or not (holds_run(folder) and (folder / CONFIG_FILE).is_file()):
        return
    before = RunDescription.read(folder, allow_detectron2=True).setting("dataloader", "train", "augmentation")
    if before.get("extra") and OmegaConf.select(job.config, EXTRA_KEY) is None:
        raise ConfigError(
            f"{folder} was trained with a transform of your own, {EXTRA_KEY}, and a run stores no code. To resume it, "
            f"repeat the --config-file or the override that set it. To go on without it, add {EXTRA_KEY}=None."
        )


def _check_changes(checkpoint: Checkpoint, job: Job, explicit: frozenset[str]) -> None:
    folder, way_out = checkpoint.path.parent, _way_out(checkpoint)
    description = RunDescription.read(folder, allow_detectron2=True)
    if description.classes != list(job.classes):
        classes = (", ".join(names) for names in (description.classes, job.classes))
        raise ConfigError("{} learned the classes {}, and this data has {}. {}".format(folder, *classes, way_out))
    old, new = (dict(_leaves(recorded_sections(config))) for config in (description.config, to_plain(job.config)))
    # A run from an earlier release lacks memdet's later keys, whose defaults change nothing.
    groups = ("train.", "dataloader.dataset.", "model.")
    later = {key for key in new.keys() - old.keys() - explicit if key.startswith(groups)}
    unset = {f"dataloader.train.augmentation.{name}": default for name, default in OPTIONAL_KEYS.items()}
    old, new = unset | old, unset | new
    changes = {
        key: f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
        for key in old | new
        if old.get(key) != new.get(key) and key not in {"train.output_dir", *later}
    }
    fixed = [key for key in changes if key in old and key in new and FIXED.fullmatch(key)]
    if refused := [key for key in fixed if not job.is_free_on_resume(key)]:
        listed = "; ".join(changes[key] for key in refused)
        raise ConfigError(
            f"{folder} cannot be resumed with this change: {listed}. To go on as it was, give only "
            f"--resume train.output_dir={folder}\n{way_out}"
        )
    if unused := changes.pop("train.init_checkpoint", None):
        job.config.train.init_checkpoint = literal(old.get("train.init_checkpoint"))
        logger.info("Not applied, since the weights come from the checkpoint: %s.", unused)
    for change in changes.values():
        logger.info("Applied from here on: %s.", change)


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, list) and any(isinstance(item, Mapping | str) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from _leaves(child, f"{key}.{name}".lstrip("."))
    else:  # an object is recorded as its text, which may hold its address
        yield key, re.sub(r" at 0x[0-9a-fA-F]+", "", node) if isinstance(node, str) else node
