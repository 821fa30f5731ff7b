"""Finding out whether the micro-batch changes a user's gradient, and keeping it if so."""

from functools import partial

import own_detectors
import pytest
import tiny
import torch
from run_checks import before_call

import memdet
from memdet.api.outside_code import require_room_for_micro_batch
from memdet.config import load_preset
from memdet.engine.optimizer import build_optimizer, resident_tensors
from memdet.engine.recovery import Recovery
from memdet.engine.split_check import check_split, pretrained_norms
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, DoesNotFitError
from memdet.execution import DeviceProfile, MemorySettings
from memdet.memory.limit import MemoryMeter
from memdet.runs.description import RunDescription

SAMPLES = [tiny.sample(3, seed=seed) for seed in range(4)]  # equally crowded, which hides a count of the pass


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, "gave the same gradient"),
        ({"norm": True}, "1 BatchNorm layers"),
        ({"dropout": 0.5}, "random numbers"),
        ({"by_pass": True}, "loss_centres is divided by a count of its own pass"),
    ],
)
def test_the_check_names_the_cause_and_leaves_the_model_as_it_was(arguments, said):
    model = own_detectors.Grid(3, **arguments)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    finding = check_split(model, SAMPLES, DeviceProfile())

    assert finding.depends == bool(arguments) and said in finding.note
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_draws_that_happen_to_change_nothing_in_the_trial_still_count():
    finding = check_split(own_detectors.Grid(3, dropout=1e-9), SAMPLES, DeviceProfile())
    assert finding.depends and "agree. But the model draws random numbers" in finding.note


def test_a_subclass_of_vitdet_with_a_rightly_divided_loss_does_not_depend_on_the_split():
    torch.manual_seed(0)
    model = own_detectors.Counting(num_classes=3, image_size=96, **tiny.ARGUMENTS["small"])
    assert not check_split(model, SAMPLES, DeviceProfile()).depends


def test_only_batch_norm_with_learned_statistics_is_frozen_and_then_the_split_does_not_matter():
    model = own_detectors.Grid(3, norm=True)
    assert pretrained_norms(model) == []
    model.logits([SAMPLES[0].image])
    model.freeze_norms(pretrained_norms(model))
    assert not check_split(model.eval().train(), SAMPLES, DeviceProfile()).depends


def test_recovery_keeps_the_micro_batch_and_counts_no_pass_twice():
    def recovery_of():
        torch.manual_seed(0)
        model = own_detectors.RecomputedGrid(3, norm=True, dropout=0.5)
        optimizer = build_optimizer(load_preset("grid").optimizer, model)
        meter = MemoryMeter(model.device, None, partial(resident_tensors, model, optimizer))
        recovery = Recovery(TrainStep.of(model, optimizer, DeviceProfile()), MemorySettings(2), meter)
        recovery.keeps_micro_batch = True
        return recovery

    def step(recovery):
        recovery.accumulate(SAMPLES, [4], lambda: "crowd.jpg")
        model = recovery.train_step.model
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    squeezed = recovery_of()
    with before_call(own_detectors.Grid, "losses", 2, run_out_of_memory):
        found = step(squeezed)
    assert squeezed.memory == MemorySettings(2, recomputed=1)
    torch.testing.assert_close(found, step(recovery_of()), rtol=0, atol=0)

    fails = before_call(own_detectors.Grid, "losses", 1, run_out_of_memory)
    with fails, pytest.raises(DoesNotFitError, match="resume with --micro-batch 1"):
        step(squeezed)


def test_a_micro_batch_that_matters_is_stored_and_only_the_user_changes_it(tmp_path, no_report):
    def train(steps, overrides=None, **flags):
        changes = {"model.norm": True, "train.max_iter": steps, "dataloader.train.num_workers": 0} | (overrides or {})
        memdet.train(
            "grid", data=data, output=run, image_size=64, batch_size=4, device="cpu", overrides=changes, **flags
        )
        return RunDescription.read(run).value("train.micro_batch_size")

    data, run = tiny.scenes(tmp_path / "data", train=4, val=1), tmp_path / "run"
    # There is no plan, and the trial of the worst batch halves the first guess. The check makes three calls before it.
    with before_call(own_detectors.Grid, "losses", 4, run_out_of_memory), pytest.MonkeyPatch.context() as patch:
        patch.setattr("memdet.planner.driver.Costs", None)
        assert train(1, {"train.memory_limit": "1GiB"}) == 2
    assert "part of this run's recipe" in (run / "log.txt").read_text(encoding="utf-8")

    assert train(2, resume=True, gpu=24) == 2  # though all four would fit
    assert train(3, resume=True, micro_batch=4) == 4
    assert "train.micro_batch_size was 2 and is now 4" in (run / "log.txt").read_text(encoding="utf-8")


def test_more_gpus_may_not_shrink_a_micro_batch_that_matters():
    require_room_for_micro_batch(4, total_batch_size=8, world_size=2)
    with pytest.raises(ConfigError, match="--micro-batch 2"):
        require_room_for_micro_batch(4, total_batch_size=8, world_size=4)
