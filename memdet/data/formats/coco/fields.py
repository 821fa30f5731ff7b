"""The fields of one COCO annotation. The records of a registered function have the same ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from memdet.data.formats.shared.collector import IGNORED, crowd_value
from memdet.data.formats.shared.shapes import NO_BOX, Shape, coordinates_of, is_pair, oriented_box, rectangle
from memdet.data.formats.shared.values import is_set, shown, to_flag, to_number
from memdet.data.problems import LabelError

CORNERS_ADVICE = "Tools differ in what such an angle means, so give the box as `corners`: [[x, y], ...] of four points."


def shape_of(entry: Mapping[str, Any], bbox_has_size: bool = True) -> Shape:
    """Read an annotation's `bbox`, `segmentation`, `corners` and CVAT's angle.

    `bbox` is x, y, width and height if `bbox_has_size`, and otherwise x0, y0, x1 and y1.
    """
    bbox = plain(entry.get("bbox"))
    segmentation = plain(entry.get("segmentation"))
    corners = plain(entry.get("corners"))
    if corners and isinstance(corners, list | tuple):
        shape = oriented_box(_corner_coordinates(corners))
        if _is_list_of(bbox, 4):
            shape.box = _box(bbox, bbox_has_size)  # for dataloader.dataset.corners=never
    elif _is_list_of(bbox, 8):
        shape = oriented_box(_corner_coordinates(bbox))
    elif segmentation:
        shape = Shape(_box(bbox, bbox_has_size))  # a mask is turned already, and its box is the upright one around it
    else:
        shape = rectangle(_box(bbox, bbox_has_size), _clockwise_degrees(entry))
    shape.segmentation = segmentation
    return shape


def crowd_of(entry: Mapping[str, Any]) -> int:
    if is_set(entry.get("ignore")) or is_set(_attributes(entry).get("ignore")):
        return IGNORED
    iscrowd = entry.get("iscrowd", 0)
    return crowd_value(is_ignored=False, is_crowd=iscrowd != 0 and to_flag(iscrowd, "iscrowd"))


def stated_area(entry: Mapping[str, Any]) -> float:
    """Return the annotation's `area`, or 0 if it has no usable one. Then the area is computed."""
    try:
        return float(entry.get("area") or 0)
    except (TypeError, ValueError, OverflowError):
        return 0.0


def plain(value: Any) -> Any:
    """Turn an array or a tensor into Python's own lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def _box(bbox: Any, has_size: bool) -> Sequence[float]:
    if bbox is None or bbox == []:
        return NO_BOX
    if _is_list_of(bbox, 5):
        raise LabelError(f"bbox has 5 numbers, as an oriented box does. {CORNERS_ADVICE}", "unsupported-label")
    if not _is_list_of(bbox, 4):
        raise LabelError(f"bbox is {shown(bbox)}, but must be four numbers.")
    x0, y0, third, fourth = (to_number(value, "a value of bbox") for value in bbox)
    if has_size:
        return x0, y0, x0 + third, y0 + fourth
    return x0, y0, third, fourth


def _corner_coordinates(corners: Any) -> list[float]:
    if _is_list_of(corners, 8) and not is_pair(corners[0]):
        return [to_number(value, "a coordinate") for value in corners]
    return coordinates_of([plain(point) for point in corners], "corners")


def _clockwise_degrees(entry: Mapping[str, Any]) -> float:
    """CVAT writes a turned box as the box before the turn, with the angle about its centre among the attributes."""
    other_tools = entry.get("rotation")
    if other_tools and to_number(other_tools, "rotation") % 180:
        message = f"this is an oriented box, rotated by {shown(other_tools)} degrees. {CORNERS_ADVICE}"
        raise LabelError(message, "unsupported-label")
    degrees = to_number(_attributes(entry).get("rotation") or 0, "rotation")
    return math.fmod(degrees, 180)


def _attributes(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    attributes = entry.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _is_list_of(value: Any, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length
