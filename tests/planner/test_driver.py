import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch

import memdet
from memdet.config.selection import Selection
from memdet.errors import DoesNotFitError, MemdetError
from memdet.execution import DeviceProfile, MemorySettings
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.memory.cards import Card
from memdet.planner import driver
from memdet.planner.costs import Costs
from memdet.units import GIB, MIB


def fit(folder, overrides=None, target=None, **flags):
    job = PresetJob(resolve(Selection(**tiny.selection("yolos", None, folder, overrides, **flags))))
    return driver.fit(job, job.build_model(), target or DeviceProfile(), folder)


def test_a_cpu_run_with_no_limit_is_not_planned(tmp_path, monkeypatch):
    monkeypatch.delattr(driver, "Costs")
    fitted = fit(tmp_path, batch_size=4)
    assert (fitted.memory, fitted.limit_bytes, fitted.plan) == (MemorySettings(4), None, None)
    assert fit(tmp_path, {"train.image_size": 1024}).memory == MemorySettings(1)


def test_a_cpu_run_takes_the_settings_of_a_named_card_without_its_limit(tmp_path):
    overrides = {"train.image_size": 1024}
    planned = memdet.plan(**tiny.selection("yolos", None, tmp_path, overrides, gpu=0.15))
    fitted = fit(tmp_path, overrides, gpu=0.15)
    assert 1 < planned.micro_batch_size < 8
    assert (fitted.memory, fitted.limit_bytes) == (planned.memory, None)


def test_the_real_card_overrules_a_larger_name_and_sets_the_cap(tmp_path, monkeypatch, notes):
    card = Card("RTX 3060", 12 * GIB, (8, 6), free_bytes=6 * GIB)
    monkeypatch.setattr(driver, "installed_card", lambda _: card)
    fitted = fit(tmp_path, target=card.target(), gpu=24, batch_size=1)
    assert 5 * GIB < fitted.limit_bytes < 6 * GIB
    assert "6.00 GiB is free" in notes[-3] and "less than --gpu 24" in notes[-2]


def test_a_planned_run_stays_under_its_limit_without_recovering(tmp_path):
    data = tiny.scenes(tmp_path / "data")

    def selection(overrides, **flags):
        overrides |= {"train.image_size": 128, "train.max_iter": 2}
        return tiny.selection("vitdet", data, tmp_path / "run", overrides, batch_size=4, **flags)

    limit_bytes = memdet.plan(**selection({"train.memory_limit": GIB}, micro_batch=2)).peak_reserved_bytes
    folder = memdet.train(**selection({"train.memory_limit": limit_bytes})).folder
    lines = map(json.loads, (folder / "metrics.json").read_text(encoding="utf-8").splitlines())
    steps = [line for line in lines if "total_loss" in line]

    assert steps and all(line["micro_batch_size"] >= 2 and line["peak_memory_bytes"] <= limit_bytes for line in steps)
    assert "ran out" not in (folder / "log.txt").read_text(encoding="utf-8")


def test_a_run_that_cannot_fit_is_refused_before_it_starts(tmp_path):
    with pytest.raises(DoesNotFitError, match=r"(?s)does not fit: it needs .* MiB.*train\.memory_limit=\d+MiB"):
        fit(tmp_path, {"train.memory_limit": "64KiB", "train.optimizer_state": "fp32"})


def test_a_micro_batch_that_is_too_large_is_left_to_recovery(tmp_path, notes):
    fitted = fit(tmp_path, {"train.memory_limit": 4 * MIB, "train.image_size": 384}, micro_batch=8)
    assert (fitted.memory.micro_batch_size, fitted.memory.optimizer_state) == (8, "fp32")
    assert "are kept" in notes[0]


def test_a_preset_trains_though_its_trace_fails_and_plan_says_why(tmp_path, monkeypatch, no_report):
    monkeypatch.setattr(Costs, "trace", lambda *_: [][0])
    monkeypatch.setenv("MEMDET_CACHE", str(tmp_path / "cache"))
    selection = tiny.selection("yolos", tiny.scenes(tmp_path / "data"), tmp_path / "run", {"train.max_iter": 1}, gpu=12)
    folder = memdet.train(**selection).folder
    assert "cannot be planned (IndexError" in (folder / "log.txt").read_text(encoding="utf-8")
    assert (folder / "model_final.safetensors").is_file()
    with pytest.raises(MemdetError, match=r"cannot be planned \(IndexError"):
        memdet.plan(**selection)


def test_without_a_plan_state_that_cannot_fit_on_the_card_goes_to_the_host(tmp_path, monkeypatch, notes):
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    job = PresetJob(resolve(Selection(**tiny.selection("yolos", None, tmp_path))))
    fp32_bytes = 16 * sum(parameter.numel() for parameter in job.build_model().parameters())
    roomy, tight = (fit(tmp_path, {"train.memory_limit": fp32_bytes + extra}) for extra in (0, -1))
    assert (roomy.memory.optimizer_state, tight.memory.optimizer_state) == ("fp32", "host")
    assert roomy.plan is None and "lacks torch._C._current_graph_task_id" in notes[0]


@pytest.mark.slow
def test_training_imports_without_the_tracers_private_names():
    names = "import sys, memdet.api.train; print([name for name in sys.modules if 'memdet.memory.trace.' in name])"
    assert subprocess.check_output([sys.executable, "-c", names], text=True).strip() == "[]"


def test_on_rocm_a_plan_that_does_not_fit_is_only_a_first_guess(tmp_path, monkeypatch, notes):
    card = Card("AMD Radeon RX 7600", 8 * GIB, (11, 0), free_bytes=7 * GIB)
    monkeypatch.setattr(driver, "installed_card", lambda _: card)
    monkeypatch.setattr(driver, "options", lambda *_: ["a larger card"])
    with pytest.raises(DoesNotFitError):
        fit(tmp_path, {"train.memory_limit": MIB}, card.target())
    monkeypatch.setattr(torch.version, "hip", "7.0")
    fitted = fit(tmp_path, {"train.memory_limit": MIB}, card.target())
    assert fitted.memory == MemorySettings(1, 2, "host", True) and any("for NVIDIA cards" in note for note in notes)


def test_a_full_disk_stops_the_run_and_scarce_ram_warns(tmp_path, monkeypatch, notes):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000, total=GIB))
    fit(tmp_path)
    assert "of RAM" in notes[0]
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(DoesNotFitError, match=r"train\.output_dir"):
        fit(tmp_path)


@pytest.mark.parametrize("failing", ["__init__", "step"])
def test_a_step_that_cannot_be_timed_keeps_its_memory_plan(failing, tmp_path, monkeypatch):
    selection = tiny.selection("yolos", None, tmp_path, {"train.cuda_graphs": False}, gpu=12, batch_size=2)
    timed = memdet.plan(**selection)
    monkeypatch.setattr(driver.Timer, failing, lambda *_, **__: [][0])
    untimed = memdet.plan(**selection)
    assert (untimed.memory, untimed.peak_reserved_bytes) == (timed.memory, timed.peak_reserved_bytes)
    assert untimed.step_seconds is None and "cannot be predicted (IndexError" in " ".join(untimed.notes)
