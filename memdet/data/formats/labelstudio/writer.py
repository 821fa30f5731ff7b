"""Writing Label Studio's tasks, and the labelling interface that shows them.

A dataset's labels are written as submitted annotations. A model's are written as predictions, so that their tasks
stay in the queue until a person has gone through them.
"""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from memdet.data.formats.labelstudio.brush import encode_brush
from memdet.data.formats.shared.geometry import note_box_from_mask, parts_of, pixels_of, rectangle_of
from memdet.data.formats.shared.writing import File, Label, LabelledImage, ListingWriter, as_json, as_xml

INTERFACE_FILE = "label_config.xml"
LOCAL_FILES = "/data/local-files/?d="  # followed by a path below LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT
# The name of the control that draws each type of region, and its tag in the interface.
CONTROLS = {
    "rectanglelabels": ("box", "RectangleLabels"),
    "polygonlabels": ("polygon", "PolygonLabels"),
    "brushlabels": ("brush", "BrushLabels"),
}
PERCENT_DECIMALS = 6


class LabelStudioWriter(ListingWriter):
    title = "Label Studio"
    lone_file = "tasks.json"

    def file_of_split(self, split: str) -> str:
        return f"{split}.json"

    def class_files(self) -> Iterator[File]:
        yield from super().class_files()
        view = Element("View")
        SubElement(view, "Image", name="image", value="$image", zoom="true")
        for kind, (name, tag) in CONTROLS.items():
            if kind == "rectanglelabels" or self.contents.have_masks:
                control = SubElement(view, tag, name=name, toName="image")
                for label_name in self.label_names:
                    SubElement(control, "Label", value=label_name)
        yield INTERFACE_FILE, as_xml(view)

    def text_of(self, images: Sequence[LabelledImage], split: str | None) -> str:
        return as_json([self._task(image, number) for number, image in enumerate(images, 1)])

    def _task(self, image: LabelledImage, number: int) -> dict[str, Any]:
        labels = self.without_crowds(image, keep_dont_care=True)
        results = [self._result(label, image, f"{number}_{position}") for position, label in enumerate(labels)]
        address = LOCAL_FILES + quote(image.link, errors="surrogateescape")  # on Linux, a name need not be UTF-8
        task: dict[str, Any] = {"id": number, "data": {"image": address}}
        if self.contents.are_predictions:
            task["predictions"] = [{"model_version": "memdet", "result": results}]
        else:
            task["annotations"] = [{"was_cancelled": False, "result": results}]
        return task

    def _result(self, label: Label, image: LabelledImage, region_id: str) -> dict[str, Any]:
        kind, geometry = self._geometry(label, image)
        result = {
            "id": region_id,
            "type": kind,
            "from_name": CONTROLS[kind][0],
            "to_name": "image",
            "original_width": image.width,
            "original_height": image.height,
            "image_rotation": 0,
            "value": geometry | {kind: [self.name_of(label)]},
        }
        if label.score is not None:
            result["score"] = round(label.score, 4)
        return result

    def _geometry(self, label: Label, image: LabelledImage) -> tuple[str, dict[str, Any]]:
        """A region is one shape, so only a brush can hold a mask with holes or several parts."""
        if label.corners is not None:
            if label.segmentation:
                self.losses.add("mask", image.source)
            rectangle = rectangle_of(label, image, self)
            size = rectangle.width, rectangle.height
            return "rectanglelabels", _rectangle(rectangle.corners[0], size, rectangle.degrees, image)

        parts = parts_of(label, image, self)
        if parts:
            note_box_from_mask(label, parts, image, self)
        if len(parts) == 1 and not parts[0].holes:
            return "polygonlabels", {"points": _in_percent(parts[0].outline, image), "closed": True}
        if crop := pixels_of(label, image):
            return "brushlabels", {"format": "rle", "rle": encode_brush(crop, image.height, image.width)}
        x0, y0, x1, y1 = label.box
        return "rectanglelabels", _rectangle((x0, y0), (x1 - x0, y1 - y0), 0, image)


def _rectangle(first_corner: Any, size: Sequence[float], degrees: float, image: LabelledImage) -> dict[str, Any]:
    x, y = _in_percent(first_corner, image)
    width, height = _in_percent(size, image)
    return {"x": x, "y": y, "width": width, "height": height, "rotation": degrees}


def _in_percent(points: Any, image: LabelledImage) -> Any:
    return np.round(100 * np.asarray(points, np.float64) / (image.width, image.height), PERCENT_DECIMALS).tolist()
