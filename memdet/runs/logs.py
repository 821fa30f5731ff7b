"""The files that a run appends to, log.txt and metrics.json, and its plan.json and trackers.json."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from memdet.files import write_text
from memdet.runs.layout import LOG_FILE, METRICS_FILE, PLAN_FILE, TRACKERS_FILE, unwritable


class LogFiles:
    """Each line is written at once, so that a run that is killed has lost none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unwritten: dict[str, str] = {}

    def append_text(self, line: str) -> None:
        self._append(LOG_FILE, line)

    def append_metrics(self, iteration: int, values: Mapping[str, Any]) -> None:
        """As in detectron2, the first step is iteration 0."""
        line: dict[str, Any] = {"iteration": iteration}
        for name, value in values.items():
            is_finite = value is not None and math.isfinite(value)
            line[name] = value if is_finite else None  # JSON has no NaN
        self._append(METRICS_FILE, json.dumps(line))

    def truncate_metrics(self, count: int | None) -> int:
        """Cut metrics.json down to its first `count` lines, less any that a crash tore. Return how many are left."""
        path = self.folder / METRICS_FILE
        try:
            text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
            first_lines = text.splitlines(keepends=True)[:count]
            lines = [line for line in first_lines if line.startswith("{") and line.endswith("}\n")]
            if "".join(lines) != text:
                write_text(path, "".join(lines))
        except OSError as error:
            raise unwritable(path, error) from error
        return len(lines)

    def write_plan(self, plan: Mapping[str, Any] | None) -> None:
        with suppress(OSError):  # only the report reads it
            (self.folder / PLAN_FILE).unlink(missing_ok=True)
            if plan:
                write_text(self.folder / PLAN_FILE, json.dumps(plan, indent=2))

    def _append(self, name: str, line: str) -> None:
        text = self._unwritten.pop(name, "") + line + "\n"
        try:
            with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
        except PermissionError:  # on Windows, a viewer can hold the file; it gets these lines with the next
            self._unwritten[name] = text
        except OSError as error:
            raise unwritable(self.folder / name, error) from error


def read_tracker_ids(folder: Path) -> dict[str, str]:
    path = folder / TRACKERS_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_tracker_id(folder: Path, tracker: str, record_id: str) -> None:
    write_text(folder / TRACKERS_FILE, json.dumps(read_tracker_ids(folder) | {tracker: record_id}))
