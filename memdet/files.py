"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import io
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

RENAME_WAITS_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a full quota, and a limit on a file's size
PARTIAL_NAME_LETTERS = 40  # of the file's own name, which may be as long as the system allows already


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces `path` once the block has ended without an error."""
    partial = path.with_name(f".{path.name[:PARTIAL_NAME_LETTERS]}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        put_in_place(partial, path)
    except OSError as error:
        # A failed write names no file, and the temporary name would mean nothing to the user.
        is_failed_write = error.filename is None and error.errno in NO_ROOM
        if is_failed_write or str(error.filename) == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def put_in_place(finished: Path, path: Path) -> None:
    """Rename a file to `path`, once all of it is on the disk."""
    with finished.open("r+b") as written:
        os.fsync(written.fileno())
    _rename(finished, path)
    _sync_folder(path.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_image(path: Path, image: "Image", format: str, **options: Any) -> None:
    """Takes the options of Pillow's `save`."""
    with replacing(path) as partial:
        partial.write_bytes(encode_image(image, format, **options))


def encode_image(image: "Image", format: str, **options: Any) -> bytes:
    """Encode in memory: given a file, Pillow's encoders do not notice that their last write was cut short."""
    encoded = io.BytesIO()
    image.save(encoded, format, **options)
    return encoded.getvalue()


def cause_of(error: BaseException) -> str:
    """Say in a few words why a write failed."""
    # After a failed write, torch fails again as it closes its archive, with a message that hides the cause.
    for failure in (error, error.__context__):
        if isinstance(failure, OSError) and failure.strerror:
            return failure.strerror
    return str(error).strip().partition("\n")[0]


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
