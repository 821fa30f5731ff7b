"""From a resolved config to the job that runs it."""

from memdet.config.draft import Resolved
from memdet.config.failures import detectron2_failure
from memdet.engine.job import Job
from memdet.errors import ConfigError
from memdet.jobs.preset import PresetJob


def open_job(resolved: Resolved, objects: int | None = None) -> Job:
    """`objects` stands in for the count in the densest image, for a plan."""
    if not resolved.is_detectron2:
        return PresetJob(resolved, objects)
    try:
        from memdet.jobs.detectron2.job import Detectron2Job
    except Exception as error:
        cause = detectron2_failure(error)
        if cause:
            raise ConfigError(f"{resolved.name}: `model` is not one of memdet's, and {cause}") from error
        raise
    job = Detectron2Job(resolved)
    if objects is not None:
        job.objects = objects
    return job
