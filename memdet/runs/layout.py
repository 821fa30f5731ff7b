"""What a run folder holds. This imports no torch."""

import re
from pathlib import Path

from memdet.errors import MemdetError
from memdet.files import cause_of

FORMAT_VERSION = 2

CONFIG_FILE = "config.yaml"  # see description.py
WEIGHTS_FILES = {"best": "model_best.safetensors", "final": "model_final.safetensors"}
CHECKPOINT_FILE = "checkpoint_{:07d}.pt"
PROGRESS_FILE = "progress.json"  # a checkpoint is written before its step's evaluation; this adds the outcome
METRICS_FILE = "metrics.json"
LOG_FILE = "log.txt"
PLAN_FILE = "plan.json"
SUMMARY_FILE = "evaluation.json"
REPORT_FILE = "report.html"
EXAMPLE_FILE = "example.jpg"  # one validation image, on which exports are checked
EXAMPLE_SIDE = 1536  # at most
TRACKERS_FILE = "trackers.json"  # the ids of its records in MLflow and W&B
LOCK_FILE = ".lock"
EVENTS_FOLDER, PREDICTIONS_FOLDER = "tensorboard", "predictions"
COMPARISON_FILE = PREDICTIONS_FOLDER + "/{}_{}.jpg"  # by kind, worst or example, and by number
SAMPLE_FILE = "samples/sample_{}.jpg"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """Return the folder's checkpoints by step, the oldest first."""
    by_step = {}
    for path in folder.glob("checkpoint_*.pt"):
        match = re.fullmatch(r"checkpoint_(\d+)\.pt", path.name)
        if match:
            by_step[int(match[1])] = path
    return dict(sorted(by_step.items()))


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in WEIGHTS_FILES.values())


def has_detectron2_config(folder: Path) -> bool:
    """Say whether the folder has a config.yaml that memdet did not write, as detectron2's trainer leaves one."""
    path = folder / CONFIG_FILE
    return path.is_file() and not re.search(rb"(?m)^\W*format_version:", path.read_bytes())


def holds_run(folder: Path) -> bool:
    """Say whether the folder has anything worth keeping. A start that failed before its first step has not."""
    if checkpoints_in(folder) or has_weights(folder) or has_detectron2_config(folder):
        return True
    metrics = folder / METRICS_FILE
    has_logged_a_step = metrics.is_file() and b'"lr"' in metrics.read_bytes()
    return has_logged_a_step and (folder / CONFIG_FILE).is_file()


def unwritable(path: Path, error: BaseException) -> MemdetError:
    """Return the error for a file of a run that could not be written, with the way to go on."""
    checkpoints = list(checkpoints_in(path.parent).values())
    way_on = f"goes on from {checkpoints[-1].name}" if checkpoints else "starts again"
    return MemdetError(f"{path} could not be written: {cause_of(error)}. Once that is mended, --resume {way_on}.")
