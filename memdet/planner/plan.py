"""A plan: the cheapest memory settings for a budget, and what they are predicted to cost."""

from dataclasses import dataclass, field

from memdet.engine.ema import AVERAGE_LABEL
from memdet.execution import MemorySettings, OptimizerState, Precision
from memdet.planner.budget import Budget
from memdet.planner.costs import Costs
from memdet.planner.graphs import with_graphs
from memdet.planner.host import PCIE_BYTES_PER_SECOND, Host
from memdet.planner.search import SearchSpace, choose
from memdet.units import format_size

RESIDENT = ("weights", "gradients", "optimizer")  # the lines of a breakdown that no input size changes


@dataclass(frozen=True)
class Plan:
    """A run's predicted memory. Where nothing fits, the figures are those of the leanest settings allowed."""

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

    @property
    def memory(self) -> MemorySettings:
        return MemorySettings(
            self.micro_batch_size, self.recomputed_parts, self.optimizer_state, self.offload_gradients, self.cuda_graphs
        )

    @property
    def state(self) -> str:
        return f"{self.optimizer_state} optimizer state" + (" and gradients" if self.offload_gradients else "")

    @property
    def transfers(self) -> str:
        traffic = (
            f"{format_size(self.transfer_bytes)} a step, predicted to take up to {self.transfer_seconds:.2f} s "
            f"at {PCIE_BYTES_PER_SECOND / 1e9:g} GB/s"
        )
        if not self.pageable_bytes:
            return traffic
        return (
            f"{traffic} if pinned; but {format_size(self.pageable_bytes)} of the state is more than this machine pins, "
            f"and for that the card waits at least {self.waiting_seconds:.2f} s a step"
        )

    def refusal(self) -> str:
        """Say that it does not fit, with the figures and the options."""
        heading = (
            f"{self.name} does not fit: it needs {format_size(self.peak_reserved_bytes)}, and the budget is "
            f"{format_size(self.budget_bytes)} ({self.budget_source}). That is with micro-batch "
            f"{self.micro_batch_size}, checkpointing {self.checkpointing} and {self.state}; "
            f"weights, gradients and state take {format_size(sum(self.breakdown[label] for label in RESIDENT))} of it."
        )
        return "\n  ".join([f"{heading} Each of these fits:", *self.options])


def cheapest_plan(costs: Costs, freedom: SearchSpace, budget: Budget) -> Plan:
    job, parts, world_size = costs.job, len(freedom.parts), costs.world_size
    memory = choose(costs.footprint, freedom, budget.size_bytes) or freedom.leanest
    # What is left over goes first to the average, which on the host costs a copy of the weights a step, then to graphs.
    footprint, average_bytes = costs.footprint(memory), 0
    if job.settings.ema_decay is not None and job.settings.ema_device is None:
        averaged_bytes = costs.with_average(footprint).peak_reserved_bytes
        if averaged_bytes <= budget.size_bytes:
            average_bytes = averaged_bytes - footprint.peak_reserved_bytes
    memory, without_graphs_because = with_graphs(costs, freedom, memory, budget.size_bytes - average_bytes)
    footprint = costs.with_average(costs.footprint(memory)) if average_bytes else costs.footprint(memory)
    # The optimizer does no counted arithmetic, so the search's first trace serves, whatever state was chosen.
    plain = MemorySettings(freedom.micro_batch_size or 1, 0, *freedom.placements[0])
    plain_flops = costs.footprint(plain, mixed=False).flops / plain.micro_batch_size if memory.recomputed else 0
    host = Host(job, costs.model, memory, costs.target.device, world_size, footprint.breakdown, costs.target.system)
    return Plan(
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
        checkpointing=freedom.checkpointing(memory),
        recomputed_parts=memory.recomputed,
        recomputable_parts=parts,
        optimizer_state=memory.optimizer_state,
        precision=costs.target.precision,
        image_size=job.settings.image_size,
        tile_size=job.settings.tile_size,
        relative_cost=round(footprint.flops / memory.micro_batch_size / plain_flops, 3) if plain_flops else 1.0,
        host_ram_bytes=host.ram_bytes,
        disk_bytes=host.disk_bytes,
        num_gpus=world_size,
        average_on_device=AVERAGE_LABEL in footprint.breakdown,
        offload_gradients=memory.offload_gradients,
        cuda_graphs=memory.cuda_graphs,
        without_graphs_because=without_graphs_because,
        host_state_bytes=host.steady_ram_bytes,
        transfer_bytes=host.transfer_bytes,
        transfer_seconds=host.transfer_seconds,
        pageable_bytes=host.pageable_bytes,
        waiting_seconds=host.waiting_seconds,
    )
