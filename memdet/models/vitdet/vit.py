"""The plain ViT, with windowed and global blocks. Tokens are (B, N, C): a grid, row by row."""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.models.inputs import PATCH, upload
from memdet.models.vitdet.attention import windowed_attention
from memdet.models.vitdet.layers import NORM_EPS
from memdet.models.vitdet.spec import ViTDetSpec

# The images that drop path lets through a branch: their places in the batch, or None for all, which a trace for any
# batch size can follow. A CUDA graph needs one shape, so it gets (B,) flags, and runs the branch for every image.
Images = list[int] | Tensor | None
Survivors = NDArray[np.bool_] | Tensor | None  # (depth, 2, B), on the host or on the device; None without drop path


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, window: int, grid: int) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.rel_pos_h = nn.Parameter(torch.zeros(2 * (window or grid) - 1, width // heads))
        self.rel_pos_w = nn.Parameter(torch.zeros(2 * (window or grid) - 1, width // heads))

    def forward(self, tokens: Tensor, grid: tuple[int, int], target: DeviceProfile) -> Tensor:
        tables = self.rel_pos_h, self.rel_pos_w
        return self.proj(
            windowed_attention(self.qkv(tokens), grid, self.heads, tables, self.window, self.qkv.bias, target)
        )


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

    def forward(
        self, tokens: Tensor, grid: tuple[int, int], attending: Images, mixing: Images, target: DeviceProfile
    ) -> Tensor:
        """`attending` and `mixing` are the images that drop path lets through each branch."""
        attend, mix = target.kernel(Block._attend), target.kernel(Block._mix)
        tokens = self._add(tokens, attending, lambda kept: attend(self, kept, grid, target))
        return self._add(tokens, mixing, lambda kept: mix(self, kept))

    def _attend(self, tokens: Tensor, grid: tuple[int, int], target: DeviceProfile) -> Tensor:
        return self.attn(self.norm1(tokens), grid, target)

    def _mix(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.norm2(tokens))

    def _add(self, tokens: Tensor, images: Images, branch: Callable[[Tensor], Tensor]) -> Tensor:
        gain = 1 / (1 - self.drop_path) if self.training else 1
        if isinstance(images, Tensor):
            return torch.add(tokens, branch(tokens) * images[:, None, None], alpha=gain)
        if images is None or len(images) == len(tokens):
            return torch.add(tokens, branch(tokens), alpha=gain)
        if not images:
            return tokens
        index = upload(torch.tensor(images), tokens.device)
        return tokens.index_add(0, index, branch(tokens.index_select(0, index)).to(tokens.dtype), alpha=gain)


class ViT(nn.Module):
    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.position_grid, self.class_token = spec.position_grid, spec.class_token
        self.tapped_blocks = spec.tapped_blocks
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, spec.width, PATCH, PATCH)))
        # The first row is the class token. Models without one keep it for the checkpoints' shape.
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + spec.position_grid**2, spec.width).normal_(std=0.02))
        self.blocks = nn.ModuleList(Block(spec, index) for index in range(spec.depth))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def survivors(self, seeds: Sequence[int]) -> NDArray[np.bool_]:
        """Draw drop path from each image's seed: (depth, 2, B), whether a block's branch runs for an image."""
        rates = np.array([block.drop_path for block in self.blocks])
        streams = [random.Random(seed) for seed in seeds]
        draws = np.array([[[stream.random() for stream in streams] for _ in range(2)] for _ in rates])
        return draws >= rates[:, None, None]

    def forward(self, pixels: Tensor, execution: Execution, survivors: Survivors = None) -> Tensor:
        """Map (B, 3, H, W) to (B, C, H / 16, W / 16)."""
        grid = pixels.shape[2] // PATCH, pixels.shape[3] // PATCH
        tokens = (self.patch_embed(pixels).permute(0, 2, 3, 1) + self._positions(*grid)).flatten(1, 2)
        if self.class_token:
            tokens = torch.cat([self.pos_embed[:, :1].expand(tokens.shape[0], -1, -1), tokens], 1)
        tapped = None
        for index, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            attending, mixing = _through(survivors, index, 0), _through(survivors, index, 1)
            tokens = execution.run(f"block{index}", block, tokens, grid, attending, mixing, execution.target)
            if index in self.tapped_blocks:
                normalised = F.layer_norm(tokens, tokens.shape[-1:])
                tapped = normalised if tapped is None else tapped + normalised
        tokens = tokens if tapped is None else tapped
        return tokens[:, int(self.class_token) :].unflatten(1, grid).contiguous().permute(0, 3, 1, 2)

    def _positions(self, height: int, width: int) -> Tensor:
        """Return the table resized bicubically to (H, W, C), one axis at a time.

        CUDA's own backward for that loops over the channels, adding atomically into the few cells of the table.
        """
        side, table = self.position_grid, self.pos_embed[0, 1:]
        with torch.autocast(table.device.type, enabled=False):
            cells = torch.eye(side, dtype=table.dtype, device=table.device)[None, None]
            down, across = (F.interpolate(cells, (size, side), mode="bicubic")[0, 0] for size in (height, width))
            return across.expand(height, -1, -1) @ (down @ table.view(side, -1)).unflatten(1, (side, -1))


def _through(survivors: Survivors, block: int, branch: int) -> Images:
    if survivors is None:
        return None
    flags = survivors[block, branch]
    return flags if isinstance(flags, Tensor) else np.flatnonzero(flags).tolist()
