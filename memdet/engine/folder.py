"""Where a run is written. A new run never takes an old one's folder."""

import itertools
from pathlib import Path

from memdet.errors import InputError
from memdet.results.run import CONFIG_FILE

RUNS = Path("output")


def choose_folder(output_dir: str | None, name: str, resume: bool) -> Path:
    """Return `train.output_dir`, or output/NAME, output/NAME-2, ...: the first free one, or the last if resuming."""
    if output_dir is not None:
        folder = Path(output_dir).expanduser()
        if (folder / CONFIG_FILE).exists() and not resume:
            raise InputError(f"{folder} already holds a run. Add --resume to go on with it, or set train.output_dir.")
        return folder
    last = None
    for number in itertools.count(1):
        folder = RUNS / (name if number == 1 else f"{name}-{number}")
        if not (folder / CONFIG_FILE).exists():
            break
        last = folder
    return last if resume and last else folder


def create_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"train.output_dir {folder} cannot be created: {error.strerror}.") from error
