"""Writing files so that a crash never leaves half of one."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

RENAME_WAITS_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces `path` once the block has ended without an error."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        _rename(partial, path)
        _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def remove_partial_files(folder: Path) -> None:
    """Remove what a process that was killed while writing has left. Nobody else may be writing there."""
    for partial in folder.glob(".*.partial"):
        with suppress(OSError):
            partial.unlink()


def cache_folder() -> Path:
    """Return where downloads, plans and the demo's images are kept: MEMDET_CACHE, or ~/.cache/memdet."""
    return Path(os.environ.get("MEMDET_CACHE") or Path.home() / ".cache" / "memdet")


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, before the file that it supersedes is deleted."""
    with suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _rename(source: Path, target: Path) -> None:
    # Windows refuses while anyone has the target open, as virus scanners and sync clients briefly do.
    for wait_seconds in RENAME_WAITS_SECONDS:
        with suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(wait_seconds)
    os.replace(source, target)
