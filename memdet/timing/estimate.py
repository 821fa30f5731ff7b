"""A predicted time, with its range and what it assumes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from memdet.timing.cards import Rates
from memdet.timing.clocks import Stretch, Timeline
from memdet.timing.constants import HOST_SECONDS_PER_OPERATOR, PCIE_BYTES_PER_SECOND

# The ends of the range, as factors on each side's times. They lie less than a factor of 2 apart. Unforeseen costs are
# more common than unforeseen savings, so they reach further up than down.
CARD_RANGE = (0.8, 1.4)
HOST_RANGE = (0.75, 1.45)
# A laptop's maker sets its power limit, and the data sheet's clock is that of a low one.
LAPTOP_RANGE = (0.75, 1.45)
CARD_LIMITED_SHARE = 0.85  # of a step, for which a card is at least busy if it is what limits the step


@dataclass(frozen=True)
class TimeEstimate:
    """The predicted time of a step. The card and the host work at once, so their times do not add up to it."""

    seconds: float
    low: float
    high: float
    card_seconds: float  # for which the card is busy
    host_seconds: float  # for which the CPU is busy launching the card's work
    card: str
    loader_seconds: float = 0.0  # in which the loader makes a step's images
    assumptions: list[str] = field(default_factory=list)

    @property
    def limited_by(self) -> str:
        """Say in words what would have to be faster for the step to be."""
        if self.card_seconds >= CARD_LIMITED_SHARE * self.seconds:
            return "the card"
        if self.loader_seconds >= self.seconds:
            return "loading images"
        return "Python on the CPU"

    def divided(self, count: int) -> "TimeEstimate":
        """Return the time of one of `count` equal parts, such as an image of a batch."""
        names = ("seconds", "low", "high", "card_seconds", "host_seconds", "loader_seconds")
        parts: dict = {name: getattr(self, name) / count for name in names}
        return replace(self, **parts)


def estimate(
    stretches: Sequence[Stretch], rates: Rates, loader_seconds: float = 0.0, assumptions: Sequence[str] = ()
) -> TimeEstimate:
    """Predict a step that is made of these stretches, while a loader makes the next one's images."""
    timeline = Timeline(stretches, rates)
    card_low, card_high = card_range(rates)
    host_low, host_high = HOST_RANGE
    return TimeEstimate(
        seconds=max(timeline.step_seconds(), loader_seconds),
        low=max(timeline.step_seconds(card_low, host_low), host_low * loader_seconds),
        high=max(timeline.step_seconds(card_high, host_high), host_high * loader_seconds),
        card_seconds=timeline.card_seconds,
        host_seconds=timeline.host_seconds,
        card=rates.name,
        loader_seconds=loader_seconds,
        assumptions=[*machine_assumptions(rates), *_bus_assumptions(stretches), *assumptions],
    )


def card_range(rates: Rates) -> tuple[float, float]:
    return LAPTOP_RANGE if rates.is_laptop else CARD_RANGE


def machine_assumptions(rates: Rates) -> list[str]:
    sentences = []
    if rates.stands_for:
        sentences.append(f"The {rates.stands_for} is taken to be as fast as the {rates.name}.")
    if rates.is_laptop:
        sentences.append(
            f"The {rates.name} runs at {rates.chip.boost_mhz} MHz. A laptop's power limit can make it faster or slower."
        )
    else:
        sentences.append(f"The {rates.name} runs at its usual clock, and does no other work.")
    sentences.append(f"The CPU launches an operator in {HOST_SECONDS_PER_OPERATOR * 1e6:.0f} microseconds.")
    return sentences


def _bus_assumptions(stretches: Sequence[Stretch]) -> list[str]:
    for stretch in stretches:
        if any(call.operation.kind == "side upload" for call in stretch.calls):
            return [f"The PCIe bus carries {PCIE_BYTES_PER_SECOND / 1e9:g} GB/s each way, from pinned memory."]
    return []
