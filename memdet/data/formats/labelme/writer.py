"""Writing a JSON file beside each image, for LabelMe or for X-AnyLabeling."""

import base64
from typing import Any

from PIL import Image

from memdet.data.formats.shared.geometry import (
    Part,
    corners_or_box,
    note_box_from_mask,
    outermost,
    parts_of,
    pixels_of,
    rectangle_of,
)
from memdet.data.formats.shared.writing import FilePerImageWriter, Label, LabelledImage, as_json, rounded
from memdet.files import encode_image

JsonShape = dict[str, Any]


class LabelMeWriter(FilePerImageWriter):
    title = "LabelMe"
    suffix = ".json"
    version = "5.4.1"  # of the tool; the first that has painted masks is 5.4

    def image_folder(self, split: str) -> str:
        return split

    def label_folder(self, split: str) -> str:
        return split

    def text_of(self, image: LabelledImage) -> str:
        shapes = []
        for number, label in enumerate(image.labels, 1):
            geometries = self._geometries(label, image)
            common: JsonShape = {"label": self.name_of(label), "group_id": None, "description": "", "flags": {}}
            if len(geometries) > 1:
                common["group_id"] = number
            if label.is_crowd and not self.is_marked_by_name(label):
                common["flags"] = {"iscrowd": True}
            if label.score is not None:
                common["score"] = round(label.score, 4)
            shapes += [common | geometry for geometry in geometries]
        content: dict[str, Any] = {
            "version": self.version,
            "flags": {},
            "shapes": shapes,
            "imagePath": image.link,
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
        }
        return as_json(content, indent=2)

    def upright_box(self, label: Label) -> JsonShape:
        x0, y0, x1, y1 = rounded(label.box)
        return {"shape_type": "rectangle", "points": [[x0, y0], [x1, y1]]}

    def oriented_box(self, label: Label, image: LabelledImage) -> JsonShape:
        return {"shape_type": "oriented_rectangle", "points": rounded(rectangle_of(label, image, self).corners)}

    def mask_with_holes(self, label: Label, parts: list[Part], image: LabelledImage) -> list[JsonShape]:
        crop = pixels_of(label, image)
        assert crop is not None  # the parts were traced from it
        left, top, right, bottom = crop.box
        png = encode_image(Image.fromarray(crop.pixels.astype("uint8") * 255), "PNG")
        first_and_last_pixel = [[left, top], [right - 1, bottom - 1]]
        return [{"shape_type": "mask", "points": first_and_last_pixel, "mask": base64.b64encode(png).decode()}]

    def _geometries(self, label: Label, image: LabelledImage) -> list[JsonShape]:
        parts = parts_of(label, image, self)
        geometries = []
        if parts:
            note_box_from_mask(label, parts, image, self)
            if any(part.holes for part in parts):
                geometries = self.mask_with_holes(label, parts, image)
            else:
                geometries = _polygons(parts)
        if label.corners is not None:
            geometries.append(self.oriented_box(label, image))
        return geometries or [self.upright_box(label)]


class XAnyLabelingWriter(LabelMeWriter):
    """X-AnyLabeling has LabelMe's files, with its own rectangles and no painted masks."""

    title = "X-AnyLabeling"
    version = "2.2.0"  # the first that gives a rectangle four points

    def upright_box(self, label: Label) -> JsonShape:
        return {"shape_type": "rectangle", "points": rounded(corners_or_box(label))}

    def oriented_box(self, label: Label, image: LabelledImage) -> JsonShape:
        rectangle = rectangle_of(label, image, self)
        return {"shape_type": "rotation", "points": rounded(rectangle.corners), "direction": rectangle.radians}

    def mask_with_holes(self, label: Label, parts: list[Part], image: LabelledImage) -> list[JsonShape]:
        self.losses.add("holes-filled", image.source)
        return _polygons(outermost(parts))


def _polygons(parts: list[Part]) -> list[JsonShape]:
    return [{"shape_type": "polygon", "points": rounded(part.outline)} for part in parts]
