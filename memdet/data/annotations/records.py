"""Records in flat storage.

A list of dicts costs a kilobyte an object, and every forked process ends up with its own copy, because reading a
Python object writes to its reference count. Here a dataset is a few arrays, and a dict is built when it is asked for.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from memdet.data.images.levels import DEFAULT_RULE, PixelRule
from memdet.data.options import DEFAULTS, DatasetOptions
from memdet.data.problems import Problem

Record = dict[str, Any]
Indices = NDArray[np.int64]
XYXY_ABS, XYWH_ABS = 0, 1  # the values of detectron2's BoxMode
SPLITS = ("train", "val", "test")


def starts_of(lengths: Any) -> Indices:
    """Return where each of some consecutive pieces starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclass(frozen=True, eq=False)
class Texts:
    """Many strings in one buffer."""

    buffer: bytes
    starts: Indices

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        return cls(b"".join(encoded), starts_of([len(text) for text in encoded]))

    def __getitem__(self, index: int) -> str:
        return self.buffer[self.starts[index] : self.starts[index + 1]].decode("utf-8", "surrogatepass")


@dataclass(frozen=True, eq=False)
class Shapes:
    """Every object's polygons or compressed RLE."""

    coordinates: NDArray[np.float64]
    polygon_starts: Indices  # (polygons + 1,) into coordinates
    object_starts: Indices  # (objects + 1,) into polygons
    rles: Texts  # one per object; empty where it has none

    def segmentation(self, index: int, height: int, width: int) -> Any:
        first, last = self.object_starts[index : index + 2]
        if first == last:
            return {"size": [height, width], "counts": self.rles[index]}
        starts = self.polygon_starts
        return [self.coordinates[starts[at] : starts[at + 1]].tolist() for at in range(first, last)]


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
    boxes: NDArray[np.float64]  # (objects, 4)
    class_ids: Indices
    crowd: NDArray[np.bool_]
    areas: NDArray[np.float64]
    has_mask: NDArray[np.bool_]
    shapes: Shapes
    source_ids: Mapping[int, SourceIds]  # of the images that come from a COCO file
    ignored: NDArray[np.bool_]  # crowd regions that can be nothing else
    pixel_rule: PixelRule = DEFAULT_RULE


class Records(Sequence[Record]):
    """One split: a sequence of detectron2-style records, and the same facts as arrays over its images and objects."""

    def __init__(
        self, columns: Columns, images: Indices, image_ids: Indices, objects: Indices, counts: Indices
    ) -> None:
        self._columns, self._images, self._image_ids = columns, images, image_ids
        self._objects, self._starts = objects, starts_of(counts)  # grouped by image

    def __len__(self) -> int:
        return len(self._images)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Records": ...
    def __getitem__(self, index: int | slice) -> "Record | Records":
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        index = range(len(self))[index]
        (image, objects), rule = self.rows(index), self._columns.pixel_rule
        height, width = self._columns.sizes[image].tolist()
        return {
            "file_name": self.file_name(index),
            "image_id": int(self._image_ids[index]),
            "height": height,
            "width": width,
            "annotations": [self._annotation(at, height, width) for at in objects.tolist()],
            **({} if rule == DEFAULT_RULE else {"pixel_rule": rule}),  # so that whoever reads the image has it
        }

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
    def boxes(self) -> NDArray[np.float64]:
        return self._columns.boxes[self._objects]

    @property
    def class_ids(self) -> Indices:
        return self._columns.class_ids[self._objects]

    @property
    def crowd(self) -> NDArray[np.bool_]:
        return self._columns.crowd[self._objects]

    @property
    def ignored(self) -> NDArray[np.bool_]:
        return self._columns.ignored[self._objects]

    @property
    def has_mask(self) -> NDArray[np.bool_]:
        return self._columns.has_mask[self._objects]

    @property
    def has_area(self) -> NDArray[np.bool_]:
        boxes = self.boxes
        return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])

    @property
    def trainable(self) -> NDArray[np.bool_]:
        return self.has_area & ~self.crowd

    def select(self, images: Indices) -> "Records":
        """Return these images, in this order, without copying the storage."""
        counts = self.object_counts[images]
        objects = np.repeat(self._starts[images] - starts_of(counts)[:-1], counts) + np.arange(counts.sum())
        return Records(self._columns, self._images[images], self._image_ids[images], self._objects[objects], counts)

    def without_files(self, paths: Collection[str]) -> "Records":
        return self.select(np.flatnonzero([path not in paths for path in self.file_names])) if paths else self

    def with_objects(self, keep: NDArray[np.bool_]) -> "Records":
        counts = np.bincount(self.owners[keep], minlength=len(self))
        return Records(self._columns, self._images, self._image_ids, self._objects[keep], counts)

    def with_classes(self, new_ids: Indices) -> "Records":
        """Give class `i` the id `new_ids[i]`, and drop the objects for which that is negative."""
        columns = replace(self._columns, class_ids=new_ids[self._columns.class_ids])
        renumbered = Records(columns, self._images, self._image_ids, self._objects, self.object_counts)
        return renumbered.with_objects(renumbered.class_ids >= 0)

    def with_source_ids(self, ids: Sequence[SourceIds | None]) -> "Records":
        known = {image: entry for image, entry in zip(self._images.tolist(), ids, strict=True) if entry}
        return self.with_columns(source_ids=known)

    def with_columns(self, **changes: Any) -> "Records":
        columns = replace(self._columns, **changes)
        return Records(columns, self._images, self._image_ids, self._objects, self.object_counts)

    def with_ids(self, image_ids: Indices) -> "Records":
        return Records(self._columns, self._images, image_ids, self._objects, self.object_counts)


def join_records(parts: Sequence[Records]) -> Records:
    """Images are numbered anew, as the parts' ids would collide."""
    stores = [part._columns for part in parts]
    first_images = starts_of([len(store.sizes) for store in stores])[:-1].tolist()
    first_objects = starts_of([len(store.boxes) for store in stores])[:-1].tolist()

    def end_to_end(name: str, values: list[Any]) -> Any:
        if name == "pixel_rule":
            return values[0]
        if is_dataclass(values[0]):
            names = [field.name for field in fields(values[0])]
            kind: Any = type(values[0])
            return kind(*(end_to_end(name, [getattr(value, name) for value in values]) for name in names))
        if name == "source_ids":
            return {
                first + at: ids for first, each in zip(first_images, values, strict=True) for at, ids in each.items()
            }
        if name.endswith("starts"):
            return starts_of(np.concatenate(list(map(np.diff, values))))
        return b"".join(values) if name == "buffer" else np.concatenate(values)

    images = np.concatenate([part._images + first for part, first in zip(parts, first_images, strict=True)])
    objects = np.concatenate([part._objects + first for part, first in zip(parts, first_objects, strict=True)])
    counts = np.concatenate([part.object_counts for part in parts])
    return Records(end_to_end("", stores), images, np.arange(1, len(images) + 1), objects, counts)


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
