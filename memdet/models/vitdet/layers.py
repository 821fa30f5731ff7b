"""Convolutions and their norm. Feature maps are (B, C, H, W), stored channels last."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NORM_EPS = 1e-6


def channel_norm(features: Tensor, weight: Tensor, bias: Tensor, eps: float = NORM_EPS) -> Tensor:
    """LayerNorm over the channels, as one kernel that keeps only its input for backward."""
    # Autocast would keep an fp32 copy of the map. The kernel's sums are fp32 either way.
    with torch.autocast(features.device.type, enabled=False):
        weight, bias = weight.to(features.dtype), bias.to(features.dtype)
        return F.layer_norm(features.permute(0, 2, 3, 1), weight.shape, weight, bias, eps).permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=NORM_EPS)

    def forward(self, input: Tensor) -> Tensor:
        return channel_norm(input, self.weight, self.bias, self.eps)


class NormedConv(nn.Conv2d):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.norm = ChannelNorm(out_channels)

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(super().forward(input))


def start_small(layer: nn.Linear | nn.Conv2d | nn.ConvTranspose2d, std: float) -> None:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
