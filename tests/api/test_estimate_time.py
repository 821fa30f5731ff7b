from functools import partial

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import memdet
from memdet.errors import ConfigError


def mlp(width, depth=4):
    return nn.Sequential(*(nn.Linear(width, width, device="meta") for _ in range(depth)))


def rows(count, width):
    return torch.empty(count, width, device="meta")


WIDE = partial(memdet.estimate_time, gpu="RTX 4090", precision="fp16")


def test_a_published_time_lies_inside_the_range():
    """timm's results have ResNet-50 at 1,024 images of 224 pixels in 318 ms on an RTX 3090."""
    with torch.device("meta"):
        model, images = torchvision.models.resnet50(), torch.empty(1024, 3, 224, 224)
    found = memdet.estimate_time(model, images, gpu="RTX 3090", precision="fp16", training=False)
    assert found.low < 0.318 < found.high <= 2 * found.low
    assert found.seconds == pytest.approx(0.318, rel=0.15)


def test_large_products_run_at_the_cards_rate_and_training_takes_three_of_them():
    model, batch = mlp(8192), rows(32768, 8192)
    forward, step = WIDE(model, batch, training=False), WIDE(model, batch)
    assert forward.seconds == pytest.approx(4 * 2 * 32768 * 8192**2 / 165.2e12, rel=0.1)
    assert step.seconds / forward.seconds == pytest.approx(11 / 4, rel=0.1)  # the input needs no gradient
    assert step.limited_by == "the card" and step.card_seconds > 20 * step.host_seconds


def test_a_small_model_is_as_slow_on_a_fast_card_until_graphs_replay_it():
    model, batch = mlp(64, depth=30), rows(8, 64)
    slow, fast = (memdet.estimate_time(model, batch, gpu=gpu) for gpu in ("RTX 3060", "RTX 4090"))
    assert fast.seconds == pytest.approx(slow.seconds) and fast.limited_by == "Python on the CPU"
    assert memdet.estimate_time(model, batch, gpu="RTX 4090", cuda_graphs=True).seconds < fast.seconds / 2


def test_recomputation_adds_a_forward_pass():
    class Recomputed(nn.Sequential):
        def forward(self, batch):
            return checkpoint(super().forward, batch, use_reentrant=False)

    layers, batch = [*mlp(4096), nn.GELU()], rows(16384, 4096)
    plain, recomputed = WIDE(nn.Sequential(*layers), batch), WIDE(Recomputed(*layers), batch)
    forward = WIDE(nn.Sequential(*layers), batch, training=False)
    assert recomputed.seconds - plain.seconds == pytest.approx(forward.seconds, rel=0.1)


def test_state_in_ram_crosses_the_bus_and_the_estimate_says_so():
    model, batch = mlp(4096), rows(16, 4096)
    found = WIDE(model, batch, optimizer=memdet.HostAdamW)
    moments_bytes = 8 * 4 * 4096**2
    assert 1 < found.seconds / (moments_bytes / 11e9) < 1.2
    assert any("11 GB/s" in sentence for sentence in found.assumptions)


def test_attention_modules_are_traced_through_in_evaluation():
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="meta")
    found = WIDE(layer, torch.empty(64, 512, 1024, device="meta"), training=False)
    assert found.seconds > 2 * 64 * 512 * 12 * 1024**2 / 182e12


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_training_step_is_the_same_whatever_the_callers_gradient_mode(mode):
    model, batch = mlp(64), rows(8, 64)
    expected = WIDE(model, batch), memdet.estimate_memory(model, batch, gpu=12)
    with mode():
        assert (WIDE(model, batch), memdet.estimate_memory(model, batch, gpu=12)) == expected
        assert not torch.is_grad_enabled()


def test_lazy_layers_are_refused_with_the_remedy():
    with pytest.raises(ConfigError, match="Call it once"):
        WIDE(nn.LazyLinear(8), rows(1, 8))


def test_a_bare_size_names_its_card():
    found = memdet.estimate_time(mlp(8), rows(1, 8), gpu=12)
    assert found.card == "RTX 3060" and "12 GB card is taken to be as fast as the RTX 3060" in found.assumptions[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "cpu"}, "only for NVIDIA cards"),
        ({"gpu": "T4", "precision": "bf16"}, "Use fp16"),
        ({"precision": "int8"}, "must be one of"),
        ({"system": "Windows"}, "must be linux or windows"),
        ({"loader_seconds": -1}, "0 or more"),
        ({"cuda_graphs": True, "loss": lambda output: output[output > 0].sum()}, "reads values"),
    ],
)
def test_what_cannot_be_predicted_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        memdet.estimate_time(mlp(8), rows(1, 8), **options)
