"""RF-DETR against the `rfdetr` package (pip install rfdetr): a step's time, and a crowded step's predicted memory.

    python benchmarks/rfdetr_peer.py speed [--preset rfdetr_nano] [--device cuda]
    python benchmarks/rfdetr_peer.py memory [--preset rfdetr_large] [--objects 1000] [--gpu 6]

The package's network and criterion run in memdet's step, so both sides have the same weights, images and optimizer.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from counting import counts_of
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
from memdet.models.inputs import normalised_batch
from memdet.models.protocol import Trainable
from memdet.models.set_prediction.targets import Targets
from memdet.planner.costs import Costs
from memdet.planner.tiers import tune
from memdet.structures import Sample
from memdet.units import format_size


class Package(Trainable):
    """The package's model for a preset. `changes` are fields of its config."""

    def __init__(self, preset: str, classes: int, **changes: Any) -> None:
        from rfdetr import config
        from rfdetr.models.lwdetr import build_criterion_from_config, build_model_from_config

        super().__init__()
        kind = getattr(config, f"RFDETR{preset.partition('_')[2].title()}Config")
        settings = kind(num_classes=classes - 1, device="cpu", **changes)  # it adds a class of its own
        self.network = build_model_from_config(settings)
        self.criterion = build_criterion_from_config(settings, config.TrainConfig(dataset_dir=".", output_dir="."))[0]

    def outputs_and_terms(self, samples: Sequence[Sample]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        size, like = samples[0].image.shape, next(self.parameters())
        outputs = self.network(normalised_batch([each.image for each in samples], (size[1], size[2]), like))
        objects = Targets.of(samples, like)
        rows = zip(objects.classes, objects.boxes, objects.counts, strict=True)
        terms = self.criterion(outputs, [{"labels": own[:count], "boxes": boxes[:count]} for own, boxes, count in rows])
        return outputs, {name: weight * terms[name] for name, weight in self.criterion.weight_dict.items()}

    def losses(self, samples: Sequence[Any], normalisers: Sequence[float], execution: Execution) -> dict[str, Tensor]:
        return self.outputs_and_terms(samples)[1]

    def recomputable(self) -> list[str]:
        return []

    def batch_key(self, sample: Sample) -> tuple[int, ...]:
        return tuple(sample.image.shape)

    def normalisers(self, samples: Sequence[Any]) -> list[float]:
        return []

    def depth_of(self, parameter_name: str) -> None:
        return None

    def no_weight_decay(self) -> set[str]:
        return set()


class PackageJob(PresetJob):
    def build_model(self) -> Any:
        return Package(self.name, self.config.model.num_classes)

    def worst_evaluation(self, model: Trainable, execution: Execution) -> None:
        """Only its training is compared."""


def jobs_of(arguments: argparse.Namespace, overrides: dict[str, Any]) -> dict[str, PresetJob]:
    kinds = {"memdet": PresetJob, "rfdetr": PackageJob}
    selection = Selection(arguments.preset, overrides=overrides)
    return {name: kind(resolve(selection), arguments.objects) for name, kind in kinds.items()}


def speed(arguments: argparse.Namespace) -> None:
    """On a CPU the times are this process's CPU time on one thread, which other work on the machine disturbs least."""
    device = choose_device(arguments.device)
    torch.set_num_threads(1)
    jobs = jobs_of(arguments, {"dataloader.train.augmentation.size_steps": 0})
    target = training_target(device, jobs["memdet"].settings.amp, jobs["memdet"].settings.amp_dtype)
    samples, models = jobs["memdet"].worst_samples(arguments.batch), [job.build_model() for job in jobs.values()]
    for sample in samples:
        sample.image.random_(256)
    models[1].network.load_state_dict(models[0].state_dict(), strict=False)  # type: ignore[union-attr]
    steps = {
        name: TrainStep.of(model.to(device), build_optimizer(job.config.optimizer, model), target, 0.1)
        for (name, job), model in zip(jobs.items(), models, strict=True)
    }

    def take(step: TrainStep) -> None:
        step.accumulate(samples, step.normalisers(samples), MemorySettings(arguments.batch))
        step.update()

    def seconds(step: TrainStep) -> float:
        started, elapsed = time.process_time(), seconds_of(lambda: take(step), target)
        return elapsed if device.type == "cuda" else time.process_time() - started

    for name, step in steps.items():  # this also warms up
        print(f"{name}: {counts_of(lambda step=step: take(step))}", flush=True)  # type: ignore[misc]
    turns = [[seconds(step) for step in steps.values()] for _ in range(arguments.repeats)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    ratios = ", ".join(f"{peer / own:.2f}" for own, peer in turns)
    print(f"memdet {ours:.3g} s, rfdetr {theirs:.3g} s; its time over ours in each turn: {ratios}")


def memory(arguments: argparse.Namespace) -> None:
    card = find_card(arguments.gpu)
    assert card is not None
    for name, job in jobs_of(arguments, {"train.ema.device": "cuda"}).items():
        costs = Costs(job, card.target())
        if name == "memdet":
            print(f"memdet's plan for {format_size(card.budget_bytes)}: {tune(costs, card.budget_bytes)}", flush=True)
        footprint = costs.footprint(MemorySettings(arguments.batch), mixed=False)
        print(f"{name}, {arguments.batch} in a pass: {format_size(footprint.peak_reserved_bytes)} reserved", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--preset", default="rfdetr_nano")
    parser.add_argument("--objects", type=int, default=20, help="in each image")
    parser.add_argument("--batch", type=int, default=4, help="images in a pass")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--gpu", default="6")
    arguments = parser.parse_args()
    (speed if arguments.what == "speed" else memory)(arguments)


if __name__ == "__main__":
    main()
