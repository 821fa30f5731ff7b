"""Taking tensors that live in the host's RAM to the card and back, a bucket at a time, while the card computes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memdet.units import MIB

# The window is what may be on its way at once: enough for a few layers of the largest ViT, and little of a small model.
WINDOW_BYTES = 96 * MIB
WINDOW_SHARE = 1 / 8  # of the model's weights
BUCKETS_PER_WINDOW = 6  # two in flight, each with its two moments and its gradients

# Takes the copies on the card. Returns (host tensor, card tensor) pairs, of which the second is stored in the first.
Work = Callable[[list[Tensor]], Iterable[tuple[Tensor, Tensor]]]


class _InFlight(NamedTuple):
    done: Any  # an event, recorded after the last copy back to the host
    tensors: list[Tensor]  # on the card, and kept alive until then


class Transfers:
    """Two side streams, one for each direction, which work while the card computes.

    Their buffers are allocated on the main stream, and freed only once it has waited for them. Unlike with
    `record_stream`, how much memory they hold then does not depend on timing, and so it can be planned.
    """

    def __init__(self, device: torch.device, window_bytes: int) -> None:
        self.device = device
        self.window_bytes = window_bytes
        self._backend = torch.get_device_module(device)
        self._up = self._backend.Stream()  # to the card
        self._down = self._backend.Stream()  # the work, and the copies back to the host
        self._in_flight: deque[_InFlight] = deque()

    @classmethod
    def for_parameters(cls, parameters: Sequence[Tensor]) -> "Transfers":
        size_bytes = sum(parameter.nbytes for parameter in parameters)
        window_bytes = min(WINDOW_BYTES, int(WINDOW_SHARE * size_bytes))
        return cls(parameters[0].device, window_bytes)

    @property
    def bucket_bytes(self) -> float:
        """How many bytes of parameters one `submit` should deal with."""
        return self.window_bytes / BUCKETS_PER_WINDOW

    def submit(self, inputs: Sequence[Tensor], work: Work, held: Sequence[Tensor] = ()) -> None:
        """Copy `inputs` to the card, call `work` on the copies, and store its results on the host.

        `held` are further tensors on the card that the work reads. They are kept alive until it is done.
        """
        wanted_bytes = sum(tensor.nbytes for tensor in (*inputs, *held))
        while len(self._in_flight) > 1 and wanted_bytes + self._held_bytes() > self.window_bytes:
            self._retire_oldest()

        copies = [torch.empty_like(tensor, device=self.device) for tensor in inputs]
        done = self._backend.Event()
        self._up.wait_stream(self._backend.current_stream())
        self._in_flight.append(_InFlight(done, [*copies, *held]))
        try:
            with self._backend.stream(self._up):
                for copy, tensor in zip(copies, inputs, strict=True):
                    copy.copy_(tensor, non_blocking=True)
            self._down.wait_stream(self._up)
            with self._backend.stream(self._down):
                for on_host, on_device in work(copies):
                    on_host.copy_(on_device, non_blocking=True)
        finally:
            done.record(self._down)

    def drain(self) -> None:
        """Make the main stream, but not the host, wait for all that was submitted."""
        while self._in_flight:
            self._retire_oldest()

    def synchronize(self) -> None:
        """Make the host wait, so that it may read its tensors."""
        self.drain()
        self._backend.synchronize()

    def _held_bytes(self) -> int:
        return sum(tensor.nbytes for transfer in self._in_flight for tensor in transfer.tensors)

    def _retire_oldest(self) -> None:
        self._in_flight[0].done.wait(self._backend.current_stream())
        self._in_flight.popleft()


def buckets(tensors: Iterable[Tensor], least_bytes: float) -> Iterator[list[Tensor]]:
    """Group tensors in their order. A group ends as soon as it holds `least_bytes`."""
    bucket: list[Tensor] = []
    size_bytes = 0
    for tensor in tensors:
        bucket.append(tensor)
        size_bytes += tensor.nbytes
        if size_bytes >= least_bytes:
            yield bucket
            bucket = []
            size_bytes = 0
    if bucket:
        yield bucket
