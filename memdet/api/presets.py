"""What `memdet presets` shows: every preset on one card and one dataset, and the one that is recommended."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memdet.api.plan import ASSUMED_CARD
from memdet.config.files import run_registration
from memdet.config.selection import PathOrName, Selection
from memdet.config.tiers import tier_within
from memdet.data.prepare import PreparedData
from memdet.distributed.comm import ALONE
from memdet.errors import InputError
from memdet.jobs.resolve.choices import Choice, choices_for, preset_drafts
from memdet.jobs.resolve.reading import DataReader
from memdet.jobs.resolve.recommend import FOR_A_CPU, Recommendation, best_of, card_to_train_on
from memdet.memory.cards import Card
from memdet.planner.tiers import preset_costs, tune
from memdet.units import GIB

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Offer:
    card: Card
    data: PreparedData | None
    choices: list[Choice]
    recommendation: Recommendation


def offer_presets(
    gpu: str | float = "auto",
    data: PathOrName | Sequence[PathOrName] | None = None,
    val_data: PathOrName | Sequence[PathOrName] | None = None,
    register: PathOrName | None = None,
) -> Offer:
    if val_data and not data:
        raise InputError("--val-data goes with --data, which names the training images.")
    card = card_to_train_on(gpu)
    if register is not None:
        run_registration(register)
    prepared = DataReader("plan", ALONE).for_given(Selection(data=data, val_data=val_data).changes())

    if card is None:
        logger.info("No GPU was found, so the table is for a %s. Name another with --gpu.", ASSUMED_CARD.name)
        return Offer(ASSUMED_CARD, prepared, choices_for(preset_drafts(), ASSUMED_CARD, prepared), FOR_A_CPU)

    choices = choices_for(preset_drafts(), card, prepared)
    recommendation = best_of(choices, card, prepared, given={})
    if tier_within(card.idle_budget_bytes) is None:
        logger.info("This card is below the smallest tier. Planning each model for it takes a minute or two, once.")
        choices = [_planned_for_small_card(choice, card) for choice in choices]
    return Offer(card, prepared, choices, recommendation)


def _planned_for_small_card(choice: Choice, card: Card) -> Choice:
    """Give a preset that needs leaner settings than the smallest tier's its memory. Its time stays that tier's."""
    if choice.tuned and choice.tuned.reserved_gib * GIB <= card.idle_budget_bytes:
        return choice
    tuned = tune(preset_costs(choice.name, card.target()), card.idle_budget_bytes)
    return replace(choice, tuned=tuned, fits=tuned is not None)
