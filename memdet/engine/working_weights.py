"""Casting a pass's weights, and summing its gradients, in a few launches and not in three for each tensor.

Autocast casts each weight where it is first used. Backward casts each gradient back, and adds it to the step's sum.
Together that is up to a third of what a small model launches. Here `_foreach` calls do the same arithmetic.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from memdet.engine.transfers import buckets
from memdet.models.protocol import Trainable
from memdet.units import MIB

BUCKET_BYTES = 32 * MIB  # of gradients that are widened at once
# A larger model's kernels outlast their launches, and all its copies at once would cost up to 2% more reserved memory.
MOST_PARAMETERS = 64_000_000


class Slot(NamedTuple):
    """Where a module keeps one of its parameters."""

    module: nn.Module
    name: str
    is_cast: bool  # whether every use of it is in half precision


def slots_of(root: nn.Module, half_modules: Iterable[nn.Module]) -> list[Slot]:
    """Return one slot for each parameter. Where modules share one, the others keep the real parameter."""
    cast_modules = set(half_modules)
    slots: dict[Tensor, Slot] = {}
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False):
            slots[parameter] = Slot(module, name, is_cast=module in cast_modules)
    return list(slots.values())


def batched_slots(model: Trainable) -> list[Slot]:
    """Return the slots of all the model's weights, or none if it is better off without stand-ins."""
    half_modules = model.half_modules()
    if not half_modules or model.has_outside_code:  # such a model has not been tried with stand-ins
        return []
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_PARAMETERS:
        return []
    return slots_of(model, half_modules)


@contextmanager
def working_weights(slots: Sequence[Slot], dtype: torch.dtype) -> Iterator[None]:
    """Give the modules stand-ins for their trained parameters, and then add the stand-ins' gradients to the real ones.

    The block holds a forward pass and its backward. If it raises, the parameters' gradients are left as they were.
    """
    replaced: list[tuple[Slot, nn.Parameter]] = []
    for slot in slots:
        parameter = slot.module._parameters[slot.name]
        if parameter is not None and _can_stand_in_for(parameter):
            replaced.append((slot, parameter))

    stand_ins = _stand_ins(replaced, dtype)
    for (slot, _), stand_in in zip(replaced, stand_ins, strict=True):
        slot.module._parameters[slot.name] = stand_in
    try:
        yield
    finally:
        for slot, parameter in replaced:
            slot.module._parameters[slot.name] = parameter

    pairs = []
    for (_, parameter), stand_in in zip(replaced, stand_ins, strict=True):
        if parameter.grad is not None and stand_in.grad is not None:
            pairs.append((parameter.grad, stand_in.grad))
    _add(pairs)


def _stand_ins(replaced: Sequence[tuple[Slot, nn.Parameter]], dtype: torch.dtype) -> list[nn.Parameter]:
    """Return a copy in `dtype` of each weight that is cast. Any other stand-in shares its parameter's memory."""
    copies: dict[Tensor, Tensor] = {}
    if dtype != torch.float32:
        cast = [parameter for slot, parameter in replaced if slot.is_cast and parameter.dtype == torch.float32]
        copies = dict(zip(cast, _converted(cast, dtype), strict=True))
    return [nn.Parameter(copies.get(parameter, parameter).detach()) for _, parameter in replaced]


def _can_stand_in_for(parameter: Tensor) -> bool:
    """A hook, the user's or that of offloading, has to see the real parameter's gradient."""
    has_hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return parameter.requires_grad and parameter.grad is not None and not has_hooks


@torch.no_grad()
def _converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies


@torch.no_grad()
def _add(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Add each gradient to its total. One `_foreach_add_` takes one dtype, or it falls back to a launch for each."""
    same_dtype = [(total, gradient) for total, gradient in pairs if gradient.dtype == total.dtype]
    if same_dtype:
        totals, gradients = zip(*same_dtype, strict=True)
        torch._foreach_add_(totals, gradients)

    in_half = {total: gradient for total, gradient in pairs if gradient.dtype != total.dtype}
    for bucket in buckets(in_half, BUCKET_BYTES):
        torch._foreach_add_(bucket, _converted([in_half[total] for total in bucket], torch.float32))
