"""Cut-outs in whole runs: new ones show them on a ground, and those of format 1 keep the colours as stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image

import memdet
from memdet.data.images.reading import read_record_image
from memdet.evaluation.labelled import choose_images

RELEASED = Path(__file__).with_name("released")
CUT_OUT = np.zeros((64, 96, 4), np.uint8)  # a black object, and black under the clear ground
CUT_OUT[10:30, 20:60, 3] = 255
STORED = CUT_OUT[..., :3]
SHOWN = np.where(CUT_OUT[..., 3:], STORED, 128).astype(np.uint8)


@pytest.fixture(scope="module")
def cut_outs(tmp_path_factory):
    """A dataset of the stored runs' classes, in which each image has its own width."""
    folder = tmp_path_factory.mktemp("cut_outs")
    for split, widths in (("train", [80, 88]), ("val", [96])):
        (folder / split).mkdir()
        for width in widths:
            Image.fromarray(CUT_OUT[:, :width]).save(folder / split / f"{width}.png")
            (folder / split / f"{width}.txt").write_text(f"0 {40 / width} 0.3125 {40 / width} 0.3125", encoding="utf-8")
    classes = memdet.Detector.load(RELEASED / "yolos", device="cpu").classes
    (folder / "classes.txt").write_text("\n".join(classes), encoding="utf-8")
    return folder


@pytest.fixture
def trained_on(monkeypatch):
    """The grey in the corner of each image that has been decoded, for training or for validation."""
    greys, decode = set(), memdet.data.images.reading._rgb

    def watched(source, rule):
        image = decode(source, rule)
        greys.add(image.getpixel((0, 0))[0])
        return image

    monkeypatch.setattr("memdet.data.images.reading._rgb", watched)
    return greys


def assert_sees(detector, cut_outs, expected):
    path = cut_outs / "val" / "96.png"
    scores = detector.predict(expected, threshold=0).scores
    for given in (path, Image.fromarray(CUT_OUT), CUT_OUT):
        np.testing.assert_array_equal(detector.predict(given, threshold=0).scores, scores)
    np.testing.assert_array_equal(detector.predict(path).image(), expected)
    np.testing.assert_array_equal(read_record_image(choose_images(detector, cut_outs).records[0]), expected)


def test_a_new_run_trains_and_predicts_on_a_ground(cut_outs, tmp_path, no_report, trained_on):
    run = memdet.train(**tiny.selection("yolos", cut_outs, tmp_path / "run"))
    assert trained_on == {128}
    assert_sees(memdet.Detector.load(run, device="cpu"), cut_outs, SHOWN)


def test_a_run_of_format_1_predicts_and_resumes_on_the_stored_colours(cut_outs, tmp_path, no_report, trained_on):
    run = shutil.copytree(RELEASED / "yolos", tmp_path / "run")
    assert_sees(memdet.Detector.load(run, device="cpu"), cut_outs, STORED)

    trained_on.clear()
    memdet.train(resume=True, overrides={"train.output_dir": run, "dataloader.dataset.source": str(cut_outs)})

    assert trained_on == {0}
    assert_sees(memdet.Detector.load(run, device="cpu"), cut_outs, STORED)


def test_an_onnx_file_sees_what_its_run_saw(cut_outs, tmp_path):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    path = tmp_path / "model.onnx"
    memdet.export(RELEASED / "yolos", format="onnx", output=path)
    assert_sees(memdet.Detector.load(path, device="cpu"), cut_outs, STORED)

    # Without the key, a file is of a new run if it has a format, and else of release 0.2.0.
    model = onnx.load(path)
    about = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    del about["pixels"]["colours"], about["scoring"]["dataset"]["colours"]
    released = {key: value for key, value in about.items() if key != "format_version"}
    for metadata, expected in ((about, SHOWN), (released, STORED)):
        onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        onnx.save(model, path)
        assert_sees(memdet.Detector.load(path, device="cpu"), cut_outs, expected)
