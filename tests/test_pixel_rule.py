"""A dataset is read one way, which the run stores, and which all that follows training uses."""

import json
import pickle
import shutil

import numpy as np
import pytest
import tifffile
import tiny
import yaml
from label_files import Scene, coco_content, write, write_voc
from PIL import Image, ImageFile

import memdet
from memdet.cli import main
from memdet.data.checks import inspection
from memdet.data.images.reading import read_record_image
from memdet.data.prepare import prepare_data
from memdet.engine.job import Validation
from memdet.errors import DataError
from memdet.evaluation.labelled import choose_images
from memdet.jobs.preset import PresetJob

EIGHT = np.random.default_rng(0).integers(256, size=(4, 48, 64, 5), dtype=np.uint8)
EIGHT[3] //= 4  # a dark frame
FRAMES = EIGHT.astype(np.uint16) * 2 + 29_000
BANDS = [4, 0, 2]
KEYS = {"dataloader.dataset.bands": BANDS, "dataloader.dataset.orientation": "stored", "train.max_iter": 2}
KEYS["dataloader.dataset.format"] = "coco"


def write_data(root, frames=FRAMES):
    """Frames tagged as upside down, whose labels are in two formats. The last one validates."""
    for split, numbers in {"train": [0, 1, 2], "val": [3]}.items():
        content = coco_content([Scene(str(n), 64, 48, [("cat", [4, 6, 20, 18], None)]) for n in numbers], ["cat"])
        write(root / split / "labels.json", json.dumps(content).replace(".png", ".tif"))
        for n in numbers:
            layout = {"photometric": "minisblack", "planarconfig": "contig", "extratags": [(274, "H", 1, 3)]}
            tifffile.imwrite(root / split / f"{n}.tif", frames[n], **layout)
    write_voc(root / "old", [Scene("x", objects=[("cat", [1, 1, 9, 9], None)])])
    return root


def train(folder, keys=KEYS, **flags):
    return memdet.train(**tiny.selection("yolos", folder / "data", folder / "run", keys, **flags))


def stored_keys(run):
    return yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))["dataloader"]["dataset"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixels")
    write_data(folder / "data")
    train(folder)
    return folder


def test_the_run_stores_the_range_and_predicts_files_and_arrays_by_it(trained):
    assert (stored_keys(trained / "run")["levels"], stored_keys(trained / "run")["bands"]) == ([29_000, 29_510], BANDS)
    detector, seen = memdet.Detector.load(trained / "run"), np.ascontiguousarray(EIGHT[3, ::-1, ::-1][..., BANDS])
    from_file = detector(trained / "data/val/3.tif", threshold=0)
    assert from_file.detections == detector(seen, threshold=0).detections
    assert from_file.detections == detector(FRAMES[3, ::-1, ::-1], threshold=0).detections
    assert np.array_equal(detector(trained / "data/val/3.tif", threshold=1).draw(), seen)


@pytest.mark.parametrize("data", [None, "moved", "renamed"])
def test_eval_reads_data_as_training_did(trained, tmp_path, data):
    if data:
        shutil.copytree(trained / "data", tmp_path / data)
    if data == "renamed":
        (tmp_path / data / "val/3.tif").rename(tmp_path / data / "val/9.tif")
        labels = tmp_path / data / "val/labels.json"
        write(labels, labels.read_text(encoding="utf-8").replace("3.tif", "9.tif"))
    [record] = choose_images(memdet.Detector.load(trained / "run"), data and str(tmp_path / data)).records
    assert record["annotations"][0]["bbox"] == [44, 30, 60, 42]
    assert np.array_equal(read_record_image(record), EIGHT[3, ::-1, ::-1][..., BANDS])


def test_eval_only_reads_as_the_run_of_its_weights_did(trained, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(PresetJob, "validate", lambda job, *_: seen.append(job.data.options) or Validation({}))
    keys = {"dataloader.dataset.format": "coco"}
    data, weights = write_data(tmp_path / "data", FRAMES + 100), trained / "run"
    assert (
        main(
            [*tiny.command_line(tiny.selection("yolos", data, tmp_path / "out", keys, weights=weights)), "--eval-only"]
        )
        == 0
    )
    assert (seen[0].levels, seen[0].bands, seen[0].orientation) == ([29_000, 29_510], BANDS, "stored")


def test_eval_still_takes_data_of_another_format(trained):
    assert len(choose_images(memdet.Detector.load(trained / "run"), str(trained / "data/old")).records) == 1


def test_a_run_of_the_first_release_keeps_a_gain_for_each_image(tmp_path):
    detector = memdet.Detector.load(tiny.__file__.replace("tiny.py", "released/yolos"), device="cpu")
    Image.fromarray(FRAMES[0, ..., 0]).save(tmp_path / "a.png")
    flat = np.rint(FRAMES[0, ..., 0] / 257).astype(np.uint8)
    assert detector(tmp_path / "a.png", threshold=0).detections == detector(flat, threshold=0).detections


@pytest.mark.parametrize("levels", [[29_000, 29_510], "bit-depth"])
def test_a_repeated_command_resumes_by_the_stored_rule_though_the_data_has_changed(tmp_path, no_report, levels):
    write_data(tmp_path / "data")
    for path in (tmp_path / "data").rglob("*.tif"):
        tifffile.imwrite(path, FRAMES[0, ..., 0])
    keys = {"dataloader.dataset.format": "coco", "train.max_iter": 1}
    train(tmp_path, keys)
    if levels == "bit-depth":
        stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text(encoding="utf-8"))
        stored["dataloader"]["dataset"] = {"source": str(tmp_path / "data"), "format": "coco"}
        write(tmp_path / "run/config.yaml", yaml.safe_dump(stored))
    tifffile.imwrite(tmp_path / "data/train/0.tif", FRAMES[0, ..., 0] + 900)
    train(tmp_path, keys | {"train.max_iter": 2}, resume=True)
    assert stored_keys(tmp_path / "run")["levels"] == levels
    assert "Applied from here on: dataloader" not in (tmp_path / "run/log.txt").read_text(encoding="utf-8")


def test_a_second_rank_takes_what_the_first_found_and_opens_no_image(trained, monkeypatch):
    keys, found = {"format": "coco", "bands": BANDS, "orientation": "stored"}, []
    first = prepare_data(trained / "data", **keys, share=lambda work: found.append(work()) or found[0])
    monkeypatch.setattr(inspection, "open_image", None)
    second = prepare_data(trained / "data", **keys, share=lambda work: pickle.loads(pickle.dumps(found[0])))
    assert (second.options, second.splits) == (first.options, first.splits)


def test_predict_names_a_heic_photo_in_a_folder(trained, tmp_path, capsys):
    write(tmp_path / "phone.heic", b"\0\0\0\x18ftypheic" + bytes(99))
    assert main(["predict", str(trained / "run"), str(tmp_path)]) == 2
    assert "phone.heic: this is a HEIC" in capsys.readouterr().err


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("split", ["train", "val"])
def test_an_image_that_vanishes_in_a_run_is_skipped_and_counted_or_named(tmp_path, monkeypatch, no_report, skip, split):
    gone = min((tiny.scenes(tmp_path / "data", train=2, val=2) / split).glob("*.jpg"))
    batches = PresetJob.batches

    def vanish(*arguments, **options):
        gone.unlink(missing_ok=True)
        return batches(*arguments, **options)

    monkeypatch.setattr(PresetJob, "batches", vanish)
    keys = {"dataloader.dataset.skip_bad_images": skip, "train.max_iter": 1}
    if skip:
        assert train(tmp_path, keys).scores["bbox/AP"] is not None
        log = (tmp_path / "run/log.txt").read_text(encoding="utf-8")
        assert f"{gone}: there is no such file." in log and "skip_bad_images asks: 1." in log
    else:
        with pytest.raises(DataError, match=rf"{gone.name}: there is no such file\. .*skip_bad_images"):
            train(tmp_path, keys)


def test_a_plan_decodes_no_image(tmp_path, monkeypatch):
    data = tiny.scenes(tmp_path / "data")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail(f"{image.filename} was decoded"))
    assert memdet.plan(**tiny.selection("yolos", data, tmp_path / "run")).fits


def test_the_onnx_file_carries_the_rule(trained, tmp_path):
    onnx = pytest.importorskip("onnx")
    assert main(["export", str(trained / "run"), "--format", "onnx", "--output", str(tmp_path / "model.onnx")]) == 0
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["pixels"]) == {"levels": [29_000, 29_510], "bands": BANDS}
