"""From a file to the pixels that a model sees, for checking, training and prediction.

An image is turned upright by its EXIF tag, brought to 8 bits by a `PixelRule`, and if transparent, put on a ground.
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
from memdet.data.images.decoding import (
    TIFF_HEADS,
    TURNS,
    ImageError,
    Picture,
    Size,
    checked_head,
    named_errors,
    opened,
)
from memdet.data.images.levels import DEFAULT_RULE, BandsError, PixelRule, Pixels, require_bands, unclear_bands
from memdet.data.images.transparency import alpha_of_array, apply_alpha, on_ground
from memdet.errors import DataError

if TYPE_CHECKING:
    from memdet.data.images.tiff import Tiff

logger = logging.getLogger(__name__)

MISFIT, RESIZED, EXACT = range(3)
STRIP_PIXELS = 1 << 22
UPRIGHT_TURNS = {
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

    The keywords are as in `dataloader.dataset`, where a run's config.yaml has those that it was trained with.
    """
    return read_pixels(path, PixelRule.of(levels, bands, colours))


def read_pixels(path: str | os.PathLike[str], rule: PixelRule) -> Pixels:
    with open_image(path, rule) as source:
        if not rule.bands and (unread := source.unread()):
            logger.warning("%s: %s", path, unread)
        return _warn_if_blank(_to_array(_upright(_rgb(source, rule), source.orientation)), rule, path)


def as_rgb(image: Image.Image | NDArray[Any], rule: PixelRule = DEFAULT_RULE) -> Pixels:
    """Apply the rule to a Pillow image, or to an array of (height, width) or (height, width, bands)."""
    try:
        if isinstance(image, Image.Image):
            source = Picture(image, rule)
            return _warn_if_blank(_to_array(_upright(_rgb(source, rule), source.orientation)), rule)
        if np.ma.is_masked(image) and image.dtype != np.uint8:  # as rasterio marks pixels with no data
            image = np.ma.filled(image.astype(np.result_type(image.dtype, np.float32)), np.nan)
        pixels = _warn_if_blank(_array_in_8_bits(np.asarray(image), rule), rule)
    except BandsError as error:
        raise DataError(f"The image in memory cannot be used: {error}") from None
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else np.ascontiguousarray(pixels)


def read_record_image(record: Mapping[str, Any]) -> Pixels:
    """Return a record's image in the frame of its labels: exactly (record["height"], record["width"], 3)."""
    (image, _), size = open_record_image(record), (record["width"], record["height"])
    return _to_array(image if image.size == size else image.resize(size, Image.Resampling.BILINEAR))


def open_record_image(record: Mapping[str, Any], scale: float = 1.0) -> tuple[Image.Image, tuple[float, float]]:
    """Return a record's image, turned as its labels are, and the width and height in it that the labels' frame spans.

    A JPEG that will be shown at `scale` times the labels' size may be decoded at a half or less, which is much faster.
    """
    if (tile := record.get("tile")) is not None:
        return tile, tile.size
    labelled, rule = (record["width"], record["height"]), record.get("pixel_rule", DEFAULT_RULE)
    with open_image(record["file_name"], rule) as source:
        reduction = source.reduce(scale * max(labelled))
        rgb, stored, orientation = _rgb(source, rule), source.size, source.orientation
    upright_fit, stored_fit = fits(labelled, stored, orientation)
    if upright_fit == stored_fit == MISFIT:
        raise ImageError(record["file_name"], describe_misfit(labelled, stored, orientation), "wrong-size")
    orientation = 1 if stored_fit > upright_fit else orientation
    width, height = upright_size(stored, orientation)
    return _upright(rgb, orientation), (width / reduction, height / reduction)


@contextmanager
def open_image(path: str | os.PathLike[str], rule: PixelRule = DEFAULT_RULE) -> Iterator["Picture | Tiff"]:
    """Read an image's header. Whatever then goes wrong in decoding it becomes an ImageError."""
    with named_errors(path):
        if checked_head(path).startswith(TIFF_HEADS) and rule.levels != "legacy":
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
    return (stored[1], stored[0]) if orientation in TURNS and TURNS[orientation][0] else stored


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
    # The same shape, but for rounding each side of the smaller to whole pixels.
    same_shape = abs(labelled[0] * size[1] - labelled[1] * size[0]) <= max(sum(labelled), sum(size))
    return RESIZED if same_shape and (labelled[0] - size[0]) * (labelled[1] - size[1]) >= 0 else MISFIT


def _to_array(image: Image.Image) -> Pixels:
    """Copy in strips, since `np.array` makes two more copies of the whole image on the way."""
    pixels, rows = np.empty((image.height, image.width, 3), np.uint8), max(STRIP_PIXELS // max(image.width, 1), 1)
    for top in range(0, image.height, rows):
        pixels[top : top + rows] = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))))
    return pixels


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(UPRIGHT_TURNS[orientation]) if orientation in UPRIGHT_TURNS else image


def _rgb(source: "Picture | Tiff", rule: PixelRule) -> Image.Image:
    decoded = source.decode(rule.bands)
    if isinstance(decoded, Image.Image):
        return decoded
    pixels = 255 - rule.to_8_bits(decoded) if source.inverted else rule.to_8_bits(decoded)
    if source.alpha is not None:
        pixels = on_ground(pixels, source.alpha)
    return Image.fromarray(pixels[..., 0]).convert("RGB") if pixels.shape[2] == 1 else Image.fromarray(pixels)


def _warn_if_blank(pixels: Pixels, rule: PixelRule, name: object = "An image in memory") -> Pixels:
    """An image in other units than the dataset's lies wholly outside its range."""
    if not isinstance(rule.levels, str) and (pixels.max() == 0 or pixels.min() == 255):
        logger.warning("%s is blank under dataloader.dataset.levels=%s.", name, rule.keys()["levels"])
    return pixels


def _array_in_8_bits(array: NDArray[Any], rule: PixelRule) -> Pixels:
    if array.ndim == 2:
        array = array[..., None]
    values = _chosen_bands(array, rule)
    is_last_band_chosen = array.shape[2] - 1 in (rule.bands or ())
    band = alpha_of_array(array) if rule.colours == "auto" and not is_last_band_chosen else None
    values, alpha = apply_alpha(values, band)
    pixels = rule.to_8_bits(values)
    return pixels if alpha is None else on_ground(pixels, alpha)


def _chosen_bands(array: NDArray[Any], rule: PixelRule) -> NDArray[Any]:
    count = array.shape[2] if array.ndim == 3 else 0
    # Many channels on few rows are bands that stand first, as rasterio and torch have them.
    if not count or not array.size or array.dtype.kind not in "buif" or count > max(4, min(array.shape[:2])):
        raise DataError(f"An image is an array of height x width x channels, but this is {array.dtype} {array.shape}.")
    if not rule.bands and count > 4:
        raise unclear_bands(count)
    if not rule.bands or (array.dtype == np.uint8 and count == 3 <= max(rule.bands)):  # as `read_image` returns it
        return array[..., : 1 if count < 3 else 3]
    require_bands(rule.bands, count)
    return array[..., list(rule.bands)]
