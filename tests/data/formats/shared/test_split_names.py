import pytest
from label_files import SCENES, Scene, coco_content, kinds, scenes_of, voc_text, write, write_image, write_voc

from memdet import load_dataset


def load_folders(root, folders, name="cat", **options):
    """Return the split of one image in each folder, and the problems."""
    for number, folder in enumerate(folders):
        write(root / folder / f"{number}.xml", voc_text(Scene(str(number), objects=[(name, [1, 2, 9, 9], None)])))
        write_image(root / folder / f"{number}.png")
    dataset = load_dataset(root, **options)
    return " ".join(scene.split for scene in scenes_of(dataset)), kinds(dataset.problems)


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        ("train/train val/train", "train val"),
        ("train/train train/bus test/train test/bus", "train train test test"),
        ("train/test_tube train/toy_train valid/test_tube valid/toy_train", "train train val val"),
        ("bus/train bus/test train/train train/test", "train test train test"),
        ("training_data/train training_data/valid", "train val"),
        ("train/train train/val test/test", "train val test"),
        ("beaker test_tube", "train train"),
        ("beaker TestTube eval-board train_station flask", "train train train train train"),
        ("pets_train pets_test notes/pets_valid", "train test val"),
        ("train2017 images_test obj_valid_data", "train test val"),
        ("train train_extra night_val", "train train val"),
        ("valid invalid", "train train"),
        ("Valid NotValid", "train train"),
        ("train/valid train/non-valid test/valid test/non-valid", "train train test test"),
    ],
)
def test_a_split_word_counts_only_where_it_names_a_split(tmp_path, folders, splits):
    assert load_folders(tmp_path, folders.split()) == (splits, [])


def test_a_folder_of_trains_beside_other_classes_is_no_split(tmp_path):
    load_folders(tmp_path, ["bus"], "bus")
    assert load_folders(tmp_path, ["Train"], "train") == ("train train", [])


def test_a_name_with_two_readings_is_named_and_the_key_settles_it(tmp_path):
    folders = ["toy_train", "test_tube"]
    assert load_folders(tmp_path, folders) == ("train test", ["unclear-split"])
    assert load_folders(tmp_path, folders, splits="folders") == ("train test", [])
    assert load_folders(tmp_path, folders, splits="none") == ("train train", [])


def test_a_file_and_its_folder_that_disagree_are_both_named(tmp_path):
    write(tmp_path / "train" / "instances_train.json", coco_content(SCENES[:2]))
    write(tmp_path / "val" / "instances_train.json", coco_content(SCENES[2:]))
    dataset = load_dataset(tmp_path)
    [problem] = dataset.problems
    assert scenes_of(dataset) == SCENES
    assert f"its name says train, but it is read as val, as it lies in {tmp_path / 'val'}." in problem.message
    assert load_dataset(tmp_path, splits="folders").problems == []
    assert list(load_dataset(tmp_path, splits="files").splits) == ["train"]


def test_a_label_file_named_for_a_class_is_no_split(tmp_path):
    write(tmp_path / "beaker.json", coco_content(SCENES[:2]))
    write(tmp_path / "test_tube.json", coco_content(SCENES[2:]))
    assert {split: len(records) for split, records in load_dataset(tmp_path).splits.items()} == {"train": 3}


@pytest.mark.parametrize("row", ["{}.png {}", "{} {}", "{}\t{}"])
def test_lists_for_each_class_give_the_splits(tmp_path, row):
    lists = write_voc(tmp_path) / "ImageSets" / "Main"
    for path in list(lists.iterdir()):
        path.unlink()
    write(lists / "test_tube_train.txt", f"{row.format('a', 1)}\n{row.format('b', -1)}\n")
    write(lists / "train_val.txt", row.format("c", 1))
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.problems) == (SCENES, [])
    write(lists / "dog_val.txt", row.format("b", 1))
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), kinds(dataset.problems)) == (SCENES, ["unclear-split"])


def test_the_lists_of_all_classes_overrule_those_of_one(tmp_path):
    write(write_voc(tmp_path) / "ImageSets" / "Main" / "cat_val.txt", "a  1\nz -1\n")
    dataset = load_dataset(tmp_path)
    assert (scenes_of(dataset), dataset.problems) == (SCENES, [])


def test_any_word_takes_any_split_word_as_the_first_release_did(tmp_path):
    for name in ("beaker", "test_tube"):
        write(tmp_path / name / "a.xml", voc_text(Scene("a", objects=[(name, [1, 2, 3, 4], None)])))
    splits = load_dataset(tmp_path, splits="any-word").splits
    assert {name: records.class_ids.tolist() for name, records in splits.items()} == {"train": [0], "test": [1]}
