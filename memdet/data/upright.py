"""Turning labels that were drawn on an image's stored pixels, so that training sees the image as prediction will."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memdet.data.collector import Collector
from memdet.data.formats import detectron
from memdet.data.images import SIDEWAYS, fit_of, opened, orientation_of
from memdet.data.masks import crop_box, crop_to_rle, segmentation_to_crop
from memdet.data.records import Record, Records
from memdet.data.repairs import finish
from memdet.structures import MaskCrop

# Every sideways orientation swaps x and y, and then mirrors these of the new x and y.
MIRRORS = dict(zip(SIDEWAYS, [(False, False), (True, False), (True, True), (False, True)], strict=True))


def turn_upright(records: Records, files: Collection[str], classes: list[str]) -> Records:
    """Return `records` with the labels of `files`, whose EXIF tags are sideways, moved to the upright frame."""
    collector = Collector(detectron.PLACE_FORMAT)
    turned = (_turned(record) if record["file_name"] in files else record for record in records)
    detectron.read({"train": turned}, classes, "", collector)
    return finish(collector, crowd_as_objects=False, sort=False)[1]["train"]


def _turned(record: Record) -> Record:
    with opened(record["file_name"]) as image:
        orientation = orientation_of(image)
        if fit_of((record["width"], record["height"]), image.size, orientation) != "stored":
            return record  # a second entry of the same file
    mirrors = MIRRORS[orientation]
    width, height = record["height"], record["width"]

    def move(values: Any) -> NDArray[Any]:
        points = np.reshape(values, (-1, 2))[:, ::-1]
        return np.where(mirrors, (width, height) - points, points)

    for annotation in record["annotations"]:
        annotation["bbox"] = np.sort(move(annotation["bbox"]), axis=0).ravel().tolist()
        segmentation = annotation.get("segmentation")
        if isinstance(segmentation, list):
            annotation["segmentation"] = [move(polygon).ravel().tolist() for polygon in segmentation]
        elif crop := segmentation_to_crop(segmentation, record["height"], record["width"]):
            left, top = move(crop_box(crop)).min(0).tolist()
            pixels = crop.pixels.T[:: -1 if mirrors[1] else 1, :: -1 if mirrors[0] else 1]
            annotation["segmentation"] = crop_to_rle(MaskCrop(left, top, pixels), height, width)
    return {**record, "width": width, "height": height}
