"""The memory that CUDA kernels take from the allocator while they run, which no trace of tensors shows.

The sizes and their order are those of PyTorch's kernels, since the allocator's choice of blocks follows from both.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

import torch
from torch import Tensor

from memdet.execution import THIS_SYSTEM, DeviceProfile
from memdet.memory.trace.ledger import tensors_in
from memdet.memory.trace.shapes import convolution_format
from memdet.units import KIB, MIB, round_up

Arguments = tuple[Any, ...]

FP32_BYTES = 4
WARP = 32
MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
FUSED_ATTENTION_BACKWARDS = {
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
}
ASSUMED_PROCESSORS = 28  # of a card that is not in this machine: an RTX 3060's
# By compute capability, from CUDA's programming guide. The other cards, which are for data centres, hold 2,048.
THREADS_PER_PROCESSOR = {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536, (12, 0): 1536}


def processors_of(target: DeviceProfile) -> int:
    """Return the card's multiprocessors, by which some kernels size their buffers."""
    has_card = target.system == THIS_SYSTEM and torch.cuda.is_available()
    if has_card and torch.cuda.get_device_capability() == target.capability:
        return torch.cuda.get_device_properties().multi_processor_count
    return ASSUMED_PROCESSORS


def cublas_bytes(target: DeviceProfile) -> list[int]:
    """Return what cuBLAS and cuBLASLt keep for each thread that multiplies matrices (CublasHandlePool.cpp)."""
    if target.capability >= (9, 0):
        return [32 * MIB, MIB]
    return [8 * MIB + 128 * KIB, MIB]


def cudnn_bytes(name: str, args: Arguments, result: Any) -> int:
    """Return a guess at the workspace of a convolution, which has no fixed size.

    cuDNN's tensor-core plans transpose the input, the filter and the output into it. Its other plans take none.
    """
    if name == "convolution":
        return sum(map(_bytes, (args[0], args[1], result)))
    if name == "convolution_backward":
        return sum(map(_bytes, args[:3]))  # the same three: output gradient, input and filter
    return 0


def operand_copies(name: str, args: Arguments) -> list[int]:
    """Return the sizes of the copies that an operator makes of its operands, before it allocates its results."""
    if name == "convolution":
        return _copies(args[:2], convolution_format(*args[:2]))
    if name == "convolution_backward":
        upstream, features, weight = args[:3]
        return _copies((features, weight, upstream), convolution_format(features, weight))
    if name in FUSED_ATTENTION_BACKWARDS:
        return _copies((args[0].transpose(1, 2),))  # they read the output's gradient token by token
    if name == "native_layer_norm":
        return _copies(args[:1])
    if name == "native_layer_norm_backward":
        return _copies(args[1:2])
    if name == "binary_cross_entropy_with_logits":
        return [_bytes(args[0])]  # the logits' log-sigmoid
    return []


def scratch_bytes(name: str, args: Arguments, result: Any, target: DeviceProfile) -> list[int]:
    """Return the sizes of the buffers that an operator takes after its results, for the length of the call."""
    rule = _RULES.get(name)
    if rule is None:
        return []
    return [size for size in rule(args, result, target) if size]


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _copies(tensors: Arguments, memory_format: torch.memory_format = torch.contiguous_format) -> list[int]:
    """Return the sizes of those tensors that have to be copied to get this layout."""
    return [_bytes(tensor) for tensor in tensors if not tensor.is_contiguous(memory_format=memory_format)]


def _first_made_contiguous(args: Arguments, *_: Any) -> list[int]:
    return _copies(args[:1])


def _flash_backward(args: Arguments, *_: Any) -> list[int]:
    """In fp32 and in whole tiles: a number for each query, and the query's gradient (flash_api.cpp)."""
    batch, heads, queries, width = args[1].shape
    rows = batch * heads * round_up(queries, 128)
    width_multiple = 32 if width <= 128 else 64
    return [FP32_BYTES * rows, FP32_BYTES * rows * round_up(width, width_multiple)]


def _efficient_forward(args: Arguments, result: Any, target: DeviceProfile) -> list[int]:
    """Heads too wide for registers sum their output in fp32 (kernel_forward.h)."""
    query, _, value = args[:3]
    output = result[0]
    is_wide = max(query.shape[-1], value.shape[-1]) > 128
    if is_wide and output.dtype != torch.float32:
        return [FP32_BYTES * output.numel()]
    return []


def _efficient_backward(args: Arguments, *_: Any) -> list[int]:
    """In fp32: a number for each query, and tiles of the gradients (kernel_backward.h, attention_backward.cu)."""
    query, key, value = args[1:4]
    batch, heads, queries, width = query.shape
    widest = max(width, value.shape[-1])
    # The tiles are those of the kernel that a consumer card takes. Each has a lock of four numbers.
    tile_keys = 64
    tile_queries = 64
    if 64 < widest <= 96 or widest > 128:
        tile_queries = 128
    tiles = ceil(queries / tile_queries) * ceil(width / tile_keys)
    per_head = tiles * (tile_queries * tile_keys + 4)
    if widest > tile_queries and query.dtype != torch.float32:
        # The gradients of keys and values do not fit the registers either. The keys are split among up to 200 blocks.
        key_tiles = ceil(key.shape[2] / tile_keys)
        splits = max(min(key_tiles, 200 // (batch * heads)), 1)
        per_head += splits * tile_keys * (round_up(width, tile_queries) + round_up(value.shape[-1], tile_queries))
    return [FP32_BYTES * batch * heads * queries, FP32_BYTES * batch * heads * per_head]


def _sum(args: Arguments, result: Tensor, target: DeviceProfile) -> list[int]:
    """Only a sum across the rows of a table, such as a bias's gradient, needs a buffer worth counting."""
    table = args[0]
    if len(args) == 1 or not args[1] or table.numel() <= 1:
        return []
    summed_dims = [dim % table.dim() for dim in args[1]]
    long_dims = [dim for dim in range(table.dim()) if table.shape[dim] > 1]
    if min(long_dims, key=table.stride) in summed_dims:
        return []
    columns = result.numel()
    return [_column_sums_bytes(table.numel() // columns, columns, target)]


def _column_sums_bytes(rows: int, columns: int, target: DeviceProfile) -> int:
    """Long columns are split among enough blocks to fill the card, each of which stores its partial sums.

    This is `setReduceConfig` of ATen/native/cuda/Reduce.cuh.
    """
    columns_per_thread = next(count for count in (4, 2, 1) if columns % count == 0)
    most_threads = 512 // columns_per_thread
    across = min(_power_of_two_within(columns // columns_per_thread), most_threads)
    down = min(_power_of_two_within(rows), most_threads)
    block_height = min(down, most_threads // min(across, WARP))
    block_width = min(across, most_threads // block_height)
    rows_per_thread = ceil(rows / block_height)
    blocks_across = ceil(columns / columns_per_thread / block_width)
    threads = THREADS_PER_PROCESSOR.get(target.capability, 2048)
    blocks_on_card = processors_of(target) * (threads // (block_width * block_height))
    if rows_per_thread < 256 or blocks_across > blocks_on_card:
        return 0
    # Enough splits to fill the card, as long as a thread is left with 16 to 256 rows.
    splits = min(ceil(blocks_on_card / blocks_across), ceil(rows_per_thread / 16))
    splits = max(splits, ceil(rows_per_thread / 256))
    if splits == 1:
        return 0
    return FP32_BYTES * columns * splits * block_width * columns_per_thread


def _power_of_two_within(count: int) -> int:
    return 2 ** (count.bit_length() - 1)


def _convolution_backward(args: Arguments, result: Any, target: DeviceProfile) -> list[int]:
    """The bias's gradient is a sum, which with channels last runs across rows."""
    upstream, bias_gradient = args[0], result[2]
    if bias_gradient is None or upstream.stride(1) != 1:
        return []
    return [_column_sums_bytes(upstream.numel() // upstream.shape[1], upstream.shape[1], target)]


def _layer_norm_backward(args: Arguments, result: Any, target: DeviceProfile) -> list[int]:
    """Over very many short rows, the parameters' gradients are summed in two rounds (layer_norm_kernel.cu)."""
    upstream, weight_gradient = args[0], result[1]
    copies = _copies((upstream,))
    if weight_gradient is None:
        return copies
    columns = weight_gradient.numel()
    rows = upstream.numel() // columns
    if rows <= 2**16 or columns // WARP >= processors_of(target) // 2:
        return copies
    partial_rows = min(ceil(rows / 32), 2**15 // ceil(columns / WARP))
    partial_bytes = partial_rows * _bytes(weight_gradient)
    return [*copies, partial_bytes, partial_bytes, _column_sums_bytes(partial_rows, columns, target)]


def _softmax_backward(args: Arguments, *_: Any) -> list[int]:
    """The product of the gradient and the output, which is then made contiguous (SoftMax.cu)."""
    return [_bytes(args[0]), *_copies(args[:1])]


def _grid_attention_backward(args: Arguments, *_: Any) -> list[int]:
    """A number for each query, like the log-sum that it is given."""
    return [_bytes(args[4])]


def _nms(args: Arguments, *_: Any) -> list[int]:
    boxes = len(args[0])
    return [_bytes(args[0]), boxes * round_up(boxes, 64) // 8]  # sorted boxes, and a bit for each pair


def _sort(_: Arguments, result: Any, __: DeviceProfile) -> list[int]:
    values, indices = tensors_in(result)
    return [_bytes(indices), _bytes(values) + _bytes(indices)]  # the first order, and a radix sort's second buffers


_RULES: dict[str, Callable[[Arguments, Any, DeviceProfile], list[int]]] = {
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_softmax_backward_data": _softmax_backward,
    "convolution_backward": _convolution_backward,
    "grid_attention_backward": _grid_attention_backward,
    "native_layer_norm_backward": _layer_norm_backward,
    "nms": _nms,
    "roi_align": _first_made_contiguous,
    "sort": _sort,
    "sum": _sum,
    "upsample_bicubic2d_backward": _first_made_contiguous,
}
