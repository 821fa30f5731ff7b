"""What is kept of an image's pixels, to recognise its copies."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.images.levels import PixelRule
from memdet.data.images.reading import UPRIGHT_TURNS, Size

GREY_SIDE, COLOUR_SIDE = 32, 8  # in cells. JPEG keeps colour more coarsely than brightness.
DECODED_SIDE = 4 * GREY_SIDE  # a JPEG is decoded no larger than it takes to have this long side
ROWS_AT_ONCE = 256
OWN_RANGE = PixelRule("per-image")  # the dataset's range is known only once every image has been seen


@dataclass(frozen=True, slots=True)
class Thumbnail:
    """The upright image squeezed into a square, so that a resized or stretched copy has nearly the same one."""

    grey: bytes  # (GREY_SIDE, GREY_SIDE)
    colour: bytes  # (COLOUR_SIDE, COLOUR_SIDE, 2), Cb and Cr
    short_side: int  # of the image, in pixels
    digest: bytes  # of the decoded pixels
    reduction: int = 1  # by which they were decoded smaller. Digests compare only where this is equal.


def thumbnail_of(decoded: Image.Image | NDArray[Any], stored: Size, orientation: int, reduction: int) -> Thumbnail:
    """Make the thumbnail of an RGB image, or of (height, width, 1 or 3) values of any depth.

    `stored` is the size in the file, and `reduction` the divisor by which the image was decoded smaller.
    """
    digest = hashlib.sha256(repr((stored, orientation)).encode())
    if isinstance(decoded, np.ndarray):
        if decoded.dtype != np.uint8:
            digest.update(np.ascontiguousarray(decoded).data)
        pixels = OWN_RANGE.to_8_bits(decoded)
        decoded = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
    for top in range(0, decoded.height, ROWS_AT_ONCE):  # in strips, since a whole copy could take gigabytes
        strip = decoded.crop((0, top, decoded.width, min(top + ROWS_AT_ONCE, decoded.height)))
        digest.update(strip.tobytes())

    # The last row and column of a reduced JPEG reach beyond the image.
    right = min(stored[0] / reduction, decoded.width)
    bottom = min(stored[1] / reduction, decoded.height)
    extent = (0, 0, right, bottom)
    square = decoded.resize((GREY_SIDE, GREY_SIDE), Image.Resampling.BILINEAR, extent, reducing_gap=3)
    if orientation in UPRIGHT_TURNS:
        square = square.transpose(UPRIGHT_TURNS[orientation])
    square = square.convert("YCbCr")
    grey = np.asarray(square)[..., 0]
    colour = np.asarray(square.reduce(GREY_SIDE // COLOUR_SIDE))[..., 1:]
    return Thumbnail(grey.tobytes(), colour.tobytes(), min(stored), digest.digest(), reduction)
