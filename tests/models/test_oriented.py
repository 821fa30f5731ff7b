"""ViTDet with oriented boxes."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
import tiny
import torch
from fake_cuda import backward, on_a_fake_card
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from turned_boxes import angles, gap, rectangle, rectangles

from memdet.execution import DeviceProfile, Execution
from memdet.models.overlap import paired_iou
from memdet.models.vitdet import ViTDetSpec, oriented
from memdet.models.vitdet.roi_losses import SampledRoIs, box_losses, sample_rois
from memdet.models.vitdet.rpn import Candidates
from memdet.models.vitdet.targets import Targets
from memdet.structures import Instances, Sample
from memdet.structures.affine import box_corners, hull

KINDS = ["vitdet", "small", "cascade"]
# Eight objects with sides of 12 to 1, which lie side by side on a diagonal and touch.
ROW = np.array([rectangle(30 + 5 * index / 2**0.5, 60 - 5 * index / 2**0.5, 60, 5, 45) for index in range(8)])


def sample_of(corners, side=96):
    corners = torch.tensor(np.array(corners), dtype=torch.float32)
    boxes = torch.from_numpy(hull(corners.numpy())).clamp(0, side)
    instances = Instances(boxes, torch.zeros(len(corners), dtype=torch.int64), corners=corners)
    return Sample(torch.zeros(3, side, side, dtype=torch.uint8), instances)


def turned_sample(objects, seed=0):
    """`tiny.sample`, with each box turned. Some then reach beyond the image."""
    sample, rng = tiny.sample(objects, seed=seed), np.random.default_rng(seed)
    boxes = sample.instances.boxes.numpy()
    corners = [rectangle(*(box[:2] + box[2:]) / 2, *(box[2:] - box[:2]), rng.uniform(0, 180)) for box in boxes]
    corners = np.array(corners, np.float32).reshape(-1, 4, 2)
    boxes = hull(corners).clip(0, (96, 64, 96, 64)).astype(np.float32)
    return tiny.relabelled(sample, boxes=torch.from_numpy(boxes), corners=torch.from_numpy(corners))


def labels_of(corners):
    table = oriented.label_table(Instances(hull(corners), np.zeros(len(corners)), corners=corners))
    return oriented.OrientedLabels.from_table(torch.from_numpy(table))


def polygon_iou(first, second):
    first, second = shapely.polygons(np.asarray(first)), shapely.polygons(np.asarray(second))
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def losses_and_gradients(model, samples, images_in_step, execution):
    losses = model.losses(samples, [images_in_step], execution)
    return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()), materialize_grads=True)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(rectangles | st.builds(lambda degrees: rectangle(5, 5, 20, 20, degrees), angles))
@example(rectangle(0, 0, 20, 20, 45))
@example(rectangle(0, 0, 300, 1, -45))
def test_any_rectangle_or_square_is_decoded_to_itself(corners):
    labels = labels_of(corners[None])
    assert gap(oriented.decode(labels.hulls, labels.orientations)[0].numpy(), corners) < 1e-6


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(rectangles, st.integers(0, 3), st.sampled_from([1, -1]))
def test_a_label_does_not_depend_on_the_order_of_its_corners(corners, start, direction):
    reordered = np.roll(corners, start, axis=0)[::direction]
    np.testing.assert_allclose(oriented.encode(reordered[None]), oriented.encode(corners[None]), atol=1e-9)


@pytest.mark.parametrize("sides", [(40, 40), (41, 40), (40, 20), (10, 50)])
def test_the_loss_has_no_seam_in_a_whole_turn_and_tells_every_angle_of_a_square(sides):
    degrees = np.arange(0, 360.25, 0.5)
    labels = labels_of(np.array([rectangle(0, 0, *sides, angle) for angle in degrees]))

    losses = oriented.orientation_loss(labels.orientations[60], labels).numpy()  # of a prediction of 30 degrees

    assert np.abs(np.diff(losses)).max() < 0.05 * losses.max()
    period = 90 if sides == (40, 40) else 180
    assert degrees[losses < 1e-9].tolist() == list(range(30, 360, period))


def test_the_soft_label_is_near_the_polygons_iou_where_the_hulls_iou_is_not():
    rng = np.random.default_rng(0)
    corners = np.array([rectangle(0, 0, 60, rng.uniform(5, 30), rng.uniform(0, 180)) for _ in range(300)])
    labels = labels_of(corners)
    hulls = labels.hulls + torch.from_numpy(rng.normal(0, 3, (300, 1, 2)) + rng.normal(0, 1, (300, 2, 2))).flatten(1)
    orientations = labels.orientations + torch.from_numpy(rng.normal(0, 0.15, (300, 3)))
    expected = polygon_iou(oriented.decode(hulls, orientations), corners)
    hull_iou, _ = paired_iou(hulls, labels.hulls)

    estimate = oriented.estimate_iou(hulls, orientations, hull_iou, labels)

    assert np.abs(estimate.numpy() - expected).mean() < 0.1
    assert (estimate.numpy() - expected).max() < 0.2 and (hull_iou.numpy() - expected).max() > 0.5


def test_in_a_dense_diagonal_row_every_object_keeps_its_proposal_and_its_own_roi():
    targets = Targets.of([sample_of(ROW)], torch.zeros(()), oriented=True)
    candidates = Candidates(targets.boxes, -torch.arange(8.0)[None], torch.zeros(8, dtype=torch.int64), [8])

    def proposals(is_oriented):
        rpn = tiny.model(oriented=is_oriented).proposal_generator
        return rpn.select(candidates, targets.limits, DeviceProfile())

    assert proposals(False)[0].any(dim=1).sum() == 4  # the usual threshold would lose every other one
    assert proposals(True).equal(targets.boxes)
    rois = sample_rois(ViTDetSpec(oriented=True), proposals(True), targets)
    assert rois.boxes[0].equal(targets.boxes[0, rois.gt_indices[0]]) and rois.foreground.all()


def test_a_box_between_two_diagonal_neighbours_is_taught_a_low_score():
    targets = Targets.of([sample_of(ROW)], torch.zeros(()), oriented=True)
    between = targets.boxes[:, :2].mean(dim=1, keepdim=True)
    rois = SampledRoIs(between, *map(torch.tensor, ([[0]], [[True]], [[True]])))
    deltas = torch.cat([torch.zeros(4), labels_of(ROW).orientations[0].float()]).view(1, 1, 1, 7)
    logits = torch.zeros(1, 1, 2, requires_grad=True)

    box_losses(ViTDetSpec(num_classes=1, oriented=True), 0, logits, deltas, rois, targets)["loss_cls"].backward()

    taught = 0.5 - logits.grad[0, 0, 0].item()  # cross-entropy's gradient is the probability less the label
    assert paired_iou(between[0, 0], targets.boxes[0, 0])[0] > 0.85
    assert (
        taught == pytest.approx(polygon_iou(ROW[:2].mean(axis=0), ROW[0]), abs=1e-4) == pytest.approx(1 / 3, abs=1e-4)
    )


@pytest.mark.parametrize("cascade", [False, True])
def test_detection_keeps_a_dense_diagonal_row_and_drops_its_duplicates(cascade):
    spec, labels = ViTDetSpec(num_classes=2, oriented=True, cascade=cascade, max_detections=10), labels_of(ROW)
    rois = torch.cat([labels.hulls, labels.hulls + 0.5])[None]
    scores = torch.stack([torch.zeros(16), torch.linspace(0.9, 0.2, 16)], dim=1)[None]
    deltas = torch.zeros(1, 16, 1 if cascade else 2, 7, dtype=torch.float64)
    deltas[0, :, -1, 4:] = labels.orientations.repeat(2, 1)
    limits = torch.full((1, 1, 4), 70.0)

    boxes, found_scores, classes, corners = oriented.select_detections(
        spec, oriented.box_ops.BoxCoder(), rois, scores, deltas, limits, 32, 0.05
    )

    assert found_scores[0].tolist() == [*scores[0, :8, 1].tolist(), 0, 0] and classes[0].tolist() == [1] * 8 + [0, 0]
    assert max(map(gap, corners[0, :8].numpy(), ROW)) < 1e-6  # so the corners are not clipped
    np.testing.assert_allclose(boxes[0, :8], hull(ROW).clip(0, 70), atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_depends_on_neither_the_split_nor_recomputation_nor_the_device(kind):
    model = tiny.model(kind, oriented=True).double()
    samples = [turned_sample(objects, seed) for seed, objects in enumerate((0, 1, 30))]
    alone = [losses_and_gradients(model, [sample], 3, Execution()) for sample in samples]

    on_a_card = Execution(DeviceProfile("cuda"), recompute=frozenset(model.recomputable()))
    losses, gradients = losses_and_gradients(model, samples, 3, on_a_card)

    assert losses["loss_orientation_stage0" if kind == "cascade" else "loss_orientation"] > 0
    torch.testing.assert_close(losses, {name: sum(own[name] for own, _ in alone) for name in losses}, rtol=1e-9, atol=0)
    expected = [sum(parts) for parts in zip(*(own for _, own in alone), strict=True)]
    torch.testing.assert_close(list(gradients), expected, rtol=1e-7, atol=1e-10)


def test_labels_without_corners_or_without_thickness_give_finite_gradients():
    model, upright = tiny.model("small", oriented=True), tiny.sample(3)
    with_corners = tiny.relabelled(upright, corners=torch.from_numpy(box_corners(upright.instances.boxes.numpy())))
    torch.testing.assert_close(*(model.losses([sample], [1], Execution()) for sample in (upright, with_corners)))

    _, gradients = losses_and_gradients(model, [sample_of([rectangle(40, 40, 30, 0, 30)])], 1, Execution())
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("kind", KINDS)
def test_detections_are_rectangles_in_their_boxes_whatever_the_batch_and_the_device(kind):
    model = tiny.model(kind, oriented=True, score_threshold=0.25).double().eval()
    images = [tiny.sample(0, seed=seed).image for seed in range(2)]

    together = model.detect(images, Execution(DeviceProfile("cuda")))

    for image, found in zip(images, together, strict=True):
        torch.testing.assert_close(found.arrays(), model.detect([image], Execution())[0].arrays(), rtol=1e-9, atol=1e-9)
        corners = found.corners.numpy()
        assert len(found) == len(found.masks) > 2 and found.scores.min() > 0.25
        np.testing.assert_allclose(found.boxes, hull(corners).clip(0, (96, 64, 96, 64)))
        np.testing.assert_allclose(
            ((corners[:, 1] - corners[:, 0]) * (corners[:, 3] - corners[:, 0])).sum(1), 0, atol=1e-9
        )
        rivals = (found.classes[:, None] == found.classes).numpy() & ~np.eye(len(found), dtype=bool)
        assert polygon_iou(corners[:, None], corners[None])[rivals].max() <= model.spec.nms_threshold


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "broken", ["", "proposal_generator.rpn_head.anchor_deltas", "roi_heads.box_predictor.orientation_pred"]
)
def test_a_model_that_is_unsure_or_gives_no_number_finds_nothing(broken, device):
    model = tiny.model(oriented=True, score_threshold=0.05 if broken else 0.99).eval()
    if broken:
        model.get_submodule(broken).bias.data.fill_(torch.nan)
    (found,) = model.detect([tiny.sample(0).image], Execution(DeviceProfile(device)))
    assert found.corners.shape == (0, 4, 2)
    assert found.is_finite() == ("orientation" not in broken)


def test_a_step_waits_only_for_the_proposals_nms_and_the_boxes_stay_in_fp32():
    model, samples = tiny.model("small", oriented=True, drop_path=0.0), [turned_sample(0), turned_sample(5)]
    execution = Execution(DeviceProfile("cuda", (8, 6), precision="bf16"))

    with on_a_fake_card(model, torch.bfloat16) as card:
        gradients = backward(sum(model.losses(samples, [2], execution).values()))
        reads = list(card.reads)
        (found,) = model.eval().detect([samples[0].image], replace(execution, worst_case=True))

    assert reads == ["nms", "nms"] and set(gradients) == set(model.parameters())
    assert (found.corners.device.type, found.corners.dtype) == ("cuda", torch.float32)


@pytest.mark.parametrize("kind", ["vitdet", "cascade"])
def test_from_upright_weights_it_starts_by_finding_their_boxes_and_its_weights_serve_an_upright_model(kind, tmp_path):
    same = dict(pre_nms_topk=[1, 1], max_detections=5)  # one proposal on a level leaves the proposals' NMS no say
    upright, turned = tiny.model(kind, **same).eval(), tiny.model(kind, seed=1, oriented=True, **same).eval()
    save_file(upright.state_dict(), tmp_path / "upright.safetensors")

    notes = turned.load_pretrained(str(tmp_path / "upright.safetensors"), list("abc"))

    expected, found = (model.detect([tiny.sample(0).image], Execution())[0] for model in (upright, turned))
    assert "upright" in " ".join(notes) and len(found) == 5
    torch.testing.assert_close((found.boxes, found.scores), (expected.boxes, expected.scores), atol=1e-3, rtol=0)
    np.testing.assert_allclose(found.corners, box_corners(hull(found.corners.numpy())), atol=1e-3)

    save_file(turned.state_dict(), tmp_path / "turned.safetensors")
    again = tiny.model(kind, seed=2, **same)
    assert "oriented" in " ".join(again.load_pretrained(str(tmp_path / "turned.safetensors"), list("abc")))
    torch.testing.assert_close(again.state_dict(), upright.state_dict())
