import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from label_files import write, write_image
from PIL import Image, ImageOps

from memdet import read_image
from memdet.data.images.decoding import images_among
from memdet.data.images.levels import PixelRule
from memdet.data.images.reading import as_rgb, read_header, read_pixels, read_record_image
from memdet.errors import DataError

RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)
GREY = np.dstack([RAMP] * 3)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def png(width, height, depth, rows):
    """An RGB PNG, written by hand because Pillow cannot write 16-bit colour."""
    chunks = {b"IHDR": struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0), b"IDAT": zlib.compress(rows)}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in (chunks | {b"IEND": b""}).items()
    )


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tif")]
)
def test_every_colour_mode_gives_three_channels(tmp_path, mode, suffix):
    Image.fromarray(RAMP).convert(mode).save(tmp_path / f"a.{suffix}")
    image = read_image(tmp_path / f"a.{suffix}")
    assert image.dtype == np.uint8
    assert np.array_equal(image, GREY)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("kind", ["grey.png", "grey.tif", "colour.png"])
def test_deep_images_are_scaled_by_their_sensors_depth(tmp_path, bits, kind):
    values = np.rint(RAMP / 255 * (2**bits - 1)).astype(np.uint16)
    if kind == "colour.png":
        rows = np.dstack([values] * 3).astype(">u2")
        write(tmp_path / kind, png(32, 8, 16, b"".join(b"\0" + row.tobytes() for row in rows)))
    else:
        Image.fromarray(values).save(tmp_path / kind)
    assert np.array_equal(read_image(tmp_path / kind), GREY)


@pytest.mark.parametrize(
    "array", [RAMP, RAMP / 255, RAMP.astype(np.int32) * 9 - 1000, np.dstack([GREY, RAMP.T.ravel().reshape(8, 32)])]
)
def test_arrays_follow_the_same_rule(array):
    assert np.array_equal(as_rgb(array), GREY)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright_as_pillow_turns_it(tmp_path, orientation, suffix):
    path = write_image(tmp_path / f"a.{suffix}", exif=exif(orientation))
    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    assert expected.shape[:2] == ((40, 30) if orientation > 4 else (30, 40))
    assert np.array_equal(read_image(path), expected)
    assert read_header(str(path)) == ((40, 30), orientation)


def test_a_records_image_is_in_the_frame_of_its_labels(tmp_path):
    path = write_image(tmp_path / "a.png", exif=exif(6))

    def read(width, height):
        return read_record_image({"file_name": str(path), "width": width, "height": height})

    assert np.array_equal(read(30, 40), read_image(path))
    assert np.array_equal(read(40, 30), np.rot90(read_image(path)))
    assert read(300, 401).shape == (401, 300, 3)
    with pytest.raises(DataError, match="is 30x40, but its labels were made for 64x64"):
        read(64, 64)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>", "not a JPEG"),
        (png(20_000, 20_000, 8, b""), "over 250,000,000"),
        (None, "no such"),
    ],
    ids=["empty", "html", "huge", "missing"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_unreadable_image_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        write(tmp_path / "a.jpg", content)
    with pytest.raises(DataError, match=rf"a\.jpg: .*{cause}"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("channels", "suffix", "encode"),
    [
        (1, "png", imagecodecs.png_encode),
        (2, "png", imagecodecs.png_encode),
        (3, "png", imagecodecs.png_encode),
        (4, "png", imagecodecs.png_encode),
        (1, "jp2", imagecodecs.jpeg2k_encode),
        (3, "jp2", imagecodecs.jpeg2k_encode),
        (1, "pgm", lambda values: b"P5 32 8 65535\n" + values.astype(">u2").tobytes()),
        (3, "ppm", lambda values: b"P6 32 8 65535\n" + values.astype(">u2").tobytes()),
    ],
)
def test_levels_apply_to_every_format_of_16_bits(tmp_path, channels, suffix, encode):
    values = np.dstack([RAMP.astype(np.uint16) * 2 + 29_000] * channels).squeeze()
    path = write(tmp_path / f"a.{suffix}", bytes(encode(values)))
    assert np.array_equal(read_image(path, levels=[29_000, 29_510]), GREY)
    assert np.array_equal(read_image(path), GREY), "by its bit depth alone it would be flat"


def test_the_rule_of_the_first_release_goes_by_each_images_bit_depth(tmp_path):
    Image.fromarray(np.array([[29_000, 29_400]], np.uint16)).save(tmp_path / "a.tif")
    rule = PixelRule.of("bit-depth")
    assert read_pixels(tmp_path / "a.tif", rule)[0, :, 0].tolist() == [113, 114]  # over 257
    assert as_rgb(np.array([[0, 100, 1023]]), rule)[0, :, 0].tolist() == [0, 25, 255]


def test_levels_leave_8_bits_alone_and_may_differ_by_channel():
    assert np.array_equal(as_rgb(GREY, PixelRule.of([10, 20])), GREY)
    rule = PixelRule.of([[0, 510], [100, 355], [0, 50]], [4, 1, 0])
    assert as_rgb(np.full((6, 6, 5), [60, 110, 0, 0, 200]), rule)[0, 0].tolist() == [100, 10, 255]
    assert as_rgb(np.ma.masked_equal([[9999, 20]], 9999), PixelRule.of([10, 20]))[0, :, 0].tolist() == [0, 255]
    with pytest.raises(DataError, match="height x width x channels"):
        as_rgb(np.zeros((5, 40, 40)), rule)


@pytest.mark.parametrize(
    ("head", "suffix", "name"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "heic", "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "jpg", "HEIC"),
        (b"II*\0\x10\0\0\0CR\2\0", "jpg", "camera RAW"),
        (b"MM\0*\0\0\0\x08", "NEF", "camera RAW"),
        (bytes(128) + b"DICM", "png", "DICOM"),
        (b"\x08\0\0\0", "dcm", "DICOM"),
    ],
)
def test_a_known_format_that_is_not_read_is_refused_by_its_name(tmp_path, head, suffix, name):
    with pytest.raises(DataError, match=rf"a\.{suffix}: this is a {name}.*Convert it"):
        read_image(write(tmp_path / f"a.{suffix}", head + bytes(200)))


def test_a_jpeg_called_heic_is_read_and_a_converted_copy_stands_for_its_original(tmp_path):
    assert read_image(write_image(tmp_path / "a.heic", format="JPEG")).shape == (30, 40, 3)
    assert images_among(["a.HEIC", "a.jpg", "b.heic", "c.CR2", "d.txt"]) == ["a.jpg", "b.heic", "c.CR2"]


def test_an_image_in_other_units_than_the_range_draws_a_warning(caplog):
    as_rgb(RAMP / 255, PixelRule.of([29_000, 29_400]))
    assert "is blank under dataloader.dataset.levels=[29000, 29400]" in caplog.text
