"""Training on a card, against the same run on the CPU."""

import gc
import math

import pytest
import tiny
import torch
from cuda_runs import FP32, ON_THE_CPU, STEPS, in_half_precision, log_of, steps_of
from run_checks import weights

import memdet
from memdet.config.selection import Selection
from memdet.devices import training_target
from memdet.execution import MemorySettings
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.models import FAMILIES
from memdet.planner.measure import measure
from memdet.units import GIB

pytestmark = pytest.mark.cuda
TWO_STEPS = {"train.max_iter": 2}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_fp32_gives_the_losses_and_gradients_of_the_cpu(kind, trained):
    on_card, on_cpu = (steps_of(trained(kind, place | TWO_STEPS)) for place in (FP32, ON_THE_CPU))
    assert len(on_card) == 2
    for step, expected in zip(on_card, on_cpu, strict=True):
        assert step["total_loss"] == pytest.approx(expected["total_loss"], rel=0.01)
        assert step["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.03)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("precision", STEPS)
def test_half_precision_trains_as_fp32_does(kind, precision, trained):
    run = in_half_precision(trained, kind, precision)
    exact = steps_of(trained(kind, ON_THE_CPU | {"train.max_iter": STEPS[precision]}))
    half = steps_of(run)
    assert half[0]["total_loss"] == pytest.approx(exact[0]["total_loss"], rel=0.05)
    assert half[-1]["total_loss"] == pytest.approx(exact[-1]["total_loss"], rel=0.3)
    assert any(0 < (line.get("grad_norm") or 0) < math.inf for line in half)
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    assert f"{precision}, with fp32" in log_of(run)


@pytest.mark.parametrize("kind", ["vitdet", "yolos"])
def test_a_run_that_really_runs_out_of_memory_recovers_with_the_same_gradient(kind, device, selection, without_values):
    # Large enough that the passes outweigh the allocator's segments and cuBLAS's workspaces.
    overrides = FP32 | {"train.image_size": 384, "train.max_iter": 1, "train.micro_batch_size": 4}
    overrides |= {"train.checkpointing": "none", "train.optimizer_state": "fp32", "train.cuda_graphs": False}
    if kind == "yolos":
        overrides |= {"train.image_size": 768, "model.width": 128}
    job = PresetJob(resolve(Selection(**selection(kind, "measured", overrides, batch_size=4))), objects=10)
    target = training_target(device, enabled=False)
    with without_values():
        one, four = (measure(job, target, MemorySettings(size), 1024 * GIB, device) for size in (1, 4))
    spare_bytes = four.peak_allocated_bytes - one.peak_reserved_bytes
    assert spare_bytes > 0, "the images are too small to tell the two micro-batches apart"

    (free,) = steps_of(memdet.train(**selection(kind, "free", overrides, batch_size=4)))
    gc.collect()
    refusals = torch.cuda.memory_stats()["num_ooms"]
    overrides["train.memory_limit"] = one.peak_reserved_bytes + spare_bytes // 3
    run = memdet.train(**selection(kind, "squeezed", overrides, batch_size=4))
    (squeezed,) = steps_of(run)
    assert torch.cuda.memory_stats()["num_ooms"] > refusals
    assert "Memory ran out" in log_of(run)
    assert squeezed["micro_batch_size"] < 4
    assert squeezed["total_loss"] == pytest.approx(free["total_loss"], rel=0.01)
    assert squeezed["grad_norm"] == pytest.approx(free["grad_norm"], rel=0.03)


def test_hours_go_by_timed_steps_and_the_run_shows_its_time_beside_the_prediction(selection):
    chosen = selection("yolos", "run", {"train.max_iter": None, "train.hours": 1e-9}, batch_size=2)
    first = memdet.train(**chosen)
    assert "the run gets 1 of them" in log_of(first) and "predicted time" in log_of(first)
    memdet.train(resume=True, output=first, overrides={"train.max_iter": 3})
    assert "was predicted" in log_of(first)
