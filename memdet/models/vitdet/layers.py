"""The layers that the pyramid and the heads share. Feature maps are (B, C, H, W), stored with the channels last."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-6


def channel_norm(features: Tensor, weight: Tensor, bias: Tensor, eps: float = NORM_EPS) -> Tensor:
    """Apply LayerNorm over the channels, as one kernel that keeps only its input for the backward pass."""
    # Autocast would keep an fp32 copy of the map. The kernel sums in fp32 either way.
    with torch.autocast(features.device.type, enabled=False):
        weight = weight.to(features.dtype)
        bias = bias.to(features.dtype)
        channels_last = features.permute(0, 2, 3, 1)  # (B, H, W, C)
        return F.layer_norm(channels_last, weight.shape, weight, bias, eps).permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a feature map. detectron2 calls this norm "LN"."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=NORM_EPS)

    def forward(self, input: Tensor) -> Tensor:
        return channel_norm(input, self.weight, self.bias, self.eps)


class NormedConv(nn.Conv2d):
    """A convolution that keeps the map's size, followed by a `ChannelNorm`."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.norm = ChannelNorm(out_channels)

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(super().forward(input))


def init_normal(layer: nn.Linear | nn.Conv2d | nn.ConvTranspose2d, std: float) -> None:
    """Draw a layer's weights from a normal distribution, and set its bias to zero."""
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
