"""Reading text, JSON, XML and YAML as any tool or editor saved them, within limits."""

import codecs
import json
import locale
import os
import re
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from memdet.data.collector import Collector
from memdet.data.limits import MAX_LABEL_BYTES, MAX_NESTING, MAX_XML_BYTES, MAX_YAML_ALIASES, MAX_YAML_BYTES
from memdet.data.problems import LabelError

PEEK_BYTES = 1 << 16
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
DECLARED_ENCODING = re.compile(rb"\s*<\?xml[^>]{0,100}encoding\s*=\s*[\"']([\w.-]+)")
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
    encodings = [encoding for mark, encoding in MARKS.items() if data.startswith(mark)]
    if data[:2].count(0) == 1:
        encodings.append("utf-16-le" if data[0] else "utf-16-be")
    if (declared := DECLARED_ENCODING.match(data)) and not (name := declared[1].decode().lower()).startswith("utf"):
        # Editors save as UTF-8 and leave the declaration, and a one-byte code page would accept that without an error.
        encodings += ["utf-8", name] if name.startswith(("iso-8859", "latin", "windows-", "cp125")) else [name]
    for encoding in [*encodings, "utf-8"]:
        with suppress(UnicodeError, LookupError):
            return data.decode(encoding)
    for encoding in (locale.getpreferredencoding(False), "cp1252"):
        with suppress(UnicodeError):
            text = data.decode(encoding)
            collector.report("code-page", path, f"read as {encoding}. If names look wrong, save it as UTF-8.")
            return text
    raise unreadable("the file is not text in UTF-8, UTF-16 or this system's code page. Save it as UTF-8.")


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
        hint = " Was it cut short?" if cut_short else ""
        cause = error.msg.removesuffix(" at")
        raise unreadable(f"this is not valid JSON: {cause} at column {error.colno}.{hint}", error.lineno) from None
    except RecursionError:
        raise unreadable(TOO_DEEP) from None
    except ValueError:
        raise unreadable("the file holds a number with thousands of digits.") from None


class _LineTreeBuilder(TreeBuilder):
    """Gives tags in lower case without namespaces, and each element's line as its only attribute."""

    expat: Any
    depth = 0

    def start(self, tag: Any, attrs: Any) -> Element:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise unreadable(TOO_DEEP)
        return super().start(tag.rpartition("}")[2].lower(), {"line": str(self.expat.CurrentLineNumber)})

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def read_xml(path: str, collector: Collector) -> Element:
    text = read_text(path, collector, MAX_XML_BYTES)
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
    text = read_text(path, collector, MAX_YAML_BYTES)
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
