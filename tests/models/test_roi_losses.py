from dataclasses import replace

import pytest
import tiny
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, generalized_box_iou

from memdet.errors import ConfigError
from memdet.models.overlap import paired_iou
from memdet.models.vitdet import ViTDetSpec
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.roi_losses import SampledRoIs, box_losses, sample_rois
from memdet.models.vitdet.targets import RARITY_POWER, RandomStream, Targets

LIKE = torch.zeros(())


def test_paired_overlaps_equal_torchvisions_tables():
    first, second = tiny.sample(200, seed=1).instances.boxes, tiny.sample(200, seed=2).instances.boxes
    expected = box_iou(first, second).diagonal(), generalized_box_iou(first, second).diagonal()
    torch.testing.assert_close(paired_iou(first, second), expected)


@pytest.mark.parametrize(("classes", "weights"), [([0, 1, 2], [1, 1, 1]), ([0, 0, 1], [1, 1, 2**RARITY_POWER])])
def test_balanced_positives_follow_the_objects_and_not_their_candidates(classes, weights):
    sample = tiny.relabelled(tiny.sample(3), classes=torch.tensor(classes))
    targets = Targets.of([replace(sample, seed=seed) for seed in range(2000)], LIKE, balanced=True)
    objects = torch.tensor([0] * 60 + [1] * 6 + [2] * 2 + [2] * 10).expand(2000, -1)
    positive = (torch.arange(78) < 68).expand(2000, -1)
    crowding = targets.crowding(positive, objects)

    firsts = box_ops.sample(positive, ~positive, 4, 1, targets.random(RandomStream.ROIS, 78), crowding)[0][:, 0]

    shares = objects[0, firsts].bincount() / len(firsts)
    torch.testing.assert_close(shares, torch.tensor(weights) / sum(weights), atol=0.035, rtol=0)


@pytest.mark.parametrize("balanced", [False, True])
def test_jittered_boxes_fill_the_foreground_when_no_proposal_is_any_good(balanced):
    targets, useless = Targets.of([tiny.sample(2)], LIKE, balanced), torch.tensor([[[0.0, 0, 1, 1]] * 40])
    spec = ViTDetSpec(roi_samples=32, foreground_share=0.5)

    without, with_them = (sample_rois(replace(spec, jittered_rois=count), useless, targets) for count in (0, 40))

    assert (without.foreground.sum(), with_them.foreground.sum()) == (2, 16)
    assert len(with_them.boxes[0, :16].unique(dim=0)) == 16
    assert (box_iou(with_them.boxes[0, :16], targets.boxes[0]).amax(1) >= 0.5).all()


def test_soft_labels_and_the_giou_loss_on_a_worked_example():
    sample = tiny.relabelled(tiny.sample(1), boxes=torch.tensor([[0.0, 0, 10, 10]]), classes=torch.tensor([1]))
    boxes = torch.tensor([[0.0, 0, 10, 8], [30, 30, 40, 40]])  # an IoU of 0.8, and background
    rois = SampledRoIs(boxes[None], *map(torch.tensor, ([[0, 0]], [[True, False]], [[True, True]])))
    spec, logits = ViTDetSpec(num_classes=2, soft_labels=True, giou_weight=4.0), torch.randn(2, 3)

    losses = box_losses(spec, 0, logits[None], torch.zeros(1, 2, 2, 4), rois, Targets.of([sample], LIKE))

    torch.testing.assert_close(losses["loss_cls"], F.cross_entropy(logits, torch.tensor([[0, 0.8, 0.2], [0, 0, 1]])))
    assert losses["loss_box_reg"].item() == pytest.approx(4 * 0.2 / 2)


@pytest.mark.parametrize(
    "wrong", [{"anchor_iou": 0.2}, {"foreground_share": 0}, {"giou_weight": -1}, {"anchor_size": "small"}]
)
def test_impossible_values_name_their_key(wrong):
    with pytest.raises(ConfigError, match=f"model.{next(iter(wrong))}"):
        ViTDetSpec.of(wrong)
