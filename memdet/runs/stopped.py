"""Finding the runs that can be resumed, for a `--resume` that names none."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from memdet.errors import InputError
from memdet.runs.description import RunDescription
from memdet.runs.folder import RUNS
from memdet.runs.layout import PROGRESS_FILE, WEIGHTS_FILES, checkpoints_in, has_detectron2_config, holds_run

MOST_LISTED = 10


def stopped_runs() -> list[Path]:
    """Return the runs under output/ that did not reach their end, the latest first."""
    return [folder for folder in _runs() if not is_finished(folder)]


def last_run_on(source: Any) -> Path | None:
    """Return the latest of memdet's own runs under output/ that was trained on this data. A stopped one goes first."""
    for folder in sorted(_runs(), key=is_finished):
        try:
            record = RunDescription.read(folder)
        except InputError:  # it is damaged, or is of a detectron2 config
            continue
        if record.was_trained_on(source):
            return folder
    return None


def _runs() -> list[Path]:
    """Return the runs under output/, the latest first."""
    runs = [folder for folder in RUNS.glob("*/") if holds_run(folder) and not has_detectron2_config(folder)]
    return sorted(runs, key=lambda folder: folder.stat().st_mtime, reverse=True)


def how_to_resume(runs: list[Path]) -> str:
    if not runs:
        return f"There is no stopped run in {RUNS.resolve()} to resume. Name the run's folder with --output."
    lines = ["--resume needs the run's folder. These runs have not finished:"]
    for folder in runs[:MOST_LISTED]:
        step = max(checkpoints_in(folder), default=0)
        lines.append(f"  at step {step}:  memdet train --resume --output {quoted(folder)}")
    if len(runs) > MOST_LISTED:
        lines.append(f"  and {len(runs) - MOST_LISTED} older ones in {RUNS}")
    return "\n".join(lines)


def is_finished(folder: Path) -> bool:
    """A finished run that was lengthened and then stopped has a checkpoint from after its final weights."""
    if not (folder / WEIGHTS_FILES["final"]).exists():
        return False
    try:
        progress = json.loads((folder / PROGRESS_FILE).read_bytes())
        return bool(progress["finished_at"] == max(checkpoints_in(folder), default=progress["finished_at"]))
    except (OSError, ValueError, KeyError, TypeError):
        return True


def quoted(path: Path) -> str:
    """Return a path as it is typed in this system's shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))
