"""Shapes that LabelMe and CVAT put in a group. Those that also share a label are one object."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from memdet.data.annotations.masks import crop_to_rle, polygons_to_crop
from memdet.data.formats.shared.collector import Collector, ImageEntry, bounds

LARGEST_BOX_AS_HOLE = 0.5  # of the bounds of the outline around it; a larger box is that object's own


@dataclass(frozen=True)
class Drawn:
    """One shape of an image."""

    place: int
    class_id: int
    box: Sequence[float]
    segmentation: Any  # polygons, an RLE, or None for a box
    group: Hashable | None = None
    crowd: int = 0


def add_grouped(shapes: Sequence[Drawn], image: int, collector: Collector) -> None:
    groups: dict[Hashable, list[Drawn]] = defaultdict(list)
    for at, shape in enumerate(shapes):
        joins = shape.group is not None
        if collector.options.literal_labels:
            joins = joins and isinstance(shape.segmentation, list)
        groups[(shape.class_id, shape.group) if joins else at].append(shape)
    for members in groups.values():
        # Boxes alone are never parts: people group them to say that objects belong together.
        is_one_object = len(members) > 1 and any(shape.segmentation for shape in members)
        for shape in [_joined(members, collector.images[image])] if is_one_object else members:
            collector.add_object(image, shape.class_id, shape.place, shape.box, shape.segmentation, shape.crowd)


def _joined(members: list[Drawn], image: ImageEntry) -> Drawn:
    outlined = [shape for shape in members if shape.segmentation]
    extent = bounds([value for shape in outlined for value in shape.box])
    polygons = [polygon for shape in outlined if isinstance(shape.segmentation, list) for polygon in shape.segmentation]
    painted = [shape.segmentation for shape in outlined if isinstance(shape.segmentation, dict)]
    segmentation: Any = polygons
    if painted:
        segmentation = _union(painted, polygons, image)
    else:
        for shape in members:
            if not shape.segmentation and _is_hole(shape.box, extent):
                x0, y0, x1, y1 = shape.box
                polygons.append([x0, y0, x1, y0, x1, y1, x0, y1])
    box = bounds([value for shape in members for value in shape.box])
    return replace(members[0], box=box, segmentation=segmentation)


def _is_hole(box: Sequence[float], extent: Sequence[float]) -> bool:
    x0, y0, x1, y1 = box
    left, top, right, bottom = extent
    is_inside = left < x0 < x1 < right and top < y0 < y1 < bottom
    return is_inside and (x1 - x0) * (y1 - y0) <= LARGEST_BOX_AS_HOLE * (right - left) * (bottom - top)


def _union(painted: list[Any], polygons: list[list[float]], image: ImageEntry) -> dict[str, Any]:
    reach = 2 * max(image.width, image.height)  # the time to fill a polygon grows with its outline
    points = [np.reshape(polygon, (-1, 2)).clip(-reach, reach) for polygon in polygons]
    filled = crop_to_rle(polygons_to_crop(points, image.height, image.width), image.height, image.width)
    return coco_mask.merge([*painted, filled])
