import json
import lzma
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from saved_runs import photo, saved_run
from tensorrt_table import beyond_tensorrt

import memdet
from memdet import Detector
from memdet.cli import main
from memdet.data.options import DatasetOptions
from memdet.errors import ConfigError, InputError

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
RELEASED = Path(__file__).parents[1] / "released"


def released(family, folder):
    """What release 0.1.0 exported from its run of this name, for a `photo()`."""
    path = folder / f"{family}.onnx"
    path.write_bytes(lzma.decompress((RELEASED / "exports" / f"{path.name}.xz").read_bytes()))
    return path


def assert_same(found, expected):
    assert len(found) == len(expected) > 2
    gaps = np.abs(expected.boxes[:, None] - found.boxes).max(2) + 1000 * np.abs(expected.scores[:, None] - found.scores)
    assert ((gaps < 0.02) & (expected.classes[:, None] == found.classes)).any(1).all()


def labelled_by(run, folder):
    """Photos labelled with half of the model's own detections, so that its scores are neither 0 nor 100."""
    images = [photo(folder / f"{seed}.png", seed=seed) for seed in range(3)]
    assert main(["predict", str(run), str(folder), "--labels", str(folder), "--threshold=0"]) == 0
    for labels in (image.with_suffix(".txt") for image in images):
        labels.write_text("\n".join(labels.read_text(encoding="utf-8").splitlines()[::2]), encoding="utf-8")
    return folder


@pytest.mark.parametrize("family", ["vitdet", "yolos"])
def test_a_file_of_the_first_release_predicts_and_scores_as_its_run(family, tmp_path, capsys):
    path, run = released(family, tmp_path), Detector.load(RELEASED / family, device="cpu")
    exported, deep = Detector.load(path), np.asarray(photo()).astype(np.uint16) * 11

    assert (exported.classes, exported.threshold) == (run.classes, run.threshold)
    assert_same(exported(deep, 0), run(deep, 0))
    assert exported.pixel_rule == run.pixel_rule
    assert exported.description.setting("dataloader", "dataset")["group_copies"] is False
    assert exported.model.arguments.get("score_threshold") == run.model.arguments.get("score_threshold")

    data = labelled_by(RELEASED / family, tmp_path / "data")
    expected = memdet.evaluate(run, data)
    capsys.readouterr()
    assert main(["eval", str(path), "--data", str(data), "--json", "--batch-size=2"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, abs=0.05)
    assert 10 < expected["bbox/AP"] < 100


@pytest.mark.parametrize("flags", [[], ["--batch-size=2"], ["--tile-size=200"]])
def test_a_file_of_fixed_shape_names_an_image_or_tile_that_it_would_stretch_and_goes_on(flags, tmp_path, capsys):
    images = photo(tmp_path / "square.png", 200, 200), photo(tmp_path / "usual.png")
    assert main(["predict", str(released("yolos", tmp_path)), *map(str, images), "--json", *flags]) == 2
    said = capsys.readouterr()
    assert re.search(r"square\.png.* 200x200.*fixed shape, 64x48.*--fixed-shape", said.err)
    assert ["error" in result for result in json.loads(said.out)] == [True, False]


def test_a_released_file_reads_data_as_its_run_does_and_a_new_one_as_new_runs_do(tmp_path):
    def ways(detector):
        keys = DatasetOptions.of(detector.description.setting("dataloader", "dataset"))
        return keys.group_copies, keys.literal_labels, detector.pixel_rule.colours

    path = released("yolos", tmp_path)
    assert ways(Detector.load(path)) == ways(Detector.load(RELEASED / "yolos")) == (False, True, "stored")

    graph = onnx.load(path)
    graph.metadata_props.add(key="format_version", value="2")
    onnx.save(graph, path)
    assert ways(Detector.load(path)) == (True, False, "auto")


def test_a_file_takes_a_least_score_and_fewer_detections_and_nothing_else(tmp_path):
    path = released("vitdet", tmp_path)
    scores = Detector.load(path)(photo(), 0).scores
    for key, value in (("max_detections", 3), ("score_threshold", float(scores[2:4].mean()))):
        assert Detector.load(path, overrides={f"model.{key}": value})(photo(), 0).scores.tolist() == scores[:3].tolist()
    for override in ("model.nms_threshold=0.3", "model.max_detections=500"):
        with pytest.raises(ConfigError, match=override.partition("=")[0]):
            Detector.load(path, overrides=[override])
    with pytest.raises(InputError, match="Give one with --data"):
        memdet.evaluate(path)
    with pytest.raises(InputError, match="an export already"):
        memdet.export(path, output=tmp_path / "again.onnx")


def test_a_files_threshold_is_not_called_the_default(tmp_path, capsys):
    assert main(["predict", str(released("yolos", tmp_path)), str(photo(tmp_path / "a.png"))]) == 0
    threshold = Detector.load(RELEASED / "yolos").threshold
    assert f"at threshold {threshold:g} (stored in the file)" in capsys.readouterr().err


def test_other_weights_than_a_loaded_detectors_are_refused(tmp_path):
    with pytest.raises(InputError, match="loaded already"):
        memdet.export(Detector.load(RELEASED / "yolos"), output=tmp_path, weights="final")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("gone", "no such file"),
        ("cut", "not copied whole"),
        ("is_detectron2", "not written by"),
        ("bare", "metadata is"),
    ],
)
def test_a_file_that_cannot_be_run_is_one_message(tmp_path, capsys, fault, message):
    model = onnx.load(released("yolos", tmp_path))
    model.ClearField("producer_name" if fault == "is_detectron2" else "metadata_props")
    if fault != "gone":
        (tmp_path / "a.onnx").write_bytes(model.SerializeToString()[: 5000 if fault == "cut" else None])
    assert main(["predict", str(tmp_path / "a.onnx"), str(photo(tmp_path / "a.png"))]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_file_keeps_its_runs_tiles_pixel_rule_and_held_out_images(tmp_path):
    data = tiny.scenes(tmp_path / "data", train=10, val=0)
    keys = {"train.max_iter": 1, "train.tile_size": 128, "dataloader.dataset.levels": [100, 3000]}
    run = memdet.train(**tiny.selection("yolos", data, tmp_path / "run", keys))
    (path,) = memdet.export(run, output=tmp_path / "a.onnx", dynamic_batch=True).files
    source, exported = Detector.load(run, device="cpu"), Detector.load(path, device="cpu")
    deep = np.asarray(photo(None, 200, 300)).astype(np.uint16) * 11

    assert_same(exported(deep, 0, batch_size=3), source(deep, 0))
    assert len(source(deep, 0)) > len(Detector.load(path, tile_size=0)(deep, 0)) == 12

    assert memdet.evaluate(path, data, output=tmp_path / "out") == pytest.approx(memdet.evaluate(run), abs=0.05)
    assert len(json.loads((tmp_path / "out" / "predictions.json").read_text(encoding="utf-8"))) == 2
    assert str(tmp_path).encode() not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "changes"), [("vitdet", {}), ("small", {"square_pad": False})])
def test_each_image_of_a_batch_gets_its_own_detections(tmp_path, kind, changes):
    run = saved_run(tmp_path / "run", kind, depth=2, box_convs=1, score_threshold=0.25, **changes)
    (path,) = memdet.export(run, output=tmp_path / "a.onnx", dynamic_batch=True).files
    source, exported = Detector.load(run, device="cpu"), Detector.load(path, device="cpu")
    images = [photo(None, 150, width, seed) for seed, width in enumerate([200, 90, 200, 200])]

    for found, image in zip(exported.predict_all(images, 0, batch_size=3), images, strict=True):
        assert_same(found, source(image, 0))
    masks = (each(images[0], 0).detections[0].mask_pixels() for each in (source, exported))
    assert np.not_equal(*masks).sum() <= 2

    assert not beyond_tensorrt(path)

    # Two sizes on one canvas, which pad alike.
    canvas = np.asarray(photo().resize((96, 96), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    session, sizes = onnxruntime.InferenceSession(path), np.array([[96, 70], [80, 96]])
    together = session.run(["scores"], {"image": np.stack([canvas] * 2), "size": sizes})[0]
    for scores, size in zip(together, sizes, strict=True):
        alone = session.run(["scores"], {"image": canvas[None], "size": size[None]})[0]
        np.testing.assert_allclose(scores, alone[0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["detr", "rfdetr"])
def test_the_detr_families_take_any_batch_too(tmp_path, kind):
    run = saved_run(tmp_path / "run", kind)
    (path,) = memdet.export(run, output=tmp_path / "a.onnx", dynamic_batch=True).files
    source, exported = Detector.load(run, device="cpu"), Detector.load(path, device="cpu")
    images = [photo(None, 150, 200, seed) for seed in range(4)]
    for found, image in zip(exported.predict_all(images, 0, batch_size=3), images, strict=True):
        np.testing.assert_allclose(found.scores, source(image, 0).scores, atol=1e-4)
    assert not beyond_tensorrt(path)


@pytest.mark.slow
def test_a_fixed_shape_is_that_of_a_tile_if_the_run_has_tiles(tmp_path):
    run = saved_run(tmp_path / "run", "yolos", depth=1)
    photo(run / "example.jpg", 100, 200)
    source = Detector.load(run, device="cpu", tile_size=96)
    (path,) = memdet.export(source, output=tmp_path / "a.onnx", fixed_shape=True).files
    tile = photo(None, 96, 96)
    assert_same(Detector.load(path, device="cpu")(tile, 0), source(tile, 0))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vitdet", "yolos"])
def test_fp16_halves_the_weights_and_leaves_norms_and_boxes_in_fp32(tmp_path, kind):
    run = saved_run(tmp_path / "run", kind, depth=2)
    assert main(["export", str(run), "--format=onnx", "--fp16", "--fixed-shape", f"--output={tmp_path}"]) == 0

    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert not beyond_tensorrt(tmp_path / "model.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    in_half = {node.op_type for node in graph.node if types.get(node.output[0]) == onnx.TensorProto.FLOAT16}
    assert {"Conv", "MatMul"} <= in_half <= {"Cast", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
    stored = sum(len(weight.raw_data) for weight in graph.initializer if weight.data_type == onnx.TensorProto.FLOAT16)
    assert 2 * stored > 0.8 * (run / "model_final.safetensors").stat().st_size
