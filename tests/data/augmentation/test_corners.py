"""Oriented boxes through every augmentation. The pixels and shapely are the independent answers."""

import os
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from shapely import affinity
from torchvision.transforms import v2
from turned_boxes import annotation, gap, rectangle, rectangles

import memdet
from memdet.data.augmentation.custom import Extra
from memdet.data.augmentation.geometry import rotated, turned
from memdet.data.augmentation.views import View, render
from memdet.data.loading.loader import train_batches
from memdet.data.loading.tiles import Tiling
from memdet.data.transforms import ScaleJitter, SquareJitter
from memdet.errors import ConfigError

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
A = pytest.importorskip("albumentations")

quickly = settings(max_examples=60, deadline=None, derandomize=True, database=None)
WIDTH, HEIGHT = 200, 160
BOXES = [rectangle(50, 50, 70, 22, 30), rectangle(140, 60, 24, 60, -20), rectangle(100, 125, 90, 20, 8)]


def record_of(*annotations):
    """A blank image in memory, held as a tile holds its own."""
    image = Image.new("RGB", (WIDTH, HEIGHT))
    return {"file_name": "a", "width": WIDTH, "height": HEIGHT, "annotations": annotations, "tile": image}


def whole_sample(*boxes):
    record = record_of(*(annotation(corners, index) for index, corners in enumerate(boxes)))
    return render(record, View((0, 0, WIDTH, HEIGHT), HEIGHT, WIDTH), masks=False, oriented=True)


def corners_of(shape):
    return np.array(shape.exterior.coords[:4])


@quickly
@given(rectangles, st.floats(0.3, 3), st.booleans(), st.booleans(), st.integers(0, 3), st.floats(-180, 180))
def test_resizing_flips_turns_and_rotation_move_the_corners_exactly(corners, scale, flip_x, flip_y, turns, degrees):
    # The view reaches far beyond the box, so that no edge cuts it.
    corners = (corners - corners.mean(0)) / 2 + (90, 70)
    side = round(140 * scale)
    view = View((20, 10, 160, 150), side, side, flip_x, flip_y)
    sample = render(record_of(annotation(corners)), view, masks=False, oriented=True)
    for _ in range(turns):
        sample = turned(sample)
    sample = rotated(sample, degrees)

    centre = side / 2, side / 2
    shape = affinity.scale(
        affinity.translate(shapely.Polygon(corners), -20, -10), side / 140, side / 140, origin=(0, 0)
    )
    shape = affinity.scale(shape, -1 if flip_x else 1, -1 if flip_y else 1, origin=centre)
    shape = affinity.rotate(shape, -90 * turns - degrees, centre)
    assert gap(sample.instances.corners[0], corners_of(shape)) < 1e-3
    assert sample.instances.boxes[0] == pytest.approx(shape.bounds, abs=1e-3)


@quickly
@given(rectangles, st.integers(60, 400), st.integers(60, 400))
def test_a_stretched_box_becomes_the_smallest_rectangle_round_it(corners, height, width):
    corners = (corners - corners.mean(0)) / 2 + (100, 80)
    sample = render(
        record_of(annotation(corners)), View((0, 0, WIDTH, HEIGHT), height, width), masks=False, oriented=True
    )
    stretched = shapely.Polygon(corners * (width / WIDTH, height / HEIGHT))
    taught = shapely.Polygon(sample.instances.corners[0])
    assert taught.buffer(1e-3).contains(stretched)
    assert taught.area == pytest.approx(stretched.minimum_rotated_rectangle.area, rel=1e-3)


def test_a_box_whose_hull_alone_is_in_view_is_not_taught():
    record = record_of(annotation(rectangle(100, 80, 120, 10, 45)))
    view = View((120, 30, 160, 60), 30, 40)
    assert len(render(record, view, masks=False).instances) == 1
    assert len(render(record, view, masks=False, oriented=True).instances) == 0


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Each object is painted in the channel of its class. A fourth, which is not painted, is difficult."""
    folder = tmp_path_factory.mktemp("turned")
    planes = [Image.new("L", (WIDTH * 4, HEIGHT * 4)) for _ in BOXES]
    for plane, corners in zip(planes, BOXES, strict=True):
        ImageDraw.Draw(plane).polygon((corners * 4 - 0.5).ravel().tolist(), 255)
    Image.merge("RGB", planes).reduce(4).save(folder / "a.png")
    objects = [(corners, name, 0) for corners, name in zip(BOXES, "abc", strict=True)]
    objects.append((rectangle(180, 140, 10, 10, 0), "a", 1))
    lines = [f"{' '.join(f'{x:.3f}' for x in corners.ravel())} {name} {hard}\n" for corners, name, hard in objects]
    (folder / "a.txt").write_text("".join(lines), encoding="utf-8")
    return memdet.load_dataset(folder).splits["train"]


def samples_of(records, augmentation, tiling=None):
    stream = train_batches(records, augmentation, total_batch_size=4, seed=0, masks=False, tiling=tiling)
    with closing(stream):
        return [sample for batch in islice(stream, 3) for sample in batch]


def covered(polygons, size, margin):
    y, x = np.mgrid[: size[0], : size[1]] + 0.5
    return shapely.contains_xy(shapely.union_all(shapely.buffer(polygons, margin)), x, y)


EVERYTHING = ScaleJitter(160, 0.8, 1.6, True, True, mosaic=0.5, quarter_turns=True, oriented=True)


@pytest.mark.parametrize(
    ("augmentation", "tiling", "is_tight"),
    [
        (EVERYTHING, None, True),
        (EVERYTHING, Tiling(90, 10), True),
        (replace(EVERYTHING, rotation=180), None, False),
        (SquareJitter(160, 1, oriented=True), None, False),
        (replace(EVERYTHING, extra=A.Affine(scale=0.6, rotate=(-40, 40), border_mode=2, p=1)), None, False),
        (
            replace(EVERYTHING, extra=[v2.RandomCrop(60, pad_if_needed=True), v2.RandomRotation(40)]),
            Tiling(120, 10),
            False,
        ),
    ],
    ids=["mosaic", "tiles", "rotation", "stretch", "albumentations", "torchvision"],
)
def test_each_object_stays_within_its_rectangle(records, augmentation, tiling, is_tight):
    samples = samples_of(records, augmentation, tiling)
    assert sum(len(sample.instances) for sample in samples) > 10
    for sample in samples:
        found = sample.instances.numpy()
        hulls = np.hstack([found.corners.min(1), found.corners.max(1)])
        assert found.boxes == pytest.approx(hulls.clip(0, sample.size[::-1] * 2), abs=1e-3)
        diagonals = np.linalg.norm(found.corners[:, :2] - found.corners[:, 2:], axis=2)
        assert diagonals[:, 0] == pytest.approx(diagonals[:, 1], abs=1e-2)

        regions = [] if sample.ignored is None else list(shapely.box(*sample.ignored.numpy().T))
        for class_id, painted in enumerate(sample.image.numpy() > 200):
            own = list(shapely.polygons(found.corners[found.classes == class_id]))
            assert not (painted & ~covered(own + regions, sample.size, 1.5)).any()
            if is_tight:  # a cut box just encloses what shows, which may be a triangle, and so half of it
                inner = covered(own, sample.size, -2)
                assert (inner & ~painted).sum() <= 0.55 * inner.sum()


def test_a_difficult_object_is_ignored_and_not_taught_as_background(records):
    (sample, *_) = samples_of(records, ScaleJitter(200, 1, 1, oriented=True))
    assert sample.ignored.tolist() == [[175, 135, 185, 145]]
    assert samples_of(records, ScaleJitter(200, 1, 1))[0].ignored is None


def cut_off_the_top(image, target):
    target["boxes"] -= (0, 8, 0, 8)
    target["corners"] -= (0, 8)
    return image[8:], target


def mirrored(shape):
    return affinity.scale(shape, -1, 1, origin=(WIDTH / 2, 0))


def halved(shape):
    return affinity.scale(shape, 0.5, 0.5, origin=(0, 0))


def tilted(shape):
    return affinity.rotate(shape, -10, (WIDTH / 2, HEIGHT / 2))


@pytest.mark.parametrize(
    ("transform", "move"),
    [
        (v2.RandomHorizontalFlip(1), mirrored),
        (A.HorizontalFlip(p=1), mirrored),
        (v2.Resize((80, 100)), halved),
        (A.Resize(80, 100), halved),
        (v2.RandomRotation((10, 10)), tilted),
        (A.Rotate((10, 10), p=1), tilted),
        (v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize((80, 100))]), lambda shape: halved(mirrored(shape))),
        (cut_off_the_top, lambda shape: affinity.translate(shape, 0, -8)),
    ],
)
def test_a_users_transform_moves_the_corners_exactly(transform, move):
    moved = Extra(transform)(whole_sample(*BOXES), np.random.default_rng(0))
    for corners, before in zip(moved.instances.corners, BOXES, strict=True):
        assert gap(corners, corners_of(move(shapely.Polygon(before)))) < 0.1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda target: target | {"boxes": target["boxes"] + 5}, r"left target\['corners'\] behind"),
        (lambda target: target | {"corners": target["corners"][:1]}, "Drop or add both alike"),
        (lambda target: {name: target[name] for name in ("boxes", "labels")}, "without 'corners'"),
    ],
)
def test_a_function_that_forgets_the_corners_is_refused(change, cause):
    with pytest.raises(ConfigError, match=cause):
        Extra(lambda image, target: (image, change(target)))(whole_sample(*BOXES), np.random.default_rng(0))
