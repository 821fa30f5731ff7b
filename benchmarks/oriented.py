"""Oriented boxes against upright ones: what `vitdet_s` learns of the cars in hit-uav, and what a step costs.

    python benchmarks/oriented.py accuracy [--test] [--seeds SEED ...] [--keep FOLDER] [--set KEY=VALUE ...]
    python benchmarks/oriented.py cost

`accuracy` trains the same recipe on the oriented boxes and on their upright hulls, and scores the last weights.
The dataset comes from MEMDET_TEST_DATA. A finished run in the --keep folder is scored without training it again.
`cost` needs no GPU, since its figures are the planner's predictions.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import cast

import memdet
from memdet.planner.plan import Plan
from memdet.units import GIB

RECIPE = [
    "dataloader.dataset.classes=[Car]",
    "model.anchor_size=12",
    "train.image_size=320",
    "train.tile_size=None",
    "dataloader.train.augmentation.vertical_flip=True",  # the views are from above
    "train.max_iter=1200",
    "train.eval_period=0",
]
# The scores that are printed for each kind of run. An oriented run's `bbox` scores are those of its hulls.
KINDS = {
    "oriented": ["obb/AP", "obb/AP50", "obb/AP75", "bbox/AP50"],
    "upright": ["bbox/AP", "bbox/AP50", "bbox/AP75"],
}
CROWD = 2000  # objects in one image or tile
# A preset, a card, and the objects in the densest image.
COST_CASES = [
    ("vitdet_s", "RTX 4090", 100),
    ("vitdet_s", "RTX 3060", 100),
    ("vitdet_b", "RTX 3060", 100),
    ("cascade_vitdet_b", "RTX 3060", 100),
    ("vitdet_s", "6", CROWD),
    ("vitdet_b", "6", CROWD),
]


def trained(kind: str, seed: int, data: Path, folder: Path, overrides: list[str]) -> Path:
    run = folder / f"{kind}-{seed}"
    if not (run / "model_final.safetensors").exists():
        overrides = [*RECIPE, f"model.oriented={kind == 'oriented'}", f"train.seed={seed}", *overrides]
        memdet.train("vitdet_s", data=data, output=run, overrides=overrides)
    return run


def accuracy(options: argparse.Namespace, folder: Path) -> None:
    data = Path(os.environ["MEMDET_TEST_DATA"], "hit-uav")
    splits = ["val", "test"] if options.test else ["val"]
    for kind in options.kinds:
        runs = [trained(kind, seed, data, folder, options.set) for seed in options.seeds]
        for split in splits:
            scores_by_seed = [memdet.evaluate(run, split=split, weights="final") for run in runs]
            for key in KINDS[kind]:
                values = [cast(float, scores[key]) for scores in scores_by_seed]  # every split has cars
                each = ", ".join(f"{value:.1f}" for value in values)
                print(f"= {kind}, {split}: {key} {statistics.mean(values):.1f} ({each})", flush=True)


def plan_of(preset: str, gpu: str, objects: int, oriented: bool) -> Plan:
    # The labels of an oriented dataset have no masks.
    overrides = ["model.masks=False", f"model.oriented={oriented}"]
    return memdet.plan(preset, gpu=gpu, objects=objects, overrides=overrides)


def cost() -> None:
    for preset, gpu, objects in COST_CASES:
        upright = plan_of(preset, gpu, objects, oriented=False)
        oriented = plan_of(preset, gpu, objects, oriented=True)
        print(f"= {preset} on {gpu}, {objects} objects")
        for kind, plan in (("upright", upright), ("oriented", oriented)):
            assert plan.step_seconds is not None
            print(
                f"  {kind}: {'fits' if plan.fits else 'does not fit'}, {plan.peak_reserved_bytes / GIB:.2f} GiB, "
                f"{1000 * plan.step_seconds:.1f} ms, {plan.settings_in_words}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["accuracy", "cost"])
    parser.add_argument("--test", action="store_true", help="also score the test split; choose on val alone")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS), help="the runs to train")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="one run of each kind for each")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for all runs")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    if options.measure == "cost":
        cost()
        return
    with tempfile.TemporaryDirectory() as scratch:
        accuracy(options, Path(options.keep or scratch))


if __name__ == "__main__":
    main()
