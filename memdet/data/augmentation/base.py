"""What every family's augmentation does with its view: mosaic, rotation, quarter turns and the user's transform."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from memdet.data.augmentation.custom import Extra
from memdet.data.augmentation.flips import NO_MIRRORS, Mirrors
from memdet.data.augmentation.geometry import Piece, joined, keeping, resized, rotated, turned
from memdet.data.augmentation.step_shape import Size, fitted_into
from memdet.data.augmentation.views import View, render
from memdet.errors import ConfigError
from memdet.structures import Sample

MOSAIC_IMAGES = 4
MOSAIC_CENTRE = (0.25, 0.75)  # where they meet, as shares of each side
# What a config of an earlier release may lack, with the defaults.
OPTIONAL_KEYS = {
    "mosaic": 0.0,
    "rotation": 0.0,
    "quarter_turns": False,
    "extra": None,
    "horizontal_flip": "auto",
    "vertical_flip": False,
    "horizontal_pairs": "auto",
    "vertical_pairs": "auto",
}
FILLED_BY_A_JOB = ("mirrors", "most_objects", "class_count", "step_sizes")

Flip = bool | str  # True, False or "auto". A job settles `auto` by the classes, and until then nothing is flipped.


@dataclass(frozen=True, kw_only=True)
class BaseAugmentation(ABC):
    side_step: ClassVar[int] = 1  # an output's sides are multiples of it

    mosaic: float = 0.0  # the share of the samples that join four images
    rotation: float = 0.0  # the largest angle either way, in degrees
    quarter_turns: bool = False
    extra: Any = None
    horizontal_pairs: Any = "auto"  # the classes that a flip exchanges, by name
    vertical_pairs: Any = "auto"
    # Not settings: a job fills them in from its data.
    mirrors: Mirrors = NO_MIRRORS  # those pairs, by index
    most_objects: int | None = None  # this and the next are limits on what `extra` returns
    class_count: int | None = None
    # The Sizes of typical images. If there are any, a step has the proportions of one of them.
    step_sizes: tuple[Any, ...] = ()  # omegaconf 2.3 cannot hold a dataclass with nested tuples

    def __post_init__(self) -> None:
        self.require(mosaic=(0, 1), rotation=(0, 180), quarter_turns=(0, 1))
        _ = self._extra  # what is no transform is refused at once

    def require(self, **ranges: tuple[float, float]) -> None:
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise ConfigError(f"The augmentation's {name} is {value!r}, but must be {allowed}.")

    @abstractmethod
    def largest_output(self) -> tuple[int, int]: ...

    @abstractmethod
    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View: ...

    def box_rules(self) -> tuple[bool, float]:
        """Return whether boxes are fitted to the masks, and the share of an object that must show."""
        return False, 0.0

    def mosaic_size(self, view: View) -> tuple[int, int]:
        return view.canvas or (view.height, view.width)

    def step_size(self, step_rng: Generator) -> Size:
        """Draw the size of the image whose proportions this step has."""
        return self.step_sizes[step_rng.integers(len(self.step_sizes))]

    def within(self, view: View, canvas: Size) -> View:
        """Fit a view of other proportions onto the step's canvas, if it fills enough of that."""
        fitted = fitted_into((view.height, view.width), canvas, self.side_step)
        if fitted is None:
            return view
        return replace(view, height=fitted[0], width=fitted[1], canvas=None if fitted == canvas else canvas)

    def __call__(
        self,
        record: Mapping[str, Any],
        *,
        rng: Generator,
        step_rng: Generator,
        masks: bool,
        partners: Sequence[Mapping[str, Any]] = (),
    ) -> Sample:
        """With three `partners`, make a mosaic."""
        from_masks, min_visible = self.box_rules()
        with_masks = masks or from_masks or bool(self.rotation)

        def draw(record: Mapping[str, Any], view: View) -> Sample:
            record, view = self.mirrors.apply(record, view)
            return render(record, view, masks=with_masks, boxes_from_masks=from_masks, min_visible=min_visible)

        view = self.view(record["height"], record["width"], rng, step_rng)
        if partners:
            views = [view, *(self.view(other["height"], other["width"], rng, rng) for other in partners)]
            sample = _mosaic(draw, [record, *partners], views, self.mosaic_size(view), rng)
        else:
            sample = draw(record, view)
        if self.rotation:
            sample = rotated(sample, rng.uniform(-self.rotation, self.rotation), min_visible)
        if view.canvas and not partners:
            sample = joined([Piece(sample)], view.canvas)
        if not (masks or from_masks):
            sample = _without_masks(sample)
        # Upright or on its side is the same for a whole step, whose images thus still share their shapes.
        for _ in range(step_rng.integers(2) + 2 * rng.integers(2) if self.quarter_turns else 0):
            sample = turned(sample)
        if self.extra is not None:
            sample = self._within_plan(self._extra(sample, rng, self.class_count), rng)
            if from_masks:
                for box, mask in zip(sample.instances.boxes, sample.instances.masks or (), strict=False):
                    box[:] = mask.box if mask else box
        return sample if masks else _without_masks(sample)

    @cached_property
    def _extra(self) -> Extra:
        return Extra(self.extra)

    def _within_plan(self, sample: Sample, rng: Generator) -> Sample:
        """Shrink an image that `extra` made too large, and ignore objects beyond the most that were planned for."""
        shape, step = sample.image.shape[1:], self.side_step
        scale = min(1, *np.divide(sorted(self.largest_output()), sorted(shape)).tolist())
        sample = resized(sample, tuple(max(round(side * scale / step), 1) * step for side in shape))
        if self.most_objects is None or len(sample.instances) <= self.most_objects:
            return sample
        ignored = sample.instances.boxes[:0] if sample.ignored is None else sample.ignored
        return keeping(replace(sample, ignored=ignored), rng.permutation(len(sample.instances)) < self.most_objects)


def _without_masks(sample: Sample) -> Sample:
    return replace(sample, instances=replace(sample.instances, masks=None))


def images_in_a_sample(augmentation: object) -> int:
    return MOSAIC_IMAGES if getattr(augmentation, "mosaic", 0) else 1


def mosaic_partners(augmentation: object, rng: Generator, choices: int) -> list[int]:
    """Return which of so many images, or tiles, join a sample: none unless it is drawn to be a mosaic."""
    is_mosaic = rng.random() < getattr(augmentation, "mosaic", 0)
    return rng.integers(choices, size=MOSAIC_IMAGES - 1).tolist() if is_mosaic else []


def _mosaic(
    draw: Callable[[Mapping[str, Any], View], Sample],
    records: Sequence[Mapping[str, Any]],
    views: Sequence[View],
    size: tuple[int, int],
    rng: Generator,
) -> Sample:
    """Fill the four corners around a random point, each with a part of one view, at that view's scale."""
    height, width = size
    y, x = (round(side * rng.uniform(*MOSAIC_CENTRE)) for side in size)
    pieces = []
    for record, view, corner in zip(records, views, rng.permutation(MOSAIC_IMAGES).tolist(), strict=True):
        is_below, is_right = divmod(corner, 2)
        whole = np.array([view.width, view.height])
        kept = np.minimum(whole, (width - x if is_right else x, height - y if is_below else y))
        start, (columns, rows) = rng.integers(whole - kept + 1), kept.tolist()
        window = tuple((np.array([start, start + kept]) / view.scale + view.window[:2]).ravel().tolist())
        if rows and columns:
            piece = draw(record, replace(view, window=window, height=rows, width=columns))
            pieces.append(Piece(piece, x if is_right else x - columns, y if is_below else y - rows))
    return joined(pieces, size)
