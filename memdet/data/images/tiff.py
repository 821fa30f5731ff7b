"""TIFF as instruments write it. Bands are counted from 0 through the first page, and on through the pages like it."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage

from memdet.data.images.decoding import (
    BLENDING_BYTES,
    RAW,
    TOO_LARGE,
    TURNS,
    ImageError,
    Picture,
    opened,
    orientation_of,
)
from memdet.data.images.levels import PixelRule, Pixels, require_bands, unclear_bands
from memdet.data.images.transparency import apply_alpha, is_measurement, opaque_value
from memdet.data.limits import MAX_PIXELS

MAX_VALUES = 4 * MAX_PIXELS  # of all bands that are decoded together
PAGES_COUNTED = 1000
GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# The three compressions of faxes, and the old JPEG. By number, since tifffile has renamed them.
LEFT_TO_PILLOW = (2, 3, 4, 6)
ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
CUT_OFF = "the file ends before its pixels do. Was it copied whole?"
ORIENTATION_TAG, GDAL_NODATA_TAG, DNG_VERSION_TAG = 274, 42113, 50706

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it remarks on every odd tag of every file


@contextmanager
def open_tiff(path: str | os.PathLike[str], rule: PixelRule) -> Iterator["Tiff"]:
    # As plain pages: for these formats tifffile would read ahead, or keep pages without their tags.
    with TiffFile(path, is_lsm=False, is_ndpi=False, is_scanimage=False) as file:
        yield Tiff(path, file, rule)


class Tiff:
    """Has the members of a `Picture`."""

    alpha: Pixels | None = None

    def __init__(self, path: str | os.PathLike[str], file: TiffFile, rule: PixelRule) -> None:
        self._path, self._file = path, file
        if not file.pages:
            raise ImageError(path, "the TIFF is damaged: it has no page.")
        page = self._page = self._main_page()
        if DNG_VERSION_TAG in file.pages.first.tags or page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
            raise ImageError(path, RAW)
        self._array_shape = self._bands_last_shape()
        height, width, self._count = self._array_shape or (page.imagelength, page.imagewidth, _band_count(page))
        self.size = width, height
        if width * height > MAX_PIXELS:
            raise ImageError(path, TOO_LARGE)
        if width * height * self._count > MAX_VALUES:
            raise ImageError(path, f"the image's {self._count} bands hold over {MAX_VALUES:,} values. Keep fewer.")
        tag = page.tags.valueof(ORIENTATION_TAG)
        self.orientation = int(tag) if tag in TURNS else 1
        self.inverted = page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample > 8
        self._alpha_band = _alpha_band(page) if rule.colours == "auto" else None

    def reduce(self, long_side: float) -> int:
        return 1

    @property
    def value_bytes(self) -> int:
        """The most that a pixel takes until it has 8 bits: its pages, the chosen bands, and those as floats."""
        size = self._page.dtype.itemsize if self._page.dtype else 1
        blending = 0 if self._alpha_band is None else BLENDING_BYTES
        return (max(self._count, 3) + 3) * size + (3 * 4 if size == 2 else 0) + blending

    def decode(self, bands: Sequence[int] | None) -> NDArray[Any]:
        """Return (height, width, 1 or 3) values, with NaN where GDAL's tag says that there are none."""
        bands = bands or self._default_bands()
        if self._array_shape:
            require_bands(bands, self._count)
            for page in self._file.series[0]:
                self._require_whole(page)
            return self._file.asarray(maxworkers=1)[..., list(bands)]
        pages = list(islice(self._stack(), max(bands) // self._count + 1))
        require_bands(bands, len(pages) * self._count)
        decoded = {index: self._samples(pages[index]) for index in {band // self._count for band in bands}}
        values = np.stack([decoded[band // self._count][..., band % self._count] for band in bands], -1)
        with suppress(ValueError), np.errstate(over="ignore"):
            no_data = float(str(self._page.tags.valueof(GDAL_NODATA_TAG)).replace(",", "."))
            if values.dtype != np.uint8 and (holes := values == no_data).any():
                values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
                values[holes] = np.nan
        if max(bands) < self._count:  # else the bands of several pages are combined, and no one alpha is theirs
            values, self.alpha = self._with_alpha(values, decoded[0], bands)
        return values

    def _with_alpha(
        self, values: NDArray[Any], samples: NDArray[Any], bands: Sequence[int]
    ) -> tuple[NDArray[Any], Pixels | None]:
        """Apply the alpha among a page's `samples` to the `values` of its chosen bands."""
        if self._alpha_band is None or self._alpha_band in bands:
            return values, None
        band = samples[..., self._alpha_band]
        if is_measurement(band):
            return values, None
        if EXTRASAMPLE.ASSOCALPHA in self._page.extrasamples and not _needs_pillow(self._page):
            values = _unmultiplied(values, band)
        return apply_alpha(values, band)

    def _require_whole(self, page: Any) -> None:
        """Some releases of tifffile fill in black for what a file lacks."""
        if page is None or len(page.dataoffsets) < math.prod(page.chunked):
            raise ImageError(self._path, CUT_OFF)
        if page.is_contiguous:  # its size is known, and some writers state too large a one
            ends = [page.dataoffsets[0] + page.nbytes]
        else:
            ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=False)]
        if max(ends, default=math.inf) > self._file.filehandle.size:
            raise ImageError(self._path, CUT_OFF)

    def unread(self) -> str:
        """Say what is left out when no bands are chosen."""
        if self._array_shape:
            return ""
        size = math.prod(self.size)
        later = islice(self._full_pages(), PAGES_COUNTED)
        pages = sum(page.imagelength * page.imagewidth >= size for page in later)  # a smaller one is a preview
        advice = "Choose one or three, counted from 0, as in dataloader.dataset.bands=[0,1,2]; [0] keeps the first."
        if pages > 1:
            counted = f"{pages:,}{' or more' if pages == PAGES_COUNTED else ''}"
            numbering = f" Bands are counted on through the pages, {self._count} to each." if self._count > 1 else ""
            advice = advice if self._count == 1 else "Choose with dataloader.dataset.bands; [0,1,2] keeps the first."
            return f"it has {counted} pages, and only the first is read. {advice}{numbering}"
        if self._page.photometric == PHOTOMETRIC.RGB and self._colours() > 3:
            advice = "Choose with dataloader.dataset.bands, counted from 0; [0,1,2] keeps these."
            return f"it has {self._count} bands, and only red, green and blue are read. {advice}"
        if self._may_be_grey_and_alpha():
            return "it has 2 bands, and only the first is read. Choose with dataloader.dataset.bands; [0] keeps it."
        return ""

    def _full_pages(self) -> Iterator[Any]:
        pages: Any = self._file.pages
        return (page for page in pages if not page.is_reduced and not page.is_mask)

    def _main_page(self) -> Any:
        """Return the first page that is no thumbnail, which not every writer marks as one."""
        first, *rest = list(islice(self._full_pages(), 2)) or [self._file.pages.first]
        is_small = rest and 2 * first.imagewidth <= rest[0].imagewidth and 2 * first.imagelength <= rest[0].imagelength
        return rest[0] if is_small else first

    def _stack(self) -> Iterator[Any]:
        first = self._page
        yield first
        for page in self._full_pages():
            if page.index != first.index and (page.shaped, page.dtype) == (first.shaped, first.dtype):
                yield page

    def _bands_last_shape(self) -> tuple[int, int, int] | None:
        """tifffile writes an array of height x width x bands as a page for each row, and notes its shape."""
        page = self._page
        if page.is_shaped and page.samplesperpixel == 1 and page.imagewidth < min(page.imagelength, 32):
            shape = self._file.series[0].shape
            stated = json.loads(page.description)["shape"] if page.description.startswith("{") else shape
            if math.prod(shape) < math.prod(stated):
                raise ImageError(self._path, CUT_OFF)
            if len(shape) == 3 and shape[0] > shape[2]:
                return shape[0], shape[1], shape[2]
        return None

    def _colours(self) -> int:
        return self._count - sum(extra != EXTRASAMPLE.UNSPECIFIED for extra in self._page.extrasamples)

    def _may_be_grey_and_alpha(self) -> bool:
        """Not every writer marks alpha as such."""
        return self._colours() == 2 and self._page.dtype == np.uint8 and not self._array_shape

    def _default_bands(self) -> Sequence[int]:
        if self._page.photometric not in GREYS or self._colours() == 3:
            return range(min(self._count, 3))
        if self._colours() == 1 or self._may_be_grey_and_alpha():
            return [0]
        raise unclear_bands(self._count)

    def _samples(self, page: TiffPage) -> NDArray[Any]:
        """Return a page as (height, width, bands)."""
        self._require_whole(page)
        if _needs_pillow(page):
            return self._through_pillow(page)
        if page.dtype is None or page.dtype.kind == "c":
            raise ImageError(self._path, "its pixels are not real numbers. Save the magnitude of complex ones.")
        values = np.moveaxis(page.asarray(squeeze=False, maxworkers=1), (2, 3), (0, 1))
        values = values.reshape(page.imagelength, page.imagewidth, -1)
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)  # some writers leave it at 8 bits
            colours = palette.astype(np.uint8)[values[..., 0].astype(np.uint16)]
            return colours if _alpha_band(page) is None else np.dstack([colours, values[..., 1].astype(np.uint8)])
        if values.dtype not in (np.uint8, np.bool_):
            return values
        values = values.view(np.uint8)
        if isinstance(page.bitspersample, int) and page.bitspersample < 8:
            values = (values.astype(np.uint16) * 255 // (2**page.bitspersample - 1)).astype(np.uint8)
        if page.photometric != PHOTOMETRIC.MINISWHITE:
            return values
        inverted = 255 - values
        if self._alpha_band is not None:
            inverted[..., self._alpha_band] = values[..., self._alpha_band]
        return inverted

    def _through_pillow(self, page: TiffPage) -> NDArray[Any]:
        with opened(self._path) as image:
            image.seek(page.index)
            if self.orientation != 1:  # by its name, Pillow would map the file into memory with the sides swapped
                image.filename = ""  # type: ignore[attr-defined]
            swap, mirror_x, mirror_y = TURNS.get(orientation_of(image), (False,) * 3)
            upright = Picture(image).samples()
        values = upright[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
        return values.swapaxes(0, 1) if swap else values


def _band_count(page: TiffPage) -> int:
    is_converted = page.photometric not in (*GREYS, PHOTOMETRIC.RGB)
    return 3 if is_converted else page.samplesperpixel * page.imagedepth


def _alpha_band(page: TiffPage) -> int | None:
    """Return the place, among the bands that `Tiff._samples` gives, of the one that the page calls alpha."""
    extras = [index for index, extra in enumerate(page.extrasamples) if extra in ALPHAS]
    if not extras or page.imagedepth > 1:
        return None
    if page.photometric == PHOTOMETRIC.PALETTE and page.samplesperpixel == 2:
        return None if _needs_pillow(page) else 3
    if _needs_pillow(page):
        return 3 if page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4 else None
    return page.samplesperpixel - len(page.extrasamples) + extras[0]


def _unmultiplied(values: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    """Return the colours of pixels that were stored multiplied by their alpha."""
    opacity = alpha[..., None] / np.float32(opaque_value(alpha))
    colours = values / np.where(opacity > 0, opacity, 1)
    return np.rint(colours.clip(0, 255)).astype(np.uint8) if values.dtype == np.uint8 else colours


def _needs_pillow(page: TiffPage) -> bool:
    """Pillow converts other colour spaces and premultiplied alpha, and has the codecs of faxes and old scanners."""
    return (
        page.photometric not in (*GREYS, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
        or (page.dtype == np.uint8 and page.samplesperpixel == 4 and EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
        or page.compression in LEFT_TO_PILLOW
        or page.compression not in TIFF.DECOMPRESSORS
    )
