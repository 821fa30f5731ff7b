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
    return Console(stderr=True).status(description, spinner="line") if show and sys.stderr.isatty() else nullcontext()


def tracked(items: Iterable[Item], total: int, description: str, show: bool) -> Iterator[Item]:
    if show and sys.stderr.isatty():
        yield from track(items, description, total, console=Console(stderr=True), transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items):
        if show and time.monotonic() - last > LINE_PERIOD_SECONDS:
            print(f"{description}: {done:,} of {total:,}", file=sys.stderr, flush=True)
            last = time.monotonic()
        yield item
