"""Where a run is written. A new run never takes an old one's folder, and two cannot share one."""

import itertools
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
    pass


def named_folder(output_dir: str | None, name: str) -> Path:
    """Return `train.output_dir`, or the last run among output/NAME, output/NAME-2, ..."""
    return _numbered(name, _last_number(name)) if output_dir is None else Path(output_dir).expanduser()


@contextmanager
def claim_folder(output_dir: str | None, name: str, resume: bool) -> Iterator[Path]:
    """Hold a folder to train in: the named one, or for a new run with no `train.output_dir` the next free number."""
    with ExitStack() as stack:
        if output_dir is None and not resume:
            for number in itertools.count(_last_number(name) + 1):
                with suppress(_InUseError):
                    folder = stack.enter_context(locked(_numbered(name, number)))
                    break
        else:
            folder = stack.enter_context(locked(named_folder(output_dir, name)))
        if has_detectron2_config(folder):
            raise InputError(f"{folder} has a {CONFIG_FILE} that is damaged or is not memdet's. Set train.output_dir.")
        if holds_run(folder) and not resume:
            raise InputError(f"{folder} already holds a run. Add --resume to go on with it, or set train.output_dir.")
        others = (path for pattern in REPLACED for path in folder.glob(pattern))
        if (other := next(others, None)) and not _was_used(folder):
            raise InputError(f"A run would replace {other}, which belongs to no run. Move it, or set train.output_dir.")
        remove_partial_files(folder)
        yield folder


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
        raise _InUseError(f"Another run is using {folder} right now. Stop it, or set train.output_dir.") from None
    except OSError as error:
        raise InputError(f"train.output_dir {folder} cannot be created or written: {error.strerror}.") from error
    try:
        yield folder
    finally:
        lock.release()
        with suppress(OSError):
            _remove_if_unused(created)


def _was_used(folder: Path) -> bool:
    """An evaluation, or a start that failed, leaves a log and no config.yaml."""
    has_log = (folder / LOG_FILE).is_file() and LOG_LINE.search((folder / LOG_FILE).read_bytes())
    return holds_run(folder) or (folder / CONFIG_FILE).exists() or bool(has_log)


def _remove_if_unused(created: list[Path]) -> None:
    files = list(created[0].iterdir()) if created else []
    if {file.name for file in files} <= {LOCK_FILE, LOG_FILE}:
        for file in files:
            file.unlink()
        for folder in created:
            folder.rmdir()


def _numbered(name: str, number: int) -> Path:
    return RUNS / (name if number <= 1 else f"{name}-{number}")


def _last_number(name: str) -> int:
    named = {path: re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", path.name) for path in RUNS.glob("*/")}
    return max((int(match[1] or 1) for path, match in named.items() if match and holds_run(path)), default=0)
