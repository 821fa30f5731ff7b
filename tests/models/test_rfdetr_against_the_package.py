"""In float64: in fp32, rounding swaps two of the thousands of ranked proposals, and with them their queries."""

from copy import deepcopy
from importlib import import_module
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import memdet
from memdet.config import instantiate, load_preset
from memdet.execution import Execution
from memdet.models import build_model
from memdet.models.pretrained.sources import Pretrained
from memdet.models.set_prediction.targets import Targets

pytestmark = [pytest.mark.rfdetr, pytest.mark.slow]
pytest.importorskip("rfdetr")


@pytest.fixture(scope="module")
def peer():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return import_module("rfdetr_peer")


def both(peer, queries):
    torch.manual_seed(0)
    theirs = peer.Package("rfdetr_nano", 3, num_queries=queries, num_select=queries).double()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    ours = build_model("rfdetr", {"num_classes": 3, "queries": queries}).double()
    ours.load_pretrained(Pretrained("the package's", theirs.network.state_dict()), ["a", "b", "c"], may_reset=False)
    return ours, theirs


@pytest.fixture(scope="module")
def few_queries(peer):
    return both(peer, 20)


def assert_alike(ours, theirs, size, counts):
    samples = [tiny.sample(count, *size, seed=seed) for seed, count in enumerate(counts)]
    outputs, terms = theirs.train().outputs_and_terms(samples)
    logits, boxes = ours.train().outputs(ours.pixels([sample.image for sample in samples]), Execution())
    objects, totals = Targets.of(samples, boxes), ours.normalisers(samples)

    layers = {"_enc": outputs["enc_outputs"], "_0": outputs["aux_outputs"][0], "": outputs}
    for (suffix, expected), *own in zip(layers.items(), logits.split(13), boxes.split(13), strict=True):
        side_by_side = [each.transpose(0, 1).flatten(1, 2) for each in own]
        torch.testing.assert_close(side_by_side, [expected["pred_logits"], expected["pred_boxes"]], rtol=0, atol=1e-5)
        for name, loss in ours.criterion(*own, objects, totals).items():
            assert loss.item() == pytest.approx(terms[name + suffix].item(), rel=1e-5), name + suffix
    assert len(terms) == 9

    def gradients(module, losses):
        """By the names in its `state_dict`."""
        found = torch.autograd.grad(sum(losses.values()), module.parameters(), materialize_grads=True)
        return deepcopy(module, dict(zip(map(id, module.parameters()), found, strict=True))).state_dict()

    found, expected = gradients(ours, ours.criterion(logits, boxes, objects, totals)), gradients(theirs.network, terms)
    for name, gradient in found.items():
        assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm() + 1e-10, name


@pytest.mark.parametrize(("size", "counts"), [((96, 96), (0, 3, 30)), ((64, 160), (2, 5)), ((96, 96), (0,))])
def test_outputs_every_loss_term_and_gradients_equal_the_packages(few_queries, size, counts):
    assert_alike(*few_queries, size, counts)


def test_the_same_holds_at_the_published_size(peer):
    assert_alike(*both(peer, 300), (384, 384), [7])


def test_detections_equal_the_packages(few_queries):
    from rfdetr.models.postprocess import PostProcess

    (ours, theirs), image = few_queries, tiny.sample(0, 128, 96).image
    with torch.no_grad():
        (expected,) = PostProcess(num_select=20)(theirs.network.eval()(ours.pixels([image])), torch.tensor([[128, 96]]))
    (found,) = ours.eval().detect([image], Execution())
    inside = expected["boxes"].clamp(min=0).minimum(torch.tensor([96, 128] * 2))
    torch.testing.assert_close([found.boxes, found.scores], [inside, expected["scores"]], rtol=0, atol=1e-4)
    assert found.classes.equal(expected["labels"])


def test_the_rates_and_sizes_are_the_packages(few_queries):
    from rfdetr import config
    from rfdetr._namespace import _namespace_from_configs
    from rfdetr.datasets.coco import compute_multi_scale_scales

    # By its path, since importing rfdetr.training needs Lightning.
    get_param_dict = run_path(Path(config.__file__).with_name("training") / "param_groups.py")["get_param_dict"]
    (ours, theirs), preset = few_queries, load_preset("rfdetr_nano")
    defaults = config.TrainConfig(dataset_dir=".", output_dir=".")

    def rates(module, groups):
        filled = {id(each): torch.full(each.shape, group["lr"]) for group in groups for each in group["params"]}
        state = deepcopy(module, filled).state_dict()
        return {name: tensor.flatten()[0].item() for name, tensor in state.items() if tensor.numel()}

    found = rates(ours, instantiate(preset.optimizer.params, model=ours))
    arguments = _namespace_from_configs(config.RFDETRNanoConfig(), defaults)
    expected = rates(theirs.network, get_param_dict(arguments, theirs.network))
    differing = {name for name, rate in found.items() if rate != pytest.approx(expected[name], rel=1e-5)}
    assert differing == {f"backbone.0.encoder.encoder.layernorm.{part}" for part in ("weight", "bias")}  # the heads'
    assert (preset.train.epochs, preset.train.ema.decay) == (defaults.epochs, defaults.ema_decay)
    assert (preset.dataloader.train.total_batch_size, preset.train.clip_grad_norm) == (
        defaults.auto_batch_target_effective,
        defaults.clip_max_norm,
    )
    for size in ("nano", "small", "medium", "large"):
        own, published = load_preset(f"rfdetr_{size}"), getattr(config, f"RFDETR{size.title()}Config")()
        assert (own.model.image_size, own.model.decoder_layers) == (published.resolution, published.dec_layers)
        largest = instantiate(own.dataloader.train.augmentation).largest_output()[0]
        assert largest == compute_multi_scale_scales(published.resolution, True, 16, 2)[-1]


@pytest.mark.parametrize("name", ["checkpoint_best_total.pth", "last.ckpt"])
def test_a_checkpoint_of_the_package_predicts_as_the_package_does(name, tmp_path):
    from rfdetr import RFDETR, config
    from rfdetr.models.lwdetr import build_model_from_config

    torch.manual_seed(0)
    shape = dict(resolution=128, positional_encoding_size=8, num_queries=20, num_select=20, group_detr=2)
    settings = config.RFDETRNanoConfig(num_classes=2, device="cpu", pretrain_weights=None, **shape)
    weights = build_model_from_config(settings).state_dict()
    for layer in [key for key in weights if "class_embed.weight" in key or "class_embed.0.weight" in key]:
        weights[layer] = 0.1 * torch.randn_like(weights[layer])  # so that no two patches rank nearly alike
    arguments = config.TrainConfig(dataset_dir=".", output_dir=".", class_names=["cat", "dog"]).model_dump()
    content = {"args": arguments, "model_name": "RFDETRNano", "model_config": settings.model_dump()}
    content |= {"state_dict": {f"model.{key}": weights[key] for key in weights}, "pytorch-lightning_version": "2.6.0"}
    torch.save(content | ({"model": weights} if name.endswith(".pth") else {}), tmp_path / name)
    # Each pixel of the input lies amid four of the photo that are alike, so no rounding tells the two resizings apart.
    coarse = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    photo = Image.fromarray(np.roll(coarse.repeat(2, 0).repeat(2, 1), (1, 1), (0, 1)))

    expected = RFDETR.from_checkpoint(tmp_path / name, device="cpu").predict(photo, threshold=0.0)
    found = memdet.Detector.load(tmp_path / name, device="cpu").predict(photo, threshold=0.0).detections

    expected = expected[expected.data["class_name"] != "__background__"]
    found = found[: len(expected)]
    assert len(expected) > 3 and [each.label for each in found] == list(expected.data["class_name"])
    np.testing.assert_allclose([each.score for each in found], expected.confidence, atol=1e-4)
    np.testing.assert_allclose([each.box for each in found], expected.xyxy.clip(0, 512), atol=0.05)
