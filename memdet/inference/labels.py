"""`memdet predict --labels`: detections as labels, for a person to correct in a labelling tool.

The images stay where they are, and the labels refer to them. Only a video's frames are saved, beside their labels.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from memdet.data.formats.labelstudio.writer import LabelStudioWriter
from memdet.data.formats.registry import writer_for
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.own_outputs import LABELS_COMMAND
from memdet.data.formats.shared.tree import Tree, folded
from memdet.data.formats.shared.writing import (
    CLASS_LIST,
    Contents,
    FilePerImageWriter,
    Label,
    LabelledImage,
    ListingWriter,
    as_lines,
)
from memdet.data.formats.yolo.config import read_config
from memdet.data.formats.yolo.writer import CONFIG_FILE, YoloWriter
from memdet.data.problems import LabelError
from memdet.errors import InputError
from memdet.files import replacing, write_image, write_text
from memdet.inference.inputs import is_clip
from memdet.inference.result import Detection, Result
from memdet.inference.review import ReviewList
from memdet.inference.stream import Stream
from memdet.manifest import Manifest

JPEG_QUALITY = 95


class LabelFolder:
    """Takes results one by one, and writes their labels in folders like those of the `inputs`. Call `finish` last.

    A label file may have been corrected since it was written, or hold the labels of other images. So one that exists
    is never replaced without `overwrite`.
    """

    def __init__(
        self, folder: Path, inputs: Sequence[Path], classes: Sequence[str], format: str, *, overwrite: bool = False
    ) -> None:
        self.folder = folder
        self._overwrite = overwrite
        self._format = format
        self._input_root = _common_folder(inputs) if inputs else _absolute(folder)
        names = [" ".join(name.split()) for name in classes]
        self._writer = writer_for(format)(Contents(names, are_predictions=True))
        self._review = ReviewList()
        self._listed_images: list[LabelledImage] = []  # for a format in which one file lists them all
        self._folders_with_class_list: set[Path] = set()
        self._kept_files = 0

        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} is a file, and --labels needs a folder.")
        if isinstance(self._writer, YoloWriter):
            self._require_same_numbers(folder)
        if isinstance(self._writer, ListingWriter):
            self._require_free_listing(folder / self._writer.lone_file)

    def require_own_names(self, files: Iterable[Path]) -> None:
        """Refuse `a.jpg` beside `a.png` before any work is done, since one would be trained on the other's labels."""
        if not isinstance(self._writer, FilePerImageWriter):
            return
        owners: dict[str, str] = {}  # by label file
        for file in files:
            name = self._name_of(file, 0 if is_clip(file) else None)
            label_file = (self.folder / name).with_suffix(self._writer.suffix)
            owner = owners.setdefault(folded(str(label_file)), os.path.abspath(file))
            if folded(label_file.name) == CLASS_LIST:
                owner = "the list of classes"
            if owner != os.path.abspath(file):
                raise InputError(
                    f"{label_file} would be needed both for {owner} and for {os.path.abspath(file)}. "
                    f"Rename {file.name}."
                )

    def add(self, result: Result) -> None:
        if result.error is not None or result.file is None:
            return
        contents = self._writer.contents
        contents.are_oriented |= result.oriented
        contents.have_masks |= any(detection.mask is not None for detection in result)

        if result.frame is None:
            name = self._name_of(Path(result.file), None)
            image_file = Path(result.file)
        else:
            name = self._name_of_frame(result, result.frame)
            image_file = self.folder / name
        labels = [_label(detection) for detection in result]
        link = self._link_to(image_file, name)
        image = LabelledImage(name.as_posix(), link, result.width, result.height, labels, result.name)

        if isinstance(self._writer, FilePerImageWriter):
            self._write_label_file(image, result, self._writer)
        else:
            self._save_frame(result, image_file)
            self._listed_images.append(image)
        self._review.add(image.name, result)

    def finish(self) -> list[str]:
        """Write the files that need all results, and return what the user should be told."""
        if not self._review:
            return []
        self.folder.mkdir(parents=True, exist_ok=True)
        manifest = Manifest(self.folder, LABELS_COMMAND)
        for name, content in self._writer.class_files():
            path = self.folder / name
            # Label files that were there before may need the classes of an older list.
            if not os.path.lexists(path) or (isinstance(self._writer, ListingWriter) and manifest.owns(path)):
                with manifest.replacing(path) as partial:
                    partial.write_bytes(_as_bytes(content))
        if isinstance(self._writer, ListingWriter):
            with manifest.replacing(self.folder / self._writer.lone_file) as partial:
                partial.write_bytes(_as_bytes(self._writer.text_of(self._listed_images, split=None)))
        return self._notes(self._review.write(self.folder))

    def _notes(self, review_file: Path) -> list[str]:
        notes = []
        for loss in self._writer.losses.listed():
            if loss.kind == "mask" and self._format == "yolo-boxes":
                notes.append("The labels have no masks. To write those too, add --label-format yolo.")
            else:
                notes.append(loss.message)
        if self._kept_files:
            notes.append(f"{self._kept_files} label files were there already, and stay. --overwrite replaces them.")
        if isinstance(self._writer, LabelStudioWriter):
            notes.append(f"Start Label Studio with LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={self._document_root()}")
        notes.append(f"{review_file} lists first the images that the model is least sure of.")
        return notes

    def _write_label_file(self, image: LabelledImage, result: Result, writer: FilePerImageWriter) -> None:
        path = self.folder / f"{image.stem}{writer.suffix}"
        if isinstance(writer, YoloWriter):
            self._put_class_list_in(self.folder)
            self._put_class_list_in(path.parent)  # labelImg looks for it beside the labels
        if not self._is_free(path):
            self._kept_files += 1
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        # Both are written before the labels are put in place: a frame without them would be learned as background.
        with replacing(path) as partial:
            partial.write_bytes(_as_bytes(writer.text_of(image)))
            self._save_frame(result, self.folder / image.name)

    def _save_frame(self, result: Result, path: Path) -> None:
        if result.frame is not None and self._is_free(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = result.video.pixels_of(result.frame)  # with all its bands, of which training will choose again
            write_image(path, Image.fromarray(pixels), "JPEG", quality=JPEG_QUALITY)

    def _is_free(self, path: Path) -> bool:
        return self._overwrite or not os.path.lexists(path)

    def _name_of(self, file: Path, frame: int | None) -> Path:
        """Return an image's path below the inputs' folder. A frame gets the path at which it is saved."""
        file = _absolute(file)
        is_below_root = file.is_relative_to(self._input_root)  # on Windows, it may lie on another drive
        name = file.relative_to(self._input_root if is_below_root else file.anchor)
        if frame is None:
            return name
        return name.with_name(f"{file.name.replace('.', '_')}_{frame:06d}.jpg")

    def _name_of_frame(self, result: Result, frame: int) -> Path:
        if isinstance(result.video, Stream):
            return Path(f"{result.video.stem}_{frame:06d}.jpg")
        return self._name_of(Path(str(result.file)), frame)

    def _link_to(self, image_file: Path, name: Path) -> str:
        if isinstance(self._writer, FilePerImageWriter):
            start = (self.folder / name).parent
        else:
            start = self._document_root()
        try:
            return Path(os.path.relpath(image_file, start)).as_posix()
        except ValueError:  # it lies on another drive
            return _absolute(image_file).as_posix()

    def _document_root(self) -> Path:
        """Label Studio serves local files only from folders below its document root, and not from the root itself."""
        with suppress(ValueError):  # they lie on two drives
            return Path(os.path.commonpath([self._input_root.parent, _absolute(self.folder).parent]))
        return self._input_root.parent

    def _put_class_list_in(self, folder: Path) -> None:
        if folder in self._folders_with_class_list:
            return
        self._require_same_numbers(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / CLASS_LIST).exists():
            write_text(folder / CLASS_LIST, as_lines(self._writer.classes))
        self._folders_with_class_list.add(folder)

    def _require_same_numbers(self, folder: Path) -> None:
        """YOLO's rows give a class by its number. A person may have added classes at the end of the list."""
        ours = self._writer.classes
        for path in (folder / CLASS_LIST, folder / CONFIG_FILE):
            theirs = _listed_classes(path)
            if theirs is not None and theirs[: len(ours)] != ours:
                raise InputError(
                    f"{path} numbers its classes otherwise than the model ({', '.join(ours[:5])}), so its "
                    "labels and the new ones would not agree. Choose another folder for --labels."
                )

    def _require_free_listing(self, path: Path) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder, and the labels need a file there. Choose another --labels.")
        if not self._is_free(path):
            raise InputError(
                f"{path} is there already, and may hold labels that someone has corrected. "
                "Choose another folder for --labels, or add --overwrite to replace it."
            )


def _label(detection: Detection) -> Label:
    corners = None if detection.corners is None else np.array(detection.corners, np.float64)
    return Label(detection.class_id, detection.box, detection.mask, corners, score=detection.score)


def _listed_classes(path: Path) -> list[str] | None:
    """Return the names in a classes.txt or a data.yaml, or None if there is no such file or it has none."""
    if not path.is_file():
        return None
    if path.name == CLASS_LIST:
        names = path.read_text(encoding="utf-8-sig", errors="replace").strip().splitlines()
    else:
        try:
            config = read_config(str(path), Tree(str(path)), Collector())
        except LabelError as error:
            raise InputError(f"{path}: {error}") from None
        if not config.names:
            return None
        names = [str(config.names.get(number, "")) for number in range(len(config.names))]
    return [" ".join(name.split()) for name in names]


def _common_folder(inputs: Sequence[Path]) -> Path:
    folders = [_absolute(path if path.is_dir() else path.parent) for path in inputs]
    on_first_drive = [folder for folder in folders if folder.anchor == folders[0].anchor]
    return Path(os.path.commonpath(on_first_drive))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _as_bytes(content: str | bytes) -> bytes:
    if isinstance(content, bytes):
        return content
    return content.encode("utf-8", "replace")  # on Linux, a file's name need not be valid UTF-8
