"""Jobs that differ a little from a given one, for the planner to try. They have no data, so they cannot train."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from memdet.config.draft import Change, Resolved
from memdet.config.lazy import target_of, to_plain
from memdet.config.selection import Selection
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.log import Collected, notes_to
from memdet.models.protocol import DataProfile

SET_BY_THE_DATA = ("num_classes", "masks", "oriented", "max_detections")


def with_keys(job: PresetJob, keys: Mapping[str, Any]) -> PresetJob:
    """Return the job with other values for some keys of its config."""
    return _stand_in(job.resolved, keys, job.objects)


def with_preset(job: PresetJob, name: str) -> PresetJob:
    """Return another preset's job for the same data, at an input size that is no larger."""
    with notes_to(Collected()):
        other = resolve(Selection(name), "plan")
    arguments = to_plain(other.config.model)
    target_of(other.config.model).adapt_to(DataProfile(job.objects), arguments, set())
    for argument in SET_BY_THE_DATA:
        if argument in arguments and argument in job.config.model:
            arguments[argument] = job.config.model[argument]

    before = to_plain(other.config.model)
    keys = {f"model.{argument}": value for argument, value in arguments.items() if value != before.get(argument)}
    keys["dataloader.train.augmentation.mosaic"] = getattr(job.augmentation, "mosaic", 0)
    keys["train.checkpointing"] = job.config.train.checkpointing
    keys["train.image_size"] = min(other.config.train.image_size, job.config.train.image_size)
    return _stand_in(other, keys, job.objects)


def _stand_in(resolved: Resolved, keys: Mapping[str, Any], objects: int) -> PresetJob:
    with notes_to(Collected()):  # the user has had the real job's notes
        changed = resolved.with_changes(Change(key, value, "The planner tries this.") for key, value in keys.items())
        return PresetJob(replace(changed, data=None, tiling=None), objects)
