from itertools import permutations

import pytest
import tiny
import torch
from torchvision.ops import generalized_box_iou

from memdet.models import overlap
from memdet.models.set_prediction.losses import iou_aware_losses
from memdet.models.set_prediction.matcher import assign
from memdet.models.set_prediction.targets import Targets, to_corners


@pytest.mark.parametrize("table_elements", [1, 50, 2**22])
def test_each_set_gets_the_cheapest_of_all_assignments_however_the_table_is_filled(table_elements, monkeypatch):
    monkeypatch.setattr(overlap, "TABLE_ELEMENTS", table_elements)
    torch.manual_seed(0)
    costs, boxes = torch.randn(2, 3, 2, 4, 3), torch.rand(2, 3, 2, 4, 4)
    objects = Targets.of([tiny.sample(3), tiny.sample(2, seed=1)], boxes)

    found = assign(costs, boxes, objects)

    for place in torch.cartesian_prod(*map(torch.arange, boxes.shape[:3])).tolist():
        place, count = tuple(place), objects.counts[place[-1]]
        true, classes = objects.boxes[place[-1], :count], objects.classes[place[-1], :count]
        table = costs[place][:, classes] + 5 * torch.cdist(boxes[place], true, p=1)
        table -= 2 * generalized_box_iou(to_corners(boxes[place]), to_corners(true))
        best = list(min(permutations(range(4), count), key=lambda queries: table[queries, range(count)].sum()))
        assert found.matched[place].sum() == count and found.boxes[place][best].equal(true)


def test_the_iou_aware_loss_of_a_worked_example():
    objects = Targets([1], torch.tensor([[0]]), torch.tensor([[[0.5, 0.5, 0.4, 0.4]]]), None)
    boxes = torch.tensor([[[0.5, 0.5, 0.4, 0.2], [0.1, 0.1, 0.1, 0.1]]])
    scores = torch.tensor([[[0.8], [0.3]]])
    # The match has an IoU of 0.5, so its target is 0.8^0.25 × 0.5^0.75 = 0.5623. The other query adds -0.3² log(0.7).
    expected = 0.5623 * 0.22314 + 0.4377 * 1.60944 + 0.09 * 0.35667
    losses, _ = iou_aware_losses(scores.logit(), boxes, objects, 1)
    assert [loss.item() for loss in losses.values()] == pytest.approx([expected, 5 * 0.2, 2 * 0.5], rel=1e-3)


@pytest.mark.parametrize("logit", [-200.0, 200.0])
def test_scores_that_round_to_0_or_1_leave_losses_and_gradients_finite(logit):
    logits, boxes = torch.full((1, 5, 3), logit, requires_grad=True), torch.rand(1, 5, 4)
    loss = sum(iou_aware_losses(logits, boxes, Targets.of([tiny.sample(2)], boxes), 2)[0].values())
    assert loss.isfinite() and torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_queries_in_ignored_regions_are_found_for_all_sets_in_tables_of_bounded_size(monkeypatch):
    sizes, whole = [], overlap.intersections

    def recorded(*boxes):
        for part, table in whole(*boxes):
            sizes.append(table.numel())
            yield part, table

    monkeypatch.setattr(overlap, "TABLE_ELEMENTS", 100)
    monkeypatch.setattr(overlap, "intersections", recorded)
    torch.manual_seed(0)
    boxes, ignored = torch.rand(5, 2, 10, 4) * torch.tensor([1, 1, 0.2, 0.2]), to_corners(torch.rand(2, 9, 4))
    nothing = Targets([0, 0], torch.zeros(2, 1, dtype=torch.int64), torch.zeros(2, 1, 4), ignored)

    counted = assign(torch.zeros(5, 2, 10, 3), boxes, nothing).counted

    own, regions = to_corners(boxes)[..., None, :], ignored[:, None]
    shared = (own[..., 2:].minimum(regions[..., 2:]) - own[..., :2].maximum(regions[..., :2])).clamp(min=0).prod(-1)
    assert counted.equal(shared.amax(-1) < boxes[..., 2:].prod(-1) / 2) and counted.any() and not counted.all()
    assert max(sizes) <= 2 * 100
