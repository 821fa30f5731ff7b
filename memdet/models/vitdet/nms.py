"""Non-maximum suppression (NMS) of upright boxes, for all the images of a batch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torchvision.ops import nms

from memdet.execution import DeviceProfile

# The cost of one call is quadratic in its boxes, so the CPU makes many small calls. On a GPU, Python waits for each
# call, so there are few. There, 2¹⁴ boxes take 32 MiB.
BOXES_PER_CALL = {"cpu": 1000, "cuda": 2**14}


def grouped_nms(
    boxes: Tensor,
    scores: Tensor,
    offsets: Tensor,
    group_sizes: Sequence[Sequence[int]],
    iou_threshold: float,
    profile: DeviceProfile,
) -> tuple[Tensor, list[int]]:
    """Run NMS within each group of each image. A group is a level of the pyramid, or a class.

    The (M, 4) boxes are sorted by image and then by group, and `group_sizes[image][group]` says how many each has.
    The (M,) offsets move each box clear of the other groups' boxes, so that groups can share a call.
    Return which boxes are kept, (M,), and how many are kept in each image.
    """
    keep = torch.zeros_like(scores, dtype=torch.bool)
    kept_per_image = [0] * len(group_sizes)
    moved_boxes = boxes + offsets[:, None]
    start = 0
    # Images never share a call, because offsets round the boxes: a result would depend on the image's batch.
    for image, sizes in enumerate(group_sizes):
        for call_size in _call_sizes(sizes, BOXES_PER_CALL[profile.device]):
            rows = slice(start, start + call_size)
            kept_indices = nms(moved_boxes[rows], scores[rows], iou_threshold)
            keep[rows].index_fill_(0, kept_indices, True)
            kept_per_image[image] += len(kept_indices)
            start += call_size
    return keep, kept_per_image


def _call_sizes(group_sizes: Sequence[int], limit: int) -> Iterator[int]:
    """Join successive groups into calls of at most `limit` boxes. A larger group stays whole."""
    total = 0
    for size in group_sizes:
        if total and total + size > limit:
            yield total
            total = 0
        total += size
    if total:
        yield total
