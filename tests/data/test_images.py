import struct
import zlib

import numpy as np
import pytest
from label_files import write, write_image
from PIL import Image, ImageOps

from memdet import read_image
from memdet.data.images import as_rgb, image_size, read_record_image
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
    assert image_size(str(path)) == expected.shape[1::-1]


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
