"""Collectives among the ranks of one run. A single rank needs no process group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from memdet.errors import MemdetError

Value = TypeVar("Value")
BUCKET_BYTES = 32 * 2**20


class LostContactError(MemdetError):
    """Another rank has died, or has not answered in time."""


@dataclass(frozen=True)
class Communicator:
    """One rank's link to the others. A rank is one process, with one GPU.

    Every rank must call the same methods in the same order. Each method starts with `all_gather`. So a rank that
    has failed always finds the others waiting in one, wherever they are, and can hand them its error.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1  # the ranks on this machine
    has_nccl: bool = False

    @property
    def is_main(self) -> bool:
        """The main rank alone reads and writes the run's folder, so machines need share no disk."""
        return self.rank == 0

    def all_gather(self, value: Value) -> list[Value]:
        """Return every rank's small value, or raise the error of one that failed."""
        values = self._exchange(value)
        for rank, error in enumerate(values):
            if isinstance(error, MemdetError):
                error.failed_rank = rank  # type: ignore[attr-defined]
                raise error
        return values

    def gather(self, value: Value) -> list[Value]:
        """Give the main rank every rank's value, which may be large. The others get an empty list."""
        if self.world_size == 1:
            return [value]
        self.all_gather(None)
        values: list[Any] | None = [None] * self.world_size if self.is_main else None
        with self._in_contact():
            dist.gather_object(value, values)
        return values or []

    def on_main(self, work: Callable[[], Value]) -> Value:
        """Call `work` on the main rank, and return its result on every rank."""
        held: list[Any] = [None]  # torch broadcasts objects by filling in a list
        if self.is_main:
            held[0] = work()
        if self.world_size > 1:
            self.all_gather(None)
            with self._in_contact():
                dist.broadcast_object_list(held, src=0)
        return held[0]

    def connect(self, device: torch.device) -> None:
        """Make NCCL take its buffers now, as it does at first use: a plan made after this sees what is really free."""
        # Small and large messages go different ways, and each way has its own.
        self.all_reduce(torch.zeros(size, dtype=torch.uint8, device=device) for size in (1, BUCKET_BYTES))

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks."""
        self._in_place(tensors, dist.all_reduce)

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Replace each tensor with the one that rank `source` has."""
        self._in_place(tensors, partial(dist.broadcast, src=source))

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise on every rank the `MemdetError` that one of them raises in this block."""
        try:
            yield
        except MemdetError as error:
            is_shared_already = hasattr(error, "failed_rank")
            if not isinstance(error, LostContactError) and not is_shared_already:
                self._exchange(error)
                error.failed_rank = self.rank  # type: ignore[attr-defined]
            raise
        self.all_gather(None)

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._in_contact():
                dist.all_gather_object(values, value)
        return values

    @torch.no_grad()
    def _in_place(self, tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
        if self.world_size == 1:
            return
        buckets = list(_buckets(tensors))
        # One rank alone may keep its gradients on the host, so the ranks first agree on the way for each bucket.
        on_card_by_rank = self.all_gather([all(tensor.is_cuda for tensor in bucket) for bucket in buckets])
        for index, bucket in enumerate(buckets):
            if self.has_nccl and all(on_card[index] for on_card in on_card_by_rank):
                with self._in_contact():
                    for tensor in bucket:  # one by one, since a flat copy would take memory that the plan does not know
                        collective(tensor.detach())
            else:
                self._through_the_host(bucket, collective)

    def _through_the_host(self, bucket: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
        """Run a collective on a copy in RAM. On Windows, gloo kills the process that hands it a CUDA tensor."""
        flat = torch.cat([tensor.cpu().flatten() for tensor in bucket])
        with self._in_contact():
            collective(flat)
        pieces = flat.split([tensor.numel() for tensor in bucket])
        for tensor, piece in zip(bucket, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LostContactError(
                f"Rank {self.rank} lost contact with another rank, which has died or hangs. {explain(error)}\n"
                "--resume goes on from the last checkpoint."
            ) from None


ALONE = Communicator()


def explain(error: Exception) -> str:
    """Return the backend's complaint without its C++ stack. NCCL gives the cause below the first line."""
    text, _, _ = str(error).partition("Exception raised from")
    text, _, _ = text.partition(". This is typically")
    text = " ".join(text.split())
    if "/dev/shm" in text or "shared memory" in text:
        text += "\n/dev/shm is too small. In Docker, where it has 64 MB, add --shm-size=8g or --ipc=host."
    return text


def _buckets(tensors: Iterable[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Group tensors in their order, so that each group has one dtype, and fits BUCKET_BYTES if its tensors do."""
    bucket: list[Tensor] = []
    held_bytes = 0
    for tensor in tensors:
        if bucket and (held_bytes + tensor.nbytes > BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket = []
            held_bytes = 0
        bucket.append(tensor)
        held_bytes += tensor.nbytes
    if bucket:
        yield bucket
