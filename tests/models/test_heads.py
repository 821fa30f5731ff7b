from dataclasses import replace

import pytest
import tiny
import torch
from torchvision.ops import batched_nms, box_iou, roi_align

from memdet.execution import DeviceProfile, Execution
from memdet.models import overlap
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet import mask_loss, nms
from memdet.models.vitdet.targets import RandomStream, Targets
from memdet.structures import CropMasks, MaskCrop


def test_matching_in_chunks_equals_the_whole_table(monkeypatch):
    monkeypatch.setattr(overlap, "TABLE_ELEMENTS", 1000)
    candidates, objects = tiny.sample(300, seed=1).instances.boxes, tiny.sample(50, seed=2).instances.boxes
    table = box_iou(objects, candidates)

    iou, best, is_closest = box_ops.match(candidates, objects)

    torch.testing.assert_close(iou, table.amax(0))
    assert best.equal(table.argmax(0))
    assert is_closest.equal((table == table.amax(1, keepdim=True)).any(0))


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"), [(50, 50, (4, 12)), (2, 50, (2, 14)), (50, 3, (4, 3)), (0, 0, (0, 0))]
)
def test_sampling_takes_its_share_of_positives_and_fills_up_with_negatives(positives, negatives, expected):
    index = torch.arange(120)
    positive, negative = index < positives, index >= 120 - negatives
    chosen, is_positive, counted = box_ops.sample(positive, negative, 16, 4, torch.rand(120))

    assert len(chosen.unique()) == 16
    assert (is_positive.sum().item(), (counted & ~is_positive).sum().item()) == expected
    assert positive[chosen[is_positive]].all() and negative[chosen[counted & ~is_positive]].all()


def test_sampling_is_uniform():
    targets = Targets.of([replace(tiny.sample(0, 32, 32), seed=seed) for seed in range(1500)], torch.zeros(()))
    positive = (torch.arange(20) < 8).expand(1500, -1)
    draws = box_ops.sample(positive, ~positive, 8, 2, targets.random(RandomStream.ROIS, 20))[0]
    shares = draws.flatten().bincount() / len(draws)
    torch.testing.assert_close(shares, torch.where(positive[0], 2 / 8, 6 / 12), atol=0.05, rtol=0)


@pytest.mark.parametrize("convs", [1, 2])
def test_the_rpn_head_gives_the_same_from_neighbourhoods_as_from_whole_maps(convs):
    head = tiny.model(rpn_convs=convs).proposal_generator.rpn_head.double()
    sizes = [(6, 8), (3, 4), (1, 2)]
    levels = [torch.randn(2, 16, *size, dtype=torch.float64, requires_grad=True) for size in sizes]
    logits, deltas = (torch.cat(parts, 1) for parts in zip(*map(head, levels), strict=True))
    images, anchors = torch.cartesian_prod(torch.arange(2), torch.arange(logits.shape[1])).T

    def with_gradients(logits, deltas):
        loss = logits.sin().sum() + deltas.cos().sum()
        return logits, deltas, torch.autograd.grad(loss, [*levels, *head.parameters()])

    torch.testing.assert_close(
        with_gradients(*head.forward_at(levels, images, anchors)),
        with_gradients(logits.flatten(), deltas.flatten(0, 1)),
    )


@pytest.mark.parametrize("stack_pixels", [1, 1000, 2**22])
def test_mask_targets_from_stacked_crops_equal_those_from_whole_masks(stack_pixels, monkeypatch):
    monkeypatch.setattr(mask_loss, "STACK_PIXELS", stack_pixels)
    torch.manual_seed(0)
    places = [(0, 0, 20, 30), (20, 10, 33, 9), (66, 44, 20, 30), (0, 50, 14, 96), (90, 0, 5, 6), (40, 40, 1, 1)]
    whole, crops = torch.zeros(len(places), 1, 64, 96, dtype=torch.float64), []
    for plane, (left, top, height, width) in zip(whole, places, strict=True):
        plane[0, top : top + height, left : left + width] = pixels = torch.rand(height, width) > 0.3
        crops.append(MaskCrop(left, top, pixels.numpy()))
    samples = [tiny.relabelled(tiny.sample(3), masks=CropMasks(part)) for part in (crops[:3], crops[3:])]
    corners = torch.tensor([[0, 0, 9.3, 7.1], [80.2, 50.7, 96, 64], [0, 0, 96, 64], [88.1, 0, 96, 7.7]])
    rois = torch.cat([tiny.sample(60).instances.boxes, corners]).double()
    objects, rois = torch.arange(len(places)).repeat_interleave(len(rois)), rois.repeat(len(places), 1)

    found = mask_loss.mask_targets(samples, mask_loss.has_mask(samples, 3), objects, rois, 28, Execution())

    expected = roi_align(whole, torch.cat([objects[:, None], rois], 1), 28, aligned=True)[:, 0]
    decided = (expected - 0.5).abs() > 1e-9
    assert found.any() and found[decided].equal(expected[decided] > 0.5)


def test_an_object_without_a_mask_is_left_out_of_the_mask_loss_alone():
    model, whole = tiny.model(), tiny.sample(4)
    bare = tiny.relabelled(whole, masks=CropMasks([None] * 4))
    with_masks, without = (model.losses([sample], [1], Execution()) for sample in (whole, bare))

    assert with_masks.pop("loss_mask") > 0 and without.pop("loss_mask") == 0
    torch.testing.assert_close(without, with_masks)


@pytest.mark.parametrize("kind", ["vitdet", "cascade"])
def test_the_worst_case_fills_every_cap_even_when_nothing_is_found(kind):
    model = tiny.model(kind, score_threshold=0.99, max_detections=20)
    rois = []
    model.roi_heads.mask_head.register_forward_pre_hook(lambda _, inputs: rois.append(len(inputs[0])))
    sample = tiny.sample(1)

    model.losses([sample], [1], Execution(worst_case=True))
    model.eval().detect([sample.image], Execution(worst_case=True))
    (found,) = model.detect([sample.image], Execution())

    assert rois == [24 // 4, 20, 0]
    assert found.masks.probabilities.shape == (0, 28, 28)


def losses_and_gradients(model, samples, device="cpu"):
    losses = model.losses(samples, model.normalisers(samples), Execution(DeviceProfile(device)))
    return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("kind", ["vitdet", "small", "cascade"])
def test_a_cards_fixed_shapes_teach_what_the_cpu_learns_image_by_image(kind):
    # NMS leaves fewer proposals than there are places, and fewer than the RoIs to draw.
    model = tiny.model(kind, pre_nms_topk=[8, 8], roi_samples=64).double()
    samples = [tiny.sample(objects, 64 + 8 * seed, seed=seed) for seed, objects in enumerate((0, 1, 50, 5))]
    samples[3] = tiny.relabelled(samples[3], masks=CropMasks([None, *samples[3].instances.masks[1:]]))
    samples[3] = replace(samples[3], ignored=torch.tensor([[0.0, 0, 50, 50]]))
    alone = [losses_and_gradients(model, [sample]) for sample in samples]

    losses, gradients = losses_and_gradients(model, samples, "cuda")

    expected = {name: sum(own[name] for own, _ in alone) / 4 for name in losses}
    torch.testing.assert_close(losses, expected, rtol=1e-9, atol=0)
    expected = [sum(parts) / 4 for parts in zip(*(own for _, own in alone), strict=True)]
    torch.testing.assert_close(list(gradients), expected, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_images_detections_do_not_depend_on_its_batch(kind, device):
    changes = {"square_pad": False, "post_nms_topk": [50, 200], "score_threshold": 0.25}
    model = tiny.model(kind, max_detections=60, **(changes if tiny.family_of(kind) == "vitdet" else {})).double().eval()
    sizes = [(64, 96), (32, 32), (48, 80), (64, 96)]
    images = [tiny.sample(0, *size, seed=seed).image for seed, size in enumerate(sizes)]
    alone = [model.detect([image], Execution())[0].arrays() for image in images]

    together = [found.arrays() for found in model.detect(images, Execution(DeviceProfile(device)))]

    assert all(len(boxes) for boxes, *_ in alone)
    torch.testing.assert_close(together, alone, rtol=1e-9, atol=1e-9)


def test_the_vits_tokens_reweigh_the_classes_and_leave_the_background_alone():
    predictor = tiny.model("small").roi_heads.box_predictor
    features, tokens = torch.randn(5, 32), torch.randn(5, 32, 2, 2)
    without, both = predictor(features)[0].softmax(1), predictor(features, tokens)[0].softmax(1)
    odds = without[:, :-1] * (tokens.flatten(1) @ predictor.cls_token_score.weight.T).exp()
    torch.testing.assert_close(both[:, -1], without[:, -1])
    torch.testing.assert_close(both[:, :-1], (1 - without[:, -1:]) * odds / odds.sum(1, keepdim=True))


def test_nms_in_calls_of_any_size_equals_torchvisions(monkeypatch):
    boxes, scores, counts = (
        tiny.sample(300).instances.boxes,
        torch.rand(300),
        [[100, 0, 30, 20], [0, 0, 0, 0], [5, 5, 140, 0]],
    )
    groups = torch.arange(12).repeat_interleave(torch.tensor(counts).flatten())
    expected = batched_nms(boxes, scores, groups, 0.3).sort().values
    for most in (1, 60, 1000):
        monkeypatch.setitem(nms.BOXES_PER_CALL, "cpu", most)
        kept, found = nms.grouped_nms(boxes, scores, groups % 4 * 100, counts, 0.3, DeviceProfile())
        assert kept.nonzero()[:, 0].equal(expected)
        assert found == (groups[expected] // 4).bincount().tolist()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_ignored_region_teaches_no_background_but_keeps_its_objects(kind):
    model, everywhere = tiny.model(kind), torch.tensor([[-999.0, -999, 999, 999]])
    empty, full = tiny.sample(0), tiny.sample(3)

    def losses(sample, ignored):
        return losses_and_gradients(model, [replace(sample, ignored=ignored)])[0]

    assert sum(losses(empty, None).values()) > 0 and sum(losses(empty, everywhere).values()) == 0
    torch.testing.assert_close(losses(full, everywhere + 5000), losses(full, None))
    name = "loss_rpn_loc" if tiny.family_of(kind) == "vitdet" else "loss_bbox"
    torch.testing.assert_close(losses(full, everywhere)[name], losses(full, None)[name])
    assert all(loss > 0 for name, loss in losses(full, everywhere).items() if "stage" not in name)


def test_a_box_is_ignored_from_half_its_own_area_in_one_region():
    regions = torch.tensor([[[0.0, 0, 10, 10], [12, 0, 20, 10]], [[0, 0, 0, 0], [0, 0, 0, 0]]])
    boxes = torch.tensor([[1.0, 1, 2, 2], [0, 5, 10, 15], [0, 5.1, 10, 15.1], [7, 0, 15, 10], [0, 0, 99, 99]])
    assert overlap.mostly_inside(boxes, regions).tolist() == [[True, True, False, False, False], [False] * 5]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_that_gives_no_number_finds_nothing(device):
    model = tiny.model("cascade").eval()
    model.proposal_generator.rpn_head.anchor_deltas.bias.data.fill_(torch.nan)
    found = model.detect([tiny.sample(0).image] * 2, Execution(DeviceProfile(device)))
    assert [tuple(own.masks.probabilities.shape) for own in found] == [(0, 28, 28)] * 2
