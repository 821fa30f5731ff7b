"""Oriented boxes, and masks that span the image, from a model's `detect` to every output.

The model here is perfect: it finds the bright blobs in what it is shown.
"""

import csv
import json
import pickle

import numpy as np
import pytest
import shapely
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from scipy import ndimage
from turned_boxes import gap, rectangle

import memdet
from memdet.data.annotations.drawing import class_color
from memdet.errors import InputError
from memdet.inference.merging import TileResult, merge
from memdet.inference.outputs import OutputFolder
from memdet.inference.tiles import Place
from memdet.models.protocol import DetectionModel

# Two lie so close that their hulls mostly overlap, and one is longer than three tiles of 128 pixels.
BOXES = [
    rectangle(120, 115, 110, 16, 45),
    rectangle(140, 97, 110, 16, 45),
    rectangle(300, 290, 420, 30, -12),
    rectangle(420, 110, 40, 24, 100),
]


class Blobs(DetectionModel):
    def __init__(self, image_size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.change = dict

    def losses(self, samples, normalisers, execution):
        raise NotImplementedError

    def detect(self, images, execution):
        return [memdet.Instances(**self.change(self._blobs(image[0].numpy() > 127))) for image in images]

    def _blobs(self, bright):
        labels, count = ndimage.label(bright)
        masks = labels == np.arange(1, count + 1)[:, None, None]
        outlines = [shapely.multipoints(np.argwhere(mask)[:, ::-1] + 0.5).convex_hull.buffer(0.2) for mask in masks]
        corners = np.array([each.minimum_rotated_rectangle.exterior.coords[:4] for each in outlines]).reshape(-1, 4, 2)
        return {
            "boxes": np.hstack([corners.min(1), corners.max(1)]),
            "classes": np.zeros(count, int),
            "scores": np.linspace(0.6, 0.9, count),  # worst first
            "corners": corners,
            "masks": memdet.ImageMasks(torch.tensor(masks[:, ::2, ::2] * 1.0 + masks[:, 1::2, 1::2]), 1),
        }


def detector_of(image_size=544, change=None, tile_size=None):
    model = Blobs(image_size)
    model.change = change or model.change
    return memdet.Detector(model, ["blob"], device="cpu", tile_size=tile_size)


@pytest.fixture(scope="module")
def photo():
    image = Image.new("L", (540 * 4, 370 * 4))
    for corners in BOXES:
        ImageDraw.Draw(image).polygon((corners * 4 - 0.5).ravel().tolist(), 255)
    return image.reduce(4).convert("RGB")


def nearest(result, corners):
    return min(result, key=lambda found: gap(found.corners, corners))


@pytest.mark.parametrize("options", [{}, {"image_size": 128, "tile_size": 128}], ids=["whole", "tiles"])
def test_each_object_comes_back_once_in_the_photos_pixels(photo, options):
    detector = detector_of(**options)
    if options:  # no coarser level, so that the long one has to be joined from its pieces
        detector.predictor.tiling = type(detector.predictor.tiling)(128, 0)
    result = detector(photo, 0)

    assert len(result) == len(BOXES) and result.scores.tolist() == sorted(result.scores, reverse=True)
    for corners in BOXES:
        found = nearest(result, corners)
        assert gap(found.corners, corners) < 2
        assert found.box == pytest.approx(shapely.Polygon(found.corners).bounds, abs=1e-3)
        (true_mask,) = coco_mask.frPyObjects([corners.ravel().tolist()], photo.height, photo.width)
        assert coco_mask.iou([found.mask], [true_mask], [0]) > 0.85
    diagonals = np.linalg.norm(result.corners[:, :2] - result.corners[:, 2:], axis=2)
    assert diagonals[:, 0] == pytest.approx(diagonals[:, 1], abs=1e-2)


def test_two_tiles_views_of_a_box_are_averaged_across_the_angles_seam():
    def seen(x0, degrees):
        corners = rectangle(75 - x0, 50, 30, 10, degrees)[None]
        boxes = np.hstack([corners.min(1), corners.max(1)])
        found = memdet.Instances(boxes, np.zeros(1, int), np.full(1, 0.9), corners=corners)
        return TileResult.of(found, (100, 100), Place((x0, 0, x0 + 100, 100)), (100, 150))

    (corners,) = merge([seen(0, 42), seen(50, 228)], (100, 150)).corners
    assert gap(corners, rectangle(75, 50, 30, 10, 45)) < 0.1
    assert len(merge([seen(0, 45), seen(50, -45)], (100, 150))) == 2  # their hulls are the same


def test_a_tile_keeps_its_masks_and_not_the_maps_that_span_it():
    logits = np.full((100, 100, 100), -1, np.float32)
    logits[:, 40:50, 30:60] = 1
    boxes = np.tile([30.0, 40, 60, 50], (100, 1))
    found = memdet.Instances(boxes, np.zeros(100, int), np.linspace(1, 0, 100), memdet.ImageMasks(logits))

    tile = TileResult.of(found, (100, 100), Place((200, 0, 300, 100)), (100, 500), threshold=0.5)

    assert len(pickle.dumps(tile)) < logits.nbytes / 100
    masks = merge([tile], (100, 500), threshold=0.5).masks
    assert len(masks) == 50 and {tuple(coco_mask.toBbox(mask)) for mask in masks} == {(230, 40, 30, 10)}


def test_a_detect_that_returns_no_list_is_named(photo, monkeypatch):
    detect = Blobs.detect
    monkeypatch.setattr(Blobs, "detect", lambda *arguments: detect(*arguments)[0])
    with pytest.raises(InputError, match="a list with one Instances for each image"):
        detector_of()(photo)


def test_every_output_has_the_corners_also_of_a_photo_that_exif_turns(photo, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    result = detector_of()(tmp_path / "a.png", 0)
    assert max(gap(nearest(result, corners).corners, corners) for corners in BOXES) < 2

    with OutputFolder(tmp_path / "out", ["blob"], table=True) as folder:
        folder.add(result, orientation=6)
        folder.add(result)

    def read(name):
        return json.loads((tmp_path / "out" / name).read_text(encoding="utf-8"))

    best = result.corners[0]
    assert read("predictions.json")[0]["detections"][0]["corners"] == best.tolist()
    as_stored = np.stack([best[:, 1], photo.width - best[:, 0]], 1)
    assert gap(read("coco_results.json")[0]["corners"], as_stored) < 1e-3
    assert read("coco_results.json")[-len(BOXES)]["corners"] == best.tolist()
    row, *_ = csv.DictReader((tmp_path / "out/detections.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [float(row["corner3_x"]), float(row["corner3_y"])] == pytest.approx(best[2], abs=0.01)


def test_the_drawing_follows_the_corners_and_not_the_hull(photo):
    result = detector_of(change=lambda fields: fields | {"masks": None})(photo, 0)
    painted = (np.asarray(result.draw(photo)) == class_color(0)).all(2)
    long_one = nearest(result, BOXES[2])
    x, y = np.mean(long_one.corners[2:], 0).astype(int)  # the middle of its lower side
    assert painted[y - 1 : y + 2, x].any() and not painted[int(long_one.box[3]) - 2 :, x].any()


def test_supervision_gets_the_corners_where_its_annotator_looks(photo):
    supervision = pytest.importorskip("supervision")
    result = detector_of()(photo, 0)
    assert np.array_equal(result.to_supervision()[supervision.config.ORIENTED_BOX_COORDINATES], result.corners)
    assert detector_of()(Image.new("RGB", (64, 64))).corners.shape == (0, 4, 2)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"scores": None}, r"must return Instances\(boxes"),
        ({"classes": np.zeros(1)}, r"classes of shape \(1,\), not \(4,\)"),
        ({"classes": np.ones(4)}, "class 1, but it has classes 0 to 0"),
        ({"masks": memdet.BoxMasks(np.ones((1, 8, 8)))}, "one mask for each of its 4 boxes"),
    ],
)
def test_a_mistake_in_a_users_detect_is_named(photo, wrong, cause):
    with pytest.raises(InputError, match=cause):
        detector_of(change=lambda fields: fields | wrong)(photo)
