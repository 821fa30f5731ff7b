"""Reading a dataset from a .zip file, which is unpacked once into the cache."""

import hashlib
import lzma
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock

from memdet.data.formats.shared.split_names import SPLIT_WORDS
from memdet.data.formats.shared.tree import LABEL_FOLDERS, folded, stem_of
from memdet.data.limits import MAX_ZIP_BYTES, MAX_ZIP_FILES, MAX_ZIP_RATIO, ZIP_BYTES_AT_ANY_RATIO
from memdet.data.problems import ARCHIVES
from memdet.errors import DataError
from memdet.files import cache_folder

# Bits of a member's flags.
ENCRYPTED = 0x1
UTF8_NAME = 0x800
# Windows packs names in the DOS code page of its language, and does not record which that is.
CODE_PAGES = (
    *("gbk", "cp866", "cp932", "cp949", "cp950", "cp850", "cp852", "cp857", "cp737", "cp775", "cp862", "cp720"),
    *("cp874", "cp1258", "cp1251", "cp1252"),
)
ASSUMED_CODE_PAGE = "cp437"  # by zipfile, for a name that is not marked as UTF-8
BY_HAND = "Unpack it yourself, and name the folder."


def unpacked(path: str, encoding: str) -> str:
    """Return the dataset's folder in the cache. `encoding` is that of the names, where the archive does not say."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members(archive, path, encoding)
            folder = _folder_for(path, members)
            if not folder.is_dir():
                _unpack(archive, members, path, folder)
    except DataError:
        raise  # it is a ValueError too
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError) as error:
        raise DataError(f"{path} is damaged, or is no zip archive: {error}. Was the download cut short?") from None
    except NotImplementedError:
        message = f"{path} is compressed in a way that Python cannot read, such as Deflate64. {BY_HAND}"
        raise DataError(message) from None
    except OSError as error:
        raise DataError(f"{path} cannot be unpacked into {cache_folder()}: {error}. {BY_HAND}") from None
    ARCHIVES[str(folder)] = path
    return str(_inside_wrappers(folder))


def code_page_of(path: str, wanted_names: Collection[str]) -> str | None:
    """Return the code page in which the archive has the most of the wanted file names, or None if none has any."""
    wanted_stems = {folded(stem_of(name)) for name in wanted_names}
    names = unmarked_names(path)
    counts = {}
    for code_page in CODE_PAGES:
        file_names = [re.split(r"[\\/]", name.decode(code_page, "replace"))[-1] for name in names]
        stems = {stem_of(folded(name)) for name in file_names}
        counts[code_page] = len(stems & wanted_stems)
    best = max(counts, key=lambda code_page: counts[code_page])
    return best if counts[best] else None


def unmarked_names(path: str) -> list[bytes]:
    """Return the names in an archive that go beyond ASCII, and do not say in which encoding."""
    with zipfile.ZipFile(path) as archive:
        names = [member.orig_filename for member in archive.infolist() if not member.flag_bits & UTF8_NAME]
    return [name.encode(ASSUMED_CODE_PAGE) for name in names if not name.isascii()]


def _folder_for(path: str, members: list[zipfile.ZipInfo]) -> Path:
    """The folder's name follows the archive's content, so an archive that has changed is unpacked anew."""
    content = repr([(member.filename, member.CRC, member.file_size) for member in members])
    digest = hashlib.sha256(content.encode()).hexdigest()[:12]
    name = re.sub(r"\W+", "_", stem_of(path))[:32]
    return cache_folder().absolute() / "unpacked" / f"{name}-{digest}"


def _inside_wrappers(folder: Path) -> Path:
    """Go down through the folders that hold nothing but one other, so that their names are not taken for splits."""
    while True:
        inside = list(folder.iterdir())
        if len(inside) != 1 or not inside[0].is_dir() or folded(inside[0].name) in (*SPLIT_WORDS, *LABEL_FOLDERS):
            return folder
        folder = inside[0]


def _members(archive: zipfile.ZipFile, path: str, encoding: str) -> list[zipfile.ZipInfo]:
    """Return the files to unpack, under their right names."""
    count = len(archive.infolist())
    if count > MAX_ZIP_FILES:
        raise DataError(f"{path} holds {count:,} files, and the limit is {MAX_ZIP_FILES:,}. {BY_HAND}")
    members = []
    for member in archive.infolist():
        name = _name_of(member, encoding)
        parts = [part for part in re.split(r"[\\/]", name) if part not in ("", ".")]
        if ".." in parts:
            raise DataError(f"{path} holds {name}, which leads out of the archive's own folder.")
        if member.flag_bits & ENCRYPTED:
            raise DataError(f"{path} has a password. {BY_HAND}")
        is_folder = not parts or name.endswith(("/", "\\"))
        is_from_macos = any(part in ("__MACOSX", ".DS_Store") or part.startswith("._") for part in parts)
        if not is_folder and not is_from_macos:
            member.filename = "/".join(parts)
            members.append(member)
    return members


def _name_of(member: zipfile.ZipInfo, encoding: str) -> str:
    if member.flag_bits & UTF8_NAME:
        return member.filename
    if encoding == "auto":
        encoding = "utf-8"  # which macOS and Linux write without marking it
    try:
        return member.orig_filename.encode(ASSUMED_CODE_PAGE).decode(encoding)
    except UnicodeError:
        return member.filename


def _unpack(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], path: str, folder: Path) -> None:
    size_bytes = sum(member.file_size for member in members)  # zipfile writes no more than a member declares
    limit_bytes = max(MAX_ZIP_RATIO * os.path.getsize(path), ZIP_BYTES_AT_ANY_RATIO)
    limit_bytes = min(limit_bytes, MAX_ZIP_BYTES)
    finding = f"{path} unpacks to {size_bytes >> 20:,} MiB"
    if size_bytes > limit_bytes:
        raise DataError(f"{finding}, and the limit for an archive of its size is {limit_bytes >> 20:,} MiB. {BY_HAND}")

    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}")
    with FileLock(f"{draft}.lock"):  # every process of a run on several GPUs comes here
        if folder.is_dir():
            return
        shutil.rmtree(draft, ignore_errors=True)
        free_bytes = shutil.disk_usage(folder.parent).free
        if size_bytes > free_bytes:
            raise DataError(f"{finding}, and {folder.parent} has {free_bytes >> 20:,} MiB free. Set MEMDET_CACHE.")
        try:
            draft.mkdir()
            archive.extractall(draft, members)  # links become plain files, and names are made fit for Windows
            os.rename(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
