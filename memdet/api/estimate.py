"""`memdet.estimate_memory` and `memdet.estimate_time`: what training any PyTorch model takes on a card."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from memdet.engine.offload import HostAdamW
from memdet.engine.optimizer import host_tensors
from memdet.errors import ConfigError
from memdet.execution import DTYPES, THIS_SYSTEM, DeviceProfile, Precision, System
from memdet.memory.cards import MARGIN_BYTES, Card, find_card
from memdet.memory.catalog import ASSUMED_CAPABILITY
from memdet.memory.footprint import Footprint
from memdet.memory.trace import check_torch
from memdet.timing.clocks import Stretch
from memdet.timing.estimate import TimeEstimate, estimate
from memdet.timing.installed import rates_of_card

if TYPE_CHECKING:
    from memdet.memory.estimate import Training

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]

ASSUMED_GB = 12  # for a time, where no card is named and none is present


@dataclass(frozen=True)
class Option:
    """A way to make a training loop fit."""

    changes: dict[str, Any]  # to make together: `batch_size`, `precision`, `gradient_checkpointing` or `optimizer`
    peak_reserved_bytes: int


@dataclass(frozen=True)
class Estimate(Footprint):
    """The memory of a training loop, and whether a card has it."""

    limit_bytes: int | None = None  # what the card has for PyTorch; None, like `fits`, without a card
    fits: bool | None = None
    options: list[Option] = field(default_factory=list)  # if it does not fit: the fewest changes that do, each traced


def estimate_memory(
    model: nn.Module,
    batch: Any,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    precision: Precision = "fp32",
    gpu: str | float = "auto",
    system: System = THIS_SYSTEM,
    distributed: bool = False,
    gradients: Literal["held", "freed"] = "held",
    evaluation: Callable[[Any], object] | None = None,
) -> Estimate:
    """Predict the memory of training `model` on batches like `batch`, with no GPU and almost no arithmetic.

    The step is the usual one, in its steady state: forward under autocast, backward, and the optimizer. Neither the
    model nor the batch is changed, and either may be on the meta device.

    Args:
        batch: a mapping of keyword arguments, a tuple of positional ones, or the model's only argument.
        loss: turns the model's output into a scalar. By default its `loss`, or else the sum of all its tensors.
        optimizer: makes the optimizer from the parameters.
        gpu: a size or a name, which decides the kernels, or `cpu`. `auto` is this machine's card, or an RTX 30 card.
        distributed: adds DistributedDataParallel's buckets, a second copy of the gradients.
        gradients: `held` through the forward pass, as under accumulation, or `freed` after each step by `zero_grad()`.
        evaluation: runs between steps, without gradients, on a copy of the model that is on the CPU.
    """
    _check_arguments(model, precision, gradients, system)
    _check_trainable(model)
    check_torch()
    from memdet.memory.estimate import Training

    card = None
    target = DeviceProfile(system=system, precision=precision)
    if gpu != "cpu":
        card = find_card(gpu)
        target = replace(target, device="cuda", capability=card.capability if card else ASSUMED_CAPABILITY)
    training = Training(model, _plain(batch), target, loss, optimizer, distributed, gradients == "held", evaluation)
    footprint = training.trace(host_tensors)
    if card is None:
        return Estimate(**vars(footprint))
    limit_bytes = max((card.free_bytes or card.total_bytes) - MARGIN_BYTES[system], 0)
    if footprint.peak_reserved_bytes <= limit_bytes:
        return Estimate(**vars(footprint), limit_bytes=limit_bytes, fits=True)
    options = _options(training, card, limit_bytes)
    return Estimate(**vars(footprint), limit_bytes=limit_bytes, fits=False, options=options)


def estimate_time(
    model: nn.Module,
    batch: Any,
    *,
    gpu: str | float = "auto",
    precision: Precision = "fp32",
    training: bool = True,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: MakeOptimizer = torch.optim.AdamW,
    system: System = THIS_SYSTEM,
    gradients: Literal["held", "freed"] = "held",
    cuda_graphs: bool = False,
    loader_seconds: float = 0.0,
) -> TimeEstimate:
    """Predict how long a step of `model` on batches like `batch` takes on a card, without that card.

    The arguments are those of `estimate_memory`, and the step is the same one. Whether it fits is not checked.

    Args:
        gpu: a card's name, or a size in GB, which stands for a common card of that size. `auto` is this machine's
            card, or an RTX 3060.
        training: if False, the step is a forward pass in evaluation mode, without gradients.
        cuda_graphs: whether forward and backward are replayed as CUDA graphs, which saves their launches.
        loader_seconds: how long the data loader takes for a batch, while the card works on the one before.
    """
    _check_arguments(model, precision, gradients, system)
    if training:
        _check_trainable(model)
    if gpu == "cpu":
        raise ConfigError("Time is predicted only for NVIDIA cards. Name one, as in gpu='RTX 3060'.")
    if not loader_seconds >= 0:
        raise ConfigError(f"loader_seconds is {loader_seconds}, but must be 0 or more.")
    card = find_card(gpu) or find_card(ASSUMED_GB)
    assert card is not None
    if precision == "bf16" and card.precision != "bf16":
        raise ConfigError(f"precision is 'bf16', which the {card.name} lacks. Use {card.precision}.")
    check_torch()
    from memdet.memory.estimate import Training

    target = card.target(precision, system)
    loop = Training(model, _plain(batch), target, loss, optimizer, holds_gradients=gradients == "held")
    if training:
        pass_calls, update_calls = loop.step_calls(host_tensors)
    else:
        pass_calls, update_calls = loop.forward_calls(), []
    if cuda_graphs:
        if any(call.operation.waits for call in pass_calls):
            raise ConfigError("cuda_graphs is True, but this model reads values from the card, which no graph can do.")
        pass_calls = [replace(call, is_static=True) for call in pass_calls]
    stretches = [Stretch(pass_calls, uses_graphs=cuda_graphs), Stretch(update_calls)]
    assumptions = ["The batch is on the card already, and the model runs without torch.compile."]
    if precision == "fp32" and card.capability >= (8, 0):
        assumptions.append("Convolutions use TF32 and matrix products do not, as is PyTorch's default.")
    return estimate(stretches, rates_of_card(card), loader_seconds, assumptions)


def _check_arguments(model: nn.Module, precision: str, gradients: str, system: str) -> None:
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ConfigError("The model has lazy layers, whose sizes are not known yet. Call it once on a batch first.")
    if system not in get_args(System):
        raise ConfigError(f"system is '{system}', but must be linux or windows.")
    if precision not in DTYPES:
        raise ConfigError(f"precision is '{precision}', but must be one of {', '.join(DTYPES)}.")
    if gradients not in ("held", "freed"):
        raise ConfigError(f"gradients is '{gradients}', but must be held or freed.")


def _check_trainable(model: nn.Module) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("The model has no parameter that requires a gradient, so it has no training step.")


def _plain(batch: Any) -> Any:
    """Turn a mapping such as transformers' BatchEncoding into a dict, whose tensors a trace can find."""
    return dict(batch) if isinstance(batch, Mapping) else batch


def _options(training: "Training", card: Card, limit_bytes: int) -> list[Option]:
    """Return the ways to fit that make the fewest changes."""

    @cache
    def reserved_bytes(**changes: Any) -> int:
        try:
            return _changed(training, **changes).trace(host_tensors).peak_reserved_bytes
        except Exception:  # the user's code may insist on its batch size or its precision
            return limit_bytes + 1

    def with_largest_batch(changes: dict[str, Any]) -> dict[str, Any]:
        def bytes_at(size: int) -> int:
            return reserved_bytes(**{**changes, "batch_size": size})

        larger_sizes = range(2, _batch_size(training.batch))
        return {**changes, "batch_size": 1 + bisect_right(larger_sizes, limit_bytes, key=bytes_at)}

    levers = _levers(training, card)
    for count in range(1, len(levers) + 1):
        options = []
        for changes in map(dict, combinations(levers.items(), count)):
            if reserved_bytes(**changes) > limit_bytes:
                continue
            if "batch_size" in changes:
                changes = with_largest_batch(changes)
            options.append(Option(changes, reserved_bytes(**changes)))
        if options:
            return options
    return []


def _levers(training: "Training", card: Card) -> dict[str, Any]:
    """Return each change that is open to this loop, at its leanest."""
    from memdet.memory.trace.blanks import weightless_copy

    model = training.model
    levers: dict[str, Any] = {}
    if _batch_size(training.batch) > 1:
        levers["batch_size"] = 1
    if training.target.precision == "fp32" and card.precision != "fp32":
        levers["precision"] = card.precision
    is_checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if getattr(model, "supports_gradient_checkpointing", False) and not is_checkpointed:
        levers["gradient_checkpointing"] = True
    trained = [parameter for parameter in weightless_copy(model).parameters() if parameter.requires_grad]
    if type(training.optimizer(trained)) is torch.optim.AdamW:
        levers["optimizer"] = "memdet.HostAdamW"
    return levers


def _changed(
    training: "Training",
    batch_size: int = 0,
    precision: Precision | None = None,
    gradient_checkpointing: bool = False,
    optimizer: str = "",
) -> "Training":
    """Return the loop with the changes of an `Option`."""

    def on_host(parameters: Iterable[nn.Parameter]) -> Optimizer:
        return HostAdamW(training.optimizer(parameters).param_groups)

    changed = replace(training, checkpointing=gradient_checkpointing)
    if batch_size:
        changed = replace(changed, batch=_first_of(training.batch, batch_size))
    if precision:
        changed = replace(changed, target=replace(training.target, precision=precision))
    if optimizer:
        changed = replace(changed, optimizer=on_host)
    return changed


def _first_of(batch: Any, count: int) -> Any:
    """Cut a batch down to its first examples."""

    def cut(value: Any) -> Any:
        return value[:count] if _is_batched(value) else value

    if isinstance(batch, dict):
        return {name: cut(value) for name, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(cut, batch))
    return cut(batch)


def _batch_size(batch: Any) -> int:
    """Return the length that the model's tensors and lists share, or 1 if they differ."""
    if isinstance(batch, dict):
        arguments = list(batch.values())
    elif isinstance(batch, tuple):
        arguments = list(batch)
    else:
        arguments = [batch]
    lengths = {len(value) for value in arguments if _is_batched(value)}
    return lengths.pop() if len(lengths) == 1 else 1


def _is_batched(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)
