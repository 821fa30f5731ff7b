"""Files that name the numbers or colours in masks: CVAT's, CamVid's, Roboflow's, Ultralytics' and plain lists."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from memdet.data.formats.masks.pixels import packed
from memdet.data.formats.shared.class_lists import name_lists
from memdet.data.formats.shared.collector import Collector
from memdet.data.formats.shared.text import read_json, read_lines, read_text, unreadable
from memdet.data.formats.shared.tree import Tree, folded, stem_of
from memdet.data.formats.shared.values import class_name, shown, to_integer
from memdet.data.formats.table.columns import DELIMITERS, csv_rows, key_of
from memdet.data.formats.yolo import config as yolo_config
from memdet.data.problems import LabelError

MAP_NAME = re.compile(
    r"(id2label|label2id|labels|classes|categories|colou?rs|colou?rmap|palette)"
    r"|(label|class|category|colou?r)(s|es)?(dict|map|mapping|colou?rs?|names|list|info|toid|toindex|values)(seg)?"
)
CHANNEL = r"(\d{1,3})(?:\s*,\s*|\s+)"
COLOUR = rf"(?:[(\[]?\s*{CHANNEL}{CHANNEL}(\d{{1,3}})\s*[)\]]?|#([0-9a-fA-F]{{6}}))"
GAP = r"(?:\s*[:=,;]\s*|\s+)"
NUMBER = r"(?P<number>-?\d+)"
# The forms of a line, of which all of a file's lines must have one. CVAT's comes first.
LINE_FORMS = (
    rf"(?P<name>.+?):(?P<colour>{COLOUR})?:[^:]*:[^:]*",
    rf"{NUMBER}{GAP}(?P<colour>{COLOUR}){GAP}(?P<name>\D.*)",
    rf"{NUMBER}{GAP}(?P<name>\D.*?){GAP}(?P<colour>{COLOUR})",
    rf"(?P<colour>{COLOUR}){GAP}(?P<name>.+)",
    rf"(?P<name>.+?){GAP}(?P<colour>{COLOUR})",
    rf"{NUMBER}{GAP}(?P<name>.+)",
    rf"(?P<name>.+?)\s*[:=,;\t]\s*{NUMBER}",
)
NAME_SPACE_NUMBER = rf"(?P<name>.+?) +{NUMBER}"
NAME_TITLES = ("name", "classname", "classnames", "labelname", "class", "classes", "label", "category")
NUMBER_TITLES = ("pixelvalue", "value", "pixel", "grey", "gray", "id", "index", "idx", "classid", "labelid", "number")
COLOUR_TITLES = ("color", "colour", "rgb", "hex", "rgbvalues", "colorrgb")


@dataclass
class LabelMap:
    path: str
    by_number: dict[int, str] = field(default_factory=dict)
    by_colour: dict[int, str] = field(default_factory=dict)
    has_own_numbers: bool = False  # otherwise the names are counted from 0

    def add(self, name: Any, number: Any = None, colour: Any = None) -> None:
        name = class_name(name)
        self.has_own_numbers |= number is not None
        entries = [(self.by_number, len(self.by_number) if number is None else to_integer(number, "the number"))]
        if colour:
            entries.append((self.by_colour, _colour(colour)))
        for names, value in entries:
            if names.setdefault(value, name) != name:
                what = "number" if names is self.by_number else "colour"
                raise LabelError(f"{shown(name)} and {shown(names[value])} have the same {what}.")


def map_files(tree: Tree) -> list[str]:
    """Return the files whose names are those of label maps, less YOLO's configs."""
    files = tree.own_files(".txt", ".csv", ".tsv", ".json")
    named = [path for path in files if MAP_NAME.fullmatch(re.sub(r"[\W_]", "", folded(stem_of(path))))]
    return list(dict.fromkeys(named + name_lists(tree)))


def read_label_map(path: str, tree: Tree, collector: Collector) -> LabelMap:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".csv", ".tsv"):
        return _from_table(path, read_text(path, collector))
    if suffix == ".json":
        return _from_json(path, read_json(path, collector))
    if suffix not in (".yaml", ".yml", ".data"):
        lines = [(number, line) for number, line in read_lines(path, collector) if not re.match(r"#(\s|$)", line)]
        if label_map := _from_lines(path, lines):
            return label_map
    return from_config(yolo_config.read_config(path, tree, collector))


def from_config(config: yolo_config.Config) -> LabelMap:
    names = {number: class_name(name) for number, name in config.names.items()}
    if config.mask_numbers:  # from a mask's number to a class's, or to `ignore_label`
        by_text = {str(number): name for number, name in names.items()}
        mapped = {to_integer(key, "a key of `label_mapping`"): to for key, to in config.mask_numbers.items()}
        names |= {number: by_text.get(str(to), "__ignore__") for number, to in mapped.items()}
        return LabelMap(config.path, names, has_own_numbers=True)
    if names.get(0) == "__ignore__":  # LabelMe counts from -1
        return LabelMap(config.path, {number - 1: name for number, name in names.items()}, has_own_numbers=True)
    return LabelMap(config.path, names, has_own_numbers=list(names) != list(range(len(names))))


def _from_lines(path: str, lines: Sequence[tuple[int, str]]) -> LabelMap | None:
    """Return None for a plain list of names."""
    for form in (*LINE_FORMS, NAME_SPACE_NUMBER) if _end_in_their_numbers(lines) else LINE_FORMS:
        matches = [re.fullmatch(form, line) for _, line in lines]
        if sum(map(bool, matches)) <= len(lines) / 2 or (not all(matches) and "colour" not in form):
            continue
        label_map = LabelMap(path)
        for (number, line), match in zip(lines, matches, strict=True):
            try:
                if not match:
                    raise LabelError(f"{shown(line)} is not a name and a colour, as the other lines are.")
                label_map.add(match["name"].strip("\"'"), *map(match.groupdict().get, ("number", "colour")))
            except LabelError as error:
                raise unreadable(str(error), number) from None
        return label_map
    return None


def _end_in_their_numbers(lines: Sequence[tuple[int, str]]) -> bool:
    """Tell `background 0` and `cat 1` from the plain names `grade 0` and `grade 1`, or `route 9` and `exit 4`."""
    matches = [match for _, line in lines if (match := re.fullmatch(NAME_SPACE_NUMBER, line))]
    are_distinct = len({match["name"] for match in matches}) == len(lines)
    return are_distinct and any(match["number"] == "0" for match in matches)


def _from_table(path: str, text: str) -> LabelMap:
    stated = re.match(r'\s*"?sep=(.)', text, re.IGNORECASE)
    tables = [list(csv_rows(text, delimiter)) for delimiter in (stated[1] if stated else DELIMITERS)]
    for rows in tables:
        for at, (_, titles) in enumerate(rows):
            keys = list(map(key_of, titles))
            name = next((title for title in NAME_TITLES if title in keys), None)
            if name and not {*NUMBER_TITLES, *COLOUR_TITLES, "r", "red"}.isdisjoint(keys):
                return _from_rows(path, keys, [row for row in rows[at + 1 :] if row[1] != titles])
    rows = max(tables, key=lambda rows: sum(len(cells) for _, cells in rows))
    lines = [(line, ",".join(filter(None, cells))) for line, cells in rows]
    if lines and key_of(lines[0][1]) in NAME_TITLES:
        del lines[0]
    if label_map := _from_lines(path, lines):
        return label_map
    if not lines or any("," in line for _, line in lines):
        raise unreadable("a table of classes needs a header such as `name,r,g,b` or `value,class`.")
    return LabelMap(path, {number: class_name(name) for number, (_, name) in enumerate(lines)})


def _from_rows(path: str, keys: list[str], rows: Sequence[tuple[int, list[str]]]) -> LabelMap:
    label_map = LabelMap(path)
    for line, cells in rows:
        filled = [cell for cell in cells if cell]
        if any("\n" in cell for cell in cells):
            raise unreadable("a quote is left open, so several rows are one cell.", line)
        if len(filled) == 1 or filled[0].lower() == "total":  # a note below the table
            continue
        try:
            _add_entry(label_map, dict(zip(keys, cells + [""] * len(keys), strict=False)))
        except LabelError as error:
            raise unreadable(str(error), line) from None
    return label_map


def _add_entry(label_map: LabelMap, entry: dict[str, Any]) -> None:
    def first(titles: Sequence[str]) -> Any:
        return next((entry[title] for title in titles if title in entry), None)

    channels = [first(titles) for titles in (("r", "red"), ("g", "green"), ("b", "blue"))]
    label_map.add(first(NAME_TITLES), first(NUMBER_TITLES), first(COLOUR_TITLES) if None in channels else channels)


def _from_json(path: str, content: Any) -> LabelMap:
    """Read names by number, numbers or colours by name, a list of names, or a list of entries."""
    if isinstance(content, dict):
        content = next(
            (content[key] for key in ("id2label", "classes", "categories", "labels") if key in content), content
        )
    label_map = LabelMap(path)
    if isinstance(content, list):
        for entry in content:
            if isinstance(entry, dict):
                _add_entry(label_map, {key_of(key): value for key, value in entry.items()})
            else:
                label_map.add(entry)
    elif isinstance(content, dict):
        for key, value in content.items():
            if isinstance(value, list) or str(value).startswith("#"):
                label_map.add(key, colour=value)
            elif isinstance(value, str) and re.fullmatch(r"-?\d+", key):
                label_map.add(value, key)
            else:
                label_map.add(key, value)
    return label_map


def _colour(stated: Any) -> int:
    if isinstance(stated, str) and (match := re.fullmatch(COLOUR, stated.strip())):
        if match[4]:
            return int(match[4], 16)
        stated = match.groups()[:3]
    channels = [to_integer(value, "a colour's value") for value in stated] if isinstance(stated, list | tuple) else []
    if len(channels) != 3 or not all(0 <= value <= 255 for value in channels):
        raise LabelError(f"the colour is {shown(stated)}, but must be red, green and blue, each from 0 to 255.")
    return packed(channels)
