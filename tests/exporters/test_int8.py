import json
from collections import Counter
from importlib.util import find_spec

import numpy as np
import pytest
import tiny
from onnx_clients import documented_detect
from PIL import Image
from saved_runs import saved_run

import memdet
from memdet.cli import main
from memdet.exporters import int8

WIDE = {"width": 64, "depth": 2}  # the narrowest layers that are quantised


@pytest.mark.slow
def test_the_file_runs_in_integers_and_stays_near_the_model(tmp_path, capsys):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    data = tiny.scenes(tmp_path / "data", train=4, val=2)
    run = saved_run(tmp_path / "run", "yolos", classes=memdet.load_dataset(data).classes[:3], **WIDE)
    path = tmp_path / "out" / "model"  # a name need not end in .onnx
    photo = data / "val" / "0001.jpg"
    words = ["--int8", "--fixed-shape", "--image", str(photo), "--data", str(data), "--output", str(path)]

    assert main(["export", str(run), "--format", "onnx", *words]) == 0

    printed = capsys.readouterr()
    assert "Calibrating on 4 train images" in printed.err and "Box AP on 2 val images is" in printed.out
    assert "ms in int8" in printed.out
    assert [file.name for file in path.parent.glob("*model*")] == ["model"]
    path = path.rename(path.with_suffix(".onnx"))

    # onnxruntime fuses the four layers of each block, and leaves no weight to be widened at every call.
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(path, options)
    fused = onnx.load(tmp_path / "fused.onnx").graph
    operators = Counter(node.op_type for node in fused.node)
    assert operators["QGemm"] + operators["MatMulIntegerToFloat"] >= 4 * WIDE["depth"]
    weights = {weight.name for weight in fused.initializer if len(weight.dims) > 1}
    assert not [node for node in fused.node if node.op_type == "DequantizeLinear" and node.input[0] in weights]

    expected = memdet.Detector.load(run, device="cpu").predict(photo, threshold=0)
    found = memdet.Detector.load(path, device="cpu").predict(photo, threshold=0)
    assert found.scores == pytest.approx(expected.scores, abs=0.02)
    assert not np.allclose(found.scores, expected.scores, atol=1e-5)

    if find_spec("openvino"):
        model = onnx.load(path)
        next(entry for entry in model.metadata_props if entry.key == "threshold").value = json.dumps(0)
        onnx.save(model, tmp_path / "all.onnx")
        with Image.open(photo) as image:
            scores = [item["score"] for item in documented_detect("openvino")(tmp_path / "all.onnx", image)]
        assert scores == pytest.approx(found.scores, abs=0.02)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--format", "onnx", "--int8", "--fp16"], "either --fp16"),
        (["--format", "onnx", "--data", "x"], "Give both"),
        (["--format", "transformers", "--int8"], "--int8 goes only with --format onnx"),
        (["--format", "onnx", "--int8"], "Give one with --data"),
    ],
)
def test_what_cannot_work_is_refused_before_the_trace(tmp_path, capsys, words, message):
    pytest.importorskip("onnxruntime")
    run = saved_run(tmp_path / "run", "yolos")
    assert main(["export", str(run), *words, "--output", str(tmp_path / "out")]) == 2
    printed = capsys.readouterr().err
    assert message in printed and "Tracing" not in printed


def test_a_model_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(int8, "LARGEST_WEIGHTS_BYTES", 1000)
    with pytest.raises(memdet.errors.InputError, match="--int8 works on up to"):
        int8.require_small_enough(tiny.model("yolos"))
