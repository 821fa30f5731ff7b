"""Real processes on gloo, on the loopback interface. In float64, any split gives the weights of one process."""

import json
import multiprocessing
import os
import signal
import socket
from dataclasses import replace
from functools import partial

import psutil
import pytest
import tiny
import torch
from run_checks import before_call, float64, killed_at, metrics, output_of, python, wait_for, weights

import memdet
from memdet.api import setup
from memdet.api.ranks import open_same_job
from memdet.cli import main
from memdet.config.selection import Selection
from memdet.devices import choose_device
from memdet.distributed.comm import ALONE, Communicator
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError, DataError, MemdetError
from memdet.jobs import preset
from memdet.jobs.resolve import resolve

RECIPE = {
    "dataloader.train.total_batch_size": 5,
    "optimizer.lr": 1e-3,
    "train.log_period": 1,
    "train.checkpointer.period": 1,
    "train.ema.enabled": True,
    "train.ema.device": "cpu",
}
SHARDED = {"train.shard_optimizer": True}
MEASURED = {"train.memory_limit": "1GiB", "train.checkpointing": 0, "train.optimizer_state": "fp32"}
SCRIPT = """
import json, sys, torch, memdet
torch.set_default_dtype(torch.float64)
if __name__ == "__main__":
    print("SCORES", json.dumps(memdet.train(**json.loads(sys.argv[1])).scores))
"""

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.scenes(tmp_path_factory.mktemp("scenes"), train=7, val=3)


@pytest.fixture(scope="module")
def selection(data):
    return lambda folder, overrides=None, kind="vitdet", **flags: (
        tiny.selection(kind, str(data), folder, RECIPE | {"model.max_detections": 10} | (overrides or {})) | flags
    )


@pytest.fixture(scope="module")
def alone(selection, tmp_path_factory, no_report):
    with float64():
        return memdet.train(**selection(tmp_path_factory.mktemp("alone")))


@pytest.fixture
def script(tmp_path, monkeypatch):
    loopback = next(name for name, found in psutil.net_if_addrs().items() if "127.0.0.1" in [a.address for a in found])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    return tmp_path / "script.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_run(folder, expected):
    torch.testing.assert_close(weights(folder), weights(expected), rtol=1e-7, atol=1e-9)
    for found, line in zip(metrics(folder), metrics(expected), strict=True):
        costs = ("time", "data_time", "micro_batch_size")
        shared = {name: value for name, value in line.items() if value is not None and name not in costs}
        assert {name: found[name] for name in shared} == pytest.approx(shared, rel=1e-7)


def test_two_ranks_of_which_one_runs_out_of_memory_give_the_run_of_one(selection, alone, data, tmp_path, monkeypatch):
    """Five images a step, and the state goes from one process into two shards and back."""
    real_fit, real_score, scored = setup.fit, preset.score, []
    memdet.register_dataset("registered in Python", data)
    memdet.register_dataset("unused, and unable to travel", lambda: [])
    run = partial(selection, tmp_path, data="registered in Python")

    def score(records, classes, predictions, **options):
        scored.append([prediction.boxes for prediction in predictions])
        return real_score(records, classes, predictions, **options)

    monkeypatch.setattr(preset, "score", score)
    with float64():
        with killed_at(TrainStep, "update", 2):
            memdet.train(**run(MEASURED, micro_batch=1))
        limit_bytes = int(1.2 * metrics(tmp_path)[0]["peak_memory_bytes"])
        with monkeypatch.context() as patch, pytest.raises(SystemExit):  # this process is rank 0
            patch.setattr(setup, "fit", lambda *arguments: replace(real_fit(*arguments), limit_bytes=limit_bytes))
            with before_call(TrainStep, "update", 2, partial(signal.raise_signal, signal.SIGTERM)):
                memdet.train(**run(SHARDED | {"train.eval_period": 2}), resume=True, num_gpus=2)
        assert not multiprocessing.active_children()
        memdet.train(**run(), resume=True)
        with killed_at(TrainStep, "update", 3):
            memdet.train(**selection(tmp_path / "c", {"train.eval_period": 2}))

    torch.testing.assert_close(weights(tmp_path), weights(alone), rtol=1e-7, atol=1e-9)
    steps = [[line for line in metrics(folder) if "lr" in line] for folder in (tmp_path, alone)]
    assert [line["total_loss"] for line in steps[0]] == pytest.approx([line["total_loss"] for line in steps[1]])
    assert steps[0][2]["micro_batch_size_rank0"] < steps[0][2]["micro_batch_size_rank1"] == 3
    assert "Rank 0: Memory ran out" in (tmp_path / "log.txt").read_text(encoding="utf-8")
    assert len(scored[0]) == 3 and all(len(boxes) for boxes in scored[0])
    torch.testing.assert_close(scored[0], scored[-1])


def test_the_plan_knows_the_shards_and_each_gpus_share_of_the_batch(selection, tmp_path):
    limit = {"train.memory_limit": "1GiB"}
    one, two = (
        memdet.plan(**selection(tmp_path, limit)),
        memdet.plan(**selection(tmp_path, limit | SHARDED), num_gpus=2),
    )
    assert (one.micro_batch_size, two.micro_batch_size) == (5, 3)
    assert two.breakdown["optimizer"] == pytest.approx(one.breakdown["optimizer"] / 2, rel=0.01)
    assert two.breakdown["gradients"] == one.breakdown["gradients"]


def test_each_rank_takes_its_own_card(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr("memdet.devices.diagnose", lambda: None)
    assert [choose_device("auto", 1, 2)] == current == [torch.device("cuda", 1)]
    with pytest.raises(ConfigError, match="PyTorch finds 2"):
        choose_device("auto", 0, 3)
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        choose_device("cuda:1", 0, 2)


def test_nccl_has_taken_its_buffers_before_the_plan_asks_what_is_free(selection, tmp_path, monkeypatch):
    reduced = []

    def fit(*_):
        raise MemdetError(f"planned after {len(reduced)} messages")

    monkeypatch.setattr(Communicator, "all_reduce", lambda _, tensors: reduced.extend(tensors))
    monkeypatch.setattr(setup, "fit", fit)
    with pytest.raises(MemdetError, match="planned after 2 messages"):
        memdet.train(**selection(tmp_path, {}))


def test_8_bit_state_that_only_one_rank_asks_for_is_refused(selection, tmp_path, monkeypatch):
    described = []  # by the other rank, and then by this one

    def all_gather(_, value):
        if not (isinstance(value, dict) and "the recipe" in value):
            return [value]
        described.append(value)
        return described

    def build_job(state):
        return open_same_job(resolve(Selection(**selection(tmp_path, {"train.optimizer_state": state}))), ALONE)

    monkeypatch.setattr(Communicator, "all_gather", all_gather)
    build_job("8bit")
    with pytest.raises(ConfigError, match="Ranks 0 and 1 differ in whether the optimizer's state has 8 bits"):
        build_job("auto")


def test_one_gpu_makes_no_process_group(selection, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.distributed, "init_process_group")
    assert "bbox/AP" in memdet.train(**selection(tmp_path, {"train.max_iter": 1}), num_gpus=1).scores


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--num-gpus", "0"], "at least 1"),
        (["--num-machines", "2"], "--dist-url tcp://"),
        (["--machine-rank", "1"], "must lie from 0 to 0"),
        (["--num-gpus", "2", "--dist-url", "127.0.0.1"], "takes auto"),
    ],
)
def test_bad_flags_are_refused(words, message, capsys):
    assert main(["train", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_two_launchers_that_share_no_folder_give_the_run_of_one(selection, alone, script, tmp_path):
    flags = {"num_machines": 2, "dist_url": f"tcp://127.0.0.1:{free_port()}", "resume": True}
    with float64():
        with killed_at(TrainStep, "update", 2):
            memdet.train(**selection(tmp_path / "run"))
        with python(script, json.dumps(selection(tmp_path / "elsewhere", **flags, machine_rank=1))) as second:
            first = memdet.train(**selection(tmp_path / "run", **flags))
            assert json.loads(output_of(second).partition("SCORES")[2].splitlines()[0]) == first.scores
    assert_same_run(first, alone)
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "batch", "tile"), [("yolos", 1, None), ("rfdetr", 3, None), ("detr", 3, 48)])
def test_torchrun_with_an_idle_or_less_busy_rank_gives_the_run_of_one(selection, script, tmp_path, kind, batch, tile):
    recipe = SHARDED | {"dataloader.train.total_batch_size": batch, "train.tile_size": tile}
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    arguments = json.dumps(selection(tmp_path / "run", recipe, kind))
    with python("-m", "torch.distributed.run", *flags, script, arguments) as launcher, float64():
        alone = memdet.train(**selection(tmp_path / "alone", recipe, kind))
        assert output_of(launcher).count("Done.") == 1
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_with_a_message(selection, tmp_path):
    """Until then, it is an idle rank with a scaler and a shard of 8-bit state."""
    recipe = {"dataloader.train.total_batch_size": 1, "train.amp.dtype": "fp16", "train.optimizer_state": "8bit"}
    recipe |= SHARDED | {"train.image_size": 32}
    with (
        before_call(TrainStep, "accumulate", 3, lambda: multiprocessing.active_children()[0].kill()),
        pytest.raises(MemdetError, match=r"Rank 1 died.*--resume"),
    ):
        memdet.train(**selection(tmp_path, recipe), num_gpus=2)
    assert not torch.distributed.is_initialized()
    memdet.train(**selection(tmp_path, recipe), resume=True)
    assert [line["iteration"] for line in metrics(tmp_path) if "lr" in line] == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_dataset_that_cannot_reach_the_other_ranks_is_named(selection, data, tmp_path):
    dataset = memdet.load_dataset(data)
    memdet.register_dataset("a closure", lambda: dataset.splits, classes=dataset.classes)
    with pytest.raises(DataError, match="'a closure' cannot be sent to the other ranks"):
        memdet.train(**selection(tmp_path / "run", data="a closure"), num_gpus=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_script_with_no_main_guard_is_told_so(selection, script, tmp_path):
    script.write_text(SCRIPT.replace('__name__ == "__main__"', "True"), encoding="utf-8")
    with python(script, json.dumps(selection(tmp_path / "run", num_gpus=2))) as process:
        assert "Put its work under" in output_of(process, status=1)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="signals a process group")
def test_ctrl_c_on_several_ranks_with_workers_saves_once_and_leaves_no_process(selection, tmp_path):
    recipe = {"train.max_iter": 10**4, "train.checkpointer.period": 0, "dataloader.train.num_workers": 1}
    words = tiny.command_line(selection(tmp_path, recipe, num_gpus=2))
    with python("-m", "memdet", *words, start_new_session=True) as process:
        wait_for(tmp_path / "metrics.json", process)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        printed = output_of(process, status=130)
    assert printed.count("Stopped.") == 1 and "Traceback" not in printed
    assert [path.name for path in tmp_path.glob("checkpoint_*")] == [f"checkpoint_{len(metrics(tmp_path)):07d}.pt"]
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs(family, timeout=5)[1])
