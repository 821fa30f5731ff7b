import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import yaml
from label_files import Scene, write_coco
from PIL import Image
from pycocotools import mask as coco_mask
from run_checks import assert_identical, killed_at
from scipy import ndimage

import memdet
from memdet.cli import main
from memdet.data.loading.tiles import Tiling
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, InputError
from memdet.evaluation import scoring
from memdet.evaluation.analysis import find_mistakes
from memdet.inference.merging import TileResult, merge
from memdet.inference.prediction import resize_for_model
from memdet.inference.tiles import Place, places_in
from memdet.report import pictures
from memdet.structures import BoxMasks, Instances

SIZE = 700, 900


def merged(boxes, tiling, threshold=0.0):
    """What a perfect model gives: in each window, the visible part of each box, with a full mask."""
    sightings = []
    for place in places_in(*SIZE, tiling):
        x0, y0, x1, y1 = place.window
        seen = (np.array(boxes) - (x0, y0) * 2).clip(0, (x1 - x0, y1 - y0) * 2)
        count = len(seen)
        found = Instances(
            torch.tensor(seen / 2),
            torch.zeros(count).long(),
            torch.full([count], 0.9),
            BoxMasks(torch.ones(count, 28, 28)),
        )
        sightings.append(TileResult.of(found, ((y1 - y0) / 2, (x1 - x0) / 2), place, SIZE))
    return merge(sightings, SIZE, threshold)


@pytest.mark.parametrize("longest", [0, np.inf], ids=["tiles alone", "with coarser levels"])
@pytest.mark.parametrize("side", [10, 40, 130, 330])
def test_an_object_on_seams_is_one_box_and_one_mask(side, longest):
    rng = np.random.default_rng(side)
    for _ in range(3):
        corners = np.mgrid[: 900 - side : side + 19, : 700 - side : side + 23].reshape(2, -1).T
        boxes = np.hstack([corners, corners + side]) + rng.integers(0, side // 3, (len(corners), 4)) * (1, 1, -1, -1)
        found = merged(boxes, Tiling(128, longest))
        assert sorted(found.boxes.round(3).tolist()) == sorted(boxes.tolist())
        sides = found.boxes[:, 2:] - found.boxes[:, :2]
        assert list(map(coco_mask.area, found.masks)) == pytest.approx(sides.prod(1), rel=0.01)
        assert coco_mask.toBbox(list(found.masks)) == pytest.approx(np.hstack([found.boxes[:, :2], sides]), abs=1e-3)


def test_overlapping_objects_that_a_window_tells_apart_stay_apart():
    boxes = [[100, 20, 140, 60], [104, 24, 144, 64]]
    assert sorted(merged(boxes, Tiling(128, 0)).boxes.tolist()) == boxes
    assert not len(merged(boxes, Tiling(128, 0), threshold=0.95).boxes)


def test_a_weak_copy_does_not_move_a_box_and_another_class_is_not_merged():
    def sighting(x0, box, scores):
        found = Instances(torch.tensor([box] * len(scores)).float(), torch.arange(len(scores)), torch.tensor(scores))
        return TileResult.of(found, (100, 100), Place((x0, 0, x0 + 100, 100)), (100, 150))

    found = merge([sighting(0, [60, 10, 80, 30], [0.9]), sighting(50, [12, 10, 32, 30], [0.1, 0.5])], (100, 150))
    assert (found.boxes.tolist(), found.classes.tolist()) == ([[60, 10, 80, 30], [62, 10, 82, 30]], [0, 1])


def test_the_onnx_pages_example_finds_each_object_once():
    def detect(path, tile):
        found = ndimage.find_objects(ndimage.label(np.asarray(tile))[0])
        return [{"label": "cat", "score": 1, "box": np.array([x.start, y.start, x.stop, y.stop])} for y, x in found]

    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    names = {"np": np, "detect": detect}
    exec(next(block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "def in_tiles" in block), names)
    pixels, boxes = np.zeros(SIZE, np.uint8), [[x, y, x + 30, y + 30] for x in range(0, 870, 37) for y in (0, 95, 670)]
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = 1
    assert sorted(box.tolist() for *_, box in names["in_tiles"]("", Image.fromarray(pixels), 128)) == boxes


def test_mistakes_in_a_crowded_image_are_the_same_in_parts(monkeypatch):
    rng = np.random.default_rng(0)
    boxes = np.tile(rng.uniform(20, 300, (120, 2)), 2) + np.array([0, 0, 30, 30])
    truth = Instances(boxes, rng.integers(0, 2, 120), crowd=np.arange(120) < 5)
    copies = boxes[rng.integers(0, 120, 200)] + rng.normal(0, 3, (200, 4))
    found = Instances(copies, rng.integers(0, 2, 200), np.linspace(1, 0, 200))
    whole = find_mistakes(truth, found)
    monkeypatch.setattr(scoring, "MOST_PAIRS", 0)
    monkeypatch.setattr(scoring, "PART_SIZE", 16)
    np.testing.assert_equal(vars(find_mistakes(truth, found)), vars(whole))


def test_the_report_shows_the_part_of_a_huge_image_that_has_the_mistakes(tmp_path):
    image = Image.new("RGB", (3000, 2000))
    image.paste("red", (2000, 1200, 3000, 2000))
    image.save(tmp_path / "a.jpg")
    objects = [{"bbox": box, "category_id": 0} for box in ([10, 10, 30, 30], [2500, 1600, 2520, 1620])]
    record = {"file_name": str(tmp_path / "a.jpg"), "width": 3000, "height": 2000, "annotations": objects}
    found = Instances(np.array([objects[0]["bbox"]], np.float32), np.zeros(1, np.int64), np.ones(1))
    assert np.median(pictures._comparison(["cat"], record, found), (0, 1)) == pytest.approx([255, 0, 0], abs=3)


def test_a_huge_window_is_resized_in_strips_to_pillows_own_result():
    pixels = np.random.default_rng(0).integers(0, 256, (2500, 3600, 3), np.uint8)
    expected = Image.fromarray(pixels).resize((96, 67), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resize_for_model(pixels, (67, 96)).permute(1, 2, 0), expected)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    corners = np.mgrid[5:1100:100, 5:150:70].reshape(2, -1).T.tolist()
    objects = [("cat", [x, y, x + 36, y + 36], [x, y, x + 36, y, x, y + 36]) for x, y in corners]
    scenes = [
        Scene(name, 1150, 200, objects, split) for name, split in zip("abc", ["train", "train", "val"], strict=True)
    ]
    return write_coco(tmp_path_factory.mktemp("wide"), scenes, ["cat"])


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return memdet.train(**tiny.selection("small", data, tmp_path_factory.mktemp("tiled"), batch_size=2))


def test_auto_is_stored_as_a_number_and_eval_repeats_the_runs_scores(run, capsys):
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["train"]["tile_size"] == 128
    assert "tiles of 128 pixels" in (run.folder / "log.txt").read_text(encoding="utf-8")
    assert main(["eval", str(run.folder), "--json", "--batch-size", "3"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(run.scores, abs=1e-3)


def test_a_tiles_own_detections_come_back_in_the_images_pixels(run, data):
    pixels = memdet.read_image(data / "images/val/c.png")
    found = np.array([item.box for item in memdet.Detector.load(run).predict(pixels, 0).detections])
    alone = memdet.Detector.load(run, tile_size=0).predict(pixels[-128:, -128:], 0).detections
    inner = [np.add(item.box, (1022, 72) * 2) for item in alone if item.box[0] > 32 and item.box[1] > 60]
    assert inner and len(found) > len(alone)
    assert all(np.abs(found - box).max(1).min() < 1e-2 for box in inner)


@pytest.mark.parametrize("kind", ["small", "yolos"])
def test_a_tiled_run_resumes_exactly_and_refuses_another_size(data, tmp_path, kind):
    keys = {"train.tile_size": 256, "train.checkpointer.period": 2}
    whole, broken = (tiny.selection(kind, data, tmp_path / name, keys, batch_size=2) for name in "ab")
    memdet.train(**whole)
    with killed_at(TrainStep, "update", 4):
        memdet.train(**broken)
    with pytest.raises(ConfigError, match=r"train\.tile_size was 256 and is now 128"):
        memdet.train(resume=True, overrides={"train.output_dir": str(tmp_path / "b"), "train.tile_size": 128})
    del broken["overrides"]["train.tile_size"]
    memdet.train(**broken, resume=True)
    assert_identical(tmp_path / "b", tmp_path / "a")


def test_plan_and_check_show_the_choice(data, tmp_path, capsys, monkeypatch):
    assert main(["check", str(data), "--json", "--output", str(tmp_path)]) == 0
    assert [choice["tile_size"] for choice in json.loads(capsys.readouterr().out)["tiles"]] == [None, None]
    monkeypatch.setattr(Image.Image, "load", None)
    tiled, whole = (
        memdet.plan(**tiny.selection("small", data, tmp_path, {"train.tile_size": size})) for size in ("auto", None)
    )
    assert (tiled.tile_size, whole.tile_size) == (128, None)
    assert tiled.host_ram_bytes > whole.host_ram_bytes + 256 * 3 * 96**2


def test_a_far_larger_image_is_warned_of_once_unless_a_tile_size_is_given(run, tmp_path, caplog):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    stored = (folder / "config.yaml").read_text().replace("tile_size: 128", "tile_size: null")
    (folder / "config.yaml").write_text(stored)
    for tile_size, width, warnings in [(None, 2000, 0), (0, 4000, 0), (None, 4000, 1)]:
        list(memdet.Detector.load(folder, tile_size=tile_size).predict_all([Image.new("RGB", (width, 50))] * 2))
        assert len(re.findall("far larger .* --tile-size 1150", caplog.text)) == warnings


def test_a_run_of_the_first_release_has_whole_images_and_takes_tiles():
    folder = Path(__file__).parents[1] / "released/yolos"
    assert memdet.Detector.load(folder).predictor.tiling is None
    found = memdet.Detector.load(folder, tile_size=64).predict(Image.new("RGB", (200, 64)), 0).detections
    assert max(item.box[0] for item in found) > 136


@pytest.mark.parametrize("size", [-1, 8, 1.5, "auto"])
def test_a_tile_size_that_makes_no_sense_is_refused(run, size):
    with pytest.raises(InputError, match="32 pixels or more, or 0"):
        memdet.Detector.load(run, tile_size=size)
