from dataclasses import replace

import pytest
from label_files import SCENES, TRIANGLE, Scene, kinds, scenes_of, write_coco, write_voc, write_yolo

from memdet import load_dataset, register_dataset
from memdet.data.prepare import prepare_data
from memdet.errors import ConfigError, DataError

OTHERS = [Scene("d", objects=[("fox", [4, 6, 20, 18], TRIANGLE), ("dog", [1, 2, 3, 4], None)])]


def renamed(scenes, **names):
    return [replace(scene, objects=[(names[n], *rest) for n, *rest in scene.objects if n in names]) for scene in scenes]


@pytest.mark.parametrize(
    ("choice", "classes", "names"),
    [
        (["dog"], ["dog"], {"dog": "dog"}),
        (["dog", "cat"], ["dog", "cat"], {"cat": "cat", "dog": "dog"}),
        ({"cat": "dog"}, ["dog"], {"cat": "dog", "dog": "dog"}),
        ({"cat": "dog", "dog": "cat"}, ["dog", "cat"], {"cat": "dog", "dog": "cat"}),
        ({"cat": None}, ["dog"], {"dog": "dog"}),
    ],
)
def test_classes_are_kept_renamed_merged_or_dropped_and_every_image_stays(tmp_path, choice, classes, names):
    dataset = load_dataset(write_coco(tmp_path), classes=choice)
    assert (dataset.classes, scenes_of(dataset)) == (classes, renamed(SCENES, **names))


def test_a_renamed_class_keeps_the_id_of_its_coco_file(tmp_path):
    [ids] = load_dataset(write_coco(tmp_path), classes={"cat": None, "dog": "hound"}).splits["val"].source_ids
    assert ids.categories == {"hound": 2}


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (["Dogs"], "'Dogs', which is no class.*Did you mean 'dog'"),
        ({"zebra": "horse"}, "It has cat, dog"),
        ({"cat": None, "dog": None}, "drops every class"),
        ("cat", "takes a list"),
    ],
)
def test_a_choice_that_cannot_be_met_says_why(tmp_path, choice, message):
    with pytest.raises(ConfigError, match=message):
        load_dataset(write_coco(tmp_path), classes=choice)


def test_datasets_of_any_format_are_joined_by_the_names_of_their_classes(tmp_path):
    first, second = write_coco(tmp_path / "one"), write_yolo(tmp_path / "two", OTHERS, ["dog", "fox"])
    dataset = load_dataset([second, first, second])
    assert (dataset.classes, scenes_of(dataset)) == (["dog", "fox", "cat"], SCENES + OTHERS)
    assert [record["image_id"] for record in dataset.splits["train"]] == [1, 2, 3]
    assert kinds(dataset.problems) == ["class-not-labelled", "class-not-labelled", "not-validated"]
    assert scenes_of(load_dataset([first, second])) == SCENES + OTHERS
    prepared = prepare_data([first, second], classes=["fox"])
    assert (prepared.classes, prepared.stored_source) == (["fox"], [str(first), str(second)])


def test_a_registered_name_brings_its_own_choice_to_a_join(tmp_path):
    register_dataset("wild", write_voc(tmp_path / "two", OTHERS), classes={"fox": "cat"})
    dataset = load_dataset([write_coco(tmp_path / "one"), "wild"], classes={"cat": "small"})
    assert scenes_of(dataset) == renamed(SCENES + OTHERS, cat="small", fox="small", dog="dog")


def test_a_named_format_is_for_those_joined_datasets_that_have_it(tmp_path):
    both, other = (
        write_voc(write_coco(tmp_path / "one"), SCENES[:1]),
        write_coco(tmp_path / "two", OTHERS, ["dog", "fox"]),
    )
    assert scenes_of(load_dataset([both, other], format="voc")) == SCENES[:1] + OTHERS


def test_joined_names_keep_their_own_reading_and_share_one_rule_for_pixels(tmp_path):
    register_dataset("one", write_coco(tmp_path / "one"), crowd="objects", levels=[0, 9])
    register_dataset("two", write_voc(tmp_path / "two"), levels=[0, 5])
    options = load_dataset(["one", tmp_path / "two"]).options
    assert (options.crowd, options.levels) == ("auto", [0, 9])
    with pytest.raises(ConfigError, match="one and two are registered with different levels"):
        load_dataset(["one", "two"])


def test_one_image_with_labels_in_two_datasets_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"a\.png also has labels in"):
        load_dataset([write_coco(tmp_path), tmp_path / "annotations" / "instances_train.json"])
