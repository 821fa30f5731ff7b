"""Training augmentations. Each draws a View from an image's size alone, and renders the record through it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.random import Generator

from memdet.data.augmentation.base import BaseAugmentation, Flip
from memdet.data.augmentation.step_shape import Size
from memdet.data.augmentation.views import View
from memdet.structures import Sample

PATCH = 16
SIZE_STEP = 32  # RF-DETR has two windows of patches along each side
# DETR resizes the short side to 400, 500 or 600, and crops from 384 up to all of it.
CROP_BASES, SMALLEST_CROP = (400, 500, 600), 384
CROP_ASPECTS = (3 / 4, 1.0, 4 / 3)  # width over height, where a step has no one shape: a few, so that shapes recur


class Augmentation(Protocol):
    """`rng` is this image's own. `step_rng` starts in the same state for every image of a step."""

    def largest_output(self) -> tuple[int, int]:
        """Return a height and width that no output exceeds in area, nor, if turned to match, in either side."""

    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        """Return what a call with the same generators will show of an image of this size."""

    def __call__(
        self,
        record: Mapping[str, Any],
        *,
        rng: Generator,
        step_rng: Generator,
        masks: bool,
        partners: Sequence[Mapping[str, Any]] = (),
    ) -> Sample:
        """`partners` is given only to one that has a `mosaic`."""


@dataclass(frozen=True)
class ScaleJitter(BaseAugmentation):
    """ViTDet's large-scale jitter: resize the long side to `image_size` times a scale, and crop what exceeds it."""

    image_size: int
    min_scale: float = 0.1
    max_scale: float = 2.0
    horizontal_flip: Flip = "auto"
    vertical_flip: Flip = False
    color_jitter: float = 0.0  # brightness, contrast and saturation each change by up to this share
    keep_aspect: bool = False  # crop to the image's own shape at scale 1, not to a square
    boxes_from_masks: bool = False  # detectron2's recompute_boxes
    min_visible: float = 0.0  # drop objects with less than this share of their box in the crop

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(image_size=(PATCH, math.inf), min_scale=(0.001, math.inf), color_jitter=(0, 1))
        self.require(max_scale=(self.min_scale, 100), min_visible=(0, 1))

    def largest_output(self) -> tuple[int, int]:
        side = _scaled(self.image_size, min(self.max_scale, 1))
        return side, side

    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        fit = self.image_size / max(height, width)
        scale = fit * rng.uniform(self.min_scale, self.max_scale)
        largest = self.largest_output()[0]
        spans = []
        for side in (width, height):
            resized = _scaled(side, scale)
            kept = min(resized, largest, _scaled(side, fit) if self.keep_aspect else largest)
            start = int(rng.integers(resized - kept + 1))
            spans.append((start * side / resized, (start + kept) * side / resized, kept))
        (x0, x1, kept_width), (y0, y1, kept_height) = spans
        return View((x0, y0, x1, y1), kept_height, kept_width, *_draw_look(self, rng))

    def box_rules(self) -> tuple[bool, float]:
        return self.boxes_from_masks, self.min_visible

    def mosaic_size(self, view: View) -> tuple[int, int]:
        return self.largest_output()


@dataclass(frozen=True)
class ShortSideJitter(BaseAugmentation):
    """YOLOS's augmentation: flip, perhaps crop, and resize the short side, with `image_size` capping the long side.

    Only images of equal shape share a forward pass, so the short side and the proportions are drawn once a step.
    """

    side_step = PATCH

    image_size: int
    min_short: float = 0.36  # of image_size
    max_short: float = 0.6
    crop_probability: float = 0.5
    horizontal_flip: Flip = "auto"
    vertical_flip: Flip = False
    color_jitter: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(image_size=(PATCH, math.inf), min_short=(0.001, 1), color_jitter=(0, 1))
        self.require(max_short=(self.min_short, 1), crop_probability=(0, 1))

    def largest_output(self) -> tuple[int, int]:
        return self._patches(self.max_short * self.image_size) * PATCH, self._patches(self.image_size) * PATCH

    def _patches(self, pixels: float) -> int:
        return min(_scaled(pixels, 1 / PATCH), int(self.image_size) // PATCH)

    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        fewest, most = (self._patches(share * self.image_size) for share in (self.min_short, self.max_short))
        short = int(step_rng.integers(fewest, most + 1)) * PATCH
        step_shape = self.step_size(step_rng) if self.step_sizes else (1.0, float(step_rng.choice(CROP_ASPECTS)))
        if rng.random() < self.crop_probability:
            window, shape = _draw_crop(height, width, step_shape[1] / step_shape[0], rng), step_shape
        else:
            window, shape = (0, 0, width, height), (height, width)
        new_height, new_width = self._resized(shape, short)
        view = View(window, new_height, new_width, *_draw_look(self, rng))
        return self.within(view, self._resized(step_shape, short)) if self.step_sizes else view

    def _resized(self, shape: tuple[float, float], short: int) -> Size:
        scale = min(short / min(shape), self.image_size / max(shape))
        return self._patches(shape[0] * scale) * PATCH, self._patches(shape[1] * scale) * PATCH


@dataclass(frozen=True)
class SquareJitter(BaseAugmentation):
    """RF-DETR's augmentation: flip, perhaps crop a square, and stretch to a square whose side is drawn once a step."""

    side_step = SIZE_STEP

    image_size: int
    size_steps: int = 5  # the side lies up to so many steps of 32 pixels above or below image_size
    keep_aspect: bool = False  # images and crops keep the image's shape, and the side is their longer one
    crop_probability: float = 0.5
    horizontal_flip: Flip = "auto"
    vertical_flip: Flip = False
    color_jitter: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(image_size=(SIZE_STEP, math.inf), size_steps=(0, 100))
        self.require(crop_probability=(0, 1), color_jitter=(0, 1))

    def largest_output(self) -> tuple[int, int]:
        side = int(self.image_size // SIZE_STEP + self.size_steps) * SIZE_STEP
        return side, side

    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        middle = self.image_size // SIZE_STEP
        steps = int(step_rng.integers(max(middle - self.size_steps, min(middle, 2)), middle + self.size_steps + 1))
        shape = (height, width) if self.keep_aspect else (min(height, width),) * 2
        step_shape = self.step_size(step_rng) if self.step_sizes and self.keep_aspect else shape
        if rng.random() < self.crop_probability:
            window, shape = _draw_crop(height, width, step_shape[1] / step_shape[0], rng), step_shape
        else:
            window = 0, 0, width, height
        new_height, new_width = self._resized(shape, steps)
        view = View(window, new_height, new_width, *_draw_look(self, rng))
        return self.within(view, self._resized(step_shape, steps))

    def _resized(self, shape: Size, steps: int) -> Size:
        scale = steps / max(shape)
        return _scaled(shape[0], scale) * SIZE_STEP, _scaled(shape[1], scale) * SIZE_STEP


def _draw_crop(height: int, width: int, aspect: float, rng: Generator) -> tuple[float, float, float, float]:
    share = rng.uniform(SMALLEST_CROP / rng.choice(CROP_BASES), 1)
    crop_height = share * min(height, width / aspect)
    x0, y0 = rng.uniform(0, width - crop_height * aspect), rng.uniform(0, height - crop_height)
    return x0, y0, x0 + crop_height * aspect, y0 + crop_height


def _scaled(pixels: float, scale: float) -> int:
    return max(round(pixels * scale), 1)


def _draw_look(
    settings: ScaleJitter | ShortSideJitter | SquareJitter, rng: Generator
) -> tuple[bool, bool, tuple[float, ...]]:
    flip_x, flip_y = (rng.random(2) < 0.5).tolist()
    jitter = settings.color_jitter
    colors = tuple(rng.uniform(1 - jitter, 1 + jitter, 3).tolist()) if jitter else ()
    return flip_x and _is_on(settings.horizontal_flip), flip_y and _is_on(settings.vertical_flip), colors


def _is_on(flip: Flip) -> bool:
    return bool(flip) and not isinstance(flip, str)
