"""--hours, and what `plan` and `train` say of a run's length and time."""

import json
import signal
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
import yaml
from run_checks import assert_identical, before_call, float64, killed_at, weights

import memdet
from memdet.api import length
from memdet.api.pace import PaceReport
from memdet.cli import main
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError
from memdet.jobs.preset import PresetJob
from memdet.timing.estimate import TimeEstimate

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture
def clock(monkeypatch):
    """The trial's clock, on which a step takes `step_seconds`, a validation image a second, and all else no time."""
    clock = SimpleNamespace(now=0.0, step_seconds=60.0)
    real_update, real_validation = TrainStep.update, PresetJob.validate_a_sample

    def update(train_step):
        clock.now += clock.step_seconds
        return real_update(train_step)

    def validate_a_sample(*arguments):
        images = real_validation(*arguments)
        clock.now += images
        return images

    monkeypatch.setattr(TrainStep, "update", update)
    monkeypatch.setattr(PresetJob, "validate_a_sample", validate_a_sample)
    monkeypatch.setattr(length, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def selection(data, folder, **flags):
    chosen = tiny.selection("yolos", data, folder, {"train.checkpointer.period": 1}, batch_size=2, **flags)
    del chosen["overrides"]["train.max_iter"]
    return chosen


def stored_steps(folder):
    return yaml.safe_load((folder / "config.yaml").read_bytes())["train"]["max_iter"]


def test_hours_fix_the_steps_once_and_the_run_is_that_of_so_many_steps(data, clock, tmp_path):
    # Of 11 minutes, the trial's six steps and two images take 6 min 2 s. Four steps and a validation fit the rest.
    with killed_at(TrainStep, "update", 6 + 3):
        memdet.train(**selection(data, tmp_path / "timed", hours=11 / 60))
    assert stored_steps(tmp_path / "timed") == 4

    clock.step_seconds = 1
    memdet.train(**selection(data, tmp_path / "timed", hours=11 / 60), resume=True)

    counted = selection(data, tmp_path / "counted")
    counted["overrides"]["train.max_iter"] = 4
    assert_identical(tmp_path / "timed", memdet.train(**counted).folder)

    clock.step_seconds = 60
    memdet.train(resume=True, output=tmp_path / "timed", hours=12 / 60)
    assert stored_steps(tmp_path / "timed") == 5


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_the_slower_and_resume_with_them(data, clock, tmp_path):
    """Only rank 0, which is this process, is on the slow clock."""
    timed = selection(data, tmp_path / "timed", hours=11 / 60, num_gpus=2)
    counted = selection(data, tmp_path / "counted")
    counted["overrides"]["train.max_iter"] = 4
    interrupt = partial(signal.raise_signal, signal.SIGTERM)
    with float64():
        with pytest.raises(SystemExit), before_call(TrainStep, "update", 6 + 2, interrupt):
            memdet.train(**timed)
        clock.step_seconds = 1
        memdet.train(**timed, resume=True)
        memdet.train(**counted)
    assert stored_steps(tmp_path / "timed") == 4
    torch.testing.assert_close(weights(tmp_path / "timed"), weights(tmp_path / "counted"), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"hours": 0}, "train.hours is 0, but takes a number above 0"), ({"hours": 1, "epochs": 3}, "Give only one")],
)
def test_hours_that_cannot_be_met_are_refused(flags, message, data, tmp_path):
    with pytest.raises(ConfigError, match=message):
        memdet.train(**selection(data, tmp_path, **flags))


def test_a_plan_has_the_steps_of_the_run_and_their_time_with_validation(data, capsys):
    keys = [f"model.{name}={value}" for name, value in tiny.YOLOS.items()]
    command = ["plan", "--preset=yolos_tiny", f"--data={data}", "--gpu=12", "--batch-size=2", "--image-size=96", *keys]

    def planned(*words):
        assert main([*command, "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    plan = planned("--epochs=50")
    assert (plan["steps"], plan["epochs"]) == (150, 50)  # of six images, at two in a step
    two_validations = 2 * 2 * plan["validation_time"]["seconds"]
    assert plan["total_seconds"] == pytest.approx(150 * plan["step_seconds"] + two_validations)

    timed = planned("--hours=0.5")
    assert 1800 - timed["step_seconds"] < timed["total_seconds"] <= 1800
    assert timed["epochs"] == pytest.approx(timed["steps"] / 3)

    assert main([*command, "--epochs=50"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "The run's length is 150 steps, 50 epochs. On the RTX 3060 a step takes about" in said


def test_a_run_says_once_what_its_steps_take_after_warming_up(notes):
    report = PaceReport(TimeEstimate(0.4, 0.3, 0.6, card_seconds=0.4, host_seconds=0.1, card="RTX 3060"))
    for step, seconds in ((1, 30.0), (20, 2.0), (40, 0.6), (60, 0.4), (80, 9.0)):
        report.on_log(SimpleNamespace(step=step, resumed_at=0, max_iter=1200), {"time": seconds})
    assert notes == [
        "A step takes 500 ms, where 400 ms was predicted (300 ms to 600 ms). "
        "At that pace the run's 1,200 steps take 10 min, without validation."
    ]
