"""Whole runs on oriented boxes: how `model.oriented` is decided, and that such a run resumes exactly."""

import shutil

import numpy as np
import pytest
import tiny
from PIL import Image, ImageDraw
from run_checks import assert_identical, killed_at, metrics
from turned_boxes import rectangle

import memdet
from memdet.config.selection import Selection
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError
from memdet.jobs.resolve import resolve


@pytest.fixture(scope="module")
def turned(tmp_path_factory):
    """Bars at any angle, labelled in DOTA's format."""
    folder, rng = tmp_path_factory.mktemp("turned"), np.random.default_rng(0)
    for split, count in (("train", 4), ("val", 1)):
        for kind in ("images", "labelTxt"):
            (folder / split / kind).mkdir(parents=True)
        for number in range(count):
            image = Image.fromarray(rng.integers(0, 90, (96, 96, 3), np.uint8))
            bars = [rectangle(*rng.uniform(25, 70, 2), 40, 10, rng.uniform(0, 180)).ravel().tolist() for _ in range(3)]
            for bar in bars:
                ImageDraw.Draw(image).polygon(bar, "white")
            image.save(folder / split / "images" / f"{split}{number}.png")
            rows = [" ".join(f"{value:.2f}" for value in bar) + " bar 0\n" for bar in bars]
            (folder / split / "labelTxt" / f"{split}{number}.txt").write_text("".join(rows), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def polygons(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("polygons"), train=2, val=1)


@pytest.fixture(scope="module")
def fitted_to_polygons(polygons, tmp_path_factory):
    overrides = {"model.oriented": True, "train.max_iter": 2, "train.checkpointer.period": 1}
    return memdet.train(**tiny.selection("vitdet", polygons, tmp_path_factory.mktemp("run"), overrides))


def is_oriented(preset, data, *overrides):
    return resolve(Selection(preset, data=data, overrides=overrides), "plan").config.model.oriented


@pytest.mark.parametrize("preset", ["vitdet_s", "cascade_vitdet_b"])
def test_the_labels_decide_unless_the_user_does(preset, turned, polygons):
    assert is_oriented(preset, turned) is is_oriented(preset, turned, "model.oriented=auto") is True
    assert is_oriented(preset, turned, "model.oriented=False") is is_oriented(preset, polygons) is False


def test_an_oriented_run_has_a_lower_nms_threshold_unless_the_user_sets_one(turned):
    def threshold(*overrides):
        return resolve(Selection("vitdet_s", data=turned, overrides=overrides), "plan").config.model.nms_threshold

    assert (threshold(), threshold("model.oriented=False"), threshold("model.nms_threshold=0.5")) == (0.3, 0.5, 0.5)


@pytest.mark.parametrize("preset", ["rfdetr_nano", "detr_r50", "yolos_tiny"])
def test_a_family_that_cannot_predict_them_says_so_and_offers_the_hulls(preset, turned, polygons):
    with pytest.raises(ConfigError, match=rf"oriented boxes, but {preset} .*model\.oriented=False"):
        is_oriented(preset, turned)
    with pytest.raises(ConfigError, match=r"only upright boxes.*ViTDet"):
        is_oriented(preset, polygons, "model.oriented=True")
    assert is_oriented(preset, turned, "model.oriented=False") is False


def test_a_run_that_is_killed_resumes_to_the_same_weights(turned, tmp_path):
    def selection(name):
        return tiny.selection("small", turned, tmp_path / name, {"train.checkpointer.period": 2, "train.log_period": 1})

    whole = memdet.train(**selection("whole"))
    with killed_at(TrainStep, "update", 4):
        memdet.train(**selection("killed"))
    resumed = memdet.train(**selection("killed"), resume=True)

    assert metrics(whole)[0]["loss_orientation"] > 0 and "obb/AP50" in whole.scores
    assert_identical(resumed, whole)


def test_a_run_on_polygons_learns_both_boxes_and_masks(fitted_to_polygons):
    last_step = [line for line in metrics(fitted_to_polygons) if "total_loss" in line][-1]
    assert last_step["loss_orientation"] > 0 and last_step["loss_mask"] > 0
    assert {"obb/AP", "segm/AP"} <= set(fitted_to_polygons.scores)


def test_a_run_keeps_its_kind_when_resumed_or_scored_but_not_as_the_start_of_another(
    fitted_to_polygons, polygons, tmp_path
):
    folder = shutil.copytree(fitted_to_polygons.folder, tmp_path / "run")

    def resolved(purpose, output, resume=False, **flags):
        selection = Selection(**tiny.selection("vitdet", polygons, output, {"train.max_iter": 2}, **flags))
        return resolve(selection, purpose, resume=resume).config.model.oriented

    assert resolved("train", folder, resume=True) is True
    assert resolved("evaluate", tmp_path / "scored", weights=folder) is True
    assert resolved("train", tmp_path / "next", weights=folder) is False


def test_a_run_on_the_hulls_stays_upright_when_resumed_or_scored(turned, tmp_path):
    overrides = {"train.max_iter": 1}
    run = memdet.train(**tiny.selection("vitdet", turned, tmp_path, overrides | {"model.oriented": False}))

    resumed = resolve(Selection(**tiny.selection("vitdet", turned, tmp_path, overrides)), "train", resume=True)
    scored = resolve(Selection(**tiny.selection("vitdet", turned, tmp_path / "scored", weights=run.folder)), "evaluate")

    assert "obb/AP" not in run.scores
    assert resumed.config.model.oriented is scored.config.model.oriented is False
