"""The one container for an image's objects, from the loader to the score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from memdet.structures.affine import Affine, hull
from memdet.structures.arrays import Array, Size, concatenate, convert_like, to_numpy
from memdet.structures.crops import MaskCrop
from memdet.structures.masks import CropMasks, Masks


@dataclass(frozen=True)
class Instances:
    """The N objects of one image, labelled or detected, in NumPy arrays or in tensors.

    Coordinates are pixels of that image. Row i of every field belongs to object i, and the methods keep it so:

        found = Instances(boxes=boxes, classes=classes, scores=scores)
        cats = found[found.classes == 0]

    A new field with a row for each object needs no more than its line below, and if it holds coordinates, a line in
    `transform`.
    """

    boxes: Array  # (N, 4) x0, y0, x1, y1
    classes: Array  # (N,) int64
    scores: Array = None  # (N,) from 0 to 1. Detections have them, and labels do not.
    masks: Masks | None = None
    corners: Array = None  # (N, 4, 2) of oriented boxes, in order round each. `boxes` is then their upright hull.
    _: KW_ONLY
    crowd: Array = None  # (N,) bool, for scoring: regions in which a detection is neither right nor wrong
    areas: Array = None  # (N,) in pixels, for scoring by size
    # () bool, for the whole image. A threshold drops NaN without a trace, so a model that has one says False here if
    # it met any. As a tensor, this reaches the host in the same copy as the detections.
    finite: Array = None

    def __post_init__(self) -> None:
        if self.masks is not None and not isinstance(self.masks, Masks):
            raise TypeError(
                f"The masks are a {type(self.masks).__name__}, which does not say what they span. Give "
                "memdet.BoxMasks(probabilities) if each spans its box, or memdet.ImageMasks(logits) if the image."
            )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> Instances:
        """Return the objects that a slice, a boolean array, an array of indices or one index picks."""
        if isinstance(index, Integral) or getattr(index, "ndim", None) == 0:
            index = [int(index)]
        picked: dict[str, Any] = {}
        for name, column in self.columns().items():
            if isinstance(column, Masks):
                picked[name] = column.select(index)
            else:
                picked[name] = column[index]
        return replace(self, **picked)

    @property
    def mask_crops(self) -> Sequence[MaskCrop | None]:
        """The masks of a training sample, one for each object, or an empty sequence if it has no masks."""
        if self.masks is None:
            return ()
        if not isinstance(self.masks, CropMasks):
            raise TypeError(f"These masks are {type(self.masks).__name__}, and not crops.")
        return self.masks

    def columns(self) -> dict[str, Any]:
        """Return, by name, the fields that are present and have a row for each object."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "finite"}
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def cat(cls, parts: Sequence[Instances]) -> Instances:
        """Join the objects of one or more parts, which must have the same fields."""
        tables = [part.columns() for part in parts]
        if len({tuple(table) for table in tables}) != 1:
            raise ValueError(f"Instances.cat needs parts with the same fields, and got {[list(t) for t in tables]}.")
        joined: dict[str, Any] = {}
        for name, first in tables[0].items():
            columns = [table[name] for table in tables]
            if isinstance(first, Masks):
                joined[name] = first.cat(columns)
            else:
                joined[name] = concatenate(columns)
        flags = [part.finite[None] for part in parts if part.finite is not None]
        if flags:
            joined["finite"] = concatenate(flags).all()
        return cls(**joined)

    def map_arrays(self, function: Callable[[Array], Array]) -> Instances:
        """Apply a function to each array or tensor, always in the same order."""
        mapped: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Masks):
                mapped[field.name] = value.map_arrays(function)
            elif value is not None:
                mapped[field.name] = function(value)
        return replace(self, **mapped)

    def arrays(self) -> list[Array]:
        """Return each array or tensor, in the order of `map_arrays`."""
        found: list[Array] = []

        def collect(array: Array) -> Array:
            found.append(array)
            return array

        self.map_arrays(collect)
        return found

    def to(self, device: Any) -> Instances:
        """Return the objects as tensors on a device."""
        import torch

        return self.map_arrays(lambda array: torch.as_tensor(array, device=device))

    def numpy(self) -> Instances:
        """Return the objects as NumPy arrays."""
        return self.map_arrays(to_numpy)

    def in_float32(self) -> Instances:
        """Return NumPy arrays in which all fractional numbers are float32."""

        def convert(array: Array) -> Array:
            if np.issubdtype(array.dtype, np.floating):
                return array.astype(np.float32, copy=False)
            return array

        return self.numpy().map_arrays(convert)

    def above(self, threshold: float) -> Instances:
        """Return the detections that score at least `threshold`."""
        # In float32 the threshold itself would be rounded, and let a slightly lower score pass.
        passing = to_numpy(self.scores).astype(np.float64) >= threshold
        return self[passing]

    def has_area(self, least_side: float = 0.0) -> Array:
        """Return which boxes are wider and higher than `least_side`, (N,). A box that holds NaN is not."""
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        return (sides > least_side).all(1)

    def is_finite(self) -> bool:
        """Whether the model gave neither NaN nor infinity, also in what it dropped. This reads from the device."""
        if self.finite is not None and not self.finite:
            return False
        return all(np.isfinite(to_numpy(array)).all() for array in self.arrays())

    def transform(self, affine: Affine, size: Size | None = None) -> Instances:
        """Move the objects as their image is moved. Given the `size` of the new image, also `clip` them to it.

        Under a rotation an upright box grows to enclose its own corners, whereas an oriented box turns.
        """
        moved: dict[str, Any] = {}
        if self.corners is None:
            boxes = affine.move_boxes(to_numpy(self.boxes))
        else:
            corners = affine(to_numpy(self.corners))
            moved["corners"] = convert_like(corners, self.corners)
            boxes = hull(corners)
        moved["boxes"] = convert_like(boxes, self.boxes)
        if self.masks is not None:
            moved["masks"] = self.masks.transform(affine, size)
        if self.areas is not None:
            moved["areas"] = self.areas * abs(np.linalg.det(affine.matrix))
        result = replace(self, **moved)
        if size is None:
            return result
        return result.clip(size)

    def clip(self, size: Size) -> Instances:
        """Cut boxes and masks at the edges of an image of this size. Objects outside it stay, with empty boxes.

        An oriented box keeps its corners, which may lie outside the image.
        """
        height, width = size
        boxes = to_numpy(self.boxes).clip(0, (width, height, width, height))
        clipped = replace(self, boxes=convert_like(boxes, self.boxes))
        if self.masks is None:
            return clipped
        return replace(clipped, masks=self.masks.clip(size))
