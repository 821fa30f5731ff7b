"""Tracing the usual training step of any PyTorch model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memdet.errors import ConfigError
from memdet.execution import DTYPES, DeviceProfile
from memdet.memory.footprint import HOST, Footprint, replay
from memdet.memory.trace.blanks import on_cpu, weightless_copy
from memdet.memory.trace.ledger import tensors_under
from memdet.memory.trace.tracing import Tracer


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

    def trace(self, host_tensors: Callable[[Optimizer], list[Tensor]] = lambda _: []) -> Footprint:
        model, tracer, precision = weightless_copy(self.model).train(), Tracer(self.target), self.target.precision
        if self.checkpointing:
            # transformers has renamed it, and warns of the old name.
            enable: Any = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        batch = on_cpu(self.batch)
        autocast = torch.autocast("cpu", None if precision == "fp32" else DTYPES[precision], precision != "fp32")
        with tracer.recording(model) as setup:
            tracer.hold("weights", (*model.parameters(), *model.buffers()))
            tracer.hold("inputs", batch)
            for parameter in trained if self.holds_gradients else ():
                parameter.grad = torch.zeros_like(parameter)
            buckets = [torch.zeros_like(parameter) for parameter in trained if self.distributed]
            tracer.hold("gradients", [*(parameter.grad for parameter in trained), *buckets])
            stepper = _as_on(self.target, self.optimizer(trained))
        with tracer.recording(model) as step:
            with autocast:
                total = (self.loss or _default_loss)(_call(model, batch))
            total.backward()
            del total
            tracer.hold("gradients", [parameter.grad for parameter in trained])
            stepper.step()
            tracer.hold("optimizer", list(stepper.state.values()))
            tracer.hold(HOST, host_tensors(stepper))
            if not self.holds_gradients:
                model.zero_grad(set_to_none=True)
        if self.evaluation is None:
            return replay(self.target, setup, step)
        with tracer.recording(model) as evaluation, torch.no_grad(), autocast:
            self.evaluation(model.eval())
        return replay(self.target, setup, step, evaluation)


def _as_on(target: DeviceProfile, optimizer: Optimizer) -> Optimizer:
    """On CUDA, PyTorch's optimizers step all tensors at once unless told otherwise, which takes a copy of them."""
    for group in optimizer.param_groups if target.device == "cuda" else ():
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True
    return optimizer


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def _default_loss(output: Any) -> Tensor:
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    terms = [tensor.sum() for tensor in tensors_under(output) if tensor.requires_grad]
    if not terms:
        raise ConfigError("No tensor in the model's output has a gradient. Pass loss=, which makes a scalar of it.")
    return sum(terms[1:], terms[0])
