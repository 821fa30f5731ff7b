"""Oriented boxes through torchvision and Albumentations, which move their corners as keypoints."""

import numpy as np
from numpy.typing import NDArray

from memdet.structures import Size
from memdet.structures.affine import hull

MOST_OFFSET = 2.0  # pixels; a larger gap between a box and its corners has another cause, such as clipping


def corners_for_boxes(
    keypoints: NDArray[np.floating], boxes: NDArray[np.floating], ids: NDArray[np.int64], size: Size
) -> NDArray[np.float64]:
    """Gather moved keypoints into the corners of moved boxes, (N, 4, 2), with NaN where a corner was dropped.

    A keypoint is x, y and its object's id, (P, 3). A mirrored border repeats objects, with their four keypoints each
    time, and then each box takes the copy that fits it best.
    """
    height, width = size
    keypoints = keypoints[keypoints[:, 2].argsort(kind="stable")]
    starts = keypoints[:, 2].searchsorted(ids)
    ends = keypoints[:, 2].searchsorted(ids, "right")
    corners = np.full((len(boxes), 4, 2), np.nan)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if end == start or (end - start) % 4:
            continue
        copies = keypoints[start:end, :2].reshape(-1, 4, 2)
        misfits = np.abs(hull(copies).clip(0, (width, height, width, height)) - boxes[row]).sum(1)
        corners[row] = copies[misfits.argmin()]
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
