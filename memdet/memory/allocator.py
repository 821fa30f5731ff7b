"""A model of PyTorch's CUDA caching allocator: one stream, default settings, no expandable segments.

The allocator reserves memory from the driver in segments, and cuts them into blocks for tensors. A freed block stays
reserved, and serves a later request. Small and large requests are served from separate pools.

The constants are those of c10/core/AllocatorConfig.h, and the rules those of c10/cuda/CUDACachingAllocator.cpp.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

from memdet.units import MIB, round_up

SMALLEST_BLOCK = 512
LARGEST_SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
MEDIUM_SEGMENT = 20 * MIB
SMALLEST_LARGE_REQUEST = 10 * MIB
LARGE_SEGMENT_MULTIPLE = 2 * MIB


@dataclass(eq=False, slots=True)
class Block:
    """A piece of a segment. It is linked to its neighbours within that segment, so that free ones can be joined."""

    address: int
    size: int
    small: bool  # whether it belongs to the pool for small requests
    free: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


class CachingAllocator:
    """Serves requests as PyTorch does, except that it never gives a segment back.

    The real allocator does so before it fails, so a run that fits here has that in hand.
    """

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self.reserved_bytes = 0
        # The free blocks of the small pool (True) and of the large one, sorted by size and then by address.
        self._pools: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}

    def allocate(self, request_bytes: int) -> Block:
        """Take the smallest free block that is large enough, or else a new segment."""
        size = round_up(request_bytes, SMALLEST_BLOCK)
        small = size <= LARGEST_SMALL_REQUEST
        pool = self._pools[small]
        best_fit = bisect_left(pool, (size,))
        if best_fit < len(pool):
            _, _, block = pool.pop(best_fit)
        else:
            block = self._new_segment(size, small)
        if _is_worth_splitting(block, size):
            self._cache(_split(block, size))
        block.free = False
        self.allocated_bytes += block.size
        return block

    def free(self, block: Block) -> None:
        """Return a block to its pool, joined with any free neighbours."""
        self.allocated_bytes -= block.size
        if block.after and block.after.free:
            self._uncache(block.after)
            _join(block, block.after)
        if block.before and block.before.free:
            self._uncache(block.before)
            block = _join(block.before, block)
        self._cache(block)

    def _new_segment(self, size: int, small: bool) -> Block:
        if small:
            segment_size = SMALL_SEGMENT
        elif size < SMALLEST_LARGE_REQUEST:
            segment_size = MEDIUM_SEGMENT
        else:
            segment_size = round_up(size, LARGE_SEGMENT_MULTIPLE)
        segment = Block(address=self.reserved_bytes, size=segment_size, small=small)
        self.reserved_bytes += segment_size
        return segment

    def _cache(self, block: Block) -> None:
        block.free = True
        insort(self._pools[block.small], (block.size, block.address, block))

    def _uncache(self, block: Block) -> None:
        pool = self._pools[block.small]
        del pool[bisect_left(pool, (block.size, block.address))]


def _is_worth_splitting(block: Block, size: int) -> bool:
    """A block is split only if the rest could serve another request of its pool."""
    remainder = block.size - size
    if block.small:
        return remainder >= SMALLEST_BLOCK
    return remainder > LARGEST_SMALL_REQUEST


def _split(block: Block, size: int) -> Block:
    """Cut the block down to `size`, and return the rest."""
    rest = Block(block.address + size, block.size - size, block.small, before=block, after=block.after)
    if block.after:
        block.after.before = rest
    block.size = size
    block.after = rest
    return rest


def _join(first: Block, second: Block) -> Block:
    """Grow `first` over its neighbour, and return it."""
    first.size += second.size
    first.after = second.after
    if second.after:
        second.after.before = first
    return first
