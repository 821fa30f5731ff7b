"""HDR and wide-gamut colours as an ordinary screen shows them, in sRGB. Taken as they are stored, they look pale.

Curves and primaries are known by their numbers in ITU-T H.273, which video, AVIF and PNG all use.
"""

import os
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memdet.data.images.levels import Pixels

PQ, HLG = 16, 18  # the two curves of HDR
BT709, BT2020, DISPLAY_P3 = 1, 9, 12
CHROMATICITIES = {  # x and y of red, green and blue
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
D65 = (0.3127, 0.3290)  # the white of all three
WHITE_NITS = 203  # a sheet of paper in an HDR picture (ITU-R BT.2408)
HLG_PEAK_NITS, HLG_GAMMA = 1000, 1.2  # BT.2100's reference display
KNEE = 0.75  # of white's light. Darker colours stay as they are, and all brighter ones share what is left.
STEPS = 2**16  # of the tables that stand in for the curves
PIXELS_AT_ONCE = 1 << 16
AVIF_HEAD_BYTES = 1 << 16


class Encoding(NamedTuple):
    """What a picture's values mean: which red, green and blue they mix, and how a value gives an amount of light."""

    primaries: int
    curve: int

    @property
    def is_hdr(self) -> bool:
        return self.curve in (PQ, HLG)

    @property
    def needs_conversion(self) -> bool:
        return self.is_hdr or self.primaries in (BT2020, DISPLAY_P3)


def to_srgb(signal: NDArray[Any], encoding: Encoding) -> Pixels:
    """Convert (height, width, 3) values, which fill the range of uint8 or uint16."""
    if signal.dtype == np.uint8:
        signal = signal.astype(np.uint16) * 257
    primaries = encoding.primaries
    if primaries not in CHROMATICITIES:
        primaries = BT2020  # HDR's own, where the file states none
    to_xyz = _to_xyz(primaries)
    to_bt709 = np.linalg.solve(_to_xyz(BT709), to_xyz).astype(np.float32)
    luminance_weights = to_xyz[1].astype(np.float32)

    values = signal.reshape(-1, 3)
    pixels = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), PIXELS_AT_ONCE):  # in parts that stay in the CPU's cache
        part = slice(start, start + PIXELS_AT_ONCE)
        light = _light_table(encoding.curve).take(values[part].T)  # (3, pixels), with white at 1
        if encoding.curve == HLG:  # it stores the scene's light, to which a display adds contrast
            luminance = luminance_weights @ light
            light *= luminance ** (HLG_GAMMA - 1) * (HLG_PEAK_NITS / WHITE_NITS)
        light = to_bt709 @ light
        if encoding.is_hdr:
            light = _compress_highlights(light)
        steps = (light.clip(0, 1) * (STEPS - 1)).astype(np.uint16)
        pixels[part] = _srgb_table().take(steps).T
    return pixels.reshape(signal.shape)


def hdr_encoding_of(path: str | os.PathLike[str], format: str | None) -> Encoding | None:
    """Return the encoding of an HDR still image, which Pillow does not report. None for any other image."""
    if format not in ("PNG", "AVIF"):
        return None
    with open(path, "rb") as file:
        encoding = _png_encoding(file) if format == "PNG" else _avif_encoding(file)
    if encoding is None or not encoding.is_hdr:
        return None
    return encoding


def _png_encoding(file: Any) -> Encoding | None:
    """Look for the `cICP` chunk, which must come before the pixels."""
    file.seek(8)  # past the signature
    while True:
        header = file.read(8)
        if len(header) < 8:
            return None
        length, name = struct.unpack(">I4s", header)
        if name == b"cICP":
            return Encoding(*file.read(2))
        if name == b"IDAT":
            return None
        file.seek(length + 4, os.SEEK_CUR)  # the chunk, and its checksum


def _avif_encoding(file: Any) -> Encoding | None:
    """The first `colr` box is the main image's. A later one may describe a gain map."""
    _, _, box = file.read(AVIF_HEAD_BYTES).partition(b"colr")
    if not box.startswith(b"nclx"):  # an ICC profile, or no such box
        return None
    primaries, curve = struct.unpack_from(">HH", box, 4)
    return Encoding(primaries, curve)


def _compress_highlights(light: NDArray[np.float32]) -> NDArray[np.float32]:
    """Bring (3, pixels) light of any strength below 1. A pixel's channels are scaled alike, which keeps its hue."""
    brightest = np.maximum(light.max(axis=0), KNEE)
    excess = brightest - KNEE
    room = 1 - KNEE
    compressed = KNEE + room * excess / (room + excess)
    return light * (compressed / brightest)


def _to_xyz(primaries: int) -> NDArray[np.float64]:
    """Return the matrix from linear RGB to CIE XYZ."""
    x, y = np.array([*CHROMATICITIES[primaries], D65]).T
    xyz = np.stack([x, y, 1 - x - y]) / y  # (3, 4): red, green, blue and white
    colours, white = xyz[:, :3], xyz[:, 3]
    return colours * np.linalg.solve(colours, white)


@cache
def _light_table(curve: int) -> NDArray[np.float32]:
    """Return the linear light of each 16-bit signal. The constants are those of ITU-R BT.2100, and of sRGB."""
    signal = np.linspace(0, 1, STEPS)
    if curve == PQ:
        m1, m2, c1, c2, c3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
        power = signal ** (1 / m2)
        nits = 10_000 * (np.maximum(power - c1, 0) / (c2 - c3 * power)) ** (1 / m1)
        light = nits / WHITE_NITS
    elif curve == HLG:
        a, b, c = 0.17883277, 0.28466892, 0.55991073
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_table() -> Pixels:
    """Return the 8-bit sRGB value of each of STEPS amounts of light, from black to white."""
    light = np.linspace(0, 1, STEPS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.rint(255 * signal).astype(np.uint8)
