"""Traces of the training step, against real steps."""

import json
from functools import partial

import pytest
import tiny
import torch
from profiled_steps import profiled_peak_bytes
from torchvision.ops import box_iou

from memdet.engine.optimizer import build_optimizer, resident_tensors
from memdet.engine.step import TrainStep
from memdet.execution import DeviceProfile, Execution, MemorySettings
from memdet.files import cache_folder
from memdet.memory.footprint import Allocation, Recording, replay
from memdet.memory.limit import MemoryMeter
from memdet.planner.costs import Costs
from memdet.planner.tiers import preset_costs
from memdet.structures import CropMasks, Instances, Sample
from memdet.units import MIB


def costs_of(kind, image_size=96, objects=20, **overrides):
    arguments = {"num_classes": 3, **tiny.ARGUMENTS[kind]}
    overrides = {f"model.{name}": value for name, value in arguments.items()} | overrides
    overrides["train.image_size"] = image_size
    return preset_costs(tiny.selection(kind, None, "")["preset"], DeviceProfile(), objects, overrides)


@pytest.mark.parametrize(
    ("kind", "image_size", "memory"),
    [
        ("vitdet", 128, MemorySettings(1)),
        ("vitdet", 256, MemorySettings(2, 2)),
        ("cascade", 192, MemorySettings(3, 99)),
        ("yolos", 768, MemorySettings(4)),
        ("yolos", 384, MemorySettings(4, 99)),
        ("rfdetr", 384, MemorySettings(2, 3)),
        ("detr", 768, MemorySettings(4, 2)),
    ],
)
def test_the_trace_is_within_five_percent_of_the_profiler(kind, image_size, memory):
    costs = costs_of(kind, image_size)
    assert costs.trace(memory).step_bytes == pytest.approx(profiled_peak_bytes(costs.job, memory), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "image_size", "memory"),
    [
        ("vitdet_s", 224, MemorySettings(2, 6)),
        ("yolos_tiny", 512, MemorySettings(2)),
        ("yolos_small", 320, MemorySettings(1, 6)),
    ],
)
def test_presets_are_within_five_percent_of_the_profiler(preset, image_size, memory):
    costs = preset_costs(preset, DeviceProfile(), overrides={"train.image_size": image_size})
    assert costs.trace(memory).step_bytes == pytest.approx(profiled_peak_bytes(costs.job, memory), rel=0.05)


def three_squares(seed):
    boxes = torch.tensor([[4.0, 6, 34, 36], [50, 10, 90, 44], [24, 54, 60, 90]]) + seed
    image, masks = torch.zeros(3, 96, 96, dtype=torch.uint8), []
    for channel, (left, top, right, bottom) in enumerate(boxes.int().tolist()):
        image[channel, top:bottom, left:right] = 255
        masks.append(tiny.MaskCrop(left, top, image[channel, top:bottom, left:right].numpy() > 0))
    return Sample(image, Instances(boxes, torch.arange(3), masks=CropMasks(masks)), seed)


@pytest.mark.slow
def test_a_plan_made_before_training_bounds_an_overfitted_model():
    overrides = {"train.memory_limit": "64GiB", "optimizer.lr": 2e-3, "optimizer.params.backbone_factor": 1.0}
    overrides["model.drop_path"] = 0.0  # the samples keep their seeds, and would drop the same branches every time
    costs, memory = costs_of("vitdet", objects=3, **overrides), MemorySettings(2)
    planned = costs.trace(memory)
    torch.manual_seed(0)
    model, samples = costs.job.build_model(), [three_squares(seed) for seed in range(2)]
    optimizer = build_optimizer(costs.job.config.optimizer, model)
    train_step = TrainStep.of(model, optimizer, DeviceProfile(), 10.0)
    meter = MemoryMeter(model.device, 2**40, partial(resident_tensors, model, optimizer))
    for _ in range(200):
        train_step.accumulate(samples, [2], memory)
        train_step.update()

    with meter:
        train_step.accumulate(samples, [2], memory)
    assert 0.9 * planned.step_bytes < meter.take_peaks()["peak_memory_bytes"] <= planned.step_bytes
    with meter:
        (found,) = model.eval().detect([samples[0].image], Execution())
    confident = found.scores > 0.5
    hits = (box_iou(samples[0].instances.boxes, found.boxes[confident]) > 0.5) & (
        samples[0].instances.classes[:, None] == found.classes[confident]
    )
    assert hits.any(1).all()
    assert meter.take_peaks()["peak_memory_bytes"] <= planned.evaluation_bytes


def test_a_plan_for_a_card_replays_smaller_passes_and_other_shapes_after_the_worst(monkeypatch):
    overrides = {f"model.{name}": value for name, value in tiny.YOLOS.items()} | {"train.image_size": 640}
    costs, shapes = preset_costs("yolos_tiny", DeviceProfile("cuda", (8, 6)), 5, overrides), []
    losses = costs.model.losses
    monkeypatch.setattr(
        costs.model, "losses", lambda s, *rest: shapes.append((len(s), *s[0].image.shape[1:])) or losses(s, *rest)
    )
    worst, mixed = (costs.trace(MemorySettings(3), mixed) for mixed in (False, True))
    assert shapes == [(3, 384, 640), (2, 384, 640), (3, 288, 640), (2, 240, 320)]  # 8 images end with a pass of 2
    assert mixed.peak_allocated_bytes == pytest.approx(worst.peak_allocated_bytes, rel=0.05)
    assert sum(mixed.breakdown.values()) == mixed.peak_reserved_bytes >= worst.peak_reserved_bytes


def test_a_smaller_pass_that_needs_segments_of_its_own_raises_the_reserved_peak():
    def step(*sizes):
        allocations = [Allocation(size, "activations/all") for size in sizes]
        return Recording([(allocation, made) for made in (True, False) for allocation in allocations])

    # Halved, ten tensors of 2 MiB fall into the pool for small requests, which cannot use the 20 MiB that they had.
    found = replay(DeviceProfile("cuda"), Recording(), step(*[2 * MIB] * 10), others=[step(*[MIB] * 10)])
    assert (found.peak_allocated_bytes, found.peak_reserved_bytes) == (20 * MIB, 30 * MIB)


def test_footprints_are_cached_by_all_that_shapes_them(monkeypatch):
    memory = MemorySettings()
    first = costs_of("yolos", objects=7).footprint(memory)
    traced = []
    monkeypatch.setattr(Costs, "trace", lambda *_: traced.append(True) or first)

    assert costs_of("yolos", objects=7).footprint(memory) == first and not traced
    costs_of("yolos", objects=8).footprint(memory)
    costs_of("yolos", 160, objects=7).footprint(memory)
    costs_of("yolos", objects=7, **{"train.freeze_blocks": 1}).footprint(memory)
    assert len(traced) == 3
    for path in (cache_folder() / "plans").iterdir():
        path.write_text(json.dumps({"damaged": True}), encoding="utf-8")
    assert costs_of("yolos", objects=7).footprint(memory) == first and len(traced) == 4


@pytest.mark.parametrize(
    ("preset", "memory"),
    [
        ("vitdet_s", MemorySettings(2)),
        pytest.param("vitdet_b", MemorySettings(2), marks=pytest.mark.slow),
        pytest.param("vitdet_b", MemorySettings(1, 99), marks=pytest.mark.slow),
        pytest.param("vitdet_h", MemorySettings(1, 20), marks=pytest.mark.slow),
    ],
)
def test_a_plan_for_the_folded_form_holds_for_the_triton_kernel(preset, memory, monkeypatch):
    monkeypatch.delattr("memdet.models.vitdet.triton_attention._launch")  # a trace needs no Triton
    folded, triton = (
        preset_costs(preset, DeviceProfile("cuda", (8, 6), precision="bf16", attention=form)).trace(memory)
        for form in ("folded", "triton")
    )
    # A budget bounds what is reserved. With all blocks recomputed, the allocated peaks are within a few MiB either way.
    assert triton.peak_reserved_bytes <= folded.peak_reserved_bytes
    assert 0.7 * folded.flops < triton.flops < folded.flops
