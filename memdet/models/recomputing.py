"""Training passes through code that is not memdet's, and recomputing its submodules in backward.

Such a submodule may draw from torch's global generator, as dropout does, and may hold BatchNorm. Its second call must
draw the same numbers as its first, and must not update the running statistics again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memdet.execution import Execution

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass
class CurrentPass:
    """Holds the `Execution` of the pass that is under way, for replaced methods whose callers know nothing of it."""

    execution: Execution = field(default_factory=Execution)
    routed: set[str] = field(default_factory=set)  # the parts that `outside_pass` has dealt with


@dataclass(frozen=True)
class RepeatingExecution(Execution):
    """An `Execution` whose parts may draw random numbers and hold BatchNorm."""

    model: Any = None

    def run(self, part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if part in self.recompute and torch.is_grad_enabled():
            function = _Repeatable(self.model, function)
        return super().run(part, function, *arguments)


@contextmanager
def outside_pass(model: Any, current: CurrentPass, execution: Execution, seed: int) -> Iterator[Execution]:
    """Surround a forward pass in training, and yield the `Execution` to give to the model.

    The global generators are seeded, so that a step that is redone or resumed draws what it drew before.
    """
    parts = set(model.recomputable()) - current.routed
    if parts:
        for name, module in model.named_modules():
            if name in parts:
                make_recomputable(module, name, current)
        current.routed |= parts

    torch.manual_seed(seed)
    values = {each.name: getattr(execution, each.name) for each in fields(Execution)}
    current.execution = execution
    try:
        # The worst case is made of blank images, from which BatchNorm must learn nothing.
        with statistics_untouched(model) if execution.worst_case else nullcontext():
            yield RepeatingExecution(**values, model=model)
    finally:
        current.execution = replace(execution, replay=None)  # backward may still call a part, but no graph


def find_blocks(module: nn.Module, prefix: str = "") -> list[str]:
    """Name a network's repeated blocks, such as a ResNet's residual blocks, in their order.

    A block is an item of a list of modules that has layers of its own. An item with a list named `blocks` is a stage.
    """
    names = []
    for name, child in module.named_children():
        is_group = isinstance(child, CONTAINERS) or hasattr(child, "blocks")
        if is_group or not isinstance(module, CONTAINERS):
            names += find_blocks(child, f"{prefix}{name}.")
        elif any(list(layer.parameters()) for layer in child.children()):
            names.append(prefix + name)
    return names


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
        self.gpus: list[torch.device] = []
        self.cpu_state: Tensor | None = None
        self.gpu_states: list[Tensor] = []

    def __call__(self, *arguments: Any) -> Any:
        if self.cpu_state is None:  # the call in forward
            tensors = [*arguments, next(self.module.parameters(), None)]
            self.gpus = list({tensor.device for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_cuda})
            self.cpu_state = torch.get_rng_state()
            self.gpu_states = [torch.cuda.get_rng_state(gpu) for gpu in self.gpus]
            return self.function(*arguments)

        with torch.random.fork_rng(self.gpus), statistics_untouched(self.module):
            torch.set_rng_state(self.cpu_state)
            for gpu, state in zip(self.gpus, self.gpu_states, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            return self.function(*arguments)
