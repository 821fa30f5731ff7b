"""What the ranks of a run have to agree on. A rank is the process that drives one GPU."""

from dataclasses import replace

from omegaconf import OmegaConf

from memdet.config.draft import Resolved
from memdet.devices import training_target
from memdet.distributed.comm import Communicator
from memdet.engine.job import Job
from memdet.errors import ConfigError
from memdet.execution import DeviceProfile
from memdet.jobs.build import open_job
from memdet.models.protocol import Trainable

PRECISIONS = ("fp32", "fp16", "bf16")  # from the one that every card has to the one that fewest have


def open_same_job(resolved: Resolved, comm: Communicator) -> Job:
    """Open the job on every rank, and check that it is the same job."""
    job = open_job(resolved)
    job.comm = comm
    settings = job.settings
    facts = {
        "the model": (job.name, settings.image_size, settings.tile_size, settings.freeze_blocks),
        "the classes": list(job.classes),
        "the images or labels": job.data_fingerprints(),
        "the range of the pixels": str(OmegaConf.select(job.config, "dataloader.dataset.levels")),
        "the recipe": (settings.total_batch_size, settings.max_iter, settings.seed, job.config.optimizer.lr),
        "the hours": settings.hours,
        "whether the optimizer's state has 8 bits": settings.optimizer_state == "8bit",
        "what is done when": (settings.eval_period, settings.checkpoint_period, settings.log_period),
        "how the run is kept": (settings.shard_optimizer, settings.ema_decay, settings.early_stopping),
    }
    facts_by_rank = comm.all_gather(facts)
    for rank, theirs in enumerate(facts_by_rank):
        for name, value in theirs.items():
            if value != facts_by_rank[0][name]:
                raise ConfigError(
                    f"Ranks 0 and {rank} differ in {name}. Give each machine the same command, --preset and data."
                )
    return job


def agreed_target(job: Job, model: Trainable) -> DeviceProfile:
    """Describe this rank's device. All gradients need one scale, so every card takes the least able one's precision."""
    settings = job.settings
    target = training_target(model.device, settings.amp, settings.amp_dtype, settings.attention)
    precision = min(job.comm.all_gather(target.precision), key=PRECISIONS.index)
    return model.checked_target(replace(target, precision=precision))
