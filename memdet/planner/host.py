"""What a run asks of its host, which is the machine around the card: RAM, disk, and copies to and from the card."""

import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from memdet.data.loading.workers import WORKER_BYTES, choose_workers
from memdet.engine.ema import average_bytes
from memdet.engine.host_memory import pinnable_bytes
from memdet.engine.job import Job
from memdet.errors import DoesNotFitError
from memdet.execution import THIS_SYSTEM, MemorySettings, System
from memdet.models.protocol import Trainable
from memdet.ram import usable_ram
from memdet.timing.constants import PCIE_BYTES_PER_SECOND
from memdet.units import GIB, format_size

EIGHT_BIT_STATE_BYTES = 2 + 8 / 256  # for a parameter: two moments, each with a scale for every 256 values
RAM_RESERVE_BYTES = 4 * GIB  # for the system, Python with its libraries, and the loader's workers


@dataclass(frozen=True)
class _Offloaded:
    """Something that is kept in RAM and visits the card."""

    size_bytes: int
    crossings: float  # of the bus in a step


@dataclass(frozen=True)
class Host:
    """The host's side of a run. Sizes are for one rank, unless a method says otherwise."""

    job: Job
    model: Trainable
    memory: MemorySettings
    device: str = "cuda"
    world_size: int = 1
    traced: Mapping[str, int] | None = None  # the device's breakdown, if the run was planned
    system: System = THIS_SYSTEM
    average_on_device: bool = False  # whether the plan has found room there for the averaged weights

    @property
    def trained_bytes(self) -> int:
        """The size of the trained weights, and so of their gradients."""
        return sum(parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad)

    @property
    def resident_bytes(self) -> int:
        """What stays on the device whatever the input."""
        return self._weight_bytes + self.trained_bytes + self._state_bytes - self._offloaded_bytes

    @property
    def steady_ram_bytes(self) -> int:
        """What this machine's ranks hold from the first step to the last."""
        return self._local_ranks * (self._offloaded_bytes + self._host_average_bytes)

    @property
    def ram_bytes(self) -> int:
        """The most that this machine's ranks need, on top of Python and its libraries."""
        ranks = self._local_ranks
        # On resuming, the main rank holds a checkpoint beside the weights, and its rest while the state is filled.
        while_loading = ranks * self._weight_bytes + self._checkpoint_bytes
        while_filling = self.steady_ram_bytes + self._checkpoint_bytes - self._weight_bytes
        while_training = self.steady_ram_bytes + ranks * self._loader_bytes
        if self.device == "cpu":
            while_filling += ranks * self.resident_bytes
            while_training += ranks * sum((self.traced or {}).values())
        return max(while_loading, while_filling, while_training)

    @property
    def disk_bytes(self) -> int:
        """The kept checkpoints, one more that is being written, and the best and the final weights."""
        settings = self.job.settings
        checkpoints = settings.checkpoints_kept + 1
        periods = (settings.checkpoint_period, settings.eval_period)
        if settings.max_iter is not None and None not in periods:  # detectron2's configs would keep a hundred
            ever_written = 1 + sum(settings.max_iter // period for period in periods if period)
            checkpoints = min(checkpoints, ever_written)
        return checkpoints * self._checkpoint_bytes + 2 * self._weight_bytes

    @property
    def transfer_bytes(self) -> int:
        """What crosses the bus in a step, both ways together, images aside."""
        return int(sum(each.size_bytes * each.crossings for each in self._offloaded))

    @property
    def transfer_seconds(self) -> float:
        """The time of that if nothing overlapped. In fact the two directions do, and gradients move during backward."""
        return round(self.transfer_bytes / PCIE_BYTES_PER_SECOND, 2)

    @property
    def pageable_bytes(self) -> int:
        """The part of the host's state that the system will not pin."""
        held_bytes = sum(each.size_bytes for each in self._offloaded)
        return max(held_bytes - pinnable_bytes(self.system), 0)

    @property
    def waiting_seconds(self) -> float:
        """The least that the card waits in a step, since a copy of pageable memory overlaps nothing."""
        room_bytes = pinnable_bytes(self.system)
        copied_bytes = 0.0
        for each in self._offloaded:
            pinned_bytes = min(each.size_bytes, room_bytes)
            room_bytes -= pinned_bytes
            copied_bytes += (each.size_bytes - pinned_bytes) * each.crossings
        return round(copied_bytes / PCIE_BYTES_PER_SECOND, 2)

    def check(self, folder: Path | None) -> list[str]:
        """Refuse too little disk. Of too little RAM only return a warning, since the figure is an upper bound."""
        if folder is not None:
            self._check_disk(folder)
        free_bytes = usable_ram().free_bytes
        if self.device == "cpu":
            free_bytes += self._weight_bytes  # which are loaded already
        if self.ram_bytes <= free_bytes:
            return []
        return [
            f"This run can need {format_size(self.ram_bytes)} of RAM, and {format_size(free_bytes)} is free. Close "
            "other programs, raise a container's limit, or lower dataloader.train.num_workers. On a CPU, "
            "train.memory_limit also helps."
        ]

    def _check_disk(self, folder: Path) -> None:
        # A resumed run's own files count as room, since they are replaced.
        own_files = [*folder.glob("*.pt"), *folder.glob("*.safetensors")]
        own_bytes = sum(path.stat().st_size for path in own_files)
        free_bytes = shutil.disk_usage(folder).free
        if self.disk_bytes > free_bytes + own_bytes:
            raise DoesNotFitError(
                f"Checkpoints and weights need {format_size(self.disk_bytes)} in {folder}, and its disk has "
                f"{format_size(free_bytes)} free. Free some space, move train.output_dir, or lower "
                "train.checkpointer.max_to_keep."
            )

    @property
    def _offloaded(self) -> list[_Offloaded]:
        """What the host holds for a card, in the order in which it is pinned."""
        if self.device == "cpu":
            return []
        held = []
        if self.memory.offload_gradients:
            passes = math.ceil(self.job.settings.total_batch_size / (self.world_size * self.memory.micro_batch_size))
            # Each pass stores its sums, and the next pass fetches them. After the last, the update fetches its shard.
            held.append(_Offloaded(self.trained_bytes, crossings=2 * passes - 1 + 1 / self._shards))
        if self.memory.optimizer_state == "host":
            held.append(_Offloaded(self._state_bytes, crossings=2))
        held.append(_Offloaded(self._host_average_bytes, crossings=2))
        return held

    @property
    def _loader_bytes(self) -> int:
        image_bytes, waiting_bytes = self.job.loading_bytes()
        workers = self.job.settings.num_workers
        if workers is None:
            workers = choose_workers(self.device, self._local_ranks, WORKER_BYTES + image_bytes)
        return workers * WORKER_BYTES + (workers + 1) * image_bytes + waiting_bytes

    @property
    def _local_ranks(self) -> int:
        if self.job.comm.world_size > 1:
            return self.job.comm.local_size
        return self.world_size  # a plan that is made ahead of the run takes all its GPUs to be in one machine

    @property
    def _shards(self) -> int:
        return self.world_size if self.job.settings.shard_optimizer else 1

    @property
    def _weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    @property
    def _state_bytes(self) -> int:
        """The size of the optimizer's state, wherever it is."""
        if self.traced and self.memory.optimizer_state != "host":
            return self.traced["optimizer"]
        if self.memory.optimizer_state == "8bit":
            count = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
            return int(EIGHT_BIT_STATE_BYTES * count / self._shards)
        moments = 3 if self.job.config.optimizer.get("amsgrad") else 2
        return moments * self.trained_bytes // self._shards

    @property
    def _offloaded_bytes(self) -> int:
        size_bytes = 0
        if self.memory.optimizer_state == "host":
            size_bytes += self._state_bytes
        if self.memory.offload_gradients:
            size_bytes += self.trained_bytes
        return size_bytes

    @property
    def _host_average_bytes(self) -> int:
        settings = self.job.settings
        if settings.ema_decay is None or settings.ema_device == "cuda" or self.average_on_device:
            return 0
        return average_bytes(self.model)

    @property
    def _checkpoint_bytes(self) -> int:
        """A checkpoint holds every shard's state, and the average wherever that is kept."""
        size_bytes = self._weight_bytes + self._shards * self._state_bytes
        if self.job.settings.ema_decay is not None:
            size_bytes += average_bytes(self.model)
        return size_bytes


def ram_for_state_bytes() -> int:
    """Return the RAM that offloading may use. It ignores what is free just now, so a command always means one run."""
    return max(usable_ram().total_bytes - RAM_RESERVE_BYTES, 0)
