"""Real steps under a real limit on live tensors."""

import json
import traceback
from functools import partial

import pytest
import tiny
import torch
from safetensors.torch import load_file

import memdet
from memdet.config import load_preset
from memdet.engine.optimizer import build_optimizer, resident_tensors
from memdet.engine.recovery import Recovery
from memdet.engine.step import TrainStep
from memdet.errors import DoesNotFitError
from memdet.execution import DeviceProfile, MemorySettings
from memdet.memory.limit import MemoryMeter, is_out_of_memory
from memdet.models import FAMILIES

SAMPLES = [tiny.sample(objects, seed=seed) for seed, objects in enumerate((0, 1, 5, 50))]


def recovery_of(kind, memory, limit_bytes=2**40):
    model = tiny.model(kind).double()
    optimizer = build_optimizer(load_preset("vitdet_b").optimizer, model)
    meter = MemoryMeter(model.device, limit_bytes, partial(resident_tensors, model, optimizer))
    return Recovery(TrainStep.of(model, optimizer, DeviceProfile()), memory, meter)


def step(recovery):
    model = recovery.train_step.model
    recovery.accumulate(SAMPLES, model.normalisers(SAMPLES), lambda: "crowd.jpg")
    return [parameter.grad for parameter in model.parameters()]


def peak_of(kind, memory):
    recovery = recovery_of(kind, memory)
    step(recovery)
    return recovery.meter.take_peaks()["peak_memory_bytes"]


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_a_squeezed_step_gives_the_gradient_of_a_free_one(kind, fails_in, monkeypatch, caplog):
    # With everything recomputed the peak lies in backward; with nothing, most of it is reached in forward.
    memory = MemorySettings(4, 99 if fails_in == "backward" else 0)
    peak_bytes, least_bytes = peak_of(kind, memory), peak_of(kind, MemorySettings(1, 99))
    limit_bytes = int(0.97 * peak_bytes) if fails_in == "backward" else (peak_bytes + 2 * least_bytes) // 3
    expected = step(recovery_of(kind, memory))
    failures = []

    def watched(error):
        in_backward = any(frame.name == "backward" for frame in traceback.extract_tb(error.__traceback__))
        failures.append("backward" if in_backward else "forward")
        return is_out_of_memory(error)

    monkeypatch.setattr("memdet.engine.recovery.is_out_of_memory", watched)
    squeezed = recovery_of(kind, memory, limit_bytes)

    torch.testing.assert_close(step(squeezed), expected, rtol=1e-9, atol=1e-12)
    step(squeezed)
    assert failures[0] == fails_in
    assert squeezed.memory.micro_batch_size < 4 and len(caplog.messages) == 1


def test_recomputation_comes_after_the_micro_batch_and_then_comes_an_error():
    leanest = peak_of("vitdet", MemorySettings(1, 99))
    recovery = recovery_of("vitdet", MemorySettings(4), leanest)
    step(recovery)
    assert recovery.memory.micro_batch_size == 1 and recovery.memory.recomputed > 0
    with pytest.raises(DoesNotFitError, match=r"(?s)crowd\.jpg.*optimizer_state=host"):
        step(recovery_of("vitdet", MemorySettings(4), int(0.9 * leanest)))


def test_evaluation_recovers_by_releasing_the_gradients(caplog):
    recovery = recovery_of("vitdet", MemorySettings())
    model = recovery.train_step.model
    resident_bytes = sum(tensor.nbytes for tensor in resident_tensors(model, recovery.train_step.optimizer))
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    recovery = recovery_of("vitdet", MemorySettings(), resident_bytes + 100)

    assert recovery.evaluate(lambda: len(torch.empty(gradient_bytes, dtype=torch.uint8))) == gradient_bytes
    assert len(caplog.messages) == 1 and all(
        parameter.grad is not None for parameter in recovery.train_step.model.parameters()
    )
    with pytest.raises(DoesNotFitError):
        recovery.evaluate(lambda: torch.empty(2 * gradient_bytes, dtype=torch.uint8))


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_squeezed_run_ends_with_the_weights_of_a_free_one(kind, tmp_path):
    data = tiny.scenes(tmp_path / "data")

    def run(name, limit):
        overrides = {"train.memory_limit": limit, "train.checkpointing": "none", "train.optimizer_state": "fp32"}
        overrides |= (
            {"model.square_pad": True, "model.max_detections": 10} if kind == "vitdet" else {"train.image_size": 256}
        )
        folder = memdet.train(
            **tiny.selection(kind, data, tmp_path / name, overrides, batch_size=6, micro_batch=6)
        ).folder
        lines = map(json.loads, (folder / "metrics.json").read_text(encoding="utf-8").splitlines())
        return load_file(folder / "model_final.safetensors"), [line for line in lines if "total_loss" in line]

    torch.set_default_dtype(torch.float64)
    try:
        expected, free = run("free", "64GiB")
        limit_bytes = max(line["peak_memory_bytes"] for line in free) * 2 // 3
        found, squeezed = run("squeezed", limit_bytes)
    finally:
        torch.set_default_dtype(torch.float32)

    assert free[-1]["micro_batch_size"] == 6 > squeezed[-1]["micro_batch_size"]
    assert all(line["peak_memory_bytes"] <= limit_bytes for line in squeezed)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)
