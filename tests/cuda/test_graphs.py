"""CUDA graphs give what the plain step gives, or they are given up."""

import gc
import re

import pytest
import tiny
import torch
from run_checks import metrics

import memdet
from memdet.config import load_preset
from memdet.devices import training_target
from memdet.engine import graphs
from memdet.engine.optimizer import build_optimizer
from memdet.engine.recovery import Recovery
from memdet.engine.step import TrainStep
from memdet.execution import MemorySettings
from memdet.memory.limit import MemoryMeter, capped
from memdet.models.yolos import Yolos
from memdet.units import MIB

pytestmark = pytest.mark.cuda
CARD = torch.device("cuda", 0)
LARGE, SMALL = (64, 96), (64, 64)


@pytest.fixture
def replays(monkeypatch):
    """Counts the replays of forward and backward graphs."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(None) or replay(graph))
    return calls


def learner(kind, cuda_graphs, amp=True, **changes):
    model = tiny.model(kind, **changes).to(CARD)
    target = training_target(CARD, enabled=amp, attention="folded")
    train_step = TrainStep.of(model, build_optimizer(load_preset("vitdet_s").optimizer, model), target)
    if target.precision == "fp16":
        train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 8.0})
    return Recovery(train_step, MemorySettings(2, cuda_graphs=cuda_graphs), MemoryMeter(CARD, None, list))


def step(recovery, number, size=LARGE, images=2):
    """Return the step's losses and its gradient as one vector."""
    samples = [tiny.sample(2 + index, *size, seed=10 * number + index) for index in range(images)]
    losses = recovery.accumulate(samples, recovery.train_step.normalisers(samples), str)
    gradient = torch.cat([each.grad.flatten() for each in recovery.train_step.model.parameters() if each.requires_grad])
    recovery.train_step.update()
    return torch.stack(list(losses.values())).cpu(), gradient.cpu()


def assert_same_step(recovery, plain, number, size=LARGE, images=2):
    plain.train_step.model.load_state_dict(recovery.train_step.model.state_dict())
    (losses, gradient), (expected_losses, expected) = (step(each, number, size, images) for each in (recovery, plain))
    torch.testing.assert_close(losses, expected_losses, rtol=1e-2, atol=1e-4)
    assert (gradient - expected).norm() <= 0.03 * expected.norm()


@pytest.mark.parametrize("kind", ["small", "yolos", "rfdetr", "detr", "seg"])
def test_replays_of_two_shapes_in_one_pool_give_the_plain_steps(kind, replays, notes):
    changes = {"square_pad": False, "drop_path": 0.0} if kind == "small" else {}
    recovery, plain = learner(kind, True, **changes), learner(kind, False, **changes)
    for number, size in enumerate([LARGE, SMALL, SMALL]):
        step(recovery, number, size)
    replays.clear()

    assert_same_step(recovery, plain, 3, LARGE, images=4)

    assert len(replays) == 2 * (1 + 2)  # the check, and then both passes
    assert recovery.memory.cuda_graphs and not notes


def test_drop_path_draws_anew_for_each_replay(replays):
    recovery, plain = (learner("vitdet", wanted, amp=False, drop_path=0.6) for wanted in (True, False))
    step(recovery, 0)
    for number in (1, 2):
        assert_same_step(recovery, plain, number)
    assert len(replays) == 2 * 3


def outputs_with(monkeypatch, change):
    outputs = Yolos.outputs

    def changed(model, *arguments):
        logits, boxes = outputs(model, *arguments)
        return change(logits), boxes

    monkeypatch.setattr(Yolos, "outputs", changed)


def test_a_graph_that_differs_from_the_plain_step_is_never_used(monkeypatch, notes):
    factor = [1.0]  # a Python number, which a graph keeps as it was when captured
    outputs_with(monkeypatch, lambda logits: logits * factor[0])
    recovery, plain = learner("yolos", True), learner("yolos", False)
    step(recovery, 0)
    factor[0] = 3.0

    assert_same_step(recovery, plain, 1)

    assert not recovery.memory.cuda_graphs
    assert "differed from the plain step's" in notes[0]


def test_a_graph_whose_gradient_alone_differs_is_never_used(monkeypatch, notes):
    factor = [1.0]
    outputs_with(monkeypatch, lambda logits: logits.detach() + (logits - logits.detach()) * factor[0])
    recovery = learner("yolos", True)
    step(recovery, 0)
    factor[0] = 3.0
    step(recovery, 1)
    assert "the gradient of network." in notes[0]


def test_in_fp32_a_difference_of_a_few_tf32_roundings_is_no_alarm(monkeypatch, notes):
    factor = [1.0]
    outputs_with(monkeypatch, lambda logits: logits.detach() + (logits - logits.detach()) * factor[0])
    recovery = learner("yolos", True, amp=False)
    step(recovery, 0)
    factor[0] = 1 + 3 * 2**-10
    step(recovery, 1)
    assert recovery.memory.cuda_graphs and not notes


@pytest.mark.parametrize("earlier_shapes", [[], [SMALL]])
def test_a_capture_gets_the_memory_that_the_allocator_has_only_cached(earlier_shapes, monkeypatch, replays, notes):
    recovery, plain = learner("yolos", True), learner("yolos", False)
    for size in earlier_shapes:
        step(recovery, 0, size)
    step(plain, 0)

    def with_a_large_temporary(logits):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(64 * MIB, dtype=torch.uint8, device=CARD)
        return logits

    outputs_with(monkeypatch, with_a_large_temporary)
    torch.empty(512 * MIB, dtype=torch.uint8, device=CARD)  # stays in the cache, as after an evaluation
    with capped(0, torch.cuda.memory_reserved() + 32 * MIB):
        step(recovery, 1)

    assert not notes
    for number, size in enumerate([LARGE, *earlier_shapes], 2):
        assert_same_step(recovery, plain, number, size)
    assert replays and not notes


def test_graphs_are_dropped_only_once_their_replays_have_ended(monkeypatch):
    recovery = learner("yolos", True)
    for number in range(2):
        step(recovery, number)
    held, graphs_at_each_wait = recovery.train_step.graphs, []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: graphs_at_each_wait.append(len(held._graphs)))
    held.forget()
    assert graphs_at_each_wait == [1]


def test_a_capture_that_fails_costs_only_the_graphs(monkeypatch, notes):
    outputs_with(monkeypatch, lambda logits: logits + 0 * logits.sum().item())
    recovery, plain = learner("yolos", True), learner("yolos", False)

    assert_same_step(recovery, plain, 0)

    assert "a capture failed" in notes[0] and len(notes) == 1
    torch.cuda.manual_seed(0)
    assert torch.rand(2, device=CARD).lt(1).all()  # a spoilt capture would have left the generator unusable


def test_graphs_go_first_when_memory_runs_out_and_their_pool_goes_back(monkeypatch, notes):
    recovery = learner("yolos", True)
    for number in range(2):
        step(recovery, number)
    failures = [torch.OutOfMemoryError("CUDA out of memory")]

    def failing_once(logits):
        if failures:
            raise failures.pop()
        return logits

    outputs_with(monkeypatch, failing_once)
    pool = recovery.train_step.graphs._pool
    step(recovery, 2, SMALL)

    assert recovery.memory == MemorySettings(2)
    assert notes == ["CUDA graphs are off from here on, which changes only the speed: memory ran out."]
    gc.collect()
    torch.cuda.empty_cache()
    left = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == tuple(pool)]
    assert all(segment["allocated_size"] for segment in left)  # older releases of PyTorch keep cuBLAS's workspaces


def test_a_layer_that_is_frozen_during_the_run_is_left_alone_by_replays():
    recovery = learner("yolos", True)
    for number in range(2):
        step(recovery, number)
    weight = recovery.train_step.model.network.vit.encoder.layer[0].output.dense.weight.requires_grad_(False)
    for number in range(2, 4):
        step(recovery, number)
    assert recovery.memory.cuda_graphs and not weight.grad.any()


def test_shapes_beyond_the_limit_run_as_they_are_written(monkeypatch, replays):
    monkeypatch.setattr(graphs, "MOST_SHAPES", 1)
    recovery = learner("yolos", True)
    for number, size in enumerate([LARGE, SMALL, SMALL]):
        step(recovery, number, size)
    assert not replays and recovery.memory.cuda_graphs


def test_a_run_takes_graphs_by_default_within_its_plan_and_learns_the_same(tmp_path, replays, no_report):
    data, losses = tiny.scenes(tmp_path / "data"), {}
    for wanted in (False, "auto"):
        overrides = {"train.device": "cuda", "train.cuda_graphs": wanted, "train.log_period": 1, "train.max_iter": 3}
        overrides |= {"dataloader.train.num_workers": 0, "dataloader.train.augmentation.size_steps": 0}
        run = memdet.train(**tiny.selection("rfdetr", data, tmp_path / str(wanted), overrides, batch_size=2))
        losses[wanted] = [line["total_loss"] for line in metrics(run) if "total_loss" in line]
        assert bool(replays) == (wanted == "auto")
    assert losses["auto"] == pytest.approx(losses[False], rel=1e-2)
    log = (run.folder / "log.txt").read_text(encoding="utf-8")
    assert re.search(r"CUDA graphs +on", log) and "graphs are off" not in log
