from dataclasses import replace

import pytest
import tiny
import torch

from memdet.config import load_preset
from memdet.engine.capture import Watcher
from memdet.engine.optimizer import build_optimizer
from memdet.engine.step import TrainStep
from memdet.execution import DeviceProfile, Execution, MemorySettings

SAMPLES = [tiny.sample(objects, seed=seed) for seed, objects in enumerate((0, 1, 5, 50))]


def learner_of(model, target=None, clip=None, state="fp32"):
    return TrainStep.of(
        model, build_optimizer(load_preset("vitdet_b").optimizer, model, state), target or DeviceProfile(), clip
    )


def gradients(train_step, samples, micro_batch, recomputed=0):
    losses = train_step.accumulate(
        samples, train_step.model.normalisers(samples), MemorySettings(micro_batch, recomputed)
    )
    return losses, {name: parameter.grad.clone() for name, parameter in train_step.model.named_parameters()}


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_the_gradient_depends_on_neither_the_split_nor_recomputation(kind, dtype, tolerance):
    train_step = learner_of(tiny.model(kind).to(dtype))
    parts = len(train_step.model.recomputable())
    whole_losses, whole = gradients(train_step, SAMPLES, 4)

    for micro_batch, recomputed in [(2, 0), (1, 0), (4, parts), (2, parts), (1, parts), (3, 1)]:
        losses, split = gradients(train_step, SAMPLES, micro_batch, recomputed)
        torch.testing.assert_close(losses, whole_losses, rtol=tolerance, atol=0)
        largest = flat(whole).abs().max()
        for name, gradient in whole.items():
            # The floor is for gradients that are zero but for rounding, such as a key bias's.
            assert (split[name] - gradient).abs().max() <= tolerance * max(gradient.abs().max(), 1e-3 * largest), name


@pytest.mark.parametrize(
    ("kind", "changes"), [("vitdet", {"square_pad": False}), ("yolos", {}), ("rfdetr", {}), ("detr", {})]
)
def test_images_of_different_shapes_never_pad_each_other(kind, changes):
    train_step = learner_of(tiny.model(kind, **changes).double())
    sizes = [(64, 96), (96, 48), (64, 96), (32, 32)]
    samples = [tiny.sample(3, *size, seed=seed) for seed, size in enumerate(sizes)]
    torch.testing.assert_close(
        gradients(train_step, samples, 4), gradients(train_step, samples, 1), rtol=1e-9, atol=1e-12
    )


def test_images_on_one_canvas_share_a_pass_and_give_the_gradient_of_single_passes():
    train_step = learner_of(tiny.model("small", square_pad=False).double())
    sizes = [(64, 96), (96, 48), (32, 32)]
    samples = [replace(tiny.sample(3, *size, seed=seed), canvas=(96, 96)) for seed, size in enumerate(sizes)]
    assert len(set(map(train_step.model.batch_key, samples))) == 1
    torch.testing.assert_close(
        gradients(train_step, samples, 3), gradients(train_step, samples, 1), rtol=1e-9, atol=1e-12
    )


def test_drop_path_in_the_form_that_a_graph_takes_gives_the_same_gradient():
    model = tiny.model(drop_path=0.6).double()

    def gradient(execution):
        loss = sum(model.losses(SAMPLES, model.normalisers(SAMPLES), execution).values())
        return torch.autograd.grad(loss, list(model.backbone.parameters()), materialize_grads=True)

    torch.testing.assert_close(gradient(Execution(replay=Watcher())), gradient(Execution()), rtol=1e-9, atol=1e-12)


def test_drop_path_is_on_in_these_tests():
    with_it, without = (gradients(learner_of(tiny.model(drop_path=rate)), SAMPLES, 4)[1] for rate in (0.3, 0.0))
    assert not torch.allclose(flat(with_it), flat(without), atol=1e-3)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_recomputation_keeps_less_for_backward(kind):
    train_step = learner_of(tiny.model(kind))

    def kept_bytes(recomputed):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t.detach(), lambda t: t):
            gradients(train_step, SAMPLES, 4, recomputed)
        return sum(sizes)

    kept = [kept_bytes(count) for count in range(len(train_step.model.recomputable()) + 1)]
    assert kept == sorted(set(kept), reverse=True)


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_nearly_the_same_gradient(kind, precision):
    _, expected = gradients(learner_of(tiny.model(kind)), SAMPLES[1:3], 2)
    train_step = learner_of(tiny.model(kind), DeviceProfile(precision=precision))
    if precision == "fp16":
        train_step.scaler.load_state_dict(train_step.scaler.state_dict() | {"scale": 128.0})

    gradients(train_step, SAMPLES[1:3], 2, recomputed=2)
    norm = train_step.update().item()

    found = {name: parameter.grad for name, parameter in train_step.model.named_parameters()}
    assert torch.cosine_similarity(flat(found), flat(expected), dim=0) > 0.9
    assert norm == pytest.approx(flat(expected).norm().item(), rel=0.2)


def test_updates_equal_plain_adamw_with_clipping():
    train_step, plain = learner_of(tiny.model("yolos").double(), clip=0.1), tiny.model("yolos").double()
    twins = dict(zip(train_step.model.parameters(), plain.parameters(), strict=True))
    groups = [
        {"params": [twins[p] for p in group["params"]], "lr": group["lr"], "weight_decay": group["weight_decay"]}
        for group in train_step.optimizer.param_groups
    ]
    reference = torch.optim.AdamW(groups, foreach=False)
    for _ in range(3):
        gradients(train_step, SAMPLES, 4)
        for mine, twin in twins.items():
            twin.grad = mine.grad.clone()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        reference.step()
        train_step.update()
    torch.testing.assert_close(train_step.model.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-10)


def test_a_gradient_that_is_not_finite_changes_nothing():
    train_step = learner_of(tiny.model())
    gradients(train_step, SAMPLES[1:2], 1)
    next(train_step.model.parameters()).grad[0] = torch.inf
    assert train_step.update() == torch.inf
    torch.testing.assert_close(train_step.model.state_dict(), tiny.model().state_dict(), rtol=0, atol=0)


def test_8bit_state_is_a_quarter_the_size_and_steps_the_same_way():
    steps, state_bytes = [], []
    for state in ("fp32", "8bit"):
        train_step = learner_of(tiny.model("yolos", width=128), state=state)
        tensors = [value for held in train_step.optimizer.state.values() for value in held.values()]
        state_bytes.append(sum(value.nbytes for value in tensors if isinstance(value, torch.Tensor)))
        before = flat(train_step.model.state_dict())
        for _ in range(2):
            gradients(train_step, SAMPLES, 4)
            train_step.update()
        steps.append(flat(train_step.model.state_dict()) - before)
    assert state_bytes[1] < 0.3 * state_bytes[0]
    assert torch.cosine_similarity(*steps, dim=0) > 0.98
