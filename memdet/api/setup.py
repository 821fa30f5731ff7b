"""Building what a run trains, alike on every rank: the model with its weights, and then the training state."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from memdet.api.outside_code import examine
from memdet.api.ranks import agreed_target
from memdet.config.settings import Settings
from memdet.devices import choose_device, unused_card_warning
from memdet.distributed.comm import Communicator
from memdet.distributed.sharding import WHOLE, Shard
from memdet.engine.ema import EMA
from memdet.engine.job import Job
from memdet.engine.logging import RunLog
from memdet.engine.optimizer import build_optimizer, resident_tensors
from memdet.engine.recovery import Recovery
from memdet.engine.resume import load_model
from memdet.engine.state import TrainState
from memdet.engine.step import TrainStep
from memdet.execution import DeviceProfile
from memdet.memory.limit import MemoryMeter
from memdet.models.protocol import Trainable
from memdet.planner.driver import fit
from memdet.planner.plan import Plan
from memdet.runs.checkpoints import Checkpoint
from memdet.runs.migrate import was_given_8_bits

logger = logging.getLogger(__name__)


def select_device(settings: Settings, comm: Communicator) -> torch.device:
    device = choose_device(settings.device, comm.local_rank, comm.local_size)
    warning = unused_card_warning(settings.device, device)
    if warning:
        logger.warning("Warning: this run uses the CPU. %s", warning)
    return device


def keep_8_bit_state(job: Job, checkpoint: Checkpoint | None) -> None:
    """Where the form of the optimizer's state is left to the planner, 8-bit state stays so, for like updates."""
    record = job.resolved.resumed
    has_8_bits = job.comm.on_main(lambda: record and checkpoint and was_given_8_bits(record.config, checkpoint.content))
    if has_8_bits and job.settings.optimizer_state is None:
        job.settings = replace(job.settings, optimizer_state="8bit")
        logger.info("The run goes on with the 8-bit optimizer state that it has. train.optimizer_state changes that.")


def build_model(job: Job, checkpoint: Checkpoint | None, training: bool) -> Trainable:
    """Return the model with its weights, on the CPU. The main rank reads them, and gives them to the others."""
    torch.manual_seed(job.settings.seed)
    model = job.build_model()
    notes = []
    if checkpoint:
        load_model(model, checkpoint, averaged=not training and job.settings.ema_decay is not None)
    elif job.comm.is_main:
        notes += job.load_weights(model, fine_tuning=training)
    job.comm.broadcast([*model.parameters(), *model.buffers()])

    if training:
        notes += job.caveats(model)
    for note in notes:
        logger.info(note)
    return model


def build_state(job: Job, model: Trainable, log: RunLog) -> tuple[TrainState, Plan | None]:
    """Choose the memory settings, and build the optimizer and the step. Each rank plans for its own card."""
    comm, settings = job.comm, job.settings
    target = agreed_target(job, model)
    comm.connect(model.device)
    examine(job, model, target)
    folder = log.files.folder if log.files else None
    fitted = fit(job, model, target, folder, comm.world_size)

    memory = fitted.memory
    shard = Shard(comm.rank, comm.world_size) if settings.shard_optimizer else WHOLE
    optimizer = build_optimizer(job.config.optimizer, model, memory.optimizer_state, shard, memory.offload_gradients)
    ema = None
    if settings.ema_decay is not None:
        ema = EMA(model, settings.ema_decay, fitted.average_on_device)

    if settings.compile and model.device.type == "cpu" and fitted.limit_bytes:
        logger.warning("train.compile is not applied: on the CPU, train.memory_limit has to see every operator.")
    elif settings.compile:
        target = _with_compiler(target, model.device)
    log.gather_warnings()

    def resident() -> Iterator[Tensor]:
        yield from resident_tensors(model, optimizer)
        if ema:
            yield from ema.resident()

    train_step = TrainStep.of(model, optimizer, target, settings.clip_grad_norm, comm, shard, ema)
    meter = MemoryMeter(model.device, fitted.limit_bytes, resident)
    recovery = Recovery(train_step, memory, meter, is_exact=not (job.caveats(model) or job.depends_on_split))
    recovery.keeps_micro_batch = job.keeps_micro_batch
    return TrainState(recovery, memory), fitted.plan


def try_worst_batch(job: Job, state: TrainState) -> None:
    """Meet the costliest batch now, rather than hours in. Its gradients are dropped by the first real step."""
    samples = job.worst_samples(state.recovery.memory.micro_batch_size)
    normalisers = state.train_step.model.normalisers(samples)
    state.recovery.accumulate(samples, normalisers, partial(job.describe, samples), worst_case=True)
    state.recovery.meter.take_peaks()  # so that the first line of the log has the first step's own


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
