"""From a file to the pixels that a model sees, for checking, training and prediction.

An image is turned upright by its EXIF tag, and brought to 8 bits by a `PixelRule`. If it is transparent, it is put on a
plain background.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.images.decoding import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from memdet.data.images.decoding import TURNS, Picture, Size, opened
from memdet.data.images.levels import (
    BIT_DEPTH,
    DEFAULT_RULE,
    BandsError,
    PixelRule,
    Pixels,
    require_bands,
    unclear_bands,
)
from memdet.data.images.refusals import TIFF_HEADS, ImageError, checked_head, named_errors
from memdet.data.images.transparency import alpha_of_array, apply_alpha, on_background
from memdet.errors import DataError

if TYPE_CHECKING:
    from memdet.data.images.tiff import Tiff

logger = logging.getLogger(__name__)

MISFIT, RESIZED, EXACT = range(3)  # how well the size that labels state fits an image's, from worst to best
STRIP_PIXELS = 1 << 22
UPRIGHT_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(
    path: str | os.PathLike[str], *, levels: Any = "auto", bands: Any = "auto", colours: str = "auto"
) -> Pixels:
    """Return an image as the model sees it: upright, (height, width, 3), uint8 RGB.

    The keywords are keys of `dataloader.dataset`. A run's config.yaml has the values that it was trained with.
    """
    return read_pixels(path, PixelRule.of(levels, bands, colours))


def read_pixels(path: str | os.PathLike[str], rule: PixelRule) -> Pixels:
    """Do what `read_image` does, for a caller that has a rule already."""
    with open_image(path, rule) as source:
        if not rule.bands:
            unread = source.unread()
            if unread:
                logger.warning("%s: %s", path, unread)
        pixels = _upright_pixels(source, rule)
    _warn_if_blank(pixels, rule, path)
    return pixels


def as_rgb(image: Image.Image | NDArray[Any], rule: PixelRule = DEFAULT_RULE) -> Pixels:
    """Apply the rule to a Pillow image, or to an array of (height, width) or (height, width, bands)."""
    try:
        if isinstance(image, Image.Image):
            pixels = _upright_pixels(Picture(image, rule), rule)
        else:
            pixels = _array_in_8_bits(image, rule)
    except BandsError as error:
        raise DataError(f"The image in memory cannot be used: {error}") from None
    _warn_if_blank(pixels, rule, "An image in memory")
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    return np.ascontiguousarray(pixels)


def read_record_image(record: Mapping[str, Any]) -> Pixels:
    """Return a record's image in the frame of its labels: exactly (record["height"], record["width"], 3)."""
    image, _ = open_record_image(record)
    labelled_size = (record["width"], record["height"])
    if image.size != labelled_size:
        image = image.resize(labelled_size, Image.Resampling.BILINEAR)
    return _to_array(image)


def open_record_image(record: Mapping[str, Any], scale: float = 1.0) -> tuple[Image.Image, tuple[float, float]]:
    """Return a record's image, turned as its labels are, and the width and height in it that the labels' frame spans.

    A JPEG that will be shown at `scale` times the labels' size may be decoded at a half or less, which is much faster.
    """
    tile = record.get("tile")
    if tile is not None:
        return tile, tile.size

    rule = record.get("pixel_rule", DEFAULT_RULE)
    labelled_size = (record["width"], record["height"])
    with open_image(record["file_name"], rule) as source:
        reduction = source.reduce(scale * max(labelled_size))
        image = _rgb(source, rule)
        stored_size, orientation = source.size, source.orientation

    upright_fit, stored_fit = fits(labelled_size, stored_size, orientation)
    if upright_fit == stored_fit == MISFIT:
        raise ImageError(record["file_name"], describe_misfit(labelled_size, stored_size, orientation), "wrong-size")
    if stored_fit > upright_fit:  # the labelling tool took no notice of the EXIF tag
        orientation = 1
    width, height = upright_size(stored_size, orientation)
    return _upright(image, orientation), (width / reduction, height / reduction)


@contextmanager
def open_image(path: str | os.PathLike[str], rule: PixelRule = DEFAULT_RULE) -> Iterator["Picture | Tiff"]:
    """Read an image's header. Whatever then goes wrong in decoding it becomes an ImageError."""
    with named_errors(path):
        is_tiff = checked_head(path).startswith(TIFF_HEADS)
        if is_tiff and rule.levels != BIT_DEPTH:
            from memdet.data.images.tiff import open_tiff  # most workers never need tifffile

            with open_tiff(path, rule) as tiff:
                yield tiff
        else:
            with opened(path) as image:
                yield Picture(image, rule)


def read_header(path: str) -> tuple[Size, int]:
    """Return an image's size as stored, and its EXIF orientation."""
    with open_image(path) as source:
        return source.size, source.orientation


def upright_size(stored: Size, orientation: int) -> Size:
    width, height = stored
    swaps_sides = orientation in TURNS and TURNS[orientation][0]
    if swaps_sides:
        return height, width
    return width, height


def fits(labelled: Size, stored: Size, orientation: int) -> tuple[int, int]:
    """Say how well the size that the labels state fits the upright image, and how well the stored one."""
    return _fit(labelled, upright_size(stored, orientation)), _fit(labelled, stored)


def describe_misfit(labelled: Size, stored: Size, orientation: int) -> str:
    width, height = upright_size(stored, orientation)
    cause = "rotated" if labelled == (height, width) else "cropped, stretched or replaced"
    return (
        f"the image is {width}x{height}, but its labels were made for {labelled[0]}x{labelled[1]}. "
        f"Was it {cause} after labelling?"
    )


def _fit(labelled: Size, size: Size) -> int:
    if labelled == size:
        return EXACT
    labelled_width, labelled_height = labelled
    width, height = size
    # Resizing rounds each side to whole pixels, which changes the proportions by up to this much.
    rounding = max(labelled_width + labelled_height, width + height)
    has_same_shape = abs(labelled_width * height - labelled_height * width) <= rounding
    both_sides_change_alike = (labelled_width - width) * (labelled_height - height) >= 0
    if has_same_shape and both_sides_change_alike:
        return RESIZED
    return MISFIT


def _upright_pixels(source: "Picture | Tiff", rule: PixelRule) -> Pixels:
    return _to_array(_upright(_rgb(source, rule), source.orientation))


def _to_array(image: Image.Image) -> Pixels:
    """Copy in strips, since `np.array` makes two more copies of the whole image on the way."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    strip_rows = max(STRIP_PIXELS // max(image.width, 1), 1)
    for top in range(0, image.height, strip_rows):
        bottom = min(top + strip_rows, image.height)
        pixels[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    return pixels


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation in UPRIGHT_TURNS:
        return image.transpose(UPRIGHT_TURNS[orientation])
    return image


def _rgb(source: "Picture | Tiff", rule: PixelRule) -> Image.Image:
    """Decode an image to 8-bit RGB, still turned as it is stored."""
    decoded = source.decode(rule.bands)
    if isinstance(decoded, Image.Image):
        return decoded
    pixels = rule.to_8_bits(decoded)  # (height, width, 1 or 3)
    if source.inverted:
        pixels = 255 - pixels
    if source.alpha is not None:
        pixels = on_background(pixels, source.alpha)
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0]).convert("RGB")
    return Image.fromarray(pixels)


def _warn_if_blank(pixels: Pixels, rule: PixelRule, name: object) -> None:
    """An image in other units than the dataset's lies wholly outside the dataset's range."""
    has_fixed_range = not isinstance(rule.levels, str)
    if has_fixed_range and (pixels.max() == 0 or pixels.min() == 255):
        logger.warning("%s is blank under dataloader.dataset.levels=%s.", name, rule.keys()["levels"])


def _array_in_8_bits(array: NDArray[Any], rule: PixelRule) -> Pixels:
    """Return (height, width, 1 or 3) pixels."""
    if np.ma.is_masked(array) and array.dtype != np.uint8:  # rasterio masks the pixels that have no data
        floats = array.astype(np.result_type(array.dtype, np.float32))
        array = np.ma.filled(floats, np.nan)
    array = np.asarray(array)
    if array.ndim == 2:
        array = array[..., None]
    values = _chosen_bands(array, rule)

    alpha_band = None
    is_last_band_chosen = array.shape[2] - 1 in (rule.bands or ())
    if rule.colours == "auto" and not is_last_band_chosen:
        alpha_band = alpha_of_array(array)
    values, alpha = apply_alpha(values, alpha_band)
    pixels = rule.to_8_bits(values)
    if alpha is None:
        return pixels
    return on_background(pixels, alpha)


def _chosen_bands(array: NDArray[Any], rule: PixelRule) -> NDArray[Any]:
    if not _is_image_array(array):
        raise DataError(f"An image is an array of height x width x channels, but this is {array.dtype} {array.shape}.")
    band_count = array.shape[2]
    if not rule.bands:
        if band_count > 4:
            raise unclear_bands(band_count)
        return array[..., :1] if band_count < 3 else array[..., :3]

    # Three channels of 8 bits, though the rule names a later band, are what `read_image` returns under this rule.
    if array.dtype == np.uint8 and band_count == 3 and max(rule.bands) >= 3:
        return array
    require_bands(rule.bands, band_count)
    return array[..., list(rule.bands)]


def _is_image_array(array: NDArray[Any]) -> bool:
    if array.ndim != 3 or not array.size or array.dtype.kind not in "buif":
        return False
    # Many channels on few rows are bands that stand first, as rasterio and torch have them.
    height, width, channels = array.shape
    return channels <= max(4, min(height, width))
