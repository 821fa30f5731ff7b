"""timm's networks under ViTDet's heads. Their weights are random here, but for the Hub's ResNet-18."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from memdet.engine.optimizer import parameter_groups
from memdet.errors import ConfigError, WeightsError
from memdet.execution import Execution
from memdet.models.backbones import backbone_statistics, build_backbone
from memdet.models.pretrained.sources import Pretrained

timm = pytest.importorskip("timm")

# The smallest of each kind, with its number of blocks.
BLOCKS = {
    "resnet10t.c3_in1k": 4,
    "convnext_atto.d2_in1k": 12,
    "swin_tiny_patch4_window7_224": 12,
    "vit_small_patch16_dinov3": 12,
    "eva02_tiny_patch14_224": 12,
}
SMALL_RESNET = "timm/resnet10t.c3_in1k"


def gradients(model, samples, recompute):
    model.zero_grad()
    losses = model.pass_losses(samples, [len(samples)], Execution(recompute=frozenset(recompute)))
    sum(losses.values()).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", BLOCKS)
def test_each_kind_trains_at_any_shape_and_recomputing_its_blocks_keeps_the_gradient(name):
    model = tiny.model("small", backbone=f"timm/{name}", masks=False)
    samples = [tiny.sample(3, height=64, width=96)]
    parts = model.recomputable()
    assert len(parts) == BLOCKS[name] + len(["pyramid", "box_head"])

    plain = gradients(model, samples, [])
    first_block = model.get_submodule(parts[0])
    calls = []
    next(first_block.children()).register_forward_hook(lambda *_: calls.append(1))
    recomputed = gradients(model, samples, parts)

    assert len(calls) == 2
    assert all(gradient is not None for name, gradient in plain.items() if name.startswith("backbone.net."))
    torch.testing.assert_close(recomputed, plain)


def test_rates_fall_with_each_block_towards_the_input():
    model = tiny.model(backbone=SMALL_RESNET)
    groups = parameter_groups(model, 1.0, layer_decay=0.5)
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    network = model.backbone.net.network
    layers = [network.bn1, network.layer1[0].conv1, network.layer4[0].conv1, model.backbone.laterals[0]]
    assert [rates[layer.weight] for layer in layers] == [1 / 32, 1 / 16, 1 / 2, 1]


def test_a_files_weights_give_timms_own_features(tmp_path):
    theirs = timm.create_model("convnext_atto.d2_in1k").eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    model = tiny.model(backbone="timm/convnext_atto.d2_in1k").eval()

    model.load_pretrained(str(tmp_path), list("abc"))

    pixels = torch.randn(1, 3, 64, 96)
    torch.testing.assert_close(model.backbone.net(pixels, Execution())[-1], theirs.stages(theirs.stem(pixels)))


def test_a_vit_with_patches_of_14_gets_patches_of_16_that_see_the_same():
    torch.manual_seed(0)
    theirs = timm.create_model("eva02_tiny_patch14_224").eval()
    backbone = build_backbone("timm/eva02_tiny_patch14_224").eval()
    backbone.load_pretrained(Pretrained("the file", theirs.state_dict()))

    patches = torch.randn(1, 3, 16, 16)  # each is of one colour, and so the same at either size
    expected = theirs.forward_intermediates(F.interpolate(patches, scale_factor=14), 1, intermediates_only=True)[0]
    (found,) = backbone(F.interpolate(patches, scale_factor=16), Execution())
    assert F.cosine_similarity(found, expected - expected.mean(1, keepdim=True), dim=1).median() > 0.999


def test_a_file_that_lacks_a_tensor_is_refused():
    tensors = timm.create_model("resnet10t").state_dict()
    del tensors["layer2.0.conv1.weight"]
    with pytest.raises(WeightsError, match=r"the file does not hold.*layer2\.0\.conv1\.weight"):
        build_backbone(SMALL_RESNET).load_pretrained(Pretrained("the file", tensors))


def test_the_statistics_are_those_of_the_weights():
    mean, std = backbone_statistics("timm/eva02_tiny_patch14_224")  # which were published with CLIP's
    assert mean == pytest.approx([122.771, 116.746, 104.094], abs=1e-3)
    assert std == pytest.approx([68.501, 66.632, 70.323], abs=1e-3)


@pytest.mark.parametrize(
    "name",
    ["timm/hf-hub:timm/resnet18.a1_in1k", "timm/hf_hub:resnet18", "timm/local-dir:.", "timm/timm:resnet18", "os.path"],
)
def test_a_name_that_is_not_one_of_timms_own_never_reaches_it(name, monkeypatch):
    monkeypatch.delattr(timm, "create_model")
    with pytest.raises(ConfigError, match=r"model\.backbone is"):
        build_backbone(name)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("resnett18", "Did you mean timm/resnet18"),
        ("resnet18.nothing", r"It has: .*resnet18\.a1_in1k"),
        ("beit_base_patch16_224", "one size only"),
    ],
)
def test_a_network_that_cannot_be_used_is_refused_with_the_reason(name, reason):
    with pytest.raises(ConfigError, match=reason):
        build_backbone(f"timm/{name}")


@pytest.mark.slow
def test_the_hubs_resnet_18_gives_timms_own_features(real_data):
    """It asks for the real data only to be skipped where nothing may be downloaded."""
    model = tiny.model(backbone="timm/resnet18.a1_in1k").eval()
    model.load_pretrained("backbone", list("abc"))
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    pixels = torch.randn(1, 3, 64, 96)
    torch.testing.assert_close(model.backbone.net(pixels, Execution())[-1], theirs.forward_features(pixels))
