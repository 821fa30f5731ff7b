import numpy as np
import pytest
import torch
from saved_runs import photo, saved_run
from tensorrt_table import beyond_tensorrt

from memdet import DetectionModel, Instances, export
from memdet.errors import InputError
from memdet.inference.detector import Detector


@pytest.mark.slow
def test_onnx_gives_the_corners_of_the_model_with_tensorrts_operators_alone(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("memdet.models.oriented_overlap.NMS_ROUNDS", 4)  # which traces faster
    # More candidates than NMS takes in one block, and fewer proposals than there are places for them.
    changes = dict(oriented=True, depth=1, square_pad=False, pre_nms_topk=[60, 60], post_nms_topk=[50, 250])
    detector = Detector.load(saved_run(tmp_path / "run", "small", **changes), device="cpu")
    path = tmp_path / "model.onnx"

    notes = export(detector, "onnx", path, photo(tmp_path / "check.png")).notes

    assert "any shape" in " ".join(notes)  # on each of which the export has compared the corners with the model's
    image = photo(None, 90, 130, seed=1)
    expected = detector(image, threshold=0).corners[:5]
    found = Detector.load(path, device="cpu")(image, threshold=0).corners[:5]
    assert np.abs(expected[:, 0, 1] - expected[:, 1, 1]).max() > 1  # so some are turned
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert not beyond_tensorrt(path)


class Diamond(DetectionModel):
    """Finds one turned square, which is the larger the brighter the image is."""

    def __init__(self, image_size):
        super().__init__()
        self.shape = torch.nn.Parameter(torch.tensor([[[1.0, 0], [2, 1], [1, 2], [0, 1]]]))

    def losses(self, samples, normalisers, execution):
        raise NotImplementedError

    def detect(self, images, execution):
        found = []
        for image in images:
            corners = self.shape.detach() * image.float().mean() / 10
            boxes = torch.cat([corners.amin(1), corners.amax(1)], 1)
            found.append(Instances(boxes, torch.zeros(1, dtype=torch.int64), torch.ones(1), corners=corners))
        return found


@pytest.mark.slow
def test_a_users_own_model_keeps_its_corners_in_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    detector = Detector(Diamond(64), ["diamond"], device="cpu")
    image = photo(tmp_path / "check.png", 64, 64)
    (path,) = export(detector, "onnx", tmp_path / "model.onnx", image).files
    np.testing.assert_allclose(Detector.load(path, device="cpu")(image).corners, detector(image).corners, atol=1e-3)


def test_an_oriented_run_is_not_exported_for_detectron2(tmp_path):
    detector = Detector.load(saved_run(tmp_path / "run", "vitdet", oriented=True), device="cpu")
    with pytest.raises(InputError, match=r"oriented boxes.*--format onnx"):
        export(detector, "detectron2", tmp_path / "export", photo(tmp_path / "check.png"))
    assert not (tmp_path / "export").exists()
