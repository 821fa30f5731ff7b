"""All objects of a dataset as arrays, which the repairs change in place."""

from typing import Any

import numpy as np

from memdet.data.annotations.records import Flags, Floats, Shapes, Texts, starts_of
from memdet.data.formats.shared.collector import IGNORED, ORDINARY, Collector


class ObjectTable:
    """Each array has one row for each of the N objects, unless its comment says otherwise."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        rows = collector.object_rows()
        count = len(rows)
        self.owners = rows["image"].astype(np.int64)  # the index of the object's image
        self.class_ids = rows["class_id"].astype(np.int64)
        self.places = rows["place"].astype(np.int64)
        self.crowd = rows["crowd"] != ORDINARY
        self.ignored = rows["crowd"] == IGNORED
        self.stated_areas = rows["area"].copy()  # 0 where the labels state none
        self.boxes = rows["box"].copy()  # (N, 4)
        self.corners: Floats | None = None  # (N, 4, 2), NaN for an object that has none
        self.is_kept = np.ones(count, np.bool_)

        sizes = [(image.height, image.width) for image in collector.images]
        self.sizes = np.array(sizes, np.int64).reshape(-1, 2)  # (images, 2)

        self.shapes = _shapes_of(collector, count)
        self.has_mask = np.diff(self.shapes.object_starts) > 0  # an RLE counts only once it has been checked
        self.mask_areas = np.zeros(count)
        self.outline_lengths = np.zeros(count)
        self.mask_boxes = np.full((count, 4), np.nan)  # the bounds of the masks
        self.polygon_boxes = np.empty((0, 4))  # (polygons, 4)

    def report(self, kind: str, index: Any, message: str) -> None:
        image = self.collector.images[self.owners[index]]
        place = self.collector.place_format.format(self.places[index], image=image.path)
        self.collector.report(kind, image.label_file, message, place)

    def report_each(self, kind: str, which: Flags, message: str) -> None:
        for index in np.flatnonzero(which).tolist():
            self.report(kind, index, message)

    def image_size(self, index: int) -> tuple[int, int]:
        """Return the height and width of an object's image."""
        height, width = self.sizes[self.owners[index]].tolist()
        return height, width

    def image_limits(self) -> Any:
        """Return the largest values that each box may have, (N, 4): width, height, width, height."""
        return self.sizes[self.owners][:, [1, 0, 1, 0]]

    def long_sides(self) -> Any:
        """Return the longer side of each object's image, (N,)."""
        return self.sizes.max(axis=1, initial=0)[self.owners]

    def states_box_area(self) -> Flags:
        """Many tools write the box's area where the mask's belongs."""
        return np.isclose(self.stated_areas, box_areas(self.boxes), rtol=1e-3)


def box_areas(boxes: Floats) -> Floats:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def with_sorted_corners(boxes: Floats) -> Floats:
    return np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)


def box_text(box: Floats) -> str:
    return ", ".join(f"{value:.6g}" for value in box)


def _shapes_of(collector: Collector, count: int) -> Shapes:
    polygons = collector.polygon_rows()
    rle_lengths = np.zeros(count, np.int64)
    rle_lengths[collector.rle_rows()["object"]] = [len(rle) for rle in collector.rles]
    return Shapes(
        coordinates=np.frombuffer(collector.coordinates),
        polygon_starts=starts_of(polygons["length"]),
        object_starts=starts_of(np.bincount(polygons["object"], minlength=count)),
        rles=Texts(b"".join(collector.rles), starts_of(rle_lengths)),
    )
