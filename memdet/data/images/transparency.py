"""Showing a transparent image on a plain background, as a viewer does.

The colour that is stored under a transparent pixel means nothing, so the model must not see it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from memdet.data.images.levels import SENSOR_DEPTHS, Pixels, sampled

GREY, WHITE = 128, 255
LEAST_CONTRAST = 64  # levels between an object and its background, in at least one channel


def on_background(colours: Pixels, alpha: Pixels) -> Pixels:
    """Blend (height, width, 1 or 3) colours with a background, by their (height, width) alpha.

    The background is grey, on which both black and white show, unless white hides less of this image.
    """
    visible = sampled(colours)[sampled(alpha) > 0].astype(np.int16)  # (pixels, channels)

    def hidden_by(background: int) -> int:
        is_alike = (np.abs(visible - background) < LEAST_CONTRAST).all(axis=1)
        return int(is_alike.sum())

    background = min((GREY, WHITE), key=hidden_by)
    image = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours)
    canvas = Image.new(image.mode, image.size, (background,) * colours.shape[2])
    canvas.paste(image, mask=Image.fromarray(alpha))
    return np.array(canvas).reshape(colours.shape)


def apply_alpha(values: NDArray[Any], band: NDArray[Any] | None) -> tuple[NDArray[Any], Pixels | None]:
    """Apply an alpha band to (height, width, 1 or 3) values, as far as their depth allows.

    Values of 8 bits are put on their background at once. Deeper ones must be scaled first, so the alpha that is still
    to be applied is returned with them. Their transparent pixels become NaN, and so have no say in the scaling.
    """
    if band is None or band.min() >= opaque_value(band):
        return values, None
    if not band.any():  # padding, as in a screen capture or a rendering. Taken as alpha, it would leave no picture.
        return values, None
    alpha = _alpha_in_8_bits(band)
    if values.dtype == np.uint8:
        return on_background(values, alpha), None
    values = values.astype(np.result_type(values.dtype, np.float32))
    values[alpha == 0] = np.nan
    return values, alpha


def opaque_value(band: NDArray[Any]) -> float:
    """Return the value that stands for opaque in an alpha band.

    Writers disagree: in 16 bits GDAL has used 255, and a 12-bit sensor's alpha ends at 4095.
    """
    highest = float(np.nanmax(band))
    if band.dtype.kind in "bf" and highest <= 1:
        return 1
    if highest in [2**bits - 1 for bits in SENSOR_DEPTHS]:
        return int(highest)
    return 255 if highest <= 255 else 65535


def is_measurement(band: NDArray[Any]) -> bool:
    """Say whether a band holds a picture of its own, such as near infrared, which GDAL and tifffile mark as alpha.

    A measurement changes from pixel to pixel. Alpha is flat but for its edges, or fades along one axis.
    """
    if min(band.shape) < 2:
        return False
    here = sampled(band[:-1, :-1])
    right = sampled(band[:-1, 1:])
    below = sampled(band[1:, :-1])
    varied = np.count_nonzero((here != right) & (here != below))
    if varied > here.size / 2:
        return True
    # A scene in a wide border of zeros, or a small cut-out that is mostly edge. Only the cut-out has a solid part.
    visible = np.count_nonzero(here)
    solid = np.count_nonzero(here == here.max())
    return bool(varied > visible / 4 and solid < visible / 10)


def alpha_of_array(array: NDArray[Any]) -> NDArray[Any] | None:
    """Return the last of an array's two or four bands if it is alpha, which only its values can tell."""
    if array.shape[2] not in (2, 4):
        return None
    band = array[..., -1]
    lowest, highest = band.min(), band.max()
    if highest == 0:  # padding, as in a screen capture
        return None
    has_range_of_alpha = lowest == 0 or (lowest > 0 and highest == opaque_value(band))
    if has_range_of_alpha and not is_measurement(band):
        return band
    return None


def _alpha_in_8_bits(band: NDArray[Any]) -> Pixels:
    if band.dtype == np.uint8:
        return band
    scaled = np.nan_to_num(band.astype(np.float32) * (255 / opaque_value(band)), copy=False)
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)
