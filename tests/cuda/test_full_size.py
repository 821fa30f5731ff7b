"""The presets as users run them. At full size, a simulated card has no values."""

import re

import pytest
import simulated_card
import torch
from cuda_runs import log_of, steps_of

import memdet
from memdet.api import doctor
from memdet.cli import main
from memdet.devices import training_target
from memdet.memory.cards import installed_card
from memdet.planner.budget import Budget
from memdet.planner.costs import Costs
from memdet.planner.driver import make_plan
from memdet.planner.measure import measure
from memdet.planner.tiers import preset_job
from memdet.units import GIB

pytestmark = pytest.mark.cuda
# On a simulated card, benchmarks/allocator.py holds every preset to a tighter bound.
PLANNED_PRESETS = ["yolos_small"] if simulated_card.installed() else ["yolos_small", "vitdet_s", "vitdet_b"]


@pytest.fixture
def needs_triton():
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("Triton needs an RTX 30 card or a later one")


@pytest.mark.parametrize("preset", PLANNED_PRESETS)
def test_a_plan_fits_its_budget_and_is_within_a_tenth_of_what_the_allocator_counts(preset, device, without_values):
    card, job, target = installed_card(0), preset_job(preset), training_target(device)
    with without_values():
        plan = make_plan(job, target, Budget(card.budget_bytes, card.name, card))
        if not plan.fits:
            pytest.skip(f"{preset} does not fit what is free of this card")
        counted = measure(job, target, plan.memory, card.budget_bytes, device)  # or runs out of memory
        planned = Costs(job, counted.target).footprint(plan.memory)
    assert planned.peak_allocated_bytes == pytest.approx(counted.peak_allocated_bytes, rel=0.1)


def test_every_part_of_the_doctors_examination_passes(without_values, monkeypatch, tmp_path, capsys):
    def at_full_size(part):
        def examine(*arguments):
            with without_values():
                return list(part(*arguments))

        return examine

    for name in ("_steps", "_on_host"):
        monkeypatch.setattr(doctor, name, at_full_size(getattr(doctor, name)))
    assert main(["doctor", "--measure", "--output", str(tmp_path / "report.txt")]) == 0, capsys.readouterr().out
    report = (tmp_path / "report.txt").read_text(encoding="utf-8")
    assert "reserved      planned" in report and "time          predicted" in report


@pytest.mark.usefixtures("needs_triton")
def test_vitdet_b_12gb_trains_on_bottles_through_tritons_kernel(real_data, simulated, run_on_card, tmp_path):
    if installed_card(0).budget_bytes < 10 * GIB:
        pytest.skip("needs a free card of 12 GB")
    command = ["train", "--preset", "vitdet_b_12gb", "--data", real_data / "bottles", "--weights", "none"]
    keys = ["train.max_iter=2", f"train.output_dir={tmp_path / 'run'}"]
    if not simulated:  # on which the folded form might be the faster
        keys.append("train.attention=triton")
    printed = run_on_card(*command, *keys, simulator_flags=["--dry"])
    assert re.search(r"attention +triton", printed)
    assert "1024 pixels" in printed
    assert "The Triton kernel failed" not in printed and "Memory ran out" not in printed
    assert (tmp_path / "run" / "model_final.safetensors").is_file()


@pytest.mark.usefixtures("needs_triton")
def test_a_small_vitdet_b_12gb_gets_the_same_gradient_on_bottles_from_tritons_kernel(
    real_data, simulated, monkeypatch, tmp_path
):
    monkeypatch.setattr("memdet.planner.driver._plan_of_run", lambda *_, **__: None)  # the test above has the plan
    small = {"train.image_size": 64, "train.max_iter": 1, "dataloader.train.num_workers": 0}
    small |= {"model.width": 64, "model.heads": 1, "model.depth": 2, "model.global_blocks": [1], "model.window_size": 3}
    small |= {"model.channels": 16, "model.mask_channels": 16, "model.box_fcs": [32], "model.roi_samples": 32}
    small |= {"model.post_nms_topk": [50, 30]}
    steps = {}
    if simulated:
        simulated.kernels()  # forget those of earlier tests
    for form in ("triton", "folded"):
        overrides = small | {"train.attention": form, "train.output_dir": str(tmp_path / form)}
        run = memdet.train(
            "vitdet_b_12gb", data=real_data / "bottles", weights="none", batch_size=2, overrides=overrides
        )
        assert re.search(f"attention +{form}", log_of(run))
        assert "The Triton kernel failed" not in log_of(run)
        (steps[form],) = steps_of(run)
        if simulated and form == "triton":
            assert {"forward", "backward_to_queries", "backward_to_keys"} <= simulated.kernels().keys()
    assert steps["triton"]["total_loss"] == pytest.approx(steps["folded"]["total_loss"], rel=0.02)
    assert steps["triton"]["grad_norm"] == pytest.approx(steps["folded"]["grad_norm"], rel=0.05)
