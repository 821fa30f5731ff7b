"""A plan: the fastest memory settings for a budget, and what they are predicted to cost."""

from dataclasses import dataclass, field, replace

from memdet.execution import MemorySettings, OptimizerState, Precision
from memdet.memory.footprint import Footprint
from memdet.planner.budget import Budget
from memdet.planner.costs import Costs
from memdet.planner.fastest import choose_fastest
from memdet.planner.host import Host
from memdet.planner.search import SearchSpace
from memdet.planner.timer import Timer
from memdet.timing.constants import PCIE_BYTES_PER_SECOND
from memdet.timing.estimate import TimeEstimate
from memdet.units import format_duration, format_settings, format_size, format_state

RESIDENT = ("weights", "gradients", "optimizer")  # the lines of a breakdown that no input size changes


@dataclass(frozen=True)
class Plan:
    """A run's predicted memory and time. Where nothing fits, the figures are those of the leanest settings allowed."""

    name: str
    fits: bool
    device: str  # `cuda` or `cpu`
    budget_source: str
    budget_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    evaluation_bytes: int  # evaluation's own allocated peak
    breakdown: dict[str, int]  # adds up to the budget; `headroom` is negative where the run does not fit
    total_batch_size: int
    micro_batch_size: int
    checkpointing: str | int  # as `train.checkpointing` takes it
    recomputed_parts: int
    recomputable_parts: int
    optimizer_state: OptimizerState
    precision: Precision
    image_size: int | None
    relative_cost: float  # arithmetic per image, against recomputing nothing
    host_ram_bytes: int
    disk_bytes: int
    num_gpus: int = 1  # the memory figures are for each
    average_on_device: bool = False
    offload_gradients: bool = False
    host_state_bytes: int = 0  # the part of `host_ram_bytes` that holds optimizer state, gradients and the average
    transfer_bytes: int = 0  # of that state in a step, to the card and from it
    transfer_seconds: float = 0  # if nothing overlapped them
    pageable_bytes: int = 0  # the part of that state which the system will not pin
    waiting_seconds: float = 0  # the least that the card waits for that part in a step
    cuda_graphs: bool = False
    without_graphs_because: str | None = None
    tile_size: int | str | None = None  # `auto` where there was no data to choose by
    notes: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # changes that were traced, and fit
    # Time is predicted for cards alone.
    step_seconds: float | None = None
    step_time: TimeEstimate | None = None  # the same, with its range and what it assumes
    validation_time: TimeEstimate | None = None  # of one image, or of one tile
    # These need the run's length, and so its data.
    steps: int | None = None
    epochs: float | None = None
    total_seconds: float | None = None  # with validation

    @property
    def memory(self) -> MemorySettings:
        return MemorySettings(
            self.micro_batch_size, self.recomputed_parts, self.optimizer_state, self.offload_gradients, self.cuda_graphs
        )

    @property
    def settings_in_words(self) -> str:
        """As in "one image at a time, with 21 blocks recomputed and the optimizer's state in RAM"."""
        return format_settings(self.micro_batch_size, self.checkpointing, self.optimizer_state, self.offload_gradients)

    @property
    def total_in_words(self) -> str:
        """As in "about 3.5 h (2.8 h to 4.9 h), with validation". The range is that of a step."""
        assert self.total_seconds is not None and self.step_time is not None
        low = self.total_seconds * self.step_time.low / self.step_time.seconds
        high = self.total_seconds * self.step_time.high / self.step_time.seconds
        words = f"about {format_duration(self.total_seconds)} ({format_duration(low)} to {format_duration(high)})"
        has_data = self.epochs is not None
        return f"{words}, {'with' if has_data else 'without'} validation"

    @property
    def state(self) -> str:
        """As in "the optimizer's state in RAM"."""
        return format_state(self.optimizer_state, self.offload_gradients)

    @property
    def transfers(self) -> str:
        """Say what is copied between RAM and the card in a step, and what that costs."""
        text = (
            f"{format_size(self.transfer_bytes)} a step between RAM and the card, which takes up to "
            f"{self.transfer_seconds:.2f} s at {PCIE_BYTES_PER_SECOND / 1e9:g} GB/s"
        )
        if self.pageable_bytes:
            text += (
                f". {format_size(self.pageable_bytes)} of the state is more than this machine pins, "
                f"and for that the card waits at least {self.waiting_seconds:.2f} s a step"
            )
        return text

    def refusal(self) -> str:
        """Say that it does not fit, with the figures and the options."""
        resident_bytes = sum(self.breakdown[label] for label in RESIDENT)
        heading = (
            f"{self.name} does not fit: it needs {format_size(self.peak_reserved_bytes)}, and the budget is "
            f"{format_size(self.budget_bytes)} ({self.budget_source}). That is when it trains "
            f"{self.settings_in_words}. The weights, their gradients and the optimizer's state take "
            f"{format_size(resident_bytes)} of it. Any one of these changes makes it fit:"
        )
        return "\n  ".join([heading, *self.options])


def fastest_plan(costs: Costs, space: SearchSpace, budget: Budget, timer: Timer | None = None) -> Plan:
    """Choose the settings, and describe the run that they give. Without a timer, the plan has no times."""
    job = costs.job
    choice = choose_fastest(costs, space, budget.size_bytes, timer)
    memory = choice.memory
    footprint = costs.footprint(memory)
    if choice.average_on_device and job.settings.ema_device is None:  # or else it is counted already
        footprint = costs.with_average(footprint)
    host = Host(
        job,
        costs.model,
        memory,
        costs.target.device,
        costs.world_size,
        footprint.breakdown,
        costs.target.system,
        choice.average_on_device,
    )
    plan = Plan(
        name=job.name,
        fits=footprint.peak_reserved_bytes <= budget.size_bytes,
        device=costs.target.device,
        budget_source=budget.source,
        budget_bytes=budget.size_bytes,
        peak_allocated_bytes=footprint.peak_allocated_bytes,
        peak_reserved_bytes=footprint.peak_reserved_bytes,
        evaluation_bytes=footprint.evaluation_bytes,
        breakdown={**footprint.breakdown, "headroom": budget.size_bytes - footprint.peak_reserved_bytes},
        total_batch_size=job.settings.total_batch_size,
        micro_batch_size=memory.micro_batch_size,
        checkpointing=space.checkpointing(memory),
        recomputed_parts=memory.recomputed,
        recomputable_parts=len(space.parts),
        optimizer_state=memory.optimizer_state,
        precision=costs.target.precision,
        image_size=job.settings.image_size,
        tile_size=job.settings.tile_size,
        relative_cost=_relative_cost(costs, space, memory, footprint),
        host_ram_bytes=host.ram_bytes,
        disk_bytes=host.disk_bytes,
        num_gpus=costs.world_size,
        average_on_device=choice.average_on_device,
        offload_gradients=memory.offload_gradients,
        cuda_graphs=memory.cuda_graphs,
        without_graphs_because=choice.without_graphs_because,
        host_state_bytes=host.steady_ram_bytes,
        transfer_bytes=host.transfer_bytes,
        transfer_seconds=host.transfer_seconds,
        pageable_bytes=host.pageable_bytes,
        waiting_seconds=host.waiting_seconds,
    )
    if timer is None:
        return plan
    step_time = timer.step(memory, choice.average_on_device)
    return replace(plan, step_seconds=step_time.seconds, step_time=step_time, validation_time=timer.validation(memory))


def _relative_cost(costs: Costs, space: SearchSpace, memory: MemorySettings, footprint: Footprint) -> float:
    """Return an image's arithmetic under these settings, over that with nothing recomputed."""
    if not memory.recomputed:
        return 1.0
    # The optimizer does no counted arithmetic, so the search's first trace serves, wherever the state has gone.
    plain = replace(space.start(space.placements[0]), recomputed=0)
    plain_flops = costs.footprint(plain, mixed=False).flops / plain.micro_batch_size
    if not plain_flops:
        return 1.0
    return round(footprint.flops / memory.micro_batch_size / plain_flops, 3)
