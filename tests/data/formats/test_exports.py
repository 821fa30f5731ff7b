"""What holds for every format that lists many images in a file, and for formats that are not read."""

import re
from dataclasses import replace

import pytest
from label_files import SCENES, WRITERS, kinds, scenes_of, write, write_image
from tool_exports import EXPORTS, create_ml_entry, csv_text, studio_task

from memdet import load_dataset
from memdet.data.checks.labels import check_dataset
from memdet.data.formats.registry import FORMATS
from memdet.data.options import CHOICES
from memdet.errors import DataError

every_export = pytest.mark.parametrize("export", EXPORTS)


def test_every_reader_can_be_named():
    assert CHOICES["format"] == ("auto", *FORMATS)


@pytest.mark.parametrize("format", WRITERS)
def test_a_stray_table_or_task_list_beside_other_labels_is_not_read(tmp_path, format):
    WRITERS[format](tmp_path)
    write(tmp_path / "boxes.csv", csv_text(SCENES[:1]))
    write(tmp_path / "project-1.json", [studio_task(SCENES[0])])
    dataset = load_dataset(tmp_path)
    assert (dataset.format, scenes_of(dataset)) == (format, SCENES)
    assert scenes_of(load_dataset(tmp_path, format="csv")) == SCENES[:1]


def test_labelimgs_file_for_each_image_is_read_whatever_the_image_is_called(tmp_path):
    scenes = [SCENES[0], replace(SCENES[1], name="test")]
    for scene in scenes:
        write(tmp_path / f"{scene.name}.json", [create_ml_entry(scene)])
        write_image(tmp_path / f"{scene.name}.png", scene.width, scene.height)
    assert scenes_of(load_dataset(tmp_path)) == scenes


@every_export
def test_an_image_that_is_missing_is_named(tmp_path, export):
    next(EXPORTS[export](tmp_path).rglob("b.png")).unlink()
    problems = check_dataset(load_dataset(tmp_path))
    assert kinds(problems) == ["missing-image"] and problems[0].file.endswith("b.png")


@pytest.mark.parametrize(
    ("format", "name", "mebibytes"),
    [("cvat", "a.xml", 512), ("labelstudio", "a.json", 512), ("createml", "a.json", 512), ("csv", "a.csv", 256)],
)
def test_a_file_over_its_limit_is_refused_unread(tmp_path, format, name, mebibytes):
    with (tmp_path / name).open("wb") as file:
        file.truncate((mebibytes + 1) << 20)
    with pytest.raises(DataError, match=f"the limit is {mebibytes} MiB"):
        load_dataset(tmp_path / name, format=format)


@pytest.mark.parametrize("whole_folder", [True, False])
@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("annotations/a.txt", "20,10,40,20,1,4,0,0\n5,5,9,9,0,0,0,0\n", "VisDrone"),
        ("label_2/a.txt", "Car 0.00 0 -1.5 20.0 10.0 60.0 30.0 1.5 1.6 3.9 1.0 1.7 20.0 -1.5\r\n", "KITTI"),
        ("gt/gt.txt", "1,1,912,484,97,109,0,7,1\n", "MOT"),
        ("_annotations.txt", "a.png 1,2,9,8,0 3,4,9,9,1\n", "Keras YOLO"),
        ("boxes.csv", "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\na,x,/m/01,1,0,1,0,1\n", "Open Images"),
        ("via_region_data.json", {"a.png9": {"filename": "a.png", "regions": [{"shape_attributes": {}}]}}, "VIA"),
        ("ann/a.png.json", {"size": {}, "objects": [{"classTitle": "cat", "geometryType": "bitmap"}]}, "Supervisely"),
        ("annotations.xml", '<annotations><track id="0"><box frame="0"/></track></annotations>', "CVAT for video"),
        ("train.tfrecord", b"\0", "TFRecord"),
        ("Boxes.XLSX", b"PK", "Excel"),
        ("data.tar.gz", b"\x1f\x8b", "tar archive"),
        ("data.rar", b"Rar!", "RAR"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_known_format_that_is_not_read_is_refused_by_its_name(tmp_path, name, content, format, whole_folder):
    write_image(tmp_path / "images" / "a.png")
    path = write(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{re.escape(path.name)}.*{format}"):
        load_dataset(tmp_path if whole_folder else path)


def test_a_lone_json_file_that_is_not_recognised_is_named_with_what_is_wrong(tmp_path):
    write_image(tmp_path / "a.png")
    write(tmp_path / "labels.json", '// exported today\n{"images": []}')
    with pytest.raises(DataError, match=r"no labels.*labels\.json, line 1: this is not valid JSON"):
        load_dataset(tmp_path)
