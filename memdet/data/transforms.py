"""Each family's training augmentation.

An augmentation first draws a View, which is a crop, a size and flips, from the image's size alone. Only then is the
image read, and rendered through that view. Runs store these classes by their module and name, so they must stay here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

from numpy.random import Generator
from pydantic import Field, PositiveInt

from memdet.data.augmentation.base import KEY_PREFIX, BaseAugmentation, Flip
from memdet.data.augmentation.views import View
from memdet.errors import ConfigError
from memdet.structures import Sample, Size
from memdet.validation import Probability

PATCH = 16
# DETR resizes the short side to 400, 500 or 600, and crops from 384 up to all of it.
CROP_BASES = (400, 500, 600)
SMALLEST_CROP = 384
CROP_ASPECTS = (3 / 4, 1.0, 4 / 3)  # width over height, where a step has no one shape: a few, so that shapes recur

Window = tuple[float, float, float, float]  # x0, y0, x1, y1
Shape = tuple[float, float]  # a height and a width of which only the proportions matter

ImageSize = Annotated[int | float, Field(ge=PATCH, description=f"a number of at least {PATCH}")]
Scale = Annotated[float, Field(ge=0.001, le=100)]
Share = Annotated[float, Field(ge=0.001, le=1)]


class Augmentation(Protocol):
    """What the loader needs. `rng` is this image's own, and `step_rng` starts alike for every image of a step."""

    def largest_output(self) -> Size:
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
        """Return a sample of NumPy arrays. `partners` is given only to an augmentation that has a `mosaic`."""


@dataclass(frozen=True)
class ScaleJitter(BaseAugmentation):
    """ViTDet's large-scale jitter: resize the long side to `image_size` times a scale, and crop what exceeds it."""

    image_size: ImageSize
    min_scale: Scale = 0.1
    max_scale: Scale = 2.0
    horizontal_flip: Flip = "auto"
    vertical_flip: Flip = False
    color_jitter: Probability = 0.0  # brightness, contrast and saturation each change by up to this share
    keep_aspect: bool = False  # crop to the image's own shape at scale 1, not to a square
    boxes_from_masks: bool = False  # detectron2's recompute_boxes
    min_visible: Probability = 0.0  # drop objects with less than this share of their box in the crop

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_in_order(self, "min_scale", "max_scale")

    def largest_output(self) -> Size:
        side = _scaled(self.image_size, min(self.max_scale, 1))
        return side, side

    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        fit = self.image_size / max(height, width)
        scale = fit * rng.uniform(self.min_scale, self.max_scale)
        across = self._draw_span(width, scale, fit, rng)
        down = self._draw_span(height, scale, fit, rng)
        window = across.start, down.start, across.end, down.end
        return _draw_view(self, window, (down.pixels, across.pixels), rng)

    def box_rules(self) -> tuple[bool, float]:
        return self.boxes_from_masks, self.min_visible

    def mosaic_size(self, view: View) -> Size:
        return self.largest_output()

    def _draw_span(self, side: int, scale: float, fit: float, rng: Generator) -> "_Span":
        """Draw the part of one side that the crop keeps."""
        resized = _scaled(side, scale)
        kept = min(resized, self.largest_output()[0])
        if self.keep_aspect:
            kept = min(kept, _scaled(side, fit))
        start = int(rng.integers(resized - kept + 1))
        return _Span(start * side / resized, (start + kept) * side / resized, kept)


@dataclass(frozen=True)
class ShortSideJitter(BaseAugmentation):
    """DETR's and YOLOS's augmentation: perhaps crop, and resize the short side. `image_size` caps the long side.

    Only images of equal shape share a forward pass, so the short side and the proportions are drawn once a step.
    """

    image_size: ImageSize
    min_short: Share = 0.36  # of image_size
    max_short: Share = 0.6
    crop_probability: Probability = 0.5
    horizontal_flip: Flip = "auto"
    vertical_flip: Flip = False
    color_jitter: Probability = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_in_order(self, "min_short", "max_short")

    @property
    def side_step(self) -> int:
        return PATCH

    def largest_output(self) -> Size:
        return self._patches(self.max_short * self.image_size) * PATCH, self._patches(self.image_size) * PATCH

    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        fewest_patches = self._patches(self.min_short * self.image_size)
        most_patches = self._patches(self.max_short * self.image_size)
        short_side = int(step_rng.integers(fewest_patches, most_patches + 1)) * PATCH
        step_shape: Shape
        if self.step_sizes:
            step_shape = self.step_size(step_rng)
        else:
            step_shape = 1.0, float(step_rng.choice(CROP_ASPECTS))

        if rng.random() < self.crop_probability:
            window = _draw_crop(height, width, step_shape, rng)
            shape = step_shape
        else:
            window = 0, 0, width, height
            shape = height, width
        view = _draw_view(self, window, self._resized(shape, short_side), rng)
        if not self.step_sizes:
            return view
        return self.within(view, self._resized(step_shape, short_side))

    def _patches(self, pixels: float) -> int:
        """Return the nearest number of whole patches, within `image_size`."""
        return min(_scaled(pixels, 1 / PATCH), int(self.image_size) // PATCH)

    def _resized(self, shape: Shape, short_side: int) -> Size:
        scale = min(short_side / min(shape), self.image_size / max(shape))
        return self._patches(shape[0] * scale) * PATCH, self._patches(shape[1] * scale) * PATCH


@dataclass(frozen=True)
class SquareJitter(BaseAugmentation):
    """RF-DETR's augmentation: perhaps crop a square, and stretch to a square whose side is drawn once a step."""

    image_size: ImageSize
    # The side lies up to so many steps of size_step pixels above or below image_size.
    size_steps: Annotated[int, Field(ge=0, le=100)] = 5
    keep_aspect: bool = False  # images and crops keep the image's shape, and the side is their longer one
    crop_probability: Probability = 0.5
    horizontal_flip: Flip = "auto"
    vertical_flip: Flip = False
    color_jitter: Probability = 0.0
    size_step: PositiveInt = 32  # RF-DETR needs whole patches in each of the windows along a side

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_in_order(self, "size_step", "image_size")

    @property
    def side_step(self) -> int:
        return self.size_step

    def largest_output(self) -> Size:
        side = int(self.image_size // self.size_step + self.size_steps) * self.size_step
        return side, side

    def view(self, height: int, width: int, rng: Generator, step_rng: Generator) -> View:
        middle = int(self.image_size // self.size_step)
        fewest = max(middle - self.size_steps, min(middle, 2))
        steps = int(step_rng.integers(fewest, middle + self.size_steps + 1))

        shape = height, width
        if not self.keep_aspect:
            shape = min(shape), min(shape)
        step_shape = shape
        if self.step_sizes and self.keep_aspect:
            step_shape = self.step_size(step_rng)

        if rng.random() < self.crop_probability:
            window = _draw_crop(height, width, step_shape, rng)
            shape = step_shape
        else:
            window = 0, 0, width, height
        view = _draw_view(self, window, self._resized(shape, steps), rng)
        return self.within(view, self._resized(step_shape, steps))

    def _resized(self, shape: Size, steps: int) -> Size:
        """Return the size of these proportions whose longer side is so many steps long."""
        scale = steps / max(shape)
        return _scaled(shape[0], scale) * self.size_step, _scaled(shape[1], scale) * self.size_step


class _Span(NamedTuple):
    start: float  # in the labels' pixels
    end: float
    pixels: int  # its length in the view


def _draw_crop(height: int, width: int, shape: Shape, rng: Generator) -> Window:
    """Draw a window with the proportions of `shape`, as large a share of the image as DETR's crops are."""
    aspect = shape[1] / shape[0]
    share = rng.uniform(SMALLEST_CROP / rng.choice(CROP_BASES), 1)
    crop_height = share * min(height, width / aspect)
    crop_width = crop_height * aspect
    x0 = rng.uniform(0, width - crop_width)
    y0 = rng.uniform(0, height - crop_height)
    return x0, y0, x0 + crop_width, y0 + crop_height


def _draw_view(
    settings: ScaleJitter | ShortSideJitter | SquareJitter, window: Window, size: Size, rng: Generator
) -> View:
    """Complete a view with its flips and colours."""
    # Both flips are drawn even if they are off, so that turning one on changes no other draw.
    heads_x, heads_y = (rng.random(2) < 0.5).tolist()
    flip_x = heads_x and settings.horizontal_flip is True
    flip_y = heads_y and settings.vertical_flip is True
    colors: tuple[float, ...] = ()
    if settings.color_jitter:
        colors = tuple(rng.uniform(1 - settings.color_jitter, 1 + settings.color_jitter, 3).tolist())
    return View(window, *size, flip_x, flip_y, colors)


def _scaled(pixels: float, scale: float) -> int:
    return max(round(pixels * scale), 1)


def _require_in_order(settings: BaseAugmentation, low_name: str, high_name: str) -> None:
    low, high = getattr(settings, low_name), getattr(settings, high_name)
    if high < low:
        raise ConfigError(f"{KEY_PREFIX}{high_name} is {high}, but must be at least {low_name}, which is {low}.")
