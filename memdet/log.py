"""Notes for the user take one route: the `memdet` logger. This decides who hears it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_OWN_HANDLER = "memdet"


@contextmanager
def notes_to(handler: logging.Handler, propagate: bool = False) -> Iterator[None]:
    """Put `handler` in the place of an enclosing block's. Handlers of the user's own stay."""
    package = logging.getLogger("memdet")
    handlers, level, propagated = package.handlers, package.level, package.propagate
    package.handlers = [handler, *(each for each in handlers if each.name != _OWN_HANDLER)]
    package.propagate, handler.name = propagate, _OWN_HANDLER
    package.setLevel(min(level or logging.INFO, logging.INFO))
    try:
        yield
    finally:
        handler.close()
        package.handlers, package.propagate = handlers, propagated
        package.setLevel(level)


class Collected(logging.Handler):
    """Keeps the notes, for a result that lists them."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.notes.append(record.getMessage())
