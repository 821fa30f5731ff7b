from dataclasses import replace

import pytest
from label_files import SCENES, Scene, kinds, scenes_of, write, write_image, write_yolo, yolo_text

from memdet import load_dataset
from memdet.errors import DataError

CAT = ("cat", [4, 6, 20, 18], None)
DIAMOND = "0 0.5 0.1 0.9 0.5 0.5 0.9 0.1 0.5"


def load_rows(root, rows, **options):
    write(write_yolo(root, SCENES[:1]) / "labels" / "train" / "a.txt", rows)
    return load_dataset(root, **options)


@pytest.mark.parametrize(
    "row",
    [
        "0\t0.3\t0.4\t0.4\t0.4",
        "  0.0  3e-1 .4 0.4 0.4  ",
        "0 0,3 0,4 0,4 0,4",
        "0,0.3,0.4,0.4,0.4",
        "0, 0.3, 0.4, 0.4, 0.4",
        "0;0,3;0,4;0,4;0,4",
        "# checked\n0 0.3 0.4 0.4 0.4 # cat",
    ],
)
def test_rows_in_other_spellings_give_the_same_box(tmp_path, row):
    assert scenes_of(load_rows(tmp_path, row))[0].objects == [CAT]


def test_boxes_and_polygons_mix_and_a_small_overshoot_is_clipped(tmp_path):
    dataset = load_rows(tmp_path, "0 0.5 0.5 1.002 1\n1 0.1 0.2 0.5 0.2 0.3 0.6\n")
    assert scenes_of(dataset)[0].objects == [
        ("cat", [0, 0, 40, 30], None),
        ("dog", [4, 6, 20, 18], [4, 6, 20, 6, 12, 18]),
    ]
    assert [(problem.kind, problem.line) for problem in dataset.problems] == [("clipped-box", 1)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 412 300 20 20", "x is 412, but YOLO coordinates lie between 0 and 1. Are these pixels?"),
        ("2 0.3 0.4 0.4 0.4", "the class is 2, but the list of names has 2 classes"),
        ("cat 0.3 0.4 0.4 0.4", "the class is 'cat'"),
        ("0 0.3 0.4 0.4", "the row has 4 values"),
        ("0 0.3 0.4 0.4 0.4 0.97", "the row has one value more than a box"),
        ("0 0.3 0.4 0.4 0.4 0.3 0.4 2 0.2 0.3 1", "this is a box with keypoints"),
        ("1 1 9 1 9 5 1 5 cat 0", "this is an oriented box"),
    ],
)
def test_a_bad_row_is_refused_with_file_and_line(tmp_path, row, message):
    with pytest.raises(DataError) as error:
        load_rows(tmp_path, f"0 0.3 0.4 0.4 0.4\n\n{row}\n")
    assert f"a.txt, line 3: {message}" in str(error.value)


def test_rotated_rectangles_are_refused_unless_the_format_is_named(tmp_path):
    with pytest.raises(DataError, match=r"oriented boxes.*format=yolo"):
        load_rows(tmp_path, DIAMOND)
    assert scenes_of(load_rows(tmp_path, DIAMOND, format="yolo"))[0].objects[0][2] == [20, 3, 36, 15, 20, 27, 4, 15]


def test_a_rectangle_among_other_polygons_is_a_polygon(tmp_path):
    assert load_rows(tmp_path, f"{DIAMOND}\n0 0.1 0.1 0.9 0.2 0.7 0.9 0.2 0.5").splits["train"].has_mask.all()


def test_keypoints_without_visibility_are_not_read_as_polygons(tmp_path):
    with pytest.raises(DataError, match="keypoints"):
        load_rows(tmp_path, "0 0.5 0.5 0.4 0.4 0.4 0.45 0.6 0.55\n" * 3)
    write(tmp_path / "data.yaml", "names: [cat]\nkpt_shape: [2, 2]\n")
    with pytest.raises(DataError, match="kpt_shape"):
        load_dataset(tmp_path, format="yolo")


@pytest.mark.parametrize(
    "config",
    [
        "train: images/train\nval: [images/val]\nnames: {1: dog, 0: cat}",
        "path: /content/gone\ntrain: ../images/train\nval: C:\\old\\set\\images\\val\nnc: '2'\nnames: [cat, dog]",
        "Train: nowhere/train\nVal: ../valid/images\ntest:\nNames:\n  - cat\n  - dog",
    ],
)
def test_splits_are_found_however_the_config_states_them(tmp_path, config):
    write(write_yolo(tmp_path) / "data.yaml", config)
    assert scenes_of(load_dataset(tmp_path)) == scenes_of(load_dataset(tmp_path / "data.yaml")) == SCENES


def test_a_config_may_lie_apart_from_its_data_and_overrule_folder_names(tmp_path):
    write_yolo(tmp_path / "set")
    config = write(tmp_path / "cfg" / "x.yaml", "path: ../set\ntrain: images/val\nval: images/train\nnames: [cat, dog]")
    assert [scene.split for scene in scenes_of(load_dataset(config))] == ["val", "val", "train"]


def test_unquoted_names_stay_text(tmp_path):
    write(write_yolo(tmp_path) / "data.yaml", "names: [no, 007, 1.10, null]")
    assert load_dataset(tmp_path).classes == ["no", "007", "1.10", "null"]


def test_darknets_lists_choose_the_splits(tmp_path):
    for scene in SCENES:
        write(tmp_path / "obj" / f"{scene.name}.txt", yolo_text(scene))
        write_image(tmp_path / "obj" / f"{scene.name}.png", scene.width, scene.height)
    write(tmp_path / "obj.names", "cat\ndog\n")
    write(tmp_path / "obj.data", "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names")
    write(tmp_path / "train.txt", "data/obj/a.png\ndata\\obj\\b.png\n")
    write(tmp_path / "test.txt", "/home/gone/data/obj/c.png\n")
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_lists_may_split_the_images_anew_across_their_folders(tmp_path):
    write(write_yolo(tmp_path) / "data.yaml", "train: one.txt\nval: two.txt\nnames: [cat, dog]")
    write(tmp_path / "one.txt", "./images/train/a.png\n./images/val/c.png\n")
    write(tmp_path / "two.txt", "data/images/train/b.png\n")
    assert scenes_of(load_dataset(tmp_path)) == [
        SCENES[0],
        replace(SCENES[1], split="val"),
        replace(SCENES[2], split="train"),
    ]


def test_invisible_characters_are_no_part_of_a_name(tmp_path):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    write(tmp_path / "classes.txt", "cat\0\n\x1b[32mdog\x1b[0m\u200b\n")
    assert load_dataset(tmp_path).classes == ["cat", "dog"]


def test_each_folders_own_class_list_names_its_labels(tmp_path):
    for scene in SCENES:
        classes = ["cat", "dog"] if scene.split == "train" else ["dog", "cat"]
        write(tmp_path / scene.split / "classes.txt", "\n".join(classes))
        write(tmp_path / scene.split / f"{scene.name}.txt", yolo_text(scene, classes))
        write_image(tmp_path / scene.split / f"{scene.name}.png", scene.width, scene.height)
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_one_splits_folder_loads_alone_with_its_names(tmp_path):
    write_yolo(tmp_path / "first")
    assert scenes_of(load_dataset(tmp_path / "first" / "labels" / "train")) == SCENES[:2]
    write(tmp_path / "data.yaml", "train: ../train/images\nnames: [cat, dog]")
    write(tmp_path / "valid" / "labels" / "c.txt", yolo_text(SCENES[2]))
    write_image(tmp_path / "valid" / "images" / "c.png")
    assert scenes_of(load_dataset(tmp_path / "valid")) == [replace(SCENES[2], split="train")]


def test_without_names_classes_are_numbers_and_it_is_said(tmp_path):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, kinds(dataset.problems)) == (["0", "1"], ["unnamed-classes"])


def test_an_image_without_a_label_file_is_background_and_counted(tmp_path):
    write_image(write_yolo(tmp_path) / "images" / "val" / "sky.png")
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), kinds(dataset.problems)) == ([*SCENES, Scene("sky", split="val")], ["no-label-file"])
