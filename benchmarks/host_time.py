"""What a training step asks of the host: launches, waits and CPU time, on a simulated card that computes nothing.

`speed.py launches` runs this file once for each side, since the card must be installed before torch is imported. Each
side takes the steps of a real `memdet.train`, with the preset's own settings but for those that it prints.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, cast
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
PEERS = {"vitdet_s": None, "rfdetr_nano": "rfdetr", "detr_r50": "transformers", "yolos_small": "transformers"}
COUNTED_STEPS = 40
# memdet captures a graph and then checks it, for each of up to 21 shapes. The other sides have nothing to wait for.
FIRST_COUNTED_STEP = {"memdet": 150, "other": 5}
# Values play no part here, but a preset freezes blocks only where it has pretrained weights.
WEIGHTS = {"vitdet_s": "backbone", "rfdetr_nano": "none", "detr_r50": "coco", "yolos_small": "none"}
# The process then does only the step's work. And `auto` would choose ViTDet's attention by the card's own time.
CHANGED = ["dataloader.train.num_workers=0", "train.eval_period=0", "train.attention=triton"]
# One pass, as in the package's own default and in release 0.2.0.
CHANGED_IN = {"rfdetr_nano": ["dataloader.train.total_batch_size=4"]}


class EnoughStepsError(Exception):
    pass


def compare_sides(card: str, against: Path | None, overrides: Sequence[str]) -> None:
    print(f"A step on bccd, on a simulated RTX {card}: the mean of {COUNTED_STEPS} steps, once the run has settled.")
    print(f"Changed from the presets: {' '.join([*CHANGED, *overrides])}, and random weights for RF-DETR and YOLOS.")
    print("RF-DETR takes 4 images a step. The rfdetr package's matching on the card is left out, in its favour.")
    for preset, peer in PEERS.items():
        sides: dict[str, tuple[str, Path, list[str]]] = {"memdet": ("memdet", ROOT, [])}
        sides["memdet, train.cuda_graphs=False"] = "other", ROOT, ["train.cuda_graphs=False"]
        if against:
            sides[f"memdet in {against}"] = "other", against, []
        if peer and find_spec(peer):
            sides[peer] = peer, ROOT, []
        own_ms = None
        for name, (side, checkout, changes) in sides.items():
            command = [sys.executable, __file__, card, preset, side, *overrides, *changes]
            path = os.pathsep.join([str(checkout), *filter(None, [os.environ.get("PYTHONPATH")])])
            # With more threads, OpenMP's idle spinning after each large copy would count as CPU time.
            printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"})
            launches, waits, host_ms = json.loads(printed)
            own_ms = own_ms or host_ms
            counts = f"{launches:,.0f} launches, {waits:.1f} waits"
            print(f"  {preset}, {name}: {counts}, {host_ms:.1f} ms ({host_ms / own_ms:.2f} times)", flush=True)


def costs_of_steps(card: Any, preset: str, side: str, overrides: Sequence[str]) -> list[tuple[int, int, float]]:
    """Return each counted step's launches, waits and milliseconds. A peer gets the images of memdet's steps."""
    import memdet
    from memdet.engine.step import TrainStep

    real_step = TrainStep.__call__
    prepare_peer = None
    first = FIRST_COUNTED_STEP.get(side, FIRST_COUNTED_STEP["other"])
    costs: list[tuple[int, int, float]] = []

    @contextmanager
    def counted() -> Iterator[None]:
        launches, waits, seconds = card.launches, card.waits.total(), time.process_time()
        yield
        costs.append((card.launches - launches, card.waits.total() - waits, 1000 * (time.process_time() - seconds)))

    def watched_step(train_step: TrainStep, samples: Sequence[Any], *rest: Any) -> Any:
        nonlocal prepare_peer
        if len(costs) == first + COUNTED_STEPS:
            raise EnoughStepsError
        if side in FIRST_COUNTED_STEP:
            with counted():
                return real_step(train_step, samples, *rest)
        prepare_peer = prepare_peer or peer_stepper(side, preset, train_step)
        take_step = prepare_peer(samples)
        with counted():
            take_step()
        return real_step(train_step, samples, *rest)

    data, settings = Path(os.environ["MEMDET_TEST_DATA"], "bccd"), [*CHANGED, *CHANGED_IN.get(preset, []), *overrides]
    with (
        tempfile.TemporaryDirectory() as run,
        patch.object(TrainStep, "__call__", watched_step),
        suppress(EnoughStepsError),
    ):
        memdet.train(preset, data=data, weights=WEIGHTS[preset], output=run, overrides=settings)
    return costs[first:]


def peer_stepper(peer: str, preset: str, ours: Any) -> Callable[[Sequence[Any]], Callable[[], None]]:
    """Return a function that does a loader's work on some samples, and returns the peer's step on them."""
    from copy import deepcopy

    import torch
    import transformers
    from rfdetr_peer import Package, without_solver
    from transformers_peer import processed

    from memdet.models.exporting import exporter_for

    if peer == "rfdetr":  # it matches on the card, which here has no values
        patch("rfdetr.models._assignment._solve_to_indices", without_solver).start()
    device = ours.model.device
    model: Any = Package(preset, ours.model.spec.num_classes) if peer == "rfdetr" else deepcopy(ours.model.network)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), fused=True)

    def prepare(samples: Sequence[Any]) -> Callable[[], None]:
        if peer == "transformers":
            batch = processed(getattr(transformers, cast(Any, exporter_for(ours.model)).processor)(), samples, device)

        def step() -> None:
            optimizer.zero_grad()
            with ours.target.autocast(device, cache=True):
                if peer == "transformers":
                    loss = model(**batch).loss
                else:
                    loss = torch.stack(list(model.losses(samples, [], None).values())).sum()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), ours.clip_grad_norm)
            optimizer.step()

        return step

    return prepare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card")
    parser.add_argument("preset", choices=PEERS)
    parser.add_argument("side", choices=[*FIRST_COUNTED_STEP, "rfdetr", "transformers"])
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    sys.path.append(str(ROOT / "tests"))
    import simulated_card

    card = simulated_card.install(options.card, dry=True)
    with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
        costs = costs_of_steps(card, options.preset, options.side, options.overrides)
    if faults := card.faults():
        raise SystemExit("\n".join(faults))
    print(json.dumps([fmean(column) for column in zip(*costs, strict=True)]))


if __name__ == "__main__":
    main()
