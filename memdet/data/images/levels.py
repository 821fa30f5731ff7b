"""How deep pixels (those of over 8 bits) and several bands become three channels of 8 bits.

Pixels of 8 bits always keep their values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.options import DatasetOptions

Pixels = NDArray[np.uint8]
Range = tuple[float, float]  # the values that become black and white

BIT_DEPTH = "bit-depth"  # the value of `levels` under which each image is scaled by its own bit depth
SENSOR_DEPTHS = (8, 10, 12, 14, 16)
IMAGE_PERCENTILES = 0.1, 99.9  # of an image's values, which leaves out dead and hot pixels
DATASET_PERCENTILES = 1, 99  # of the images' lows, and of their highs
SAMPLED_PIXELS = 1 << 17
NO_DATA_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31) + 1, -(2**31))  # as GIS tools fill holes
LARGEST_VALUE = 1e30  # beyond it lie other fillers: float32's limits, and netCDF's 9.97e36
FILLER_GAP = 4  # a value that lies this many times the range of all others away from them is a filler
FEWEST_VALUES_FOR_FILLERS = 16  # among fewer distinct values, a far one may well be data
ENOUGH_GREYS = 64
VALUES_AT_ONCE = 1 << 20


class BandsError(ValueError):
    """The image is sound, but `bands` does not say how to show it."""


@dataclass(frozen=True)
class PixelRule:
    """The keys of `dataloader.dataset` that decide an image's pixels.

    When a dataset of deep images is checked, `levels=auto` is replaced with the range that the images have.
    """

    levels: str | Range | tuple[Range, Range, Range] = "auto"
    bands: tuple[int, ...] | None = None
    colours: str = "auto"  # or `stored`, which takes no notice of alpha and of HDR

    @classmethod
    def of(cls, levels: Any = "auto", bands: Any = "auto", colours: Any = "auto") -> "PixelRule":
        """Make a rule from the values of the config's keys, or raise a ConfigError."""
        checked = DatasetOptions(levels=levels, bands=bands, colours=colours)
        levels, bands = checked.levels, checked.bands
        if not isinstance(levels, str):  # tuples, since a rule must be hashable
            levels = tuple(tuple(level) if isinstance(level, list) else level for level in levels)
        if bands == "auto":
            return cls(levels, None, colours)
        return cls(levels, tuple(bands), colours)

    @classmethod
    def of_dataset(cls, options: DatasetOptions) -> "PixelRule":
        return cls.of(options.levels, options.bands, options.colours)

    def keys(self) -> dict[str, Any]:
        """Return the config's keys, as plain data."""
        keys: dict[str, Any] = {"levels": self.levels, "bands": "auto"}
        if not isinstance(self.levels, str):
            keys["levels"] = np.array(self.levels).tolist()
        if self.bands:
            keys["bands"] = list(self.bands)
        if self.colours != "auto":
            keys["colours"] = self.colours
        return keys

    def levels_note(self) -> str:
        if self.levels == "per-image":
            how = "by each image's own percentiles"
        elif isinstance(self.levels, str):
            how = "by each image's own bit depth"
        else:
            ranges = ", ".join(f"{low:.10g} to {high:.10g}" for low, high in np.reshape(self.levels, (-1, 2)))
            how = f"from {ranges} onto 0 to 255"
        return f"Pixels of over 8 bits are scaled {how} (dataloader.dataset.levels={self.keys()['levels']})."

    def bands_note(self) -> str:
        if not self.bands:
            return ""
        if len(self.bands) == 1:
            shown = f"Band {self.bands[0]} is grey"
        else:
            red, green, blue = self.bands
            shown = f"Bands {red}, {green} and {blue} are red, green and blue"
        return f"{shown}, counting from 0 (dataloader.dataset.bands={list(self.bands)})."

    def to_8_bits(self, values: NDArray[Any]) -> Pixels:
        """Scale (height, width, 1 or 3) values. NaN, which stands for no data, becomes black."""
        if values.dtype == np.uint8:
            return values
        if self.levels == BIT_DEPTH or values.dtype == np.bool_:
            return _scale_by_bit_depth(values)
        if isinstance(self.levels, str):
            return _stretch(values, _single_image_range(values, prefer_bit_depth=self.levels == "auto"))
        return _stretch(values, self.levels)


DEFAULT_RULE = PixelRule()


def require_bands(bands: Sequence[int], count: int) -> None:
    """Raise a BandsError unless an image with `count` bands has all of `bands`."""
    if max(bands) < count:
        return
    has = f"{count} bands or pages, 0 to {count - 1}" if count > 1 else "one band, 0"
    raise BandsError(f"dataloader.dataset.bands is {list(bands)}, but the image has {has}.")


def unclear_bands(count: int) -> BandsError:
    example = "[0,1,1]" if count == 2 else "[2,1,0]"
    return BandsError(
        f"the image has {count} bands, and the model takes three. Choose those for red, green and blue, counted from "
        f"0, as in dataloader.dataset.bands={example}, or one band for grey."
    )


def sampled(values: NDArray[Any]) -> NDArray[Any]:
    """Return an even grid of an image's pixels, enough for statistics."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / SAMPLED_PIXELS))
    return values[::step, ::step]


def own_range(values: NDArray[Any]) -> Range | None:
    """Return the range that holds nearly all of an image's data, or None if it holds no data."""
    data = np.sort(sampled(values).astype(np.float64), axis=None)
    is_data = (np.abs(data) < LARGEST_VALUE) & ~np.isin(data, NO_DATA_VALUES)  # NaN fails the first
    data = _without_fillers(data[is_data])
    if not len(data):
        return None
    low, high = _outer_percentiles(data, data, IMAGE_PERCENTILES)
    if low < high:
        return low, high
    return float(data[0]), float(data[-1])  # a few specks on a flat ground are all that this image shows


def dataset_range(ranges: Sequence[Range]) -> Range:
    """Return one range that holds nearly every image's own. Blank images have no say, unless all are blank."""
    not_blank = [(low, high) for low, high in ranges if low < high]
    lows, highs = np.array(not_blank or ranges).T
    low, high = _outer_percentiles(lows, highs, DATASET_PERCENTILES)
    if low == high:
        if low < 0 or high >= 2**16:  # no bit depth holds this value, and the range must not be empty
            high += 1
        return _depth_range(low, high, fractions=True)
    digits = 5 - math.floor(math.log10(high - low))  # short to read, and far finer than one grey
    return round(low, digits), round(high, digits)


def greys(own: Range, levels: Any) -> float:
    """Return how many of the 255 steps of grey the values in `own` span under `levels`."""
    low, high = np.reshape(levels, (-1, 2)).T  # (1 or 3,) each
    span = np.clip(own[1], low, high) - np.clip(own[0], low, high)
    return float((255 * span / (high - low)).max())


def _without_fillers(data: NDArray[np.float64]) -> NDArray[np.float64]:
    """Drop a lowest or highest value that lies far from all others, like a mosaic's border of zeros."""
    distinct = np.unique(data)
    if len(distinct) < FEWEST_VALUES_FOR_FILLERS:
        return data
    inner_low, inner_high = distinct[1], distinct[-2]
    reach = FILLER_GAP * (inner_high - inner_low)
    return data[(data >= inner_low - reach) & (data <= inner_high + reach)]


def _outer_percentiles(lows: NDArray[Any], highs: NDArray[Any], percentiles: tuple[float, float]) -> Range:
    low = np.percentile(lows, percentiles[0], method="lower")
    high = np.percentile(highs, percentiles[1], method="higher")
    return float(low), float(high)


def _single_image_range(values: NDArray[Any], prefer_bit_depth: bool) -> Range:
    """Choose the range for an image that has no dataset to take it from.

    With `prefer_bit_depth` it is that of the image's bit depth, unless this would leave the image nearly flat.
    Otherwise it is the image's own.
    """
    own = own_range(values) or (0, 0)
    is_float = values.dtype.kind == "f"
    known = values[np.isfinite(values)] if is_float else values
    depth: Range = (0, 1)
    if known.size:
        depth = _depth_range(float(known.min()), float(known.max()), fractions=is_float)

    if own[0] == own[1]:
        return depth
    if prefer_bit_depth and (depth == (0, 1) or greys(own, depth) >= ENOUGH_GREYS):
        return depth
    return own


def _depth_range(low: float, high: float, fractions: bool) -> Range:
    """Return the range of the smallest sensor depth that holds these values. If none does, return their own.

    With `fractions`, the values may also run from 0 to 1.
    """
    whites = [2**bits - 1 for bits in SENSOR_DEPTHS]
    if fractions:
        whites.insert(0, 1)
    if low >= 0:
        for white in whites:
            if high <= white:
                return 0, white
    return low, high


def _scale_by_bit_depth(values: NDArray[Any]) -> Pixels:
    fractions = values.dtype.kind in "bf"
    values = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
    low, high = _depth_range(float(values.min()), float(values.max()), fractions)
    gain = 255 / ((high - low) or 1)
    return np.rint((values - low) * gain).astype(np.uint8)


def _stretch(values: NDArray[Any], levels: Any) -> Pixels:
    """Map one range, or one for each channel, onto 0 to 255."""
    float_type = np.result_type(values.dtype, np.float32)  # the smallest that holds the values exactly
    low, high = np.reshape(levels, (-1, 2)).astype(np.float64).T  # (1 or 3,) each
    gain = (255 / np.where(high > low, high - low, 1)).astype(float_type)
    low = low.astype(float_type)

    pixels = np.empty(np.broadcast_shapes(values.shape, low.shape), np.uint8)
    strip_rows = max(VALUES_AT_ONCE // values[0].size, 1)  # in strips, since floats of a whole scene take gigabytes
    with np.errstate(over="ignore", invalid="ignore"):
        for top in range(0, len(values), strip_rows):
            strip = values[top : top + strip_rows]
            scaled = np.rint((strip - low) * gain).clip(0, 255)
            if values.dtype.kind == "f":
                is_data = np.abs(strip, dtype=float_type) < LARGEST_VALUE
                scaled = np.where(is_data, scaled, 0)
            pixels[top : top + strip_rows] = scaled
    return pixels
