"""Decoding image files with Pillow, without losing the low bits of images that have more than 8."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from memdet.data.images.hdr import Encoding, hdr_encoding_of, to_srgb
from memdet.data.images.levels import BIT_DEPTH, DEFAULT_RULE, PixelRule, Pixels, require_bands
from memdet.data.images.refusals import REFUSED_SUFFIXES, TOO_LARGE, File, ImageError, named_errors
from memdet.data.images.transparency import apply_alpha, is_measurement
from memdet.data.limits import MAX_PIXELS

Size = tuple[int, int]  # width, height, as in Pillow

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".jp2", ".avif"}
)
ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # the later frames of a camera's MPO are previews and depth maps
BLENDING_BYTES = 3 * 4  # a transparent pixel is copied three times: as an array, into Pillow again, and blended
# For each EXIF orientation, what makes the stored pixels upright: whether x and y swap, and then whether x and y are
# mirrored. Orientation 1 is upright already.
TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
# The endings of Pillow's raw modes for 16 bits, each with that of the other byte order. N, native, is little-endian.
OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
JPEG2000_CODESTREAM = b"\xff\x4f\xff\x51"

# Pillow's own limit refuses large photos, and cannot be set for one call.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class Picture:
    """An image that Pillow has opened, and that is not yet decoded. `tiff.Tiff` has the same members."""

    inverted = False  # whether 0 stands for white
    alpha: Pixels | None = None  # set by `decode` for deep values, and to be applied once they have 8 bits

    def __init__(self, image: Image.Image, rule: PixelRule = DEFAULT_RULE) -> None:
        self._image = image
        self._by_bit_depth = rule.levels == BIT_DEPTH
        self._as_shown = rule.colours == "auto"
        if image.format == "TIFF" and orientation_of(image) != 1:
            image.load()  # Pillow turns a TIFF upright as it loads, and drops the tag
        self.size = image.size

    @property
    def orientation(self) -> int:
        """The EXIF orientation, from 1 to 8."""
        image = self._image
        if image.format == "PNG" and "exif" not in image.info and self._is_undecoded:
            return 1  # Pillow would decode the whole file to look for a late EXIF chunk
        return orientation_of(image)

    @property
    def value_bytes(self) -> int:
        """The memory that one pixel takes until it has 8 bits, beside Pillow's own copy."""
        if self._is_deep_grey:
            return 2 * 4
        if self._may_be_transparent:
            return BLENDING_BYTES
        return 0

    def reduce(self, long_side: float) -> int:
        """Let a JPEG decode smaller, but with at least `long_side` pixels on its long side. Return the divisor."""
        if self._image.format not in ("JPEG", "MPO"):
            return 1
        width, height = self.size
        is_turned = self.orientation != 1
        for divisor in (8, 4, 2):
            if max(self.size) / divisor < long_side or min(self.size) < divisor * divisor:
                continue
            if is_turned and (width % divisor or height % divisor):
                continue  # turning would move a last, partial pixel to the start
            drafted = self._image.draft(None, (width // divisor, height // divisor))
            if not drafted:
                return 1
            _, (_, _, reduced_width, _) = drafted
            return round(width / reduced_width)
        return 1

    def decode(self, bands: Sequence[int] | None) -> Image.Image | NDArray[Any]:
        """Return an ordinary image in RGB, and any other as (height, width, 1 or 3) values."""
        encoding = self._hdr_encoding()
        may_be_transparent = self._may_be_transparent
        values = self._deep_samples()
        if values is None:
            if not (bands or encoding or may_be_transparent):
                return _in_rgb(self._image)
            values = self._samples_of_8_bits()

        band_count = values.shape[2]
        alpha = None
        if may_be_transparent:
            alpha = self._alpha_of(values)
        if bands:
            require_bands(bands, band_count)
            colours = values[..., list(bands)]
            if band_count in (2, 4) and band_count - 1 in bands:  # a band that the user chose is data, and no alpha
                alpha = None
        elif band_count >= 3:
            colours = values[..., :3]
        else:
            colours = values[..., :1]

        if encoding and colours.shape[2] == 3:
            colours = to_srgb(colours, encoding)
        colours, self.alpha = apply_alpha(colours, alpha)
        return colours

    def samples(self) -> NDArray[Any]:
        """Return all bands as they are stored, (height, width, bands)."""
        values = self._deep_samples()
        if values is None:
            return self._samples_of_8_bits()
        return values

    def unread(self) -> str:
        """Say what `decode` leaves out, if anything."""
        if has_frames(self._image):
            return "it is an animation, and only its first frame is read. `memdet predict` and `predict_all` read all."
        return ""

    @property
    def _is_deep_grey(self) -> bool:
        return self._image.mode == "F" or self._image.mode.startswith("I")

    @property
    def _is_undecoded(self) -> bool:
        """Pillow lists the parts that it has yet to decode in `tile`."""
        return bool(getattr(self._image, "tile", None))

    @property
    def _may_be_transparent(self) -> bool:
        return self._as_shown and self._image.has_transparency_data

    def _hdr_encoding(self) -> Encoding | None:
        path = getattr(self._image, "filename", "")
        if not self._as_shown or not os.path.isfile(path):
            return None
        return hdr_encoding_of(path, self._image.format)

    def _alpha_of(self, values: NDArray[Any]) -> NDArray[Any] | None:
        """Return the (height, width) alpha, from the last band, the palette, or the one transparent colour."""
        if values.shape[2] in (2, 4):
            band = values[..., -1]
            # These formats have no other place for depth or infrared, which as alpha would only veil the picture.
            if band.min() > 0 and is_measurement(band):
                return None
            return band
        if values.dtype != np.uint8:  # Pillow would compare the colour with values that are cut to 8 bits
            return (values != self._image.info["transparency"]).any(axis=2)
        return np.asarray(self._image.convert("RGBA").getchannel("A"))

    def _deep_samples(self) -> NDArray[Any] | None:
        """Return the (height, width, bands) values of an image of over 8 bits, or None for any other."""
        image = self._image
        if self._is_deep_grey:
            return np.asarray(image)[..., None]
        # Pillow cuts deep colour to 8 bits, so it is read again from the file.
        can_read_again = self._is_undecoded and getattr(image, "filename", None)
        if not can_read_again or image.mode not in ("RGB", "RGBA"):
            return None
        if not self._by_bit_depth:  # runs that were trained under that rule saw these two formats cut
            values = _deep_ppm_or_jp2(image)
            if values is not None:
                return values
        return _deep_png_or_tiff(image)

    def _samples_of_8_bits(self) -> Pixels:
        if self._image.mode == "RGBA":
            return np.asarray(self._image)
        return np.asarray(_in_rgb(self._image))


def images_among(names: Iterable[str]) -> list[str]:
    """Return the images among the names of a folder's files.

    Files such as HEIC photos count too, so that reading can say why it refuses them, unless a converted copy of the
    same name lies beside them.
    """
    parts = {}
    for name in names:
        stem, _, suffix = name.lower().rpartition(".")
        parts[name] = (stem, f".{suffix}")
    readable_stems = {stem for stem, suffix in parts.values() if suffix in IMAGE_SUFFIXES}

    images = []
    for name, (stem, suffix) in parts.items():
        is_unconverted = suffix in REFUSED_SUFFIXES and stem not in readable_stems
        if suffix in IMAGE_SUFFIXES or is_unconverted:
            images.append(name)
    return images


def has_frames(image: Image.Image) -> bool:
    return image.format in ANIMATION_FORMATS and getattr(image, "is_animated", False)


def orientation_of(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the image has no valid one."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError):  # viewers show an image with damaged EXIF as it is stored
        return 1
    if isinstance(orientation, int) and orientation in TURNS:
        return orientation
    return 1


@contextmanager
def opened(path: File, formats: Sequence[str] | None = None) -> Iterator[Image.Image]:
    """Open an image with Pillow. Whatever then goes wrong in decoding it becomes an ImageError."""
    decoders = [name for name in _formats() if formats is None or name in formats]
    with named_errors(path), Image.open(path, formats=decoders) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(path, TOO_LARGE)
        if image.format == "WEBP" and has_frames(image):
            # Opaque frames may leave part of the canvas clear. The header then tells of no alpha, and Pillow drops it.
            image._mode = image.rawmode = "RGBA"  # type: ignore[attr-defined]
        yield image


@cache
def _formats() -> list[str]:
    """Return the decoders for IMAGE_SUFFIXES and no others, since some of Pillow's rarer ones start other programs."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `opened` refuses these itself
    by_suffix = Image.registered_extensions()
    formats = {by_suffix[suffix] for suffix in IMAGE_SUFFIXES & by_suffix.keys()}
    return ["JPEG", *sorted(formats - {"JPEG"})]  # the commonest is tried first


def _in_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, a palette with transparency draws a warning
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


def _deep_png_or_tiff(image: Any) -> NDArray[np.uint16] | None:
    """Read 16-bit colour, or return None if the image has 8 bits.

    Pillow keeps the high bytes alone, which leaves 12-bit data nearly black. So the file is decoded a second time, as
    if it had the other byte order, and that gives the low bytes.
    """
    # Each part's arguments for its decoder begin with the raw mode, such as "RGB;16B".
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    raw_modes = [str(each[0]) for each in arguments]
    if not all(mode[-4:] in OTHER_BYTE_ORDER for mode in raw_modes):
        return None

    with Image.open(image.filename, formats=_formats()) as twin:
        if raw_modes[0] == "LA;16B":  # grey and alpha take four bytes, as RGBA does
            twin.tile = [tile._replace(args="RGBA") for tile in image.tile]
            return np.asarray(twin).view(">u2")
        twin.tile = []
        for tile, (mode, *rest) in zip(image.tile, arguments, strict=True):
            swapped_mode = mode[:-4] + OTHER_BYTE_ORDER[mode[-4:]]
            twin.tile.append(tile._replace(args=(swapped_mode, *rest)))
        high_bytes = np.asarray(image).astype(np.uint16)
        low_bytes = np.asarray(twin)
        return high_bytes << 8 | low_bytes


def _deep_ppm_or_jp2(image: Any) -> NDArray[Any] | None:
    """Read a PPM or JPEG 2000 file of over 8 bits, or return None for any other."""
    tile = image.tile[0]
    if tile.codec_name == "ppm" and tile.args[-1] > 255:  # its last argument is the value of white
        shape = (image.height, image.width, 3)
        return np.fromfile(image.filename, ">u2", math.prod(shape), offset=tile.offset).reshape(shape)
    if image.format != "JPEG2000":
        return None

    from imagecodecs import jpeg2k_decode

    with open(image.filename, "rb") as file:
        data = file.read()
    # The codestream starts with the SIZ segment, in which byte 42 holds the first component's depth less one.
    depth = (data[data.index(JPEG2000_CODESTREAM) + 42] & 0x7F) + 1
    if depth <= 8:
        return None
    return jpeg2k_decode(data)
