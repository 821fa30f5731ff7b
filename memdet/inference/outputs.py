"""Writing results as they come, so that memory does not grow with the number of images."""

import csv
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from memdet.data.annotations.orientation import UPRIGHT, Turn, as_stored
from memdet.data.images.reading import upright_size
from memdet.errors import InputError, MemdetError
from memdet.files import NO_ROOM, cause_of
from memdet.inference.drawings import Drawings
from memdet.inference.result import Detection, Result
from memdet.manifest import Manifest

PREDICTIONS_FILE = "predictions.json"
COCO_RESULTS_FILE = "coco_results.json"
COCO_IMAGES_FILE = "coco_images.json"
TABLE_FILE = "detections.csv"
COLUMNS = ("file", "frame", "time", "label", "class_id", "score", "x0", "y0", "x1", "y1")
CORNER_COLUMNS = tuple(f"corner{number}_{axis}" for number in range(1, 5) for axis in "xy")
# Where a spreadsheet may begin a cell, whatever its separator, and would take what follows for a formula.
FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@－＝＋＠])""")

logger = logging.getLogger(__name__)


@contextmanager
def json_list(stream: TextIO, before: str = "", after: str = "") -> Iterator[Callable[[Any], None]]:
    """Yield a function that appends to a JSON list, one item a line. The list is closed whatever happens."""
    separators = itertools.chain(["\n"], itertools.repeat(",\n"))

    def append(item: Any) -> None:
        stream.write(next(separators) + json.dumps(item))

    stream.write(before + "[")
    try:
        yield append
    finally:
        stream.write("\n]" + after + "\n")


class OutputFolder:
    """Writes predictions.json, COCO results, the list of images and classes behind those, a table and drawings.

    `category_ids` has each class's id in the COCO results, by default its index. A class with None is left out of them.

    The user's own files are safe unless `overwrite` is set. If one has the name of a JSON file, nothing is written. If
    it has the table's, the table is left out. If it has a drawing's, the drawing takes another name.
    """

    def __init__(
        self,
        folder: Path,
        classes: Sequence[str],
        category_ids: Sequence[int | None] | None = None,
        *,
        draw: bool = True,
        table: bool = False,
        overwrite: bool = False,
    ) -> None:
        self.folder = folder
        self._classes = classes
        self._category_ids = range(len(classes)) if category_ids is None else category_ids

        # `eval` writes the same files as `predict`, and either may replace the other's.
        self._manifest = Manifest(folder, "predict", overwrite)
        self._manifest.require_free(folder / name for name in (PREDICTIONS_FILE, COCO_RESULTS_FILE, COCO_IMAGES_FILE))
        self._has_table = table and self._manifest.is_free(folder / TABLE_FILE)
        if table and not self._has_table:
            logger.warning("%s was not written by memdet, so it stays. --overwrite replaces it.", folder / TABLE_FILE)
        self._drawings = Drawings(self._manifest) if draw else None

        self._streams = ExitStack()  # closing it finishes the temporary files
        self._files = ExitStack()  # closing it puts them in place, the last opened first
        self._image_numbers = itertools.count(1)
        self._has_header = False
        self._has_results = False

    def __enter__(self) -> "OutputFolder":
        try:
            self._open_files()
        except OSError as error:
            self.__exit__(type(error), error, None)
            kind = MemdetError if error.errno in NO_ROOM else InputError
            raise kind(f"{self.folder} cannot be written: {error.strerror}.") from error
        return self

    def __exit__(self, *error: Any) -> None:
        # All are finished before the first is put in place, so that a full disk leaves no mix of old and new.
        self._files.enter_context(self._streams)
        with self._explaining():
            if isinstance(error[1], KeyboardInterrupt) and self._has_results:
                self._files.close()  # what was predicted before Ctrl-C is kept
            else:
                self._files.__exit__(*error)

    def _open_files(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

        # These two are opened first, and so put in place last. On Windows that fails while a spreadsheet or a player
        # has the old file open, which must not cost the JSON files.
        if self._has_table:
            # Excel reads UTF-8 only after a byte order mark.
            stream = self._stream(TABLE_FILE, encoding="utf-8-sig", errors="backslashreplace", newline="")
            self._table = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
            self._streams.callback(self._write_header, COLUMNS)  # in case no image can be read
        if self._drawings:
            self._files.enter_context(self._drawings)

        self._add_prediction = self._open(PREDICTIONS_FILE)
        self._add_coco_result = self._open(COCO_RESULTS_FILE)
        categories = []
        for category_id, name in zip(self._category_ids, self._classes, strict=True):
            if category_id is not None:
                categories.append({"id": category_id, "name": name})
        head = f'{{"info": {{}}, "categories": {json.dumps(categories)}, "annotations": [], "images": '
        self._add_coco_image = self._open(COCO_IMAGES_FILE, before=head, after="}")

    def add(self, result: Result, image_id: int | str | None = None, orientation: int = UPRIGHT) -> None:
        """Write one result. Without an `image_id`, images are numbered from 1.

        The COCO results undo an EXIF `orientation`, to match a file whose labels are for the stored pixels.
        """
        self._has_results = True
        with self._explaining():
            prediction = result.to_json()
            if result.error is not None:
                self._add_prediction(prediction)
                return
            if self._drawings:
                prediction["drawn"] = self._drawings.save(result)
            self._add_prediction(prediction)

            if image_id is None:
                image_id = next(self._image_numbers)
            self._add_to_coco_files(result, image_id, orientation)
            if self._has_table:
                self._write_header(COLUMNS + CORNER_COLUMNS if result.oriented else COLUMNS)
                self._table.writerows(_row(result, item) for item in result)

    def _add_to_coco_files(self, result: Result, image_id: int | str, orientation: int) -> None:
        width, height = upright_size((result.width, result.height), orientation)
        image = {"id": image_id, "file_name": result.file, **result.place, "height": height, "width": width}
        self._add_coco_image(image)
        for item in result.detections:
            category_id = self._category_ids[item.class_id]
            if category_id is not None:
                ids = {"image_id": image_id, "category_id": category_id}
                self._add_coco_result(ids | _coco_fields(result, item, orientation))

    def _write_header(self, columns: Sequence[str]) -> None:
        """Only the first result shows whether the model gives corners, so the table's header waits for it."""
        if not self._has_header:
            self._has_header = True
            self._table.writerow(columns)

    def _open(self, name: str, before: str = "", after: str = "") -> Callable[[Any], None]:
        """Begin a JSON file that holds a list, and return the function that appends to it."""
        stream = self._stream(name, encoding="utf-8")
        return self._streams.enter_context(json_list(stream, before, after))

    def _stream(self, name: str, **options: Any) -> TextIO:
        partial = self._files.enter_context(self._manifest.replacing(self.folder / name))
        return self._streams.enter_context(partial.open("w", **options))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MemdetError(f"{error.filename or self.folder} could not be written: {cause_of(error)}.") from error


def _coco_fields(result: Result, item: Detection, orientation: int) -> dict[str, Any]:
    """Return a detection's shapes and score, on the pixels that a photo with this EXIF orientation stores."""
    (x0, y0, x1, y1), rle = as_stored(item.box, item.mask, orientation, result.width, result.height)
    fields: dict[str, Any] = {"bbox": [x0, y0, x1 - x0, y1 - y0], "score": item.score}
    if rle is not None:
        fields["segmentation"] = rle
    if item.corners is not None:
        fields["corners"] = item.corners
        if orientation != UPRIGHT:
            turn = Turn.to_stored(orientation, result.width, result.height)
            fields["corners"] = turn.corners(item.corners)[0].tolist()
    return fields


def _row(result: Result, item: Detection) -> list[Any]:
    file, label = (FORMULA.sub(r"\1'", text) for text in (result.file or "", item.label))
    coordinates = list(item.box)
    if item.corners is not None:
        coordinates += itertools.chain.from_iterable(item.corners)
    rounded = (round(coordinate, 2) for coordinate in coordinates)
    return [file, result.frame, result.time, label, item.class_id, round(item.score, 4), *rounded]
