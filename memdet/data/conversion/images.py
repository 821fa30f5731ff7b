"""The images of a converted dataset, and their labels in the pixels of the file that is written."""

import filecmp
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from memdet.data.annotations.masks import crop_to_rle, segmentation_to_crop
from memdet.data.annotations.records import Record
from memdet.data.formats.shared.writing import Label
from memdet.data.images.decoding import IMAGE_SUFFIXES
from memdet.data.images.reading import opened, read_header, upright_size
from memdet.files import encode_image
from memdet.structures import Affine, Size

# A photo of these kinds can be saved upright with no loss but JPEG's own. Any other keeps its EXIF tag.
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "PNG": {},
    "WEBP": {"lossless": True},
}
SUFFIXES = {"JPEG": ".jpg", "JPEG2000": ".jp2"}  # of the formats whose suffix is not their name


@dataclass(frozen=True)
class SourceImage:
    path: str
    size: Size  # the height and width when it is upright
    needs_turning: bool

    @classmethod
    def at(cls, path: str) -> "SourceImage":
        stored_size, orientation = read_header(path)
        width, height = upright_size(stored_size, orientation)
        return cls(path, (height, width), needs_turning=orientation != 1 and _can_be_turned(path))

    def copy_to(self, target: Path) -> None:
        if self.needs_turning:
            target.write_bytes(self._upright_bytes())
        else:
            shutil.copyfile(self.path, target)

    def is_copied_to(self, target: Path) -> bool:
        if self.needs_turning:
            return target.read_bytes() == self._upright_bytes()
        return filecmp.cmp(self.path, target, shallow=False)

    def _upright_bytes(self) -> bytes:
        with opened(self.path) as picture:
            format = _format_of(picture)
            upright = ImageOps.exif_transpose(picture)  # it also removes the tag
            kept = {key: upright.info[key] for key in ("exif", "icc_profile") if upright.info.get(key)}
            return encode_image(upright, format, **SAVE_OPTIONS[format], **kept)


def with_image_suffix(path: str) -> str:
    """Add its format's suffix to a path such as `photo` or `a.jpg?size=2`. No reader would find it in a folder."""
    if Path(path).suffix.lower() in IMAGE_SUFFIXES:
        return path
    with opened(path) as picture:
        format = _format_of(picture)
    return path + SUFFIXES.get(format, f".{format.lower()}")


def labels_of(record: Record, are_ignored: list[bool], image_size: Size) -> list[Label]:
    """Return a record's labels for an image of this height and width, which may have been resized since."""
    labels = []
    for annotation, is_ignored in zip(record["annotations"], are_ignored, strict=True):
        corners = annotation.get("corners")
        label = Label(
            class_id=annotation["category_id"],
            box=annotation["bbox"],
            segmentation=annotation.get("segmentation"),
            corners=None if corners is None else np.array(corners),
            is_crowd=bool(annotation["iscrowd"]),
            is_ignored=is_ignored,
            area=annotation["area"],
        )
        labels.append(label)
    labelled_size = record["height"], record["width"]
    if labelled_size == image_size:
        return labels
    return [_resized(label, labelled_size, image_size) for label in labels]


def _resized(label: Label, old_size: Size, new_size: Size) -> Label:
    resize = Affine.resizing(old_size, new_size)
    segmentation = label.segmentation
    if isinstance(segmentation, list):
        segmentation = [resize(np.reshape(polygon, (-1, 2))).ravel().tolist() for polygon in segmentation]
    elif crop := segmentation_to_crop(segmentation, *old_size):
        segmentation = crop_to_rle(crop.transform(resize, new_size), *new_size)
    return replace(
        label,
        box=resize.move_boxes(np.array(label.box)).tolist(),
        segmentation=segmentation,
        corners=None if label.corners is None else resize(label.corners),
        area=(label.area or 0) * np.prod(new_size) / np.prod(old_size),
    )


def _can_be_turned(path: str) -> bool:
    if Path(path).suffix.lower() in (".tif", ".tiff"):  # Pillow cannot open every TIFF that memdet reads
        return False
    with opened(path) as picture:
        format = _format_of(picture)
        has_16_bits = any(";16" in str(tile.args) for tile in getattr(picture, "tile", ()))
        return format in SAVE_OPTIONS and not has_16_bits


def _format_of(picture: Image.Image) -> str:
    if picture.format == "MPO":  # a camera's JPEG with a preview or a depth map after it
        return "JPEG"
    return picture.format or ""
