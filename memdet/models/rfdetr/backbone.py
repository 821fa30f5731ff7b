"""The steps before and after the blocks of RF-DETR's DINOv2.

The image is cut into `windows` × `windows` parts, which most blocks treat as separate images. The blocks that attend
to the whole image join the windows themselves.
"""

from typing import Any

import torch
from torch import Tensor

from memdet.models.rfdetr.grid import Grid, GridTables


def windowed_tokens(embeddings: Any, pixels: Tensor, windows: int, tables: GridTables) -> Tensor:
    """Embed (B, 3, H, W) pixels as (B × windows², 1 + patches in a window, C). Each window has its own class token."""
    patches = embeddings.patch_embeddings.projection(pixels).permute(0, 2, 3, 1)  # (B, rows, columns, C)
    positions = embeddings.position_embeddings[0]
    class_position, patch_positions = positions.split([1, len(positions) - 1])
    patches = patches + _resized_positions(patch_positions, tables)

    patches = patches.unflatten(2, (windows, -1)).unflatten(1, (windows, -1))  # (B, windows, h, windows, w, C)
    patches = patches.transpose(2, 3).flatten(3, 4).flatten(0, 2)  # (B × windows², h × w, C)
    class_tokens = (embeddings.cls_token + class_position).expand(patches.shape[0], -1, -1)
    return torch.cat([class_tokens, patches], dim=1)


def project(encoder: Any, grid: Grid, windows: int, *taps: Tensor) -> Tensor:
    """Put the windows of the tapped blocks' tokens together again, and fuse them into one map, (B, patches, C)."""
    rows, columns = grid
    tokens = torch.cat([encoder.backbone.layernorm(tap)[:, 1:] for tap in taps], dim=-1)  # without the class tokens
    tokens = tokens.view(-1, windows, windows, rows // windows, columns // windows, tokens.shape[-1])
    features = tokens.transpose(2, 3).flatten(3, 4).flatten(1, 2)  # (B, rows, columns, taps × width)
    return encoder.projector([features.permute(0, 3, 1, 2)]).flatten(2).mT


def _resized_positions(positions: Tensor, tables: GridTables) -> Tensor:
    """Resize the square table, (side², C), to (rows, columns, C). Two matrix products do it, which ONNX has too."""
    rows, side = tables.resize_rows.shape
    columns = len(tables.resize_columns)
    if rows == side and columns == side:
        return positions.view(side, side, -1)
    with torch.autocast(positions.device.type, enabled=False):
        positions = (tables.resize_rows @ positions.view(side, -1)).view(rows, side, -1)
        return tables.resize_columns @ positions
