"""Ctrl-C and SIGTERM, put off until the run can be saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from memdet.errors import MemdetError

# SIGHUP is a closed terminal, and SIGBREAK is Windows' Ctrl-Break.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class StoppedError(MemdetError):
    """Carries a signal's number to every rank."""

    def as_exit(self) -> BaseException:
        """Return what the signal stands for, which a script's `except Exception` does not swallow."""
        (number,) = self.args
        if number == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(128 + number)  # as a shell reports a process that a signal has ended


@dataclass
class StopRequest:
    number: int = 0  # of the signal, once there was one

    def check(self) -> None:
        if self.number:
            raise StoppedError(self.number)


@contextmanager
def deferring_signals(speak: bool) -> Iterator[StopRequest]:
    """Note a signal instead of acting on it. A second Ctrl-C acts at once."""
    request = StopRequest()
    restoring = ExitStack()

    def set_handler(number: int, handler: Any) -> None:
        earlier = signal.signal(number, handler)  # None if it was not set from Python
        restoring.callback(signal.signal, number, earlier or signal.SIG_DFL)

    def note(number: int, _: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and request.number == signal.SIGINT
        if is_second_ctrl_c:
            raise KeyboardInterrupt
        request.number = number
        if hasattr(signal, "SIGCHLD"):
            # The signal may reach torch's loader workers too, and its handler for their death raises in mid-step.
            set_handler(signal.SIGCHLD, signal.SIG_DFL)
        if speak and number == signal.SIGINT and sys.stderr.isatty():
            print("\nSaving after this step. Press Ctrl-C again to stop without saving.", file=sys.stderr)

    with restoring:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in SIGNALS:
                is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as `nohup` does with SIGHUP
                if number in (signal.SIGINT, signal.SIGTERM) or not is_ignored:
                    set_handler(number, note)
        yield request
