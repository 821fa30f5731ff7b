"""The clients in docs/export.md, which use an ONNX file with nothing but its metadata."""

import os
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
from saved_runs import photo

PAGE = Path(__file__).parents[1] / "docs" / "export.md"


def documented_detect(runtime="onnxruntime"):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(next(block for block in blocks if "def detect" in block), names)
    if runtime == "openvino":
        with patch.dict(os.environ, CI="true"):  # or importing it would send usage statistics
            import openvino  # noqa: F401
        exec(next(block for block in blocks if "import openvino" in block), names)
    return names["detect"]


def assert_same_as_predict(detect, path, detector, height, width, score_tolerance=1e-5):
    image = photo(None, height, width, seed=1)
    expected = detector(image, threshold=0).detections
    found = [item for item in detect(path, image) if item["score"] > 0]
    assert len(found) == len(expected) > 2
    # The ViT's own tokens (class_pool) turn a box's rounding, 1e-4 pixels, into up to 7e-5 of a score.
    if detector.model.arguments.get("class_pool"):
        score_tolerance = 2e-4

    for wanted in expected[:8]:
        (match, *_) = (
            item
            for item in found
            if item["label"] == wanted.label
            and abs(item["score"] - wanted.score) < score_tolerance
            and np.allclose(item["box"], wanted.box, atol=0.01)
        )
        if "mask" in match:
            mask = wanted.mask_pixels()
            assert (match["mask"] != mask).sum() <= 2 + 0.01 * mask.sum()
        if "corners" in match:
            assert np.allclose(match["corners"], wanted.corners, atol=0.02)
