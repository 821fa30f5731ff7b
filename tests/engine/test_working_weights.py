import pytest
import tiny
import torch

from memdet.engine.working_weights import slots_of, working_weights
from memdet.execution import DeviceProfile, Execution

SAMPLES = [tiny.sample(objects, seed=objects) for objects in (2, 5)]
HALF = Execution(DeviceProfile(precision="bf16"))


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model


def run_pass(model, slots):
    with working_weights(slots, torch.bfloat16):
        with HALF.autocast(model.device):
            loss = sum(model.losses(SAMPLES, model.normalisers(SAMPLES), HALF).values())
        loss.backward()
    return loss.detach()


@pytest.mark.parametrize("kind", tiny.ARGUMENTS)
def test_a_pass_gives_autocasts_own_loss_and_gradients(kind):
    plain, batched = with_gradients(tiny.model(kind)), with_gradients(tiny.model(kind))
    parameters = list(batched.parameters())

    assert run_pass(batched, slots_of(batched, batched.half_modules())) == run_pass(plain, [])

    assert all(now is before for now, before in zip(batched.parameters(), parameters, strict=True))
    for (name, expected), found in zip(plain.named_parameters(), parameters, strict=True):
        # A ViTDet's qkv bias also fills up its windows, and that share is now added in half precision.
        tolerance = 0.01 * float((expected.grad - 1).abs().max()) if name.endswith("qkv.bias") else 0
        torch.testing.assert_close(found.grad, expected.grad, rtol=0, atol=tolerance, msg=name)


def test_a_parameters_hook_still_acts():
    model = with_gradients(tiny.model("yolos"))
    weight = model.network.vit.encoder.layer[0].output.dense.weight
    weight.register_hook(torch.zeros_like)
    run_pass(model, slots_of(model, model.half_modules()))
    assert weight.grad.eq(1).all()


def test_a_pass_that_fails_leaves_the_model_its_parameters():
    layer = with_gradients(torch.nn.Linear(2, 2))
    weight = layer.weight
    with pytest.raises(torch.OutOfMemoryError), working_weights(slots_of(layer, [layer]), torch.bfloat16):
        assert layer.weight.dtype == torch.bfloat16
        raise torch.OutOfMemoryError
    assert layer.weight is weight
