"""A .zip as it was downloaded, unpacked once into the cache."""

import hashlib
import lzma
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from memdet.data.formats.shared.split_names import SPLIT_WORDS
from memdet.data.formats.shared.tree import LABEL_FOLDERS, folded, stem_of
from memdet.data.limits import MAX_ZIP_BYTES, MAX_ZIP_FILES, MAX_ZIP_RATIO, ZIP_BYTES_AT_ANY_RATIO
from memdet.data.problems import ARCHIVES
from memdet.errors import DataError
from memdet.files import cache_folder

ENCRYPTED, UTF8_NAME = 0x1, 0x800  # bits of a member's flags
# Windows packs names in its language's DOS code page, and does not record which.
CODE_PAGES = (
    *("gbk", "cp866", "cp932", "cp949", "cp950", "cp850", "cp852", "cp857", "cp737", "cp775", "cp862", "cp720"),
    *("cp874", "cp1258", "cp1251", "cp1252"),
)
BY_HAND = "Unpack it yourself, and name the folder."


def unpacked(path: str, encoding: str) -> str:
    """Return the dataset's folder in the cache. Its name follows the content, so a changed archive is unpacked anew."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(archive, path, encoding)
            listed = repr([(member.filename, member.CRC, member.file_size) for member in members])
            name = re.sub(r"\W+", "_", stem_of(path))[:32] + "-" + hashlib.sha256(listed.encode()).hexdigest()[:12]
            folder = cache_folder().absolute() / "unpacked" / name
            if not folder.is_dir():
                _unpack(archive, members, path, folder)
    except DataError:
        raise
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise DataError(f"{path} is damaged, or is no zip archive: {error}. Was the download cut short?") from None
    except NotImplementedError:
        raise DataError(
            f"{path} is compressed in a way that Python cannot read, such as Deflate64. {BY_HAND}"
        ) from None
    except OSError as error:
        raise DataError(f"{path} cannot be unpacked into {cache_folder()}: {error}. {BY_HAND}") from None
    ARCHIVES[str(folder)] = path
    while len(inside := list(folder.iterdir())) == 1 and inside[0].is_dir():
        if folded(inside[0].name) in (*SPLIT_WORDS, *LABEL_FOLDERS):
            break
        folder = inside[0]  # a wrapper, whose name is no split
    return str(folder)


def code_page_of(path: str, wanted: Collection[str]) -> str | None:
    """Return the code page in which the archive has the most of the `wanted` file names, if any has one."""
    names = unmarked_names(path)
    counts = {}
    for code_page in CODE_PAGES:
        decoded = {folded(re.split(r"[\\/]", name.decode(code_page, "replace"))[-1]) for name in names}
        counts[code_page] = len({stem_of(name) for name in decoded} & {folded(stem_of(name)) for name in wanted})
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else None


def unmarked_names(path: str) -> list[bytes]:
    """Return the names in an archive that go beyond ASCII, and do not say in which encoding."""
    with zipfile.ZipFile(path) as archive:
        names = [member.orig_filename for member in archive.infolist() if not member.flag_bits & UTF8_NAME]
    return [name.encode("cp437") for name in names if not name.isascii()]


def _members(archive: zipfile.ZipFile, path: str, encoding: str) -> list[zipfile.ZipInfo]:
    """Return the files to unpack, under their right names."""
    if len(archive.infolist()) > MAX_ZIP_FILES:
        raise DataError(
            f"{path} holds {len(archive.infolist()):,} files, and the limit is {MAX_ZIP_FILES:,}. {BY_HAND}"
        )
    members = []
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & UTF8_NAME:  # then zipfile assumes DOS's code page, but macOS and Linux write UTF-8
            with suppress(UnicodeError):
                name = member.orig_filename.encode("cp437").decode("utf-8" if encoding == "auto" else encoding)
        parts = [part for part in re.split(r"[\\/]", name) if part not in ("", ".")]
        if ".." in parts:
            raise DataError(f"{path} holds {name}, which leads out of the archive's own folder.")
        if member.flag_bits & ENCRYPTED:
            raise DataError(f"{path} has a password. {BY_HAND}")
        is_system_file = "__MACOSX" in parts or any(part.startswith("._") or part == ".DS_Store" for part in parts)
        if parts and not name.endswith(("/", "\\")) and not is_system_file:
            member.filename = "/".join(parts)
            members.append(member)
    return members


def _unpack(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], path: str, folder: Path) -> None:
    size_bytes = sum(member.file_size for member in members)  # zipfile writes no more than a member declares
    limit_bytes = min(max(MAX_ZIP_RATIO * os.path.getsize(path), ZIP_BYTES_AT_ANY_RATIO), MAX_ZIP_BYTES)
    unpacks = f"{path} unpacks to {size_bytes >> 20:,} MiB"
    if size_bytes > limit_bytes:
        raise DataError(f"{unpacks}, and the limit for an archive of its size is {limit_bytes >> 20:,} MiB. {BY_HAND}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}")
    with FileLock(f"{draft}.lock"):  # every rank of a run comes here
        if folder.is_dir():
            return
        shutil.rmtree(draft, ignore_errors=True)
        if size_bytes > (free_bytes := shutil.disk_usage(folder.parent).free):
            raise DataError(f"{unpacks}, and {folder.parent} has {free_bytes >> 20:,} MiB free. Set MEMDET_CACHE.")
        try:
            draft.mkdir()
            archive.extractall(draft, members)  # links become plain files, and names are made fit for Windows
            os.rename(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
