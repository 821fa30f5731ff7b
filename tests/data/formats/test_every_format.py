import json
import random
import re
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import SCENES, WRITERS, Scene, kinds, scenes_of, write, write_coco, write_voc
from tool_exports import EXPORTS

from memdet import load_dataset
from memdet.data.checks.labels import check_dataset
from memdet.data.checks.statistics import summarise
from memdet.data.datasets.catalog import read_dataset
from memdet.errors import DataError

every_format = pytest.mark.parametrize("format", WRITERS)
NAMES = ["no", "007", "1e3", "null", "a: b", "${x}", "<b>&", "#1", "chat élevé", "猫", "a/b\\c", "it's", "[x]"]
NAMES += ["a, b", "a;b", '"q"']


def label_files(root):
    return sorted(path for path in root.rglob("*") if path.suffix in (".json", ".xml", ".txt", ".yaml", ".csv"))


@st.composite
def scene_lists(draw, polygons=True):
    scenes = []
    for number in range(draw(st.integers(1, 3))):
        width, height = draw(st.integers(8, 70)), draw(st.integers(8, 70))
        objects = []
        for _ in range(draw(st.integers(number == 0, 3))):
            x0, y0 = draw(st.integers(0, 4 * width - 8)) / 4, draw(st.integers(0, 4 * height - 8)) / 4
            x1, y1 = draw(st.integers(int(x0) + 2, width)), draw(st.integers(int(y0) + 2, height))
            polygon = draw(st.sampled_from([None, [x0, y0, x1, y0 + 1, x0 + 0.5, y1]])) if polygons else None
            objects.append((draw(st.sampled_from(NAMES)), [x0, y0, x1, y1], polygon))
        split = draw(st.sampled_from(["train", "val", "test"]))
        scenes.append(Scene(f"{number} é#%.v2", width, height, objects, split))
    return scenes


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(scenes=scene_lists())
def test_the_same_labels_in_any_format_give_the_same_records(tmp_path_factory, scenes):
    classes = sorted({name for scene in scenes for name, _, _ in scene.objects})
    areas = []
    for format, writer in WRITERS.items():
        dataset = load_dataset(writer(tmp_path_factory.mktemp("set"), scenes, classes))
        assert (dataset.format, dataset.classes, dataset.problems) == (format, classes, [])
        assert scenes_of(dataset) == scenes
        areas.append([entry["area"] for split in dataset.splits.values() for r in split for entry in r["annotations"]])
        assert areas[-1] == pytest.approx(areas[0], abs=1e-3)


@pytest.mark.parametrize("export", EXPORTS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_generated_labels_come_back_from_a_tools_own_export(tmp_path_factory, export, data):
    scenes = data.draw(scene_lists(polygons=export not in ("csv", "createml")))
    classes = sorted({name for scene in scenes for name, _, _ in scene.objects})
    dataset = load_dataset(EXPORTS[export](tmp_path_factory.mktemp("set"), scenes, classes))
    assert (dataset.format, dataset.classes, dataset.problems) == (export.split()[0], classes, [])
    assert scenes_of(dataset) == scenes


# Each is a key, a tag or a sign by which some format is recognised.
TELLING_NAMES = ["data", "shapes", "image", "imagePath", "categories", "annotations", "from_name", "names", "names: x"]
TELLING_NAMES += ["{x}", '"data":', "<annotations>", "<annotation>", "score", "xmin", "class", "FeatureCollection"]


@pytest.mark.parametrize("format", WRITERS | EXPORTS)
def test_a_class_name_says_nothing_of_the_format(tmp_path, format):
    for number, name in enumerate(NAMES + TELLING_NAMES):
        scenes = [Scene("a", objects=[(name, [4, 6, 20, 18], None)])]
        (folder := tmp_path / str(number)).mkdir()
        dataset = load_dataset((WRITERS | EXPORTS)[format](folder, scenes, [name]))
        assert (dataset.format, dataset.problems, scenes_of(dataset)) == (format.split()[0], [], scenes)


@pytest.mark.parametrize("export", ["labelstudio", "createml", "csv"])
@pytest.mark.parametrize("stem", [None, "other"])
def test_a_split_whose_file_is_empty_is_not_lost_in_silence(tmp_path, export, stem):
    (path,) = [path for path in label_files(EXPORTS[export](tmp_path)) if "val" in str(path.relative_to(tmp_path))]
    path.write_bytes(b"")
    path = path.rename(path.with_stem(stem or path.stem))
    try:
        said = str([problem.file for problem in load_dataset(tmp_path).problems])
    except DataError as error:
        said = str(error)
    assert path.name in said


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


@pytest.mark.windows
@every_format
@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_other_tools_save_them_give_the_clean_result(tmp_path, format, how):
    scenes = [Scene("été 1", objects=[("café", [4, 6, 20, 18], None)])]
    WRITERS[format](tmp_path, scenes, ["café"])
    for path in label_files(tmp_path):
        path.write_bytes(SAVED_AS[how](path.read_text(encoding="utf-8")))
    dataset = load_dataset(tmp_path)
    assert scenes_of(dataset) == scenes
    assert set(kinds(check_dataset(dataset))) == ({"code-page"} if how == "cp1252" else set())


@pytest.mark.windows
@every_format
def test_letter_case_and_stray_system_files_change_nothing(tmp_path, format):
    root = WRITERS[format](tmp_path / "my data #1")
    for path in [*root.rglob("*.png"), *label_files(root)]:
        write(path.with_name(f"._{path.name}"), b"\0\5\x16\7")
        write(root / "__MACOSX" / path.name, b"\0\5\x16\7")
        write(path.parent / "Thumbs.db", b"\xd0\xcf")
        write(path.parent / ".ipynb_checkpoints" / path.name, path.read_bytes())
        path.rename(path.with_name(path.name.upper() if path.suffix == ".png" else path.stem + path.suffix.upper()))
    dataset = load_dataset(root)
    # Where the file system ignores case, an image keeps the spelling of its labels.
    assert [replace(scene, name=scene.name.lower()) for scene in scenes_of(dataset)] == list(SCENES)
    assert all(Path(record["file_name"]).is_file() for split in dataset.splits.values() for record in split)
    assert check_dataset(dataset) == []


@every_format
def test_labels_edited_since_the_last_load_are_seen(tmp_path, format):
    load_dataset(WRITERS[format](tmp_path))
    edited = [replace(SCENES[0], objects=[("dog", [4, 6, 20, 18], None), SCENES[0].objects[1]]), *SCENES[1:]]
    assert scenes_of(load_dataset(WRITERS[format](tmp_path, edited))) == edited


@every_format
def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path, format):
    WRITERS[format](tmp_path)
    (tmp_path / "train").mkdir(exist_ok=True)
    next(tmp_path.rglob("c.png")).rename(tmp_path / "train" / "c.png")
    problems = check_dataset(load_dataset(tmp_path))
    assert [problem.kind for problem in problems if problem.severity == "error"] == ["missing-image"]


@every_format
def test_labels_load_without_their_images(tmp_path, format):
    WRITERS[format](tmp_path)
    for image in tmp_path.rglob("*.png"):
        image.unlink()
    dataset = load_dataset(tmp_path)
    assert {name: records.object_counts.tolist() for name, records in dataset.splits.items()} == {
        "train": [2, 1],
        "val": [1],
    }
    assert kinds(check_dataset(dataset)) == ["missing-image"] * 3


def test_two_formats_in_one_folder_need_the_override(tmp_path):
    write_voc(write_coco(tmp_path), SCENES[:1])
    with pytest.raises(DataError, match=r"several formats.*dataloader\.dataset\.format=coco\|voc"):
        load_dataset(tmp_path)
    assert [scene.name for scene in scenes_of(load_dataset(tmp_path, format="voc"))] == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.zip", b"PK", "no zip archive"),
        ("labels.csv", "a,1,2", "needs a header"),
        ("labels.pdf", "a,1,2", "not a label file"),
        ("export.json", "[{}]", "not COCO JSON"),
        ("cvat.xml", "<annotations/>", "CVAT"),
        ("big.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("deep.json", "[" * 200_000, "nested"),
        ("deep.xml", "<annotation>" + "<a>" * 200_000, "nested"),
        ("deep.yaml", "names: " + "[" * 2_000, "nested"),
        ("laughs.xml", '<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><annotation>&c;</annotation>', "entities"),
        ("laughs.yaml", "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "alias"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else None,
)
def test_files_that_cannot_be_labels_are_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"(?s){name}.*{message}"):
        load_dataset(write(tmp_path / name, content))


def test_a_file_over_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.xml").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(DataError, match="65 MiB, and the limit is 64 MiB"):
        load_dataset(tmp_path)


TOKEN = re.compile(rb'"[^"]*"|[\w.]+|\S')
ODD = [b"", b"null", b"-1", b"0", b"1e999", b"1e300", b"NaN", b"9" * 400, b"true", b"[]", b"{}", b"[[]]", b"[1,2]"]
ODD += [b'""', b'"x"', b'"\\u0000"', b'"\\ud800"', b'{"a":1}', b"\xff", b"\0", b"<", b"*", b"\n", b"..", b"0.5"]


@pytest.mark.parametrize("format", WRITERS | EXPORTS)
def test_mutated_files_give_problems_or_a_clear_error(tmp_path, format):
    scenes = [replace(SCENES[0], objects=[*SCENES[0].objects, ("cat", [4, 6, 20, 18], [4, 6, 20, 8, 10, 18])])]
    files = label_files((WRITERS | EXPORTS)[format](tmp_path, scenes))
    rng, stopped = random.Random(0), 0
    for _ in range(150):
        path = rng.choice(files)
        clean = path.read_bytes()
        start, end = rng.choice(list(TOKEN.finditer(clean))).span()
        path.write_bytes(clean[:start] + (rng.choice(ODD) + clean[end:] if rng.random() < 0.9 else b""))
        try:
            dataset = read_dataset(tmp_path)
            problems = check_dataset(dataset)
            json.dumps([summarise(dataset, problems), *map(list, dataset.splits.values())], allow_nan=False)
            stopped += any(problem.severity == "error" for problem in problems)
        except DataError as error:
            assert tmp_path.name in str(error)
            stopped += 1
        path.write_bytes(clean)
    assert 30 < stopped < 150


@pytest.mark.parametrize(
    ("folder", "images", "objects", "most"),
    [
        ("bccd", {"train": 205, "val": 87, "test": 72}, 4888, 30),
        ("microcontrollers", {"train": 142, "test": 7}, 177, 4),
        ("bottles", {"train": 327, "val": 32, "test": 16}, 1380, 7),
        ("nuclei", {"train": 133}, 5873, 198),
        ("formats/cvat_coco_poly", {"train": 50}, 1414, None),
        ("formats/cvat_coco_rle", {"train": 1}, 1, 1),
        ("formats/roboflow_yolo", {"val": 66, "test": 33}, 572, None),
        ("formats/labelme_poly", {"train": 150}, 191, None),
        ("formats/datumaro/coco_dataset/coco_instances", {"train": 1, "val": 1}, 3, 2),
        ("formats/datumaro/coco_dataset/coco_roboflow", {"train": 1, "val": 1}, 3, 2),
        ("formats/datumaro/voc_dataset/voc_dataset1", {"train": 1, "test": 1}, 2, 2),
        ("formats/datumaro/yolo_dataset/labels", {"train": 1, "val": 1}, 4, 2),
        ("formats/datumaro/yolo_dataset/annotations", {"train": 1}, 2, 2),
        ("formats/datumaro/yolo_dataset/strict", {"train": 1}, 2, 2),
    ],
)
def test_public_datasets_load_with_their_published_counts(real_data, folder, images, objects, most):
    splits = load_dataset(real_data / folder).splits
    counts = [len(record["annotations"]) for records in splits.values() for record in records]
    assert {name: len(records) for name, records in splits.items()} == images
    assert sum(counts) == objects
    assert most in (None, max(counts))


def test_roboflows_exports_of_one_project_agree_and_its_oriented_one_is_dotas(real_data):
    root = real_data / "formats/datumaro/roboflow_dataset"
    coco, voc, yolo = (scenes_of(load_dataset(root / format)) for format in ("coco", "voc", "yolo"))
    assert coco == voc == yolo
    oriented = load_dataset(root / "yolo_obb")
    assert (oriented.format, oriented.splits["train"].corners[1].tolist()) == ("dota", [[1, 1], [5, 1], [5, 5], [1, 5]])


@pytest.mark.parametrize(
    ("names", "are_alike"),
    [
        *((["car", other], True) for other in ("car.", "ｃａｒ", "Car", "'car'", "car。", "сar", "ca\u00adr")),
        *((names, False) for names in (["C", "C++"], ["crack <5mm", "crack >5mm"], ["1.5", "15"], [".", ","])),
    ],
)
def test_class_names_that_look_alike_get_a_message(tmp_path, names, are_alike):
    write_coco(tmp_path, [Scene("a", objects=[(name, [4, 6, 20, 18], None) for name in names])], names)
    assert kinds(check_dataset(load_dataset(tmp_path))) == ["similar-classes"] * are_alike
