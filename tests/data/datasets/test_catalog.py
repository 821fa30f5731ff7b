import pickle
from pathlib import Path

import numpy as np
import pytest
from label_files import SCENES, coco_content, kinds, scenes_of, write, write_coco, write_image, write_voc

from memdet import load_dataset, register_dataset
from memdet.config import load_config
from memdet.data.datasets import catalog
from memdet.data.datasets.catalog import Registration, add_lookup
from memdet.errors import DataError


@pytest.fixture(autouse=True)
def empty_catalog(monkeypatch, tmp_path):
    monkeypatch.setattr(catalog, "_registered", {})
    monkeypatch.setattr(catalog, "_lookups", [])
    monkeypatch.chdir(tmp_path)


def one_record(**annotation):
    entry = {"bbox": [4, 6, 20, 18], "category_id": 1} | annotation
    return [{"file_name": "a.png", "width": 40, "height": 30, "annotations": [entry]}]


def test_a_mistyped_category_id_without_names_is_named():
    annotations = [{"bbox": [1, 2, 3, 4], "category_id": number} for number in (0, 1, 9999)]
    register_dataset("typo", lambda: [{"file_name": "a.png", "width": 9, "height": 9, "annotations": annotations}])
    with pytest.raises(DataError, match=r"a\.png has category_id 9999"):
        load_dataset("typo")


def test_registering_again_replaces_and_a_relative_path_is_fixed_at_once(tmp_path, monkeypatch):
    register_dataset("pets", write_voc(Path("old"), SCENES[:1]))
    register_dataset("pets", write_coco(Path("new")))
    monkeypatch.chdir("old")
    dataset = load_dataset("pets")
    assert (dataset.source, scenes_of(dataset)) == ("pets", SCENES)


def test_images_may_lie_elsewhere(tmp_path):
    image = write_image(tmp_path / "disk" / "photos" / "a.png")
    register_dataset("pets", write(tmp_path / "x" / "labels.json", coco_content(SCENES[:1])), images="disk")
    assert load_dataset("pets").splits["train"].file_names == [str(image)]


@pytest.mark.parametrize("variable", ["MEMDET_DATASETS", "DETECTRON2_DATASETS", None])
def test_a_folder_of_datasets_gives_each_its_name(tmp_path, monkeypatch, variable):
    folder = write_coco(tmp_path / (variable or "datasets") / "pets")
    if variable:
        monkeypatch.setenv(variable, str(folder.parent))
    assert load_dataset("pets").source == str(folder)
    with pytest.raises(DataError, match="Did you mean 'pets'"):
        load_dataset("pest")


def test_a_function_may_return_splits_of_detectron2s_records(tmp_path):
    val = one_record(bbox=np.array([4, 6, 16, 12], np.float32), bbox_mode=1, category_id=np.int64(1), iscrowd=False)
    register_dataset("pets", lambda: {"train": one_record(), "valid": val}, classes=["cat", "dog"])
    dataset = load_dataset("pets")
    assert dataset.splits["train"] == dataset.splits["val"]
    assert scenes_of(dataset)[0].objects == [("dog", [4, 6, 20, 18], None)]
    assert dataset.splits["val"][0]["file_name"] == str(tmp_path / "a.png")


def test_a_lookup_resolves_other_names_and_unnamed_classes_are_numbered():
    add_lookup(lambda name: Registration(one_record) if name == "theirs" else None)
    dataset = load_dataset("theirs")
    assert (dataset.classes, kinds(dataset.problems)) == (["0", "1"], ["unnamed-classes"])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return a list of records"),
        ([{"image": "a.png"}], "train record 0: a record is a dict with `file_name`"),
        (one_record(category_id=2), r"a\.png: category_id is 2, but must lie between 0 and 1"),
        (one_record(bbox_mode=2), "bbox_mode is 2"),
    ],
)
def test_a_functions_mistakes_are_named(result, message):
    register_dataset("pets", lambda: result, classes=["cat", "dog"])
    with pytest.raises(DataError, match=message):
        load_dataset("pets")


def test_splits_behave_as_lists_whose_records_are_the_callers_own(tmp_path):
    records = load_dataset(write_coco(tmp_path)).splits["train"]
    plain = list(records)
    records[0]["annotations"][0]["bbox"][0] = -1
    assert (records[-1], records[::-1], pickle.loads(pickle.dumps(records))) == (plain[-1], plain[::-1], plain)


def test_the_registration_example_is_a_config_that_reads_its_csv(tmp_path):
    write(tmp_path / "datasets/parts/labels.csv", "image,class,x0,y0,x1,y1\na.png,nut,4,6,20,18\n")
    write_image(tmp_path / "datasets/parts/images/a.png")
    config = load_config(Path(__file__).parents[3] / "datasets" / "register_example.py")
    [scene] = scenes_of(load_dataset(config.dataloader.dataset.source))
    assert (scene.width, scene.height, scene.objects) == (40, 30, [("nut", [4, 6, 20, 18], None)])
