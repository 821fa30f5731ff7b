"""The preset that memdet takes when none is named."""

from memdet.config.tiers import recommended_for
from memdet.devices import find_device
from memdet.memory.cards import find_card, installed_card
from memdet.units import format_size


def pick_preset(gpu: str, device: str) -> tuple[str, str]:
    """Return a preset for this machine, and the reason."""
    card = None
    if gpu != "auto":
        card = find_card(gpu)
    elif find_device(device).type == "cuda":
        card = installed_card(find_device(device).index)
    if card is None:
        return "vitdet_s", "there is no GPU, and it is the one that learns in reasonable time on a CPU"
    # By the card's size and not by what is free just now, so that the same command always means the same model.
    budget_bytes = card.idle_budget_bytes
    reason = f"it is the one recommended for a budget of {format_size(budget_bytes)} ({card.name})"
    return recommended_for(budget_bytes), reason
