"""All objects of a dataset as arrays, with the repairs of boxes and masks that every format shares."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.annotations import rle
from memdet.data.annotations.masks import crop_box, segmentation_to_crop
from memdet.data.annotations.records import Indices, Shapes, Texts, starts_of
from memdet.data.formats.shared.collector import IGNORED, Collector
from memdet.data.limits import MAX_OUTLINE_PIXELS, MAX_OUTLINE_SIDES, MAX_PIXELS

Floats = NDArray[np.float64]
ROUNDING = 1e-5  # of the image's side: what YOLO's six decimals can overshoot by
POLYGON_REACH = 4  # in image sides; the time and memory to fill a polygon grow with its outline
CHUNK = 512  # masks measured at once, which then stay in the processor's cache
NO_CLASSES = ("__ignore__", "_background_", "__background__")  # LabelMe's labels for regions that are no objects


class ObjectTable:
    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        table = np.frombuffer(collector.objects).reshape(-1, 9)
        self.owners, self.class_ids, self.places = (table[:, column].astype(np.int64) for column in range(3))
        self.crowd, self.stated_areas, self.boxes = table[:, 3] > 0, table[:, 4].copy(), table[:, 5:].copy()
        self.ignored = table[:, 3] == IGNORED
        self.sizes = np.array([(image.height, image.width) for image in collector.images], np.int64).reshape(-1, 2)
        self.polygon_owners, lengths = np.frombuffer(collector.polygons, np.int64).reshape(-1, 2).T
        self.rle_owners = np.frombuffer(collector.rle_places, np.int64)[::3]
        self.rle_sizes = np.frombuffer(collector.rle_places, np.int64).reshape(-1, 3)[:, 1:]
        rle_lengths = np.zeros(len(table), np.int64)
        rle_lengths[self.rle_owners] = np.fromiter(map(len, collector.rles), np.int64, len(collector.rles))
        self.shapes = Shapes(
            np.frombuffer(collector.coordinates),
            starts_of(lengths),
            starts_of(np.bincount(self.polygon_owners, minlength=len(table))),
            Texts(b"".join(collector.rles), starts_of(rle_lengths)),
        )
        self.has_mask = np.diff(self.shapes.object_starts) > 0
        self.mask_areas, self.outlines = np.zeros((2, len(table)))
        self.mask_boxes = np.full((len(table), 4), np.nan)
        self.polygon_boxes = np.empty((0, 4))
        self.is_kept = np.ones(len(table), np.bool_)
        self.classless = set(NO_CLASSES)  # the labels that are no classes

    def report(self, kind: str, index: Any, message: str) -> None:
        image = self.collector.images[self.owners[index]]
        place = self.collector.place_format.format(self.places[index], image=image.path)
        self.collector.report(kind, image.label_file, message, place)

    def report_each(self, kind: str, which: Any, describe: Callable[[int], str]) -> None:
        for index in np.flatnonzero(which).tolist():
            self.report(kind, index, describe(index))

    def measure_polygons(self) -> None:
        starts = self.shapes.polygon_starts
        measures = np.empty((len(starts) - 1, 6))
        for first in range(0, len(measures), CHUNK):
            part = starts[first : first + CHUNK + 1]
            points = self.shapes.coordinates[part[0] : part[-1]].reshape(-1, 2)
            measures[first : first + CHUNK] = _measure(points, (part - part[0]) // 2)
        self.polygon_boxes = measures[:, :4]
        firsts = self.shapes.object_starts[:-1][self.has_mask]
        self.mask_boxes[self.has_mask, :2] = np.minimum.reduceat(measures[:, :2], firsts)
        self.mask_boxes[self.has_mask, 2:] = np.maximum.reduceat(measures[:, 2:4], firsts)
        self.mask_areas[self.has_mask], self.outlines[self.has_mask] = np.add.reduceat(measures[:, 4:], firsts).T

    def settle_sizes(self) -> None:
        """Give an image that has no stated size and cannot be read the smallest size that holds its labels."""
        unknown = (self.sizes == 0).any(1)
        inside = unknown[self.owners]
        corners = np.nan_to_num(np.fmax(self.boxes[inside], self.mask_boxes[inside])[:, [3, 2]])
        self.sizes[unknown] = 1
        np.maximum.at(self.sizes, self.owners[inside], np.ceil(corners.clip(0, MAX_PIXELS)).astype(np.int64))

    def check_masks(self) -> None:
        for index, fault in self.collector.mask_faults:
            self.report("bad-mask", index, fault)
        sides = self.sizes.max(1, initial=0)[self.owners]
        near = (np.abs(self.mask_boxes) <= POLYGON_REACH * sides[:, None]).all(1)
        self.report_each("bad-mask", self.has_mask & ~near, lambda _: "a polygon has a point far outside the image.")
        flat = near & (self.mask_boxes[:, 2:] <= self.mask_boxes[:, :2]).any(1)
        self.report_each("bad-mask", flat, lambda _: "the polygon has no area.")
        limits = np.minimum(MAX_OUTLINE_SIDES * sides, MAX_OUTLINE_PIXELS)
        too_long = near & (self.outlines > limits)
        for index in np.flatnonzero(too_long).tolist():
            length = f"the polygon's outline is {self.outlines[index]:,.0f} pixels long"
            self.report("over-limit", index, f"{length}, and the limit in this image is {limits[index]:,}.")
        self.has_mask &= near & ~flat & ~too_long
        for first in range(0, len(self.rle_owners), CHUNK):
            self._check_rles(slice(first, first + CHUNK))

    def _check_rles(self, part: slice) -> None:
        indices, stated = self.rle_owners[part], self.rle_sizes[part]
        totals, areas = rle.measure(self.collector.rles[part])
        sizes = self.sizes[self.owners[indices]]
        fits = (sizes == stated).all(1)
        usable = fits & (totals == sizes.prod(1)) & (areas > 0)
        for at in np.flatnonzero(~usable):
            misfit = f"the RLE is {stated[at, 1]}x{stated[at, 0]}, but the image is {sizes[at, 1]}x{sizes[at, 0]}."
            self.report("bad-mask", indices[at], "the RLE is empty or damaged." if fits[at] else misfit)
        self.has_mask[indices], self.mask_areas[indices] = usable, areas

    def repair_boxes(self) -> None:
        self._fill_from_masks()
        stated = self.boxes.copy()
        limits = self.sizes[self.owners][:, [1, 0, 1, 0]]

        def describe(index: int) -> str:
            corners = ", ".join(f"{value:.6g}" for value in stated[index])
            return f"the corners are {corners} in an image of {limits[index, 0]}x{limits[index, 1]}."

        self.report_each("reversed-box", (stated[:, 2:] < stated[:, :2]).any(1), describe)
        ordered = np.hstack([np.minimum(stated[:, :2], stated[:, 2:]), np.maximum(stated[:, :2], stated[:, 2:])])
        self.boxes = ordered.clip(0, limits)
        empty = (self.boxes[:, 2:] <= self.boxes[:, :2]).any(1)
        self.report_each("clipped-box", (np.abs(ordered - self.boxes) > ROUNDING * limits).any(1) & ~empty, describe)
        self.report_each("empty-box", empty, describe)

    def _fill_from_masks(self) -> None:
        absent = np.isnan(self.boxes).any(1)
        flat = (self.boxes[:, 2:] == self.boxes[:, :2]).any(1)
        for index in np.flatnonzero((absent | flat) & self.has_mask).tolist():
            if self.shapes.rles[index]:
                height, width = self.sizes[self.owners[index]].tolist()
                crop = segmentation_to_crop(self.shapes.segmentation(index, height, width), height, width)
                self.mask_boxes[index] = crop_box(crop) if crop else 0
            self.boxes[index] = self.mask_boxes[index]
            self.report("box-from-mask", index, "the object has a mask but no box.")
        self.report_each("bad-label", absent & ~self.has_mask, lambda _: "the object has no box and no usable mask.")
        self.boxes[absent & ~self.has_mask] = 0

    def mark_classless(self) -> None:
        """Make crowds of regions with no class. A crowd needs one, so they take that of their image's first object."""
        classes = self.collector.classes
        marks = [classes[name] for name in self.classless if name in classes and classes[name] in self.class_ids]
        if not marks or len(marks) == len(classes) or self.collector.options.class_list == "legacy":
            return
        regions, is_kept = np.isin(self.class_ids, marks), ~np.isin(np.arange(len(classes)), marks)
        self.class_ids = np.cumsum(is_kept)[self.class_ids] - 1
        images, firsts = np.unique(self.owners[~regions], return_index=True)
        first_classes = np.zeros(len(self.sizes), np.int64)
        first_classes[images] = self.class_ids[~regions][firsts]
        self.class_ids[regions] = first_classes[self.owners[regions]]
        self.ignored |= regions
        self.collector.classes = {name: at for at, name in enumerate(compress(classes, is_kept))}

    def states_box_area(self) -> NDArray[np.bool_]:
        """Many tools write the box's area where the mask's belongs."""
        return np.isclose(self.stated_areas, (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1), rtol=1e-3)

    def areas(self) -> Floats:
        """Keep a stated area, which COCO's scores by size depend on, unless it is a masked object's box area."""
        box_areas = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)
        masked = self.has_mask & (self.mask_areas > 0)
        is_of_box = masked & self.states_box_area()
        keep = np.isfinite(self.stated_areas) & (self.stated_areas > 0) & ~is_of_box
        return np.where(keep, self.stated_areas, np.where(masked, self.mask_areas, box_areas))


def _measure(points: Floats, starts: Indices) -> Floats:
    """Return the bounds, area and outline, (P, 6), of the polygons that begin at `starts` in `points`."""
    x, y, firsts = points[:, 0].copy(), points[:, 1].copy(), starts[:-1]
    next_x, next_y = np.roll(x, -1), np.roll(y, -1)
    next_x[starts[1:] - 1], next_y[starts[1:] - 1] = x[firsts], y[firsts]
    with np.errstate(all="ignore"):  # polygons with wild values are dropped afterwards
        bounds = [extreme.reduceat(axis, firsts) for extreme in (np.minimum, np.maximum) for axis in (x, y)]
        areas = np.abs(np.add.reduceat(x * next_y - next_x * y, firsts)) / 2
        steps = np.maximum(np.abs(next_x - x), np.abs(next_y - y))  # the pixels that an edge passes through
        return np.stack([*bounds, areas, np.add.reduceat(steps, firsts)], 1)
