"""Recomputing, in backward, the submodules of a network that was written without `Execution.run` in mind.

Such a submodule may draw from torch's global generator, as dropout does, and may hold BatchNorm. Its second call must
draw the same numbers as its first, and must not update the running statistics again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memdet.execution import Execution


@dataclass
class CurrentPass:
    """Holds the `Execution` of the pass that is under way, for replaced methods whose callers know nothing of it."""

    execution: Execution = field(default_factory=Execution)


def make_recomputable(module: nn.Module, part: str, current: CurrentPass, method: str = "forward") -> None:
    """Send each call of the module's `method` through `Execution.run`, under the name `part`."""
    # A partial and not a closure, so that a deep copy of the model calls its own modules.
    setattr(module, method, partial(_run, part, current, module, getattr(module, method)))


def is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """Return the layers that normalise by their batch and keep running statistics. FrozenBatchNorm does neither."""
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


@contextmanager
def statistics_untouched(model: nn.Module) -> Iterator[None]:
    """Let BatchNorm update copies of its running statistics, which are then dropped."""
    originals = []
    for norm in batch_norms(model):
        originals += [(norm, name, buffer) for name, buffer in norm.named_buffers(recurse=False)]
    try:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer.clone())
        yield
    finally:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer)


def _run(
    part: str, current: CurrentPass, module: nn.Module, method: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    function: Callable[..., Any] = partial(method, **keywords)
    if part in current.execution.recompute and torch.is_grad_enabled():
        function = _Repeatable(module, function)
    return current.execution.run(part, function, *arguments)


class _Repeatable:
    """A call whose repetition draws the same random numbers, and changes neither the generators nor BatchNorm."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module = module
        self.function = function
        device = next(module.parameters()).device
        self.gpus = [device] if device.type == "cuda" else []
        self.cpu_state: Tensor | None = None
        self.gpu_states: list[Tensor] = []

    def __call__(self, *arguments: Any) -> Any:
        if self.cpu_state is None:  # the call in forward
            self.cpu_state = torch.get_rng_state()
            self.gpu_states = [torch.cuda.get_rng_state(gpu) for gpu in self.gpus]
            return self.function(*arguments)

        with torch.random.fork_rng(self.gpus), statistics_untouched(self.module):
            torch.set_rng_state(self.cpu_state)
            for gpu, state in zip(self.gpus, self.gpu_states, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            return self.function(*arguments)
