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


def test_a_stretched_rectangle_is_an_oriented_box_unless_corners_are_not_wanted(tmp_path):
    assert load_rows(tmp_path, DIAMOND).splits["train"].is_oriented
    assert scenes_of(load_rows(tmp_path, DIAMOND, corners="never"))[0].objects[0][2] == [20, 3, 36, 15, 20, 27, 4, 15]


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
        "train:\xa0images/train\nval: images/val\nnames:\n\xa0 -\xa0cat\n  - dog",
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


def test_boxes_with_spaces_for_line_breaks_are_read_apart(tmp_path):
    for count in (2, 3):
        objects = [*SCENES[0].objects, CAT][:count]
        dataset = load_rows(tmp_path, yolo_text(Scene("a", objects=objects)).replace("\n", " "))
        assert (scenes_of(dataset)[0].objects, kinds(dataset.problems)) == (objects, ["joined-rows"])


@pytest.mark.parametrize(
    "row", [yolo_text(SCENES[0]).replace("\n", ""), "0 0.4 0.4 0.4 0.4 1 0.9 0.3 0.4 0.2 0 0.2 0.7 0.1 0.2"]
)
def test_what_may_be_joined_boxes_is_a_polygon_only_if_asked_or_among_polygons(tmp_path, row):
    with pytest.raises(DataError, match=r"a\.txt, line 1: .* boxes with no line breaks"):
        load_rows(tmp_path, row)
    assert load_rows(tmp_path, row, format="yolo").splits["train"].has_mask.tolist() == [True]
    assert load_rows(tmp_path, f"{row}\n0 0.1 0.1 0.9 0.2 0.7 0.9").splits["train"].has_mask.tolist() == [True] * 2


def test_label_studios_own_ids_come_from_its_notes(tmp_path):
    (write_yolo(tmp_path, classes=["", "cat", "", "dog"]) / "data.yaml").unlink()
    write(tmp_path / "classes.txt", "cat\ndog\n")
    write(tmp_path / "notes.json", {"categories": [{"id": 1, "name": "cat"}, {"id": 3, "name": "dog"}], "info": {}})
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, scenes_of(dataset), dataset.problems) == (["cat", "dog"], SCENES, [])


@pytest.mark.parametrize("other", ["labels/train/classes.txt", "images/val/classes.txt", "classes.txt", "pets.names"])
def test_lists_that_contradict_each_other_are_both_named_and_a_key_settles_it(tmp_path, other):
    path = write(write_yolo(tmp_path) / other, "dog\ncat\n")
    with pytest.raises(DataError, match="class_list") as error:
        load_dataset(tmp_path)
    assert str(path) in str(error.value) and str(tmp_path / "data.yaml") in str(error.value)
    dataset = load_dataset(tmp_path, class_list="data.yaml")
    assert (scenes_of(dataset), dataset.problems) == (SCENES, [])
    assert load_dataset(tmp_path, class_list=other).classes == ["dog", "cat"]
    dataset = load_dataset(tmp_path / "data.yaml")
    assert (scenes_of(dataset), set(kinds(dataset.problems))) == (SCENES, {"unused-class-list"})


@pytest.mark.parametrize(
    ("name", "text", "problems"),
    [
        ("classes.txt", "Cat\ndog\nbird\n", []),
        ("predefined_classes.txt", "dog\nperson\ncat\n", []),
        ("classes.txt", "chat\nchien\n", ["unused-class-list"]),
    ],
)
def test_a_second_list_that_moves_no_name_does_not_stop_training(tmp_path, name, text, problems):
    write(write_yolo(tmp_path) / name, text)
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), kinds(dataset.problems)) == (SCENES, problems)


def test_darknets_config_says_which_list_is_meant(tmp_path):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    write(tmp_path / "coco.names", "dog\ncat\n")
    write(tmp_path / "obj.names", "cat\ndog\n")
    write(tmp_path / "obj.data", "names = data/obj.names")
    assert scenes_of(load_dataset(tmp_path)) == SCENES


@pytest.mark.parametrize("numbered_as", [["cat", "dog"], ["cat", "", "dog"]])
def test_the_labels_tell_whether_a_blank_line_counts_as_a_class(tmp_path, numbered_as):
    (write_yolo(tmp_path, classes=numbered_as) / "data.yaml").unlink()
    write(tmp_path / "obj.names", "cat\n\ndog\n\n")
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, scenes_of(dataset), dataset.problems) == (["cat", "dog"], SCENES, [])


@pytest.mark.parametrize("line", ["cat,dog", "cat; dog;", "cat\tdog", "['cat', 'dog']"])
def test_the_labels_tell_that_one_line_holds_several_names(tmp_path, line):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    write(tmp_path / "classes.txt", line)
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, scenes_of(dataset), dataset.problems) == (["cat", "dog"], SCENES, [])


def test_a_blank_line_that_leaves_two_readings_is_named(tmp_path):
    (write_yolo(tmp_path, classes=["cat", "", "dog"]) / "data.yaml").unlink()
    write(tmp_path / "obj.names", "cat\n\ndog\nbird\n")
    with pytest.raises(DataError, match=r"obj\.names, line 2: .* class 2 is 'dog' if it counts, else 'bird'"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("number", [999, 99999, 10**9])
def test_without_names_a_mistyped_class_is_named(tmp_path, number):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    write(tmp_path / "labels" / "val" / "c.txt", f"79 0.5 0.5 0.2 0.2\n{number} 0.5 0.5 0.2 0.2")
    with pytest.raises(DataError, match=rf"\(1\):\n.*c\.txt, line 2: the class is {number}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("places", "lost"),
    [
        ("train: images/train\nval: images/holdout", "images/holdout"),
        ("train: images/train\nval: holdout/images", "holdout/images"),
        ("train: ../train/images\nval: ../valid/images\ntest: ../test/images", "../valid/images"),
        ("train: images/train\nval: val.txt", "val.txt"),
        ("train: images/train\nval: empty", "empty"),
        ("train: images/train\ntest: images/test", "images/test"),
        ("train: [images/train, images/night]\nval:", "images/night"),
    ],
)
def test_a_place_that_gives_no_images_is_named(tmp_path, places, lost):
    write(write_yolo(tmp_path, SCENES[:2]) / "data.yaml", f"{places}\nnames: [cat, dog]")
    (tmp_path / "empty").mkdir()
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), kinds(dataset.problems)) == (SCENES[:2], ["missing-split"])
    assert lost in dataset.problems[0].message


def test_cvats_export_without_its_images_has_each_image_once(tmp_path):
    for scene in SCENES:
        write(tmp_path / f"obj_{scene.split}_data" / f"{scene.name}.txt", yolo_text(scene))
    write(tmp_path / "obj.names", "cat\ndog\n")
    write(tmp_path / "obj.data", "train = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names")
    write(tmp_path / "train.txt", "data/obj_train_data/a.PNG\ndata/obj_train_data/b.PNG\n")
    write(tmp_path / "val.txt", "data/obj_val_data/c.PNG\n")
    dataset = load_dataset(tmp_path)
    assert [records.object_counts.tolist() for records in dataset.splits.values()] == [[2, 1], [1]]
    assert dataset.problems == []


@pytest.mark.parametrize("title", ["# my pets", "Classes:", "names\n"])
def test_a_title_above_the_names_is_no_class(tmp_path, title):
    (write_yolo(tmp_path) / "data.yaml").unlink()
    write(tmp_path / "classes.txt", f"{title}\ncat\ndog\n")
    assert scenes_of(load_dataset(tmp_path)) == SCENES


def test_as_listed_takes_the_nearest_of_two_lists_and_names_the_other(tmp_path):
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    write(tmp_path / "labels/classes.txt", "cat\n\ndog\n")
    write(tmp_path / "data.yaml", "names: [dog, cat]")
    dataset = load_dataset(tmp_path, class_list="as-listed")
    assert (dataset.classes, [problem.kind for problem in dataset.problems]) == (["cat", "dog"], ["unused-class-list"])
