from copy import copy
from functools import partial

import pytest
import tiny
import torch
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd

import memdet
from memdet import execution
from memdet.engine.recovery import Recovery
from memdet.engine.step import TrainStep
from memdet.execution import DeviceProfile, Execution, KernelError, MemorySettings
from memdet.memory.limit import MemoryMeter
from memdet.models import FAMILIES


@pytest.fixture
def graphs(monkeypatch):
    """Compile whole graphs or fail, with a backend that needs no compiler. Returns the graphs that were captured."""
    captured = []

    def backend(graph, inputs):
        captured.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    yield captured
    execution._compiled.cache_clear()
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_compiled_blocks_give_the_same_gradients_for_any_shape(kind, graphs):
    model = tiny.model(kind, **({"square_pad": False} if kind == "vitdet" else {})).double()
    for size in ((64, 96), (96, 64)):
        samples = [tiny.sample(3, *size, seed=seed) for seed in range(2)]
        gradients = []
        for target in (DeviceProfile(), DeviceProfile(compiled=True)):
            losses = model.losses(samples, model.normalisers(samples), Execution(target, frozenset({"block0"})))
            gradients.append(torch.autograd.grad(sum(losses.values()), model.parameters(), materialize_grads=True))
        torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)
    assert graphs


def test_a_run_compiles_its_blocks_when_asked(tmp_path, graphs):
    overrides = {"train.compile": True, "train.max_iter": 1}
    memdet.train(**tiny.selection("yolos", tiny.scenes(tmp_path / "data"), tmp_path / "run", overrides))
    assert any("attention" in graph.code for graph in graphs)


def test_a_run_goes_on_aloud_where_there_is_no_compiler(tmp_path, monkeypatch):
    def no_compiler(function):
        raise RuntimeError("No working C++ compiler found\nmore detail")

    monkeypatch.setattr(torch, "compile", no_compiler)
    memdet.train(**tiny.selection("vitdet", tiny.scenes(tmp_path / "data"), tmp_path / "run", {"train.compile": True}))
    assert "goes on without: No working C++ compiler found\n" in (tmp_path / "run/log.txt").read_text(encoding="utf-8")
    assert (tmp_path / "run/model_final.safetensors").is_file()


@pytest.mark.parametrize("stage", ["fw_compiler", "bw_compiler"])
def test_a_block_that_fails_to_compile_in_mid_run_changes_no_gradient(stage, graphs, monkeypatch, caplog):
    broken = []

    def compiler(graph, inputs):
        if broken:
            raise AssertionError("no lowering for this shape\nmore detail")
        return make_boxed_func(graph.forward)

    backend = aot_autograd(**{"fw_compiler": nop, "bw_compiler": nop, stage: compiler})
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, dynamic=False))
    model = tiny.model("yolos").double()
    recovery = recovery_for(model, DeviceProfile(compiled=True))
    gradients_from(recovery, [tiny.sample(3, 32, 48)])
    assert recovery.train_step.target.compiled

    broken.append(True)
    samples = [tiny.sample(3, 48, 64)]
    torch.testing.assert_close(
        gradients_from(recovery, samples), gradients_from(recovery_for(model, DeviceProfile()), samples)
    )
    assert not recovery.train_step.target.compiled and caplog.text.count("torch.compile failed") == 1


@pytest.mark.parametrize("kernel", ["forward", "backward_to_keys"])
@pytest.mark.parametrize("error", [KernelError("ptxas failed"), torch.OutOfMemoryError("out of memory")])
def test_a_step_is_redone_folded_if_triton_fails_and_smaller_if_memory_does(kernel, error, monkeypatch, caplog):
    errors = [copy(error)]

    def launch(name, *_):
        if name == kernel and errors:
            raise errors.pop()

    monkeypatch.setattr("memdet.models.vitdet.triton_attention._launch", launch)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # no kernel fills the results
    model, samples = tiny.model(), [tiny.sample(3, seed=seed) for seed in range(2)]
    recovery = recovery_for(model, DeviceProfile(attention="triton"))
    found = gradients_from(recovery, samples)
    if isinstance(error, KernelError):
        torch.testing.assert_close(found, gradients_from(recovery_for(model, DeviceProfile()), samples))
        assert "folded form: ptxas failed" in caplog.text and recovery.memory.micro_batch_size == 2
    else:
        assert (recovery.train_step.target.attention, recovery.memory.micro_batch_size) == ("triton", 1)


def test_an_error_that_is_not_the_compilers_still_ends_the_step(monkeypatch):
    model = tiny.model("yolos")
    monkeypatch.setattr(model, "losses", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gradients_from(recovery_for(model, DeviceProfile(compiled=True)), [tiny.sample(3)])


def recovery_for(model, target):
    train_step = TrainStep.of(model, torch.optim.SGD(model.parameters()), target)
    return Recovery(train_step, MemorySettings(2, 1), MemoryMeter(model.device, None, list))


def gradients_from(recovery, samples):
    model = recovery.train_step.model
    recovery.accumulate(samples, model.normalisers(samples), str)
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}
