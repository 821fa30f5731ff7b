import pytest
import tiny
import torch

from memdet.execution import DeviceProfile, Execution


@pytest.mark.parametrize("kind", ["small", "cascade", "yolos", "rfdetr", "detr"])
def test_casting_each_weight_once_changes_gradients_only_by_rounding(kind):
    # A copy that was first made without gradients, and then taken from the cache, would cut its weight off.
    model, samples, execution = tiny.model(kind), [tiny.sample(3)], Execution(DeviceProfile(precision="bf16"))
    gradients = []
    for autocast in (execution.autocast, execution.target.autocast):
        with autocast(model.device):
            losses = model.losses(samples, model.normalisers(samples), execution)
        gradients.append(torch.autograd.grad(sum(losses.values()), model.parameters(), materialize_grads=True))
    for cached, plain in zip(*gradients, strict=True):
        assert (cached - plain).norm() <= 0.02 * plain.norm()


@pytest.mark.parametrize(
    ("recompute", "training", "cached"), [((), True, True), (("block0",), True, False), ((), False, False)]
)
def test_half_copies_of_weights_are_kept_only_where_backward_keeps_them(recompute, training, cached):
    execution = Execution(DeviceProfile(precision="bf16"), frozenset(recompute))
    with torch.set_grad_enabled(training), execution.autocast(torch.device("cpu")):
        assert torch.is_autocast_cache_enabled() is cached
