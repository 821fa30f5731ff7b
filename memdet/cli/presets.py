"""`memdet presets`"""

import argparse
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memdet.config.tiers import Tuned

COLUMNS = "  {:<20}{:>8}{:>12}{:>11}{:>7}{:>13}{:>15}  {}"
HEADING = "preset", "COCO AP", "parameters", "memory", "time", "micro-batch", "checkpointing", "in the host's RAM"
FOOTER = (
    "* recommended. AP is the authors'. Memory is reserved memory, predicted at each model's published input size.\n"
    "Time is an image's arithmetic against the recommended model's, and is not measured; state on the host adds its\n"
    "copying. `memdet plan --preset NAME --gpu G --data DATA` plans for your own card and images."
)

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", metavar="G", help="a size in GB, a card's name, or auto; by default, every tier")


def run(arguments: argparse.Namespace) -> int:
    from memdet.config.tiers import TIERS_GB

    tables = [_tier_table(size) for size in TIERS_GB] if arguments.gpu is None else _tables_for(arguments.gpu)
    print(*tables, FOOTER, sep="\n\n")
    return 0


def _tables_for(gpu: str) -> list[str]:
    from memdet.config.tiers import TIERS_GB, tier_within
    from memdet.memory.catalog import budget_of_size, is_auto, read_card
    from memdet.units import format_size

    if is_auto(gpu):
        from memdet.memory.cards import installed_card  # which takes torch

        if (card := installed_card()) is None:
            return ["No GPU was found, so here is every tier.", *map(_tier_table, TIERS_GB)]
        name, budget_bytes = card.name, card.idle_budget_bytes
    else:
        name, size_bytes, _ = read_card(gpu)
        budget_bytes = budget_of_size(size_bytes)
    size_gb = tier_within(budget_bytes)
    table = _tier_table(size_gb) if size_gb else _planned_table(gpu, budget_bytes)
    return [f"{name} has a budget of {format_size(budget_bytes)}.", table]


def _tier_table(size_gb: int) -> str:
    from memdet.config.tiers import load_tier

    tier = load_tier(size_gb)
    return _table(f"{size_gb} GB tier: up to {tier.budget_gib:g} GiB reserved", tier.presets, tier.recommended)


def _planned_table(gpu: str, budget_bytes: int) -> str:
    from memdet.config.tiers import MODELS, recommended_for
    from memdet.memory.cards import find_card
    from memdet.planner.tiers import preset_costs, tune

    logger.info("This card is below the smallest tier. Planning each model for it takes a minute or two, once.")
    card = find_card(gpu)
    assert card is not None
    presets = {name: tune(preset_costs(name, card.target()), budget_bytes) for name in MODELS}
    return _table(card.name, presets, recommended_for(budget_bytes))


def _table(title: str, presets: Mapping[str, "Tuned | None"], recommended: str) -> str:
    from memdet.config.tiers import PUBLISHED_AP

    lines, unit = [title, COLUMNS.format(*HEADING)], presets.get(recommended)
    for name, tuned in presets.items():
        if tuned is None:
            lines.append(f"  {name:<20}does not fit")
            continue
        on_host = f"{tuned.on_host}: {tuned.host_gib} GiB, {tuned.transfer_seconds:.1f} s a step"
        line = COLUMNS.format(
            f"{name} *" if name == recommended else name,
            PUBLISHED_AP.get(name, ""),
            f"{tuned.million_parameters} M",
            f"{tuned.reserved_gib:.1f} GiB",
            f"{tuned.gflop_per_image / unit.gflop_per_image:.2f}" if unit else "",
            tuned.micro_batch_size,
            tuned.checkpointing,
            on_host if tuned.on_host else "",
        )
        lines.append(line.rstrip())
    return "\n".join(lines)
