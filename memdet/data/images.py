"""The one rule by which files become pixels, for checking, training and prediction.

An image is turned upright by its EXIF tag, loses its alpha channel, and is brought to 8 bits by `_to_8_bits`.
"""

import io
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from memdet.data.limits import MAX_PIXELS
from memdet.errors import DataError

Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # width, height, as in Pillow
Fit = Literal["upright", "stored", "resized", "none"]

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".jp2", ".avif"}
)
SENSOR_DEPTHS = (8, 10, 12, 14, 16)
UPRIGHT_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)
OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}  # endings of Pillow's raw modes; N is little-endian

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit, which has no setting per call, refuses large photos
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageError(DataError):
    def __init__(self, path: Any, cause: str) -> None:
        super().__init__(path, cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.cause}"


def read_image(path: str | os.PathLike[str]) -> Pixels:
    """Return an image as the model sees it: upright, (height, width, 3), uint8 RGB."""
    with opened(path) as image:
        return as_rgb(image)


def as_rgb(image: Image.Image | NDArray[Any]) -> Pixels:
    """Apply `read_image`'s rule to a Pillow image, or to an array of (height, width) or (height, width, 1 to 4)."""
    if isinstance(image, Image.Image):
        return np.array(_upright(_rgb(image), orientation_of(image)))
    array = np.asarray(image)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4 or not array.size or array.dtype.kind not in "buif":
        raise DataError(f"An image is an array of height x width x channels, but this is {array.dtype} {array.shape}.")
    if array.shape[2] < 3:
        return np.repeat(_to_8_bits(array[..., :1]), 3, axis=2)
    return np.ascontiguousarray(_to_8_bits(array[..., :3]))


def read_record_image(record: Mapping[str, Any]) -> Pixels:
    """Return a record's image in the frame of its labels: exactly (record["height"], record["width"], 3)."""
    image, _ = open_record_image(record)
    return np.array(image.resize((record["width"], record["height"]), Image.Resampling.BILINEAR))


def open_record_image(record: Mapping[str, Any], scale: float = 1.0) -> tuple[Image.Image, tuple[float, float]]:
    """Return a record's image, turned as its labels are, and the width and height in it that the labels' frame spans.

    A JPEG that will be shown at `scale` times the labels' size may be decoded at a half or less, which is much faster.
    """
    labelled = record["width"], record["height"]
    with opened(record["file_name"]) as image:
        stored, reduction = reduce_for(image, scale * max(labelled))
        rgb, orientation = _rgb(image), orientation_of(image)
    fit = fit_of(labelled, stored, orientation)
    if fit == "none":
        raise ImageError(record["file_name"], describe_misfit(labelled, stored, orientation))
    orientation = 1 if fit == "stored" else orientation
    width, height = upright_size(stored, orientation)
    return _upright(rgb, orientation), (width / reduction, height / reduction)


def reduce_for(image: Image.Image, long_side: float) -> tuple[Size, int]:
    """Let a JPEG decode with at least `long_side` pixels on its long side. Return its full size, and the divisor."""
    if image.format not in ("JPEG", "MPO"):
        if image.format == "TIFF" and orientation_of(image) != 1:
            image.load()  # Pillow turns a TIFF upright as it loads, and drops the tag
        return image.size, 1
    stored = image.size
    allowed = [by for by in (8, 4, 2) if max(stored) / by >= long_side and min(stored) >= by * by]
    if orientation_of(image) != 1:  # turning would move a last, partial pixel to the start
        allowed = [by for by in allowed if stored[0] % by == 0 and stored[1] % by == 0]
    drafted = image.draft(None, (stored[0] // allowed[0], stored[1] // allowed[0])) if allowed else None
    return stored, round(stored[0] / drafted[1][2]) if drafted else 1


def image_size(path: str) -> Size:
    """Return an image's upright size from its header."""
    with opened(path) as image:
        if image.format == "PNG" and "exif" not in image.info:
            return image.size  # Pillow would decode the whole file to look for a late EXIF chunk
        stored, _ = reduce_for(image, max(image.size))
        return upright_size(stored, orientation_of(image))


def fit_of(labelled: Size, stored: Size, orientation: int) -> Fit:
    """Say how the size that the labels state relates to the image's."""
    width, height = upright = upright_size(stored, orientation)
    if labelled == upright:
        return "upright"
    if labelled == stored:
        return "stored"
    # The same shape, but for rounding each side of the smaller to whole pixels.
    same_shape = abs(labelled[0] * height - labelled[1] * width) <= max(sum(labelled), sum(upright))
    return "resized" if same_shape and (labelled[0] - width) * (labelled[1] - height) >= 0 else "none"


def describe_misfit(labelled: Size, stored: Size, orientation: int) -> str:
    width, height = upright_size(stored, orientation)
    cause = "rotated" if labelled == (height, width) else "cropped, stretched or replaced"
    return (
        f"the image is {width}x{height}, but its labels were made for {labelled[0]}x{labelled[1]}. "
        f"Was it {cause} after labelling?"
    )


def upright_size(stored: Size, orientation: int) -> Size:
    return (stored[1], stored[0]) if orientation in SIDEWAYS else stored


def orientation_of(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError):  # viewers show an image with damaged EXIF as it is stored
        return 1
    return orientation if isinstance(orientation, int) and orientation in UPRIGHT_TURNS else 1


@contextmanager
def opened(path: str | os.PathLike[str] | io.BytesIO) -> Iterator[Image.Image]:
    """Open an image. Whatever then goes wrong in decoding it becomes an ImageError."""
    too_large = f"the image has over {MAX_PIXELS:,} pixels. Cut it into tiles."
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(path, too_large)
            yield image
    except (ImageError, MemoryError):
        raise
    except FileNotFoundError:
        raise ImageError(path, "there is no such file.") from None
    except Image.DecompressionBombError:
        raise ImageError(path, too_large) from None
    except UnidentifiedImageError:
        raise ImageError(path, _why_unidentified(path)) from None
    except Exception as error:  # Pillow's decoders raise many types
        raise ImageError(path, f"the image cannot be read: {getattr(error, 'strerror', None) or error}.") from None


@cache
def _formats() -> list[str]:
    """The decoders for IMAGE_SUFFIXES and no others: some of Pillow's rarer ones start outside programs."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `opened` refuses these itself
    known = Image.registered_extensions()
    return ["JPEG", *sorted({known[suffix] for suffix in IMAGE_SUFFIXES & known.keys()} - {"JPEG"})]


def _why_unidentified(path: str | os.PathLike[str] | io.BytesIO) -> str:
    with io.BytesIO(path.getvalue()) if isinstance(path, io.BytesIO) else open(path, "rb") as file:
        head = file.read(32)
    if not head:
        return "the file is empty."
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not an image. Run `git lfs pull`."
    if head[4:10] in (b"ftyphe", b"ftypmi"):
        return "this is a HEIC image. Convert it to JPEG or PNG."
    return "the file is damaged, or is not a JPEG, PNG, BMP, TIFF or WebP image."


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(UPRIGHT_TURNS[orientation]) if orientation in UPRIGHT_TURNS else image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(_to_8_bits(np.asarray(image))).convert("RGB")
    if deep := _deep_color(image):
        return deep
    image.load()
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, a palette with transparency draws a warning
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_color(image: Image.Image) -> Image.Image | None:
    """Read 16-bit colour, of which Pillow keeps the high bytes alone: with 12-bit data, a nearly black image."""
    tiles, path = getattr(image, "tile", None), getattr(image, "filename", None)
    if not tiles or not path or image.mode not in ("RGB", "RGBA"):
        return None
    layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles]
    if not all(str(layout[0])[-4:] in OTHER_BYTE for layout in layouts):
        return None
    with Image.open(path, formats=_formats()) as twin:  # decoded with the other byte order, it has the low bytes
        swapped = [(layout[0][:-4] + OTHER_BYTE[layout[0][-4:]], *layout[1:]) for layout in layouts]
        twin.tile = [tile._replace(args=layout) for tile, layout in zip(tiles, swapped, strict=True)]
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(twin)
    return Image.fromarray(_to_8_bits(values[..., :3]))


def _to_8_bits(values: NDArray[Any]) -> Pixels:
    """Scale by the smallest sensor depth that holds the brightest pixel; stretch what fits none from low to high."""
    if values.dtype == np.uint8:
        return values
    fractions = values.dtype.kind in "bf"
    values = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    whites = [1] * fractions + [2**bits - 1 for bits in SENSOR_DEPTHS]
    if low >= 0 and high <= whites[-1]:
        low, high = 0, next(white for white in whites if high <= white)
    return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)
