"""What every family's augmentation does with its view: mosaic, rotation, quarter turns and the user's transform."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.random import Generator
from pydantic import Field

from memdet.data.augmentation.custom import Extra
from memdet.data.augmentation.flips import NO_MIRRORS, Mirrors
from memdet.data.augmentation.geometry import Piece, joined, keeping, resized, rotated, turned
from memdet.data.augmentation.step_shape import fitted_into
from memdet.data.augmentation.views import View, render
from memdet.structures import CropMasks, Sample, Size
from memdet.validation import Probability, check_fields

KEY_PREFIX = "dataloader.train.augmentation."
MOSAIC_IMAGES = 4
MOSAIC_CENTRE = (0.25, 0.75)  # the range in which they meet, as shares of each side
# The keys that a config may leave out, with their defaults.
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
FILLED_BY_A_JOB = ("mirrors", "most_objects", "class_count", "step_sizes", "oriented")

# A job settles `auto` by the classes, and until then nothing is flipped.
# It is no Literal, because omegaconf 2.3 cannot hold a dataclass that has one.
Flip = bool | Annotated[str, Field(pattern="^auto$", description="auto")]
Record = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class BaseAugmentation(ABC):
    """The options that all families share. A subclass says only how an image is cropped and resized, in `view`.

    `rng` is always an image's own generator. `step_rng` starts in the same state for every image of a step, so what is
    drawn from it is the same for all of them.
    """

    mosaic: Probability = 0.0  # the share of the samples that join four images
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0  # the largest angle either way, in degrees
    quarter_turns: bool = False
    extra: Any = None  # the user's own transform
    horizontal_pairs: Any = "auto"  # the classes that a flip exchanges, by name
    vertical_pairs: Any = "auto"

    # The rest are not settings: a job fills them in from its data and its model.
    mirrors: Mirrors = NO_MIRRORS  # those pairs, by index
    most_objects: int | None = None  # this and the next are limits on what `extra` returns
    class_count: int | None = None
    # The Sizes of typical images. If there are any, each step has the proportions of one of them.
    step_sizes: tuple[Any, ...] = ()  # omegaconf 2.3 cannot hold a dataclass with nested tuples
    oriented: bool = False  # whether samples get `corners`

    def __post_init__(self) -> None:
        check_fields(self, KEY_PREFIX)
        _ = self._extra  # so that what is no transform is refused at once

    @property
    def side_step(self) -> int:
        """An output's sides are multiples of this."""
        return 1

    @abstractmethod
    def largest_output(self) -> Size:
        """Return a height and width that no output exceeds in area, nor, if turned to match, in either side."""

    @abstractmethod
    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        """Draw what is shown of an image of this size."""

    def box_rules(self) -> tuple[bool, float]:
        """Return whether upright boxes are fitted to the masks, and the share of an object that must show."""
        return False, 0.0

    def mosaic_size(self, view: View) -> Size:
        return view.canvas or view.size

    def step_size(self, step_rng: Generator) -> Size:
        """Draw the size of the image whose proportions this step has."""
        return self.step_sizes[step_rng.integers(len(self.step_sizes))]

    def within(self, view: View, canvas: Size) -> View:
        """Fit a view of other proportions onto the step's canvas, if it fills enough of that."""
        fitted = fitted_into(view.size, canvas, self.side_step)
        if fitted is None:
            return view
        height, width = fitted
        needs_padding = fitted != canvas
        return replace(view, height=height, width=width, canvas=canvas if needs_padding else None)

    def __call__(
        self, record: Record, *, rng: Generator, step_rng: Generator, masks: bool, partners: Sequence[Record] = ()
    ) -> Sample:
        """Return an augmented sample of NumPy arrays. With three `partners`, it is a mosaic of the four images."""
        # Upright boxes are fitted to the masks under a rotation, even if the model is not taught the masks.
        keeps_masks = masks or self._boxes_from_masks
        renders_masks = keeps_masks or (bool(self.rotation) and not self.oriented)

        view = self.view(record["height"], record["width"], rng, step_rng)
        if partners:
            sample = self._mosaic(record, view, partners, renders_masks, rng)
        else:
            sample = self._render(record, view, renders_masks)
        if self.rotation:
            _, min_visible = self.box_rules()
            sample = rotated(sample, rng.uniform(-self.rotation, self.rotation), min_visible)
        if view.canvas and not partners:
            sample = joined([Piece(sample)], view.canvas)
        if not keeps_masks:
            sample = _without_masks(sample)
        if self.quarter_turns:
            sideways = step_rng.integers(2)  # shared by the step, so that its images keep one shape
            upside_down = rng.integers(2)
            for _ in range(sideways + 2 * upside_down):
                sample = turned(sample)
        if self.extra is not None:
            sample = self._apply_extra(sample, rng)
        if not masks:
            sample = _without_masks(sample)
        return sample

    @property
    def _boxes_from_masks(self) -> bool:
        """An oriented box's `boxes` are always its hull."""
        from_masks, _ = self.box_rules()
        return from_masks and not self.oriented

    @cached_property
    def _extra(self) -> Extra:
        return Extra(self.extra)

    def _render(self, record: Record, view: View, masks: bool) -> Sample:
        record, view = self.mirrors.apply(record, view)
        _, min_visible = self.box_rules()
        return render(
            record,
            view,
            masks=masks,
            boxes_from_masks=self._boxes_from_masks,
            min_visible=min_visible,
            oriented=self.oriented,
        )

    def _mosaic(
        self, first: Record, first_view: View, partners: Sequence[Record], masks: bool, rng: Generator
    ) -> Sample:
        """Fill the four quarters around a random point, each with a part of one image's view, at that view's scale."""
        records = [first, *partners]
        views = [first_view, *(self.view(other["height"], other["width"], rng, rng) for other in partners)]
        height, width = self.mosaic_size(first_view)
        centre_y = round(height * rng.uniform(*MOSAIC_CENTRE))
        centre_x = round(width * rng.uniform(*MOSAIC_CENTRE))
        quarters = rng.permutation(MOSAIC_IMAGES).tolist()

        pieces = []
        for record, view, quarter in zip(records, views, quarters, strict=True):
            is_below, is_right = divmod(quarter, 2)
            room_x = width - centre_x if is_right else centre_x
            room_y = height - centre_y if is_below else centre_y
            part = _random_part(view, room_x, room_y, rng)
            if not part.height or not part.width:
                continue
            left = centre_x if is_right else centre_x - part.width
            top = centre_y if is_below else centre_y - part.height
            pieces.append(Piece(self._render(record, part, masks), left, top))
        return joined(pieces, (height, width))

    def _apply_extra(self, sample: Sample, rng: Generator) -> Sample:
        """Run the user's transform, and bring its result back within what memory was planned for."""
        sample = self._extra(sample, rng, self.class_count)
        sample = resized(sample, self._planned_size(sample.size))

        count = len(sample.instances)
        if self.most_objects is not None and count > self.most_objects:
            if sample.ignored is None:  # so that the objects left out become ignored regions, and not background
                sample = replace(sample, ignored=sample.instances.boxes[:0])
            sample = keeping(sample, rng.permutation(count) < self.most_objects)

        instances = sample.instances
        if self._boxes_from_masks and isinstance(instances.masks, CropMasks):
            for index, mask in enumerate(instances.masks):
                if mask is not None:
                    instances.boxes[index] = mask.box
        return sample

    def _planned_size(self, size: Size) -> Size:
        """Shrink a size until it fits the largest output, either way up, and round its sides as the family needs."""
        short_limit, long_limit = sorted(self.largest_output())
        scale = min(1, short_limit / min(size), long_limit / max(size))
        height, width = (max(round(side * scale / self.side_step), 1) * self.side_step for side in size)
        return height, width


def images_in_a_sample(augmentation: object) -> int:
    """Return the most images whose objects one sample can hold."""
    return MOSAIC_IMAGES if getattr(augmentation, "mosaic", 0) else 1


def mosaic_partners(augmentation: object, rng: Generator, choices: int) -> list[int]:
    """Return which of so many images, or tiles, join a sample. None do unless it is drawn to be a mosaic."""
    is_mosaic = rng.random() < getattr(augmentation, "mosaic", 0)
    if not is_mosaic:
        return []
    return rng.integers(choices, size=MOSAIC_IMAGES - 1).tolist()


def _random_part(view: View, most_width: int, most_height: int, rng: Generator) -> View:
    """Return a random part of a view, at the same scale, that is no larger than this."""
    whole = np.array([view.width, view.height])
    kept = np.minimum(whole, (most_width, most_height))
    start = rng.integers(whole - kept + 1)
    window = np.array([start, start + kept]) / view.scale + view.window[:2]  # (2, 2) in the labels' pixels
    width, height = kept.tolist()
    return replace(view, window=tuple(window.ravel().tolist()), height=height, width=width)


def _without_masks(sample: Sample) -> Sample:
    return replace(sample, instances=replace(sample.instances, masks=None))
