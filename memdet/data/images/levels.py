"""How deep pixels and several bands become three channels of 8 bits. Pixels of 8 bits keep their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.options import DatasetOptions

Pixels = NDArray[np.uint8]
Range = tuple[float, float]  # the values that become black and white

SENSOR_DEPTHS = (8, 10, 12, 14, 16)
IMAGE_PERCENTILES = 0.1, 99.9  # of an image's values, which leaves out dead and hot pixels
DATASET_PERCENTILES = 1, 99  # of the images' lows, and of their highs
SAMPLED_PIXELS = 1 << 17
NO_DATA_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31) + 1, -(2**31))  # as GIS tools fill holes
LARGEST_VALUE = 1e30  # beyond lie other fillers: float32's limits, and netCDF's 9.97e36
FILLER_GAP, FILLER_NEIGHBOURS = 4, 16
ENOUGH_GREYS = 64
VALUES_AT_ONCE = 1 << 20


class BandsError(ValueError):
    """The image is sound, but `bands` does not say how to show it."""


@dataclass(frozen=True)
class PixelRule:
    """The keys of `dataloader.dataset` for pixels. Checking deep images replaces `levels=auto` with their range."""

    levels: str | Range | tuple[Range, Range, Range] = "auto"
    bands: tuple[int, ...] | None = None
    colours: str = "auto"  # or `stored`, which takes no notice of alpha and of HDR

    @classmethod
    def of(cls, levels: Any = "auto", bands: Any = "auto", colours: str = "auto") -> "PixelRule":
        """Take the values of the config's keys, or raise a ConfigError."""
        options = DatasetOptions(levels=levels, bands=bands, colours=colours)
        levels, bands = options.levels, options.bands
        if not isinstance(levels, str):
            levels = tuple(tuple(level) if isinstance(level, list) else level for level in levels)
        return cls(levels, None if bands == "auto" else tuple(bands), colours)

    @classmethod
    def of_dataset(cls, options: DatasetOptions) -> "PixelRule":
        return cls.of(options.levels, options.bands, options.colours)

    def keys(self) -> dict[str, Any]:
        """Return the config's keys, as plain data."""
        levels = self.levels if isinstance(self.levels, str) else np.array(self.levels).tolist()
        keys = {"levels": levels, "bands": list(self.bands) if self.bands else "auto"}
        return keys if self.colours == "auto" else keys | {"colours": self.colours}

    def levels_note(self) -> str:
        if isinstance(self.levels, str):
            how = f"by each image's own {'percentiles' if self.levels == 'per-image' else 'bit depth'}"
        else:
            ranges = ", ".join(f"{low:.10g} to {high:.10g}" for low, high in np.reshape(self.levels, (-1, 2)))
            how = f"from {ranges} onto 0 to 255"
        return f"Pixels of over 8 bits are scaled {how} (dataloader.dataset.levels={self.keys()['levels']})."

    def bands_note(self) -> str:
        if not self.bands:
            return ""
        shown = "Band {} is grey" if len(self.bands) == 1 else "Bands {}, {} and {} are red, green and blue"
        return f"{shown.format(*self.bands)}, counting from 0 (dataloader.dataset.bands={list(self.bands)})."

    def to_8_bits(self, values: NDArray[Any]) -> Pixels:
        """Scale (height, width, 1 or 3) values. NaN, which stands for no data, becomes black."""
        if values.dtype == np.uint8:
            return values
        if self.levels == "legacy" or values.dtype == np.bool_:
            fractions = values.dtype.kind in "bf"
            values = np.nan_to_num(values.astype(np.float32), nan=0, posinf=0, neginf=0)
            low, high = _depth_range(float(values.min()), float(values.max()), fractions)
            return np.rint((values - low) * (255 / ((high - low) or 1))).astype(np.uint8)
        if isinstance(self.levels, str):
            return _stretch(values, _lone_range(values, by_depth=self.levels == "auto"))
        return _stretch(values, self.levels)


DEFAULT_RULE = PixelRule()


def require_bands(bands: Sequence[int], count: int) -> None:
    if max(bands) >= count:
        has = f"{count} bands or pages, 0 to {count - 1}" if count > 1 else "one band, 0"
        raise BandsError(f"dataloader.dataset.bands is {list(bands)}, but the image has {has}.")


def unclear_bands(count: int) -> BandsError:
    example = [0, 1, 1] if count == 2 else [2, 1, 0]
    return BandsError(
        f"the image has {count} bands, and the model takes three. Choose those for red, green and blue, counted from "
        f"0, as in dataloader.dataset.bands={str(example).replace(' ', '')}, or one band for grey."
    )


def own_range(values: NDArray[Any]) -> Range | None:
    """Return the range of nearly all of an image's data, from a grid of its pixels. None if it holds no data."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / SAMPLED_PIXELS))
    data = np.sort(values[::step, ::step].astype(np.float64), axis=None)
    data = _without_fillers(data[(np.abs(data) < LARGEST_VALUE) & ~np.isin(data, NO_DATA_VALUES)])
    if not len(data):
        return None
    low, high = _outer_percentiles(data, data, IMAGE_PERCENTILES)
    return (low, high) if low < high else (float(data[0]), float(data[-1]))


def dataset_range(ranges: Sequence[Range]) -> Range:
    """Return one range that holds nearly every image's own. Blank frames have no say."""
    lows, highs = np.array([(low, high) for low, high in ranges if low < high] or ranges).T
    low, high = _outer_percentiles(lows, highs, DATASET_PERCENTILES)
    if low == high:
        return _depth_range(low, high + (low < 0 or high >= 2**16), fractions=True)
    digits = 5 - math.floor(math.log10(high - low))  # short to read, and far finer than one grey
    return round(low, digits), round(high, digits)


def greys(own: Range, levels: Any) -> float:
    """Return how many of 255 steps the values in `own` span under `levels`."""
    low, high = np.reshape(levels, (-1, 2)).T
    return float((255 * (np.clip(own[1], low, high) - np.clip(own[0], low, high)) / (high - low)).max())


def _without_fillers(data: NDArray[np.float64]) -> NDArray[np.float64]:
    """Drop from sorted values a lowest or highest that lies far from all others, like a mosaic's border of zeros."""
    distinct = np.unique(data)
    if len(distinct) < FILLER_NEIGHBOURS:
        return data
    inner_low, inner_high = distinct[1], distinct[-2]
    reach = FILLER_GAP * (inner_high - inner_low)
    return data[(data >= inner_low - reach) & (data <= inner_high + reach)]


def _outer_percentiles(lows: NDArray[Any], highs: NDArray[Any], shares: tuple[float, float]) -> Range:
    return float(np.percentile(lows, shares[0], method="lower")), float(
        np.percentile(highs, shares[1], method="higher")
    )


def _lone_range(values: NDArray[Any], by_depth: bool) -> Range:
    """With no dataset to ask, go by the bit depth, unless that leaves the image nearly flat."""
    own, fractions = own_range(values) or (0, 0), values.dtype.kind == "f"
    known = values[np.isfinite(values)] if fractions else values
    depth = _depth_range(float(known.min()), float(known.max()), fractions) if known.size else (0, 1)
    if own[0] == own[1]:
        return depth
    return depth if by_depth and (depth == (0, 1) or greys(own, depth) >= ENOUGH_GREYS) else own


def _depth_range(low: float, high: float, fractions: bool) -> Range:
    """Return the range of the smallest sensor depth that holds these values; if none does, their own."""
    whites = [1] * fractions + [2**bits - 1 for bits in SENSOR_DEPTHS]
    return (0, next(white for white in whites if high <= white)) if low >= 0 and high <= whites[-1] else (low, high)


def _stretch(values: NDArray[Any], levels: Any) -> Pixels:
    exact = np.result_type(values.dtype, np.float32)
    low, high = np.reshape(levels, (-1, 2)).astype(np.float64).T
    low, gain = low.astype(exact), (255 / np.where(high > low, high - low, 1)).astype(exact)
    pixels = np.empty(np.broadcast_shapes(values.shape, low.shape), np.uint8)
    rows = max(VALUES_AT_ONCE // values[0].size, 1)  # in bands of rows: floats of a whole scene take gigabytes
    with np.errstate(over="ignore", invalid="ignore"):
        for top in range(0, len(values), rows):
            part = values[top : top + rows]
            scaled = np.rint((part - low) * gain).clip(0, 255)
            is_data = np.abs(part, dtype=exact) < LARGEST_VALUE if values.dtype.kind == "f" else True
            pixels[top : top + rows] = np.where(is_data, scaled, 0)
    return pixels
