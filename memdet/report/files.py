"""The names and formats of a report's pictures."""

from pathlib import Path

from PIL import Image

from memdet.files import write_image
from memdet.manifest import Manifest

CURVE_FILE = "report_curves/{}.png"
PICTURE_FILE = "report_images/{}_{}.jpg"  # of `eval`: by kind, worst or example, and by number
JPEG_QUALITY = 85


def save_picture(picture: Image.Image, path: Path, manifest: Manifest | None = None) -> None:
    """Write a PNG or a JPEG, as the suffix says. Give a `manifest` where the folder may hold the user's files too."""
    path.parent.mkdir(exist_ok=True)
    write = write_image if manifest is None else manifest.write_image
    if path.suffix == ".png":
        write(path, picture, "PNG")
    else:
        write(path, picture, "JPEG", quality=JPEG_QUALITY, subsampling=0)
