"""RF-DETR-Seg in float64, with the package's random draws replaced by memdet's points."""

from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from pycocotools.mask import decode

import memdet
from memdet.config import instantiate, load_preset
from memdet.execution import Execution
from memdet.models import build_model
from memdet.models.pretrained.sources import Pretrained
from memdet.models.rfdetr import mask_loss

pytestmark = [pytest.mark.rfdetr, pytest.mark.slow]
pytest.importorskip("rfdetr")

SUFFIXES = ("_enc", "_0", "_1", "_2", "")  # of the package's terms, in the order of memdet's stages
TERMS = ("loss_ce", "loss_bbox", "loss_giou", "loss_mask_ce", "loss_mask_dice")


@pytest.fixture(scope="module")
def peer():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return import_module("rfdetr_peer")


def both(peer, preset, queries):
    torch.manual_seed(0)
    theirs = peer.Package(preset, 3, num_queries=queries, num_select=queries).double()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    ours = instantiate(load_preset(preset).model, num_classes=3, queries=queries).double()
    ours.load_pretrained(Pretrained("the package's", theirs.network.state_dict()), ["a", "b", "c"], may_reset=False)
    return ours, theirs


@pytest.fixture(scope="module")
def few_queries(peer):
    return both(peer, "rfdetr_seg_small", 20)


def as_the_package_draws(points, matched_counts):
    """Yield what each of its calls of torch.rand returns. It takes the last layer first, and the proposals last."""
    stages = [4, 1, 2, 3, 0]
    for stage in stages:
        yield points.for_matching[stage, :1]
    for stage in stages:
        for pattern in (points.candidates, points.fresh):
            by_image = points.shifted(pattern, stage)
            yield torch.cat([own[:count] for own, count in zip(by_image, matched_counts, strict=True)])


def gradients(module, losses):
    """By the names in its `state_dict`."""
    found = torch.autograd.grad(sum(losses.values()), module.parameters(), materialize_grads=True)
    return deepcopy(module, dict(zip(map(id, module.parameters()), found, strict=True))).state_dict()


def assert_alike(ours, theirs, size, counts, monkeypatch):
    from rfdetr.models import criterion

    # The package makes its anchors in fp32 whatever its weights' dtype, which alone moves a mask's logit by 1.5e-5.
    exact_tables = ours.constants

    def tables_as_the_packages(pixels):
        tables = exact_tables(pixels)
        return tables._replace(anchors=tables.anchors.float().double())

    monkeypatch.setattr(ours, "constants", tables_as_the_packages)
    # The package's matcher has one set of points for the batch, which memdet's has too if the seeds are equal.
    samples = [replace(tiny.sample(count, *size, seed=seed), seed=7) for seed, count in enumerate(counts)]
    criteria, real_losses = [], mask_loss.MaskCriterion.losses
    monkeypatch.setattr(mask_loss.MaskCriterion, "losses", lambda *all: criteria.append(all[0]) or real_losses(*all))
    losses = ours.train().losses(samples, ours.normalisers(samples), Execution())

    draws = as_the_package_draws(criteria[0].points, [13 * min(count, ours.queries) for count in counts])

    def draw(*shape, **_):
        points = next(draws)
        assert points.shape == shape
        return points

    read_in_fp32 = criterion._sample_target_masks_at_points
    monkeypatch.setattr(
        criterion, "_sample_target_masks_at_points", lambda *a: read_in_fp32(*a[:2], a[2].float()).double()
    )
    monkeypatch.setattr(torch, "rand", draw)
    outputs, terms = theirs.train().outputs_and_terms(samples)

    factors = criteria[0].factors
    for stage, expected in enumerate([outputs["enc_outputs"], *outputs["aux_outputs"], outputs]):
        parts = expected["pred_masks"]
        their_masks = parts["query_features"][:, ::7] @ parts["spatial_features"].flatten(2) + parts["bias"]
        masks = (
            factors.embeddings[stage, :, ::7] @ factors.maps[stage].flatten(2) + factors.offsets[stage, :, ::7, None]
        )
        torch.testing.assert_close(masks, their_masks, rtol=0, atol=1e-5)

    assert set(losses) == set(TERMS) and len(terms) == len(TERMS) * len(SUFFIXES)
    for name, loss in losses.items():
        assert loss.item() == pytest.approx(sum(terms[name + suffix].item() for suffix in SUFFIXES), rel=1e-5), name

    found, expected = gradients(ours, losses), gradients(theirs.network, terms)
    for name, gradient in found.items():
        assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm() + 1e-10, name


@pytest.mark.parametrize(("size", "counts"), [((96, 96), (0, 3, 30)), ((48, 144), (2, 5)), ((96, 96), (0,))])
def test_masks_loss_terms_and_gradients_equal_the_packages(few_queries, size, counts, monkeypatch):
    assert_alike(*few_queries, size, counts, monkeypatch)


def test_the_same_holds_for_nano_at_its_published_size(peer, monkeypatch):
    assert_alike(*both(peer, "rfdetr_seg_nano", 100), (312, 312), [7], monkeypatch)


@pytest.mark.parametrize("size", ["nano", "small", "medium", "large"])
def test_a_preset_has_the_packages_tensors_and_sizes(size, peer):
    from rfdetr.datasets.coco import compute_multi_scale_scales

    preset, published = load_preset(f"rfdetr_seg_{size}"), peer.package_config(f"rfdetr_seg_{size}")()
    with torch.device("meta"):
        ours = build_model("rfdetr", instantiate(preset.model).arguments | {"num_classes": 91})
    theirs = peer.Package(f"rfdetr_seg_{size}", 91).network.state_dict()

    shapes = {name: tensor.shape for name, tensor in ours.state_dict().items()}
    assert shapes == {name: theirs[name].shape for name in theirs if not name.endswith(("mask_token", "active_mask"))}
    assert (ours.spec.image_size, ours.spec.windows) == (published.resolution, published.num_windows)
    assert (list(ours.spec.taps), ours.spec.max_detections) == (published.out_feature_indexes, published.num_select)
    jitter = instantiate(preset.dataloader.train.augmentation)
    sides = {jitter.view(500, 500, *map(np.random.default_rng, (0, seed))).width for seed in range(200)}
    assert sorted(sides) == compute_multi_scale_scales(published.resolution, True, 12, published.num_windows)


def test_a_checkpoint_of_the_package_gives_the_packages_masks(tmp_path):
    from rfdetr import RFDETR, config
    from rfdetr.models.lwdetr import build_model_from_config

    torch.manual_seed(0)
    shape = dict(resolution=120, positional_encoding_size=10, num_queries=20, num_select=20, group_detr=2)
    settings = config.RFDETRSegNanoConfig(num_classes=2, device="cpu", pretrain_weights=None, **shape)
    weights = build_model_from_config(settings).state_dict()
    for layer in [key for key in weights if "class_embed.weight" in key or "class_embed.0.weight" in key]:
        weights[layer] = 0.1 * torch.randn_like(weights[layer])  # so that no two patches rank nearly alike
    recipe = config.SegmentationTrainConfig(dataset_dir=".", output_dir=".", class_names=["cat", "dog"])
    content = {"args": recipe.model_dump(), "model_name": "RFDETRSegNano", "model_config": settings.model_dump()}
    path = tmp_path / "checkpoint_best_total.pth"
    torch.save(content | {"model": weights}, path)
    # Each pixel of the input lies amid four of the photo that are alike, so no rounding tells the two resizings apart.
    coarse = np.random.default_rng(0).integers(0, 256, (240, 240, 3), np.uint8)
    photo = Image.fromarray(np.roll(coarse.repeat(2, 0).repeat(2, 1), (1, 1), (0, 1)))

    expected = RFDETR.from_checkpoint(path, device="cpu").predict(photo, threshold=0.0)
    found = memdet.Detector.load(path, device="cpu").predict(photo, threshold=0.0).detections

    expected = expected[expected.data["class_name"] != "__background__"]
    found = found[: len(expected)]
    assert len(expected) > 3 and [each.label for each in found] == list(expected.data["class_name"])
    assert 0.02 < expected.mask.mean() < 0.98
    assert (np.stack([decode(each.mask) for each in found]) != expected.mask).mean() < 1e-4
