"""How fast memdet is beside its peers: predicted for a card, counted on a simulated one, or timed on this machine.

    python benchmarks/speed.py [PART ...] [--against CHECKOUT] [KEY=VALUE ...]

predicted   The default. Predicts memdet's step and each peer's on an RTX 3060 and a 4090, with no card, and that of
            the memdet in CHECKOUT. With --operators it also shows where each step's time goes.
published   Predicts detectron2's ViTDets on an A100, beside their published times.
launches    Counts the launches, waits and host time of real training steps on a simulated card.
vitdet, inference, yolos, batching, graphs, host, loading
            These are timed on this machine, on images from MEMDET_TEST_DATA and with random weights. Both sides stay
            on the device, and the peer gets memdet's micro-batch, so `vitdet` needs a card of 24 GB.

A ratio is the peer's time over memdet's. Overrides are those of `memdet train`, such as train.attention=folded.
detectron2 is its main branch, in MEMDET_DETECTRON2_SOURCE; the timed parts also take an installed release 0.6.
"""

import argparse
from pathlib import Path

import measured
import predicted
from host_time import compare_sides

UNTIMED_PARTS = ("predicted", "published", "launches")
SIMULATED_CARD = "4090"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="PART_OR_OVERRIDE")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another release, to predict or count too")
    parser.add_argument("--preset", action="append", help="predict only this preset; it can be given several times")
    parser.add_argument("--card", action="append", help="predict for this card instead, or simulate it for `launches`")
    parser.add_argument("--operators", action="store_true", help="list the operators that take a predicted step's time")
    parser.add_argument("--repeats", type=int, default=3, help="of each timed part")
    parser.add_argument("--batch-size", type=int, help="of the timed parts; by default 8, but 1 for ViTDet on the CPU")
    options = parser.parse_intermixed_args()
    options.overrides = [word for word in options.words if "=" in word]
    parts = [word for word in options.words if "=" not in word] or ["predicted"]
    known_parts = [*UNTIMED_PARTS, *measured.PARTS]
    for part in parts:
        if part not in known_parts:
            parser.error(f"there is no part called {part}; choose from {', '.join(known_parts)}")

    if "predicted" in parts:
        presets = options.preset or predicted.PRESETS
        predicted.compare(presets, options.card or (), options.against, options.overrides, options.operators)
    if "published" in parts:
        predicted.compare_with_published()
    if "launches" in parts:
        for card in options.card or [SIMULATED_CARD]:
            compare_sides(card, options.against, options.overrides)
    timed_parts = [part for part in parts if part in measured.PARTS]
    if timed_parts:
        measured.run_parts(timed_parts, options)


if __name__ == "__main__":
    main()
