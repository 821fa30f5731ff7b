import pytest
import tiny
import torch
from torchvision.ops import box_iou, roi_align

from memdet.execution import Execution
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.truth import Truth
from memdet.structures import MaskCrop, Sample


def test_matching_in_chunks_equals_the_whole_table(monkeypatch):
    monkeypatch.setattr(box_ops, "IOU_CHUNK_ELEMENTS", 1000)
    candidates, objects = tiny.sample(300, seed=1).boxes, tiny.sample(50, seed=2).boxes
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
    chosen, is_positive, counted = box_ops.sample(positive, negative, 16, 4, torch.Generator().manual_seed(0))

    assert len(chosen.unique()) == 16
    assert (is_positive.sum().item(), (counted & ~is_positive).sum().item()) == expected
    assert positive[chosen[is_positive]].all() and negative[chosen[counted & ~is_positive]].all()


def test_sampling_is_uniform():
    positive = torch.arange(20) < 8
    draws = [box_ops.sample(positive, ~positive, 8, 2, torch.Generator().manual_seed(seed))[0] for seed in range(1500)]
    shares = torch.cat(draws).bincount() / len(draws)
    torch.testing.assert_close(shares, torch.where(positive, 2 / 8, 6 / 12), atol=0.05, rtol=0)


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
        with_gradients(*head.at(levels, images, anchors)), with_gradients(logits.flatten(), deltas.flatten(0, 1))
    )


@pytest.mark.parametrize(("left", "top"), [(0, 0), (20, 10), (66, 44)])
def test_a_mask_target_from_a_crop_equals_one_from_the_whole_mask(left, top):
    pixels = torch.rand(20, 30, generator=torch.Generator().manual_seed(0)) > 0.3
    whole = torch.zeros(1, 1, 64, 96, dtype=torch.float64)
    whole[..., top : top + 20, left : left + 30] = pixels
    rois = torch.cat([tiny.sample(60).boxes, torch.tensor([[0, 0, 9.3, 7.1], [80.2, 50.7, 96, 64]])]).double()
    sample = Sample(torch.zeros(3, 64, 96), rois[:1], torch.zeros(1), (MaskCrop(left, top, pixels.numpy()),))

    found = Truth.of(sample, whole).mask_within(0, rois, 28)

    expected = roi_align(whole, [rois], 28, aligned=True)[:, 0]
    decided = (expected - 0.5).abs() > 1e-9
    assert found.any() and found[decided].equal(expected[decided] > 0.5)


def test_an_object_without_a_mask_is_left_out_of_the_mask_loss_alone():
    model, whole = tiny.model(), tiny.sample(4)
    bare = Sample(whole.image, whole.boxes, whole.classes, (None,) * 4, whole.seed)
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
    assert found.masks.shape == (0, 28, 28)
