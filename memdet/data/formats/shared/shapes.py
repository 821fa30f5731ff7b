"""The geometry of one label, and ways to make it from the shapes that tools draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations.masks import crop_to_rle
from memdet.data.formats.shared.values import shown, to_number
from memdet.data.problems import LabelError
from memdet.structures import MaskCrop

Point = Sequence[float]

NO_BOX = (math.nan,) * 4  # the repairs take the box from the mask
ELLIPSE_POINTS = 32  # a multiple of four, so that the polygon of a circle has the circle's box
QUARTER_TURN_SLACK_DEGREES = 0.01  # what a tool's rounding may add to a multiple of 90


@dataclass(slots=True)
class Shape:
    """Where an object is, in pixels."""

    box: Sequence[float]  # x0, y0, x1, y1
    segmentation: Any = None  # COCO's list of polygons, or an RLE
    corners: Sequence[float] | None = None  # of an oriented box: x and y of four points


def bounds(coordinates: Sequence[float]) -> list[float]:
    """Return the upright box around the points x, y, x, y, ..."""
    xs = coordinates[::2]
    ys = coordinates[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def coordinates_of(points: Any, name: str) -> list[float]:
    """Read a JSON list of [x, y] pairs as x, y, x, y, ..."""
    if not isinstance(points, list | tuple) or not all(map(is_pair, points)):
        raise LabelError(f"`{name}` is {shown(points)}, but must be pairs of x and y.")
    return [to_number(value, "a coordinate") for point in points for value in point]


def is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def centred_box(x: float, y: float, width: float, height: float) -> list[float]:
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def polygon(coordinates: list[float]) -> Shape:
    return Shape(bounds(coordinates or [0, 0]), [coordinates])


def oriented_box(coordinates: Sequence[float]) -> Shape:
    if len(coordinates) != 8:
        raise LabelError(f"an oriented box has four corners, but this has {len(coordinates) / 2:g}.")
    return Shape(bounds(coordinates), corners=coordinates)


def turned_corners(box: Sequence[float], degrees: float, pivot: Point | None = None) -> list[float]:
    """Return the corners of a box that is turned clockwise about `pivot`, or else about its centre."""
    x0, y0, x1, y1 = box
    if pivot is None:
        pivot = (x0 + x1) / 2, (y0 + y1) / 2
    return _turned([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], degrees, pivot)


def rectangle(box: Sequence[float], degrees: float, pivot: Point | None = None) -> Shape:
    """Return the shape of a box from a tool that gives every box an angle. It is oriented only if it is tilted."""
    if degrees % 360 == 0:
        return Shape(box)
    corners = turned_corners(box, degrees, pivot)
    if abs(math.remainder(degrees, 90)) <= QUARTER_TURN_SLACK_DEGREES:
        return Shape(bounds(corners))
    return oriented_box(corners)


def ellipse(centre: Point, radii: Point, degrees: float) -> Shape:
    """Return an ellipse that is turned clockwise about its centre, as a polygon with the ellipse's exact box."""
    x, y = centre
    radius_x, radius_y = radii
    angles = [math.tau * step / ELLIPSE_POINTS for step in range(ELLIPSE_POINTS)]
    points = [(x + radius_x * math.cos(angle), y + radius_y * math.sin(angle)) for angle in angles]

    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    reach_x = math.hypot(radius_x * cos, radius_y * sin)
    reach_y = math.hypot(radius_x * sin, radius_y * cos)
    box = [x - reach_x, y - reach_y, x + reach_x, y + reach_y]
    return Shape(box, [_turned(points, degrees, centre)])


def painted(left: int, top: int, pixels: NDArray[np.bool_], image_height: int, image_width: int) -> Shape:
    """Return the shape of a mask whose top left pixel lies at `left` and `top` of the image."""
    crop = MaskCrop(left, top, pixels).trimmed()
    if crop is None:
        return Shape((left, top, left, top))
    return Shape(crop.box, crop_to_rle(crop, image_height, image_width))


def _turned(points: Sequence[Point], degrees: float, pivot: Point) -> list[float]:
    """Turn points clockwise on the screen, where y points down, and return them as x, y, x, y, ..."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    pivot_x, pivot_y = pivot
    coordinates = []
    for x, y in points:
        coordinates.append(pivot_x + (x - pivot_x) * cos - (y - pivot_y) * sin)
        coordinates.append(pivot_y + (x - pivot_x) * sin + (y - pivot_y) * cos)
    return coordinates
