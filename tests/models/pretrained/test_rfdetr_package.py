"""Checkpoints as the `rfdetr` package writes them. test_rfdetr_against_the_package.py compares with the package."""

import json
from argparse import Namespace

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from PIL import Image
from safetensors.torch import load_file
from saved_runs import CLASSES, photo

import memdet
from memdet.execution import Execution
from memdet.models.rfdetr import RfDetr

SETTINGS = dict(resolution=96, num_windows=2, out_feature_indexes=[1, 3], sa_nheads=2, ca_nheads=2, num_select=20)


@pytest.fixture(scope="module")
def trained():
    """The package gives three classes four rows."""
    return tiny.model("rfdetr", width=64, heads=1, num_classes=4).eval()


def write(form, weights, folder):
    described = {"args": {"class_names": CLASSES}, "model_config": SETTINGS}
    lightning = {"state_dict": {f"model._orig_mod.{name}": weights[name] for name in weights}}
    lightning["pytorch-lightning_version"] = "2.6.0"
    name, content = {
        "best": ("checkpoint_best_total.pth", {"model": weights} | described),
        "last": ("last.ckpt", lightning | described),
        "last, before 1.11.1": ("last.ckpt", lightning),
        "before Lightning": ("checkpoint.pth", {"model": weights, "args": Namespace(class_names=CLASSES, **SETTINGS)}),
    }[form]
    if content is lightning:
        beside = {"class_names": CLASSES, "model_config": SETTINGS}
        (folder / "training_config.json").write_text(json.dumps(beside), encoding="utf-8")
    torch.save(content, folder / name)
    return folder / name


@pytest.mark.parametrize("form", ["best", "last", "last, before 1.11.1", "before Lightning"])
def test_it_predicts_its_own_classes_with_the_last_row_choosing_queries(form, trained, tmp_path):
    path, image = write(form, trained.state_dict(), tmp_path), tiny.sample(0, 96, 96).image
    (expected,) = trained.detect([image], Execution())
    named = expected.classes < len(CLASSES)

    for detector in (memdet.Detector.load(path), memdet.Detector.load("rfdetr_nano", weights=str(path))):
        (found,) = detector.model.cpu().detect([image], Execution())
        assert (detector.classes, detector.model.largest_input()) == (CLASSES, (96, 96))
        count = int(named.sum())  # the rest stand in for the last row's
        torch.testing.assert_close(found.boxes[:count], expected.boxes[named])
        assert found.classes[:count].equal(expected.classes[named]) and found.classes.max() < len(CLASSES)


def test_it_trains_on_and_exports_with_all_its_rows(trained, tmp_path, no_report):
    path, data = write("last", trained.state_dict(), tmp_path), tiny.scenes(tmp_path / "data", train=2, val=1)
    changes = {"train.max_iter": 1, "optimizer.lr": 1e-9}
    run = memdet.train(data=data, weights=path, device="cpu", batch_size=1, output=tmp_path / "run", overrides=changes)

    torch.testing.assert_close(load_file(run.folder / "model_final.safetensors"), dict(trained.state_dict()))
    memdet.export(run.folder, "transformers", tmp_path / "export")
    exported, own = (memdet.Detector.load(each, device="cpu") for each in (tmp_path / "export", run.folder))
    assert exported.classes == CLASSES
    assert exported.predict(photo(), 0).detections[:5] == own.predict(photo(), 0).detections[:5]


def test_one_with_masks_predicts_them(tmp_path):
    trained = tiny.model("seg", width=64, heads=1, num_classes=4, patch_size=12, position_size=96).eval()
    image = tiny.sample(0, 96, 96).image
    (expected,) = trained.detect([image], Execution())
    named = expected[expected.classes < len(CLASSES)]

    detector = memdet.Detector.load(write("best", trained.state_dict(), tmp_path), device="cpu")

    (found,) = detector.model.detect([image], Execution())
    assert len(named) > 2
    torch.testing.assert_close(found.masks.values[: len(named)], named.masks.values)


def test_arguments_saved_as_a_config_are_read_and_look_nothing_up(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "my secret")
    names = ["disc", "${oc.env:PRIVATE}", "star"]
    arguments = OmegaConf.create({"class_names": names, **SETTINGS})
    torch.save({"model": trained.state_dict(), "args": arguments}, tmp_path / "checkpoint.pth")

    detector = memdet.Detector.load(tmp_path / "checkpoint.pth", device="cpu")

    assert (detector.classes, detector.model.arguments["max_detections"]) == (names, SETTINGS["num_select"])


def test_predict_eval_only_and_an_export_shrink_photos_alike(trained, tmp_path, monkeypatch, no_report):
    from transformers import AutoImageProcessor

    path, data = write("best", trained.state_dict(), tmp_path), tiny.scenes(tmp_path / "data", train=2, val=1)
    (file,) = (data / "val").rglob("*.jpg")
    whole = torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)[None].float()
    expected = F.interpolate(whole, (96, 96), mode="bilinear", antialias=False)[0]
    memdet.export(path, "transformers", tmp_path / "export")
    shown, real_detect = [], RfDetr.detect
    monkeypatch.setattr(RfDetr, "detect", lambda *all: shown.extend(all[1]) or real_detect(*all))

    def is_shown_as_in_the_package():
        return (shown[-1] - expected).abs().max() <= 1.01

    for weights in (path, tmp_path / "export"):
        memdet.Detector.load(weights, device="cpu")(file)
        assert is_shown_as_in_the_package()
    shown.clear()
    memdet.train(data=data, weights=path, device="cpu", output=tmp_path / "scored", eval_only=True)
    assert is_shown_as_in_the_package()
    theirs = AutoImageProcessor.from_pretrained(tmp_path / "export")
    assert type(theirs).__name__ == "RfDetrImageProcessor"

    changes = {"train.max_iter": 1}  # training antialiases, so its validation must too
    memdet.train(data=data, weights=path, device="cpu", batch_size=1, output=tmp_path / "run", overrides=changes)
    assert not is_shown_as_in_the_package()


@pytest.mark.slow
def test_its_onnx_file_shrinks_photos_as_the_checkpoint_does(trained, tmp_path):
    pytest.importorskip("onnxruntime")
    path = write("best", trained.state_dict(), tmp_path)
    memdet.export(path, "onnx", tmp_path / "model.onnx")
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)

    found, expected = (memdet.Detector.load(each, device="cpu")(noise, 0) for each in (tmp_path / "model.onnx", path))

    scores = [item.score for item in expected.detections]
    assert [item.score for item in found.detections] == pytest.approx(scores, abs=1e-6)
