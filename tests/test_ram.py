"""The RAM limits of containers and jobs, on files as the kernel writes them."""

from types import SimpleNamespace

import psutil
import pytest

import memdet
from memdet import ram
from memdet.data.loading.workers import choose_workers
from memdet.planner.host import ram_for_state_bytes
from memdet.ram import Ram, usable_ram
from memdet.units import GIB

MACHINE = Ram(64 * GIB, 40 * GIB)


def v2(limit, used, cached=0):
    return {
        "memory.max": limit if limit == "max" else limit * GIB,
        "memory.current": used * GIB,
        "memory.stat": f"anon 4096\nfile 8192\ninactive_file {cached * GIB // 4}\nactive_file {3 * cached * GIB // 4}",
    }


def v1(limit, used, cached=0):
    return {
        "memory.limit_in_bytes": 9223372036854771712 if limit == "max" else limit * GIB,
        "memory.usage_in_bytes": used * GIB,
        "memory.stat": f"inactive_file 0\nactive_file 0\ntotal_inactive_file {cached * GIB}\ntotal_active_file 0",
    }


@pytest.fixture
def enter(tmp_path, monkeypatch):
    machine = SimpleNamespace(total=MACHINE.total_bytes, available=MACHINE.free_bytes)
    monkeypatch.setattr("psutil.virtual_memory", lambda: machine)
    monkeypatch.setattr(ram, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(ram, "MOUNT", tmp_path / "mount")

    def write(membership, groups):
        if membership is not None:
            ram.MEMBERSHIP.write_text(f"{membership}\n", encoding="utf-8")
        for name, files in groups.items():
            (ram.MOUNT / name).mkdir(parents=True, exist_ok=True)
            for file, content in files.items():
                (ram.MOUNT / name / file).write_text(f"{content}\n", encoding="utf-8")

    return write


CASES = {
    "no cgroups": (None, {}, (64, 40)),
    "a desktop": ("0::/user.slice/a.scope", {"user.slice": v2("max", 9), "user.slice/a.scope": v2("max", 1)}, (64, 40)),
    "docker": ("0::/", {"": v2(8, 3)}, (8, 5)),
    "a lower memory.high": ("0::/", {"": v2(8, 3) | {"memory.high": 6 * GIB}}, (6, 3)),
    "memory.high alone": ("0::/a", {"a": v2("max", 3) | {"memory.high": 6 * GIB}}, (6, 3)),
    "a higher memory.high": ("0::/", {"": v2(8, 3) | {"memory.high": 9 * GIB}}, (8, 5)),
    "no memory.high": ("0::/", {"": v2(8, 3) | {"memory.high": "max"}}, (8, 5)),
    "cached files are free": ("0::/", {"": v2(8, 8, cached=6)}, (8, 6)),
    "just over the limit": ("0::/", {"": v2(8, 9)}, (8, 0)),
    "a limit beyond the machine": ("0::/", {"": v2(128, 1)}, (64, 40)),
    "a busy machine": ("0::/", {"": v2(56, 1)}, (56, 40)),
    "a slurm job above its step": ("0::/job_7/step_0", {"job_7": v2(16, 6), "job_7/step_0": v2("max", 1)}, (16, 10)),
    "a fuller parent": ("0::/pod/app", {"pod": v2(16, 14), "pod/app": v2(8, 1)}, (8, 2)),
    "v1, unlimited": ("4:memory:/\n1:cpu,cpuacct:/", {"memory": v1("max", 9)}, (64, 40)),
    "v1, the container is the root": ("4:memory:/docker/5f3a\n0::/", {"memory": v1(8, 7, cached=4)}, (8, 5)),
    "v1, a slurm job": ("4:memory:/slurm/job_7", {"memory": v1("max", 30), "memory/slurm/job_7": v1(16, 6)}, (16, 10)),
    "v1, an unseen parent": (
        "4:memory:/ecs/task/5f3a",
        {"memory": v1("max", 3) | {"memory.stat": f"hierarchical_memory_limit {8 * GIB}"}},
        (8, 5),
    ),
    "gvisor": ("4:memory:/", {"memory": {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": GIB}}, (8, 7)),
    "cached inodes are free": ("0::/", {"": v2(8, 7) | {"memory.stat": f"slab_reclaimable {4 * GIB}"}}, (8, 5)),
    "counters that lag": ("0::/", {"": v2(8, 1, cached=2)}, (8, 8)),
    "a colon in the name": ("0::/a.slice:cri:5f3a", {"": v2(8, 3)}, (8, 5)),
}


@pytest.mark.parametrize(("membership", "groups", "gib"), CASES.values(), ids=CASES)
def test_the_tightest_limit_holds(enter, membership, groups, gib):
    enter(membership, groups)
    assert usable_ram() == Ram(gib[0] * GIB, gib[1] * GIB)


def test_state_and_workers_keep_within_a_container(enter, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    assert (ram_for_state_bytes(), choose_workers()) == (60 * GIB, 8)
    enter("0::/", {"": v2(6, 2)})
    assert (ram_for_state_bytes(), choose_workers()) == (2 * GIB, 2)


def test_a_cpu_plan_has_what_the_container_leaves(enter):
    enter("0::/", {"": v2(6, 2)})
    assert memdet.plan(preset="demo", overrides={"train.device": "cpu"}).budget_bytes == 4 * GIB


@pytest.mark.windows
def test_this_machine_has_some_of_its_ram_free():
    usable = usable_ram()
    assert 0 < usable.free_bytes <= usable.total_bytes <= psutil.virtual_memory().total
