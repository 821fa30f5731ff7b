"""Mosaic, rotation, quarter turns and the user's transform. Each class is painted in a channel of its own."""

import json
import os
import random
import threading
import tracemalloc
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pytest
import torch
from label_files import Scene, coco_content, write
from PIL import Image, ImageDraw
from scipy.ndimage import binary_dilation, binary_erosion
from torchvision import transforms as v1
from torchvision.transforms import v2

import memdet
from memdet.data.augmentation.custom import Extra
from memdet.data.augmentation.geometry import rotated
from memdet.data.augmentation.mask_map import MaskMap
from memdet.data.checks.dry_run import try_extra
from memdet.data.loading.loader import train_batches
from memdet.data.loading.tiles import Tiling
from memdet.data.transforms import ScaleJitter, ShortSideJitter
from memdet.errors import ConfigError
from memdet.structures import CropMasks, Instances, MaskCrop, Sample

os.environ["NO_ALBUMENTATIONS_UPDATE"] = os.environ["ALBUMENTATIONS_OFFLINE"] = "1"  # these also run on AlbumentationsX
A = pytest.importorskip("albumentations")

# The red and the green triangle overlap. The blue rectangle has no mask.
RED, GREEN, BLUE = [10, 8, 90, 14, 30, 70], [50, 10, 140, 60, 60, 56], [100, 70, 150, 100]
PIPELINE = A.Compose([A.GaussNoise(p=0.5), A.RandomBrightnessContrast(p=1)])


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder, planes = tmp_path_factory.mktemp("set"), [Image.new("L", (160, 112)) for _ in range(3)]
    ImageDraw.Draw(planes[0]).polygon(RED, 255)
    ImageDraw.Draw(planes[1]).polygon(GREEN, 255)
    planes[2].paste(255, BLUE)
    objects = [("r", [10, 8, 90, 70], RED), ("g", [50, 10, 140, 60], GREEN), ("b", BLUE, RED)]
    content = coco_content([Scene(str(number), 160, 112, objects) for number in range(3)], ["r", "g", "b"])
    for entry in content["annotations"][2::3]:
        del entry["segmentation"]
    for number in range(3):
        Image.merge("RGB", planes).save(folder / f"{number}.png")
    return memdet.load_dataset(write(folder / "labels.json", json.dumps(content))).splits["train"]


def samples(records, augmentation, steps=4, **options):
    options = {"total_batch_size": 3, "seed": 1, "masks": True} | options
    with closing(train_batches(records, augmentation, **options)) as stream:
        return [sample for batch in islice(stream, steps) for sample in batch]


def pasted(crops, shape):
    whole = np.zeros(shape, bool)
    for crop in filter(None, crops):
        whole[crop.top : crop.top + len(crop.pixels), crop.left : crop.left + crop.pixels.shape[1]] |= crop.pixels
    return whole


def covered(boxes, shape):
    whole = np.zeros(shape, bool)
    for x0, y0, x1, y1 in boxes.round().int().clamp(min=0).tolist():
        whole[y0:y1, x0:x1] = True
    return whole


def fingerprints(found):
    return [(sample.image.numpy().tobytes(), sample.instances.boxes.tolist()) for sample in found]


def mirror_and_crop(image, target, rng):
    left, width = rng.integers(image.shape[1] // 2), image.shape[1]
    target["boxes"] = target["boxes"][:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width - left, 0, width - left, 0)
    return image[:, ::-1][:, left:], target | {"mask": target["mask"][:, ::-1][:, left:]}


def with_boxes(form):
    params = A.BboxParams(form, label_fields=["names"])
    return A.Compose([A.VerticalFlip(), A.RandomCrop(40, 48, pad_if_needed=True)], bbox_params=params)


MOVES = {
    "turns": {"quarter_turns": True},
    "rotation": {"rotation": 30},
    "mosaic": {"mosaic": 1.0},
    "all": {"mosaic": 0.7, "rotation": 10, "quarter_turns": True, "extra": [mirror_and_crop, v2.RandomVerticalFlip()]},
    "function": {"extra": mirror_and_crop},
    "v2": {"extra": v2.Compose([v2.RandomCrop(40, pad_if_needed=True), v2.SanitizeBoundingBoxes()])},
    "v2 larger": {"extra": [v2.RandomZoomOut(fill=114, side_range=(1.5, 2), p=1), v2.ConvertBoundingBoxFormat("XYWH")]},
    "v2 sequence": {"extra": torch.nn.Sequential(v2.RandomRotation(20), v2.ToPILImage())},
    "bare": {"extra": A.Compose([A.Affine(shear=(10, 10), p=1), A.Transpose()])},
    "mirrored border": {"extra": A.Affine(scale=(0.6, 0.6), border_mode=2, p=1)},
    **{form: {"extra": with_boxes(form)} for form in ("yolo", "coco", "albumentations")},
}


@pytest.mark.parametrize("tiling", [None, Tiling(80)], ids=["whole", "tiles"])
@pytest.mark.parametrize(
    "base",
    [ScaleJitter(128, 0.7, 1.4, horizontal_flip=True), ShortSideJitter(160, 0.5, horizontal_flip=True)],
    ids=["scale", "short"],
)
@pytest.mark.parametrize("name", MOVES)
def test_labels_stay_on_their_objects_within_the_planned_shape(records, name, base, tiling):
    found = samples(records, replace(base, **MOVES[name]), tiling=tiling)
    assert fingerprints(found) != fingerprints(samples(records, base, tiling=tiling))
    for sample in found:
        shape = sample.image.shape[1:]
        assert np.less_equal(sorted(shape), sorted(base.largest_output())).all()
        assert not any(side % base.side_step for side in shape)
        assert (sample.ignored is None) == (tiling is None)
        ignored = covered(sample.ignored, shape) if tiling else np.zeros(shape, bool)
        for label, painted in enumerate(sample.image.numpy() > 170):
            own = sample.instances.classes == label
            masks = pasted([mask for mask, mine in zip(sample.instances.masks, own, strict=True) if mine], shape)
            taught = covered(sample.instances.boxes[own], shape) & (masks | (label == 2))
            assert not (binary_erosion(painted, iterations=2) & ~binary_dilation(taught | ignored, iterations=3)).any()
            assert not (binary_erosion(masks, iterations=3) & ~binary_dilation(painted, iterations=2)).any()


@pytest.mark.parametrize("masks", [True, False])
def test_a_rotated_box_fits_its_mask_even_when_training_on_boxes_alone(records, masks):
    for sample in samples(records, ScaleJitter(160, 1, 1, rotation=25), masks=masks):
        assert len(sample.instances.masks or ()) == 3 * masks
        for label in range(3):
            rows, columns = np.nonzero(sample.image[label].numpy() > 170)
            extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert label == 2 or sample.instances.boxes[label].tolist() == pytest.approx(extent, abs=4)


def test_what_a_rotation_mostly_cuts_off_a_tile_is_ignored():
    boxes = np.float32([[0, 0, 30, 30], [40, 40, 60, 60]])
    tile = Sample(np.zeros((3, 100, 100), np.uint8), Instances(boxes, np.arange(2)), ignored=boxes[:0])
    moved = rotated(tile, 45, min_visible=0.6)
    assert moved.instances.classes.tolist() == [1]
    assert moved.instances.boxes[0] == pytest.approx(50 + 10 * 2**0.5 * np.array([-1, -1, 1, 1]))
    assert moved.ignored[0] == pytest.approx([0, 50 - 15 * 2**0.5, 50 - 20 * 2**0.5, 50 + 15 * 2**0.5])


def test_an_empty_list_of_transforms_changes_nothing(records):
    plain, listed = (samples(records, ScaleJitter(128, extra=extra), masks=False) for extra in (None, []))
    assert fingerprints(listed) == fingerprints(plain)


def test_all_four_turns_occur(records):
    found = samples(records, ScaleJitter(160, 1, 1, horizontal_flip=False, quarter_turns=True), steps=8)
    image = np.asarray(Image.open(records.file_names[0])).transpose(2, 0, 1)
    assert {pixels for pixels, _ in fingerprints(found)} == {np.rot90(image, k, (1, 2)).tobytes() for k in range(4)}


def test_overlapping_masks_come_back_exactly_from_one_array():
    rng = np.random.default_rng(0)
    crops = [MaskCrop(*rng.integers(20, size=2).tolist(), rng.random((12, 15)) < 0.7) for _ in range(60)] + [None]
    mask_map = MaskMap(crops, 32, 40)
    for crop, moved in zip(crops, mask_map.masks_in(mask_map.values.T[18:, :9]), strict=True):
        assert np.array_equal(pasted([moved], (22, 9)), pasted([crop], (32, 40)).T[18:, :9])


@pytest.mark.parametrize("transform", [A.HorizontalFlip(p=1), v2.RandomHorizontalFlip(1)], ids=["A", "v2"])
def test_memory_does_not_grow_as_objects_times_the_image(transform):
    corners = np.random.default_rng(0).integers(490, size=(1000, 2))
    crops = CropMasks(MaskCrop(x, y, np.ones((20, 20), bool)) for x, y in corners.tolist())
    boxes = np.hstack([corners, corners + 20]).astype(np.float32)
    sample, extra = (
        Sample(np.zeros((3, 512, 512), np.uint8), Instances(boxes, np.zeros(1000, int), masks=crops)),
        Extra(transform),
    )
    extra(sample, np.random.default_rng(0))
    tracemalloc.start()
    moved = extra(sample, np.random.default_rng(0))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(crop.left, crop.pixels.sum()) for crop in moved.instances.masks] == [
        (492 - crop.left, 400) for crop in crops
    ]
    assert peak_bytes < 40 * 512 * 512


def test_a_function_drops_and_relabels_objects_and_their_masks_follow(records):
    def green_alone(image, target):
        return image, {key: target[key][1:2] for key in ("boxes", "ids")} | {"labels": [0], "mask": target["mask"]}

    base = ScaleJitter(160, 1, 1)
    (plain, *_), (changed, *_) = (samples(records, each, 1) for each in (base, replace(base, extra=green_alone)))
    assert changed.instances.classes.tolist() == [0]
    assert np.array_equal(pasted(changed.instances.masks, (112, 160)), pasted(plain.instances.masks[1:2], (112, 160)))


def test_a_pipelines_own_limits_on_boxes_apply(records):
    pipeline = A.Compose([A.NoOp()], bbox_params=A.BboxParams("yolo", min_area=2000))
    assert samples(records, ScaleJitter(160, 1, 1, extra=pipeline), 1)[0].instances.classes.tolist() == [0, 1]
    assert "yolo" in vars(pipeline.processors["bboxes"].params).values()  # each package has its own name for it


def test_objects_beyond_the_planned_count_are_ignored(records):
    jitter = ScaleJitter(160, 1, 1, extra=A.Affine(scale=(0.4, 0.4), border_mode=2, p=1), most_objects=3)
    assert all(
        len(each.instances.boxes) == len(each.instances.masks) == 3 < len(each.ignored)
        for each in samples(records, jitter, 1)
    )


@dataclass
class Noise:
    strength: int

    def __call__(self, image, target, rng):
        draws = random.random() + np.random.rand() + torch.rand(()).item() + rng.random()
        return PIPELINE(image=image // 2 + int(self.strength * draws))["image"], target


@pytest.mark.windows
@pytest.mark.parametrize("tiling", [None, Tiling(80)], ids=["whole", "tiles"])
def test_samples_follow_from_the_step_alone_and_no_generator_is_disturbed(records, tiling):
    def states():
        own = PIPELINE.py_random.getstate(), PIPELINE[0].random_generator.bit_generator.state
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), own

    noise = lambda image, target: (PIPELINE(image=image)["image"], target)  # noqa: E731
    jitter = ScaleJitter(64, 0.8, mosaic=0.5, extra=[v2.ColorJitter(0.3), A.Compose([A.Rotate()]), noise])
    before, expected = states(), fingerprints(samples(records, jitter, tiling=tiling))
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if tiling is None else {}
    assert fingerprints(samples(records, jitter, 2, start_step=2, tiling=tiling, **workers)) == expected[6:]
    assert try_extra(records, replace(jitter, extra=Noise(20)), tiling, masks=True) == []
    assert states() == before


def test_the_transforms_of_a_pipeline_fire_independently(records):
    jitter = ScaleJitter(32, 1, 1, False, extra=A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=7))
    assert len({pixels for pixels, _ in fingerprints(samples(records, jitter, 10))}) == 4


def test_a_transform_with_draws_of_its_own_gets_a_warning(records):
    jitter = ScaleJitter(32, extra=lambda image, target: (np.random.default_rng().permutation(image), target))
    assert "cannot be repeated" in try_extra(records, jitter, None, masks=False)[0]


def test_what_cannot_reach_a_worker_says_what_to_do(records):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="num_workers=0"):
        samples(records, ScaleJitter(32, extra=lambda image, target: lock), num_workers=1)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (A.Compose([A.Normalize()]), "float32 pixels.*Leave out Normalize"),
        ([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)], r"\[0\] \(ToDtype\).*float32"),
        (v1.RandomHorizontalFlip(), "v1 transforms"),
        (v2.Compose([v2.RandomApply([v1.RandomRotation(5)])]), "v1 transforms"),
        (v2.RandAugment(), "TypeError.*BoundingBoxes"),
        (A.RandomCrop(60, 60), r"CropSizeError.* at \d+x\d+"),
        (v2.ColorJitter, "is a class"),
        ("albumentations", "is no transform"),
        ({"p": 0.5}, "is no transform"),
        (lambda image: image, "def transform"),
        (lambda image, target: image, "returned a ndarray"),
        (lambda image, target: (image, {}), "without 'boxes'"),
        (lambda image, target: (image.transpose(2, 0, 1), target), r"not \(height, width, 3\)"),
        (lambda image, target: (image, target | {"boxes": target["boxes"][:1]}), "1 boxes and . labels"),
        (lambda image, target: (image, target | {"boxes": -target["boxes"]}), "x0 <= x1"),
        (lambda image, target: (image, target | {"labels": target["labels"] + 3}), "no such class"),
        (lambda image, target: (image[4:], target), "behind"),
        (lambda image, target: (image, target | {"boxes": target["boxes"][::-1]}), "behind"),
        (lambda image, target: target["bboxes"], r"test_base.py, line \d+ with KeyError: 'bboxes'"),
        (lambda image, target: (image + 0 * int(target["labels"][0]), target), "IndexError.* with 0 objects"),
    ],
)
def test_an_unsuitable_transform_is_refused_before_training_with_the_cause(records, extra, cause):
    with pytest.raises(ConfigError, match=rf"(?s)^dataloader\.train\.augmentation\.extra.*{cause}"):
        try_extra(records, ScaleJitter(64, 0.5, 1, extra=extra, class_count=3), None, masks=True)
