"""Oriented boxes on a card, against the CPU."""

import numpy as np
import pytest
import torch
from cuda_runs import ON_THE_CPU, best_precision, steps_of
from turned_boxes import rectangle

import memdet
from memdet.models.oriented_overlap import oriented_nms

pytestmark = pytest.mark.cuda
ORIENTED = {"model.oriented": True, "train.max_iter": 2}


def test_a_planned_run_in_half_precision_trains_and_predicts_as_the_cpu_does(data, trained):
    run = trained("small", ORIENTED, planned=True)
    first, expected = steps_of(run)[0], steps_of(trained("small", ORIENTED | ON_THE_CPU))[0]
    assert first["loss_orientation"] == pytest.approx(expected["loss_orientation"], rel=0.2)
    assert first["total_loss"] == pytest.approx(expected["total_loss"], rel=0.05)

    image = min((data / "val").glob("**/*.[jp][pn]g"))
    on_card, on_cpu = (memdet.Detector.load(run, device=name).predict(image, threshold=0) for name in ("cuda", "cpu"))
    assert on_card.corners.shape[1:] == (4, 2) and np.isfinite(on_card.corners).all()
    assert on_card.detections[0].score == pytest.approx(on_cpu.detections[0].score, abs=0.05)


def test_nms_under_autocast_keeps_the_boxes_that_the_cpu_keeps_and_never_waits(device):
    boxes = np.random.default_rng(0).uniform([900, 900, 20, 4, 0], [1000, 1000, 60, 20, 180], (600, 5))
    corners = torch.tensor(np.array([[rectangle(*box) for box in boxes]]), dtype=torch.float32)
    inputs = corners, torch.arange(600)[None] % 2, torch.ones(1, 600, dtype=torch.bool)
    on_card = [tensor.to(device) for tensor in inputs]

    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16 if best_precision() == "bf16" else torch.float16):
            keep = oriented_nms(*on_card, 0.3)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    expected = oriented_nms(*inputs, 0.3)
    assert 100 < expected.sum() < 500 and keep.cpu().equal(expected)
