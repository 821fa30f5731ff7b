"""The launches and waits of an RF-DETR-Seg step, against the `rfdetr` package's, on a simulated card without values.

    python benchmarks/mask_launches.py [--preset rfdetr_seg_small] [--objects 3 30 100]

Each side takes a step of four images in one pass, with the same optimizer. The package's matching on the card is left
out, in its favour.
"""

import argparse
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

CARD = "4090"
BATCH = 4
WARM_UP_STEPS = 2  # memdet captures its graphs in the first, and checks them in the second


def count_steps(card: Any, preset: str, object_counts: list[int]) -> None:
    import torch
    from rfdetr_peer import CLIP_GRAD_NORM, jobs_of, without_solver

    from memdet.devices import training_target
    from memdet.engine.optimizer import build_optimizer
    from memdet.engine.step import TrainStep
    from memdet.execution import MemorySettings

    device = torch.device("cuda", 0)
    jobs = {
        objects: jobs_of(preset, objects, {"dataloader.train.augmentation.size_steps": 0}) for objects in object_counts
    }
    for side, cuda_graphs in (("memdet", True), ("memdet", False), ("rfdetr", False)):
        job = jobs[object_counts[0]][side]
        model = job.build_model().to(device)
        step = TrainStep.of(
            model, build_optimizer(job.config.optimizer, model), training_target(device), CLIP_GRAD_NORM
        )
        memory = MemorySettings(BATCH, cuda_graphs=cuda_graphs)

        for objects in object_counts:
            samples = jobs[objects][side].worst_samples(BATCH)
            for _ in range(WARM_UP_STEPS + 1):
                launches, waits = card.launches, card.waits.total()
                with patch("rfdetr.models._assignment._solve_to_indices", without_solver):
                    step.accumulate(samples, step.normalisers(samples), memory)
                step.update()
            counts = f"{card.launches - launches:,} launches, {card.waits.total() - waits} waits"
            print(f"{side}, cuda_graphs={cuda_graphs}, {objects} objects in an image: {counts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="rfdetr_seg_small")
    parser.add_argument("--objects", type=int, nargs="+", default=[3, 30, 100], help="the objects in each image")
    options = parser.parse_args()

    # The card must be installed before torch is imported.
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    import simulated_card

    card = simulated_card.install(CARD, dry=True)
    import torch

    # The package scripts its two mask losses. Fusing them would need a compiler, which the card does not simulate.
    with torch.jit.optimized_execution(False):
        count_steps(card, options.preset, options.objects)
    if faults := card.faults():
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
