"""Users' models on a card."""

import json

import pytest

import memdet
from memdet.devices import training_target
from memdet.memory.trace.workspaces import cublas_bytes

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def batch_norm_without_cudnn(simulated, monkeypatch):
    """The simulated card lacks cuDNN's BatchNorm, so it takes PyTorch's own kernel, as every card does in bf16."""
    import torch

    if simulated:
        monkeypatch.setattr(torch, "batch_norm", lambda *arguments: torch.native_batch_norm(*arguments[:-1])[0])


@pytest.mark.parametrize("name", ["faster_rcnn", "mask_rcnn", "retinanet", "fcos"])
def test_a_torchvision_detector_trains_within_its_plan(name, device, data, tmp_path):
    import own_detectors  # noqa: F401
    from run_checks import metrics

    overrides = {"train.max_iter": 2, "train.log_period": 1, "dataloader.train.num_workers": 0}
    run = memdet.train(
        name, data=data, output=tmp_path, image_size=96, batch_size=2, device="cuda", overrides=overrides
    )

    plan = json.loads((run.folder / "plan.json").read_text(encoding="utf-8"))
    peaks = [line["peak_memory_bytes"] for line in metrics(run.folder) if "peak_memory_bytes" in line]
    # The plan counts cuBLAS's workspaces for two threads, which torch 2.16 does not keep.
    workspace_bytes = 2 * sum(cublas_bytes(training_target(device)))
    assert 0.5 * (plan["peak_allocated_bytes"] - workspace_bytes) < max(peaks) <= plan["peak_allocated_bytes"]
    assert "bbox/AP" in run.scores
