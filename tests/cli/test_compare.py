import json
import shutil
from pathlib import Path

import pytest
import tiny
import yaml

import memdet
from memdet.cli import main

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs that differ in their learning rate, and a third on other images that have the same names."""
    root = tmp_path_factory.mktemp("runs")
    data, other = tiny.scenes(root / "data", train=2), tiny.scenes(root / "other", train=2)
    for labels in other.rglob("*.json"):
        content = json.loads(labels.read_bytes())
        labels.write_text(json.dumps(content | {"annotations": content["annotations"][1:]}), encoding="utf-8")

    def train(name, source, rate):
        return memdet.train(
            **tiny.selection("yolos", source, root / name, {"train.max_iter": 2}, lr=rate, batch_size=1)
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memdet.report.reporter.Reporter.write", lambda *_, **__: None)
        return train("slow", data, 1e-4), train("fast", data, 1e-3), train("relabelled", other, 1e-4)


def compared(capsys, *words):
    capsys.readouterr()
    assert main(["compare", *map(str, words)]) == 0
    return capsys.readouterr()


def test_json_has_each_runs_best_scores_and_only_the_settings_that_differ(runs, capsys):
    printed = compared(capsys, runs[0].folder, runs[1].folder, "--json")
    found = json.loads(printed.out)
    assert [each["run"] for each in found] == [str(run.folder) for run in runs[:2]]
    assert [each["scores"] for each in found] == [run.best_scores for run in runs[:2]]
    assert [each["settings"] for each in found] == [{"optimizer.lr": 1e-4}, {"optimizer.lr": 1e-3}]
    assert "Warning" not in printed.err


def test_the_time_is_the_sum_of_the_logged_steps(runs):
    lines = map(json.loads, (runs[0].folder / "metrics.json").read_text(encoding="utf-8").splitlines())
    seconds = sum(line.get("time", 0) for line in lines)
    assert memdet.compare(runs[:2]).runs[0].training_seconds == pytest.approx(seconds)


def test_runs_on_other_labels_or_other_images_are_warned_of(runs, tmp_path, capsys):
    assert "different images or labels" in compared(capsys, runs[0].folder, runs[2].folder).err

    moved = shutil.copytree(runs[1].folder, tmp_path / "moved")
    summaries = json.loads((moved / "evaluation.json").read_bytes())
    summaries["best"] |= {"fingerprint": "other", "image_count": 7}
    (moved / "evaluation.json").write_text(json.dumps(summaries), encoding="utf-8")
    assert (
        f"different validation images ({runs[0].folder} on 2; {moved} on 7)"
        in compared(capsys, runs[0].folder, moved).err
    )


def test_an_older_run_differs_only_in_what_it_did_otherwise(runs):
    settings = memdet.compare([RELEASED / "yolos", runs[0]]).runs[0].settings
    assert settings["dataloader.train.one_shape"] is False
    assert not {"train.cuda_graphs", "train.hours", "model.pixel_mean", "train.output_dir"} & set(settings)


def test_two_families_differ_in_their_names_and_in_the_keys_that_both_have(capsys):
    rows = [line.split() for line in compared(capsys, RELEASED / "vitdet", RELEASED / "detr").out.splitlines()]
    assert ["model._target_", "ViTDet", "Detr"] in rows and ["steps", "3", "of", "4", "3", "of", "4"] in rows
    assert any(row[:2] == ["star", "(box)"] for row in rows)
    assert not any(row[:1] == ["model.queries"] for row in rows)


def test_a_run_with_only_its_log_shows_its_best_validation(runs, tmp_path):
    bare = tmp_path / "bare"
    bare.mkdir()
    shutil.copy(runs[0].folder / "config.yaml", bare)
    lines = [{"iteration": step, "bbox/AP": score} for step, score in ((9, 20.0), (19, 35.0), (29, 30.0))]
    (bare / "metrics.json").write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    comparison = memdet.compare([bare, runs[0]])
    assert (comparison.runs[0].best_step, comparison.runs[0].scores) == (20, {"bbox/AP": 35.0})
    assert "does not record which images" in comparison.warnings[0]


def test_the_page_has_the_curves_keeps_text_as_text_and_replaces_no_file_of_the_users(runs, tmp_path, capsys):
    odd = shutil.copytree(runs[1].folder, tmp_path / "odd")
    record = yaml.safe_load((odd / "config.yaml").read_bytes())
    record["train"]["init_checkpoint"] = "<script>"
    (odd / "config.yaml").write_text(yaml.safe_dump(record), encoding="utf-8")

    compared(capsys, runs[0].folder, odd, "--output", tmp_path / "out")

    page = (tmp_path / "out" / "comparison.html").read_text(encoding="utf-8")
    assert page.count("data:image/svg+xml") == 4 and "&lt;script&gt;" in page and "<script>" not in page
    (tmp_path / "mine.html").write_text("mine", encoding="utf-8")
    assert main(["compare", str(odd), str(odd), "--output", str(tmp_path / "mine.html")]) == 2
    assert (tmp_path / "mine.html").read_text(encoding="utf-8") == "mine"


@pytest.mark.parametrize(
    ("others", "message"), [([], "two runs or more"), (["absent"], "no such"), (["."], "not a run")]
)
def test_what_is_no_run_is_refused(others, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", str(RELEASED / "detr"), *others]) == 2
    assert message in capsys.readouterr().err


def test_other_peoples_records_stay_text_and_no_file_is_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PRIVATE", "a secret")
    run = shutil.copytree(RELEASED / "detr", tmp_path / "run")
    record = yaml.safe_load((run / "config.yaml").read_bytes())
    marker = tmp_path / "ran"
    record["train"] |= {"gpu": "${oc.env:PRIVATE}", "callbacks": [{"_target_": "os.mkdir", "path": str(marker)}]}
    (run / "config.yaml").write_text(yaml.safe_dump(record), encoding="utf-8")
    (tmp_path / "models.py").write_text(f"import os\nos.mkdir({str(marker)!r})", encoding="utf-8")

    printed = compared(capsys, run, RELEASED / "detr", "--json", "--register", tmp_path / "models.py")

    assert json.loads(printed.out)[0]["settings"]["train.gpu"] == "${oc.env:PRIVATE}"
    assert not marker.exists()
    (run / "config.yaml").write_text(yaml.safe_dump(record | {"trained_on": b"cpu"}), encoding="utf-8")
    assert main(["compare", str(run), str(RELEASED / "detr"), "--json"]) == 2
