"""memdet and a peer in turn, with the same weights, images, precision and total batch.

    python benchmarks/speed.py [PART ...] [--count] [--against CHECKOUT] [KEY=VALUE ...]

`launches` gives the launches, waits and host time of real training steps on a simulated card, for memdet, its peers and
the memdet in CHECKOUT. The other parts (vitdet, inference, yolos, batching, graphs, host, loading) run on this machine.
Each part has its preset's own settings, and prints those that it changes.

A ratio is the peer's time over memdet's. Images come from MEMDET_TEST_DATA; weights are random. `vitdet`, `inference`
and `loading` need detectron2: release 0.6, or its main branch in MEMDET_DETECTRON2_SOURCE. Its mapper needs `shapely`.
Beside each time stand the operators, views aside, and the reads of a device value. On a CPU, --count gives a card's.
Overrides are those of `memdet train`, such as train.device=cpu, train.compile=True or train.image_size=256.
Both sides stay on the device, and the peer gets memdet's micro-batch, so `vitdet` needs a card of 24 GB.
"""

import argparse
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from shutil import which
from typing import Any

import torch
from host_time import compare_sides
from timing import TERA, Comparison, Work, compare, count_only, matmul_rate
from torch import Tensor, nn
from transformers_peer import processed
from vitdet_peer import checkpointed, import_detectron2, inputs_of, peer_of

from memdet.config.selection import Selection
from memdet.config.settings import Settings
from memdet.config.tiers import load_tier
from memdet.data.datasets.catalog import load_dataset
from memdet.data.loading.loader import train_batches
from memdet.data.transforms import ScaleJitter
from memdet.devices import choose_device, training_target
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.execution import DeviceProfile, Execution, MemorySettings
from memdet.jobs.build import open_job
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.memory.cards import find_card
from memdet.planner.costs import Costs
from memdet.planner.tiers import settings_of
from memdet.structures import Sample

COUNTED_CARD = "RTX 3060"
JITTERED_STEPS = 4
STEP_GOALS = {"cpu": (1.4, 1.7), "cuda": (2, 2.5)}  # with neither side recomputing, and at 12 GB settings
HOST_GOAL = 0.87  # on a card: at most 15% slower


@dataclass(frozen=True)
class Ours:
    """A preset, built as training builds it."""

    job: PresetJob
    model: Any
    train_step: TrainStep
    seeds: Iterator[int] = field(default_factory=count)

    @classmethod
    def of(cls, preset: str, data: str, options: argparse.Namespace, *changes: str) -> "Ours":
        overrides = [*changes, *options.overrides]
        print(f"{preset} on {data}" + (f", with {' '.join(overrides)}" if overrides else ", as the preset has it"))
        selection = Selection(preset, data=Path(os.environ["MEMDET_TEST_DATA"], data), overrides=overrides)
        job = open_job(resolve(selection, "train"))
        assert isinstance(job, PresetJob)
        torch.manual_seed(0)
        model = job.build_model().to(options.device)
        target = target_of(job.settings, options)
        target = target if options.count else model.checked_target(target)
        state, offload_gradients = job.settings.optimizer_state or "fp32", bool(job.settings.offload_gradients)
        optimizer = build_optimizer(job.config.optimizer, model, state, offload_gradients=offload_gradients)
        return cls(job, model, TrainStep.of(model, optimizer, target, job.settings.clip_grad_norm))

    def first_steps(self, count: int) -> list[list[Sample]]:
        """Return the images of a run's first steps, as its own loader and augmentation give them."""
        with closing(self.job.batches(0, torch.device("cpu"))) as steps:
            return list(islice(steps, count))

    def steps(self, steps: Sequence[Sequence[Sample]], memory: MemorySettings) -> None:
        for samples in steps:
            self.step(samples, memory)

    def step(self, samples: Sequence[Sample], memory: MemorySettings) -> None:
        samples = [replace(sample, seed=next(self.seeds)) for sample in samples]  # or drop path would never vary
        self.train_step.accumulate(samples, self.model.normalisers(samples), memory)
        self.train_step.update()

    def stepper_for(self, peer: nn.Module) -> Callable[[Iterable[Callable[[], Tensor]]], None]:
        """Return a plain optimizer step for the peer, with fused AdamW. It takes one loss function for each pass."""
        optimizer = torch.optim.AdamW(peer.parameters(), self.job.config.optimizer.lr, fused=True)
        scaler = deepcopy(self.train_step.scaler)

        def step(passes: Iterable[Callable[[], Tensor]]) -> None:
            optimizer.zero_grad()
            for loss_of_pass in passes:
                with self.train_step.target.autocast(self.model.device, cache=True):
                    loss = loss_of_pass()
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if self.train_step.clip_grad_norm:
                nn.utils.clip_grad_norm_(peer.parameters(), self.train_step.clip_grad_norm)
            scaler.step(optimizer)
            scaler.update()

        return step


def target_of(settings: Settings, options: argparse.Namespace) -> DeviceProfile:
    if options.count:
        card = find_card(COUNTED_CARD)
        assert card is not None
        return replace(card.target(), attention=settings.attention)
    target = training_target(options.device, settings.amp, settings.amp_dtype, settings.attention)
    return replace(target, compiled=settings.compile)


def vitdet_pair(options: argparse.Namespace) -> tuple[Ours, Any, list[Sample]]:
    print(f"The peer is {import_detectron2()}.")
    ours = Ours.of("vitdet_b", "bottles", options)
    images = options.batch_size or (8 if ours.train_step.target.device == "cuda" else 1)
    print(f"Changed: a step has {images} whole images, without jitter, so that the peer can be given their polygons.")
    resize = ScaleJitter(ours.model.spec.image_size, 1, 1, horizontal_flip=False)
    records = ours.job.data.splits["train"]
    with closing(train_batches(records, resize, total_batch_size=images, seed=0, masks=True, num_workers=0)) as steps:
        return ours, peer_of(ours.model), next(steps)


def batch_size(images: int | None) -> list[str]:
    return [f"dataloader.train.total_batch_size={images}"] if images else []


def vitdet(options: argparse.Namespace) -> list[Comparison]:
    ours, peer, samples = vitdet_pair(options)
    from detectron2.utils.events import EventStorage

    step, inputs = ours.stepper_for(peer), inputs_of(samples, ours.job.data.splits["train"])

    def loss(part: list[dict[str, Any]]) -> Tensor:
        with EventStorage():
            return torch.stack(list(peer(part).values())).sum() * len(part) / len(inputs)

    def peer_step(size: int) -> None:
        step(partial(loss, inputs[start : start + size]) for start in range(0, len(inputs), size))

    tier = settings_of(load_tier(12).presets["vitdet_b"], Costs(ours.job, ours.train_step.target))

    def peer_step_at_12gb() -> None:
        with checkpointed(peer):
            peer_step(tier.micro_batch_size)

    plain = at_12gb = Work("memdet", partial(ours.step, samples, MemorySettings()))
    if tier.recomputed or min(tier.micro_batch_size, len(samples)) > 1:
        at_12gb = Work("memdet, 12 GB settings", partial(ours.step, samples, tier))
    name, goals = f"ViTDet-B step, batch {len(samples)}", STEP_GOALS[ours.train_step.target.device]
    return [
        Comparison(f"{name}, neither recomputing", goals[0], plain, Work("peer", partial(peer_step, 1))),
        Comparison(f"{name}, 12 GB settings", goals[1], at_12gb, Work("peer, checkpointed", peer_step_at_12gb)),
    ]


def inference(options: argparse.Namespace) -> list[Comparison]:
    ours, peer, samples = vitdet_pair(options)
    model, target, image = ours.model.eval(), ours.train_step.target, samples[0].image

    def our_scores() -> Tensor:
        with target.autocast(model.device):
            return model.detect([image], Execution(target))[0].scores

    @torch.no_grad()
    def peer_scores() -> Tensor:
        with target.autocast(model.device, cache=True):
            return peer.eval().inference([{"image": image}], do_postprocess=False)[0].scores

    if not options.count:
        found, expected = our_scores(), peer_scores()
        apart = max(abs(a - b) for a, b in zip(found.tolist(), expected.tolist(), strict=False))
        print(f"{len(found)} detections against the peer's {len(expected)}, with scores at most {apart:.1e} apart.")
    return [Comparison("ViTDet-B inference", 1.25, Work("memdet", our_scores), Work("peer", peer_scores))]


def yolos(options: argparse.Namespace) -> list[Comparison]:
    from transformers import YolosImageProcessor

    ours = Ours.of("yolos_small", "bottles", options, *batch_size(options.batch_size))
    (samples,) = ours.first_steps(1)
    peer, batch = deepcopy(ours.model.network), processed(YolosImageProcessor(), samples, ours.model.device)
    peer_step = partial(ours.stepper_for(peer), [lambda: peer(batch["pixel_values"], labels=batch["labels"]).loss])
    own = Work("memdet", partial(ours.step, samples, MemorySettings(len(samples))))
    _, height, width = samples[0].image.shape
    return [
        Comparison(f"YOLOS-small step, {len(samples)} images of {width}x{height}", 1.25, own, Work("peer", peer_step))
    ]


def batching(options: argparse.Namespace) -> list[Comparison]:
    """memdet against itself: what more images add to a small model's step, where the host is the limit."""

    def work(images: int) -> Work:
        ours = Ours.of("vitdet_s", "nuclei", options, *batch_size(images))
        steps = ours.first_steps(JITTERED_STEPS)
        return Work(f"{len(steps)} steps, batch {images}", partial(ours.steps, steps, MemorySettings(images)))

    images = options.batch_size or 8
    return [Comparison(f"vitdet_s step, {images} images against 1", None, work(1), work(images))]


def graphs(options: argparse.Namespace) -> list[Comparison]:
    """memdet against itself: what CUDA graphs gain. It needs a card."""
    comparisons = []
    for preset in ("vitdet_s", "rfdetr_nano", "detr_r50") if options.device.type == "cuda" else ():
        ours = Ours.of(preset, "bccd", options, *batch_size(options.batch_size))
        steps, plain = ours.first_steps(JITTERED_STEPS), MemorySettings(ours.job.settings.total_batch_size)
        replayed = Work(f"{preset}, graphs", partial(ours.steps, steps, replace(plain, cuda_graphs=True)))
        for _ in ("capture", "check"):
            replayed.run()
        without = Work(f"{preset}, no graphs", partial(ours.steps, steps, plain))
        comparisons.append(Comparison(f"{preset}, {len(steps)} steps with graphs and without", None, replayed, without))
    return comparisons


def host(options: argparse.Namespace) -> list[Comparison]:
    """memdet against itself: what it costs to keep AdamW's moments, and then the gradients too, in the host's RAM."""
    on_card = options.device.type == "cuda"
    images = batch_size(options.batch_size or (None if on_card else 1))

    def work(name: str, state: str, gradients: bool = False) -> Work:
        placement = f"train.optimizer_state={state}", f"train.offload_gradients={gradients}"
        ours = Ours.of("vitdet_b", "bottles", options, *placement, *images)
        (samples,) = ours.first_steps(1)
        return Work(f"{name}, batch {len(samples)}", partial(ours.step, samples, MemorySettings()))

    plain = work("fp32 state", "fp32")
    offloaded = work("moments on the host", "host"), work("gradients on the host too", "host", True)
    goal = HOST_GOAL if on_card else None
    return [Comparison(f"ViTDet-B step, {each.name}, against fp32 state", goal, each, plain) for each in offloaded]


def loading(options: argparse.Namespace) -> list[Comparison]:
    import_detectron2()
    from detectron2.data import DatasetMapper
    from detectron2.data import transforms as T

    size, records = 1024, load_dataset(Path(os.environ["MEMDET_TEST_DATA"], "bottles")).splits["train"]
    print("Both sides have the published recipe's augmentation, and not a preset's.")
    jitter = [T.RandomFlip(), T.ResizeScale(0.1, 2.0, size, size), T.FixedSizeCrop((size, size), pad=False)]
    mapper = DatasetMapper(True, augmentations=jitter, image_format="RGB", use_instance_mask=True, recompute_boxes=True)
    dicts = list(records)
    stream = train_batches(
        records, ScaleJitter(size, boxes_from_masks=True), total_batch_size=1, seed=0, masks=True, num_workers=0
    )

    def on_one_core(samples: Callable[[], Iterable[object]]) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        deque(samples(), maxlen=0)
        torch.set_num_threads(threads)

    ours = Work("memdet", partial(on_one_core, lambda: islice(stream, len(dicts))))
    peer = Work("detectron2's mapper", partial(on_one_core, lambda: map(mapper, dicts)))
    return [Comparison(f"Loading and augmenting {len(dicts)} images on one core", 1.5, ours, peer)]


def main() -> None:
    parts = {part.__name__: part for part in (vitdet, inference, yolos, batching, graphs, host, loading)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="PART_OR_OVERRIDE")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-size", type=int, help="by default 8, but 1 for ViTDet on the CPU")
    parser.add_argument("--count", action="store_true", help=f"time nothing, and count as on an {COUNTED_CARD}")
    parser.add_argument("--card", default="4090", help="the simulated card of `launches`")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another release, for `launches`")
    options = parser.parse_intermixed_args()
    options.overrides = [word for word in options.words if "=" in word]
    chosen = [word for word in options.words if "=" not in word]
    if unknown := set(chosen) - {*parts, "launches"}:
        parser.error(f"there is no part called {min(unknown)}; choose from launches, {', '.join(parts)}")
    if "launches" in chosen or (not chosen and not options.count and sys.platform == "linux" and which("g++")):
        compare_sides(options.card, options.against, options.overrides)
        if chosen == ["launches"]:
            return
        chosen = [name for name in chosen if name != "launches"]
    settings = resolve(Selection("vitdet_b", overrides=options.overrides)).settings
    options.device = choose_device("cpu" if options.count else settings.device)
    target = target_of(settings, options)
    if options.count:
        print(f"Counted as on an {COUNTED_CARD}, torch {torch.__version__}, {target.precision}")
        for name in chosen or [name for name in parts if name not in ("graphs", "host", "loading")]:
            count_only(parts[name](options), target)
        return
    limit = matmul_rate(target)
    machine = torch.cuda.get_device_name() if target.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, {target.precision}, matmul rate {limit / TERA:.3g} TFLOP/s")
    for name in chosen or parts:
        compare(parts[name](options), target, options.repeats, limit)


if __name__ == "__main__":
    main()
