"""Which files in an output folder memdet wrote, and may therefore replace.

An output folder may also hold the user's own files, under any name. So each folder gets one hidden manifest, with a
line for every file that memdet has written there: its name, the digest of its content, and the command that wrote it.
A file that is not listed, or that has been edited since, is the user's. Only `--overwrite` replaces such a file.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memdet import files
from memdet.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

MANIFEST_FILE = ".memdet-manifest.jsonl"
CHUNK_BYTES = 2**20


class Manifest:
    """The files that one command has written in or below `folder`. Commands do not replace each other's files."""

    def __init__(self, folder: Path, command: str, overwrite: bool = False) -> None:
        self.folder = folder
        self.command = command
        self.overwrite = overwrite

    def owns(self, path: Path) -> bool:
        """Whether this command wrote the file, and nobody has changed it since."""
        digests = self._digests.get(self._name_of(path))
        if not digests or not path.is_file():
            return False
        return _digest(path) in digests

    def is_free(self, path: Path) -> bool:
        """Whether the file may be written."""
        return self.overwrite or not os.path.lexists(path) or self.owns(path)

    def require_free(self, paths: Iterable[Path]) -> None:
        """Refuse, before any work is done, if one of these files may not be written."""
        for path in paths:
            if path.is_dir():
                raise InputError(
                    f"{path} is a folder, and memdet needs to write a file there. Choose another --output."
                )
            if not self.is_free(path):
                raise InputError(
                    f"{path} was not written by memdet {self.command}, or has been changed since. "
                    "Choose another --output, or add --overwrite to replace it."
                )

    def free_path(self, name: str) -> Path:
        """Return the path of this name in the folder. If the user's file has it, add a number: `report-2.html`."""
        wanted = self.folder / name
        path = wanted
        number = 1
        while not self.is_free(path):
            number += 1
            path = wanted.with_stem(f"{wanted.stem}-{number}")
        return path

    def record(self, path: Path, finished: Path) -> None:
        """List `path` with the content of the file `finished`, which is about to be renamed to it.

        The line is written before the rename, and earlier lines stay. So wherever a crash comes, the old content and
        the new are both known as memdet's.
        """
        name = self._name_of(path)
        digest = _digest(finished)
        known = self._digests.setdefault(name, set())
        if digest in known:
            return
        line = json.dumps({"file": name, "sha256": digest, "command": self.command})
        with (self.folder / MANIFEST_FILE).open("a", encoding="utf-8") as manifest:
            manifest.write(f"\n{line}")  # the line break comes first, in case a full disk cut the last line short
        known.add(digest)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path to write to, as `files.replacing` does, and list the result."""
        with files.replacing(path) as partial:
            yield partial
            self.record(path, partial)

    def write_text(self, path: Path, text: str) -> None:
        with self.replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")

    def write_image(self, path: Path, image: "Image", format: str, **options: Any) -> None:
        """Takes the options of Pillow's `save`."""
        with self.replacing(path) as partial:
            partial.write_bytes(files.encode_image(image, format, **options))

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    @cached_property
    def _digests(self) -> dict[str, set[str]]:
        """Every content that this command has given each file, by the file's name."""
        digests: dict[str, set[str]] = {}
        for name, digest, command in _entries(self.folder):
            if command == self.command:
                digests.setdefault(name, set()).add(digest)
        return digests


def listed_files(folder: Path) -> dict[str, str]:
    """Return the command that last wrote each file of a folder's manifest, by the file's path below that folder."""
    return {name: command for name, _, command in _entries(folder)}


def _entries(folder: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the digest and the command of each line."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return
    for line in path.read_bytes().splitlines():
        try:
            entry = json.loads(line)
            fields = str(entry["file"]), str(entry["sha256"]), str(entry["command"])
        except (ValueError, KeyError, TypeError):
            continue  # a damaged line only makes its file count as the user's
        yield fields


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
