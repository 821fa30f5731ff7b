"""Reading a *label map*: the file that says which class each number or colour in the masks stands for.

CVAT, CamVid, Roboflow, Ultralytics and Hugging Face each have their own, and people write plain lists.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from memdet.data.formats.masks.pixels import packed
from memdet.data.formats.shared.class_lists import name_lists
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.csv_text import CsvRow, csv_rows, likely_delimiters
from memdet.data.formats.shared.text import read_json, read_lines, read_text, unreadable
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.values import class_name, key_of, shown, to_integer
from memdet.data.formats.yolo.config import YAML_SUFFIXES, Config, read_config
from memdet.data.problems import LabelError

Line = tuple[int, str]  # its number and its text

# A file's name without its punctuation, such as that of `class_dict.csv` or `label_colors.txt`.
MAP_NAME = re.compile(
    r"(id2label|label2id|labels|classes|categories|colou?rs|colou?rmap|palette)"
    r"|(label|class|category|colou?r)(s|es)?(dict|map|mapping|colou?rs?|names|list|info|toid|toindex|values)(seg)?"
)
CHANNEL = r"(\d{1,3})(?:\s*,\s*|\s+)"
COLOUR = rf"(?:[(\[]?\s*{CHANNEL}{CHANNEL}(\d{{1,3}})\s*[)\]]?|#([0-9a-fA-F]{{6}}))"
GAP = r"(?:\s*[:=,;]\s*|\s+)"
NUMBER = r"(?P<number>-?\d+)"
# All lines of a file must have the same one of these forms.
LINE_FORMS = (
    rf"(?P<name>.+?):(?P<colour>{COLOUR})?:[^:]*:[^:]*",  # cat:128,0,0::
    rf"{NUMBER}{GAP}(?P<colour>{COLOUR}){GAP}(?P<name>\D.*)",  # 1 128 0 0 cat
    rf"{NUMBER}{GAP}(?P<name>\D.*?){GAP}(?P<colour>{COLOUR})",  # 1 cat 128 0 0
    rf"(?P<colour>{COLOUR}){GAP}(?P<name>.+)",  # 128 0 0 cat
    rf"(?P<name>.+?){GAP}(?P<colour>{COLOUR})",  # cat #800000
    rf"{NUMBER}{GAP}(?P<name>.+)",  # 1 cat
    rf"(?P<name>.+?)\s*[:=,;\t]\s*{NUMBER}",  # cat: 1
)
NAME_SPACE_NUMBER = rf"(?P<name>.+?) +{NUMBER}"  # cat 1
NAME_TITLES = ("name", "classname", "classnames", "labelname", "class", "classes", "label", "category")
NUMBER_TITLES = ("pixelvalue", "value", "pixel", "grey", "gray", "id", "index", "idx", "classid", "labelid", "number")
COLOUR_TITLES = ("color", "colour", "rgb", "hex", "rgbvalues", "colorrgb")
CHANNEL_TITLES = (("r", "red"), ("g", "green"), ("b", "blue"))
JSON_KEYS = ("id2label", "classes", "categories", "labels")


@dataclass
class LabelMap:
    path: str
    by_number: dict[int, str] = field(default_factory=dict)
    by_colour: dict[int, str] = field(default_factory=dict)
    has_own_numbers: bool = False  # otherwise the names are counted from 0

    def add(self, name: Any, number: Any = None, colour: Any = None) -> None:
        name = class_name(name)
        if number is None:
            number = len(self.by_number)
        else:
            self.has_own_numbers = True
        _add_once(self.by_number, to_integer(number, "the number"), name, "number")
        if colour:
            _add_once(self.by_colour, _colour(colour), name, "colour")


def map_files(tree: Tree) -> list[str]:
    """Return the files that are named like label maps. YOLO's configs are not among them."""
    named = []
    for path in tree.own_files(".txt", ".csv", ".tsv", ".json"):
        letters = re.sub(r"[\W_]", "", folded(stem_of(path)))
        if MAP_NAME.fullmatch(letters):
            named.append(path)
    return list(dict.fromkeys(named + name_lists(tree)))


def read_label_map(path: str, tree: Tree, collector: Collector) -> LabelMap:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".csv", ".tsv"):
        return _from_table(path, read_text(path, collector))
    if suffix == ".json":
        return _from_json(path, read_json(path, collector))
    if suffix not in (*YAML_SUFFIXES, ".data"):
        lines = [(number, line) for number, line in read_lines(path, collector) if not re.match(r"#(\s|$)", line)]
        if label_map := _from_lines(path, lines):
            return label_map
    return from_config(read_config(path, tree, collector))


def from_config(config: Config) -> LabelMap:
    """Make a label map of a YOLO config, or of a plain list of names."""
    names = {number: class_name(name) for number, name in config.names.items()}
    if config.mask_numbers:  # from a mask's number to a class's number, or to `ignore_label`
        class_names = {str(number): name for number, name in names.items()}
        for mask_number, class_number in config.mask_numbers.items():
            number = to_integer(mask_number, "a key of `label_mapping`")
            names[number] = class_names.get(str(class_number), "__ignore__")
        return LabelMap(config.path, names, has_own_numbers=True)
    if names.get(0) == "__ignore__":  # LabelMe counts from -1
        return LabelMap(config.path, {number - 1: name for number, name in names.items()}, has_own_numbers=True)
    return LabelMap(config.path, names, has_own_numbers=list(names) != list(range(len(names))))


def _add_once(names: dict[int, str], key: int, name: str, kind_of_key: str) -> None:
    first = names.setdefault(key, name)
    if first != name:
        raise LabelError(f"{shown(name)} and {shown(first)} have the same {kind_of_key}.")


def _from_lines(path: str, lines: Sequence[Line]) -> LabelMap | None:
    """Return None for a plain list of names."""
    form = _form_of(lines)
    if form is None:
        return None
    label_map = LabelMap(path)
    for number, line in lines:
        match = re.fullmatch(form, line)
        if match is None:
            raise unreadable(f"{shown(line)} is not a name and a colour, as the other lines are.", number)
        fields = match.groupdict()
        try:
            label_map.add(fields["name"].strip("\"'"), fields.get("number"), fields.get("colour"))
        except LabelError as error:
            raise unreadable(str(error), number) from None
    return label_map


def _form_of(lines: Sequence[Line]) -> str | None:
    """A colour on most lines is no chance, so the others are mistakes. A number may be part of a plain name."""
    forms = list(LINE_FORMS)
    if _end_in_their_numbers(lines):
        forms.append(NAME_SPACE_NUMBER)
    for form in forms:
        fitting = sum(re.fullmatch(form, line) is not None for _, line in lines)
        if fitting > len(lines) / 2 and (fitting == len(lines) or "colour" in form):
            return form
    return None


def _end_in_their_numbers(lines: Sequence[Line]) -> bool:
    """Tell `background 0` and `cat 1` from the plain names `grade 0` and `grade 1`, or `route 9` and `exit 4`."""
    names = set()
    numbers = set()
    for _, line in lines:
        if match := re.fullmatch(NAME_SPACE_NUMBER, line):
            names.add(match["name"])
            numbers.add(match["number"])
    return len(names) == len(lines) and "0" in numbers


def _from_table(path: str, text: str) -> LabelMap:
    tables = [list(csv_rows(text, delimiter)) for delimiter in likely_delimiters(text)]
    for rows in tables:
        for position, header in enumerate(rows):
            if _is_header(header.cells):
                body = [row for row in rows[position + 1 :] if row.cells != header.cells]
                return _from_rows(path, header.cells, body)

    rows = max(tables, key=lambda rows: sum(len(row.cells) for row in rows))
    lines = [(row.line, ",".join(filter(None, row.cells))) for row in rows]
    if lines and key_of(lines[0][1]) in NAME_TITLES:
        del lines[0]
    if label_map := _from_lines(path, lines):
        return label_map
    if not lines or any("," in line for _, line in lines):
        raise unreadable("a table of classes needs a header such as `name,r,g,b` or `value,class`.")
    return LabelMap(path, {number: class_name(name) for number, (_, name) in enumerate(lines)})


def _is_header(cells: list[str]) -> bool:
    keys = set(map(key_of, cells))
    return not keys.isdisjoint(NAME_TITLES) and not keys.isdisjoint((*NUMBER_TITLES, *COLOUR_TITLES, "r", "red"))


def _from_rows(path: str, titles: list[str], rows: Sequence[CsvRow]) -> LabelMap:
    label_map = LabelMap(path)
    for line, cells in rows:
        if any("\n" in cell for cell in cells):
            raise unreadable("a quote is left open, so several rows are one cell.", line)
        filled = [cell for cell in cells if cell]
        if len(filled) == 1 or filled[0].lower() == "total":  # a note below the table
            continue
        padded = cells + [""] * len(titles)
        try:
            _add_entry(label_map, dict(zip(titles, padded, strict=False)))
        except LabelError as error:
            raise unreadable(str(error), line) from None
    return label_map


def _add_entry(label_map: LabelMap, entry: dict[str, Any]) -> None:
    """Add a row of a table or an object of a JSON list, whose values are given by their titles."""
    by_key = {key_of(title): value for title, value in entry.items()}

    def first(keys: Sequence[str]) -> Any:
        return next((by_key[key] for key in keys if key in by_key), None)

    colour = [first(keys) for keys in CHANNEL_TITLES]
    if None in colour:
        colour = first(COLOUR_TITLES)
    label_map.add(first(NAME_TITLES), first(NUMBER_TITLES), colour)


def _from_json(path: str, content: Any) -> LabelMap:
    """Read a list of names, a list of entries, names by number, or numbers or colours by name."""
    if isinstance(content, dict):
        content = next((content[key] for key in JSON_KEYS if key in content), content)
    label_map = LabelMap(path)
    if isinstance(content, list):
        for entry in content:
            if isinstance(entry, dict):
                _add_entry(label_map, entry)
            else:
                label_map.add(entry)
    elif isinstance(content, dict):
        for key, value in content.items():
            if isinstance(value, list) or str(value).startswith("#"):
                label_map.add(name=key, colour=value)
            elif isinstance(value, str) and re.fullmatch(r"-?\d+", key):
                label_map.add(name=value, number=key)
            else:
                label_map.add(name=key, number=value)
    return label_map


def _colour(stated: Any) -> int:
    match = re.fullmatch(COLOUR, stated.strip()) if isinstance(stated, str) else None
    if match:
        red, green, blue, hexadecimal = match.groups()
        if hexadecimal:
            return int(hexadecimal, 16)
        stated = red, green, blue
    channels = []
    if isinstance(stated, list | tuple):
        channels = [to_integer(value, "a colour's value") for value in stated]
    if len(channels) != 3 or not all(0 <= value <= 255 for value in channels):
        raise LabelError(f"the colour is {shown(stated)}, but must be red, green and blue, each from 0 to 255.")
    return packed(channels)
