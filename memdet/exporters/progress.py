"""Showing that an export is at work. Tracing a large model takes minutes, in one call that reports nothing."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Say what is being done. In a terminal, a spinner and a clock then run until the block ends."""
    logger.info("%s...", description)
    console = Console(stderr=True)
    clock = Progress(
        SpinnerColumn("line"),  # in ASCII, for Windows' older consoles
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    with clock, _quietly():
        clock.add_task(description, total=None)
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the other libraries' remarks on their own internals. The check says whether the result is right."""
    earlier_level = logging.root.manager.disable
    earlier_handlers = list(logging.root.handlers)  # onnxruntime's quantiser gives the root logger one
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(earlier_level)
        logging.root.handlers = earlier_handlers
