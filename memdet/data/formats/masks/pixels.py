"""Decoding one mask into a value for each pixel, cleaned of what saving or resizing has added."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.formats.shared.text import unreadable
from memdet.data.images.decoding import ImageError, opened
from memdet.data.problems import LabelError

Values = NDArray[np.integer[Any]]  # (height, width)
# What the values are: greys of 8 bits, numbers of more bits, indices into a palette, or colours.
Kind = Literal["grey", "deep", "palette", "colour"]

# A colour is one number, 0xRRGGBB.
BLACK = 0x000000
WHITE = 0xFFFFFF
GREY_STEP = 0x010101

FILES_SAMPLED = 5
LEAST_FLAT_SHARE = 0.7  # of a mask's pixels, which equal their left neighbour
MOST_GREY_SHARE = 0.15  # of a black and white picture's pixels, which JPEG or resizing has left grey
BLEND_PIXELS = 3  # how far resizing smears an edge
MANY_COLOURS = 8  # in a mask with more, some may be blends of others


@dataclass(frozen=True)
class MaskValues:
    """A summary of a mask: which values it holds, without its pixels."""

    counts: dict[int, int]  # the number of pixels, by value
    colours: dict[int, int]  # by value; empty for a mask of over 8 bits
    kind: Kind


def looks_like_masks(paths: Sequence[str], strictly: bool) -> bool:
    """Judge by a few of the files. `strictly`, they must also have one channel, and one must not be blank."""
    step = max(len(paths) // FILES_SAMPLED, 1)
    verdicts = []
    one_shows_something = False
    for path in paths[::step][:FILES_SAMPLED]:
        try:
            with opened(path) as picture:
                pixels = np.asarray(picture).reshape(picture.height, picture.width, -1)  # (height, width, channels)
                is_flat = _is_flat(picture, pixels)
        except ImageError:
            continue
        verdicts.append(is_flat and (pixels.shape[2] == 1 or not strictly))
        one_shows_something |= bool(pixels.min() != pixels.max())
    return sum(verdicts) > len(verdicts) / 2 and (one_shows_something or not strictly)


def read_mask(path: str) -> tuple[Values, MaskValues]:
    """Return a mask's value at each pixel, and a summary of them."""
    try:
        with opened(path) as picture:
            values, kind = _decoded(picture)
            palette = picture.getpalette() or []
            is_jpeg = picture.format == "JPEG"
    except ImageError as error:
        raise unreadable(error.cause) from None

    counts = _counts(values)
    if is_jpeg or (kind == "grey" and _has_soft_edges(values, counts)):
        values = _in_black_and_white(values, kind)
        kind = "grey"
        counts = _counts(values)
    elif kind == "colour" and len(counts) > MANY_COLOURS:
        values = _without_blends(values, len(counts))
        counts = _counts(values)

    colours = {}
    if kind != "deep":
        colours = {value: _colour_of(value, kind, palette) for value in counts}
    return values, MaskValues(counts, colours, kind)


def packed(colour: Sequence[int]) -> int:
    """Return red, green and blue as one number."""
    return int.from_bytes(bytes(colour), "big")


def _colour_of(value: int, kind: Kind, palette: list[int]) -> int:
    if kind == "palette":
        return packed(palette[3 * value : 3 * value + 3])
    if kind == "grey":
        return value * GREY_STEP
    return value


def _is_flat(picture: Image.Image, pixels: NDArray[Any]) -> bool:
    """Whether a picture has the large areas of one value that a mask has."""
    if picture.format == "JPEG":
        return _is_black_and_white(np.asarray(picture.convert("L")))
    equals_left_neighbour = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
    return bool(equals_left_neighbour.sum() >= LEAST_FLAT_SHARE * equals_left_neighbour.size)


def _decoded(picture: Image.Image) -> tuple[Values, Kind]:
    if picture.mode == "P":
        return np.asarray(picture), "palette"
    if picture.mode in ("1", "L"):
        return np.asarray(picture.convert("L")), "grey"
    if picture.mode == "F" or picture.mode.startswith("I"):
        values = np.asarray(picture)
        if picture.mode == "F" and not (np.isfinite(values) & (values == values.round())).all():
            raise ImageError("", "the mask has values that are not whole numbers.")
        return values.astype(np.int32), "deep"

    pixels = np.asarray(picture.convert("RGBA"))  # (height, width, 4)
    red, green, blue, alpha = np.moveaxis(pixels, 2, 0)
    is_shown = alpha >= 128
    is_black_on_clear = not is_shown.all() and not pixels[is_shown, :3].any()
    if is_black_on_clear:
        return is_shown * np.uint8(255), "grey"
    if (red == green).all() and (red == blue).all():
        return red * is_shown, "grey"
    colours = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return colours * is_shown, "colour"


def _counts(values: Values) -> dict[int, int]:
    """Count the pixels of each value by its runs, of which a mask has far fewer than it has pixels."""
    flat = values.ravel()
    run_starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    run_lengths = np.diff(run_starts, append=flat.size)
    distinct, value_of_run = np.unique(flat[run_starts], return_inverse=True)
    totals = np.bincount(value_of_run, weights=run_lengths)
    return dict(zip(distinct.tolist(), map(int, totals), strict=True))


def _is_black_and_white(greys: Values) -> bool:
    is_grey = (greys > 32) & (greys < 224)
    return bool(is_grey.mean() <= MOST_GREY_SHARE)


def _has_soft_edges(greys: Values, counts: dict[int, int]) -> bool:
    """Whether a mask is black and white, with greys only where the two meet."""
    from scipy import ndimage

    between = [value for value in counts if 0 < value < 255]
    if 255 not in counts or len(between) < 2 or max(between) < 64:  # low values are the numbers of classes
        return False
    window = 2 * BLEND_PIXELS + 1
    contrast = ndimage.maximum_filter(greys, window) - ndimage.minimum_filter(greys, window)
    is_grey = (greys > 8) & (greys < 247)  # resizing also leaves faint ripples a little farther from an edge
    return bool(is_grey.any() and (contrast[is_grey] >= 192).mean() > 0.95)


def _in_black_and_white(values: Values, kind: Kind) -> Values:
    greys = values
    if kind == "colour":
        channels = np.stack([values >> shift & 0xFF for shift in (16, 8, 0)])  # (3, height, width)
        greys = channels.max(axis=0)
        if (greys - channels.min(axis=0)).max() >= 128:
            raise unreadable("this is a JPEG in colour, which blurs the classes' colours. Export the masks as PNG.")
    if not _is_black_and_white(greys):
        raise unreadable("a JPEG mask must be black and white, since JPEG changes values. Export the masks as PNG.")
    return (greys >= 128) * np.uint8(255)


def _without_blends(colours: Values, colour_count: int) -> Values:
    """Give the blended pixels along edges the colour of the nearest area. A blend never fills a square of 3x3."""
    from scipy import ndimage

    is_amid_its_colour = ndimage.maximum_filter(colours, 3) == ndimage.minimum_filter(colours, 3)
    solid_colours = np.unique(colours[is_amid_its_colour])
    if len(solid_colours) > colour_count / 2:  # the few others are those of thin objects
        return colours
    if not len(solid_colours):
        raise LabelError("this looks like a photo, not a mask.")
    is_blend = ~np.isin(colours, solid_colours)
    rows, columns = ndimage.distance_transform_edt(is_blend, return_distances=False, return_indices=True)
    return colours[rows, columns]
