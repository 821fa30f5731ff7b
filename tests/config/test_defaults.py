"""A value means the same in an override, in a config file and in a loaded preset."""

import re
from dataclasses import replace

import pytest
import tiny
import torch
import yaml

import memdet
from memdet.api.show_config import config_as_yaml
from memdet.config import PRESETS, instantiate, load_preset
from memdet.config.lazy import to_plain
from memdet.config.selection import Selection
from memdet.data.prepare import prepare_data
from memdet.errors import ConfigError
from memdet.jobs.resolve import resolve

FLIP = "dataloader.train.augmentation.horizontal_flip"


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Three classes, boxes alone, and 800 objects in an image."""
    return replace(prepare_data(tiny.scenes(tmp_path_factory.mktemp("data"))), most_objects=800, has_masks=False)


@pytest.fixture(params=["override", "file", "python"])
def written(request, tmp_path):
    """Return a function that gives the selection of a preset with some values, written in one of the three ways."""

    def select(preset, values, **flags):
        if request.param == "override":
            return Selection(preset, overrides=[f"{key}={value}" for key, value in values.items()], **flags)
        lines = [f"{key} = {value!r}" for key, value in values.items()]
        if request.param == "python":
            config = load_preset(preset)
            exec("\n".join(lines), {"nan": float("nan"), **config})
            return Selection(config, **flags)
        start = ["from math import nan", "from memdet.config import load_preset"]
        start.append(f"globals().update(load_preset('{preset}'))")
        (tmp_path / "mine.py").write_text("\n".join(start + lines), encoding="utf-8")
        return Selection(config_file=tmp_path / "mine.py", **flags)

    return select


def settled(selection, data, keys):
    config = to_plain(resolve(selection, data=data).config)
    return {key: config[key.split(".")[0]][key.split(".")[1]] for key in keys}


BATCH = "dataloader.train.total_batch_size"


@pytest.mark.parametrize(
    ("preset", "values", "expected"),
    [
        ("vitdet_s", {}, {"model.num_classes": 3, "model.masks": False, "model.max_detections": 1000}),
        ("vitdet_s", {"model.max_detections": 2}, {"model.max_detections": 2}),
        ("vitdet_s", {"model.max_detections": 100}, {"model.max_detections": 100}),
        ("vitdet_s", {"model.max_detections": "auto", "model.masks": "auto"}, {"model.max_detections": 1000}),
        (
            "vitdet_s",
            {"model.post_nms_topk": [500, 500]},
            {"model.post_nms_topk": [500, 500], "model.pre_nms_topk": [2000, 2000]},
        ),
        ("yolos_tiny", {}, {"model.detection_tokens": 1000}),
        ("rfdetr_nano", {"model.queries": 300}, {"model.queries": 300, "model.max_detections": 1000}),
        ("vitdet_s", {"train.init_checkpoint": "none"}, {"train.freeze_blocks": 0}),
        ("vitdet_s", {"train.init_checkpoint": "none", "train.freeze_blocks": 6}, {"train.freeze_blocks": 6}),
        ("vitdet_s", {"model.depth": 4}, {"train.freeze_blocks": 0}),
        ("vitdet_s", {"train.freeze_blocks": "auto"}, {"train.freeze_blocks": 6}),
        ("vitdet_s", {BATCH: 8}, {"optimizer.lr": 12e-4}),
        ("vitdet_s", {BATCH: 8, "optimizer.lr": 6e-4}, {"optimizer.lr": 6e-4}),
        ("demo", {BATCH: 16}, {"train.max_iter": 300, "optimizer.lr": 4e-3}),
        ("demo", {BATCH: 16, "train.max_iter": 1200}, {"train.max_iter": 1200}),
        ("demo", {"train.epochs": 10}, {"train.max_iter": 15}),
    ],
)
def test_only_what_nobody_has_set_is_derived(written, crowded, preset, values, expected):
    assert settled(written(preset, values), crowded, expected) == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (FLIP, "no", "is 'no', but takes True or False, or auto"),
        (FLIP, 0.5, "True or False"),
        ("dataloader.train.augmentation.keep_aspect", "off", "True or False"),
        ("dataloader.train.augmentation.color_jitter", True, "a number"),
        ("model.cascade", "no", "True or False"),
        ("model.nms_threshold", "half", "a number"),
        ("model.box_fcs", 512, "a list"),
        ("model.num_classes", 80, "has 3 classes"),
        ("model.masks", True, "has boxes alone"),
        ("optimizer.weight_decay", float("nan"), "a number"),
        ("optimizer.params.layer_decay", "no", "a number"),
        ("lr_multiplier.warmup_share", False, "a number"),
        ("train.ema.enabled", "no", "True or False"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_with_its_key(written, crowded, key, value, message):
    with pytest.raises(ConfigError, match=f"{re.escape(key)}.*{message}"):
        settled(written("vitdet_s", {key: value}), crowded, ())


def test_a_switch_may_be_0_or_1(written):
    config = resolve(written("vitdet_s", {FLIP: 0, "model.cascade": 1})).config
    assert config.dataloader.train.augmentation.horizontal_flip is False and config.model.cascade is True


def test_a_switch_that_the_preset_does_not_name_is_checked_too():
    config = load_preset("vitdet_s")
    config.optimizer.amsgrad = "no"
    with pytest.raises(ConfigError, match=r"optimizer\.amsgrad is 'no'"):
        resolve(Selection(config))


def test_the_weights_shape_the_model_unless_the_value_is_set(written, crowded, tmp_path):
    dino = '{"model_type": "dinov2", "hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}'
    (tmp_path / "config.json").write_text(dino, encoding="utf-8")
    (tmp_path / "model.safetensors").touch()
    expected = {"model.width": 1024, "model.heads": 8, "train.freeze_blocks": 12}
    assert settled(written("vitdet_s", {"model.heads": 8}, weights=tmp_path), crowded, expected) == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_rate_is_for_its_own_batch(preset):
    recipes = ["finetune"] + (["coco"] if preset not in ("demo", "vitdet_s") and "rfdetr" not in preset else [])
    for recipe in recipes:
        config = load_preset(preset, recipe)
        config.dataloader.dataset.source = None
        quadrupled = resolve(Selection(config, batch_size=4 * config.dataloader.train.total_batch_size)).config
        assert quadrupled.optimizer.lr == pytest.approx(2 * config.optimizer.lr)


def test_a_program_can_compute_with_a_default_and_build_from_it():
    config = load_preset("vitdet_s")
    config.optimizer.lr /= 2
    config.model.post_nms_topk[1] += 100
    with torch.device("meta"):
        assert instantiate(config.model).arguments["post_nms_topk"] == [500, 600]
    assert resolve(Selection(config, batch_size=8)).config.optimizer.lr == 3e-4


def test_a_config_that_leaves_out_what_follows_the_data_gets_it_derived(crowded):
    config = load_preset("vitdet_s")
    expected = {"model.num_classes": 3, "model.masks": False, "model.max_detections": 1000}
    for key in expected:
        del config.model[key.removeprefix("model.")]
    assert settled(Selection(config), crowded, expected) == expected


def test_a_resumed_run_keeps_what_was_derived_and_its_queries(tmp_path, no_report):
    data = tiny.scenes(tmp_path / "data", train=2, val=1)
    once = {"train.max_iter": 1, "optimizer.lr": 0.003, "train.freeze_blocks": 1, "model.detection_tokens": 1}
    selection = tiny.selection("yolos", data, tmp_path / "run", once, batch_size=1)
    memdet.train(**selection)
    for key in ("optimizer.lr", "model.detection_tokens"):
        del selection["overrides"][key]
    config = yaml.safe_load(config_as_yaml(Selection(**selection), resume=True))
    assert (config["optimizer"]["lr"], config["model"]["detection_tokens"]) == (0.003, 1)


def test_a_config_can_import_a_preset_as_a_module(tmp_path):
    sections = "dataloader, lr_multiplier, model, optimizer, train"
    (tmp_path / "a.py").write_text(f"from memdet.configs.vitdet.vitdet_s import {sections}\n", encoding="utf-8")
    (tmp_path / "b.py").write_text("from memdet.configs.vitdet import vitdet_s\n", encoding="utf-8")
    imported, named = resolve(Selection(config_file=tmp_path / "a.py")), resolve(Selection("vitdet_s"))
    assert to_plain(imported.config) == to_plain(named.config)
    with pytest.raises(ConfigError, match=r"b\.py, line 1.*load_preset"):
        resolve(Selection(config_file=tmp_path / "b.py"))
