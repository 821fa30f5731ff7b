"""`memdet.estimate_memory`: the training memory of any PyTorch model, and what would make it fit a card."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memdet.engine.offload import HostAdamW
from memdet.engine.optimizer import host_tensors
from memdet.errors import ConfigError
from memdet.execution import DTYPES, THIS_SYSTEM, DeviceProfile, Precision, System
from memdet.memory.cards import MARGIN_BYTES, Card, find_card
from memdet.memory.catalog import ASSUMED_CAPABILITY
from memdet.memory.footprint import Footprint
from memdet.memory.trace import check_torch

if TYPE_CHECKING:
    from memdet.memory.estimate import Training


@dataclass(frozen=True)
class Option:
    changes: dict[str, Any]  # to make together: `batch_size`, `precision`, `gradient_checkpointing` or `optimizer`
    peak_reserved_bytes: int


@dataclass(frozen=True)
class Estimate(Footprint):
    limit_bytes: int | None = None  # what the card has for PyTorch; None, like `fits`, without a card
    fits: bool | None = None
    options: list[Option] = field(default_factory=list)  # if it does not fit: the fewest changes that do, each traced


def estimate_memory(
    model: nn.Module,
    batch: Any,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = torch.optim.AdamW,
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
    if precision not in DTYPES:
        raise ConfigError(f"precision is '{precision}', but must be one of {', '.join(DTYPES)}.")
    if gradients not in ("held", "freed"):
        raise ConfigError(f"gradients is '{gradients}', but must be held or freed.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("The model has no parameter that requires a gradient, so it has no training step.")
    check_torch()
    from memdet.memory.estimate import Training

    card, target = None if gpu == "cpu" else find_card(gpu), DeviceProfile(system=system, precision=precision)
    if gpu != "cpu":
        target = replace(target, device="cuda", capability=card.capability if card else ASSUMED_CAPABILITY)
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    training = Training(model, batch, target, loss, optimizer, distributed, gradients == "held", evaluation)
    footprint = training.trace(host_tensors)
    if card is None:
        return Estimate(**vars(footprint))
    limit_bytes = max((card.free_bytes or card.total_bytes) - MARGIN_BYTES[system], 0)
    fits = footprint.peak_reserved_bytes <= limit_bytes
    options = [] if fits else _options(training, card, limit_bytes)
    return Estimate(**vars(footprint), limit_bytes=limit_bytes, fits=fits, options=options)


def _options(training: "Training", card: Card, limit_bytes: int) -> list[Option]:
    levers, size = dict(_levers(training, card)), _batch_size(training.batch)

    @cache
    def reserved_bytes(**changes: Any) -> int:
        try:
            return _changed(training, **changes).trace(host_tensors).peak_reserved_bytes
        except Exception:  # the user's code may insist on its batch size or its precision
            return limit_bytes + 1

    def option(changes: dict[str, Any]) -> Iterator[Option]:
        if reserved_bytes(**changes) > limit_bytes:
            return
        if "batch_size" in changes:
            larger = bisect_right(
                range(2, size), limit_bytes, key=lambda n: reserved_bytes(**changes | {"batch_size": n})
            )
            changes["batch_size"] = 1 + larger
        yield Option(changes, reserved_bytes(**changes))

    for count in range(1, len(levers) + 1):
        if found := [each for chosen in combinations(levers.items(), count) for each in option(dict(chosen))]:
            return found
    return []


def _levers(training: "Training", card: Card) -> Iterator[tuple[str, Any]]:
    """Yield each change that is open to this loop, at its leanest."""
    from memdet.memory.trace.blanks import weightless_copy

    model = training.model
    if _batch_size(training.batch) > 1:
        yield "batch_size", 1
    if training.target.precision == "fp32" != card.precision:
        yield "precision", card.precision
    is_checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if getattr(model, "supports_gradient_checkpointing", False) and not is_checkpointed:
        yield "gradient_checkpointing", True
    if (
        type(training.optimizer([p for p in weightless_copy(model).parameters() if p.requires_grad]))
        is torch.optim.AdamW
    ):
        yield "optimizer", "memdet.HostAdamW"


def _changed(
    training: "Training",
    batch_size: int = 0,
    precision: Precision | None = None,
    gradient_checkpointing: bool = False,
    optimizer: str = "",
) -> "Training":
    def cut(value: Any) -> Any:
        return value[:batch_size] if batch_size and _is_batched(value) else value

    def on_host(parameters: Iterable[nn.Parameter]) -> Optimizer:
        return HostAdamW(training.optimizer(parameters).param_groups)

    batch = training.batch
    if isinstance(batch, dict):
        batch = {name: cut(value) for name, value in batch.items()}
    else:
        batch = tuple(map(cut, batch)) if isinstance(batch, tuple) else cut(batch)
    return replace(
        training,
        batch=batch,
        target=replace(training.target, precision=precision or training.target.precision),
        checkpointing=gradient_checkpointing,
        optimizer=on_host if optimizer else training.optimizer,
    )


def _batch_size(batch: Any) -> int:
    """Return the length that the model's tensors and lists share, or 1 if they differ."""
    arguments = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, tuple) else [batch]
    lengths = {len(value) for value in arguments if _is_batched(value)}
    return lengths.pop() if len(lengths) == 1 else 1


def _is_batched(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and value.dim() > 0)
