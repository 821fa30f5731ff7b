"""Writing COCO JSON, which holds everything that memdet does. An oriented box gets the extra field `corners`."""

from collections.abc import Iterator, Sequence
from typing import Any

from pycocotools import mask as coco_mask

from memdet.data.annotations.oriented import areas_of
from memdet.data.formats.shared.geometry import corners_or_box
from memdet.data.formats.shared.writing import File, Label, LabelledImage, ListingWriter, as_json, rounded


class CocoWriter(ListingWriter):
    title = "COCO"
    keeps_empty_classes = True
    lone_file = "annotations.json"

    def file_of_split(self, split: str) -> str:
        return f"annotations/instances_{split}.json"

    def class_files(self) -> Iterator[File]:
        return iter(())  # each file lists the classes itself

    def text_of(self, images: Sequence[LabelledImage], split: str | None) -> str:
        # Every id starts at 1, since pycocotools takes an annotation's id of 0 for "not matched".
        categories = [{"id": id, "name": name, "supercategory": ""} for id, name in enumerate(self.classes, 1)]
        entries = []
        annotations: list[dict[str, Any]] = []
        for image_id, image in enumerate(images, 1):
            entries.append({"id": image_id, "file_name": image.name, "width": image.width, "height": image.height})
            for label in image.labels:
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **_fields(label)})
        content = {"info": {}, "licenses": [], "categories": categories, "images": entries, "annotations": annotations}
        return as_json(content)


def _fields(label: Label) -> dict[str, Any]:
    x0, y0, x1, y1 = rounded(label.box)
    fields = {
        "category_id": label.class_id + 1,
        "bbox": rounded([x0, y0, x1 - x0, y1 - y0]),
        "area": rounded(_area(label)),
        "iscrowd": int(label.is_crowd),
        "segmentation": label.segmentation or [],
    }
    if isinstance(label.segmentation, list):
        fields["segmentation"] = [rounded(polygon) for polygon in label.segmentation]
    if label.corners is not None:
        fields["corners"] = rounded(label.corners)
    if label.is_ignored:
        fields["ignore"] = 1
    if label.score is not None:
        fields["score"] = round(label.score, 4)
    return fields


def _area(label: Label) -> float:
    if label.area is not None:
        return label.area
    if isinstance(label.segmentation, dict):
        return float(coco_mask.area(label.segmentation))
    return float(areas_of(corners_or_box(label)[None])[0])
