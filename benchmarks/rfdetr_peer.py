"""RF-DETR against the `rfdetr` package (pip install rfdetr): a step's time, its operators, and its predicted memory.

    python benchmarks/rfdetr_peer.py speed [--preset rfdetr_nano] [--device cuda]
    python benchmarks/rfdetr_peer.py memory [--preset rfdetr_large] [--objects 1000] [--gpu 6]

The package's network and criterion run in memdet's step, so both sides have the same weights, images and optimizer.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from timing import seconds_of
from torch import Tensor

from memdet.config.selection import Selection
from memdet.devices import choose_device, training_target
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.execution import Execution, MemorySettings
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.memory.cards import find_card
from memdet.models.inputs import normalised_batch, upload
from memdet.models.protocol import Trainable
from memdet.models.set_prediction.targets import Targets
from memdet.planner.costs import Costs
from memdet.planner.tiers import tune
from memdet.structures import Sample
from memdet.units import format_size

CLIP_GRAD_NORM = 0.1


def package_config(preset: str) -> Any:
    """Return the package's config class for a preset: RFDETRSegNanoConfig for rfdetr_seg_nano."""
    from rfdetr import config

    words = preset.split("_")[1:]
    return getattr(config, f"RFDETR{''.join(word.title() for word in words)}Config")


class Package(Trainable):
    """The package's model for a preset. `changes` are fields of its config."""

    def __init__(self, preset: str, classes: int, **changes: Any) -> None:
        from rfdetr.config import SegmentationTrainConfig, TrainConfig
        from rfdetr.models.lwdetr import build_criterion_from_config, build_model_from_config

        super().__init__()
        settings = package_config(preset)(num_classes=classes - 1, device="cpu", **changes)  # it adds a class itself
        self.has_masks = settings.segmentation_head
        recipe = SegmentationTrainConfig if self.has_masks else TrainConfig
        self.network = build_model_from_config(settings)
        self.criterion, _ = build_criterion_from_config(settings, recipe(dataset_dir=".", output_dir="."))

    def outputs_and_terms(self, samples: Sequence[Sample]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the network's outputs, and each weighted term of the loss."""
        like = next(self.parameters())
        outputs = self.network(normalised_batch([sample.image for sample in samples], samples[0].size, like))

        padded = Targets.of(samples, like)
        targets = []
        for index, (sample, count) in enumerate(zip(samples, padded.counts, strict=True)):
            target = {"labels": padded.classes[index, :count], "boxes": padded.boxes[index, :count]}
            if self.has_masks:
                target["masks"] = upload(_bitmaps(sample), like.device)
            targets.append(target)

        terms = self.criterion(outputs, targets)
        return outputs, {name: weight * terms[name] for name, weight in self.criterion.weight_dict.items()}

    def losses(self, samples: Sequence[Any], normalisers: Sequence[float], execution: Execution) -> dict[str, Tensor]:
        _, terms = self.outputs_and_terms(samples)
        return terms

    def recomputable(self) -> list[str]:
        return []

    def batch_key(self, sample: Sample) -> tuple[int, ...]:
        return sample.size

    def normalisers(self, samples: Sequence[Any]) -> list[float]:
        return []

    def depth_of(self, parameter_name: str) -> None:
        return None

    def no_weight_decay(self) -> set[str]:
        return set()


class PackageJob(PresetJob):
    def build_model(self) -> Any:
        model = self.config.model
        return Package(self.name, model.num_classes, num_queries=model.queries, num_select=model.queries)

    def worst_evaluation(self, model: Trainable, execution: Execution) -> None:
        """Only its training is compared."""


def _bitmaps(sample: Sample) -> Tensor:
    """Return the masks as the package's loader does, (N, H, W) bool."""
    bitmaps = np.zeros((len(sample.instances), *sample.size), np.bool_)
    for bitmap, crop in zip(bitmaps, sample.instances.mask_crops, strict=True):
        if crop is not None:
            left, top, right, bottom = crop.box
            bitmap[top:bottom, left:right] = crop.pixels
    return torch.from_numpy(bitmaps)


def without_solver(costs: Tensor, matches: int) -> tuple[Tensor, Tensor]:
    """Stand in for the package's solver, which runs on the card, where a simulated one may have no values."""
    costs[:, 0].cpu()  # the one transfer of the real solver's result
    places = torch.arange(matches).expand(len(costs), -1)
    return places, places


def jobs_of(preset: str, objects: int, overrides: dict[str, Any]) -> dict[str, PresetJob]:
    selection = Selection(preset, overrides=overrides)
    return {
        "memdet": PresetJob(resolve(selection), objects),
        "rfdetr": PackageJob(resolve(selection), objects),
    }


def speed(arguments: argparse.Namespace) -> None:
    """On a CPU the times are this process's CPU time on one thread, which other work on the machine disturbs least."""
    device = choose_device(arguments.device)
    torch.set_num_threads(1)
    jobs = jobs_of(arguments.preset, arguments.objects, {"dataloader.train.augmentation.size_steps": 0})
    settings = jobs["memdet"].settings
    target = training_target(device, settings.amp, settings.amp_dtype)
    samples = jobs["memdet"].worst_samples(arguments.batch)
    for sample in samples:
        sample.image.random_(256)

    models: dict[str, Any] = {name: job.build_model().to(device) for name, job in jobs.items()}
    models["rfdetr"].network.load_state_dict(models["memdet"].state_dict(), strict=False)
    steps = {}
    for name, model in models.items():
        optimizer = build_optimizer(jobs[name].config.optimizer, model)
        steps[name] = TrainStep.of(model, optimizer, target, CLIP_GRAD_NORM)

    def take(step: TrainStep) -> None:
        step.accumulate(samples, step.normalisers(samples), MemorySettings(arguments.batch))
        step.update()

    def seconds(step: TrainStep) -> float:
        started = time.process_time()
        elapsed = seconds_of(partial(take, step), target)
        if device.type == "cuda":
            return elapsed
        return time.process_time() - started

    for step in steps.values():  # to warm up
        take(step)

    ours, theirs = [], []
    for _ in range(arguments.repeats):
        ours.append(seconds(steps["memdet"]))
        theirs.append(seconds(steps["rfdetr"]))
    ratios = ", ".join(f"{peer / own:.2f}" for own, peer in zip(ours, theirs, strict=True))
    print(f"memdet {statistics.median(ours):.3g} s, rfdetr {statistics.median(theirs):.3g} s")
    print(f"Its time over ours, in each turn: {ratios}")


def memory(arguments: argparse.Namespace) -> None:
    """Both sides keep the average of the weights on the card, as the package does."""
    card = find_card(arguments.gpu)
    assert card is not None
    for name, job in jobs_of(arguments.preset, arguments.objects, {"train.ema.device": "cuda"}).items():
        costs = Costs(job, card.target())
        if name == "memdet":
            print(f"memdet's plan for {format_size(card.budget_bytes)}: {tune(costs, card.budget_bytes)}", flush=True)
        footprint = costs.footprint(MemorySettings(arguments.batch), mixed=False)
        allocated = format_size(footprint.peak_allocated_bytes)
        reserved = format_size(footprint.peak_reserved_bytes)
        print(f"{name}, {arguments.batch} in a pass: {allocated} allocated, {reserved} reserved", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--preset", default="rfdetr_nano")
    parser.add_argument("--objects", type=int, default=20, help="the objects in each image")
    parser.add_argument("--batch", type=int, default=4, help="the images in a pass")
    parser.add_argument("--repeats", type=int, default=5, help="the steps that each side takes, for `speed`")
    parser.add_argument("--device", default="auto", help="where `speed` runs")
    parser.add_argument("--gpu", default="6", help="the card that `memory` plans for")
    arguments = parser.parse_args()
    if arguments.what == "speed":
        speed(arguments)
    else:
        memory(arguments)


if __name__ == "__main__":
    main()
