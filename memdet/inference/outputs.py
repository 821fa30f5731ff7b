"""Writing results as they come, so that memory does not grow with the number of images."""

import csv
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from memdet.data.annotations.orientation import UPRIGHT, Turn, as_stored
from memdet.data.images.reading import upright_size
from memdet.errors import InputError, MemdetError
from memdet.files import NO_ROOM, cause_of
from memdet.inference.clip import Clip
from memdet.inference.result import Detection, Result
from memdet.inference.video import VideoWriter, has_pyav
from memdet.manifest import Manifest

PREDICTIONS_FILE = "predictions.json"
COCO_RESULTS_FILE = "coco_results.json"
COCO_IMAGES_FILE = "coco_images.json"
TABLE_FILE = "detections.csv"
DRAWN_FOLDER = "drawn"
JPEG_QUALITY = 90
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
    """predictions.json, COCO results with the list of images and classes that their ids refer to, a table, drawings.

    `category_ids` has each class's id, by default its index; one with None is left out of the COCO results.
    Files that memdet did not write are safe: unless `overwrite`, JSON is refused and the table is left out, and a
    drawing takes another name.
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
        # `eval` writes the same files as `predict`, and either may replace the other's.
        self._manifest = Manifest(folder, "predict", overwrite)
        self._manifest.require_free(folder / name for name in (PREDICTIONS_FILE, COCO_RESULTS_FILE, COCO_IMAGES_FILE))
        self.folder, self._classes, self._draw = folder, classes, draw
        self._category_ids = range(len(classes)) if category_ids is None else category_ids
        self._files, self._streams, self._clip = ExitStack(), ExitStack(), ExitStack()
        self._video: tuple[Clip, VideoWriter, str] | None = None  # the one that is being drawn, and the drawing's name
        self._has_table = table and self._manifest.is_free(folder / TABLE_FILE)
        if table and not self._has_table:
            logger.warning("%s was not written by memdet, so it stays. --overwrite replaces it.", folder / TABLE_FILE)
        self._has_header = False
        self._numbers = itertools.count(1)
        self._drawn_names: set[str] = set()
        self._stems: Counter[str] = Counter()
        self._has_results = False

    def __enter__(self) -> "OutputFolder":
        pairs = zip(self._category_ids, self._classes, strict=True)
        categories = json.dumps([{"id": number, "name": name} for number, name in pairs if number is not None])
        try:
            (self.folder / DRAWN_FOLDER if self._draw else self.folder).mkdir(parents=True, exist_ok=True)
            # These two are put in place last: on Windows that fails while a spreadsheet or a player has the old one.
            if self._has_table:  # Excel reads UTF-8 only after a byte order mark
                stream = self._stream(TABLE_FILE, encoding="utf-8-sig", errors="backslashreplace", newline="")
                self._table = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
                self._streams.callback(self._write_header, COLUMNS)  # in case no image can be read
            self._files.enter_context(self._clip)
            self._add_prediction = self._open(PREDICTIONS_FILE)
            self._add_coco_result = self._open(COCO_RESULTS_FILE)
            head = f'{{"info": {{}}, "categories": {categories}, "annotations": [], "images": '
            self._add_coco_image = self._open(COCO_IMAGES_FILE, head, "}")
        except OSError as error:
            self.__exit__(type(error), error, None)
            kind = MemdetError if error.errno in NO_ROOM else InputError
            raise kind(f"{self.folder} cannot be written: {error.strerror}.") from error
        return self

    def __exit__(self, *error: Any) -> None:
        # All are written out before the first is put in place, so that a full disk leaves no mix of old and new.
        self._files.enter_context(self._streams)
        with self._explaining():
            if isinstance(error[1], KeyboardInterrupt) and self._has_results:
                self._files.close()  # what was predicted before Ctrl+C is kept
            else:
                self._files.__exit__(*error)

    def add(self, result: Result, image_id: int | str | None = None, orientation: int = 1) -> None:
        """Write one result. Without an `image_id`, images are numbered from 1.

        The COCO results undo an EXIF `orientation`, to match a file whose labels are for the stored pixels.
        """
        self._has_results = True
        with self._explaining():
            if result.error is not None:
                self._add_prediction(result.to_json())
                return
            self._add_prediction(result.to_json() | ({"drawn": self._save_drawing(result)} if self._draw else {}))
            image_id = next(self._numbers) if image_id is None else image_id
            width, height = upright_size((result.width, result.height), orientation)
            self._add_coco_image(
                {"id": image_id, "file_name": result.file, **result.place, "height": height, "width": width}
            )
            if self._has_table:
                self._write_header(COLUMNS + CORNER_COLUMNS if result.oriented else COLUMNS)
                self._table.writerows(_row(result, item) for item in result)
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
        return self._streams.enter_context(json_list(self._stream(name, encoding="utf-8"), before, after))

    def _stream(self, name: str, **options: Any) -> TextIO:
        partial = self._files.enter_context(self._manifest.replacing(self.folder / name))
        return self._streams.enter_context(partial.open("w", **options))

    def _save_drawing(self, result: Result) -> str:
        if result.time is None or not has_pyav():  # an animation is read without it
            name = self._free_name(result, ".jpg")
            self._manifest.write_image(self.folder / name, result.draw(), "JPEG", quality=JPEG_QUALITY)
            return name
        if self._video is None or self._video[0] is not result.video:
            self._clip.close()
            name = self._free_name(result, ".mp4")
            partial = self._clip.enter_context(self._manifest.replacing(self.folder / name))
            writer = VideoWriter(partial, result.video, (result.width, result.height))
            self._clip.callback(writer.close)
            self._video = result.video, writer, name
        _, writer, name = self._video
        writer.write(result.draw(), result.time)
        return name

    def _free_name(self, result: Result, suffix: str) -> str:
        stem = Path(result.file or "image").stem
        while True:
            self._stems[stem + suffix] += 1
            number = self._stems[stem + suffix]
            name = f"{DRAWN_FOLDER}/{stem}{f'-{number}' * (number > 1)}{suffix}"
            if name.casefold() not in self._drawn_names and self._manifest.is_free(self.folder / name):
                self._drawn_names.add(name.casefold())
                return name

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
