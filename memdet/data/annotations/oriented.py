"""The geometry of oriented boxes, on the host.

An oriented box is its four corners, (4, 2), in order round it. Corners have no angle whose sign or range could be
misread, and any affine map moves them exactly. A label's corners may be any quadrilateral, as DOTA's are. A model is
taught, and predicts, rectangles.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from memdet.data.annotations.masks import segmentation_to_crop
from memdet.structures import MaskCrop, Size
from memdet.structures.affine import box_corners, hull

Corners = NDArray[np.floating]  # (N, 4, 2)
Shapes = NDArray[np.object_]  # (N,) shapely's geometries

ROUNDING = 1e-9  # of a box's diagonal: what arithmetic in float64 may move a corner by
TIE_BREAK_RADIANS = 0.002  # at exactly 45 degrees, a label format's rounding would otherwise choose the first edge


class Overlaps(NamedTuple):
    """The pairs of shapes, one from each of two sets, that share some area. Each field is (pairs,)."""

    rows: NDArray[np.int64]  # indices into the first set, in rising order
    columns: NDArray[np.int64]  # indices into the second set, in rising order within a row
    iou: NDArray[np.float64]
    share_of_row: NDArray[np.float64]  # the shared area over the area of the first shape
    share_of_column: NDArray[np.float64]


def in_standard_order(corners: Corners) -> NDArray[Any]:
    """Order corners clockwise on the screen, starting with the edge that points most nearly to the right.

    An upright box then reads top left, top right, bottom right, bottom left.
    """
    is_anticlockwise = _signed_areas(corners) < 0
    clockwise = np.where(is_anticlockwise[:, None, None], corners[:, ::-1], corners)
    edges = np.roll(clockwise, -1, axis=1) - clockwise  # (N, 4, 2)
    turns = np.abs(np.arctan2(edges[..., 1], edges[..., 0]) - TIE_BREAK_RADIANS)  # (N, 4) from pointing right
    order = (turns.argmin(1)[:, None] + np.arange(4)) % 4
    return np.take_along_axis(clockwise, order[..., None], axis=1)


def are_rectangles(corners: Corners, tolerance: float = ROUNDING) -> NDArray[np.bool_]:
    """Return which quadrilaterals are rectangles, (N,), within a `tolerance` that is a share of their diagonal."""
    # A quadrilateral is a rectangle if its diagonals are equally long and have the same middle.
    lengths = np.linalg.norm(corners[:, :2] - corners[:, 2:], axis=2)  # (N, 2)
    middles = (corners[:, :2] + corners[:, 2:]) / 2  # (N, 2, 2)
    length_gap = np.abs(lengths[:, 0] - lengths[:, 1])
    middle_gap = np.linalg.norm(middles[:, 0] - middles[:, 1], axis=1)
    return np.maximum(length_gap, middle_gap) <= tolerance * lengths.max(1)


def smallest_rectangles(corners: Corners) -> NDArray[np.float64]:
    """Return the rectangle of least area round each quadrilateral, in standard order. A rectangle stays itself."""
    rectangles = corners.astype(np.float64)
    needs_fitting = ~are_rectangles(rectangles) & np.isfinite(rectangles).all((1, 2))
    rectangles[needs_fitting] = rectangles_around(shapely.multipoints(rectangles[needs_fitting]))
    return in_standard_order(rectangles)


def rectangles_around(shapes: Shapes) -> NDArray[np.float64]:
    """Return the rectangle of least area round each of shapely's shapes, (N, 4, 2), in standard order."""
    # Only the direction is taken from shapely, since round a flat shape it gives a line or a point.
    points, owners = shapely.get_coordinates(shapely.oriented_envelope(shapes), return_index=True)
    firsts = np.searchsorted(owners, np.arange(len(shapes)))
    seconds = np.minimum(firsts + 1, np.searchsorted(owners, np.arange(len(shapes)), "right") - 1)
    return in_standard_order(_rectangles_along(shapes, points[seconds] - points[firsts]))


def corners_of(record: Mapping[str, Any]) -> NDArray[np.float64]:
    """Return an oriented box for each of a record's objects, (N, 4, 2).

    It is the object's own `corners`, or else the smallest rectangle round its mask, or else its upright box.
    """
    annotations = record.get("annotations", ())
    corners = box_corners(np.array([entry["bbox"] for entry in annotations], np.float64).reshape(-1, 4))
    outlines = {}
    for index, entry in enumerate(annotations):
        if entry.get("corners") is not None:
            corners[index] = entry["corners"]
        elif entry.get("segmentation"):
            points = _outline_points(entry["segmentation"], record["height"], record["width"])
            if len(points) > 1:
                outlines[index] = shapely.linestrings(points)
    if outlines:
        corners[list(outlines)] = rectangles_around(np.array(list(outlines.values())))
    return corners.astype(np.float64)


def cut_at_edges(rectangles: Corners, size: Size) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return what an image of this size shows of each rectangle, and the share of its area that shows, (N,).

    A rectangle that an edge cuts keeps its angle, and shrinks until it just encloses its visible part. For an upright
    one that is ordinary clipping. A turned one may still reach a little beyond the edge.
    """
    height, width = size
    shown = rectangles.astype(np.float64)
    boxes = hull(shown)
    is_inside = (boxes[:, :2] >= 0).all(1) & (boxes[:, 2:] <= (width, height)).all(1)
    may_show = (boxes[:, 2:] > 0).all(1) & (boxes[:, :2] < (width, height)).all(1)
    shares = np.where(is_inside, 1.0, 0.0)

    crossing = np.flatnonzero(may_show & ~is_inside)
    parts = visible_parts(shown[crossing], (0, 0, width, height))
    visible_areas = shapely.area(parts)
    shows = visible_areas > 0
    cut = crossing[shows]
    shares[cut] = np.minimum(visible_areas[shows] / areas_of(shown[cut]), 1)
    shown[cut] = _rectangles_along(parts[shows], shown[cut, 1] - shown[cut, 0])
    return shown, shares


def areas_of(corners: Corners) -> NDArray[np.float64]:
    return np.abs(_signed_areas(corners))


def polygons_of(corners: Corners) -> Shapes:
    """Return quadrilaterals as shapes that shapely can intersect."""
    polygons = shapely.polygons(corners.astype(np.float64))
    is_flawed = ~shapely.is_valid(polygons)  # it is flat, or its edges cross
    polygons[is_flawed] = shapely.convex_hull(polygons[is_flawed])
    return polygons


def visible_parts(corners: Corners, windows: Any) -> Shapes:
    """Return the part of each quadrilateral that lies in a window, x0, y0, x1, y1, or in its own of (N, 4) windows."""
    return shapely.intersection(polygons_of(corners), shapely.box(*np.transpose(windows)))


def overlaps(first: Shapes, second: Shapes) -> Overlaps:
    """Find the pairs that overlap. Time and memory follow their number, and not that of all pairs."""
    rows, columns = shapely.STRtree(second).query(first)
    order = np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    shared = shapely.area(shapely.intersection(first[rows], second[columns]))
    rows, columns, shared = rows[shared > 0], columns[shared > 0], shared[shared > 0]
    row_areas, column_areas = shapely.area(first)[rows], shapely.area(second)[columns]
    iou = shared / (row_areas + column_areas - shared)
    return Overlaps(rows, columns, iou, shared / row_areas, shared / column_areas)


def iou_table(first: Corners, second: Corners, crowd: Sequence[bool] | None = None) -> NDArray[np.float64]:
    """Return the polygon IoU of every pair, (N, M).

    As in pycocotools, the column of a `crowd` holds the share of each of `first` that lies within it.
    """
    pairs = overlaps(polygons_of(first), polygons_of(second))
    values = pairs.iou
    if crowd is not None:
        values = np.where(np.asarray(crowd, np.bool_)[pairs.columns], pairs.share_of_row, values)
    table = np.zeros((len(first), len(second)))
    table[pairs.rows, pairs.columns] = values
    return table


def _signed_areas(corners: Corners) -> NDArray[np.float64]:
    """Return areas that are positive where the corners run clockwise on the screen, whose y points down."""
    first = corners[:, 2].astype(np.float64) - corners[:, 0]  # the diagonals, each (N, 2)
    second = corners[:, 3].astype(np.float64) - corners[:, 1]
    return (first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]) / 2


def _rectangles_along(shapes: Shapes, directions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the rectangle that just encloses each shape, and whose first edge has the given direction, (N, 2)."""
    angles = np.arctan2(directions[:, 1], directions[:, 0])
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)  # each rectangle's own x and y, as rows
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    local = np.einsum("pij,pj->pi", axes[owners], points)  # (points, 2)
    lows, highs = np.full((len(shapes), 2), np.inf), np.full((len(shapes), 2), -np.inf)
    np.minimum.at(lows, owners, local)
    np.maximum.at(highs, owners, local)
    return box_corners(np.hstack([lows, highs])) @ axes


def _outline_points(segmentation: Any, height: int, width: int) -> NDArray[np.float64]:
    """Return points, (P, 2), whose convex hull is that of a COCO segmentation."""
    if not isinstance(segmentation, dict):
        return np.concatenate([np.reshape(polygon, (-1, 2)) for polygon in segmentation]).astype(np.float64)
    crop = segmentation_to_crop(segmentation, height, width)
    if crop is None:
        return np.empty((0, 2))
    return _row_ends(crop)


def _row_ends(crop: MaskCrop) -> NDArray[np.float64]:
    """Return the outer corners of each row's first and last pixel."""
    rows = np.flatnonzero(crop.pixels.any(1))
    starts = crop.pixels[rows].argmax(1)
    ends = crop.pixels.shape[1] - crop.pixels[rows, ::-1].argmax(1)
    spans = np.stack([starts, rows, ends, rows + 1], 1).astype(np.float64)
    return box_corners(spans).reshape(-1, 2) + np.array([crop.left, crop.top])
