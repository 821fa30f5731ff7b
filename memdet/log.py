"""Notes for the user take one route: the `memdet` logger. This decides who hears it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_OWN_HANDLER = "memdet"


@contextmanager
def notes_to(handler: logging.Handler, propagate: bool = False) -> Iterator[None]:
    """Send the notes to `handler` for this block, and not to an enclosing block's. The user's own handlers stay."""
    package = logging.getLogger("memdet")
    earlier_handlers = package.handlers
    earlier_level = package.level
    earlier_propagate = package.propagate

    handler.name = _OWN_HANDLER
    users_handlers = [each for each in earlier_handlers if each.name != _OWN_HANDLER]
    package.handlers = [handler, *users_handlers]
    package.propagate = propagate
    if earlier_level == logging.NOTSET or earlier_level > logging.INFO:
        package.setLevel(logging.INFO)
    try:
        yield
    finally:
        handler.close()
        package.handlers = earlier_handlers
        package.propagate = earlier_propagate
        package.setLevel(earlier_level)


class Collected(logging.Handler):
    """Keeps the notes, for a result that lists them."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.notes.append(record.getMessage())
