"""The tables that follow from the shape of the grid of patches. The host works them out, and uploads them."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from memdet.models.inputs import upload, upload_as

# Each patch has one anchor box around its centre. Both numbers are shares of the image.
ANCHOR_SIDE = 0.05
ANCHOR_MARGIN = 0.01  # a patch whose centre is this close to the edge never becomes a query

Grid = tuple[int, int]  # rows and columns of patches


class GridTables(NamedTuple):
    # These two matrices resize the ViT's square position table, of `side` patches each way, to the grid.
    resize_rows: Tensor  # (rows, side)
    resize_columns: Tensor  # (columns, side)
    anchors: Tensor  # (patches, 4)
    at_edge: Tensor  # (patches,) bool


def grid_tables(embeddings: Any, grid: Grid, like: Tensor) -> GridTables:
    """Return the tables on the device of `like`, and in its dtype."""
    rows, columns = grid
    side = math.isqrt(embeddings.position_embeddings.shape[1] - 1)  # the first position is the class token's

    y, x = np.meshgrid((np.arange(rows) + 0.5) / rows, (np.arange(columns) + 0.5) / columns, indexing="ij")
    size = np.full_like(x, ANCHOR_SIDE)
    anchors = np.stack([x, y, size, size], axis=-1).reshape(-1, 4)
    at_edge: Any = ((anchors <= ANCHOR_MARGIN) | (anchors >= 1 - ANCHOR_MARGIN)).any(axis=-1)

    return GridTables(
        resize_rows=upload_as(_resizing_matrix(side, rows), like),
        resize_columns=upload_as(_resizing_matrix(side, columns), like),
        anchors=upload_as(anchors, like),
        at_edge=upload(at_edge, like.device),
    )


@lru_cache
def _resizing_matrix(old: int, new: int) -> NDArray[np.float32]:
    """Return the matrix, (new, old), of bicubic resizing with antialiasing. It is the identity, resized."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.asarray(identity.resize((old, new), Image.Resampling.BICUBIC))
