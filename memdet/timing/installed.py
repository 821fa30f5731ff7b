"""The rates of a `Card`, which may be one in this machine. This is apart from `cards`, which imports no torch."""

from memdet.memory.cards import Card
from memdet.timing.cards import Rates, rates_of, rates_of_installed


def rates_of_card(card: Card) -> Rates:
    if card.is_installed:
        return rates_of_installed(card.name, card.total_bytes, card.capability, card.processors)
    return rates_of(card.name)
