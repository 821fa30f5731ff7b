"""`vitdet_s` with its own defaults but for input size and length, and on request DETR for the same time.

    python benchmarks/accuracy.py [DATASET ...] [--long] [--test] [--peer] [--set KEY=VALUE ...] [--keep FOLDER]

The datasets come from MEMDET_TEST_DATA. The peer needs `timm` and the Hub. Both are scored on their last weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from detr_peer import Detr
from training import measure

from memdet.config.selection import Selection
from memdet.data.prepare import prepare_data
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve


@dataclass(frozen=True)
class Trial:
    short: tuple[int, int]  # the input size and the steps: minutes on one core, to compare two settings
    long: tuple[int, int]  # the input size and the epochs
    splits: tuple[str, ...]  # `val` is a held-out fifth where the data has none
    goal: str  # of the long run


TRIALS = {
    "bccd": Trial((192, 150), (320, 13), ("val", "test"), "test AP 58, AP50 88"),
    "bottles": Trial((160, 100), (224, 3), ("val", "test"), "test mask AP 50"),
    "nuclei": Trial((160, 100), (256, 8), ("val",), "held-out mask AP 35"),
    "microcontrollers": Trial((160, 150), (224, 20), ("val",), "held-out AP50 80"),
    "cards": Trial((192, 356), (384, 6), ("val", "test"), "test AP50 90"),  # its classes look alike
}


def show(label: str, scores: Mapping[str, float | None]) -> None:
    headline = (f"{name} {value:.1f}" for name, value in scores.items() if name.endswith(("/AP", "/AP50")))
    print(f"= {label}:", *headline, sep="  ", flush=True)


def run(name: str, folder: Path, options: argparse.Namespace) -> None:
    trial, source = TRIALS[name], Path(os.environ["MEMDET_TEST_DATA"], name)
    (size, length), unit = (trial.long, "epochs") if options.long else (trial.short, "max_iter")
    overrides = [f"train.image_size={size}", f"train.{unit}={length}", "train.eval_period=0", *options.set]
    cost = measure(["--preset", "vitdet_s", "--data", str(source), *overrides], folder)
    goal = f"; the goal is {trial.goal}" if options.long else ""
    print(f"= {name}: {cost['seconds'] / 60:.1f} minutes, {cost['ram_gib']:.2f} GiB of RAM{goal}")
    splits = trial.splits if options.test else ("val",)
    for split in splits:
        command = [sys.executable, "-m", "memdet", "eval", str(folder), "--split", split, "--json"]
        show(f"{name}, memdet, {split}", json.loads(subprocess.check_output(command)))
    data = prepare_data(source)
    if options.peer and not data.has_masks:
        peer = Detr(PresetJob(resolve(Selection("vitdet_s", overrides=overrides), data=data)))
        steps = peer.train(cost["seconds"])
        for split in splits:
            show(f"{name}, DETR after {steps} steps, {split}", peer.scores(data.splits[split]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", default=list(TRIALS), metavar="DATASET", help=", ".join(TRIALS))
    parser.add_argument("--test", action="store_true", help="also score the test splits; choose on val alone")
    parser.add_argument("--long", action="store_true", help="larger inputs and more steps")
    parser.add_argument("--peer", action="store_true", help="also train DETR on the sets of boxes")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    if unknown := set(options.datasets) - set(TRIALS):
        parser.error(f"there is no dataset called {min(unknown)}; choose from {', '.join(TRIALS)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.datasets:
            run(name, Path(options.keep or scratch, name), options)


if __name__ == "__main__":
    main()
