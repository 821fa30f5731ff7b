"""Progress through many files, on standard error: a bar in a terminal, and an occasional line elsewhere."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")
LINE_PERIOD_SECONDS = 5.0


def waiting(description: str, show: bool = True) -> AbstractContextManager[object]:
    """Show a spinner in a terminal during work of unknown length."""
    if show and sys.stderr.isatty():
        return Console(stderr=True).status(description, spinner="line")
    return nullcontext()


def tracked(items: Iterable[Item], total: int, description: str, show: bool) -> Iterator[Item]:
    """Yield the items, and with `show`, say how many of `total` are done."""
    if show and sys.stderr.isatty():
        yield from track(items, description, total, console=Console(stderr=True), transient=True)
        return
    last_line_time = time.monotonic()
    for done, item in enumerate(items):
        if show and time.monotonic() - last_line_time > LINE_PERIOD_SECONDS:
            print(f"{description}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            last_line_time = time.monotonic()
        yield item
