"""Weights are shown images as their preprocessor_config.json says."""

import json

import numpy as np
import pytest
import tiny
import torch
from run_checks import keys_from_weights
from saved_runs import CLASSES, photo, saved_run

import memdet
from memdet.config import load_preset
from memdet.config.selection import Selection
from memdet.execution import Execution
from memdet.jobs.resolve import resolve
from memdet.models.inputs import PIXEL_MEAN, PIXEL_STD
from memdet.runs.description import RunDescription

STATISTICS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.25, 0.2]}
IN_PIXELS = {"pixel_mean": [127.5, 102.0, 76.5], "pixel_std": [127.5, 63.75, 51.0]}
AS_KEYS = {f"model.{name}": values for name, values in IN_PIXELS.items()}


def keys_for(folder, kind, processor, **selection):
    (folder / "config.json").write_text(json.dumps({"model_type": kind}), encoding="utf-8")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor), encoding="utf-8")
    (folder / "model.safetensors").touch()
    keys = keys_from_weights(resolve(Selection(weights=folder, **selection)))
    return {key.removeprefix("dataloader.train.augmentation."): value for key, value in keys.items()}


@pytest.mark.parametrize(
    "size",
    [
        {"size": {"shortest_edge": 200, "longest_edge": 400}},
        {"size": 200, "max_size": 400},
        {"size": {"max_height": 200, "max_width": 400}},
        {"size": [400, 200]},
    ],
)
def test_a_detectors_size_is_followed_in_testing_and_training(size, tmp_path):
    expected = {"train.image_size": 400, "model.short_side": 0.5, "min_short": 0.3, "max_short": 0.5}
    assert keys_for(tmp_path, "detr", size) == expected


def test_a_config_that_leaves_the_short_side_out_follows_the_weights_too(tmp_path):
    config, size = load_preset("detr_r50"), {"size": {"shortest_edge": 200, "longest_edge": 400}}
    del config.model["short_side"]
    assert keys_for(tmp_path, "detr", size, preset=config) == keys_for(tmp_path, "detr", size)


def test_what_the_user_sets_wins(tmp_path):
    keys = keys_for(tmp_path, "rf_detr", {"size": {"height": 448, "width": 448}} | STATISTICS, preset="rfdetr_large")
    assert keys == {"train.image_size": 448} | AS_KEYS
    given = {"image_size": 512, "overrides": ["model.pixel_std=[1,1,1]"]}
    keys = keys_for(tmp_path, "rf_detr", {"size": {"height": 448, "width": 448}} | STATISTICS, **given)
    assert keys == {"model.pixel_mean": IN_PIXELS["pixel_mean"]}


@pytest.mark.parametrize("preset", ["vitdet_b", "yolos_base"])
def test_a_backbone_gives_its_statistics_and_not_the_size_of_its_pretraining(preset, tmp_path):
    assert keys_for(tmp_path, "vit", {"size": 224} | STATISTICS, preset=preset) == AS_KEYS


def test_pixels_that_are_only_rescaled_stay_so(tmp_path):
    keys = keys_for(tmp_path, "detr", STATISTICS | {"do_normalize": False, "do_resize": False, "size": 1})
    assert keys == {"model.pixel_mean": [0, 0, 0], "model.pixel_std": [255, 255, 255]}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_model_normalises_with_its_own_statistics(kind):
    """Halving the pixels together with the mean and the deviation changes nothing."""
    halves = {"pixel_mean": np.divide(PIXEL_MEAN, 2).tolist(), "pixel_std": np.divide(PIXEL_STD, 2).tolist()}
    usual, halved, dark = tiny.model(kind).eval(), tiny.model(kind, **halves).eval(), tiny.sample(0).image // 2
    (found,), (expected,) = halved.detect([dark], Execution()), usual.detect([2 * dark], Execution())
    torch.testing.assert_close(found.arrays(), expected.arrays())


def test_an_export_predicts_as_transformers_does_and_as_its_run_did_and_trains_on_so(tmp_path, no_report):
    from transformers import pipeline

    run, export = saved_run(tmp_path / "run", "yolos", short_side=2 / 3, **IN_PIXELS), tmp_path / "export"
    memdet.export(run, "transformers", export)
    image = photo(height=128, width=192)
    expected = memdet.Detector.load(run, device="cpu").predict(image, 0)

    assert memdet.Detector.load(export, device="cpu").predict(image, 0) == expected
    assert memdet.Detector.load("yolos_base", weights=str(export), device="cpu").predict(image, 0) == expected
    theirs = pipeline("object-detection", model=str(export), device="cpu")(image, threshold=0.0)
    assert max(each["score"] for each in theirs) == pytest.approx(expected.detections[0].score, abs=1e-3)

    data, flags = tiny.scenes(tmp_path / "data", train=2, val=1), {"device": "cpu", "output": tmp_path / "next"}
    memdet.train(data=data, weights=export, batch_size=1, overrides={"train.max_iter": 1}, **flags)
    described = RunDescription.read(tmp_path / "next")
    assert described.classes == CLASSES
    assert described.arguments.items() >= ({"image_size": 96, "short_side": 2 / 3} | IN_PIXELS).items()
