"""The RAM that this process may use: the machine's, within the limits of its container or job."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")  # lists the control groups of this process, with which Linux limits it
MOUNT = Path("/sys/fs/cgroup")
CACHES = ("active_file", "inactive_file", "slab_reclaimable")  # count as used, but the kernel drops them for room


@dataclass(frozen=True)
class Ram:
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class _CgroupFiles:
    """The names that one version of control groups has for its figures."""

    limits: tuple[str, ...]
    usage: str
    counter_prefix: str  # in memory.stat


# By the controller that a line of MEMBERSHIP names. Version 2 names none.
CGROUP_FILES = {
    # Past memory.high the kernel kills nothing, but slows the process to a crawl.
    "": _CgroupFiles(("memory.max", "memory.high"), "memory.current", ""),
    "memory": _CgroupFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def usable_ram() -> Ram:
    """Return the total and the free RAM, under the tightest limit.

    psutil reports the whole machine even in a container, where the kernel kills a process that passes the limit.
    """
    machine = psutil.virtual_memory()
    bounds = [Ram(machine.total, machine.available), *_cgroup_limits()]
    return Ram(min(ram.total_bytes for ram in bounds), min(ram.free_bytes for ram in bounds))


def _cgroup_limits() -> Iterator[Ram]:
    with suppress(OSError, ValueError):  # only Linux has control groups
        for line in MEMBERSHIP.read_text(encoding="utf-8", errors="surrogateescape").splitlines():
            _, controller, name = line.split(":", 2)
            if controller in CGROUP_FILES:
                yield from _limits_on(PurePosixPath(name.lstrip("/")), controller)


def _limits_on(group: PurePosixPath, controller: str) -> Iterator[Ram]:
    """A group is bound by those above it. A container may see its own group as the root, under any name."""
    files = CGROUP_FILES[controller]
    for level in (group, *group.parents):
        for limit_file in files.limits:
            with suppress(OSError, ValueError):  # it is out of sight, or its limit is "max"
                yield _limit_of(MOUNT / controller / level, limit_file, files)


def _limit_of(folder: Path, limit_file: str, files: _CgroupFiles) -> Ram:
    limit_bytes = int((folder / limit_file).read_bytes())
    used_bytes = int((folder / files.usage).read_bytes())
    counters: dict[str, int] = {}
    with suppress(FileNotFoundError):  # gVisor has none
        lines = (folder / "memory.stat").read_text(encoding="ascii").splitlines()
        counters = {name: int(size) for name, size in map(str.split, lines)}
    # Version 1 gives the limit of the parents that are out of sight.
    limit_bytes = min(limit_bytes, counters.get("hierarchical_memory_limit", limit_bytes))
    cached_bytes = sum(counters.get(files.counter_prefix + name, 0) for name in CACHES)
    held_bytes = max(used_bytes - cached_bytes, 0)
    return Ram(limit_bytes, max(limit_bytes - held_bytes, 0))
