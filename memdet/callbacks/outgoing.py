"""What a tracker's server is sent: a config that tells nothing of this machine, and names that it takes."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# From the start of a URL, or of a path that leads out of the working folder, to the end: it may hold spaces.
PATH = re.compile(
    r"""
    (?<![\w.\\/])            # not in the middle of a relative path
    (?: \w+://               # a URL
      | [A-Za-z]:(?=[\\/])   # a drive
      | ~[\w.-]*(?=[\\/])    # a home folder
      | \.\.(?=[\\/])        # a parent folder
      | (?=[\\/]\S)          # the root
    ).*
    """,
    re.DOTALL | re.VERBOSE,
)
NOT_FOR_MLFLOW = re.compile(r"[^\w\-. ]|\.$|^\.")
MOST_NAME_LETTERS = 200  # MLflow takes 250


def without_paths(node: Any) -> Any:
    """Return a config in which `/home/ann/data/cells` reads `.../cells`. Relative paths and Hub ids stay."""
    if isinstance(node, Mapping):
        return {without_paths(key): without_paths(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [without_paths(item) for item in node]
    if node is None or isinstance(node, bool | int | float):
        return node
    return PATH.sub(lambda path: f".../{last_name(path[0])}", str(node))


def last_name(path: str) -> str:
    """Return the name that a path or URL ends in, unless that is the user's or a server's."""
    if "://" in path:
        path = re.sub(r"[?#].*", "", path)  # a query may hold a token
    without_server = re.sub(r"^(\w+://|\\\\)[^\\/]*", "", path)
    name = re.split(r"[\\/]", without_server.rstrip("\\/"))[-1]
    return "" if name == Path.home().name else name


def mlflow_names(names: Iterable[str]) -> dict[str, str]:
    """Give each name one of its own that MLflow takes: a plain path, which may become a file's name on Windows."""
    plain = {name: _plain(name) for name in names}
    uses = Counter(name.casefold() for name in plain.values())
    for name, plain_name in plain.items():
        if uses[plain_name.casefold()] > 1:
            plain[name] = _spelt_out(name)
    return plain


def _plain(name: str) -> str:
    task, slash, rest = name.partition("/")
    return slash.join(NOT_FOR_MLFLOW.sub("_", part)[:MOST_NAME_LETTERS] for part in (task, rest))


def _spelt_out(name: str) -> str:
    """Tell `crack <5mm` from `crack >5mm` by words. A checksum tells apart what still looks alike."""
    task, slash, rest = name.partition("/")
    spelt_out = slash.join(NOT_FOR_MLFLOW.sub(_words_for, part) for part in (task, rest))
    checksum = zlib.crc32(name.encode(errors="backslashreplace"))
    return f"{spelt_out[:MOST_NAME_LETTERS]} {checksum:08x}"


def _words_for(sign: re.Match[str]) -> str:
    words = unicodedata.name(sign[0], "").lower().removesuffix(" sign")
    return f"_{words}_"
