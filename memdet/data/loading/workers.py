"""Processes that load images.

A worker is sent one record with each task and keeps nothing, so no worker holds the dataset. Results come back through
a pipe, which needs no shared memory (containers have little), and a worker imports torch only for a user's transform.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import cloudpickle

from memdet.errors import ConfigError, MemdetError
from memdet.ram import usable_ram

NO_MAIN_GUARD = 86  # a worker's exit status
PAGING_FILE_TOO_SMALL = 1455  # Windows' ERROR_COMMITMENT_LIMIT
MAX_WORKERS = 8
WORKER_BYTES = 1 << 30  # room for a large photo, and for torch where a script imports it at its top
FEWER_WORKERS = "Lower dataloader.train.num_workers; 0 loads images in the training process."
PAGING_MESSAGE = (
    f"Windows ran out of virtual memory for the data workers (error {PAGING_FILE_TOO_SMALL}, the paging file is too "
    f"small). {FEWER_WORKERS} Or enlarge the paging file."
)
GUARD_MESSAGE = (
    "The data workers start by importing your script, which then tried to train again. Put its work under "
    '`if __name__ == "__main__":`, or set dataloader.train.num_workers=0.'
)


def choose_workers(device: str = "cuda", ranks: int = 1, worker_bytes: int = WORKER_BYTES) -> int:
    """Return how many workers each of this machine's `ranks` should have, within its cores and half its free RAM."""
    if device == "cpu":
        return 0  # the model needs the cores, and loading is a small part of a step
    if hasattr(os, "sched_getaffinity"):  # Windows has none
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    by_cores = cores // ranks - 1  # one is for the training process
    by_memory = usable_ram().free_bytes // 2 // worker_bytes // ranks
    return max(min(by_cores, by_memory, MAX_WORKERS), 0)


def exit_if_reimported() -> None:
    """End quietly if this is a new worker that is running an unguarded script again. The parent explains."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        os._exit(NO_MAIN_GUARD)


class _Worker(NamedTuple):
    process: Any
    connection: Any  # our end of its pipe


class WorkerPool:
    """Runs `function` in processes. A thread waits on each, so results arrive while the caller is busy."""

    def __init__(self, function: Callable[..., Any], count: int, context: Any = None) -> None:
        exit_if_reimported()
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        try:
            pickled = cloudpickle.dumps(function)  # which also takes a function from a config file or a notebook
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"The augmentation cannot be sent to the data workers: {error}. "
                "Open files and connections inside the transform, or set dataloader.train.num_workers=0."
            ) from None
        self._workers: list[_Worker] = []
        self._starting: set[Any] = set()  # the processes that have yet to say that they are ready
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="memdet-loader")
        try:
            for _ in range(count):
                self._start(context, pickled)
        except BaseException as error:
            self.close()
            if _is_paging_error(error):
                raise MemdetError(PAGING_MESSAGE) from None
            raise

    def _start(self, context: Any, pickled: bytes) -> None:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, pickled), daemon=True, name="memdet-worker")
        with theirs:
            process.start()
        worker = _Worker(process, ours)
        self._workers.append(worker)
        self._starting.add(process)
        self._idle.put(worker)

    def submit(self, *arguments: Any) -> Future[Any]:
        return self._threads.submit(self._call, arguments)

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        """Send a task to an idle worker, and wait for its result. This runs in one of the pool's threads."""
        process, connection = self._idle.get()
        try:
            if process in self._starting:
                await_greeting(process, connection)
                self._starting.remove(process)
            connection.send(arguments)
            result = connection.recv()
        except (EOFError, OSError):
            process.join(5)
            raise MemdetError(_explain_death(process.exitcode)) from None
        finally:
            self._idle.put(_Worker(process, connection))
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process, _ in self._workers:
            process.kill()  # it holds nothing to save, and may have inherited a handler for SIGTERM
        if not sys.is_finalizing():
            self._threads.shutdown()
        for process, connection in self._workers:
            process.join()
            connection.close()


def await_greeting(process: Any, connection: Any) -> None:
    """Wait until a new process says that it is ready, and raise EOFError if it ends first."""
    # On Windows a pipe stays open if its process ends before taking it over, so the process is watched as well.
    if connection not in wait([connection, process.sentinel]):
        raise EOFError
    connection.recv()


def _explain_death(status: int | None) -> str:
    if status == NO_MAIN_GUARD:
        return GUARD_MESSAGE
    cause = "too little RAM"
    if sys.platform == "win32":
        cause += f" (error {PAGING_FILE_TOO_SMALL}: enlarge the paging file)"
    return f"A data worker ended with status {status}. The usual cause is {cause}. {FEWER_WORKERS}"


def _is_paging_error(error: BaseException) -> bool:
    return getattr(error, "winerror", None) == PAGING_FILE_TOO_SMALL


def _serve(connection: Any, pickled: bytes) -> None:
    """A worker's whole life: greet the parent, and then answer each task with its result or its error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    threading.Thread(target=exit_with_parent, daemon=True).start()
    function = None
    try:
        connection.send(None)
        while True:
            arguments = connection.recv()
            try:
                function = function or _unpickled(pickled)
                result = function(*arguments)
            except MemdetError as error:
                result = error
            except Exception as error:
                if _is_paging_error(error):
                    result = MemdetError(PAGING_MESSAGE)
                else:
                    result = RuntimeError(f"A data worker failed:\n{traceback.format_exc()}")
            connection.send(result)
    except (EOFError, OSError):
        return  # the parent has gone


def _unpickled(pickled: bytes) -> Any:
    """Unpickle the function, and hold the libraries that a user's transform brings with it to one thread.

    The workers are the parallelism, and a forked thread pool can hang.
    """
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or each worker would ask PyPI for its latest version
    function = pickle.loads(pickled)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
    return function


def exit_with_parent() -> None:
    """Wait until the parent process has ended, however it ends, and then end this one."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
