"""A step's time on any card, from a few numbers that configs/tiers keeps of its trace.

`memdet presets` shows every preset at once, and cannot wait for a trace of each. So a step is summed up by what limits
its kernels on one card, and each sum is scaled by the other card's rate for that limit.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from memdet.timing.cards import NO_TENSOR_CORES, Rates, rates_of
from memdet.timing.clocks import Stretch, Timeline
from memdet.timing.constants import FP32_SHARE, constants_for
from memdet.timing.estimate import HOST_RANGE, TimeEstimate, card_range, machine_assumptions
from memdet.timing.pricing import Demands

REFERENCE_CARD = "RTX 3060"
FP32_TRAFFIC = 1.6  # against mixed precision, in which some tensors are fp32 already
# The keys are those of `variant_name`, and the values are a `Summary` in milliseconds.
Timing = dict[str, list[float]]


class Summary(NamedTuple):
    """The seconds of a step on the reference card."""

    arithmetic: float  # of the kernels that their arithmetic limits
    memory: float  # of those that the memory limits
    fixed: float  # that no faster card saves: the gaps between kernels, and copies over the bus
    idle: float  # for which the card waits for the host even when it is the slower of the two
    host: float


def variant_name(work: str, has_best_attention: bool, masks: bool) -> str:
    """Name a `step` or `validation`. Linux has faster attention kernels from the RTX 30 series on."""
    system = "linux" if has_best_attention else "windows"
    if masks:
        return f"{work} with masks, {system}"
    return f"{work}, {system}"


def summarise(stretches: Sequence[Stretch]) -> Summary:
    rates = rates_of(REFERENCE_CARD)
    constants = constants_for(rates.generation)
    arithmetic = memory = 0.0
    for stretch in stretches:
        demands = Demands.of([call.operation for call in stretch.calls], rates)
        computing = demands.computing_seconds(constants)
        moving = demands.memory / constants.memory_share
        weight = stretch.repeats * stretch.share
        arithmetic += weight * computing[computing >= moving].sum()
        memory += weight * (moving[computing < moving].sum() + demands.extra_memory.sum() / constants.memory_share)
    timeline = Timeline(stretches, rates)
    fixed = timeline.card_seconds - arithmetic - memory
    idle = timeline.step_seconds() - max(timeline.card_seconds, timeline.host_seconds)
    return Summary(float(arithmetic), float(memory), fixed, max(idle, 0), timeline.host_seconds)


def scaled_step(timing: Timing | None, gpu: str | float | Rates, masks: bool = True) -> TimeEstimate | None:
    """Return the time of a preset's step, at its default batch and size, on images of 4:3."""
    return _scaled(timing, "step", gpu, masks)


def scaled_validation(timing: Timing | None, gpu: str | float | Rates, masks: bool = True) -> TimeEstimate | None:
    """Return the time that a preset takes to validate an image."""
    return _scaled(timing, "validation", gpu, masks)


def _scaled(timing: Timing | None, work: str, gpu: str | float | Rates, masks: bool) -> TimeEstimate | None:
    if not timing:
        return None
    rates = gpu if isinstance(gpu, Rates) else rates_of(gpu)
    has_best_attention = sys.platform != "win32" and rates.capability >= (8, 0)
    # A preset has a variant with masks only if it can predict them, and one without only if it can leave them out.
    milliseconds = timing.get(variant_name(work, has_best_attention, masks))
    if milliseconds is None:
        milliseconds = timing[variant_name(work, has_best_attention, not masks)]
    summary = Summary(*(value / 1000 for value in milliseconds))

    reference = rates_of(REFERENCE_CARD)
    card_seconds = (
        summary.arithmetic * _sustained_flops(reference) / _sustained_flops(rates)
        + summary.memory * _sustained_bytes(reference) / _sustained_bytes(rates)
        + summary.fixed
    )

    def seconds(card_factor: float, host_factor: float) -> float:
        return max(card_factor * card_seconds, host_factor * summary.host) + host_factor * summary.idle

    card_low, card_high = card_range(rates)
    host_low, host_high = HOST_RANGE
    return TimeEstimate(
        seconds=seconds(1, 1),
        low=seconds(card_low, host_low),
        high=seconds(card_high, host_high),
        card_seconds=card_seconds,
        host_seconds=summary.host,
        card=rates.name,
        assumptions=[*machine_assumptions(rates), "The images are 4:3, and loading them keeps up with the card."],
    )


def _sustained_flops(rates: Rates) -> float:
    share = constants_for(rates.generation).arithmetic_shares["product"]
    if rates.chip.half_flops_per_cycle == NO_TENSOR_CORES:  # such a card trains in fp32
        return share * FP32_SHARE * rates.fp32_flops
    return share * rates.half_flops


def _sustained_bytes(rates: Rates) -> float:
    sustained = constants_for(rates.generation).memory_share * rates.bytes_per_second
    if rates.chip.half_flops_per_cycle == NO_TENSOR_CORES:
        return sustained / FP32_TRAFFIC
    return sustained
