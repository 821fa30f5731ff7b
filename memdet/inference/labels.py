"""Detections as YOLO labels, for someone to correct in a labelling tool."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from memdet.data.formats.shared.tree import folded
from memdet.errors import InputError
from memdet.files import replacing, write_image, write_text
from memdet.inference.inputs import is_clip
from memdet.inference.result import Result

CLASS_LIST = "classes.txt"
JPEG_QUALITY = 95


class LabelFolder:
    """A text file for each image, in folders as in the `inputs`. A video's frame is saved beside its labels.

    A label file may have been corrected since, so one that exists is kept unless `overwrite`.
    """

    def __init__(
        self, folder: Path, inputs: Sequence[Path], classes: Sequence[str], *, overwrite: bool = False
    ) -> None:
        places = [Path(os.path.abspath(path if path.is_dir() else path.parent)) for path in inputs]
        self._root = os.path.commonpath([place for place in places if place.anchor == places[0].anchor])  # one drive
        self.folder, self._overwrite = folder, overwrite
        self._names = [" ".join(name.split()) for name in classes]
        self._listed: set[Path] = set()
        self.kept = 0
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} is a file, and --labels needs a folder.")
        self._require_same_classes(folder)

    def require_own_names(self, files: Iterable[Path]) -> None:
        """Refuse `a.jpg` beside `a.png` before any work is done: one would be trained on the other's labels."""
        owners: dict[str, str] = {}
        for file in files:
            path, own = self._path_for(file, 0 if is_clip(file) else None), os.path.abspath(file)
            is_list = folded(path.name) == CLASS_LIST
            owner = "the list of classes" if is_list else owners.setdefault(folded(str(path)), own)
            if owner != own:
                raise InputError(f"{path} would be needed both for {owner} and for {own}. Rename {file.name}.")

    def add(self, result: Result) -> None:
        if result.error is not None or result.file is None:
            return
        path = self._path_for(Path(result.file), result.frame)
        for folder in {self.folder, path.parent} - self._listed:  # labelImg looks for the list beside the labels
            self._require_same_classes(folder)
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / CLASS_LIST).exists():
                write_text(folder / CLASS_LIST, "".join(f"{name}\n" for name in self._names))
            self._listed.add(folder)
        if not self._is_free(path):
            self.kept += 1
            return
        corners = result.boxes.reshape(-1, 2, 2) / (result.width, result.height)
        rows = zip(result.classes, corners.mean(1), corners[:, 1] - corners[:, 0], strict=True)
        lines = (f"{number} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for number, (x, y), (w, h) in rows)
        # Both are written before either is put in place: a frame without its labels would be learned as background.
        with replacing(path) as partial:
            partial.write_text("".join(lines), encoding="utf-8")
            if result.frame is not None and self._is_free(picture := path.with_suffix(".jpg")):
                frame = result.video.pixels_of(result.frame)  # with all its bands, of which training will choose again
                write_image(picture, Image.fromarray(frame), "JPEG", quality=JPEG_QUALITY)

    def _path_for(self, file: Path, frame: int | None) -> Path:
        file = Path(os.path.abspath(file))
        inside = file.parent.relative_to(self._root if file.is_relative_to(self._root) else file.anchor)
        stem = file.stem if frame is None else f"{file.name.replace('.', '_')}_{frame:06d}"
        return self.folder / inside / f"{stem}.txt"

    def _is_free(self, path: Path) -> bool:
        return self._overwrite or not os.path.lexists(path)

    def _require_same_classes(self, folder: Path) -> None:
        if (path := folder / CLASS_LIST).exists():
            lines = path.read_text(encoding="utf-8-sig", errors="replace").strip().splitlines()
            if [" ".join(line.split()) for line in lines[: len(self._names)]] != self._names:
                raise InputError(
                    f"{path} numbers its classes otherwise than the model ({', '.join(self._names[:5])}), so its "
                    "labels and the new ones would not agree. Choose another folder for --labels."
                )
