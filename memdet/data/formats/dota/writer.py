"""Writing DOTA's label files. An upright box is written as its four corners, and a crowd region as difficult."""

import re

from memdet.data.formats.shared.geometry import corners_or_box
from memdet.data.formats.shared.writing import FilePerImageWriter, LabelledImage, as_lines, rounded


class DotaWriter(FilePerImageWriter):
    title = "DOTA"
    suffix = ".txt"

    def image_folder(self, split: str) -> str:
        return f"{split}/images"

    def label_folder(self, split: str) -> str:
        return f"{split}/labelTxt"

    def spelling_of(self, class_name: str) -> str:
        """A row is cut at its spaces, and DOTA's own names have hyphens in their place."""
        return re.sub(r'[\s;]|^[#,"]|[,"]$', "-", class_name)

    def text_of(self, image: LabelledImage) -> str:
        rows = []
        for label in image.labels:
            if label.segmentation:
                self.losses.add("mask", image.source)
            corners = rounded(corners_or_box(label).ravel())
            rows.append(" ".join([*map(str, corners), self.name_of(label), str(int(label.is_crowd))]))
        return as_lines(rows)
