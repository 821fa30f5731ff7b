"""Why an image cannot be read, in words that tell the user what to do about it."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image, UnidentifiedImageError

from memdet.data.images.levels import BIT_DEPTH, BandsError
from memdet.data.limits import MAX_PIXELS
from memdet.errors import DataError

File = str | os.PathLike[str] | io.BytesIO

HEIC = (
    "this is a HEIC (HEIF) photo, which memdet does not read. Convert it to JPEG or PNG, as with ImageMagick's "
    "`magick mogrify -format jpg *.heic`."
)
RAW = "this is a camera RAW file, which memdet does not read. Convert it to JPEG or TIFF, as with darktable or rawpy."
DICOM = "this is a DICOM file, which memdet does not read. Convert it to 16-bit PNG or TIFF, as with pydicom."
TOO_LARGE = f"the image has over {MAX_PIXELS:,} pixels, and is decoded whole. Split it into parts."
REFUSED_SUFFIXES = {
    **dict.fromkeys([".heic", ".heif", ".hif"], HEIC),
    **dict.fromkeys([".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"], RAW),
    **dict.fromkeys([".dcm", ".dicom"], DICOM),
}

TIFF_HEADS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
RAW_HEADS = (b"FUJIFILMCCD", b"IIRO", b"IIRS", b"MMOR", b"IIU\0")  # Fujifilm, Olympus and Panasonic
HEAD_BYTES = 132  # DICOM's signature ends here


class ImageError(DataError):
    """One image cannot be read. `kind` is the kind of problem that `memdet check` reports for it."""

    def __init__(self, path: Any, cause: str, kind: str = "bad-image") -> None:
        super().__init__(path, cause, kind)
        self.path = path
        self.cause = cause
        self.kind = kind

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


@contextmanager
def named_errors(path: File) -> Iterator[None]:
    """Turn whatever goes wrong in opening or decoding an image into an ImageError that names the file."""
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
        cause = getattr(error, "strerror", None) or error
        raise ImageError(path, f"the image cannot be read: {cause}.") from None


def checked_head(path: str | os.PathLike[str]) -> bytes:
    """Return a file's first bytes, or raise an ImageError if they show a format that memdet does not read.

    The content decides, since a file's suffix is often wrong.
    """
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    if _is_heic(head):
        raise ImageError(path, HEIC)
    if _is_raw(head, _suffix(path)):
        raise ImageError(path, RAW)
    if head[128:] == b"DICM" and not head.startswith(TIFF_HEADS):
        raise ImageError(path, DICOM)
    return head


def _brand(head: bytes) -> bytes:
    """Return the four letters by which an ISO media file, such as HEIC, AVIF or CR3, says what it holds."""
    if head[4:8] != b"ftyp":
        return b""
    return head[8:12]


def _is_heic(head: bytes) -> bool:
    brand = _brand(head)
    if brand in (b"mif1", b"mif2", b"msf1"):  # AVIF may have these brands too, and then lists its own after them
        return b"avi" not in head[:64]
    return brand.startswith(b"he")


def _is_raw(head: bytes, suffix: str) -> bool:
    if head.startswith(TIFF_HEADS):
        # Most RAW files are TIFFs whose first page is a small preview, which would be read without any error.
        return head[8:11] == b"CR\2" or REFUSED_SUFFIXES.get(suffix) == RAW
    return _brand(head) == b"crx " or head.startswith(RAW_HEADS)


def _suffix(path: Any) -> str:
    return os.path.splitext(str(path))[1].lower()


def _why_unidentified(path: File) -> str:
    head = path.getvalue() if isinstance(path, io.BytesIO) else checked_head(path)
    if not head:
        return "the file is empty."
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not an image. Run `git lfs pull`."
    if head.startswith(TIFF_HEADS):
        return f"this TIFF is damaged, or has a layout that is not read under dataloader.dataset.levels={BIT_DEPTH}."
    return REFUSED_SUFFIXES.get(_suffix(path), "the file is damaged, or is not a JPEG, PNG, BMP, TIFF or WebP image.")
