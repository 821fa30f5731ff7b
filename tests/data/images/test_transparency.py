import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from memdet import read_image
from memdet.data.images.levels import DEFAULT_RULE, PixelRule
from memdet.data.images.reading import as_rgb
from memdet.inference.inputs import in_memory

OBJECT = np.zeros((50, 100), bool)
OBJECT[10:30, 20:60] = True
PHOTO = np.random.default_rng(0).integers(256, size=(50, 100, 4), dtype=np.uint8)


def cut_out(grey):
    """RGBA whose clear ground has the object's own colour underneath."""
    return np.dstack([np.full((50, 100, 3), grey, np.uint8), OBJECT * np.uint8(255)])


def deep(pixels):
    return pixels.astype(np.uint16) * 257


def with_palette(pixels):
    image = Image.fromarray(OBJECT.astype(np.uint8))
    image.putpalette([pixels[0, 0, 0]] * 6)
    return image


def keyed(pixels, channels):
    """One level off the object's grey is the colour that is clear."""
    return np.dstack([np.where(OBJECT, pixels[..., 0], pixels[..., 0] ^ 1)] * channels).squeeze()


def write_keyed_png(path, values):
    png = bytes(imagecodecs.png_encode(values))
    chunk = b"tRNS" + np.atleast_1d(values[0, 0]).astype(">u2").tobytes()
    path.write_bytes(
        png[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]
    )


def write_tiff(path, values, alpha="unassalpha", **options):
    photometric = "rgb" if values.shape[2] == 4 else "minisblack"
    tifffile.imwrite(path, values, **{"photometric": photometric, "extrasamples": [alpha], **options})


def write_palette_tiff(path, pixels):
    image = with_palette(pixels)
    image.putalpha(Image.fromarray(pixels[..., 3]))
    image.save(path)


WRITERS = {
    "rgba.png": lambda path, pixels: Image.fromarray(pixels).save(path),
    "la.png": lambda path, pixels: Image.fromarray(pixels[..., 2:]).save(path),
    "palette.png": lambda path, pixels: with_palette(pixels).save(path, transparency=0),
    "palette.gif": lambda path, pixels: with_palette(pixels).save(path, transparency=0, optimize=False),
    "keyed_grey.png": lambda path, pixels: write_keyed_png(path, keyed(pixels, 1)),
    "keyed_rgb.png": lambda path, pixels: write_keyed_png(path, keyed(pixels, 3)),
    "keyed_grey_16.png": lambda path, pixels: write_keyed_png(path, keyed(deep(pixels), 1)),
    "keyed_rgb_16.png": lambda path, pixels: write_keyed_png(path, keyed(deep(pixels), 3)),
    "rgba_16.png": lambda path, pixels: path.write_bytes(imagecodecs.png_encode(deep(pixels))),
    "la_16.png": lambda path, pixels: path.write_bytes(imagecodecs.png_encode(deep(pixels[..., 2:]))),
    "rgba.webp": lambda path, pixels: Image.fromarray(pixels).save(path, lossless=True, exact=True),
    "rgba.jp2": lambda path, pixels: Image.fromarray(pixels).save(path),
    "rgba.tif": write_tiff,
    "la.tif": lambda path, pixels: write_tiff(path, pixels[..., 2:]),
    "inverted.tif": lambda path, pixels: write_tiff(
        path, np.dstack([255 - pixels[..., 0], pixels[..., 3]]), photometric="miniswhite"
    ),
    "palette.tif": write_palette_tiff,
    "rgba_16.tif": lambda path, pixels: write_tiff(path, deep(pixels)),
    "float.tif": lambda path, pixels: write_tiff(path, pixels.astype(np.float32) / 255),
    "multiplied.tif": lambda path, pixels: write_tiff(path, pixels * OBJECT[..., None], "assocalpha"),
}
IN_MEMORY = {
    "pillow": Image.fromarray,
    "array": np.asarray,
    "grey array": lambda pixels: pixels[..., 2:],
    "deep array": deep,
    "float array": lambda pixels: pixels / 255,
    "tensor": lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1) / 255,
}


def assert_stands_out(seen, grey):
    assert seen.shape == (50, 100, 3)
    assert np.unique(seen[OBJECT]).tolist() == [grey]
    (ground,) = np.unique(seen[~OBJECT]).tolist()
    assert abs(ground - grey) >= 64


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_out_of_any_grey_stands_out_from_its_ground(tmp_path, name):
    for grey in (0, 128, 255):
        WRITERS[name](tmp_path / name, cut_out(grey))
        assert_stands_out(read_image(tmp_path / name), grey)


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_a_cut_out_in_memory_stands_out_too(kind):
    for grey in (0, 128, 255):
        assert_stands_out(in_memory(IN_MEMORY[kind](cut_out(grey)), DEFAULT_RULE), grey)


@pytest.mark.parametrize("name", ["rgba.png", "rgba_16.png", "rgba.tif", "multiplied_16.tif"])
def test_half_clear_pixels_are_blended_as_pillow_blends_them(tmp_path, name):
    pixels = np.full((4, 256, 4), [255, 20, 0, 0], np.uint8)
    pixels[..., 3] = np.arange(256)
    if name in WRITERS:
        WRITERS[name](tmp_path / name, pixels)
    else:
        multiplied = deep(pixels) * np.dstack([pixels[..., [3, 3, 3]] / 255, np.ones((4, 256))])
        write_tiff(tmp_path / name, multiplied.round().astype(np.uint16), "assocalpha")
    expected = Image.alpha_composite(Image.new("RGBA", (256, 4), "grey"), Image.fromarray(pixels)).convert("RGB")
    np.testing.assert_allclose(read_image(tmp_path / name, levels=[0, 65535]), expected, atol=1)


def test_what_lies_under_clear_pixels_has_no_say_in_a_deep_images_range():
    values = np.where(OBJECT, PHOTO[..., 0].astype(np.uint16) + 30_000, deep(PHOTO[..., 1]))
    seen = as_rgb(np.dstack([values, deep(OBJECT * np.uint8(255))]), PixelRule.of("per-image"))
    np.testing.assert_allclose(seen[OBJECT][:, 0], PHOTO[OBJECT][:, 0], atol=1)


@pytest.mark.parametrize("marked", ["unspecified", "unassalpha"])
@pytest.mark.parametrize("in_a_border", [False, True])
def test_near_infrared_stays_data_even_where_it_is_marked_as_alpha(tmp_path, marked, in_a_border):
    scene = PHOTO * OBJECT[..., None] if in_a_border else PHOTO
    write_tiff(tmp_path / "a.tif", scene, marked)
    assert np.array_equal(read_image(tmp_path / "a.tif"), scene[..., :3])
    assert np.array_equal(as_rgb(scene), scene[..., :3])


def test_a_band_that_is_chosen_or_is_not_marked_as_alpha_is_data(tmp_path):
    pixels = cut_out(7)
    for name in ("rgba.png", "rgba.tif"):
        WRITERS[name](tmp_path / name, pixels)
        assert np.array_equal(read_image(tmp_path / name, bands=[3, 0, 1]), pixels[..., [3, 0, 1]])
        assert_stands_out(read_image(tmp_path / name, bands=[2, 1, 0]), 7)
    assert np.array_equal(as_rgb(pixels, PixelRule.of(bands=[3, 0, 1])), pixels[..., [3, 0, 1]])
    write_tiff(tmp_path / "a.tif", pixels, "unspecified")
    assert np.array_equal(read_image(tmp_path / "a.tif"), pixels[..., :3])


@pytest.mark.parametrize("fourth", [0, 77, 255])
def test_an_arrays_constant_fourth_band_changes_nothing(fourth):
    assert np.array_equal(as_rgb(np.dstack([PHOTO[..., :3], np.full((50, 100), fourth, np.uint8)])), PHOTO[..., :3])


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_files_fourth_band_of_zeros_is_padding_too(tmp_path, suffix):
    Image.fromarray(PHOTO * np.uint8([1, 1, 1, 0])).save(tmp_path / f"capture{suffix}")
    assert np.array_equal(read_image(tmp_path / f"capture{suffix}"), PHOTO[..., :3])


def test_opaque_rgba_keeps_its_pixels(real_data):
    paths = sorted((real_data / "nuclei").rglob("*.png"))[::20]
    assert paths
    for path in paths:
        with Image.open(path) as image:
            assert image.mode == "RGBA"
            assert np.array_equal(read_image(path), np.asarray(image)[..., :3])


@pytest.mark.parametrize("name", ["rgba.png", "palette.gif", "la_16.png", "rgba.tif", "rgba_16.tif"])
def test_stored_colours_take_no_notice_of_alpha(tmp_path, name):
    WRITERS[name](tmp_path / name, cut_out(255))
    assert (read_image(tmp_path / name, colours="stored") == 255).all()
    assert (as_rgb(cut_out(255), PixelRule.of(colours="stored")) == 255).all()
