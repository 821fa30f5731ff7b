"""A sheet of sample images with their labels drawn, as training will see them."""

import hashlib
import math
import os
import textwrap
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

TILE_PIXELS, GAP_PIXELS, TITLE_PIXELS = 480, 8, 20
COLUMNS, TILES = 4, 12
BACKGROUND = (32, 33, 36)
FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


def sheet_path(sources: Sequence[str], output: Path | None, overwrite: bool = False) -> Path:
    """Return where the sheet goes: to an image file or a folder that the user named, or to the cache."""
    if output is None:
        name = hashlib.sha256(os.fsencode(" + ".join(sources))).hexdigest()[:12]
        return cache_folder() / "checks" / f"{name}.jpg"
    path = output if output.suffix.lower() in FORMATS else output / "samples.jpg"
    if any(os.path.isabs(each) and path.resolve().is_relative_to(Path(each).resolve()) for each in sources):
        raise InputError(f"--output {output} lies inside the dataset, which memdet never writes to.")
    Manifest(path.parent, "check", overwrite).require_free([path])
    return path


def write_sheet(survey: Survey, problems: Sequence[Problem], path: Path) -> bool:
    """Write the sheet, and return whether there was any image to show."""
    dataset = survey.dataset
    chosen = _choose(dataset, problems)
    if not chosen:
        return False
    tiles = [_tile(record, dataset.classes) for _, record in chosen]
    step_x, step_y = TILE_PIXELS + GAP_PIXELS, max(tile.height for tile in tiles) + TITLE_PIXELS + GAP_PIXELS
    size = min(len(tiles), COLUMNS) * step_x + GAP_PIXELS, math.ceil(len(tiles) / COLUMNS) * step_y + GAP_PIXELS
    notes = [caption(line, BACKGROUND, 13) for line in textwrap.wrap(survey.note or "", LONGEST_CAPTION)]
    sheet = Image.new("RGB", (size[0], size[1] + len(notes) * TITLE_PIXELS), BACKGROUND)
    for number, note in enumerate(notes):
        sheet.paste(note, (GAP_PIXELS, size[1] + number * TITLE_PIXELS))
    for number, ((split, record), tile) in enumerate(zip(chosen, tiles, strict=True)):
        left, top = GAP_PIXELS + number % COLUMNS * step_x, GAP_PIXELS + number // COLUMNS * step_y + TITLE_PIXELS
        title = caption(f"{split}: {os.path.basename(record['file_name'])}", BACKGROUND, 13)
        sheet.paste(title, (left, top - TITLE_PIXELS))
        sheet.paste(tile, (left, top))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        Manifest(path.parent, "check").write_image(path, sheet, FORMATS[path.suffix.lower()], quality=90, subsampling=0)
    except OSError as error:
        kind = MemdetError if error.errno in NO_ROOM else InputError
        raise kind(f"{path} cannot be written: {error.strerror}. Choose a place with --output.") from None
    return True


def _choose(dataset: Dataset, problems: Sequence[Problem]) -> list[tuple[str, Record]]:
    """Take images from each split in turn, first some whose labels may lie the wrong way."""
    bad_files = {problem.file for problem in problems if problem.kind in (*IMAGE_ERRORS, "bands")}
    turned = {problem.file for problem in problems if "orientation" in problem.kind}
    ranked = []
    for split, records in dataset.splits.items():
        records = records.without_files(bad_files)
        ranked += [(rank, split, records[index]) for rank, index in enumerate(_telling_images(records, turned))]
    shown = sorted(ranked, key=lambda entry: entry[0])[:TILES]
    return [(split, record) for name in dataset.splits for _, split, record in shown if split == name]


def _telling_images(records: Records, turned: set[str]) -> list[int]:
    """Return a few of `turned`, the densest image, one of each class from the rarest on, and then an even spread."""
    if not records:
        return []
    _, firsts, counts = np.unique(records.class_ids, return_index=True, return_counts=True)
    by_class = records.owners[firsts[np.argsort(counts, kind="stable")]]
    spread = np.linspace(0, len(records) - 1, TILES).round().astype(np.int64)
    doubtful = [index for index, path in enumerate(records.file_names) if path in turned][:COLUMNS]
    return list(dict.fromkeys([*doubtful, int(records.object_counts.argmax()), *by_class.tolist(), *spread.tolist()]))[
        :TILES
    ]


def _tile(record: Record, classes: list[str]) -> Image.Image:
    width, height = record["width"], record["height"]
    scale = TILE_PIXELS / max(width, height)
    view = View((0, 0, width, height), max(round(height * scale), 1), max(round(width * scale), 1))
    shown = render(record, view, masks=True)
    objects = shown.instances
    labels = [classes[class_id] for class_id in objects.classes]
    return draw_objects(shown.image.transpose(1, 2, 0), objects.boxes, labels, objects.classes, objects.masks or ())
