"""What planning itself takes, with nothing cached: its CPU time, the part of that which predicts time, and memory.

python benchmarks/planning.py [PRESET ...]
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import psutil

import memdet
from memdet.config.tiers import MODELS
from memdet.memory.trace.calls import CallDescriber
from memdet.planner import fastest
from memdet.planner.costs import Costs
from memdet.planner.timer import Timer
from memdet.units import GIB

# All that a plan does for the sake of time: noting each operator's work, the trace of a usual pass, and the pricing.
FOR_TIME = (
    (CallDescriber, "operation_of"),
    (Timer, "__init__"),
    (Timer, "step"),
    (Timer, "validation"),
    (Costs, "worst_work"),
    (fastest, "card_seconds_of"),
)


class Stopwatch:
    """Sums the CPU time spent in some functions, counting once where one calls another."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._is_running = False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return function(*args, **kwargs)
            self._is_running = True
            started = time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.process_time() - started
                self._is_running = False

        return timed


class AddressSpace:
    """Watches how far this process's address space grows, which Windows has to back with RAM or its paging file."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._start_bytes = self._process.memory_info().vms
        self.grown_bytes = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            self.grown_bytes = max(self.grown_bytes, self._process.memory_info().vms - self._start_bytes)
            time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=MODELS)
    parser.add_argument("--gpu", default="12")
    options = parser.parse_args()
    address_space = AddressSpace()
    for preset in options.presets:
        stopwatch = Stopwatch()
        with ExitStack() as stack:
            os.environ["MEMDET_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())
            for owner, name in FOR_TIME:
                stack.enter_context(patch.object(owner, name, stopwatch.around(getattr(owner, name))))
            started = time.process_time()
            plan = memdet.plan(preset, gpu=options.gpu)
        print(
            f"{preset:<18}{time.process_time() - started:5.1f} s, of which {stopwatch.seconds:.1f} s for time; "
            f"address space +{address_space.grown_bytes / GIB:.2f} GiB; {plan.settings_in_words}",
            flush=True,
        )


if __name__ == "__main__":
    main()
