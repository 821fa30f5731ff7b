import re
from unittest.mock import patch

import pytest

from memdet.config import load_preset
from memdet.config.lazy import to_plain
from memdet.config.selection import Selection
from memdet.errors import ConfigError
from memdet.jobs.resolve import resolve
from memdet.jobs.resolve.reading import DataReader


def config_of(*overrides, **flags):
    with patch.object(DataReader, "for_draft", return_value=None):  # the paths that these tests name do not exist
        return resolve(Selection("vitdet_s", overrides=overrides, **flags)).config


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("[cat, dog]", ["cat", "dog"]),
        ("cat,big dog", ["cat", "big dog"]),
        ("cat", ["cat"]),
        ("('cat', 'dog')", ["cat", "dog"]),
        ("[no,007,1.10,null]", ["no", "007", "1.10", "null"]),
        ("{kitten: cat, a.b: null, 3: 'null'}", {"kitten": "cat", "a.b": None, "3": "null"}),
        ("{kitten:cat,bird:null}", {"kitten": "cat", "bird": None}),
        ("{'kitten': '${x}', '${y}': None}", {"kitten": "${x}", "${y}": None}),
        ("None", None),
    ],
)
def test_class_names_stay_as_they_are_typed(text, classes):
    assert to_plain(config_of(f"dataloader.dataset.classes={text}").dataloader.dataset.classes) == classes


@pytest.mark.parametrize("text", ["{cat}", "[]", "[cat", "[[cat]]", "{cat: [a]}"])
def test_classes_that_are_no_list_or_map_of_names_are_refused(text):
    with pytest.raises(ConfigError, match="a list such as"):
        config_of(f"dataloader.dataset.classes={text}")


def test_a_map_of_classes_replaces_the_configs_own_even_in_a_config_from_before_the_key():
    config = load_preset("vitdet_s")
    config.dataloader.dataset.classes = {"a": "b"}
    del config.dataloader.dataset["encoding"]
    overrides = {"dataloader.dataset.classes": {"c": None}, "dataloader.dataset.encoding": "gbk"}
    dataset = resolve(Selection(config, overrides=overrides)).config.dataloader.dataset
    assert (dataset.classes, dataset.encoding) == ({"c": None}, "gbk")


@pytest.mark.parametrize("path", ["txt ${x}", "a ${", "C:\\${x}\\b", "[1] ${x}"])
def test_paths_stay_text(path):
    config = config_of(f"train.output_dir={path}", data=[path, "b"])
    assert (config.train.output_dir, list(config.dataloader.dataset.source)) == (path, [path, "b"])
    assert config_of(data=[path]).dataloader.dataset.source == path


def test_a_path_may_still_refer_to_a_key():
    assert config_of("train.output_dir=out/${train.seed}", "train.seed=7").train.output_dir == "out/7"


def test_several_sources_can_be_given_as_an_override():
    assert config_of(r"dataloader.dataset.source=[D:\a b, 007]").dataloader.dataset.source == [r"D:\a b", "007"]


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("fliplr", "dataloader.train.augmentation.horizontal_flip"),
        ("train.patience", "train.early_stopping"),
        ("imgsz", "train.image_size"),
        ("rotate", "dataloader.train.augmentation.rotation"),
        ("shear", "dataloader.train.augmentation.extra"),
        ("lr0", "optimizer.lr"),
        ("batch", "dataloader.train.total_batch_size"),
        ("workers", "dataloader.train.num_workers"),
        ("epochs", "train.epochs"),
        ("train.epoch", "train.epochs"),
    ],
)
def test_the_names_of_other_toolkits_lead_to_ours(key, ours):
    with pytest.raises(ConfigError, match=re.escape(f"Did you mean '{ours}'")):
        config_of(f"{key}=1")


@pytest.mark.parametrize("key", ["train.cache", "train.verbose", "dataloader.train.rect", "label_smoothing"])
def test_a_setting_that_memdet_lacks_gets_no_hint(key):
    with pytest.raises(ConfigError, match="lists every key"):
        config_of(f"{key}=1")
