"""Finding the runs that can be resumed, for a `--resume` that names none."""

import json
import os
import shlex
import subprocess
from pathlib import Path

from memdet.runs.folder import RUNS
from memdet.runs.layout import PROGRESS_FILE, WEIGHTS_FILES, checkpoints_in, has_detectron2_config, holds_run

MOST_LISTED = 10


def stopped_runs() -> list[Path]:
    """Return the runs under output/ that did not reach their end, the latest first."""
    runs = [folder for folder in RUNS.glob("*/") if holds_run(folder) and not has_detectron2_config(folder)]
    stopped = [folder for folder in runs if not _is_finished(folder)]
    return sorted(stopped, key=lambda folder: folder.stat().st_mtime, reverse=True)


def how_to_resume(runs: list[Path]) -> str:
    if not runs:
        return f"There is no stopped run in {RUNS.resolve()} to resume. Name the run's folder with --output."
    lines = ["--resume needs the run's folder. These runs have not finished:"]
    for folder in runs[:MOST_LISTED]:
        step = max(checkpoints_in(folder), default=0)
        lines.append(f"  at step {step}:  memdet train --resume --output {_quoted(folder)}")
    if len(runs) > MOST_LISTED:
        lines.append(f"  and {len(runs) - MOST_LISTED} older ones in {RUNS}")
    return "\n".join(lines)


def _is_finished(folder: Path) -> bool:
    """A finished run that was lengthened and then stopped has a checkpoint from after its final weights."""
    if not (folder / WEIGHTS_FILES["final"]).exists():
        return False
    try:
        progress = json.loads((folder / PROGRESS_FILE).read_bytes())
        return bool(progress["finished_at"] == max(checkpoints_in(folder), default=progress["finished_at"]))
    except (OSError, ValueError, KeyError, TypeError):
        return True


def _quoted(path: Path) -> str:
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))
