import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

import memdet
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, DoesNotFitError, InputError, MemdetError
from memdet.models import FAMILIES


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("scenes"))


def metrics(run):
    return [json.loads(line) for line in (run.folder / "metrics.json").read_text(encoding="utf-8").splitlines()]


def final_weights(run):
    return load_file(run.folder / "model_final.safetensors")


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_run_says_what_it_resolved_and_leaves_a_whole_folder(kind, data, tmp_path, capsys):
    overrides = {"train.log_period": 2, "train.eval_period": 2, "train.checkpointing": 1}
    run = memdet.train(**tiny.selection(kind, data, tmp_path, overrides, batch_size=4, micro_batch=2))

    printed = capsys.readouterr().out
    for text in (
        "4 images in 2 passes of 2",
        "3: disc, triangle, star",
        "96 pixels",
        "fp32",
        "images/s",
        "ETA",
    ):
        assert text in printed
    assert "\x1b" not in printed and "\r" not in printed
    names = {"config.yaml", "log.txt", "report.html", "model_final.safetensors", "model_best.safetensors"}
    assert names <= {path.name for path in tmp_path.iterdir()}
    steps = [line for line in metrics(run) if "total_loss" in line]
    assert [line["iteration"] for line in steps] == [0, 1, 3]
    assert all({"lr", "time"} <= set(line) and line["micro_batch_size"] == 2 for line in steps)
    assert [line["iteration"] for line in metrics(run) if "bbox/AP-star" in line] == [1, 3]
    assert ("segm/AP" in run.scores) == (kind == "vitdet")


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("vitdet", {"train.max_iter": 500, "optimizer.lr": 3e-3, "model.channels": 32, "model.box_fcs": [128]}),
        ("yolos", {"train.max_iter": 500, "optimizer.lr": 1e-3, "model.width": 64, "model.short_side": 1.0}),
    ],
)
def test_vitdet_and_yolos_overfit_a_few_images(kind, overrides, tmp_path):
    still = {
        "vitdet": {"min_scale": 1.0, "max_scale": 1.0},
        "yolos": {"min_short": 1.0, "max_short": 1.0, "crop_probability": 0.0},
    }[kind] | {"horizontal_flip": False}
    overrides |= {f"dataloader.train.augmentation.{name}": value for name, value in still.items()}
    overrides |= {"dataloader.dataset.val_fraction": 0, "train.eval_period": 0, "optimizer.params.backbone_factor": 1}
    images = tiny.scenes(tmp_path / "data", train=3, val=0)

    run = memdet.train(**tiny.selection(kind, images, tmp_path / "run", overrides, batch_size=3, micro_batch=3))

    assert run.scores["bbox/AP50"] >= 90
    if kind == "vitdet":
        assert run.scores["segm/AP50"] >= 90


def test_box_only_data_turns_the_masks_off(real_data, tmp_path):
    run = memdet.train(**tiny.selection("vitdet", real_data / "microcontrollers", tmp_path, {"train.max_iter": 1}))
    assert not any("mask" in name for name in final_weights(run))
    assert len(final_weights(run)["roi_heads.box_predictor.cls_score.bias"]) == 4 + 1


def test_epochs_set_the_length_and_a_run_is_a_start_for_another(data, tmp_path):
    first = memdet.train(**tiny.selection("vitdet", data, tmp_path / "a", {"train.max_iter": None, "train.epochs": 1}))
    assert metrics(first)[-1]["iteration"] == 6 // 2 - 1

    second = memdet.train(**tiny.selection("vitdet", data, tmp_path / "b", {"train.freeze_blocks": 2}, weights=first))

    before, after = final_weights(first), final_weights(second)
    frozen = {name for name in before if before[name].equal(after[name])}
    assert frozen == {name for name in before if ".net." in name and "blocks.2." not in name}


def test_eval_only_gives_the_logged_scores_and_never_scores_random_layers(data, tmp_path):
    run = memdet.train(**tiny.selection("vitdet", data, tmp_path))
    again = memdet.train(**tiny.selection("vitdet", data, tmp_path, weights=tmp_path), eval_only=True)
    assert again.scores == run.scores
    with pytest.raises(ConfigError, match="--weights"):
        memdet.train(**tiny.selection("vitdet", data, tmp_path / "new"), eval_only=True)


def test_a_new_run_never_overwrites_an_old_one(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [memdet.train(**tiny.selection("vitdet", data, "auto", {"train.max_iter": 1})) for _ in range(2)]
    assert [run.folder.name for run in runs] == ["vitdet_s", "vitdet_s-2"]
    with pytest.raises(InputError, match="--resume"):
        memdet.train(**tiny.selection("vitdet", data, runs[0].folder))


def test_a_rare_bad_step_is_skipped_and_a_run_of_them_stops_training(data, tmp_path, monkeypatch):
    real_update, bad_steps = TrainStep.update, iter([False, True, False, False] + [True] * 30)

    def update(train_step):
        if next(bad_steps):
            next(train_step.model.parameters()).grad.fill_(torch.nan)
        return real_update(train_step)

    monkeypatch.setattr(TrainStep, "update", update)
    run = memdet.train(**tiny.selection("vitdet", data, tmp_path / "rare"))
    assert metrics(run)[-2]["skipped_steps"] == 1
    assert all(tensor.isfinite().all() for tensor in final_weights(run).values())
    with pytest.raises(MemdetError, match=r"diverged.*optimizer\.lr"):
        memdet.train(**tiny.selection("vitdet", data, tmp_path / "many", {"train.max_iter": 30}))


def test_when_nothing_is_left_to_try_the_run_is_saved_and_the_image_named(data, tmp_path, monkeypatch):
    real_accumulate, calls = TrainStep.accumulate, iter(range(100))

    def accumulate(train_step, *arguments):
        if next(calls) >= 2:
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return real_accumulate(train_step, *arguments)

    monkeypatch.setattr(TrainStep, "accumulate", accumulate)
    with pytest.raises(DoesNotFitError, match=r"(?s)\d{4}\.jpg.*train\.image_size.*--resume"):
        memdet.train(**tiny.selection("vitdet", data, tmp_path, micro_batch=2))
    assert [path.name for path in tmp_path.glob("checkpoint_*")] == ["checkpoint_0000002.pt"]


@pytest.mark.parametrize(
    ("kind", "asked", "shown"),
    [("vitdet", "auto", ["folded"]), ("vitdet", "chunked", ["chunked"]), ("yolos", "auto", [])],
)
def test_the_summary_names_the_form_of_attention_that_runs(kind, asked, shown, data, tmp_path, capsys, no_report):
    memdet.train(**tiny.selection(kind, data, tmp_path, {"train.attention": asked, "train.max_iter": 1}))
    printed = capsys.readouterr().out
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("  attention ")] == shown
    assert "self-check" not in printed
