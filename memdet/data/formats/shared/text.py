"""Reading text, JSON, XML and YAML as any tool or editor saved them, within limits."""

import json
import locale
import math
import os
import re
from itertools import islice
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import yaml
from charset_normalizer import from_bytes
from charset_normalizer.utils import any_specified_encoding, iana_name
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.values import shown
from memdet.data.limits import MAX_LABEL_BYTES, MAX_NESTING, MAX_XML_BYTES, MAX_YAML_ALIASES, MAX_YAML_BYTES
from memdet.data.problems import LabelError

PEEK_BYTES = 1 << 16
KEYS_SHOWN = 12
UNICODE = ("ascii", "utf_8", "utf_16", "utf_32")  # the last two by their byte order mark
UNMARKED_UTF16 = {0: "utf_16_be", 1: "utf_16_le"}  # by where the first character has its NUL
# A short word in a double-byte code page can be valid UTF-8 by chance: GBK's "cat" is UTF-8's e with a grave accent.
DOUBLE_BYTE = frozenset({"gbk", "gb2312", "gb18030", "big5", "cp950", "euc_jp", "euc_kr", "cp949"})
BEYOND_CHANCE = re.compile(rb"[\xe0-\xf4][\x80-\xbf]{2}|(?:[\xc2-\xdf][\x80-\xbf]|[A-Za-z]){3}(?<![A-Za-z]{3})")
ENCODING_ADVICE = "Save it as UTF-8, or name its code page, as in dataloader.dataset.encoding=gbk."
TOO_DEEP = f"the file is nested more than {MAX_NESTING} levels deep."


def unreadable(message: str, line: int | None = None) -> LabelError:
    return LabelError(message, "unreadable-labels", f"line {line}" if line else "")


def peek(path: str) -> str:
    """Return the ASCII of a file's start and end, whatever its encoding, to recognise its format."""
    try:
        with open(path, "rb") as file:
            data = file.read(PEEK_BYTES)
            file.seek(max(os.fstat(file.fileno()).st_size - PEEK_BYTES, len(data)))
            return (data + file.read(PEEK_BYTES)).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return ""


def has_key(text: str, pattern: str) -> bool:
    """Whether JSON text has such a key. A class or a file of that name is none."""
    return bool(re.search(rf'"{pattern}"\s*:', text))


def keys_found(content: Any) -> str:
    """Quote a JSON object's keys, for a message about one that it lacks."""
    if not isinstance(content, dict) or not content:
        return ""
    return f" It has the keys {', '.join(map(shown, islice(content, KEYS_SHOWN)))}."


def read_text(path: str, collector: Collector, limit_bytes: int = MAX_LABEL_BYTES) -> str:
    try:
        if (size := os.path.getsize(path)) > limit_bytes:
            raise unreadable(f"the file has {size >> 20:,} MiB, and the limit is {limit_bytes >> 20:,} MiB.")
        with open(path, "rb") as file:
            data = file.read(size)
    except OSError as error:
        raise unreadable(f"the file cannot be opened: {error.strerror}.") from None
    if data.startswith(b"version https://git-lfs"):
        raise unreadable("this is a Git LFS pointer. Run `git lfs pull`.")
    return _decode(data, path, collector).lstrip("\ufeff").rstrip("\x1a")  # DOS tools end a file with Ctrl-Z


def _decode(data: bytes, path: str, collector: Collector) -> str:
    """Class names are too short for statistics, so the library gets few candidates, and their order decides.

    Its own ranking would take UTF-8's "°C" for Windows-1252, and it knows UTF-16 only by a byte order mark.
    """
    named = collector.options.encoding
    stated = iana_name((any_specified_encoding(data) or "utf_8") if named == "auto" else named, False)
    guesses = [iana_name(locale.getpreferredencoding(False), False), "cp1252"] if named == "auto" else []
    certain = [UNMARKED_UTF16.get(data.find(0, 0, 2), "ascii"), *UNICODE, stated]
    by_chance = stated in DOUBLE_BYTE and not BEYOND_CHANCE.search(data)
    order = [name for name in certain + guesses if name != "utf_8" or not by_chance]
    matches = from_bytes(
        data, steps=1, chunk_size=8, threshold=math.inf, cp_isolation=order, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: order.index(match.encoding), default=None)
    if best is None:
        raise unreadable(f"the file is not text in UTF-8, UTF-16 or {order[-1]}. {ENCODING_ADVICE}")
    if set(certain).isdisjoint(best.could_be_from_charset):
        collector.report("code-page", path, f"read as {best.encoding}, which is a guess. {ENCODING_ADVICE}")
    return str(best)


def read_lines(path: str, collector: Collector) -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped, with their numbers."""
    lines = re.split(r"\r*\n|\r", read_text(path, collector))
    stripped = (line.replace("\ufeff", "").strip() for line in lines)  # joined files keep their marks
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def read_json(path: str, collector: Collector, limit_bytes: int = MAX_LABEL_BYTES) -> Any:
    text = read_text(path, collector, limit_bytes)
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise unreadable("the file is empty.") from None
        cut_short = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        hint = " Was it cut short?" if cut_short else f" It goes on with {shown(text[error.pos : error.pos + 20])}."
        cause = error.msg.removesuffix(" at")
        raise unreadable(f"this is not valid JSON: {cause} at column {error.colno}.{hint}", error.lineno) from None
    except RecursionError:
        raise unreadable(TOO_DEEP) from None
    except ValueError:
        raise unreadable("the file holds a number with thousands of digits.") from None


class _LineTreeBuilder(TreeBuilder):
    """Gives tags in lower case without namespaces, and each element's line as an attribute."""

    expat: Any
    depth = 0

    def start(self, tag: Any, attrs: Any) -> Element:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise unreadable(TOO_DEEP)
        return super().start(tag.rpartition("}")[2].lower(), attrs | {"line": str(self.expat.CurrentLineNumber)})

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def read_xml(path: str, collector: Collector, limit_bytes: int = MAX_XML_BYTES) -> Element:
    text = read_text(path, collector, limit_bytes)
    if not text.strip():
        raise unreadable("the file is empty.")
    builder = _LineTreeBuilder()
    parser = DefusedXMLParser(target=builder)
    builder.expat = parser.parser
    try:
        # XML allows nothing before its declaration, but editors leave blank lines there.
        parser.feed(re.sub(r"\A(\s*)<\?xml[^>]*\?>", r"\1", text))
        return parser.close()
    except DefusedXmlException:
        raise unreadable("the file declares XML entities, which memdet does not expand.") from None
    except ParseError as error:
        cause = str(error).partition(": line")[0]
        raise unreadable(f"this is not valid XML: {cause}.", error.position[0]) from None
    finally:
        builder.expat = None  # a cycle would keep every file's tree, as the garbage collector is paused


def read_yaml(path: str, collector: Collector) -> Any:
    """Read YAML with every value as text, so that classes named `no`, `null` or `007` keep their names."""
    text = read_text(path, collector, MAX_YAML_BYTES).replace("\xa0", " ")  # as pasted from a web page
    try:
        depth = aliases = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_NESTING:
                raise unreadable(TOO_DEEP)
            if aliases > MAX_YAML_ALIASES:
                raise unreadable(f"the file has over {MAX_YAML_ALIASES} YAML aliases.")
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        hint = " Write Windows paths with / or in single quotes." if "escape" in cause else ""
        raise unreadable(f"this is not valid YAML: {cause.splitlines()[0]}.{hint}", mark and mark.line + 1) from None
