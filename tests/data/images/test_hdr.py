import io
import struct

import imagecodecs
import numpy as np
import pytest
from colour_chart import CURVES, assert_shows_the_chart, bt2020_signal, chart
from PIL import Image, PngImagePlugin

from memdet import read_image
from memdet.data.images.hdr import BT2020, PQ, Encoding, to_srgb
from memdet.data.images.reading import as_rgb


def signal_in(dtype, curve, exposure=1):
    return np.rint(bt2020_signal(curve, exposure) * np.iinfo(dtype).max).astype(dtype)


def hdr_png(path, curve):
    """Pillow writes the chunk, and imagecodecs the 16 bits."""
    chunks, tagged = PngImagePlugin.PngInfo(), io.BytesIO()
    chunks.add(b"cICP", bytes([BT2020, CURVES[curve], 0, 1]))
    Image.new("L", (1, 1)).save(tagged, "PNG", pnginfo=chunks)
    start = tagged.getvalue().index(b"cICP") - 4
    png = bytes(imagecodecs.png_encode(signal_in(np.uint16, curve)))
    path.write_bytes(png[:33] + tagged.getvalue()[start : start + 16] + png[33:])


def hdr_avif(path, curve):
    Image.fromarray(signal_in(np.uint8, curve)).save(path, quality=100, subsampling="4:4:4", speed=10)
    before, mark, after = path.read_bytes().partition(b"nclx")
    path.write_bytes(before + mark + struct.pack(">HH", BT2020, CURVES[curve]) + after[4:])


@pytest.mark.parametrize("curve", CURVES)
def test_the_standards_formulas_are_undone(curve):
    assert_shows_the_chart(to_srgb(signal_in(np.uint16, curve), Encoding(BT2020, CURVES[curve])), tolerance=1)


def test_highlights_keep_their_order_and_their_hue():
    charts = [to_srgb(signal_in(np.uint16, "pq", exposure), Encoding(BT2020, PQ)) for exposure in (1, 1.5, 2, 5)]
    whites = [pixels[0, -1, 0] for pixels in charts]
    assert whites == sorted(set(whites))
    red, green, _ = charts[-1][0, 100]
    assert green / red == pytest.approx(190 / 220, abs=0.02), "clipping would turn this orange into pure yellow"


@pytest.mark.parametrize("curve", ["pq", "hlg"])
@pytest.mark.parametrize(("name", "write", "mean_error"), [("a.png", hdr_png, 1), ("a.avif", hdr_avif, 5)])
def test_an_hdr_still_shows_its_colours(tmp_path, curve, name, write, mean_error):
    write(tmp_path / name, curve)
    pixels = read_image(tmp_path / name)
    assert np.abs(pixels - chart())[:, :-32].mean() < mean_error  # all but white
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(as_rgb(image), pixels)
    np.testing.assert_allclose(read_image(tmp_path / name, colours="stored"), signal_in(np.uint8, curve), atol=3)
