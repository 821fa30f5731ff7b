import codecs
import csv
import json
import os
import subprocess
import sys

import pytest
from PIL import Image
from pycocotools.coco import COCO
from saved_runs import CLASSES, photo, saved_run

from memdet.cli import main
from memdet.inference.outputs import OutputFolder
from memdet.inference.result import Detection, Result


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("run"), max_detections=5)


def predict(*words):
    return main(["predict", *map(str, words), "--threshold", "0.1"])


@pytest.mark.windows
def test_json_coco_results_and_drawings_are_written(run, tmp_path, capsys):
    photo(tmp_path / "in" / "one" / "ü 1.png")
    photo(tmp_path / "in" / "two" / "ü 1.jpg", height=90, width=70)

    assert predict(run, tmp_path / "in", "--output", tmp_path / "out", "--json") == 0

    printed = json.loads(capsys.readouterr().out)
    written = json.loads((tmp_path / "out" / "predictions.json").read_text(encoding="utf-8"))
    drawn = [item.pop("drawn") for item in written]
    assert written == printed
    assert drawn == ["drawn/ü 1.jpg", "drawn/ü 1-2.jpg"]
    with Image.open(tmp_path / "out" / drawn[1]) as picture:
        assert picture.size == (70, 90)
    best = printed[1]["detections"][0]
    assert set(best) == {"label", "score", "box", "mask"}

    images = COCO(tmp_path / "out" / "coco_images.json")
    results = images.loadRes(str(tmp_path / "out" / "coco_results.json"))
    first = results.imgToAnns[2][0]
    x, y, width, height = first["bbox"]
    assert [x, y, x + width, y + height] == pytest.approx(best["box"])
    assert images.cats[first["category_id"]]["name"] == best["label"] in CLASSES
    assert results.annToMask(first).shape == (90, 70)


def test_a_bad_image_is_named_and_the_rest_are_predicted(run, tmp_path, capsys):
    (tmp_path / "a.jpg").touch()
    photo(tmp_path / "b.jpg")

    assert predict(run, tmp_path, "--json") == 2

    output = capsys.readouterr()
    assert [len(item["detections"]) for item in json.loads(output.out)] == [0, 5]
    assert "a.jpg: the file is empty" in output.err
    assert "Found 5 objects in 1 image. 1 could not be read." in output.err


def test_drawings_are_never_taken_for_input_nor_written_over_it(run, tmp_path, capsys):
    photo(tmp_path / "a.jpg")
    for _ in range(2):
        assert predict(run, tmp_path, "--output", tmp_path) == 0
    assert os.listdir(tmp_path / "drawn") == ["a.jpg"]
    assert predict(run, tmp_path / "drawn" / "a.jpg", "--output", tmp_path) == 2
    assert "drawings would replace it" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["predictions.json", "coco_results.json", "coco_images.json"])
def test_a_users_own_json_is_replaced_only_when_asked(run, tmp_path, capsys, name):
    image, theirs = photo(tmp_path / "a.png"), '[\n{"image_id": 7, "category_id": 1}]'
    (tmp_path / name).write_text(theirs, encoding="utf-8")

    assert predict(run, image, "--output", tmp_path) == 2

    assert f"{name} was not written by memdet" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["a.png", name]
    assert (tmp_path / name).read_text(encoding="utf-8") == theirs
    assert predict(run, image, "--output", tmp_path, "--overwrite") == predict(run, image, "--output", tmp_path) == 0


def test_a_drawing_replaces_an_earlier_drawing_but_not_a_users_picture(run, tmp_path):
    out, images = tmp_path / "out", [photo(tmp_path / name) for name in ("a.png", "b.png")]
    theirs = photo(out / "drawn" / "a.jpg").read_bytes()
    for image in (*images, *images):
        assert predict(run, image, "--output", out) == 0
    assert sorted(os.listdir(out / "drawn")) == ["a-2.jpg", "a.jpg", "b.jpg"]
    assert (out / "drawn" / "a.jpg").read_bytes() == theirs


def test_overrides_are_told_from_files_and_batches_keep_the_order(run, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [photo(tmp_path / name).name for name in ("z=1.png", "a.png", "m.png")]
    assert predict(run, names[0], "model.max_detections=2", *names[1:], "--batch-size=2", "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert [(item["file"], len(item["detections"])) for item in printed] == [(name, 2) for name in names]


def test_wildcards_are_expanded_for_shells_that_do_not(run, tmp_path, capsys):
    for name in ("a.png", "b.png", "c.jpg"):
        photo(tmp_path / name)
    assert predict(run, tmp_path / "*.png") == 0
    assert [line.split(": ")[0][-5:] for line in capsys.readouterr().out.splitlines()] == ["a.png", "b.png"]


@pytest.mark.parametrize(("name", "message"), [("", "holds no images"), ("gone.jpg", "does not exist")])
def test_having_no_image_is_one_message(run, tmp_path, capsys, name, message):
    assert predict(run, tmp_path / name, "--json") == 2
    assert capsys.readouterr() == ("", f"memdet: {tmp_path / name} {message}.\n")


def test_ctrl_c_keeps_what_was_predicted(run, tmp_path, monkeypatch):
    def one_image(*_):
        yield photo(tmp_path / "a.png")
        raise KeyboardInterrupt

    monkeypatch.setattr("memdet.inference.inputs.input_files", one_image)
    assert predict(run, tmp_path, "--output", tmp_path / "out", "--no-draw") == 130
    assert len(json.loads((tmp_path / "out" / "coco_results.json").read_text(encoding="utf-8"))) == 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vitdet", "yolos"])
def test_a_new_process_needs_only_the_moved_folder(tmp_path, kind):
    saved_run(tmp_path / "made here", kind).rename(tmp_path / "moved")
    photo(tmp_path / "a.png")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "MEMDET_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "memdet", "predict", "moved", "a.png", "--json", "--threshold", "0"]

    output = subprocess.run(command, cwd=tmp_path, env=os.environ | offline, capture_output=True, check=True).stdout

    assert json.loads(output)[0]["detections"][0]["label"] in CLASSES


def table_in(folder, delimiter=","):
    with (folder / "detections.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_the_table_has_a_row_for_each_detection_of_the_chosen_classes(run, tmp_path, capsys):
    image = photo(tmp_path / 'ü, "1".png' if os.name != "nt" else tmp_path / "ü, 1.png")
    words = "--classes", "disc, 2", "model.max_detections=50", "--output", tmp_path / "out", "--json"
    assert predict(run, image, *words) == 0

    (printed,) = json.loads(capsys.readouterr().out)
    head, *rows = table_in(tmp_path / "out")
    assert (tmp_path / "out" / "detections.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert head == ["file", "frame", "time", "label", "class_id", "score", "x0", "y0", "x1", "y1"]
    assert rows and {row[3] for row in rows} <= {"disc", "star"}
    for row, item in zip(rows, printed["detections"], strict=True):
        assert row[:5] == [str(image), "", "", item["label"], str(CLASSES.index(item["label"]))]
        assert [float(cell) for cell in row[5:]] == pytest.approx([item["score"], *item["box"]], abs=0.006)


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(1)", " \t=1", "a;=1", "a\n=1"])
def test_a_name_never_becomes_a_formula(tmp_path, name):
    with OutputFolder(tmp_path, [name], draw=False, table=True) as folder:
        folder.add(Result(name, 9, 9, (Detection(name, 0, 0.5, (1, 2, 3, 4)),)))
    assert table_in(tmp_path)[1][3].replace("'", "") == name
    for delimiter in ",;\t":
        cells = [cell for row in table_in(tmp_path, delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_a_users_own_table_stays_unless_overwritten(run, tmp_path, capsys):
    (tmp_path / "detections.csv").write_bytes(b"file,frame,time,label")
    assert predict(run, photo(tmp_path / "a.png"), "--output", tmp_path) == 0
    assert len(table_in(tmp_path)) == 1 and "detections.csv was not written by memdet" in capsys.readouterr().err
    assert predict(run, tmp_path / "a.png", "--output", tmp_path, "--overwrite") == 0
    assert predict(run, tmp_path / "a.png", "--output", tmp_path, "model.max_detections=2") == 0
    assert len(table_in(tmp_path)) == 3
