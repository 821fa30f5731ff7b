import numpy as np
import pytest
from saved_runs import photo, saved_run
from tensorrt_table import beyond_tensorrt

from memdet import export
from memdet.errors import InputError
from memdet.inference.detector import Detector


@pytest.mark.slow
def test_onnx_gives_the_corners_of_the_model_with_tensorrts_operators_alone(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    # More candidates than NMS takes in one block, and fewer proposals than there are places for them.
    changes = dict(oriented=True, depth=1, square_pad=False, pre_nms_topk=[60, 60], post_nms_topk=[50, 250])
    detector = Detector.load(saved_run(tmp_path / "run", "small", **changes), device="cpu")
    path = tmp_path / "model.onnx"

    notes = export(detector, "onnx", path, photo(tmp_path / "check.png"), dynamic_batch=True).notes

    assert "any shape" in " ".join(notes)  # on each of which the export has compared the corners with the model's
    session = runtime.InferenceSession(path)
    assert [output.name for output in session.get_outputs()] == ["boxes", "scores", "classes", "masks", "corners"]
    image = photo(None, 64, 96).transpose(2, 0, 1)[None].copy()
    boxes, scores, corners = session.run(["boxes", "scores", "corners"], {"image": image, "size": np.array([[64, 96]])})
    hulls = np.concatenate([corners.min(axis=2), corners.max(axis=2)], axis=2)
    assert (scores > 0).sum() > 2 and np.abs(corners[..., 0, 1] - corners[..., 1, 1]).max() > 1
    np.testing.assert_allclose(boxes, hulls.clip(0, (96, 64, 96, 64)), atol=1e-3)
    assert not beyond_tensorrt(path)


def test_an_oriented_run_is_not_exported_for_detectron2(tmp_path):
    detector = Detector.load(saved_run(tmp_path / "run", "vitdet", oriented=True), device="cpu")
    with pytest.raises(InputError, match=r"oriented boxes.*--format onnx"):
        export(detector, "detectron2", tmp_path / "export", photo(tmp_path / "check.png"))
    assert not (tmp_path / "export").exists()
