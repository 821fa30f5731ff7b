"""memdet and a peer timed in turn on this machine, with the same weights, images, precision and total batch."""

import argparse
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from peer_steps import PlainStep, detectron2_passes
from timing import TERA, Comparison, Work, compare, matmul_rate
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
from memdet.planner.costs import Costs
from memdet.planner.tiers import settings_of
from memdet.structures import Sample

JITTERED_STEPS = 4
CARD_BATCH_SIZE = 8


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
        print(f"{preset} on {data}, with {' '.join(overrides) or 'its own settings'}")
        selection = Selection(preset, data=Path(os.environ["MEMDET_TEST_DATA"], data), overrides=overrides)
        job = open_job(resolve(selection, "train"))
        assert isinstance(job, PresetJob)
        settings = job.settings
        torch.manual_seed(0)
        model = job.build_model().to(options.device)
        target = model.checked_target(_target_of(settings, options.device))
        state = settings.optimizer_state or "fp32"
        offload_gradients = bool(settings.offload_gradients)
        optimizer = build_optimizer(job.config.optimizer, model, state, offload_gradients=offload_gradients)
        return cls(job, model, TrainStep.of(model, optimizer, target, settings.clip_grad_norm))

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

    def plain_step_for(self, peer: nn.Module) -> PlainStep:
        return PlainStep(peer, self.train_step.target, self.train_step.clip_grad_norm)


def run_parts(names: Sequence[str], options: argparse.Namespace) -> None:
    settings = resolve(Selection("vitdet_b", overrides=options.overrides)).settings
    options.device = choose_device(settings.device)
    target = _target_of(settings, options.device)
    limit = matmul_rate(target)
    machine = torch.cuda.get_device_name() if target.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, {target.precision}, matmul rate {limit / TERA:.3g} TFLOP/s")
    for name in names:
        compare(PARTS[name](options), target, options.repeats, limit)


def _target_of(settings: Settings, device: torch.device) -> DeviceProfile:
    target = training_target(device, settings.amp, settings.amp_dtype, settings.attention)
    return replace(target, compiled=settings.compile)


def _batch_size(images: int | None) -> list[str]:
    """Return the override for a total batch, or none to keep the preset's."""
    if images is None:
        return []
    return [f"dataloader.train.total_batch_size={images}"]


def _vitdet_pair(options: argparse.Namespace) -> tuple[Ours, Any, list[Sample]]:
    print(f"The peer is {import_detectron2()}.")
    ours = Ours.of("vitdet_b", "bottles", options)
    usual_images = CARD_BATCH_SIZE if options.device.type == "cuda" else 1
    images = options.batch_size or usual_images
    print(f"Changed: a step has {images} whole images, without jitter, so that the peer can be given their polygons.")
    resize = ScaleJitter(ours.model.spec.image_size, 1, 1, horizontal_flip=False)
    records = ours.job.data.splits["train"]
    with closing(train_batches(records, resize, total_batch_size=images, seed=0, masks=True, num_workers=0)) as steps:
        return ours, peer_of(ours.model), next(steps)


def vitdet(options: argparse.Namespace) -> list[Comparison]:
    """ViTDet-B's step against detectron2's: with neither recomputing, and as each would run in 12 GB."""
    ours, peer, samples = _vitdet_pair(options)
    step = ours.plain_step_for(peer)
    inputs = inputs_of(samples, ours.job.data.splits["train"])
    tier = settings_of(load_tier(12).presets["vitdet_b"], Costs(ours.job, ours.train_step.target))

    def peer_step() -> None:
        step(detectron2_passes(peer, inputs, 1))

    def peer_step_at_12gb() -> None:
        with checkpointed(peer):
            step(detectron2_passes(peer, inputs, tier.micro_batch_size))

    plain = Work("memdet", partial(ours.step, samples, MemorySettings()))
    at_12gb = plain
    if tier.recomputed or min(tier.micro_batch_size, len(samples)) > 1:
        at_12gb = Work("memdet, 12 GB settings", partial(ours.step, samples, tier))
    name = f"ViTDet-B step, batch {len(samples)}"
    return [
        Comparison(f"{name}, neither recomputing", plain, Work("peer", peer_step)),
        Comparison(f"{name}, 12 GB settings", at_12gb, Work("peer, checkpointed", peer_step_at_12gb)),
    ]


def inference(options: argparse.Namespace) -> list[Comparison]:
    """ViTDet-B's detection of one image against detectron2's."""
    ours, peer, samples = _vitdet_pair(options)
    model = ours.model.eval()
    target = ours.train_step.target
    image = samples[0].image

    def our_scores() -> Tensor:
        with target.autocast(model.device):
            return model.detect([image], Execution(target))[0].scores

    @torch.no_grad()
    def peer_scores() -> Tensor:
        with target.autocast(model.device, cache=True):
            return peer.eval().inference([{"image": image}], do_postprocess=False)[0].scores

    found = our_scores().tolist()
    expected = peer_scores().tolist()
    apart = max(abs(own - theirs) for own, theirs in zip(found, expected, strict=False))
    print(f"{len(found)} detections against the peer's {len(expected)}, with scores at most {apart:.1e} apart.")
    return [Comparison("ViTDet-B inference", Work("memdet", our_scores), Work("peer", peer_scores))]


def yolos(options: argparse.Namespace) -> list[Comparison]:
    """YOLOS-small's step against transformers' own."""
    from transformers import YolosImageProcessor

    ours = Ours.of("yolos_small", "bottles", options, *_batch_size(options.batch_size))
    (samples,) = ours.first_steps(1)
    peer = deepcopy(ours.model.network)
    batch = processed(YolosImageProcessor(), samples, ours.model.device)
    peer_step = partial(ours.plain_step_for(peer), [lambda: peer(batch["pixel_values"], labels=batch["labels"]).loss])
    own = Work("memdet", partial(ours.step, samples, MemorySettings(len(samples))))
    _, height, width = samples[0].image.shape
    return [Comparison(f"YOLOS-small step, {len(samples)} images of {width}x{height}", own, Work("peer", peer_step))]


def batching(options: argparse.Namespace) -> list[Comparison]:
    """memdet against itself: what more images add to a small model's step, where the host is the limit."""

    def work(images: int) -> Work:
        ours = Ours.of("vitdet_s", "nuclei", options, *_batch_size(images))
        steps = ours.first_steps(JITTERED_STEPS)
        return Work(f"{len(steps)} steps, batch {images}", partial(ours.steps, steps, MemorySettings(images)))

    images = options.batch_size or CARD_BATCH_SIZE
    return [Comparison(f"vitdet_s step, {images} images against 1", work(1), work(images))]


def graphs(options: argparse.Namespace) -> list[Comparison]:
    """memdet against itself: what CUDA graphs gain. It needs a card."""
    if options.device.type != "cuda":
        return []
    comparisons = []
    for preset in ("vitdet_s", "rfdetr_nano", "detr_r50"):
        ours = Ours.of(preset, "bccd", options, *_batch_size(options.batch_size))
        steps = ours.first_steps(JITTERED_STEPS)
        plain = MemorySettings(ours.job.settings.total_batch_size)
        replayed = Work(f"{preset}, graphs", partial(ours.steps, steps, replace(plain, cuda_graphs=True)))
        for _ in ("capture", "check"):
            replayed.run()
        without = Work(f"{preset}, no graphs", partial(ours.steps, steps, plain))
        comparisons.append(Comparison(f"{preset}, {len(steps)} steps with graphs and without", replayed, without))
    return comparisons


def host(options: argparse.Namespace) -> list[Comparison]:
    """memdet against itself: what it costs to keep AdamW's moments, and then the gradients too, in RAM."""
    images = options.batch_size
    if images is None and options.device.type == "cpu":
        images = 1

    def work(name: str, state: str, gradients: bool = False) -> Work:
        placement = f"train.optimizer_state={state}", f"train.offload_gradients={gradients}"
        ours = Ours.of("vitdet_b", "bottles", options, *placement, *_batch_size(images))
        (samples,) = ours.first_steps(1)
        return Work(f"{name}, batch {len(samples)}", partial(ours.step, samples, MemorySettings()))

    plain = work("fp32 state", "fp32")
    offloaded = work("moments in RAM", "host"), work("gradients in RAM too", "host", gradients=True)
    return [Comparison(f"ViTDet-B step, {each.name}, against fp32 state", each, plain) for each in offloaded]


def loading(options: argparse.Namespace) -> list[Comparison]:
    """memdet's loader against detectron2's mapper, on one core."""
    import_detectron2()
    from detectron2.data import DatasetMapper
    from detectron2.data import transforms as T

    size = 1024
    records = load_dataset(Path(os.environ["MEMDET_TEST_DATA"], "bottles")).splits["train"]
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
        deque(samples(), maxlen=0)  # which runs through them, and keeps none
        torch.set_num_threads(threads)

    ours = Work("memdet", partial(on_one_core, lambda: islice(stream, len(dicts))))
    peer = Work("detectron2's mapper", partial(on_one_core, lambda: map(mapper, dicts)))
    return [Comparison(f"Loading and augmenting {len(dicts)} images on one core", ours, peer)]


PARTS = {part.__name__: part for part in (vitdet, inference, yolos, batching, graphs, host, loading)}
