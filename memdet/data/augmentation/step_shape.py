"""One shape for all of a step's images, so that they can share a pass through the model.

The shape follows from the seed, the step and the data, and never from how the step is split into passes or among GPUs.
Where a family draws the size once a step, the step also draws its proportions from the data, and the augmentation makes
images of that shape. ViTDet draws a scale for each image, so its images are padded to the step's largest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from memdet.structures import Sample, Size

TYPICAL_SIZES = 64  # how many sizes stand for a dataset
# An image that would fill less of the step's shape keeps its own, and takes another pass: a portrait among panoramas.
LEAST_FILL_IF_SHRUNK = 1 / 2
LEAST_FILL_IF_PADDED = 1 / 4  # padding costs only time, where shrinking also costs detail


def typical_sizes(sizes: NDArray[np.integer]) -> tuple[Size, ...]:
    """Pick from (N, 2) heights and widths, so that the picks have each proportion about as often as the data does."""
    by_proportion = sizes[np.argsort(sizes[:, 1] / sizes[:, 0], kind="stable")]
    places = (np.arange(TYPICAL_SIZES) + 0.5) * len(sizes) / TYPICAL_SIZES
    return tuple((height, width) for height, width in by_proportion[places.astype(int)].tolist())


def fitted_into(size: Size, canvas: Size, side_step: int) -> Size | None:
    """Return the largest size of these proportions on the canvas, or None if that would leave too much of it empty."""
    scale = min(canvas[0] / size[0], canvas[1] / size[1])
    height, width = (max(round(side * scale / side_step), 1) * side_step for side in size)
    if height * width < LEAST_FILL_IF_SHRUNK * canvas[0] * canvas[1]:
        return None
    return height, width


def enclosing_size(sizes: Iterable[Sequence[int]]) -> Size:
    """Return the least height and width that hold each of these."""
    heights, widths = zip((0, 0), *sizes, strict=True)
    return max(heights), max(widths)


def on_canvas(sample: Sample, canvas: Size) -> Sample:
    """Tell the model to pad this image to the canvas, unless it would be mostly padding."""
    height, width = sample.size
    if height * width < LEAST_FILL_IF_PADDED * canvas[0] * canvas[1]:
        return sample
    return replace(sample, canvas=canvas)
