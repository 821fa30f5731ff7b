import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from saved_runs import saved_run

import memdet
from memdet.cli import main
from memdet.inference import prediction
from memdet.inference.predictor import Predictor
from memdet.structures import Instances

LABELS = "_annotations.coco.json"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, no_report):
    folder = tmp_path_factory.mktemp("audit")
    data = tiny.scenes(folder / "data", train=12, val=6)
    memdet.train(**tiny.selection("vitdet", data, folder / "run", {"train.max_iter": 1}))
    return folder


@pytest.fixture
def perfect_model(trained, monkeypatch):
    """Stands in for the model: it finds the true objects of a scene, wherever its file lies."""
    truths = {}
    for records in memdet.load_dataset(trained / "data").splits.values():
        for record in records:
            boxes, classes = zip(*((each["bbox"], each["category_id"]) for each in record["annotations"]), strict=True)
            found = Instances(np.array(boxes, np.float32), np.array(classes), np.full(len(boxes), 0.9, np.float32))
            truths[Path(record["file_name"]).read_bytes()] = found
    predict = Predictor.run

    def run(self, sources, *options, **keywords):
        for result in predict(self, sources, *options, **keywords):
            yield result if result.error else replace(result, prediction=truths[Path(result.file).read_bytes()])

    monkeypatch.setattr(Predictor, "run", run)


@pytest.fixture
def flawed(trained, tmp_path):
    """The run's data in a new place, with one mistake of each kind, and those mistakes as an audit should list them."""
    data = shutil.copytree(trained / "data", tmp_path / "=data")
    train, val = (json.loads((data / split / LABELS).read_bytes()) for split in ("train", "val"))
    names = {each["id"]: each["name"] for each in train["categories"]}

    def first_of(labels, image):
        label = next(each for each in labels["annotations"] if each["image_id"] == image)
        return label, names[label["category_id"]]

    swapped, true_class = first_of(train, 2)
    swapped["category_id"] = swapped["category_id"] % 3 + 1
    dropped, dropped_class = first_of(train, 5)
    train["annotations"].remove(dropped)
    loose, loose_class = first_of(val, 1)
    loose["bbox"][2:] = [side * 0.7 for side in loose["bbox"][2:]]
    del loose["segmentation"]
    val["annotations"].append({"id": 999, "image_id": 3, "category_id": 1, "bbox": [0, 0, 6, 6]})
    for split, labels in (("train", train), ("val", val)):
        (data / split / LABELS).write_text(json.dumps(labels), encoding="utf-8")
    return data, {
        (str(data / "train" / "0002.jpg"), "wrong-class", names[swapped["category_id"]], true_class),
        (str(data / "train" / "0005.jpg"), "missing", None, dropped_class),
        (str(data / "val" / "0001.jpg"), "loose", loose_class, loose_class),
        (str(data / "val" / "0003.jpg"), "spurious", names[1], None),
    }


def test_the_planted_mistakes_are_all_that_is_listed_and_no_label_changes(trained, flawed, perfect_model, capsys):
    data, planted = flawed
    before = {path: path.read_bytes() for path in data.rglob("*.*")}

    for _ in range(2):  # the second time, the first one's table lies among the data
        assert main(["audit", str(trained / "run"), "--data", str(data), "--output", str(data / "out"), "--json"]) == 0
        printed = capsys.readouterr()
        findings = json.loads(printed.out)
        assert sorted(map(str, planted)) == sorted(
            str((each["file"], each["kind"], each["label"], each["suggested"])) for each in findings
        )

    assert [each["score"] for each in findings] == sorted((each["score"] for each in findings), reverse=True)
    assert "train (12 images, 2 listed): The model was trained on these" in printed.err
    assert "val (6 images, 2 listed): The model was not trained on these" in printed.err
    assert all(path.read_bytes() == content for path, content in before.items())
    with (data / "out" / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["file"], row["kind"]) for row in rows] == [(each["file"], each["kind"]) for each in findings]
    [spurious] = (row for row in rows if row["kind"] == "spurious")
    assert [spurious[name] for name in ("x0", "x1", "suggested", "suggested_x0")] == ["0.0", "6.0", "", ""]


def test_other_data_is_divided_into_what_the_run_has_learned_and_the_rest(trained, perfect_model, tmp_path):
    other = shutil.copytree(trained / "data" / "val", tmp_path / "other")
    labels = json.loads((other / LABELS).read_bytes())
    shutil.copy(trained / "data" / "train" / "0001.jpg", other / "seen.jpg")
    labels["images"].append({"id": 99, "file_name": "seen.jpg", "height": 128, "width": 128})
    labels["categories"][0]["name"] = "plate"  # the model takes these for discs, which is no mistake of the labels
    (other / LABELS).write_text(json.dumps(labels), encoding="utf-8")

    result = memdet.audit(trained / "run", other)

    assert [(each.images, each.learned) for each in result.splits] == [(1, True), (6, False)]
    assert {(Path(each.file).name, each.kind) for each in result} == {("seen.jpg", "missing")}
    assert result.page is None
    assert [each.learned for each in memdet.audit(saved_run(tmp_path / "foreign"), other).splits] == [None]


def test_a_split_without_labels_is_left_out_and_lowers_no_score(trained, flawed, perfect_model, caplog):
    data, _ = flawed
    without = memdet.audit(trained / "run", data)
    shutil.copytree(data / "val", data / "test")
    labels = json.loads((data / "test" / LABELS).read_bytes())
    (data / "test" / LABELS).write_text(json.dumps(labels | {"annotations": []}), encoding="utf-8")

    assert memdet.audit(trained / "run", data) == without
    assert "The test split has no labels" in caplog.text


def test_a_changed_validation_split_is_not_called_unseen_without_a_warning(trained, perfect_model, caplog):
    detector = memdet.Detector.load(trained / "run")
    detector.fingerprint = "of other images"
    memdet.audit(detector)
    assert "may have learned some of them" in caplog.text


def test_the_table_names_the_users_zip_and_not_its_copy_in_the_cache(trained, flawed, perfect_model, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "export"), "zip", flawed[0])
    table = memdet.audit(trained / "run", archive, output=tmp_path / "out").table
    with table.open(encoding="utf-8-sig", newline="") as file:
        assert [row["file"].startswith(archive) for row in csv.DictReader(file)] == [True] * 4


def test_no_mask_is_pasted_or_kept(trained, tmp_path, monkeypatch):
    run = saved_run(tmp_path / "run", masks=True, score_threshold=0.0)
    pasted = []
    monkeypatch.setattr(prediction, "paste_mask", lambda *arguments: pasted.append(arguments))
    memdet.audit(run, trained / "data" / "val")
    assert not pasted
    memdet.Detector.load(run).predict(trained / "data" / "val" / "0001.jpg", threshold=0)
    assert pasted


def test_a_real_model_in_tiles_is_audited_into_the_runs_folder_past_a_bad_image(trained, tmp_path, capsys):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    data = tiny.scenes(tmp_path / "data", train=0, val=2)
    (data / "val" / "0002.jpg").write_bytes(b"no image")
    words = ["audit", str(run), "--data", str(data), "--tile-size", "96"]

    assert main(words) == 2
    printed = capsys.readouterr()
    assert "in tiles of 96 pixels" in printed.err and "0002.jpg" in printed.err
    assert "Train it for longer" in " ".join(printed.out.split())
    assert "0001.jpg" in (run / "audit" / "audit.html").read_text(encoding="utf-8")

    (run / "audit" / "audit.csv").write_text("my notes", encoding="utf-8")
    assert main(words) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (run / "audit" / "audit.csv").read_text(encoding="utf-8") == "my notes"


def test_a_model_of_oriented_boxes_gives_corners_for_the_label_and_the_suggestion(trained, tmp_path):
    run = saved_run(tmp_path / "run", oriented=True, masks=False, score_threshold=0.0)
    findings = memdet.audit(run, trained / "data" / "val", output=tmp_path / "out")
    shapes = {(np.shape(each.corners), np.shape(each.suggested_corners)) for each in findings if each.suggested}
    assert shapes == {((4, 2), (4, 2))}
    assert "suggested_dy" in findings.table.read_text(encoding="utf-8")
