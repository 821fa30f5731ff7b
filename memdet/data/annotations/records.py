"""A dataset's labels in memory.

A *record* is a dict that describes one image and its objects, as in detectron2. A list of such dicts would cost a
kilobyte for each object, and every forked loader process would end up with its own copy, because reading a Python
object writes to its reference count. So the labels are kept in a few flat arrays (`Columns`), and `Records` builds a
record only when it is asked for one.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from memdet.data.images.levels import DEFAULT_RULE, PixelRule
from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.data.problems import Problem
from memdet.structures.affine import box_corners

Record = dict[str, Any]
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

XYXY_ABS, XYWH_ABS = 0, 1  # the values of detectron2's BoxMode
SPLITS = ("train", "val", "test")
LEAST_TURN_DEGREES = 1.0  # a box that is turned by less counts as upright
# In a set of oriented boxes, many may happen to stand upright. In a set of upright boxes, a few may have been turned
# by a slip of the mouse. This share of turned boxes tells the two apart.
LEAST_TURNED_SHARE = 0.02


def starts_of(lengths: Any) -> Indices:
    """Return where each piece starts when pieces of these lengths lie end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclass(frozen=True, eq=False)
class Texts:
    """Many strings in one buffer."""

    buffer: bytes
    starts: Indices  # (strings + 1,) into the buffer

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        return cls(b"".join(encoded), starts_of([len(text) for text in encoded]))

    @classmethod
    def join(cls, parts: Sequence["Texts"]) -> "Texts":
        return cls(b"".join(part.buffer for part in parts), _join_starts([part.starts for part in parts]))

    def __getitem__(self, index: int) -> str:
        encoded = self.buffer[self.starts[index] : self.starts[index + 1]]
        return encoded.decode("utf-8", "surrogatepass")


@dataclass(frozen=True, eq=False)
class Shapes:
    """The mask of every object, as polygons or as COCO's compressed run-length encoding (RLE)."""

    coordinates: Floats  # x, y, x, y, ... of all polygons
    polygon_starts: Indices  # (polygons + 1,) into coordinates
    object_starts: Indices  # (objects + 1,) into polygons
    rles: Texts  # one per object; empty where it has none

    @classmethod
    def join(cls, parts: Sequence["Shapes"]) -> "Shapes":
        return cls(
            coordinates=np.concatenate([part.coordinates for part in parts]),
            polygon_starts=_join_starts([part.polygon_starts for part in parts]),
            object_starts=_join_starts([part.object_starts for part in parts]),
            rles=Texts.join([part.rles for part in parts]),
        )

    def coordinates_of(self, index: int) -> slice:
        """Return where an object's polygons lie in `coordinates`."""
        first, last = self.object_starts[index : index + 2]
        return slice(self.polygon_starts[first], self.polygon_starts[last])

    def segmentation(self, index: int, height: int, width: int) -> Any:
        """Return an object's mask in COCO's form: a list of polygons, or an RLE for an image of this size."""
        first, last = self.object_starts[index : index + 2]
        if first == last:
            return {"size": [height, width], "counts": self.rles[index]}
        starts = self.polygon_starts
        return [self.coordinates[starts[polygon] : starts[polygon + 1]].tolist() for polygon in range(first, last)]


class SourceIds(NamedTuple):
    """The ids in an image's own COCO file, as written there, so that results can be scored against that file."""

    image: Any
    categories: Mapping[str, Any]  # by the file's name for the class
    orientation: int = 1  # the EXIF tag by which the file's labels were turned upright


@dataclass(frozen=True, eq=False)
class Columns:
    """All images and objects of a dataset, which its splits share."""

    file_names: Texts
    sizes: Indices  # (images, 2) height, width
    boxes: Floats  # (objects, 4) x0, y0, x1, y1
    class_ids: Indices  # (objects,)
    crowd: Flags  # (objects,) regions that are neither trained on nor scored
    areas: Floats  # (objects,)
    has_mask: Flags  # (objects,)
    shapes: Shapes
    source_ids: Mapping[int, SourceIds]  # of the images that come from a COCO file
    ignored: Flags  # (objects,) the crowd regions that stay so even where crowds are read as objects
    corners: Floats | None = None  # (objects, 4, 2), NaN for an object that has none; None if no object has any
    pixel_rule: PixelRule = DEFAULT_RULE


class Records(Sequence[Record]):
    """One split: a sequence of detectron2-style records, and the same facts as arrays over its images and objects."""

    def __init__(
        self, columns: Columns, images: Indices, image_ids: Indices, objects: Indices, counts: Indices
    ) -> None:
        """`images` and `objects` are rows of the columns. The objects are grouped by image, with `counts` in each."""
        self._columns = columns
        self._images = images
        self._image_ids = image_ids
        self._objects = objects
        self._starts = starts_of(counts)

    def __len__(self) -> int:
        return len(self._images)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Records": ...
    def __getitem__(self, index: int | slice) -> "Record | Records":
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        index = range(len(self))[index]  # takes a negative index, and raises IndexError, as a list does
        image, objects = self.rows(index)
        height, width = self._columns.sizes[image].tolist()
        record = {
            "file_name": self.file_name(index),
            "image_id": int(self._image_ids[index]),
            "height": height,
            "width": width,
            "annotations": [self._annotation(row, height, width) for row in objects.tolist()],
        }
        if self._columns.pixel_rule != DEFAULT_RULE:
            record["pixel_rule"] = self._columns.pixel_rule  # so that whoever reads the image has it
        return record

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self):,} records with {len(self._objects):,} objects>"

    def _annotation(self, index: int, height: int, width: int) -> Record:
        columns = self._columns
        annotation = {
            "bbox": columns.boxes[index].tolist(),
            "bbox_mode": XYXY_ABS,
            "category_id": int(columns.class_ids[index]),
            "iscrowd": int(columns.crowd[index]),
            "area": float(columns.areas[index]),
        }
        if columns.has_mask[index]:
            annotation["segmentation"] = columns.shapes.segmentation(index, height, width)
        if columns.corners is not None and not np.isnan(columns.corners[index, 0, 0]):
            annotation["corners"] = columns.corners[index].tolist()
        return annotation

    @property
    def columns(self) -> Columns:
        return self._columns

    def rows(self, index: int) -> tuple[int, Indices]:
        """Return where an image and its objects lie in the columns."""
        return self._images[index], self._objects[self._starts[index] : self._starts[index + 1]]

    def file_name(self, index: int) -> str:
        return self._columns.file_names[self._images[index]]

    @property
    def file_names(self) -> list[str]:
        return [self._columns.file_names[image] for image in self._images.tolist()]

    @property
    def source_ids(self) -> list[SourceIds | None]:
        return [self._columns.source_ids.get(image) for image in self._images.tolist()]

    @property
    def sizes(self) -> Indices:
        """(images, 2) height and width."""
        return self._columns.sizes[self._images]

    @property
    def object_counts(self) -> Indices:
        return np.diff(self._starts)

    @property
    def owners(self) -> Indices:
        """(objects,) the index of each object's image."""
        return np.repeat(np.arange(len(self)), self.object_counts)

    @property
    def boxes(self) -> Floats:
        return self._columns.boxes[self._objects]

    @property
    def class_ids(self) -> Indices:
        return self._columns.class_ids[self._objects]

    @property
    def crowd(self) -> Flags:
        return self._columns.crowd[self._objects]

    @property
    def ignored(self) -> Flags:
        return self._columns.ignored[self._objects]

    @property
    def has_mask(self) -> Flags:
        return self._columns.has_mask[self._objects]

    @property
    def has_corners(self) -> Flags:
        """(objects,) whether each object is labelled as an oriented box."""
        if self._columns.corners is None:
            return np.zeros(len(self._objects), np.bool_)
        return ~np.isnan(self._columns.corners[self._objects, 0, 0])

    @property
    def corners(self) -> Floats:
        """(objects, 4, 2) the corners of each oriented box, and for any other object those of its upright box."""
        upright = box_corners(self.boxes)
        if self._columns.corners is None:
            return upright
        return np.where(self.has_corners[:, None, None], self._columns.corners[self._objects], upright)

    @property
    def is_turned(self) -> Flags:
        """(objects,) whether each object is an oriented box that does not stand upright."""
        if self._columns.corners is None:
            return self.has_corners
        return _degrees_off_axes(self.corners) > LEAST_TURN_DEGREES

    @property
    def is_oriented(self) -> bool:
        """Whether so many boxes are turned that the labels are meant as oriented boxes."""
        is_turned = self.is_turned[self.trainable]
        return bool(is_turned.any() and is_turned.mean() >= LEAST_TURNED_SHARE)

    @property
    def has_area(self) -> Flags:
        boxes = self.boxes
        return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])

    @property
    def trainable(self) -> Flags:
        return self.has_area & ~self.crowd

    def select(self, images: Indices) -> "Records":
        """Return these images, in this order, without copying the storage."""
        counts = self.object_counts[images]
        shifts = self._starts[images] - starts_of(counts)[:-1]  # from each image's new first object to its old one
        objects = np.arange(counts.sum()) + np.repeat(shifts, counts)
        return Records(self._columns, self._images[images], self._image_ids[images], self._objects[objects], counts)

    def without_files(self, paths: Collection[str]) -> "Records":
        if not paths:
            return self
        is_kept = [path not in paths for path in self.file_names]
        return self.select(np.flatnonzero(is_kept))

    def with_objects(self, keep: Flags) -> "Records":
        counts = np.bincount(self.owners[keep], minlength=len(self))
        return Records(self._columns, self._images, self._image_ids, self._objects[keep], counts)

    def with_classes(self, new_ids: Indices) -> "Records":
        """Give class `i` the id `new_ids[i]`, and drop the objects for which that is negative."""
        renumbered = self.with_columns(class_ids=new_ids[self._columns.class_ids])
        return renumbered.with_objects(renumbered.class_ids >= 0)

    def with_source_ids(self, ids: Sequence[SourceIds | None]) -> "Records":
        known = {image: entry for image, entry in zip(self._images.tolist(), ids, strict=True) if entry}
        return self.with_columns(source_ids=known)

    def with_columns(self, **changes: Any) -> "Records":
        columns = replace(self._columns, **changes)
        return Records(columns, self._images, self._image_ids, self._objects, self.object_counts)

    def with_ids(self, image_ids: Indices) -> "Records":
        return Records(self._columns, self._images, image_ids, self._objects, self.object_counts)


def _degrees_off_axes(corners: Floats) -> Floats:
    """Return how far each of (N, 4, 2) boxes is from standing upright, from 0 to 45, as the mean over its edges."""
    edges = np.roll(corners, -1, axis=1) - corners  # (N, 4, 2)
    degrees = np.degrees(np.arctan2(edges[..., 1], edges[..., 0]))  # (N, 4)
    return np.abs((degrees + 45) % 90 - 45).mean(axis=1)


def join_records(parts: Sequence[Records]) -> Records:
    """Return the images of all parts, one part after another. They get new ids, since the parts' own would collide."""
    stores = [part.columns for part in parts]
    first_images = starts_of([len(store.sizes) for store in stores])[:-1].tolist()
    first_objects = starts_of([len(store.boxes) for store in stores])[:-1].tolist()

    source_ids = {}
    for first_image, store in zip(first_images, stores, strict=True):
        for image, ids in store.source_ids.items():
            source_ids[first_image + image] = ids
    columns = Columns(
        file_names=Texts.join([store.file_names for store in stores]),
        sizes=np.concatenate([store.sizes for store in stores]),
        boxes=np.concatenate([store.boxes for store in stores]),
        class_ids=np.concatenate([store.class_ids for store in stores]),
        crowd=np.concatenate([store.crowd for store in stores]),
        areas=np.concatenate([store.areas for store in stores]),
        has_mask=np.concatenate([store.has_mask for store in stores]),
        shapes=Shapes.join([store.shapes for store in stores]),
        source_ids=source_ids,
        ignored=np.concatenate([store.ignored for store in stores]),
        corners=_join_corners(stores),
        pixel_rule=stores[0].pixel_rule,
    )
    images = np.concatenate([part._images + first for part, first in zip(parts, first_images, strict=True)])
    objects = np.concatenate([part._objects + first for part, first in zip(parts, first_objects, strict=True)])
    counts = np.concatenate([part.object_counts for part in parts])
    return Records(columns, images, np.arange(1, len(images) + 1), objects, counts)


def _join_corners(stores: Sequence[Columns]) -> Floats | None:
    if all(store.corners is None for store in stores):
        return None
    parts = []
    for store in stores:
        if store.corners is None:
            parts.append(np.full((len(store.boxes), 4, 2), np.nan))
        else:
            parts.append(store.corners)
    return np.concatenate(parts)


def _join_starts(parts: Sequence[Indices]) -> Indices:
    return starts_of(np.concatenate([np.diff(starts) for starts in parts]))


@dataclass(frozen=True)
class Dataset:
    """Labels as read. `source` is an absolute path or a registered name, and `problems` is what reading found."""

    classes: list[str]
    splits: dict[str, Records]
    format: str
    source: str
    problems: list[Problem]
    options: DatasetOptions = DEFAULTS  # the caller's, over those that the name was registered with
    joined: tuple[str, ...] = ()  # the sources, if there are several; `source` then only describes them

    def __repr__(self) -> str:
        return f"<{self.format} dataset {self.source}: {len(self.classes):,} classes, {self.splits}>"
