import json
import shutil

import pytest
import tiny
import torch
from run_checks import metrics, weights

import memdet
from memdet.data.datasets.demo import write_scenes
from memdet.jobs.preset import PresetJob
from memdet.runs.checkpoints import Progress
from memdet.runs.summary import ON_TRAINING_IMAGES, read_summaries

OVERRIDES = {"optimizer.lr": 0.02, "train.max_iter": 2, "train.eval_period": 1, "model.score_threshold": 0.0}


class Watcher(memdet.Callback):
    def on_test(self, run, scores):
        self.scores = scores

    def on_end(self, run):
        self.weights = run.model.state_dict()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, {"train": 3, "val": 2, "test": 3})
    return folder


def text_of(folder, name):
    return (folder / name).read_text(encoding="utf-8")


def test_a_run_ends_with_the_test_score_of_its_best_weights(data, tmp_path, monkeypatch):
    note = Progress.note_evaluation  # the first weights are to stay the best
    monkeypatch.setattr(Progress, "note_evaluation", lambda self, scores, _: note(self, scores, -self.steps))
    selection, watcher = tiny.selection("vitdet", data, tmp_path, OVERRIDES), Watcher()

    run = memdet.train(**selection, callbacks=[watcher])

    expected = memdet.evaluate(run, split="test", device="cpu")
    assert run.test_scores == watcher.scores == expected
    assert expected != memdet.evaluate(run, split="test", weights="final", device="cpu")
    stored = read_summaries(tmp_path)
    assert (stored["test"].step, stored["test"].image_count, stored["test"].scores) == (1, 3, expected)
    assert stored["test"].threshold == stored["best"].threshold and run.best_scores == stored["best"].scores
    assert "Test of the best weights" in text_of(tmp_path, "log.txt")
    assert f"{expected['bbox/AP50']:.1f}</b><span>test box AP50" in text_of(tmp_path, "report.html")
    assert ON_TRAINING_IMAGES not in text_of(tmp_path, "log.txt") + text_of(tmp_path, "report.html")
    torch.testing.assert_close(dict(watcher.weights), weights(tmp_path, "final"))
    assert memdet.train(**selection, resume=True).test_scores == expected


def test_scores_on_training_images_say_so_wherever_they_are_shown(data, tmp_path):
    copy = shutil.copytree(data / "train", tmp_path / "copy")
    memdet.register_dataset("all the same", {"train": data / "train", "test": copy})
    folder = tmp_path / "run"

    run = memdet.train(**tiny.selection("yolos", "all the same", folder, {"train.max_iter": 1}, val_data=copy))

    assert run.on_training_images == {"val", "test"}
    assert text_of(folder, "log.txt").count(ON_TRAINING_IMAGES) == 3  # the last evaluation, the best, and the test
    assert text_of(folder, "report.html").count(ON_TRAINING_IMAGES) == 2
    assert metrics(folder)[-1]["on_training_images"]
    assert all(each["on_training_images"] for each in json.loads(text_of(folder, "evaluation.json")).values())
    scores = memdet.evaluate(run, device="cpu", output=tmp_path / "scores")
    assert scores.on_training_images and ON_TRAINING_IMAGES in text_of(tmp_path / "scores", "report.html")


def test_a_failure_on_the_test_split_loses_nothing(data, tmp_path, monkeypatch, no_report):
    monkeypatch.setattr(PresetJob, "test", lambda *_: 1 / 0)
    run = memdet.train(**tiny.selection("yolos", data, tmp_path, {"train.max_iter": 1}))
    assert run.scores and not run.test_scores and weights(tmp_path, "final")
    assert "ZeroDivisionError" in (log := text_of(tmp_path, "log.txt")) and "--split test" in log


@pytest.mark.slow
def test_two_ranks_share_the_test_images(data, tmp_path):
    run = memdet.train(**tiny.selection("vitdet", str(data), tmp_path, OVERRIDES), num_gpus=2)
    assert read_summaries(tmp_path)["test"].image_count == 3
    assert run.test_scores == pytest.approx(dict(memdet.evaluate(run, split="test", device="cpu")))


def test_resuming_and_eval_only_keep_a_runs_val_data_where_the_command_leaves_it_out(data, tmp_path, no_report):
    selection = tiny.selection("yolos", data / "train", tmp_path, {"train.max_iter": 1})
    memdet.train(**selection, val_data=data / "val")
    selection["overrides"]["train.max_iter"] = 2
    memdet.train(**selection, resume=True)
    assert text_of(tmp_path, "log.txt").count("3 images to train on, 2 to validate") == 2

    again = tiny.selection("yolos", data / "train", tmp_path / "again", weights=tmp_path, eval_only=True)
    memdet.train(**again)
    assert "3 images to train on, 2 to validate" in text_of(tmp_path / "again", "log.txt")
