"""Weight averaging and early stopping."""

import json

import pytest
import tiny
import torch
from run_checks import before_call, killed_at, metrics, weights

import memdet
from memdet.engine.job import Validation
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError
from memdet.jobs.preset import PresetJob

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def selection(tmp_path_factory):
    data = tiny.scenes(tmp_path_factory.mktemp("scenes"), val=1)
    base = {"dataloader.train.total_batch_size": 2, "optimizer.lr": 1e-2}
    return lambda folder, overrides: tiny.selection("yolos", data, folder, base | overrides)


@pytest.fixture(autouse=True)
def no_details(monkeypatch):
    monkeypatch.setattr(PresetJob, "show_validation", lambda *_: None)


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def test_the_average_is_what_is_scored_and_saved_and_training_does_not_notice(selection, tmp_path, monkeypatch):
    history, scored, real_update = [], [], TrainStep.update

    def update(train_step):
        history.append(copy_of(train_step.model))
        return real_update(train_step)

    monkeypatch.setattr(TrainStep, "update", update)
    monkeypatch.setattr(PresetJob, "validate", lambda _, model, *__: scored.append(copy_of(model)) or Validation({}))
    memdet.train(**selection(tmp_path / "plain", {"train.eval_period": 0}))
    trained = [*history, weights(tmp_path / "plain")]
    memdet.train(
        **selection(tmp_path / "run", {"train.ema.enabled": True, "train.ema.decay": 0.2, "train.eval_period": 2})
    )

    expected = trained[0]
    for step, decay in zip(trained[1:], [1 / 10, 2 / 11, 0.2, 0.2], strict=True):
        expected = {name: decay * expected[name] + (1 - decay) * step[name] for name in step}
    for found in (weights(tmp_path / "run"), weights(tmp_path / "run", "best"), scored[-1]):
        torch.testing.assert_close(found, expected)
    last = torch.load(tmp_path / "run" / "checkpoint_0000004.pt", weights_only=True)["model"]
    torch.testing.assert_close(dict(last), trained[-1], rtol=0, atol=0)


def test_a_checkpoints_average_is_scored_also_where_the_weights_file_joins_tensors(tmp_path, monkeypatch):
    scored, data = [], tiny.scenes(tmp_path / "data", train=2, val=1)
    monkeypatch.setattr(PresetJob, "validate", lambda _, model, *__: scored.append(copy_of(model)) or Validation({}))
    overrides = {"train.max_iter": 2, "train.eval_period": 0, "optimizer.lr": 1e-2}
    settings = tiny.selection("rfdetr", data, tmp_path / "run", overrides, batch_size=1)
    memdet.train(**settings)

    memdet.train(**settings, resume=True, eval_only=True)

    torch.testing.assert_close(scored[-1], weights(tmp_path / "run"), rtol=0, atol=0)


def test_the_plan_counts_the_average_and_leaves_it_on_the_host_when_it_does_not_fit(selection, tmp_path, capsys):
    fixed = {"train.micro_batch_size": 1, "train.checkpointing": "full"}
    plain = memdet.plan(**selection(tmp_path, fixed | {"train.memory_limit": "1GiB"}))
    size_bytes, peak_bytes = plain.breakdown["gradients"], plain.peak_reserved_bytes

    def averaged(spare_bytes, **more):
        limit = {"train.memory_limit": peak_bytes + spare_bytes, "train.ema.enabled": True}
        return selection(tmp_path, fixed | limit | more)

    roomy, tight = memdet.plan(**averaged(size_bytes)), memdet.plan(**averaged(size_bytes - 1))
    assert roomy.fits and roomy.peak_reserved_bytes == peak_bytes + size_bytes
    assert roomy.breakdown["weights/averaged"] == size_bytes and sum(roomy.breakdown.values()) == roomy.budget_bytes
    assert tight.fits and not tight.average_on_device and tight.peak_reserved_bytes == peak_bytes
    assert plain.disk_bytes < tight.disk_bytes
    forced = {"train.ema.device": "cuda", "train.optimizer_state": "fp32"}
    assert not memdet.plan(**averaged(size_bytes - 1, **forced)).fits

    memdet.train(**averaged(size_bytes - 1))
    assert "kept in RAM" in capsys.readouterr().out
    assert json.loads((tmp_path / "plan.json").read_bytes())["breakdown"] == tight.breakdown


def test_when_memory_runs_out_the_average_moves_to_the_host_first(selection, tmp_path, capsys):
    def run_out():
        raise torch.OutOfMemoryError

    memdet.train(**selection(tmp_path / "free", {"train.ema.enabled": True}))
    with before_call(TrainStep, "accumulate", 3, run_out):
        memdet.train(**selection(tmp_path / "run", {"train.ema.enabled": True}))
    assert "now kept in RAM" in capsys.readouterr().out
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "free"), rtol=0, atol=0)


def test_early_stopping_counts_evaluations_without_gain_across_a_resume(selection, tmp_path, monkeypatch):
    scores, scored = iter([10, 5, 20, 20, 15, 30, 1, 2, 3]), []

    def validate(job, model, *_):
        scored.append(copy_of(model))
        return Validation({"bbox/AP": next(scores)})

    monkeypatch.setattr(PresetJob, "validate", validate)
    recipe = {"train.max_iter": 50, "train.eval_period": 1, "train.early_stopping": 2}
    with killed_at(TrainStep, "update", 5):
        memdet.train(**selection(tmp_path, recipe))
    for _ in range(2):  # the second finds the run finished
        assert memdet.train(**selection(tmp_path, recipe), resume=True).scores == {"bbox/AP": 15}
    torch.testing.assert_close([weights(tmp_path, "best"), weights(tmp_path)], [scored[2], scored[4]], rtol=0, atol=0)

    memdet.train(**selection(tmp_path, recipe | {"train.early_stopping": 3}), resume=True)
    assert [line["bbox/AP"] for line in metrics(tmp_path) if "bbox/AP" in line] == [10, 5, 20, 20, 15, 30, 1, 2, 3]


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.ema.decay": 1},
        {"train.ema.enabled": "yes"},
        {"train.early_stopping": 2, "train.eval_period": 0},
        {"train.checkpointer.minutes": -1},
    ],
)
def test_impossible_settings_are_refused(overrides, selection, tmp_path):
    with pytest.raises(ConfigError, match=next(iter(overrides))):
        memdet.train(**selection(tmp_path, overrides))
