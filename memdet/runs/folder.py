"""Where a run is written. A new run never takes an old one's folder, and two cannot share one."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from memdet.errors import InputError
from memdet.files import remove_partial_files
from memdet.runs import layout
from memdet.runs.layout import CONFIG_FILE, LOCK_FILE, LOG_FILE, has_detectron2_config, holds_run

RUNS = Path("output")
LOG_LINE = re.compile(rb"(?m)^\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] ")
# What training replaces. With no config.yaml or log of memdet's beside them, they are someone else's.
REPLACED = (
    *(layout.METRICS_FILE, layout.PROGRESS_FILE, layout.PLAN_FILE, layout.SUMMARY_FILE, layout.REPORT_FILE),
    *(layout.EXAMPLE_FILE, layout.SAMPLE_FILE.format("*"), layout.COMPARISON_FILE.format("*", "[0-9]*")),
)


class _InUseError(InputError):
    """Another run holds the folder's lock."""


def named_folder(output_dir: str | None, name: str) -> Path:
    """Return `train.output_dir`, or the last run among output/NAME, output/NAME-2, ..."""
    if output_dir is None:
        return _numbered(name, _last_number(name))
    return Path(output_dir).expanduser()


@contextmanager
def claim_folder(output_dir: str | None, name: str, resume: bool) -> Iterator[Path]:
    """Hold a folder to train in: the named one, or for a new run with no `train.output_dir` the next free number."""
    with ExitStack() as stack:
        if output_dir is None and not resume:
            folder = _lock_next_free(name, stack)
        else:
            folder = stack.enter_context(locked(named_folder(output_dir, name)))
        _require_nothing_to_lose(folder, resume)
        remove_partial_files(folder)
        yield folder


def _lock_next_free(name: str, stack: ExitStack) -> Path:
    number = _last_number(name) + 1
    while True:
        try:
            return stack.enter_context(locked(_numbered(name, number)))
        except _InUseError:  # another run has just begun there
            number += 1


def _require_nothing_to_lose(folder: Path, resume: bool) -> None:
    if has_detectron2_config(folder):
        raise InputError(f"{folder} has a {CONFIG_FILE} that is damaged or is not memdet's. Give another --output.")
    if holds_run(folder) and not resume:
        raise InputError(f"{folder} already holds a run. Add --resume to go on with it, or give another --output.")
    if _was_used(folder):
        return
    for pattern in REPLACED:
        for path in folder.glob(pattern):
            raise InputError(f"A run would replace {path}, which belongs to no run. Move it, or give another --output.")


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Create a folder and keep other runs out. The system drops the lock when its process dies."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # some network file systems have no locks
            lock.acquire()
    except Timeout:
        raise _InUseError(f"Another run is using {folder} right now. Stop it, or give another --output.") from None
    except OSError as error:
        raise InputError(f"train.output_dir {folder} cannot be created or written: {error.strerror}.") from error
    try:
        yield folder
    finally:
        lock.release()
        with suppress(OSError):
            _remove_if_unused(created)


def _was_used(folder: Path) -> bool:
    """Say whether memdet has written here. An evaluation, or a start that failed, leaves a log and no config.yaml."""
    if holds_run(folder) or (folder / CONFIG_FILE).exists():
        return True
    log = folder / LOG_FILE
    return log.is_file() and bool(LOG_LINE.search(log.read_bytes()))


def _remove_if_unused(created: list[Path]) -> None:
    """Take back the folders that a failed start made. `created` has them from the innermost outwards."""
    if not created:
        return
    files = list(created[0].iterdir())
    if {file.name for file in files} <= {LOCK_FILE, LOG_FILE}:
        for file in files:
            file.unlink()
        for folder in created:
            folder.rmdir()


def _numbered(name: str, number: int) -> Path:
    if number <= 1:
        return RUNS / name
    return RUNS / f"{name}-{number}"


def _last_number(name: str) -> int:
    """Return the highest number among the runs called NAME, NAME-2, ..., or 0 if there is none."""
    last = 0
    for path in RUNS.glob("*/"):
        match = re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name)
        if match and holds_run(path):
            last = max(last, int(match[1] or 1))
    return last
