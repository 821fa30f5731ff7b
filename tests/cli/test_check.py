import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from label_files import SCENES, WRITERS, Scene, write, write_coco, write_yolo
from PIL import Image

import memdet
from memdet.cli import main
from memdet.data.annotations.drawing import class_color
from memdet.data.datasets.demo import write_scenes

CVAT_WITH_ONE_TURNED_BOX = """<annotations><image id="0" name="images/train/a.png" width="40" height="30">
<box label="cat" xtl="5" ytl="10" xbr="25" ybr="15" rotation="20.00"/>
<box label="cat" xtl="5" ytl="20" xbr="25" ybr="25"/>
</image></annotations>"""


def check(capsys, *arguments):
    status = main(["check", *map(str, arguments)])
    output = capsys.readouterr()
    return status, json.loads(output.out) if "--json" in arguments else output.out + output.err


def contents(root):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in root.rglob("*")}


@pytest.mark.parametrize("format", WRITERS)
def test_the_counts_are_the_labels_and_the_data_is_untouched(tmp_path, capsys, format):
    before = contents(WRITERS[format](tmp_path))
    status, report = check(capsys, tmp_path, "--json")
    assert (status, report["format"], report["classes"], report["problems"]) == (0, format, ["cat", "dog"], [])
    counts = {name: (split["images"], split["objects"], split["per_class"]) for name, split in report["splits"].items()}
    assert counts == {"train": (2, 3, {"cat": 1, "dog": 2}), "val": (1, 1, {"cat": 1, "dog": 0})}
    assert (report["image_width"]["max"], report["object_size"]["max"], report["densest"]["objects"]) == (50, 34.6, 2)
    assert Path(report["sheet"]).is_file()
    assert contents(tmp_path) == before


def test_problems_are_grouped_with_file_and_line_and_exit_2(tmp_path, capsys):
    labels = write(write_yolo(tmp_path) / "labels/train/b.txt", "1 0.5 0.5 1.002 1\n" + "0 412 9 9 9\n" * 12)
    (tmp_path / "images/val/c.png").unlink()
    status, text = check(capsys, tmp_path)
    assert status == 2
    for words in ("ERROR: Labels that cannot be read (12)", f"{labels}, line 2: x is 412", "and 2 more", "13 errors"):
        assert words in text
    assert "line 13" in check(capsys, tmp_path, "--all")[1]
    problems = check(capsys, tmp_path, "--json")[1]["problems"]
    assert [(entry["kind"], entry["severity"], entry["line"]) for entry in problems[-3:]] == [
        ("bad-label", "error", 13),
        ("missing-image", "error", None),
        ("clipped-box", "repaired", 1),
    ]


def test_bad_images_that_training_would_skip_stop_nothing_unless_none_is_left(tmp_path, capsys):
    write_yolo(tmp_path)
    skip = "dataloader.dataset.skip_bad_images=True"
    (tmp_path / "images/train/a.png").write_bytes(b"not an image")
    assert check(capsys, tmp_path)[0] == 2
    status, text = check(capsys, tmp_path, skip)
    assert status == 0 and "a.png" in text and "Ready to train, without the images" in text and skip not in text

    (tmp_path / "images/train/b.png").write_bytes(b"not an image")
    status, text = check(capsys, tmp_path, skip)
    assert status == 2 and "[nothing-to-learn]" in text and skip not in text


def test_turned_boxes_are_counted(tmp_path, capsys):
    write_yolo(tmp_path)
    assert "turned" not in check(capsys, tmp_path)[1].replace(str(tmp_path), "")
    write(tmp_path / "annotations.xml", CVAT_WITH_ONE_TURNED_BOX)
    (split,) = check(capsys, tmp_path / "annotations.xml", "--json")[1]["splits"].values()
    assert (split["objects"], split["turned"]) == (2, 1)
    assert "with a turned box" in check(capsys, tmp_path / "annotations.xml")[1]


def test_doubtful_labels_are_warnings_that_do_not_stop_training(tmp_path, capsys):
    twice = Scene("d", objects=[("Cat", [1, 1, 9, 9], None)] * 2)
    status, report = check(capsys, write_coco(tmp_path, [*SCENES, twice], ["cat", "dog", "Cat", "emu"]), "--json")
    assert status == 0
    assert [entry["kind"] for entry in report["problems"]] == ["similar-classes", "untrained-class", "repeated-object"]


def test_a_folder_without_labels_still_gives_json(tmp_path, capsys):
    status, report = check(capsys, tmp_path, "--json")
    assert status == 2
    assert "no labels" in report["problems"][0]["message"]


def test_the_sheet_goes_where_asked_but_never_into_the_data(tmp_path, capsys):
    data = write_coco(tmp_path / "data")
    assert check(capsys, data, "--output", tmp_path / "out" / "sheet.png")[0] == 0
    with Image.open(tmp_path / "out" / "sheet.png") as sheet:
        assert (np.array(sheet) == class_color(1)).all(2).sum() > 1000
    status, text = check(capsys, data, "--output", data / "images")
    assert (status, "inside the dataset" in text) == (2, True)


@pytest.mark.windows
def test_it_prints_any_class_name_on_a_windows_console_and_loads_no_torch(tmp_path):
    write_coco(tmp_path, [Scene("a", objects=[("[b]猫", [1, 1, 9, 9], None)])], ["[b]猫"])
    script = "import sys; from memdet.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(Path(memdet.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", script, "check", tmp_path], capture_output=True, env=environment)
    assert (result.returncode, rb"[b]\u732b" in result.stdout) == (0, True)


def test_several_datasets_and_their_keys_are_taken_as_train_takes_them(tmp_path, capsys):
    first, second = write_coco(tmp_path / "txt ${x}"), write_yolo(tmp_path / "b=c")
    status, report = check(
        capsys, first, "dataloader.dataset.classes={cat: pet, dog: null}", "--data", second, "--json"
    )
    assert (status, report["splits"]["train"]["images"], report["splits"]["train"]["per_class"]) == (0, 4, {"pet": 2})
    assert check(capsys, first, second, "--classes", "dog", "--json")[1]["classes"] == ["dog"]
    assert "Did you mean 'dataloader.dataset.encoding'" in check(capsys, first, "dataloader.dataset.encodng=gbk")[1]


@pytest.mark.parametrize("name", ["sheet.jpg", "sheet.png"])
def test_a_sheet_replaces_an_earlier_sheet_and_no_other_file(name, tmp_path, capsys):
    data, path = tmp_path / "data", tmp_path / name
    write_scenes(data, {"train": 2})
    assert [check(capsys, data, "--output", path)[0] for _ in range(2)] == [0, 0]
    Image.new("RGB", (64, 64), "navy").save(path)
    before = path.read_bytes()
    status, text = check(capsys, data, "--output", path)
    assert status == 2 and "was not written by memdet check" in text and path.read_bytes() == before
