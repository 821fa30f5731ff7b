"""memdet's step and each peer's, predicted for a card by the one predictor, with no card."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from peer_steps import detectron2_calls, rfdetr_calls, transformers_calls
from recording import OBJECTS, Case, memdet_calls, release_calls
from vitdet_peer import detectron2_source

import memdet
from memdet.execution import MemorySettings
from memdet.memory.operations import Call
from memdet.timing.cards import rates_of
from memdet.timing.clocks import Stretch, card_seconds_of
from memdet.timing.estimate import estimate

# The second is a 4090 that keeps to the settings of a 12 GB card.
CARDS = {"vitdet_b": ("RTX 3060", "RTX 4090 12GB", "RTX 4090")}
USUAL_CARDS = ("RTX 3060", "RTX 4090")
PRESETS = ("vitdet_b", "vitdet_s", "rfdetr_nano", "detr_r50", "yolos_small")
CHANGES = {
    # RF-DETR draws a size for each step. This is the middle one.
    "rfdetr_nano": ("dataloader.train.augmentation.size_steps=0",),
}
DETECTRON2_IMAGES_IN_24_GB = 2  # in a pass, with nothing recomputed
RFDETR_IMAGES_BY_DEFAULT = 4  # in a pass of the package
LISTED_OPERATORS = 25


@dataclass(frozen=True)
class Side:
    """One program's step."""

    name: str
    calls: list[Call]
    uses_graphs: bool = False


def compare(
    presets: Sequence[str], cards: Sequence[str], against: Path | None, overrides: Sequence[str], by_operator: bool
) -> None:
    print(f"Predicted steps on Linux, over a preset's batch of its largest images, with {OBJECTS} objects in each.")
    for preset in presets:
        traced: dict[object, list[Side]] = {}  # cards of one size and precision run the same kernels
        for card in cards or CARDS.get(preset, USUAL_CARDS):
            case = Case(preset, card, (*CHANGES.get(preset, ()), *overrides))
            plan = memdet.plan(preset, gpu=card, objects=OBJECTS, overrides=case.overrides)
            print(f"{' '.join([preset, *case.overrides])} on the {card}, {plan.settings_in_words}:")
            own_seconds = None
            key = plan.memory, plan.precision, plan.budget_bytes
            if key not in traced:
                traced[key] = list(_sides(case, plan.memory, against))
            for side in traced[key]:
                step = estimate([Stretch(side.calls, uses_graphs=side.uses_graphs)], rates_of(card))
                own_seconds = own_seconds or step.seconds
                waits = sum(call.operation.waits for call in side.calls)
                print(
                    f"  {side.name:<26}{1000 * step.seconds:>7.1f} ms, {step.seconds / own_seconds:.2f} times; card "
                    f"{1000 * step.card_seconds:.1f} ms, host {1000 * step.host_seconds:.1f} ms, "
                    f"{len(side.calls):,} operators, {waits} waits",
                    flush=True,
                )
                if by_operator:
                    print_operators(side.calls, card)


def _sides(case: Case, memory: MemorySettings, against: Path | None) -> Iterator[Side]:
    """Yield memdet first, and then those of its peers that are installed."""
    yield Side("memdet", memdet_calls(case, memory), memory.cuda_graphs)
    if memory.cuda_graphs:
        yield Side("memdet without graphs", memdet_calls(case, replace(memory, cuda_graphs=False)))
    if against:
        yield Side(f"memdet in {against}", release_calls(against, case))
    if case.preset == "vitdet_b" and detectron2_source.source():
        detectron2_source.activate()
        if memory.micro_batch_size < case.job().settings.total_batch_size:
            yield Side("detectron2, recomputing", detectron2_calls(case, memory.micro_batch_size, recomputes=True))
        else:
            yield Side("detectron2", detectron2_calls(case, DETECTRON2_IMAGES_IN_24_GB, recomputes=False))
    elif case.preset.startswith("rfdetr") and find_spec("rfdetr"):
        yield Side("the rfdetr package", rfdetr_calls(case, memory.micro_batch_size))
        if memory.micro_batch_size > RFDETR_IMAGES_BY_DEFAULT:
            yield Side("the same, 4 at a time", rfdetr_calls(case, RFDETR_IMAGES_BY_DEFAULT))
    elif case.preset.startswith(("detr", "yolos")):
        yield Side("transformers", transformers_calls(case))


def print_operators(calls: Sequence[Call], card: str) -> None:
    """Print where the card's time goes."""
    seconds: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for call, call_seconds in zip(calls, card_seconds_of(calls, rates_of(card)), strict=True):
        label = f"{call.operation.name} ({call.operation.kind})"
        seconds[label] += call_seconds
        counts[label] += 1
    for label, own_seconds in seconds.most_common(LISTED_OPERATORS):
        print(f"    {1000 * own_seconds:>8.1f} ms{own_seconds / seconds.total():>7.1%}{counts[label]:>6} x {label}")


def compare_with_published() -> None:
    """Predict detectron2's ViTDets on one A100, beside the times of its table, which are from 64 of them."""
    if not detectron2_source.source():
        raise SystemExit(f"Set {detectron2_source.VARIABLE} to a checkout of detectron2's main branch.")
    for config, published_seconds in detectron2_source.PUBLISHED_SECONDS.items():
        step = detectron2_source.estimate_vitdet(
            config, estimate=memdet.estimate_time, precision="fp16", gpu="A100", system="linux"
        )
        print(
            f"{config:<36} published {published_seconds:.3f} s, predicted {step.seconds:.3f} s "
            f"({step.low:.3f} to {step.high:.3f}), {step.seconds / published_seconds - 1:+.0%}",
            flush=True,
        )
