import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from memdet.data.annotations import rle
from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.structures import MaskCrop

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools' decode, on NumPy 2
bitmaps = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40))
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def encode(bitmap):
    return coco_mask.encode(np.asfortranarray(bitmap, np.uint8))


def pasted(crop, height, width):
    bitmap = np.zeros((height, width), bool)
    if crop is not None:
        bitmap[crop.top : crop.top + crop.pixels.shape[0], crop.left : crop.left + crop.pixels.shape[1]] = crop.pixels
    return bitmap


@seeded
@given(bitmaps)
def test_rle_is_read_and_written_as_pycocotools_does(bitmap):
    assert np.array_equal(pasted(segmentation_to_crop(encode(bitmap), *bitmap.shape), *bitmap.shape), bitmap)
    assert crop_to_rle(MaskCrop(0, 0, bitmap).trimmed(), *bitmap.shape)["counts"] == encode(bitmap)["counts"].decode()


@seeded
@given(st.lists(bitmaps, min_size=1, max_size=4))
def test_many_rles_are_measured_at_once_and_a_damaged_one_harms_no_other(masks):
    totals, areas = rle.measure([b"1~o", *(encode(bitmap)["counts"] for bitmap in masks)])
    assert totals.tolist() == [-1, *(bitmap.size for bitmap in masks)]
    assert areas[1:].tolist() == [bitmap.sum() for bitmap in masks]


def test_polygons_fill_the_pixels_that_pycocotools_fills():
    rng = np.random.default_rng(0)
    for _ in range(100):
        polygons = [rng.uniform(-5, 70, 2 * rng.integers(3, 8)).tolist() for _ in range(rng.integers(1, 3))]
        expected = coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, 50, 60)))
        # Shifting a polygon to its window can tip a rounding at an exact half.
        assert (pasted(segmentation_to_crop(polygons, 50, 60), 50, 60) != expected).sum() <= 2


def test_a_crop_that_overhangs_its_image_is_clipped():
    expected = np.zeros((4, 5), bool)
    expected[2:, :2] = True
    assert crop_to_rle(MaskCrop(-1, 2, np.ones((3, 3), bool)), 4, 5)["counts"] == encode(expected)["counts"].decode()
