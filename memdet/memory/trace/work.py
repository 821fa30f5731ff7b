"""The work that a card does for one call of an operator, read from the shapes of its arguments and results.

The rules follow PyTorch's CUDA kernels. An operator that has no rule is taken to read each of its arguments and write
each of its results once, as pointwise operators do.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from memdet.memory.operations import Kind, Operation, Product
from memdet.memory.trace.blanks import is_blank
from memdet.memory.trace.ledger import tensors_in
from memdet.memory.trace.shapes import convolution_format
from memdet.units import round_up

ATTENTION_WIDTH_MULTIPLE = 32  # the fused kernels are built for heads of these widths
TRITON_TILE_SIDE = 8  # memdet's attention kernel covers a window with square tiles of tokens
TENSORS_PER_LAUNCH = 48  # of a `_foreach` operator over three lists (MultiTensorApply.cuh)
ROI_SAMPLES = 4  # for each bin, where RoIAlign adapts the number to the box
BILINEAR_TAPS = 4
INTERPOLATION_TAPS = {"nearest": 1, "bilinear": 4, "trilinear": 8, "linear": 2, "bicubic": 16}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_"}
# These take only a shape from their first argument, or overwrite it, and so do not read it.
OVERWRITING = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "_foreach_copy_", "_foreach_zero_"}
REDUCTIONS = {
    *("sum", "mean", "prod", "amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "all", "any"),
    *("var", "std", "var_mean", "std_mean", "linalg_vector_norm", "cumsum", "cumprod", "nonzero"),
}


@dataclass(frozen=True)
class OperatorCall:
    """An operator's name, with what it was given and what it wrote."""

    name: str
    args: tuple[Any, ...]
    inputs: list[Tensor]  # all tensors among the arguments
    outputs: list[Tensor]  # its results, and the arguments that it changed in place

    @property
    def moved_bytes(self) -> int:
        read_bytes = sum(map(_stored_bytes, self.inputs))
        if self.name in OVERWRITING or self.name.startswith("new_") or self.name.endswith("_like"):
            read_bytes -= sum(map(_stored_bytes, tensors_in(self.args[0])))
        return read_bytes + sum(map(_stored_bytes, self.outputs))


def describe(call: OperatorCall) -> Operation | None:
    """Return the call's work, or None if it launches no kernel."""
    if call.name in NO_KERNEL or not (call.inputs or call.outputs):
        return None
    try:
        return _describe_by_rule(call)
    except (AttributeError, IndexError, TypeError, ValueError):
        # An overload, or another library's namesake, has other arguments than the rule expects.
        return _pointwise(call)


def _describe_by_rule(call: OperatorCall) -> Operation:
    name = call.name
    if name in _RULES:
        return _RULES[name](call)
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
        return _over_lists(call)
    if "upsample_" in name:
        return _interpolation(call)
    if "_pool" in name:
        return _pooling(call)
    if name in REDUCTIONS:
        return Operation(name, "reduction", call.moved_bytes, units=call.inputs[0].numel())
    return _pointwise(call)


def _stored_bytes(tensor: Tensor) -> int:
    """Return the tensor's size in memory, to which a broadcast dimension adds nothing."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor.nbytes
    return tensor.element_size() * prod(size for size, stride in zip(tensor.shape, strides, strict=True) if stride)


def _innermost(tensor: Tensor) -> int | None:
    """Return the dimension along which neighbours lie closest in memory, counted from the end."""
    strides = tensor.stride()
    varying = [dim for dim, size in enumerate(tensor.shape) if size > 1 and strides[dim]]
    if not varying:
        return None
    return min(varying, key=strides.__getitem__) - tensor.dim()


def _pointwise(call: OperatorCall) -> Operation:
    """Tell the vectorised kernel, which needs all tensors laid out alike, from the one that computes addresses."""
    if not call.outputs:
        return Operation(call.name, "pointwise", call.moved_bytes)
    output = call.outputs[0]
    elements = output.numel()
    operands = [tensor for tensor in call.inputs if tensor.numel() > 1]
    kind: Kind
    if all(tensor.stride() == output.stride() for tensor in operands):
        kind = "pointwise"
    elif any(_runs_across(tensor, output) for tensor in operands):
        kind = "transposing"
    else:
        kind = "strided"
    return Operation(call.name, kind, call.moved_bytes, units=elements)


def _runs_across(operand: Tensor, output: Tensor) -> bool:
    is_full_size = _stored_bytes(operand) == output.numel() * operand.element_size()
    return is_full_size and _innermost(operand) != _innermost(output)


def _over_lists(call: OperatorCall) -> Operation:
    lists = [argument for argument in call.args if isinstance(argument, list | tuple)]  # a number may come first
    launches = ceil(len(lists[0]) / TENSORS_PER_LAUNCH)
    return Operation(call.name, "pointwise", call.moved_bytes, launches=launches, listed_tensors=len(call.inputs))


# Matrix products, convolutions and attention.


def _matrix_product(call: OperatorCall) -> Operation:
    left, right = call.inputs[-2:]  # (..., rows, depth) and (..., depth, columns); a term to add comes before them
    rows, depth = left.shape[-2:]
    product = Product(prod(left.shape[:-2]), rows, right.shape[-1], depth)
    return Operation(call.name, "product", call.moved_bytes, products=(product,), element_bytes=left.element_size())


@dataclass(frozen=True)
class _Convolution:
    """The three tensors of a convolution. A transposed one is described as the plain one whose backward it is."""

    features: Tensor  # (B, C, ...)
    weight: Tensor  # (K, C / groups, ...)
    result: Tensor  # (B, K, ...)
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1

    @property
    def is_channels_last(self) -> bool:
        return convolution_format(self.features, self.weight) == torch.channels_last

    def products(self) -> tuple[Product, Product, Product]:
        """Return the forward pass, the input's gradient and the weight's gradient, each as matrix products."""
        positions = self.result.numel() // max(self.result.shape[1], 1)
        filters = self.weight.shape[0] // self.groups
        # Tensor cores take the channels in whole steps, so an image's three are padded.
        channels = round_up(self.weight.shape[1], 4)
        window = prod(self.weight.shape[2:])
        return (
            Product(self.groups, positions, filters, channels * window),
            Product(self.groups, positions, channels, filters * window),
            Product(self.groups, filters, channels * window, positions),
        )

    def operation(self, name: str, products: list[Product], bias_bytes: int) -> Operation:
        tensor_bytes = self.features.nbytes + self.weight.nbytes + self.result.nbytes
        moved_bytes = len(products) * tensor_bytes + bias_bytes
        launches = len(products) + (bias_bytes > 0)
        if self.is_depthwise:
            multiply_adds = len(products) * self.result.numel() * prod(self.weight.shape[2:])
            kind: Kind = "depthwise, channels last" if self.is_channels_last else "depthwise"
            return Operation(name, kind, moved_bytes, units=multiply_adds, launches=launches)
        element_bytes = self.weight.element_size()
        relayout_bytes = 0
        # The forward pass of a 1x1 convolution is a plain matrix product in either layout.
        suits_any_layout = name == "convolution" and prod(self.weight.shape[2:]) == 1
        if element_bytes == 2 and not self.is_channels_last and not suits_any_layout:
            # Tensor cores need channels last, so cuDNN rewrites each of the three tensors.
            relayout_bytes = 2 * len(products) * tensor_bytes
            launches += 3 * len(products)
        return Operation(
            name,
            "convolution",
            moved_bytes - bias_bytes,
            products=tuple(products),
            element_bytes=element_bytes,
            launches=launches,
            extra_bytes=relayout_bytes + bias_bytes,
        )


def _convolution(call: OperatorCall) -> Operation:
    features, weight, bias = call.args[:3]
    is_transposed, groups = call.args[6], call.args[8]
    result = call.outputs[0]
    if is_transposed:
        convolution = _Convolution(result, weight, features, groups)
        _, product, _ = convolution.products()
    else:
        convolution = _Convolution(features, weight, result, groups)
        product, _, _ = convolution.products()
    bias_bytes = 0
    if bias is not None:
        bias_bytes = 2 * result.nbytes  # PyTorch adds it in a second kernel
    return convolution.operation(call.name, [product], bias_bytes)


def _convolution_backward(call: OperatorCall) -> Operation:
    upstream, features, weight = call.args[:3]
    is_transposed, groups = call.args[7], call.args[9]
    wants_features, wants_weight, wants_bias = call.args[10]
    if is_transposed:
        convolution = _Convolution(upstream, weight, features, groups)
        to_features, _, to_weight = convolution.products()
    else:
        convolution = _Convolution(features, weight, upstream, groups)
        _, to_features, to_weight = convolution.products()
    products = []
    if wants_features:
        products.append(to_features)
    if wants_weight:
        products.append(to_weight)
    return convolution.operation(call.name, products, bias_bytes=wants_bias * upstream.nbytes)


def _fused_attention(call: OperatorCall) -> Operation:
    """Describe all products of one score as one: a (queries, keys) table, as deep as their widths together."""
    is_backward = call.name.endswith("_backward")
    query, key, value = call.inputs[is_backward : is_backward + 3]  # (B, heads, tokens, width)
    batch, heads, queries, _ = query.shape
    key_width = round_up(key.shape[-1], ATTENTION_WIDTH_MULTIPLE)
    value_width = round_up(value.shape[-1], ATTENTION_WIDTH_MULTIPLE)
    depth = key_width + value_width
    if is_backward:
        depth = 3 * key_width + 2 * value_width  # the scores again, and four gradients
    keys = key.shape[2]
    if _is_causal(call):
        keys = ceil(keys / 2)
    kind: Kind = "flash attention" if "flash" in call.name else "efficient attention"
    product = Product(batch * heads, queries, keys, depth)
    return Operation(
        call.name, kind, call.moved_bytes, 0, (product,), query.element_size(), launches=1 + 2 * is_backward
    )


def _is_causal(call: OperatorCall) -> bool:
    position = _CAUSAL_ARGUMENT[call.name]
    return len(call.args) > position and bool(call.args[position])


def _grid_attention(call: OperatorCall) -> Operation:
    """Describe memdet's Triton kernels (models/vitdet/triton_kernels.py), which work on whole tiles of each window."""
    qkv = call.args[0]  # (B, tokens, 3 * heads * width)
    heads, height, width, window_height, window_width = call.args[-1]
    windows = qkv.shape[0] * ceil(height / window_height) * ceil(width / window_width)
    tokens = round_up(window_height, TRITON_TILE_SIDE) * round_up(window_width, TRITON_TILE_SIDE)
    head_width = round_up(qkv.shape[2] // (3 * heads), 16)
    if call.name == "grid_attention":
        products, launches = 2, 1
    else:
        products, launches = 7, 3  # each of its two kernels makes the scores and their gradient again
    product = Product(windows * heads, tokens, tokens, products * head_width)
    return Operation(
        call.name, "efficient attention", call.moved_bytes, 0, (product,), qkv.element_size(), launches=launches
    )


# Norms and softmax.


def _layer_norm(call: OperatorCall) -> Operation:
    is_backward = call.name.endswith("_backward")
    features, row_shape = call.args[is_backward : is_backward + 2]
    rows = features.numel() // max(prod(row_shape), 1)
    moved_bytes = call.moved_bytes
    launches = 1
    for tensor in call.args[: is_backward + 1]:
        if not tensor.is_contiguous():  # it is copied first
            moved_bytes += 2 * tensor.nbytes
            launches += 1
    if is_backward and len(call.outputs) > 1:  # the parameters' gradients read both tensors again
        moved_bytes += 2 * features.nbytes
        launches += 1
    return Operation(call.name, "rows", moved_bytes, units=rows, launches=launches)


def _norm_by_channel(call: OperatorCall) -> Operation:
    """Batch norm in training, and group norm, read their input once for the statistics and once to apply them."""
    features = call.args[0]
    if call.name == "native_batch_norm" and not call.args[5]:
        return Operation(call.name, "pointwise", call.moved_bytes)
    tensors_read_again = 2 if call.name.endswith("_backward") else 1
    moved_bytes = call.moved_bytes + tensors_read_again * features.nbytes
    return Operation(call.name, "reduction", moved_bytes, units=features.numel(), launches=2)


def _softmax(call: OperatorCall) -> Operation:
    moved_bytes = call.moved_bytes
    launches = 1
    if call.name == "_softmax_backward_data":  # it first multiplies the gradient by the output (SoftMax.cu)
        moved_bytes += 3 * call.args[0].nbytes
        launches = 2
    return Operation(call.name, "reduction", moved_bytes, units=call.args[0].numel(), launches=launches)


# Operators that read or write at computed addresses.


def _pooling(call: OperatorCall) -> Operation:
    larger = max(call.inputs[0].numel(), call.outputs[0].numel())
    return Operation(call.name, "pooling", call.moved_bytes, units=larger)


def _lookup(call: OperatorCall) -> Operation:
    """Only what is looked up is read, however large the table."""
    result = call.outputs[0]
    index_bytes = sum(map(_stored_bytes, call.inputs[1:]))
    return Operation(call.name, "gather", 2 * result.nbytes + index_bytes, units=result.numel())


def _scatter(call: OperatorCall) -> Operation:
    target = call.outputs[0]
    values = max(tensor.numel() for tensor in call.inputs[1:])
    moved_bytes = sum(map(_stored_bytes, call.inputs[1:])) + 2 * values * target.element_size()
    if call.name.endswith("_"):
        return Operation(call.name, "scatter", moved_bytes, units=values)
    return Operation(call.name, "scatter", moved_bytes + 2 * target.nbytes, units=values, launches=2)  # on a copy


def _sampling(call: OperatorCall, taps_per_value: int) -> Operation:
    """Forward fetches a few taps for each value of its result. Backward adds to the same taps, in a zeroed tensor."""
    if "backward" in call.name:
        taps = taps_per_value * call.args[0].numel()
        return Operation(call.name, "scatter", call.moved_bytes, units=taps, launches=2)
    result = call.outputs[0]
    taps = taps_per_value * result.numel()
    features = call.args[0]
    read_bytes = min(features.nbytes, taps * features.element_size())
    return Operation(call.name, "gather", read_bytes + result.nbytes, units=taps)


def _roi_align(call: OperatorCall) -> Operation:
    sampling_ratio = call.args[-2]
    samples = sampling_ratio**2 if sampling_ratio > 0 else ROI_SAMPLES
    operation = _sampling(call, BILINEAR_TAPS * samples)
    rois = call.args[1]  # (R, 5): an image's number, and a box
    if sampling_ratio > 0 or not len(rois) or rois.is_meta or is_blank(rois):
        return operation
    # Where the number adapts, an empty box takes no samples.
    filled_share = (rois[:, 3] > rois[:, 1]).sum().item() / len(rois)
    return replace(operation, units=round(filled_share * operation.units))


def _grid_sample(call: OperatorCall) -> Operation:
    return _sampling(call, BILINEAR_TAPS)


def _interpolation(call: OperatorCall) -> Operation:
    taps = next((taps for mode, taps in INTERPOLATION_TAPS.items() if mode in call.name), BILINEAR_TAPS)
    return _sampling(call, taps)


def _sorting(call: OperatorCall) -> Operation:
    """A radix sort or selection goes over its values once for each of their bytes."""
    values = call.args[0]
    rounds = values.element_size()
    return Operation(call.name, "reduction", rounds * call.moved_bytes, rounds * values.numel(), launches=2 * rounds)


def _nms(call: OperatorCall) -> Operation:
    boxes = len(call.args[0])
    pairs = boxes * boxes // 2
    return Operation(call.name, "pairs", pairs // 4, units=pairs, launches=12)  # with its sort; a bit for each pair


_CAUSAL_ARGUMENT = {
    "_scaled_dot_product_flash_attention": 4,
    "_scaled_dot_product_flash_attention_backward": 11,
    "_scaled_dot_product_efficient_attention": 6,
    "_scaled_dot_product_efficient_attention_backward": 11,
}
_SCATTERS = ("index_put", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce")
_RULES: dict[str, Callable[[OperatorCall], Operation]] = {
    **dict.fromkeys(("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"), _matrix_product),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(_CAUSAL_ARGUMENT, _fused_attention),
    **dict.fromkeys(("grid_attention", "grid_attention_backward"), _grid_attention),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _layer_norm),
    **dict.fromkeys(("native_batch_norm", "native_batch_norm_backward"), _norm_by_channel),
    **dict.fromkeys(("native_group_norm", "native_group_norm_backward"), _norm_by_channel),
    **dict.fromkeys(("_softmax", "_safe_softmax", "_softmax_backward_data"), _softmax),
    **dict.fromkeys(("_log_softmax", "_log_softmax_backward_data"), _softmax),
    **dict.fromkeys(("index", "index_select", "gather", "embedding"), _lookup),
    **dict.fromkeys((*_SCATTERS, *(f"{name}_" for name in _SCATTERS), "_index_put_impl_"), _scatter),
    **dict.fromkeys(("roi_align", "_roi_align_backward"), _roi_align),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_2d_backward"), _grid_sample),
    **dict.fromkeys(("sort", "topk"), _sorting),
    "nms": _nms,
}
