"""The networks that look at one pooled RoI: the box head with its predictor, and the mask head."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from memdet.models.inputs import wide
from memdet.models.vitdet.layers import NormedConv, init_normal
from memdet.models.vitdet.oriented import ORIENTATION_SIZE
from memdet.models.vitdet.spec import ViTDetSpec

BOX_POOL = 7  # the side of an RoI's feature map, for the box head
MASK_POOL = 14  # and for the mask head
MASK_SIDE = 28  # the side of a predicted mask


def build_box_head(spec: ViTDetSpec) -> nn.Sequential:
    """Return convolutions and then fully connected layers, which map (R, C, 7, 7) to (R, features)."""
    layers = _conv_layers("conv", spec.box_convs, spec.channels, spec.channels)
    layers["flatten"] = nn.Flatten()
    in_features = spec.channels * BOX_POOL**2
    for number, out_features in enumerate(spec.box_fcs, start=1):
        fc = nn.Linear(in_features, out_features)
        nn.init.kaiming_uniform_(fc.weight, a=1)
        nn.init.zeros_(fc.bias)
        layers[f"fc{number}"] = fc
        layers[f"fc{number}_relu"] = nn.ReLU(inplace=True)
        in_features = out_features
    return nn.Sequential(layers)


class BoxPredictor(nn.Module):
    """The linear layers that classify an RoI and refine its box."""

    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        in_features = spec.channels * BOX_POOL**2
        if spec.box_fcs:
            in_features = spec.box_fcs[-1]
        num_boxes = 1 if spec.cascade else spec.num_classes  # a cascade's stage predicts one box for all classes
        self.cls_score = nn.Linear(in_features, spec.num_classes + 1)
        self.bbox_pred = nn.Linear(in_features, 4 * num_boxes)
        init_normal(self.cls_score, std=0.01)
        init_normal(self.bbox_pred, std=0.001)
        if spec.class_pool:
            self.cls_token_score = nn.Linear(spec.width * spec.class_pool**2, spec.num_classes, bias=False)
            nn.init.zeros_(self.cls_token_score.weight)
        self.orientation_pred = None
        if spec.oriented:  # all classes share this layer, and it starts by predicting upright boxes
            self.orientation_pred = nn.Linear(in_features, ORIENTATION_SIZE)
            nn.init.zeros_(self.orientation_pred.weight)
            nn.init.zeros_(self.orientation_pred.bias)

    def forward(self, features: Tensor, vit_features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return logits, (R, K + 1) with the background last, and deltas, (R, K, 4), or (R, 1, 4) in a cascade.

        `features` comes from the box head. With `class_pool`, `vit_features` is pooled from the ViT's own map.
        An oriented model appends the box's orientation to its deltas, which makes seven numbers.
        """
        logits = wide(self.cls_score(features))
        if vit_features is not None:
            logits = self._reweigh_classes(logits, vit_features)
        deltas = wide(self.bbox_pred(features)).unflatten(1, (-1, 4))
        if self.orientation_pred is not None:
            orientations = wide(self.orientation_pred(features))[:, None]  # (R, 1, 3)
            deltas = torch.cat([deltas, orientations.expand(-1, deltas.shape[1], -1)], dim=2)
        return logits, deltas

    def _reweigh_classes(self, logits: Tensor, vit_features: Tensor) -> Tensor:
        """Let the ViT's features change which class an object has, but not how likely it is that there is one."""
        class_logits = logits[:, :-1]  # (R, K)
        background_logit = logits[:, -1:]  # (R, 1)
        vit_logits = wide(self.cls_token_score(vit_features.flatten(1)))  # (R, K)
        class_log_probs = (class_logits + vit_logits).log_softmax(dim=1)  # given that there is an object
        object_logit = class_logits.logsumexp(dim=1, keepdim=True)
        return torch.cat([class_log_probs + object_logit, background_logit], dim=1)


class MaskHead(nn.Module):
    """Mask R-CNN's mask head: convolutions, an upsampling, and a 1 × 1 predictor with one output for each class."""

    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        width = spec.mask_channels
        for name, layer in _conv_layers("mask_fcn", spec.mask_convs, spec.channels, width).items():
            self.add_module(name, layer)
        in_channels = width if spec.mask_convs else spec.channels
        self.deconv = nn.ConvTranspose2d(in_channels, width, kernel_size=2, stride=2)
        self.deconv_relu = nn.ReLU(inplace=True)
        self.predictor = nn.Conv2d(width, spec.num_classes, kernel_size=1)
        fan_out = self.deconv.weight[:, 0].numel()
        init_normal(self.deconv, std=(2 / fan_out) ** 0.5)  # Kaiming's initialisation, as in detectron2
        init_normal(self.predictor, std=0.001)

    def forward(self, features: Tensor, classes: Tensor) -> Tensor:
        """Map (R, C, 14, 14) to the mask logits of each RoI's own class, (R, 28, 28)."""
        *hidden_layers, _ = self.children()
        for layer in hidden_layers:
            features = layer(features)

        # Calling the predictor would make K masks for each RoI. Applying just the row of its class makes one.
        assert self.predictor.bias is not None
        weights = self.predictor.weight.flatten(2).index_select(0, classes)  # (R, C, 1)
        pixels = features.permute(0, 2, 3, 1).flatten(1, 2)  # (R, 28 × 28, C)
        logits = wide(torch.bmm(pixels, weights).reshape(-1, MASK_SIDE, MASK_SIDE))
        return logits + self.predictor.bias.index_select(0, classes)[:, None, None]


def _conv_layers(prefix: str, count: int, in_channels: int, channels: int) -> OrderedDict[str, nn.Module]:
    """Return `count` 3 × 3 convolutions, each with a norm and a ReLU, under detectron2's names."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, count + 1):
        conv = NormedConv(in_channels, channels, kernel_size=3)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
        layers[f"{prefix}{number}"] = conv
        layers[f"{prefix}{number}_relu"] = nn.ReLU()
        in_channels = channels
    return layers
