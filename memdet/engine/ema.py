"""An exponential moving average of the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from memdet.engine.host_memory import HostMemory
from memdet.engine.transfers import Transfers, buckets

AVERAGE_LABEL = "weights/averaged"  # in a plan's breakdown
RAMP_STEPS = 10  # as in TensorFlow's ExponentialMovingAverage


class EMA:
    """Averages the trained parameters.

    On a card the averages lie in one block, so they cost their size and no fragmentation. Kept on the host, they visit
    the card a bucket at a time, as offloaded optimizer state does: the arithmetic is the same, and nothing waits.
    """

    def __init__(self, model: nn.Module, decay: float, on_device: bool) -> None:
        self.decay = decay
        self.on_device = on_device
        self.updates = 0
        self._parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._transfers: Transfers | None = None  # only between a card and the host
        self._place(self._parameters)

    @property
    def tensors(self) -> dict[Tensor, Tensor]:
        """The averages by parameter, ready to be read or written."""
        if self._transfers:
            self._transfers.synchronize()
        return self._averages

    def resident(self) -> list[Tensor]:
        """Return what counts against the device's memory."""
        return list(self._averages.values()) if self.on_device else []

    @torch.no_grad()
    def update(self) -> None:
        # The decay starts low, or a short run's average would be mostly its first weights.
        decay = min(self.decay, (1 + self.updates) / (RAMP_STEPS + self.updates))
        if self._transfers:
            for bucket in buckets(self._parameters, self._transfers.bucket_bytes):
                on_host = [self._averages[parameter] for parameter in bucket]
                self._transfers.submit(on_host, partial(self._update_copies, bucket, decay))
            self._transfers.drain()
        else:
            _mix_in(self._parameters, list(self._averages.values()), decay)
        self.updates += 1

    def move_to_host(self) -> None:
        self.on_device = False
        self._place(list(self._averages.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for this block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _update_copies(self, bucket: list[Tensor], decay: float, copies: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        _mix_in(bucket, copies, decay)
        return [(self._averages[parameter], copy) for parameter, copy in zip(bucket, copies, strict=True)]

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in self.tensors.items():
            trained = parameter.to("cpu", copy=True)  # by way of the host, so the device needs no room
            parameter.copy_(average)
            average.copy_(trained)

    @torch.no_grad()
    def _place(self, values: Sequence[Tensor]) -> None:
        """Make room for the averages, and start them at `values`."""
        device = values[0].device
        dtype = torch.promote_types(values[0].dtype, torch.float32)  # at least fp32
        if self.on_device or device.type == "cpu":
            sizes = [value.numel() for value in values]
            pieces = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
            places = [piece.view(value.shape) for piece, value in zip(pieces, values, strict=True)]
        else:
            self._memory = HostMemory(device)
            self._transfers = Transfers.for_parameters(values)
            patterns = [torch.empty(value.shape, dtype=dtype, device="meta") for value in values]
            places = self._memory.zeros_like(patterns)
        for place, value in zip(places, values, strict=True):
            place.copy_(value)
        self._averages = dict(zip(self._parameters, places, strict=True))


def _mix_in(parameters: Sequence[Tensor], averages: list[Tensor], decay: float) -> None:
    """Set each average to decay * average + (1 - decay) * parameter."""
    update_all = get_ema_multi_avg_fn(decay)
    update_all(averages, [parameter.to(averages[0].dtype) for parameter in parameters], None)


def average_bytes(model: nn.Module) -> int:
    """Return the memory that the averages take. They are in fp32 at least."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return sum(parameter.numel() * max(parameter.element_size(), torch.float32.itemsize) for parameter in trained)
