"""The regions of a Label Studio annotation: rectangles, polygons and ellipses in percent of the image, and brushes.

A region is a flat dict here, as in the JSON-MIN export. It names the *control* that made it, which is a tag of the
project's labelling interface, in `from_name`.
"""

from collections.abc import Sequence
from typing import Any

from memdet.data.formats.labelstudio.brush import decode_brush
from memdet.data.formats.shared import shapes
from memdet.data.formats.shared.collector import ImageEntry
from memdet.data.formats.shared.shapes import Shape
from memdet.data.formats.shared.values import shown, to_number
from memdet.data.problems import LabelError

Region = dict[str, Any]

GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "rle", "sequence", "vertices", "imageDataURL")
UNSUPPORTED = {"sequence": "video tracks", "vertices": "vector paths", "imageDataURL": "bitmasks"}


def geometry_of(region: Region) -> str:
    """Return a region's geometry as text, to compare regions by. It is empty for a choice or a comment."""
    return "".join(f"{key}{region[key]}" for key in GEOMETRY if key in region)


def distinct_shapes(regions: list[Region]) -> list[Region]:
    """Return each shape once. Label Studio lists a shape again for every control that describes it."""
    with_geometry = [(region, geometry_of(region)) for region in regions]
    with_geometry = [(region, geometry) for region, geometry in with_geometry if geometry]
    best_control: dict[str, Any] = {}  # by geometry
    for region, geometry in sorted(with_geometry, key=lambda entry: _rank_as_class(entry[0])):
        best_control.setdefault(geometry, region.get("from_name"))
    return [region for region, geometry in with_geometry if best_control[geometry] == region.get("from_name")]


def class_of(region: Region) -> Any:
    labels = _labels(region)
    if not isinstance(labels, list) or len(labels) != 1:
        raise LabelError(f"a region's labels are {shown(labels)}, but it must have exactly one.")
    return labels[0]


def shape_of(region: Region, image: ImageEntry) -> Shape | None:
    """Return a region's shape in pixels, or None if it is of a kind that memdet does not train on."""

    def pair(x_key: str, y_key: str) -> list[float]:
        percent = [to_number(region.get(key), f"{x_key} or {y_key}") for key in (x_key, y_key)]
        return _in_pixels(percent, image)

    degrees = to_number(region.get("rotation") or 0, "rotation")
    if "rle" in region:
        pixels = decode_brush(checked(region["rle"], list, "`rle`"), image.height, image.width)
        return shapes.painted(0, 0, pixels, image.height, image.width)
    if "points" in region:
        percent = shapes.coordinates_of(checked(region["points"], list, "`points`"), "points")
        return shapes.polygon(_in_pixels(percent, image))
    if "radiusX" in region:
        return shapes.ellipse(pair("x", "y"), pair("radiusX", "radiusY"), degrees)
    if "height" in region or "rectanglelabels" in region:
        x, y = pair("x", "y")
        width, height = pair("width", "height")
        # Unlike other tools, Label Studio turns a rectangle about its first corner. The turn is clockwise.
        return shapes.rectangle([x, y, x + width, y + height], degrees, pivot=(x, y))
    return None


def unsupported_kind(region: Region) -> str:
    for key, kind in UNSUPPORTED.items():
        if key in region:
            return kind
    return "keypoints"


def checked(value: Any, kind: type, name: str) -> Any:
    """Return a JSON value that must be a list, or that must be a dict."""
    if not isinstance(value, kind):
        wanted = "a list" if kind is list else "an object in braces"
        raise LabelError(f"{name} is {shown(value)}, but must be {wanted}.")
    return value


def _labels(region: Region) -> Any:
    """Return the value of `rectanglelabels`, `polygonlabels`, `labels` or the like."""
    for key, value in region.items():
        if key.endswith("labels") and value:
            return value
    return None


def _rank_as_class(region: Region) -> tuple[bool, bool]:
    """The shape's own label comes first, then that of a separate <Labels> control, and then an entry with none."""
    return not _labels(region), "labels" in region


def _in_pixels(percent: Sequence[float], image: ImageEntry) -> list[float]:
    pixels_per_percent = (image.width or 1) / 100, (image.height or 1) / 100
    return [value * pixels_per_percent[position % 2] for position, value in enumerate(percent)]
