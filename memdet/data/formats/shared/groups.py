"""Shapes that LabelMe and CVAT put in a group. The shapes of a group that also share a class are one object."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from memdet.data.annotations.masks import crop_to_rle, polygons_to_crop
from memdet.data.formats.shared.collector import ORDINARY, Collector, ImageEntry
from memdet.data.formats.shared.shapes import Shape, bounds

# A box inside its group's outline is a hole if it has at most this share of the outline's bounds. A larger one is the
# object's own box.
LARGEST_BOX_AS_HOLE = 0.5


@dataclass(frozen=True)
class Drawn:
    """One shape that was drawn on an image, with its class."""

    place: int
    class_id: int
    shape: Shape
    group: Hashable | None = None
    crowd: int = ORDINARY


def add_grouped(drawings: Sequence[Drawn], image: int, collector: Collector) -> None:
    """Add an image's shapes to the collector, and make one object of each group."""
    groups: dict[Hashable, list[Drawn]] = defaultdict(list)
    for position, drawn in enumerate(drawings):
        is_polygon = isinstance(drawn.shape.segmentation, list)
        if drawn.group is not None and (is_polygon or not collector.options.literal_labels):
            groups[drawn.class_id, drawn.group].append(drawn)
        else:
            groups[position].append(drawn)

    for members in groups.values():
        # A group of boxes alone is not one object: people group boxes to say that their objects belong together.
        if len(members) > 1 and any(drawn.shape.segmentation for drawn in members):
            joined = _joined([drawn.shape for drawn in members], collector.images[image])
            members = [replace(members[0], shape=joined)]
        for drawn in members:
            collector.add_object(image, drawn.class_id, drawn.place, drawn.shape, drawn.crowd)


def _joined(shapes: list[Shape], image: ImageEntry) -> Shape:
    polygons: list[list[float]] = []
    rles = []
    for shape in shapes:
        if isinstance(shape.segmentation, list):
            polygons += shape.segmentation
        elif shape.segmentation:
            rles.append(shape.segmentation)

    outline_bounds = _bounds_of([shape for shape in shapes if shape.segmentation])
    corners = None
    for shape in shapes:
        if shape.segmentation:
            continue
        if not rles and _is_hole(shape.box, outline_bounds):
            x0, y0, x1, y1 = shape.box
            polygons.append([x0, y0, x1, y0, x1, y1, x0, y1])  # the repairs cut out a polygon that lies in another
        elif corners is None:
            corners = shape.corners

    if rles:
        return Shape(_bounds_of(shapes), _union(rles, polygons, image), corners)
    return Shape(_bounds_of(shapes), polygons, corners)


def _bounds_of(shapes: list[Shape]) -> list[float]:
    return bounds([value for shape in shapes for value in shape.box])


def _is_hole(box: Sequence[float], outline_bounds: Sequence[float]) -> bool:
    x0, y0, x1, y1 = box
    left, top, right, bottom = outline_bounds
    is_inside = left < x0 < x1 < right and top < y0 < y1 < bottom
    return is_inside and (x1 - x0) * (y1 - y0) <= LARGEST_BOX_AS_HOLE * (right - left) * (bottom - top)


def _union(rles: list[Any], polygons: list[list[float]], image: ImageEntry) -> dict[str, Any]:
    reach = 2 * max(image.width, image.height)  # the time to fill a polygon grows with its outline
    points = [np.reshape(polygon, (-1, 2)).clip(-reach, reach) for polygon in polygons]
    filled = polygons_to_crop(points, image.height, image.width)
    return coco_mask.merge([*rles, crop_to_rle(filled, image.height, image.width)])
