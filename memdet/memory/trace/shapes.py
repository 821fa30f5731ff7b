"""What an operator returns and how much arithmetic it does, from the meta device, worked out once for each shape."""

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import flop_registry

from memdet.execution import OWN_FLOP_FORMULAS
from memdet.memory.trace.ledger import tensors_in

aten = torch.ops.aten
_ATEN_FLOP_FORMULAS = {
    **flop_registry,
    aten.baddbmm_: flop_registry[aten.baddbmm],
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[aten._scaled_dot_product_flash_attention],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        aten._scaled_dot_product_flash_attention_backward
    ],
}
FLOP_FORMULAS = ChainMap(_ATEN_FLOP_FORMULAS, OWN_FLOP_FORMULAS)


@dataclass(frozen=True)
class Layout:
    """A tensor that an operator returns, without its values."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    argument: int | None  # which of the tensor arguments this result is, if the operator wrote it in place


@dataclass(frozen=True)
class OpResult:
    """What an operator returns for arguments of some shapes."""

    leaves: list[Any]  # the flattened result, with a `Layout` for each tensor
    structure: pytree.TreeSpec
    largest: int  # elements in the largest result
    all_floats: bool
    flops: int


_RESULTS: dict[Hashable, OpResult | None] = {}


def infer_result(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpResult | None:
    """Return None where the meta device cannot tell."""
    key = (operator, _key(args), tuple(kwargs), _key(tuple(kwargs.values())), torch.get_default_dtype())
    if key not in _RESULTS:
        try:
            _RESULTS[key] = _run_on_meta(operator, args, kwargs)
        except NotImplementedError:
            _RESULTS[key] = None
    return _RESULTS[key]


def convolution_format(features: Tensor, weight: Tensor) -> torch.memory_format:
    """Return the layout in which a convolution runs, and gives its result: channels last if either operand is."""
    if torch.channels_last in (suggest_memory_format(features), suggest_memory_format(weight)):
        return torch.channels_last
    return torch.contiguous_format


def _key(value: Any) -> Hashable:
    """Reduce an argument to what the result's shape and type can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    if isinstance(value, (float, bool)):
        return type(value).__name__, value  # 1, 1.0 and True are equal as keys, but promote differently
    if isinstance(value, torch.Generator):
        return None
    return value


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, torch.Generator):
        return None
    return value


def _run_on_meta(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpResult:
    args, kwargs = pytree.tree_map(_to_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in operator._schema.arguments):
        kwargs["device"] = torch.device("meta")
    result = operator(*args, **kwargs)
    if operator is aten.convolution.default:  # the meta device always answers with channels first
        result = result.contiguous(memory_format=convolution_format(*args[:2]))

    input_positions = {}
    if operator._schema.is_mutable:
        inputs = tensors_in((args, *kwargs.values()))
        input_positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    leaves, structure = pytree.tree_flatten(result)
    outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[position] = Layout(leaf.shape, leaf.stride(), leaf.dtype, input_positions.get(id(leaf)))

    flops = 0
    formula = FLOP_FORMULAS.get(operator.overloadpacket)
    if formula:
        flops = int(formula(*args, **kwargs, out_val=result))
    return OpResult(
        leaves=leaves,
        structure=structure,
        largest=max((tensor.numel() for tensor in outputs), default=0),
        all_floats=all(tensor.is_floating_point() for tensor in outputs),
        flops=flops,
    )
