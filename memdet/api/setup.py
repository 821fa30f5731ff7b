"""The parts of a run, each built alike on every rank: the config, the job, the model and the training state."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import ListConfig, OmegaConf
from torch import Tensor

from memdet.config.defaults import QUERY_COUNTS
from memdet.config.detectron2 import AUGMENTATIONS
from memdet.config.lazy import to_plain
from memdet.config.presets import load_preset
from memdet.config.selection import Resolved, Selection, resolve
from memdet.config.settings import Settings
from memdet.data.options import DEFAULTS
from memdet.devices import choose_device, training_target, unused_card_warning
from memdet.distributed.comm import ALONE, Communicator
from memdet.distributed.sharding import WHOLE, Shard
from memdet.engine.ema import EMA
from memdet.engine.job import Job
from memdet.engine.logging import RunLog
from memdet.engine.loop import validate
from memdet.engine.optimizer import build_optimizer, resident_tensors
from memdet.engine.recovery import Recovery
from memdet.engine.resume import load_model
from memdet.engine.state import TrainState
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, DoesNotFitError, InputError
from memdet.execution import DeviceProfile
from memdet.jobs.architecture import implied_keys, set_keys
from memdet.jobs.build import open_job, resolve_selection
from memdet.jobs.detectron2.mapper import flip_axes
from memdet.jobs.flips import FLIP_KEYS
from memdet.jobs.stored_config import stored_config
from memdet.memory.limit import MemoryMeter, is_out_of_memory
from memdet.models.protocol import Trainable
from memdet.planner.driver import fit
from memdet.runs.checkpoints import Checkpoint, Progress, drop_later_progress
from memdet.runs.description import RunDescription, recorded_sections
from memdet.runs.folder import named_folder
from memdet.runs.layout import checkpoints_in, holds_run
from memdet.runs.migrate import earlier_ways, was_given_8_bits
from memdet.runs.run import describe_run
from memdet.runs.stopped import how_to_resume, stopped_runs
from memdet.runs.weights import run_of
from memdet.units import format_passes

NAMING_KEYS = ("dataloader.dataset.source", "train.output_dir")
RETUNED_KEYS = ("optimizer.params.backbone_factor",)  # of vitdet_s, since release 0.1.0
QUERY_KEYS = tuple(f"model.{name}" for name in QUERY_COUNTS)
DERIVED_ONCE = ("optimizer.lr", "train.freeze_blocks", *QUERY_KEYS, *FLIP_KEYS)  # a resumed run keeps what it got

logger = logging.getLogger(__name__)


def resolve_config(selection: Selection, resume: bool, comm: Communicator) -> Resolved:
    """With no preset or config file, a resumed run goes on from its own config.yaml."""
    changes = selection.changes()
    if resume and changes.get("train.output_dir") and not selection.preset and not selection.config_file:
        folder = Path(str(changes["train.output_dir"])).expanduser()
        description = comm.on_main(
            lambda: RunDescription.read(folder, allow_detectron2=True) if holds_run(folder) else None
        )
        if description:
            return resolve(selection, base=(folder.resolve().name, stored_config(folder, description, changes)))
        if "dataloader.dataset.source" not in changes and str(folder) != "auto":
            raise InputError(f"There is no run in {folder} to resume. To start one there, give --preset or --data.")
    resolved = resolve_selection(selection)
    names_nothing = not (selection.preset or selection.config_file) and changes.keys().isdisjoint(NAMING_KEYS)
    if resume and names_nothing:
        comm.on_main(lambda: _require_only_run(named_folder(None, resolved.name)))
    return resolved


def _require_only_run(folder: Path) -> None:
    """A bare `--resume` means the demo's last run, but only if it cannot mean another."""
    stopped = stopped_runs()
    if not holds_run(folder) or any(run != folder for run in stopped):
        raise InputError(how_to_resume(stopped))


def config_as_yaml(selection: Selection, resume: bool) -> str:
    """Return the config with which a run would start, including what follows from the data."""
    resolved = resolve_config(selection, resume, ALONE)
    resumed = named_folder(Settings.of(resolved.config).output_dir, resolved.name) if resume else None
    resolved = _inherit(resolved, ALONE, resumed, training=True)
    if resolved.config.dataloader.dataset.source is not None:
        open_job(resolved, verify_images="lenient")
    return yaml.safe_dump(recorded_sections(to_plain(resolved.config)), sort_keys=False, allow_unicode=True)


def select_device(settings: Settings, comm: Communicator) -> torch.device:
    device = choose_device(settings.device, comm.local_rank, comm.local_size)
    if warning := unused_card_warning(settings.device, device):
        logger.warning("Warning: this run uses the CPU. %s", warning)
    return device


def build_job(resolved: Resolved, comm: Communicator, resumed: Path | None = None, training: bool = True) -> Job:
    """Open the job on every rank, and check that it is the same job."""
    resolved = _inherit(resolved, comm, resumed, training)

    def once_per_machine(work: Callable[[], Any]) -> Any:
        return comm.all_gather(work() if comm.local_rank == 0 else None)[comm.rank - comm.local_rank]

    job = open_job(resolved, progress=comm.local_rank == 0, share=once_per_machine)
    job.comm, settings = comm, job.settings
    if training:
        comm.on_main(job.try_augmentation)
    facts = {
        "the model": (job.name, settings.image_size, settings.tile_size, settings.freeze_blocks),
        "the classes": list(job.classes),
        "the images or labels": job.data_fingerprints(),
        "the range of the pixels": str(OmegaConf.select(job.config, "dataloader.dataset.levels")),
        "the recipe": (settings.total_batch_size, settings.max_iter, settings.seed, job.config.optimizer.lr),
        "whether the optimizer's state has 8 bits": settings.optimizer_state == "8bit",
        "what is done when": (settings.eval_period, settings.checkpoint_period, settings.log_period),
        "how the run is kept": (settings.shard_optimizer, settings.ema_decay, settings.early_stopping),
    }
    ranks = comm.all_gather(facts)
    for rank, theirs in enumerate(ranks):
        if differing := [name for name in facts if theirs[name] != ranks[0][name]]:
            raise ConfigError(
                f"Ranks 0 and {rank} differ in {differing[0]}. Give each machine the same command, --preset and data."
            )
    return job


def _inherit(resolved: Resolved, comm: Communicator, resumed: Path | None, training: bool) -> Resolved:
    """Set what the weights or the resumed run have settled, and return the config with what is left to the data."""
    set_keys(resolved, comm.on_main(lambda: _inherited_keys(resolved, resumed, training)), resumed)
    fixed = comm.on_main(lambda: _fixed_keys(resolved, resumed, training))
    return replace(resolved, auto=resolved.auto.difference(fixed))


def _fixed_keys(resolved: Resolved, resumed: Path | None, training: bool) -> list[str]:
    """Return the keys that the data may change only in a new training run."""
    if not (resumed and checkpoints_in(resumed)):
        return [] if training else [*QUERY_KEYS]
    mapper = RunDescription.read(resumed, allow_detectron2=True).setting("dataloader", "train", "mapper")
    now = to_plain(OmegaConf.select(resolved.config, AUGMENTATIONS))
    has_made_these_flips = flip_axes(now) <= flip_axes(mapper.get("augmentations"))
    return [*QUERY_KEYS, AUGMENTATIONS] if has_made_these_flips else [*QUERY_KEYS]


def _inherited_keys(resolved: Resolved, resumed: Path | None, training: bool) -> dict[str, Any]:
    """Return what the starting weights, or the run that this one goes on with, have settled."""
    keys = implied_keys(resolved, resumed)
    if resumed and checkpoints_in(resumed):
        stored = RunDescription.read(resumed, allow_detectron2=True)
        keys |= _way_of_splitting(resolved, stored)
        if not resolved.is_detectron2:
            keys |= _way_of_reading(resolved, stored) | _earlier_defaults(resolved, stored)
            keys |= _derived_before(resolved, stored)
    elif not training and (run := run_of(str(resolved.config.train.init_checkpoint))):
        if _trained_on_this_data(resolved, run):
            keys |= _way_of_splitting(resolved, run)
        if run.arguments and not resolved.is_detectron2:
            keys |= _way_of_reading(resolved, run)
    return keys


def _trained_on_this_data(resolved: Resolved, run: RunDescription) -> bool:
    def places(source: Any) -> list[str]:
        sources = source if isinstance(source, list | ListConfig) else [source]
        return [os.path.abspath(os.path.expanduser(str(each))) for each in sources]

    return places(resolved.config.dataloader.dataset.source) == places(
        run.setting("dataloader", "dataset").get("source")
    )


def _derived_before(resolved: Resolved, run: RunDescription) -> dict[str, Any]:
    """Return the run's values for the keys that this command leaves to be derived."""
    keys = {}
    for key in DERIVED_ONCE:
        *group, name = key.split(".")
        is_open = key in resolved.auto or OmegaConf.select(resolved.config, key) == "auto"
        if is_open and name in run.setting(*group):
            keys[key] = run.setting(*group)[name]
    return keys


def _earlier_defaults(resolved: Resolved, run: RunDescription) -> dict[str, Any]:
    """A `vitdet_s` from before `model.class_pool` goes on without it, and with the recipe that it had."""
    if run.arguments.get("class_pool") or not resolved.config.model.get("class_pool"):
        return {}
    keys, preset = {"model.class_pool": 0}, load_preset("vitdet_s")
    for key in RETUNED_KEYS:
        *group, name = key.split(".")
        if name in run.setting(*group) and OmegaConf.select(resolved.config, key) == OmegaConf.select(preset, key):
            keys[key] = run.setting(*group)[name]
    return {key: value for key, value in keys.items() if key not in resolved.explicit}


def _way_of_splitting(resolved: Resolved, run: RunDescription) -> dict[str, Any]:
    """Split otherwise, the run would be validated on images that it has already trained on."""
    stored, now = run.setting("dataloader", "dataset"), resolved.config.dataloader.dataset
    keys = {key: value for key, value in earlier_ways(run.config).items() if key.startswith("dataloader.dataset.")}
    for name in ("val_data", "val_fraction"):
        if name in stored and now.get(name) == getattr(DEFAULTS, name) != stored[name]:
            keys[f"dataloader.dataset.{name}"] = stored[name]
    return {key: value for key, value in keys.items() if key not in resolved.explicit}


def _way_of_reading(resolved: Resolved, run: RunDescription) -> dict[str, Any]:
    """Return how the run read, tiled and augmented its images, where this command leaves that open."""
    stored, now = run.setting("dataloader", "dataset"), resolved.config.dataloader.dataset
    ways = ("levels", "bands", "orientation", "splits", "class_list", "encoding")
    names = [name for name in ways if name in stored and now.get(name, "auto") == "auto"]
    keys = {key: stored[name] for name in names if (key := f"dataloader.dataset.{name}") not in resolved.explicit}
    keys |= {key: value for key, value in earlier_ways(run.config).items() if key not in resolved.explicit}
    keys.pop("dataloader.dataset.literal_labels", None)  # which holds only for its own data, with its way of splitting
    if resolved.config.train.tile_size == "auto":
        keys["train.tile_size"] = run.setting("train").get("tile_size")
    return keys


def keep_8_bit_state(job: Job, checkpoint: Checkpoint | None) -> None:
    """A run goes on with the 8-bit state that it was given, and so with like updates."""

    def has_8_bits_unasked() -> bool:
        if checkpoint is None or not checkpoints_in(folder := checkpoint.path.parent):  # such as detectron2's own
            return False
        return was_given_8_bits(RunDescription.read(folder, allow_detectron2=True).config, checkpoint.content)

    if job.comm.on_main(has_8_bits_unasked) and job.settings.optimizer_state is None:
        job.settings = replace(job.settings, optimizer_state="8bit")
        logger.info("The run goes on with the 8-bit optimizer state that it has. train.optimizer_state changes that.")


def build_model(job: Job, checkpoint: Checkpoint | None, training: bool) -> Trainable:
    """The main rank reads the weights, and gives them to the others."""
    torch.manual_seed(job.settings.seed)
    model, notes = job.build_model(), []
    if checkpoint:
        load_model(model, checkpoint, averaged=not training and job.settings.ema_decay is not None)
    elif job.comm.is_main:
        notes = job.load_weights(model, fine_tuning=training)
    job.comm.broadcast([*model.parameters(), *model.buffers()])
    for note in [*notes, *(job.caveats(model) if training else [])]:
        logger.info(note)
    return model


def build_state(job: Job, model: Trainable, log: RunLog) -> TrainState:
    """Each rank plans for its own card. On the precision, the ranks agree."""
    comm, settings, target = job.comm, job.settings, _agreed_target(job, model)
    comm.connect(model.device)
    fitted = fit(job, model, target, log.files.folder if log.files else None, comm.world_size)
    if log.files:
        log.files.write_plan(asdict(fitted.plan) if fitted.plan else None)
    memory = fitted.memory
    shard = Shard(comm.rank, comm.world_size) if settings.shard_optimizer else WHOLE
    optimizer = build_optimizer(job.config.optimizer, model, memory.optimizer_state, shard, memory.offload_gradients)
    ema = None if settings.ema_decay is None else EMA(model, settings.ema_decay, fitted.average_on_device)

    def resident() -> Iterator[Tensor]:
        yield from resident_tensors(model, optimizer)
        yield from ema.resident() if ema else ()

    if settings.compile and model.device.type == "cpu" and fitted.limit_bytes:
        logger.warning("train.compile is not applied: on the CPU, train.memory_limit has to see every operator.")
    elif settings.compile:
        target = _with_compiler(target, model.device)
    log.gather_warnings()
    train_step = TrainStep.of(model, optimizer, target, settings.clip_grad_norm, comm, shard, ema)
    meter = MemoryMeter(model.device, fitted.limit_bytes, resident)
    return TrainState(Recovery(train_step, memory, meter, is_exact=not job.caveats(model)), memory)


def _agreed_target(job: Job, model: Trainable) -> DeviceProfile:
    settings = job.settings
    target = training_target(model.device, settings.amp, settings.amp_dtype, settings.attention)
    # All gradients need the same scale, so every card takes the precision of the least able.
    target = replace(target, precision=min(job.comm.all_gather(target.precision), key=("fp32", "fp16", "bf16").index))
    return model.checked_target(target)


def _with_compiler(target: DeviceProfile, device: torch.device) -> DeviceProfile:
    """Turn `torch.compile` on, if it works here: it needs Triton for a card, and a C++ compiler for the CPU."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        logger.warning("train.compile is set, but torch.compile fails here, so the run goes on without: %s", cause)
        return target
    logger.warning("The ViT's blocks are compiled, so the first steps with each new shape are slow.")
    return replace(target, compiled=True)


def summary(job: Job, state: TrainState) -> dict[str, str]:
    """Describe the settings that the run has arrived at, by label."""
    memory, train_step, ranks = state.recovery.memory, state.train_step, job.comm.world_size
    device, parts, images = train_step.model.device, len(train_step.model.recomputable()), job.settings.total_batch_size
    device_kind = "GPU" if device.type == "cuda" else "CPU"
    sharded = f" in {ranks} shards" if train_step.shard.count > 1 else ""
    sharded += " and gradients" if memory.offload_gradients else ""
    rows = {
        "total batch": format_passes(images, memory.micro_batch_size, ranks, device_kind),
        "learning rate": f"{job.config.optimizer.lr:.3g}",
        "precision": f"{train_step.target.precision}, with {memory.optimizer_state} optimizer state{sharded}",
        "checkpointing": {0: "none", parts: "full"}.get(memory.recomputed, f"{memory.recomputed} of {parts} parts"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
    }
    if train_step.target.attention != "auto":  # which a model without ViTDet's attention leaves open
        rows["attention"] = train_step.target.attention
    if device.type == "cuda":
        rows["CUDA graphs"] = "on" if memory.cuda_graphs else "off"
    if ema := train_step.ema:
        rows["EMA"] = f"decay {ema.decay}, kept {'with the model' if ema.on_device else 'on the host'}"
    return rows


def try_worst_batch(job: Job, state: TrainState) -> None:
    """Meet it now, rather than hours in. Its gradients are dropped by the first real step."""
    samples = job.worst_samples(state.recovery.memory.micro_batch_size)
    normalisers = state.train_step.model.normalisers(samples)
    state.recovery.accumulate(samples, normalisers, partial(job.describe, samples), worst_case=True)
    state.recovery.meter.take_peaks()  # so that the first line of the log has the first step's own


def begin_records(job: Job, state: TrainState, progress: Progress, log: RunLog) -> None:
    """Drop the records of steps that will be done again, and describe the run as it is from here on."""
    assert log.files is not None
    folder, train_step = log.files.folder, state.train_step
    progress.metric_lines = log.files.truncate_metrics(progress.metric_lines if holds_run(folder) else None)
    drop_later_progress(folder, progress)
    config, precision = to_plain(job.config), train_step.target.precision
    describe_run(folder, train_step.model, job.classes, config, precision, **job.data_sizes())


def validate_without_optimizer(job: Job, model: Trainable, log: RunLog) -> dict[str, float | None]:
    """So the model may be one that this card could not train."""
    target = _agreed_target(job, model)
    limit_bytes = fit(job, model, target, None, training=False).limit_bytes
    try:
        with MemoryMeter(model.device, limit_bytes, lambda: [*model.parameters(), *model.buffers()]):
            validation = validate(job, model, target, log)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFitError(f"Out of memory {error}\n{model.evaluation_levers}.") from None
    return job.comm.on_main(lambda: validation.scores)
