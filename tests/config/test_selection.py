import re

import pytest
import tiny
import torch

from memdet.config import PRESETS, instantiate, load_preset
from memdet.config.selection import Selection
from memdet.errors import ConfigError
from memdet.jobs.resolve import resolve

PUBLISHED_MILLIONS = {
    **dict(vitdet_b=111, vitdet_l=331, vitdet_h=661, cascade_vitdet_b=141, cascade_vitdet_l=361, cascade_vitdet_h=691),
    **dict(yolos_tiny=6.5, yolos_small=30.7, yolos_base=127.8, detr_r50=41.5),
    **dict(rfdetr_nano=30.5, rfdetr_small=32.1, rfdetr_medium=33.7, rfdetr_large=33.9),
}


def resolved(*overrides, preset="vitdet_b", **flags):
    return resolve(Selection(preset, overrides=overrides, **flags))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_builds_with_its_published_size(preset):
    config = resolved(preset=preset).config
    tiny.family_of(PRESETS[preset])
    with torch.device("meta"):
        model = instantiate(config.model)
    assert model.arguments["image_size"] == instantiate(config.dataloader.train.augmentation).image_size
    if preset in PUBLISHED_MILLIONS:
        millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        assert millions == pytest.approx(PUBLISHED_MILLIONS[preset], rel=0.01)


@pytest.mark.parametrize(
    ("preset", "batch", "rate", "length"),
    [
        *((name, 64, 1e-4, 138_281 if name.endswith("h") else 184_375) for name in PUBLISHED_MILLIONS if "vit" in name),
        ("yolos_tiny", 16, 5e-5, 300),
        ("yolos_small", 8, 2.5e-5, 150),
        ("yolos_base", 8, 2.5e-5, 150),
    ],
)
def test_the_published_recipe_is_one_flag_away(preset, batch, rate, length):
    result = resolved(preset=preset, recipe="coco")
    config, settings = result.config, result.settings
    assert (settings.total_batch_size, config.optimizer.lr) == (batch, rate)
    assert (settings.max_iter or settings.epochs, settings.init_checkpoint) == (length, "backbone")


def test_a_tier_in_the_name_is_the_gpu_flag():
    assert resolved(preset="vitdet_b_12gb").settings == resolved(gpu=12).settings
    with pytest.raises(ConfigError, match="--gpu 12"):
        resolved(preset="vitdet_b_12gb", gpu="24")


def test_a_smaller_batch_keeps_the_epochs_scales_the_rate_and_points_to_the_micro_batch(notes):
    result = resolved("dataloader.train.total_batch_size=16", recipe="coco")
    assert (result.config.train.max_iter, result.config.optimizer.lr) == (4 * 184_375, pytest.approx(5e-5))
    assert any("--micro-batch 16" in note for note in notes)


def test_an_explicit_length_or_rate_wins_over_the_batch_rule():
    config = resolved("train.max_iter=7", "optimizer.lr=1e-3", batch_size=16, recipe="coco").config
    assert (config.train.max_iter, config.optimizer.lr) == (7, 1e-3)


def test_epochs_replace_a_presets_max_iter():
    settings = resolved("train.epochs=2.5", recipe="coco").settings
    assert (settings.max_iter, settings.epochs) == (None, 2.5)


def test_the_image_size_reaches_the_model_and_the_augmentation():
    config = resolved("train.image_size=512").config
    assert config.model.image_size == config.dataloader.train.augmentation.image_size == 512


@pytest.mark.parametrize(
    ("override", "field", "value"),
    [
        ("train.checkpointing=none", "checkpointing", 0),
        ("train.checkpointing=5", "checkpointing", 5),
        ("train.checkpointing=full", "checkpointing", "full"),
        ("train.amp.enabled=false", "amp", False),
        ("train.max_iter=1e3", "max_iter", 1000),
        ("train.memory_limit=9GiB", "memory_limit_bytes", 9 * 2**30),
        ("train.output_dir=007", "output_dir", "007"),
        ("train.output_dir=1e3", "output_dir", "1e3"),
        (r"train.output_dir=C:\new runs\a=b", "output_dir", r"C:\new runs\a=b"),
        ("train.init_checkpoint='a b.pkl'", "init_checkpoint", "a b.pkl"),
    ],
)
def test_values_are_read_as_people_type_them(override, field, value):
    assert getattr(resolved(override).settings, field) == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataloader.train.batch_size=1", "Did you mean 'dataloader.train.total_batch_size' (--batch-size)?"),
        ("train.max_iters=5", "Did you mean 'train.max_iter'?"),
        ("train.lr=0.1", "Did you mean 'optimizer.lr' (--lr)?"),
        ("model.roi_heads.num_classes=3", "Did you mean 'model.num_classes'?"),
        ("SOLVER.IMS_PER_BATCH=2", "total_batch_size"),
        ("train.max_iter.x=1", "Unknown key"),
        ("train.max_iter", "KEY=VALUE"),
        ("train.max_iter=0", "at least 1"),
        ("train.max_iter=${nowhere}", "train.max_iter"),
        ("dataloader.train.total_batch_size=1.5", "whole number"),
        ("optimizer.lr=fast", "takes a number"),
        ("model.anchor_size=None", "cannot be None"),
        ("train.seed=18446744073709551616", "too large"),
        ("optimizer.lr=-1", "optimizer.lr"),
        ("train.checkpointing=ful", "Did you mean full?"),
        ("train.amp.dtype=bfloat16", "Did you mean bf16?"),
        ("train.amp=True", "train.amp.enabled"),
        ("train.device=gpu", "cuda"),
        ("train.memory_limit=lots", "9GiB"),
        ("model.image_size=512", "train.image_size"),
        ("model.masks=maybe", "True or False"),
    ],
)
def test_a_bad_override_says_what_is_right(override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        resolved(override)


def test_a_misspelt_preset_names_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean 'yolos_tiny'"):
        load_preset("yolo_tiny")


def test_a_config_file_can_start_from_a_preset(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from memdet.config import load_preset\nglobals().update(load_preset('vitdet_l'))\ntrain.image_size = 768\n",
        encoding="utf-8",
    )
    result = resolve(Selection(config_file=tmp_path / "mine.py"))
    assert (result.name, result.config.model.width, result.config.model.image_size) == ("mine", 1024, 768)


def test_a_misspelt_key_in_a_config_file_is_refused_too(tmp_path):
    text = "from memdet.config import load_preset\nglobals().update(load_preset('demo'))\ntrain.max_iters = 5\n"
    (tmp_path / "mine.py").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=r"mine\.py.*train\.max_iters.*'train\.max_iter'"):
        resolve(Selection(config_file=tmp_path / "mine.py"))
