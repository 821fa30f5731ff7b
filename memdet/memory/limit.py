"""Holding a run under a memory limit, and measuring what it uses."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

# cuDNN swallows a failed workspace allocation and then reports that no plan is left; cuBLAS fails to make its handle.
OUT_OF_MEMORY_PHRASES = (
    "out of memory",
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
    "cudnn_status_alloc_failed",
    "cudnn_status_internal_error_device_allocation_failed",
    "cublas_status_alloc_failed",
    "defaultcpuallocator: can't allocate memory",
    "defaultcpuallocator: not enough memory",
)

# A cap holds for the whole process, whose threads may predict at once. So each card has a list of caps, as fractions
# of its memory: first the one that the user had set, then one for each `capped` block that is open.
_fractions: dict[int, list[float]] = defaultdict(list)
_fractions_lock = threading.Lock()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    message = str(error).lower()
    return any(phrase in message for phrase in OUT_OF_MEMORY_PHRASES)


@contextmanager
def capped(card: int, limit_bytes: int) -> Iterator[None]:
    """Make the allocator raise at this much reserved memory, where Windows would spill to RAM. A lower cap stays."""
    fraction = limit_bytes / torch.cuda.get_device_properties(card).total_memory
    with _fractions_lock:
        fractions = _fractions[card]
        if len(fractions) <= 1:  # no block is open, and the user may have changed their own cap since the last
            fractions[:] = [torch.cuda.get_per_process_memory_fraction(card)]
        fractions.append(fraction)
        torch.cuda.set_per_process_memory_fraction(min(fractions), card)
    try:
        yield
    finally:
        with _fractions_lock:
            fractions.remove(fraction)
            torch.cuda.set_per_process_memory_fraction(min(fractions), card)


class MemoryMeter:
    """A context that enforces a limit and records peaks. It is cheap to enter again and again.

    On CUDA the limit caps the allocator's reserved memory. On the CPU it bounds the live tensors: those that
    `resident` yields, and all that are made inside the context. Without a limit, the CPU is not measured.
    """

    def __init__(self, device: torch.device, limit_bytes: int | None, resident: Callable[[], Iterable[Tensor]]) -> None:
        device = torch.device(device)
        self.limit_bytes = limit_bytes
        self._resident = resident
        self._card: int | None = None
        self._counter = None
        if device.type == "cuda":
            self._card = device.index
            if self._card is None:
                self._card = torch.cuda.current_device()
        elif limit_bytes is not None:
            from memdet.memory.trace.ledger import Counter

            self._counter = Counter(limit_bytes)
        self._open: list[ExitStack] = []  # one for each time that it has been entered and not yet left

    def __enter__(self) -> "MemoryMeter":
        with ExitStack() as stack:
            if self._counter is not None and not self._open:
                for tensor in self._resident():
                    self._counter.ledger.add(tensor.untyped_storage())
                stack.enter_context(self._counter)
            elif self._card is not None and self.limit_bytes is not None:
                stack.enter_context(capped(self._card, self.limit_bytes))
            self._open.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._open.pop().close()

    def take_peaks(self) -> dict[str, int]:
        """Return the peaks since the last call, or nothing where memory is not measured."""
        if self._card is not None:
            peaks = {
                "peak_memory_bytes": torch.cuda.max_memory_allocated(self._card),
                "peak_reserved_bytes": torch.cuda.max_memory_reserved(self._card),
            }
            torch.cuda.reset_peak_memory_stats(self._card)
            return peaks
        if self._counter is None:
            return {}
        peak_bytes = self._counter.peak_bytes
        self._counter.peak_bytes = 0
        return {"peak_memory_bytes": peak_bytes}
