"""What a run settles before its first step if some of its model is not memdet's: BatchNorm, and the micro-batch."""

import logging
import math
from dataclasses import replace

from memdet.config.draft import Change
from memdet.engine.job import Job
from memdet.engine.recovery import Recovery
from memdet.engine.split_check import Finding, check_split, pretrained_norms
from memdet.errors import ConfigError, InputError
from memdet.execution import DeviceProfile
from memdet.jobs.preset import PresetJob
from memdet.models.protocol import DetectionModel, Trainable

logger = logging.getLogger(__name__)


def examine(job: Job, model: Trainable, target: DeviceProfile) -> None:
    """Freeze pretrained BatchNorm, and find out whether the gradient depends on the split. A resumed run knows both."""
    if not (isinstance(job, PresetJob) and isinstance(model, DetectionModel) and model.has_outside_code):
        return
    if job.resolved.data is None:
        return
    record = job.resolved.resumed
    job.frozen_norms = record.frozen_norms if record else pretrained_norms(model)
    unknown = set(job.frozen_norms) - dict(model.named_modules()).keys()
    if unknown:
        raise InputError(f"The run froze the BatchNorm layer '{min(unknown)}', which the model no longer has.")
    model.freeze_norms(job.frozen_norms)
    if job.frozen_norms:
        logger.info("%d BatchNorm layers keep their pretrained statistics.", len(job.frozen_norms))

    if record and record.depends_on_split is not None:
        job.depends_on_split = record.depends_on_split
    elif job.settings.total_batch_size > 1:
        finding: Finding = job.comm.on_main(lambda: check_split(model, job.first_samples(), target))
        job.depends_on_split = finding.depends
        logger.info(finding.note)

    size = job.settings.micro_batch_size
    if record and job.depends_on_split and size and "train.micro_batch_size" not in job.resolved.explicit:
        require_room_for_micro_batch(size, job.settings.total_batch_size, job.comm.world_size)


def require_room_for_micro_batch(size: int, total_batch_size: int, world_size: int) -> None:
    """With more GPUs each has fewer images, and its passes would shrink with no word said."""
    images = math.ceil(total_batch_size / world_size)
    if size > images:
        raise ConfigError(
            f"This run's recipe has {size} images in a pass, and with {world_size} GPUs each has only {images}. "
            f"Use fewer GPUs, or accept the change with --micro-batch {images}."
        )


def keep_micro_batch(job: Job, recovery: Recovery) -> None:
    """If the gradient depends on the micro-batch, make the one that the run has arrived at a part of its recipe."""
    if not job.depends_on_split:
        return
    size = min(job.comm.all_gather(recovery.memory.micro_batch_size))  # each rank has planned for its own card
    if job.settings.micro_batch_size:
        size = min(job.settings.micro_batch_size, math.ceil(job.settings.total_batch_size / job.comm.world_size))
    recovery.adopt(replace(recovery.memory, micro_batch_size=size))
    recovery.keeps_micro_batch = True

    reason = (
        f"What this model learns depends on the micro-batch, so that is part of this run's recipe: {size} "
        "(train.micro_batch_size). Resuming and recovery keep it, and only --micro-batch changes it."
    )
    job.resolved = job.resolved.with_changes([Change("train.micro_batch_size", size, reason, announce=True)])
    job.config = job.resolved.config
    job.settings = replace(job.settings, micro_batch_size=size)
