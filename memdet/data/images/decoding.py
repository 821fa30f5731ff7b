"""Image files as Pillow decodes them, with their deep values whole, and the reasons why one cannot be read."""

import io
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from memdet.data.images.hdr import Encoding, hdr_encoding_of, to_srgb
from memdet.data.images.levels import DEFAULT_RULE, BandsError, PixelRule, Pixels, require_bands
from memdet.data.images.transparency import apply_alpha, is_measurement
from memdet.data.limits import MAX_PIXELS
from memdet.errors import DataError

Size = tuple[int, int]  # width, height, as in Pillow
File = str | os.PathLike[str] | io.BytesIO

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm", ".jp2", ".avif"}
)
ANIMATION_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # the later frames of a camera's MPO are previews and depth maps
HEIC = (
    "this is a HEIC (HEIF) photo, which memdet does not read. Convert it to JPEG or PNG, as with ImageMagick's "
    "`magick mogrify -format jpg *.heic`."
)
RAW = "this is a camera RAW file, which memdet does not read. Convert it to JPEG or TIFF, as with darktable or rawpy."
DICOM = "this is a DICOM file, which memdet does not read. Convert it to 16-bit PNG or TIFF, as with pydicom."
REFUSED_SUFFIXES = {
    **dict.fromkeys([".heic", ".heif", ".hif"], HEIC),
    **dict.fromkeys([".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"], RAW),
    **dict.fromkeys([".dcm", ".dicom"], DICOM),
}
TOO_LARGE = f"the image has over {MAX_PIXELS:,} pixels, and is decoded whole. Split it into parts."
TIFF_HEADS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BLENDING_BYTES = 3 * 4  # a pixel's copies on the way to its ground: as an array, in Pillow again, and blended
HEAD_BYTES = 132  # DICOM's mark ends here
# By EXIF orientation, what makes stored pixels upright: whether x and y swap, and then whether each is mirrored.
TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}  # endings of Pillow's raw modes; N is little-endian

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit, which has no setting per call, refuses large photos
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageError(DataError):
    """`kind` is that of the Problem which a check makes of it."""

    def __init__(self, path: Any, cause: str, kind: str = "bad-image") -> None:
        super().__init__(path, cause, kind)
        self.path, self.cause, self.kind = path, cause, kind

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class Picture:
    """An image that Pillow has opened. Under `levels=legacy`, what it cuts to 8 bits stays so, PNG and TIFF aside."""

    inverted = False
    alpha: Pixels | None = None  # of the deep values that `decode` gave, to be applied once they have 8 bits

    def __init__(self, image: Image.Image, rule: PixelRule = DEFAULT_RULE) -> None:
        self._image = image
        self._legacy = rule.levels == "legacy"
        self._as_shown = rule.colours == "auto"
        if image.format == "TIFF" and orientation_of(image) != 1:
            image.load()  # Pillow turns a TIFF upright as it loads, and drops the tag
        self.size = image.size

    @property
    def orientation(self) -> int:
        if self._image.format == "PNG" and "exif" not in self._image.info and getattr(self._image, "tile", None):
            return 1  # Pillow would decode the whole file to look for a late EXIF chunk
        return orientation_of(self._image)

    @property
    def value_bytes(self) -> int:
        """What a pixel takes beside Pillow's own copy, until it has 8 bits."""
        if self._is_deep_grey:
            return 2 * 4
        return BLENDING_BYTES if self._as_shown and self._image.has_transparency_data else 0

    @property
    def _is_deep_grey(self) -> bool:
        return self._image.mode == "F" or self._image.mode.startswith("I")

    def reduce(self, long_side: float) -> int:
        """Let a JPEG decode with at least `long_side` pixels on its long side, and return the divisor."""
        if self._image.format not in ("JPEG", "MPO"):
            return 1
        width, height = self.size
        allowed = [by for by in (8, 4, 2) if max(self.size) / by >= long_side and min(self.size) >= by * by]
        if self.orientation != 1:  # turning would move a last, partial pixel to the start
            allowed = [by for by in allowed if width % by == 0 and height % by == 0]
        drafted = self._image.draft(None, (width // allowed[0], height // allowed[0])) if allowed else None
        return round(width / drafted[1][2]) if drafted else 1

    def decode(self, bands: Sequence[int] | None) -> Image.Image | NDArray[Any]:
        """Return an ordinary image in RGB, and any other as (height, width, 1 or 3) values."""
        encoding = self._hdr_encoding() if self._as_shown else None
        may_be_clear = self._as_shown and self._image.has_transparency_data
        values = self.samples(unless_ordinary=not (bands or encoding or may_be_clear))
        if values is None:
            return _rgb(self._image)

        count = values.shape[2]
        alpha = self._alpha_of(values) if may_be_clear else None
        if bands:
            require_bands(bands, count)
            colours = values[..., list(bands)]
            if count in (2, 4) and count - 1 in bands:  # a band that is chosen is data
                alpha = None
        else:
            colours = values[..., : 3 if count >= 3 else 1]
        if encoding and colours.shape[2] == 3:
            colours = to_srgb(colours, encoding)
        colours, self.alpha = apply_alpha(colours, alpha)
        return colours

    def unread(self) -> str:
        if has_frames(self._image):
            return "it is an animation, and only its first frame is read. `memdet predict` and `predict_all` read all."
        return ""

    def _hdr_encoding(self) -> Encoding | None:
        path = getattr(self._image, "filename", "")
        return hdr_encoding_of(path, self._image.format) if os.path.isfile(path) else None

    def _alpha_of(self, values: NDArray[Any]) -> NDArray[Any] | None:
        """Return an image's alpha, (height, width), from its band, its palette or its one clear colour."""
        if values.shape[2] in (2, 4):
            band = values[..., -1]
            # These formats have no other place for depth or infrared, which would only veil the picture.
            return None if band.min() > 0 and is_measurement(band) else band
        if values.dtype != np.uint8:  # Pillow would compare the colour with values cut to 8 bits
            return (values != self._image.info["transparency"]).any(axis=2)
        return np.asarray(self._image.convert("RGBA").getchannel("A"))

    def samples(self, unless_ordinary: bool = False) -> Any:
        """Return all bands, (height, width, count); None for an image of 8 bits, if so asked."""
        image = self._image
        if self._is_deep_grey:
            return np.asarray(image)[..., None]
        if getattr(image, "tile", None) and getattr(image, "filename", None) and image.mode in ("RGB", "RGBA"):
            whole = None if self._legacy else _deep_ppm_or_jp2(image)
            if (values := _deep_png_or_tiff(image) if whole is None else whole) is not None:
                return values
        return None if unless_ordinary else np.asarray(image if image.mode == "RGBA" else _rgb(image))


def images_among(names: Iterable[str]) -> list[str]:
    """Return a folder's images, with those that reading will refuse by name, unless a converted copy lies beside."""
    parts = [(name, *name.lower().rpartition(".")[::2]) for name in names]
    readable = {stem for _, stem, suffix in parts if f".{suffix}" in IMAGE_SUFFIXES}
    return [
        name
        for name, stem, suffix in parts
        if f".{suffix}" in IMAGE_SUFFIXES or (f".{suffix}" in REFUSED_SUFFIXES and stem not in readable)
    ]


def has_frames(image: Image.Image) -> bool:
    return image.format in ANIMATION_FORMATS and getattr(image, "is_animated", False)


def orientation_of(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError):  # viewers show an image with damaged EXIF as it is stored
        return 1
    return orientation if isinstance(orientation, int) and orientation in TURNS else 1


@contextmanager
def named_errors(path: File) -> Iterator[None]:
    """Make an ImageError of whatever goes wrong in opening or decoding an image."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except FileNotFoundError:
        raise ImageError(path, "there is no such file.", "missing-image") from None
    except BandsError as error:
        raise ImageError(path, str(error), "bands") from None
    except Image.DecompressionBombError:
        raise ImageError(path, TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ImageError(path, _why_unidentified(path)) from None
    except Exception as error:  # decoders raise many types
        raise ImageError(path, f"the image cannot be read: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def opened(path: File, formats: Sequence[str] | None = None) -> Iterator[Image.Image]:
    decoders = [name for name in _formats() if formats is None or name in formats]
    with named_errors(path), Image.open(path, formats=decoders) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ImageError(path, TOO_LARGE)
        if image.format == "WEBP" and has_frames(image):
            # Opaque frames may leave part of the canvas clear. The header then tells of no alpha, and Pillow drops it.
            image._mode = image.rawmode = "RGBA"  # type: ignore[attr-defined]
        yield image


def checked_head(path: str | os.PathLike[str]) -> bytes:
    """Return a file's first bytes, unless they show a format that is refused. A name alone says little."""
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    brand, is_tiff = head[8:12] if head[4:8] == b"ftyp" else b"", head.startswith(TIFF_HEADS)
    if brand.startswith(b"he") or (brand in (b"mif1", b"mif2", b"msf1") and b"avi" not in head[:64]):
        raise ImageError(path, HEIC)
    # Most RAW files are TIFFs whose first page is a small preview.
    is_raw_tiff = is_tiff and (head[8:11] == b"CR\2" or REFUSED_SUFFIXES.get(_suffix(path)) == RAW)
    if is_raw_tiff or brand == b"crx " or head.startswith((b"FUJIFILMCCD", b"IIRO", b"IIRS", b"MMOR", b"IIU\0")):
        raise ImageError(path, RAW)
    if head[128:] == b"DICM" and not is_tiff:
        raise ImageError(path, DICOM)
    return head


def _suffix(path: Any) -> str:
    return os.path.splitext(str(path))[1].lower()


@cache
def _formats() -> list[str]:
    """The decoders for IMAGE_SUFFIXES and no others: some of Pillow's rarer ones start outside programs."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `opened` refuses these itself
    known = Image.registered_extensions()
    return ["JPEG", *sorted({known[suffix] for suffix in IMAGE_SUFFIXES & known.keys()} - {"JPEG"})]


def _why_unidentified(path: File) -> str:
    head = path.getvalue() if isinstance(path, io.BytesIO) else checked_head(path)
    if not head:
        return "the file is empty."
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not an image. Run `git lfs pull`."
    if head.startswith(TIFF_HEADS):
        return "this TIFF is damaged, or has a layout that is not read under dataloader.dataset.levels=legacy."
    return REFUSED_SUFFIXES.get(_suffix(path), "the file is damaged, or is not a JPEG, PNG, BMP, TIFF or WebP image.")


def _rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, a palette with transparency draws a warning
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_png_or_tiff(image: Any) -> NDArray[np.uint16] | None:
    """Read 16-bit colour, of which Pillow keeps the high bytes alone: with 12-bit data, a nearly black image."""
    layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    if not all(str(layout[0])[-4:] in OTHER_BYTE for layout in layouts):
        return None
    with Image.open(image.filename, formats=_formats()) as twin:
        if layouts[0][0] == "LA;16B":  # grey and alpha: four bytes, as in RGBA
            twin.tile = [tile._replace(args="RGBA") for tile in image.tile]
            return np.asarray(twin).view(">u2")
        swapped = [(layout[0][:-4] + OTHER_BYTE[layout[0][-4:]], *layout[1:]) for layout in layouts]
        twin.tile = [tile._replace(args=layout) for tile, layout in zip(image.tile, swapped, strict=True)]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(twin)  # the other byte order gives the low bytes


def _deep_ppm_or_jp2(image: Any) -> NDArray[Any] | None:
    tile, shape = image.tile[0], (image.height, image.width, 3)
    if tile.codec_name == "ppm" and tile.args[-1] > 255:
        return np.fromfile(image.filename, ">u2", math.prod(shape), offset=tile.offset).reshape(shape)
    if image.format == "JPEG2000":
        from imagecodecs import jpeg2k_decode

        with open(image.filename, "rb") as file:
            data = file.read()
        # In the SIZ segment, which starts the codestream, byte 42 is the first component's depth less one.
        if data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F >= 8:
            return jpeg2k_decode(data)
    return None
