"""tests/stored_run has format 1, and was killed in its fourth step. Never write it anew: add another beside it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from run_checks import metrics

import memdet

STORED = Path(__file__).parents[1] / "stored_run"


def test_it_predicts_what_it_did_when_it_was_written():
    image = (np.arange(64 * 96 * 3) * 7 % 251).astype(np.uint8).reshape(64, 96, 3)
    best = memdet.Detector.load(STORED, device="cpu").predict(image, threshold=0).detections[0]
    assert (best.label, best.score) == ("star", pytest.approx(0.25143, abs=2e-5))
    assert best.box == pytest.approx((21.142, 2.279, 26.834, 13.689), abs=0.01)


def test_it_resumes_from_its_folder_alone(tmp_path, no_report):
    run = shutil.copytree(STORED, tmp_path / "run")
    memdet.register_dataset("scenes", tiny.scenes(tmp_path / "data"))

    memdet.train(resume=True, overrides={"train.output_dir": run})

    assert metrics(run)[:3] == metrics(STORED)[:3]
    assert [line["iteration"] for line in metrics(run)] == [0, 1, 1, 2, 3, 3]
    content = torch.load(run / "checkpoint_0000004.pt", weights_only=True)
    assert {int(state["step"]) for state in content["optimizer"].values()} == {4} == {content["average_updates"]}
