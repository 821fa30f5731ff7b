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
    """The memory that a plan has to stay within."""

    size_bytes: int
    source: str  # a card's name, or the setting that gave it
    card: Card | None = None  # None for the CPU


def budget_of(settings: Settings, card: Card) -> Budget:
    """Return a card's budget. `train.memory_limit` replaces it, as far as the card has that much."""
    limit_bytes = settings.memory_limit_bytes
    if limit_bytes is None:
        return Budget(card.budget_bytes, card.name, card)
    if limit_bytes > card.usable_bytes:
        return Budget(card.usable_bytes, card.name, card)
    return Budget(limit_bytes, "train.memory_limit", card)


def budget_of_run(settings: Settings, present: Card | None) -> Budget | None:
    """Take the card that was named, unless the one that is `present` has less. A CPU may have no budget."""
    named = None
    if settings.gpu != "auto":
        named = find_card(settings.gpu)
    if present is None:
        if settings.memory_limit_bytes:
            return Budget(settings.memory_limit_bytes, "train.memory_limit")
        return budget_of(settings, named) if named else None

    total = format_size(present.total_bytes)
    free = format_size(present.free_bytes or 0)
    logger.info("%s has %s, of which %s is free.", present.name, total, free)
    budget = budget_of(settings, named or present)
    if budget.size_bytes > present.usable_bytes:
        budget = budget_of(settings, present)
        logger.info("That is less than --gpu %s stands for, so the plan follows the real card.", settings.gpu)
    return replace(budget, card=present)


def target_of_card(settings: Settings, card: Card | None) -> DeviceProfile:
    """Return the target that a run would have on this card, or with None on the CPU."""
    if card is None:
        target = DeviceProfile(precision=precision_for(None, settings.amp, settings.amp_dtype))
    else:
        target = card.target(precision_for(card.precision, settings.amp, settings.amp_dtype))
    if settings.attention == "auto":
        # The Triton kernel may have to hand over to the folded form, which needs more memory.
        return replace(target, attention="folded")
    return replace(target, attention=settings.attention)
