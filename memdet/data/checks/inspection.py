"""Decoding every image of a dataset once, to learn whether it is sound and what it looks like."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from memdet.data.images.levels import BIT_DEPTH, PixelRule, Range, own_range
from memdet.data.images.reading import ImageError, Size, open_image
from memdet.data.images.thumbnails import DECODED_SIDE, Thumbnail, thumbnail_of
from memdet.data.problems import Problem
from memdet.data.progress import tracked
from memdet.files import cache_folder

MAX_THREADS = 8
FILES_AT_ONCE = 256  # bounds the pending work, so that Ctrl-C is heard
FACTS_VERSION = 1  # raise it when decoding or the thumbnails change, so that the cache does not hide the change
FEWEST_CACHED_IMAGES = 500  # fewer are decoded again in a moment
SETTLED_SECONDS = 3  # some file systems keep times to 2 s, so a newer file could change without its time changing


@dataclass(frozen=True, slots=True)
class ImageFacts:
    """What decoding one image has shown."""

    stored_size: Size
    orientation: int
    thumbnail: Thumbnail
    is_deep: bool = False  # whether it has over 8 bits
    value_range: Range | None = None  # of a deep image
    unread: str = ""  # says which pages, frames or bands are left out


def inspect_images(
    source: str, paths: list[str], rule: PixelRule, *, reuse: bool, progress: bool
) -> dict[str, ImageFacts | Problem]:
    """Return the facts of each image of the dataset `source`, or the reason why it cannot be read.

    The facts of a large dataset are kept in the cache folder. With `reuse`, a file that has not changed since is not
    decoded again, so that `eval` need not decode all training images just to know their copies.
    """
    if len(paths) < FEWEST_CACHED_IMAGES:
        return _decode(paths, rule, progress)
    cache = _FactsCache(source, rule, paths)
    known = cache.read() if reuse else {}
    decoded = _decode([path for path in paths if path not in known], rule, progress)
    cache.write(decoded)
    return {path: known.get(path) or decoded[path] for path in paths}


def _decode(paths: list[str], rule: PixelRule, progress: bool) -> dict[str, ImageFacts | Problem]:
    results = tracked(_inspect_all(paths, rule), len(paths), "Checking images", progress)
    return dict(zip(paths, results, strict=True))


def _inspect_all(paths: list[str], rule: PixelRule) -> Iterator[ImageFacts | Problem]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:  # decoding and hashing release the GIL
        for first in range(0, len(paths), FILES_AT_ONCE):
            yield from pool.map(partial(_inspect, rule), paths[first : first + FILES_AT_ONCE])


def _inspect(rule: PixelRule, path: str) -> ImageFacts | Problem:
    if not os.path.isfile(path):
        return Problem("missing-image", path, "it is not there, nor elsewhere in the dataset.")
    try:
        with open_image(path, rule) as source:
            reduction = source.reduce(DECODED_SIDE)
            decoded = source.decode(rule.bands)  # only decoding shows that a file is whole
            thumbnail = thumbnail_of(decoded, source.size, source.orientation, reduction)
            unread = "" if rule.bands else source.unread()
            facts = ImageFacts(source.size, source.orientation, thumbnail, unread=unread)
            if isinstance(decoded, np.ndarray) and decoded.dtype != np.uint8:
                return replace(facts, is_deep=True, value_range=own_range(decoded))
            return facts
    except ImageError as error:
        return Problem(error.kind, path, error.cause)


class _FactsCache:
    """The facts of one dataset's images, in an SQLite file. A cache that cannot be used only costs time."""

    def __init__(self, source: str, rule: PixelRule, paths: list[str]) -> None:
        name = hashlib.sha256(os.fsencode(source)).hexdigest()[:12]
        self._file = cache_folder() / "images" / f"{name}.sqlite"
        # The stamps are taken before any image is decoded, so that a file which changes meanwhile will not match.
        decoding = (FACTS_VERSION, rule.bands, rule.colours, rule.levels == BIT_DEPTH)
        settled_time = time.time() - SETTLED_SECONDS
        self._stamps = {}
        for path in paths:
            try:
                status = os.stat(path)
            except (OSError, ValueError):
                continue  # decoding will say what is wrong with it
            if status.st_mtime < settled_time:
                self._stamps[path] = repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns, decoding))

    def read(self) -> dict[str, ImageFacts]:
        """Return the facts of the files that have not changed."""
        found = {}
        with suppress(OSError, sqlite3.Error), self._database() as database:
            for name, stamp, *row in database.execute("SELECT * FROM images"):
                path = os.fsdecode(name)
                if self._stamps.get(path) == stamp:
                    found[path] = _from_row(*row)
        return found

    def write(self, found: Mapping[str, ImageFacts | Problem]) -> None:
        with suppress(OSError, sqlite3.Error), self._database() as database:
            for path, facts in found.items():
                if path in self._stamps and isinstance(facts, ImageFacts):
                    row = (os.fsencode(path), self._stamps[path], *_to_row(facts))
                    database.execute("REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?)", row)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._file)) as database, database:  # the second commits
            database.execute("CREATE TABLE IF NOT EXISTS images (path PRIMARY KEY, stamp, grey, colour, digest, rest)")
            yield database


def _to_row(facts: ImageFacts) -> tuple[bytes, bytes, bytes, str]:
    thumbnail = facts.thumbnail
    rest = [facts.stored_size, facts.orientation, thumbnail.reduction, facts.is_deep, facts.value_range, facts.unread]
    return thumbnail.grey, thumbnail.colour, thumbnail.digest, json.dumps(rest)


def _from_row(grey: bytes, colour: bytes, digest: bytes, rest: str) -> ImageFacts:
    (width, height), orientation, reduction, is_deep, value_range, unread = json.loads(rest)
    thumbnail = Thumbnail(grey, colour, min(width, height), digest, reduction)
    if value_range is not None:
        value_range = tuple(value_range)
    return ImageFacts((width, height), orientation, thumbnail, is_deep, value_range, unread)
