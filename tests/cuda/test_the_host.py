"""A card on a host that lacks a compiler or pinned memory, and what the host waits for."""

from functools import partial

import pytest
import tiny
import torch
from cuda_runs import FP32, best_precision, distance, log_of, steps_of
from run_checks import killed_at, metrics
from torch import nn

import memdet
from memdet.config.lazy import LazyCall
from memdet.devices import choose_device
from memdet.engine import step as step_module
from memdet.engine.ema import EMA
from memdet.engine.optimizer import build_optimizer
from memdet.execution import THIS_SYSTEM
from memdet.memory.cards import MARGIN_BYTES, Card
from memdet.models.vitdet import self_check
from memdet.units import GIB, MIB

pytestmark = pytest.mark.cuda
ONE_STEP = FP32 | {"optimizer.lr": 0, "train.max_iter": 1}
# With masks, ViTDet's backward has a product that PyTorch may send to Triton. `eval` and `predict` go through Detector.
EACH_USE_OF_THE_CARD = """
import sys
import memdet
from memdet.cli import main

run, data, *training = sys.argv[1:]
assert main(training) == 0
assert len(list(memdet.Detector.load(run, device="cuda").predict_all(f"{data}/val"))) == 2
assert main(["doctor"]) == 0
"""


def layers(device, count=12):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(count))).to(device)


def test_training_and_prediction_need_no_compiler_and_no_pinned_memory(selection, data, run_on_card, tmp_path):
    overrides = {"train.max_iter": 1, "train.attention": "auto", "train.optimizer_state": "host"}
    keywords = selection("vitdet", "bare", overrides | {"train.ema.enabled": True, "train.ema.device": "cpu"})
    (script := tmp_path / "commands.py").write_text(EACH_USE_OF_THE_CARD, encoding="utf-8")
    no_compiler = {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    arguments = keywords["overrides"]["train.output_dir"], data, *tiny.command_line(keywords)

    printed = run_on_card(script, *arguments, simulator_flags=["--dry", "--pin-mib", "0"], environment=no_compiler)

    assert "Done. The run is in" in printed and "Memory ran out" not in printed
    assert "Triton needs a C compiler" in printed or "needs an RTX 30 card" in printed


def test_a_torch_without_operators_in_triton_needs_no_switch(device, monkeypatch):
    monkeypatch.delattr(torch.backends, "python_native", raising=False)  # as in torch 2.10
    assert choose_device("cuda") == device


def test_a_compiler_without_pythons_headers_is_not_tried(device, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("sysconfig.get_config_var", lambda _: str(tmp_path))
    target = Card("RTX 3060", 12 * GIB).target(system="linux")
    triton, _ = self_check.self_checks(target, device, [self_check.AttentionShape((4, 4), heads=2)], training=False)
    assert not triton.passed and "Python's headers" in triton.reason


def test_a_step_that_the_loss_scaler_skips_logs_its_loss(selection, trained, monkeypatch):
    if best_precision() == "fp32":
        pytest.skip("this card has no fp16")
    (exact,) = steps_of(trained("yolos", ONE_STEP))
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**40))  # sure to overflow
    run = memdet.train(**selection("yolos", "fp16", {"train.amp.dtype": "fp16", "train.max_iter": 1}))
    first = metrics(run)[0]
    assert first["skipped_steps"] == 1 and "grad_norm" not in first
    assert first["total_loss"] == pytest.approx(exact["total_loss"], rel=0.05)
    assert f"loss {first['total_loss']:.3f}" in log_of(run) and "loss nan" not in log_of(run)


def test_the_first_lines_peak_leaves_out_what_came_before_the_step(device, selection):
    torch.empty(GIB, dtype=torch.uint8, device=device)  # as a self-check's tensors are freed at once
    held_bytes = torch.cuda.memory_allocated()
    (step,) = steps_of(memdet.train(**selection("yolos", "peak", ONE_STEP)))
    assert step["peak_memory_bytes"] - held_bytes < 200 * MIB


def test_an_average_on_the_host_equals_one_on_the_card_and_its_updates_do_not_wait(device, simulated):
    model = layers(device)
    on_card, on_host = (EMA(model, 0.9, on_device) for on_device in (True, False))
    waits_before = simulated and simulated.waits.total()
    for _ in range(3):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter))
        on_card.update()
        on_host.update()
    assert waits_before == (simulated and simulated.waits.total())
    for parameter, average in on_host.tensors.items():
        assert average.is_cpu and not torch.equal(average, parameter.cpu())
        assert torch.equal(average, on_card.tensors[parameter].cpu())


def test_a_run_with_its_average_on_the_host_resumes_to_the_same_average(selection, trained):
    averaged = FP32 | {"train.ema.enabled": True, "train.max_iter": 3, "train.checkpointer.period": 2}
    keywords = selection("yolos", "killed", averaged | {"train.ema.device": "cpu"})
    with killed_at(step_module, "set_lr", 3):
        memdet.train(**keywords)
    resumed, whole = memdet.train(**keywords, resume=True), trained("yolos", averaged | {"train.ema.device": "cuda"})
    assert "after step 2" in log_of(resumed) and "kept in RAM" in log_of(resumed)
    # A real card sums in no fixed order, so there the two are only close.
    assert distance(resumed, whole) < 0.01 * distance(trained("yolos", ONE_STEP), whole)


def test_8_bit_updates_are_those_of_bitsandbytes_and_do_not_wait(device, simulated):
    from bitsandbytes.optim import AdamW8bit

    ours, theirs = layers(device, 3), layers(device, 3)
    config = LazyCall(torch.optim.AdamW)(params=LazyCall(_parameters)(), lr=0.1)
    optimizer, reference = build_optimizer(config, ours, "8bit"), AdamW8bit(theirs.parameters(), lr=0.1)
    for _ in range(2):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = own.grad.normal_().clone()
        reference.step()
        waits_before = simulated and simulated.waits.total()
        optimizer.step()
        assert waits_before == (simulated and simulated.waits.total())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def _parameters(model):
    return list(model.parameters())


def test_prediction_halves_its_batch_at_what_is_free_and_leaves_no_cap(trained, data, monkeypatch):
    run, room_bytes = trained("yolos", ONE_STEP), 300 * MIB
    torch.cuda.empty_cache()
    free_bytes = MARGIN_BYTES[THIS_SYSTEM] + room_bytes  # Windows would hand out more, from the RAM
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, 0))
    detector, finished = memdet.Detector.load(run, device="cuda"), []
    detect = detector.model.detect

    def hungry_detect(images, execution):
        torch.empty(len(images) * room_bytes // 3, dtype=torch.uint8, device="cuda")
        finished.append(len(images))
        return detect(images, execution)

    monkeypatch.setattr(detector.model, "detect", hungry_detect)
    image = next((data / "val").rglob("*.*g"))
    for result in detector.predict_all([image] * 4, batch_size=4):
        assert result.error is None and torch.cuda.get_per_process_memory_fraction() == 1
    assert finished == [2, 2]
