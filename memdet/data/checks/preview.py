"""A sheet of sample images with their labels drawn, as training will see them."""

import hashlib
import math
import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from memdet.data.annotations.drawing import LONGEST_CAPTION, caption, draw_objects
from memdet.data.annotations.records import Dataset, Record, Records
from memdet.data.augmentation.views import View, render
from memdet.data.checks.scan import Survey
from memdet.data.problems import IMAGE_ERRORS, Problem
from memdet.errors import InputError, MemdetError
from memdet.files import NO_ROOM, cache_folder
from memdet.manifest import Manifest

TILE_PIXELS = 480
GAP_PIXELS = 8
TITLE_PIXELS = 20
TEXT_SIZE = 13
COLUMNS = 4
TILES = 12
BACKGROUND = (32, 33, 36)
FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


def sheet_path(sources: Sequence[str], output: Path | None, overwrite: bool = False) -> Path:
    """Return where the sheet goes: to an image file or a folder that the user named, or to the cache."""
    if output is None:
        name = hashlib.sha256(os.fsencode(" + ".join(sources))).hexdigest()[:12]
        return cache_folder() / "checks" / f"{name}.jpg"
    path = output if output.suffix.lower() in FORMATS else output / "samples.jpg"
    refuse_output_in_dataset(output, sources)
    Manifest(path.parent, "check", overwrite).require_free([path])
    return path


def refuse_output_in_dataset(output: Path, sources: Sequence[str]) -> None:
    """Raise an InputError if `output` lies in one of these datasets. A source that is no absolute path is a name."""
    for source in sources:
        if os.path.isabs(source) and output.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"--output {output} lies inside the dataset, which memdet never writes to.")


def write_sheet(survey: Survey, problems: Sequence[Problem], path: Path) -> bool:
    """Write the sheet, and return whether there was any image to show."""
    dataset = survey.dataset
    chosen = _choose(dataset, problems)
    if not chosen:
        return False
    tiles = [_tile(record, dataset.classes) for _, record in chosen]
    titles = [f"{split}: {os.path.basename(record['file_name'])}" for split, record in chosen]
    sheet = _arrange(tiles, titles, survey.note or "")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        Manifest(path.parent, "check").write_image(path, sheet, FORMATS[path.suffix.lower()], quality=90, subsampling=0)
    except OSError as error:
        kind = MemdetError if error.errno in NO_ROOM else InputError
        raise kind(f"{path} cannot be written: {error.strerror}. Choose a place with --output.") from None
    return True


def _arrange(tiles: list[Image.Image], titles: list[str], note: str) -> Image.Image:
    """Lay the tiles out in rows, each under its title, with the note below them all."""
    cell_width = TILE_PIXELS + GAP_PIXELS
    cell_height = max(tile.height for tile in tiles) + TITLE_PIXELS + GAP_PIXELS
    grid_width = min(len(tiles), COLUMNS) * cell_width + GAP_PIXELS
    grid_height = math.ceil(len(tiles) / COLUMNS) * cell_height + GAP_PIXELS
    note_lines = textwrap.wrap(note, LONGEST_CAPTION)

    sheet = Image.new("RGB", (grid_width, grid_height + len(note_lines) * TITLE_PIXELS), BACKGROUND)
    for number, (tile, title) in enumerate(zip(tiles, titles, strict=True)):
        row, column = divmod(number, COLUMNS)
        left = GAP_PIXELS + column * cell_width
        top = GAP_PIXELS + row * cell_height
        sheet.paste(caption(title, BACKGROUND, TEXT_SIZE), (left, top))
        sheet.paste(tile, (left, top + TITLE_PIXELS))
    for number, line in enumerate(note_lines):
        sheet.paste(caption(line, BACKGROUND, TEXT_SIZE), (GAP_PIXELS, grid_height + number * TITLE_PIXELS))
    return sheet


def _choose(dataset: Dataset, problems: Sequence[Problem]) -> list[tuple[str, Record]]:
    """Take one image from each split in turn until the sheet is full. Return them split by split."""
    bad_files = {problem.file for problem in problems if problem.kind in (*IMAGE_ERRORS, "bands")}
    turned_files = {problem.file for problem in problems if "orientation" in problem.kind}
    candidates = {}
    for split, records in dataset.splits.items():
        records = records.without_files(bad_files)
        candidates[split] = [records[index] for index in _most_useful_images(records, turned_files)]

    counts: Counter[str] = Counter()
    for rank in range(TILES):
        for split, images in candidates.items():
            if rank < len(images) and counts.total() < TILES:
                counts[split] += 1
    return [(split, record) for split, images in candidates.items() for record in images[: counts[split]]]


def _most_useful_images(records: Records, turned_files: set[str]) -> list[int]:
    """Return the images that show most about a split, the most useful first."""
    if not records:
        return []
    maybe_turned = [index for index, path in enumerate(records.file_names) if path in turned_files][:COLUMNS]
    densest = int(records.object_counts.argmax())
    _, first_objects, class_counts = np.unique(records.class_ids, return_index=True, return_counts=True)
    rarest_first = np.argsort(class_counts, kind="stable")
    one_of_each_class = records.owners[first_objects[rarest_first]].tolist()
    even_spread = np.linspace(0, len(records) - 1, TILES).round().astype(np.int64).tolist()
    in_order = dict.fromkeys([*maybe_turned, densest, *one_of_each_class, *even_spread])
    return list(in_order)[:TILES]


def _tile(record: Record, classes: list[str]) -> Image.Image:
    width, height = record["width"], record["height"]
    scale = TILE_PIXELS / max(width, height)
    view = View((0, 0, width, height), max(round(height * scale), 1), max(round(width * scale), 1))
    has_corners = any("corners" in entry for entry in record["annotations"])
    shown = render(record, view, masks=True, oriented=has_corners)
    objects = shown.instances
    labels = [classes[class_id] for class_id in objects.classes]
    pixels = shown.image.transpose(1, 2, 0)
    return draw_objects(pixels, objects.boxes, labels, objects.classes, objects.mask_crops, objects.corners)
