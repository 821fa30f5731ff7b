from dataclasses import replace

import pytest
import tiny
import torch
from fake_cuda import backward, on_a_fake_card

from memdet.execution import DTYPES, DeviceProfile, Execution

SAMPLES = [tiny.sample(0), replace(tiny.sample(5, seed=1), ignored=torch.tensor([[0.0, 0, 30, 30]]))]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", tiny.ARGUMENTS)
def test_training_and_detection_stay_on_the_card_and_wait_only_for_nms_or_the_matcher(kind, precision):
    has_nms = tiny.family_of(kind) == "vitdet"
    model = tiny.model(kind, **({"drop_path": 0.0} if has_nms else {}))
    execution = Execution(DeviceProfile("cuda", (8, 6), precision=precision))

    with on_a_fake_card(model, DTYPES[precision]) as card:
        losses = model.losses(SAMPLES, model.normalisers(SAMPLES), execution)
        gradients = backward(sum(losses.values()))
        reads = list(card.reads)
        found = model.eval().detect([sample.image for sample in SAMPLES], execution)

    assert reads == (["nms"] * len(SAMPLES) if has_nms else ["copy"])
    assert set(gradients) == set(model.parameters())
    for tensor in (*losses.values(), *gradients.values(), *(part for own in found for part in (own.boxes, own.scores))):
        assert (tensor.device.type, tensor.dtype) == ("cuda", torch.float32)
    assert len(found) == len(SAMPLES) and all(len(own.classes) and own.classes.is_cuda for own in found)


@pytest.mark.parametrize(
    ("slip", "complaint"),
    [
        (lambda weight: weight + torch.arange(3), "host tensor"),
        (lambda weight: weight[torch.arange(3)], "host tensor"),
        (lambda weight: torch.arange(3).to(weight.device), "blocking upload"),
        (lambda weight: weight.lerp(weight.half(), 0.5), "mixed dtypes"),
        (lambda weight: weight.sum().item(), "_local_scalar_dense"),
        (lambda weight: weight[weight > 0], "nonzero|index"),
    ],
)
def test_the_fake_card_catches_slips(slip, complaint):
    layer = torch.nn.Linear(3, 3)
    with on_a_fake_card(layer, torch.bfloat16), pytest.raises((AssertionError, RuntimeError), match=complaint):
        slip(layer.weight)
