"""What else the user could do. Every change that is said to fit has been traced."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from memdet.config.presets import smaller_presets
from memdet.engine.job import Job
from memdet.execution import MemorySettings
from memdet.jobs.preset import PresetJob
from memdet.jobs.variants import with_keys, with_preset
from memdet.memory.cards import smallest_card_gb
from memdet.memory.footprint import Footprint
from memdet.models.protocol import DetectionModel, Trainable
from memdet.planner.budget import Budget
from memdet.planner.costs import Costs
from memdet.planner.host import RAM_RESERVE_BYTES, Host
from memdet.planner.plan import RESIDENT
from memdet.planner.search import SearchSpace
from memdet.units import MIB, format_size

SIZE_STEP = 32
NOTABLE_ENLARGEMENT = 1.15

# A change in words, and the memory of the leanest settings after it.
Change = tuple[str, Footprint]


def options(costs: Costs, space: SearchSpace, budget: Budget) -> list[str]:
    """List changes that fit, for a job that does not. Those that leave the recipe alone come first."""
    leanest = costs.footprint(space.leanest)
    found = _first_that_fits(_loosenings(costs, space), budget)
    if not found:
        found += _first_that_fits(_eight_bits(costs, space), budget)
        found += _other_recipes(costs, space, budget, leanest)
    found += _first_that_fits(_more_ram(costs, space), budget)

    card = budget.card
    if card is None:
        return [*found, f"train.memory_limit={math.ceil(leanest.peak_reserved_bytes / MIB)}MiB"]
    if card.is_installed and leanest.peak_reserved_bytes <= card.usable_bytes:
        limit = f"train.memory_limit={card.usable_bytes // MIB}MiB"
        found.insert(0, f"{limit}: it fits what is free now, with less left for the desktop")
    return [*found, f"a card of {smallest_card_gb(leanest.peak_reserved_bytes)} GB, with nothing else on it"]


def enlargement_notes(job: Job, model: Trainable, planned: tuple[Costs, MemorySettings] | None = None) -> list[str]:
    """Say if most images are enlarged, and what their own size would save: in memory too, if the run was planned."""
    size = job.settings.image_size
    if not (isinstance(job, PresetJob) and isinstance(model, DetectionModel) and job.classes and size):
        return []
    sizes = job.data.splits["train"].sizes  # (N, 2)
    if job.tiling:
        sizes = sizes.clip(max=job.tiling.size)
    by_area = np.argsort(sizes.prod(1))
    height, width = sizes[by_area[len(sizes) // 2]].tolist()
    input_height, input_width = model.input_size(height, width)
    scale = min(input_height / height, input_width / width)  # a model may stretch one side more than the other
    own_size = math.ceil(size / scale / SIZE_STEP) * SIZE_STEP
    if size / own_size < NOTABLE_ENLARGEMENT:
        return []

    saving = f"{1 - (own_size / size) ** 2:.0%} of the pixels"
    if planned:
        costs, memory = planned
        smaller = Costs(with_keys(job, {"train.image_size": own_size}), costs.target, costs.world_size)
        as_it_is = costs.footprint(memory, mixed=False)
        at_own_size = smaller.footprint(memory, mixed=False)
        saved_bytes = as_it_is.peak_reserved_bytes - at_own_size.peak_reserved_bytes
        saving = f"{format_size(saved_bytes)} and {1 - at_own_size.flops / as_it_is.flops:.0%} of the arithmetic"
    noun = "tile" if job.tiling else "image"
    return [
        f"A typical {noun} ({width}x{height}) is enlarged {scale:.1f} times. "
        f"train.image_size={own_size} keeps its own size and saves {saving}; small objects may then be harder to find."
    ]


def _first_that_fits(changes: Iterable[Change], budget: Budget) -> list[str]:
    """Return the first change that fits, or nothing. Those after it are not traced."""
    for change, footprint in changes:
        if footprint.peak_reserved_bytes <= budget.size_bytes:
            return [f"{change} (which needs at least {format_size(footprint.peak_reserved_bytes)})"]
    return []


def _loosenings(costs: Costs, space: SearchSpace) -> Iterator[Change]:
    """Hand settings that the user has fixed back to the planner."""
    loosenings = {
        "train.micro_batch_size=auto": replace(space, micro_batch_size=None),
        "train.checkpointing=auto": replace(space, recomputed=None),
        "train.micro_batch_size=auto train.checkpointing=auto": space.released,
    }
    if space.optimizer_state == costs.job.settings.optimizer_state:  # or else the optimizer has no other form
        all_three = "train.micro_batch_size=auto train.checkpointing=auto train.optimizer_state=auto"
        loosenings["train.optimizer_state=auto"] = replace(space, optimizer_state=None)
        loosenings[all_three] = replace(space.released, optimizer_state=None)
    if space.offload_gradients is False:
        loosenings["train.offload_gradients=auto"] = replace(space, offload_gradients=None)
    for change, looser in loosenings.items():
        yield change, costs.footprint(looser.leanest)


def _eight_bits(costs: Costs, space: SearchSpace) -> Iterator[Change]:
    """They help only where the RAM is too small for the state, since state in RAM leaves more room."""
    if space.optimizer_state is None and space.leanest.optimizer_state == "fp32":
        memory = replace(space.leanest, optimizer_state="8bit")
        yield "train.optimizer_state=8bit, which changes the updates slightly", costs.footprint(memory)


def _more_ram(costs: Costs, space: SearchSpace) -> Iterator[Change]:
    """Offer the offloading that `auto` passed over for want of RAM."""
    if space.optimizer_state is not None:
        return
    for state, offload_gradients in sorted(space.beyond_ram):
        memory = replace(space.leanest, optimizer_state=state, offload_gradients=offload_gradients)
        host = Host(costs.job, costs.model, memory, world_size=costs.world_size)
        ram = format_size(host.steady_ram_bytes + RAM_RESERVE_BYTES)
        yield f"train.optimizer_state=host on a machine or in a container with {ram} of RAM", costs.footprint(memory)


def _other_recipes(costs: Costs, space: SearchSpace, budget: Budget, leanest: Footprint) -> list[str]:
    """Return a smaller preset, a smaller input and a number of frozen blocks, as far as each fits."""
    job = costs.job
    if not isinstance(job, PresetJob):
        return []
    found = _first_that_fits(_at_their_leanest(_smaller_presets(job), costs, space), budget)
    resident_bytes = sum(leanest.breakdown[label] for label in RESIDENT)
    if resident_bytes < budget.size_bytes:  # or else no input is small enough
        found += _first_that_fits(_at_their_leanest(_smaller_sizes(job), costs, space), budget)
    return found + _first_that_fits(_at_their_leanest(_frozen(job, costs), costs, space), budget)


def _at_their_leanest(changes: Iterable[tuple[str, Job]], costs: Costs, space: SearchSpace) -> Iterator[Change]:
    for change, job in changes:
        other = Costs(job, costs.target, costs.world_size)
        recomputed = SearchSpace.of(job, other.model).leanest.recomputed
        yield change, other.footprint(replace(space.leanest, recomputed=recomputed))


def _smaller_presets(job: PresetJob) -> Iterator[tuple[str, Job]]:
    for name in smaller_presets(job.name):
        smaller = with_preset(job, name)
        yield f"--preset {name} train.image_size={smaller.settings.image_size}", smaller


def _smaller_sizes(job: PresetJob) -> Iterator[tuple[str, Job]]:
    sizes = {job.config.train.image_size * quarters // 4 // SIZE_STEP * SIZE_STEP for quarters in (3, 2, 1)}
    for size in sorted(sizes - {0}, reverse=True):
        yield f"train.image_size={size}", with_keys(job, {"train.image_size": size})


def _frozen(job: PresetJob, costs: Costs) -> Iterator[tuple[str, Job]]:
    model = costs.model
    assert isinstance(model, DetectionModel)
    depth = max(model.depth_of(name) or 0 for name, _ in model.named_parameters())
    for blocks in sorted({depth * quarters // 4 for quarters in (1, 2, 3, 4)}):
        if blocks > job.settings.freeze_blocks:
            yield f"train.freeze_blocks={blocks}", with_keys(job, {"train.freeze_blocks": blocks})
