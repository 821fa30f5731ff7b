"""detectron2's own heads are the oracle: same weights, same feature maps, same sampled anchors and RoIs."""

import pytest
import tiny
import torch
from torch import nn

from memdet.execution import DeviceProfile, Execution
from memdet.models.vitdet import boxes as box_ops
from memdet.models.vitdet.pooler import Pooler
from memdet.models.vitdet.targets import RandomStream, Targets

pytestmark = pytest.mark.detectron2
LEVELS = ["p2", "p3", "p4", "p5", "p6"]
HEIGHT, WIDTH, PADDED = 500, 600, (512, 608)


class PlainChannelNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        unit = centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt()
        return unit * self.weight[:, None, None] + self.bias[:, None, None]


def their_heads(ours):
    from detectron2.layers import ShapeSpec
    from detectron2.modeling import roi_heads as heads
    from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
    from detectron2.modeling.box_regression import Box2BoxTransform
    from detectron2.modeling.matcher import Matcher
    from detectron2.modeling.poolers import ROIPooler
    from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
    from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

    spec = ours.spec
    rpn = RPN(
        in_features=LEVELS,
        head=StandardRPNHead(in_channels=16, num_anchors=3, conv_dims=[-1, -1]),
        anchor_generator=DefaultAnchorGenerator(
            sizes=[[32], [64], [128], [256], [512]], aspect_ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64], offset=0.0
        ),
        anchor_matcher=Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True),
        box2box_transform=Box2BoxTransform((1.0, 1.0, 1.0, 1.0)),
        batch_size_per_image=spec.anchor_samples,
        positive_fraction=0.5,
        pre_nms_topk=spec.pre_nms_topk,
        post_nms_topk=spec.post_nms_topk,
    )
    stages = [(0.5, 10, 5), (0.6, 20, 10), (0.7, 30, 15)][: 3 if spec.cascade else 1]
    box_heads = [
        heads.FastRCNNConvFCHead(
            ShapeSpec(channels=16, height=7, width=7), conv_dims=[16, 16], fc_dims=[32], conv_norm=PlainChannelNorm
        )
        for _ in stages
    ]
    predictors = [
        heads.FastRCNNOutputLayers(
            ShapeSpec(channels=32),
            box2box_transform=Box2BoxTransform((shift, shift, scale, scale)),
            num_classes=3,
            test_score_thresh=spec.score_threshold,
            test_topk_per_image=spec.max_detections,
            cls_agnostic_bbox_reg=spec.cascade,
        )
        for _, shift, scale in stages
    ]
    matchers = [Matcher([iou], [0, 1]) for iou, _, _ in stages]
    shared = dict(
        num_classes=3,
        batch_size_per_image=spec.roi_samples,
        positive_fraction=0.25,
        box_in_features=LEVELS[:4],
        box_pooler=ROIPooler(7, (1 / 4, 1 / 8, 1 / 16, 1 / 32), 0, "ROIAlignV2"),
        mask_in_features=LEVELS[:4],
        mask_pooler=ROIPooler(14, (1 / 4, 1 / 8, 1 / 16, 1 / 32), 0, "ROIAlignV2"),
        mask_head=heads.MaskRCNNConvUpsampleHead(
            ShapeSpec(channels=16, height=14, width=14), num_classes=3, conv_dims=[16, 16], conv_norm=PlainChannelNorm
        ),
    )
    if spec.cascade:
        roi_heads = CascadeROIHeads(
            box_heads=box_heads, box_predictors=predictors, proposal_matchers=matchers, **shared
        )
    else:
        only = dict(box_head=box_heads[0], box_predictor=predictors[0], proposal_matcher=matchers[0])
        roi_heads = heads.StandardROIHeads(**only, **shared)
    theirs = nn.ModuleDict({"proposal_generator": rpn, "roi_heads": roi_heads})
    theirs.load_state_dict({name: value for name, value in ours.state_dict().items() if "backbone" not in name})
    return theirs


@pytest.fixture(params=["vitdet", "cascade"])
def pair(request):
    from detectron2.structures import ImageList

    ours = tiny.model(request.param, anchor_size=32, score_threshold=0.2, max_detections=40, roi_samples=48)
    sizes = [(-(-PADDED[0] // stride), -(-PADDED[1] // stride)) for stride in (4, 8, 16, 32, 64)]
    levels = [torch.randn(1, 16, *size, requires_grad=True) for size in sizes]
    return ours, their_heads(ours), levels, ImageList(torch.zeros(1, 3, *PADDED), [(HEIGHT, WIDTH)])


@pytest.fixture(params=["cpu", "cuda"])
def execution(request):
    return Execution(DeviceProfile(request.param))


@torch.no_grad()
def test_proposals_detections_and_masks_equal_detectron2s(pair, execution):
    ours, theirs, levels, images = pair
    features = dict(zip(LEVELS, levels, strict=True))
    their_proposals, _ = theirs.eval().proposal_generator(images, features)
    (expected,), _ = theirs.roi_heads(images, features, their_proposals)

    rpn = ours.eval().proposal_generator
    limits = torch.tensor([[[WIDTH, HEIGHT] * 2]]).float()
    proposals = rpn.propose(levels, rpn.anchors(levels), limits, execution.target)
    (found,) = ours.roi_heads.detect(Pooler(levels, 32, execution), proposals, limits, execution)

    assert len(expected) > 10
    torch.testing.assert_close(proposals[0], their_proposals[0].proposal_boxes.tensor, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.boxes, expected.pred_boxes.tensor, atol=1e-3, rtol=0)
    torch.testing.assert_close(found.scores, expected.scores)
    assert found.classes.equal(expected.pred_classes)
    torch.testing.assert_close(found.masks.probabilities, expected.pred_masks[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("objects", [0, 1, 9, 200])
def test_losses_and_gradients_equal_detectron2s(pair, execution, objects, monkeypatch):
    from detectron2.structures import BitMasks, Boxes, Instances
    from detectron2.utils.events import EventStorage

    ours, theirs, levels, images = pair
    sample = tiny.sample(objects, HEIGHT, WIDTH, seed=objects)
    purposes = iter([RandomStream.ANCHORS, RandomStream.ROIS])

    def our_draw(labels, count, positive_fraction, background):
        positive, negative = (labels != -1) & (labels != background), labels == background
        (random,) = Targets.of([sample], levels[0]).random(next(purposes), len(labels))
        chosen, is_positive, counted = box_ops.sample(positive, negative, count, int(count * positive_fraction), random)
        return chosen[is_positive], chosen[counted & ~is_positive]

    for module in ("proposal_generator.rpn", "roi_heads.roi_heads"):
        monkeypatch.setattr(f"detectron2.modeling.{module}.subsample_labels", our_draw)
    bitmaps = torch.zeros(objects, HEIGHT, WIDTH, dtype=torch.bool)
    for bitmap, crop in zip(bitmaps, sample.instances.masks, strict=True):
        height, width = crop.pixels.shape
        bitmap[crop.top : crop.top + height, crop.left : crop.left + width] = torch.from_numpy(crop.pixels)
    targets = Instances(
        (HEIGHT, WIDTH),
        gt_boxes=Boxes(sample.instances.boxes),
        gt_classes=sample.instances.classes,
        gt_masks=BitMasks(bitmaps),
    )
    features = dict(zip(LEVELS, levels, strict=True))
    with EventStorage():
        proposals, expected = theirs.proposal_generator(images, features, [targets])
        expected |= theirs.roi_heads(images, features, proposals, [targets])[1]

    monkeypatch.setattr(ours.backbone, "forward", lambda *_: (levels, None))
    found = ours.losses([sample], [1], execution)

    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    names = [name for name, _ in theirs.named_parameters()]
    gradients = [
        torch.autograd.grad(sum(losses.values()), [*levels, *map(model.get_parameter, names)], materialize_grads=True)
        for model, losses in ((ours, found), (theirs, expected))
    ]
    for name, mine, wanted in zip([*LEVELS, *names], *gradients, strict=True):
        assert (mine - wanted).norm() <= 1e-3 * wanted.norm() + 1e-8, name
