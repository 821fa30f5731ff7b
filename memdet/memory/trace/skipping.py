"""Running PyTorch code without its arithmetic.

Heavy operators, and whatever only transforms their results, return blanks. Small work on real values, such as boxes,
indices and masks, really runs, so that code which branches on values takes a plausible path.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from memdet.memory.trace.blanks import (
    READABLE_ELEMENTS,
    Model,
    blank,
    direct_reads_guarded,
    filled,
    is_blank,
    is_readable,
    readable,
)
from memdet.memory.trace.ledger import tensors_in
from memdet.memory.trace.shapes import FLOP_FORMULAS, Layout, OpResult, outcome_of

aten = torch.ops.aten
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
HEAVY = {"roi_align", "_roi_align_backward", "roi_pool", "_roi_pool_backward", "deform_conv2d"}
# What these return or accept in half precision differs between the CPU's kernels and CUDA's.
HEAVY |= {f"native_{kind}_norm{way}" for kind in ("layer", "group", "batch") for way in ("", "_backward")}
HEAVY |= {"_softmax", "_softmax_backward_data"}
# In half precision, the CPU's kernels refuse the fp32 statistics that the meta device gives them.
HEAVY |= {"native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"}
# A real operand steers a result only if it is not far smaller than the blank one: anchors do, a dropout mask does not.
STEERING_RATIO = 16
BUILD_ELEMENTS = 2**12  # while a model is built, what is larger than its anchor tables is a weight


@dataclass(frozen=True)
class _Traits:
    name: str
    composite: bool  # reaches a dispatch mode whole only in inference mode
    view: bool
    heavy: bool
    factory: bool  # its values owe nothing to its arguments' values
    reads_values: bool  # the meta device cannot tell its result
    written: tuple[tuple[int, str], ...]  # position and name of the arguments that it writes to


@cache
def _traits(operator: Any) -> _Traits:
    name, schema, tags = operator.overloadpacket.__name__, operator._schema, operator.tags
    registered = torch._C._dispatch_has_kernel(operator.name())
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    return _Traits(
        name=name,
        composite=registered
        and has_kernel(operator.name(), "CompositeImplicitAutograd")
        and not has_kernel(operator.name(), "CPU"),
        view=operator.is_view or torch.Tag.inplace_view in tags or name in UNDECLARED_VIEWS,
        heavy=operator.overloadpacket in FLOP_FORMULAS or name in HEAVY,
        factory=name.startswith("new_") or name.endswith("_like"),
        reads_values=(torch.Tag.dynamic_output_shape in tags and name != "index")
        or not (returns_tensors or schema.is_mutable),
        written=tuple(
            (position, argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
    )


class Skipping(TorchDispatchMode):
    """Computes no tensor of more than `small` elements."""

    def __init__(self, small: int = READABLE_ELEMENTS) -> None:
        super().__init__()
        self.small = small
        self.flops = 0
        self.substitutes: dict[Any, Callable[..., Any]] = {}  # for composite operators

    def observe(self, operator: Any, args: tuple[Any, ...], inputs: list[Tensor], result: Any) -> None:
        """Called after each operator that is not a view."""

    def is_state(self, tensor: Tensor) -> bool:
        """Whether this is a weight, so that what is made in its likeness needs no values either."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, _traits(operator)
        if traits.composite:
            with self:
                return self.substitutes.get(operator, composite_kernel(operator))(*args, **kwargs)
        if traits.view:
            return operator(*args, **kwargs)
        if traits.name == "index":
            args = (args[0], self._masks_as_indices(args[1]))
        inputs = list(tensors_in((args, *kwargs.values())))
        if traits.written:
            result = self._write(operator, traits, args, kwargs, inputs)
        else:
            result = self._compute(operator, traits, args, kwargs, inputs)
        self.observe(operator, args, inputs, result)
        return result

    def _write(self, operator: Any, traits: _Traits, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        written = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.written]
        if not traits.heavy and self._all_small(inputs) and not any(map(is_blank, tensors_in(written))):
            return _really(operator, args, kwargs, inputs)
        if not operator._schema.returns:
            return None
        if traits.name.endswith("_"):
            return args[0]
        outcome = outcome_of(operator, args, kwargs)
        if outcome is None:
            raise NotImplementedError(f"Memory cannot be traced through {operator}: it has no meta kernel.")
        return self._pretend(outcome, traits, inputs)

    def _compute(self, operator: Any, traits: _Traits, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if traits.name == "nms":
            return _really(aten.sort.default, (args[1], 0, True), {}, inputs)[1]  # at its cap: it keeps every box
        if traits.name == "nonzero":
            return self._nonzero(args[0])
        outcome = None if traits.reads_values else outcome_of(operator, args, kwargs)
        if outcome is None:
            return _really(operator, args, kwargs, inputs)
        if not self._worth_computing(outcome, traits, inputs):
            return self._pretend(outcome, traits, inputs)
        result = operator(*args, **kwargs) if traits.factory else _really(operator, args, kwargs, inputs)
        return result.zero_() if "empty" in traits.name else result  # the write that should fill it may be skipped

    def _worth_computing(self, outcome: OpResult, traits: _Traits, inputs: list[Tensor]) -> bool:
        if traits.heavy or outcome.largest > self.small:
            return False
        if traits.factory or not inputs:
            return not any(map(self.is_state, inputs))
        if not self._all_small(inputs):
            return False
        largest = {True: 0, False: 0}
        for tensor in inputs:
            stored = min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
            largest[is_blank(tensor)] = max(largest[is_blank(tensor)], stored)
        return not outcome.all_floats or STEERING_RATIO * largest[False] >= largest[True]

    def _all_small(self, tensors: list[Tensor]) -> bool:
        return all(tensor.numel() <= self.small for tensor in tensors)

    def _pretend(self, outcome: OpResult, traits: _Traits, inputs: list[Tensor]) -> Any:
        self.flops += outcome.flops
        leaves = [self._stand_in(leaf, traits, inputs) if isinstance(leaf, Layout) else leaf for leaf in outcome.leaves]
        return leaves[0] if outcome.structure.is_leaf() else pytree.tree_unflatten(leaves, outcome.structure)

    def _stand_in(self, layout: Layout, traits: _Traits, inputs: list[Tensor]) -> Tensor:
        if layout.argument is not None:
            out = inputs[layout.argument]
            if out.shape != layout.shape:
                storage = blank(layout.shape, layout.dtype, layout.stride).untyped_storage()
                out.set_(storage, 0, layout.shape, layout.stride)
            return out
        if layout.dtype.is_floating_point or traits.factory or layout.shape.numel() > self.small:
            return blank(layout.shape, layout.dtype, layout.stride)
        # Indices and flags get memory, as code goes on to write to them. Of a sound tensor all is finite and none NaN.
        return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype).fill_(traits.name == "all")

    def _nonzero(self, mask: Tensor) -> Tensor:
        if mask.numel() <= self.small:
            return readable(mask).nonzero()
        # The cap for a vector. In a table, such as one of boxes against anchors, one entry for each along its length.
        shape = (max(mask.shape), mask.dim())
        return (filled if shape[0] <= self.small else blank)(shape, torch.int64)

    def _masks_as_indices(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        plain: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            plain.extend(self._nonzero(index).unbind(1) if index is not None and is_mask else [index])
        return plain


def composite_kernel(operator: Any) -> Callable[..., Any]:
    """Return PyTorch's C++ definition of an operator in terms of others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs)


def build_weightless(build: Callable[[], Model]) -> Model:
    """Build a model with blanks for its parameters. Unlike on the meta device, its small buffers keep their values."""
    with torch.random.fork_rng(devices=[]), direct_reads_guarded(), Skipping(BUILD_ELEMENTS):
        model = build()
    for parameter in model.parameters():
        parameter.data = blank(parameter.shape, parameter.dtype, parameter.stride())
    return model


def _really(operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
    if not all(map(is_readable, inputs)):
        args, kwargs = pytree.tree_map_only(Tensor, readable, (args, kwargs))
    return operator(*args, **kwargs)
