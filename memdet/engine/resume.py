"""Finding where a run left off, and judging what has changed since. A change is logged or refused."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from memdet.config.lazy import to_plain
from memdet.engine.job import Job
from memdet.engine.state import stored_names
from memdet.errors import ConfigError, InputError, WeightsError
from memdet.models.protocol import Trainable
from memdet.runs.checkpoints import Checkpoint, read_last_checkpoint
from memdet.runs.description import RunDescription, by_dotted_key, recorded_sections
from memdet.runs.layout import WEIGHTS_FILES, has_weights
from memdet.runs.migrate import with_later_keys
from memdet.runs.run import describe_differences

# The keys on which the weights, the optimizer's state or the position in the data depend. A job may free some.
FIXED = re.compile(r"model\..*|dataloader\.train\.total_batch_size|train\.tile_size|optimizer\._target_")

logger = logging.getLogger(__name__)


def checkpoint_to_resume(folder: Path, job: Job) -> Checkpoint | None:
    """Return the last whole checkpoint, or None if the run has to start afresh."""
    checkpoint = read_last_checkpoint(folder)
    if checkpoint is None:
        if has_weights(folder):
            raise InputError(
                f"{folder} has trained weights but no checkpoint, so it cannot be resumed. "
                f"A new run can start from them: --weights {folder}"
            )
        return job.inherited_checkpoint(folder)

    record, progress = job.resolved.resumed, checkpoint.progress
    assert record is not None
    _check_classes(record, job, checkpoint)
    _check_changes(record, job, checkpoint)
    if progress.steps > job.config.train.max_iter:
        raise ConfigError(
            f"{folder} has done {progress.steps} steps, and this command asks for {job.config.train.max_iter}. "
            "Raise train.max_iter, --epochs or --hours."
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
    """Give the model the checkpoint's weights, or if `averaged` their moving average."""
    weights = checkpoint.content.pop("model")  # popped, so that their memory is freed
    differences = describe_differences(model.state_dict(), weights)
    if differences:
        raise WeightsError(f"{checkpoint.path} was not made for this model: {differences}.\n{_way_out(checkpoint)}")
    model.load_state_dict(weights)
    if not averaged:
        return
    average = checkpoint.content["average"]
    for parameter, name in stored_names(model).items():
        if name in average:  # a frozen parameter has none
            parameter.detach().copy_(average[name])


def _check_classes(record: RunDescription, job: Job, checkpoint: Checkpoint) -> None:
    if record.classes != list(job.classes):
        raise ConfigError(
            f"{checkpoint.path.parent} learned the classes {', '.join(record.classes)}, "
            f"and this data has {', '.join(job.classes)}. {_way_out(checkpoint)}"
        )


def _check_changes(record: RunDescription, job: Job, checkpoint: Checkpoint) -> None:
    stored = by_dotted_key(record.config)
    current = by_dotted_key(recorded_sections(to_plain(job.config)))
    old, new = with_later_keys(stored, current, job.resolved.explicit)

    changes, refused = [], []
    for key in old | new:
        if old.get(key) == new.get(key) or key == "train.output_dir":  # a run's folder may have been moved
            continue
        change = f"{key} was {old.get(key, 'not set')} and is now {new.get(key, 'not set')}"
        changes.append(change)
        if key in old and key in new and FIXED.fullmatch(key) and not job.is_free_on_resume(key):
            refused.append(change)

    if refused:
        folder = checkpoint.path.parent
        raise ConfigError(
            f"{folder} cannot be resumed with this change: {'; '.join(refused)}. To go on as it was, give only "
            f"--resume --output {folder}\n{_way_out(checkpoint)}"
        )
    for change in changes:
        logger.info("Applied from here on: %s.", change)


def _way_out(checkpoint: Checkpoint) -> str:
    return f"For a new run from these weights, leave out --resume and --output, and give --weights {checkpoint.path}"
