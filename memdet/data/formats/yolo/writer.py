"""Writing YOLO's labels in Ultralytics' layout: boxes, polygons, or the four corners of oriented boxes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import yaml

from memdet.data.annotations.records import Floats
from memdet.data.formats.shared.geometry import as_one_polygon, corners_or_box, note_box_from_mask, parts_of
from memdet.data.formats.shared.writing import CLASS_LIST, File, FilePerImageWriter, Label, LabelledImage, as_lines

CONFIG_FILE = "data.yaml"
LARGEST_OVERSHOOT = 0.01  # Ultralytics drops an image that has a coordinate farther outside 0 to 1


class YoloWriter(FilePerImageWriter):
    title = "YOLO"
    suffix = ".txt"
    keeps_empty_classes = True
    writes_masks = True

    def label_folder(self, split: str) -> str:
        return f"labels/{split}"

    def text_of(self, image: LabelledImage) -> str:
        labels = self.without_crowds(image, keep_dont_care=False)
        if self.contents.are_oriented:
            rows = [self._corners(label, image) for label in labels]
        elif self.writes_masks and any(label.segmentation for label in labels):
            rows = [self._polygon(label, image) for label in labels]
        else:
            rows = [self._box(label, image) for label in labels]
        lines = []
        for label, values in zip(labels, rows, strict=True):
            lines.append(" ".join([str(label.class_id), *(f"{value:.6f}" for value in values.ravel())]))
        return as_lines(lines)

    def class_files(self) -> Iterator[File]:
        yield CLASS_LIST, as_lines(self.classes)  # for labelImg
        yield CONFIG_FILE, self._config({})

    def other_files(self, splits: Mapping[str, Sequence[LabelledImage]]) -> Iterator[File]:
        places: dict[str, str | None] = {"train": None, "val": None}  # Ultralytics wants both keys
        for split in splits:
            places[split] = self.image_folder(split)
        yield CONFIG_FILE, self._config(places)

    def _config(self, places: Mapping[str, str | None]) -> str:
        """Without the key `path`, the places start from the file's own folder, so the dataset can be moved."""
        config: dict[str, Any] = dict(places)
        if self.contents.are_oriented:
            config["task"] = "obb"
        elif self.writes_masks and self.contents.have_masks:
            config["task"] = "segment"
        config["names"] = dict(enumerate(self.classes))
        return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

    def _box(self, label: Label, image: LabelledImage) -> Floats:
        if label.segmentation:
            self.losses.add("mask", image.source)
        self._note_lost_angle(label, image)
        near, far = np.reshape(label.box, (2, 2)) / (image.width, image.height)
        return np.stack([(near + far) / 2, far - near])

    def _polygon(self, label: Label, image: LabelledImage) -> Floats:
        parts = parts_of(label, image, self)
        if parts:
            self._note_lost_angle(label, image)
            note_box_from_mask(label, parts, image, self)
            points = as_one_polygon(parts, image, self)
        else:
            self.losses.add("box-as-polygon", image.source)
            points = corners_or_box(label)
        return self._as_fractions(points, image)

    def _corners(self, label: Label, image: LabelledImage) -> Floats:
        if label.segmentation:
            self.losses.add("mask", image.source)
        return self._as_fractions(corners_or_box(label), image)

    def _as_fractions(self, points: Floats, image: LabelledImage) -> Floats:
        fractions = points / (image.width, image.height)
        clipped = fractions.clip(0, 1)
        if np.abs(fractions - clipped).max() < LARGEST_OVERSHOOT:
            return fractions
        self.losses.add("corners-clipped", image.source)
        return clipped

    def _note_lost_angle(self, label: Label, image: LabelledImage) -> None:
        if label.corners is not None and not np.allclose(label.corners[0, 1], label.corners[1, 1]):
            self.losses.add("angle", image.source)


class YoloBoxWriter(YoloWriter):
    """YOLO without polygons, for the tools that read only boxes, such as labelImg."""

    title = "yolo-boxes"
    writes_masks = False
