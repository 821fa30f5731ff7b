"""What users wrote and stored with releases of format 1. Never write tests/released anew: add to it.

Release 0.2.0 wrote `rfdetr`, `detr` and `vitdet_tiled`, and 0.1.0 the rest. Each run was killed in its fourth step.
`vitdet_averaged` and `rfdetr` have an EMA of the weights. `resumed_losses.json` has the losses of each run's last two
steps, as release 0.2.0 resumes it. `held_out.json` has the images that it holds out of `footage.repetitive`.
"""

import json
import shutil
from pathlib import Path

import footage
import numpy as np
import pytest
import tiny
import torch
from label_files import Scene, voc_text, write, write_image
from run_checks import metrics

import memdet
from memdet.config import load_preset
from memdet.data.datasets.catalog import Registration, registrations
from memdet.data.prepare import prepare_data
from memdet.evaluation.labelled import choose_images
from memdet.runs.description import RunDescription

RELEASED = Path(__file__).with_name("released")
DETECTIONS = json.loads((RELEASED / "detections.json").read_text(encoding="utf-8"))
RESUMED_LOSSES = json.loads((RELEASED / "resumed_losses.json").read_text(encoding="utf-8"))
IMAGE = (np.arange(64 * 96 * 3) * 7 % 251).astype(np.uint8).reshape(64, 96, 3)


@pytest.fixture(scope="module", autouse=True)
def scenes(tmp_path_factory):
    memdet.register_dataset("scenes", tiny.scenes(tmp_path_factory.mktemp("data")))


@pytest.fixture(params=DETECTIONS)
def name(request):
    tiny.family_of(request.param)  # which skips RF-DETR where transformers is too old
    return request.param


def test_a_run_predicts_what_it_did_when_it_was_written(name):
    found = memdet.Detector.load(RELEASED / name, device="cpu").predict(IMAGE, threshold=0).detections
    for detection, (label, score, box) in zip(found[: len(DETECTIONS[name])], DETECTIONS[name], strict=True):
        assert (detection.label, detection.score) == (label, pytest.approx(score, abs=1e-5))
        assert detection.box == pytest.approx(box, abs=0.01)


def test_a_run_resumes_from_its_folder_alone(name, tmp_path, no_report, capsys):
    run = shutil.copytree(RELEASED / name, tmp_path / "run")

    memdet.train(resume=True, overrides={"train.output_dir": run})

    assert metrics(run)[:3] == metrics(RELEASED / name)[:3]
    assert [line["iteration"] for line in metrics(run)] == [0, 1, 1, 2, 3, 3]
    losses = [line["total_loss"] for line in metrics(run) if "total_loss" in line]
    assert losses[2:] == pytest.approx(RESUMED_LOSSES[name], rel=1e-3)
    content = torch.load(run / "checkpoint_0000004.pt", weights_only=True)
    assert {int(state["step"]) for state in content["optimizer"].values()} == {4}
    assert content["average_updates"] == (4 if name in ("vitdet_averaged", "rfdetr") else 0)
    assert "have changed" not in capsys.readouterr().out


def test_a_vitdet_s_resumes_as_it_was_with_its_preset_named_and_does_so_again(tmp_path, no_report):
    alone, named = (shutil.copytree(RELEASED / "vitdet", tmp_path / name) for name in ("alone", "named"))
    sizes = {f"model.{name}": value for name, value in RunDescription.read(named).arguments.items()}
    del sizes["model.image_size"]
    for steps in (4, 5):
        memdet.train(resume=True, overrides={"train.output_dir": alone, "train.max_iter": steps})
        again = {"train.output_dir": named, "train.max_iter": steps, "train.image_size": 96, "train.device": "cpu"}
        memdet.train(preset="vitdet_s", data="scenes", weights="none", resume=True, overrides=sizes | again)
    torch.testing.assert_close(*(memdet.Detector.load(run, device="cpu").model.state_dict() for run in (named, alone)))


def test_a_detr_resumes_with_its_own_shapes_when_its_preset_is_named(tmp_path, no_report):
    run = shutil.copytree(RELEASED / "detr", tmp_path / "run")
    again = {f"model.{name}": value for name, value in RunDescription.read(run).arguments.items()}
    del again["model.image_size"]
    again |= {"train.max_iter": 4, "train.freeze_blocks": 0, "train.log_period": 1, "train.image_size": 160}

    memdet.train("detr_r50", data="scenes", weights="none", batch_size=3, output=run, resume=True, overrides=again)

    losses = [line["total_loss"] for line in metrics(run) if "total_loss" in line]
    assert losses[2:] == pytest.approx(RESUMED_LOSSES["detr"], rel=1e-3)


def test_an_rfdetr_from_when_the_preset_took_four_images_a_step_goes_on_with_four(tmp_path, no_report):
    name = "rfdetr_nano"
    earlier = tiny.selection("rfdetr", "scenes", tmp_path / "run", {"train.max_iter": 1}) | {"preset": name}
    memdet.train(**earlier | {"overrides": earlier["overrides"] | {"optimizer.lr": 1e-4}}, batch_size=4)

    memdet.train(**earlier | {"overrides": earlier["overrides"] | {"train.max_iter": 2}}, resume=True)

    record = RunDescription.read(tmp_path / "run")
    assert (record.value("dataloader.train.total_batch_size"), record.value("optimizer.lr")) == (4, 1e-4)
    assert load_preset(name).dataloader.train.total_batch_size == 16


def test_a_run_is_scored_on_other_data_as_that_was_meant(tmp_path):
    write_image(tmp_path / "a.png", 200, 50)
    write(tmp_path / "a.csv", "file,class,xmin (%),ymin (%),xmax (%),ymax (%)\na.png,star,10,20,30,40\n")
    labelled = choose_images(memdet.Detector.load(RELEASED / "detr", device="cpu"), tmp_path)
    assert labelled.records.boxes.tolist() == [[20, 10, 60, 20]]


def test_a_run_splits_its_data_as_it_did(tmp_path):
    detector = memdet.Detector.load(RELEASED / "yolos", device="cpu")
    for name in ("beaker", "test_tube"):
        write_image(tmp_path / name / "a.png")
        write(tmp_path / name / "a.xml", voc_text(Scene("a", objects=[(detector.classes[0], [1, 2, 9, 9], None)])))
    assert choose_images(detector, tmp_path, "test").records.file_names == [str(tmp_path / "test_tube" / "a.png")]


def test_a_run_keeps_the_images_that_it_held_out_and_a_new_run_does_not_take_them(tmp_path, no_report, monkeypatch):
    held_out = json.loads((RELEASED / "held_out.json").read_text(encoding="utf-8"))
    run = shutil.copytree(RELEASED / "yolos", tmp_path / "run")
    data = footage.repetitive(tmp_path / "data", RunDescription.read(run).classes)
    monkeypatch.setitem(registrations(), "scenes", Registration(str(data)))

    def scored():
        paths = choose_images(memdet.Detector.load(run, device="cpu")).records.file_names
        return sorted(Path(path).stem for path in paths)

    assert scored() == held_out != footage.stems(prepare_data(data), "val")
    memdet.train(resume=True, output=run)
    assert f"{len(held_out)} to validate" in (run / "log.txt").read_text(encoding="utf-8")
    assert scored() == held_out  # now from a config of format 2


@pytest.mark.parametrize("family", ["vitdet", "yolos"])
def test_a_config_file_trains(family, tmp_path, no_report):
    config = shutil.copy(RELEASED / "user_config.py", tmp_path)
    if family == "yolos":
        with open(config, "a", encoding="utf-8") as file:
            file.write("model, lr_multiplier = yolos['model'], yolos['lr_multiplier']\n")
            file.write("dataloader['train']['augmentation'] = yolos['augmentation']\n")

    run = memdet.train(config_file=config, data="scenes", overrides={"train.output_dir": tmp_path / "run"})

    assert [line["iteration"] for line in metrics(run.folder) if "total_loss" in line] == [0, 1]
    assert memdet.Detector.load(run, device="cpu").model.family == family


def test_a_run_whose_config_file_mixed_up_switches_and_numbers_opens_and_resumes(tmp_path, no_report):
    run = shutil.copytree(RELEASED / "vitdet_tiled", tmp_path / "run")
    text = (run / "config.yaml").read_text(encoding="utf-8")
    for usual, typed in (("masks: true", "masks: 1"), ("aspect: true", "aspect: 1"), ("mosaic: 0.0", "mosaic: false")):
        assert usual in text
        text = text.replace(usual, typed)
    (run / "config.yaml").write_text(text, encoding="utf-8")

    assert memdet.Detector.load(run, device="cpu").model.predicts_masks
    memdet.train(resume=True, output=run)

    losses = [line["total_loss"] for line in metrics(run) if "total_loss" in line]
    assert losses[2:] == pytest.approx(RESUMED_LOSSES["vitdet_tiled"], rel=1e-3)
