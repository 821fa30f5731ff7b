"""Tables as plain text, for a console or a pipe."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

GAP = "  "


def format_table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> str:
    """Line up the columns. Those in `left` are aligned left, and the others right. A row of one cell spans them all."""
    full_rows = [row for row in rows if len(row) > 1]
    widths = [max(map(cell_len, column)) for column in zip(*full_rows, strict=True)]

    lines = []
    for row in rows:
        if len(row) <= 1:
            lines.append("".join(row))
            continue
        cells = []
        for column, (text, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(text))  # a Chinese character takes two cells
            cells.append(text + padding if column in left else padding + text)
        lines.append(GAP.join(cells).rstrip())
    return "\n".join(lines)
