"""The values in a picture that holds labels, cleaned of what saving or resizing added."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.formats.shared.text import unreadable
from memdet.data.images.decoding import ImageError, opened
from memdet.data.problems import LabelError

Values = NDArray[np.integer[Any]]

BLACK, WHITE = 0x000000, 0xFFFFFF  # a colour is one number, 0xRRGGBB
GREY_STEP = 0x010101
FILES_SAMPLED = 5
LEAST_FLAT_SHARE = 0.7  # of a mask's pixels, which equal their left neighbour
MOST_OTHER_SHARE = 0.15  # of a two-tone picture's pixels, which JPEG or resizing left grey
BLEND_PIXELS = 3  # how far resizing smears an edge
MANY_COLOURS = 8


@dataclass(frozen=True)
class MaskValues:
    """What a mask holds, without its pixels."""

    counts: dict[int, int]  # pixels, by value
    colours: dict[int, int]  # by value; none for a mask of over 8 bits
    kind: str  # what the values are: "grey", "deep", "palette" or "colour"


def looks_like_masks(paths: Sequence[str], strictly: bool) -> bool:
    """Judge by a few files. `strictly`, they must also have one channel, and one of them must show something."""
    verdicts, shows_something = [], False
    for path in paths[:: max(len(paths) // FILES_SAMPLED, 1)][:FILES_SAMPLED]:
        with suppress(ImageError), opened(path) as picture:
            pixels = np.asarray(picture).reshape(picture.height, picture.width, -1)  # (height, width, channels)
            is_flat = (pixels[:, 1:] == pixels[:, :-1]).all(2).sum() >= LEAST_FLAT_SHARE * pixels[:, 1:, 0].size
            if picture.format == "JPEG":
                is_flat = _is_two_tone(np.asarray(picture.convert("L")))
            verdicts.append(is_flat and (pixels.shape[2] == 1 or not strictly))
            shows_something |= bool(pixels.min() != pixels.max())
    return sum(verdicts) > len(verdicts) / 2 and (shows_something or not strictly)


def read_mask(path: str) -> tuple[Values, MaskValues]:
    """Return a mask's value at each pixel, (height, width), and a summary of them."""
    try:
        with opened(path) as picture:
            values, kind = _decoded(picture)
            palette = picture.getpalette() or []
            is_lossy = picture.format == "JPEG"
    except ImageError as error:
        raise unreadable(error.cause) from None
    counts = _counts(values)
    if is_lossy or (kind == "grey" and _has_soft_edges(values, counts)):
        values, kind = _two_tones(values, kind), "grey"
        counts = _counts(values)
    elif kind == "colour" and len(counts) > MANY_COLOURS:
        values = _without_blends(values, len(counts))
        counts = _counts(values)
    if kind == "palette":
        colours = {value: packed(palette[3 * value : 3 * value + 3]) for value in counts}
    else:
        colours = {value: value * (GREY_STEP if kind == "grey" else 1) for value in counts if kind != "deep"}
    return values, MaskValues(counts, colours, kind)


def packed(colour: Sequence[int]) -> int:
    return int.from_bytes(bytes(colour), "big")


def _decoded(picture: Image.Image) -> tuple[Values, str]:
    if picture.mode == "P":
        return np.asarray(picture), "palette"
    if picture.mode in ("1", "L"):
        return np.asarray(picture.convert("L")), "grey"
    if picture.mode == "F" or picture.mode.startswith("I"):
        values = np.asarray(picture)
        if picture.mode == "F" and not (np.isfinite(values) & (values == values.round())).all():
            raise ImageError("", "the mask has values that are not whole numbers.")
        return values.astype(np.int32), "deep"
    pixels = np.asarray(picture.convert("RGBA"))
    red, green, blue, alpha = np.moveaxis(pixels, 2, 0)
    is_shown = alpha >= 128
    if not is_shown.all() and not pixels[is_shown, :3].any():  # painted in black on a clear ground
        return is_shown * np.uint8(255), "grey"
    if (red == green).all() and (red == blue).all():
        return red * is_shown, "grey"
    return (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue) * is_shown, "colour"


def _counts(values: Values) -> dict[int, int]:
    """Count along runs of one value, of which a mask has far fewer than it has pixels."""
    flat = values.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    distinct, which = np.unique(flat[starts], return_inverse=True)
    totals = np.bincount(which, weights=np.diff(starts, append=flat.size))
    return dict(zip(distinct.tolist(), map(int, totals), strict=True))


def _is_two_tone(greys: Values) -> bool:
    return bool(((greys > 32) & (greys < 224)).mean() <= MOST_OTHER_SHARE)


def _has_soft_edges(greys: Values, counts: dict[int, int]) -> bool:
    """Whether a mask is black and white, with greys only where the two meet."""
    from scipy import ndimage

    between = [value for value in counts if 0 < value < 255]
    if 255 not in counts or len(between) < 2 or max(between) < 64:
        return False
    size = 2 * BLEND_PIXELS + 1
    contrast = ndimage.maximum_filter(greys, size) - ndimage.minimum_filter(greys, size)
    # Resizing also rings, which leaves faint values a little farther from an edge.
    is_grey = (greys > 8) & (greys < 247)
    return bool(is_grey.any() and (contrast[is_grey] >= 192).mean() > 0.95)


def _two_tones(values: Values, kind: str) -> Values:
    if kind == "colour":
        channels = np.stack([values >> shift & 0xFF for shift in (16, 8, 0)])
        values = channels.max(0)
        if (values - channels.min(0)).max() >= 128:
            raise unreadable("this is a JPEG in colour, which blurs the classes' colours. Export the masks as PNG.")
    if not _is_two_tone(values):
        raise unreadable("a JPEG mask must be black and white, since JPEG changes values. Export the masks as PNG.")
    return (values >= 128) * np.uint8(255)


def _without_blends(colours: Values, count: int) -> Values:
    """Give the blended pixels along edges the colour of the nearest area. A blend never fills a square of 3x3."""
    from scipy import ndimage

    is_inner = ndimage.maximum_filter(colours, 3) == ndimage.minimum_filter(colours, 3)
    solid = np.unique(colours[is_inner])
    if len(solid) > count / 2:
        return colours
    if not len(solid):
        raise LabelError("this looks like a photo, not a mask.")
    is_blend = ~np.isin(colours, solid)
    rows, columns = ndimage.distance_transform_edt(is_blend, return_distances=False, return_indices=True)
    return colours[rows, columns]
