"""Playing a step on two clocks: the host's, which launches kernels, and the card's, which runs them.

A kernel starts once it has been launched and the card is free. The host runs ahead of the card, until it needs a value.
Copies on side streams have a clock for each direction, and the card waits for them at the end of a stretch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from memdet.memory.operations import Call
from memdet.timing import constants
from memdet.timing.cards import Rates
from memdet.timing.constants import constants_for
from memdet.timing.pricing import KINDS, Demands, Seconds

SETTLING_STEPS = 3  # after which each step takes as long as the one before


@dataclass(frozen=True)
class Stretch:
    """A part of a step: a pass through the model, or the optimizer's update."""

    calls: Sequence[Call]
    repeats: int = 1
    share: float = 1.0  # of the traced work that the card does, as in a last pass with fewer images
    uses_graphs: bool = False
    further_host_seconds: float = 0.0  # that no trace shows, spent before the first call


@dataclass(frozen=True)
class _Run:
    """Calls that the host launches without waiting, and the wait that ends them, if there is one."""

    host: Seconds
    card: Seconds
    ends_in_a_wait: bool
    host_seconds_after: float  # of work on what the host has read


class Timeline:
    """The stretches of a step, priced for one card."""

    def __init__(self, stretches: Sequence[Stretch], rates: Rates) -> None:
        self._runs: list[_Run] = []
        for stretch in stretches:
            self._runs += stretch.repeats * _runs_of(stretch, rates)

    @property
    def card_seconds(self) -> float:
        """How long the card is busy in a step."""
        return float(sum(run.card.sum() for run in self._runs))

    @property
    def host_seconds(self) -> float:
        """How long the host is busy in a step, without its waits."""
        return float(sum(run.host.sum() + run.host_seconds_after for run in self._runs))

    def step_seconds(self, card_factor: float = 1.0, host_factor: float = 1.0) -> float:
        """Return the time from one step's end to the next one's, with each side's times scaled by its factor."""
        host_clock = card_clock = 0.0
        ends = []
        for _ in range(SETTLING_STEPS):
            for run in self._runs:
                launched = host_clock + host_factor * run.host.cumsum()
                durations = card_factor * run.card
                card_clock = max(card_clock + durations.sum(), _finish(launched, durations))
                host_clock = launched[-1]
                if run.ends_in_a_wait:
                    host_clock = card_clock + host_factor * run.host_seconds_after
            ends.append(max(card_clock, host_clock))
        return float(ends[-1] - ends[-2])


def card_seconds_of(calls: Sequence[Call], rates: Rates) -> Seconds:
    """Return the time of each call's kernels."""
    return Demands.of([call.operation for call in calls], rates).seconds(constants_for(rates.generation))


def _finish(ready: Seconds, durations: Seconds) -> float:
    """Return when the last of some jobs ends, if they run in order and none starts before it is ready."""
    from_each_to_the_end = durations[::-1].cumsum()[::-1]
    return float((ready + from_each_to_the_end).max(initial=0))


def _runs_of(stretch: Stretch, rates: Rates) -> list[_Run]:
    """Cut a stretch at its waits."""
    if not stretch.calls:
        return []
    demands = Demands.of([call.operation for call in stretch.calls], rates)
    card = _with_side_copies(demands, demands.seconds(constants_for(rates.generation), stretch.share))
    host = np.array([_launch_seconds(call, stretch.uses_graphs) for call in stretch.calls])
    host[0] += stretch.further_host_seconds

    runs = []
    start = 0
    for end, call in enumerate(stretch.calls, start=1):
        if call.operation.waits:
            reading_seconds = stretch.share * call.operation.values_read * constants.HOST_SECONDS_PER_VALUE_READ
            runs.append(_Run(host[start:end], card[start:end], True, constants.HOST_SECONDS_PER_WAIT + reading_seconds))
            start = end
    if start < len(stretch.calls):
        runs.append(_Run(host[start:], card[start:], False, 0.0))
    return runs


def _with_side_copies(demands: Demands, seconds: Seconds) -> Seconds:
    """Take the side streams' copies off the card's clock, and add what outlasts the stretch to its last call."""
    is_upload = demands.kinds == KINDS.index("side upload")
    is_download = demands.kinds == KINDS.index("side download")
    card = np.where(is_upload | is_download, 0, seconds)
    reached = card.cumsum()  # a copy starts no sooner than the card has come to it
    copies_end = max(_finish(reached[side], demands.bus[side]) for side in (is_upload, is_download))
    card[-1] += max(copies_end - reached[-1], 0)
    return card


def _launch_seconds(call: Call, uses_graphs: bool) -> float:
    operation = call.operation
    if uses_graphs and call.is_static:
        return operation.launches * constants.HOST_SECONDS_PER_REPLAYED_KERNEL
    return (
        constants.HOST_SECONDS_PER_OPERATOR
        + max(operation.launches - 1, 0) * constants.HOST_SECONDS_PER_FURTHER_LAUNCH
        + operation.listed_tensors * constants.HOST_SECONDS_PER_LISTED_TENSOR
    )
