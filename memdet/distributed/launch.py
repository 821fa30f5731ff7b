"""Starting a run's processes. The caller's own is the first rank of its machine, and it starts the others."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, TypeVar

import torch

from memdet.data.datasets.catalog import Registration, registrations
from memdet.data.loading.workers import (
    NO_MAIN_GUARD,
    PAGING_FILE_TOO_SMALL,
    await_greeting,
    exit_if_reimported,
    exit_with_parent,
)
from memdet.distributed.comm import Communicator, LostContactError
from memdet.distributed.rendezvous import Rendezvous, joined, rendezvous_at
from memdet.errors import ConfigError, DataError, MemdetError
from memdet.models.registry import BACKBONES, MODELS

Result = TypeVar("Result")
EXIT_WAIT_SECONDS = 5
UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


@dataclass(frozen=True)
class Machines:
    """The flags of detectron2's launcher."""

    num_gpus: int = 1  # on each machine
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    def __post_init__(self) -> None:
        for flag, count in (("--num-gpus", self.num_gpus), ("--num-machines", self.num_machines)):
            if not isinstance(count, int) or count < 1:
                raise ConfigError(f"{flag} is {count!r}, but takes a whole number of at least 1.")
        if self.machine_rank not in range(self.num_machines):
            raise ConfigError(
                f"--machine-rank is {self.machine_rank!r}, but it must lie from 0 to {self.num_machines - 1}."
            )

    def comm_of(self, local_rank: int) -> Communicator:
        rank = self.machine_rank * self.num_gpus + local_rank
        return Communicator(rank, self.num_machines * self.num_gpus, local_rank, self.num_gpus)


def launch(work: Callable[[Communicator], Result], machines: Machines) -> Result:
    """Call `work` on each of this machine's ranks, and return the first one's result."""
    exit_if_reimported()
    if comm := _comm_from_torchrun(machines):
        return _take_part(work, comm, Rendezvous("env://"))
    comm = machines.comm_of(0)
    if comm.world_size == 1:
        return work(comm)
    with (
        rendezvous_at(machines.dist_url, machines.num_machines) as rendezvous,
        _other_ranks(work, machines, rendezvous),
    ):
        return _take_part(work, comm, rendezvous)


def _comm_from_torchrun(machines: Machines) -> Communicator | None:
    """Return this process's place, if torchrun has started it as one of several."""
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= set(os.environ):
        return None
    size = int(os.environ["WORLD_SIZE"])
    if machines.comm_of(0).world_size not in (1, size):
        raise ConfigError(f"torchrun has started {size} processes already. Leave out --num-gpus and --num-machines.")
    if size == 1:
        return None
    return Communicator(
        rank=int(os.environ["RANK"]),
        world_size=size,
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
    )


def _take_part(work: Callable[[Communicator], Result], comm: Communicator, rendezvous: Rendezvous) -> Result:
    """Join the other ranks, and do the work with this rank's share of the CPU's threads."""
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(threads // comm.local_size, 1))
    try:
        with joined(comm, rendezvous) as comm, comm.sharing_errors():
            return work(comm)
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _other_ranks(work: Callable[[Communicator], object], machines: Machines, rendezvous: Rendezvous) -> Iterator[None]:
    """Start this machine's other ranks, and wait until each has its imports. None outlives this block."""
    try:
        parcel = pickle.dumps(work), _packed_datasets(), _packed_classes(), torch.get_default_dtype()
    except UNPICKLABLE as error:
        raise ConfigError(
            f"The overrides cannot be sent to the other ranks: {error}. Define them in an importable module."
        ) from None
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    processes: dict[int, BaseProcess] = {}
    with ExitStack() as stack:
        readiness = []
        for local_rank in range(1, machines.num_gpus):
            comm = machines.comm_of(local_rank)
            receiver, sender = context.Pipe(duplex=False)
            readiness.append(stack.enter_context(receiver))
            with sender:  # closed here, so that the receiver notices if the rank dies
                process: BaseProcess = context.Process(target=_serve, args=(comm, rendezvous, sender, *parcel))
                process.start()
            processes[comm.rank] = process
            stack.callback(_end, process)

        try:
            for process, connection in zip(processes.values(), readiness, strict=True):
                await_greeting(process, connection)
        except (EOFError, OSError):
            raise MemdetError(_explain_deaths(processes) or "A rank ended before it could start.") from None
        try:
            yield
        except LostContactError as error:
            raise LostContactError(_explain_deaths(processes) or str(error)) from None
        for process in processes.values():
            process.join(EXIT_WAIT_SECONDS)


def _end(process: BaseProcess) -> None:
    process.kill()  # only the main rank writes, so nothing is lost
    process.join()


def _explain_deaths(processes: Mapping[int, BaseProcess]) -> str | None:
    for rank, process in processes.items():
        process.join(EXIT_WAIT_SECONDS)
        if process.exitcode == NO_MAIN_GUARD:
            return (
                "The other ranks start by importing your script, which then tried to train again. "
                'Put its work under `if __name__ == "__main__":`.'
            )
        if process.exitcode:
            paging = ""
            if sys.platform == "win32":
                paging = f" (error {PAGING_FILE_TOO_SMALL}: enlarge the paging file)"
            return (
                f"Rank {rank} died with status {process.exitcode}. If it printed no error, the usual cause is too "
                f"little RAM{paging}. --resume goes on from the last checkpoint."
            )
    return None


def _serve(
    comm: Communicator,
    rendezvous: Rendezvous,
    readiness: Any,
    work: bytes,
    datasets: dict[str, bytes | None],
    classes: list[dict[str, bytes]],
    dtype: torch.dtype,
) -> None:
    """The main function of a rank that `_other_ranks` has started."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_default_dtype(dtype)
    _unpack_datasets(datasets)
    _unpack_classes(classes)
    function = pickle.loads(work)
    readiness.send(True)
    try:
        _take_part(function, comm, rendezvous)
    except (LostContactError, KeyboardInterrupt):
        pass
    except MemdetError as error:
        if not hasattr(error, "failed_rank"):  # otherwise the parent has it too, and reports it once
            sys.exit(f"memdet: {error}")


def _packed_datasets() -> dict[str, bytes | None]:
    """Pickle each registered dataset for the other ranks. One that cannot be pickled gets None."""
    packed: dict[str, bytes | None] = dict.fromkeys(registrations())
    for name, registration in registrations().items():
        with suppress(*UNPICKLABLE):
            packed[name] = pickle.dumps(registration)
    return packed


def _unpack_datasets(packed: Mapping[str, bytes | None]) -> None:
    """Register the main rank's datasets in this process.

    One that could not be sent is an error only if the run uses it, and importing the script did not register it.
    """
    for name, pickled in packed.items():
        registrations().setdefault(name, Registration(partial(_refuse_dataset, name)))
        with suppress(AttributeError, ImportError):  # such as a function of a notebook
            if pickled:
                registrations()[name] = pickle.loads(pickled)


def _packed_classes() -> list[dict[str, bytes]]:
    """Pickle the registered models and backbones. Those of a --register file fail, but each rank runs that itself."""
    packed = []
    for registry in (MODELS, BACKBONES):
        entries = {}
        for name, entry in registry.entries.items():
            with suppress(*UNPICKLABLE):
                entries[name] = pickle.dumps(entry)
        packed.append(entries)
    return packed


def _unpack_classes(packed: list[dict[str, bytes]]) -> None:
    for registry, entries in zip((MODELS, BACKBONES), packed, strict=True):
        for name, pickled in entries.items():
            with suppress(AttributeError, ImportError):  # such as a class of a notebook
                registry.entries[name] = pickle.loads(pickled)


def _refuse_dataset(name: str) -> NoReturn:
    raise DataError(
        f"The function of dataset '{name}' cannot be sent to the other ranks. Define it at the top of an importable "
        "module, or register the dataset by its path."
    )
