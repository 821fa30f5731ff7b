"""A label's mask or corners, in the forms that the formats store: outlines, pixels, or a centre, size and angle."""

import math
from dataclasses import dataclass, field

import contourpy
import numpy as np
import shapely

from memdet.data.annotations.masks import segmentation_to_crop
from memdet.data.annotations.oriented import smallest_rectangles
from memdet.data.annotations.records import Floats
from memdet.data.formats.shared.writing import Label, LabelledImage, Writer
from memdet.structures import MaskCrop
from memdet.structures.affine import box_corners, hull

# An outline runs halfway between the object's pixels and the others. Just under a half, it joins the pixels that touch
# at a corner.
OUTLINE_LEVEL = 0.499
# A person moves a polygon's points one by one, so a model's outline gets only as many as keep it this close.
EDITABLE_TOLERANCE_PIXELS = 0.75
NOTICEABLE_PIXELS = 1.5  # a smaller change is rounding, and is not reported


@dataclass(frozen=True)
class Part:
    """One connected part of a mask. Each outline is (points, 2)."""

    outline: Floats
    holes: list[Floats] = field(default_factory=list)


@dataclass(frozen=True)
class TurnedRectangle:
    corners: Floats  # (4, 2), clockwise; the width lies along the first edge
    x: float  # of the centre
    y: float
    width: float
    height: float
    radians: float  # clockwise, from 0 to 2 pi

    @property
    def degrees(self) -> float:
        return round(math.degrees(self.radians), 5) % 360


def pixels_of(label: Label, image: LabelledImage) -> MaskCrop | None:
    crop = segmentation_to_crop(label.segmentation, image.height, image.width)
    return crop.trimmed() if crop else None


def parts_of(label: Label, image: LabelledImage, writer: Writer) -> list[Part]:
    """Return a label's mask as outlines. Polygons stay as they were drawn, and the pixels of an RLE are traced."""
    if not label.segmentation:
        return []
    if isinstance(label.segmentation, list):
        polygons = [np.reshape(polygon, (-1, 2)) for polygon in label.segmentation]
        if not _overlap(polygons):  # a reader would take a polygon within another for a hole
            return [Part(polygon) for polygon in polygons]
    crop = pixels_of(label, image)
    if crop is None:
        return []
    tolerance = EDITABLE_TOLERANCE_PIXELS if writer.contents.are_predictions else 0.0
    return _traced(crop, tolerance)


def as_one_polygon(parts: list[Part], image: LabelledImage, writer: Writer) -> Floats:
    """Join all outlines into one. Each line that joins two is walked there and back, so it encloses no pixel."""
    if len(parts) > 1:
        writer.losses.add("parts-bridged", image.source)
    if any(part.holes for part in parts):
        writer.losses.add("holes-bridged", image.source)
    first, *others = (ring for part in parts for ring in (part.outline, *part.holes))
    if not others:
        return first

    from scipy.spatial import KDTree

    points_of_first = KDTree(first)
    detours: dict[int, list[Floats]] = {}  # by the point of the first outline from which they start
    for ring in others:
        distances, nearest = points_of_first.query(ring)
        entry = int(distances.argmin())
        start = int(nearest[entry])
        detours.setdefault(start, []).extend([ring[entry:], ring[: entry + 1], first[start : start + 1]])
    pieces = []
    for index in range(len(first)):
        pieces += [first[index : index + 1], *detours.get(index, [])]
    return np.concatenate(pieces)


def outermost(parts: list[Part]) -> list[Part]:
    """Leave out the islands in other parts' holes. Once a hole is filled, a reader would take its island for a hole."""
    filled = shapely.polygons([shapely.LinearRing(part.outline) for part in parts])
    _, islands = shapely.STRtree(filled).query(filled, predicate="contains_properly")
    return [part for index, part in enumerate(parts) if index not in islands]


def note_box_from_mask(label: Label, parts: list[Part], image: LabelledImage, writer: Writer) -> None:
    """For the formats in which an object with a mask has no box of its own."""
    if writer.contents.are_predictions:
        return
    bounds = hull(np.concatenate([part.outline for part in parts]))
    visible = bounds.clip(0, (image.width, image.height) * 2)
    if np.abs(visible - label.box).max() > NOTICEABLE_PIXELS:
        writer.losses.add("box-from-mask", image.source)


def corners_or_box(label: Label) -> Floats:
    if label.corners is None:
        return box_corners(np.asarray(label.box, np.float64))
    return label.corners


def rectangle_of(label: Label, image: LabelledImage, writer: Writer) -> TurnedRectangle:
    """For the formats in which an oriented box must be a true rectangle."""
    stated = corners_or_box(label)
    corners = smallest_rectangles(stated[None])[0]
    distances = np.linalg.norm(stated[:, None] - corners, axis=2)  # (4, 4)
    if distances.min(axis=1).max() > NOTICEABLE_PIXELS:
        writer.losses.add("not-a-rectangle", image.source)
    x, y = corners.mean(axis=0).tolist()
    along_width = corners[1] - corners[0]
    radians = round(math.atan2(along_width[1], along_width[0]), 9) % math.tau
    return TurnedRectangle(corners, x, y, math.hypot(*along_width), math.dist(corners[0], corners[3]), radians)


def _overlap(polygons: list[Floats]) -> bool:
    if len(polygons) < 2:
        return False
    shapes = shapely.make_valid([shapely.Polygon(polygon) for polygon in polygons])
    return bool(shapely.union_all(shapes).area < shapely.area(shapes).sum() - 1)


def _traced(crop: MaskCrop, tolerance: float) -> list[Part]:
    """Return a mask's parts, the largest first. With no tolerance, filling them gives exactly its pixels."""
    padded = np.pad(crop.pixels, 1).astype(np.float64)
    tracer = contourpy.contour_generator(z=padded, fill_type=contourpy.FillType.OuterOffset)
    origin = np.array([crop.left - 0.5, crop.top - 0.5])  # the centre of the padding's first pixel
    polygons = []
    for points, ring_starts in zip(*tracer.filled(OUTLINE_LEVEL, 2), strict=True):
        outline, *holes = np.split(points.round(1) + origin, ring_starts[1:-1])
        polygons.append(shapely.Polygon(outline, holes))

    parts = []
    for polygon in sorted(polygons, key=lambda polygon: -polygon.area):
        simpler = shapely.simplify(polygon, tolerance, preserve_topology=True)
        outline, *holes = (np.array(ring.coords)[:-1] for ring in shapely.get_rings(simpler))
        parts.append(Part(outline, holes))
    return parts
