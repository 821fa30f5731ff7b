"""Downloading weights from a URL. The Hub's client does the transfer, since it resumes one and checks its length."""

import hashlib
import re
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, urldefrag, urlencode, urlsplit

from filelock import FileLock

from memdet.errors import WeightsError
from memdet.files import cache_folder
from memdet.models.pretrained.checkpoint_files import read_checkpoint

HEADER_SECONDS = 10
# The parts of a query that change with each signed link to one file: S3's, CloudFront's, Google's and Azure's.
# A `token` is not among them, since in a sharing link it is all that names the file.
SIGNATURE_FIELDS = r"x-amz-.*|x-goog-.*|awsaccesskeyid|expires|signature|key-pair-id|policy|sig|s[eptv]"
LONGEST_REASON = 400  # characters


class UnreachableError(WeightsError):
    """The weights may exist, but cannot be downloaded now."""


def download(address: str) -> Path:
    """Return the file in the cache. Only a file that has been read as weights is ever put there."""
    url, fragment = urldefrag(address)
    path = _place_of(url)
    if _is_cached(path):
        _require_checksum(path, fragment, url)
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".lock"):
            if not _is_cached(path):  # another process may have fetched it while this one waited
                partial = _transfer(url, path)
                _keep_if_sound(partial, path, fragment, url)
    except WeightsError:
        raise
    except Exception as error:  # the client's exceptions share no base class
        raise UnreachableError(f"Could not download {url}: {reason_of(error)}.") from error
    return path


def in_cache(url: str) -> bool:
    return _is_cached(_place_of(url))


def reason_of(error: BaseException) -> str:
    """Say why a request failed. The Hub's client hides a server's answer behind general advice, or on a later line."""
    telling = _telling_cause(error)
    lines = [line.strip() for line in str(telling).splitlines() if not line.startswith("For more information")]
    text = " ".join(filter(None, lines)) or type(telling).__name__
    return text[:LONGEST_REASON].rstrip(".")


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind a failure, if a server answered."""
    response = getattr(_telling_cause(error), "response", None)
    if response is None:
        return None
    return response.status_code


def _telling_cause(error: BaseException) -> BaseException:
    """Return the first of the causes that has a server's answer, or else the last."""
    while getattr(error, "response", None) is None and error.__cause__:
        error = error.__cause__
    return error


def _is_cached(path: Path) -> bool:
    """A cache that an earlier release filled may hold a server's login page in place of the weights."""
    return path.is_file() and not _is_web_page(path)


def _place_of(url: str) -> Path:
    """Return the file's path in the cache. All signed links to one file share it."""
    parts = urlsplit(url)
    fields = parse_qsl(parts.query, keep_blank_values=True)
    query = [(key, value) for key, value in fields if not re.fullmatch(SIGNATURE_FIELDS, key.lower())]
    identity = parts._replace(query=urlencode(query)).geturl()
    name = re.sub(r"[^\w.%+-]", "_", PurePosixPath(parts.path).name).strip(".") or "weights"
    return cache_folder() / "weights" / _digest(identity) / name


def _transfer(url: str, path: Path) -> Path:
    """Fetch the file, going on from what an earlier command has left of the same version. Return where it is."""
    from huggingface_hub.file_download import http_get

    version = _version_of(url)
    partial = path.with_name(f".partial-{_digest(version)}{path.suffix}")
    for earlier in path.parent.glob(".partial-*"):
        if earlier != partial or not version:
            earlier.unlink()
    with partial.open("ab") as file:
        # The last byte is fetched again, since a server refuses a range that starts at the file's end.
        kept_bytes = max(file.tell() - 1, 0)
        file.truncate(kept_bytes)
        file.seek(kept_bytes)
        http_get(url, file, resume_size=kept_bytes, displayed_filename=path.name)
    return partial


def _version_of(url: str) -> str:
    """Return what changes when the server's file does; nothing if the server does not tell."""
    from huggingface_hub import get_session

    with suppress(Exception):  # a signed link allows only the download itself, which will report any real failure
        response = get_session().head(url, follow_redirects=True, timeout=HEADER_SECONDS).raise_for_status()
        stamp = response.headers.get("ETag") or response.headers.get("Last-Modified")
        if stamp:
            return f"{stamp} {response.headers.get('Content-Length')}"
    return ""


def _keep_if_sound(partial: Path, path: Path, fragment: str, url: str) -> None:
    """Move a finished download to `path` if it can be read as weights, and otherwise delete it."""
    try:
        if _is_web_page(partial):
            raise UnreachableError(f"{url} gave a web page, and not weights. It may ask for a login.")
        _require_checksum(partial, fragment, url)
        try:
            _require_whole_archive(partial)
            read_checkpoint(partial)
        except (WeightsError, zipfile.BadZipFile) as error:
            cause = str(error).replace(str(partial), "it").rstrip(".")
            raise UnreachableError(f"What {url} gave was not kept: {cause}.") from error
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _require_whole_archive(path: Path) -> None:
    """PyTorch's files are archives with checksums, which `torch.load` does not compare."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":  # how every zip archive begins
            return
        archive = zipfile.ZipFile(file)
        has_checksums = any(member.CRC for member in archive.infolist())  # torch.save can be told to leave them out
        if has_checksums and archive.testzip():
            raise zipfile.BadZipFile("it is damaged")


def _require_checksum(path: Path, fragment: str, url: str) -> None:
    """An address may end in `#sha256=...`, as for pip."""
    kind, _, expected = fragment.partition("=")
    if kind != "sha256":
        return
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    if digest.hexdigest() != expected.lower():
        raise WeightsError(f"The file from {url} has the SHA-256 {digest.hexdigest()}, and not {expected}.")


def _is_web_page(path: Path) -> bool:
    """Say whether the file begins with an HTML or XML tag, perhaps after a byte-order mark and white space."""
    with path.open("rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z][^\0]{8}", file.read(1024)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
