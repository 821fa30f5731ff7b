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
from memdet.memory.trace.shapes import FLOP_FORMULAS, Layout, OpResult, infer_result

aten = torch.ops.aten
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# Operators that are never computed, beside those whose FLOPs are counted.
HEAVY = {
    *("roi_align", "_roi_align_backward", "roi_pool", "_roi_pool_backward", "deform_conv2d"),
    # What the rest return or accept in half precision differs between the CPU's kernels and CUDA's.
    *("native_layer_norm", "native_group_norm", "native_batch_norm"),
    *("native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"),
    *("_softmax", "_softmax_backward_data"),
    # On the CPU, its backward pass reads a buffer that CUDA's forward pass does not make.
    *("log_sigmoid_forward", "log_sigmoid_backward"),
}
# A real operand steers a result only if it is not far smaller than the blank one: anchors do, a dropout mask does not.
STEERING_RATIO = 16
BUILD_ELEMENTS = 2**12  # while a model is built, what is larger than its anchor tables is a weight


@dataclass(frozen=True)
class _Traits:
    """What decides how an operator is handled."""

    name: str
    is_composite: bool  # it is defined by other operators, and reaches a dispatch mode whole only in inference mode
    is_view: bool
    is_heavy: bool
    is_factory: bool  # its values owe nothing to its arguments' values, as with `zeros_like`
    reads_values: bool  # the meta device cannot tell its result
    written_arguments: tuple[tuple[int, str], ...]  # the position and the name of each that it changes in place


@cache
def _traits(operator: Any) -> _Traits:
    name = operator.overloadpacket.__name__
    schema = operator._schema
    returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    returns_a_number = not returns_tensors and not schema.is_mutable
    # `index` has the tag for the sake of boolean masks, which are turned into indices beforehand.
    has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags and name != "index"
    written_arguments = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    return _Traits(
        name=name,
        is_composite=_is_composite(operator),
        is_view=operator.is_view or torch.Tag.inplace_view in operator.tags or name in UNDECLARED_VIEWS,
        is_heavy=operator.overloadpacket in FLOP_FORMULAS or name in HEAVY,
        is_factory=name.startswith("new_") or name.endswith("_like"),
        reads_values=has_dynamic_shape or returns_a_number,
        written_arguments=written_arguments,
    )


def _is_composite(operator: Any) -> bool:
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(operator.name(), "CompositeImplicitAutograd") and not has_kernel(operator.name(), "CPU")


class Skipping(TorchDispatchMode):
    """A dispatch mode that computes no tensor of more than `small` elements."""

    def __init__(self, small: int = READABLE_ELEMENTS) -> None:
        super().__init__()
        self.small = small
        self.flops = 0
        self.substitutes: dict[Any, Callable[..., Any]] = {}  # for composite operators

    def observe(self, operator: Any, args: Any, inputs: list[Tensor], written: list[Tensor], result: Any) -> None:
        """Called after each operator that is not a view. `written` are those of its inputs that it changed."""

    def is_state(self, tensor: Tensor) -> bool:
        """Say whether this is a weight, so that what is made in its likeness needs no values either."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits = _traits(operator)
        if traits.is_composite:
            kernel = self.substitutes.get(operator) or composite_kernel(operator)
            with self:
                return kernel(*args, **kwargs)
        if traits.is_view:
            return operator(*args, **kwargs)

        given_args = args
        if traits.name == "index":
            args = (args[0], self._masks_as_indices(args[1]))
        inputs = list(tensors_in((args, *kwargs.values())))
        written: list[Tensor] = []
        if traits.written_arguments:
            written = _written_tensors(traits, args, kwargs)
            result = self._write(operator, traits, args, kwargs, inputs, written)
        else:
            result = self._compute(operator, traits, args, kwargs, inputs)
        self.observe(operator, given_args, inputs, written, result)
        return result

    def _write(
        self, operator: Any, traits: _Traits, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]
    ) -> Any:
        """Handle an operator that works in place. Blanks share their memory, so nothing may be written to one."""
        if not traits.is_heavy and self._all_small(inputs) and not any(map(is_blank, written)):
            return _really(operator, args, kwargs, inputs)
        if not operator._schema.returns:
            return None
        if traits.name.endswith("_"):
            return args[0]
        inferred = infer_result(operator, args, kwargs)
        if inferred is None:
            raise NotImplementedError(f"Memory cannot be traced through {operator}: it has no meta kernel.")
        return self._pretend(inferred, traits, inputs)

    def _compute(self, operator: Any, traits: _Traits, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        """Handle an operator that returns new tensors."""
        if traits.name == "nms":  # at its cap, it keeps every box
            scores = args[1]
            _, order = _really(aten.sort.default, (scores, 0, True), {}, inputs)
            return order
        if traits.name == "nonzero":
            return self._nonzero(args[0])
        inferred = None if traits.reads_values else infer_result(operator, args, kwargs)
        if inferred is None:
            return _really(operator, args, kwargs, inputs)
        if not self._is_worth_computing(inferred, traits, inputs):
            return self._pretend(inferred, traits, inputs)
        read_inputs = [] if traits.is_factory else inputs
        result = _really(operator, args, kwargs, read_inputs)
        if "empty" in traits.name:
            result.zero_()  # the write that should fill it may be skipped
        return result

    def _is_worth_computing(self, inferred: OpResult, traits: _Traits, inputs: list[Tensor]) -> bool:
        if traits.is_heavy or inferred.largest > self.small:
            return False
        if traits.is_factory or not inputs:
            return not any(map(self.is_state, inputs))
        if not self._all_small(inputs):
            return False
        if not inferred.all_floats:  # indices and flags are what code branches on
            return True
        largest_blank = largest_real = 0
        for tensor in inputs:
            stored_elements = min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
            if is_blank(tensor):
                largest_blank = max(largest_blank, stored_elements)
            else:
                largest_real = max(largest_real, stored_elements)
        return STEERING_RATIO * largest_real >= largest_blank

    def _all_small(self, tensors: list[Tensor]) -> bool:
        return all(tensor.numel() <= self.small for tensor in tensors)

    def _pretend(self, inferred: OpResult, traits: _Traits, inputs: list[Tensor]) -> Any:
        """Return what the operator would, with a stand-in for each tensor."""
        self.flops += inferred.flops
        leaves = list(inferred.leaves)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Layout):
                leaves[position] = self._stand_in(leaf, traits, inputs)
        if inferred.structure.is_leaf():
            return leaves[0]
        return pytree.tree_unflatten(leaves, inferred.structure)

    def _stand_in(self, layout: Layout, traits: _Traits, inputs: list[Tensor]) -> Tensor:
        if layout.argument is not None:
            out = inputs[layout.argument]
            if out.shape != layout.shape:  # an `out=` argument is resized
                storage = blank(layout.shape, layout.dtype, layout.stride).untyped_storage()
                out.set_(storage, 0, layout.shape, layout.stride)
            return out
        if layout.dtype.is_floating_point or traits.is_factory or layout.shape.numel() > self.small:
            return blank(layout.shape, layout.dtype, layout.stride)
        # Indices and flags get memory, as code goes on to write to them. Of a sound tensor all is finite and none NaN.
        flags = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype)
        return flags.fill_(traits.name == "all")

    def _nonzero(self, mask: Tensor) -> Tensor:
        if mask.numel() <= self.small:
            return readable(mask).nonzero()
        # The cap for a vector. In a table, such as one of boxes against anchors, one entry for each along its length.
        count = max(mask.shape)
        if count <= self.small:
            return filled((count, mask.dim()), torch.int64)
        return blank((count, mask.dim()), torch.int64)

    def _masks_as_indices(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        plain: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                plain.extend(self._nonzero(index).unbind(1))
            else:
                plain.append(index)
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


def _written_tensors(traits: _Traits, args: Any, kwargs: Any) -> list[Tensor]:
    written = []
    for position, name in traits.written_arguments:
        if position < len(args):
            written.append(args[position])
        else:
            written.append(kwargs.get(name))
    return list(tensors_in(written))


def _really(operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
    """Run the operator, with real values in place of any blank that is too large to read."""
    if not all(map(is_readable, inputs)):
        args, kwargs = pytree.tree_map_only(Tensor, readable, (args, kwargs))
    return operator(*args, **kwargs)
