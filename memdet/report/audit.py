"""The files of `memdet audit`: a table of every likely mistake, and a page that shows the likeliest."""

import csv
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from memdet.data.images.reading import open_record_image
from memdet.data.problems import in_archives
from memdet.data.progress import tracked
from memdet.errors import DataError, InputError, MemdetError
from memdet.evaluation.audit import KINDS, Finding, SplitTrust
from memdet.evaluation.scoring import Record
from memdet.files import cause_of, encode_image
from memdet.inference.outputs import FORMULA
from memdet.manifest import Manifest
from memdet.report.charts import data_uri
from memdet.report.page import fill_page
from memdet.structures.affine import box_corners

RecordsByName = Mapping[tuple[str, str], Record]  # by split and file

TABLE_FILE = "audit.csv"
PAGE_FILE = "audit.html"
BOX_COLUMNS = ("x0", "y0", "x1", "y1")
CORNER_COLUMNS = ("ax", "ay", "bx", "by", "cx", "cy", "dx", "dy")

# The crops are held in the page, so that it can be moved or sent as one file. This many take some 30 MB.
MOST_CROPS = 3000
CROP_PIXELS = 224
CROP_QUALITY = 80
CONTEXT = 1.8  # a crop is so many times as wide as the boxes in it
LEAST_CONTEXT_PIXELS = 48
MOST_NEIGHBOURS = 30

logger = logging.getLogger(__name__)


class AuditFolder:
    """The folder that gets the table and the page. Making one checks, before any work, that both may be written."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.table = folder / TABLE_FILE
        self.page = folder / PAGE_FILE
        self._manifest = Manifest(folder, "audit", overwrite)
        self._manifest.require_free([self.table, self.page])
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"The folder {folder} cannot be made: {cause_of(error)}. Choose another --output."
            ) from None

    def write(
        self, findings: Sequence[Finding], splits: Sequence[SplitTrust], records: RecordsByName, model: str
    ) -> None:
        """`records` has the labelled image of each finding that the page shows."""
        try:
            self._write_table(findings)
            self._manifest.write_text(self.page, render_audit(findings, splits, records, model))
        except OSError as error:
            raise MemdetError(f"The audit in {self.page.parent} could not be written: {cause_of(error)}.") from error

    def _write_table(self, findings: Sequence[Finding]) -> None:
        has_corners = any(finding.corners for finding in findings)
        shape_columns = BOX_COLUMNS + CORNER_COLUMNS if has_corners else BOX_COLUMNS
        header = ["rank", "score", "kind", "split", "file", "label", "suggested", *shape_columns]
        header += [f"suggested_{column}" for column in shape_columns]
        # Excel takes a file for UTF-8 only if it begins with the byte order mark.
        with (
            self._manifest.replacing(self.table) as partial,
            partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(header)
            for rank, finding in enumerate(findings, start=1):
                names = (in_archives(finding.file), finding.label, finding.suggested)
                texts = [FORMULA.sub(r"\1'", name or "") for name in names]
                shape = _shape_cells(finding.box, finding.corners, len(shape_columns))
                suggested_shape = _shape_cells(finding.suggested_box, finding.suggested_corners, len(shape_columns))
                writer.writerow([rank, finding.score, finding.kind, finding.split, *texts, *shape, *suggested_shape])


def render_audit(findings: Sequence[Finding], splits: Sequence[SplitTrust], records: RecordsByName, model: str) -> str:
    """Return the page. Its script draws a few dozen findings at a time from the data that the page holds."""
    shown = findings[:MOST_CROPS]
    ranks_by_image = defaultdict(list)
    for rank, finding in enumerate(shown):
        ranks_by_image[finding.split, finding.file].append(rank)

    cards: dict[int, dict[str, Any]] = {}
    for name, ranks in tracked(ranks_by_image.items(), len(ranks_by_image), "Cropping images", show=True):
        own_cards = _cards(records[name], [shown[rank] for rank in ranks])
        cards.update(zip(ranks, own_cards, strict=True))
    return fill_page(
        "audit.html",
        cards=[cards[rank] | {"rank": rank + 1} for rank in range(len(shown))],
        total=len(findings),
        splits=splits,
        kinds=KINDS,
        model=model,
        table_file=TABLE_FILE,
    )


def _shape_cells(box: Sequence[float] | None, corners: Any, count: int) -> list[Any]:
    cells: list[Any] = list(box or ())
    if corners:
        cells += np.ravel(corners).tolist()
    return cells + [""] * (count - len(cells))


def _cards(record: Record, findings: Sequence[Finding]) -> list[dict[str, Any]]:
    """Return what the page shows of each finding in one image, which is decoded only once."""
    windows = [_window_around(finding, record) for finding in findings]
    crops = _crops(record, windows)
    annotations = record["annotations"]
    label_boxes = np.array([each["bbox"] for each in annotations], np.float64).reshape(-1, 4)

    cards = []
    for finding, window, crop in zip(findings, windows, crops, strict=True):
        # The other labels are drawn faintly, so that the reader sees what is labelled already.
        is_near = (label_boxes[:, :2] < window[2:]).all(axis=1) & (label_boxes[:, 2:] > window[:2]).all(axis=1)
        neighbours = [annotations[index] for index in np.flatnonzero(is_near)[:MOST_NEIGHBOURS]]
        x0, y0, x1, y1 = window.tolist()
        card = {
            "file": in_archives(finding.file),
            "address": Path(finding.file).absolute().as_uri(),
            "split": finding.split,
            "kind": finding.kind,
            "score": finding.score,
            "label": finding.label,
            "suggested": finding.suggested,
            "box": finding.box,
            "crop": crop,
            "view": [x0, y0, x1 - x0, y1 - y0],
            "others": [_outline(each["bbox"], each.get("corners")) for each in neighbours],
        }
        if finding.label is not None:
            card["label_outline"] = _outline(finding.box, finding.corners)
        if finding.suggested_box is not None:
            card["suggested_outline"] = _outline(finding.suggested_box, finding.suggested_corners)
        cards.append(card)
    return cards


def _window_around(finding: Finding, record: Record) -> np.ndarray:
    """Return the part of the image to show, x0, y0, x1, y1. It is a square, unless the image is too narrow for that."""
    points = np.reshape([*finding.box, *(finding.suggested_box or ())], (-1, 2))
    low, high = points.min(axis=0), points.max(axis=0)
    image_extent = np.array([record["width"], record["height"]])
    side = max(CONTEXT * (high - low).max(), LEAST_CONTEXT_PIXELS)
    extent = np.minimum(math.ceil(side), image_extent)
    corner = ((low + high - extent) / 2).round().clip(0, image_extent - extent)
    return np.concatenate([corner, corner + extent])


def _crops(record: Record, windows: Sequence[np.ndarray]) -> list[str]:
    """Return each window of an image as a JPEG's data URI."""
    extents = [window[2:] - window[:2] for window in windows]
    scales = [min(CROP_PIXELS / extent.max(), 1) for extent in extents]  # the browser enlarges a small crop
    try:
        image, (frame_width, frame_height) = open_record_image(record, max(scales))
    except DataError as error:  # it could be read a moment ago, and the other findings are still worth having
        logger.warning("The page has no picture of %s", error)
        return [""] * len(windows)

    to_image = np.array([frame_width / record["width"], frame_height / record["height"]] * 2)
    crops = []
    for window, extent, scale in zip(windows, extents, scales, strict=True):
        width, height = np.maximum((extent * scale).round(), 1).astype(int).tolist()
        part = np.minimum(window * to_image, image.size * 2)
        crop = image.resize((width, height), Image.Resampling.BILINEAR, tuple(part.tolist()))
        crops.append(data_uri("image/jpeg", encode_image(crop, "JPEG", quality=CROP_QUALITY)))
    return crops


def _outline(box: Sequence[float], corners: Any) -> str:
    """Return a box's four corners as the points of an SVG polygon."""
    if corners is None:
        corners = box_corners(np.array([box], np.float64))[0]
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
