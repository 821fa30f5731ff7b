"""What training and `--eval-only` both begin with: the config, the job and the model, alike on every rank."""

from pathlib import Path

import torch

from memdet.config.selection import Resolved, Selection, resolve
from memdet.engine.checkpoints import Checkpoint
from memdet.engine.folder import holds_run
from memdet.engine.job import Job
from memdet.engine.journal import Journal
from memdet.engine.opening import open_job, resolve_selection
from memdet.engine.resuming import load_model
from memdet.engine.stored_config import stored_config
from memdet.engine.team import Team
from memdet.errors import ConfigError
from memdet.models.protocol import Trainable
from memdet.results.run import read_description


def resolve_run(selection: Selection, resume: bool, team: Team) -> Resolved:
    """With no preset or config file, a resumed run goes on from its own config.yaml."""
    output_dir = selection.changes().get("train.output_dir")
    if resume and output_dir and not selection.preset and not selection.config_file:
        folder = Path(str(output_dir)).expanduser()
        description = team.from_leader(lambda: read_description(folder, foreign=True) if holds_run(folder) else None)
        if description:
            return resolve(selection, base=(folder.resolve().name, stored_config(folder, description)))
    return resolve_selection(selection)


def open_together(resolved: Resolved, team: Team) -> Job:
    """Open the job on every rank, and check that it is the same job."""
    job = open_job(resolved, progress=team.local_rank == 0)
    job.team, settings = team, job.settings
    facts = {
        "the model": (job.name, settings.image_size, settings.freeze_blocks),
        "the classes": list(job.classes),
        "the images or labels": job.data_fingerprints(),
        "the recipe": (settings.total_batch_size, settings.max_iter, settings.seed, job.config.optimizer.lr),
        "what is done when": (settings.eval_period, settings.checkpoint_period, settings.log_period),
        "how the run is kept": (settings.shard_optimizer, settings.ema_decay, settings.early_stopping),
    }
    ranks = team.gather(facts)
    for rank, theirs in enumerate(ranks):
        if differing := [name for name in facts if theirs[name] != ranks[0][name]]:
            raise ConfigError(
                f"Ranks 0 and {rank} differ in {differing[0]}. Give each machine the same command, --preset and data."
            )
    return job


def start_model(job: Job, checkpoint: Checkpoint | None, journal: Journal, training: bool) -> Trainable:
    """The leader reads the weights, and gives them to the others."""
    torch.manual_seed(job.settings.seed)
    model = job.build_model()
    notes = []
    if checkpoint:
        load_model(model, checkpoint, averaged=not training and job.settings.ema_decay is not None)
        notes = checkpoint.notes
    elif job.team.is_leader:
        notes = job.load_weights(model, fine_tuning=training)
    job.team.broadcast([*model.parameters(), *model.buffers()])
    for note in [*job.notes, *notes, *(job.caveats(model) if training else [])]:
        journal.say(note)
    return model
