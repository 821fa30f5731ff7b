"""The plain ViT, with windowed and global blocks. Tokens stay on their grid: (B, H, W, C)."""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memdet.execution import Execution, Target
from memdet.models.inputs import PATCH, upload
from memdet.models.vitdet.attention import grid_attention
from memdet.models.vitdet.layers import NORM_EPS
from memdet.models.vitdet.spec import ViTDetSpec


def windowed_attention(
    tokens: Tensor, qkv: nn.Linear, heads: int, row_table: Tensor, column_table: Tensor, window: int, target: Target
) -> Tensor:
    """Project (B, H, W, C) tokens and attend within windows of side `window`, or globally if that is 0."""
    if not window:
        return grid_attention(qkv(tokens), heads, row_table, column_table, target)
    batch, height, width, channels = tokens.shape
    # A padded token is zero, so it projects to the bias: projecting first spares the padding's share of the work.
    projected = F.pad(F.linear(tokens, qkv.weight), (0, 0, 0, -width % window, 0, -height % window))
    if qkv.bias is not None:
        projected += qkv.bias.to(projected.dtype)
    rows, columns = projected.shape[1] // window, projected.shape[2] // window
    projected = projected.reshape(batch, rows, window, columns, window, -1).transpose(2, 3).flatten(0, 2)
    mixed = grid_attention(projected, heads, row_table, column_table, target)
    mixed = mixed.reshape(batch, rows, columns, window, window, channels).transpose(2, 3)
    return mixed.reshape(batch, rows * window, columns * window, channels)[:, :height, :width].contiguous()


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, window: int, grid: int) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.rel_pos_h = nn.Parameter(torch.zeros(2 * (window or grid) - 1, width // heads))
        self.rel_pos_w = nn.Parameter(torch.zeros(2 * (window or grid) - 1, width // heads))

    def forward(self, tokens: Tensor, target: Target) -> Tensor:
        mixed = windowed_attention(tokens, self.qkv, self.heads, self.rel_pos_h, self.rel_pos_w, self.window, target)
        return self.proj(mixed)


class Block(nn.Module):
    def __init__(self, spec: ViTDetSpec, index: int) -> None:
        super().__init__()
        width = spec.width
        self.drop_path = spec.drop_path * index / max(spec.depth - 1, 1)
        self.norm1 = nn.LayerNorm(width, eps=NORM_EPS)
        self.attn = Attention(width, spec.heads, spec.window_of(index), spec.image_size // PATCH)
        self.norm2 = nn.LayerNorm(width, eps=NORM_EPS)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))
        )

    def forward(self, tokens: Tensor, attending: list[int], mixing: list[int], target: Target) -> Tensor:
        """`attending` and `mixing` list the images that drop path lets through each branch."""
        tokens = self._add(tokens, attending, lambda kept: self.attn(self.norm1(kept), target))
        return self._add(tokens, mixing, lambda kept: self.mlp(self.norm2(kept)))

    def _add(self, tokens: Tensor, images: list[int], branch: Callable[[Tensor], Tensor]) -> Tensor:
        gain = 1 / (1 - self.drop_path) if self.training else 1
        if len(images) == len(tokens):
            return torch.add(tokens, branch(tokens), alpha=gain)
        if not images:
            return tokens
        index = upload(torch.tensor(images), tokens.device)
        return tokens.index_add(0, index, branch(tokens.index_select(0, index)).to(tokens.dtype), alpha=gain)


class ViT(nn.Module):
    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.position_grid = spec.position_grid
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, spec.width, PATCH, PATCH)))
        # The first row belonged to pretraining's class token. It is unused, and kept for the checkpoints' shape.
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + spec.position_grid**2, spec.width).normal_(std=0.02))
        self.blocks = nn.ModuleList(Block(spec, index) for index in range(spec.depth))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, pixels: Tensor, execution: Execution, seeds: Sequence[int] = ()) -> Tensor:
        """Map (B, 3, H, W) to (B, C, H / 16, W / 16). Drop path draws from each image's seed, if they are given."""
        tokens = self.patch_embed(pixels).permute(0, 2, 3, 1)
        tokens = tokens + self._positions(tokens.shape[1], tokens.shape[2])
        streams = [random.Random(seed) for seed in seeds]

        def survivors(rate: float) -> list[int]:
            if not streams or not self.training or execution.worst_case:
                return list(range(len(pixels)))
            return [image for image, stream in enumerate(streams) if stream.random() >= rate]

        for index, block in enumerate(self.blocks):
            attending, mixing = survivors(block.drop_path), survivors(block.drop_path)
            tokens = execution.run(f"block{index}", block, tokens, attending, mixing, execution.target)
        return tokens.permute(0, 3, 1, 2)

    def _positions(self, height: int, width: int) -> Tensor:
        table = self.pos_embed[:, 1:].unflatten(1, (self.position_grid, self.position_grid)).permute(0, 3, 1, 2)
        return F.interpolate(table, (height, width), mode="bicubic").permute(0, 2, 3, 1)
