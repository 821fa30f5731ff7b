"""shapely is the oracle, since torchvision's rotated `box_iou` is wrong for boxes that almost coincide."""

import numpy as np
import pytest
import shapely
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from turned_boxes import angles, rectangle, rectangles

from memdet.models import oriented_overlap
from memdet.models.oriented_overlap import oriented_nms, rectangle_iou

boxes = st.tuples(st.floats(0, 1000), st.floats(0, 1000), st.floats(2, 300), st.floats(2, 300), angles)
nudges = st.tuples(*[st.sampled_from([0, 1e-12, -1e-7, 1e-5, -1e-3, 0.1])] * 5)


def shapely_iou(first, second):
    first, second = shapely.polygons(first), shapely.polygons(second)
    # On a fixed grid, shapely's result is robust even for edges that nearly coincide.
    shared = shapely.area(shapely.intersection(first, second, grid_size=1e-9))
    return shared / (shapely.area(first) + shapely.area(second) - shared)


def assert_iou_equals_shapelys(first, second):
    expected = shapely_iou(first, second)
    for dtype, tolerance in ((torch.float64, 1e-8), (torch.float32, 3e-4)):
        found = rectangle_iou(torch.tensor(first.copy(), dtype=dtype), torch.tensor(second.copy(), dtype=dtype))
        assert found.item() == pytest.approx(expected, abs=tolerance)


def greedy_nms(corners, classes, present, threshold):
    suppresses = (shapely_iou(corners[:, None], corners[None]) > threshold) & (classes[:, None] == classes)
    keep = present.copy()
    for index in range(len(keep)):
        keep[index] &= not (keep[:index] & suppresses[:index, index]).any()
    return keep


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(rectangles, rectangles, st.integers(0, 3), st.sampled_from([1, -1]))
def test_the_iou_equals_shapelys_from_any_corner_and_in_either_direction(first, second, start, direction):
    assert_iou_equals_shapelys(np.roll(first, start, axis=0)[::direction], second)
    assert_iou_equals_shapelys(second, np.roll(first, start, axis=0)[::direction])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(boxes, nudges, st.sampled_from([0, 90, 180]))
@example((100, 100, 54, 65, 76.1), (0, 0, 0, 0, 0), 180)  # for which torchvision gives 0.49
def test_the_iou_equals_shapelys_for_boxes_that_almost_coincide(box, nudge, turn):
    x, y, width, height, degrees = np.add(box, nudge)
    if turn == 90:
        width, height = height, width
    assert_iou_equals_shapelys(rectangle(*box), rectangle(x, y, width, height, degrees + turn))


def test_boxes_that_touch_or_have_no_area_overlap_nothing():
    box = torch.tensor(rectangle(0, 0, 10, 4, 30))
    others = torch.stack([box + box[1] - box[0], box + box[2] - box[0], torch.zeros(4, 2), box[[0, 1, 1, 0]]])
    zeros = torch.zeros(4, dtype=torch.float64)
    torch.testing.assert_close((rectangle_iou(box[None], others), rectangle_iou(others, box[None])), (zeros, zeros))
    assert rectangle_iou(others[2], others[2]) == 0


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from([0.1, 0.3, 0.5]), st.sampled_from([1, 200, 2**18]))
def test_nms_in_blocks_of_any_size_equals_greedy_nms_by_shapely(seed, threshold, pairs_at_once):
    rng = np.random.default_rng(seed)
    objects = rng.uniform([0, 0, 5, 5, -180], [60, 60, 50, 20, 180], (2, 8, 5))
    noise = rng.normal(size=(2, 40, 5)) * rng.choice([0, 1e-4, 1.5], (2, 40, 1))  # exact, near and loose duplicates
    corners = np.array([[rectangle(*box) for box in image] for image in np.tile(objects, (1, 5, 1)) + noise])
    classes, present = rng.integers(0, 2, (2, 40)), rng.random((2, 40)) < 0.9

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oriented_overlap, "PAIRS_AT_ONCE", pairs_at_once)
        keep = oriented_nms(*map(torch.from_numpy, (corners, classes, present)), threshold)

    assert keep.tolist() == [
        greedy_nms(*image, threshold).tolist() for image in zip(corners, classes, present, strict=True)
    ]


def test_in_a_chain_that_outlasts_the_rounds_nms_loses_no_box_that_greedy_nms_keeps():
    count = oriented_overlap.NMS_ROUNDS + 10
    corners = torch.tensor(np.array([[rectangle(6 * index, 0, 10, 10, 0) for index in range(count)]]))
    (keep,) = oriented_nms(corners, torch.zeros(1, count), torch.ones(1, count, dtype=torch.bool), 0.1)
    assert keep[::2].all() and not keep[1 : oriented_overlap.NMS_ROUNDS : 2].any()


def test_nms_reads_no_value_and_its_largest_tensor_does_not_grow_with_the_boxes(monkeypatch):
    monkeypatch.setattr(oriented_overlap, "PAIRS_AT_ONCE", 2**13)
    monkeypatch.setattr(oriented_overlap, "NMS_ROUNDS", 2)
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with FakeTensorMode(), Sizes():  # a fake tensor has no values to read
        oriented_nms(torch.empty(1, 200, 4, 2), torch.empty(1, 200), torch.empty(1, 200, dtype=torch.bool), 0.5)

    assert max(sizes) <= 8 * 2**13  # x and y of four corners, for each pair
