"""What a run may use of its card."""

import logging
from dataclasses import dataclass, replace

from memdet.config.settings import Settings
from memdet.devices import precision_for
from memdet.execution import DeviceProfile
from memdet.memory.cards import Card, find_card
from memdet.units import format_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Budget:
    size_bytes: int
    source: str  # a card's name, or the setting that gave it
    card: Card | None = None  # None for the CPU


def budget_of(settings: Settings, card: Card) -> Budget:
    """`train.memory_limit` replaces a card's budget, as far as the card has that much."""
    limit_bytes = settings.memory_limit_bytes
    if limit_bytes is not None and limit_bytes <= card.usable_bytes:
        return Budget(limit_bytes, "train.memory_limit", card)
    return Budget(card.budget_bytes if limit_bytes is None else card.usable_bytes, card.name, card)


def budget_of_run(settings: Settings, present: Card | None) -> Budget | None:
    """Take the card that was named, unless the one that is `present` has less. A CPU may have no budget."""
    named = None if settings.gpu == "auto" else find_card(settings.gpu)
    if present is None and settings.memory_limit_bytes:
        return Budget(settings.memory_limit_bytes, "train.memory_limit")
    if present is None:
        return budget_of(settings, named) if named else None
    total, free = format_size(present.total_bytes), format_size(present.free_bytes or 0)
    logger.info("%s has %s, of which %s is free.", present.name, total, free)
    budget = budget_of(settings, named or present)
    if budget.size_bytes > present.usable_bytes:
        budget = budget_of(settings, present)
        logger.info(f"That is less than --gpu {settings.gpu} stands for, so the plan follows the real card.")
    return replace(budget, card=present)


def target_of_card(settings: Settings, card: Card | None) -> DeviceProfile:
    """Return the target that a run would have on this card, or with None on the CPU."""
    precision = precision_for(card.precision if card else None, settings.amp, settings.amp_dtype)
    # `auto` is planned as the folded form, to which the Triton kernel may have to hand over.
    attention = "folded" if settings.attention == "auto" else settings.attention
    return replace(card.target(precision) if card else DeviceProfile(precision=precision), attention=attention)
