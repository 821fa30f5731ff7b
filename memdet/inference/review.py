"""The order in which to correct a model's labels: first the images that it is least sure of."""

import csv
from dataclasses import dataclass
from pathlib import Path

from memdet.inference.outputs import FORMULA
from memdet.inference.result import Result
from memdet.manifest import Manifest

REVIEW_FILE = "review.csv"


@dataclass(frozen=True)
class _Entry:
    name: str
    doubt: float
    objects: int


class ReviewList:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, name: str, result: Result) -> None:
        self._entries.append(_Entry(name, result.doubt or 0.0, len(result)))

    def write(self, folder: Path) -> Path:
        """Return the list's path. If the user has edited an earlier list, that stays, and this one gets a number."""
        manifest = Manifest(folder, "predict")
        path = manifest.free_path(REVIEW_FILE)
        # Excel reads a CSV file as UTF-8 only if it has a byte order mark.
        with (
            manifest.replacing(path) as partial,
            partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(["image", "doubt", "objects"])
            for entry in sorted(self._entries, key=lambda entry: -entry.doubt):
                table.writerow([FORMULA.sub(r"\1'", entry.name), f"{entry.doubt:.3f}", entry.objects])
        return path
