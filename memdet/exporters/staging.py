"""An export is written aside, so that its destination gets only files that have passed their check."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memdet.errors import InputError, MemdetError
from memdet.files import NO_ROOM, cause_of


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """Yield an empty folder from which files can be renamed into `destination`, and remove it afterwards."""
    # A rename works only within one disk, so the folder goes into the nearest one that exists.
    nearest = next(folder for folder in (destination, *destination.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, and this export needs a folder there. Choose another --output.")

    # Not tempfile's: on Windows, files made in its folders stay readable by their owner alone (cpython issue 118486).
    staged = nearest / f".export-{secrets.token_hex(4)}"
    try:
        staged.mkdir()
    except OSError as error:
        kind = MemdetError if error.errno in NO_ROOM else InputError
        raise kind(f"{destination} cannot be written: {error.strerror}.") from error

    try:
        yield staged
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, which it raises while it handles the OSError.
        is_failed_write = isinstance(error, OSError) or isinstance(error.__context__, OSError)
        if not is_failed_write:
            raise
        raise MemdetError(f"{destination} could not be written: {cause_of(error)}.") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)
