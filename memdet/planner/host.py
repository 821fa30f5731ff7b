"""What a run asks of its host: RAM, disk, and copies to and from the card."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from memdet.data.loading.workers import WORKER_BYTES, choose_workers
from memdet.engine.ema import AVERAGE_LABEL, average_bytes
from memdet.engine.job import Job
from memdet.engine.offload import pinnable_bytes
from memdet.errors import DoesNotFitError
from memdet.execution import THIS_SYSTEM, MemorySettings, System
from memdet.models.protocol import Trainable
from memdet.ram import usable_ram
from memdet.units import GIB, format_size

EIGHT_BIT_STATE_BYTES = 2 + 8 / 256  # for a parameter: two moments, each with a scale for every 256 values
RAM_RESERVE_BYTES = 4 * GIB  # for the system, Python with its libraries, and the loader's workers
# What pinned memory gets of the 15.75 GB/s of PCIe 3.0 x16, or 4.0 x8 (forums.developer.nvidia.com/t/148400).
PCIE_BYTES_PER_SECOND = 11 * 10**9


@dataclass(frozen=True)
class Host:
    """Sizes are for one rank, unless a method says otherwise."""

    job: Job
    model: Trainable
    memory: MemorySettings
    device: str = "cuda"
    world_size: int = 1
    traced: Mapping[str, int] | None = None  # the device's breakdown, if the run was planned
    system: System = THIS_SYSTEM

    @property
    def resident_bytes(self) -> int:
        """What stays on the device whatever the input."""
        return self._weight_bytes + self._trained_bytes + self._state_bytes - self._offloaded_bytes

    @property
    def steady_ram_bytes(self) -> int:
        """What this machine's ranks hold from the first step to the last."""
        return self._local_ranks * (self._offloaded_bytes + self._average_bytes)

    @property
    def ram_bytes(self) -> int:
        """The most that this machine's ranks need, on top of Python and its libraries."""
        (image_bytes, waiting_bytes), workers = self.job.loading_bytes(), self.job.settings.num_workers
        if workers is None:
            workers = choose_workers(self.device, self._local_ranks, WORKER_BYTES + image_bytes)
        loader_bytes = workers * WORKER_BYTES + (workers + 1) * image_bytes + waiting_bytes
        on_cpu = self.device == "cpu"
        # The main rank holds a checkpoint beside the weights, and the rest of it while the state is filled.
        loading_bytes = self._local_ranks * self._weight_bytes + self._checkpoint_bytes
        filling_bytes = self.steady_ram_bytes + self._checkpoint_bytes - self._weight_bytes
        filling_bytes += on_cpu * self._local_ranks * self.resident_bytes
        step_bytes = on_cpu * self._local_ranks * sum((self.traced or {}).values())
        training_bytes = self.steady_ram_bytes + step_bytes + self._local_ranks * loader_bytes
        return max(loading_bytes, filling_bytes, training_bytes)

    @property
    def disk_bytes(self) -> int:
        """The kept checkpoints, one more that is being written, and the best and the final weights."""
        settings = self.job.settings
        periods, count = (settings.checkpoint_period, settings.eval_period), settings.checkpoints_kept + 1
        if settings.max_iter is not None and None not in periods:  # detectron2's configs would keep a hundred
            count = min(count, 1 + sum(settings.max_iter // period for period in periods if period))
        return count * self._checkpoint_bytes + 2 * self._weight_bytes

    @property
    def transfer_bytes(self) -> int:
        """What crosses the bus in a step, both ways together, images aside."""
        return int(sum(size_bytes * crossings for size_bytes, crossings in self._traffic))

    @property
    def transfer_seconds(self) -> float:
        """If nothing overlapped. In fact the two directions do, and the gradients move during backward."""
        return round(self.transfer_bytes / PCIE_BYTES_PER_SECOND, 2)

    @property
    def pageable_bytes(self) -> int:
        """The part of the host's state that the system will not pin."""
        return max(sum(size_bytes for size_bytes, _ in self._traffic) - pinnable_bytes(self.system), 0)

    @property
    def waiting_seconds(self) -> float:
        """The least that the card waits in a step, since a copy of pageable memory overlaps nothing."""
        room_bytes, copied_bytes = pinnable_bytes(self.system), 0.0
        for size_bytes, crossings in self._traffic:
            pinned_bytes = min(size_bytes, room_bytes)
            room_bytes -= pinned_bytes
            copied_bytes += (size_bytes - pinned_bytes) * crossings
        return round(copied_bytes / PCIE_BYTES_PER_SECOND, 2)

    def check(self, folder: Path | None) -> list[str]:
        """Refuse too little disk. Of too little RAM only warn, since the figure is an upper bound."""
        if folder is not None:
            # A resumed run's own files count as room, since they are replaced.
            held_bytes = sum(path.stat().st_size for end in ("*.pt", "*.safetensors") for path in folder.glob(end))
            free_bytes = shutil.disk_usage(folder).free
            if self.disk_bytes > free_bytes + held_bytes:
                raise DoesNotFitError(
                    f"Checkpoints and weights need {format_size(self.disk_bytes)} in {folder}, and its disk has "
                    f"{format_size(free_bytes)} free. Free some space, move train.output_dir, or lower "
                    "train.checkpointer.max_to_keep."
                )
        free_bytes = usable_ram().free_bytes + (self._weight_bytes if self.device == "cpu" else 0)
        if self.ram_bytes <= free_bytes:
            return []
        return [
            f"This run can need {format_size(self.ram_bytes)} of RAM, and {format_size(free_bytes)} is free. Close "
            "other programs, raise a container's limit or lower dataloader.train.num_workers; on a CPU, set "
            "train.memory_limit."
        ]

    @property
    def _traffic(self) -> list[tuple[int, float]]:
        """What the host holds, in the order in which it is pinned, and how often each crosses the bus in a step."""
        if self.device == "cpu":
            return []
        passes = -(-self.job.settings.total_batch_size // (self.world_size * self.memory.micro_batch_size))
        # Each pass stores its sums, and the next pass fetches them. After the last, the update fetches its shard.
        gradient_crossings = 2 * passes - 1 + 1 / self._shards
        return [
            (self._trained_bytes if self.memory.offload_gradients else 0, gradient_crossings),
            (self._state_bytes if self.memory.optimizer_state == "host" else 0, 2),
            (self._average_bytes, 2),
        ]

    @property
    def _local_ranks(self) -> int:
        """A plan that is made ahead of the run takes all its GPUs to be in one machine."""
        return self.job.comm.local_size if self.job.comm.world_size > 1 else self.world_size

    @property
    def _shards(self) -> int:
        return self.world_size if self.job.settings.shard_optimizer else 1

    @property
    def _weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    @property
    def _trained_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad)

    @property
    def _state_bytes(self) -> int:
        if self.traced and self.memory.optimizer_state != "host":
            return self.traced["optimizer"]
        if self.memory.optimizer_state == "8bit":
            count = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
            return int(EIGHT_BIT_STATE_BYTES * count / self._shards)
        return (3 if self.job.config.optimizer.get("amsgrad") else 2) * self._trained_bytes // self._shards

    @property
    def _offloaded_bytes(self) -> int:
        on_host = self.memory.optimizer_state == "host"
        return on_host * self._state_bytes + self.memory.offload_gradients * self._trained_bytes

    @property
    def _average_bytes(self) -> int:
        """Of an average on the host."""
        settings = self.job.settings
        on_device = settings.ema_device == "cuda" or AVERAGE_LABEL in (self.traced or ())
        return 0 if settings.ema_decay is None or on_device else average_bytes(self.model)

    @property
    def _checkpoint_bytes(self) -> int:
        """It holds every shard's state, and the average wherever that is kept."""
        averaged = self.job.settings.ema_decay is not None
        return self._weight_bytes + self._shards * self._state_bytes + averaged * average_bytes(self.model)


def ram_for_state_bytes() -> int:
    """By the total RAM and not by what is free just now, so that a command always means the same run."""
    return max(usable_ram().total_bytes - RAM_RESERVE_BYTES, 0)
