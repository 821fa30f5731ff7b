"""Reading text, JSON, XML and YAML files, with limits on their size and errors that say what is wrong."""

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
UNICODE = ["ascii", "utf_8", "utf_16", "utf_32"]  # the last two are known by their byte order mark
GIT_LFS_POINTER = "version https://git-lfs"
END_OF_FILE_MARK = "\x1a"  # Ctrl-Z, with which DOS tools end a file
ENCODING_ADVICE = "Save it as UTF-8, or name its code page, as in dataloader.dataset.encoding=gbk."
TOO_DEEP = f"the file is nested more than {MAX_NESTING} levels deep."


def unreadable(message: str, line: int | None = None) -> LabelError:
    """Return the error for a file that cannot be read at all."""
    if line:
        return LabelError(message, "unreadable-labels", f"line {line}")
    return LabelError(message, "unreadable-labels")


def peek(path: str, unknown: str = "") -> str:
    """Return the start and the end of a file, to recognise its format. Each byte beyond ASCII becomes `unknown`."""
    try:
        with open(path, "rb") as file:
            start = file.read(PEEK_BYTES)
            size_bytes = os.fstat(file.fileno()).st_size
            file.seek(max(size_bytes - PEEK_BYTES, len(start)))
            end = file.read(PEEK_BYTES)
    except OSError:
        return ""
    data = (start + end).replace(b"\0", b"")  # UTF-16 has a zero beside each ASCII character
    return data.decode("ascii", "replace").replace("\ufffd", unknown)


def has_key(text: str, pattern: str) -> bool:
    """Whether JSON text has a key that matches. A value, such as a class of that name, does not count."""
    return bool(re.search(rf'"{pattern}"\s*:', text))


def keys_found(content: Any) -> str:
    """Return a sentence that lists a JSON object's keys, for a message about a key that it lacks."""
    if not isinstance(content, dict) or not content:
        return ""
    return f" It has the keys {', '.join(map(shown, islice(content, KEYS_SHOWN)))}."


def read_text(path: str, collector: Collector, limit_bytes: int = MAX_LABEL_BYTES) -> str:
    try:
        size_bytes = os.path.getsize(path)
        if size_bytes > limit_bytes:
            raise unreadable(f"the file has {size_bytes >> 20:,} MiB, and the limit is {limit_bytes >> 20:,} MiB.")
        with open(path, "rb") as file:
            data = file.read(size_bytes)
    except OSError as error:
        raise unreadable(f"the file cannot be opened: {error.strerror}.") from None
    if data.startswith(GIT_LFS_POINTER.encode()):
        raise unreadable("this is a Git LFS pointer. Run `git lfs pull`.")
    text = _decode(data, path, collector)
    if "\0" in text[:2] and text.strip("\0"):
        raise unreadable(f"the file seems to be UTF-16 without a byte order mark. {ENCODING_ADVICE}")
    return text.lstrip("\ufeff").rstrip(END_OF_FILE_MARK)


def _decode(data: bytes, path: str, collector: Collector) -> str:
    named = collector.options.encoding
    if named != "auto":
        try:
            return data.decode(named)
        except UnicodeError:
            raise unreadable(f"the file is not text in {named}, which dataloader.dataset.encoding names.") from None

    declared = any_specified_encoding(data)  # as XML may do in its first line
    code_page = _usual_code_page()  # an editor that saves a file as "ANSI" leaves its declaration of UTF-8 in it
    if declared and declared not in UNICODE:
        code_page = declared
    # Class names are too short for the library's statistics, which would take UTF-8's "°C" for a code page. With a
    # sample of one byte and no threshold it leaves them out, and takes Unicode wherever that is valid.
    match = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=[*UNICODE, code_page], preemptive_behaviour=False
    ).best()
    if match is None:
        raise unreadable(f"the file is not text in UTF-8, UTF-16 or {code_page}. {ENCODING_ADVICE}")
    if match.encoding not in (*UNICODE, declared):
        collector.report("code-page", path, f"read as {match.encoding}, which is a guess. {ENCODING_ADVICE}")
    elif match.encoding == "utf_8" and declared not in (None, *UNICODE):
        message = (
            f"it declares {declared}, but is read as UTF-8, which it also is. "
            f"If its names come out wrong, set dataloader.dataset.encoding={declared}."
        )
        collector.report("code-page", path, message)
    return str(match)


def _usual_code_page() -> str:
    """Return this system's code page, or that of a western Windows where the system uses Unicode."""
    own = iana_name(locale.getpreferredencoding(False), strict=False)
    return "cp1252" if own in UNICODE else own


def read_lines(path: str, collector: Collector) -> list[tuple[int, str]]:
    """Return the number and the stripped text of each line that is not blank."""
    lines = []
    for number, line in enumerate(re.split(r"\r*\n|\r", read_text(path, collector)), 1):
        line = line.replace("\ufeff", "").strip()  # files that were joined keep their byte order marks
        if line:
            lines.append((number, line))
    return lines


def read_json(path: str, collector: Collector, limit_bytes: int = MAX_LABEL_BYTES) -> Any:
    text = read_text(path, collector, limit_bytes)
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise _invalid_json(text, error) from None
    except RecursionError:
        raise unreadable(TOO_DEEP) from None
    except ValueError:
        raise unreadable("the file holds a number with thousands of digits.") from None


def _invalid_json(text: str, error: json.JSONDecodeError) -> LabelError:
    if not text.strip():
        return unreadable("the file is empty.")
    if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
        hint = "Was it cut short?"
    else:
        hint = f"It goes on with {shown(text[error.pos : error.pos + 20])}."
    cause = error.msg.removesuffix(" at")
    return unreadable(f"this is not valid JSON: {cause} at column {error.colno}. {hint}", error.lineno)


class _LineTreeBuilder(TreeBuilder):
    """Builds elements whose tags are in lower case and have no namespace, and which know their line."""

    expat: Any
    depth = 0

    def start(self, tag: Any, attrs: Any) -> Element:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise unreadable(TOO_DEEP)
        return super().start(_plain_tag(tag), attrs | {"line": str(self.expat.CurrentLineNumber)})

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(_plain_tag(tag))


def _plain_tag(tag: str) -> str:
    return tag.rpartition("}")[2].lower()


def line_of(element: Element) -> int:
    """Return the line on which an element from `read_xml` starts."""
    return int(element.attrib["line"])


def read_xml(path: str, collector: Collector, limit_bytes: int = MAX_XML_BYTES) -> Element:
    text = read_text(path, collector, limit_bytes)
    if not text.strip():
        raise unreadable("the file is empty.")
    # XML allows nothing before its declaration, but editors leave blank lines there.
    without_declaration = re.sub(r"\A(\s*)<\?xml[^>]*\?>", r"\1", text)
    builder = _LineTreeBuilder()
    parser = DefusedXMLParser(target=builder)
    builder.expat = parser.parser
    try:
        parser.feed(without_declaration)
        return parser.close()
    except DefusedXmlException:
        raise unreadable("the file declares XML entities, which memdet does not expand.") from None
    except ParseError as error:
        cause = str(error).partition(": line")[0]
        raise unreadable(f"this is not valid XML: {cause}.", error.position[0]) from None
    finally:
        builder.expat = None  # this cycle would keep every file's tree, since the garbage collector is paused


def read_yaml(path: str, collector: Collector) -> Any:
    """Read YAML with every value as text, so that classes named `no`, `null` or `007` keep their names."""
    text = read_text(path, collector, MAX_YAML_BYTES)
    text = text.replace("\xa0", " ")  # text that is pasted from a web page is indented with no-break spaces
    try:
        _check_yaml_limits(text)
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = getattr(error, "problem", None) or str(error)
        message = f"this is not valid YAML: {cause.splitlines()[0]}."
        if "escape" in cause:
            message += " Write Windows paths with / or in single quotes."
        mark = getattr(error, "problem_mark", None)
        raise unreadable(message, mark.line + 1 if mark else None) from None


def _check_yaml_limits(text: str) -> None:
    """With aliases, a few lines can stand for billions of values."""
    depth = 0
    aliases = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
        if depth > MAX_NESTING:
            raise unreadable(TOO_DEEP)
        if aliases > MAX_YAML_ALIASES:
            raise unreadable(f"the file has over {MAX_YAML_ALIASES} YAML aliases.")
