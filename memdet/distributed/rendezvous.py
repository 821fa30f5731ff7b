"""Where the ranks meet, and the process group that they form."""

import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from memdet.distributed.comm import Communicator, explain
from memdet.errors import ConfigError, MemdetError

PATIENCE = timedelta(minutes=30)  # the others wait while the main rank downloads weights, saves or scores
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rendezvous:
    url: str | None = None
    file: str | None = None  # in place of a URL, when all ranks are on this machine


@contextmanager
def rendezvous_at(dist_url: str, num_machines: int) -> Iterator[Rendezvous]:
    """On one machine `auto` is a temporary file: it needs no free port, nor libuv, which Windows builds lack."""
    if dist_url != "auto":
        if not re.fullmatch(r"tcp://.+:\d{1,5}|file://.+", str(dist_url)):
            raise ConfigError(f"--dist-url is {dist_url!r}, but takes auto, tcp://HOST:PORT or file://PATH.")
        yield Rendezvous(dist_url)
        return
    if num_machines > 1:
        raise ConfigError("Several machines need --dist-url tcp://HOST:PORT, where HOST is the machine of rank 0.")
    parent = tempfile.gettempdir()
    if sys.platform == "win32" and not parent.isascii():  # the store opens its file through the ANSI code page
        parent = os.environ.get("PUBLIC", parent)
    with tempfile.TemporaryDirectory(prefix="memdet-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Rendezvous(file=os.path.join(folder, "store"))


@contextmanager
def joined(comm: Communicator, rendezvous: Rendezvous) -> Iterator[Communicator]:
    """Wait for all ranks. Small messages always go by gloo, which notices a dead rank at once."""
    if not dist.is_available():
        raise MemdetError("This build of PyTorch has no torch.distributed, so it trains on one GPU only.")
    if dist.is_initialized():
        raise ConfigError("memdet.train makes its own process group, and this process has one already.")
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    if comm.local_rank == 0 and comm.world_size > comm.local_size:
        logger.warning("Waiting for the other machines at %s.", rendezvous.url)
    try:
        place: dict[str, Any] = {"init_method": rendezvous.url}
        if rendezvous.file:
            place = {"store": dist.FileStore(rendezvous.file, comm.world_size)}
        with _on_loopback(comm.world_size == comm.local_size):
            dist.init_process_group(backend, rank=comm.rank, world_size=comm.world_size, timeout=PATIENCE, **place)
    except (RuntimeError, ValueError) as error:
        cause = explain(error)
        raise MemdetError(f"Rank {comm.rank} could not join at {rendezvous.url or rendezvous.file}: {cause}") from error
    try:
        yield replace(comm, has_nccl=has_nccl)
    finally:
        dist.destroy_process_group()


@contextmanager
def _on_loopback(wanted: bool) -> Iterator[None]:
    """Keep gloo on the loopback interface for this block.

    Left alone, it listens on the address of the machine's name, which may not resolve and is open to others.
    """
    names = []
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            names.append(name)
    if not wanted or not names or INTERFACE_VARIABLE in os.environ:
        yield
        return
    os.environ[INTERFACE_VARIABLE] = names[0]
    try:
        yield
    finally:
        del os.environ[INTERFACE_VARIABLE]
