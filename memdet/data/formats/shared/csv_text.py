"""Cutting the text of a CSV file into rows and cells."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from memdet.data.formats.shared.text import unreadable

DELIMITERS = ",;\t|"


class CsvRow(NamedTuple):
    line: int  # on which the row starts
    cells: list[str]


def likely_delimiters(text: str) -> str:
    """Return the characters that may part the cells. Excel can name one in a first line such as `sep=;`."""
    if stated := re.match(r'\s*"?sep=(.)', text, re.IGNORECASE):
        return stated[1]
    return DELIMITERS


def csv_rows(text: str, delimiter: str) -> Iterator[CsvRow]:
    """Yield the rows that are not empty, with their cells stripped."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != " ")
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip().lstrip("\ufeff") for cell in cells]  # files that were joined keep their marks
            if any(cells):
                yield CsvRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise unreadable(f"this is not valid CSV: {error}. Is a quote left open?", line) from None
