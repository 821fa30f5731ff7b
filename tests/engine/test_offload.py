"""Optimizer state and gradients on the host give the updates of `fp32`."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import tiny
import torch
from run_checks import before_call, float64, killed_at, metrics, weights

import memdet
from memdet.config import load_preset
from memdet.engine import host_gradients, host_memory, offload, transfers
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.errors import ConfigError
from memdet.execution import DeviceProfile, MemorySettings

SAMPLES = [tiny.sample(objects, seed=seed) for seed, objects in enumerate((0, 1, 5))]
MOMENTS = {"train.optimizer_state": "host", "train.offload_gradients": False}
GRADIENTS = {"train.optimizer_state": "host", "train.offload_gradients": True}
RECIPE = {
    "train.max_iter": 4,
    "train.checkpointer.period": 1,
    "train.log_period": 1,
    "train.ema.enabled": True,
    "train.freeze_blocks": 1,
    "train.clip_grad_norm": 0.1,
    "train.micro_batch_size": 1,
    "dataloader.train.total_batch_size": 2,
    "optimizer.lr": 1e-3,
}

pytestmark = pytest.mark.usefixtures("no_report")


def steps_of(model, state, gradients=False, precision="fp32", **optimizer):
    config = load_preset("vitdet_b").optimizer
    config.update(lr=1e-2, **optimizer)
    built = build_optimizer(config, model, state, offload_gradients=gradients)
    return TrainStep.of(model, built, DeviceProfile(precision=precision), 0.5)


def take_step(train_step, samples, micro_batch=1):
    train_step.accumulate(samples, train_step.model.normalisers(SAMPLES), MemorySettings(micro_batch, 1))
    return train_step.update().item()


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(("kind", "amsgrad"), [("cascade", False), ("yolos", True), ("rfdetr", False), ("detr", False)])
def test_the_weights_equal_those_of_fp32_state(kind, amsgrad, gradients):
    plain = steps_of(tiny.model(kind).double(), "fp32", amsgrad=amsgrad)
    host = steps_of(tiny.model(kind).double(), "host", gradients, amsgrad=amsgrad)
    # With no objects the mask head gets no gradient, and with no images nothing does.
    for samples in (SAMPLES, SAMPLES[:1], [], SAMPLES[1:]):
        assert take_step(host, samples) == pytest.approx(take_step(plain, samples), rel=1e-9)
    torch.testing.assert_close(host.model.state_dict(), plain.model.state_dict(), rtol=1e-7, atol=1e-9)
    assert all((parameter.grad is None) == gradients for parameter in host.model.parameters())


@pytest.mark.parametrize("gradients", [False, True])
def test_the_fp16_scaler_skips_the_same_steps(gradients):
    both = [steps_of(tiny.model("yolos"), *state, precision="fp16") for state in (["fp32"], ["host", gradients])]
    for train_step in both:
        train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 2.0**24, "backoff_factor": 2**-9})
    norms = [torch.tensor([take_step(train_step, SAMPLES[1:]) for _ in range(3)]) for train_step in both]
    assert not norms[0][0].isfinite() and norms[0][-1].isfinite()
    assert norms[1].isfinite().tolist() == norms[0].isfinite().tolist()
    assert both[1].scaler.get_scale() == both[0].scaler.get_scale()
    torch.testing.assert_close(both[1].model.state_dict(), both[0].model.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_gradient_that_backward_still_uses_is_left_as_it_is():
    scale, shift = (torch.nn.Parameter(torch.ones(4)) for _ in range(2))
    optimizer = offload.HostAdamW([scale, shift])
    optimizer.offload_gradients()
    for _ in range(2):
        # As positions added to one image's tokens: autograd hands `shift` a view of the tokens' gradient.
        (3 * (2 * scale[None] + shift.view(1, 4))).sum().backward()
        optimizer.gradients.after_backward()
    assert [total.tolist() for total in optimizer.gradients.sums.values()] == [[12] * 4, [6] * 4]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data = tiny.scenes(tmp_path_factory.mktemp("scenes"), val=1)

    def train(folder, overrides, **flags):
        with float64():
            return memdet.train(**tiny.selection("yolos", data, folder, RECIPE | overrides, **flags))

    return train


@pytest.fixture(scope="module")
def expected(train, tmp_path_factory, no_report):
    return weights(train(tmp_path_factory.mktemp("fp32"), {"train.optimizer_state": "fp32"}))


def test_a_checkpoint_resumes_under_any_other_setting(train, expected, tmp_path):
    for settings in (GRADIENTS, {"train.optimizer_state": "fp32"}, MOMENTS):
        with killed_at(TrainStep, "update", 2):
            train(tmp_path, settings, resume=True)
    torch.testing.assert_close(weights(train(tmp_path, GRADIENTS, resume=True)), expected, rtol=1e-7, atol=1e-9)


def test_a_finished_run_gives_its_weights_and_its_pinned_memory_back(train, tmp_path, monkeypatch):
    held, real_update = [], TrainStep.update

    def update(train_step):
        held[:] = map(weakref.ref, [*train_step.model.parameters(), *train_step.optimizer.memory.slabs])
        return real_update(train_step)

    monkeypatch.setattr(TrainStep, "update", update)
    train(tmp_path, GRADIENTS | {"train.max_iter": 1})
    gc.collect()
    assert held and not any(reference() is not None for reference in held)


def test_host_state_is_converted_to_8_bits_and_back(train, tmp_path, capsys):
    selection = {"train.max_iter": 1} | GRADIENTS
    for steps, settings in enumerate((GRADIENTS, {"train.optimizer_state": "8bit"}, MOMENTS), 1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "set_default_dtype", lambda _: None)  # bitsandbytes has no float64
            train(
                tmp_path,
                selection | {"train.offload_gradients": "auto"} | settings | {"train.max_iter": steps},
                resume=True,
            )
    printed = capsys.readouterr().out
    assert "converted from host to 8bit" in printed and "converted from 8bit to host" in printed
    state = torch.load(tmp_path / "checkpoint_0000003.pt", weights_only=True)["optimizer"]
    assert {int(each["step"]) for each in state.values()} == {3}


def test_recovery_moves_the_gradients_last_and_changes_nothing(train, expected, tmp_path, monkeypatch, capsys):
    real_pass = TrainStep._pass

    def run_out_after_backward(train_step, *arguments):
        losses = real_pass(train_step, *arguments)
        if train_step.optimizer.gradients is None:
            raise torch.OutOfMemoryError
        return losses

    def run_out():
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainStep, "_pass", run_out_after_backward)
    with before_call(host_gradients.HostGradients, "_send", 3, run_out), pytest.raises(memdet.errors.DoesNotFitError):
        train(tmp_path / "hopeless", {"train.optimizer_state": "host"})
    run = train(tmp_path / "run", {"train.optimizer_state": "host"})
    assert "the gradients in RAM" in capsys.readouterr().out
    torch.testing.assert_close(weights(run), expected, rtol=1e-7, atol=1e-9)


def test_a_pass_that_fails_in_backward_leaves_nothing_in_the_sums(train, expected, tmp_path):
    def run_out():
        raise torch.OutOfMemoryError

    with before_call(transfers.Transfers, "submit", 5, run_out):
        run = train(tmp_path, GRADIENTS | {"train.checkpointing": "none"})
    torch.testing.assert_close(weights(run), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [MOMENTS, GRADIENTS], ids=["moments", "gradients"])
def test_two_ranks_with_sharded_state_give_the_run_of_one(settings, train, expected, tmp_path):
    with killed_at(TrainStep, "update", 2):
        train(tmp_path, settings)
    run = train(tmp_path, settings | {"train.shard_optimizer": True}, resume=True, num_gpus=2)
    torch.testing.assert_close(weights(run), expected, rtol=1e-7, atol=1e-9)


def test_the_measured_peak_falls_by_what_has_moved(train, tmp_path):
    wide = {"model.width": 256, "train.image_size": 32, "train.memory_limit": "8GiB", "train.ema.enabled": False}
    wide |= {"train.checkpointing": "full", "train.max_iter": 2, "train.freeze_blocks": 0}
    runs = [
        train(tmp_path / str(number), wide | settings)
        for number, settings in enumerate(({"train.optimizer_state": "fp32"}, MOMENTS, GRADIENTS))
    ]
    size_bytes = sum(tensor.nbytes for tensor in weights(runs[0]).values())
    peaks = [metrics(run)[1]["peak_memory_bytes"] / size_bytes for run in runs]
    assert peaks[0] > 4 and peaks[1] < 3.3 and peaks[2] < peaks[1] - 0.4


def test_other_optimizers_and_gradients_without_the_state_are_refused(train, tmp_path):
    with pytest.raises(ConfigError, match="AdamW"):
        train(tmp_path, {"train.optimizer_state": "host", "optimizer._target_": "torch.optim.Adam"})
    with pytest.raises(ConfigError, match=r"offload_gradients.*host"):
        train(tmp_path, {"train.optimizer_state": "fp32", "train.offload_gradients": True})


@pytest.mark.windows
@pytest.mark.parametrize(("system", "refused_from", "pinned"), [("linux", 9, 4), ("windows", 9, 2), ("linux", 1, 1)])
def test_slabs_are_pinned_as_far_as_the_system_allows(system, refused_from, pinned, monkeypatch, caplog):
    real_zeros, granted = torch.zeros, []

    def zeros(*arguments, pin_memory=False, **options):
        if pin_memory and len(granted) == refused_from:
            raise RuntimeError("CUDA error: out of memory")
        granted.extend([True] * pin_memory)
        return real_zeros(*arguments, **options)

    tensors = [torch.ones(2, 8, 4, 4).to(memory_format=torch.channels_last) for _ in range(6)]
    monkeypatch.setattr(torch, "zeros", zeros)
    monkeypatch.setattr(host_memory, "SLAB_BYTES", 1024)
    monkeypatch.setattr(host_memory, "THIS_SYSTEM", system)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * 1024))

    made = host_memory.HostMemory(torch.device("cuda")).zeros_like(tensors)

    assert len(granted) == pinned and len(caplog.messages) == 1
    assert [each.stride() for each in made] == [each.stride() for each in tensors]
    assert [each.add_(number).unique().tolist() for number, each in enumerate(made)] == [[n] for n in range(6)]
