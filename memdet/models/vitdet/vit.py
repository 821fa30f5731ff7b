"""The plain vision transformer (ViT), with windowed and global blocks.

Tokens are (B, T, C): the class token and the registers if there are any, and then the grid of patches, row by row.
"""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from memdet.execution import DeviceProfile, Execution
from memdet.models.inputs import PATCH
from memdet.models.vitdet.attention import windowed_attention
from memdet.models.vitdet.layers import NORM_EPS, init_normal
from memdet.models.vitdet.residual import TokenNorm, add_branch, add_half_branch
from memdet.models.vitdet.spec import ViTDetSpec
from memdet.units import round_up

MLP_RATIO = 4
INIT_STD = 0.02

# Drop path (stochastic depth) skips a block's attention or MLP for some images. The keep mask is (depth, 2, B), and
# says whether each of those two branches runs for each image. It is None if nothing is dropped.
KeepMask = NDArray[np.bool_] | Tensor | None
# The images that one branch runs for. It takes three forms:
#   None       all of them, which the planner can trace for any batch size
#   list[int]  their indices in the batch, so that the dropped images cost nothing
#   Tensor     (B,) flags on the device, for a CUDA graph, which needs one shape and so computes every image
KeptImages = list[int] | Tensor | None


class Attention(nn.Module):
    """Multi-head attention with learned relative positions, in windows of side `window`, or global if that is 0."""

    def __init__(self, width: int, heads: int, window: int, grid_side: int) -> None:
        super().__init__()
        self.heads = heads
        self.window = window
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        num_offsets = 2 * (window or grid_side) - 1
        self.rel_pos_h = nn.Parameter(torch.zeros(num_offsets, width // heads))
        self.rel_pos_w = nn.Parameter(torch.zeros(num_offsets, width // heads))

    def forward(self, tokens: Tensor, grid: tuple[int, int], profile: DeviceProfile) -> Tensor:
        rel_pos = (self.rel_pos_h, self.rel_pos_w)
        # The projection, (B, T, 3C), gets no name, so that it is freed before `proj` runs.
        attended = windowed_attention(self.qkv(tokens), grid, self.heads, rel_pos, self.window, self.qkv.bias, profile)
        return self.proj(attended)


class SwiGLU(nn.Module):
    """Maps (..., 2C) to (..., C): the first half of the channels is the gate of the second (Shazeer 2020)."""

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = hidden.chunk(2, dim=-1)
        return F.silu(gate) * value


def _plain_mlp(width: int) -> nn.Module:
    hidden = MLP_RATIO * width
    return nn.Sequential(OrderedDict(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width)))


def _gated_mlp(width: int) -> nn.Module:
    hidden = round_up(MLP_RATIO * width * 2 // 3, 8)  # DINOv2's rule, which keeps the count of weights
    return nn.Sequential(OrderedDict(fc1=nn.Linear(width, 2 * hidden), act=SwiGLU(), fc2=nn.Linear(hidden, width)))


class Block(nn.Module):
    """A pre-norm transformer block: attention and then an MLP, each added to its input."""

    def __init__(self, spec: ViTDetSpec, index: int) -> None:
        super().__init__()
        width = spec.width
        self.drop_path = spec.drop_path * index / max(spec.depth - 1, 1)  # rises from 0 in the first block
        self.norm1 = TokenNorm(width, eps=NORM_EPS)
        self.attn = Attention(width, spec.heads, spec.window_of(index), spec.image_size // PATCH)
        self.norm2 = TokenNorm(width, eps=NORM_EPS)
        self.mlp = _gated_mlp(width) if spec.swiglu else _plain_mlp(width)

    def forward(
        self,
        tokens: Tensor,
        grid: tuple[int, int],
        kept_for_attention: KeptImages,
        kept_for_mlp: KeptImages,
        profile: DeviceProfile,
    ) -> Tensor:
        # These are the unbound methods, so that under torch.compile all blocks share one compiled function.
        attention = profile.kernel(Block._attention_branch)
        mlp = profile.kernel(Block._mlp_branch)
        tokens = self._add_branch(tokens, kept_for_attention, lambda x: attention(self, x, grid, profile), profile)
        return self._add_branch(tokens, kept_for_mlp, lambda x: mlp(self, x), profile)

    def _attention_branch(self, tokens: Tensor, grid: tuple[int, int], profile: DeviceProfile) -> Tensor:
        return self.attn(self.norm1(tokens), grid, profile)

    def _mlp_branch(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.norm2(tokens))

    def _add_branch(
        self, tokens: Tensor, kept: KeptImages, branch: Callable[[Tensor], Tensor], profile: DeviceProfile
    ) -> Tensor:
        """Return `tokens + branch(tokens)` for the kept images, and `tokens` for the dropped ones."""
        scale: float = 1
        if self.training:
            scale = 1 / (1 - self.drop_path)  # so that the expected sum is the same as in evaluation

        if isinstance(kept, Tensor):
            flags = kept[:, None, None]
            return self._add_branch(tokens, None, lambda x: branch(x) * flags, profile)
        if kept == []:
            return tokens
        # Only in bf16, whose range is that of fp32. The tokens' largest values could overflow fp16.
        if self.training and (profile.device, profile.precision) == ("cuda", "bf16"):
            return add_half_branch(tokens, branch, kept, scale, torch.bfloat16)
        return add_branch(tokens, branch, kept, scale)


class ViT(nn.Module):
    """The transformer. It turns an image into one feature map, with a cell for each patch of 16 × 16 pixels."""

    def __init__(self, spec: ViTDetSpec) -> None:
        super().__init__()
        self.position_grid = spec.position_grid
        self.class_token = spec.class_token
        self.leading_tokens = spec.leading_tokens
        self.tapped_blocks = spec.tapped_blocks
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, spec.width, PATCH, stride=PATCH)))
        # The first row is the class token. A model without one keeps the row, because the checkpoints have it.
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + spec.position_grid**2, spec.width).normal_(std=INIT_STD))
        self.register_tokens = None
        if spec.register_tokens:
            self.register_tokens = nn.Parameter(torch.empty(1, spec.register_tokens, spec.width).normal_(std=INIT_STD))
        self.blocks = nn.ModuleList(Block(spec, index) for index in range(spec.depth))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                init_normal(module, std=INIT_STD)

    def draw_keep_mask(self, seeds: Sequence[int]) -> NDArray[np.bool_]:
        """Draw drop path's keep mask, (depth, 2, B). Each image has its own seed, so its batch makes no difference."""
        drop_rates = np.array([block.drop_path for block in self.blocks])
        draws = np.empty((len(drop_rates), 2, len(seeds)))
        for image, seed in enumerate(seeds):
            rng = random.Random(seed)
            for block in range(len(drop_rates)):
                draws[block, :, image] = rng.random(), rng.random()
        return draws >= drop_rates[:, None, None]

    def forward(self, pixels: Tensor, execution: Execution, keep_mask: KeepMask = None) -> Tensor:
        """Map normalised images, (B, 3, H, W), to features, (B, C, H / 16, W / 16)."""
        grid = (pixels.shape[2] // PATCH, pixels.shape[3] // PATCH)
        tokens = self._embed(pixels, grid)  # (B, T, C)

        tapped_sum = None
        for index, block in enumerate(self.blocks):
            kept_for_attention = _kept_images(keep_mask, index, branch=0)
            kept_for_mlp = _kept_images(keep_mask, index, branch=1)
            tokens = execution.run(
                f"block{index}", block, tokens, grid, kept_for_attention, kept_for_mlp, execution.target
            )
            if index in self.tapped_blocks:
                normalised = F.layer_norm(tokens, tokens.shape[-1:])
                tapped_sum = normalised if tapped_sum is None else tapped_sum + normalised
        if tapped_sum is not None:
            tokens = tapped_sum

        patches = tokens[:, self.leading_tokens :].unflatten(1, grid)  # (B, H / 16, W / 16, C)
        return patches.contiguous().permute(0, 3, 1, 2)

    def _embed(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return the first block's input, (B, T, C)."""
        patches = self.patch_embed(pixels).permute(0, 2, 3, 1)  # (B, H / 16, W / 16, C)
        tokens = (patches + self._resized_pos_embed(*grid)).flatten(1, 2)
        if not self.class_token:
            return tokens
        leading = self.pos_embed[:, :1]
        if self.register_tokens is not None:
            leading = torch.cat([leading, self.register_tokens], dim=1)
        return torch.cat([leading.expand(tokens.shape[0], -1, -1), tokens], dim=1)

    def _resized_pos_embed(self, height: int, width: int) -> Tensor:
        """Return the patches' position embeddings, resized bicubically to (height, width, C).

        Resizing is linear, so it is done here as a matrix product along each axis. The backward pass of
        `F.interpolate` is slow on CUDA for this shape: it adds each channel atomically into the table's few cells.
        """
        side = self.position_grid
        table = self.pos_embed[0, 1:]  # (side², C)
        with torch.autocast(table.device.type, enabled=False):
            identity = torch.eye(side, dtype=table.dtype, device=table.device)[None, None]
            resize_rows = F.interpolate(identity, (height, side), mode="bicubic")[0, 0]  # (height, side)
            resize_columns = F.interpolate(identity, (width, side), mode="bicubic")[0, 0]  # (width, side)
            table = (resize_rows @ table.view(side, -1)).unflatten(1, (side, -1))  # (height, side, C)
            return resize_columns.expand(height, -1, -1) @ table


def _kept_images(keep_mask: KeepMask, block: int, branch: int) -> KeptImages:
    if keep_mask is None:
        return None
    flags = keep_mask[block, branch]  # (B,)
    if isinstance(flags, Tensor):
        return flags
    return np.flatnonzero(flags).tolist()
