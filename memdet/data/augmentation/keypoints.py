"""Oriented boxes through torchvision and Albumentations, which move their corners as keypoints."""

import numpy as np
from numpy.typing import NDArray

from memdet.structures import Size
from memdet.structures.affine import hull

MOST_OFFSET = 2.0  # pixels; a larger gap between a box and its corners has another cause, such as clipping


def corners_for_boxes(
    points: NDArray[np.floating], point_ids: NDArray[np.int64], boxes: NDArray[np.floating], ids: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Gather moved points, (P, 2), into the corners of moved boxes, (N, 4, 2), with NaN for any that was dropped.

    Corner k of object i has the id 4i + k. A mirrored border repeats objects, and then each box takes the nearest copy.
    """
    corners = np.full((len(boxes), 4, 2), np.nan)
    order = point_ids.argsort()
    wanted = 4 * ids[:, None] + np.arange(4)  # (N, 4)
    starts = point_ids[order].searchsorted(wanted)
    copies = point_ids[order].searchsorted(wanted, "right") - starts
    corners[copies > 0] = points[order[starts[copies > 0]]]
    for row, corner in np.argwhere(copies > 1):
        start = starts[row, corner]
        candidates = points[order[start : start + copies[row, corner]]]
        centre = (boxes[row, :2] + boxes[row, 2:]) / 2
        corners[row, corner] = candidates[np.linalg.norm(candidates - centre, axis=1).argmin()]
    return corners


def aligned_with_boxes(
    corners: NDArray[np.floating], boxes: NDArray[np.floating], was_whole: NDArray[np.bool_], size: Size
) -> NDArray[np.floating]:
    """Remove the offset, of about a pixel, by which a library has moved keypoints otherwise than boxes.

    Both libraries take a keypoint for a pixel's index when they flip, and for a coordinate when they resize, whereas
    they move boxes exactly. A rectangle and its hull have the same centre, so the boxes that no edge has cut, before
    (`was_whole`) or after, show the offset.
    """
    height, width = size
    is_whole = was_whole & (boxes[:, :2] > 0).all(1) & (boxes[:, 2:] < (width, height)).all(1)
    offsets = (boxes[:, :2] + boxes[:, 2:]) / 2 - corners.mean(1)  # (N, 2)
    is_telling = is_whole & (np.abs(offsets) <= MOST_OFFSET).all(1)
    if not is_telling.any():
        return corners
    return corners + np.median(offsets[is_telling], axis=0)


def are_uncut(boxes: NDArray[np.floating], corners: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Return which boxes are the whole hull of their corners, (N,)."""
    return np.isclose(boxes, hull(corners), atol=1e-3).all(1)
