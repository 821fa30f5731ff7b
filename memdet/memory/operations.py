"""What a traced operator asks of the card and of the host, as plain data. `memdet.timing` puts a price on it.

An `Operation` says nothing of any one card, so one trace can be priced for several.
"""

from dataclasses import dataclass
from typing import Literal

# Each kind of kernel has its own speed. The comment says what the `units` of its Operation count.
Kind = Literal[
    "product",  # matrix products; see `products`
    "convolution",  # which cuDNN runs as matrix products too
    "flash attention",
    "efficient attention",  # the memory-efficient kernel, and memdet's Triton kernel
    "depthwise",  # multiply-adds of a convolution that filters each channel alone, with channels first
    "depthwise, channels last",  # multiply-adds
    "pointwise",  # nothing: tensors that lie alike in memory are read at the memory's own speed
    "strided",  # elements of a pointwise operator that has to compute each one's address
    "transposing",  # elements of a pointwise operator whose tensors run in different directions
    "rows",  # rows that a norm or a softmax reduces, each in a block of threads of its own
    "reduction",  # elements read
    "pooling",  # elements of all windows
    "gather",  # values fetched from computed addresses
    "scatter",  # values added atomically at computed addresses
    "pairs",  # pairs of boxes that NMS compares
    "transfer",  # nothing: a copy over the bus that the card's other work waits for
    "side upload",  # nothing: a copy to the card that overlaps its other work
    "side download",  # nothing: the same, from the card
]


@dataclass(frozen=True, slots=True)
class Product:
    """`count` products of a (rows, depth) matrix and a (depth, columns) one."""

    count: int
    rows: int
    columns: int
    depth: int

    @property
    def flops(self) -> int:
        return 2 * self.count * self.rows * self.columns * self.depth


@dataclass(frozen=True, slots=True)
class Operation:
    """The work of one call of an operator."""

    name: str
    kind: Kind
    moved_bytes: int  # read from the card's memory and written to it, or carried by a transfer
    units: int = 0
    products: tuple[Product, ...] = ()
    element_bytes: int = 4  # of the products' operands, which decides whether tensor cores can multiply them
    launches: int = 1
    extra_bytes: int = 0  # moved by kernels that run before or after the products, and so cannot overlap them
    listed_tensors: int = 0  # of a `_foreach` operator, each of which the host has to look at
    waits: bool = False  # whether the host needs a value, and so waits until the card has finished all before
    values_read: int = 0  # that the host then takes to work on


@dataclass(frozen=True, slots=True)
class Call:
    """An operation at its place in a step."""

    operation: Operation
    part: str = ""  # the recomputable part whose forward pass made the call
    is_static: bool = False  # whether a CUDA graph would replay it
