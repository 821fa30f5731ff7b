"""RF-DETR-Seg. test_rfdetr_masks_against_the_package.py has the comparison with the rfdetr package."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.mask import decode
from safetensors.torch import load_file
from saved_runs import photo, saved_run
from scipy.stats import kstest

import memdet
from memdet.cli import main
from memdet.config.selection import Selection
from memdet.errors import WeightsError
from memdet.execution import DeviceProfile, Execution, MemorySettings
from memdet.jobs.resolve import resolve
from memdet.memory.cards import find_card
from memdet.models.pretrained.sources import Pretrained
from memdet.models.rfdetr.mask_loss import MaskCriterion
from memdet.models.rfdetr.mask_targets import Points, TargetMasks
from memdet.models.set_prediction.losses import iou_aware_losses
from memdet.models.set_prediction.targets import Targets
from memdet.planner.tiers import preset_costs
from memdet.structures import CropMasks

CLASSES = ["a", "b", "c"]


def bitmaps(sample):
    whole = torch.zeros(len(sample.instances), *sample.size, dtype=torch.float64)
    for bitmap, crop in zip(whole, sample.instances.masks, strict=True):
        left, top, right, bottom = crop.box
        bitmap[top:bottom, left:right] = torch.from_numpy(crop.pixels)
    return whole


def read(maps, points, mode="bilinear"):
    """(n, h, w) maps at (n, P, 2) points."""
    return F.grid_sample(maps[:, None], 2 * points[:, None] - 1, mode, "border", align_corners=False)[:, 0, 0]


def plain_terms(logits, labels):
    probabilities = logits.sigmoid()
    dice = 1 - (2 * (probabilities * labels).sum(-1) + 1) / (probabilities.sum(-1) + labels.sum(-1) + 1)
    return 5 * F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(-1), 5 * dice


def losses_of(model, samples, execution=None):
    return model.losses(samples, model.normalisers(samples), execution or Execution())


@torch.no_grad()
def test_masks_equal_those_of_transformers_own_forward():
    model, image = tiny.model("seg").double().eval(), tiny.sample(0, 96, 96).image
    expected = model.network(model.pixels([image]))
    queries = expected.logits.flatten().topk(12).indices // 3

    (found,) = model.detect([image], Execution())

    torch.testing.assert_close(found.masks.values, expected.pred_masks[0, queries], rtol=0, atol=1e-5)


def test_costs_losses_and_gradients_equal_those_of_whole_masks_under_autograd():
    model, sample = tiny.model("seg").double(), tiny.sample(3)
    logits, boxes, factors = model.outputs_with_masks(model.pixels([sample.image]), Execution())
    criterion, truth = MaskCriterion(factors, [sample], groups=2), bitmaps(sample)
    costs = criterion.matching_costs()
    _, assignment = iou_aware_losses(logits, boxes, Targets.of([sample], boxes), 6, costs)
    found = criterion.losses(assignment, 6)

    points, expected = criterion.points, 0
    for stage, features in enumerate(factors.maps):
        masks = torch.einsum("qc,chw->qhw", factors.embeddings[stage, 0], features[0])
        masks = masks + factors.offsets[stage, 0, :, None, None]
        shared = points.for_matching[stage]
        pairs = read(masks, shared.expand(24, -1, -1)), read(truth, shared.expand(3, -1, -1), "nearest")[:, None]
        torch.testing.assert_close(costs[0].chunk(3, 1)[stage], sum(plain_terms(*torch.broadcast_tensors(*pairs))))

        objects = torch.from_numpy(assignment.object_of_query[2 * stage : 2 * stage + 2]).flatten()
        matched, candidates = masks[objects >= 0], points.shifted(points.candidates, stage)[0]
        uncertain = read(matched, candidates).abs().argsort()[:, :18]  # three quarters of 16 × 24 / 16 points
        chosen = torch.cat(
            [candidates.take_along_dim(uncertain[..., None], 1), points.shifted(points.fresh, stage)[0]], 1
        )
        terms = plain_terms(read(matched, chosen), read(truth[objects[objects >= 0]], chosen, "nearest"))
        expected = expected + torch.stack(terms).sum(1) / 6

    torch.testing.assert_close(torch.stack(list(found.values())), expected)
    inputs = [factors.embeddings, factors.offsets, *factors.maps]
    both = [torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (sum(found.values()), expected.sum())]
    torch.testing.assert_close(*both)


def test_crops_are_read_as_whole_bitmaps_would_be():
    samples, points = [tiny.sample(4), tiny.sample(2, seed=1)], torch.rand(2, 4, 500, 2, dtype=torch.float64)
    targets = TargetMasks.of(samples, points)

    found = targets.read(torch.from_numpy(targets.windows), points)

    assert found[0].equal(read(bitmaps(samples[0]), points[0], "nearest")) and found[0].any()
    assert found[1, :2].equal(read(bitmaps(samples[1]), points[1, :2], "nearest")) and not found[1, 2:].any()


def test_each_mask_has_uniform_points_of_its_own():
    points = Points.draw([3], [2], 1, (96, 96), torch.zeros(()))
    first, second = points.shifted(points.candidates, 0)[0]
    assert first.shape == (3 * 576, 2) and (first - second).abs().min() > 1e-3
    assert all(kstest(values, "uniform").pvalue > 0.01 for values in (*first.T, *second.T))


def test_objects_without_a_mask_teach_their_boxes_alone():
    model, masked, other = tiny.model("seg").double(), tiny.sample(3), tiny.sample(2, seed=1)
    alone = losses_of(model, [masked])
    for unmasked in (tiny.relabelled(other, masks=None), tiny.relabelled(other, masks=CropMasks([None, None]))):
        mixed = losses_of(model, [masked, unmasked])
        assert mixed["loss_mask_ce"].item() == pytest.approx(alone["loss_mask_ce"].item())
        assert mixed["loss_mask_dice"].item() == pytest.approx(alone["loss_mask_dice"].item())
        assert mixed["loss_bbox"].item() != pytest.approx(alone["loss_bbox"].item())
        assert losses_of(model, [unmasked])["loss_mask_dice"].item() == 0


def test_cards_before_ampere_get_the_same_losses():
    model, samples = tiny.model("seg").double(), [tiny.sample(3)]
    turing = Execution(DeviceProfile("cuda", (7, 5)))
    torch.testing.assert_close(losses_of(model, samples, turing), losses_of(model, samples))


def test_weights_are_stored_under_the_names_that_transformers_writes(tmp_path):
    model = tiny.model("seg")
    model.network.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    written = {name.removeprefix("model.").removeprefix("model."): tensor for name, tensor in stored.items()}
    torch.testing.assert_close(dict(model.state_dict()), written)


def test_a_model_for_boxes_keeps_its_detections_under_a_new_mask_head_and_a_deeper_decoder():
    source, model = tiny.model("rfdetr").eval(), tiny.model("seg", 1, patch_size=16, decoder_layers=4).eval()
    weights, image = Pretrained("a run", source.state_dict()), tiny.sample(0, 96, 96).image

    notes = model.load_pretrained(weights, CLASSES)

    (found,), (expected,) = (each.detect([image], Execution()) for each in (model, source))
    torch.testing.assert_close([found.boxes, found.scores], [expected.boxes, expected.scores], rtol=0, atol=1e-3)
    assert "mask head starts from random" in notes[0] and "2 layers is deepened to 4" in notes[1]
    with pytest.raises(WeightsError, match="has no mask head"):
        model.load_pretrained(weights, CLASSES, may_reset=False)


@torch.no_grad()
def test_smaller_patches_see_a_smaller_image_as_the_weights_saw_the_larger():
    source, model = tiny.model("rfdetr"), tiny.model("seg", 1, patch_size=12, position_size=48)
    model.load_pretrained(Pretrained("a run", source.state_dict()), CLASSES)
    patch = torch.randn(1, 3, 12, 12)

    found = model._vit.embeddings.patch_embeddings.projection(patch)

    enlarged = F.interpolate(patch, (16, 16), mode="bicubic")
    torch.testing.assert_close(found, source._vit.embeddings.patch_embeddings.projection(enlarged))


def test_data_with_boxes_alone_leaves_the_mask_head_out():
    source, model = tiny.model("seg"), tiny.model("seg", 1, masks=False)
    notes = model.load_pretrained(Pretrained("a run", source.state_dict()), CLASSES)
    assert model.state_dict()["class_embed.weight"].equal(source.state_dict()["class_embed.weight"])
    assert "segmentation_head" in notes[-1]


def test_a_tiled_run_scores_masks_and_finds_them_all_over_the_image(tmp_path):
    data = tiny.scenes(tmp_path / "data", 2, 1)
    selection = tiny.selection(
        "seg", data, tmp_path / "run", {"train.tile_size": 128, "train.max_iter": 1}, batch_size=2
    )
    run = memdet.train(**selection | {"preset": "rfdetr_seg_nano"})

    assert "segm/AP" in run.scores and (run.folder / "report.html").is_file()
    found = memdet.Detector.load(run.folder, device="cpu")(photo(None, 128, 400), threshold=0).detections
    columns = np.flatnonzero(np.any([decode(item.mask) for item in found], axis=(0, 1)))
    assert decode(found[0].mask).shape == (128, 400) and columns.min() < 128 and columns.max() > 272


def test_predict_draws_the_masks_and_writes_them_as_labels(tmp_path):
    run, image = saved_run(tmp_path / "run", "seg"), photo(tmp_path / "photos" / "a.png")
    flags = [f"--output={tmp_path / 'drawn'}", f"--labels={tmp_path / 'labels'}", "--label-format=coco"]

    assert main(["predict", str(run), str(image), "--threshold=0", "--device=cpu", *flags]) == 0

    found = memdet.Detector.load(run, device="cpu")(image, threshold=0).detections
    (labels,) = (tmp_path / "labels").rglob("*.json")
    written = COCO(labels)
    areas = [written.annToMask(item).sum() for item in written.dataset["annotations"] if item.get("segmentation")]
    expected = [decode(item.mask).sum() for item in found]
    assert len(areas) > 2 and areas == pytest.approx([area for area in expected if area], rel=0.05)


def test_transformers_loads_an_export_and_gives_the_masks_of_predict(tmp_path):
    from transformers import AutoImageProcessor, AutoModelForInstanceSegmentation

    detector = memdet.Detector.load(saved_run(tmp_path / "run", "seg"), device="cpu")
    memdet.export(detector, "transformers", tmp_path / "hub", photo(tmp_path / "check.png"))
    image = photo(None, 150, 200, seed=1)
    expected = [item for item in detector(image, threshold=0).detections if decode(item.mask).any()]

    processor = AutoImageProcessor.from_pretrained(tmp_path / "hub")
    inputs = processor(image.resize((96, 96), Image.Resampling.BILINEAR), return_tensors="pt")
    outputs = AutoModelForInstanceSegmentation.from_pretrained(tmp_path / "hub")(**inputs)
    (found,) = processor.post_process_instance_segmentation(outputs, 0, 0, [(150, 200)], return_binary_maps=True)

    assert len(expected) > 2 and 0 < found["segmentation"].float().mean() < 1
    assert (found["segmentation"].numpy() != np.stack([decode(item.mask) for item in expected])).mean() < 1e-4
    assert memdet.Detector.load(tmp_path / "hub", device="cpu")(image, threshold=0).detections[0].mask is not None


@pytest.mark.slow
@pytest.mark.parametrize("size", ["nano", "small", "medium", "large"])
def test_every_size_fits_6_gb_with_200_objects_in_an_image(size):
    card = find_card("6")
    # So many queries does such data get.
    costs = preset_costs(f"rfdetr_seg_{size}", card.target(), 200, {"model.queries": 250, "model.max_detections": 250})
    exact = MemorySettings(micro_batch_size=1, recomputed=0, optimizer_state="fp32")
    assert costs.job.settings.total_batch_size == 16
    assert costs.footprint(exact).peak_reserved_bytes <= card.budget_bytes


def write_published(folder, kind, **options):
    """A config.json and a preprocessor's config in the shape of the Hub's Roboflow/rf-detr-small or -seg-small."""
    import transformers

    side, patch_size = {"ObjectDetection": (512, 16), "InstanceSegmentation": (384, 12)}[kind]
    vit = dict(hidden_size=384, num_attention_heads=6, num_windows=2, image_size=side, patch_size=patch_size)
    backbone = transformers.RfDetrDinov2Config(**vit, out_features=["stage3", "stage6", "stage9", "stage12"])
    config = transformers.RfDetrConfig(
        backbone_config=backbone, architectures=[f"RfDetrFor{kind}"], decoder_n_points=2, num_labels=91, **options
    )
    config.save_pretrained(folder)
    transformers.RfDetrImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return config


def resolved(preset, weights, data=None):
    overrides = {"train.init_checkpoint": str(weights)} | ({"dataloader.dataset.source": str(data)} if data else {})
    return resolve(Selection(preset, overrides=overrides), "plan")


def test_weights_with_masks_choose_their_preset_and_crowded_data_raises_its_queries(tmp_path, real_data):
    write_published(tmp_path, "InstanceSegmentation", decoder_layers=4, num_queries=100)
    run = resolved(None, tmp_path, real_data / "nuclei")  # which has up to 198 objects in an image
    assert (run.name, run.config.model.masks) == ("rfdetr_seg_small", True)
    assert run.config.model.queries == run.config.model.max_detections == 248


def test_weights_for_boxes_leave_a_preset_for_masks_its_own_sizes(tmp_path):
    write_published(tmp_path, "ObjectDetection", decoder_layers=3)
    assert resolved(None, tmp_path).name == "rfdetr_small"
    model = resolved("rfdetr_seg_small", tmp_path).config.model
    assert (model.masks, model.image_size, model.position_size, model.decoder_layers) == (True, 384, 384, 4)


def test_a_preset_for_boxes_that_was_given_masks_passes_them_on_where_the_data_has_some(tmp_path, real_data):
    run = saved_run(tmp_path / "run", "seg", coco_weights="Roboflow/rf-detr-nano")
    assert resolved(None, run, real_data / "nuclei").config.model.masks
    assert not resolved(None, run, real_data / "microcontrollers").config.model.masks


@pytest.mark.slow
def test_a_file_of_the_published_shape_gives_the_masks_of_transformers(tmp_path):
    from transformers import RfDetrForInstanceSegmentation

    config = write_published(tmp_path, "InstanceSegmentation", decoder_layers=4, num_queries=100, layer_norm_eps=1e-6)
    torch.manual_seed(0)
    published = RfDetrForInstanceSegmentation(config).eval()
    published.save_pretrained(tmp_path)

    model, image = memdet.Detector.load(tmp_path, device="cpu").model.double(), tiny.sample(0, 384, 384).image

    (found,) = model.detect([image], Execution())
    with torch.no_grad():
        expected = published.double()(model.pixels([image]))
    queries = expected.logits.flatten().topk(100).indices // 91
    torch.testing.assert_close(found.masks.values, expected.pred_masks[0, queries], rtol=0, atol=1e-5)
