"""Whether a run uses CUDA graphs. They only ever take memory that its other settings leave over, unless it asks."""

from dataclasses import replace

from memdet.engine.graphs import why_no_graphs
from memdet.execution import MemorySettings
from memdet.memory.footprint import Footprint
from memdet.planner.costs import Costs
from memdet.planner.search import SearchSpace
from memdet.units import format_size

# What PyTorch takes to launch an operator from Python, and what an RTX 4090 sustains on a large ViT in half precision.
HOST_SECONDS_PER_OPERATOR = 18e-6
FAST_CARD_FLOPS_PER_SECOND = 100e12


def waits_for_the_host(footprint: Footprint) -> bool:
    """Say whether a fast card would finish this step's kernels sooner than Python can launch them."""
    return footprint.flops / FAST_CARD_FLOPS_PER_SECOND < footprint.operators * HOST_SECONDS_PER_OPERATOR


def with_graphs(
    costs: Costs, freedom: SearchSpace, memory: MemorySettings, budget_bytes: int
) -> tuple[MemorySettings, str | None]:
    """Return the settings with graphs, or else as they are, with the reason."""
    wanted = costs.job.settings.cuda_graphs
    if costs.target.device != "cuda":
        return memory, "they need a card"
    if wanted is False:
        return memory, "train.cuda_graphs is False"
    if reason := why_no_graphs(costs.model, memory, costs.job.settings.compile):
        return memory, reason
    if not wanted and not waits_for_the_host(costs.footprint(memory)):
        return memory, "the card is the limit, and not Python"

    may_shrink = wanted and freedom.micro_batch_size is None
    for size in range(memory.micro_batch_size, 0, -1) if may_shrink else [memory.micro_batch_size]:
        candidate = replace(memory, micro_batch_size=size, cuda_graphs=True)
        missing_bytes = costs.footprint(candidate).peak_reserved_bytes - budget_bytes
        if missing_bytes <= 0:
            return candidate, None
    return memory, f"they would need {format_size(missing_bytes)} more than is left over"
