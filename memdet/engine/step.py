"""One optimizer step. However its images are split into passes and among GPUs, the gradient is the same sum.

Nothing here reads a value from the device, so the host can queue the next step while the card works on this one.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from memdet.distributed.comm import ALONE, Communicator
from memdet.distributed.sharding import WHOLE, Shard
from memdet.engine.ema import EMA
from memdet.engine.graphs import Graphs
from memdet.engine.optimizer import host_gradients, set_lr, step_if, trained_parameters
from memdet.engine.working_weights import Slot, batched_slots, working_weights
from memdet.execution import DTYPES, DeviceProfile, Execution, MemorySettings
from memdet.models.protocol import Trainable

Accumulate = Callable[[Sequence[Any], Sequence[float]], dict[str, Tensor]]


@dataclass(frozen=True)
class StepResult:
    """Its tensors are scalars on the device."""

    lr: float
    losses: dict[str, Tensor]  # this rank's share
    grad_norm: Tensor  # the step was skipped if this is not finite
    loss_scale: Tensor  # 1 unless the precision is fp16


@dataclass(frozen=True)
class TrainStep:
    model: Trainable
    optimizer: Optimizer
    scaler: torch.amp.GradScaler  # does nothing unless the precision is fp16
    target: DeviceProfile
    clip_grad_norm: float | None = None
    comm: Communicator = ALONE
    shard: Shard = WHOLE
    ema: EMA | None = None

    @classmethod
    def of(cls, model: Trainable, optimizer: Optimizer, target: DeviceProfile, *rest: Any) -> "TrainStep":
        scaler = torch.amp.GradScaler(model.device.type, enabled=target.precision == "fp16")
        return cls(model, optimizer, scaler, target, *rest)

    def __call__(self, samples: Sequence[Any], lr_multiplier: float, accumulate: Accumulate) -> StepResult:
        """`accumulate` is the method below, as `Recovery` wraps it: memory can run out only there."""
        losses = accumulate(samples, self.normalisers(samples))
        lr = set_lr(self.optimizer, lr_multiplier)
        grad_norm = self.update()
        return StepResult(lr, losses, grad_norm, self.scaler.scale(torch.ones_like(grad_norm)))

    def normalisers(self, samples: Sequence[Any]) -> list[float]:
        """Return what the losses are divided by: totals over the whole step, and not over one pass."""
        return [sum(shares) for shares in zip(*self.comm.all_gather(self.model.normalisers(samples)), strict=True)]

    def accumulate(
        self, samples: Sequence[Any], normalisers: Sequence[float], memory: MemorySettings, worst_case: bool = False
    ) -> dict[str, Tensor]:
        """Replace the gradients with those of `samples`, and return their share of the step's losses."""
        execution = Execution(self.target, frozenset(self.model.recomputable()[: memory.recomputed]), worst_case)
        passes = list(micro_batches(self.model, samples, memory.micro_batch_size))
        run_pass = partial(self._pass, normalisers)
        graphs = self.graphs if memory.cuda_graphs else None
        if graphs:
            graphs.check(passes, execution, run_pass)
        slots = self._slots if self._batches_weights(memory) else []

        self.optimizer.zero_grad(set_to_none=False)
        if not samples:  # a rank's share can be empty, and the scaler sets itself up on first use
            self.scaler.scale(torch.zeros((), device=self.model.device))
        totals: dict[str, Tensor] = {}
        for micro_batch in passes:
            losses = graphs.run(micro_batch, execution, run_pass) if graphs else run_pass(micro_batch, execution, slots)
            for name, loss in losses.items():
                totals[name] = totals[name] + loss if name in totals else loss
        return totals

    def _pass(
        self, normalisers: Sequence[float], samples: Sequence[Any], execution: Execution, slots: Sequence[Slot]
    ) -> dict[str, Tensor]:
        """Add a pass's gradients to the step's. The weights in `slots` are cast, and their gradients added, as one."""
        device = self.model.device
        with working_weights(slots, DTYPES[self.target.precision]):
            with execution.autocast(device):
                losses = self.model.losses(samples, normalisers, execution)
            self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        if on_host := host_gradients(self.optimizer):
            on_host.after_backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _batches_weights(self, memory: MemorySettings) -> bool:
        """It saves launches, which only a card has. It holds a pass's gradients to its end, which takes some room."""
        is_short_of_memory = memory.recomputed > 0 or memory.offload_gradients
        return self.target.device == "cuda" and not is_short_of_memory and not self.target.compiled

    @cached_property
    def graphs(self) -> Graphs:
        return Graphs(self.model)

    @cached_property
    def _slots(self) -> list[Slot]:
        return batched_slots(self.model)

    def update(self) -> Tensor:
        """Sum the ranks' gradients, then clip and apply them, unless their norm, which is returned, is not finite."""
        parameters = trained_parameters(self.optimizer)
        if on_host := host_gradients(self.optimizer):
            norm = on_host.reduce(self.comm, self.scaler, self.clip_grad_norm)
        else:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            self.comm.all_reduce(gradients)
            self.scaler.unscale_(self.optimizer)
            norm = torch.nn.utils.get_total_norm(gradients)
            if self.clip_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.clip_grad_norm, norm)
        step_if(self.optimizer, norm.isfinite())
        self.scaler.update()
        if self.comm.world_size > 1 and self.shard.count > 1:
            for owner, share in enumerate(self.shard.shares(parameters)):
                self.comm.broadcast(share, owner)
        if self.ema:
            self.ema.update()
        return norm

    def has_finite_gradients(self) -> bool:
        """For diagnosis: this does wait for the card. Under fp16's loss scale, an overflow says nothing."""
        gradients = [parameter.grad for parameter in trained_parameters(self.optimizer) if parameter.grad is not None]
        if on_host := host_gradients(self.optimizer):
            gradients = [on_host.norms]
        return self.scaler.get_scale() > 1 or bool(torch.nn.utils.get_total_norm(gradients).isfinite())


def micro_batches(model: Trainable, samples: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    """Split a step into passes of at most `size` samples that can share one."""
    groups: dict[Hashable, list[Any]] = {}
    for sample in samples:
        groups.setdefault(model.batch_key(sample), []).append(sample)
    for group in groups.values():
        for start in range(0, len(group), size):
            yield group[start : start + size]
