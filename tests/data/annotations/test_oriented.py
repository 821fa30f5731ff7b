import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import affinity
from turned_boxes import rectangle, rectangles

from memdet.data.annotations import oriented
from memdet.data.annotations.masks import crop_to_rle, polygons_to_crop

quickly = settings(max_examples=60, deadline=None, derandomize=True, database=None)
points = st.tuples(st.integers(-400, 400), st.integers(-400, 400))
quadrilaterals = st.lists(points, min_size=4, max_size=4).map(lambda each: np.array(each) / 4)


def least_area(points):
    """By brute force: the smallest rectangle has a side along a line through two of the points."""
    shape = shapely.MultiPoint(points)
    angles = [np.arctan2(*(a - b)[::-1]) for a in points for b in points]
    return min(affinity.rotate(shape, -angle, use_radians=True).envelope.area for angle in angles)


@quickly
@given(rectangles, st.integers(0, 3), st.booleans())
def test_the_standard_order_does_not_depend_on_the_given_one(corners, start, reverse):
    shuffled = np.roll(corners[::-1] if reverse else corners, start, axis=0)
    (ordered,) = oriented.in_standard_order(shuffled[None])
    right, down = ordered[1] - ordered[0]
    assert right >= abs(down) - 1e-9
    assert shapely.LinearRing(ordered).is_ccw  # which is clockwise where y points down
    assert sorted(ordered.tolist()) == sorted(corners.tolist())


@quickly
@given(quadrilaterals)
def test_any_four_points_get_the_rectangle_of_least_area_that_holds_them(points):
    fitted = oriented.smallest_rectangles(points[None])
    assert oriented.are_rectangles(fitted, 1e-6).all()
    assert oriented.areas_of(fitted)[0] == pytest.approx(least_area(points), abs=1e-6)
    assert shapely.distance(shapely.MultiPoint(fitted[0]).convex_hull, shapely.points(points)).max() < 1e-6


@quickly
@given(rectangles, st.floats(-1e-6, 1e-6), st.sampled_from([0, 30_000]))
def test_a_rectangle_that_rounding_has_moved_is_fitted_in_place(corners, error, offset):
    moved = (corners + offset) * (1 + error, 1)
    (fitted,) = oriented.smallest_rectangles(moved[None])
    assert shapely.hausdorff_distance(shapely.MultiPoint(fitted), shapely.MultiPoint(moved)) < 1e-3


def test_a_parallelogram_and_a_kite_are_no_rectangles():
    shapes = [rectangle(5, 5, 8, 2, 30), [[0, 0], [4, 0], [5, 2], [1, 2]], [[0, 0], [2, -1], [4, 0], [2, 3]]]
    assert oriented.are_rectangles(np.array(shapes, float), 0.01).tolist() == [True, False, False]


def test_an_object_gets_its_corners_or_a_rectangle_round_its_mask_or_its_box():
    turned = rectangle(60, 50, 70, 20, 25)
    hull = [*turned.min(0), *turned.max(0)]
    bitmap = crop_to_rle(polygons_to_crop([turned], 100, 120), 100, 120)
    shapes = [{"corners": turned.tolist()}, {"segmentation": [turned.ravel().tolist()]}, {"segmentation": bitmap}, {}]
    record = {"height": 100, "width": 120, "annotations": [{"bbox": hull, **shape} for shape in shapes]}

    own, of_polygon, of_bitmap, of_box = oriented.corners_of(record)

    assert np.array_equal(own, turned)
    assert of_polygon == pytest.approx(turned)
    assert of_bitmap == pytest.approx(turned, abs=1.2)
    assert shapely.Polygon(of_box).equals(shapely.box(*hull))
    assert oriented.corners_of({"annotations": []}).shape == (0, 4, 2)


@quickly
@given(rectangles)
def test_a_cut_rectangle_keeps_its_angle_and_just_encloses_what_shows(corners):
    whole = shapely.Polygon(corners)
    visible = whole & shapely.box(0, 0, 60, 40)
    (shown,), (share,) = oriented.cut_at_edges(corners[None], (40, 60))

    assert share == pytest.approx(visible.area / whole.area, abs=1e-9)
    if share > 1e-6:
        angle = np.arctan2(*(corners[1] - corners[0])[::-1])
        level = affinity.rotate(visible, -angle, (0, 0), use_radians=True).envelope
        expected = affinity.rotate(level, angle, (0, 0), use_radians=True)
        assert shapely.hausdorff_distance(shapely.Polygon(shown), expected) < 1e-6


def test_overlap_is_right_for_worked_examples_and_for_boxes_that_coincide():
    square, box = rectangle(0, 0, 2, 2, 0), rectangle(100, 100, 54, 65, 76.1)
    others = [rectangle(0, 0, 2, 2, 45), rectangle(100, 100, 54, 65, 256.1), rectangle(0, 0, 9, 9, 10), square * (1, 0)]
    table = oriented.iou_table(np.array([square, box]), np.array(others), crowd=[False, False, True, False])
    assert table == pytest.approx(np.array([[2**-0.5, 0, 1, 0], [0, 1, 0, 0]]))
    assert oriented.iou_table(np.empty((0, 4, 2)), np.array(others)).shape == (0, 4)
    assert oriented.iou_table(np.array(others), np.empty((0, 4, 2))).shape == (4, 0)
