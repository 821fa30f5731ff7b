import multiprocessing
import os
import random
import signal
import subprocess
import sys
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from label_files import TRIANGLE, Scene, write, write_coco

import memdet
from memdet.data.loading import workers
from memdet.data.loading.loader import choose_workers, train_batches
from memdet.data.loading.sampling import deal
from memdet.data.transforms import ScaleJitter
from memdet.errors import DataError, MemdetError
from memdet.ram import Ram

SCENES = [Scene(str(number), objects=[("cat", [4, 6, 20, 18], TRIANGLE)] * number) for number in range(6)]
CONTEXTS = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return memdet.load_dataset(write_coco(tmp_path_factory.mktemp("set"), SCENES)).splits["train"]


def batches(records, **options):
    return train_batches(records, ScaleJitter(32, 0.5), **{"total_batch_size": 4, "seed": 3, "masks": True} | options)


def fingerprint(sample):
    masks = tuple(crop and (crop.left, crop.top, crop.pixels.tobytes()) for crop in sample.instances.masks or ())
    return sample.seed, sample.file_name, sample.image.numpy().tobytes(), str(sample.instances.boxes), masks


def steps(records, count=3, **options):
    with closing(batches(records, **options)) as stream:
        return [list(map(fingerprint, batch)) for batch in islice(stream, count)]


def test_each_epoch_has_every_image_once_in_a_new_order(records):
    names = [sample[1] for step in steps(records) for sample in step]
    assert sorted(names[:6]) == sorted(names[6:]) == records.file_names
    assert names[:6] != names[6:]
    assert len({sample[0] for seed in (3, 4) for step in steps(records, seed=seed) for sample in step}) == 24


@pytest.mark.windows
@pytest.mark.parametrize("context", CONTEXTS)
def test_samples_do_not_depend_on_workers_or_the_first_step(records, context):
    before = multiprocessing.active_children()
    assert steps(records, 2, start_step=1, num_workers=2, multiprocessing_context=context) == steps(records)[1:]
    assert multiprocessing.active_children() == before


@pytest.mark.parametrize("world_size", [2, 5])
def test_ranks_share_out_the_same_samples(records, world_size):
    shares = [steps(records, rank=rank, world_size=world_size, num_workers=rank == 4) for rank in range(world_size)]
    for step, expected in enumerate(steps(records)):
        assert sorted(sample for share in shares for sample in share[step]) == sorted(expected)


def test_dealing_evens_the_cost():
    assert deal([1, 1, 1, 3], 2) == [[3], [0, 1, 2]]


def test_global_random_state_is_left_alone(records):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    steps(records, num_workers=1)
    assert state() == before


def test_workers_load_one_step_ahead_and_no_more(records):
    asked = []

    class Counting(list):
        def __getitem__(self, index):
            asked.append(index)
            return super().__getitem__(index)

    steps(Counting(records), 2, num_workers=2)
    assert len(asked) == 3 * 4


@pytest.mark.windows
@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_image_that_fails_is_named_in_one_line(records, num_workers):
    with pytest.raises(DataError, match=r"^gone\.png: there is no such file\. .*skip_bad_images=True.*$"):
        steps([records[1] | {"file_name": "gone.png"}], num_workers=num_workers)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_worker_outlives_ctrl_c_and_its_death_is_explained(records):
    before = set(multiprocessing.active_children())
    with closing(batches(records, num_workers=1)) as stream:
        next(stream)
        [worker] = set(multiprocessing.active_children()) - before
        os.kill(worker.pid, signal.SIGINT)
        assert len(list(islice(stream, 3))) == 3
        worker.kill()
        with pytest.raises(MemdetError, match=r"status -9.*RAM.*num_workers"):
            list(islice(stream, 3))


def run_script(folder, text):
    environment = os.environ | {"PYTHONPATH": str(Path(memdet.__file__).parents[1])}
    command = [sys.executable, str(write(folder / "script.py", text))]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, env=environment)


@pytest.mark.windows
def test_a_missing_main_guard_gets_one_message(tmp_path):
    script = "from memdet.data.loading.workers import WorkerPool\nWorkerPool(abs, 2, 'spawn').submit(-1).result()"
    errors = run_script(tmp_path, script).stderr
    assert errors.count('`if __name__ == "__main__":`') == 1
    assert "bootstrapping" not in errors


@pytest.mark.windows
@pytest.mark.parametrize("context", CONTEXTS)
def test_workers_need_no_torch_and_end_with_their_parent(tmp_path, context):
    script = f"""
import multiprocessing, os, sys
from memdet.data.loading.loader import WorkerPool
if __name__ == "__main__":
    pool = WorkerPool(abs, 2, "{context}")
    pool.submit(-1).result()
    print("torch" in sys.modules, *(child.pid for child in multiprocessing.active_children()), flush=True)
    os._exit(0)
"""
    has_torch, *pids = run_script(tmp_path, script).stdout.split()  # returns once the workers let go of the pipe
    assert (has_torch, len(pids)) == ("False", 2)
    for pid in map(int, pids):
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE or psutil.Process(pid).wait(10) in (0, None)


def test_windows_error_1455_gets_one_message(records):
    error = OSError("The paging file is too small for this operation to complete")
    error.winerror = 1455
    context = Mock(Pipe=multiprocessing.Pipe, **{"Process.return_value.start.side_effect": error})
    with pytest.raises(MemdetError, match=r"1455.*num_workers"):
        steps(records, num_workers=2, multiprocessing_context=context)


@pytest.mark.parametrize(
    ("device", "ranks", "free_gib", "expected"),
    [("cpu", 1, 64, 0), ("cuda", 1, 64, 8), ("cuda", 4, 64, 2), ("cuda", 1, 6, 3), ("cuda", 1, 1, 0)],
)
def test_workers_are_chosen_from_cores_and_free_ram(monkeypatch, device, ranks, free_gib, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(workers, "usable_ram", lambda: Ram(128 << 30, free_gib << 30))
    assert choose_workers(device, ranks) == expected
