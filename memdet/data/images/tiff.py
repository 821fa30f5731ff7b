"""Decoding TIFF as microscopes, satellites and other instruments write it, with any number of bands and pages.

Bands are counted from 0 through the first page, and then on through the pages that have the same shape and type.
"""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffPage

from memdet.data.images.decoding import BLENDING_BYTES, TURNS, Picture, opened, orientation_of
from memdet.data.images.levels import PixelRule, Pixels, require_bands, unclear_bands
from memdet.data.images.refusals import RAW, TOO_LARGE, ImageError
from memdet.data.images.transparency import apply_alpha, is_measurement, opaque_value
from memdet.data.limits import MAX_PIXELS

MAX_VALUES = 4 * MAX_PIXELS  # of all bands that are decoded together
PAGES_COUNTED = 1000
MOST_BANDS_LAST = 32  # a page that is wider than this is a picture, and not one row of an array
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
    """An open TIFF file that is not yet decoded. It has the same members as a `decoding.Picture`."""

    alpha: Pixels | None = None

    def __init__(self, path: str | os.PathLike[str], file: TiffFile, rule: PixelRule) -> None:
        self._path = path
        self._file = file
        if not file.pages:
            raise ImageError(path, "the TIFF is damaged: it has no page.")
        page = self._page = self._main_page()
        if DNG_VERSION_TAG in file.pages.first.tags or page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
            raise ImageError(path, RAW)

        self._array_shape = self._bands_last_shape()
        if self._array_shape:
            height, width, self._band_count = self._array_shape
        else:
            height, width, self._band_count = page.imagelength, page.imagewidth, _band_count(page)
        self.size = width, height
        if width * height > MAX_PIXELS:
            raise ImageError(path, TOO_LARGE)
        if width * height * self._band_count > MAX_VALUES:
            raise ImageError(path, f"the image's {self._band_count} bands hold over {MAX_VALUES:,} values. Keep fewer.")

        tag = page.tags.valueof(ORIENTATION_TAG)
        self.orientation = int(tag) if tag in TURNS else 1
        # Values of 8 bits are inverted as they are read. Deeper ones can be only once they have been scaled.
        self.inverted = page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample > 8
        self._alpha_band = None
        if rule.colours == "auto":
            self._alpha_band = _alpha_band(page)

    def reduce(self, long_side: float) -> int:
        """A TIFF is always decoded at its full size."""
        return 1

    @property
    def value_bytes(self) -> int:
        """The most memory that one pixel takes until it has 8 bits."""
        sample_bytes = self._page.dtype.itemsize if self._page.dtype else 1
        total = max(self._band_count, 3) * sample_bytes  # the decoded pages
        total += 3 * sample_bytes  # the chosen bands
        if sample_bytes == 2:
            total += 3 * 4  # those again as floats
        if self._alpha_band is not None:
            total += BLENDING_BYTES
        return total

    def decode(self, bands: Sequence[int] | None) -> NDArray[Any]:
        """Return (height, width, 1 or 3) values, with NaN where GDAL's tag says that there are none."""
        bands = bands or self._default_bands()
        per_page = self._band_count
        if self._array_shape:
            require_bands(bands, per_page)
            for page in self._file.series[0]:
                self._require_whole(page)
            return self._file.asarray(maxworkers=1)[..., list(bands)]

        last_page = max(bands) // per_page
        pages = list(islice(self._pages_like_the_main(), last_page + 1))
        require_bands(bands, len(pages) * per_page)
        places = [divmod(band, per_page) for band in bands]  # each band's page, and its number within that page
        wanted_pages = {page_number for page_number, _ in places}
        decoded = {page_number: self._samples(pages[page_number]) for page_number in wanted_pages}
        values = np.stack([decoded[page_number][..., band] for page_number, band in places], axis=-1)
        values = self._with_nan_for_no_data(values)
        if last_page == 0:  # otherwise the bands of several pages are combined, and no one alpha is theirs
            values, self.alpha = self._with_alpha(values, decoded[0], bands)
        return values

    def unread(self) -> str:
        """Say what `decode` leaves out when no bands are chosen, if anything."""
        if self._array_shape:
            return ""
        page_count = 0
        for page in islice(self._full_pages(), PAGES_COUNTED):
            if page.imagelength * page.imagewidth >= math.prod(self.size):  # a smaller page is a preview
                page_count += 1
        if page_count > 1:
            return self._describe_unread_pages(page_count)
        if self._page.photometric == PHOTOMETRIC.RGB and self._colour_count() > 3:
            return (
                f"it has {self._band_count} bands, and only red, green and blue are read. "
                "Choose with dataloader.dataset.bands, counted from 0; [0,1,2] keeps these."
            )
        if self._may_be_grey_and_alpha():
            return "it has 2 bands, and only the first is read. Choose with dataloader.dataset.bands; [0] keeps it."
        return ""

    def _describe_unread_pages(self, page_count: int) -> str:
        counted = f"{page_count:,}"
        if page_count == PAGES_COUNTED:
            counted += " or more"
        if self._band_count == 1:
            advice = "Choose one or three, counted from 0, as in dataloader.dataset.bands=[0,1,2]; [0] keeps the first."
        else:
            advice = (
                "Choose with dataloader.dataset.bands; [0,1,2] keeps the first. "
                f"Bands are counted on through the pages, {self._band_count} to each."
            )
        return f"it has {counted} pages, and only the first is read. {advice}"

    def _with_nan_for_no_data(self, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype == np.uint8:
            return values
        stated = str(self._page.tags.valueof(GDAL_NODATA_TAG))
        try:
            no_data = float(stated.replace(",", "."))  # some writers follow their locale
        except ValueError:  # there is no such tag
            return values
        with np.errstate(over="ignore"):
            is_hole = values == no_data
        if is_hole.any():
            values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
            values[is_hole] = np.nan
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
        is_premultiplied = EXTRASAMPLE.ASSOCALPHA in self._page.extrasamples
        if is_premultiplied and not _needs_pillow(self._page):  # Pillow undoes that itself
            values = _unmultiplied(values, band)
        return apply_alpha(values, band)

    def _require_whole(self, page: Any) -> None:
        """Refuse a file that is cut off. Some releases of tifffile would fill in black for what it lacks."""
        if page is None or len(page.dataoffsets) < math.prod(page.chunked):
            raise ImageError(self._path, CUT_OFF)
        if page.is_contiguous:  # its size is known, and some writers state too large a one
            ends = [page.dataoffsets[0] + page.nbytes]
        else:
            ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=False)]
        if max(ends, default=math.inf) > self._file.filehandle.size:
            raise ImageError(self._path, CUT_OFF)

    def _full_pages(self) -> Iterator[Any]:
        """Yield the pages that are marked neither as a smaller copy nor as a mask."""
        pages: Any = self._file.pages
        return (page for page in pages if not page.is_reduced and not page.is_mask)

    def _main_page(self) -> Any:
        """Return the first page that is no thumbnail. Not every writer marks its thumbnail as one."""
        pages = list(islice(self._full_pages(), 2))
        if not pages:
            return self._file.pages.first
        if len(pages) == 1:
            return pages[0]
        first, second = pages
        if 2 * first.imagewidth <= second.imagewidth and 2 * first.imagelength <= second.imagelength:
            return second
        return first

    def _pages_like_the_main(self) -> Iterator[Any]:
        main = self._page
        yield main
        for page in self._full_pages():
            if page.index != main.index and (page.shaped, page.dtype) == (main.shaped, main.dtype):
                yield page

    def _bands_last_shape(self) -> tuple[int, int, int] | None:
        """Return the shape of a (height, width, bands) array that tifffile wrote, or None for any other file.

        tifffile writes such an array as one page for each row, and notes the shape in the first page's description.
        """
        page = self._page
        is_one_row = page.samplesperpixel == 1 and page.imagewidth < min(page.imagelength, MOST_BANDS_LAST)
        if not page.is_shaped or not is_one_row:
            return None
        shape = self._file.series[0].shape
        if page.description.startswith("{"):
            stated_shape = json.loads(page.description)["shape"]
            if math.prod(shape) < math.prod(stated_shape):
                raise ImageError(self._path, CUT_OFF)
        if len(shape) == 3 and shape[0] > shape[2]:
            return shape[0], shape[1], shape[2]
        return None

    def _colour_count(self) -> int:
        """Count the bands that are not marked as alpha."""
        alpha_count = sum(extra != EXTRASAMPLE.UNSPECIFIED for extra in self._page.extrasamples)
        return self._band_count - alpha_count

    def _may_be_grey_and_alpha(self) -> bool:
        """Not every writer marks alpha as such."""
        return self._colour_count() == 2 and self._page.dtype == np.uint8 and not self._array_shape

    def _default_bands(self) -> Sequence[int]:
        if self._page.photometric not in GREYS or self._colour_count() == 3:
            return range(min(self._band_count, 3))
        if self._colour_count() == 1 or self._may_be_grey_and_alpha():
            return [0]
        raise unclear_bands(self._band_count)

    def _samples(self, page: TiffPage) -> NDArray[Any]:
        """Return a page as (height, width, bands)."""
        self._require_whole(page)
        if _needs_pillow(page):
            return self._through_pillow(page)
        if page.dtype is None or page.dtype.kind == "c":
            raise ImageError(self._path, "its pixels are not real numbers. Save the magnitude of complex ones.")
        values = page.asarray(squeeze=False, maxworkers=1)  # (planes, depth, height, width, samples)
        values = np.moveaxis(values, (2, 3), (0, 1)).reshape(page.imagelength, page.imagewidth, -1)
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            return _from_palette(page, values)
        if values.dtype not in (np.uint8, np.bool_):
            return values

        values = values.view(np.uint8)
        if isinstance(page.bitspersample, int) and page.bitspersample < 8:
            white = 2**page.bitspersample - 1
            values = (values.astype(np.uint16) * 255 // white).astype(np.uint8)
        if page.photometric != PHOTOMETRIC.MINISWHITE:
            return values
        inverted = 255 - values
        if self._alpha_band is not None:
            inverted[..., self._alpha_band] = values[..., self._alpha_band]
        return inverted

    def _through_pillow(self, page: TiffPage) -> NDArray[Any]:
        """Decode a page with Pillow, and turn it back to how it is stored, since Pillow turns it upright."""
        with opened(self._path) as image:
            image.seek(page.index)
            if self.orientation != 1:  # by its name, Pillow would map the file into memory with the sides swapped
                image.filename = ""  # type: ignore[attr-defined]
            swap, mirror_x, mirror_y = TURNS.get(orientation_of(image), (False, False, False))
            values = Picture(image).samples()
        if mirror_y:
            values = values[::-1]
        if mirror_x:
            values = values[:, ::-1]
        if swap:
            values = values.swapaxes(0, 1)
        return values


def _band_count(page: TiffPage) -> int:
    if page.photometric in (*GREYS, PHOTOMETRIC.RGB):
        return page.samplesperpixel * page.imagedepth
    return 3  # a palette, CMYK and the other colour spaces are converted to RGB


def _from_palette(page: Any, values: NDArray[Any]) -> Pixels:
    """Look up the colours of (height, width, 1 or 2) values: an index, and perhaps alpha."""
    palette = page.colormap.T  # (entries, 3)
    if palette.max() > 255:  # the standard asks for 16 bits, and some writers leave it at 8
        palette = palette >> 8
    colours = palette.astype(np.uint8)[values[..., 0].astype(np.uint16)]
    if _alpha_band(page) is None:
        return colours
    return np.dstack([colours, values[..., 1].astype(np.uint8)])


def _alpha_band(page: TiffPage) -> int | None:
    """Return the place, among the bands that `Tiff._samples` gives, of the one that the page calls alpha."""
    alpha_extras = [index for index, extra in enumerate(page.extrasamples) if extra in ALPHAS]
    if not alpha_extras or page.imagedepth > 1:
        return None
    if _needs_pillow(page):  # which keeps the alpha of RGBA alone
        is_rgba = page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4
        return 3 if is_rgba else None
    if page.photometric == PHOTOMETRIC.PALETTE and page.samplesperpixel == 2:
        return 3  # after the three colours that the index stands for
    first_extra = page.samplesperpixel - len(page.extrasamples)
    return first_extra + alpha_extras[0]


def _unmultiplied(values: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    """Return the colours of pixels that were stored multiplied by their alpha."""
    opacity = alpha[..., None] / np.float32(opaque_value(alpha))
    colours = values / np.where(opacity > 0, opacity, 1)
    if values.dtype == np.uint8:
        return np.rint(colours.clip(0, 255)).astype(np.uint8)
    return colours


def _needs_pillow(page: TiffPage) -> bool:
    """Pillow converts other colour spaces and premultiplied alpha, and has the codecs of faxes and old scanners."""
    return (
        page.photometric not in (*GREYS, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
        or (page.dtype == np.uint8 and page.samplesperpixel == 4 and EXTRASAMPLE.ASSOCALPHA in page.extrasamples)
        or page.compression in LEFT_TO_PILLOW
        or page.compression not in TIFF.DECOMPRESSORS
    )
