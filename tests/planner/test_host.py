"""The host's RAM, disk and transfers, against real runs and arithmetic."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from run_checks import float64, weights

import memdet
from memdet.config.selection import Selection
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.engine.transfers import Transfers
from memdet.execution import DeviceProfile, MemorySettings
from memdet.jobs.preset import PresetJob
from memdet.jobs.resolve import resolve
from memdet.planner.host import RAM_RESERVE_BYTES, Host
from memdet.units import GIB

WIDE = {"model.width": 192, "train.image_size": 32, "train.ema.enabled": False, "dataloader.train.num_workers": 0}
LEAN = {"train.checkpointing": "full", "train.micro_batch_size": 1, "train.memory_limit": GIB}


def plan(overrides, **flags):
    return memdet.plan(**tiny.selection("yolos", None, "unused", WIDE | overrides, batch_size=2, **flags))


def test_auto_takes_the_host_and_ends_on_the_weights_of_fp32(tmp_path, no_report):
    data, recipe = tiny.scenes(tmp_path / "data", val=1), WIDE | {"train.max_iter": 2, "optimizer.lr": 1e-3}

    def selection(name, overrides):
        return tiny.selection("yolos", data, tmp_path / name, recipe | overrides, batch_size=2)

    with float64():
        exact = memdet.train(**selection("fp32", {}))
        size_bytes = sum(tensor.nbytes for tensor in weights(exact).values())
        squeezed = selection("host", {"train.memory_limit": int(3.5 * size_bytes)})  # fp32 state needs 4
        planned, run = memdet.plan(**squeezed), memdet.train(**squeezed)
    log = (run.folder / "log.txt").read_text(encoding="utf-8")
    assert "with host optimizer state" in log and "of state is kept in RAM" in log and "ran out" not in log
    torch.testing.assert_close(weights(run), weights(exact), rtol=1e-7, atol=1e-9)
    on_disk = sum(path.stat().st_size for path in run.folder.iterdir() if path.suffix in (".pt", ".safetensors"))
    assert 0.98 * on_disk < planned.disk_bytes < 3 * on_disk


@pytest.mark.slow
def test_8_bits_are_advised_and_not_taken_if_the_installed_ram_is_too_small_as_well(monkeypatch):
    fp32 = plan(LEAN)
    size_bytes, limit = fp32.breakdown["weights"], {"train.memory_limit": fp32.peak_reserved_bytes - 1}

    def with_ram(weights_worth, overrides):
        ram = SimpleNamespace(total=RAM_RESERVE_BYTES + int(weights_worth * size_bytes), available=0)
        monkeypatch.setattr("psutil.virtual_memory", lambda: ram)
        return plan(overrides)

    assert with_ram(2.1, limit).optimizer_state == "host"
    for refused in with_ram(1.9, limit), with_ram(2.1, limit | {"train.ema.enabled": True}):
        assert (refused.fits, refused.optimizer_state) == (False, "fp32")
        assert refused.options[0].startswith("train.optimizer_state=8bit, which changes the updates")
    assert with_ram(1.9, limit | {"train.optimizer_state": "8bit"}).fits
    tight = {"train.memory_limit": plan(LEAN | {"train.offload_gradients": True}).peak_reserved_bytes}
    assert with_ram(3.1, tight).offload_gradients
    refused = with_ram(2.1, tight)
    assert not refused.fits and any(
        "host on a machine or in a container with 4.0" in option for option in refused.options
    )


def test_ram_and_disk_count_what_has_left_the_card():
    fp32, host = (plan(LEAN | {"train.offload_gradients": moved}, gpu=12) for moved in (False, True))
    size_bytes = fp32.breakdown["weights"]
    assert host.disk_bytes == pytest.approx(fp32.disk_bytes, rel=0.01)
    assert (fp32.host_state_bytes, fp32.transfer_bytes) == (0, 0)
    assert host.host_state_bytes == pytest.approx(3 * size_bytes, rel=0.01)
    assert host.host_ram_bytes >= 4.95 * size_bytes  # on resuming, beside the checkpoint's moments
    sharded = plan(LEAN | {"train.offload_gradients": True, "train.shard_optimizer": True}, gpu=12, num_gpus=2)
    assert sharded.host_state_bytes == pytest.approx((2 + 2 * 1) * size_bytes, rel=0.01)


def test_the_plan_gives_the_price_of_what_windows_does_not_pin(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * GIB, available=12 * GIB))
    job = PresetJob(resolve(Selection(**tiny.selection("yolos", None, "unused", WIDE, batch_size=8))))
    model = torch.nn.Linear(2**15, 20 * 2**10, bias=False, device="meta")  # 2.5 GiB, and so 7.5 on the host
    linux, windows = (
        Host(job, model, MemorySettings(1, 0, "host", True), system=name) for name in ("linux", "windows")
    )
    assert (linux.pageable_bytes, linux.waiting_seconds) == (0, 0)
    # A quarter of the RAM holds the gradients and 1.5 GiB of the moments. The other 3.5 GiB cross twice.
    assert (windows.pageable_bytes, windows.waiting_seconds) == (3.5 * GIB, round(7 * GIB / 11e9, 2))

    monkeypatch.setattr("memdet.planner.host.pinnable_bytes", lambda _: 0)
    planned = plan(LEAN | {"train.offload_gradients": True}, gpu=12)
    assert planned.pageable_bytes == planned.host_state_bytes > 0
    assert "more than this machine pins, and for that the card waits at least" in planned.transfers


@pytest.mark.parametrize("gradients", [False, True])
def test_the_transfers_are_those_of_a_real_step(gradients, monkeypatch):
    job = PresetJob(resolve(Selection(**tiny.selection("yolos", None, "unused", WIDE, batch_size=3))))
    model, memory, submit, copied = (
        job.build_model(),
        MemorySettings(1, 0, "host", gradients),
        Transfers.submit,
        [],
    )

    def counting(transfers, inputs, work, **rest):
        def counted(copies):
            pairs = list(work(copies))
            copied.extend([*inputs, *(on_host for on_host, _ in pairs)])
            return pairs

        submit(transfers, inputs, counted, **rest)

    monkeypatch.setattr(Transfers, "submit", counting)
    optimizer = build_optimizer(job.config.optimizer, model, "host", offload_gradients=gradients)
    train_step, samples = TrainStep.of(model, optimizer, DeviceProfile()), job.worst_samples(3)
    train_step.accumulate(samples, model.normalisers(samples), memory)
    train_step.update()
    assert Host(job, model, memory).transfer_bytes == pytest.approx(sum(each.nbytes for each in copied), rel=0.01)
