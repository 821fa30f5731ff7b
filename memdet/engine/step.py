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
    """What one step reports. Its tensors are scalars that are still on the device."""

    lr: float
    losses: dict[str, Tensor]  # this rank's share
    grad_norm: Tensor  # the step was skipped if this is not finite
    loss_scale: Tensor  # 1 unless the precision is fp16


@dataclass(frozen=True)
class TrainStep:
    """A step runs its images through the model in one or more passes (micro-batches), and then updates the weights."""

    model: Trainable
    optimizer: Optimizer
    scaler: torch.amp.GradScaler  # does nothing unless the precision is fp16
    target: DeviceProfile
    clip_grad_norm: float | None = None
    comm: Communicator = ALONE
    shard: Shard = WHOLE
    ema: EMA | None = None

    @classmethod
    def of(
        cls,
        model: Trainable,
        optimizer: Optimizer,
        target: DeviceProfile,
        clip_grad_norm: float | None = None,
        comm: Communicator = ALONE,
        shard: Shard = WHOLE,
        ema: EMA | None = None,
    ) -> "TrainStep":
        """Make a step with the loss scaler that its precision needs."""
        if target.device == "cuda":
            _take_cublas_workspaces(model.device)
        scaler = torch.amp.GradScaler(model.device.type, enabled=target.precision == "fp16")
        return cls(model, optimizer, scaler, target, clip_grad_norm, comm, shard, ema)

    def __call__(self, samples: Sequence[Any], lr_multiplier: float, accumulate: Accumulate) -> StepResult:
        """Take one step. `accumulate` is the method below as `Recovery` wraps it: memory can run out only there."""
        normalisers = self.normalisers(samples)
        losses = accumulate(samples, normalisers)
        lr = set_lr(self.optimizer, lr_multiplier)
        grad_norm = self.update()
        loss_scale = self.scaler.scale(torch.ones_like(grad_norm))  # `get_scale` would wait for the card
        return StepResult(lr, losses, grad_norm, loss_scale)

    def normalisers(self, samples: Sequence[Any]) -> list[float]:
        """Return what the losses are divided by, such as the number of objects.

        These are totals over the whole step and all ranks. If each pass divided by its own count, the gradient would
        depend on how the step is split.
        """
        shares_by_rank = self.comm.all_gather(self.model.normalisers(samples))
        return [sum(shares) for shares in zip(*shares_by_rank, strict=True)]

    def accumulate(
        self, samples: Sequence[Any], normalisers: Sequence[float], memory: MemorySettings, worst_case: bool = False
    ) -> dict[str, Tensor]:
        """Replace the gradients with those of `samples`, and return their share of the step's losses."""
        recomputed_parts = frozenset(self.model.recomputable()[: memory.recomputed])
        execution = Execution(self.target, recomputed_parts, worst_case)
        passes = list(micro_batches(self.model, samples, memory.micro_batch_size))
        run_pass = partial(self._pass, normalisers)
        if memory.cuda_graphs:
            self.graphs.check(passes, execution, run_pass)
        slots = self._slots if self._batches_weights(memory) else []

        self.optimizer.zero_grad(set_to_none=False)
        if not samples:  # a rank's share can be empty, and the scaler sets itself up on first use
            self.scaler.scale(torch.zeros((), device=self.model.device))

        totals: dict[str, Tensor] = {}
        for micro_batch in passes:
            if memory.cuda_graphs:
                losses = self.graphs.run(micro_batch, execution, run_pass)
            else:
                losses = run_pass(micro_batch, execution, slots)
            for name, loss in losses.items():
                totals[name] = totals[name] + loss if name in totals else loss
        return totals

    def _pass(
        self, normalisers: Sequence[float], samples: Sequence[Any], execution: Execution, slots: Sequence[Slot]
    ) -> dict[str, Tensor]:
        """Run forward and backward on one micro-batch, which adds its gradients to the step's.

        The weights in `slots` are cast to half precision together, as `working_weights.py` explains.
        """
        with working_weights(slots, DTYPES[self.target.precision]):
            with execution.autocast(self.model.device):
                losses = self.model.pass_losses(samples, normalisers, execution)
            total_loss = torch.stack(list(losses.values())).sum()
            self.scaler.scale(total_loss).backward()
        if on_host := host_gradients(self.optimizer):
            on_host.after_backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _batches_weights(self, memory: MemorySettings) -> bool:
        """Whether to cast the weights together. That saves a card some launches, but takes a little more memory."""
        is_short_of_memory = memory.recomputed > 0 or memory.offload_gradients
        return self.target.device == "cuda" and not is_short_of_memory and not self.target.compiled

    @cached_property
    def graphs(self) -> Graphs:
        return Graphs(self.model, self._slots)

    @cached_property
    def _slots(self) -> list[Slot]:
        return batched_slots(self.model)

    def update(self) -> Tensor:
        """Sum the ranks' gradients, clip and apply them, and return their norm. A NaN or inf skips the update."""
        parameters = trained_parameters(self.optimizer)
        if on_host := host_gradients(self.optimizer):
            grad_norm = on_host.reduce(self.comm, self.scaler, self.clip_grad_norm)
        else:
            gradients = _gradients_of(parameters)
            self.comm.all_reduce(gradients)
            self.scaler.unscale_(self.optimizer)
            grad_norm = torch.nn.utils.get_total_norm(gradients)
            if self.clip_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.clip_grad_norm, grad_norm)

        step_if(self.optimizer, grad_norm.isfinite())
        self.scaler.update()

        # With a sharded optimizer, each rank has updated only the parameters that it owns.
        if self.comm.world_size > 1 and self.shard.count > 1:
            for owner, owned_parameters in enumerate(self.shard.shares(parameters)):
                self.comm.broadcast(owned_parameters, owner)
        # Each rank's BatchNorm has seen other images. All validate with the statistics that the main rank saves.
        statistics = self.model.running_statistics()
        if statistics:
            self.comm.broadcast(sorted(statistics, key=Tensor.is_floating_point))  # one message for each dtype
        if self.ema:
            self.ema.update()
        return grad_norm

    def has_finite_gradients(self) -> bool:
        """Check the gradients that `accumulate` left. This waits for the card, so it is only for diagnosis."""
        if self.scaler.get_scale() > 1:
            return True  # under fp16's loss scale an overflow is ordinary, and says nothing of the weights
        if on_host := host_gradients(self.optimizer):
            gradients = [on_host.norms]
        else:
            gradients = _gradients_of(trained_parameters(self.optimizer))
        return bool(torch.nn.utils.get_total_norm(gradients).isfinite())


def micro_batches(model: Trainable, samples: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    """Split a step into passes of at most `size` samples that can share one."""
    groups: dict[Hashable, list[Any]] = {}
    for sample in samples:
        groups.setdefault(model.batch_key(sample), []).append(sample)
    for group in groups.values():
        for start in range(0, len(group), size):
            yield group[start : start + size]


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


@torch.enable_grad()
def _take_cublas_workspaces(device: torch.device) -> None:
    """Multiply two tiny matrices, so that cuBLAS takes its workspaces: this thread's, and that of autograd's thread.

    PyTorch 2.14 keeps them for the whole run. Taken in the middle of a pass, they could land in a large segment that
    happens to be free, which could then never again hold the tensor that it was made for. With a bias, the product goes
    through cuBLASLt, which may have a workspace of its own.
    """
    matrix = torch.ones(8, 8, device=device, requires_grad=True)
    torch.nn.functional.linear(matrix, matrix, bias=matrix[0]).sum().backward()
