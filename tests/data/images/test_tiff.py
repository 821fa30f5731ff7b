import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from memdet import read_image
from memdet.data.images.reading import open_image, read_header
from memdet.errors import DataError

EIGHT = np.random.default_rng(0).integers(256, size=(5, 48, 64), dtype=np.uint8)  # five bands
RGB = np.moveaxis(EIGHT[:3], 0, -1)
DEEP = EIGHT.astype(np.uint16) * 4 + 1000
LEVELS = [1000, 2020]  # under which DEEP is EIGHT


def grey(band):
    return np.dstack([band] * 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(
    "options",
    [{}, {"tile": (16, 16)}, {"byteorder": ">", "bigtiff": True}, {"bitspersample": 12}]
    + [{"compression": name, "predictor": True} for name in ("lzw", "zlib", "zstd")],
    ids=str,
)
def test_deep_colour_is_read_in_any_layout(path, planar, options):
    values = DEEP[:3] if planar == "separate" else np.moveaxis(DEEP[:3], 0, -1)
    try:
        tifffile.imwrite(path, values, photometric="rgb", planarconfig=planar, **options)
    except NotImplementedError:
        pytest.skip("this imagecodecs cannot write such a file")
    assert np.array_equal(read_image(path, levels=LEVELS), RGB)
    assert read_header(str(path)) == ((64, 48), 1)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", name) for name in ("raw", "tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")]
    + [("1", name) for name in ("raw", "tiff_ccitt", "group3", "group4")]
    + [(mode, "tiff_lzw") for mode in ("L", "LA", "P", "RGBA", "CMYK")]
    + [("YCbCr", "jpeg"), ("L", "raw"), ("CMYK", "raw")],
)
@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_an_ordinary_tiff_is_what_pillow_shows(path, mode, compression, orientation, caplog):
    Image.fromarray(RGB).convert(mode).save(path, compression=compression, tiffinfo={274: orientation})
    with open(path, "rb") as file, Image.open(file) as image:
        expected = np.array(ImageOps.exif_transpose(image).convert("RGB"), int)
    assert np.abs(read_image(path) - expected).max() <= (compression == "jpeg")
    assert not caplog.messages


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "float16", "float32", "float64"])
def test_signed_and_float_pixels_are_scaled_like_any_other(path, dtype):
    low = 3_000_000_000 if dtype == "uint32" else -128
    tifffile.imwrite(path, (EIGHT[0].astype(np.int64) + low).astype(dtype))
    assert np.array_equal(read_image(path, levels=[low, low + 255]), grey(EIGHT[0]))


@pytest.mark.parametrize("values", [EIGHT[0], DEEP[0]])
def test_min_is_white_is_inverted(path, values):
    tifffile.imwrite(path, values, photometric="miniswhite")
    assert np.array_equal(read_image(path, levels=LEVELS), grey(255 - EIGHT[0]))


@pytest.mark.parametrize(
    ("dtype", "filler", "tag"),
    [
        ("uint16", 65535, "65535"),
        ("int16", 1, "1"),
        ("float32", -3.4028234663852886e38, "-3.4028234663852886e+38"),
        ("float32", np.nan, "nan"),
        ("float32", np.inf, None),
        ("float32", 9.96921e36, None),
        ("float32", -9999, None),
        ("int16", -32768, None),
        ("float64", -88888, None),
    ],
)
def test_pixels_without_data_are_black_and_leave_the_others_their_contrast(path, dtype, filler, tag):
    values, expected = DEEP[0].astype(dtype), EIGHT[0].copy()
    values[:20], expected[:20] = filler, 0
    tifffile.imwrite(path, values, extratags=[(42113, "s", 0, tag)] if tag else [])
    assert np.abs(read_image(path, levels="per-image") - grey(expected).astype(int)).max() <= 1


def write_pages(path):
    for band in DEEP:
        tifffile.imwrite(path, band, append=True)


FIVE_BANDS = {
    "interleaved": lambda path: tifffile.imwrite(
        path, np.moveaxis(DEEP, 0, -1), photometric="minisblack", planarconfig="contig", compression="lzw"
    ),
    "planar": lambda path: tifffile.imwrite(path, DEEP, photometric="minisblack", planarconfig="separate"),
    "an array with its bands last": lambda path: tifffile.imwrite(path, np.moveaxis(DEEP, 0, -1)),
    "a stack": lambda path: tifffile.imwrite(path, DEEP),
    "ImageJ": lambda path: tifffile.imwrite(path, DEEP, imagej=True),
    "appended pages": write_pages,
}


@pytest.mark.parametrize("layout", FIVE_BANDS)
def test_bands_choose_among_bands_and_pages_alike(path, layout, caplog):
    FIVE_BANDS[layout](path)
    assert np.array_equal(read_image(path, levels=LEVELS, bands=[4, 0, 2]), np.dstack(EIGHT[[4, 0, 2]]))
    assert np.array_equal(read_image(path, levels=LEVELS, bands=[3]), grey(EIGHT[3]))
    with pytest.raises(DataError, match=r"a\.tif: .*bands is \[5\].* 5 bands or pages, 0 to 4"):
        read_image(path, bands=[5])
    assert not caplog.messages


@pytest.mark.parametrize("layout", list(FIVE_BANDS)[:3])
def test_five_bands_need_a_choice(path, layout):
    FIVE_BANDS[layout](path)
    with pytest.raises(DataError, match=r"has 5 bands.*dataloader\.dataset\.bands="):
        read_image(path)


@pytest.mark.parametrize("layout", list(FIVE_BANDS)[3:])
def test_of_several_pages_the_first_is_read_aloud(path, layout, caplog):
    FIVE_BANDS[layout](path)
    assert np.array_equal(read_image(path, levels=LEVELS), grey(EIGHT[0]))
    assert "5 pages, and only the first is read" in caplog.text


@pytest.mark.parametrize("layout", ["thumbnail first", "unmarked thumbnail first", "pyramid", "pyramid in SubIFDs"])
def test_smaller_copies_are_passed_over_in_silence(path, layout, caplog):
    with tifffile.TiffWriter(path) as file:
        if "thumbnail" in layout:
            file.write(RGB[::8, ::8], subfiletype=int("unmarked" not in layout))
        file.write(RGB, subifds=int("SubIFDs" in layout))
        file.write(RGB[::2, ::2])
    assert np.array_equal(read_image(path), RGB)
    assert not caplog.messages


@pytest.mark.parametrize("kept", [6, 100, 3000])
@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_a_tiff_that_was_cut_short_is_named(path, kept, compression):
    tifffile.imwrite(path, DEEP[0], compression=compression)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"a\.tif: "):
        read_image(path)


def test_of_two_bands_of_8_bits_the_first_is_grey_and_the_other_is_named(path):
    tifffile.imwrite(path, RGB[..., :2], photometric="minisblack", planarconfig="contig")
    assert np.array_equal(read_image(path), grey(EIGHT[0]))
    with open_image(path) as tiff:
        assert "2 bands, and only the first is read" in tiff.unread()


@pytest.mark.parametrize("writer", ["strips", "plain strips", "tiles", "jpeg", "planes", "bands last", "pillow"])
def test_a_tiff_cut_anywhere_is_named_or_has_all_its_pixels(path, writer):
    options = {
        "strips": {"compression": "lzw", "rowsperstrip": 8},
        "plain strips": {"rowsperstrip": 8},
        "tiles": {"compression": "packbits", "tile": (16, 16)},
        "jpeg": {"compression": "jpeg", "rowsperstrip": 16},
    }
    if writer == "pillow":  # which puts the tags after the pixels
        Image.fromarray(RGB).save(path, compression="tiff_lzw", strip_size=1024)
    elif writer == "planes":
        tifffile.imwrite(path, EIGHT[:3], photometric="rgb", planarconfig="separate", compression="lzw")
    elif writer == "bands last":
        tifffile.imwrite(path, np.moveaxis(EIGHT, 0, -1), photometric="minisblack", compression="lzw")
    else:
        tifffile.imwrite(path, RGB, **options[writer])
    whole, expected = path.read_bytes(), read_image(path, bands=[0, 1, 2])

    for kept in [*range(8, len(whole), len(whole) // 20), *range(len(whole) - 90, len(whole), 9)]:
        path.write_bytes(whole[:kept])
        try:
            pixels = read_image(path, bands=[0, 1, 2])
        except DataError as error:
            assert str(error).startswith(f"{path}: ")
        else:
            assert np.array_equal(pixels, expected), f"cut at {kept} of {len(whole)} bytes"
