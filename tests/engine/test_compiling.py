from functools import partial

import pytest
import tiny
import torch

import memdet
from memdet import execution
from memdet.execution import Execution, Target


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
@pytest.mark.parametrize("kind", ["vitdet", "yolos"])
def test_compiled_blocks_give_the_same_gradients_for_any_shape(kind, graphs):
    model = tiny.model(kind, **({"square_pad": False} if kind == "vitdet" else {})).double()
    for size in ((64, 96), (96, 64)):
        samples = [tiny.sample(3, *size, seed=seed) for seed in range(2)]
        gradients = []
        for target in (Target(), Target(compiled=True)):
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
