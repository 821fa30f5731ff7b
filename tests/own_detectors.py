"""Models as a user would write them. Import this file, or give it to --register."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import memdet
from memdet.models.vitdet import ViTDet


class Grid(memdet.DetectionModel):
    """The least that a model needs. Each cell of a grid says whether it holds the centre of an object."""

    def __init__(self, num_classes, width=8, norm=False, dropout=0.0, by_pass=False):
        super().__init__()
        self.by_pass = by_pass
        self.patches = nn.Conv2d(3, width, 16, 16)
        norm_layer = nn.BatchNorm2d(width) if norm else nn.Identity()
        self.body = nn.Sequential(norm_layer, nn.Conv2d(width, 8 * width, 1), nn.Dropout(dropout), nn.GELU())
        self.head = nn.Conv2d(8 * width, num_classes, 1)

    def logits(self, images):
        return self.head(self.body(self.patches(self.pixels(images))))

    def losses(self, samples, normalisers, execution):
        logits = self.logits([sample.image for sample in samples])
        wanted = torch.zeros(logits.shape)
        for image, sample in enumerate(samples):
            boxes = sample.instances.boxes
            columns, rows = ((boxes[:, :2] + boxes[:, 2:]) / 32).long().unbind(1)
            wanted[image, sample.instances.classes, rows, columns] = 1
        loss = F.binary_cross_entropy_with_logits(logits, wanted.to(logits), reduction="sum")
        if self.by_pass:
            objects = sum(len(sample.instances) for sample in samples)
            loss = loss * len(samples) / max(objects, 1)
        return {"loss_centres": loss / normalisers[0]}

    def detect(self, images, execution):
        found = []
        for logits in self.logits(images):
            scores, classes = logits.float().sigmoid().max(0)
            rows, columns = (torch.arange(side, device=logits.device) for side in scores.shape)
            corners = 16.0 * torch.cartesian_prod(rows, columns).flip(1)
            boxes = torch.cat([corners, corners + 16], 1)
            found.append(memdet.Instances(boxes=boxes, classes=classes.flatten(), scores=scores.flatten()))
        return found


class RecomputedGrid(Grid):
    def recomputable(self):
        return ["body"]


class Counting(ViTDet):
    """ViTDet with one more layer and one more loss, which keeps only its two best detections."""

    def __init__(self, count_weight=0.1, **arguments):
        super().__init__(**arguments)
        self.count_weight = count_weight
        self.counter = nn.Linear(self.spec.channels, 1)

    def losses(self, samples, normalisers, execution):
        levels = []
        with self.backbone.register_forward_hook(lambda module, inputs, output: levels.extend(output[0])):
            losses = super().losses(samples, normalisers, execution)
        counts = torch.tensor([len(sample.instances) for sample in samples], device=self.device)
        errors = self.counter(levels[-1].mean((2, 3)))[:, 0] - counts
        return losses | {"loss_count": self.count_weight * errors.abs().sum() / normalisers[0]}

    def detect(self, images, execution):
        return [found[:2] for found in super().detect(images, execution)]


class Patches(memdet.Backbone):
    strides, channels = [16], [32]
    pixel_mean, pixel_std = [100.0] * 3, [50.0] * 3

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 32, 16, 16)

    def forward(self, pixels, execution, seeds=()):
        return [self.embed(pixels)]


class SmallBackbone(nn.Sequential):
    """One map of few channels, so that torchvision's heads on it are small too."""

    out_channels = 32

    def __init__(self):
        super().__init__(nn.Conv2d(3, 32, 8, 8), nn.BatchNorm2d(32), nn.ReLU())


def rcnn_parts(resnet, labels):
    if resnet:
        return dict(backbone=resnet_fpn_backbone(backbone_name=resnet, weights=None), num_classes=labels)
    return dict(
        backbone=SmallBackbone(),
        rpn_anchor_generator=detection.rpn.AnchorGenerator([[16, 32]], [[1.0]]),
        box_head=TwoMLPHead(32 * 7 * 7, 32),
        box_predictor=FastRCNNPredictor(32, labels),
        box_batch_size_per_image=32,
    )


def dense_parts(resnet, labels):
    if not resnet:
        anchors = detection.rpn.AnchorGenerator([[16]], [[1.0]])
        return dict(backbone=SmallBackbone(), num_classes=labels, anchor_generator=anchors, score_thresh=0.0)
    levels = dict(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256))
    return dict(backbone=resnet_fpn_backbone(backbone_name=resnet, weights=None, **levels), num_classes=labels)


class FasterRCNN(memdet.TorchvisionDetector):
    """Here and below, a model is tiny unless `resnet` names one of torchvision's."""

    def __init__(self, num_classes, image_size, resnet=""):
        network = detection.FasterRCNN(**rcnn_parts(resnet, num_classes + 1))
        super().__init__(network, num_classes=num_classes, image_size=image_size)


class MaskRCNN(memdet.TorchvisionDetector):
    def __init__(self, num_classes, image_size, resnet=""):
        parts = rcnn_parts(resnet, num_classes + 1)
        if not resnet:
            parts |= dict(
                mask_head=MaskRCNNHeads(32, [16], 1), mask_predictor=MaskRCNNPredictor(16, 16, num_classes + 1)
            )
        super().__init__(detection.MaskRCNN(**parts), num_classes=num_classes, image_size=image_size)


class RetinaNet(memdet.TorchvisionDetector):
    def __init__(self, num_classes, image_size, resnet=""):
        network = detection.RetinaNet(**dense_parts(resnet, num_classes + 1))
        super().__init__(network, num_classes=num_classes, image_size=image_size)


class FCOS(memdet.TorchvisionDetector):
    def __init__(self, num_classes, image_size, resnet=""):
        network = detection.FCOS(**dense_parts(resnet, num_classes + 1))
        super().__init__(network, num_classes=num_classes, image_size=image_size)


TORCHVISION = {"faster_rcnn": FasterRCNN, "mask_rcnn": MaskRCNN, "retinanet": RetinaNet, "fcos": FCOS}
for name, cls in {"grid": Grid, "recomputed_grid": RecomputedGrid, "counting": Counting, **TORCHVISION}.items():
    memdet.register_model(name, cls)
memdet.register_backbone("patches", Patches)
