"""Tracing the usual training step of any PyTorch model, for `estimate_memory` and `estimate_time`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memdet.errors import ConfigError
from memdet.execution import DeviceProfile
from memdet.memory.footprint import HOST, Footprint, Recording, replay
from memdet.memory.operations import Call
from memdet.memory.trace.blanks import blank, on_cpu, weightless_copy
from memdet.memory.trace.ledger import tensors_under
from memdet.memory.trace.tracing import Tracer

CPU = torch.device("cpu")
HostTensors = Callable[[Optimizer], list[Tensor]]  # gives those of an optimizer's tensors that stay in RAM


@contextmanager
def _with_gradients() -> Iterator[None]:
    """A training step has gradients, even if it is asked about from within `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@dataclass(frozen=True)
class _TracedStep:
    """A copy of the model after its first traced step."""

    model: nn.Module
    optimizer: Optimizer
    tracer: Tracer
    setup: Recording
    step: Recording
    calls_before_update: int
    buckets: list[Tensor]  # DistributedDataParallel's, which have to stay alive
    was_reached: list[bool]  # for each trained parameter, whether backward gave it a gradient


@dataclass(frozen=True)
class Training:
    """A user's own loop, in the terms of `estimate_memory`."""

    model: nn.Module
    batch: Any
    target: DeviceProfile
    loss: Callable[[Any], Tensor] | None = None
    optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = torch.optim.AdamW
    distributed: bool = False
    holds_gradients: bool = True
    evaluation: Callable[[Any], object] | None = None
    checkpointing: bool = False  # switches on that of a transformers model

    @_with_gradients()
    def trace(self, host_tensors: HostTensors = lambda _: []) -> Footprint:
        """Return the memory that the loop needs."""
        traced = self._first_step(host_tensors)
        if self.evaluation is None:
            return replay(self.target, traced.setup, traced.step)
        with traced.tracer.recording(traced.model) as evaluation, torch.no_grad(), self._autocast():
            self.evaluation(traced.model.eval())
        return replay(self.target, traced.setup, traced.step, evaluation)

    @_with_gradients()
    def step_calls(self, host_tensors: HostTensors = lambda _: []) -> tuple[list[Call], list[Call]]:
        """Return the calls of a forward and backward pass, and those of the optimizer's update."""
        traced = self._first_step(host_tensors)
        # The first update also makes the optimizer's state, so a second one stands for the rest of the run.
        for parameter, was_reached in zip(_trained(traced.model), traced.was_reached, strict=True):
            if was_reached and parameter.grad is None:
                parameter.grad = blank(parameter.shape, parameter.dtype, parameter.stride())
        with traced.tracer.recording(traced.model) as update:
            traced.optimizer.step()
        return traced.step.calls[: traced.calls_before_update], update.calls

    def forward_calls(self) -> list[Call]:
        """Return the calls of a forward pass in evaluation mode, without gradients."""
        model = weightless_copy(self.model).eval()
        batch = on_cpu(self.batch)
        tracer = Tracer(self.target)
        with tracer.recording(model) as forward, _without_fast_attention(), torch.no_grad(), self._autocast():
            tracer.hold("weights", (*model.parameters(), *model.buffers()))
            tracer.hold("inputs", batch)
            _call(model, batch)
        return forward.calls

    def _first_step(self, host_tensors: HostTensors) -> _TracedStep:
        model = weightless_copy(self.model).train()
        if self.checkpointing:
            # transformers has renamed the method, and warns of the old name.
            enable: Any = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        trained = _trained(model)
        batch = on_cpu(self.batch)
        loss_of = self.loss or _default_loss
        tracer = Tracer(self.target)

        with tracer.recording(model) as setup:
            tracer.hold("weights", (*model.parameters(), *model.buffers()))
            tracer.hold("inputs", batch)
            if self.holds_gradients:
                for parameter in trained:
                    parameter.grad = torch.zeros_like(parameter)
            buckets = []
            if self.distributed:
                buckets = [torch.zeros_like(parameter) for parameter in trained]
            tracer.hold("gradients", [parameter.grad for parameter in trained] + buckets)
            optimizer = _as_on(self.target, self.optimizer(trained))

        with tracer.recording(model) as step:
            with self._autocast():
                loss = loss_of(_call(model, batch))
            loss.backward()
            del loss
            tracer.hold("gradients", [parameter.grad for parameter in trained])
            was_reached = [parameter.grad is not None for parameter in trained]
            calls_before_update = len(step.calls)
            optimizer.step()
            tracer.hold("optimizer", list(optimizer.state.values()))
            tracer.hold(HOST, host_tensors(optimizer))
            if not self.holds_gradients:
                model.zero_grad(set_to_none=True)
        return _TracedStep(model, optimizer, tracer, setup, step, calls_before_update, buckets, was_reached)

    def _autocast(self) -> torch.autocast:
        return self.target.autocast(CPU, cache=True)


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def _without_fast_attention() -> Iterator[None]:
    """Keep `nn.MultiheadAttention` off its fast path, which is one opaque operator and which CUDA's autocast avoids."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _as_on(target: DeviceProfile, optimizer: Optimizer) -> Optimizer:
    """On CUDA, PyTorch's optimizers step all tensors at once unless told otherwise, which takes a copy of them."""
    if target.device != "cuda":
        return optimizer
    for group in optimizer.param_groups:
        is_left_to_pytorch = group.get("foreach", False) is None and not group.get("fused")
        if is_left_to_pytorch:
            group["foreach"] = True
    return optimizer


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, dict):
        return model(**batch)
    if isinstance(batch, tuple):
        return model(*batch)
    return model(batch)


def _default_loss(output: Any) -> Tensor:
    """Return the output's `loss`, as transformers' models give one, or else the sum of all its tensors."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    terms = [tensor.sum() for tensor in tensors_under(output) if tensor.requires_grad]
    if not terms:
        raise ConfigError(
            "No tensor in the model's output has a gradient. Pass loss=, a function that makes a scalar of the output."
        )
    return sum(terms[1:], terms[0])
